"""The tests of `cache`."""
