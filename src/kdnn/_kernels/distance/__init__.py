"""Metrics, and the per-axis distances that they accumulate."""
