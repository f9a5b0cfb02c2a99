"""Converting lists, arrays, columns and data frames to arrays of real numbers."""

import numbers
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import is_traced
from expfam_jax.data import frames
from expfam_jax.data.buffers import is_borrowed
from expfam_jax.data.columns import infer_dtype, is_array_type, read_column, split_mask
from expfam_jax.data.streams import is_stream
from expfam_jax.execution.memory import is_large_file, release_pages, to_jax_dtype

Numbers = jax.Array | np.ndarray

# float64 represents every integer up to this magnitude.
MAX_EXACT_INTEGER = 2**53


def read_numbers(value: Any, name: str) -> Numbers:
    """Convert `value` to an array that keeps its real dtype, with NaN for missing entries.

    A NumPy array is copied unless it is large enough to be borrowed, as `data.buffers` explains.
    """
    if isinstance(value, list | tuple):
        types = set(map(type, jax.tree.leaves(value)))
        if any(map(_may_have_mask, types)):
            value = [read_numbers(entry, name) for entry in value]
        if any(issubclass(kind, jax.core.Tracer) for kind in types):
            value = jnp.asarray(value)
    array = value if isinstance(value, jax.Array) else _convert_to_numpy(value, name)
    if not _is_real(array):
        kind = "text" if array.dtype.kind in "UST" else f"values of type {array.dtype}"
        raise TypeError(f"{name} must hold real numbers, but holds {kind}. Convert it to numbers first.")
    return to_jax_dtype(array if isinstance(array, jax.Array) or is_borrowed(array) else array.copy())


def read_floats(value: Any, name: str) -> Numbers:
    """Convert `value` to the working precision. A number that would underflow keeps its sign."""
    array = read_numbers(value, name)
    if isinstance(array, np.ndarray) and array.dtype == np.float64 and get_precision().dtype != np.float64:
        array = np.where(np.abs(array) < get_precision().tiny, np.sign(array) * get_precision().tiny, array)
    return array.astype(get_precision().dtype)


def read_exact_numbers(value: Any, name: str) -> Numbers:
    """Apply `read_numbers`, and raise `ValueError` for a value that the working precision would round."""
    array = read_numbers(value, name)
    if isinstance(array, jax.Array):
        return array
    if get_precision().dtype == np.float32 and array.dtype != np.float32:
        return _convert_to_float32(array, name)
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8:
        for block in _iterate_blocks(array):
            if (magnitude := max(int(np.max(block)), -int(np.min(block)))) > MAX_EXACT_INTEGER:
                raise ValueError(
                    f"{name} holds an integer of magnitude {magnitude}, which float64 would round. "
                    "Subtract an offset, or convert it to float to accept the rounding."
                )
    return array


def read_design_matrix(value: Any, name: str) -> Numbers:
    """Apply `read_exact_numbers` to a design matrix, and raise `TypeError` for a categorical column."""
    names = frames.get_column_names(value)
    if names is None or not frames.has_numeric_dtypes(value):
        for index, column in enumerate([value] if names is None else frames.get_columns(value)):
            if frames.is_categorical(column):
                subject = name if names is None else f"The column {names[index]!r} of {name}"
                raise TypeError(
                    f"{subject} is categorical, but {name} must hold real numbers. For a coefficient per "
                    "level, use indicator columns or ef.formula.glm. For one slope, convert it to float."
                )
    return read_exact_numbers(value, name)


def read_size(value: Any, name: str, minimum: int) -> int:
    """Return `value` as a Python integer, or raise `ValueError` if it is not one of at least `minimum`."""
    if not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, but is {value!r}.")
    return int(value)


def read_complex_pairs(value: Any, name: str) -> Numbers:
    """Convert real or complex numbers to their real and imaginary parts along a new last axis."""
    xp: Any = jnp if isinstance(value, jax.Array) or is_traced(value) else np
    if isinstance(value, list | tuple) and any(map(_may_have_mask, set(map(type, jax.tree.leaves(value))))):
        return xp.stack([read_complex_pairs(entry, name) for entry in value])
    if np.ma.isMaskedArray(value) and np.iscomplexobj(value):
        value = value.filled(complex(np.nan, np.nan))
    array = xp.asarray(value) if xp.iscomplexobj(value) else read_numbers(value, name)
    return xp.stack([array.real, array.imag], axis=-1)


def _is_real(array: Numbers) -> bool:
    return array.dtype.kind in "fiub" or jnp.issubdtype(array.dtype, jnp.floating)


def _may_have_mask(kind: type) -> bool:
    """Return whether NumPy could lose the missing values of an array of this class that is inside a list."""
    return (
        is_array_type(kind) and kind is not np.ndarray and not issubclass(kind, jax.Array | jax.core.Tracer)
    )


def _iterate_blocks(array: np.ndarray) -> Iterator[Any]:
    """Yield the elements in blocks of bounded size, and release the pages of a mapped file after each."""
    for block in np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], buffersize=2**20):
        yield block
        release_pages(array)


def _convert_to_float32(array: np.ndarray, name: str) -> np.ndarray:
    """Convert values that float32 holds exactly. A large mapped file is only checked."""
    is_deferred = is_large_file(array)
    for block in _iterate_blocks(array):
        with np.errstate(over="ignore", invalid="ignore"):
            is_rounded = (block.astype(np.float32).astype(block.dtype) != block) & (block == block)
        if is_rounded.any():
            raise ValueError(
                f"{name} holds the {array.dtype} value {block[is_rounded][0]}, but JAX is in float32 mode "
                "and would round it. Call ef.enable_x64() first, or pass a float32 array to accept single "
                "precision."
            )
        if is_deferred and block.dtype.kind in "iu":  # JAX would truncate a larger integer to 32 bits.
            is_deferred = max(int(block.max()), -int(block.min())) < 2**31
    return array if is_deferred else array.astype(np.float32)


def _convert_to_numpy(value: Any, name: str) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype != object:
        return value
    if is_stream(value):
        raise TypeError(f"{name} must be an array here. Only fit, summarize and glm read data in chunks.")
    if (names := frames.get_column_names(value)) and not frames.has_numeric_dtypes(value):
        # A library's own conversion would turn dates into day counts, or every entry into an object.
        columns = zip(names, frames.get_columns(value), strict=True)
        arrays = [read_numbers(column, f"The column {label!r} of {name}") for label, column in columns]
        return np.stack(arrays).swapaxes(0, 1)
    values, missing = _split_values_and_mask(value, name)
    if values.dtype == object:
        objects, shape = values.ravel(), values.shape
        values, missing = infer_dtype(objects, np.broadcast_to(missing, shape).ravel())
        values = _convert_objects_to_floats(values, name) if values.dtype == object else values
        values, missing = values.reshape(shape), missing.reshape(shape)
    return np.where(missing, np.float32(np.nan), values) if _is_real(values) and missing.any() else values


def _split_values_and_mask(value: Any, name: str) -> tuple[np.ndarray, Any]:
    if frames.is_categorical(value):
        column = read_column(value, name)
        return column.decode(), column.missing
    try:
        return split_mask(value)
    except ValueError as error:
        raise ValueError(
            f"{name} has rows of different lengths. For data sets, join them and give groups, "
            "or pad them with weight 0. For chunks of one data set, pass ef.Chunks(chunks)."
        ) from error


def _convert_objects_to_floats(objects: np.ndarray, name: str) -> np.ndarray:
    for entry in objects:
        if not isinstance(entry, numbers.Real | Decimal | np.bool_):
            raise TypeError(
                f"{name} must hold real numbers, but holds {entry!r:.60} of type {type(entry).__name__}."
            )
    return objects.astype(float)
