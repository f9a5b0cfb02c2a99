"""The fit of a convex loss of eta, whose Hessian is a matrix or an `Operator`."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.status import Reason
from expfam_jax.fitting.problem import FitProblem, build_failed_estimate
from expfam_jax.fitting.summaries.data import Moments
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.inference.estimate import Estimate, History
from expfam_jax.solvers.diagnostics import Curvature, get_decrement_tolerance
from expfam_jax.solvers.minimize import Solution, minimize
from expfam_jax.solvers.objective import Objective
from expfam_jax.solvers.penalties import Regularizer
from expfam_jax.solvers.preconditioning import Scaling
from expfam_jax.solvers.problem import MinimizationProblem


def build_minimization(
    objective: Objective, variances: Array, regularizer: Regularizer | None = None, n: Any = 1
) -> MinimizationProblem:
    """Scale `objective` by the approximate `variances` of the statistics."""
    return MinimizationProblem(objective, Scaling.from_variances(variances), regularizer, n)


def minimize_loss(
    problem: FitProblem,
    minimization: MinimizationProblem,
    start: Array,
    is_valid: Any,
    min_value: Any = -jnp.inf,
    decrement_tolerance: Any = None,
) -> Solution:
    """Run the solver of `problem` from the eta `start`, or take no step unless `is_valid`."""
    return minimize(
        minimization,
        problem.solver,
        start * minimization.preconditioner.scales,
        max_steps=jnp.where(is_valid, problem.max_steps, 0),
        min_value=min_value,
        decrement_tolerance=get_decrement_tolerance() if decrement_tolerance is None else decrement_tolerance,
        trace_length=problem.trace_length,
    )


def build_convex_estimate(
    problem: FitProblem,
    minimization: MinimizationProblem,
    data: Moments,
    solution: Solution,
    curvature: Curvature,
    *,
    loss: Any = jnp.nan,
    failure: Array | None = None,
    variants: Mapping[Reason, Reason] | None = None,
) -> Estimate:
    """Classify `solution`. `loss` is the objective there; `failure` and `variants` are as in `Diagnosis`."""
    eta, data_error, trace = minimization.to_original(solution.params), data.find_data_error(), solution.trace
    diagnosis = Diagnosis(
        data_error,
        failure,
        is_finite=jnp.isfinite(solution.value),
        converged=solution.converged,
        is_verified=curvature.is_verified,
        is_unbounded=curvature.is_unbounded,
        is_rank_deficient=curvature.is_rank_deficient,
    )
    estimate = build_failed_estimate(problem, diagnosis.classify(variants), data.n)._replace(
        row=data.row.astype(jnp.int32),
        offending_mask=jnp.where(data_error != 0, ~jnp.isfinite(data.moments), curvature.offending_mask),
        undetermined=curvature.offending_mask | ~minimization.get_active_mask(eta),
        rank=curvature.rank.astype(jnp.int32),
        steps=solution.steps,
        history=trace and History(minimization.to_original(trace.params), *trace[1:]),
    )
    return estimate.set_values(
        eta=eta, inverse_fisher=curvature.inverse, loglik=data.n * (data.log_base - loss)
    )
