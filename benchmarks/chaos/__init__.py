"""Faults under load, and how long a stream takes to resume."""
