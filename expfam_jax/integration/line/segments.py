"""The segments of a mesh in order, and the refinement criterion that gives both tails relative accuracy.

A segment is a panel, or one of the two extrapolated tails beyond the panels.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.precision import MOMENT_TOLERANCE_FACTOR, get_precision
from expfam_jax.integration.line.adaptive import Panels
from expfam_jax.integration.line.tails import Tail, TailDiagnosis

# These slots are left to the error of the total mass, which splitting a panel of integers can raise.
_RESERVED_SLOT_COUNT = 32


def get_min_mass() -> float:
    """Return the least mass, relative to a table's scale, whose value and derivatives the table holds."""
    return get_precision().tiny ** (1 / 3)


def get_max_log_mass() -> float:
    """Return the log mass, relative to a table's scale, at which masses are clipped to prevent overflow."""
    return math.log(get_precision().huge) / 4


class Window(NamedTuple):
    """The outer part of one tail, defined by a `boundary` or by its mass."""

    upper: Array
    boundary: Array
    """The inner end of the window, or an infinity if the window is defined by its mass."""
    log_mass: Array
    """The unnormalized log mass, or inf if the window is defined by its boundary."""

    @property
    def depth(self) -> Array:
        """A sort key that increases outwards."""
        distance = jnp.where(self.upper, self.boundary, -self.boundary)
        return jnp.where(self.log_mass < jnp.inf, -self.log_mass, distance)


class Segments(NamedTuple):
    """Sorted segments, followed by the unused slots. Those outside the window have no mass."""

    order: Array
    """The index of each among the panels, followed by the lower and the upper tail."""
    low: Array
    high: Array
    log_mass: Array
    """An upper estimate, which includes any peak that may lie between the nodes."""
    truncation_error: Array
    """The relative truncation error of the mass."""
    rounding_error: Array
    """The rounding error of the exponent."""

    @property
    def interpolation_error(self) -> Array:
        """The rounding error of the mass on either side of a point, relative to the segment's mass."""
        return self.rounding_error / 4 + 4 * get_precision().eps

    @property
    def ulp_fraction(self) -> Array:
        """The spacing of floats over the width, which measures the effect of rounding x itself."""
        width = self.high - self.low
        return jnp.where((width > 0) & (width < jnp.inf), get_precision().eps * jnp.abs(self.low) / width, 0)

    @property
    def tolerance(self) -> Array:
        """The largest estimated relative error that is accepted in a tail probability."""
        return (
            MOMENT_TOLERANCE_FACTOR * (get_precision().tolerance + self.rounding_error)
            + 64 * self.ulp_fraction
        )


def sort_segments(panels: Panels, tails: Tail, diagnoses: TailDiagnosis, window: Window | None) -> Segments:
    """Return the segments of a mesh, restricted to `window` if there is one."""
    is_used, infinity = panels.low < panels.high, jnp.full(1, jnp.inf, panels.low.dtype)
    low = jnp.concatenate([jnp.where(is_used, panels.low, jnp.inf), -infinity, tails.edge[1:]])
    high = jnp.concatenate([panels.high, tails.edge[:1], infinity])
    order = jnp.argsort(lax.stop_gradient(low))
    low, high = low[order], high[order]
    log_mass, truncation_error, rounding_error = (
        jnp.concatenate([getattr(panels.estimate, name), getattr(diagnoses.estimate, name)])[order]
        for name in ("log_mass", "mass_error", "rounding_error")
    )
    is_excluded = (low == jnp.inf) | (log_mass == -jnp.inf)
    if window is not None:
        padded = jnp.pad(log_mass, 1, constant_values=-jnp.inf)
        outer = jnp.where(window.upper, lax.cummax(padded, reverse=True)[2:], lax.cummax(padded)[:-2])
        is_excluded |= outer > window.log_mass + 1
        is_excluded |= jnp.where(window.upper, high <= window.boundary, low >= window.boundary)
    errors = (jnp.where(is_excluded, 0, error) for error in (truncation_error, rounding_error))
    return Segments(order, low, high, jnp.where(is_excluded, -jnp.inf, log_mass), *errors)


def select_log_scale(log_masses: Array, window: Window | None) -> Array:
    """Return the log of the unit in which masses are tabulated: the window's mass, or else the largest."""
    largest = jnp.max(lax.stop_gradient(log_masses))
    # The compiler may round a log mass differently for each use, and far out one ulp overflows exp.
    largest = jnp.where(largest == -jnp.inf, 0, largest - 4 * get_precision().eps * jnp.abs(largest))
    return largest if window is None else jnp.where(window.log_mass < jnp.inf, window.log_mass, largest)


def accumulate_both_ways(masses: Array) -> Array:
    """Return the sums below and above each of the n + 1 boundaries of the last axis, on a new first axis."""
    axis, widths = masses.ndim - 1, [(0, 0)] * (masses.ndim - 1)
    below = jnp.pad(lax.cumsum(masses, axis), [*widths, (1, 0)])
    return jnp.stack([below, jnp.pad(lax.cumsum(masses, axis, reverse=True), [*widths, (0, 1)])])


def estimate_tail_errors(
    window: Window | None, panels: Panels, tails: Tail, diagnoses: TailDiagnosis
) -> Array:
    """Return the refinement criterion that keeps each panel's error small relative to the mass beyond it.

    That holds down to 1e-39 of the window's mass in float64, and 2e-13 in float32.
    """
    segments, tolerance = sort_segments(panels, tails, diagnoses, window), get_precision().tolerance
    offsets = segments.log_mass - select_log_scale(segments.log_mass, window)
    masses = jnp.exp(jnp.minimum(offsets, get_max_log_mass()))
    if window is None:
        masses /= jnp.sum(masses)
    below, above = accumulate_both_ways(masses)
    below, above = below[:-1], above[1:]
    outer_mass = jnp.minimum(below, above) if window is None else jnp.where(window.upper, above, below)
    outer_mass += max(get_precision().eps ** 2.5, get_min_mass())

    target = tolerance + MOMENT_TOLERANCE_FACTOR / 2 * segments.rounding_error + 4 * segments.ulp_fraction
    is_coarse = (segments.truncation_error + segments.interpolation_error) * masses > target * outer_mass
    is_coarse &= ~jnp.any((panels.low < panels.high)[-_RESERVED_SLOT_COUNT:])
    # A coarse panel keeps refinement running. It ranks below any real error of the total, and by its depth.
    priority = tolerance / 25 * (1 + 1 / (2 - jnp.log(jnp.minimum(masses + outer_mass, 1))))
    errors = segments.truncation_error * masses + jnp.where(is_coarse, priority, 0)
    return jnp.zeros_like(errors).at[segments.order].set(errors)[:-2]
