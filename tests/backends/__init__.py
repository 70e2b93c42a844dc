"""The tests of `backends`."""
