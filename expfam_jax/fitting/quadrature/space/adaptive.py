"""The last stage: from the estimate on a grid, Newton's method with an adaptive integral at every step."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import combine_rows, dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Function, Pytree
from expfam_jax.core.status import Reason, select_reason
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.quadrature.diagnostics import Candidate, build_estimate
from expfam_jax.fitting.quadrature.objective import Preconditioner
from expfam_jax.fitting.quadrature.space.fixed_grid import GridStage
from expfam_jax.fitting.summaries.data import CheckPoints
from expfam_jax.fitting.summaries.quadrature import FitElement
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.inference.estimate import Estimate, append_history
from expfam_jax.integration.integral import compute_integral
from expfam_jax.integration.integrand import Integrand, compute_exponent
from expfam_jax.integration.space.grid import Region, limit_grid_size
from expfam_jax.solvers import newton
from expfam_jax.solvers.minimize import Solution, minimize
from expfam_jax.solvers.newton import compute_newton_step
from expfam_jax.solvers.objective import Expansion
from expfam_jax.solvers.problem import MinimizationProblem

_MAX_NEWTON_STEPS = 70
_FALLBACK_GRID_SIZES = 64, 32, 20


class _StandardizedStatistics(Pytree):
    statistics: Function
    preconditioner: Preconditioner

    def __call__(self, x: Array) -> Array:
        return combine_rows(self.preconditioner.transform, self.statistics(x) - self.preconditioner.moments)


class _Objective(NamedTuple):
    """log Z of the standardized statistics: inf where it diverges, and NaN where it is not verified.

    It is -inf where params · z is negative everywhere, which proves the moments infeasible.
    """

    integrand: Integrand
    is_dropped: Array
    check_points: CheckPoints | None
    noise: Array

    def compute_value(self, params: Array) -> Array:
        return self.compute_expansion(params).value

    def compute_expansion(self, params: Array) -> Expansion:
        integral = compute_integral(self.integrand, params)
        cells = integral.rule.mesh.cells.estimate
        value, mean, covariance = integral.rule.compute_cumulants()
        sentinel = jnp.where(
            integral.sentinel == 0, 0 * jnp.sum(integral.variance_sentinels), integral.sentinel
        )
        if self.check_points is None:
            sentinel = jnp.where(
                (integral.sentinel == 0) & (jnp.max(cells.max_linear_term) < -2), -jnp.inf, sentinel
            )
        else:  # an observation with a higher density than any node lies in a feature that the mesh missed
            observed = compute_exponent(params, self.integrand.evaluate(self.check_points.x))
            misses_point = jnp.any(
                self.check_points.is_present & (observed > jnp.max(cells.max_log_density) + 1)
            )
            sentinel = jnp.where((sentinel == 0) & misses_point, jnp.nan, sentinel)
        return Expansion(
            jnp.where(sentinel == 0, value, sentinel),
            jnp.where(sentinel == 0, mean, jnp.nan),
            covariance + jnp.diag(self.is_dropped),
        )


def _build_nan_expansion(params: Any) -> Expansion:
    return Expansion(jnp.nan * params[0], jnp.nan * params, jnp.nan * jnp.outer(params, params))


class _Iteration(NamedTuple):
    params: Array
    expansion: Expansion
    steps: Array
    trace: Any
    divergent_count: Array
    is_confirmed: Array
    is_finished: Array


def fit_by_adaptive_cubature(problem: FitProblem, element: FitElement) -> Estimate:
    """Fit one batch element, even with several modes or narrow ridges."""
    integrand = problem.family._integrand
    unreduced, init = element
    data = unreduced.reduce_data(integrand)
    region, preconditioner, grid_solution = GridStage(is_fast=False).solve_unverified(problem, data, init)
    standardized = integrand._replace(
        statistics=Function(_StandardizedStatistics(integrand.statistics, preconditioner))
    )
    objective = _Objective(
        standardized,
        jnp.all(preconditioner.transform == 0, axis=1),
        data.check_points,
        16 * preconditioner.noise,
    )
    fallback_start = _compute_fallback_start(integrand, region, preconditioner)
    run_iteration = functools.partial(_run_iteration, problem, objective, grid_solution, fallback_start)
    params, false = jnp.where(grid_solution.converged, grid_solution.params, fallback_start), jnp.array(False)
    start = _Iteration(
        params,
        _build_nan_expansion(params),
        grid_solution.steps,
        grid_solution.trace,
        0 * grid_solution.steps,
        false,
        false,
    )
    last = lax.while_loop(lambda last: ~last.is_finished, run_iteration, start)

    wide_rule = region._replace(window=100 * region.window).build_grid(8).build_rule(integrand)
    is_relation_satisfied = jnp.all(
        preconditioner.check_relations(wide_rule.statistics) | ~jnp.isfinite(wide_rule.log_weights)
    )
    failure = select_reason(
        (last.is_confirmed, 0),
        (last.expansion.value == -jnp.inf, Reason.INFEASIBLE),
        (last.steps >= problem.max_steps, Reason.MAX_STEPS_REACHED),
        (preconditioner.is_imprecise, Reason.ROUNDING_ERROR),
        (last.divergent_count == last.steps - grid_solution.steps, Reason.NOT_NORMALIZABLE),
        (last.divergent_count > _MAX_NEWTON_STEPS // 4, Reason.TAILS_TOO_HEAVY),
        otherwise=Reason.UNVERIFIED,
    )
    step = compute_newton_step(last.expansion.gradient, last.expansion.hessian)
    estimate = build_estimate(
        problem,
        data,
        preconditioner,
        Candidate(last.params, last.expansion, step, false, ~false, None, None),
        Diagnosis(failure=failure, is_verified=is_relation_satisfied),
    )
    return estimate._replace(steps=last.steps, history=preconditioner.to_history(last.trace))


def _run_iteration(
    problem: FitProblem,
    objective: _Objective,
    grid_solution: Solution,
    fallback_start: Array,
    last: _Iteration,
) -> _Iteration:
    """Run the solver once. A second run of one step confirms an estimate, and a failed start is replaced."""
    solution = minimize(
        MinimizationProblem(objective),
        newton(),
        last.params,
        max_steps=jnp.minimum(problem.max_steps, grid_solution.steps + _MAX_NEWTON_STEPS) - last.steps,
        min_value=-get_precision().huge,
        # Each step has its own mesh, and so its own error.
        decrement_tolerance=get_precision().cubature_tolerance / 10,
        gradient_noise=objective.noise,
        keep_expansion=True,  # which avoids a second compilation of the integral
        trace_length=problem.trace_length,
    )
    expansion, has_finite_value = solution.expansion, jnp.isfinite(solution.state.value)
    # On the way to a limit the Newton decrement vanishes too, but the steps stay long.
    step, tolerance = solution.params - last.params, 10 * get_precision().cubature_tolerance
    is_step_small = jnp.max(jnp.abs(step)) < tolerance * (1 + jnp.max(jnp.abs(last.params)))
    is_confirmed = (
        solution.converged
        & (solution.steps == 1)
        & is_step_small
        & (-dot(expansion.gradient, step) < tolerance**2)
    )
    should_restart = (
        ~has_finite_value
        & grid_solution.converged
        & (last.steps == grid_solution.steps)
        & (solution.steps > 0)
        & (expansion.value != -jnp.inf)
    )
    return _Iteration(
        params=jnp.where(should_restart, fallback_start, solution.params),
        expansion=expansion,
        steps=last.steps + solution.steps,
        trace=append_history(last.trace, last.steps, solution.trace),
        divergent_count=last.divergent_count + solution.infinite_count,
        is_confirmed=is_confirmed,
        is_finished=is_confirmed | ~(solution.converged | should_restart),
    )


def _compute_fallback_start(integrand: Integrand, region: Region, preconditioner: Preconditioner) -> Array:
    """Return the params closest to a broad distribution with very light tails, whose Z is likely finite."""
    size = limit_grid_size(region.system, *[_FALLBACK_GRID_SIZES[region.system.dimension - 1]] * 2)
    nodes = region.reset_window().build_grid(size)
    rule = nodes.build_rule(integrand)
    reference = jax.nn.softmax(nodes.log_spacings - region.compute_squared_distances(nodes) ** 2 / 16)
    objective = preconditioner._replace(moments=dot(rule.statistics, reference)).build_objective(rule)
    return objective.minimize(newton(), jnp.zeros_like(preconditioner.moments), max_steps=60).params
