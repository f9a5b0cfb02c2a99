"""Arrays whose entries, the sites, each take one of a few values."""

import abc
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import static
from expfam_jax.data.arrays import Numbers, read_numbers, read_size
from expfam_jax.data.types import DataLike
from expfam_jax.supports.base import Space

# A larger set is summed in blocks, or through the structure of its statistics.
_MAX_ENUMERATED_COUNT = 2**12


class Sites(Space):
    """Arrays of sites with evenly spaced values. The state of a site is the index of its value."""

    shape: tuple[int, ...] = static()

    def __post_init__(self) -> None:
        lengths = self.shape if isinstance(self.shape, tuple | list) else (self.shape,)
        if not lengths:
            raise ValueError(f"shape must have at least one axis, but is {self.shape}.")
        self._set(shape=tuple(read_size(length, "Each length in shape", 1) for length in lengths))

    @property
    @abc.abstractmethod
    def values(self) -> range:
        """The values that one site can take."""

    @property
    def site_count(self) -> int:
        """The number of entries of a point."""
        return math.prod(self.shape)

    @property
    def _log2_count(self) -> float:
        """The base-2 logarithm of the number of points."""
        return self.site_count * math.log2(len(self.values))

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def discrete(self) -> bool:
        return True

    @property
    def count(self) -> int:
        return (
            len(self.values) ** self.site_count if self._log2_count <= math.log2(_MAX_ENUMERATED_COUNT) else 0
        )

    @property
    def dimension(self) -> int:
        return 0 if self.is_enumerable else self.site_count

    @property
    def _has_coordinates(self) -> bool:
        return self.is_enumerable

    def any_point(self) -> Array:
        return jnp.full(self.shape, self.values[0], get_precision().dtype)

    def all_points(self) -> Array:
        return self._get_points_at(jnp.arange(self.count, dtype=jnp.int32))

    def _get_points_at(self, index: Array) -> Array:
        """Return the point at each `index` of the lexicographic order."""
        strides = len(self.values) ** np.arange(self.site_count, dtype=np.int32)[::-1]
        return self._to_points(index[:, None] // strides % len(self.values))

    def _to_points(self, states: Array) -> Array:
        """Return the points whose sites have these `states`, of shape `(n, site_count)`."""
        values = self.values.start + self.values.step * states.astype(get_precision().dtype)
        return values.reshape(len(states), *self.shape)

    def _to_states(self, x: Array) -> Array:
        """Return the state of each site of each point, with shape `(n, site_count)`."""
        return ((x.reshape(len(x), self.site_count) - self.values.start) / self.values.step).astype(jnp.int32)

    def contains(self, x: Array) -> Array:
        low, high = self.values[0], self.values[-1]
        if len(self.values) == 2:
            is_valid = (x == low) | (x == high)
        else:
            is_valid = (low <= x) & (x <= high) & (x % 1 == 0)
        return jnp.all(is_valid, axis=tuple(range(-len(self.shape), 0)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape if len(self.shape) > 1 else self.site_count})"


class Spins(Sites):
    """Arrays of -1 and +1: vectors, images or the edges of a graph. False is read as -1, and True as +1.

    Args:
        shape: the number of spins, or the shape of a point.

    Raises:
        ValueError: if `shape` is empty or has a length that is not a positive integer.

    Examples:
        >>> ring = ef.Family(lambda s: s @ jnp.roll(s, 1), ef.Spins(20))
        >>> print(f"{ring.log_partition(0.5):.6f}")  # (2 cosh 0.5)^20 + (2 sinh 0.5)^20
        16.265234
    """

    @property
    def values(self) -> range:
        return range(-1, 2, 2)

    @property
    def _outside_hint(self) -> str:
        return "Spins are -1 and +1: pass data of 0 and 1 as 2 * x - 1, or use ef.Binary."

    def encode(self, x: DataLike) -> Numbers:
        array = read_numbers(x, "x")
        return 2 * array.astype(get_precision().dtype) - 1 if array.dtype == bool else array


class Binary(Sites):
    """Arrays of 0 and 1, or of booleans, with counting as their measure.

    Args:
        shape: the number of bits, or the shape of a point.

    Raises:
        ValueError: if `shape` is empty or has a length that is not a positive integer.

    Examples:
        >>> ef.Binary((2, 3)).count
        64
    """

    @property
    def values(self) -> range:
        return range(2)

    @property
    def _outside_hint(self) -> str:
        return "Its entries are 0 and 1: for data of -1 and +1, use ef.Spins."

    def encode(self, x: DataLike) -> Numbers:
        array = read_numbers(x, "x")
        return array.astype(get_precision().dtype) if array.dtype == bool else array


class Strings(Sites):
    """Vectors of `length` integers from 0 to `symbols - 1`, with counting as their measure.

    Args:
        symbols: the size of the alphabet, at least 2.
        length: the number of sites, or the shape of a point such as an image.

    Raises:
        ValueError: if `symbols` is not an integer from 2, or a length is not a positive integer.

    Examples:
        >>> ef.Strings(3, 4).count
        81
    """

    symbols: int = static()
    """The size of the alphabet."""

    def __init__(self, symbols: int, length: int | Sequence[int]) -> None:
        self._set(symbols=read_size(symbols, "symbols, the size of the alphabet,", 2), shape=length)
        self.__post_init__()

    @property
    def values(self) -> range:
        return range(self.symbols)

    @property
    def _outside_hint(self) -> str:
        return f"Its symbols are the integers from 0 to {self.symbols - 1}."

    def __repr__(self) -> str:
        return f"Strings({self.symbols}, {self.shape if len(self.shape) > 1 else self.site_count})"
