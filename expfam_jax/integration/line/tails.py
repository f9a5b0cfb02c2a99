"""The tails of a line: the range in which the integrand can be evaluated, and the extrapolation beyond."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.integration.integrand import (
    Integrand,
    compute_exponent,
    compute_positive_ratios,
    estimate_rounding_error,
)
from expfam_jax.integration.line.axes import Axis
from expfam_jax.integration.line.panels import SegmentEstimate, estimate_moments
from expfam_jax.integration.smoothness import is_divergent_tail

# This rule is exact for derivatives of log Z to order 7, if log h and phi are linear in u.
_LAGUERRE_NODES, _LAGUERRE_WEIGHTS = np.polynomial.laguerre.laggauss(4)
# Within this |u|, log h = -inf is a true zero. Beyond it, that value is treated as overflow.
_MAX_ZERO_COORDINATE = 40
# A slower decay may come from a term that converges to a constant, on top of a constant tail.
_MIN_DECAY_RATE = 1e-7


class Tail(NamedTuple):
    """A tail beyond an edge, in which log h and phi are linear in u and the integrand is exp(-rate * u)."""

    edge: Array
    """The last x that panels cover."""
    step_size: Array
    """The signed step in u, from the edge inwards, between the three points that set the slopes."""
    rate: Array
    is_present: Array
    integrand_values: Array
    """`Integrand.evaluate` extrapolated to the nodes, with log dx/du added to the first row."""
    weights: Array


class TailDiagnosis(NamedTuple):
    """The mass and moments of a tail, and the integrals that diverge in it."""

    estimate: SegmentEstimate
    diverges: Array
    infinite_mean: Array
    """For each statistic, 0 if its mean is finite, and otherwise inf or -inf."""
    infinite_variance: Array


def find_tails(integrand: Integrand, axis: Axis, eta: Array) -> tuple[Tail, TailDiagnosis]:
    """Return the lower and the upper tail, stacked. A finite endpoint of the integers has no tail."""
    support: Any = integrand.support
    ends = get_precision().to_array(support.ends if support.discrete else (-np.inf, np.inf))
    limits = jnp.stack([jnp.asarray(limit, eta.dtype) for limit in axis.chart.limits()])
    origin = axis.chart.to_coordinate(jnp.clip(0, *ends)) if support.discrete else jnp.zeros((), eta.dtype)
    usable_limits = jax.vmap(lambda limit: _find_usable_limit(integrand, axis, eta, origin, limit))(limits)
    is_present = jnp.asarray(np.isinf(ends))
    edges = jnp.where(
        is_present, axis.round_edge(axis.chart.to_point(usable_limits)), ends + np.arange(2, dtype=ends.dtype)
    )
    step_sizes = jnp.sign(origin - limits) * jnp.maximum(
        jnp.abs(usable_limits) / 16, jnp.minimum(0.25, jnp.abs(usable_limits) / 4)
    )
    return jax.vmap(lambda *tail: _diagnose_tail(integrand, axis, eta, *tail))(edges, step_sizes, is_present)


def _find_usable_limit(integrand: Integrand, axis: Axis, eta: Array, origin: Array, limit: Array) -> Array:
    """Return the farthest u toward `limit` at which the exponent is finite and exceeds its rounding error."""
    fractions = get_precision().to_array(np.linspace(0, 1, 24))

    def shrink_bracket(bracket: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        inner, outer, iteration = bracket
        u = inner + (outer - inner) * fractions
        integrand_values = integrand.evaluate(axis.round_edge(axis.chart.to_point(u)))
        value, rounding_error = (
            compute_exponent(eta, integrand_values),
            estimate_rounding_error(eta, integrand_values),
        )
        is_in_range = (
            jnp.maximum(jnp.max(jnp.abs(integrand_values), axis=0), rounding_error / get_precision().eps)
            < get_precision().huge / 1e3
        )
        is_usable = is_in_range & (rounding_error < 1e-3 * (1 + jnp.abs(value)))
        is_usable |= (integrand_values[0] == -jnp.inf) & (jnp.abs(u) < _MAX_ZERO_COORDINATE)
        last = jnp.max(jnp.where(is_usable, jnp.arange(len(u)), 0))
        return u[last], u[jnp.minimum(last + 1, len(u) - 1)], iteration + 1

    def should_continue(bracket: tuple[Array, Array, Any]) -> Array:
        inner, outer, iteration = bracket
        return (jnp.abs(outer - inner) > 0.02 * jnp.abs(inner)) & (iteration < 8)

    return lax.while_loop(should_continue, shrink_bracket, (origin, limit, 0))[0]


def evaluate_last_points(
    integrand: Integrand, axis: Axis, edge: Array, step_size: Array
) -> tuple[Array, Array]:
    """Return the integrand values at `edge` and at two points inside it, and the two gaps in u."""
    inner = axis.round_edge(
        axis.chart.to_point(axis.chart.to_coordinate(edge) + step_size * get_precision().to_array([1, 2]))
    )
    x = jnp.concatenate([edge[None], inner])
    u = axis.chart.to_coordinate(x)  # of x as it was rounded
    return integrand.evaluate(x).at[0].add(axis.chart.compute_log_jacobian(u)), jnp.abs(jnp.diff(u))


def extrapolate_values(integrand_values: Array, gaps: Array, rate: Array) -> Array:
    """Extrapolate the result of `evaluate_last_points` to the nodes of a tail."""
    slopes = (integrand_values[:, :1] - integrand_values[:, 1:2]) / gaps[0]
    return integrand_values[:, :1] + slopes * (get_precision().to_array(_LAGUERRE_NODES) / rate)


def measure_rate(rate: Array, log_masses: Array) -> Array:
    """Return a tail's `rate` up to a constant, as a function of the log masses at its nodes."""
    return rate * (log_masses[..., 0] - log_masses[..., 1]) / float(_LAGUERRE_NODES[1] - _LAGUERRE_NODES[0])


def _diagnose_tail(
    integrand: Integrand, axis: Axis, eta: Array, edge: Array, step_size: Array, is_present: Array
) -> tuple[Tail, TailDiagnosis]:
    integrand_values, gaps = evaluate_last_points(integrand, axis, edge, step_size)
    values, rounding_error = (
        compute_exponent(eta, integrand_values),
        4 * jnp.max(estimate_rounding_error(eta, integrand_values)) + 16 * get_precision().eps,
    )
    is_present &= values[0] != -jnp.inf
    decay = (values[1] - values[0]) / gaps[0]
    is_decaying = (decay * gaps[0] > rounding_error) & (decay > _MIN_DECAY_RATE)
    rate = jnp.where(is_decaying, decay, 1e-2)  # distant nodes penalize a tail that does not decay

    weights = get_precision().to_array(_LAGUERRE_WEIGHTS * np.exp(_LAGUERRE_NODES))
    tail = Tail(
        edge,
        step_size,
        rate,
        is_present,
        extrapolate_values(integrand_values, gaps, rate),
        jnp.where(is_present, weights / rate, 0),
    )
    log_densities = jnp.where(
        is_present, values[0] - jnp.log(rate) - get_precision().to_array(_LAGUERRE_NODES), -jnp.inf
    )
    estimate, _, _ = estimate_moments(
        log_densities, jnp.asarray(weights), jnp.nan_to_num(tail.integrand_values[1:])
    )

    # The error due to curvature grows with the square of the distance that the tail covers.
    growth = (1 + 1 / (rate * gaps[0])) ** 2
    mass_error = jnp.where(
        is_decaying & ~_has_dominant_growth(eta, integrand_values, gaps),
        jnp.minimum(_measure_curvature(values, gaps) * growth, 1e6),
        jnp.nan,
    )
    statistics = integrand_values[1:].T
    curvatures = _measure_curvature(statistics, gaps)
    estimate = estimate._replace(
        mass_error=jnp.where(is_present, mass_error, 0),
        mean_error=jnp.where(is_present, curvatures * growth, 0),
    )

    log_sizes = jnp.log(jnp.abs(statistics))
    is_curved = is_present & (curvatures > 1e-3 * jnp.abs(statistics[0])) & (log_sizes[0] > log_sizes[1])
    is_mean_infinite, is_variance_infinite = (
        is_curved
        & is_divergent_tail(
            values[:, None] + power * log_sizes,
            gaps,
            rounding_error + 8 * get_precision().eps * jnp.abs(log_sizes[0]),
        )
        for power in (1, 2)
    )
    infinite_mean = jnp.where(is_mean_infinite, jnp.sign(statistics[0]) * jnp.inf, 0)
    return tail, TailDiagnosis(
        estimate,
        is_present & is_divergent_tail(values, gaps, rounding_error),
        infinite_mean,
        is_mean_infinite | is_variance_infinite,
    )


def _has_dominant_growth(eta: Array, integrand_values: Array, gaps: Array) -> Array:
    """Return True if an increasing term gains on the others, and so dominates past the largest float."""
    ratios, change_ratios = (
        compute_positive_ratios(eta, integrand_values),
        compute_positive_ratios(eta, integrand_values[:, :2] - integrand_values[:, 1:]),
    )
    ratio_slopes = (ratios[:2] - ratios[1:]) / gaps[:, None]
    is_steady = (ratios[2] > 0) & (ratio_slopes[1] > 0) & (ratio_slopes[0] > 0.97 * ratio_slopes[1])
    # A large constant term alone makes a ratio of values grow, but not a ratio of differences.
    return jnp.any(is_steady & (change_ratios[0] > 1.01 * change_ratios[1]))


def _measure_curvature(values: Array, gaps: Array) -> Array:
    """Return the distance of the outermost of three `values` from the line through the other two."""
    return jnp.abs(values[0] - values[1] - (values[1] - values[2]) * (gaps[0] / gaps[1]))
