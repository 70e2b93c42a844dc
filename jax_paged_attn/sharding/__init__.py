"""A mesh axis, and moving arrays over it."""
