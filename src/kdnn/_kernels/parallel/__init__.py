"""Native threads: atomic operations and the scheduler of the worker pool."""
