"""A test for separation that does not depend on how fast the likelihood approaches its limit.

Each row gives margins u that are linear in a direction d of the coefficients, and the row's likelihood never
falls along d if and only if all its margins are non-negative. The data are separated if some d has u >= 0
everywhere, and u > 0 somewhere. That is so exactly when -sum log(1 + u) has no minimum. The function is
self-concordant, so a Newton decrement below 1 at any point proves that it has one.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.regression.data import Data
from expfam_jax.regression.design import Design
from expfam_jax.regression.linalg import compute_inverse_factor, make_positive_definite
from expfam_jax.regression.model import Model
from expfam_jax.regression.objective import MeanLoss
from expfam_jax.regression.sums import get_max_tile_length

_MAX_STEP_COUNT = 100
# The multiples of a Newton step that the line search compares.
_STEP_SIZES = 2.0 ** np.arange(-16, 4)
# A decrement below 1 proves that there is a minimum. This leaves room for rounding error.
_MAX_DECREMENT = 0.5


class _Iterate(NamedTuple):
    step_count: Array
    direction: Array
    basis: Array
    """It whitens the previous Hessian, so that the next one is formed without a loss of digits."""
    has_minimum: Array


def is_separated(loss: MeanLoss, is_active: Array, is_needed: Array) -> Array:
    """Return whether the likelihood has no finite maximum in the active params; False unless `is_needed`.

    The response must have `margin_count` > 0, and the design must be orthonormal.
    """
    model, data, design = loss.model, loss.data, loss.design
    length = get_max_tile_length((model.param_count + len(_STEP_SIZES)) * model.response.margin_count)
    # Farther out, the rounding error of a margin that should be zero would decide the test.
    is_far = lambda last: jnp.linalg.norm(last.direction) > get_precision().eps ** -0.6

    def take_step(last: _Iterate) -> _Iterate:
        gradient, hessian = data.reduce_blocks(
            _sum_derivatives, model, design, last.direction, last.basis, tile_length=length
        )
        factor = compute_inverse_factor(make_positive_definite(hessian))
        whitened, basis = dot(gradient, factor), dot(last.basis, factor)
        trials = last.direction - get_precision().to_array(_STEP_SIZES)[:, None] * dot(basis, whitened)
        values = data.reduce_blocks(_sum_values, model, design, trials, tile_length=length)
        best = trials[jnp.argmin(jnp.where(jnp.isnan(values), jnp.inf, values))]
        return _Iterate(last.step_count + 1, best, basis, ~(jnp.sum(whitened**2) > _MAX_DECREMENT**2))

    basis = jnp.diag(is_active).astype(data.X.dtype)
    first = _Iterate(jnp.int32(0), jnp.zeros_like(basis[0]), basis, ~is_needed)
    should_continue = lambda last: ~last.has_minimum & ~is_far(last) & (last.step_count < _MAX_STEP_COUNT)
    return ~lax.while_loop(should_continue, take_step, first).has_minimum


def _build_margin_matrix(model: Model, design: Design, data: Data) -> Array:
    """Return a row for each margin of each row of `data`, and a column for each of the params."""
    signs = jnp.where(data.weights[:, None, None] == 0, 0, model.response.compute_margins(data))
    products = model.prepend_constant(design.transform_rows(data.X))[:, None, :, None] * signs[:, :, None]
    return products.reshape(-1, model.free_mask.size)[:, np.flatnonzero(model.free_mask)]


def _sum_derivatives(
    model: Model, design: Design, direction: Array, basis: Array, data: Data
) -> tuple[Array, Array]:
    matrix = _build_margin_matrix(model, design, data)
    scaled = dot(matrix, basis) / (1 + dot(matrix, direction))[:, None]
    return -jnp.sum(scaled, axis=0), dot(scaled.T, scaled)


def _sum_values(model: Model, design: Design, directions: Array, data: Data) -> Array:
    return -jnp.sum(jnp.log1p(dot(_build_margin_matrix(model, design, data), directions.T)), axis=0)
