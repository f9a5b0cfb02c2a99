"""Observations, moments, and the summaries that they reduce to."""
