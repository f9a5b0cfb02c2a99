"""EM as a map from each component's expected sums to the next sums.

Sums have axes for the data sets, the starts and the components. A run that has failed or ended has NaN sums,
for which the solver of an M-step takes no steps.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import get_namespace
from expfam_jax.core.status import has_estimate
from expfam_jax.derived.composite import Composite
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Family
from expfam_jax.fitting.composite import CompositeEstimator
from expfam_jax.fitting.priors import Conjugate
from expfam_jax.fitting.summaries.base import Summary
from expfam_jax.fitting.summaries.composite import split_data
from expfam_jax.fitting.summaries.data import Moments
from expfam_jax.inference.result import FitResult
from expfam_jax.models.components import ComponentFitter, add_pseudo_observations
from expfam_jax.models.expectation import (
    StatisticsCache,
    compute_expected_sums,
    evaluate_rows,
    sum_statistics,
)
from expfam_jax.named.closed import Closed

# A discrete component's moments may lie on the boundary, as a rate of 0 does, and rounding could put them
# outside it. They are shrunk towards the mean of the data by this many times the machine epsilon.
_BOUNDARY_MARGIN = 64
# The maximum rounding error of a log density that is computed from the cache, in float64 and in float32.
_MAX_ROUNDING_FLOAT64, _MAX_ROUNDING_FLOAT32 = 1e-9, 1e-3


class Iterate(NamedTuple):
    """One EM step of each run: the parameters that `input_sums` give, and the sums that those give."""

    input_sums: Any
    eta: Any
    intercept: Any
    """log(weight * density / h) for each component, where phi equals the mean in the cache."""
    loglik: Any
    """The mean log likelihood."""
    objective: Any
    """`loglik` plus the log prior over n, or -inf if the step failed."""
    sums: Any

    def select_runs(self, mask: Any, other: "Iterate") -> "Iterate":
        """Take the runs where `mask` is true from this iterate, and the rest from `other`."""
        xp = get_namespace(mask)
        select = lambda chosen, rest: xp.where(
            mask.reshape(mask.shape + (1,) * (rest.ndim - 2)), chosen, rest
        )
        return Iterate(*map(select, self, other))

    def get_start(self, index: int) -> "Iterate":
        """Return the run from one start, keeping the axis of the starts."""
        return Iterate(*(values[:, index : index + 1] for values in self))


class EMModel(Protocol):
    """The steps of EM. A component's sums are its weight, followed by the inputs of its M-step."""

    @property
    def fitter(self) -> ComponentFitter:
        """The family, and the statistics whose parameters are shared."""

    @property
    def prior(self) -> Conjugate | None:
        """The prior of each component."""

    @property
    def is_traceable(self) -> bool:
        """True if `update` can run inside a compiled loop."""

    def update(self, cache: StatisticsCache, sums: Any, init: Any) -> Iterate:
        """Take an M-step from the natural parameters `init`, and then an E-step."""

    def compute_sums(self, cache: StatisticsCache, responsibilities: np.ndarray) -> np.ndarray:
        """Return one start's sums, from `responsibilities` of shape (data sets, components, rows)."""

    def compute_log_joint(self, cache: StatisticsCache, iterate: Iterate) -> np.ndarray:
        """Return log(weight * density) for one start, with shape (data sets, components, rows)."""

    def build_fit_data(
        self, cache: StatisticsCache, sums: np.ndarray, batch_shape: tuple[int, ...]
    ) -> Moments | Summary:
        """Return the input of one start's M-step, with the data sets in `batch_shape`."""

    def get_scales(self, cache: StatisticsCache, sums: np.ndarray) -> np.ndarray:
        """Return the unit of each entry of the sums, for each data set, in which a step is measured."""

    def find_imprecise(self, cache: StatisticsCache, iterate: Iterate) -> np.ndarray:
        """Return True for each component that a model with more precise sums may fit better."""


class CachedModel(NamedTuple):
    """An `EMModel` whose sums are those of the cached statistics. Its E-step is two matrix products."""

    fitter: ComponentFitter
    prior: Conjugate | None

    @property
    def is_traceable(self) -> bool:
        """True if the M-step has a closed form."""
        fitter = self.fitter
        return isinstance(fitter.family, Closed) and (fitter.is_pooled or not fitter.shared_indices)

    def update(self, cache: StatisticsCache, sums: Any, init: Any) -> Iterate:
        if self.is_traceable:
            return _update_in_closed_form(self, cache, sums)
        data = _convert_to_moments(self, cache, sums)
        result = self.fitter.fit(data, init)
        if self.fitter.shared_indices:
            log_partition = self.fitter.family.log_partition(result.eta)
        else:
            log_partition = _get_log_partition(result, data)
        return _take_e_step(self, cache, sums, result.eta, log_partition)

    def compute_sums(self, cache: StatisticsCache, responsibilities: np.ndarray) -> np.ndarray:
        return np.asarray(sum_statistics(cache, responsibilities))

    def compute_log_joint(self, cache: StatisticsCache, iterate: Iterate) -> np.ndarray:
        coefficients = np.concatenate([iterate.intercept[..., None], iterate.eta], axis=-1)
        return np.asarray(evaluate_rows(cache, coefficients[:, 0]))

    def build_fit_data(
        self, cache: StatisticsCache, sums: np.ndarray, batch_shape: tuple[int, ...]
    ) -> Moments:
        data = _convert_to_moments(self, cache, sums)
        return jax.tree.map(lambda leaf: np.asarray(leaf).reshape(batch_shape + leaf.shape[2:]), data)

    def get_scales(self, cache: StatisticsCache, sums: np.ndarray) -> np.ndarray:
        return np.insert(np.asarray(cache.std), 0, 1, axis=1)

    def find_imprecise(self, cache: StatisticsCache, iterate: Iterate) -> np.ndarray:
        mean = np.asarray(cache.mean)[:, None, None]
        moments = np.abs(mean + iterate.input_sums[..., 1:] / iterate.input_sums[..., :1])
        max_error = _MAX_ROUNDING_FLOAT64 if get_precision().dtype == np.float64 else _MAX_ROUNDING_FLOAT32
        family, eps = self.fitter.family, get_precision().eps
        if not family._has_explicit_log_partition:
            # Any fit of this family works on raw moments, so only subtracting `mean` adds rounding error.
            is_continuous = ~_mask_discrete_statistics(family)
            return np.any(is_continuous & (eps * np.abs(mean) > max_error * moments), axis=-1)
        error = eps * np.sum(np.abs(iterate.eta) * (np.abs(mean) + moments), axis=-1)
        return np.all(np.isfinite(moments), axis=-1) & ~(error <= max_error)


@cached_jit
def _convert_to_moments(model: CachedModel, cache: StatisticsCache, sums: Array) -> Moments:
    """Return the moments that the M-step matches, with the prior's pseudo-observations included."""
    family, weights, no_error = model.fitter.family, sums[..., 0], jnp.zeros(sums.shape[:-1], jnp.int32)
    shrinkage = 1 - _BOUNDARY_MARGIN * get_precision().eps * _mask_discrete_statistics(family)
    moments = cache.mean[:, None, None] + shrinkage.astype(sums.dtype) * sums[..., 1:] / weights[..., None]
    data = Moments(moments, weights * cache.n[:, None, None], 0 * weights, no_error, no_error)
    return add_pseudo_observations(family, data, model.prior)._replace(log_base=0 * weights)


def _mask_discrete_statistics(family: Family) -> np.ndarray:
    """Return True for each statistic of a discrete family, or of a discrete factor of a product."""
    if isinstance(family, Composite):
        return np.concatenate([_mask_discrete_statistics(factor) for factor in family.parts])
    return np.full(family.size, family.support.discrete)


def _get_log_partition(result: FitResult, data: Moments) -> Array:
    """Return A(eta) at the fit `result` to `data`, with no second integration.

    The log likelihood of a fit in closed form includes a term of log h, so it does not determine A.
    """
    family = result.family
    if isinstance(result._estimator, CompositeEstimator):
        values = list(map(_get_log_partition, result._estimator.components, split_data(family, data)[0]))
        return sum(values[1:], values[0])
    if family._has_explicit_log_partition:
        return family.log_partition(result.eta)
    return _recover_log_partition(result.eta, result._estimate.loglik, data)


@cached_jit
def _recover_log_partition(eta: Array, loglik: Array, data: Moments) -> Array:
    return jnp.sum(eta * data.moments, axis=-1) - loglik / data.n


@cached_jit
def _update_in_closed_form(model: CachedModel, cache: StatisticsCache, sums: Array) -> Iterate:
    result = model.fitter.fit(_convert_to_moments(model, cache, sums))
    eta = jnp.where(has_estimate(result._estimate.reason)[..., None], result.eta, jnp.nan)
    return _take_e_step(model, cache, sums, eta, model.fitter.family.log_partition(eta))


@cached_jit
def _take_e_step(
    model: CachedModel, cache: StatisticsCache, sums: Array, eta: Array, log_partition: Array
) -> Iterate:
    weights = sums[..., 0] / jnp.sum(sums[..., 0], axis=-1, keepdims=True)
    intercept = jnp.log(weights) + (jnp.sum(eta * cache.mean[:, None, None], axis=-1) - log_partition)
    next_sums, loglik = compute_expected_sums(cache, jnp.concatenate([intercept[..., None], eta], axis=-1))
    objective = loglik
    if model.prior is not None:
        log_prior = jnp.sum(eta * model.prior.totals, axis=-1) - model.prior.n * log_partition
        objective += jnp.sum(log_prior, axis=-1) / cache.n[:, None]
    objective = jnp.where(jnp.isfinite(objective), objective, -jnp.inf)
    return Iterate(sums, eta, intercept, loglik, objective, next_sums)
