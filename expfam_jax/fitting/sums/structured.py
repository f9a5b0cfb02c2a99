"""Maximum likelihood on spins, bits and strings, by exact sums."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Batched
from expfam_jax.core.status import Reason, select_reason
from expfam_jax.data.arrays import Numbers
from expfam_jax.execution.batching import Stage
from expfam_jax.fitting.batch import BatchFit, attach_nan_derivatives
from expfam_jax.fitting.convex import build_convex_estimate, build_minimization, minimize_loss
from expfam_jax.fitting.direct import attach_score_derivatives, to_curved_problem
from expfam_jax.fitting.feasibility import find_infeasible_constraints
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.quadrature.implicit import attach_derivatives
from expfam_jax.fitting.summaries.base import FitData
from expfam_jax.fitting.summaries.data import Moments
from expfam_jax.fitting.summaries.means import compute_moments
from expfam_jax.inference.estimate import Estimate
from expfam_jax.inference.estimators import Estimator, MatrixFreeEstimator, QuadratureEstimator
from expfam_jax.inference.result import FitResult
from expfam_jax.integration.discrete.chain import Chain
from expfam_jax.integration.discrete.elimination import Elimination
from expfam_jax.integration.discrete.enumeration import Enumeration
from expfam_jax.integration.discrete.sums import Sums, require_sums
from expfam_jax.integration.discrete.walsh import Walsh
from expfam_jax.solvers.conjugate_gradient import Operator
from expfam_jax.solvers.diagnostics import (
    diagnose_by_inverse,
    diagnose_by_spectrum,
    diagnose_by_step,
    get_decrement_tolerance,
)
from expfam_jax.solvers.objective import Expansion
from expfam_jax.solvers.penalties import compute_ridge_curvature
from expfam_jax.solvers.problem import MAX_DENSE_SIZE, MinimizationProblem

_MAX_FAST_STEPS = 24
# Terms of up to this magnitude at each site leave eta accurate, for any number of sites.
_MAX_HARMLESS_SITE_MAGNITUDE = 64


def fit_by_sums(problem: FitProblem, data: FitData, init: Numbers | None) -> FitResult:
    """Fit a batch of observations, summaries or moments."""
    family = problem.family
    moments, sums = compute_moments(family, data), require_sums(family._structured_integrand, family.size)
    shared = _SharedArguments(problem._replace(family=family._locate_features()), sums)
    estimate = _BATCH_FIT.run(shared, moments, Batched(init, 1))
    if shared.is_matrix_free:
        return FitResult(family, estimate, MatrixFreeEstimator(problem.regularizer))
    return FitResult(family, estimate, QuadratureEstimator() if problem.regularizer is None else Estimator())


class _SharedArguments(NamedTuple):
    problem: FitProblem
    sums: Sums

    @property
    def is_matrix_free(self) -> bool:
        return isinstance(self.sums, Chain | Elimination) and self.problem.family.size > MAX_DENSE_SIZE


class _Likelihood(NamedTuple):
    """A(eta) - eta · moments."""

    shared: _SharedArguments
    moments: Array

    def compute_value(self, eta: Array) -> Array:
        return self.shared.sums.log_partition(eta) - dot(eta, self.moments)

    def compute_expansion(self, eta: Array) -> Expansion:
        (problem, sums), eps = self.shared, get_precision().eps
        if not self.shared.is_matrix_free:
            log_partition, mean, fisher = sums.compute_cumulants(eta)
            return Expansion(log_partition - dot(eta, self.moments), mean - self.moments, fisher)
        (log_partition, mean), push_forward = jax.linearize(jax.value_and_grad(sums.log_partition), eta)
        # A fraction of each variance is added, which keeps rounding from moving along a redundant direction.
        if isinstance(sums, Elimination):
            diagonal = sums.estimate_variances(eta) + eps
            damping = (eps if sums.terms.is_independent else eps**0.5) * diagonal
        else:  # A count's variance is about its mean.
            diagonal = jnp.maximum(mean, self.moments / 8) + eps**2
            damping = eps**0.5 * mean + diagonal - mean
        ridge = compute_ridge_curvature(problem.regularizer, eta)
        operator = Operator(
            lambda vector: push_forward(vector)[1] + damping * vector,
            lambda vector: vector / (diagonal + ridge),
        )
        return Expansion(log_partition - dot(eta, self.moments), mean - self.moments, operator)


def _select_stages(shared: _SharedArguments, data: Moments, init: Numbers | None) -> tuple[Stage, ...]:
    """Start with a fast stage if the sums are of monomials, which cost less than the robust diagnosis."""
    problem, robust = shared.problem, Stage(_fit_robustly, None, is_multithreaded=True)
    is_cheap = isinstance(shared.sums, Walsh | Elimination) and not shared.is_matrix_free
    has_fast_stage = is_cheap and problem.regularizer is None and problem.is_default
    return (Stage(_fit_fast, None, is_multithreaded=True), robust) if has_fast_stage else (robust,)


def _attach_derivatives(shared: _SharedArguments, elements: Any, estimates: Estimate) -> Estimate:
    problem, data = shared.problem, elements[0]
    if shared.is_matrix_free:
        return attach_nan_derivatives(shared, elements, estimates)
    if problem.regularizer is None:
        return attach_derivatives(problem.family, data, estimates)
    starts = jnp.zeros_like(estimates.eta[:, None])
    return attach_score_derivatives(to_curved_problem(problem), (data, starts), estimates)


_BATCH_FIT = BatchFit(_select_stages, _attach_derivatives)


def _build_minimization(shared: _SharedArguments, data: Moments) -> MinimizationProblem:
    variances = _estimate_variances(shared.sums, data.moments)
    return build_minimization(
        _Likelihood(shared, data.moments), variances, shared.problem.regularizer, data.n
    )


def _fit_fast(shared: _SharedArguments, element: tuple[Moments, Any]) -> Estimate:
    (data, init), problem = element, shared.problem
    minimization = _build_minimization(shared, data)
    start = _compute_start(shared.sums, data.moments) if init is None else init
    limited = problem._replace(max_steps=min(problem.max_steps, _MAX_FAST_STEPS))
    solution = minimize_loss(
        limited, minimization, start, data.find_data_error() == 0, _get_min_value(problem)
    )
    eta = minimization.to_original(solution.params)
    loss, _, fisher = minimization.objective.compute_expansion(eta)
    curvature = diagnose_by_inverse(minimization, fisher)
    is_imprecise = _is_imprecise(shared.sums, eta, loss, solution.converged)
    failure = None if is_imprecise is False else jnp.where(is_imprecise, Reason.ROUNDING_ERROR, 0)
    return build_convex_estimate(problem, minimization, data, solution, curvature, loss=loss, failure=failure)


def _fit_robustly(shared: _SharedArguments, element: tuple[Moments, Any]) -> Estimate:
    (data, init), (problem, sums) = element, shared
    minimization, min_value = _build_minimization(shared, data), _get_min_value(problem)
    start, gauge_count = jnp.zeros_like(data.moments), 0
    if isinstance(sums, Chain):
        # An n-gram that was never seen starts near its limit, unless a regularizer keeps it finite.
        min_mass = 1e-3 if problem.regularizer is not None else 1e3 * get_decrement_tolerance()
        start, gauge_count = sums.match_counts(data.moments, min_mass / len(start)), sums.ngrams.gauge_count
    solution = minimize_loss(
        problem, minimization, start if init is None else init, data.find_data_error() == 0, min_value
    )
    model = minimization.build_model(eta := minimization.to_original(solution.params))
    if shared.is_matrix_free:
        curvature = diagnose_by_step(minimization, eta, model, gauge_count)
    else:
        reference = minimization.build_model(0 * start).hessian
        curvature = diagnose_by_spectrum(minimization, eta, model.hessian, reference, gauge_count)

    def is_separating(direction: Array) -> Array:
        """Return True if the objective decreases without bound along `direction`."""
        distance = get_precision().eps ** -0.6
        value = minimization.compute_value(distance * direction / jnp.sum(jnp.abs(direction)))
        return value < -(distance**0.3)

    is_infeasible = lax.cond(solution.converged, lambda: False, lambda: is_separating(solution.params))
    is_infeasible |= solution.value < min_value
    find_conflict = lambda: find_infeasible_constraints(is_separating, solution.params)
    curvature = curvature._replace(
        offending_mask=lax.cond(is_infeasible, find_conflict, lambda: curvature.offending_mask)
    )
    failure = select_reason(
        (is_infeasible, Reason.CONFLICTING_TARGETS),
        (_is_imprecise(sums, eta, model.loss, solution.converged), Reason.ROUNDING_ERROR),
        otherwise=0,
    )
    return build_convex_estimate(
        problem, minimization, data, solution, curvature, loss=model.loss, failure=failure
    )


def _is_imprecise(sums: Sums, eta: Array, loss: Array, converged: Array) -> Any:
    """Return True if the solver `converged` on terms so large that their rounding error invalidates eta.

    Only log h and terms with factors can be that large, since a fit does not make eta itself so.
    """
    if isinstance(sums, Enumeration) and sums.integrand.log_base is not None:
        magnitude = jnp.abs(loss)  # the entropy plus the mean of log h
    elif isinstance(sums, Walsh | Elimination) and sums.terms.factors is not None:
        harmless_magnitude = _MAX_HARMLESS_SITE_MAGNITUDE * sums.terms.support.site_count
        magnitude = sums.compute_term_magnitude(eta) - harmless_magnitude
    else:
        return False
    return converged & (get_precision().eps * magnitude > get_precision().max_rounding_error)


def _compute_start(sums: Sums, moments: Array) -> Array:
    """Return a damped Newton step from eta = 0 for products of spins, which are orthonormal there; or 0."""
    terms = getattr(sums, "terms", None)
    is_orthonormal = terms is not None and terms.output_indices is None and terms.support.values[0] < 0
    return is_orthonormal * moments / (1 + jnp.linalg.norm(moments))


def _estimate_variances(sums: Sums, moments: Array) -> Array:
    """Return the approximate variances of the statistics at eta = 0."""
    if isinstance(sums, Chain) or (isinstance(sums, Walsh) and sums.terms.output_indices is None):
        return jnp.ones_like(moments)
    if isinstance(sums, Elimination):
        return sums.estimate_variances(jnp.zeros_like(moments))
    _, mean, fisher = sums.compute_cumulants(jnp.zeros_like(moments))
    variances = jnp.diagonal(fisher)
    return jnp.where(variances > (64 * get_precision().eps * mean) ** 2, variances, mean**2)


def _get_min_value(problem: FitProblem) -> float:
    """Return a lower bound for feasible moments. Where h = 1, the objective is at least an entropy."""
    has_prior = problem.regularizer is not None and problem.regularizer.log_prior is not None
    return -0.01 if problem.family._integrand.log_base is None and not has_prior else -1e9
