"""The tests of `benchmarks`."""
