"""The stages of a fit on one coordinate."""
