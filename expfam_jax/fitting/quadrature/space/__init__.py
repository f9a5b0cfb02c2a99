"""The stages of a fit in several dimensions."""
