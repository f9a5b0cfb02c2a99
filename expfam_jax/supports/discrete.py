"""Finite sets, ranges of integers and vectors of counts, with counting as their measure."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import is_traced, static
from expfam_jax.data.alignment import require_same_index
from expfam_jax.data.arrays import read_numbers, read_size
from expfam_jax.data.buffers import copy_array
from expfam_jax.data.observations import read_row_values
from expfam_jax.data.types import DataLike
from expfam_jax.execution.memory import copy_aligned
from expfam_jax.supports.base import Line, Space, Support

# A longer range of integers is not enumerated: it is summed only where it has mass.
_MAX_ENUMERATED_RANGE = 256
# A shorter list is searched faster by comparing with every point than by bisection.
_MIN_BISECTION_COUNT = 32
# The maximum number of entries in the array of all compositions, which a Python loop builds.
_MAX_ENUMERATED_SIZE = 2**18


class Finite(Support):
    """A finite set of scalars, vectors or larger arrays, with counting or `weights` as its measure.

    Args:
        points: an array of shape `(count, *event)`. It is stored sorted, and a repeated row becomes
            one point with the sum of its weights.
        weights: the measure of each row, of shape `(count,)`; 1 by default. They multiply the
            probabilities, as h does.

    Raises:
        TypeError: if `points` is traced or is not numeric.
        ValueError: if `points` is empty or not finite, or if `weights` has the wrong shape, has an entry that
            is negative or not finite, or is all zero.

    Examples:
        >>> support = ef.Finite([5, 1, 5])
        >>> print(support.points, support.weights)
        [1 5] [1. 2.]
    """

    points: Any
    """The distinct points in increasing order, of shape `(count, *event)`."""
    weights: Any
    """The measure of each point, or None for the counting measure."""
    _event_shape: tuple[int, ...] = static()
    _is_consecutive: bool = static()
    _key_length: int = static(default=1)
    """The number of leading entries of a flattened point that determine it."""

    def __init__(self, points: DataLike, weights: DataLike | None = None) -> None:
        if is_traced(points):
            raise TypeError(
                "points is traced, but Finite needs concrete points. Build the support outside jit."
            )
        require_same_index(points=points, weights=weights)
        rows = np.asarray(read_numbers(points, "points"))
        if rows.ndim == 0 or rows.size == 0:
            raise ValueError(
                f"points must be an array with one row for each point, but has shape {rows.shape}."
            )
        if not np.isfinite(rows).all():
            raise ValueError(
                f"points must be finite, but row {np.argwhere(~np.isfinite(rows))[0, 0]} is not."
            )
        distinct, point_indices, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
        if weights is not None:
            weights = _merge_weights(
                read_row_values(weights, "weights", read_numbers), point_indices.reshape(-1), len(distinct)
            )
        elif len(distinct) < len(rows):
            weights = counts.astype(float)
        is_consecutive = rows.ndim == 1 and np.array_equal(
            distinct, np.floor(1.0 * distinct[0]) + np.arange(len(distinct))
        )
        self._set(
            points=copy_aligned(distinct),
            weights=weights,
            _event_shape=rows.shape[1:],
            _is_consecutive=is_consecutive,
        )
        flattened = distinct.reshape(len(distinct), -1)
        self._set(_key_length=1 + int(np.max(np.argmax(flattened[1:] != flattened[:-1], axis=1), initial=0)))

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self._event_shape

    @property
    def discrete(self) -> bool:
        return True

    @property
    def count(self) -> int:
        return self.points.shape[-1 - len(self.event_shape)]

    def all_points(self) -> Array:
        return jnp.asarray(self.points, get_precision().dtype)

    def _compute_log_weights(self) -> Array:
        weights = jnp.ones(self.count) if self.weights is None else self.weights
        return jnp.log(jnp.asarray(weights, get_precision().dtype))

    def contains(self, x: Array) -> Array:
        return self._find_indices(x)[1]

    def log_measure(self, x: Array) -> Array:
        if self.weights is None:
            return super().log_measure(x)
        return jnp.log(jnp.asarray(self.weights, x.dtype))[self._find_indices(x)[0]]

    def coordinates(self, x: Array) -> Array:
        return super().coordinates(x) if self.event_shape else x[None]

    def _find_indices(self, x: Array) -> tuple[Array, Array]:
        """Return the index of each point of `x` in `points`, and whether it occurs there."""
        rows = self.all_points().reshape(len(self.points), -1)
        if self._is_consecutive:
            offsets = jnp.clip(jnp.floor(x - rows[0, 0]), 0, len(rows) - 1)
            return offsets.astype(int), x == rows[0, 0] + offsets
        x = x.reshape(len(x), rows.shape[1])
        if len(rows) < _MIN_BISECTION_COUNT:
            matches = jnp.all(x == rows[:, None], axis=2)
            return jnp.argmax(matches, axis=0), jnp.any(matches, axis=0)
        index = jax.vmap(_bisect_rows, (None, 0))(rows[:, : self._key_length], x[:, : self._key_length])
        return index, jnp.all(rows[index] == x, axis=1)

    def __repr__(self) -> str:
        return f"Finite({self.count} points)"


class UnsortedPoints(Finite):
    """The rows of a matrix in their given order, with repeats. They can be summed over, but not searched."""

    @classmethod
    def from_matrix(cls, matrix: Any, weights: Any) -> "UnsortedPoints":
        """Build the support from a copy of `matrix`, and validate `weights`."""
        if weights is not None:
            weights = _merge_weights(weights, np.arange(len(matrix)), len(matrix))
        fields = {"_event_shape": matrix.shape[1:], "_is_consecutive": False, "_key_length": 1}
        dtype = get_precision().dtype
        points = matrix.astype(dtype) if isinstance(matrix, jax.Array) else copy_array(matrix, dtype)
        return object.__new__(cls)._replace(points=points, weights=weights, **fields)

    def _find_indices(self, x: Array) -> tuple[Array, Array]:
        raise TypeError("x cannot be looked up among the rows given to reweight. Use the result's weights.")

    def __repr__(self) -> str:
        return f"the {self.count:,} rows"


def _bisect_rows(rows: Array, point: Array) -> Array:
    """Return the index of the last of the lexicographically sorted `rows` that is at most `point`."""
    bit_count = (len(rows) - 1).bit_length()

    def try_bit(iteration: Array, index: Array) -> Array:
        trial = jnp.minimum(index + (1 << (bit_count - 1 - iteration)), len(rows) - 1).astype(index.dtype)
        difference = point - rows[trial]
        return jnp.where(difference[jnp.argmax(difference != 0)] >= 0, trial, index)

    return lax.fori_loop(0, bit_count, try_bit, jnp.int32(0))


def _merge_weights(weights: Any, point_indices: np.ndarray, count: int) -> Any:
    """Validate the weight of each row, and return the sum for each of the `count` distinct points."""
    if weights.shape != point_indices.shape:
        raise ValueError(f"There are {len(point_indices)} points, but weights has shape {weights.shape}.")
    if is_traced(weights):
        return jax.ops.segment_sum(weights.astype(float), point_indices, count)
    weights = np.asarray(weights, float)
    invalid_rows = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(invalid_rows):
        raise ValueError(
            f"weights must be finite and not negative, "
            f"but row {invalid_rows[0]} has {weights[invalid_rows[0]]}."
        )
    if not weights.any():
        raise ValueError(f"weights must have a positive entry, but its {len(weights)} entries are all zero.")
    return np.bincount(point_indices, weights, count)


class Integers(Line):
    """The integers from `low` to `high`, both included, with counting as their measure.

    Args:
        low: the smallest integer, or `-inf`.
        high: the largest integer, or `inf`.

    Raises:
        TypeError: if `low` or `high` is traced.
        ValueError: if an endpoint is neither an integer nor infinite, or if the range is empty.

    Examples:
        >>> ef.Integers(1, 6).count
        6
    """

    low: float = static()
    """The lower endpoint."""
    high: float = static()
    """The upper endpoint."""

    def __init__(self, low: float = 0, high: float = math.inf) -> None:
        if is_traced((low, high)):
            raise TypeError(
                "low and high of Integers cannot be traced. Mask the points with log_base instead."
            )
        for name, end in ("low", low), ("high", high):
            if not (math.isinf(end) or float(end).is_integer()):
                raise ValueError(f"{name} must be an integer or infinite, but is {end}.")
        if not low <= high or low == math.inf or high == -math.inf:
            raise ValueError(f"There are no integers from low={low} to high={high}.")
        self._set(low=float(low), high=float(high))

    @property
    def ends(self) -> tuple[Any, Any]:
        return self.low, self.high

    @property
    def discrete(self) -> bool:
        return True

    @property
    def count(self) -> int:
        return int(self.high - self.low + 1) if self.high - self.low < _MAX_ENUMERATED_RANGE else 0

    def all_points(self) -> Array:
        return jnp.asarray(np.arange(self.low, self.high + 1), get_precision().dtype)

    def contains(self, x: Array) -> Array:
        return super().contains(x) & (x == jnp.floor(x))

    def __repr__(self) -> str:
        return f"Integers({self.low:.0f}, {self.high:.0f})"


class Compositions(Space):
    """Vectors of `dim` counts that sum to `total`, with counting as their measure.

    Args:
        dim: the number of counts, at least 2.
        total: their sum, at least 1.

    Raises:
        ValueError: if `dim` or `total` is not an integer in its range.

    Examples:
        >>> ef.Compositions(2, total=2).all_points().tolist()
        [[0.0, 2.0], [1.0, 1.0], [2.0, 0.0]]
    """

    dim: int = static()
    """The number of counts in a point."""
    total: int = static()
    """The sum of the counts in a point."""

    def __post_init__(self) -> None:
        self._set(dim=read_size(self.dim, "dim", 2), total=read_size(self.total, "total", 1))

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (self.dim,)

    @property
    def discrete(self) -> bool:
        return True

    @property
    def count(self) -> int:
        if self.dim * max(self.dim, self.total) > _MAX_ENUMERATED_SIZE:
            return 0
        count = math.comb(self.total + self.dim - 1, self.dim - 1)
        return count if count * self.dim <= _MAX_ENUMERATED_SIZE else 0

    @property
    def dimension(self) -> int:
        return 0 if self.is_enumerable else self.dim - 1

    @property
    def _has_coordinates(self) -> bool:
        return self.is_enumerable

    def any_point(self) -> Array:
        return jnp.zeros(self.dim, get_precision().dtype).at[0].set(self.total)

    def all_points(self) -> Array:
        partial_sums = list(itertools.combinations_with_replacement(range(self.total + 1), self.dim - 1))
        return jnp.asarray(np.diff(partial_sums, prepend=0, append=self.total), get_precision().dtype)

    def contains(self, x: Array) -> Array:
        return jnp.all((x >= 0) & (x == jnp.floor(x)), axis=-1) & (jnp.sum(x, axis=-1) == float(self.total))

    def __repr__(self) -> str:
        return f"Compositions({self.dim}, total={self.total})"
