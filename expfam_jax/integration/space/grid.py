"""Product rules positioned around a sample. They accept any eta, so a result must be verified afterward."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import combine_rows, dot, reduce_rows, solve_positive_definite
from expfam_jax.core.precision import get_precision
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.location import Location
from expfam_jax.integration.rule import Rule
from expfam_jax.integration.space import spheres
from expfam_jax.integration.space.cells import STRETCH
from expfam_jax.supports import CoordinateKind
from expfam_jax.supports.coordinates import CoordinateSystem

# Until a fit shows where the mass ends, the nodes extend this many standard deviations.
_INITIAL_HALF_WIDTH = 4.5
# The maximum number of nodes in one rule, over all discrete states.
_MAX_NODE_COUNT = 2**19


class Grid(NamedTuple):
    """Flattened nodes. `shape` has the discrete states, then the linear axes, and then the angles."""

    x: Array
    coordinates: Array
    log_weights: Array
    """The log weights in the measure of the support."""
    log_spacings: Array
    """The log weights in the coordinates."""
    is_clipped: Array
    """True for a node that was clipped to the range of floating point."""
    shape: tuple[int, ...]

    def build_rule(self, integrand: Integrand) -> Rule:
        """Evaluate `integrand` at the nodes, and return the rule."""
        return Rule.from_unchecked_values(integrand.evaluate(self.x), self.log_weights)


class Region(NamedTuple):
    """The placement of a grid. On the linear axes, which are real or integer, u = center + matrix z."""

    system: CoordinateSystem
    center: Array
    matrix: Array
    window: Array
    """The minimum and the maximum z on each linear axis."""
    sphere_maps: list[Array]
    """For each sphere, a linear map that concentrates uniform directions toward the sample."""

    @classmethod
    def from_location(cls, system: CoordinateSystem, location: Location) -> "Region":
        """Return the region that whitens a sample. A coordinate with zero variance gets a default scale."""
        rows, is_integer = _get_linear_rows(system), _get_integer_mask(system)
        center, covariance = location.mean[rows], location.variance[np.ix_(rows, rows)]
        scales, identity = jnp.sqrt(jnp.diagonal(covariance)), jnp.eye(len(rows), dtype=center.dtype)
        is_usable = (scales > 4 * get_precision().eps * jnp.abs(center)) & jnp.isfinite(scales)
        scales = jnp.where(
            is_integer, jnp.maximum(scales, 0.5), jnp.where(is_usable, scales, 1 + jnp.abs(center) / 8)
        )
        # Common families make logarithmic axes independent, whatever the correlation in the sample.
        is_sheared = ~is_integer & ~system.logarithmic_mask[~system.get_axis_mask(CoordinateKind.SPHERICAL)]
        is_correlated = np.outer(is_sheared, is_sheared) & (identity == 0)
        factor = jnp.linalg.cholesky(
            jnp.where(is_correlated, covariance / scales / scales[:, None], identity)
        )
        factor = jnp.where(jnp.all(jnp.diagonal(factor) > get_precision().eps ** 0.4), factor, identity)
        sphere_maps = [
            spheres.build_concentration_map(
                location.mean[rows_slice], location.variance[rows_slice, rows_slice]
            )
            for rows_slice in _get_spherical_slices(system)
        ]
        return cls(system, center, scales[:, None] * factor, center, sphere_maps).reset_window()

    @classmethod
    def from_system(cls, system: CoordinateSystem) -> "Region":
        """Return the region that uniformly covers a support with no linear axes."""
        empty = jnp.zeros(0)
        sphere_maps = [
            jnp.eye(rows_slice.stop - rows_slice.start) for rows_slice in _get_spherical_slices(system)
        ]
        return cls(system, empty, jnp.diag(empty), jnp.stack([empty, empty]), sphere_maps)

    def build_axes(self, size: int) -> tuple[Array, Array]:
        """Return z at the `size` nodes of each linear axis, and the log of their spacing in u."""
        scales, fractions = (
            jnp.diagonal(self.matrix)[:, None],
            get_precision().to_array(np.linspace(0, 1, size)),
        )
        start, stop = jnp.arcsinh(self.window / STRETCH)[:, :, None]
        growth = jnp.exp(start + (stop - start) * fractions)
        z = STRETCH / 2 * (growth - 1 / growth)
        log_spacings = jnp.log(scales * (stop - start) / (size - 1) * STRETCH / 2 * (growth + 1 / growth))
        if not _get_integer_mask(self.system).any():
            return z, log_spacings
        first, stride = (array[:, None] for array in self._select_integers(size))
        u, is_integer = (
            first + stride * get_precision().to_array(np.arange(size)),
            _get_integer_mask(self.system)[:, None],
        )
        z = jnp.where(is_integer, (u - self.center[:, None]) / scales, z)
        return z, jnp.where(is_integer, jnp.log(stride), log_spacings)

    def skips_integers(self, size: int) -> Array:
        """Return True if `size` nodes are too few to include every integer in the window."""
        return jnp.any(_get_integer_mask(self.system) & (self._select_integers(size)[1] > 1))

    def get_border(self, size: int) -> Array:
        """Return z at the outermost nodes of each linear axis, or at the integers just beyond those."""
        steps = jnp.outer(
            get_precision().to_array([-1, 1]), _get_integer_mask(self.system) / jnp.diagonal(self.matrix)
        )
        return self.build_axes(size)[0][:, :: size - 1].T + steps

    def build_grid(self, size: int) -> Grid:
        """Return a grid with `size` nodes on each linear axis, and around each sphere."""
        z, log_spacings = self.build_axes(size)
        return self.build_product_grid(list(z), list(log_spacings), size)

    def build_product_grid(self, z: list[Array], log_spacings: list[Array], sphere_size: int) -> Grid:
        """Return the grid with the nodes `z` on the linear axes."""
        system = self.system
        sphere_rules = [spheres.build_concentrated_rule(matrix, sphere_size) for matrix in self.sphere_maps]
        sizes = (system.state_count, *map(len, z), *(weights.size for _, weights in sphere_rules))

        def broadcast(vector: Array, axis: int) -> Array:
            return jax.lax.broadcast_in_dim(vector, sizes, (axis,)).reshape(-1)

        rows = [broadcast(nodes, 1 + axis) for axis, nodes in enumerate(z)]
        weights = [
            broadcast(array, 1 + axis)
            for axis, array in enumerate([*log_spacings, *(w.ravel() for _, w in sphere_rules)])
        ]
        total = functools.reduce(jnp.add, weights)
        linear_rows: Any = iter(())
        is_clipped = jnp.zeros(len(total), bool)
        if rows:
            u, is_clipped, is_outside = self._clip_coordinates(
                self.center[:, None] + combine_rows(self.matrix, jnp.stack(rows))
            )
            total, linear_rows = jnp.where(is_outside, -jnp.inf, total), iter(u)
        directions = (
            broadcast(row, 1 + len(z) + axis) for axis, (y, _) in enumerate(sphere_rules) for row in y
        )
        coordinates = jnp.stack(
            [next(directions if is_spherical else linear_rows) for is_spherical in get_spherical_mask(system)]
        )
        x, log_jacobian = system.locate(broadcast(jnp.arange(system.state_count), 0), coordinates)
        shape = (*sizes[: 1 + len(z)], *(size for _, weights in sphere_rules for size in weights.shape))
        return Grid(x, coordinates, total + log_jacobian, total, is_clipped, shape)

    def trim_window(self, grid: Grid, masses: Array, depth: float) -> "Region":
        """Return a copy whose window ends where the `masses` on `grid` have decreased by `depth` nats."""
        if not len(self.center):
            return self
        masses, axes = masses.reshape(grid.shape), range(len(grid.shape))
        profiles = [
            jnp.sum(masses, [other for other in axes if other != 1 + axis])
            for axis in range(len(self.center))
        ]
        t = jnp.arcsinh(self.build_axes(grid.shape[1])[0] / STRETCH)
        log_profiles = jnp.log(jnp.stack(profiles) + get_precision().tiny)
        # After this transformation, most tails are nearly linear in t.
        decreases = jnp.log1p(jnp.max(log_profiles, axis=1, keepdims=True) - log_profiles)
        ends = jax.vmap(jax.vmap(_find_crossing, (0, 0, None)), (0, 0, None))(
            jnp.stack([-t[:, ::-1], t]), jnp.stack([decreases[:, ::-1], decreases]), math.log1p(depth)
        )
        return self._replace(window=STRETCH * jnp.sinh(ends * get_precision().to_array([[-1], [1]])))

    def reset_window(self) -> "Region":
        """Return a copy with the initial window, for a distribution whose tails are not yet known."""
        return self._replace(
            window=jnp.outer(get_precision().to_array([-1, 1]), _INITIAL_HALF_WIDTH + 0 * self.center)
        )

    def compute_squared_distances(self, grid: Grid) -> Array:
        """Return |z|^2 at each node of `grid`."""
        offsets = grid.coordinates[_get_linear_rows(self.system)] - self.center[:, None]
        return jnp.sum(jax.scipy.linalg.solve_triangular(self.matrix, offsets, lower=True) ** 2, axis=0)

    def compute_covariance(self, location: Location) -> Array:
        """Return the nonsingular approximation to the covariance of the coordinates that the grid uses."""
        rows, covariance = _get_linear_rows(self.system), jnp.zeros_like(location.variance)
        for rows_slice in _get_spherical_slices(self.system):
            total = jnp.trace(location.variance[rows_slice, rows_slice])
            ridge = jnp.where(total > get_precision().eps, (total / 10) ** 2, 1) * jnp.eye(
                rows_slice.stop - rows_slice.start
            )
            covariance = covariance.at[rows_slice, rows_slice].set(
                location.variance[rows_slice, rows_slice] + ridge
            )
        return covariance.at[np.ix_(rows, rows)].set(dot(self.matrix, self.matrix.T))

    def get_step_sizes(self) -> Array:
        """Return a column for each coordinate: one standard step along it, or zero for an integer."""
        scales = jnp.where(_get_integer_mask(self.system), 0, jnp.diagonal(self.matrix))
        return jnp.diag(
            jnp.asarray(get_spherical_mask(self.system), scales.dtype)
            .at[_get_linear_rows(self.system)]
            .set(scales)
        )

    def _get_limits(self) -> tuple[Array, Array]:
        (low, high), linear_rows = (
            self.system.limits(),
            np.flatnonzero(~self.system.get_axis_mask(CoordinateKind.SPHERICAL)),
        )
        return low[linear_rows], high[linear_rows]

    def _clip_coordinates(self, u: Array) -> tuple[Array, Array, Array]:
        """Return columns of `u` clipped to the limits, and masks of clipped columns and clipped integers."""
        (low, high), is_integer = (
            (ends[:, None] for ends in self._get_limits()),
            _get_integer_mask(self.system)[:, None],
        )
        u = jnp.where(is_integer, jnp.round(u), u)
        is_beyond = (u < low) | (u > high)
        return (
            jnp.clip(u, low, high),
            reduce_rows(jnp.logical_or, is_beyond),
            reduce_rows(jnp.logical_or, is_beyond & is_integer),
        )

    def _select_integers(self, size: int) -> tuple[Array, Array]:
        """Return the first node and the stride, centered on the window as far as the endpoints allow."""
        low, high = self._get_limits()
        start, stop = jnp.clip(self.center + jnp.diagonal(self.matrix) * self.window, low, high)
        stride = jnp.ceil(jnp.maximum(stop - start, 1) / (size - 1))
        first = jnp.round((start + stop - stride * (size - 1)) / 2)
        return jnp.maximum(jnp.minimum(first, high - stride * (size - 1)), low), stride


def limit_grid_size(system: CoordinateSystem, size: float, largest: float) -> int:
    """Return `size`, scaled by the factor that keeps a grid of size `largest` within the node limit."""
    factor = min(1, (_MAX_NODE_COUNT / system.state_count) ** (1 / system.dimension) / largest)
    return max(4, 2 * round(factor * size / 2))


def count_nodes(system: CoordinateSystem, size: int) -> int:
    """Return the number of nodes in a grid of this `size`."""
    sphere_rules = [
        spheres.build_uniform_rule(rows_slice.stop - rows_slice.start, size)[1].size
        for rows_slice in _get_spherical_slices(system)
    ]
    return system.state_count * size ** len(_get_linear_rows(system)) * math.prod(sphere_rules)


def compute_reference_log_masses(region: Region, location: Location, grid: Grid) -> Array:
    """Return the log masses of a normal approximation to the sample, with heavier tails."""
    offsets, covariance = grid.coordinates - location.mean[:, None], region.compute_covariance(location)
    squares = reduce_rows(
        jnp.add, offsets * combine_rows(solve_positive_definite(covariance, jnp.eye(len(offsets))), offsets)
    )
    return grid.log_spacings - jnp.minimum(squares / 2, 25)


def get_spherical_mask(system: CoordinateSystem) -> np.ndarray:
    """Return a mask of the rows of `Support.coordinates` that belong to a sphere."""
    kinds = [factor._coordinate_kind is CoordinateKind.SPHERICAL for factor in system.coordinate_factors]
    return np.repeat(kinds, [rows_slice.stop - rows_slice.start for rows_slice in system.get_row_slices()])


def _get_linear_rows(system: CoordinateSystem) -> np.ndarray:
    return np.flatnonzero(~get_spherical_mask(system))


def _get_spherical_slices(system: CoordinateSystem) -> list[slice]:
    return [
        rows_slice
        for factor, rows_slice in zip(system.coordinate_factors, system.get_row_slices(), strict=True)
        if factor._coordinate_kind is CoordinateKind.SPHERICAL
    ]


def _get_integer_mask(system: CoordinateSystem) -> np.ndarray:
    return system.get_axis_mask(CoordinateKind.INTEGER)[~system.get_axis_mask(CoordinateKind.SPHERICAL)]


def _find_crossing(t: Array, decreases: Array, level: float) -> Array:
    """Return the t at which `decreases` last crosses `level`, extrapolated a bounded distance if needed."""
    last = jnp.minimum(jnp.max(jnp.where(decreases < level, jnp.arange(len(t)), 0)), len(t) - 2)
    slope = jnp.maximum((decreases[last + 1] - decreases[last]) / (t[last + 1] - t[last]), 0.5)
    return jnp.minimum(t[last] + (level - decreases[last]) / slope, t[-1] + 3)
