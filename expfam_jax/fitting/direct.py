"""Fisher scoring on log Z itself, and the derivatives of its estimate.

It fits a curved family, one with a prior or a penalty, and one whose closed form is beyond integration.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.autodiff import attach_jvp, detach_unless
from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Batched, is_traced
from expfam_jax.core.status import Reason, Status, select_reason
from expfam_jax.data.arrays import Numbers
from expfam_jax.data.types import NamedValues
from expfam_jax.execution.batching import Stage
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Curved
from expfam_jax.family.curved import FlattenedCurved, TreeLayout
from expfam_jax.fitting.batch import BatchFit
from expfam_jax.fitting.problem import FitProblem, build_failed_estimate
from expfam_jax.fitting.summaries.base import FitData
from expfam_jax.fitting.summaries.data import ReducedData
from expfam_jax.fitting.summaries.quadrature import to_integration_data
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.inference.estimate import Estimate, History, append_history
from expfam_jax.inference.estimators import Estimator
from expfam_jax.inference.result import FitResult
from expfam_jax.solvers.implicit import attach_implicit_derivatives
from expfam_jax.solvers.minimize import minimize
from expfam_jax.solvers.objective import Expansion, Information
from expfam_jax.solvers.penalties import restrict_matrix
from expfam_jax.solvers.preconditioning import Whitening, compute_whitening_basis
from expfam_jax.solvers.problem import MinimizationProblem, QuadraticModel

# Each outer iteration recomputes the whitening. A finite optimum needs two or three of them, so a stationary
# point that still moves after this many tends to a limit.
_MAX_STATIONARY_ITERATIONS = 6
_MAX_ITERATIONS = 18
# A whitened Fisher matrix that changes by less than this has converged.
_METRIC_TOLERANCE = 0.02


def fit_curved(problem: FitProblem, data: FitData, init: NamedValues) -> FitResult:
    """Find the local maximum that the solver reaches from the theta `init`."""
    model = FlattenedCurved(problem.family, TreeLayout.from_tree(init))
    if len(model.shape) != 1:
        raise ValueError(f"eta_of_theta must return one eta, but it returns shape {model.shape}.")
    starts = require_finite_init(model.layout.flatten(init))[None]
    return FitResult(model, _run_batch(problem._replace(family=model), data, starts), Estimator())


def fit_by_scoring(
    select_starts: Callable[[FitProblem, FitData], Array],
    problem: FitProblem,
    data: FitData,
    init: Numbers | None,
) -> FitResult:
    """Fit eta from `init`, or else from the best of the rows that `select_starts` returns."""
    starts = select_starts(problem, data) if init is None else init[..., None, :]
    return FitResult(problem.family, _run_batch(to_curved_problem(problem), data, starts), Estimator())


def to_curved_problem(problem: FitProblem) -> FitProblem:
    """Return the same problem for a curved family whose theta is eta."""
    family = problem.family
    return problem._replace(
        family=FlattenedCurved(Curved(family, jnp.asarray), TreeLayout.from_tree(np.zeros(family.size)))
    )


def require_finite_init(init: Numbers) -> Numbers:
    """Return `init`, or raise `ValueError` if it is not finite."""
    if not is_traced(init) and not np.isfinite(init).all():
        raise ValueError(f"init must be finite, but is {init}.")
    return init


def _run_batch(problem: FitProblem, data: FitData, starts: Any) -> Estimate:
    problem = problem._replace(family=problem.family._locate_features())
    return _BATCH_FIT.run(problem, to_integration_data(data), Batched(starts, 2))


class _Likelihood(NamedTuple):
    """A(eta) - eta · moments, as a function of theta."""

    model: FlattenedCurved
    moments: Array

    def compute_value(self, theta: Array) -> Array:
        eta = self.model.eta(theta)
        return self.model.full_family.log_partition(eta) - dot(eta, self.moments)

    def compute_expansion(self, theta: Array) -> Expansion:
        return self.compute_expansion_and_error(theta)[0]

    def compute_expansion_and_error(self, theta: Array) -> tuple[Expansion, Array]:
        """Return the expansion at `theta`, and the estimated error of log Z."""
        model, eta = self.model, self.model.eta(theta)
        log_partition, mean, fisher, error = model.full_family._compute_cumulants(
            ("log_partition", "moments", "fisher", "error"), eta
        )
        compute_linear_term = lambda theta: dot(model.eta(theta), mean - self.moments)
        fisher = model.pull_back(theta, fisher)
        information = Information(fisher, fisher + jax.hessian(compute_linear_term)(theta))
        return Expansion(
            log_partition - dot(eta, self.moments), jax.grad(compute_linear_term)(theta), information
        ), error


class _Iteration(NamedTuple):
    theta: Array
    metric: Array
    """The metric at the start of the previous iteration."""
    index: Any
    is_finished: Array
    estimate: Estimate


def _fit_element(problem: FitProblem, element: Any) -> Estimate:
    """Fit one batch element from the best of its starts. The estimate holds theta in its field `eta`."""
    unreduced, starts = element
    data, start = unreduced.reduce_data(problem.family.full_family._integrand), starts[0]
    minimization = MinimizationProblem(
        _Likelihood(problem.family, data.moments), None, problem.regularizer, data.n
    )
    if len(starts) > 1:
        values = lax.map(minimization.compute_value, starts)
        start = starts[jnp.argmin(jnp.where(jnp.isfinite(values), values, jnp.inf))]
    estimate = build_failed_estimate(problem, Reason.UNVERIFIED, data.n)
    first = _Iteration(start, jnp.nan * jnp.outer(start, start), 0, jnp.array(False), estimate)
    run_iteration = functools.partial(_run_iteration, problem, minimization, data)
    return lax.while_loop(lambda last: ~last.is_finished, run_iteration, first).estimate


def _run_iteration(problem: FitProblem, minimization: Any, data: ReducedData, last: _Iteration) -> _Iteration:
    """Diagnose the last point and, unless it is final, run the solver in coordinates that whiten it."""
    expansion, error = minimization.objective.compute_expansion_and_error(last.theta)
    model, step_count = minimization.build_model(last.theta, expansion), last.estimate.steps
    basis, is_unidentified = compute_whitening_basis(model.metric)
    minimization = minimization._replace(preconditioner=Whitening(last.theta, basis))
    if model.step is None:
        theta = minimization.to_original(minimization.standardize(model)[1])
    else:
        theta = last.theta + model.step
    diagnosis = _diagnose_point(last, model, error, basis)._replace(data_error=data.data_error)
    is_active, is_redundant = minimization.get_active_mask(theta), jnp.any(is_unidentified)
    if problem.regularizer is not None:
        basis, is_unidentified = compute_whitening_basis(restrict_matrix(is_active, model.hessian.expected))
    reason = diagnosis._replace(is_rank_deficient=is_redundant | jnp.any(is_unidentified)).classify(
        {Reason.UNBOUNDED: Reason.THETA_UNBOUNDED, Reason.DEPENDENT: Reason.UNIDENTIFIED}
    )
    should_continue = reason == Reason.MAX_STEPS_REACHED
    solution = minimize(
        minimization,
        problem.solver,
        jnp.zeros_like(last.theta),
        max_steps=jnp.where(should_continue, problem.max_steps - step_count, 0),
        decrement_tolerance=9 * (error + get_precision().eps),  # the error of the objective
        trace_length=problem.trace_length,
    )
    trace = solution.trace and History(minimization.to_original(solution.trace.params), *solution.trace[1:])
    is_constant = jnp.abs(jnp.diagonal(last.metric) / jnp.diagonal(model.metric) - 1) < _METRIC_TOLERANCE
    offending_mask = jnp.where(reason == Reason.THETA_UNBOUNDED, ~is_constant, is_unidentified)
    estimate = build_failed_estimate(problem, reason, data.n)._replace(
        row=data.row.astype(jnp.int32),
        offending_mask=offending_mask & (data.data_error == 0),
        undetermined=offending_mask | ~is_active,
        rank=jnp.sum(1 * jnp.any(basis != 0, axis=0) - ~is_active, dtype=jnp.int32),
        steps=step_count + solution.steps,
        history=append_history(last.estimate.history, step_count, trace),
    )
    loglik = data.n * (data.log_base - model.loss)
    estimate = estimate.set_values(eta=theta, inverse_fisher=dot(basis, basis.T), loglik=loglik)
    is_finished = ~should_continue | ~solution.converged | (last.index + 1 >= _MAX_ITERATIONS)
    return _Iteration(
        minimization.to_original(solution.params), model.metric, last.index + 1, is_finished, estimate
    )


def _diagnose_point(last: _Iteration, model: QuadraticModel, error: Array, basis: Array) -> Diagnosis:
    precision, is_finite = get_precision(), jnp.isfinite(model.value + jnp.sum(model.metric))
    is_stationary = jnp.max(jnp.abs(dot(model.gradient, basis))) <= precision.step_tolerance / 10 + 4 * error
    # On the way to a limit, a step that does not decrease the objective still changes the metric.
    metric_change = jnp.max(jnp.abs(dot(dot(basis.T, last.metric - model.metric), basis)))
    is_converged = is_stationary & (metric_change < _METRIC_TOLERANCE)
    is_unbounded = is_stationary & ~is_converged & (last.index + 1 >= _MAX_STATIONARY_ITERATIONS)
    failure = select_reason(
        (~is_finite, jnp.where(last.index == 0, Reason.INVALID_START, Reason.UNVERIFIED)),
        (is_stationary & (error > precision.max_rounding_error), Reason.ROUNDING_ERROR),
        (
            is_converged & (_compute_min_eigenvalue(model) < -(precision.step_tolerance**0.5)),
            Reason.SADDLE_POINT,
        ),
        otherwise=0,
    )
    return Diagnosis(failure=failure, converged=is_converged | is_unbounded, is_unbounded=is_unbounded)


def _compute_min_eigenvalue(model: QuadraticModel) -> Array:
    """Return the least eigenvalue of the Hessian, scaled so that it is valid for a singular metric too."""
    hessian = model.hessian.observed
    scales = jnp.sqrt(jnp.diagonal(model.metric) + jnp.abs(jnp.diagonal(hessian)))
    scales = jnp.where(scales > 0, scales, 1)
    return jnp.linalg.eigvalsh(hessian / scales / scales[:, None])[0]


@cached_jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0))
def attach_score_derivatives(problem: FitProblem, element: Any, estimate: Estimate) -> Estimate:
    """Give each estimate the derivatives that follow from its score being zero. Only an OK fit has any."""
    (data, starts), is_ok = element, estimate.status == Status.OK
    model, regularizer = detach_unless(is_ok, (problem.family, problem.regularizer))
    n, means = data.compute_means(model.full_family._integrand, is_ok)
    root = lax.stop_gradient(jnp.where(is_ok, estimate.eta, jnp.nan_to_num(starts[0])))
    is_free = is_ok if regularizer is None else is_ok & regularizer.get_active_mask(root)
    theta = attach_implicit_derivatives(root, _compute_score, is_ok, is_free, model, regularizer, means, n)
    compute_loglik = lambda n, *args: -n * _compute_loss(*args)
    return estimate._replace(
        eta=jnp.where(is_ok, theta, estimate.eta),
        n=attach_jvp(estimate.n, lambda n: n, n),
        loglik=attach_jvp(estimate.loglik, compute_loglik, n, theta, is_ok, model, means),
        inverse_fisher=attach_jvp(
            estimate.inverse_fisher, _invert_information, theta, is_free, model, regularizer, n
        ),
    )


def _compute_loss(theta: Array, is_ok: Array, model: FlattenedCurved, means: Array) -> Array:
    return jnp.where(is_ok, _Likelihood(model, means[1:]).compute_value(theta) - means[0], 0)


def _compute_score(
    theta: Array,
    is_ok: Array,
    is_free: Array,
    model: FlattenedCurved,
    regularizer: Any,
    means: Array,
    n: Array,
) -> Array:
    """Return the gradient. An entry that is not free is its own residual, which holds it constant."""
    gradient = jax.grad(_compute_loss)(theta, is_ok, model, means)
    if regularizer is not None:
        gradient += jax.grad(regularizer.compute_value)(theta, jnp.where(is_ok, n, 1))
    return jnp.where(is_free, gradient, theta)


def _invert_information(
    theta: Array, is_free: Array, model: FlattenedCurved, regularizer: Any, n: Array
) -> Array:
    curvature = 0 if regularizer is None else jax.hessian(regularizer.compute_smooth_value)(theta, n)
    return jnp.linalg.inv(
        restrict_matrix(jnp.broadcast_to(is_free, theta.shape), model.fisher(theta) + curvature)
    )


_BATCH_FIT = BatchFit(lambda *_: (Stage(_fit_element, None),), attach_score_derivatives)
