"""Declarations, validation and parsing of every option. This package does not import NumPy."""
