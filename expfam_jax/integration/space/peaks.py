"""Bounds on the mass that a box can miss of a peak which lies in it or beside it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.integration.space import cells
from expfam_jax.integration.space.modes import AffineMap, LogDensity, Peaks
from expfam_jax.integration.space.resolution import build_stencils, compute_principal_axes, get_extrema
from expfam_jax.supports import CoordinateKind
from expfam_jax.supports.coordinates import CoordinateSystem

MAX_RESOLVED_WIDTHS = 16
"""A peak is resolved by a box no wider than this, in its own standard deviations."""

# The log of the mass of a peak, over its height and the product of its widths.
_LOG_SHAPE_FACTOR = 3


class PeakShapes(NamedTuple):
    """Peaks as normal densities in z, where u = center + matrix z. The last axis runs over the peaks."""

    centers: Array
    log_heights: Array
    whitening: Array
    conditional_widths: Array
    marginal_widths: Array

    def bound_log_masses(self, system: CoordinateSystem, box: cells.Box) -> Array:
        """Return for each axis the log of the most mass that `box` is too wide along it to show."""
        is_real, is_angle = (
            system.get_axis_mask(kind) for kind in (CoordinateKind.REAL, CoordinateKind.SPHERICAL)
        )
        sides = jnp.where(is_real, cells.STRETCH * jnp.sinh(jnp.where(is_real, box.sides, 0)), box.sides)
        low, high = sides[:, :, None]
        offsets, half_widths = (low + high) / 2 - self.centers, (high - low) / 2
        offsets -= is_angle[:, None] * math.tau * jnp.round(offsets / math.tau)
        # Each axis of the box and each principal axis of the peak bounds their distance from below.
        along_box = (jnp.abs(offsets) - half_widths) / self.marginal_widths
        along_peak = jnp.abs(jnp.sum(self.whitening * offsets, axis=1))
        along_peak -= jnp.sum(jnp.abs(self.whitening) * half_widths, axis=1)
        distances = jnp.maximum(jnp.max(jnp.fmax(along_peak, along_box), axis=0), 0)
        log_volumes = jnp.sum(jnp.log(jnp.minimum(high - low, self.marginal_widths)), axis=0)
        log_masses = self.log_heights + log_volumes + _LOG_SHAPE_FACTOR - distances**2 / 2
        is_unresolved = (high - low > MAX_RESOLVED_WIDTHS * self.conditional_widths) & ~jnp.isnan(log_masses)
        return jnp.max(jnp.where(is_unresolved, log_masses, -jnp.inf), axis=1)


def add_extrema(density: LogDensity, affine_map: AffineMap, ascents: Peaks) -> tuple[Peaks, PeakShapes]:
    """Return the peaks that `ascents` reached, followed by those among the features of the integrand."""
    system, (centers, whitening) = density.system, get_extrema(density.integrand, density.state_index)
    heights = jnp.max(density.compute_heights(system.project(build_stencils(centers, whitening))), axis=1)
    curvature = jnp.einsum("pki,pkj->pij", whitening, whitening, precision="highest")
    peaks = jax.tree.map(
        lambda *leaves: jnp.concatenate(leaves), ascents, Peaks(system.project(centers), heights, curvature)
    )
    to_z = lambda rows: jax.scipy.linalg.solve_triangular(affine_map.matrix, rows.T, lower=True)
    is_real, is_integer = (
        system.get_axis_mask(kind)[:, None] for kind in (CoordinateKind.REAL, CoordinateKind.INTEGER)
    )
    curvatures = jnp.einsum(
        "ia,pij,ja->ap", affine_map.matrix, peaks.curvature, affine_map.matrix, precision="highest"
    )
    min_widths = get_precision().to_array(is_integer * cells.NODE_COUNT / MAX_RESOLVED_WIDTHS)
    conditional = jnp.maximum(1 / jnp.sqrt(jnp.maximum(curvatures, 0)), min_widths)
    # An ascent may end on a ridge, whose length says nothing of its mass.
    ascent_widths = jnp.minimum(conditional, 4 * jnp.min(conditional, axis=0))[:, : len(ascents.u)]
    extremum_widths = jnp.linalg.norm(jax.vmap(to_z, out_axes=2)(compute_principal_axes(whitening)), axis=1)
    in_z = jnp.einsum("pki,ia->kap", whitening, affine_map.matrix, precision="highest") * (
        not is_integer.any()
    )
    return peaks, PeakShapes(
        centers=jnp.where(is_real, to_z(peaks.u - affine_map.center), peaks.u.T),
        log_heights=peaks.height + jnp.sum(jnp.log(jnp.diagonal(affine_map.matrix))),
        whitening=jnp.pad(in_z, ((0, 0), (0, 0), (len(ascents.u), 0))),
        conditional_widths=conditional,
        marginal_widths=jnp.maximum(jnp.concatenate([ascent_widths, extremum_widths], axis=1), min_widths),
    )
