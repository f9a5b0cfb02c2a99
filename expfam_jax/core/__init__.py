"""Pytrees, statuses, precision, batching and linear algebra: nothing here knows of families."""
