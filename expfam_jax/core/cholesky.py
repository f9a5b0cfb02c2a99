"""Cholesky factors and their inverses, for batches of any size.

No batch is given to LAPACK: on a CPU with few cores, two such calls at once can deadlock.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.settings import is_cpu_backend, with_standard_promotion

# Up to these sizes, a matrix is processed row by row, across the whole batch: unrolled, or in a loop.
_MAX_UNROLLED_SIZE, _MAX_LOOPED_SIZE = 3, 16


def _call_lapack(function: Any, matrix: Array) -> Array:
    return (jax.custom_batching.sequential_vmap(function) if is_cpu_backend() else function)(matrix)


def _loop_over_rows(step: Any, state: Any, size: int) -> Any:
    if size > _MAX_UNROLLED_SIZE:
        return lax.fori_loop(0, size, step, state)
    for j in range(size):
        state = step(j, state)
    return state


@jax.custom_jvp
def cholesky(matrix: Array) -> Array:
    """Return the lower triangle L for which `L @ L.T` is a symmetric matrix, or NaN if there is none."""
    if len(matrix) > _MAX_LOOPED_SIZE:
        return _call_lapack(jnp.linalg.cholesky, matrix)
    index = jnp.arange(len(matrix))

    def eliminate(j: Any, rows: Array) -> Array:
        """The rows before j are those of L.T, and the others are what is left of the matrix."""
        row = jnp.where(index >= j, rows[j] / jnp.sqrt(jnp.where(rows[j, j] > 0, rows[j, j], jnp.nan)), 0)
        return jnp.where(index[:, None] == j, row, rows - row[:, None] * row)

    return _loop_over_rows(eliminate, (matrix + matrix.T) / 2, len(matrix)).T


@cholesky.defjvp
@with_standard_promotion
def _compute_cholesky_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    inverse = invert_lower_triangular(factor := cholesky(*primals))
    whitened_tangent = dot(dot(inverse, (tangents[0] + tangents[0].T) / 2), inverse.T)
    return factor, dot(factor, jnp.tril(whitened_tangent) - jnp.diag(jnp.diagonal(whitened_tangent)) / 2)


@jax.custom_jvp
def invert_lower_triangular(triangle: Array) -> Array:
    """Return the inverse of a lower triangular matrix."""
    identity, index = jnp.eye(len(triangle), dtype=triangle.dtype), jnp.arange(len(triangle))[:, None]
    if len(triangle) > _MAX_LOOPED_SIZE:
        return _call_lapack(
            lambda lower: jax.scipy.linalg.solve_triangular(
                lower, np.eye(len(lower), dtype=lower.dtype), lower=True
            ),
            triangle,
        )

    def eliminate(j: Any, rows: Array) -> Array:
        row = rows[j] / triangle[j, j]
        return jnp.where(index == j, row, rows - triangle[:, j, None] * row)

    return _loop_over_rows(eliminate, identity, len(triangle))


@invert_lower_triangular.defjvp
@with_standard_promotion
def _compute_inverse_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    inverse = invert_lower_triangular(*primals)
    return inverse, -dot(inverse, dot(jnp.tril(tangents[0]), inverse))


def invert_positive_definite(matrix: Array) -> Array:
    """Return the inverse of a positive definite matrix."""
    inverse = invert_lower_triangular(cholesky(matrix))
    return dot(inverse.T, inverse)


def compute_log_determinant(triangle: Array) -> Array:
    """Return the log determinant of `triangle @ triangle.T`."""
    return 2 * jnp.sum(jnp.log(jnp.diagonal(triangle)))
