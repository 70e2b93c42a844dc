"""Tests on several devices, which run in a process of their own."""
