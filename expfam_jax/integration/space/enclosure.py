"""Bounds on the mass outside a mesh and in each of its boxes, for a log integrand that is a polynomial."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from expfam_jax.core.linalg import combine_rows
from expfam_jax.core.precision import get_precision
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.program import trace_program
from expfam_jax.integration.space.cells import STRETCH, Box
from expfam_jax.integration.space.modes import AffineMap, LogDensity, Peaks
from expfam_jax.integration.space.polynomial import Polynomial, search_exterior
from expfam_jax.supports import CoordinateKind, Support
from expfam_jax.supports.coordinates import CoordinateSystem
from expfam_jax.tracing.degrees import find_degrees

# By dimension. A box has (degree + 1) * part_count coefficients along each axis.
_MAX_DEGREES, _PART_COUNTS = (16, 16, 9), (12, 12, 8)
# The nodes of a box that is 16 standard deviations wide come closer than this to its maximum.
_MAX_LOG_EXCESS = 3.0
# A polynomial that varies more than this on a box could have a lower peak that is narrower than the gaps.
_MAX_LOG_RANGE = 1e4
# The log of the width of the first box, in units of the integral of a standard normal with height 1.
_LOG_AXIS_LENGTH = 2.0
# The mass outside a mesh gets the fraction exp(-_LOG_MARGIN) of the tolerance.
_LOG_MARGIN = 2.0


def find_polynomial_degree(integrand: Integrand, statistic_count: int | None = None) -> int | None:
    """Return a bound on the degree of the log integrand, or None if branch and bound does not apply.

    It applies if the log integrand is proved to be a polynomial on a whole real space, unless that is at most
    quadratic, and so has one mode. Only the first `statistic_count` statistics have a nonzero eta.
    """
    if not is_real_polynomial(integrand, statistic_count):
        return None
    degree = _bound_degree(integrand, np.ones(integrand.support.dimension), statistic_count)
    return int(degree) if degree > 2 else None


def is_real_polynomial(integrand: Integrand, statistic_count: int | None = None) -> bool:
    """Return True if the log integrand is a polynomial on a real space, of a degree that can be bounded."""
    system = CoordinateSystem(integrand.support)
    is_linear = system.get_axis_mask(CoordinateKind.REAL) & ~system.logarithmic_mask
    is_uniform = [type(factor).log_measure is Support.log_measure for factor in system.coordinate_factors]
    if not is_linear.all() or not all(is_uniform):
        return False
    degree = _bound_degree(integrand, np.ones(system.dimension), statistic_count)
    return bool(degree <= _MAX_DEGREES[system.dimension - 1])


def has_uniform_degree(integrand: Integrand, degree: int) -> bool:
    """Return True if the log integrand may have this `degree` in each coordinate alone."""
    return all(_bound_degree(integrand, row, None) == degree for row in np.eye(integrand.support.dimension))


def _bound_degree(integrand: Integrand, axis_degrees: np.ndarray, statistic_count: int | None) -> float:
    support = integrand.support
    is_axis = np.repeat(
        [not f.is_enumerable for f in support.factors], [math.prod(f.event_shape) for f in support.factors]
    )
    input_degrees = np.zeros(len(is_axis))
    input_degrees[is_axis] = axis_degrees
    graph = trace_program(integrand.functions, support)[0].graph
    statistics, *log_base = find_degrees(graph, input_degrees.reshape(support.event_shape))
    return max(np.max(degrees, initial=0) for degrees in (statistics[:statistic_count], *log_base))


def enclose_mass(
    density: LogDensity, affine_map: AffineMap, peaks: Peaks, degree: int, face_positions: np.ndarray
) -> Array:
    """Return the sides in t, each at one of `face_positions`, outside which the search finds no mass."""
    dimension, precision = len(affine_map.center), get_precision()
    radii = STRETCH * np.sinh(face_positions)
    scaled_map = affine_map._replace(matrix=float(radii[0]) * affine_map.matrix)
    threshold = jnp.max(peaks.height) + math.log(precision.cubature_tolerance)
    threshold -= _LOG_AXIS_LENGTH * dimension + _LOG_MARGIN
    bounds = search_exterior(
        Polynomial(lambda z: _compute_heights(density, scaled_map, z) - threshold, degree, dimension),
        solve_triangular(scaled_map.matrix, (peaks.u - affine_map.center).T, lower=True).T,
        precision.to_array(radii / radii[0]),
    )
    return jnp.arcsinh(bounds * float(radii[0] / STRETCH))


def bound_box_mass(
    density: LogDensity, affine_map: AffineMap, box: Box, degree: int, max_log_density: Array
) -> tuple[Array, Array]:
    """Return the log of an upper bound on the mass of `box`, and a mask of the axis to split.

    The mask is empty if the nodes, whose highest value is `max_log_density`, can hide no peak.
    """
    low, high = STRETCH * jnp.sinh(box.sides)
    dimension = len(low)
    polynomial = Polynomial(lambda z: _compute_heights(density, affine_map, z), degree, dimension)
    values = polynomial.evaluate((low + high) / 2 + (high - low) / 2 * polynomial.build_nodes())
    upper_bound = jnp.max(polynomial.bound_coefficients(values[None], _PART_COUNTS[dimension - 1]))
    may_hide_peak = upper_bound > jnp.minimum(
        max_log_density + _MAX_LOG_EXCESS, jnp.min(values) + _MAX_LOG_RANGE
    )
    log_mass = upper_bound + jnp.sum(jnp.log((high - low) * jnp.diagonal(affine_map.matrix)))
    values = values.reshape((degree + 1,) * dimension)
    variations = jnp.stack([jnp.max(jnp.abs(jnp.diff(values, axis=axis))) for axis in range(dimension)])
    return log_mass, may_hide_peak & (variations == jnp.max(variations))


def _compute_heights(density: LogDensity, affine_map: AffineMap, z: Array) -> Array:
    """Return the log integrand at points `z` along the last axis."""
    offsets = combine_rows(affine_map.matrix, z.reshape(-1, z.shape[-1]).T).T
    return density.compute_heights(affine_map.center + offsets).reshape(z.shape[:-1])
