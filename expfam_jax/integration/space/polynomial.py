"""Branch and bound on a log integrand that is a polynomial, by its Bernstein coefficients.

On a box, a polynomial is at most its largest Bernstein coefficient, which exceeds its maximum by an amount
that is quadratic in the width. The coefficients follow from values at a few nodes, so phi is never expanded.

Outside the cube [-1, 1]^d, a log density is negligible below -(2 degree + d + 1) log max|z|. The density then
stays integrable when it is multiplied by the square of a statistic.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision

# The parts into which the search splits each axis of a cube. The number is odd, so that one part is central.
_BRANCH_COUNT = 5
_BLOCK_SIZE, _MAX_ITERATIONS = 16, 32
# The search ends at the radius eps ** -0.75, where few digits are left for the position of a mode.
_MAX_RADIUS_POWER = -0.75
# A point this far below the threshold already counts as above it, so that the search ends where both meet.
_THRESHOLD_MARGIN = 1.0
# The rounding error of a coefficient, in units of that of the largest value.
_ROUNDING_FACTOR = 64
_CONE_PART_COUNT, _MAX_CONE_RADIUS = 4, 1000


class Polynomial(NamedTuple):
    """A polynomial that is given by its values."""

    evaluate: Callable[[Array], Array]
    """The function from points along the last axis to their values."""
    degree: int
    dimension: int

    @property
    def decay_power(self) -> int:
        """The power of the radius by which a negligible density falls."""
        return 2 * self.degree + self.dimension + 1

    def build_nodes(self) -> np.ndarray:
        """Return the interpolation nodes of the cube [-1, 1]^d, as rows."""
        return _build_lattice(_build_axis_nodes(self.degree), self.dimension)

    def bound_coefficients(self, values: Array, part_count: int) -> Array:
        """Return upper bounds on the Bernstein coefficients of boxes, with `part_count` parts on each axis.

        `values` has a row for each box, and a column for each node. So has the result for each coefficient.
        """
        matrix = get_precision().to_array(_build_bernstein_matrix(self.degree, part_count))
        rounding_error = _ROUNDING_FACTOR * get_precision().eps * jnp.max(jnp.abs(values), axis=1)
        coefficients = values.T + rounding_error
        for _ in range(self.dimension):  # each product moves the axis that it transforms to the end
            coefficients = dot(coefficients.reshape(self.degree + 1, -1).T, matrix.T)
        return coefficients.reshape(len(values), -1)

    def bound_parts(self, values: Array, part_count: int) -> Array:
        """Return for each row of `values` an upper bound on each of the equal parts of its box."""
        shape = len(values), *(self.degree + 1, part_count) * self.dimension
        coefficients = self.bound_coefficients(values, part_count).reshape(shape)
        return jnp.max(coefficients, axis=tuple(range(1, len(shape), 2))).reshape(len(values), -1)


def is_exterior_negligible(polynomial: Polynomial) -> Array:
    """Return True if one bound, with no search, proves `polynomial` negligible for 1 <= max|z| <= 1000.

    With z = w / s for w on a face of the cube, s^degree times the polynomial is a polynomial in s and w. So
    the cone behind each face is one box. The proof fails if the terms of the highest degree nearly vanish.
    """
    nodes = polynomial.build_nodes()
    inverse_radii = (1 - nodes[:, 0]) / 2 + (1 + nodes[:, 0]) / (2 * _MAX_CONE_RADIUS)
    faces = [np.insert(nodes[:, 1:], axis, sign, 1) for axis in range(nodes.shape[1]) for sign in (-1, 1)]
    values = polynomial.evaluate(jnp.asarray(np.stack(faces) / inverse_radii[:, None]))
    values += polynomial.decay_power * (1 / inverse_radii - 1)  # since log r <= r - 1
    values *= inverse_radii**polynomial.degree
    return jnp.max(polynomial.bound_coefficients(values, _CONE_PART_COUNT)) < 0


class _SearchState(NamedTuple):
    bounds: Array
    cubes: Array
    """A row for each cube, the nearest first: its center, and then its half width, which is 0 for padding."""
    iteration: Array


def search_exterior(polynomial: Polynomial, points: Array, radii: Array) -> Array:
    """Grow the cube [-1, 1]^d until `polynomial` is negligible outside it, or 512 cubes have been split.

    Nearer cubes are split first. Far along a narrow valley, no affordable number of cubes gives a proof.

    Args:
        polynomial: a log density in z.
        points: rows of z that are tested first, such as known modes.
        radii: the distances from the origin at which a face may lie, including 1.

    Returns:
        The lower and the upper corner of a box that contains each point found not to be negligible. A face is
        infinite if such a point lies beyond all `radii`.
    """
    dimension, capacity = polynomial.dimension, _BLOCK_SIZE * _MAX_ITERATIONS
    offsets = _build_lattice(np.arange(1 - _BRANCH_COUNT, _BRANCH_COUNT, 2) / _BRANCH_COUNT, dimension)
    signs = get_precision().to_array([[-1], [1]])

    def compute_threshold(magnitudes: Array) -> Array:
        return -polynomial.decay_power * jnp.log(jnp.max(magnitudes, axis=-1, initial=1))

    def extend_bounds(bounds: Array, points: Array, values: Array) -> Array:
        is_high = values > compute_threshold(jnp.abs(points)) - _THRESHOLD_MARGIN
        high_points = jnp.where(is_high[..., None], points, 0).reshape(-1, 1, dimension)
        distances = jnp.maximum(jnp.max(signs * high_points, axis=0, initial=0), signs * bounds)
        return signs * jnp.min(jnp.where(radii >= distances[..., None], radii, jnp.inf), axis=-1)

    def split_block(state: _SearchState) -> _SearchState:
        centers, half_widths = jnp.split(state.cubes[:_BLOCK_SIZE, None], [dimension], axis=-1)
        nodes = centers + half_widths * polynomial.build_nodes()
        values = polynomial.evaluate(nodes)
        bounds = extend_bounds(state.bounds, nodes, values)
        centers, half_widths = centers + half_widths * offsets, half_widths / _BRANCH_COUNT
        # A bound is NaN where the polynomial overflows. The central part of a shell is the next shell.
        upper_bounds = polynomial.bound_parts(values, _BRANCH_COUNT)
        needs_search = (upper_bounds > compute_threshold(jnp.abs(centers) + half_widths)) & centers.any(
            axis=-1
        )
        children = jnp.concatenate([centers, jnp.where(needs_search[..., None], half_widths, 0)], axis=-1)
        cubes = jnp.concatenate([state.cubes[_BLOCK_SIZE:], lax.collapse(children, 0, 2)])
        return _SearchState(bounds, _select_nearest(cubes, bounds, capacity), state.iteration + 1)

    shell_count = int(_MAX_RADIUS_POWER * math.log(get_precision().eps, _BRANCH_COUNT))
    shells = np.zeros((capacity, dimension + 1), get_precision().dtype)
    shells[:shell_count, -1] = float(_BRANCH_COUNT) ** np.arange(1, shell_count + 1)
    bounds = extend_bounds(jnp.tile(signs, dimension), points, polynomial.evaluate(points))
    return lax.while_loop(
        lambda state: (state.cubes[0, -1] > 0) & (state.iteration < _MAX_ITERATIONS),
        split_block,
        _SearchState(bounds, jnp.asarray(shells), jnp.zeros((), int)),
    ).bounds


def _select_nearest(cubes: Array, bounds: Array, count: int) -> Array:
    """Return the `count` nearest `cubes` that are not inside `bounds`, and then padding."""
    centers, half_widths = cubes[:, :-1], cubes[:, -1:]
    is_outside = jnp.any((centers - half_widths < bounds[0]) | (centers + half_widths > bounds[1]), axis=1)
    distances = jnp.max(jnp.abs(centers) + half_widths, axis=1)
    distances = jnp.where(is_outside & (half_widths[:, 0] > 0), distances, jnp.inf)
    keys, indices = lax.top_k(-distances.astype(jnp.float32), count)
    return jnp.where(keys[:, None] > -jnp.inf, cubes[indices], 0)


def _build_axis_nodes(degree: int) -> np.ndarray:
    """Return the increasing Chebyshev extrema in [-1, 1]."""
    return -np.cos(np.pi * np.arange(degree + 1) / degree)


def _build_lattice(positions: np.ndarray, dimension: int) -> np.ndarray:
    return get_precision().to_array(list(itertools.product(positions, repeat=dimension)))


@functools.cache
def _build_bernstein_matrix(degree: int, part_count: int) -> np.ndarray:
    """Return the map from values at the nodes to Bernstein coefficients, with the index of the part last."""
    nodes, powers = _build_axis_nodes(degree), np.arange(degree + 1)
    fractions = (nodes[:, None] + 1) / 2
    binomials = np.array([math.comb(degree, power) for power in powers])
    basis = binomials * fractions**powers * (1 - fractions) ** (degree - powers)
    part_nodes = 2 * (fractions + np.arange(part_count)) / part_count - 1
    build_vandermonde = functools.partial(np.polynomial.chebyshev.chebvander, deg=degree)
    interpolation = build_vandermonde(part_nodes) @ np.linalg.inv(build_vandermonde(nodes))
    return np.linalg.solve(basis, interpolation.reshape(degree + 1, -1)).reshape(-1, degree + 1)
