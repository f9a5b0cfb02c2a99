"""The stages on fixed grids: solve on a coarse one, again on a trimmed one, and verify on a finer one."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.quadrature.diagnostics import Candidate, build_estimate
from expfam_jax.fitting.quadrature.objective import Preconditioner, run_solver
from expfam_jax.fitting.quadrature.space.coarse_search import search_coarse_grid
from expfam_jax.fitting.quadrature.space.distant_modes import check_distant_modes
from expfam_jax.fitting.quadrature.space.verification import FarField, check_between_nodes
from expfam_jax.fitting.summaries.data import ReducedData
from expfam_jax.fitting.summaries.quadrature import FitElement
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.inference.estimate import Estimate
from expfam_jax.integration.space import grid
from expfam_jax.integration.space.grid import Region
from expfam_jax.solvers import newton
from expfam_jax.solvers.minimize import Solution
from expfam_jax.supports.coordinates import CoordinateSystem

# For one, two and three dimensions: the nodes on each axis of the coarse, working and verification grids.
_FAST_SIZES = (24, 44, 54), (18, 28, 36), (12, 22, 28)
_REFINED_SIZES = (64, 160, 200), (32, 72, 90), (18, 44, 54)


class GridSolution(NamedTuple):
    """An estimate that has not been verified."""

    region: Region
    preconditioner: Preconditioner
    solution: Solution


@dataclasses.dataclass(frozen=True)
class GridStage:
    """Fit on grids around the data. If `is_fast`, every diagnosis is left to a later stage."""

    is_fast: bool

    def get_sizes(self, system: CoordinateSystem) -> list[int]:
        """Return the number of nodes on each axis of the coarse, working and verification grids."""
        sizes = (_FAST_SIZES if self.is_fast else _REFINED_SIZES)[system.dimension - 1]
        scale = 1.6 if system.logarithmic_mask.any() else 1  # the tails are exponential in a log coordinate
        return [grid.limit_grid_size(system, scale * size, scale * sizes[-1]) for size in sizes]

    def __call__(self, problem: FitProblem, element: FitElement) -> Estimate:
        integrand = problem.family._integrand
        unreduced, init = element
        data = unreduced.reduce_data(integrand)
        if self.is_fast:
            data = data.skip_validation()
        region, preconditioner, solution = self.solve_unverified(problem, data, init)
        size = self.get_sizes(region.system)[-1]
        region = region._replace(window=1.08 * region.window)
        nodes = region.build_grid(size)
        candidate = Candidate.from_rule(preconditioner, nodes.build_rule(integrand), solution.params)
        log_masses = candidate.compute_log_masses(preconditioner, candidate.rule)
        is_verified = candidate.agrees_with(
            preconditioner, solution.value, get_precision().cubature_tolerance
        )
        is_verified &= ~region.skips_integers(size)
        is_verified &= check_between_nodes(integrand, nodes, log_masses, data, preconditioner, candidate)
        is_verified &= FarField(integrand, region, preconditioner, candidate).check_tail_mass(
            size, has_relations=not self.is_fast
        )
        is_verified &= check_distant_modes(
            integrand, region, candidate.get_density(preconditioner), self.is_fast
        )
        diagnosis = Diagnosis(converged=solution.converged, is_verified=is_verified)
        candidate = candidate._replace(
            params=candidate.params + jnp.where(candidate.is_unbounded, 0, candidate.step)
        )
        estimate = build_estimate(
            problem, data, preconditioner, candidate, diagnosis, has_diagnostics=not self.is_fast
        )
        return estimate._replace(steps=solution.steps, history=preconditioner.to_history(solution.trace))

    def solve_unverified(self, problem: FitProblem, data: ReducedData, init: Array | None) -> GridSolution:
        """Search on the coarse grid, and solve on the working one.

        Only Newton's method starts from the coarse estimate.
        """
        integrand = problem.family._integrand
        coarse_size, size, _ = self.get_sizes(CoordinateSystem(integrand.support))
        should_move = not self.is_fast or data.check_points is None
        region, preconditioner, default_start, params, *_ = search_coarse_grid(
            integrand, data, coarse_size, should_move
        )
        start = params if problem.solver == newton() else default_start
        start = start if init is None else dot(preconditioner.factor, init)
        rule = region.build_grid(size).build_rule(integrand)
        max_steps, decrement_tolerance = (8, get_fast_decrement_tolerance()) if self.is_fast else (80, None)
        return GridSolution(
            region,
            preconditioner,
            run_solver(problem, preconditioner, rule, start, data.is_valid, max_steps, decrement_tolerance),
        )


def get_fast_decrement_tolerance() -> float:
    """Return the squared Newton decrement at which a fast stage stops on the working grid."""
    return get_precision().cubature_tolerance / 200
