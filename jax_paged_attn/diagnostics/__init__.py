"""Checks of this device, and compilation for absent ones."""
