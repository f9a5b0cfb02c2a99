"""The types of the arguments that users pass."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from jax import Array
from jax.typing import ArrayLike


class SupportsArray(Protocol):
    """Anything that NumPy converts to an array, such as a pandas, polars or Arrow column or table."""

    def __array__(self) -> Any: ...


DataLike: TypeAlias = ArrayLike | SupportsArray | Sequence[Any]
"""Numbers or labels: an array, a column, a data frame, or nested lists."""

NamedValues: TypeAlias = DataLike | Mapping[str, DataLike]
"""One value for each statistic or parameter: by position, or by name in a dict, a Series or a data frame."""

ChunkSource: TypeAlias = Iterable[Any] | Callable[[], Iterable[Any]]
"""Rows that are read in chunks: an iterable of chunks, or a function that returns one."""

PointFunction: TypeAlias = Callable[[Array], ArrayLike | Sequence[ArrayLike]]
"""A function of one point or one parameter vector, which returns a number, an array or a list of numbers."""
