"""Weighted subsamples of large data sets, which include all the rows of highest priority."""

import numpy as np

from expfam_jax.models.expectation import StatisticsCache, build_statistics_cache

# The fraction of a subsample that is given to the rows of highest priority.
_PRIORITY_FRACTION = 1 / 8
# The number of rows from which the location and scale of x are estimated.
_REFERENCE_ROW_COUNT = 1024


def draw_subsample(
    cache: StatisticsCache,
    priorities: np.ndarray,
    row_count: int,
    component_count: int,
    rng: np.random.Generator,
) -> StatisticsCache:
    """Return `row_count` rows of each data set, weighted to be an unbiased estimate of all of them.

    The rows of highest `priorities` keep their weights. The rest are a stratified sample.
    """
    x, weights = cache.get_rows()
    kept_count = int(_PRIORITY_FRACTION * row_count)
    drawn_count = row_count - kept_count
    indices = np.empty((len(x), row_count), np.intp)
    new_weights = np.empty((len(x), row_count), weights.dtype)
    for index, row_weights in enumerate(weights):
        kept = np.argpartition(priorities[index], -kept_count)[-kept_count:]
        remaining = np.array(row_weights, float)
        remaining[kept] = 0
        totals = np.cumsum(remaining)
        stratum_weight = totals[-1] / drawn_count
        levels = (np.arange(drawn_count) + rng.random(drawn_count)) * stratum_weight
        drawn = np.minimum(np.searchsorted(totals, levels), len(totals) - 1)
        # The rows are shuffled, so that every block is representative even if the data are sorted.
        order = rng.permutation(row_count)
        indices[index] = np.append(drawn, kept)[order]
        new_weights[index] = np.append(np.full(drawn_count, stratum_weight), row_weights[kept])[order]
    return build_statistics_cache(
        cache.integrand, x[np.arange(len(x))[:, None], indices], new_weights, component_count, cache.mean
    )


def compute_outlyingness(cache: StatisticsCache) -> np.ndarray:
    """Return each row's squared standardized distance from the mean of x; -inf if it has no weight."""
    x, weights = cache.get_rows()
    x = x.reshape(*weights.shape, -1)
    reference = x[:, :: max(1, x.shape[1] // _REFERENCE_ROW_COUNT)]
    variances = np.var(reference, axis=1)
    offsets = x - np.mean(reference, axis=1, keepdims=True)
    distances = np.square(offsets, out=offsets) @ (1 / np.where(variances > 0, variances, 1))[..., None]
    return np.where(weights > 0, distances[..., 0], -np.inf)
