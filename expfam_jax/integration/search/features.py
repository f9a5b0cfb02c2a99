"""The results of a search for narrow features, in the form that the integrators take."""

import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.pytree import Pytree, get_namespace, static
from expfam_jax.supports.coordinates import CoordinateSystem, locate_on_axis


class Unsearched(NamedTuple):
    """Below `low` and above `high` there are more features than a search can list."""

    low: Any
    high: Any
    max_spacing: Any
    """The distance between nodes that cannot miss one: 0 unless all are peaks of known width."""
    check: Any = None
    """A `GapCheck` that can show a wider gap to have no feature, or None."""

    @property
    def edges(self) -> Any:
        """The ends of the searched range."""
        return jnp.stack([self.low, self.high])

    def is_undersampled(self, x: Any) -> Any:
        """Return which gaps between the consecutive nodes `x` could hide a feature."""
        is_outside = (jnp.minimum(x[:-1], x[1:]) < self.low) | (jnp.maximum(x[:-1], x[1:]) > self.high)
        is_undersampled = is_outside & (jnp.abs(jnp.diff(x)) > self.max_spacing)
        return is_undersampled if self.check is None else is_undersampled & self.check.mark_gaps(x)


class UnsearchedUnion(NamedTuple):
    """The ranges that two searches of one line have left unsearched."""

    first: Any
    second: Any

    @property
    def edges(self) -> Any:
        """The ends of both searched ranges."""
        return jnp.concatenate([self.first.edges, self.second.edges])

    def is_undersampled(self, x: Any) -> Any:
        """Return which gaps between the consecutive nodes `x` could hide a feature of either."""
        return self.first.is_undersampled(x) | self.second.is_undersampled(x)


class Extrema(NamedTuple):
    """Peaks in several dimensions. The axes of each array start with the discrete state and the peak."""

    centers: Any
    """The centers of the peaks, in the coordinates u of the support."""
    whitening: Any
    """Matrices with orthogonal rows that take offsets in u to multiples of the width; zero for padding."""
    max_spacing: Any
    """For each discrete state, the distance in u at which nodes cannot miss a peak that is not listed."""

    def select(self, system: CoordinateSystem, state_index: Any) -> tuple[Array, Array]:
        """Return the centers and the whitening matrices of the peaks of one discrete state."""
        index = state_index % len(self.centers)
        return jnp.asarray(self.centers)[index], jnp.asarray(self.whitening)[index]


class PeakProduct(NamedTuple):
    """The points at which peaks along different axes meet, as in a product of one density for each."""

    peaks: tuple[Any, ...]
    """For each axis, the `peaks` of a line, or None."""
    max_spacing: Any = math.inf

    def select(self, system: CoordinateSystem, state_index: Any) -> tuple[Array, Array]:
        """Return the center and the whitening matrix of each combination of peaks."""
        axes = []
        for factor, peaks in zip(system.axis_factors, self.peaks, strict=True):
            low, high = jnp.full((2, 1), jnp.inf) if peaks is None else locate_on_axis(factor, peaks.T)
            is_present = jnp.isfinite(high - low)
            axes.append([jnp.where(is_present, value, 0) for value in ((low + high) / 2, 2 / (high - low))])
        centers, scales = (
            jnp.stack(jnp.meshgrid(*columns), axis=-1).reshape(-1, len(axes))
            for columns in zip(*axes, strict=True)
        )
        return centers, scales[:, :, None] * jnp.eye(len(axes), dtype=scales.dtype)


class NarrowFeatures(Pytree):
    """Where phi and h change abruptly. An array that would be empty is None.

    The first five fields describe a line, and the others a space of several dimensions.
    """

    jumps: Any = None
    """Jumps, kinks and poles, padded with the upper end. On the integers, k stands between k - 1 and k."""
    peaks: Any = None
    """A row of the two ends of each peak or steep step, padded with the upper end."""
    unsearched: Unsearched | UnsearchedUnion | None = None
    panel_count: int = static(default=0)
    """The additional panels that a mesh may need to resolve the peaks."""
    is_recurrent: bool = static(default=False)
    """True if a periodic operation may have features where `unsearched` says."""
    axis_jumps: tuple[Any, ...] = ()
    """For each axis, where a function of it alone jumps, as x on a line and otherwise as u; or empty."""
    extrema: tuple[Extrema | PeakProduct, ...] = ()
    ridges: tuple[Any, ...] = ()
    """`Ridges` of the switches that can vary abruptly across a curve or a surface."""

    def merge(self, other: "NarrowFeatures") -> "NarrowFeatures":
        """Return the features of two functions on one support."""
        if other is NO_FEATURES:
            return self
        unsearched = self.unsearched or other.unsearched
        if self.unsearched and other.unsearched:
            unsearched = UnsearchedUnion(self.unsearched, other.unsearched)
        jumps, peaks = (
            concatenate_optional(self.jumps, other.jumps),
            concatenate_optional(self.peaks, other.peaks),
        )
        pairs = itertools.zip_longest(self.axis_jumps, other.axis_jumps)
        return NarrowFeatures(
            jumps,
            peaks,
            unsearched,
            self.panel_count + other.panel_count,
            self.is_recurrent or other.is_recurrent,
            tuple(itertools.starmap(concatenate_optional, pairs)),
            self.extrema + other.extrema,
            self.ridges + other.ridges,
        )


def concatenate_optional(*arrays: Any) -> Any:
    """Concatenate the arrays that are not None, or return None."""
    present = [array for array in arrays if array is not None]
    return get_namespace(present).concatenate(present) if len(present) > 1 else next(iter(present), None)


NO_FEATURES = NarrowFeatures()
