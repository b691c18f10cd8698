"""Compares OpenAI-compatible servers on one machine; benchmarks/README.md has the method."""
