"""Checks for mass that lies between the nodes of a rule, or beyond them."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import chebyshev as polynomials

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.integration import chebyshev


def bound_peaks(positions: Array, values: Array, rises_inward: Array) -> Array:
    """Return `values`, with each sharp local maximum raised to an upper bound on a concave peak there.

    In each gap, such a peak lies under the extensions of the chords on either side. An endpoint counts as a
    maximum only if its entry of `rises_inward` is True.
    """
    widths = jnp.diff(positions)
    slopes = jnp.diff(values) / widths
    from_left = jnp.pad(values[1:-1] + slopes[:-1] * widths[1:], (1, 0), constant_values=jnp.inf)
    from_right = jnp.pad(values[1:-1] - slopes[1:] * widths[:-1], (0, 1), constant_values=jnp.inf)
    gap_bounds = jnp.pad(jnp.minimum(from_left, from_right), 1, constant_values=-jnp.inf)
    upper_bounds = jnp.fmax(gap_bounds[:-1], gap_bounds[1:])
    outside = jnp.where(rises_inward, -jnp.inf, jnp.inf)
    padded = jnp.concatenate([outside[:1], values, outside[1:]])
    is_maximum = (values >= padded[:-2]) & (values >= padded[2:])
    return jnp.where(
        is_maximum & (upper_bounds > values + 1) & jnp.isfinite(upper_bounds), upper_bounds, values
    )


def has_sharp_maximum(values: Array, negligible: float, axis: int = 0) -> Array:
    """Return True if a local maximum on evenly spaced nodes may hide a peak above `negligible`."""
    before, middle, after = (
        lax.slice_in_dim(values, start, stop, axis=axis) for start, stop in ((0, -2), (1, -1), (2, None))
    )
    left, right = middle - before, middle - after
    excess = jnp.maximum(left, right)
    return jnp.any((left >= 0) & (right >= 0) & (excess > 2) & (middle + 2 * excess > negligible))


def build_chords(positions: Array, values: Array, rounding_error: Array) -> Array:
    """Return a row for each gap between nodes: its start, the value there, the slope and a tolerance.

    A function that the nodes resolve deviates from a chord by at most the nearby change of slope times the
    width.
    """
    widths = jnp.diff(positions)
    slopes = jnp.diff(values) / widths
    slope_changes = jnp.pad(jnp.abs(jnp.diff(slopes)), 1)
    tolerance = jnp.maximum(slope_changes[:-1], slope_changes[1:]) * widths + 16 * jnp.maximum(
        rounding_error[:-1], rounding_error[1:]
    )
    return jnp.stack([positions[:-1], values[:-1], slopes, tolerance + get_precision().tolerance], axis=1)


def compute_chord_residuals(chords: Array, positions: Array, values: Array) -> Array:
    """Return the deviations of `values` from `chords`, over the tolerance. Above 1, a feature is missed."""
    index = jnp.searchsorted(chords[1:, 0], positions, side="right")
    start, value, slope, tolerance = chords[index].T
    ratio = jnp.abs(values - value - slope * (positions - start)) / tolerance
    return jnp.where(ratio > 0, ratio, 0)


def compute_polynomial_residuals(
    function: Callable[[Array], Array],
    low: Array,
    high: Array,
    size: int,
    rounding_error: Array,
    positions: Array,
    values: Array,
) -> Array:
    """Return the deviations of `values` from an interpolant of `function`, over the tolerance.

    The polynomial has `size` nodes from `low` to `high`. This needs no search and is several times faster
    than `compute_chord_residuals`, but accepts only smooth functions.
    """
    t = polynomials.chebpts1(size)
    to_coefficients = get_precision().to_array(np.linalg.inv(polynomials.chebvander(t, size - 1)))
    middle, half_width = (low + high) / 2, (high - low) / 2
    coefficients = dot(to_coefficients, function(middle + half_width * get_precision().to_array(t)))
    tolerance = (
        jnp.minimum(8 * jnp.sum(jnp.abs(coefficients[-2:])), 0.02)
        + 64 * rounding_error
        + get_precision().tolerance
    )
    return jnp.abs(
        values - chebyshev.evaluate_series(coefficients, (positions - middle) * (1 / half_width))
    ) * (1 / tolerance)


def is_divergent_tail(values: Array, gaps: Array, rounding_error: Array) -> Array:
    """Return True if a log integrand, given from the outermost node inward, is nondecreasing and convex."""
    increase, previous_increase = values[0] - values[1], (values[1] - values[2]) * (gaps[0] / gaps[1])
    return (increase >= -rounding_error) & (increase >= previous_increase - 2 * rounding_error - 1e-6)


def build_high_frequency_rows(count: int) -> np.ndarray:
    """Return three rows that are orthogonal to a smooth function on `count` evenly spaced nodes.

    The first alternates in sign, and so gives the difference of two interleaved rules. A kink can cancel in
    that row, but not in both phases of a slightly lower frequency. Those two rows are scaled down, since a
    smooth function has a larger component along them.
    """
    phases = 2 * np.pi * round(0.47 * count) / count * np.arange(count)
    return get_precision().to_array([(-1) ** np.arange(count), np.cos(phases) / 10, np.sin(phases) / 10])
