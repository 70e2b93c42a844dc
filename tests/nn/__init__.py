"""The tests of `nn`."""
