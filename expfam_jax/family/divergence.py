"""Kullback-Leibler divergence."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.pytree import Batched, Pytree, is_traced
from expfam_jax.data.arrays import read_floats
from expfam_jax.data.observations import read_observations
from expfam_jax.data.types import DataLike
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family.distribution import Distribution, Exponent
from expfam_jax.integration.search.locate import locate_features
from expfam_jax.supports import Finite, Line, Product, Space, Support


def kl(p: Distribution | DataLike, q: Distribution, *, weights: DataLike | None = None) -> Array:
    """Compute the Kullback-Leibler divergence KL(p || q) = E_p[log p - log q], in nats.

    Args:
        p: a `Distribution` on the same support as `q`, of any family. Or, on a discrete support,
            observations of shape `(*batch, n, *event)`, which represent their empirical distribution.
        q: a `Distribution`.
        weights: the frequency of each observation, of shape `(*batch, n)`.

    Returns:
        An array with the broadcast batch shape of `p` and `q`. It is `inf` if p has mass where q has none.

    Raises:
        TypeError: if `q` is not a `Distribution`.
        ValueError: if the supports differ, if `p` is observations on a continuous support, or if `weights` is
            given with a `Distribution`.

    Examples:
        >>> p, q = (ef.named.Exponential().from_params(rate=rate) for rate in (1.0, 2.0))
        >>> print(f"{ef.kl(p, q):.6f}")  # 1 - log 2
        0.306853
    """
    if not isinstance(q, Distribution):
        raise TypeError(f"q must be a Distribution, but is of type {type(q).__name__}.")
    support = q.family.support
    if isinstance(p, Distribution):
        if weights is not None:
            raise ValueError("weights applies only to observations, but p is a Distribution.")
        p, q = p._unwrap(), q._unwrap()
        if (divergence := p._compute_closed_form_kl(q)) is not None:
            return _clip_negative(divergence)
        if not _is_same_set(p.family.support, support):
            raise ValueError(f"KL needs one support, but p is on {p.family.support} and q is on {support}.")
        p, q = p._to_integrable()._locate_features(), q._to_integrable()._locate_features()
        return _integrate_kl(p, q, q._compute_log_partition() - p._compute_log_partition())
    if not support.discrete:
        raise ValueError(
            f"p is observations, which have no density on {support}, so their KL from q is infinite. "
            "Compare densities by q.log_prob(x).mean() instead."
        )
    x, weights = read_observations(support, p, weights, "p", read_floats)
    weights = np.ones(x.shape[-1 - len(support.event_shape)], x.dtype) if weights is None else weights
    return _compute_empirical_kl(x, weights, q._prepare_for_jit())


@cached_jit
def _clip_negative(value: Array) -> Array:
    """Raise a divergence that rounding made negative to zero, and keep its derivatives."""
    return value - jax.lax.stop_gradient(jnp.minimum(value, 0))


def _is_same_set(first: Support, second: Support) -> bool:
    """Return whether two supports have the same points. Traced points or endpoints are assumed equal."""
    if isinstance(first, Space) or isinstance(second, Space):
        if (
            isinstance(first, Product)
            and isinstance(second, Product)
            and len(first.factors) == len(second.factors)
        ):
            return all(map(_is_same_set, first.factors, second.factors))
        return repr(first) == repr(second)
    if (
        first.discrete != second.discrete
        or first.is_enumerable != second.is_enumerable
        or first.is_periodic != second.is_periodic
    ):
        return False
    with jax.ensure_compile_time_eval():
        extents = [_get_extent(support) for support in (first, second)]
    return is_traced(extents) or all(
        np.shape(a) == np.shape(b) and np.all(a == b) for a, b in zip(*extents, strict=True)
    )


def _get_extent(support: Support) -> tuple[Any, ...]:
    """Return the points of an enumerable support, and otherwise its endpoints."""
    if isinstance(support, Finite):
        return (support.points,)
    assert isinstance(support, Line)
    return (np.arange(support.ends[0], support.ends[1] + 1),) if support.is_enumerable else support.ends


class _LogRatio(Pytree):
    """The difference of two exponents where both are finite, and an indicator that the second is -inf."""

    first: Exponent
    second: Exponent

    def __call__(self, x: Array) -> Array:
        first, second = self.first(x), self.second(x)
        is_singular = second == -jnp.inf
        return jnp.concatenate(
            [jnp.where(is_singular | (first == -jnp.inf), 0, first - second), is_singular.astype(x.dtype)]
        )


@cached_jit
def _integrate_kl(p: Distribution, q: Distribution, offset: Array) -> Array:
    """Return the mean under `p` of the difference of the exponents, plus `offset`, which is A_q - A_p."""

    def compute_element(p: Distribution, q: Distribution, offset: Array) -> Array:
        ratio = _LogRatio(Exponent(p.family._integrand, p.eta), Exponent(q.family._integrand, q.eta))
        sources = p._extra_breakpoints, q._extra_breakpoints, q.family._integrand.breakpoints
        breakpoints = [points for points in sources if points is not None]
        features = locate_features(q.family._integrand).features
        mean, singular_mass = p._compute_mean(
            ratio, features, jnp.concatenate(breakpoints) if breakpoints else None
        )
        return _clip_negative(jnp.where(singular_mass > 0, jnp.inf, mean) + offset)

    return vectorize(compute_element, p, q, Batched(offset, 0))


@cached_jit
def _compute_empirical_kl(x: Array, weights: Array, q: Distribution) -> Array:
    """Return the divergence of `q` from the empirical distribution of `x`, or NaN for a negative weight."""

    def compute_element(x: Array, weights: Array, q: Distribution) -> Array:
        x = jnp.where((weights > 0).reshape(-1, *[1] * (x.ndim - 1)), x, q.family.support.any_point())
        points, point_indices = jnp.unique(x, axis=0, size=len(x), return_inverse=True)
        frequencies = jax.ops.segment_sum(weights, point_indices.reshape(-1), len(x)) / jnp.sum(weights)
        is_observed = frequencies != 0
        log_ratios = jnp.log(jnp.where(is_observed, frequencies, 1)) - q.log_prob(points)
        terms = frequencies * jnp.where(is_observed, log_ratios, 0)
        return jnp.where(jnp.all(weights >= 0), jnp.sum(terms), jnp.nan)

    return vectorize(
        compute_element, Batched(x, len(q.family.support.event_shape) + 1), Batched(weights, 1), q
    )
