"""Checks that an engine runs on itself."""
