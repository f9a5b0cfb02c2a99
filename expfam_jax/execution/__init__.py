"""Batches, blocks, devices and compiled programs."""
