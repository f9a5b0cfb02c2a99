"""Integrals and sums over one coordinate."""
