"""Traversals, which decide the leaves that a query visits."""
