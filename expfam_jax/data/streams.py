"""Reading the arguments that a user passes in chunks."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from expfam_jax.data.frames import get_column_names, get_shape
from expfam_jax.data.types import ChunkSource


class Chunks:
    """Data that `fit`, `summarize` and `glm` read one chunk at a time.

    Those functions also take a generator, a function that returns one, or any iterable that is not a sequence
    or an array. So only a list of chunks needs this class, since a plain list is read as an array.

    Args:
        source: an iterable of chunks, or a function that returns one. A chunk is some rows of x; a tuple
            `(x, weights)`, or `(X, y)` for a regression; or a dict of such arguments by name.

    Raises:
        TypeError: if `source` is neither iterable nor callable.

    Examples:
        >>> print(ef.summarize(ef.named.Poisson(), ef.Chunks([[1, 2], [6]])).moments)
        [3.]
    """

    def __init__(self, source: ChunkSource) -> None:
        if not isinstance(source, Iterable) and not callable(source):
            raise TypeError(f"source must be iterable or a function, but is of type {type(source).__name__}.")
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source if isinstance(self._source, Iterable) else self._source())


def is_stream(value: Any) -> bool:
    """Return whether `value` is a source of chunks."""
    if hasattr(value, "__array__") or hasattr(value, "shape") or isinstance(value, Sequence | Mapping | set):
        return False
    return isinstance(value, Iterable) or callable(value)


def is_single_pass(source: Any) -> bool:
    """Return whether `source` can be iterated only once."""
    return is_single_pass(source._source) if isinstance(source, Chunks) else isinstance(source, Iterator)


def iterate_chunks(arguments: dict[str, Any], convert: Callable[..., Any]) -> Iterator[Any]:
    """Yield `convert(**arguments)` for each non-empty chunk, with the streams replaced by their chunks.

    The first of `arguments` is a stream. Each other is a stream, a scalar or None.
    """
    streams = {name: Chunks(value) for name, value in arguments.items() if is_stream(value)}
    first_name = next(iter(arguments))
    expected_columns: list[Any] = []
    for name, value in arguments.items():
        if name not in streams and (shape := get_shape(value)):
            raise ValueError(
                f"{first_name} comes in chunks, so {name} must too, but it is an array of shape {shape}. "
                "Put its rows in each chunk."
            )
    for index, (chunk, *other_chunks) in enumerate(zip(*streams.values(), strict=True)):
        try:
            values = _unpack_chunk(chunk, arguments) | dict(zip(list(streams)[1:], other_chunks, strict=True))
            if not (shape := get_shape(values[first_name])):
                raise TypeError(
                    f"{first_name} must be a list or an array of rows, but is the single value "
                    f"{values[first_name]!r:.60}."
                )
            columns = get_column_names(values[first_name]) or expected_columns
            expected_columns = expected_columns or columns
            if columns != expected_columns:
                raise ValueError(f"The columns are {columns}, but were {expected_columns} in earlier chunks.")
            if math.prod(shape):
                yield convert(**arguments | values)
        except (TypeError, ValueError) as error:
            error_type = TypeError if isinstance(error, TypeError) else ValueError
            raise error_type(f"In chunk {index}: {error}") from error


def _unpack_chunk(chunk: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the values in one chunk, by the names of `arguments`."""
    names = list(arguments)
    # Data loaders yield their tuples as lists. If y is not an argument, a list must hold both X and y.
    is_tuple = isinstance(chunk, tuple) or (isinstance(chunk, list) and arguments.get("y", 0) is None)
    if is_tuple and len(chunk) > 2:
        raise ValueError(f"A tuple must be ({names[0]}, {names[1]}), but has {len(chunk)} entries.")
    entries = chunk if is_tuple else [chunk]
    values = dict(chunk) if isinstance(chunk, Mapping) else dict(zip(names, entries, strict=False))
    if names[0] not in values or set(values) - set(names):
        raise ValueError(f"A dict must hold {names[0]}, and may hold {names[1:]}, but holds {list(values)}.")
    if duplicates := [name for name in names[1:] if name in values and arguments[name] is not None]:
        raise ValueError(f"{duplicates[0]} is given both in the chunk and as an argument.")
    return values
