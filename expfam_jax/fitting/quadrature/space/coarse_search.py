"""The search for the mass of the estimate: Newton's method on a coarse grid that moves until it covers it."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import dot, solve_positive_definite
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import select_tree
from expfam_jax.fitting.quadrature.objective import Preconditioner, initialize
from expfam_jax.fitting.summaries.data import ReducedData
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.location import Location
from expfam_jax.integration.space import grid
from expfam_jax.integration.space.grid import Region
from expfam_jax.solvers import newton
from expfam_jax.supports.coordinates import CoordinateSystem

# Moments alone may lie at any magnitude, while observations are about where the estimate is.
_MAX_ITERATIONS_FOR_MOMENTS, _MAX_ITERATIONS_FOR_OBSERVATIONS = 100, 5
# The maximum decrease of the objective on one grid, in nats.
_MAX_DECREASE = 6.0
# A more precise solution would be within the error of a coarse grid.
_DECREMENT_TOLERANCE = 1e-3


class CoarseSolution(NamedTuple):
    """A region that holds the mass, and a preconditioner for the solver there."""

    region: Region
    preconditioner: Preconditioner
    start: Array
    """The params closest to a Gaussian at the location."""
    params: Array
    """The coarse estimate; or `start`, if the solver did not converge."""
    next_location: Location
    """The location of the next grid."""
    is_finished: Array


def search_coarse_grid(
    integrand: Integrand, data: ReducedData, size: int, should_move: bool
) -> CoarseSolution:
    """Solve on a grid at the location of `data`. If `should_move`, repeat where the mass is found."""
    if not should_move:
        return _solve_on_grid(size, 14, integrand, data, data.location)
    # Jitted so that `eval_shape` and the loop share one trace.
    solve = jax.jit(functools.partial(_solve_on_grid, size, 40))
    max_iterations = (
        _MAX_ITERATIONS_FOR_MOMENTS if data.check_points is None else _MAX_ITERATIONS_FOR_OBSERVATIONS
    )

    def run_iteration(state: tuple[CoarseSolution, Any]) -> tuple[CoarseSolution, Any]:
        return solve(integrand, data, state[0].next_location), state[1] + 1

    placeholder = jax.tree.map(jnp.zeros_like, solve.eval_shape(integrand, data, data.location))
    first = placeholder._replace(next_location=data.location), 0
    return lax.while_loop(
        lambda state: ~state[0].is_finished & (state[1] < max_iterations), run_iteration, first
    )[0]


def _solve_on_grid(
    size: int, max_steps: int, integrand: Integrand, data: ReducedData, location: Location
) -> CoarseSolution:
    region = Region.from_location(CoordinateSystem(integrand.support), location)
    nodes = region.build_grid(size)
    rule = nodes.build_rule(integrand)
    preconditioner, start = initialize(
        rule, data.moments, grid.compute_reference_log_masses(region, location, nodes), None
    )
    objective = preconditioner.build_objective(rule)
    min_value = objective.compute_value(start) - _MAX_DECREASE
    solution = objective.minimize(
        newton(),
        start,
        max_steps=jnp.where(data.is_valid, max_steps, 0),
        min_value=min_value,
        decrement_tolerance=_DECREMENT_TOLERANCE,
    )
    masses, _ = objective.compute_relative_masses(solution.params)
    masses /= jnp.sum(masses)
    # The tails contribute more to the moments than to the mass, so the window extends well beyond the mass.
    trimmed = region.trim_window(nodes, masses, 8 - math.log(get_precision().cubature_tolerance))
    region = region._replace(window=jnp.where(solution.converged, trimmed.window, region.window))

    mean = dot(nodes.coordinates, masses)
    offsets, shift = nodes.coordinates - mean[:, None], mean - location.mean
    covariance, grid_covariance = dot(offsets * masses, offsets.T), region.compute_covariance(location)
    distance = dot(shift, solve_positive_definite(grid_covariance, shift))
    variance_ratios = jnp.stack(
        [
            jnp.diagonal(solve_positive_definite(*pair))
            for pair in ((covariance, grid_covariance), (grid_covariance, covariance))
        ]
    )
    is_located = (
        solution.converged
        & (distance < 1)
        & jnp.all((variance_ratios < 3) | grid.get_spherical_mask(region.system))
    )
    # A grid that moves also widens, so that it reaches any magnitude in a few iterations.
    variance = covariance + jnp.outer(shift, shift) + jnp.clip(distance / 8, 0.02, 1) * grid_covariance
    # If the residuals stay large while the mass does not move, the moments are infeasible.
    is_infeasible = (distance < 1) & (jnp.max(jnp.abs(dot(objective.statistics, masses))) > 300)
    is_finished = is_located | is_infeasible | ~jnp.all(jnp.isfinite(variance)) | ~data.is_valid
    params = select_tree(solution.converged, solution.params, start)
    return CoarseSolution(
        region, preconditioner, start, params, location._replace(mean=mean, variance=variance), is_finished
    )
