"""The fit of a family with closed forms, and its standard errors."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.autodiff import attach_jvp, detach_unless
from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import static
from expfam_jax.core.status import Reason, Status, has_estimate, select_reason
from expfam_jax.data.arrays import Numbers
from expfam_jax.execution.partitioning import run_partitioned
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family import Distribution
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.summaries.base import FitData
from expfam_jax.fitting.summaries.closed_form import (
    CenteredMoments,
    ClosedFormSummary,
    Validation,
    compute_mean_loglik,
)
from expfam_jax.fitting.summaries.data import Moments, Observations
from expfam_jax.inference.covariance import map_real_and_imaginary
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.inference.estimate import Estimate
from expfam_jax.inference.estimators import Estimator
from expfam_jax.inference.result import FitResult
from expfam_jax.named.closed import Closed

# The number of noise directions that are differentiated at once.
_NOISE_BLOCK_SIZE = 64
# A covariance matrix with this many entries takes 1 GiB in float64.
_MAX_COVARIANCE_ENTRIES = 2**27


def fit_closed_form(problem: FitProblem, data: FitData, init: Numbers | None) -> FitResult:
    """Fit observations, moments or a `ClosedFormSummary`. A closed form needs no `init`."""
    return FitResult(problem.family, run_partitioned(_fit_batch, problem.family, data), ClosedFormEstimator())


@cached_jit
def _fit_batch(family: Closed, data: Observations | Moments | ClosedFormSummary) -> Estimate:
    summary = data if isinstance(data, ClosedFormSummary) else ClosedFormSummary.from_data(family, data)
    return summary._map_elements(_fit_moments if isinstance(data, Moments) else _fit_observations)


def _fit_element(
    failure: Reason, family: Closed, reduced: CenteredMoments, data_error: Validation
) -> Estimate:
    """Fit one data set. `failure` is the reason code if the closed form gives invalid parameters."""
    detached_family, detached = lax.stop_gradient((family, reduced))
    values = _evaluate_closed_form(detached_family, detached)
    params = detached_family._build_params(values[0])
    is_unbounded = detached_family._find_infinite_entries(params)
    diagnosis = Diagnosis(
        data_error.reason,
        select_reason((~params.valid, failure), otherwise=0),
        is_precise=~jnp.asarray(detached_family._is_inaccurate(params)),
        is_unbounded=jnp.any(is_unbounded),
    )
    unbounded_reason = Reason.UNBOUNDED if family._is_exponential else Reason.POISSON_LIMIT
    reason = diagnosis.classify(
        {Reason.ROUNDING_ERROR: Reason.PRECISION_LOSS, Reason.UNBOUNDED: unbounded_reason}
    )
    is_valid = has_estimate(reason)
    evaluate_if_valid = lambda is_valid, *args: _evaluate_closed_form(*detach_unless(is_valid, args))
    values = attach_jvp(values, evaluate_if_valid, is_valid, family, reduced)
    state, eta, loglik = jax.tree.map(lambda leaf: jnp.where(is_valid, leaf, jnp.nan), values)
    return Estimate(
        reason=reason,
        row=data_error.row,
        offending_mask=jnp.where(is_valid, is_unbounded, data_error.offending_mask),
        eta=eta,
        inverse_fisher=None,
        undetermined=is_unbounded,
        loglik=loglik,
        n=reduced.n,
        rank=jnp.int32(family.size + (not family._is_exponential)),
        steps=jnp.int32(0),
        extra_breakpoints=None,
        history=None,
        state=state,
    )


_fit_observations = functools.partial(_fit_element, Reason.DEGENERATE)
_fit_moments = functools.partial(_fit_element, Reason.INFEASIBLE)


def _evaluate_closed_form(family: Closed, reduced: CenteredMoments) -> tuple[Any, Array, Array]:
    """Return the state of the fitted distribution, its eta, and the log likelihood."""
    state = family._estimate(reduced.mean, reduced.mean_divergence)
    params = family._build_unchecked_params(state)
    return state, params.eta, reduced.n * compute_mean_loglik(family, params, reduced)


class ClosedFormEstimator(Estimator):
    """Keeps the conventional parameters at full precision, and inverts no Fisher matrix.

    Standard errors come from the derivatives of the estimate in standard normal noise.
    """

    success_message: str = static(default="The estimate comes from the family's closed forms.", kw_only=True)

    def build_distribution(self, family: Any, estimate: Estimate) -> Distribution:
        return family._build_distribution(estimate.state)

    def compute_covariance(self, family: Any, estimate: Estimate) -> Array:
        _require_small_covariance(family)
        return _map_estimates(_compute_covariance, family, estimate)

    def compute_standard_errors(self, family: Any, estimate: Estimate, get_covariance: Any) -> Array:
        return _map_estimates(_compute_eta_errors, family, estimate)

    def compute_params_errors(self, family: Any, estimate: Estimate, get_covariance: Any) -> dict[str, Array]:
        return _map_estimates(_compute_params_errors, family, estimate)

    def compute_factor(self, family: Any, estimate: Estimate) -> Array:
        _require_small_covariance(family)
        return _map_estimates(_compute_factor, family, estimate)


def _require_small_covariance(family: Closed) -> None:
    if (entry_count := family.size**2) > _MAX_COVARIANCE_ENTRIES:
        raise ValueError(
            f"The covariance of {family.size:,} parameters has {entry_count:,} entries, but the limit "
            f"is {_MAX_COVARIANCE_ENTRIES:,}. Use params_stderr."
        )


@cached_jit(static_argnums=0)
def _map_estimates(function: Callable[[Closed, Estimate], Any], family: Closed, estimate: Estimate) -> Any:
    """Apply `function` to each batch element. A failed fit gives NaN."""

    def apply_to_element(family: Closed, estimate: Estimate) -> Any:
        is_valid = has_estimate(estimate.reason)
        values = function(*detach_unless(is_valid, (family, estimate)))
        return jax.tree.map(lambda leaf: jnp.where(is_valid, leaf, jnp.nan), values)

    return vectorize(apply_to_element, family, estimate)


def _linearize_in_noise(
    family: Closed, estimate: Estimate, names: tuple[str, ...]
) -> Callable[[Array], dict[str, Array]]:
    """Return a map from indices of noise directions to the derivatives of the parameters `names` at n = 1."""
    params, size = family._build_unchecked_params(estimate.state), family._get_noise_size()

    def perturb_params(noise: Array) -> dict[str, Array]:
        values = vars(family._build_unchecked_params(family._perturbed(params, noise)))
        return {name: values[name] for name in names}

    zero = jnp.zeros(size, get_precision().dtype)
    return jax.vmap(
        lambda j: jax.jvp(perturb_params, (zero,), ((jnp.arange(size) == j).astype(zero.dtype),))[1]
    )


def _compute_variances(family: Closed, estimate: Estimate, names: tuple[str, ...]) -> dict[str, Array]:
    """Return the variances of the parameters `names` at n = 1, in bounded memory."""
    differentiate, size = _linearize_in_noise(family, estimate, names), family._get_noise_size()
    sum_squares = functools.partial(map_real_and_imaginary, lambda tangents: jnp.sum(tangents**2, axis=0))

    def sum_block(start: Any) -> dict[str, Array]:
        return jax.tree.map(sum_squares, differentiate(start + jnp.arange(min(size, _NOISE_BLOCK_SIZE))))

    if size <= _NOISE_BLOCK_SIZE:
        return sum_block(0)
    add_block = lambda total, start: (jax.tree.map(jnp.add, total, sum_block(start)), None)
    return lax.scan(add_block, sum_block(0), jnp.arange(_NOISE_BLOCK_SIZE, size, _NOISE_BLOCK_SIZE))[0]


def _compute_eta_errors(family: Closed, estimate: Estimate) -> Array:
    variances = _compute_variances(family, estimate, ("eta",))["eta"]
    return jnp.sqrt(jnp.where(estimate.undetermined, jnp.nan, variances) / estimate.n)


def _compute_params_errors(family: Closed, estimate: Estimate) -> dict[str, Array]:
    if family._is_overridden("_compute_estimate_variances"):
        variances = family._compute_estimate_variances(family._build_unchecked_params(estimate.state))
    else:
        variances = _compute_variances(family, estimate, tuple(family._constraints()))

    def compute_error(variance: Array) -> Array:
        # A parameter at an endpoint of its range has no first-order variance, but its error is not zero.
        is_at_endpoint = (variance < get_precision().tiny ** 0.5) | (estimate.rank == 1)
        is_undefined = (estimate.status == Status.BOUNDARY) & is_at_endpoint
        return jnp.sqrt(jnp.where(is_undefined, jnp.nan, variance) / estimate.n)

    return jax.tree.map(functools.partial(map_real_and_imaginary, compute_error), variances)


def _compute_factor(family: Closed, estimate: Estimate) -> Array:
    tangents = _linearize_in_noise(family, estimate, ("eta",))(jnp.arange(family._get_noise_size()))["eta"]
    return jnp.where(estimate.undetermined, 0, tangents).T / jnp.sqrt(estimate.n)


def _compute_covariance(family: Closed, estimate: Estimate) -> Array:
    factor = _compute_factor(family, estimate)
    return jnp.where(estimate.undetermined | estimate.undetermined[:, None], jnp.nan, dot(factor, factor.T))
