"""The test that distinguishes a regular maximum of a mixture's likelihood from a spurious one.

A density can grow without bound on a few rows, and near that singularity lie maxima that fit only those rows.
"""

import numpy as np

from expfam_jax.core.precision import get_precision
from expfam_jax.models.em import EMModel, Iterate
from expfam_jax.models.expectation import StatisticsCache
from expfam_jax.models.responsibilities import clip_log_joint, normalize_log_joint

# A component is small if its count is below this multiple of the minimum number of rows that determine it.
_SMALL_COUNT_RATIO = 5
# It is narrow if its mean log density exceeds the average by this much for each dimension.
_NARROW_LOG_RATIO = 2
# It is isolated if the log odds of its rows against the other components exceed that excess by this much.
# For a random cluster inside another component, or in its tail, the two are about equal.
_ISOLATED_LOG_ODDS = 10


def count_determining_rows(model: EMModel) -> int:
    """Return the smallest number of rows from which one component can be estimated."""
    family = model.fitter.family
    return max(1, min(family.size - len(model.fitter.shared_indices), family.support.dimension + 1))


def find_degenerate(model: EMModel, cache: StatisticsCache, iterate: Iterate) -> np.ndarray:
    """Return True for each run that has a component with no weight, or one that is a spurious spike.

    A spike is small and narrow. It is spurious unless it is isolated and has more rows than determine it.
    """
    support, proportions = model.fitter.family.support, iterate.sums[..., 0]
    is_degenerate = ~np.all(proportions > get_precision().eps ** 0.75, axis=-1)
    if support.discrete or model.prior is not None or model.fitter.is_pooled or proportions.shape[-1] == 1:
        return is_degenerate
    counts, min_count = proportions * np.asarray(cache.n)[:, None, None], count_determining_rows(model)
    is_small = (counts < _SMALL_COUNT_RATIO * min_count) & np.isfinite(iterate.objective)[..., None]
    weights = cache.get_rows()[1]
    for start in np.flatnonzero(np.any(is_small, axis=(0, 2))):
        log_joint = model.compute_log_joint(cache, iterate.get_start(int(start)))
        for index in np.flatnonzero(np.any(is_small[:, start], axis=1)):
            excess, log_odds = _measure_components(log_joint[index], weights[index])
            is_spike = is_small[index, start] & (excess > _NARROW_LOG_RATIO * support.dimension)
            is_supported = (counts[index, start] > min_count + 0.5) & (log_odds > excess + _ISOLATED_LOG_ODDS)
            is_degenerate[index, start] |= np.any(is_spike & ~is_supported)
    return is_degenerate


def _measure_components(log_joint: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each component's mean log density minus the average, and its minimum mean log odds."""
    log_joint = clip_log_joint(log_joint)
    row_weights = normalize_log_joint(log_joint)[0] * weights
    counts = np.sum(row_weights, axis=1)
    means = row_weights @ log_joint.T / counts[:, None]
    proportions = counts / np.sum(counts)
    log_densities = np.diagonal(means) - np.log(proportions)
    max_other_means = np.max(np.where(np.eye(len(means), dtype=bool), -np.inf, means), axis=1)
    return log_densities - proportions @ log_densities, np.diagonal(means) - max_other_means
