"""Bounds on how far a feature that no node shows could raise the log density.

Each bounded subexpression of phi and h, such as a comparison or a bump, is given its full range. The rest is
evaluated at a point.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Function
from expfam_jax.integration.integrand import Integrand, compute_exponent
from expfam_jax.integration.search.operations import SINUSOIDS
from expfam_jax.integration.search.program import trace_program
from expfam_jax.supports import Support
from expfam_jax.supports.coordinates import CoordinateSystem
from expfam_jax.tracing.intervals.extension import IntervalExtension
from expfam_jax.tracing.intervals.interval import Interval, select_bounds

MAX_LOG_AMPLITUDE = 500
"""A feature counts as negligible where the log density around it is this far below the tolerance."""

_DEFAULT_POINT_COUNT = 4


def bound_amplitude(integrand: Integrand, eta: Array, x: Array | None = None) -> Array:
    """Return the greatest range of the log density at the points `x`: by default, at a few central ones."""
    if x is None:
        x = CoordinateSystem(integrand.support).sample_points((1.0,), _DEFAULT_POINT_COUNT)[0]
    low, high = _enclose_at_points(integrand.functions, integrand.support, x)
    ranges = jnp.max(jnp.where(jnp.isfinite(high - low), high - low, 0), axis=1)
    coefficients = jnp.abs(jnp.append(eta, jnp.ones(len(ranges) - len(eta), eta.dtype)))
    return jnp.minimum(dot(coefficients, ranges), MAX_LOG_AMPLITUDE)


def bound_exponent(integrand: Integrand, eta: Array, x: Array, values: Array) -> Array:
    """Return an upper bound on the log density beside the points `x`, at which it has `values`.

    Where `values` are finite it exceeds them by at most the amplitude at central points, since a product of
    an indicator and a trend would otherwise have no negligible tail.
    """
    low, high = _enclose_at_points(integrand.functions, integrand.support, x)
    log_base = integrand.support.log_measure(x) + jnp.sum(high[len(eta) :], axis=0)
    statistics = jnp.where(eta[:, None] < 0, low[: len(eta)], high[: len(eta)])
    bounds = compute_exponent(eta, jnp.concatenate([log_base[None], statistics]))
    limits = jnp.where(values > -jnp.inf, values + bound_amplitude(integrand, eta), bounds)
    return jnp.fmax(values, jnp.fmin(bounds, jnp.where(limits < jnp.inf, limits, -jnp.inf)))


def _enclose_at_points(functions: Sequence[Function], support: Support, x: Array) -> Interval:
    """Return bounds with a row for each entry of `functions`, and a column for each point of `x`."""
    program, arrays = trace_program(functions, support)
    graph, dtype = program.graph, get_precision().dtype
    enclose = IntervalExtension(graph, graph.outputs, dict(enumerate(arrays, 1)), jnp, dtype)
    ranges: dict[int, Interval] = {}
    infinity = jnp.full((*support.event_shape, 1), math.inf, dtype)
    enclose(Interval(-infinity, infinity), ranges.setdefault)

    def widen(index: int, bounds: Interval) -> Interval:
        if graph.nodes[index].name in SINUSOIDS:  # so that its costly bounds at the points are never computed
            return ranges[index].map(lambda bound: jnp.broadcast_to(bound, bounds.low.shape))
        low, high = ranges[index]
        return select_bounds(jnp, jnp.isfinite(high - low), ranges[index], bounds)

    points = jnp.moveaxis(x, 0, -1)
    outputs = enclose(Interval(points, points), widen)
    as_rows = lambda bound: jnp.broadcast_to(bound, (*bound.shape[:-1], len(x))).reshape(-1, len(x))
    return Interval(*(jnp.concatenate([*map(as_rows, bounds)]) for bounds in zip(*outputs, strict=True)))
