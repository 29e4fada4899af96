"""Benchmarks: run `python -m benchmarks --help` in the repository's root."""
