"""Integrals and sums over several coordinates."""
