"""The starts of EM, by greedy k-means++ (Arthur and Vassilvitskii, 2007) and Lloyd's algorithm.

They are computed in NumPy: on a subsample that takes milliseconds, and compiling it would take seconds.
Points have axes for the data sets, the coordinates and the rows.
"""

import math
from collections.abc import Iterator

import numpy as np

from expfam_jax.models.expectation import StatisticsCache

# Each center is the best of this many candidates.
_CANDIDATE_COUNT = 8
_MAX_LLOYD_STEPS = 8
# With more statistics than this, distances in phi are too expensive, and raw distances in x replace them.
_MAX_STATISTIC_COUNT = 32
# A squared distance below this fraction of a point's squared norm may be rounding error.
_DUPLICATE_TOLERANCE = 1e-6
# Data sets and starts are vectorized up to this many rows in total, so that the arrays fit in the CPU cache.
_ROWS_PER_CHUNK = 2**14
# This fraction of each row is divided among all the components, so that none is degenerate at the start.
_SMOOTHING = 0.002
# Beyond this many of a cluster's standard deviations, the fraction decays.
_SMOOTHING_RADIUS = 10


def draw_labels(
    cache: StatisticsCache, rng: np.random.Generator, start_count: int, component_count: int
) -> np.ndarray:
    """Return cluster labels, with axes for the data sets, the starts and the rows.

    The starts cycle through three methods: k-means on x; k-means on phi, which also separates clusters by
    their variances; and centers that are drawn regardless of distance, which an outlier cannot attract.
    """
    x, all_weights = cache.get_rows()
    labels = np.empty((len(x), start_count, cache.row_count), np.int32)
    chunk_size = max(1, _ROWS_PER_CHUNK // cache.row_count)
    for chunk in (slice(first, first + chunk_size) for first in range(0, len(x), chunk_size)):
        weights = all_weights[chunk]
        coordinates = np.ascontiguousarray(x[chunk].reshape(*weights.shape, -1).swapaxes(1, 2))
        has_few_statistics = cache.mean.shape[1] <= _MAX_STATISTIC_COUNT
        features = cache.standardize_statistics(chunk) if has_few_statistics else coordinates
        standardized = _standardize(coordinates, weights)
        methods = (standardized, False), (features - features[..., :1], False), (standardized, True)
        for offset, (points, is_uniform) in enumerate(methods[:start_count]):
            starts = np.arange(offset, start_count, len(methods))
            group_count = min(len(starts), math.ceil(len(starts) * weights.size / _ROWS_PER_CHUNK))
            for group in np.array_split(starts, group_count):
                labels[chunk, group] = _run_kmeans(
                    points, weights, rng, len(group), component_count, is_uniform
                )
    return labels


def smooth_labels(
    cache: StatisticsCache, labels: np.ndarray, component_count: int, min_count: int
) -> Iterator[np.ndarray]:
    """Yield each start's responsibilities, of shape (data sets, components, rows).

    Each cluster takes a small weight from the other rows, in proportion to its size. If it has more than
    `min_count` rows, that weight decays with distance, so that distant rows do not dominate its moments.
    """
    x, weights = cache.get_rows()
    coordinates = np.ascontiguousarray(x.reshape(*weights.shape, -1).swapaxes(1, 2))
    deviations = np.std(coordinates, axis=2, keepdims=True)
    coordinates = coordinates / np.where(deviations > 0, deviations, 1)
    for start_labels in labels.swapaxes(0, 1):
        indicators = start_labels[:, None] == np.arange(component_count)[:, None]
        row_weights = indicators * weights[:, None]
        counts = np.sum(row_weights, axis=2, keepdims=True)
        means = row_weights @ coordinates.swapaxes(1, 2) / counts
        distances = np.zeros_like(row_weights)
        for axis in range(coordinates.shape[1]):
            distances += (coordinates[:, None, axis] - means[..., axis, None]) ** 2
        variances = np.sum(row_weights * distances, axis=2, keepdims=True) / counts
        is_regular = (np.count_nonzero(row_weights, axis=2, keepdims=True) > min_count) & (variances > 0)
        decay = np.where(is_regular, np.minimum(1, _SMOOTHING_RADIUS**2 * variances / distances), 1)
        proportions = np.maximum(counts / np.sum(counts, axis=1, keepdims=True), 1 / cache.row_count)
        yield np.where(indicators, 1 - _SMOOTHING, _SMOOTHING * proportions * decay)


def _run_kmeans(
    points: np.ndarray,
    weights: np.ndarray,
    rng: np.random.Generator,
    start_count: int,
    component_count: int,
    is_uniform: bool,
) -> np.ndarray:
    """Cluster `start_count` copies of each data set. The labels have shape (data sets, starts, rows)."""
    points, weights = np.repeat(points, start_count, axis=0), np.repeat(weights, start_count, axis=0)
    centers = _draw_centers(points, weights, rng, component_count, is_uniform)
    labels = _run_lloyd(points, weights, centers, 0 if is_uniform else _MAX_LLOYD_STEPS)
    return labels.reshape(-1, start_count, labels.shape[1])


def _standardize(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    probabilities = (weights / np.sum(weights, axis=1, keepdims=True))[..., None]
    offsets = points - points @ probabilities
    deviations = np.sqrt(offsets**2 @ probabilities)
    return offsets / np.where(deviations > 0, deviations, 1)


def _compute_relative_distances(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return |center - point|^2 - |point|^2, with shape (data sets, centers, rows)."""
    # With one coordinate, NumPy's matrix product is several times slower than broadcasting.
    distances = -2 * centers * points if points.shape[1] == 1 else -2 * centers @ points
    distances += np.sum(centers**2, axis=2, keepdims=True)
    return distances


def _draw_centers(
    points: np.ndarray, weights: np.ndarray, rng: np.random.Generator, count: int, is_uniform: bool
) -> np.ndarray:
    """Return `count` of the points, with shape (data sets, count, coordinates).

    A point's probability is proportional to its weight times its squared distance from the nearest center. If
    `is_uniform`, that distance only excludes the duplicates of a center.
    """
    data_sets, squared_norms = np.arange(len(points)), np.sum(points**2, axis=1)
    centers, min_distances, masses = [], np.full_like(squared_norms, np.inf), weights
    for index in range(count):
        rows = _draw_rows(masses, rng, 1 if is_uniform or index == 0 else _CANDIDATE_COUNT)
        candidates = points[data_sets[:, None], :, rows]
        distances = _compute_relative_distances(points, candidates)
        distances += squared_norms[:, None]
        np.minimum(distances, min_distances[:, None], out=distances)
        best = np.argmin((distances @ weights[..., None])[..., 0], axis=1)
        centers.append(candidates[data_sets, best])
        min_distances = np.maximum(distances[data_sets, best], 0)
        masses = weights * (
            min_distances > _DUPLICATE_TOLERANCE * squared_norms if is_uniform else min_distances
        )
    return np.stack(centers, axis=1)


def _draw_rows(masses: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
    """Draw `count` row indices for each data set, with probabilities proportional to `masses`."""
    totals = np.cumsum(masses, axis=1, dtype=np.float64)
    levels = totals[:, -1:] * (1 - rng.random((len(totals), count)))
    return np.argmax(totals[:, None] >= levels[..., None], axis=2)


def _run_lloyd(points: np.ndarray, weights: np.ndarray, centers: np.ndarray, max_steps: int) -> np.ndarray:
    """Return the labels after Lloyd's algorithm has converged from `centers`, or has taken `max_steps`."""
    labels = _find_nearest(_compute_relative_distances(points, centers))
    for _ in range(max_steps):
        row_weights = (labels[:, None] == np.arange(centers.shape[1])[:, None]) * weights[:, None]
        counts = np.sum(row_weights, axis=2, keepdims=True)
        centers = np.where(counts > 0, row_weights @ points.swapaxes(1, 2) / counts, centers)
        previous_labels, labels = labels, _find_nearest(_compute_relative_distances(points, centers))
        if np.array_equal(labels, previous_labels):
            break
    return labels


def _find_nearest(distances: np.ndarray) -> np.ndarray:
    """Return `np.argmin(distances, axis=1)`, which is itself several times slower along that axis."""
    is_farther = distances > np.min(distances, axis=1, keepdims=True)
    labels, is_pending = np.zeros(is_farther[:, 0].shape, np.int32), True
    for index in range(distances.shape[1] - 1):
        is_pending = is_pending & is_farther[:, index]
        labels += is_pending
    return labels
