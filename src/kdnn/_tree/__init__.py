"""The data structure: it owns the arrays of a tree, and builds, updates, locks and serializes them."""
