"""The nonparametric bootstrap, whose replicates are fitted in batches."""

import dataclasses
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from expfam_jax.core.status import Reason, Status, get_status, has_estimate
from expfam_jax.data.arrays import read_size
from expfam_jax.data.formatting import DataFrameMixin, Table, to_long_format
from expfam_jax.data.keys import create_generator
from expfam_jax.data.types import DataLike
from expfam_jax.family import Curved, Family
from expfam_jax.fitting import FitResult, fit, maxent
from expfam_jax.fitting.host_observations import HostObservations
from expfam_jax.inference.covariance import require_level
from expfam_jax.inference.tables import flatten_params
from expfam_jax.named.closed import Closed
from expfam_jax.selection.resampling import (
    MAX_BATCH_SIZE,
    resample_counts,
    split_into_batches,
    warn_of_failed_replicates,
)

# The jackknife costs one fit for each group of rows.
_MAX_JACKKNIFE_GROUPS = 64
# At a denominator of zero or less, the adjusted quantile would jump to the opposite tail.
_MIN_DENOMINATOR = 1e-3

_normal_cdf = np.vectorize(NormalDist().cdf, otypes=[float])
_normal_quantile = np.vectorize(NormalDist().inv_cdf, otypes=[float])


class _Jackknife(NamedTuple):
    """The estimates with each group of rows reduced in turn, along the first axis."""

    eta: np.ndarray
    params: dict[str, np.ndarray]
    group_sizes: np.ndarray


@dataclasses.dataclass(frozen=True, repr=False)
class Bootstrap(DataFrameMixin):
    """The result of `bootstrap`. A replicate whose fit failed is NaN, and is excluded from every summary.

    Examples:
        >>> result = ef.bootstrap(ef.named.Poisson(), [1, 2, 3, 9, 5, 7], jax.random.key(0), 200)
        >>> print(result.eta.shape, result.params["rate"].shape)
        (200, 1) (200,)
    """

    fit: FitResult
    """The fit to the original data."""
    eta: np.ndarray
    """The natural parameters of each replicate, of shape `(replicates, *batch, size)`."""
    params: dict[str, np.ndarray]
    """The parameters by name, with the replicates along the first axis."""
    status: np.ndarray
    """The `Status` of each replicate, of shape `(replicates, *batch)`."""
    _jackknife: _Jackknife

    @property
    def stderr(self) -> np.ndarray:
        """The standard deviation of eta over the replicates, of shape `(*batch, size)`."""
        return _compute_std(self.eta)

    @property
    def params_stderr(self) -> dict[str, np.ndarray]:
        """The standard deviation of each entry of `params` over the replicates."""
        return {name: _compute_std(values) for name, values in self.params.items()}

    def confint(self, level: float = 0.95) -> np.ndarray:
        """Return Efron's bias-corrected and accelerated (BCa) confidence intervals for eta.

        An endpoint is the quantile of the replicates at `Phi(b + (b + z) / (1 - a (b + z)))`, for the normal
        quantile z, the bias correction b and the jackknife's acceleration a.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            The lower and upper endpoints along a last axis, in an array of shape `(*batch, size, 2)`.

        Raises:
            ValueError: if `level` is not between 0 and 1.

        Examples:
            >>> result = ef.bootstrap(ef.named.Poisson(), [1, 2, 3, 9, 5, 7], jax.random.key(0), 200)
            >>> low, high = result.confint(0.9)[0]
            >>> print(low < result.fit.eta[0] < high)
            True
        """
        jackknife = self._jackknife
        return _compute_bca_interval(level, self.fit.eta, self.eta, jackknife.eta, jackknife.group_sizes)

    def params_confint(self, level: float = 0.95) -> dict[str, np.ndarray]:
        """Return BCa confidence intervals for `params`, computed as in `confint`.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            For each name, the lower and upper endpoints along a new last axis.

        Raises:
            ValueError: if `level` is not between 0 and 1.

        Examples:
            >>> result = ef.bootstrap(ef.named.Poisson(), [1, 2, 3, 9, 5, 7], jax.random.key(0), 200)
            >>> low, high = result.params_confint(0.9)["rate"]
            >>> print(low < 4.5 < high)
            True
        """
        _, jackknife, group_sizes = self._jackknife
        return {
            name: _compute_bca_interval(level, estimate, self.params[name], jackknife[name], group_sizes)
            for name, estimate in self.fit.params.items()
        }

    def _build_table(self) -> Table:
        failure_rate = np.mean(self.status > Status.BOUNDARY)
        title = f"Bootstrap of {len(self.eta):,} replicates, of which {failure_rate:.1%} failed"
        if self.status.ndim > 1:
            return Table(f"{title}, for a batch of shape {self.status.shape[1:]}")
        names, columns = zip(
            *(flatten_params(params, 0) for params in self._summarize_params().values()), strict=True
        )
        return Table(title, ["estimate", "std. error", "2.5%", "97.5%"], names[0], np.column_stack(columns))

    def _build_columns(self) -> dict[str, Any]:
        summaries = self._summarize_params()
        names, columns = zip(
            *(flatten_params(params, self.status.ndim - 1, None) for params in summaries.values()),
            strict=True,
        )
        return to_long_format({"name": names[0]}, dict(zip(summaries, columns, strict=True)), {})

    def _summarize_params(self) -> dict[str, Any]:
        """Return for each column of the table its values by parameter name."""
        intervals = self.params_confint()
        low, high = ({name: pair[..., j] for name, pair in intervals.items()} for j in range(2))
        return {"estimate": self.fit.params, "stderr": self.params_stderr, "low": low, "high": high}


def bootstrap(
    family: Family | Curved,
    x: DataLike,
    key: Array,
    replicates: int = 1000,
    *,
    weights: DataLike | None = None,
    **options: Any,
) -> Bootstrap:
    """Refit a family to observations drawn with replacement.

    The standard errors and intervals are valid even if the model is misspecified.

    Args:
        family: the model.
        x: observations of shape `(*batch, n, *event)`.
        key: a JAX random key.
        replicates: the number of resampled data sets, at least 2.
        weights: the integer number of repetitions of each observation, of shape `(*batch, n)`.
        options: keyword arguments for `fit`.

    Returns:
        The estimates of all replicates, with their standard errors and confidence intervals.

    Raises:
        FitError: if the fit of a single original data set fails. Failed replicates give a `FitWarning`.
        ValueError: if a weight is not an integer, or `replicates` is less than 2.
        TypeError: if `x` is a `Summary`, or the call is traced by `jit`, `vmap` or `grad`.

    Examples:
        >>> x = jax.random.normal(jax.random.key(0), (400,))
        >>> print(f"{ef.bootstrap(ef.named.Normal(), x, jax.random.key(1)).params_stderr['mu']:.2f}")
        0.05
    """
    sample, rng = HostObservations.from_arguments("bootstrap", family, x, weights), create_generator(key)
    counts, replicates = sample.get_counts("bootstrap"), read_size(replicates, "replicates", 2)
    original, throw = fit(family, x, weights=weights, key=key, **options), options.pop("throw", True)
    group_count = min(_MAX_JACKKNIFE_GROUPS, counts.shape[-1])
    row_groups = np.broadcast_to(rng.permutation(counts.shape[-1]) % group_count, counts.shape)
    refit, estimates, group_sizes = _build_refit(family, sample, key, options), [], []
    # The jackknife's fits follow the replicates in the same batches.
    for indices in split_into_batches(replicates + group_count, sample.x.size):
        resampled = resample_counts(counts, int(np.sum(indices < replicates)), rng)
        group_counts = np.equal.outer(indices[indices >= replicates] - replicates, row_groups) * counts
        # Removing every repetition of a row could change the estimate too much, so only one is removed.
        result = refit(np.concatenate([resampled, counts - (group_counts > 0)], dtype=sample.weights.dtype))
        estimates.append(jax.device_get((result.eta, tuple(result.params.values()), result._estimate.reason)))
        group_sizes.append(group_counts.sum(axis=-1))
    eta, values, reasons = jax.tree.map(lambda *leaves: np.concatenate(leaves), *estimates)
    if throw:
        warn_of_failed_replicates(~has_estimate(reasons[:replicates]))
    params, jackknife_params = (
        {name: value[indices] for name, value in zip(original.params, values, strict=True)}
        for indices in (slice(replicates), slice(replicates, None))
    )
    jackknife = _Jackknife(eta[replicates:], jackknife_params, np.concatenate(group_sizes))
    return Bootstrap(original, eta[:replicates], params, get_status(reasons[:replicates]), jackknife)


def _build_refit(
    family: Any, sample: HostObservations, key: Array, options: dict[str, Any]
) -> Callable[[np.ndarray], FitResult]:
    """Return a function from a batch of weights to fits. If moments suffice, they are one matrix product."""

    def fit_weights(weights: np.ndarray) -> FitResult:
        return fit(family, sample.points, weights=weights, key=key, throw=False, **options)

    has_closed_form = isinstance(family, Closed) and family._is_exponential
    if not has_closed_form or options or sample.batch_shape or len(sample.x) * family.size > MAX_BATCH_SIZE:
        return fit_weights
    statistics = np.where(sample.weights[:, None] > 0, np.asarray(family.statistics(sample.points)), 0)

    def fit_moments(weights: np.ndarray) -> FitResult:
        result = maxent(family, weights @ statistics / weights.sum(axis=1, keepdims=True), throw=False)
        is_converged = np.all(np.asarray(result._estimate.reason) == Reason.CONVERGED)
        return result if is_converged else fit_weights(weights)

    can_use_moments = np.isfinite(statistics).all() and sample.weights.sum() > _MAX_JACKKNIFE_GROUPS
    return fit_moments if can_use_moments else fit_weights


def _compute_std(values: np.ndarray) -> np.ndarray:
    """Return the standard deviation along the first axis, ignoring NaN."""
    if np.iscomplexobj(values):
        return _compute_std(values.real) + 1j * _compute_std(values.imag)
    if values.ndim == 1:
        return np.nanstd(values, ddof=1)
    return np.ma.masked_invalid(values).std(axis=0, ddof=1).filled(np.nan)


def _compute_bca_interval(
    level: float, estimate: ArrayLike, replicates: np.ndarray, jackknife: np.ndarray, group_sizes: np.ndarray
) -> np.ndarray:
    """Compute Efron's bias-corrected and accelerated (BCa) interval, with its endpoints along a last axis.

    Real and imaginary parts are treated separately.

    Args:
        level: the confidence level.
        estimate: the estimate from the original data, of shape `(*batch, *param)`.
        replicates: the bootstrap estimates, of shape `(replicate_count, *batch, *param)`. NaN is ignored.
        jackknife: the estimates with one group of rows reduced, of shape `(group_count, *batch, *param)`.
        group_sizes: the number of observations in each group, of shape `(group_count, *batch)`.
    """
    require_level(level)
    estimate = np.asarray(estimate)
    if np.iscomplexobj(replicates):
        real = _compute_bca_interval(level, estimate.real, replicates.real, jackknife.real, group_sizes)
        imaginary = _compute_bca_interval(level, estimate.imag, replicates.imag, jackknife.imag, group_sizes)
        return real + 1j * imaginary
    count = np.sum(~np.isnan(replicates), axis=0)
    midrank = np.sum(replicates < estimate, axis=0) + np.sum(replicates == estimate, axis=0) / 2
    bias = _normal_quantile((midrank + 0.5) / (count + 1))
    acceleration = _estimate_acceleration(estimate, jackknife, group_sizes)
    quantile = NormalDist().inv_cdf((1 + level) / 2)
    probabilities = [
        _normal_cdf(bias + (bias + z) / np.maximum(1 - acceleration * (bias + z), _MIN_DENOMINATOR))
        for z in (-quantile, quantile)
    ]
    indices = np.clip(np.round(np.stack(probabilities) * (count + 1) - 1), 0, np.maximum(count - 1, 0))
    return np.moveaxis(np.take_along_axis(np.sort(replicates, axis=0), indices.astype(int), axis=0), 0, -1)


def _estimate_acceleration(
    estimate: np.ndarray, jackknife: np.ndarray, group_sizes: np.ndarray
) -> np.ndarray:
    """Estimate how the standard error changes with the parameter, from the skewness of the influence."""
    group_sizes = group_sizes.reshape(group_sizes.shape + (1,) * (jackknife.ndim - group_sizes.ndim))
    total = np.maximum(group_sizes.sum(axis=0), 1)
    weights = group_sizes / total
    with np.errstate(invalid="ignore"):
        influence = np.nan_to_num(estimate - jackknife, posinf=0, neginf=0)
        influence -= np.sum(weights * influence, axis=0)
        skewness = np.nan_to_num(np.sum(weights * influence**3, 0) / np.sum(weights * influence**2, 0) ** 1.5)
    return skewness / np.sqrt(total) / 6
