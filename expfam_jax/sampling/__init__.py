"""Exact samplers of standard distributions, whose parameters broadcast to `shape`, and Markov chains."""
