"""The summary of data for a family with closed forms: the mean of t(x), and the mean divergence from it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.autodiff import detach_unless, recompute_under_jvp
from expfam_jax.core.linalg import find_argmax
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import infer_core_ndims, select_tree
from expfam_jax.core.status import Reason, select_earlier_error, select_reason
from expfam_jax.execution.batching import flatten_batch, to_working_dtype, update_pending
from expfam_jax.execution.partitioning import run_partitioned
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family import Distribution
from expfam_jax.fitting.summaries.base import FamilySummary
from expfam_jax.fitting.summaries.data import Moments, Observations
from expfam_jax.named.closed import Closed, Sample
from expfam_jax.supports import Support


class CenteredMoments(NamedTuple):
    """The statistics of one data set, centered on their mean."""

    n: Array
    mean: Any
    """The mean of t(x). If the total weight is zero, it is t at an arbitrary point."""
    mean_divergence: Array
    """The mean Bregman divergence of t(x) from `mean`."""
    base_term: Array
    """The mean of the terms of the log density that do not depend on the parameters."""
    log_base: Array
    """The mean of log h."""

    @property
    def _core_ndims(self) -> tuple[int, ...]:
        return infer_core_ndims(self, self.n)


class Validation(NamedTuple):
    """The result of validating one data set."""

    reason: Array
    """The `Reason` that makes the data invalid, or 0."""
    row: Array
    offending_mask: Array

    @property
    def _core_ndims(self) -> tuple[int, ...]:
        return infer_core_ndims(self, self.reason)


class ClosedFormSummary(FamilySummary):
    """A summary that keeps the mean divergence at full precision, however large the mean is."""

    family: Closed
    reduced: CenteredMoments
    data_error: Validation

    @classmethod
    def from_data(cls, family: Closed, data: Observations | Moments) -> "ClosedFormSummary":
        """Summarize a batch of observations or of moments."""
        reduce_batch = _reduce_observations if isinstance(data, Observations) else _reduce_moments
        return cls(family, *run_partitioned(reduce_batch, family, data))

    def _to_moments(self) -> Moments:
        moments = self._map_elements(_compute_moments)
        return Moments(
            moments, self.reduced.n, self.reduced.log_base, self.data_error.reason, self.data_error.row
        )

    def _compute_loglik(self, distribution: Distribution) -> Array:
        mean_loglik = distribution._map_params(compute_mean_loglik, self.reduced)  # type: ignore[attr-defined]
        return mean_loglik * self.reduced.n

    def _map_elements(self, function: Callable[[Closed, CenteredMoments, Validation], Any]) -> Any:
        """Apply `function` to each data set of the batch."""
        return _map_elements(function, self)

    def _merge(self, other: "ClosedFormSummary") -> "ClosedFormSummary":
        return _merge_batches(self, other)


def compute_mean_loglik(family: Closed, params: Any, reduced: CenteredMoments) -> Array:
    """Return the log likelihood divided by n."""
    return family._kernel(params, reduced.mean, reduced.mean_divergence) + reduced.base_term


def _compute_moments(family: Closed, reduced: CenteredMoments, _: Validation) -> Array:
    return family._moments(reduced.mean, reduced.mean_divergence)


@cached_jit(static_argnums=0)
def _map_elements(function: Any, summary: ClosedFormSummary) -> Any:
    return vectorize(function, summary.family, summary.reduced, summary.data_error)


@cached_jit
def _reduce_observations(family: Closed, observations: Observations) -> tuple[CenteredMoments, Validation]:
    elements, shape = flatten_batch(to_working_dtype(observations))
    detached_family, detached = lax.stop_gradient((family, elements))
    reduce_centered = functools.partial(_reduce_centered, detached_family)
    if family._prefers_raw_moments:
        reduced, is_imprecise = jax.vmap(functools.partial(_reduce_raw, detached_family))(detached)
        reduced = update_pending(reduced, is_imprecise, reduce_centered, detached)
    else:
        reduced = jax.vmap(reduce_centered)(detached)
    is_finite = jax.vmap(_is_finite)(reduced)
    zeros, no_statistics = (
        jnp.zeros(len(is_finite), jnp.int32),
        jnp.zeros((len(is_finite), family.size), bool),
    )
    errors = Validation(zeros + Reason.ZERO_TOTAL_WEIGHT * (reduced.n == 0), zeros, no_statistics)
    errors = update_pending(
        errors, ~is_finite, functools.partial(_find_data_error, detached_family), detached
    )
    is_valid = is_finite & (reduced.n > 0)
    reduced = recompute_under_jvp(
        reduced, jax.vmap(_reduce_for_derivatives, (None, 0, 0)), family, elements, is_valid
    )
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), (reduced, errors))


def _build_sample(
    support: Support, observations: Observations, is_included: Array | None = None
) -> tuple[Array, Sample, Array]:
    """Return n, the normalized sample, and a sentinel: NaN if a point is outside `support`, or else 0.

    Rows that are not `is_included` have no weight. By default, those are the rows of weight 0.
    """
    x, weights = observations.x, observations.weights
    if weights is None:
        n, anchor = jnp.asarray(len(x), x.dtype), x[0]
        fractions = 1 / n
    else:
        n, is_included = jnp.sum(weights), weights != 0 if is_included is None else is_included
        anchor = jnp.where(n == 0, support.any_point(), x[find_argmax(weights)])
        x = jnp.where(is_included.reshape(-1, *[1] * anchor.ndim), x, anchor)
        fractions = jnp.where(is_included, weights, 0) / jnp.where(n == 0, 1, n)
        fractions = jnp.where(weights < 0, jnp.nan, fractions)
    sentinel = jnp.where(jnp.all(support.contains(x)), 0, jnp.nan)
    return n, Sample(support.canonicalize(x), fractions, support.canonicalize(anchor)), sentinel


def _reduce_centered(
    family: Closed, observations: Observations, is_included: Array | None = None
) -> CenteredMoments:
    """Reduce one data set by averaging divergences from its mean. Invalid data give NaN."""
    n, sample, sentinel = _build_sample(family.support, observations, is_included)
    mean, divergence, base_term = family._reduce_sample(sample)
    has_log_base = family._is_exponential and family._is_overridden("_log_base")
    log_base = sample.mean(family._log_base) if has_log_base else 0 * n
    return CenteredMoments(
        n, mean, family._zero_negligible_spread(mean, divergence) + sentinel, base_term, log_base
    )


def _reduce_raw(family: Closed, observations: Observations) -> tuple[CenteredMoments, Array]:
    """Reduce one data set from the mean of phi, where h is 1.

    Also return True if that loses precision that `_reduce_centered` would keep.
    """
    n, sample, sentinel = _build_sample(family.support, observations)
    # Outside a scalar support, these statistics are not finite, so they need no sentinel.
    moments = sample.mean(family._phi) + (sentinel if family.support.event_shape else 0)
    is_well_conditioned = _compute_condition_number(family, moments) < get_precision().eps ** -0.25
    is_imprecise = jnp.all(jnp.isfinite(moments)) & ~is_well_conditioned
    is_empty = (n == 0) & jnp.all(moments == 0)  # as is the padding of a stream
    mean, divergence = select_tree(
        is_empty, family._reduce_point(sample.reference_point), family._located(moments)
    )
    return CenteredMoments(n, mean, divergence, 0 * n, 0 * n), is_imprecise & ~is_empty


def _reduce_for_derivatives(family: Closed, observations: Observations, is_valid: Array) -> CenteredMoments:
    """Reduce with valid rows of weight 0 included, since the estimate has derivatives in their weights."""
    is_valid_row = family.support.contains(observations.x)
    is_valid_row &= ~_find_nonfinite_rows(*lax.stop_gradient((family, observations.x)))
    is_included = None if observations.weights is None else is_valid_row | (observations.weights != 0)
    family, observations = detach_unless(is_valid, (family, observations))
    return _reduce_centered(family, observations, is_included)


def _is_finite(reduced: CenteredMoments) -> Array:
    """Return True if every field but `log_base` is finite."""
    leaves = jax.tree.leaves(reduced[:-1])
    return functools.reduce(jnp.logical_and, [jnp.all(jnp.isfinite(leaf)) for leaf in leaves])


def _find_nonfinite_rows(family: Closed, x: Array) -> Array:
    """Return a mask of the points at which t, its divergence or the base term is not finite."""
    support = family.support

    def is_nonfinite(x: Array) -> Array:
        t = family._linear(support.canonicalize(x))
        if not family._is_exponential or support.discrete:
            return ~jnp.all(jnp.isfinite(x))
        divergence = family._divergence(t, family._linear(support.any_point()))
        return ~jnp.isfinite(
            sum(map(jnp.sum, jax.tree.leaves((t, divergence, family._compute_base_term(x)))))
        )

    return jax.vmap(is_nonfinite)(x)


def _find_data_error(family: Closed, observations: Observations) -> Validation:
    """Explain a reduction that is not finite. If every row is valid, the cause is a loss of precision."""
    reason, row = observations.find_data_error(family.support, _find_nonfinite_rows(family, observations.x))
    mask = ~jnp.isfinite(family._phi(observations.x[row])) if family._is_exponential else jnp.zeros(1, bool)
    reason = select_reason((reason != 0, reason), otherwise=Reason.PRECISION_LOSS)
    return Validation(reason, row, mask & (reason == Reason.INVALID_STATISTIC))


@cached_jit
def _reduce_moments(family: Closed, moments: Moments) -> tuple[CenteredMoments, Validation]:
    def reduce_element(family: Closed, data: Moments) -> tuple[CenteredMoments, Validation]:
        reason, precision = data.find_data_error(), get_precision()
        mean, divergence = family._located(detach_unless(reason == 0, data.moments))
        condition = _compute_condition_number(*lax.stop_gradient((family, data.moments)))
        is_imprecise = (precision.max_rounding_error < precision.eps * condition) & (condition < jnp.inf)
        reason = select_reason((reason != 0, reason), (is_imprecise, Reason.PRECISION_LOSS), otherwise=0)
        reduced = CenteredMoments(data.n, mean, divergence, data.log_base, data.log_base)
        return reduced, Validation(reason, data.row.astype(jnp.int32), ~jnp.isfinite(data.moments))

    return vectorize(reduce_element, family, to_working_dtype(moments))


def _compute_condition_number(family: Closed, moments: Array) -> Array:
    """Return the relative error of the mean divergence over that of `moments`, of which it is a difference.

    It is infinite if the mean divergence is not positive, or if `moments` do not determine it.
    """

    def compute_divergence(moments: Array) -> Array:
        divergence = family._located(moments)[1]
        is_matrix = divergence.shape == 2 * family.support.event_shape != ()
        return jnp.diagonal(divergence) if is_matrix else divergence

    divergence, pull_back = jax.vjp(compute_divergence, moments)
    (gradient,) = pull_back(1 / divergence / divergence.size)
    # In a family that is reduced from raw moments, the logs or sines of phi add absolute errors.
    sizes = jnp.abs(moments) + family._prefers_raw_moments
    return jnp.where(jnp.all(divergence > 0), jnp.sum(jnp.abs(gradient) * sizes), jnp.inf)


@cached_jit
def _merge_batches(first: ClosedFormSummary, second: ClosedFormSummary) -> ClosedFormSummary:
    args = first.family, first.reduced, first.data_error, second.family, second.reduced, second.data_error
    return ClosedFormSummary(first.family, *vectorize(_merge_elements, *args))


def _merge_elements(
    family: Closed,
    a: CenteredMoments,
    a_error: Validation,
    _: Closed,
    b: CenteredMoments,
    b_error: Validation,
) -> tuple[CenteredMoments, Validation]:
    """Merge two data sets. The mean divergence of each grows by that of its mean from the joint mean."""
    n = a.n + b.n
    a, b = select_tree(a.n >= b.n, (a, b), (b, a))
    fraction = b.n / jnp.where(n > 0, n, 1)
    average = lambda first, second: first + fraction * jnp.where(b.n == 0, 0, second - first)
    mean = jax.tree.map(average, a.mean, b.mean)
    divergence = average(*(data.mean_divergence + family._divergence(data.mean, mean) for data in (a, b)))
    base_term, log_base = average(a.base_term, b.base_term), average(a.log_base, b.log_base)
    reduced = CenteredMoments(n, mean, family._zero_negligible_spread(mean, divergence), base_term, log_base)
    return reduced, select_earlier_error(a_error, b_error)
