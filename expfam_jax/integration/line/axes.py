"""The sampling and splitting of one panel of an interval, or of a range of integers."""

import abc
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Pytree
from expfam_jax.integration.chebyshev import NODE_COUNT, NODES, WEIGHTS, compute_cell_powers
from expfam_jax.integration.integrand import Integrand
from expfam_jax.supports import Line
from expfam_jax.supports.charts import Chart, Identity, Sinh

# Steps of 4 in u keep adjacent nodes within a factor of 1.25, which resolves the minimum before a distant
# mode.
_POSITIVE_EDGES = np.array([1, 2, *range(4, 41, 4), 56, 88, 152, 300])
_INITIAL_EDGES = np.concatenate([-_POSITIVE_EDGES[::-1], [0], _POSITIVE_EDGES])
# Integers are interpolated only in panels so wide that the nodes round to distinct points.
_MIN_INTERPOLATED_COUNT = 512
# Beyond this, a smooth sum equals its integral to ten digits with no correction.
_MIN_CONTINUOUS_MAGNITUDE = 2**16


class Sample(NamedTuple):
    """The integrand on one panel."""

    points: Array
    integrand_values: Array
    """`Integrand.evaluate` at the nodes, with log dx/dt added to the first row."""
    log_jacobian: Array
    inward_changes: Array
    """The change of the integrand values over a very short step inward from each endpoint."""
    weights: Array
    cell_width: Array
    """The width of one integer in t, or zero if the sum is an integral."""
    is_exact: Array
    """True if every point of the panel is a node."""
    is_unreliable: Array
    """True if the panel's estimate is invalid even if its values are smooth."""


class Axis(Pytree, abc.ABC):
    """A line cut into panels. Each runs from `low` to `high`, and has its own coordinate t in [-1, 1]."""

    chart: Chart

    @abc.abstractmethod
    def sample_panel(self, integrand: Integrand, low: Array, high: Array) -> Sample:
        """Evaluate the integrand on a panel."""

    @abc.abstractmethod
    def select_cuts(self, low: Array, high: Array, t: Array) -> Array:
        """Return the edges near `t` at which to split a panel, or NaN if it cannot be split."""

    @abc.abstractmethod
    def _get_geometry(self, low: Array, high: Array) -> tuple[Array, Array, Array]:
        """Return the x at which a panel starts and stops, and True if t is linear in x rather than in u."""

    def round_edge(self, x: Array) -> Array:
        """Return the valid edge that is nearest to `x`."""
        return x

    def build_initial_edges(self) -> Array:
        """Return initial edges that cover every magnitude."""
        return self.chart.to_point(get_precision().to_array(_INITIAL_EDGES))

    def locate(self, low: Array, high: Array, t: Any) -> tuple[Array, Array]:
        """Return x and log dx/dt at `t`."""
        start, stop, is_linear = self._get_geometry(low, high)
        first, last = self.chart.to_coordinate(start), self.chart.to_coordinate(stop)
        u = first + (last - first) * (t + 1) / 2
        log_width = jnp.log(jnp.where(is_linear, stop - start, last - first) / 2)
        x = jnp.where(is_linear, start + (stop - start) * (t + 1) / 2, self.chart.to_point(u))
        return x, log_width + jnp.where(is_linear, 0, self.chart.compute_log_jacobian(u))

    def compute_offset(self, low: Array, high: Array, x: Array) -> Array:
        """Return t at `x`."""
        return self.rescale(*self.compute_extent(low, high), x)

    def compute_extent(self, low: Array, high: Array) -> tuple[Array, Array, Array]:
        """Return a panel's start and stop in the variable that t is linear in, and True if that is x."""
        start, stop, is_linear = self._get_geometry(low, high)
        start, stop = (
            jnp.where(is_linear, point, self.chart.to_coordinate(point)) for point in (start, stop)
        )
        return start, stop, is_linear

    def rescale(self, start: Array, stop: Array, is_linear: Array, x: Array) -> Array:
        """Return t at x, from the result of `compute_extent`."""
        return 2 * (jnp.where(is_linear, x, self.chart.to_coordinate(x)) - start) / (stop - start) - 1


class ContinuousAxis(Axis):
    """The axis of an interval."""

    def _get_geometry(self, low: Array, high: Array) -> tuple[Array, Array, Array]:
        # Converting through u would lose digits of x in a narrow panel.
        return low, high, self.chart.to_coordinate(high) - self.chart.to_coordinate(low) < 2**-6

    def sample_panel(self, integrand: Integrand, low: Array, high: Array) -> Sample:
        eps, t = get_precision().eps, get_precision().to_array(NODES)
        x, log_jacobian = self.locate(low, high, _append_check_points(t * (1 - 2 * eps)))
        # The end nodes lie just inside, on this panel's side of any jump at an edge.
        x = jnp.clip(x, low + 4 * eps * jnp.abs(low), high - 4 * eps * jnp.abs(high))
        x, integrand_values, inward_changes = _evaluate_nodes(integrand, x)
        offsets = self.compute_offset(low, high, x)
        has_peaks = integrand.features is not None and integrand.features.peaks is not None
        integrand_values = _correct_rounding(
            integrand_values, offsets, self._get_geometry(low, high)[2], has_peaks
        )
        weights = jnp.where(low < high, get_precision().to_array(WEIGHTS[0]), 0)
        false = jnp.array(False)
        log_jacobian = log_jacobian[:NODE_COUNT]
        return Sample(
            x,
            integrand_values.at[0].add(log_jacobian),
            log_jacobian,
            inward_changes,
            weights,
            0 * low,
            false,
            false,
        )

    def select_cuts(self, low: Array, high: Array, t: Array) -> Array:
        is_wide = high - low > 32 * (get_precision().eps * jnp.abs(low) + get_precision().tiny)
        return jnp.where(is_wide, jnp.clip(self.locate(low, high, t)[0], low, high), jnp.nan)


class DiscreteAxis(Axis):
    """A range of integers. A panel holds `low` but not `high`, and phi is evaluated at integers only."""

    is_smooth: Array
    """True if the integrand varies smoothly from one integer to the next, unlike a parity."""

    def _get_geometry(self, low: Array, high: Array) -> tuple[Array, Array, Array]:
        min_magnitude, max_magnitude = (
            jnp.minimum(jnp.abs(low), jnp.abs(high)),
            jnp.maximum(jnp.abs(low), jnp.abs(high)),
        )
        return (
            low - 0.5,
            high - 0.5,
            (min_magnitude < _MIN_CONTINUOUS_MAGNITUDE) | (max_magnitude < 4 * min_magnitude),
        )

    def round_edge(self, x: Array) -> Array:
        return jnp.ceil(x)

    def build_initial_edges(self) -> Array:
        edges = super().build_initial_edges()
        return jnp.where(
            jnp.abs(edges) < _MIN_INTERPOLATED_COUNT, jnp.sign(edges) * (_MIN_INTERPOLATED_COUNT - 1), edges
        )

    def sample_panel(self, integrand: Integrand, low: Array, high: Array) -> Sample:
        t, index, count = (
            get_precision().to_array(NODES),
            get_precision().to_array(np.arange(NODE_COUNT)),
            high - low,
        )
        is_exact, is_wide = count <= NODE_COUNT, count >= _MIN_INTERPOLATED_COUNT
        x, log_jacobian = self.locate(low, high, _append_check_points(t))
        nodes = x[:NODE_COUNT]
        x = jnp.append(
            jnp.where(is_exact, low + index, jnp.round(nodes)),
            jnp.clip(jnp.round(x[NODE_COUNT:]), low + 1, high - 2),
        )
        x, integrand_values, inward_changes = _evaluate_nodes(
            integrand, jnp.maximum(jnp.minimum(x, high - 1), low)
        )
        integrand_values = _add_correction(
            integrand_values,
            jnp.where(
                is_wide, _interpolate_changes(self.compute_offset(low, high, x), integrand_values, t), 0
            ),
        )
        cell_width = jnp.where(is_wide & self._get_geometry(low, high)[2], 2 / count, 0)
        weights = jnp.where(
            is_exact, index < count, dot(compute_cell_powers(cell_width), get_precision().to_array(WEIGHTS))
        )
        is_representable = jnp.abs(low) < 1 / get_precision().eps
        is_unreliable = jnp.where(is_exact, ~is_representable, ~(is_wide & self.is_smooth))
        log_jacobian = jnp.where(is_exact, 0, log_jacobian[:NODE_COUNT])
        return Sample(
            jnp.where(is_wide, nodes, x),
            integrand_values.at[0].add(log_jacobian),
            log_jacobian,
            inward_changes,
            weights,
            cell_width,
            is_exact,
            is_unreliable,
        )

    def select_cuts(self, low: Array, high: Array, t: Array) -> Array:
        # Lengths are multiples of the node count, so that exact panels use all their nodes.
        lengths = jnp.round((self.locate(low, high, t)[0] - low) / NODE_COUNT)
        first = jnp.clip(lengths[0], 1, jnp.floor((high - low - 1) / NODE_COUNT))
        edges = jnp.minimum(low + NODE_COUNT * jnp.stack([first, jnp.maximum(lengths[1], first + 1)]), high)
        return jnp.where(high - low > NODE_COUNT + 256 * get_precision().eps * jnp.abs(low), edges, jnp.nan)


def build_axis(integrand: Integrand) -> Axis:
    """Return the axis of an integrand on a `Line`."""
    support = integrand.support
    assert isinstance(support, Line)
    chart = Sinh() if isinstance(support.chart, Identity) else support.chart
    return (
        DiscreteAxis(chart, is_smooth(integrand, *support.ends))
        if support.discrete
        else ContinuousAxis(chart)
    )


def _append_check_points(t: np.ndarray) -> np.ndarray:
    inside = 1 - 8 * get_precision().eps ** 0.5
    return np.append(t, get_precision().to_array([-inside, inside]))


def _evaluate_nodes(integrand: Integrand, x: Array) -> tuple[Array, Array, Array]:
    """Return the nodes, their values, and the change from each endpoint to the check point that ends `x`."""
    integrand_values = integrand.evaluate(x)
    return (
        x[:NODE_COUNT],
        integrand_values[:, :NODE_COUNT],
        integrand_values[:, NODE_COUNT:] - integrand_values[:, 0 : NODE_COUNT : NODE_COUNT - 1],
    )


def _add_correction(integrand_values: Array, correction: Array) -> Array:
    return integrand_values + jnp.where(jnp.isfinite(correction), correction, 0)


def _correct_rounding(integrand_values: Array, offsets: Array, is_linear: Array, has_peaks: bool) -> Array:
    """Correct `integrand_values` for the rounding of x, where `offsets` are the t of the rounded nodes.

    It matters in a narrow panel far from zero, and at a singular end, where a logarithm is linear in u.
    First order is enough unless the integrand `has_peaks`, which may be few floating-point steps wide.
    """
    t = get_precision().to_array(NODES)
    shifts = jnp.where(jnp.abs(t - offsets) > 64 * get_precision().eps, t - offsets, 0)
    if has_peaks:
        narrow = _add_correction(integrand_values, _interpolate_changes(offsets, integrand_values, t))
    else:
        narrow = _add_correction(
            integrand_values, shifts * jnp.asarray(jnp.gradient(integrand_values, t, axis=1))
        )
        # The end nodes lie inside the panel, so a monotone row extends past its sampled range.
        margins = (
            2 * jnp.abs(shifts) * jnp.min(jnp.abs(jnp.diff(integrand_values) / jnp.diff(t)), axis=1)[:, None]
        )
        margins = lax.stop_gradient(jnp.where(jnp.isfinite(margins), margins, 0))
        low, high = jnp.min(integrand_values, axis=1)[:, None], jnp.max(integrand_values, axis=1)[:, None]
        narrow = jnp.clip(narrow, low - margins, high + margins)
    # The correction is clipped, so that the large values of a row do not corrupt its small ones.
    chord, bound = (
        (integrand_values[:, -1:] - integrand_values[:, :1]) / (offsets[-1] - offsets[0]),
        64 * (1 + jnp.abs(integrand_values)),
    )
    return jnp.where(
        is_linear, narrow, _add_correction(integrand_values, shifts * jnp.clip(chord, -bound, bound))
    )


def _interpolate_changes(offsets: Array, integrand_values: Array, t: Any) -> Array:
    """Return the change of the values from `offsets` to the nearby `t`, by barycentric interpolation."""
    is_off_diagonal = ~np.eye(NODE_COUNT, dtype=bool)
    weights = 1 / jnp.prod(jnp.where(is_off_diagonal, 2 * (offsets[:, None] - offsets), 1), axis=1)
    shifts = t - offsets
    terms = jnp.where(
        is_off_diagonal, shifts[:, None] / jnp.where(is_off_diagonal, t[:, None] - offsets, 1), 1
    )
    terms *= weights
    changes = jnp.sum(
        terms * (integrand_values[:, None, :] - integrand_values[:, :, None]), axis=2
    ) / jnp.sum(terms, axis=1)
    # The change is clipped, so that the large values of a row do not corrupt its small ones.
    slopes = jnp.pad(jnp.abs(jnp.diff(integrand_values) / jnp.diff(t)), ((0, 0), (1, 1)), mode="edge")
    bound = 4 * jnp.abs(shifts) * jnp.maximum(slopes[:, 1:], slopes[:, :-1])
    return jnp.clip(changes, -bound, bound)


def is_smooth(integrand: Integrand, low: float, high: float) -> Array:
    """Return False if a range of integers away from 0, `low` and `high` has a pattern of short period."""
    length, inset = 128, min(4099, (high - low) // 2 - 64)
    start = np.clip(inset, low + inset, max(low, high - inset - length))
    integrand_values = integrand.evaluate(jnp.asarray(get_precision().to_array(start + np.arange(length))))
    size = jnp.max(jnp.abs(integrand_values), axis=1, keepdims=True)
    is_rough = jnp.any(
        jnp.abs(jnp.diff(integrand_values, 6)) > (1e-6 + 1e4 * get_precision().eps) * size, axis=0
    )
    # A listed feature does not count as a pattern.
    x, features = get_precision().to_array(start + 3 + np.arange(length - 6))[:, None], integrand.features
    if features and features.jumps is not None:
        is_rough &= ~jnp.any(jnp.abs(x - features.jumps) <= 4, axis=1)
    if features and features.peaks is not None:
        low, high = features.peaks.T
        is_rough &= ~jnp.any(jnp.abs(x - (low + high) / 2) <= 4 + 16 * (high - low), axis=1)
    return ~jnp.any(is_rough)
