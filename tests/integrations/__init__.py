"""Tests of the adapters for other libraries. Each skips where its library is missing."""
