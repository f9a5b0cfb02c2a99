"""The coordinates of a support: a number of discrete states, each with a box of free coordinates."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.supports.base import CoordinateKind, Line, Support
from expfam_jax.supports.charts import Identity
from expfam_jax.supports.vectors import Euclidean


class CoordinateSystem(NamedTuple):
    """A discrete state selects a point of each enumerable factor. The other factors give the axes, in order.

    The axes of a sphere are its latitudes and then its longitude.
    """

    support: Support

    @property
    def state_count(self) -> int:
        """The number of discrete states."""
        return math.prod(factor.count for factor in self.support.factors if factor.is_enumerable)

    @property
    def coordinate_factors(self) -> list[Support]:
        """The factors that are not enumerable, and so have axes."""
        return [factor for factor in self.support.factors if not factor.is_enumerable]

    @property
    def axis_factors(self) -> list[Support]:
        """The factor of each axis."""
        return [factor for factor in self.coordinate_factors for _ in range(factor.dimension)]

    @property
    def dimension(self) -> int:
        """The number of axes."""
        return self.support.dimension

    def get_axis_mask(self, kind: CoordinateKind) -> np.ndarray:
        """Return a boolean mask of the axes whose coordinates are of this `kind`."""
        return np.array([factor._coordinate_kind is kind for factor in self.axis_factors])

    @property
    def logarithmic_mask(self) -> np.ndarray:
        """A boolean mask of the real axes that are logarithms of the distance from an endpoint."""
        is_linear = [
            isinstance(factor, Euclidean) or isinstance(getattr(factor, "chart", None), Identity)
            for factor in self.coordinate_factors
        ]
        return self.get_axis_mask(CoordinateKind.REAL) & ~np.repeat(
            is_linear, [factor.dimension for factor in self.coordinate_factors]
        )

    def get_row_slices(self) -> list[slice]:
        """Return the rows of `Support.coordinates` that belong to each factor that has axes."""
        return _build_slices(
            [
                factor.dimension + (factor._coordinate_kind is CoordinateKind.SPHERICAL)
                for factor in self.coordinate_factors
            ]
        )

    def limits(self) -> tuple[Array, Array]:
        """Return the lower and the upper limit of each axis."""
        pairs = [pair for factor in self.coordinate_factors for pair in _get_axis_limits(factor)]
        low, high = (jnp.array(ends, get_precision().dtype) for ends in zip(*pairs, strict=True))
        return low, high

    def locate_breakpoints(self, axis_jumps: Sequence[Any] = ()) -> list[Array | None]:
        """Return for each axis the coordinates of its factor's breakpoints and of its `axis_jumps` in x."""
        pairs = [
            [_locate_breakpoints(factor), None if jumps is None else locate_on_axis(factor, jumps)]
            for factor, jumps in itertools.zip_longest(self.axis_factors, axis_jumps)
        ]
        present = [[points for points in pair if points is not None] for pair in pairs]
        return [jnp.concatenate(pair) if pair else None for pair in present]

    def project(self, u: Array) -> Array:
        """Project each row of `u` onto the coordinates that represent points of the support."""
        low, high = self.limits()
        wrapped = u - 2 * np.pi * jnp.round(u / (2 * np.pi))
        u = jnp.where(self.get_axis_mask(CoordinateKind.SPHERICAL), wrapped, u)
        u = jnp.where(self.get_axis_mask(CoordinateKind.INTEGER), jnp.round(u), u)
        return jnp.clip(jnp.where(jnp.isnan(u), 0, u), low, high)

    def sample_points(self, stds: tuple[float, ...], count: int) -> tuple[Array, Array, Array]:
        """Return reproducible random points, `count` for each standard deviation in `stds`.

        The result is x, the log Jacobian, and the coordinates u with one row for each axis.
        """
        generator = np.random.default_rng(0)
        u = generator.normal(size=(self.dimension, len(stds) * count)) * np.repeat(stds, count)
        states = jnp.asarray(generator.integers(self.state_count, size=u.shape[1]))
        if self.support.is_enumerable:
            return self.support.all_points()[states], jnp.zeros(len(states)), jnp.asarray(u)
        u, (low, high) = (
            np.where(self.get_axis_mask(CoordinateKind.INTEGER)[:, None], np.round(u), u),
            self.limits(),
        )
        axes = jnp.clip(get_precision().to_array(u), low[:, None], high[:, None])
        return *self.to_points(states, axes), axes

    def find_states(self, x: Array) -> Array:
        """Return the discrete state of each point of `x`."""
        state = jnp.zeros(len(x), int)
        for factor, component in reversed(self.support._split_components(x)):
            if factor.is_enumerable:
                is_equal = (component[:, None] == factor.all_points()).reshape(len(x), factor.count, -1)
                state = state * factor.count + jnp.argmax(jnp.all(is_equal, axis=2), axis=1)
        return state

    def to_points(self, state: Any, u: Array) -> tuple[Array, Array]:
        """Return x and the log Jacobian, for `u` with one row for each axis."""
        coordinates, log_area = self.embed(u)
        x, log_jacobian = self.locate(state, coordinates)
        return x, log_area + log_jacobian

    def embed(self, u: Array) -> tuple[Array, Array]:
        """Return `Support.coordinates` and the log area element of the spheres, for columns of `u`."""
        rows, log_measure = [], jnp.zeros_like(u[0])
        spans = _build_slices([factor.dimension for factor in self.coordinate_factors])
        for factor, span in zip(self.coordinate_factors, spans, strict=True):
            if factor._coordinate_kind is CoordinateKind.SPHERICAL:
                direction, log_area = _to_unit_vector(u[span])
                rows.append(direction)
                log_measure += log_area
            else:
                rows.append(u[span])
        return jnp.concatenate(rows), log_measure

    def locate(self, state: Any, coordinates: Array) -> tuple[Array, Array]:
        """Return x and the log Jacobian, for an array in the layout of `Support.coordinates`."""
        components, log_jacobian, spans = [], jnp.zeros_like(coordinates[0]), iter(self.get_row_slices())
        for factor in self.support.factors:
            if factor.is_enumerable:
                state, index = jnp.divmod(state, factor.count)
                components.append(
                    jnp.broadcast_to(factor.all_points()[index], log_jacobian.shape + factor.event_shape)
                )
            else:
                x, factor_log_jacobian = factor.locate(coordinates[next(spans)])
                components.append(x)
                log_jacobian += factor_log_jacobian
        return self.support._join_components(components), log_jacobian


def _build_slices(lengths: list[int]) -> list[slice]:
    """Return consecutive slices of these `lengths`."""
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def _get_axis_limits(factor: Support) -> list[tuple[Any, Any]]:
    if factor._coordinate_kind is CoordinateKind.SPHERICAL:
        return [(-math.pi / 2, math.pi / 2)] * (factor.dimension - 1) + [(-math.pi, math.pi)]
    return factor.limits()


def _locate_breakpoints(factor: Support) -> Array | None:
    """Return the coordinates of the breakpoints that `factor` declares, or None."""
    points = getattr(factor, "breakpoints", None)
    if points is None:
        return None
    points = factor.canonicalize(jnp.asarray(points, get_precision().dtype))
    return points if factor.is_periodic else factor.coordinates(points)[0]


def locate_on_axis(factor: Support, x: Any) -> Array:
    """Return the u of each value of one coordinate of `factor`, or inf for padding at its upper end."""
    if not isinstance(factor, Line):
        return jnp.asarray(x)
    is_present = x < factor.ends[1] + factor.discrete
    points = jnp.where(is_present, x, factor.any_point())
    return jnp.where(
        is_present, points if factor.is_periodic else factor.chart.to_coordinate(points), jnp.inf
    )


def _to_unit_vector(angles: Array) -> tuple[Array, Array]:
    """Return the unit vector at some latitudes and a longitude, and the log of the area element."""
    rows, radius, area = [], jnp.ones_like(angles[0]), jnp.ones_like(angles[0])
    for latitude in angles[:-1]:
        rows.append(radius * jnp.sin(latitude))
        radius *= jnp.abs(jnp.cos(latitude))
        area *= radius
    return jnp.stack([*rows, radius * jnp.cos(angles[-1]), radius * jnp.sin(angles[-1])]), jnp.log(area)
