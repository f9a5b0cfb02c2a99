"""Lookups in both tails of one distribution, which are polynomials on a mesh with estimated errors."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.autodiff import attach_jvp
from expfam_jax.core.precision import get_precision
from expfam_jax.integration import chebyshev
from expfam_jax.integration.line.axes import Axis, DiscreteAxis
from expfam_jax.integration.line.segments import (
    Segments,
    Window,
    get_min_mass,
)
from expfam_jax.solvers.roots import attach_root_derivatives
from expfam_jax.special.elementary import safe_log
from expfam_jax.special.tails import Tails, compute_odds, reduce_to_smaller_tail

# A larger estimated relative error bounds nothing, since the polynomial does not resolve the density.
_MAX_RESOLVED_ERROR = 0.1


class Extrapolation(NamedTuple):
    """Beyond each of the two edges of the mesh, the tail falls exponentially in the chart's coordinate."""

    edges: Array
    rates: Array
    log_masses: Array
    scales: Array
    """The distance from each edge at which the relative error has grown fourfold."""


class Curve(NamedTuple):
    """Cumulative masses on sorted segments. A first axis of length 2 is for the lower and the upper tail."""

    axis: Axis
    segments: Segments
    last_index: Array
    """The index of the upper extrapolated segment. The lower one has index 0."""
    is_exact: Array
    masses: Array
    cumulative: Array
    """The masses below and above each boundary between segments."""
    coefficients: Array
    """The Chebyshev coefficients of the mass from the start of each panel."""
    partial_sums: Array
    """The mass of a panel up to each node, and minus that after it. The first entry is for no nodes."""
    errors: Array
    """The error of a tail's mass at any point of each segment."""
    log_bounds: Array
    """The log of an upper bound on a tail's probability at any point of each segment."""
    extrapolation: Extrapolation
    window: Window | None
    log_unit: Array
    """The log of the probability that corresponds to a tabulated mass of 1. It is 0 without a window."""
    log_partition: Array
    sentinel: Array

    @property
    def _is_discrete(self) -> bool:
        return isinstance(self.axis, DiscreteAxis)

    @property
    def has_panels(self) -> Array:
        """False if all the mass is extrapolated, so that no other mesh would be more accurate."""
        index = jnp.arange(len(self.masses))
        return jnp.any((self.segments.log_mass > -jnp.inf) & (index > 0) & (index < self.last_index))

    def evaluate(self, x: Array, upper: Array, log: bool) -> Array:
        """Return P(X > x) if `upper` and otherwise P(X <= x), as a logarithm if `log`; NaN if unverified."""
        boundary = jnp.floor(x) + 1 if self._is_discrete else x
        index = self._find_segment(boundary)
        is_extrapolated, end = (index == 0) | (index == self.last_index), (index > 0).astype(int)
        support_ends = self._get_support_ends()
        is_reachable = is_extrapolated & (x > support_ends[0]) & (x < support_ends[1])
        distance: Array | float
        decay: Array | float
        if self.window is None:  # extrapolation would double the cost of every lookup, and is left to windows
            distance, decay = jnp.inf, jnp.inf
            is_deferred = is_reachable & (self.masses[index] > get_precision().eps / 4)
        else:
            distance, is_deferred = self._measure_distance(x, end, is_reachable), jnp.array(False)
            decay = jnp.where(is_reachable, self.extrapolation.rates[end] * distance, jnp.inf)
        outer, inner = self.masses[index] * jnp.exp(-decay), -self.masses[index] * jnp.expm1(-decay)
        below, above = self._split_panel(index, boundary)
        below = self.cumulative[0, index] + jnp.where(is_extrapolated, jnp.where(end, inner, outer), below)
        above = self.cumulative[1, index + 1] + jnp.where(
            is_extrapolated, jnp.where(end, outer, inner), above
        )

        is_upper = above < below if self.window is None else self.window.upper
        mass, is_outer = jnp.where(is_upper, above, below), is_extrapolated & (is_upper == (index > 0))
        log_probability = self.log_unit + jnp.where(
            is_outer, self.extrapolation.log_masses[end] - decay, safe_log(jnp.where(is_outer, 1, mass))
        )
        error = self._estimate_error(index, is_upper, mass, is_outer, distance)
        # A panel's nodes lie a few ulps inside it, and miss a jump in between. An anchored point is an edge.
        is_anchored = False if self.window is None else boundary == self.window.boundary
        is_marginal = mass < 64 * self.segments.ulp_fraction[index] * self.masses[index]
        if not self._is_discrete:
            error = jnp.where(is_marginal & jnp.logical_not(is_anchored), jnp.inf, error)
        tolerance = self.segments.tolerance[index]
        is_accurate = error <= jnp.minimum(tolerance, _MAX_RESOLVED_ERROR)
        log_tiny, is_requested = math.log(get_precision().tiny), is_upper == upper
        if log and self.window is not None:
            # Past underflow, only the logarithm needs relative accuracy. At the window's boundary the mass
            # is a sum of whole panels, whose logarithm is right even if floats cannot resolve them.
            is_summed = is_anchored & ~is_extrapolated | (error < _MAX_RESOLVED_ERROR)
            is_close = error <= tolerance - get_precision().tolerance * log_probability
            is_accurate |= is_summed & is_close & (log_probability < log_tiny)
            if not self._is_discrete:  # the derivative in x is a ratio of masses, and has their error
                factor = jnp.where(is_requested & (error > get_precision().max_rounding_error), jnp.nan, 0)
                log_probability += attach_jvp(jnp.zeros_like(x), jnp.multiply, x, factor)

        log_bound = _select_side(self.log_bounds, is_upper, index)
        is_zero = (log_bound == -jnp.inf) | is_outer & ~is_reachable
        underflows = is_zero | (log_bound < log_tiny)
        probability = mass if self.window is None else jnp.exp(log_probability)
        tails = Tails.from_smaller(
            jnp.where(underflows, 0, probability), jnp.where(is_zero, -jnp.inf, log_probability), is_upper
        )
        is_implied = is_zero | underflows & ~is_requested if log else underflows | ~is_requested
        return jnp.where(is_accurate | is_implied & ~is_deferred, tails.select(upper, log), jnp.nan)

    def invert(self, target: Array, is_upper: Array) -> tuple[Array, Array]:
        """Return the least x at which a tail passes a `target` of at most 1/2, and whether it is verified."""
        lower_sums, upper_sums = lax.stop_gradient(self.cumulative)
        if self.window is None:
            keys = compute_odds(jnp.minimum(lower_sums, upper_sums), upper_sums < lower_sums)
            mass, key = target, compute_odds(target, is_upper)
        else:
            mass = jnp.exp(jnp.log(target) - self.log_unit)
            keys, key = (
                jnp.where(self.window.upper, -upper_sums, lower_sums),
                jnp.where(is_upper, -mass, mass),
            )
        index = jnp.clip(jnp.searchsorted(keys, lax.stop_gradient(key)) - 1, 0, self.last_index)
        is_extrapolated, end = (index == 0) | (index == self.last_index), (index > 0).astype(int)
        offset = jnp.where(is_upper, self.cumulative[1, index + 1] - mass, mass - self.cumulative[0, index])
        x = self._invert_panel(index, offset, is_upper, is_extrapolated)

        extrapolation, is_outer = self.extrapolation, is_extrapolated & (is_upper == (index > 0))
        outer = jnp.where(is_outer, mass, self.masses[index] - jnp.abs(offset))
        decay = extrapolation.log_masses[end] - jnp.log(jnp.where(is_extrapolated, outer, 1))
        distance = jnp.where(is_extrapolated, decay, 0) / extrapolation.rates[end]
        start = self.axis.chart.to_coordinate(jnp.where(is_extrapolated, extrapolation.edges[end], x))
        x = jnp.where(
            is_extrapolated,
            self.axis.round_edge(self.axis.chart.to_point(start + (2 * end - 1) * distance)),
            x,
        )

        # Past the range of floats, x is an end of the support whatever the remaining error.
        distance = jnp.minimum(distance, 2 * math.log(get_precision().huge))
        error = self._estimate_error(index, is_upper, mass, is_outer, distance)
        is_accurate = error <= jnp.minimum(self.segments.tolerance[index], _MAX_RESOLVED_ERROR)
        # Within a few ulps of x, as between the mesh and a nonzero end, the error of the mass is harmless.
        is_narrow = (self.segments.ulp_fraction[index] > 1 / 64) & (mass >= get_min_mass())
        ends = self._get_support_ends()
        is_narrow |= (
            is_extrapolated
            & (jnp.abs(ends - extrapolation.edges) < 64 * get_precision().eps * jnp.abs(ends))[end]
        )
        return x, is_accurate | is_narrow

    def draw(self, uniform: Array) -> Array:
        """Return the point that a uniform variate maps to."""
        return self.invert(*reduce_to_smaller_tail(uniform, False))[0]

    def _find_segment(self, boundary: Array) -> Array:
        """Return the index of the segment at `boundary`: of two that meet there, the one in the tail."""
        index = jnp.clip(jnp.searchsorted(self.segments.low, boundary, side="right") - 1, 0, self.last_index)
        is_lower = self.cumulative[0] < self.cumulative[1] if self.window is None else ~self.window.upper
        is_lower = is_lower[index] if self.window is None else is_lower
        return index - (is_lower & (boundary == self.segments.low[index]) & (index > 0))

    def _get_support_ends(self) -> Array:
        """Return the two limits of the chart, which on the integers are infinite."""
        return lax.stop_gradient(self.axis.chart).to_point(get_precision().to_array([-jnp.inf, jnp.inf]))

    def _measure_distance(self, x: Array, end: Array, is_reachable: Array) -> Array:
        """Return the distance from an edge out to x in the chart's coordinate, or 0 if not `is_reachable`."""
        chart, edges = self.axis.chart, self.extrapolation.edges
        coordinate = chart.to_coordinate(jnp.where(is_reachable, x, edges[end]))
        return (2 * end - 1) * (coordinate - chart.to_coordinate(edges)[end])

    def _split_panel(self, index: Array, boundary: Array) -> tuple[Array, Array]:
        """Return the masses of a panel below and above `boundary`."""
        panel = jnp.clip(index, 1, self.last_index - 1)
        low, mass = self.segments.low[panel], self.masses[panel]
        boundary = jnp.where(panel == index, boundary, low)
        # The extents are computed once for all panels, and not once for each point.
        panels = jnp.clip(jnp.arange(len(self.masses)), 1, self.last_index - 1)
        start, stop, is_linear = self.axis.compute_extent(
            self.segments.low[panels], self.segments.high[panels]
        )
        t = self.axis.rescale(start[panel], stop[panel], is_linear[panel], boundary - self._is_discrete / 2)
        below = chebyshev.evaluate_series(self.coefficients[panel], t)
        below += lax.stop_gradient(jnp.clip(below, 0, mass) - below)
        if not self._is_discrete:
            return below, mass - below
        sums = self.partial_sums[:, panel, jnp.minimum(boundary - low, chebyshev.NODE_COUNT).astype(int)]
        return jnp.where(self.is_exact[panel], sums[0], below), jnp.where(
            self.is_exact[panel], -sums[1], mass - below
        )

    def _invert_panel(self, index: Array, offset: Array, is_upper: Array, is_extrapolated: Array) -> Array:
        """Return the x at which the `partial_sums` of a panel reach `offset`."""
        panel = jnp.clip(index, 1, self.last_index - 1)
        low, high, is_exact = self.segments.low[panel], self.segments.high[panel], self.is_exact[panel]
        at_nodes = lax.stop_gradient(self.partial_sums[..., 1:])[is_upper.astype(int), panel]
        node = jnp.minimum(jnp.sum(at_nodes < offset), chebyshev.NODE_COUNT - 1)
        shift = jnp.where(is_upper, self.masses[panel], 0)
        t = _invert_polynomial(
            self.coefficients[panel],
            offset,
            shift,
            at_nodes,
            jnp.maximum(node, 1),
            is_exact | is_extrapolated,
        )
        x, _ = self.axis.locate(low, high, t)
        if not self._is_discrete:
            return x
        rounded = jnp.ceil(x - 0.5 - get_precision().eps ** (1 / 3))
        return jnp.clip(jnp.where(is_exact, low + node, rounded), low, high - 1)

    def _estimate_error(
        self, index: Array, is_upper: Array, mass: Array, is_outer: Array, distance: Array | float
    ) -> Array:
        """Return the relative error of a tail's `mass`, which `is_outer` if all of it is extrapolated."""
        scales = self.extrapolation.scales
        growth = jnp.where(is_outer, (1 + distance / jnp.where(is_upper, scales[1], scales[0])) ** 2, 1)
        reference = jnp.where(is_outer, self.masses[index], mass)
        error = _select_side(self.errors, is_upper, index) / reference * growth
        error = jnp.where(reference >= get_min_mass(), error, jnp.inf)
        return lax.stop_gradient(error)


def _select_side(rows: Array, is_upper: Array, index: Array) -> Array:
    """Return `rows[is_upper, index]`. A gather by `is_upper` would make the compiler compute that again."""
    return jnp.where(is_upper, rows[1, index], rows[0, index])


class _Bracket(NamedTuple):
    t: Array
    low: Array
    high: Array
    change: Array


def _invert_polynomial(
    coefficients: Array, target: Array, shift: Array, at_nodes: Array, node: Array, is_skipped: Array
) -> Array:
    """Return the t just below `node` at which an increasing polynomial minus `shift` equals `target`."""
    nodes = jnp.asarray(get_precision().to_array(chebyshev.NODES))
    low, high = nodes[node - 1], nodes[node]
    fraction = lax.stop_gradient((target - at_nodes[node - 1]) / (at_nodes[node] - at_nodes[node - 1]))
    guess = low + (high - low) * jnp.clip(jnp.nan_to_num(fraction), 0, 1)

    # A skipped equation gets a positive slope, so that its derivative is finite.
    compute_residual = lambda t, coefficients, level, is_skipped: (
        chebyshev.evaluate_series(coefficients, t) - level + is_skipped * t
    )
    args = coefficients, target + shift, is_skipped
    detached = lax.stop_gradient(args)

    def take_step(bracket: _Bracket) -> _Bracket:
        t = bracket.t
        value, derivative = jax.jvp(lambda t: compute_residual(t, *detached), (t,), (jnp.ones_like(t),))
        low, high = jnp.where(value < 0, t, bracket.low), jnp.where(value < 0, bracket.high, t)
        newton = t - value / derivative
        # Bisection replaces a Newton step that leaves the bracket or is not half as long as the previous.
        is_safe = (low <= newton) & (newton <= high) & (jnp.abs(newton - t) < bracket.change / 2)
        next_t = jnp.where(is_safe, newton, (low + high) / 2)
        return _Bracket(next_t, low, high, jnp.where(is_safe, jnp.abs(next_t - t), high - low))

    start = _Bracket(guess, low, high, jnp.where(is_skipped, 0, 2 * (high - low)))
    last = lax.while_loop(lambda bracket: bracket.change > get_precision().eps ** 0.6, take_step, start)
    return attach_root_derivatives(last.t, compute_residual, *args)
