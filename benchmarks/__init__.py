"""Timings on whatever device is present: `python -m benchmarks.run` and `benchmarks.sweep`."""
