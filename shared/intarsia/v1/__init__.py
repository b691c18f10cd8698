"""Stubs generated from protos/intarsia/v1."""
