"""Fits by exact sums over a large finite support."""
