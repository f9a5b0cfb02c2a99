"""Validating users' arguments and converting them to arrays, and formatting results as tables."""
