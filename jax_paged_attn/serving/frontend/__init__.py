"""From what a caller gives to requests that the scheduler can run."""
