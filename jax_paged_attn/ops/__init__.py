"""The operations on caches and batches."""
