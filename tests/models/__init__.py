"""The tests of `models`."""
