"""New starts from a local maximum, in which a component with a low removal loss is re-seeded."""

import itertools
from collections.abc import Iterator

import numpy as np

from expfam_jax.models.responsibilities import clip_log_joint, compute_misfit, normalize_log_joint

# The number of components, in increasing order of removal loss, that are re-seeded in rotation.
_MOVABLE_COUNT = 3
# A new component has this fraction of its weight on the other rows of its parent, so it is not degenerate.
_SMOOTHING = 0.002
# A split is a logistic function of a standardized coordinate, with this slope.
_SPLIT_SLOPE = 2.0
# A randomized split is at most this many standard deviations from the mean.
_MAX_SPLIT_OFFSET = 1.5
# A split ignores the rows with a smaller responsibility when it estimates the principal axis.
_MIN_RESPONSIBILITY = 1e-3


class Reseeder:
    """Proposes responsibilities, of shape (components, rows), for one data set.

    Args:
        x: the observations, of shape (rows, *event).
        weights: the weights of the rows.
        log_joint: log(weight * density) at the local maximum, for each component and row.
        seed_size: the number of rows on which a new component is started.
        rng: the source of the variation between proposals.
    """

    def __init__(
        self,
        x: np.ndarray,
        weights: np.ndarray,
        log_joint: np.ndarray,
        seed_size: int,
        rng: np.random.Generator,
    ) -> None:
        self._weights, self._log_joint, self._rng = weights, clip_log_joint(log_joint), rng
        self._positive_count = int(np.count_nonzero(weights))
        self._seed_size = min(seed_size, self._positive_count)
        responsibilities, log_densities = normalize_log_joint(self._log_joint)
        self._proportions = responsibilities @ weights / np.sum(weights)
        self._points = _standardize_within(x.reshape(len(x), -1), responsibilities * weights)
        self._worst_rows = np.argsort(-compute_misfit(self._log_joint, weights))
        self.removal_losses = np.array(
            [self._compute_removal_loss(index, log_densities) for index in range(len(log_joint))]
        )
        """The decrease in the mean log likelihood if a component's rows are reassigned to the others."""

    def generate_proposals(self) -> Iterator[np.ndarray]:
        """Yield an infinite sequence of proposals. The first `components` cover every kind of move."""
        movable = np.argsort(self.removal_losses)[:_MOVABLE_COUNT]
        for variant, index in enumerate(itertools.cycle(movable)):
            remaining = self._remove_component(index)
            yield self._seed_at_rows(remaining, index, self._select_cluster(variant))
            yield self._seed_at_rows(remaining, index, self._select_worst(variant))
            # Splitting the component that took over the rows would mostly undo the move, so it comes last.
            growth = remaining @ self._weights / np.sum(self._weights) - self._proportions
            priorities = np.where(growth == np.max(growth), 0, self._proportions)
            for parent in np.argsort(-priorities):
                if parent != index:
                    yield self._split_component(remaining, index, parent, variant)

    def _remove_component(self, index: int) -> np.ndarray:
        log_joint = self._log_joint.copy()
        log_joint[index] = -np.inf
        return normalize_log_joint(log_joint)[0]

    def _compute_removal_loss(self, index: int, log_densities: np.ndarray) -> float:
        responsibilities, remaining_log_densities = normalize_log_joint(np.delete(self._log_joint, index, 0))
        weights = self._weights / np.sum(self._weights)
        growth = responsibilities @ weights / np.delete(self._proportions, index)
        return float(weights @ (log_densities - remaining_log_densities - np.log(growth @ responsibilities)))

    def _select_cluster(self, variant: int) -> np.ndarray:
        """Return the nearest neighbors of the worst-fitted row, or in later variants of one of the worst."""
        rank = self._rng.integers(min(4 * self._seed_size, self._positive_count)) if variant else 0
        distances = np.sum((self._points - self._points[self._worst_rows[rank]]) ** 2, axis=1)
        distances[self._weights == 0] = np.inf
        return np.argpartition(distances, self._seed_size - 1)[: self._seed_size]

    def _select_worst(self, variant: int) -> np.ndarray:
        """Return the worst-fitted rows regardless of their location, to start a broad component."""
        count = self._seed_size * 4 ** (variant % _MOVABLE_COUNT)
        return self._worst_rows[: max(1, min(count, self._positive_count // 2))]

    def _seed_at_rows(self, remaining: np.ndarray, index: int, rows: np.ndarray) -> np.ndarray:
        parent = remaining[np.argmax(remaining[:, rows] @ self._weights[rows])]
        fractions = parent * (_SMOOTHING * np.sum(self._weights[rows]) / (parent @ self._weights))
        fractions[rows] = 1 - _SMOOTHING
        proposal = remaining * (1 - fractions)
        proposal[index] = fractions
        return proposal

    def _split_component(self, remaining: np.ndarray, index: int, parent: int, variant: int) -> np.ndarray:
        """Split `parent` across its principal axis: at its mean, or in later variants at a random offset."""
        rows = np.flatnonzero(remaining[parent] > _MIN_RESPONSIBILITY)
        weights = remaining[parent, rows] * self._weights[rows]
        weights /= np.sum(weights)
        mean = weights @ self._points[rows]
        offsets = self._points[rows] - mean
        variances, axes = np.linalg.eigh(np.nan_to_num((offsets.T * weights) @ offsets))
        coordinates = (self._points - mean) @ axes[:, -1] / np.sqrt(variances[-1])
        threshold = self._rng.uniform(-_MAX_SPLIT_OFFSET, _MAX_SPLIT_OFFSET) if variant else 0
        fractions = (1 + np.tanh(_SPLIT_SLOPE / 2 * (coordinates - threshold))) / 2
        proposal = remaining.copy()
        proposal[index], proposal[parent] = remaining[parent] * fractions, remaining[parent] * (1 - fractions)
        return proposal


def _standardize_within(points: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Divide each coordinate by its pooled standard deviation within the components."""
    means = row_weights @ points / np.sum(row_weights, axis=1, keepdims=True)
    squares = sum(weights @ (points - mean) ** 2 for weights, mean in zip(row_weights, means, strict=True))
    deviations = np.sqrt(squares / np.sum(row_weights))
    return points / np.where(deviations > 0, deviations, 1)
