"""Encode, fit, evaluate and save the model of a table."""
