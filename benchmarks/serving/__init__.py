"""Compares OpenAI-compatible servers on one machine; docs/benchmarking.md has the method."""
