"""The record that a result keeps of its data, so that a comparison of fits of different data can raise.

A fit only copies a bounded number of rows, or keeps its summary. All the work is done in the comparison.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import are_trees_equal, is_traced
from expfam_jax.data.row_sample import RowSample, average_rows, match_in_any_order, match_in_order
from expfam_jax.family import Family
from expfam_jax.fitting.summaries.base import Summary
from expfam_jax.fitting.summaries.data import Observations

# The statistics of two families are compared at this many points of each kind, up to this many pairs.
_CHECK_POINTS_PER_KIND, _MAX_STATISTIC_PAIRS = 32, 2**16


class DataRecord(NamedTuple):
    """A sample of the rows of the data, or their summary, or both."""

    family: Family
    rows: RowSample | None
    summary: Summary | None = None
    selection: tuple[tuple[int, ...], np.ndarray] | None = None
    """For an indexed result: the shape of the fitted batch, and flat indices into it."""

    @classmethod
    def from_data(cls, family: Family, data: Observations | Summary) -> "DataRecord":
        """Record the observations or the summary that a fit was given."""
        if isinstance(data, Observations):
            return cls(family, RowSample.from_arrays(data.x, data.weights, data.event_ndim))
        return cls(family, None).add_summary(data)

    def add_summary(self, data: Observations | Summary) -> "DataRecord":
        """Return a record that also holds `data`, if that is a summary."""
        if isinstance(data, Summary) and self.family._is_exponential and not is_traced(data):
            return self._replace(summary=data)
        return self

    def select_elements(self, batch_shape: tuple[int, ...], indices: np.ndarray) -> "DataRecord | None":
        """Return the record of the data sets at the flat `indices` of a batch."""
        if is_traced(indices):
            return None
        if self.selection is not None:
            batch_shape, indices = self.selection[0], np.ravel(self.selection[1])[indices]
        return self._replace(selection=(batch_shape, indices))

    def get_rows(self) -> RowSample | None:
        """Return the rows of the selected data sets."""
        if self.rows is None:
            return None
        weights = (
            None if self.rows.weights is None else self._select_elements(np.asarray(self.rows.weights), 1)
        )
        return self.rows._replace(
            values=self._select_elements(np.asarray(self.rows.values), 2), weights=weights
        )

    def get_moments(self) -> np.ndarray | None:
        """Return the summary's mean of phi for the selected data sets, if there is a summary."""
        return (
            None
            if self.summary is None
            else self._select_elements(np.asarray(self.summary.moments, float), 1)
        )

    def compute_moments(self, family: Family) -> np.ndarray | None:
        """Return the mean of the statistics of `family` over all rows, or None if the record lacks it."""
        if self.summary is not None and are_trees_equal(self.family, family):
            return self.get_moments()
        if (rows := self.get_rows()) is None or rows.positions is not None:
            return None
        values, weights = rows.get_arrays()
        statistics = _evaluate_statistics(family, values)
        return average_rows(np.where(weights[..., None] == 0, 0, statistics), weights)[..., 0, :]

    def _select_elements(self, array: np.ndarray, core_ndim: int) -> np.ndarray:
        if self.selection is None or not self.selection[0]:
            return array
        batch_shape, indices = self.selection
        broadcast = np.broadcast_to(array, batch_shape + array.shape[array.ndim - core_ndim :])
        return broadcast[np.unravel_index(indices, batch_shape)]


def match_records(first: DataRecord, second: DataRecord) -> np.ndarray | None:
    """Return for each data set whether two records show the same data, or None if that is undecidable."""
    rows, other_rows = first.get_rows(), second.get_rows()
    ordered_match = None
    if rows is not None and other_rows is not None:
        ordered_match = match_in_order(rows, other_rows)
        if rows.positions is None and other_rows.positions is None:
            if ordered_match is not None and ordered_match.all():
                return ordered_match
            return match_in_any_order(rows, other_rows) | (False if ordered_match is None else ordered_match)
    moment_match = _match_moments(first, second)
    return ordered_match if moment_match is None else moment_match


def _match_moments(first: DataRecord, second: DataRecord) -> np.ndarray | None:
    """Compare the means of the statistics that both records have, which do not depend on the row order."""
    tolerance = 4 * math.sqrt(get_precision().eps)
    moments, other_moments = first.get_moments(), second.get_moments()
    for expected, family, other in (moments, first.family, second), (other_moments, second.family, first):
        if expected is not None and (actual := other.compute_moments(family)) is not None:
            errors = tolerance * (np.abs(expected) + _compute_scale(expected))
            return np.all(np.abs(actual - expected) <= errors, axis=-1)
    if moments is None or other_moments is None:
        return None
    i, j, slopes, intercepts = _find_shared_statistics(first.family, second.family)
    errors = tolerance * (np.abs(moments[..., i]) + np.abs(intercepts) + _compute_scale(moments))
    differences = np.abs(slopes * other_moments[..., j] + intercepts - moments[..., i])
    return np.all(differences <= errors, axis=-1) if len(i) else None


def _compute_scale(moments: np.ndarray) -> np.ndarray:
    """Estimate the size of x from any second moment, since the mean of centered data is rounding error."""
    return np.sqrt(np.abs(moments).max(axis=-1, keepdims=True))


def _find_shared_statistics(first: Family, second: Family) -> tuple[np.ndarray, ...]:
    """Return i, j, a and b for which `first.statistics(x)[i] = a * second.statistics(x)[j] + b`."""
    event_shape = first.support.event_shape
    points = _generate_check_points(math.prod(event_shape))
    shaped_points = jnp.asarray(points.reshape(-1, *event_shape), get_precision().dtype)
    is_inside = np.asarray(first.support.contains(shaped_points) & second.support.contains(shaped_points))
    statistics = [_evaluate_statistics(family, points) for family in (first, second)]
    is_inside = is_inside & np.isfinite(np.hstack(statistics)).all(axis=1)
    if is_inside.sum() < _CHECK_POINTS_PER_KIND / 2 or first.size * second.size > _MAX_STATISTIC_PAIRS:
        return (np.zeros(0, int),) * 4
    first_values, second_values = (values[is_inside] for values in statistics)
    centered, other_centered = (
        first_values - first_values.mean(axis=0),
        second_values - second_values.mean(axis=0),
    )
    slopes = centered.T @ other_centered / np.sum(other_centered**2, axis=0)
    intercepts = first_values.mean(axis=0)[:, None] - slopes * second_values.mean(axis=0)
    residuals = np.abs(centered[:, :, None] - slopes * other_centered[:, None, :]).max(axis=0)
    # Indicators of two nearby thresholds would agree on these points, so a statistic must separate them.
    count_distinct = lambda values: np.array([len(np.unique(column)) for column in values.T])
    is_informative = count_distinct(first_values) > count_distinct(points[is_inside]).max() / 2
    scales = np.abs(first_values).max(axis=0)
    i, j = np.nonzero(is_informative[:, None] & (residuals < 64 * get_precision().eps * scales[:, None]))
    return i, j, slopes[i, j], intercepts[i, j]


def _generate_check_points(size: int) -> np.ndarray:
    """Return vectors of length `size` from many distributions, so that some lie in any common support."""
    rng, shape = np.random.default_rng(0), (_CHECK_POINTS_PER_KIND, size)
    normal, uniform = rng.normal(size=shape), rng.uniform(size=shape)
    heavy_tailed = np.sign(normal) * 10 ** (5 * uniform - 2)
    counts = np.floor(uniform * 10), np.abs(np.round(heavy_tailed))
    normalized = uniform / uniform.sum(axis=1)[:, None], normal / np.linalg.norm(normal, axis=1)[:, None]
    return np.vstack(
        [
            normal,
            uniform,
            heavy_tailed,
            np.abs(heavy_tailed),
            np.sign(normal),
            normal > 0,
            *counts,
            *normalized,
        ]
    )


def _evaluate_statistics(family: Family, values: np.ndarray) -> np.ndarray:
    """Return phi at encoded points that are flattened along the last axis."""
    points = jnp.asarray(
        values.reshape(values.shape[:-1] + family.support.event_shape), get_precision().dtype
    )
    return np.asarray(family.statistics(family.support.decode(points)), float)
