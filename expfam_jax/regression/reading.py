"""Converting the arguments of a regression to its `Data`."""

import collections
from typing import Any

import jax
import numpy as np

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import get_namespace
from expfam_jax.core.settings import is_cpu_backend
from expfam_jax.data import frames, streams
from expfam_jax.data.alignment import require_same_index
from expfam_jax.data.arrays import read_design_matrix, read_exact_numbers
from expfam_jax.data.buffers import copy_array, copy_if_borrowed
from expfam_jax.data.observations import read_point_array, read_row_values
from expfam_jax.execution.batching import is_transformed
from expfam_jax.execution.devices import get_memory_budget
from expfam_jax.execution.memory import get_file_mapping
from expfam_jax.execution.vectorize import get_batch_shape
from expfam_jax.regression import classical
from expfam_jax.regression.data import Data
from expfam_jax.regression.response import Response
from expfam_jax.regression.streaming import open_stream
from expfam_jax.supports import Support

# A smaller array is always copied to the device.
_MIN_STREAMED_SIZE = 2**20


def read_data(response: Response, **arguments: Any) -> tuple[Data, Any]:
    """Read X, y and the other arguments that have rows. Also return the names of X's columns, or None."""
    X = arguments["X"]
    if not streams.is_stream(X):
        return store_data(_read_arrays(response, **arguments)), frames.get_column_names(X)
    if any(map(streams.is_single_pass, arguments.values())):
        raise TypeError(
            "A regression reads its chunks several times, but an iterator or a generator gives them only "
            "once. Pass a function that makes one."
        )
    if is_transformed(response):
        raise TypeError("Chunks are read from Python, so fit them outside jit, vmap and grad.")
    names: list[Any] = [None]

    def read_chunk(**given: Any) -> Data:
        data, names[0] = _read_arrays(response, **given), frames.get_column_names(given["X"])
        if shape := get_batch_shape(data):
            raise ValueError(f"A chunk must hold rows of one regression, but has the batch shape {shape}.")
        return data

    return open_stream(lambda: streams.iterate_chunks(arguments, read_chunk)), names[0]


def require_distinct_names(names: tuple[str, ...], has_intercept: bool) -> None:
    """Refuse column names that would give two coefficients the same key in `params`."""
    if has_intercept and "intercept" in names:
        raise ValueError(
            "X has a column called 'intercept', which is also the name of the intercept that is added. "
            "Rename or drop that column, or pass intercept=False."
        )
    for name, count in collections.Counter(names).most_common(1):
        if count > 1:
            raise ValueError(f"X has {count} columns called {name!r}. Give each column its own name.")


def generate_column_names(count: int) -> tuple[str, ...]:
    """Return names for the columns of a design that has none."""
    return tuple(f"x{j}" for j in range(count))


def store_data(data: Data) -> Data:
    """Copy the arrays, so that the user's later changes have no effect. A large mapped file is streamed."""
    if not any(map(_exceeds_memory, jax.tree.leaves(data))) or is_transformed(data):
        return data.map_rows(_copy_to_device)
    data = data.map_rows(lambda array: copy_if_borrowed(array) if get_file_mapping(array) is None else array)
    if not get_batch_shape(data):
        return open_stream(lambda: [data])
    # A batch is processed in blocks of elements, so a design that they share must be on the device.
    stays_on_host = lambda array: _exceeds_memory(array) and (array is not data.X or array.ndim > 2)
    return data.map_rows(lambda array: array if stays_on_host(array) else _copy_to_device(array))


def _exceeds_memory(array: Any) -> bool:
    return (
        isinstance(array, np.ndarray)
        and array.size > _MIN_STREAMED_SIZE
        and array.nbytes > (4 * get_memory_budget() if is_cpu_backend() else get_memory_budget())
        and (get_file_mapping(array) is not None or not is_cpu_backend())
    )


def _read_arrays(
    response: Response, X: Any, y: Any, trials: Any, offset: Any, freq_weights: Any, var_weights: Any
) -> Data:
    family = response.family
    if y is None:
        raise TypeError("y is missing. It may be left out only if X is a source of chunks (X, y).")
    if trials is not None and not isinstance(response, classical.Binomial):
        raise ValueError(f"trials belong to a Binomial response, but the family is {family!r}.")
    if var_weights is not None and not isinstance(response, classical.Classical):
        raise ValueError(f"{family!r} has no dispersion for var_weights to divide. Use freq_weights.")
    require_same_index(
        X=X, y=y, trials=trials, offset=offset, freq_weights=freq_weights, var_weights=var_weights
    )
    n = (design := read_design(X)).shape[-2]
    return Data(
        design,
        _read_response(y, family.support, n),
        read_row_argument(trials, "trials", n),
        read_offset(offset, n, len(response.varying_indices)),
        read_row_argument(freq_weights, "freq_weights", n),
        read_row_argument(var_weights, "var_weights", n),
        event_ndim=len(family.support.event_shape),
    )


def read_design(X: Any, column_count: int | None = None) -> Any:
    """Convert X to an array of shape `(*batch, n, p)`. A vector is one column."""
    array = read_design_matrix(X, "X")
    array = array[:, None] if array.ndim == 1 and column_count in (None, 1) else array
    if array.ndim < 2 or array.shape[-2] == 0 or column_count not in (None, array.shape[-1]):
        raise ValueError(
            f"X must have shape (*batch, n, {column_count or 'p'}), but its shape is {array.shape}."
        )
    return array


def read_row_argument(value: Any, name: str, n: int) -> Any:
    """Convert the argument `name` to an array of shape `(*batch, n)`. One number applies to all the rows."""
    if value is None:
        return None
    array = read_row_values(value, name)
    if array.ndim and array.shape[-1] != n:
        raise ValueError(
            f"X has {n} rows, so the last axis of {name} must too, but its shape is {array.shape}."
        )
    return array if array.ndim else get_namespace(array).broadcast_to(array, n)


def read_offset(value: Any, n: int, varying_count: int) -> Any:
    """Convert the offset to an array of shape `(*batch, n, varying_count)`."""
    if value is None or varying_count == 1:
        return None if value is None else read_row_argument(value, "offset", n)[..., None]
    array = read_exact_numbers(value, "offset")
    if array.shape[-2:] != (n, varying_count):
        raise ValueError(
            f"offset must have shape (*batch, {n}, {varying_count}), but its shape is {array.shape}."
        )
    return array


def _read_response(y: Any, support: Support, n: int) -> Any:
    array = read_point_array(support.encode(y), support.event_shape, "y")
    if array.shape[-1 - len(support.event_shape)] != n:
        raise ValueError(
            f"X has {n} rows, but y has shape {array.shape}. Its batch axes come before its rows."
        )
    return array


def _copy_to_device(array: Any) -> jax.Array:
    if isinstance(array, jax.Array):
        return array.astype(get_precision().dtype)
    return jax.device_put(copy_array(array, get_precision().dtype))
