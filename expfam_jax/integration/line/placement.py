"""Fixed quadrature rules around a sample. Every eta is valid on them, so an estimate must be verified."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import legendre

from expfam_jax.core.linalg import materialize
from expfam_jax.core.precision import get_precision
from expfam_jax.integration.location import Location
from expfam_jax.integration.rule import Rule
from expfam_jax.supports import Line
from expfam_jax.supports.charts import Identity

_GAUSS = legendre.leggauss(12)
_LOBATTO_SIZE = 13
# The log distances along a ray. Ratios of 1.4 detect the rise to a far mode, where one is likely.
_RAY_LOG_GROWTHS = np.append(0.34 * np.arange(14), [5, 6, 7.5, 10, 15, 25, 60, 150, 340, 690])


class Nodes(NamedTuple):
    """Points in increasing order of `u`, with their weights in the support's measure."""

    u: Array
    x: Array
    log_weights: Array

    def build_rule(self, support: Line, values: Array) -> Rule:
        """Return the rule on these nodes, from `Integrand.evaluate` at the flattened `x`."""
        log_weights = self.log_weights.reshape(-1)
        if support.is_periodic:
            values = materialize(values, jnp.where(jnp.isnan(log_weights), jnp.nan, 1))
        return Rule.from_unchecked_values(values, log_weights)


class Placement(NamedTuple):
    """Two independent rules of about equal accuracy, and rays that extend beyond them."""

    first: Nodes
    second: Nodes
    rays: Nodes
    """Each row of these `(rays, length)` arrays runs outwards. A weight is the length around its point."""
    reference: Array
    """The log masses, on the first rule, of a simple distribution that resembles the sample."""
    is_exact: Array
    """True if the rules contain every point between their endpoints."""


def build_placement(support: Any, breakpoints: Any, location: Location, size: int) -> Placement:
    """Return rules of about `size` nodes each: fewer on a circle or integers, and more with breakpoints."""
    if support.is_periodic:
        return _build_on_circle(support, breakpoints, location, 2 * size // 3)
    if support.discrete:
        return _build_on_integers(support, location, 2 * size // 3)
    return _build_on_interval(support, breakpoints, location, size)


def to_coordinate(support: Line, location: Location, x: Array, coordinates: Array) -> Array:
    """Return the coordinate `u` of the observations `x`, on the same branch as that of the nodes."""
    if not support.is_periodic:
        return coordinates[0]
    direction = jnp.arctan2(location.mean[1], location.mean[0])
    return direction + support.canonicalize(x - direction)


def to_point(support: Line, u: Array) -> Array:
    """Return the point x at the coordinate `u`."""
    return support.canonicalize(u) if support.is_periodic else support.chart.to_point(u)


def compute_range(support: Line, location: Location) -> tuple[Array, Array]:
    """Return a range of coordinates that contains the observations."""
    center, scale = compute_center_and_scale(support, location)
    if support.is_periodic:
        half_width = jnp.minimum(2 * jnp.linalg.norm(location.maximum - location.minimum) + scale, math.pi)
        return center - half_width, center + half_width
    return location.minimum[0] - scale / 100, location.maximum[0] + scale / 100


def compute_center_and_scale(support: Line, location: Location) -> tuple[Array, Array]:
    """Return the center and the scale of the sample in u. A sample of zero variance gets a default scale."""
    if support.is_periodic:
        scale = jnp.sqrt(jnp.sum(location.variance))
        return jnp.arctan2(location.mean[1], location.mean[0]), jnp.where(
            scale > 64 * get_precision().eps, scale, 1
        )
    center, scale = location.mean[0], jnp.sqrt(location.variance[0])
    if support.discrete:
        return center, jnp.maximum(scale, 0.5)
    is_resolved = (scale > 4 * get_precision().eps * jnp.abs(center)) & jnp.isfinite(scale)
    unit = jnp.where(center == 0, 1, jnp.abs(center)) if isinstance(support.chart, Identity) else 1
    return center, jnp.where(is_resolved, scale, unit)


def compute_log_reference(support: Line, location: Location, u: Array) -> Array:
    """Return the unnormalized log density at `u` of a Gaussian or von Mises fit to the sample."""
    center, scale = compute_center_and_scale(support, location)
    if support.is_periodic:
        length = jnp.sqrt(jnp.sum(location.mean**2))
        return length * (2 - length**2) / scale**2 * (jnp.cos(u - center) - 1)
    # Outliers keep some weight. Beyond them it decays fast: in a log coordinate, within a factor of e in x.
    unit = scale if isinstance(support.chart, Identity) else jnp.minimum(scale, 1)
    low, high = (
        jnp.minimum(location.minimum[0], center - unit),
        jnp.maximum(location.maximum[0], center + unit),
    )
    return (
        jnp.maximum(-(((u - center) / scale) ** 2) / 2, -12) - 2 * ((u - jnp.clip(u, low, high)) / unit) ** 2
    )


def _standardize_extremes(location: Location, center: Array, scale: Array) -> tuple[Array, Array]:
    """Return the minimum and the maximum observation, in units of `scale` from `center`."""
    low, high = (location.minimum[0] - center) / scale, (location.maximum[0] - center) / scale
    return jnp.minimum(low, -1), jnp.maximum(high, 1)


def _compute_window(support: Line, location: Location, center: Array, scale: Array, size: int) -> Array:
    """Return the endpoints of the rule in units of `scale`, which are further out on a long-tailed side."""
    extremes = jnp.abs(jnp.stack(_standardize_extremes(location, center, scale)))
    gaussian, exponential = 7.2 + 0.5 * extremes**2, 12 + 6 * extremes
    # In the logarithm of x, a power law is an exponential tail. It is likely at a finite endpoint.
    has_exponential_tail = jnp.isfinite(jnp.stack(support.ends)) | (extremes > extremes[::-1])
    half_widths = (
        gaussian
        if isinstance(support.chart, Identity)
        else jnp.where(has_exponential_tail, exponential, gaussian)
    )
    return half_widths * get_precision().to_array([-1, 1]) * max(1, size / 192)


def _build_on_interval(support: Line, breakpoints: Any, location: Location, size: int) -> Placement:
    """Return nodes that are uniform in t, where u = center + 1.5 scale sinh t."""
    chart, (center, scale) = support.chart, compute_center_and_scale(support, location)
    half_widths = _compute_window(support, location, center, scale, size)
    if (
        breakpoints is not None
    ):  # splines have exponential tails, and composite rules have enough nodes for them
        half_widths *= 3
    window, unit = jnp.clip(center + scale * half_widths, *chart.limits()), 1.5 * scale
    start, stop = jnp.arcsinh((window - center) / unit)
    if breakpoints is None:
        rules = _build_interleaved_rules(start, stop, size)
    else:
        inside = jnp.clip(breakpoints, *support.ends)
        rules = _build_composite_rules(
            start, stop, jnp.arcsinh((chart.to_coordinate(inside) - center) / unit), size
        )

    def build_nodes(t: Array, log_weights: Array) -> Nodes:
        growth = jnp.exp(t)
        u = center + unit * (growth - 1 / growth) / 2
        return Nodes(
            u,
            chart.to_point(u),
            log_weights + jnp.log(unit * (growth + 1 / growth) / 2) + chart.compute_log_jacobian(u),
        )

    first, second = (build_nodes(*rule) for rule in rules)
    steps = (scale * half_widths)[:, None] * get_precision().to_array(
        np.expm1(np.minimum(_RAY_LOG_GROWTHS, math.log(get_precision().huge) - 9))
    )
    if not isinstance(chart, Identity):  # a far mode may be a power of x as well as of u
        steps = jnp.concatenate([steps, get_precision().to_array([-_RAY_LOG_GROWTHS, _RAY_LOG_GROWTHS])])
    u = jnp.clip(jnp.tile(window, len(steps) // 2)[:, None] + steps, *chart.limits())
    rays = Nodes(u, chart.to_point(u), chart.compute_log_jacobian(u) + jnp.log(scale))
    reference = (
        first.log_weights
        - chart.compute_log_jacobian(first.u)
        + compute_log_reference(support, location, first.u)
    )
    return Placement(first, second, rays, reference, jnp.array(False))


def _build_on_circle(support: Line, breakpoints: Any, location: Location, size: int) -> Placement:
    """Return nodes that are uniform in t, where the angle from the mean direction is t - a sin t."""
    center, scale = compute_center_and_scale(support, location)
    if breakpoints is None:
        # The nodes are never exactly uniform, since two uniform rules can agree on a wrong length for an arc.
        concentration = jnp.clip(1 - 2.5 * scale, 0.1, 0.999)
        t = math.tau * (np.arange(size) + np.array([[0.1], [0.6]])) / size - math.pi
        t, sine, cosine = (get_precision().to_array(array) for array in (t, np.sin(t), np.cos(t)))
        rules: Any = zip(
            t - concentration * sine, jnp.log(math.tau / size * (1 - concentration * cosine)), strict=True
        )
    else:
        edges = support.canonicalize(jnp.append(breakpoints, math.pi) - center)
        rules = _build_composite_rules(-math.pi, math.pi, edges, size)
    first, second = (
        Nodes(center + angle, support.canonicalize(center + angle), weights) for angle, weights in rules
    )
    empty = jnp.zeros((0, 2), center.dtype)
    reference = first.log_weights + compute_log_reference(support, location, first.u)
    return Placement(first, second, Nodes(empty, empty, empty), reference, jnp.array(False))


def _build_on_integers(support: Line, location: Location, size: int) -> Placement:
    """Return consecutive integers; or integers at a constant stride, if the sample is too wide for that."""
    (low, high), (center, scale) = support.ends, compute_center_and_scale(support, location)
    minimum, maximum = _standardize_extremes(location, center, scale)
    start = jnp.maximum(jnp.floor(center + scale * (minimum - 8)), low)
    width = jnp.minimum(center + scale * (maximum + 8), high) - start
    stride = jnp.ceil(jnp.maximum(width, 1) / (size - 1))
    # Surplus nodes are divided between the two sides, as far as the endpoints allow.
    start = jnp.maximum(
        jnp.minimum(start - jnp.floor((stride * size - width) / 2), high - stride * size + 1), low
    )

    def build_nodes(x: Array, log_weight: Array) -> Nodes:
        return Nodes(x, jnp.clip(x, low, high), jnp.where((low <= x) & (x <= high), log_weight, -jnp.inf))

    x = start + stride * get_precision().to_array(np.arange(size))
    first, second = build_nodes(x, jnp.log(stride)), build_nodes(x + jnp.floor(stride / 2), jnp.log(stride))
    distances = get_precision().to_array(
        np.exp(np.minimum(_RAY_LOG_GROWTHS, math.log(get_precision().huge) - 30)) - 1
    )
    distances = 1 + jnp.round(distances * stride * size / 2)
    rays = build_nodes(jnp.stack([x[0] - distances, x[-1] + distances]), jnp.log(scale))
    return Placement(
        first, second, rays, first.log_weights + compute_log_reference(support, location, x), stride == 1
    )


def _build_interleaved_rules(start: Array, stop: Array, size: int) -> list[tuple[Array, Array]]:
    """Return two trapezoid rules, each on the other's midpoints. For smooth integrands they converge fast."""
    # If they were mirror images, they would agree on every symmetric integrand, smooth or not.
    step = (stop - start) / (size - 0.19)
    return [
        (start + step * get_precision().to_array(np.arange(size) + shift), jnp.log(step))
        for shift in (0, 0.5)
    ]


def _build_composite_rules(start: Any, stop: Any, breakpoints: Array, size: int) -> list[tuple[Array, Array]]:
    """Return Gauss and Lobatto rules on panels that end at `breakpoints`. Lobatto detects jumps at edges."""
    uniform_edges = start + (stop - start) * get_precision().to_array(np.linspace(0, 1, size // 9 + 1))
    edges = jnp.sort(jnp.append(uniform_edges, jnp.clip(breakpoints, start, stop)))
    midpoints, half_widths = (edges[1:, None] + edges[:-1, None]) / 2, jnp.diff(edges)[:, None] / 2
    return [
        (
            (midpoints + half_widths * get_precision().to_array(t)).ravel(),
            jnp.log(half_widths * get_precision().to_array(weights)).ravel(),
        )
        for t, weights in (_GAUSS, _build_lobatto_rule())
    ]


def _build_lobatto_rule() -> tuple[np.ndarray, np.ndarray]:
    """Return nodes and weights, with the end nodes just inside so that they are on one side of a jump."""
    polynomial = legendre.Legendre.basis(_LOBATTO_SIZE - 1)
    t = np.concatenate([[-1], polynomial.deriv().roots().real, [1]])
    inside = 1 - get_precision().tolerance / 30
    return np.clip(t, -inside, inside), 2 / (_LOBATTO_SIZE * (_LOBATTO_SIZE - 1) * polynomial(t) ** 2)
