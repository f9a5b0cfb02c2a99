"""Besag's pseudolikelihood: the product over sites of the probability of each given the others."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Batched, is_traced, static
from expfam_jax.core.status import Reason
from expfam_jax.data.arrays import Numbers
from expfam_jax.execution.batching import Stage, flatten_batch, restore_batch, run_stages, to_working_dtype
from expfam_jax.execution.vectorize import form_symmetric_matrix, map_row_blocks
from expfam_jax.family import Family
from expfam_jax.features.monomials import MonomialStatistics, count_site_indicators, to_indicators
from expfam_jax.fitting.approximate.curvature import build_preconditioner, compute_sandwich
from expfam_jax.fitting.approximate.partition import ApproximateEstimator
from expfam_jax.fitting.batch import attach_nan_derivatives
from expfam_jax.fitting.convex import build_convex_estimate, build_minimization, minimize_loss
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.summaries.base import FitData
from expfam_jax.fitting.summaries.data import Moments, Observations
from expfam_jax.fitting.summaries.means import clean_observations, compute_moments
from expfam_jax.inference.estimate import Estimate
from expfam_jax.inference.result import FitResult
from expfam_jax.integration.integrand import Integrand
from expfam_jax.sampling.chains.encoding import ChainState, StateEncoding
from expfam_jax.solvers.conjugate_gradient import Operator
from expfam_jax.solvers.diagnostics import diagnose_by_spectrum, diagnose_by_step
from expfam_jax.solvers.objective import Expansion
from expfam_jax.solvers.penalties import compute_ridge_curvature
from expfam_jax.solvers.problem import MAX_DENSE_SIZE

# Up to this many statistics, forming the Hessian costs no more than a few products with it.
_MAX_CHEAP_HESSIAN_SIZE = 32


class _Pseudolikelihood(NamedTuple):
    """The negative mean log pseudolikelihood, as a function of eta."""

    integrand: Integrand
    x: Array
    fractions: Array
    variances: Any = None
    ridge: Any = 0
    """The curvature of a penalty, which the preconditioner allows for."""

    def compute_logits(self, eta: Array) -> Array:
        """Return the change of eta · phi if a site takes another value, indexed by value, point and site."""
        return self._compute_changes(self.integrand._replace(log_base=None), jnp.append(0, eta))

    def compute_value(self, eta: Array) -> Array:
        """Return the loss."""
        return self._evaluate_loss(self.compute_logits(eta))[0]

    def compute_expansion(self, eta: Array) -> Expansion:
        """Return the loss, its gradient and its Hessian."""
        logit_changes, pull_back = jax.vjp(self.compute_logits, eta)
        value, probabilities = self._evaluate_loss(logit_changes)
        weighted = self.fractions[:, None] * probabilities
        curvatures = weighted * (1 - probabilities)

        def multiply(vector: Array) -> Array:
            changes = self.compute_logits(vector)
            is_binary = len(probabilities) == 1
            return pull_back(
                curvatures * changes
                if is_binary
                else weighted * (changes - jnp.sum(probabilities * changes, 0))
            )[0]

        if len(eta) <= _MAX_CHEAP_HESSIAN_SIZE:
            return Expansion(
                value, pull_back(weighted)[0], form_symmetric_matrix(multiply, eta, logit_changes.size)
            )
        form = self.integrand.structure
        step = form.support.values.step if isinstance(form, MonomialStatistics) else 1
        conditional_variances = (
            step**2 * dot(jnp.ones_like(self.fractions), curvatures[0]) + get_precision().eps ** 0.5
        )
        precondition = build_preconditioner(
            self.integrand, self.x, self.fractions, self.variances + self.ridge, conditional_variances
        )
        return Expansion(value, pull_back(weighted)[0], Operator(multiply, precondition))

    def form_hessian(self, hessian: Any, template: Array) -> Array:
        """Return `hessian` as a matrix. `template` has the shape of eta."""
        return (
            form_symmetric_matrix(hessian.multiply, template, 16 * self.x.size)
            if isinstance(hessian, Operator)
            else hessian
        )

    def _evaluate_loss(self, logit_changes: Array) -> tuple[Array, Array]:
        """Return the loss, and the conditional probability of each other value."""
        logits = logit_changes + self._compute_offsets()
        max_logit = jnp.maximum(jnp.max(logits, axis=0), 0)
        if len(logits) == 1:  # binary sites need only one exponential
            odds = jnp.exp(-jnp.abs(logits))
            total, masses = 1 + odds[0], jnp.where(logits > 0, 1, odds)
        else:
            total = jnp.exp(-max_logit) + jnp.sum(masses := jnp.exp(logits - max_logit), axis=0)
        return jnp.sum(dot(self.fractions, max_logit + jnp.log(total))), masses / total

    def _compute_offsets(self) -> Any:
        """Return the change of log h, and -inf for a value that a site does not have."""
        integrand, counts = self.integrand, StateEncoding(self.integrand.support).value_counts
        is_present = np.arange(1, counts.max())[:, None, None] < counts
        offsets: Any = 0 if is_present.all() else get_precision().to_array(np.where(is_present, 0, -np.inf))
        if integrand.log_base is None and not integrand.support._is_weighted:
            return offsets
        return offsets + self._compute_changes(
            integrand, jnp.zeros(len(self.variances) + 1, self.x.dtype).at[0].set(1)
        )

    def _compute_changes(self, integrand: Integrand, coefficients: Array) -> Array:
        terms, coding = integrand.structure, StateEncoding(integrand.support)
        if not isinstance(terms, MonomialStatistics):
            working_set = int(coding.value_counts.sum()) * (self.x[0].size + len(coefficients))
            changes = map_row_blocks(
                jax.vmap(lambda x: _evaluate_neighbors(integrand, coefficients, x)), self.x, working_set // 16
            )
            return changes.swapaxes(0, 1)
        indicators, width = to_indicators(terms.support, self.x), count_site_indicators(terms.support)
        fields = terms.compute_fields(indicators, coefficients)
        if width == 1:
            return (fields * (sum(terms.support.values) - 2 * indicators[:, :-1]))[None]
        states = (terms.support._to_states(self.x)[..., None] + np.arange(width)) % width
        fields = jnp.moveaxis(jnp.take_along_axis(fields.reshape(states.shape), states, axis=2), 2, 0)
        return fields[1:] - fields[0]


def _evaluate_neighbors(integrand: Integrand, coefficients: Array, x: Array) -> Array:
    """Return the changes of the exponent at one point `x`, by evaluating phi at each of its neighbors."""
    coding = StateEncoding(integrand.support)
    counts, (states, u) = coding.value_counts, coding.encode_points(x[None])

    def evaluate_changes(changes: Array) -> Array:
        offsets, sites = jnp.divmod(changes, len(counts))
        changed_states = (states + (sites == np.arange(len(counts))[:, None]) * offsets) % counts[:, None]
        neighbors = coding.decode_state(ChainState(changed_states, jnp.zeros((0, len(changes)), u.dtype)))[0]
        return integrand.compute_projection(neighbors, coefficients)

    # The first entry is `x` itself.
    values = map_row_blocks(
        evaluate_changes, jnp.arange(len(counts) - 1, counts.max() * len(counts)), x.size + len(coefficients)
    )
    return (values[1:] - values[0]).reshape(-1, len(counts))


class _SharedArguments(NamedTuple):
    problem: FitProblem
    integrand: Integrand


class PseudolikelihoodState(NamedTuple):
    """The data that the result keeps, for its covariance and its likelihood."""

    data: Moments
    observations: Observations
    step: Array
    """The next Newton step. If eta is unbounded, it is the direction of recession."""
    mean_loglik: Array


def _build_loss(integrand: Integrand, observations: Observations, size: int) -> _Pseudolikelihood:
    x, weights = clean_observations(integrand.support, to_working_dtype(observations))
    return _Pseudolikelihood(
        integrand, x, weights / jnp.sum(weights), estimate_reference_variances(integrand, size)
    )


def estimate_reference_variances(integrand: Integrand, size: int) -> Array:
    """Estimate the variances of phi under the uniform distribution. Products of spins or bits get 1."""
    form, coding = integrand.structure, StateEncoding(integrand.support)
    if isinstance(form, MonomialStatistics) and form.output_indices is None:
        return jnp.ones(size, get_precision().dtype)
    states = np.random.default_rng(0).integers(
        coding.value_counts[:, None], size=(len(coding.value_counts), 256)
    )
    x = coding.decode_state(ChainState(jnp.asarray(states), jnp.zeros((0, 256), get_precision().dtype)))[0]
    values = jax.vmap(integrand.statistics)(x)
    variances = jnp.var(values, axis=0, where=jnp.isfinite(values))
    return jnp.where(variances > get_precision().eps * values[0] ** 2, variances, 1)


def _fit_element(shared: _SharedArguments, element: tuple[Observations, Moments, Any]) -> Estimate:
    (observations, data, init), size = element, shared.problem.family.size
    loss = _build_loss(shared.integrand, observations, size)
    problem, zero, form = shared.problem, jnp.zeros_like(data.moments), shared.integrand.structure
    loss = loss._replace(ridge=compute_ridge_curvature(problem.regularizer, zero))
    minimization = build_minimization(loss, loss.variances, problem.regularizer, data.n)
    solution = minimize_loss(
        problem, minimization, zero if init is None else init, data.find_data_error() == 0
    )
    eta, gauge_count = minimization.to_original(solution.params), getattr(form, "gauge_count", 0)
    model = minimization.build_model(eta)
    if size > (_MAX_CHEAP_HESSIAN_SIZE if getattr(form, "is_independent", False) else MAX_DENSE_SIZE):
        curvature = diagnose_by_step(minimization, eta, model, gauge_count)
    else:
        hessian, reference = (
            loss.form_hessian(quadratic.hessian, eta) for quadratic in (model, minimization.build_model(zero))
        )
        curvature = diagnose_by_spectrum(minimization, eta, hessian, reference, gauge_count)
        curvature = curvature._replace(inverse=None)
    variants = {
        Reason.UNBOUNDED: Reason.PERFECT_PREDICTION,
        Reason.DEPENDENT: Reason.PSEUDOLIKELIHOOD_UNIDENTIFIED,
    }
    failure = None
    if form is None and shared.integrand.log_base is not None:
        # The changes of log h are then differences of its values.
        is_imprecise = get_precision().eps * jnp.abs(data.log_base) > get_precision().max_rounding_error
        failure = jnp.where(is_imprecise, Reason.ROUNDING_ERROR, 0)
    estimate = build_convex_estimate(
        problem, minimization, data, solution, curvature, failure=failure, variants=variants
    )
    return estimate._replace(state=PseudolikelihoodState(data, None, model.step, -model.loss))  # type: ignore[arg-type]


class SandwichEstimator(ApproximateEstimator):
    """Computes Godambe's sandwich covariance, which allows for the dependence among the sites' terms."""

    success_message: str = static(default="Converged, by pseudolikelihood.", kw_only=True)

    def compute_pseudo_loglik(self, estimate: Estimate) -> Array:
        return jnp.where(jnp.isnan(estimate.eta[..., 0]), jnp.nan, estimate.n * estimate.state.mean_loglik)

    def format_footer(self, estimate: Estimate) -> str:
        value = self.compute_pseudo_loglik(estimate)
        return f"n = {estimate.n:.10g}, log pseudolikelihood = {value:.8g}, steps = {estimate.steps}"

    def _compute_one_covariance(self, family: Family, estimate: Estimate) -> Array:
        loss, eta = _build_loss(self.integrand, estimate.state.observations, family.size), estimate.eta
        inverse_hessian = self._invert_hessian(
            family, loss.form_hessian(loss.compute_expansion(eta).hessian, eta), estimate
        )
        compute_score = lambda x: jax.grad(
            loss._replace(x=x[None], fractions=jnp.ones(1, x.dtype)).compute_value
        )(eta)
        return compute_sandwich(inverse_hessian, jax.vmap(compute_score), loss.x, loss.fractions, estimate.n)


def fit_pseudolikelihood(
    problem: FitProblem, data: FitData, init: Numbers | None, key: Array | None
) -> FitResult:
    """Fit one data set or a batch. `key` is kept for a later estimate of log Z."""
    family = problem.family
    if not isinstance(data, Observations):
        raise ValueError(
            "method='pseudolikelihood' needs the observations themselves, but got a summary or moments. "
            "Use method='mcmc'."
        )
    if StateEncoding.from_support(family.support).dimension:
        raise ValueError(
            f"Pseudolikelihood needs sites with few values, but the support is {family.support}. "
            "Use method='mcmc', or method='score_matching' if all its factors are continuous."
        )
    shared, moments = _SharedArguments(problem, family._structured_integrand), compute_moments(family, data)
    elements, shape = flatten_batch((data, moments, Batched(init, 1)))
    estimate = run_stages(
        (Stage(_fit_element, None, is_multithreaded=True),), shared, elements
    ).trim_history()
    if is_traced((shared, elements)):
        estimate = attach_nan_derivatives(shared, elements, estimate)
    estimate = estimate._replace(state=estimate.state._replace(observations=elements[0]))
    estimator = SandwichEstimator(problem.regularizer, shared.integrand, key)
    return FitResult(family, restore_batch(estimate, shape), estimator)
