"""The columns that a formula uses, as pandas Series of floats, booleans, dates, categories or text."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from expfam_jax.data import frames
from expfam_jax.data.alignment import require_same_index
from expfam_jax.data.arrays import MAX_EXACT_INTEGER
from expfam_jax.data.columns import read_column


@dataclasses.dataclass(frozen=True)
class Rows:
    """A subset of the rows of the user's table."""

    frame: pd.DataFrame
    """The columns, indexed by the rows' positions in that table."""
    row_count: int
    """The number of rows in the user's table."""
    index: pd.Index | None
    """The pandas index of the user's table, if it has one."""

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def positions(self) -> np.ndarray:
        """The position of each row in the user's table."""
        return self.frame.index.to_numpy()

    @property
    def labels(self) -> pd.Index:
        """The pandas label of each row, or its position if the table has no index."""
        return self.frame.index if self.index is None else self.index[self.positions]

    def replace_columns(self, columns: Mapping[str, pd.Series]) -> Self:
        """Return the same rows with other columns."""
        return dataclasses.replace(self, frame=pd.DataFrame(columns, index=self.frame.index, copy=False))

    def require_same_index(self, **arguments: Any) -> None:
        """Raise `ValueError` if a pandas object in `arguments` has another index than the user's table."""
        require_same_index(table=None if self.index is None else pd.DataFrame(index=self.index), **arguments)

    def select_rows(self, positions: np.ndarray) -> Self:
        """Select rows by their positions in the user's table."""
        return dataclasses.replace(self, frame=self.frame.loc[positions])

    def describe_row(self, position: int) -> str:
        """Name a row by its position, and by its label if that differs."""
        label = position if self.index is None else self.index[position : position + 1].tolist()[0]
        is_default = isinstance(label, int) and label == position
        return f"row {position}" + f" (labelled {label!r})" * (not is_default)

    def describe_missing(self, name: str, positions: np.ndarray) -> str:
        """Describe the missing values of a column or a term."""
        return (
            f"{name!r} is missing in {len(positions):,} of {self.row_count:,} rows, "
            f"first in {self.describe_row(int(positions[0]))}"
        )

    def require_numbers(self, column: pd.Series, advice: str = "") -> None:
        """Raise `TypeError` if `column` holds text, categories or dates."""
        if is_datetime(column):
            raise TypeError(
                f"The column {column.name!r} holds times. Use a number made from it{advice}, such as a "
                "count of days."
            )
        if is_text(column):
            position = pd.to_numeric(column.astype(object), errors="coerce").isna().idxmax()
            raise TypeError(
                f"The column {column.name!r} holds text where numbers belong: {column[position]!r} in "
                f"{self.describe_row(int(position))}. Convert it to numbers{advice}."
            )

    def get_numbers(self, name: str) -> np.ndarray:
        """Return the column `name` as floats."""
        self.require_numbers(self.frame[name])
        return self.frame[name].to_numpy(float)


def get_column_names(table: Any) -> list[str]:
    """Return the column names of a data frame, or the keys of a dict, as strings."""
    return [str(name) for name in _get_keys(table)]


def read_rows(
    table: Any, names: Iterable[str], arguments: Mapping[str, Any], variables: Mapping[str, Any]
) -> Rows:
    """Read the columns `names` of `table`, and the values that accompany its rows.

    Args:
        table: a data frame or a dict of columns.
        names: the columns to read. Those that `table` lacks are taken from `variables`.
        arguments: vectors such as weights, which become columns. Their indexes must equal the table's.
        variables: entries of `context`. A Series is aligned with the table's index.
    """
    keys, column_names = _get_keys(table), get_column_names(table)
    names, columns = list(dict.fromkeys(names)), {}
    for name in names:
        if (count := column_names.count(name)) == 1:
            columns[name] = table[keys[column_names.index(name)]]
        elif count or name not in variables:
            problem = f"has {count} columns called" if count else "has no column"
            raise ValueError(f"The table {problem} {name!r}. Its columns are {column_names}.")
    length_sources = columns or (
        {column_names[0]: table[keys[0]]} if isinstance(table, Mapping) and keys else {}
    )
    indexed = {"table": table} | {f"the column {name!r}": column for name, column in length_sources.items()}
    require_same_index(**indexed | dict(arguments))
    series = {name: read_series(column, f"The column {name!r}") for name, column in length_sources.items()}
    lengths = {name: len(column) for name, column in series.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns have different lengths: {lengths}.")
    row_count = next(iter(lengths.values()), len(table))
    labels = _find_index([*indexed.values(), *arguments.values()])
    series = {name: series[name] for name in columns}
    variables = {name: variables[name] for name in names if name not in columns}
    if labels is None:
        require_same_index(**{f"context[{name!r}]": value for name, value in variables.items()})
    for name, value in [*arguments.items(), *variables.items()]:
        description = name if name in arguments else f"context[{name!r}]"
        series[name] = read_series(_align_series(value, labels, description), description)
        if len(series[name]) != row_count:
            raise ValueError(
                f"The table has {row_count:,} rows, and {description} must have a number for each, "
                f"but has {len(series[name]):,}."
            )
    return Rows(pd.DataFrame(series, index=pd.RangeIndex(row_count), copy=False), row_count, labels)


def has_value_per_row(value: Any, table: Any) -> bool:
    """Return whether an entry of `context` is a vector with one value for each row of `table`."""
    shape = getattr(value, "shape", None)
    is_vector = isinstance(value, list | tuple | range) or (isinstance(shape, tuple) and len(shape) == 1)
    if not (is_vector or (frames.get_library(value) == "pyarrow" and hasattr(value, "null_count"))):
        return False
    parts = list(table.values()) if isinstance(table, Mapping) else [table]
    labels, index = _find_index(parts), frames.get_index(value)
    if labels is not None and index is not None and len(index) > len(labels):
        return bool(labels.isin(index).all())
    return bool(parts) and len(value) == len(parts[0])


def read_series(value: Any, name: str) -> pd.Series:
    """Read one column, indexed by position. Booleans and long integers are objects if some are missing."""
    kind, values, missing, categories = read_column(value, name)
    if kind == "category":
        return pd.Series(pd.Categorical.from_codes(values, pd.Index(categories, tupleize_cols=False)))
    if kind == "datetime":
        return _restore_time_zone(pd.Series(values).mask(missing), value, missing)
    # As floats, long identifiers would merge. As integers, a power would overflow silently.
    is_long = kind == "number" and values.dtype.kind in "iuO" and _has_long_integer(values[~missing])
    if kind == "number" and not is_long:
        return pd.Series(np.where(missing, np.nan, values.astype(float, copy=False)))
    if kind == "text" or missing.any():
        return pd.Series(np.where(missing, np.array(None), values.astype(object)), dtype=object)
    return pd.Series(values, copy=True)


def drop_missing(rows: Rows, allow_drop: bool) -> Rows:
    """Return the rows with no missing value, or raise `ValueError` unless `allow_drop`."""
    if not len(rows):
        raise ValueError("The table has no rows.")
    missing = {name: rows.positions[column.isna().to_numpy()] for name, column in rows.frame.items()}
    problems = [
        rows.describe_missing(name, positions) for name, positions in missing.items() if len(positions)
    ]
    return exclude_rows(rows, list(missing.values()), problems, allow_drop)


def exclude_rows(rows: Rows, positions: list[np.ndarray], problems: list[str], allow_drop: bool) -> Rows:
    """Return `rows` without those at `positions`, whose missing values `problems` describes."""
    if problems:
        if not allow_drop:
            raise ValueError(f'{"; ".join(problems)}. Fill in those values, or fit with missing="drop".')
        rows = rows.select_rows(np.setdiff1d(rows.positions, np.concatenate(positions)))
        if not len(rows):
            raise ValueError(f"No complete rows are left: {'; '.join(problems)}.")
    return rows.replace_columns({name: restore_dtype(column) for name, column in rows.frame.items()})


def restore_dtype(column: pd.Series) -> pd.Series:
    """Infer the dtype of a column with no missing value, and remove its unused categories."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    is_text_column = column.dtype == object and isinstance(column.iloc[0], str)
    inferred = column if is_text_column else column.infer_objects()
    return inferred if inferred.dtype.kind in "biu" else column


def is_text(column: pd.Series) -> bool:
    """Return whether `column` holds text or categories."""
    return column.dtype == object or isinstance(column.dtype, pd.CategoricalDtype)


def is_datetime(column: pd.Series) -> bool:
    """Return whether `column` holds dates or durations."""
    return column.dtype.kind in "Mm"


def is_numeric_text(column: pd.Series) -> bool:
    """Return whether most distinct values are numbers written as text, perhaps with units or separators."""
    if column.dtype != object:
        return False
    values = pd.Series(column.unique()).astype(str)
    return bool(values.str.fullmatch(r"\s*[-+]?[$€£]?\s?[\d.,' ]*\d([eE][-+]?\d+)?\s?[%€]?\s*").mean() > 0.5)


def _get_keys(table: Any) -> list[Any]:
    is_eager = frames.get_library(table) != "polars" or hasattr(table, "shape")
    keys = list(table) if isinstance(table, Mapping) else frames.get_column_names(table) if is_eager else None
    if keys is None:
        kind = type(table).__name__
        raise TypeError(
            f"table must be a pandas or polars DataFrame, or a dict of columns, but has type {kind}."
        )
    return keys


def _find_index(values: Iterable[Any]) -> pd.Index | None:
    return next((index for index in map(frames.get_index, values) if index is not None), None)


def _align_series(value: Any, labels: pd.Index | None, name: str) -> Any:
    """Reorder a Series by label, as arithmetic between pandas columns would."""
    index = frames.get_index(value)
    if labels is None or index is None or index.equals(labels):
        return value
    if index.is_unique and labels.is_unique and labels.isin(index).all():
        return value.loc[labels]
    require_same_index(**{"table": pd.DataFrame(index=labels), name: value})
    return value


def _has_long_integer(integers: np.ndarray) -> bool:
    return max(int(integers.max(initial=0)), -int(integers.min(initial=0))) > MAX_EXACT_INTEGER


def _restore_time_zone(times: pd.Series, column: Any, missing: np.ndarray) -> pd.Series:
    """Convert UTC `times` to the time zone of `column`, so that `t.dt.hour` is the local hour."""
    entry = next(itertools.compress(column, ~missing), None)
    zone = getattr(entry.as_py() if hasattr(entry, "as_py") else entry, "tzinfo", None)  # type: ignore[union-attr]
    return times if zone is None else times.dt.tz_localize("UTC").dt.tz_convert(zone)
