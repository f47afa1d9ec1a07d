"""Thread counts, and the Python side of the native worker pool."""
