"""Markov chains for any phi, which run in parallel."""
