"""Exact sums over supports of spins, bits and strings that are too large to enumerate in memory."""
