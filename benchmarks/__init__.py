"""Races against other libraries. Run `python -m benchmarks --help` in the repository's root."""
