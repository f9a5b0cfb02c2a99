"""Interpolation of many quantiles of one continuous distribution from a table of a few thousand."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.execution.batching import update_pending
from expfam_jax.execution.vectorize import map_row_blocks

# The table is evenly spaced in the log odds, and each cell has a polynomial through this many nodes.
_CELL_COUNT, _STENCIL_SIZE = 6144, 6
_TO_POWERS = np.linalg.inv(np.vander(np.arange(_STENCIL_SIZE) - (_STENCIL_SIZE // 2 - 1), increasing=True))
# Between the middle two nodes, the error is at most this fraction of the next finite difference.
_ERROR_FRACTION = 0.005
MIN_QUANTILE_COUNT = 4 * _CELL_COUNT
"""The table is slower than direct evaluation for fewer quantiles than this."""


def interpolate_quantiles(quantile: Callable[[Array], Array], q: Array) -> Array:
    """Return `quantile` of each entry of `q` to rounding accuracy, calling it where the table is worse."""
    eps = get_precision().eps
    max_log_odds = -0.6 * math.log(eps)
    step = 2 * max_log_odds / _CELL_COUNT
    log_odds = get_precision().to_array(
        step * (np.arange(_CELL_COUNT + _STENCIL_SIZE) - (_STENCIL_SIZE // 2 - 1)) - max_log_odds
    )
    nodes = map_row_blocks(jax.vmap(quantile), jax.nn.sigmoid(log_odds), 256)
    stencils = jnp.stack([nodes[j : j + _CELL_COUNT] for j in range(_STENCIL_SIZE)], axis=1)
    middle, width = stencils[:, _STENCIL_SIZE // 2 - 1], jnp.diff(stencils)[:, _STENCIL_SIZE // 2 - 1]
    # Near 1, rounding q moves its log odds by much more than one rounding.
    rounding_error = eps * (1e3 + 4 * jnp.exp(log_odds[:_CELL_COUNT])) / step
    is_accurate = _ERROR_FRACTION * jnp.abs(jnp.diff(nodes, _STENCIL_SIZE)) <= 4 * eps * jnp.abs(
        middle
    ) + rounding_error * jnp.abs(width)
    powers = jnp.sum((stencils - middle[:, None])[:, None] * get_precision().to_array(_TO_POWERS), axis=-1)
    powers = jnp.where(is_accurate[:, None], powers.at[:, 0].set(middle), jnp.nan)

    def interpolate(q: Array) -> Array:
        position = (jnp.log(q / (1 - q)) + max_log_odds) / step
        cell = jnp.clip(jnp.floor(position), 0, _CELL_COUNT - 1)
        value = jnp.polyval(powers[cell.astype(jnp.int32), ::-1], position - cell, unroll=_STENCIL_SIZE)
        return jnp.where((position >= 0) & (position <= _CELL_COUNT), value, jnp.nan)

    values = map_row_blocks(jax.vmap(interpolate), q, 32)
    return jax.lax.cond(
        jnp.any(jnp.isnan(values)),
        lambda: update_pending(values, jnp.isnan(values), quantile, q),
        lambda: values,
    )
