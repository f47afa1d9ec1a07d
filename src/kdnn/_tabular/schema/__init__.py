"""Infer what a table's columns hold and which role each has."""
