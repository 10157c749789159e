"""Checks, then times, cupy_act beside its peers and the memory limit: `python -m benchmarks --help`."""
