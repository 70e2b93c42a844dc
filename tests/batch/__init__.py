"""The tests of `batch`."""
