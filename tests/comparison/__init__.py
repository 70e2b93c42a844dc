"""The tests of `comparison`."""
