"""The magnitudes of the numbers that an exact sum adds, whose rounding errors remain if they cancel."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.features.monomials import MonomialStatistics

# The mean rounding error of one addition is at most this fraction of eps times its result.
_MEAN_ROUNDING_FRACTION = 1 / 4


def compute_weight_magnitudes(terms: MonomialStatistics, eta: Array) -> Array:
    """Return for each monomial the sum of the absolute values of the terms of its weight."""
    absolute_terms = terms if terms.factors is None else terms._replace(factors=jnp.abs(terms.factors))
    return absolute_terms.compute_weights(jnp.append(1, jnp.abs(eta)))


def differentiate_in_eps(compute_log_partition: Callable[[Array], Array]) -> Array:
    """Return the derivative at 0. The tangent is small, so that sums of huge magnitudes do not overflow."""
    precision = get_precision()
    zero = jnp.zeros((), precision.dtype)
    return jax.jvp(compute_log_partition, (zero,), (zero + precision.eps,))[1] / precision.eps


def perturb_messages(messages: Array, eps: Array | None) -> Array:
    """Add to logarithmic `messages` their mean rounding error at the precision `eps`, unless that is None.

    The derivative of log Z in `eps` then weights each error by the probability of its state.
    """
    if eps is None:
        return messages
    magnitudes = lax.stop_gradient(jnp.where(jnp.isfinite(messages), jnp.abs(messages), 0))
    return messages + eps * _MEAN_ROUNDING_FRACTION * magnitudes
