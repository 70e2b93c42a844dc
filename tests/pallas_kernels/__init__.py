"""The tests of `pallas_kernels`."""
