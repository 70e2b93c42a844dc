"""The tests of `ops`."""
