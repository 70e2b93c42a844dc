"""Which tokens run in each step, and in which pages. Plain Python, with no device code."""
