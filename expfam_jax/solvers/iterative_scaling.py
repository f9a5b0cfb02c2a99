"""Generalized iterative scaling, as an optax transformation."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array


def gis() -> optax.GradientTransformationExtraArgs:
    """Return generalized iterative scaling (Darroch and Ratcliff, 1972), a solver for bounded statistics.

    The statistics are shifted to be non-negative, and a slack statistic makes them sum to a constant C.
    Each parameter then steps by `(log target - log model) / C`, which never lowers the likelihood.

    Returns:
        An optax transformation. Its `update` takes `statistics`, the matrix of phi minus its target with
        shape `(size, point_count)`, and raises `ValueError` if that is None.

    Examples:
        >>> statistics = jnp.array([[-0.75, 0.25]])  # a coin whose target mean is 0.75
        >>> step, _ = ef.gis().update(jnp.array([-0.25]), None, statistics=statistics)
        >>> print(f"{step[0]:.4f}")  # log 3
        1.0986
    """
    return optax.GradientTransformationExtraArgs(_init, _update)


def _init(params: Any) -> optax.EmptyState:
    return optax.EmptyState()


def _update(
    updates: Any, state: Any, params: Any = None, *, statistics: Any = None, **extra: Any
) -> tuple[Array, Any]:
    if statistics is None:
        raise ValueError(
            "Iterative scaling needs the matrix of statistics, but this fit never forms it, so statistics is "
            "None. Use solver=ef.newton()."
        )
    targets = -jnp.min(statistics, axis=1)
    slack_target = jnp.max(jnp.sum(statistics, axis=0))
    slack = _compute_log_ratio(-jnp.sum(updates), slack_target)
    return (slack - _compute_log_ratio(updates, targets)) / (slack_target + jnp.sum(targets)), state


def _compute_log_ratio(excess: Array, target: Array) -> Array:
    """Return log(moment / target) for the moment `target + excess`, or 0 for a constant statistic."""
    return jnp.where(target > 0, jnp.log1p(excess / target), 0)
