"""The detection of a degenerate continuous sample, on which the family can concentrate all its mass.

A sample is degenerate when some combination of the statistics has its maximum at every observation.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.status import Reason
from expfam_jax.execution.cpu import jit_phase
from expfam_jax.fitting.problem import FitProblem, build_failed_estimate
from expfam_jax.fitting.quadrature.objective import Preconditioner
from expfam_jax.fitting.quadrature.tabulation import FamilyShape, reduce_and_pad
from expfam_jax.fitting.summaries.data import ReducedData
from expfam_jax.fitting.summaries.quadrature import FitElement
from expfam_jax.inference.estimate import Estimate
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.line.placement import build_placement, compute_center_and_scale
from expfam_jax.integration.rule import Rule
from expfam_jax.integration.space import grid
from expfam_jax.supports import Space
from expfam_jax.supports.coordinates import CoordinateSystem

_NODE_COUNT = 96


class _TestPoints(NamedTuple):
    """The points at which a combination of the statistics is tested."""

    nodes: Array
    log_weights: Array
    log_reference: Array
    far_nodes: Array
    observations: Array
    before: Array
    after: Array
    """`before` and `after` are a short step to either side of each observation, on each continuous axis."""
    is_complete: Any
    """True if `observations` holds every distinct observation."""
    min_volume_fraction: float
    """The minimum fraction of the reference mass in a set of positive volume."""

    @property
    def point_sets(self) -> tuple[Array, ...]:
        """The points at which phi is needed."""
        return self.nodes, self.far_nodes, self.observations, self.before, self.after


def detect_degeneracy(problem: FitProblem, element: FitElement) -> Estimate:
    """Return a DEGENERATE estimate if there is such a combination, and otherwise a pending one."""
    integrand, shape = problem.family._integrand, FamilyShape.from_family(problem.family)
    unreduced, _ = element
    data = reduce_and_pad(shape.size, integrand, unreduced)
    if isinstance(integrand.support, Space):
        points = _select_points_in_space(integrand.support, data)
    else:
        points = _select_points_on_line(integrand.support, integrand.all_breakpoints, data)
    values = _evaluate_points(integrand, points.point_sets)
    return _search_combination(problem._replace(family=shape), data, points, values)


@jit_phase
def _evaluate_points(integrand: Integrand, point_sets: tuple[Array, ...]) -> Array:
    return integrand.evaluate(jnp.concatenate(point_sets))


@jit_phase
def _search_combination(
    problem: FitProblem, data: ReducedData, points: _TestPoints, values: Array
) -> Estimate:
    """Search for the combination in the `values` of log h and phi at `points.point_sets`."""
    rule = Rule.from_values(values[:, : len(points.nodes)], points.log_weights)
    reference = jax.nn.softmax(points.log_reference)
    preconditioner = Preconditioner.from_reference(rule, data.moments, reference)
    z = dot(preconditioner.transform, values[1:] - data.moments[:, None])
    splits = np.cumsum([len(x) for x in points.point_sets[:-1]])[1:]
    z, at_observations, before, after = jnp.split(z, splits, axis=1)

    # At a maximum, the combination equals its mean, and is stationary unless the observation is an endpoint.
    constraints = jnp.concatenate([at_observations, (after - before) / (2 * _get_step_size())], axis=1)
    constraints = jnp.nan_to_num(constraints, posinf=0, neginf=0)
    directions, singular_values, _ = jnp.linalg.svd(constraints, full_matrices=False)
    tolerance = 100 * (_get_step_size() ** 2 + jnp.max(preconditioner.noise) / _get_step_size())
    null_space = jnp.where(singular_values < jnp.minimum(tolerance, 1e-2), directions, 0)

    # Among such combinations, take the one closest to -1 everywhere, with equal weight for each point.
    z = jnp.nan_to_num(z / jnp.linalg.norm(z, axis=0))
    projections = dot(null_space.T, z)
    projections = jnp.nan_to_num(projections / jnp.linalg.norm(projections, axis=0))
    combination = jnp.linalg.lstsq(projections.T, -jnp.ones(z.shape[1], z.dtype))[0]
    exponents = dot(dot(null_space, combination), z) / jnp.linalg.norm(combination)
    # If it has its maximum on a set of positive volume, the limit is a density there, and is not degenerate.
    is_at_maximum = (exponents[: len(reference)] > -jnp.max(preconditioner.noise) * 16) & (
        rule.log_weights > -jnp.inf
    )
    is_degenerate = (
        points.is_complete
        & jnp.all(exponents < tolerance)
        & (jnp.sum(jnp.where(is_at_maximum, reference, 0)) < points.min_volume_fraction)
    )
    return build_failed_estimate(
        problem,
        jnp.where(is_degenerate & (data.data_error == 0), Reason.DEGENERATE, Reason.UNVERIFIED),
        data.n,
    )


def _get_step_size() -> float:
    """Return the relative step that balances the truncation and rounding errors of a central difference."""
    return get_precision().eps ** (1 / 3)


@jit_phase
def _select_points_on_line(support: Any, breakpoints: Array | None, data: ReducedData) -> _TestPoints:
    assert data.check_points is not None
    first, _, rays, reference, _ = build_placement(support, breakpoints, data.location, _NODE_COUNT)
    x, is_complete = _find_distinct_values(
        data.check_points.x, data.check_points.is_present, len(data.moments) + 1
    )
    step = _get_step_size() * compute_center_and_scale(support, data.location)[1]
    step *= (
        1
        if support.is_periodic
        else jnp.exp(support.chart.compute_log_jacobian(support.chart.to_coordinate(x)))
    )
    before, after = support.canonicalize(x - step), support.canonicalize(x + step)
    return _TestPoints(
        first.x, first.log_weights, reference, rays.x[:, :12].ravel(), x, before, after, is_complete, 0.2
    )


@jit_phase
def _select_points_in_space(support: Space, data: ReducedData) -> _TestPoints:
    system, check_points = CoordinateSystem(support), data.check_points
    assert check_points is not None
    # A degenerate sample has no variance in some directions, so the grid is neither sheared nor concentrated.
    variances = jnp.diagonal(data.location.variance) + grid.get_spherical_mask(system)
    location = data.location._replace(variance=jnp.diag(variances))
    region = grid.Region.from_location(system, location)
    nodes = region.build_grid(grid.limit_grid_size(system, 14, 14))
    far_nodes = region._replace(window=30 * region.window).build_grid(6)
    rows = jnp.where(
        check_points.is_present, jnp.arange(len(check_points.x)), jnp.argmax(check_points.is_present)
    )
    x, coordinates = check_points.x[rows], check_points.coordinates[:, rows]
    steps = _get_step_size() * region.get_step_sizes()
    shifted = (
        coordinates[:, None, None]
        + get_precision().to_array([[-1], [1]])[..., None] * steps[:, None, :, None]
    )
    states = jnp.broadcast_to(system.find_states(x), shifted.shape[1:]).ravel()
    before, after = jnp.split(
        support.canonicalize(system.locate(states, shifted.reshape(len(shifted), -1))[0]), 2
    )
    reference = grid.compute_reference_log_masses(region, location, nodes)
    return _TestPoints(
        nodes.x, nodes.log_weights, reference, far_nodes.x, x, before, after, True, 0.3 / system.state_count
    )


def _find_distinct_values(x: Array, is_present: Array, count: int) -> tuple[Array, Array]:
    """Return the smallest `count` distinct values, padded with the last; and True if there are no others."""

    def find_next_value(last: Array, _: None) -> tuple[Array, Array]:
        value = jnp.min(jnp.where(is_present & (x > last), x, jnp.inf))
        value = jnp.where(value == jnp.inf, last, value)
        return value, value

    last, values = jax.lax.scan(find_next_value, jnp.array(-jnp.inf, x.dtype), length=count)
    return values, ~jnp.any(is_present & (x > last))
