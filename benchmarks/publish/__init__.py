"""Turns a results file into the chart and the figures of the manual: `python -m benchmarks.publish --help`."""
