"""The first stages of a fit: solve on a fixed rule, which is either exact or verified afterwards.

The nodes depend only on the data and the support. So phi is evaluated once, and the solver takes a matrix.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.linalg import combine_rows
from expfam_jax.core.precision import get_precision
from expfam_jax.core.status import Reason, has_estimate, select_reason
from expfam_jax.execution.cpu import jit_phase
from expfam_jax.fitting.feasibility import find_infeasible_constraints
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.quadrature.diagnostics import Candidate, FittedDensity, build_estimate
from expfam_jax.fitting.quadrature.line.verification import Verifier, check_features, has_features
from expfam_jax.fitting.quadrature.objective import Preconditioner, compute_min_value, initialize, run_solver
from expfam_jax.fitting.quadrature.tabulation import (
    FamilyShape,
    pad_statistics,
    reduce_and_pad,
    remove_padding,
    tabulate,
    tabulate_support,
)
from expfam_jax.fitting.summaries.data import Observations, ReducedData
from expfam_jax.fitting.summaries.quadrature import FitElement, IntegrationData
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.inference.estimate import Estimate
from expfam_jax.integration.integrand import Integrand, compute_exponent
from expfam_jax.integration.line.placement import Placement, build_placement
from expfam_jax.integration.rule import Rule
from expfam_jax.solvers.minimize import Solution
from expfam_jax.supports import Line

# More observations are averaged as phi is evaluated at them, so that its values need not be stored.
_MAX_TABULATED_ROW_COUNT = 8192
# For a smooth phi, the preconditioner and the start need only one node in this many.
_SMOOTH_START_STRIDE = 3


@dataclasses.dataclass(frozen=True)
class FixedRuleStage:
    """Fit on every point of a finite support, or on nodes around the data.

    If `is_fast`, it solves only the regular case, and leaves every diagnosis to a later stage. A hard batch
    element then does not delay its block, and the diagnoses are not part of the first compilation.
    """

    node_count: int
    max_newton_steps: int
    is_fast: bool

    def __call__(self, problem: FitProblem, element: FitElement) -> Estimate:
        """Fit one batch element."""
        data, init = element
        family, shape = problem.family, FamilyShape.from_problem(problem)
        problem = problem._replace(family=shape)
        init = None if init is None else pad_statistics(init, shape.size)
        if shape.support.is_enumerable:
            data, values = tabulate_support(shape.size, family._integrand, data)
            estimate = _solve_on_all_points(self, problem, data, init, values)
        else:
            estimate = self._fit_on_line(problem, family._integrand, data, init)
        return remove_padding(estimate, family.size)

    def _fit_on_line(
        self, problem: FitProblem, integrand: Integrand, data: IntegrationData, init: Array | None
    ) -> Estimate:
        size, breakpoints = problem.family.size, integrand.all_breakpoints
        if self.is_fast or not isinstance(data, Observations) or len(data.x) > _MAX_TABULATED_ROW_COUNT:
            data = reduce_and_pad(size, integrand, data)
        placement = _build_placement(self.node_count, integrand.support, breakpoints, data)
        # The fast stage is always one program, in which phi is faster if it is evaluated where it is used.
        phi = integrand if self.is_fast else tabulate(size, integrand, _list_points(placement, data))
        estimate, density, log_masses = _solve_on_nodes(
            self, breakpoints is not None, problem, data, init, placement, phi
        )
        if not has_features(integrand):
            return estimate
        return estimate._replace(
            reason=_check_features(integrand, placement, density, log_masses, estimate.reason)
        )


@functools.partial(jit_phase, static_argnums=0)
def _build_placement(
    node_count: int, support: Line, breakpoints: Any, data: Observations | ReducedData
) -> Placement:
    location = data.location if isinstance(data, ReducedData) else data.compute_location(support)
    return build_placement(support, breakpoints, location, node_count)


def _list_points(placement: Placement, data: Observations | ReducedData) -> list[Array]:
    return [placement.first.x, placement.second.x, placement.rays.x] + (
        [data.x] if isinstance(data, Observations) else []
    )


@functools.partial(jit_phase, static_argnums=(0, 1))
def _solve_on_nodes(
    stage: FixedRuleStage,
    has_breakpoints: bool,
    problem: FitProblem,
    data: Observations | ReducedData,
    init: Array | None,
    placement: Placement,
    phi: Integrand | Array,
) -> tuple[Estimate, FittedDensity, Array]:
    """Solve on the first rule, and verify on the second. `phi` may be tabulated at `_list_points`.

    Returns:
        The estimate, its density, and its log masses on the second rule.
    """
    support, precision, point_sets = problem.family.support, get_precision(), _list_points(placement, data)
    if isinstance(phi, Integrand):
        values = [phi.evaluate(points.ravel()) for points in point_sets]
    else:
        values = jnp.split(phi, np.cumsum([points.size for points in point_sets[:-1]]), axis=1)
    first_values, second_values, ray_values, *data_values = values
    data = data if isinstance(data, ReducedData) else data.reduce_values(support, data_values[0])
    data = data.skip_validation() if stage.is_fast else data
    smooth_integrand = phi if isinstance(phi, Integrand) and not has_breakpoints else None

    first = placement.first.build_rule(support, first_values)
    second = placement.second.build_rule(support, second_values)
    stride = _SMOOTH_START_STRIDE if smooth_integrand is not None and not support.discrete else 1
    preconditioner, start = initialize(first, data.moments, placement.reference, init, stride)
    preconditioner = preconditioner.ignore_padding(problem.family.is_statistic)
    solution = run_solver(problem, preconditioner, first, start, data.is_valid, stage.max_newton_steps)
    candidate = Candidate.from_rule(preconditioner, second, solution.params)
    verifier = Verifier(support, has_breakpoints, data, placement, preconditioner, candidate)
    is_verified = candidate.agrees_with(preconditioner, solution.value, precision.tolerance)
    is_verified &= verifier.check_between_nodes(smooth_integrand) & verifier.check_tail_mass(ray_values)
    if not stage.is_fast or precision.dtype == np.float32:  # in float32, two rules can agree by coincidence
        is_verified &= verifier.check_smoothness(first)
    if not stage.is_fast:  # a singular Hessian may only mean that the range of the nodes is far too wide
        is_verified &= placement.is_exact | ~candidate.is_singular(preconditioner)
        is_verified &= verifier.check_relations(ray_values)
    # The mean of the two rules is more accurate than either.
    averaged = candidate._replace(
        params=candidate.params + jnp.where(candidate.is_unbounded, 0, candidate.step / 2),
        expansion=candidate.expansion._replace(value=(candidate.expansion.value + solution.value) / 2),
    )
    diagnosis = Diagnosis(converged=solution.converged, is_verified=is_verified)
    estimate = build_estimate(
        problem, data, preconditioner, averaged, diagnosis, has_diagnostics=not stage.is_fast
    )
    return (
        _record_steps(estimate, preconditioner, solution),
        candidate.get_density(preconditioner),
        verifier.compute_log_masses(),
    )


@jit_phase
def _check_features(
    integrand: Integrand, placement: Placement, density: FittedDensity, log_masses: Array, reason: Array
) -> Array:
    """Return `reason`, or leave the estimate pending if the nodes do not resolve a narrow feature."""
    is_resolved = check_features(integrand, placement, density, log_masses)
    return select_reason((has_estimate(reason) & ~is_resolved, Reason.UNVERIFIED), otherwise=reason)


@functools.partial(jit_phase, static_argnums=0)
def _solve_on_all_points(
    stage: FixedRuleStage, problem: FitProblem, data: ReducedData, init: Array | None, values: Array
) -> Estimate:
    data = data.skip_validation() if stage.is_fast else data
    rule = Rule.from_values(values, jnp.zeros_like(values[0]))
    log_reference = _build_gaussian_reference(problem.family, data) if stage.is_fast else 0
    preconditioner, start = initialize(rule, data.moments, log_reference + jnp.zeros_like(values[0]), init)
    preconditioner = preconditioner.ignore_padding(problem.family.is_statistic)
    solution = run_solver(problem, preconditioner, rule, start, data.is_valid, stage.max_newton_steps)
    # The rule omits a point at which a statistic is infinite, which is correct only if it has no mass.
    has_mass = compute_exponent(preconditioner.to_eta(solution.params), values) != -jnp.inf
    is_omitted_with_mass = (rule.log_weights == -jnp.inf) & has_mass
    is_finite = ~(jnp.any(is_omitted_with_mass) | jnp.any(jnp.isnan(rule.log_weights + rule.statistics)))
    diagnosis = Diagnosis(is_finite=is_finite, converged=solution.converged)
    if not stage.is_fast:
        is_infeasible = preconditioner.build_objective(rule).is_separating(solution.params)
        is_infeasible |= solution.value < compute_min_value(rule)
        is_inconsistent = ~preconditioner.is_imprecise & preconditioner.is_inconsistent(rule)
        failure = select_reason(
            (is_finite & is_inconsistent, Reason.INCONSISTENT),
            (is_finite & is_infeasible, Reason.CONFLICTING_TARGETS),
            otherwise=0,
        )
        diagnosis = diagnosis._replace(failure=failure)
    candidate = Candidate.from_rule(preconditioner, rule, solution.params)
    estimate = build_estimate(
        problem, data, preconditioner, candidate, diagnosis, has_diagnostics=not stage.is_fast
    )
    if not stage.is_fast:
        find_conflict = lambda: _find_conflicting_targets(preconditioner, rule, solution.params)
        is_conflict = estimate.reason == Reason.CONFLICTING_TARGETS
        estimate = estimate._replace(
            offending_mask=lax.cond(is_conflict, find_conflict, lambda: estimate.offending_mask)
        )
    return _record_steps(estimate, preconditioner, solution)


def _build_gaussian_reference(family: FamilyShape, data: ReducedData) -> Any:
    """Return the log of a Gaussian around the data at each point, which saves steps; or 0."""
    points = family.support.all_points()
    if points.ndim != 1 or data.check_points is None or len(points) <= 4 * family.size:
        return 0
    squares = (points - data.location.mean[0]) ** 2 / (data.location.variance[0] + get_precision().tiny)
    return -jnp.minimum(squares / 2, 12)


def _record_steps(estimate: Estimate, preconditioner: Preconditioner, solution: Solution) -> Estimate:
    return estimate._replace(steps=solution.steps, history=preconditioner.to_history(solution.trace))


def _find_conflicting_targets(preconditioner: Preconditioner, rule: Rule, params: Array) -> Array:
    """Mask the targets outside the range of their own statistic or, if there are none, some that conflict."""
    offsets = jnp.where(
        rule.log_weights == -jnp.inf, jnp.nan, rule.statistics - preconditioner.moments[:, None]
    )
    is_outside = (jnp.nanmin(offsets, axis=1) > 0) | (jnp.nanmax(offsets, axis=1) < 0)
    scales = jnp.where(preconditioner.stds > 0, preconditioner.stds, 1)
    is_separating = lambda direction: jnp.nanmax(combine_rows(direction / scales, offsets)) < 0
    conflicting = find_infeasible_constraints(is_separating, preconditioner.to_eta(params) * scales)
    return jnp.where(jnp.any(is_outside), is_outside, conflicting)
