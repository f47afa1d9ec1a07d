"""Collectors, which turn the distances of visited points into a result."""
