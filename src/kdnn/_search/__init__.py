"""Searches: they validate and sort queries, choose an engine, and size the results."""
