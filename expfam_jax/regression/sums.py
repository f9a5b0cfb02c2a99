"""Sums of each row's loss and derivatives, and the length of the tiles of rows that they are taken over."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.execution.devices import get_block_size
from expfam_jax.regression.data import Data
from expfam_jax.regression.model import Model
from expfam_jax.regression.response import RowDerivatives

# The number of entries in a tile of rows that a CPU keeps in its cache.
_TILE_SIZE = 2**17
_MIN_TILE_LENGTH = 2048
# The number of entries in the largest matrix of products of pairs of columns.
_MAX_PAIR_MATRIX_SIZE = 2**19


class Sums(NamedTuple):
    """The total loss, and its derivatives in the coefficients."""

    loss: Array
    gradient: Array
    expected: Any = None
    observed: Any = None


def get_max_tile_length(row_size: int) -> int:
    """Return how many rows fit in a cache, if each needs memory for `row_size` numbers."""
    return max(get_block_size(_TILE_SIZE) // row_size, _MIN_TILE_LENGTH)


def apply_weights(derivatives: RowDerivatives, data: Data) -> RowDerivatives:
    """Multiply by each row's weight. A row of weight 0 gives zeros, even if its z is invalid."""
    weights = data.weights
    return jax.tree.map(lambda leaf: jnp.where(weights == 0, 0, weights * leaf), derivatives)


def sum_derivatives(
    model: Model, columns: Array, derivatives: RowDerivatives, needs_hessian: bool = True
) -> Sums:
    """Sum the weighted `derivatives` in z to derivatives in the coefficients of `columns`."""
    gradient = model.select_params(dot(derivatives.gradient, columns).T.ravel())
    weights = (derivatives.expected, derivatives.observed) if needs_hessian else ()
    hessians = jax.tree.map(functools.partial(compute_gram, model, columns), weights)
    return Sums(jnp.sum(derivatives.loss), gradient, *hessians)


def compute_gram(model: Model, columns: Array, weights: Array) -> Array:
    """Return the Gram matrix of `columns` over the params, for `weights` shaped like the row Hessians."""
    (row_count, column_count), predictor_count = columns.shape, len(weights)
    if predictor_count > 1:
        blocks = jnp.einsum("abn,ni,nj->iajb", weights, columns, columns, precision="highest")
        return model.select_params(blocks.reshape(column_count * predictor_count, -1))
    if model.shares_design and row_count * column_count**2 <= 2 * _MAX_PAIR_MATRIX_SIZE:
        # In this form, the Gram matrices of a whole batch are one matrix product.
        first, second = np.triu_indices(column_count)
        indices = np.zeros((column_count, column_count), np.int32)
        indices[first, second] = indices[second, first] = np.arange(len(first))
        return dot(weights[0, 0], columns[:, first] * columns[:, second])[indices]
    return dot(columns.T, columns * weights[0, 0][:, None])
