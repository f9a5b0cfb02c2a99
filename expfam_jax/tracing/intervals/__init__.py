"""Interval arithmetic on the graph of a program, in NumPy on the host or in `jax.numpy` when traced."""
