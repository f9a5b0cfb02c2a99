"""A bounded copy of the rows of a fit, and the test of whether two such copies hold the same data."""

import math
from typing import NamedTuple

import jax
import numpy as np

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import is_traced
from expfam_jax.data.arrays import Numbers

# Copying this many numbers takes a few microseconds, and bounds what a result retains.
MAX_SAMPLE_SIZE = 2**14
# These bound the number of rows that are kept from each data set of a larger array.
_MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS = 2, 256
# Multiples of the golden ratio: every prefix is evenly distributed, so samples of different sizes overlap.
_FRACTIONS = np.arange(_MAX_SAMPLED_ROWS) * (math.sqrt(5) - 1) / 2 % 1
# Two float64 computations of one value, such as log(t) by NumPy and by JAX, agree to this relative error.
_MIN_TOLERANCE = 1e-13


class RowSample(NamedTuple):
    """Some or all rows of a data set, or of a batch."""

    values: Numbers
    """Of shape `(*batch, k, width)`."""
    weights: Numbers | None
    """Of shape `(*batch, k)`. The two batch shapes broadcast."""
    positions: np.ndarray | None
    """The position of each row in the data, or None if these are all the rows."""
    row_count: int

    @classmethod
    def from_arrays(cls, x: Numbers, weights: Numbers | None, event_ndim: int) -> "RowSample | None":
        """Copy rows of x, of shape `(*batch, n, *event)`. Return None for traced or sharded arrays."""
        arrays = [x] if weights is None else [x, weights]
        if is_traced(arrays) or any(isinstance(a, jax.Array) and len(a.devices()) > 1 for a in arrays):
            return None
        axis = x.ndim - event_ndim - 1
        row_count, size = x.shape[axis], max(array.size for array in arrays)
        count = min(max(MAX_SAMPLE_SIZE * row_count // max(size, 1), _MIN_SAMPLED_ROWS), _MAX_SAMPLED_ROWS)
        is_complete = size <= MAX_SAMPLE_SIZE or count >= row_count
        positions = None if is_complete else (_FRACTIONS[:count] * row_count).astype(np.int64)
        values = _copy_rows(x, positions, axis)
        return cls(
            values.reshape(*values.shape[: axis + 1], math.prod(x.shape[axis + 1 :])),
            None if weights is None else _copy_rows(weights, positions, weights.ndim - 1),
            positions,
            row_count,
        )

    def get_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and the weights in float64. A row of weight 0 has the values 0."""
        values = np.asarray(self.values, float)
        if self.weights is None:
            return values, np.ones(values.shape[-2])
        weights = np.asarray(self.weights, float)
        return np.where(weights[..., None] == 0, 0, values), weights


def match_in_order(first: RowSample, second: RowSample) -> np.ndarray | None:
    """Return for each data set whether the rows at equal positions are equal, or None if none are paired."""
    if first.row_count != second.row_count:
        return None
    (x, u), (y, v) = first.get_arrays(), second.get_arrays()
    if first.positions is not None or second.positions is not None:
        positions = [np.arange(s.row_count) if s.positions is None else s.positions for s in (first, second)]
        _, i, j = np.intersect1d(positions[0], positions[1], return_indices=True)
        x, u, y, v = x[..., i, :], u[..., i], y[..., j, :], v[..., j]
    tolerance = compute_tolerance(x, y) * (np.abs(x) + np.abs(x).mean(axis=-2, keepdims=True))
    return np.all(np.abs(x - y) <= tolerance, axis=(-2, -1)) & np.all(
        np.abs(u - v) <= compute_tolerance(u, v) * u, axis=-1
    )


def match_in_any_order(first: RowSample, second: RowSample) -> np.ndarray:
    """Return for each data set whether two complete samples have the same empirical distribution.

    It compares their characteristic functions at a few frequencies, so a weight equals as many repeated rows.
    """
    (x, u), (y, v) = first.get_arrays(), second.get_arrays()
    mean, std = compute_location_scale(x, u)
    frequencies = np.random.default_rng(0).normal(size=(x.shape[-1], 3)) * [1, 2, 4] / math.sqrt(x.shape[-1])
    means = [average_rows(np.exp(1j * ((a - mean) / std) @ frequencies), w) for a, w in ((x, u), (y, v))]
    phase_scale = (1 + np.abs(mean) / std) @ np.abs(frequencies)
    tolerance = (compute_tolerance(x, y) + compute_tolerance(u, v)) * (1 + phase_scale)
    return np.all(np.abs(means[0] - means[1]) <= tolerance, axis=(-2, -1))


def average_rows(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of `values` over its rows, of shape `(*batch, 1, width)`."""
    return (weights / weights.sum(axis=-1, keepdims=True))[..., None, :] @ values


def compute_location_scale(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation. The second is raised above the rounding error."""
    mean = average_rows(values, weights)
    std = np.sqrt(average_rows((values - mean) ** 2, weights)) + math.sqrt(_MIN_TOLERANCE) * np.abs(mean)
    return mean, np.where(std > 0, std, 1)


def compute_tolerance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the relative error within which two arrays are equal. One may be a float32 copy of the other."""
    is_float32 = [np.array_equal(a, a.astype(np.float32), equal_nan=True) for a in (first, second)]
    if is_float32[0] != is_float32[1] or get_precision().dtype == np.float32:
        return 2 * float(np.finfo(np.float32).eps)
    return _MIN_TOLERANCE


def _copy_rows(array: Numbers, positions: np.ndarray | None, axis: int) -> Numbers:
    if positions is None:
        return np.array(array)
    is_on_accelerator = isinstance(array, jax.Array) and next(iter(array.devices())).platform != "cpu"
    return (array if is_on_accelerator else np.asarray(array))[(slice(None),) * axis + (positions,)]
