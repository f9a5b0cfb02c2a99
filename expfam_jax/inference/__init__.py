"""Inference from an estimate: its status, its covariance, its messages and its tables."""
