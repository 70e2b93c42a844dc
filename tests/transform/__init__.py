"""The tests of `transform`."""
