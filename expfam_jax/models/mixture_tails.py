"""The tails of a mixture, and their inverses. The components lie along the last axis of `weights`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.data.arrays import Numbers
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Distribution
from expfam_jax.solvers.roots import attach_root_derivatives
from expfam_jax.special.tails import reduce_to_smaller_tail

# A bound on the relative error of a mixture of discrete closed-form tails, in units of eps.
_DISCRETE_TAIL_ULPS = 256


def compute_tail(weights: Array, components: Distribution, x: Numbers, upper: bool) -> Array:
    """Return P(X > x) if `upper`, and otherwise P(X <= x)."""
    tail, opposite = (components.sf, components.cdf) if upper else (components.cdf, components.sf)
    probability = jnp.sum(weights * tail(x[..., None]), axis=-1)
    if not components.family.support.discrete:
        return probability
    # Near 1, only a probability that was rounded once is inverted to the same point.
    return jnp.where(probability > 0.5, 1 - jnp.sum(weights * opposite(x[..., None]), axis=-1), probability)


@cached_jit
def mix_log_tails(weights: Array, log_tails: Array) -> Array:
    """Return the log of the weighted sum of the components' tail probabilities, with relative accuracy."""
    complement = _mix_complements(weights, log_tails)
    is_near_one = complement < 0.5
    return jnp.where(
        is_near_one,
        jnp.log1p(-jnp.where(is_near_one, complement, 0)),
        jax.nn.logsumexp(log_tails, axis=-1, b=weights),
    )


def invert_tail(weights: Array, components: Distribution, q: Numbers, upper: bool) -> Array:
    """Return the smallest x with P(X > x) <= q if `upper`, and otherwise with P(X <= x) >= q."""
    family, precision, tolerance = components.family, get_precision(), None
    if family.support.discrete:
        tolerance = (
            _DISCRETE_TAIL_ULPS * precision.eps if family._has_explicit_log_partition else precision.tolerance
        )
    equation = weights, components, *reduce_to_smaller_tail(jnp.asarray(q), upper, tolerance)
    detached, level = lax.stop_gradient((components, q[..., None]))
    x = _bisect(detached.isf(level) if upper else detached.quantile(level), *lax.stop_gradient(equation))
    return x if family.support.discrete else attach_root_derivatives(x, _compute_residual, *equation)


def _mix_complements(weights: Array, log_tails: Array) -> Array:
    return -jnp.sum(weights * jnp.expm1(log_tails), axis=-1)


def _compute_residual(
    x: Array, weights: Array, components: Distribution, target: Array, is_upper: Array
) -> Array:
    """Return an increasing function of x that is 0 where the tail that `is_upper` selects equals `target`."""
    log_cdf = components.log_cdf(x[..., None])  # It determines both tails with relative accuracy.
    lower, upper = jnp.sum(weights * jnp.exp(log_cdf), axis=-1), _mix_complements(weights, log_cdf)
    # The terms are scaled by a constant, since the difference itself would underflow for a tiny target.
    scale = 1 / lax.stop_gradient(target)
    return jnp.where(is_upper, scale * target - scale * upper, scale * lower - scale * target)


@cached_jit
def _bisect(bounds: Array, weights: Array, components: Distribution, target: Array, is_upper: Array) -> Array:
    """Return the smallest float with a nonnegative residual, between the components' inverses `bounds`.

    Bisecting the floats' ordinals takes at most 64 steps at any scale, and ends exactly on a discrete point.
    """

    def halve_bracket(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, is_failed = state
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        residual = _compute_residual(_convert_from_ordinal(middle), weights, components, target, is_upper)
        is_open = low < high
        return (
            jnp.where(is_open & ~(residual >= 0), middle + 1, low),
            jnp.where(residual >= 0, middle, high),
            is_failed | is_open & jnp.isnan(residual),
        )

    is_invalid = jnp.any(jnp.isnan(bounds), axis=-1)
    ordinals = _convert_to_ordinal(jnp.where(is_invalid[..., None], 0, bounds))
    initial = jnp.min(ordinals, axis=-1), jnp.max(ordinals, axis=-1), is_invalid
    _, high, is_failed = lax.while_loop(lambda state: jnp.any(state[0] < state[1]), halve_bracket, initial)
    x = _convert_from_ordinal(high)
    return jnp.where(is_failed, jnp.nan, jnp.where(jnp.abs(x) < get_precision().tiny, 0, x))


def _convert_to_ordinal(x: Array) -> Array:
    """Return integers that are in the order of the floats x, and are consecutive for adjacent floats."""
    magnitude = lax.bitcast_convert_type(jnp.abs(x), np.dtype(f"i{x.dtype.itemsize}"))
    return jnp.where(x < 0, -magnitude, magnitude)


def _convert_from_ordinal(ordinal: Array) -> Array:
    magnitude = lax.bitcast_convert_type(jnp.abs(ordinal), get_precision().dtype)
    return jnp.where(ordinal < 0, -magnitude, magnitude)
