"""Duck typing of pandas, polars and pyarrow containers. None of those libraries is imported."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_TABLE_LIBRARIES = frozenset({"pandas", "polars", "pyarrow"})


def get_library(value: Any) -> str | None:
    """Return "pandas", "polars" or "pyarrow" if `value` is an instance of one of that library's classes."""
    packages = (base.__module__.partition(".")[0] for base in type(value).__mro__)
    return next((package for package in packages if package in _TABLE_LIBRARIES), None)


def get_column_names(value: Any) -> list[Any] | None:
    """Return the column names of a data frame or an Arrow table, or None if `value` is neither."""
    if len(getattr(value, "shape", ())) != 2:  # A Series has an attribute for each of its labels.
        return None
    names = getattr(value, "column_names" if get_library(value) == "pyarrow" else "columns", None)
    return None if names is None else list(names)


def is_data_frame(value: Any) -> bool:
    """Return whether `value` is a data frame or an Arrow table."""
    return get_column_names(value) is not None


def get_columns(frame: Any) -> list[Any]:
    """Return the columns of a data frame by position, so that duplicate names are kept apart."""
    library = get_library(frame)
    if library == "pandas":
        return [column for _, column in frame.items()]
    return list(frame.columns) if library == "pyarrow" else [frame[name] for name in frame.columns]


def has_numeric_dtypes(frame: Any) -> bool:
    """Return whether `frame` is a pandas DataFrame whose columns all have NumPy integer or float dtypes."""
    return get_library(frame) == "pandas" and all(
        isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in frame.dtypes
    )


def select_columns(frame: Any, names: list[Any]) -> Any:
    """Return a data frame with the columns `names`, in that order."""
    return frame.select(names) if get_library(frame) == "pyarrow" else frame[names]


def get_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of any container. That of a nested list is read from its first entries."""
    if isinstance(value, list | tuple):
        return (len(value), *get_shape(value[0])) if value else (0,)
    is_sized = hasattr(value, "__array__") or isinstance(value, range)
    return tuple(np.shape(value) if is_sized else getattr(value, "shape", ()))


def get_index(value: Any) -> Any:
    """Return the row index of a pandas Series or DataFrame, or None for any other value."""
    index = getattr(value, "index", None)
    return index if hasattr(index, "equals") else None


def get_named_entries(value: Any) -> list[tuple[Any, Any]] | None:
    """Return the (name, entry) pairs of a dict, a Series or a data frame's columns; otherwise None."""
    if (names := get_column_names(value)) is not None:
        return list(zip(names, get_columns(value), strict=True))
    return list(value.items()) if isinstance(value, Mapping) or get_index(value) is not None else None


def is_missing_value(entry: Any) -> bool:
    """Return whether a scalar is None, NaN, NaT, `pandas.NA` or `numpy.ma.masked`."""
    if entry is None or entry is np.ma.masked or type(entry).__name__ == "NAType":
        return True
    return (entry != entry) is True or (isinstance(entry, np.generic) and bool(entry != entry))


def is_categorical(column: Any) -> bool:
    """Return whether `column` is a pandas or polars Categorical, a polars Enum or an Arrow dictionary."""
    dtype = getattr(column, "type" if get_library(column) == "pyarrow" else "dtype", None)
    kind = type(getattr(dtype, "pyarrow_dtype", dtype)).__name__
    return kind in ("CategoricalDtype", "Enum", "Categorical", "DictionaryType")


def split_categorical(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes of a categorical column, with -1 for a missing value, and its categories in order."""
    library = get_library(column)
    if library == "polars":
        # A polars Categorical has no declared order, and its physical codes depend on other columns.
        is_enum = type(column.dtype).__name__ == "Enum"
        levels = list(column.dtype.categories) if is_enum else sorted(column.drop_nulls().unique())
        codes = column.cast(str).replace_strict(levels, range(len(levels)), default=-1)
        return codes.to_numpy().astype(np.int64), np.array(levels, object)
    if library == "pandas" and not hasattr(column.dtype, "pyarrow_dtype"):
        array = getattr(column, "array", column)
        return np.asarray(array.codes, np.int64), to_numpy(array.categories)[0]
    array = _to_arrow(column)
    if hasattr(array, "chunks"):  # Each chunk may have its own dictionary.
        array = array.unify_dictionaries().combine_chunks()
    categories, is_null = to_numpy(array.dictionary)
    codes = array.indices.cast("int64").fill_null(-1).to_numpy()
    renumbered = np.append(np.where(is_null, -1, np.cumsum(~is_null) - 1), -1)
    return renumbered[codes], categories[~is_null]


def to_numpy(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of a library's non-categorical column, and the mask of its missing values.

    Integers, booleans and dates keep their dtype even if some are missing. Masked values are arbitrary.
    """
    library = get_library(column)
    if library == "pandas" and hasattr(column.dtype, "pyarrow_dtype"):
        return to_numpy(_to_arrow(column))
    if library == "pandas":
        missing = np.asarray(column.isna())
        present = np.asarray(column[~missing] if missing.any() else column)
    elif library == "polars":
        missing, present = column.is_null().to_numpy(), column.drop_nulls().to_numpy()
    else:
        missing, present = np.asarray(column.is_null()), np.asarray(column.drop_null())
    values = present
    if missing.any():
        values = np.zeros((len(missing), *present.shape[1:]), present.dtype)
        values[~missing] = present
    # A polars Array column has one null flag for each row of values.
    return values, np.broadcast_to(missing.reshape(-1, *[1] * (values.ndim - 1)), values.shape)


def to_frame_column(values: np.ndarray, library: str) -> Any:
    """Convert a NumPy vector to a column that the `DataFrame` constructor of `library` accepts."""
    if library == "polars" and values.dtype.kind in "Mm":
        is_supported = values.dtype == "M8[D]" or np.datetime_data(values.dtype)[0] in ("ms", "us", "ns")
        return values if is_supported else values.astype(f"{values.dtype.kind}8[us]")
    if values.dtype != object:
        return values
    entries = values.tolist()
    if library == "polars" and any(
        isinstance(row, tuple) and len(set(map(type, row))) > 1 for row in entries
    ):
        # A polars List has one dtype, so tuples of several types become a Struct.
        return [{f"field_{index}": entry for index, entry in enumerate(row)} for row in entries]
    return entries


def _to_arrow(column: Any) -> Any:
    return getattr(column, "array", column).__arrow_array__() if get_library(column) == "pandas" else column
