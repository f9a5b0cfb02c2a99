"""The last stage of a fit: refine a mesh for the estimate, solve on that mesh, and repeat until both agree.

The mesh keeps all its earlier edges, so a region where an earlier iterate had mass stays resolved. Only
the refinement depends on phi: the solver takes the values on the mesh.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.status import Reason, Status, select_reason
from expfam_jax.execution.cpu import jit_phase, run_phase_loop
from expfam_jax.fitting.problem import FitProblem, build_failed_estimate
from expfam_jax.fitting.quadrature.diagnostics import Candidate, build_estimate
from expfam_jax.fitting.quadrature.line.subproblem import Subproblem
from expfam_jax.fitting.quadrature.tabulation import FamilyShape, reduce_and_pad
from expfam_jax.fitting.summaries.data import CheckPoints, ReducedData
from expfam_jax.fitting.summaries.quadrature import FitElement
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.inference.estimate import Estimate, append_history
from expfam_jax.integration import smoothness
from expfam_jax.integration.integral import Integral, compute_integral
from expfam_jax.integration.line.adaptive import Mesh, count_slots
from expfam_jax.integration.line.placement import compute_center_and_scale, to_point
from expfam_jax.integration.location import Location
from expfam_jax.solvers import newton
from expfam_jax.solvers.minimize import Solution

_MAX_ITERATIONS = 30
_NEWTON_STEPS_PER_ITERATION = 25
# The distances of the first edges from the center of the sample, in units of its scale.
_INITIAL_EDGES = (1, 3, 9, 40, 400, 1e4, 1e6)
# The maximum decrease of the objective on one mesh, in nats: a mesh resolves a density e^4 times narrower.
_MAX_DECREASE = 4.0


class _Iteration(NamedTuple):
    eta: Array
    edges: Array
    """The edges that the next mesh starts with, padded with NaN."""
    is_constrained: Array
    """True for each statistic whose eta is held at zero, on the boundary of the natural parameter space."""
    is_unbounded: Array
    """It stays True once it is set, since after further steps the rounding error would hide the evidence."""
    iteration_count: Array
    is_running: Array
    estimate: Estimate


class _Outcome(NamedTuple):
    """What the solver has reached on one mesh."""

    start: Array
    params: Array
    steps: Array
    """The number of steps on all the meshes so far."""
    is_converged: Array
    is_active: Array
    """True if every constraint is active."""


def fit_on_adaptive_mesh(problem: FitProblem, element: FitElement) -> Estimate:
    """Fit one batch element, even with heavy tails, distant modes or an optimum on the boundary."""
    integrand, shape = problem.family._integrand, FamilyShape.from_family(problem.family)
    unreduced, _ = element
    problem, data = problem._replace(family=shape), reduce_and_pad(shape.size, integrand, unreduced)

    def run_iteration(last: _Iteration) -> _Iteration:
        return _solve_on_mesh(problem, data, last, _compute_integral(integrand, last.eta, last.edges))

    start = _build_start(count_slots(integrand), problem, data)
    return run_phase_loop(lambda last: last.is_running, run_iteration, start).estimate


_compute_integral = jit_phase(compute_integral)


@functools.partial(jit_phase, static_argnums=0)
def _build_start(slot_count: int, problem: FitProblem, data: ReducedData) -> _Iteration:
    eta = jnp.zeros(problem.family.size, get_precision().dtype)
    edges = _build_initial_edges(problem.family.support, data.location)
    estimate = build_failed_estimate(problem, Reason.UNVERIFIED, data.n)
    assert estimate.extra_breakpoints is not None
    padding = jnp.full(slot_count - len(edges), jnp.nan, eta.dtype)
    edges = jnp.concatenate([edges, padding, estimate.extra_breakpoints])
    return _Iteration(eta, edges, eta != 0, jnp.array(False), jnp.int32(0), jnp.array(True), estimate)


@jit_phase
def _solve_on_mesh(
    problem: FitProblem, data: ReducedData, last: _Iteration, integral: Integral
) -> _Iteration:
    """Solve on the mesh of `integral`, which was refined for the eta of the `last` iteration."""
    support, is_first, was_constrained = (
        problem.family.support,
        last.iteration_count == 0,
        last.is_constrained,
    )
    mesh, points, breakpoints = integral.mesh, data.check_points, last.estimate.extra_breakpoints
    assert mesh is not None
    assert breakpoints is not None
    missed_x = jnp.nan if points is None else _find_missed_feature(mesh, points, breakpoints)

    # Solve.
    last_eta = jnp.where(is_first, jnp.nan, last.eta)
    subproblem = Subproblem.from_mesh(mesh, support, data.location, data.moments, last_eta, was_constrained)
    rule, preconditioner = subproblem.rule, subproblem.preconditioner
    params = jnp.where(is_first, subproblem.compute_start(), dot(preconditioner.factor, last.eta))
    remaining_steps = problem.max_steps - last.estimate.steps
    solution, is_limited, is_stationary = _solve_subproblem(problem, subproblem, params, remaining_steps)
    eta, steps = preconditioner.to_eta(solution.params), last.estimate.steps + solution.steps
    candidate = Candidate.from_rule(preconditioner, subproblem.truncated_rule, solution.params)
    is_unbounded = candidate.is_unbounded | last.is_unbounded & (solution.steps == 1)
    candidate = candidate._replace(is_unbounded=solution.converged & is_unbounded)

    # Update the constraints. One that is not active came from too coarse a mesh, and is released.
    log_partition = candidate.expansion.value + dot(eta, data.moments)
    is_diverging = subproblem.find_diverging_statistic(eta, log_partition, was_constrained) & ~is_limited
    is_converged = is_stationary & ~is_first & ~jnp.any(is_diverging) & jnp.isnan(missed_x)
    means = dot(rule.statistics, candidate.masses) + integral.mean_sentinels
    is_active = subproblem.check_constraints(mesh, means, was_constrained)
    is_constrained = (was_constrained | is_diverging) & ~(is_converged & ~is_active)

    outcome = _Outcome(params, solution.params, steps, is_converged, is_active)
    estimate, failure = _diagnose_outcome(problem, data, last, integral, subproblem, candidate, outcome)
    new_history = preconditioner.to_history(solution.trace)
    breakpoints = jnp.where(jnp.isnan(missed_x), breakpoints, jnp.append(missed_x, breakpoints[:-1]))
    estimate = estimate._replace(
        steps=steps,
        extra_breakpoints=breakpoints,
        history=append_history(last.estimate.history, last.estimate.steps, new_history),
    )
    is_exhausted = (last.iteration_count + 1 >= _MAX_ITERATIONS) | ~jnp.all(jnp.isfinite(eta))
    return _Iteration(
        eta=jnp.where(is_constrained, 0, eta),
        edges=jnp.append(
            jnp.where(mesh.panels.low < mesh.panels.high, mesh.panels.low, jnp.nan), breakpoints
        ),
        is_constrained=is_constrained,
        is_unbounded=candidate.is_unbounded,
        iteration_count=last.iteration_count + 1,
        is_running=(failure == Reason.UNVERIFIED) & ~(is_converged & is_active) & ~is_exhausted,
        estimate=estimate,
    )


def _diagnose_outcome(
    problem: FitProblem,
    data: ReducedData,
    last: _Iteration,
    integral: Integral,
    subproblem: Subproblem,
    candidate: Candidate,
    outcome: _Outcome,
) -> tuple[Estimate, Array]:
    """Return the estimate of one iteration, and the reason of its failure or 0."""
    rule, preconditioner, is_converged = subproblem.rule, subproblem.preconditioner, outcome.is_converged
    has_only_moments, max_error = data.check_points is None, get_precision().max_rounding_error
    is_first, is_integrated = last.iteration_count == 0, integral.status == Status.OK
    has_variances = jnp.all(last.is_constrained | (integral.variance_sentinels == 0))
    is_solved = is_converged & is_integrated & (has_variances | candidate.is_unbounded) & outcome.is_active
    is_related = preconditioner.check_relations(rule.statistics) | (rule.log_weights == -jnp.inf)
    is_separating = preconditioner.build_objective(rule).is_separating(outcome.start, margin=2.0)
    is_imprecise = preconditioner.compute_rounding_error(outcome.params) > 100 * max_error
    is_imprecise |= is_first & preconditioner.is_imprecise
    failure = select_reason(
        (has_only_moments & ~is_first & is_integrated & is_separating, Reason.INFEASIBLE),
        (has_only_moments & is_converged & preconditioner.is_inconsistent(rule), Reason.INCONSISTENT),
        (is_solved & ~jnp.all(is_related | (subproblem.log_reference == -jnp.inf)), Reason.ROUNDING_ERROR),
        (is_solved, 0),
        (is_converged & (integral.status == Status.DIVERGENT), Reason.NOT_NORMALIZABLE),
        (has_only_moments & is_imprecise, Reason.NEARLY_INFEASIBLE),
        (is_imprecise | is_converged & (integral.error > max_error), Reason.ROUNDING_ERROR),
        (outcome.steps >= problem.max_steps, Reason.MAX_STEPS_REACHED),
        otherwise=Reason.UNVERIFIED,
    )
    is_on_boundary = is_solved & jnp.any(last.is_constrained)
    has_broken_relation = is_solved & ~jnp.all(is_related)
    diagnosis = Diagnosis(failure=failure, is_on_boundary=is_on_boundary, is_unbounded=has_broken_relation)
    estimate = build_estimate(problem, data, preconditioner, candidate, diagnosis)
    is_constant = jnp.all(preconditioner.transform == 0, axis=0)
    offending_mask = jnp.where((failure == 0) & has_broken_relation, is_constant, estimate.offending_mask)
    offending_mask = jnp.where((failure == 0) & is_on_boundary, last.is_constrained, offending_mask)
    return estimate._replace(offending_mask=offending_mask), failure


def _solve_subproblem(
    problem: FitProblem, subproblem: Subproblem, params: Array, remaining_steps: Array
) -> tuple[Solution, Array, Array]:
    """Return the solution, True if it reached `_MAX_DECREASE`, and True if `params` was already optimal."""
    objective = subproblem.preconditioner.build_objective(subproblem.truncated_rule)
    project, is_newton = subproblem.build_projection(objective), problem.solver == newton()
    start = project(params)
    min_value = jnp.minimum(subproblem.compute_entropy(), objective.compute_value(start)) - _MAX_DECREASE
    solution = objective.minimize(
        problem.solver,
        start,
        max_steps=jnp.minimum(remaining_steps, _NEWTON_STEPS_PER_ITERATION) if is_newton else remaining_steps,
        min_value=min_value,
        project=project if is_newton else None,
        trace_length=problem.trace_length,
    )
    return (
        solution,
        solution.value < min_value,
        solution.converged & (solution.steps == 1) & jnp.all(start == params),
    )


def _build_initial_edges(support: Any, location: Location) -> Array:
    center, scale = compute_center_and_scale(support, location)
    offsets = scale * get_precision().to_array([*_INITIAL_EDGES, *(-step for step in _INITIAL_EDGES)])
    return jnp.where(
        support.is_periodic & (jnp.abs(offsets) > jnp.pi), jnp.nan, to_point(support, center + offsets)
    )


def _find_missed_feature(mesh: Mesh, check_points: CheckPoints, extra_breakpoints: Array) -> Array:
    """Return the observation at which log h or phi differs most from its interpolant; or NaN if none does."""
    panels = mesh.panels
    order = jnp.argsort(jnp.where(panels.low < panels.high, panels.low, jnp.inf))
    sample = jax.tree.map(lambda leaf: leaf[order], panels.sample)
    is_used = jnp.repeat((panels.low < panels.high)[order], sample.points.shape[1] - 1)
    values = jnp.swapaxes(sample.integrand_values.at[:, 0].add(-sample.log_jacobian), 0, 1)

    def compute_residuals(pair: tuple[Array, Array]) -> Array:
        row, observed = pair
        noise = get_precision().eps * (jnp.abs(row) + jnp.abs(sample.log_jacobian))
        cells = jax.vmap(smoothness.build_chords)(sample.points, row, noise).reshape(len(is_used), -1)
        return smoothness.compute_chord_residuals(
            jnp.where(is_used[:, None], cells, jnp.inf), check_points.x, observed
        )

    is_inside = (
        check_points.is_present
        & (mesh.tails.edge[0] < check_points.x)
        & (check_points.x < mesh.tails.edge[1])
    )
    is_inside &= ~jnp.any(check_points.x == extra_breakpoints[:, None], axis=0)
    residuals = jnp.where(
        is_inside, jnp.max(lax.map(compute_residuals, (values, check_points.values)), axis=0), 0
    )
    return jnp.where(jnp.max(residuals) > 4, check_points.x[jnp.argmax(residuals)], jnp.nan)
