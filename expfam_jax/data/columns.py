"""Reading one column of any library as numbers, booleans, dates, categories or text."""

import datetime
import numbers
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import numpy as np

from expfam_jax.data import frames

ColumnKind = Literal["number", "boolean", "datetime", "category", "text"]

_DATES, _DURATIONS = datetime.date | np.datetime64, datetime.timedelta | np.timedelta64
_KIND_BY_DTYPE: dict[str, ColumnKind] = {
    **dict.fromkeys("iuf", "number"),
    **dict.fromkeys("Mm", "datetime"),
    "b": "boolean",
}


class Column(NamedTuple):
    """One column in NumPy arrays, which may share memory with the caller's."""

    kind: ColumnKind
    """Dates and durations are "datetime". Strings and all other objects are "text"."""
    values: np.ndarray
    """Integers (exact) or floats; booleans; `datetime64` or `timedelta64`; category codes; or objects.

    Where `missing` is true they are arbitrary, except that a category code is -1.
    """
    missing: np.ndarray
    """True for a null, a masked entry, None, NaN or NaT."""
    categories: np.ndarray | None = None
    """For the kind "category": the declared levels in their declared order, unused ones included."""

    def decode(self) -> np.ndarray:
        """Return `values`, with category codes replaced by their categories."""
        if self.categories is None:
            return self.values
        return self.categories[self.values] if len(self.categories) else np.full(len(self.values), None)


def read_column(value: Any, name: str) -> Column:
    """Read a list, an array, a masked array, or a pandas, polars or Arrow column.

    Args:
        value: a vector, an array of shape `(n, 1)`, or a data frame with one column.
        name: the name of `value` in error messages.

    Raises:
        ValueError: if `value` has another shape.
    """
    values, missing, categories = extract_column(value, name)
    if categories is not None:
        return Column("category", values, missing, categories)
    if values.dtype == object:
        values, missing = infer_dtype(values, missing)
    if values.dtype.kind in "fMm":
        missing = missing | np.isnan(values)
    is_number = values.dtype.name == "bfloat16" or (
        values.dtype == object and all(isinstance(entry, numbers.Integral) for entry in values[~missing])
    )
    return Column("number" if is_number else _KIND_BY_DTYPE.get(values.dtype.kind, "text"), values, missing)


def extract_column(value: Any, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the values or category codes of a column, its container's mask, and any categories.

    Objects are not inspected. A list gives int64 or objects: NumPy's inference would turn `[1, "a"]` into
    text, and round `[2**63 + 1, 5]` to floats.
    """
    if frames.is_data_frame(value) and len(columns := frames.get_columns(value)) == 1:
        value = columns[0]
    if frames.is_categorical(value):
        codes, categories = frames.split_categorical(value)
        return codes, codes < 0, categories
    if isinstance(value, list | tuple | range):
        types = set(map(type, value))
        if any(kind is list or is_array_type(kind) for kind in types - {type(np.ma.masked)}):
            value = np.ma.stack([np.ma.asarray(row, object) for row in value])
        else:
            is_int64 = types == {int} and max(map(abs, value)) < 2**63
            value = np.fromiter(value, np.int64 if is_int64 else object, len(value))
    values, missing = split_mask(value)
    if values.ndim != 1 and values.shape[1:] != (1,):
        raise ValueError(f"{name} must be one column, but has shape {values.shape}.")
    return values.reshape(-1), np.broadcast_to(missing, values.shape).reshape(-1), None


def is_array_type(kind: type) -> bool:
    """Return whether `kind` is an array class of any library, as opposed to a scalar type."""
    return hasattr(kind, "__array__") and not issubclass(kind, np.generic)


def split_mask(value: Any) -> tuple[np.ndarray, np.ndarray | np.bool_]:
    """Return `value` as an array, and the mask or null bitmap of its container. False stands for no mask."""
    if isinstance(value, np.ma.MaskedArray):
        return np.asarray(value), np.ma.getmask(value)
    has_numpy_dtype = isinstance(getattr(value, "dtype", None), np.dtype)
    if has_numpy_dtype or not frames.get_library(value) or frames.is_data_frame(value):
        return np.asarray(value), np.False_
    return frames.to_numpy(value) if is_array_type(type(value)) else (np.asarray(value), np.False_)


def infer_dtype(objects: np.ndarray, missing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert a vector of objects of one kind to a NumPy dtype, and add the missing ones to the mask."""
    types = set(map(type, objects))
    if not _has_only_types(types, str | int):
        missing = missing | np.fromiter(map(frames.is_missing_value, objects), bool, len(objects))
    if not missing.any():
        return _convert_objects(objects, types), missing
    present = objects[~missing]
    converted = _convert_objects(present, set(map(type, present)))
    values = np.zeros(len(objects), converted.dtype)
    values[~missing] = converted
    return values, missing


def _convert_objects(objects: np.ndarray, types: set[type]) -> np.ndarray:
    if not types:
        return objects.astype(float)
    if _has_only_types(types, bool | np.bool_):
        return objects.astype(bool)
    if _has_only_types(types, _DURATIONS) or _has_only_types(types, _DATES):
        return np.array([to_numpy_time(entry) for entry in objects])
    if _has_only_types(types, numbers.Integral | np.bool_):
        minimum, maximum = int(min(objects)), int(max(objects))
        for dtype in np.int64, np.uint64:
            if np.iinfo(dtype).min <= minimum and maximum <= np.iinfo(dtype).max:
                return objects.astype(dtype)
        return objects
    return objects.astype(float) if _has_only_types(types, numbers.Real | Decimal | np.bool_) else objects


def to_numpy_time(entry: Any) -> Any:
    """Convert a date, a time stamp or a duration to NumPy's type, in UTC. Return other values unchanged."""
    if not isinstance(entry, _DATES | _DURATIONS):
        return entry
    if hasattr(entry, "to_numpy"):  # A pandas time stamp has nanoseconds.
        return entry.to_numpy()
    if isinstance(entry, datetime.datetime) and entry.tzinfo is not None:
        entry = entry.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(entry) if isinstance(entry, _DATES) else np.timedelta64(entry)


def _has_only_types(types: set[type], expected: Any) -> bool:
    return all(issubclass(kind, expected) for kind in types)
