"""Reads a trace as NumPy columns, and single rows as objects."""
