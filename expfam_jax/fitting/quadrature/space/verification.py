"""The checks that an estimate from a grid must pass."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.precision import MOMENT_TOLERANCE_FACTOR, get_precision
from expfam_jax.fitting.quadrature.diagnostics import Candidate
from expfam_jax.fitting.quadrature.objective import Preconditioner
from expfam_jax.fitting.summaries.data import ReducedData
from expfam_jax.integration import smoothness
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.amplitude import bound_amplitude
from expfam_jax.integration.space.grid import Grid, Region
from expfam_jax.integration.space.resolution import check_extrema, find_hidden_log_masses, get_features
from expfam_jax.supports import CoordinateKind
from expfam_jax.supports.coordinates import CoordinateSystem

# The radii of shells around the window, relative to its size. The inner ones detect the rise to a far mode.
_RADII = np.array([1, 1.3, 1.8, 2.6, 4, 8, 24, 300, 1e7, 1e25])
# The points across a face of a shell. They extend past its edges, so that a ridge there is detected too.
_FACE_OFFSETS = np.linspace(-1.25, 1.25, 11)
_NEGLIGIBLE_PEAK = -25.0


def check_between_nodes(
    integrand: Integrand,
    nodes: Grid,
    values: Array,
    data: ReducedData,
    preconditioner: Preconditioner,
    candidate: Candidate,
) -> Array:
    """Return True if no peak can lie between `nodes`, whose log masses are `values`, or at an observation."""
    system = CoordinateSystem(integrand.support)
    is_exact = [
        False,
        *system.get_axis_mask(CoordinateKind.INTEGER)[~system.get_axis_mask(CoordinateKind.SPHERICAL)],
        *[False] * system.dimension,
    ]
    has_peaks = [
        smoothness.has_sharp_maximum(values.reshape(nodes.shape), _NEGLIGIBLE_PEAK, axis)
        for axis in range(1, len(nodes.shape))
        if not is_exact[axis]
    ]
    is_resolved = ~functools.reduce(jnp.logical_or, has_peaks, jnp.array(False))
    is_resolved &= _check_features(integrand, nodes, values, preconditioner, candidate, is_exact)
    if data.check_points is None:
        return is_resolved
    max_log_density = jnp.max(jnp.where(values > -jnp.inf, values - nodes.log_weights, -jnp.inf))
    observed = candidate.get_density(preconditioner).compute_log_density(data.check_points.values)
    return is_resolved & ~jnp.any(data.check_points.is_present & (observed > max_log_density + 1))


def _check_features(
    integrand: Integrand,
    nodes: Grid,
    log_masses: Array,
    preconditioner: Preconditioner,
    candidate: Candidate,
    is_exact: list[bool],
) -> Array:
    """Return True if `nodes` resolve each narrow feature that could hold mass."""
    features, is_resolved = get_features(integrand), jnp.array(True)
    if features.extrema:
        coordinates = nodes.coordinates[:, : len(nodes.x) // nodes.shape[0]]
        is_resolved &= check_extrema(
            integrand, coordinates, candidate.get_density(preconditioner).compute_log_influence
        )
    if features.ridges:
        log_masses = log_masses.reshape(nodes.shape) + bound_amplitude(
            integrand, preconditioner.to_eta(candidate.params)
        )
        positions = {
            axis: jnp.arange(size, dtype=log_masses.dtype)
            for axis, size in enumerate(nodes.shape)
            if axis and not is_exact[axis]
        }
        for hidden_log_mass in find_hidden_log_masses(
            integrand, nodes.x, nodes.coordinates, log_masses, positions
        ):
            is_resolved &= hidden_log_mass < math.log(get_precision().cubature_tolerance)
    return is_resolved


class FarField(NamedTuple):
    """An estimate, evaluated outside the verification grid."""

    integrand: Integrand
    region: Region
    preconditioner: Preconditioner
    candidate: Candidate

    def check_tail_mass(self, size: int, has_relations: bool) -> Array:
        """Return True if on shells around the window the integrand is negligible, and decreases outwards.

        If `has_relations`, the linear relations among the statistics must hold there and at every node.
        """
        rule = self.candidate.rule
        is_satisfied = (
            self._check_relations(rule.statistics, rule.log_weights) if has_relations else jnp.array(True)
        )
        if not len(self.region.center):
            return is_satisfied
        radii = get_precision().to_array(_RADII[get_precision().huge ** 0.2 > _RADII])
        x, log_weights, is_clipped = jax.vmap(self._build_shell, (None, 0))(
            self.region.get_border(size), radii
        )
        integrand_values = self.integrand.evaluate(jax.lax.collapse(x, 0, 2))
        values = (
            self.candidate.get_density(self.preconditioner)
            .compute_log_density(integrand_values)
            .reshape(log_weights.shape)
            + log_weights
        )
        values = jnp.where(jnp.isfinite(values), values, -jnp.inf)
        if has_relations:
            is_satisfied &= self._check_relations(integrand_values[1:], values.ravel())
        is_increasing = values[1:] - get_precision().eps ** 0.5 * jnp.abs(values[1:]) > values[:-1]
        growth = jnp.where(is_clipped, 0, len(self.region.center) * jnp.log(radii)[:, None])
        if get_features(self.integrand).ridges:
            log_masses = (
                values
                + growth
                + bound_amplitude(self.integrand, self.preconditioner.to_eta(self.candidate.params))
            )
            x = jax.lax.collapse(x, 0, 2)
            (hidden_log_mass,) = find_hidden_log_masses(self.integrand, x, None, log_masses, {0: radii})
            is_satisfied &= hidden_log_mass < math.log(get_precision().cubature_tolerance)
        return (
            is_satisfied
            & ~jnp.any(is_increasing & ~is_clipped[1:])
            & ~self._has_significant_mass(values + growth, integrand_values)
        )

    def _check_relations(self, statistics: Array, log_masses: Array) -> Array:
        return jnp.all(self.preconditioner.check_relations(statistics) | (log_masses == -jnp.inf))

    def _has_significant_mass(self, log_masses: Array, integrand_values: Array) -> Array:
        """Return True if any point of the shells, or a ridge beside it, would contribute to a variance."""
        leverage = (
            1
            + self.candidate.get_density(self.preconditioner)
            .compute_leverage(integrand_values)
            .reshape(log_masses.shape)
            / MOMENT_TOLERANCE_FACTOR
        )
        upper_bounds = _bound_ridges(log_masses, self.region.system.state_count, len(self.region.center))
        return jnp.any(
            (jnp.exp(upper_bounds) * leverage > get_precision().cubature_tolerance / 2)
            & (log_masses > -jnp.inf)
        )

    def _build_shell(self, border: Array, radius: Array) -> list[Array]:
        center, half_widths = (border[1] + border[0]) / 2, radius * (border[1] - border[0]) / 2
        faces = [self._build_faces(axis, center, half_widths) for axis in range(len(half_widths))]
        return [jnp.concatenate(arrays) for arrays in zip(*faces, strict=True)]

    def _build_faces(self, axis: int, center: Array, half_widths: Array) -> tuple[Array, Array, Array]:
        """Return the points on two opposite faces, their log weights, and a mask of the clipped ones."""
        offsets, signs = get_precision().to_array(_FACE_OFFSETS), get_precision().to_array([-1, 1])
        z = [
            center[other] + half_widths[other] * (signs if other == axis else offsets)
            for other in range(len(half_widths))
        ]
        scales = jnp.log(jnp.diagonal(self.region.matrix))
        faces = self.region.build_product_grid(
            z, [scale + 0 * nodes for scale, nodes in zip(scales, z, strict=True)], 8
        )
        # The axis that crosses the faces comes first, so that all faces have one shape.
        order = np.moveaxis(np.arange(np.prod(faces.shape)).reshape(faces.shape), 1 + axis, 1).ravel()
        return faces.x[order], faces.log_weights[order], faces.is_clipped[order]


def _bound_ridges(values: Array, state_count: int, axis_count: int) -> Array:
    """Bound a ridge between the points of each face, for shells with `axis_count` non-periodic axes."""
    shaped = values.reshape(
        len(values), axis_count, state_count, 2, *[len(_FACE_OFFSETS)] * (axis_count - 1), -1
    )
    bound_along_axis = functools.partial(
        smoothness.bound_peaks, get_precision().to_array(_FACE_OFFSETS), rises_inward=jnp.zeros(2, bool)
    )
    upper_bounds = [jnp.apply_along_axis(bound_along_axis, axis, shaped) for axis in range(4, 3 + axis_count)]
    return functools.reduce(jnp.maximum, upper_bounds, shaped).reshape(values.shape)
