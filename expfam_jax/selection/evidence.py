"""The marginal likelihood: the mean of the likelihood over a prior."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from expfam_jax.bayes import posterior
from expfam_jax.bayes.posterior import Prior
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Batched
from expfam_jax.data.formatting import DataFrameMixin, Table, to_long_format
from expfam_jax.data.keys import create_generator
from expfam_jax.data.types import DataLike
from expfam_jax.execution.batching import flatten_batch
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Distribution, Family
from expfam_jax.fitting import FitError, FitResult, Summary, fit, summarize
from expfam_jax.fitting.approximate.arguments import require_eager
from expfam_jax.fitting.dispatch import fit_problem
from expfam_jax.fitting.priors import Conjugate, require_conjugate
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.reading import require_compatible_data
from expfam_jax.fitting.summaries.data import Moments
from expfam_jax.inference.errors import warn_caller
from expfam_jax.named.conjugate_pairs import find_conjugate_pair
from expfam_jax.selection.log_integrals import integrate_by_cubature, integrate_by_sampling
from expfam_jax.tracing.capture import capture_function

# An estimate with a larger error may have missed mass that its error does not account for.
_MAX_ERROR = 0.1
# The cost of cubature grows exponentially with the number of entries of eta.
_MAX_CUBATURE_SIZE = 2
# The posterior is evaluated in batches of one length, which share one compiled program.
_BATCH_LENGTH = 2048
# The smallest eigenvalue of a correlation matrix that leaves its Cholesky factor finite in float64.
_MIN_EIGENVALUE = 1e-15


@dataclasses.dataclass(frozen=True, repr=False)
class Evidence(DataFrameMixin):
    """The result of `evidence`. `float` and `np.asarray` convert it to its `value`.

    Each array has the shape of the batch.

    Examples:
        >>> uniform = ef.named.Beta().from_params(a=1, b=1)
        >>> result = ef.evidence(ef.named.Bernoulli(), [1, 1, 0], uniform)
        >>> print(result.method, f"{result.occam_factor:.4f}")  # (1 / 12) / (4 / 27)
        exact 0.5625
    """

    value: Array
    """The log marginal likelihood."""
    stderr: Array
    """The error of `value`, from sampling or from integration."""
    log_occam: Array
    """The log of the Occam factor: `value` minus the maximum log likelihood."""
    method: str
    """The method that gave `value`: "exact", "integration" or "importance sampling"."""

    @property
    def occam_factor(self) -> Array:
        """The marginal likelihood divided by the maximum likelihood, which is at most 1."""
        return jnp.exp(self.log_occam)

    def _build_table(self) -> Table:
        notes = (
            f"log evidence = {self.value}",
            f"std. error = {self.stderr}",
            f"Occam factor = {self.occam_factor}",
        )
        return Table(f"Evidence ({self.method})", notes=notes)

    def _build_columns(self) -> dict[str, Any]:
        return to_long_format(
            {}, {}, {"value": self.value, "stderr": self.stderr, "log_occam": self.log_occam}
        )

    def __float__(self) -> float:
        return float(self.value)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype)


def evidence(
    family: Family,
    x: DataLike | Summary,
    prior: Prior,
    *,
    weights: DataLike | None = None,
    key: Array | None = None,
) -> Evidence:
    """Compute the log marginal likelihood, `log ∫ p(x | eta) p(eta) d eta`.

    It is exact for a classical conjugate pair. Otherwise it is computed by adaptive cubature if eta has one
    or two entries, and by importance sampling from Laplace's approximation if it has more.

    Args:
        family: the model.
        x: observations of shape `(*batch, n, *event)`, or a `Summary` of them.
        prior: a conjugate distribution, an `ef.conjugate_prior`, or a normalized log density of one eta.
        weights: the number of repetitions of each observation, of shape `(*batch, n)`.
        key: a JAX random key for importance sampling. The default is `jax.random.key(0)`.

    Returns:
        The log marginal likelihood with its error. It is NaN, with a `FitWarning`, if the error exceeds 0.1.

    Raises:
        FitError: if a single data set has neither a posterior mode nor a maximum-likelihood estimate.
        ValueError: if `prior` is conjugate to another family, or a single data set is invalid.

    Examples:
        >>> uniform = ef.named.Beta().from_params(a=1, b=1)
        >>> print(f"{jnp.exp(ef.evidence(ef.named.Bernoulli(), [1, 1, 0], uniform).value):.6f}")  # 1 / 12
        0.083333
    """
    require_compatible_data(family, x, weights)
    if isinstance(prior, Conjugate):
        require_conjugate(prior, family)
    mle = fit(family, x, weights=weights, throw=False)
    if isinstance(prior, Distribution) or (isinstance(prior, Conjugate) and find_conjugate_pair(family)):
        value = posterior(family, x, prior, weights=weights).log_evidence
        return Evidence(value, 0 * value, value - mle.loglik, "exact")
    require_eager("evidence", family, mle, prior if isinstance(prior, Conjugate) else None)
    data = summarize(family, x, weights)._to_moments()
    rng = create_generator(jax.random.key(0) if key is None else key)
    mode = fit(family, x, weights=weights, prior=prior, throw=False)
    if isinstance(prior, Conjugate):
        value, error = _integrate_conjugate_posterior(family, data, prior, mode, rng)
    else:
        log_prior = capture_function(prior, "prior", (family.size,), scalar=True)[0]
        value, error = _integrate_posterior(family, data, log_prior, [mode, mle], rng)
    if not value.ndim and not mode._estimate.is_attained and not mle._estimate.is_attained:
        raise FitError(mode)
    is_accurate = error <= _MAX_ERROR
    if failure_count := np.count_nonzero(~is_accurate):
        warn_caller(
            f"INACCURATE: the evidence of {failure_count:,} data sets is NaN, since its error is unknown or "
            f"exceeds {_MAX_ERROR}. The posterior may be improper or multimodal."
        )
    value = jnp.where(is_accurate, value, jnp.nan)
    method = "integration" if family.size <= _MAX_CUBATURE_SIZE else "importance sampling"
    return Evidence(value, jnp.asarray(error), value - mle.loglik, method)


def _integrate_conjugate_posterior(
    family: Family, data: Moments, prior: Conjugate, mode: FitResult, rng: np.random.Generator
) -> tuple[Any, Any]:
    """Return the log ratio of the normalizing constants of the posterior and of `prior`, and its error."""
    zero = np.zeros((), int)
    prior_data = Moments(prior.totals / prior.n[..., None], prior.n, 0.0 * zero, zero, zero)
    prior_mode = fit_problem(FitProblem(family), prior._summary or prior_data, None)
    n = data.n + prior.n
    moments = (data.n[..., None] * data.moments + prior.totals) / n[..., None]
    pooled_data = data._replace(n=n, moments=moments, log_base=data.log_base * data.n / n)
    numerator, numerator_error = _integrate_posterior(family, pooled_data, None, [mode], rng)
    denominator, denominator_error = _integrate_posterior(family, prior_data, None, [prior_mode], rng)
    return numerator - denominator, np.hypot(numerator_error, denominator_error)


def _integrate_posterior(
    family: Family,
    data: Moments,
    log_prior: Callable[..., Array] | None,
    fits: list[FitResult],
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the log integral of the likelihood times the prior, and its error, in shape `(2, *batch)`.

    The coordinates are standardized by the first of `fits` that has a finite estimate and covariance.
    """
    gaussians = [(Batched(np.asarray(result.eta), 1), Batched(np.asarray(result.cov), 2)) for result in fits]
    batch, batch_shape = flatten_batch((data, gaussians))
    integrals = np.full((2, len(batch[0].n)), np.nan)
    for index in range(integrals.shape[1]):
        data, gaussians = jax.tree.map(lambda leaf, index=index: leaf[index], batch)
        for mean, covariance in gaussians:
            if np.isfinite(covariance).all() and np.isfinite(mean).all():
                integrals[:, index] = _integrate_element(family, data, log_prior, mean, covariance, rng)
                break
    return integrals.reshape(2, *batch_shape)


def _integrate_element(
    family: Family,
    data: Moments,
    log_prior: Callable[..., Array] | None,
    mean: Any,
    covariance: Any,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Integrate the posterior of one data set, which is approximately normal with the given moments."""
    stds = np.sqrt(np.diagonal(covariance))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / stds / stds[:, None])
    correlation = eigenvectors * np.maximum(eigenvalues, _MIN_EIGENVALUE) @ eigenvectors.T
    factor = stds[:, None] * np.linalg.cholesky(correlation)
    log_density = functools.partial(_compute_log_joint, family, data, log_prior, mean, factor)
    if len(factor) <= _MAX_CUBATURE_SIZE:
        value, error = integrate_by_cubature(log_density, len(factor))
    else:
        value, error = integrate_by_sampling(log_density, len(factor), rng)
    rounding_error = get_precision().eps * data.n * np.abs(mean) @ np.abs(data.moments)
    return value + np.sum(np.log(np.diagonal(factor))), error + rounding_error


def _compute_log_joint(
    family: Family,
    data: Moments,
    log_prior: Callable[..., Array] | None,
    mean: np.ndarray,
    factor: np.ndarray,
    z: np.ndarray,
) -> np.ndarray:
    """Return the log likelihood plus the log prior at `eta = mean + factor @ z`, for each row of `z`."""
    values = []
    for start in range(0, len(z), _BATCH_LENGTH):
        padded = np.resize(z[start : start + _BATCH_LENGTH], (_BATCH_LENGTH, len(factor)))
        eta = (mean + padded @ factor.T).astype(get_precision().dtype)
        prior = np.zeros(_BATCH_LENGTH) if log_prior is None else np.asarray(_map_rows(log_prior, eta))
        log_partition = np.asarray(family.log_partition(np.where(prior[:, None] == -np.inf, mean, eta)))
        loglik = data.n * (data.log_base + eta @ data.moments - log_partition)
        with np.errstate(invalid="ignore"):
            values.append(np.where((prior == -np.inf) | (loglik == -np.inf), -np.inf, loglik + prior))
    return np.concatenate(values)[: len(z)]


@cached_jit
def _map_rows(function: Callable[..., Array], rows: Array) -> Array:
    return jax.vmap(function)(rows)
