"""Fitting subsets of a family's statistics, and predicting the effect of adding or removing one."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.status import Reason, has_estimate
from expfam_jax.data.types import DataLike
from expfam_jax.derived.subset import Subset
from expfam_jax.execution.batching import round_up_to_power_of_two
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Family
from expfam_jax.fitting import FitResult, Summary
from expfam_jax.fitting.dispatch import fit_problem
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.reading import read_and_reduce_data
from expfam_jax.fitting.summaries.data import Moments, Observations
from expfam_jax.fitting.summaries.means import compute_moments
from expfam_jax.inference.messages import format_data_error
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.rule import Rule
from expfam_jax.supports import Sites

# Subsets are padded to a power of two, from this size up, so that they share compiled programs.
_MIN_PADDED_SIZE = 8
# A statistic is constant if its standard deviation is within this many rounding errors of its mean.
_CONSTANT_TOLERANCE = 64


class SubsetFit(NamedTuple):
    """The successful fit of a subset of the statistics."""

    indices: tuple[int, ...]
    eta: np.ndarray
    """The natural parameters of the full family, which are zero outside `indices`."""
    loglik: float
    result: FitResult


class Predictions(NamedTuple):
    """Second-order changes of the log likelihood, which equal n times the decrease of the entropy."""

    indices: list[int]
    """The indices of the selected statistics."""
    removal_losses: np.ndarray
    """The decrease from removing each selected statistic."""
    residuals: np.ndarray
    """The standardized residual of each candidate's moment, times `sqrt(n / 2)`."""
    correlations: np.ndarray
    """The correlation of each candidate with each selected statistic."""
    inverse_correlation: np.ndarray
    """The pseudoinverse of the correlation matrix of the selected statistics."""
    stds: np.ndarray
    fisher: np.ndarray | None
    """The full Fisher matrix, or None if every subset is normalizable, so that no pairs are needed."""

    def compute_increases(self, added_index: int | None = None) -> np.ndarray:
        """Return the increase from adding each candidate, alone or after the statistic `added_index`.

        It is NaN where it is unknown, and 0 for a candidate that is selected, constant or redundant.
        """
        with np.errstate(all="ignore"):
            coefficients, residuals = self.correlations @ self.inverse_correlation, self.residuals
            variances = 1 - np.sum(coefficients * self.correlations, axis=1)
            if added_index is not None:
                assert self.fisher is not None
                partial_covariances = (
                    self.fisher[added_index] / self.stds / self.stds[added_index]
                    - coefficients @ self.correlations[added_index]
                )
                residuals = residuals - partial_covariances * residuals[added_index] / variances[added_index]
                variances = variances - partial_covariances**2 / variances[added_index]
            is_redundant = (self.stds == 0) | (variances < get_precision().eps ** 0.75)
            increases = np.where(is_redundant, 0, residuals**2 / variances)
        increases[self.indices + ([] if added_index is None else [added_index])] = 0
        return increases


class Candidates(NamedTuple):
    """A family whose statistics are the candidates, with one data set."""

    family: Family
    observations: Observations | Summary
    data: Moments
    rule: Rule | None
    """All statistics at every point of the support, or None if it is not enumerable."""

    @classmethod
    def from_data(cls, family: Family, x: DataLike, weights: DataLike | None) -> "Candidates":
        """Compute the moments of all candidates, or raise `ValueError` if the data are invalid."""
        observations = read_and_reduce_data(family, x, weights, keep_rows=True)
        data = jax.device_get(compute_moments(family, observations))
        if message := format_data_error(family, data.data_error, data.row):
            raise ValueError(message)
        rule = _tabulate_statistics(family._integrand) if family.support.is_enumerable else None
        return cls(family, observations, data, rule)

    def fit_subset(self, subset: Subset, start: SubsetFit | None = None) -> FitResult:
        """Fit `subset` from the estimate of `start`, without raising an error for a failure."""
        # The moments suffice for a sum over the support. An integral needs the data to locate its nodes.
        is_sum = self.family.support.is_enumerable or isinstance(self.family.support, Sites)
        data = (
            self.data._replace(moments=subset.select_moments(self.data.moments))
            if is_sum
            else self.observations
        )
        init = None if start is None else np.append(start.eta, 0)[subset.index].astype(get_precision().dtype)
        return fit_problem(FitProblem(subset), data, init)

    def try_fit(self, indices: Sequence[int], start: SubsetFit | None) -> SubsetFit | None:
        """Fit the statistics `indices`.

        Return None if they are redundant or not normalizable, or if the estimate is on the boundary of the
        natural parameter space.
        """
        padded_size = max(_MIN_PADDED_SIZE, round_up_to_power_of_two(len(indices)))
        result = self.fit_subset(Subset.from_indices(self.family, indices, padded_size), start)
        estimate = result._estimate
        if (
            not has_estimate(estimate.reason)
            or estimate.reason == Reason.ON_BOUNDARY
            or estimate.rank != len(indices)
        ):
            return None
        eta = np.zeros(self.family.size, get_precision().dtype)
        eta[list(indices)] = np.asarray(estimate.eta)[: len(indices)]
        return SubsetFit(tuple(indices), eta, float(estimate.loglik), result)

    def predict_changes(self, model: SubsetFit) -> Predictions:
        """Predict the effect of each addition to `model` and each removal, in one pass over the support."""
        indices, fisher, n = list(model.indices), None, float(self.data.n)
        if self.rule is None:
            mean, fisher = map(np.asarray, self.family._compute_cumulants(("moments", "fisher"), model.eta))
            variances, covariances = np.diagonal(fisher), fisher[:, indices]
        else:
            mean, variances, covariances = jax.device_get(
                _compute_covariances(self.rule, model.eta, model.result.family.index)
            )
        with np.errstate(all="ignore"):
            is_constant = variances <= (_CONSTANT_TOLERANCE * get_precision().eps * mean) ** 2
            stds = np.sqrt(np.where(is_constant, 0, variances), dtype=float)
            correlations = covariances[:, : len(indices)] / stds[indices] / stds[:, None]
            inverse = np.linalg.pinv(np.nan_to_num(correlations[indices]), hermitian=True)
            losses = n / 2 * (model.eta * stds)[indices] ** 2 / np.diagonal(inverse)
            residuals = (n / 2) ** 0.5 * (self.data.moments - mean) / stds
        return Predictions(indices, losses, residuals, correlations, inverse, stds, fisher)


@cached_jit
def _tabulate_statistics(integrand: Integrand) -> Rule:
    values = integrand.evaluate()
    return Rule.from_values(values, jnp.zeros_like(values[0]))


@cached_jit
def _compute_covariances(rule: Rule, eta: Array, indices: Array) -> tuple[Array, Array, Array]:
    """Return each candidate's mean, its variance, and its covariance with the statistics `indices`.

    The covariances between all candidates would cost far more.
    """
    selected = jnp.take(rule.statistics, indices, axis=0, fill_value=0)
    probabilities = jax.nn.softmax(rule.log_weights + dot(jnp.take(eta, indices, fill_value=0), selected))
    centered = selected - dot(selected, probabilities)[:, None]
    products = dot(rule.statistics, (jnp.vstack([0 * probabilities + 1, centered]) * probabilities).T)
    variances = jnp.sum((rule.statistics - products[:, :1]) ** 2 * probabilities, axis=1)
    return products[:, 0], variances, products[:, 1:]
