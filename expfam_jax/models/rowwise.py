"""EM through each component's `log_prob` and summary, which are as precise as a fit of one distribution.

Sums of phi about one origin lose the variance of a component that is narrow and far from that origin. Here a
family with closed forms is summarized by its mean and its mean divergence from it, for each component. A step
is several times slower than one on cached statistics, so this is a fallback.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax.derived.composite import Composite
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Distribution, Family
from expfam_jax.fitting.priors import Conjugate
from expfam_jax.fitting.summaries.base import Summary
from expfam_jax.fitting.summaries.closed_form import CenteredMoments, ClosedFormSummary, Validation
from expfam_jax.fitting.summaries.composite import CompositeSummary, JacobianTerm, split_data
from expfam_jax.fitting.summaries.data import Moments, Observations
from expfam_jax.fitting.summaries.means import MeanSummary, compute_moments
from expfam_jax.models.components import ComponentFitter, add_pseudo_observations
from expfam_jax.models.em import Iterate
from expfam_jax.models.expectation import StatisticsCache
from expfam_jax.models.responsibilities import normalize_log_joint
from expfam_jax.named.closed import Closed


class RowwiseModel(NamedTuple):
    """An `EMModel` whose sums are each component's weight and its flattened summary."""

    fitter: ComponentFitter
    prior: Conjugate | None

    @property
    def is_traceable(self) -> bool:
        return False

    def update(self, cache: StatisticsCache, sums: Any, init: Any) -> Iterate:
        sums, weights, n = np.asarray(sums), cache.get_rows()[1], np.asarray(cache.n)[:, None]
        components = self._fit_components(cache, sums, init)
        responsibilities, log_densities = normalize_log_joint(_evaluate_rows(cache, sums, components))
        objective = loglik = np.sum(log_densities * weights[:, None], axis=-1) / n
        if self.prior is not None:
            objective = loglik + np.sum(_evaluate_prior(self.prior, components), axis=-1) / n
        return Iterate(
            sums,
            np.asarray(components.eta),
            np.zeros_like(sums[..., 0]),
            loglik,
            np.where(np.isfinite(objective), objective, -np.inf),
            self._summarize_rows(cache, responsibilities),
        )

    def compute_sums(self, cache: StatisticsCache, responsibilities: np.ndarray) -> np.ndarray:
        return self._summarize_rows(cache, responsibilities[:, None])[:, 0]

    def compute_log_joint(self, cache: StatisticsCache, iterate: Iterate) -> np.ndarray:
        components = self._fit_components(cache, iterate.input_sums, None)
        return _evaluate_rows(cache, iterate.input_sums, components)[:, 0]

    def build_fit_data(
        self, cache: StatisticsCache, sums: np.ndarray, batch_shape: tuple[int, ...]
    ) -> Moments | Summary:
        family, counts = self.fitter.family, sums[..., 0] * np.asarray(cache.n)[:, None, None]
        columns = iter(np.moveaxis(sums[..., 1:], -1, 0).reshape(-1, *batch_shape, sums.shape[-2]))
        summary = _unflatten_summary(family, counts.reshape(*batch_shape, -1), columns)
        is_mergeable = self.prior is None or _has_closed_forms(family)
        return add_pseudo_observations(family, summary if is_mergeable else summary._to_moments(), self.prior)

    def get_scales(self, cache: StatisticsCache, sums: np.ndarray) -> np.ndarray:
        """Measure only the weights, since the summaries of different components have no common unit."""
        scales = np.full_like(sums[:, 0, 0], np.inf)
        scales[:, 0] = 1
        return scales

    def find_imprecise(self, cache: StatisticsCache, iterate: Iterate) -> np.ndarray:
        return np.zeros(iterate.intercept.shape, bool)

    def _fit_components(self, cache: StatisticsCache, sums: np.ndarray, init: Any) -> Distribution:
        return self.fitter.fit(self.build_fit_data(cache, sums, sums.shape[:2]), init).distribution

    def _summarize_rows(self, cache: StatisticsCache, responsibilities: np.ndarray) -> np.ndarray:
        x, weights = cache.get_rows()
        weights = responsibilities * weights[:, None, None]
        proportions = np.sum(weights, axis=-1) / np.asarray(cache.n)[:, None, None]
        arrays = _flatten_summary(
            self.fitter.family,
            Observations.from_arrays(self.fitter.family.support, x[:, None, None], weights),
        )
        return np.concatenate(
            [np.reshape(array, (*proportions.shape, -1)) for array in (proportions, *arrays)], axis=-1
        )


def _has_closed_forms(family: Family) -> bool:
    if isinstance(family, Composite):
        return all(map(_has_closed_forms, family.parts))
    return isinstance(family, Closed)


def _evaluate_rows(cache: StatisticsCache, sums: np.ndarray, components: Distribution) -> np.ndarray:
    """Return log(weight * density), with shape (data sets, starts, components, rows)."""
    x = np.moveaxis(cache.get_rows()[0], 1, 0)[:, :, None, None]
    log_densities = np.asarray(components.log_prob(components.family.support.decode(x)))
    log_weights = np.log(sums[..., :1] / np.sum(sums[..., :1], axis=-2, keepdims=True))
    return np.add(log_weights, np.moveaxis(log_densities, 0, -1), order="C")


def _evaluate_prior(prior: Conjugate, components: Distribution) -> np.ndarray:
    """Return the log prior density of each component, up to a constant."""
    if prior._summary is not None and _has_closed_forms(prior.family):
        return np.asarray(prior._summary._compute_loglik(components))
    return np.asarray(prior(components.eta))


def _flatten_summary(family: Family, observations: Observations) -> list[Any]:
    """Return the arrays of a summary that determine the estimate."""
    if isinstance(family, Composite):
        factors = zip(family.parts, split_data(family, observations)[0], strict=True)
        return [array for factor in factors for array in _flatten_summary(*factor)]
    if isinstance(family, Closed):
        reduced = ClosedFormSummary.from_data(family, observations).reduced
        return jax.tree.leaves((reduced.mean, reduced.mean_divergence))
    return [compute_moments(family, observations).moments]


def _unflatten_summary(family: Family, counts: np.ndarray, columns: Iterator[np.ndarray]) -> Summary:
    """Invert `_flatten_summary`, consuming one of `columns` for each scalar of the summary."""

    def read_array(shape: tuple[int, ...]) -> np.ndarray:
        values = [next(columns) for _ in range(math.prod(shape))]
        return np.stack(values, axis=-1).reshape(counts.shape + shape)

    zeros, no_error = np.zeros_like(counts), np.zeros(counts.shape, np.int32)
    if isinstance(family, Composite):
        summaries = tuple(_unflatten_summary(factor, counts, columns) for factor in family.parts)
        return CompositeSummary(family, summaries, JacobianTerm(zeros, no_error, no_error))  # type: ignore[arg-type]
    if isinstance(family, Closed):
        point = np.zeros(family.support.event_shape, counts.dtype)  # Only its shape is used.
        mean, divergence = jax.tree.map(lambda leaf: read_array(leaf.shape), _summarize_point(family, point))
        reduced = CenteredMoments(counts, mean, divergence, zeros, zeros)  # type: ignore[arg-type]
        error = Validation(no_error, no_error, np.zeros((*counts.shape, family.size), bool))  # type: ignore[arg-type]
        return ClosedFormSummary(family, reduced, error)
    return MeanSummary(family, Moments(read_array((family.size,)), counts, zeros, no_error, no_error))


@cached_jit
def _summarize_point(family: Closed, x: Any) -> tuple[Any, Any]:
    return family._reduce_point(x)
