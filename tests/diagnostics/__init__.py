"""The tests of `diagnostics`."""
