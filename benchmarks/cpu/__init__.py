"""Benchmarks for a CPU. Run each as `python -m benchmarks.cpu.<name>`."""
