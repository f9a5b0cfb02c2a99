"""Fits, log Z and draws for supports that are too large for an exact sum or integral."""
