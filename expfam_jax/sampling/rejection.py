"""Rejection sampling of whole arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.data.keys import convert_to_threefry

Proposal = Callable[..., tuple[Array, Array]]
"""`propose(key, shape, *parameters)` returns draws and a mask of the rejected ones. It must accept a NaN."""

# After the first proposal for an array of at least this size, the rejected entries are gathered and redrawn.
_MIN_GATHER_SIZE = 2048
# The size of the array over the number of entries that one gather holds.
_GATHER_RATIO = 8


def draw_uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Draw uniform variates strictly between 0 and 1."""
    return jax.random.uniform(key, shape, get_precision().dtype, minval=get_precision().eps / 2)


def draw_normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Draw standard normal variates."""
    return jax.random.normal(key, shape, get_precision().dtype)


def draw_by_rejection(propose: Proposal, key: Array, shape: tuple[int, ...], *parameters: Any) -> Array:
    """Call `propose` until every entry is accepted. The draws have no derivatives."""
    parameters = lax.stop_gradient(parameters)
    first_key, key = jax.random.split(key)
    draws, is_rejected = propose(first_key, shape, *parameters)
    key = convert_to_threefry(key)
    if draws.size < _MIN_GATHER_SIZE:
        return _redraw_rejected(propose, key, draws, is_rejected, parameters)
    count = draws.size // _GATHER_RATIO

    def redraw_gathered(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, draws, is_rejected = state
        key, subkey = jax.random.split(key)
        (indices,) = jnp.nonzero(is_rejected, size=count, fill_value=draws.size)
        gathered = [
            jnp.broadcast_to(value, shape).ravel()[indices] if jnp.ndim(value) else value
            for value in parameters
        ]
        redrawn = _redraw_rejected(
            propose, subkey, jnp.zeros(count, draws.dtype), indices < draws.size, gathered
        )
        return (
            key,
            draws.at[indices].set(redrawn, mode="drop"),
            is_rejected.at[indices].set(False, mode="drop"),
        )

    initial = key, draws.ravel(), is_rejected.ravel()
    return lax.while_loop(lambda state: jnp.any(state[2]), redraw_gathered, initial)[1].reshape(shape)


def _redraw_rejected(
    propose: Proposal, key: Array, draws: Array, is_rejected: Array, parameters: Sequence[Any]
) -> Array:
    """Replace each rejected entry of `draws` by its first accepted proposal."""

    def redraw(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, draws, is_pending = state
        key, subkey = jax.random.split(key)
        proposals, is_rejected = propose(subkey, draws.shape, *parameters)
        return key, jnp.where(is_pending, proposals, draws), is_pending & is_rejected

    return lax.while_loop(lambda state: jnp.any(state[2]), redraw, (key, draws, is_rejected))[1]
