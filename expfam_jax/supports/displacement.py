"""Coordinates u around a point of a continuous support, in which the support has no boundary.

They are those of a metric in which every boundary is infinitely far away: log x on a half line, the log odds
on an interval, the log ratios on a simplex, and the tangent plane of a sphere. At u = 0, the gradient and the
Laplacian in u are those of that metric. A sphere and a simplex have one redundant coordinate, along which the
point does not move.
"""

import jax.numpy as jnp
from jax import Array

from expfam_jax.supports.base import Line, Support
from expfam_jax.supports.charts import Identity, Log
from expfam_jax.supports.vectors import Euclidean, Simplex, Sphere


def count_displacement_axes(support: Support) -> int:
    """Return the length of the `u` that `displace_point` takes."""
    return sum(factor.dimension + isinstance(factor, Sphere | Simplex) for factor in support.factors)


def displace_point(support: Support, x: Array, u: Array) -> tuple[Array, Array]:
    """Return the point at the coordinates `u` around one point `x`, and the log Jacobian plus a constant."""
    components, log_jacobian, start = [], jnp.zeros((), x.dtype), 0
    for factor, component in support._split_components(x):
        stop = start + count_displacement_axes(factor)
        point, factor_log_jacobian = _displace_component(factor, component, u[start:stop])
        components.append(point[None])
        log_jacobian, start = log_jacobian + factor_log_jacobian, stop
    return support._join_components(components)[0], log_jacobian


def _displace_component(factor: Support, x: Array, u: Array) -> tuple[Array, Array | float]:
    if isinstance(factor, Line):
        return _displace_on_line(factor, x, u[0])
    if isinstance(factor, Euclidean | Sphere):
        return factor.canonicalize(x + u), 0.0
    if isinstance(factor, Simplex):
        total = jnp.sum(scaled := x * jnp.exp(u))
        return scaled / total, jnp.sum(u) - factor.dim * jnp.log(total)
    points, log_jacobians = factor.locate(factor.coordinates(x[None]) + u[:, None])
    return points[0], log_jacobians[0]


def _displace_on_line(line: Line, x: Array, u: Array) -> tuple[Array, Array | float]:
    """Move along `line.chart`, by formulas that are exact at u = 0 and finite at the endpoints."""
    chart, (low, high) = line.chart, line.ends
    if line.is_periodic or isinstance(chart, Identity):
        return x + u, 0.0
    if isinstance(chart, Log):
        return x + (x - chart.end) * jnp.expm1(u), u
    fraction = (x - low) / (high - low)
    growth = fraction * jnp.expm1(u)
    return x + (high - x) * growth / (1 + growth), u - 2 * jnp.log1p(growth)
