"""Factors of a regression's Hessian."""

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.cholesky import cholesky, invert_lower_triangular
from expfam_jax.core.precision import get_precision


def make_positive_definite(matrix: Array) -> Array:
    """Add its rounding error to the diagonal of a semidefinite `matrix`, and put 1 in place of a zero."""
    diagonal = jnp.diagonal(matrix)
    return matrix + jnp.diag(jnp.where(diagonal == 0, 1, 16 * len(matrix) * get_precision().eps * diagonal))


def compute_inverse_factor(matrix: Array) -> Array:
    """Return the upper triangular W for which `W @ W.T` is the inverse of `matrix`."""
    return invert_lower_triangular(cholesky(matrix)).T


def compute_variance_inflation(matrix: Array, inverse_factor: Array) -> Array:
    """Return the greatest product of a diagonal entry of `matrix` with that of its inverse."""
    return jnp.max(jnp.sum(inverse_factor**2, axis=1) * jnp.diagonal(matrix))
