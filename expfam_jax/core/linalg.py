"""Small dense linear algebra, shaped to be fast under `vmap`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.precision import get_precision

# Up to this size, arithmetic written out term by term fuses into one loop, and beats a library call.
UNROLLED_SIZE = 8
_MAX_UNROLLED_SOLVE_SIZE = 11
_MIN_BLOCKED_ARGMAX_LENGTH = 64
_REDUCTIONS: dict[Any, Any] = {
    jnp.add: lambda matrix, axis=None: jnp.sum(matrix, axis, promote_integers=False),
    jnp.maximum: jnp.max,
    jnp.minimum: jnp.min,
    jnp.logical_or: jnp.any,
}


def dot(a: Any, b: Any) -> Array:
    """Return `a @ b` at full precision, which is not the default for float32 on a GPU."""
    # Float64 is always at full precision, and asking for it puts some CPU kernels on a slow path.
    return jnp.matmul(a, b, precision="highest" if get_precision().dtype == np.float32 else "default")


def materialize(matrix: Array, one: Array) -> Array:
    """Make the compiler store `matrix`, by dividing it by a row `one` of ones that it cannot fold away.

    It stores a quotient, whereas it would recompute each sine at every use.
    """
    return jnp.stack([row / one for row in matrix]) if 0 < len(matrix) <= UNROLLED_SIZE else matrix / one


def reduce_rows(
    operation: Callable[[Any, Any], Any], matrix: Array, transform_row: Callable[..., Array] = lambda row: row
) -> Array:
    """Reduce `transform_row(row)` over the first axis, by one of `_REDUCTIONS`.

    A few rows are unrolled, so that the matrix is never stored and the reduction needs no kernel of its own.
    """
    if len(matrix) > UNROLLED_SIZE:
        return _REDUCTIONS[operation](transform_row(matrix), axis=0)
    return functools.reduce(operation, map(transform_row, matrix))


def reduce_vector(operation: Callable[[Any, Any], Any], vector: Array) -> Array:
    """Reduce a vector. A short one is first reduced in blocks, which a CPU does with vector instructions."""
    for width in 64, 16:
        if len(vector) % width == 0 and width < len(vector) <= width * UNROLLED_SIZE:
            vector = reduce_rows(operation, vector.reshape(-1, width))
    return _REDUCTIONS[operation](vector)


def find_argmax(values: Array) -> Array:
    """Return `argmax` along the last axis. It is far slower than `max` on a CPU, so find a block first."""
    length = values.shape[-1]
    run_length = math.gcd(length, 2 ** (length.bit_length() // 2))
    if length < _MIN_BLOCKED_ARGMAX_LENGTH:
        return jnp.argmax(values, axis=-1)
    if run_length < 8:
        indices = jnp.where(values == jnp.max(values, axis=-1, keepdims=True), jnp.arange(length), length - 1)
        return jnp.min(indices, axis=-1)
    blocks = values.reshape(*values.shape[:-1], -1, run_length)
    block_index = jnp.argmax(jnp.max(blocks, axis=-1), axis=-1)
    block = jnp.take_along_axis(blocks, block_index[..., None, None], axis=-2, mode="promise_in_bounds")[
        ..., 0, :
    ]
    return run_length * block_index + jnp.argmax(block, axis=-1)


def combine_rows(coefficients: Array, matrix: Array, origin: Array | None = None) -> Array:
    """Return `coefficients @ (matrix - origin)`, where `origin` has a number for each row."""
    if len(matrix) > UNROLLED_SIZE:
        return dot(coefficients, matrix if origin is None else matrix - origin[:, None])
    rows = matrix if origin is None else map(jnp.subtract, matrix, origin)
    if coefficients.ndim > 1:
        coefficients = coefficients.T.reshape(coefficients.shape[::-1] + (1,) * (matrix.ndim - 1))
    return functools.reduce(jnp.add, map(jnp.multiply, coefficients, rows))


def compute_weighted_gram(matrix: Array, weights: Array) -> Array:
    """Return `(matrix * weights) @ matrix.T`. On a CPU, a batch of tiny products is faster row by row."""
    if len(matrix) > UNROLLED_SIZE:
        return dot(matrix * weights, matrix.T)
    return jnp.stack([dot(matrix, row * weights) for row in matrix])


def reduce_jointly(
    sums: Sequence[Array] = (), minima: Sequence[Array] = ()
) -> tuple[list[Array], list[Array]]:
    """Return sums and minima of vectors of one length, in one pass that fuses with what computes them."""
    operations = [lax.add] * len(sums) + [lax.min] * len(minima)
    initial_values = [np.zeros((), row.dtype) for row in sums] + [
        np.array(np.inf, row.dtype) for row in minima
    ]

    def merge(first: Any, second: Any) -> list[Array]:
        return [operation(a, b) for operation, a, b in zip(operations, first, second, strict=True)]

    results = lax.reduce([*sums, *minima], initial_values, merge, (0,))
    return results[: len(sums)], results[len(sums) :]


def solve_positive_definite(matrix: Array, rhs: Array) -> Array:
    """Solve `matrix @ x = rhs` for a vector or a matrix. The result is NaN unless `matrix` is definite."""
    size = len(matrix)
    if size > _MAX_UNROLLED_SOLVE_SIZE:
        factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return jax.scipy.linalg.cho_solve((factor, True), rhs)
    # Gaussian elimination, which needs no pivoting here.
    rows = [[matrix[i, j] for j in range(i + 1)] for i in range(size)]
    solution = list(rhs)
    reciprocals = []
    for j in range(size):
        reciprocals.append(jnp.where(rows[j][j] > 0, 1 / rows[j][j], jnp.nan))
        for i in range(j + 1, size):
            ratio = rows[i][j] * reciprocals[j]
            solution[i] -= ratio * solution[j]
            for m in range(j + 1, i + 1):
                rows[i][m] -= ratio * rows[m][j]
    for j in reversed(range(size)):
        for i in range(j + 1, size):
            solution[j] -= rows[i][j] * solution[i]
        solution[j] *= reciprocals[j]
    return jnp.stack(solution)


class Basis(NamedTuple):
    """An orthonormal basis for the rows of a matrix."""

    transform: Array
    """`transform @ matrix` is orthonormal. The rows of dependent vectors are zero."""
    factor: Array
    """`factor.T @ transform @ matrix` equals the matrix."""
    relations: Array
    """For each dependent row, the combination of rows that vanishes; otherwise zero."""


def orthonormalize_rows(matrix: Array, magnitudes: Array) -> Basis:
    """Apply modified Gram-Schmidt to the rows of `matrix`.

    A row counts as dependent on earlier ones if its residual is within the rounding error of the
    `magnitudes` of the numbers that each row was computed from.
    """
    size = len(matrix)
    index = jnp.arange(size)

    def eliminate(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        matrix, combinations, factor = state
        row, combination = (
            lax.dynamic_index_in_dim(rows, j, keepdims=False, allow_negative_indices=False)
            for rows in state[:2]
        )
        products = dot(matrix, row)
        length = jnp.sqrt(reduce_rows(jnp.add, jnp.where(index == j, products, 0)))
        is_independent = length > 16 * get_precision().eps * combine_rows(jnp.abs(combination), magnitudes)
        products = jnp.where(is_independent & (index >= j), products / length, 0)
        coefficients = jnp.where(is_independent & (index > j), products / length, 0)[:, None]
        return (
            matrix - coefficients * row,
            combinations - coefficients * combination,
            jnp.where(index[:, None] == j, products, factor),
        )

    identity = jnp.eye(size, dtype=matrix.dtype)
    _, combinations, factor = lax.fori_loop(0, size, eliminate, (matrix, identity, 0 * identity))
    lengths = reduce_rows(jnp.add, factor * identity)[:, None]
    terms = jnp.abs(combinations) * magnitudes
    is_rounding_error = terms < get_precision().eps ** 0.75 * reduce_rows(jnp.maximum, terms.T)[:, None]
    relations = jnp.where((lengths > 0) | is_rounding_error, 0, combinations)
    return Basis(jnp.where(lengths > 0, combinations / lengths, 0), factor, relations)
