"""Fits by numerical integration: on a fixed rule that is verified afterwards, or on an adaptive mesh."""
