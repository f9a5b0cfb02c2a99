"""Converting a table to the arrays of a regression, in the fit and in `predict`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from expfam_jax import named
from expfam_jax.family import Family
from expfam_jax.formula import parsing, tables
from expfam_jax.formula.design import Design, encode_levels, require_finite
from expfam_jax.formula.factors import Factor, Values
from expfam_jax.formula.tables import Rows
from expfam_jax.regression.glm import MAX_PARAM_COUNT


class EncodedTable(NamedTuple):
    """The rows that have no missing value, as arrays."""

    rows: Rows
    X: np.ndarray
    offset: np.ndarray | None
    """The sum of the formula's offsets and the offset column."""


class TableEncoder:
    """A formula with its fitted state: levels, knots, centers and the dtypes of the columns."""

    def __init__(
        self,
        formula: str,
        table: Any,
        arguments: Mapping[str, Any],
        context: Mapping[str, Any],
        allow_drop: bool,
    ) -> None:
        """Parse `formula`. `arguments` are the row-wise arguments of `glm`, which may name columns."""
        self.formula, self.allow_drop = formula, allow_drop
        self.offset_column = arguments["offset"] if isinstance(arguments["offset"], str) else None
        self.needs_offset = arguments["offset"] is not None and self.offset_column is None
        self.dropped_rows = np.zeros(0, int)
        self.response_levels: list[Any] | None = None
        names = tables.get_column_names(table)
        reserved = [value for value in arguments.values() if isinstance(value, str)]
        left, right = parsing.parse_formula(formula, names, [name for name in names if name not in reserved])
        self._row_variables = [
            name
            for name, value in context.items()
            if name not in names and tables.has_value_per_row(value, table)
        ]
        parts = [part for term in left.terms + right.terms for part in term.factors] + right.offsets
        self._factors = {
            part.expr: Factor(part, names, context, self._row_variables)
            for part in parts
            if not parsing.is_literal(part)
        }
        self.response, self.design = Design(left.terms, self._factors), Design(right.terms, self._factors)
        self._offsets = [part.expr for part in right.offsets]
        self._dtypes: dict[str, Any] = {}

    def fit(
        self, family: Family, table: Any, arguments: Mapping[str, Any], context: Mapping[str, Any]
    ) -> tuple[EncodedTable, np.ndarray]:
        """Compute the state, and return the design and the response."""
        vectors = {format_argument_name(name): value for name, value in arguments.items() if np.ndim(value)}
        names = [name for factor in self._factors.values() for name in factor.expression.columns]
        names += [value for value in arguments.values() if isinstance(value, str)]
        rows = tables.read_rows(table, names, vectors, {name: context[name] for name in self._row_variables})
        rows = tables.drop_missing(rows, self.allow_drop)
        self._dtypes = dict(rows.frame.dtypes)
        values = {source: factor.fit(rows) for source, factor in self._factors.items()}
        complete_rows, complete_values = self._drop_missing_values(rows, values)
        if len(complete_rows) < len(rows):  # Centers and knots must come from the fitted rows.
            complete_values |= {
                source: factor.fit(complete_rows)
                for source, factor in self._factors.items()
                if factor.is_row_wise and not len(values[source].find_missing())
            }
        rows, values = self._drop_missing_values(complete_rows, complete_values)
        self.dropped_rows = np.setdiff1d(np.arange(rows.row_count), rows.positions, assume_unique=True)
        y = self._build_response(family, rows, values)
        self.design.require_size(values, len(rows), MAX_PARAM_COUNT)
        encoded = self._build_design(rows, values)
        counts = Counter(["intercept"] * self.design.has_intercept + self.design.column_names)
        if duplicates := [name for name, count in counts.items() if count > 1]:
            raise ValueError(
                f"The formula gives {counts[duplicates[0]]} coefficients called {duplicates[0]!r}, so params "
                "would be ambiguous. Rename that column of the table."
            )
        return encoded, y

    def transform(self, table: Any) -> EncodedTable:
        """Return the design of a new table."""
        factors = {source: self._factors[source] for source in [*self.design.factors, *self._offsets]}
        names = [name for factor in factors.values() for name in factor.expression.columns]
        for name in set(names) & set(self._row_variables) - set(tables.get_column_names(table)):
            raise ValueError(
                f"context[{name!r}] had a value for each row of the fit, "
                f"so the new table needs a column {name!r}."
            )
        names += [] if self.offset_column is None else [self.offset_column]
        rows = tables.drop_missing(tables.read_rows(table, names, {}, {}), self.allow_drop)
        rows = rows.replace_columns(
            {name: _match_dtype(rows, name, self._dtypes[name]) for name in rows.frame}
        )
        values = {source: factor.transform(rows) for source, factor in factors.items()}
        return self._build_design(*self._drop_missing_values(rows, values))

    def _drop_missing_values(self, rows: Rows, values: dict[str, Values]) -> tuple[Rows, dict[str, Values]]:
        """Treat a missing value that a factor has computed like one in a column."""
        missing = {source: value.find_missing() for source, value in values.items()}
        problems = [
            self._factors[source].describe_missing(rows, values[source])
            for source, positions in missing.items()
            if len(positions)
        ]
        if not problems:
            return rows, values
        rows = tables.exclude_rows(rows, list(missing.values()), problems, self.allow_drop)
        return rows, {source: value.select_rows(rows.positions) for source, value in values.items()}

    def _build_design(self, rows: Rows, values: Mapping[str, Values]) -> EncodedTable:
        offsets = [] if self.offset_column is None else [rows.get_numbers(self.offset_column)]
        for source in self._offsets:
            name, frame = self._factors[source].name, values[source].frame
            if frame.shape[1] != 1:
                raise ValueError(f"{name} must be one column, but has {frame.shape[1]}.")
            rows.require_numbers(tables.restore_dtype(values[source].get_column()))
            require_finite(matrix := frame.to_numpy(float), [name], rows)
            offsets.append(matrix[:, 0])
        return EncodedTable(
            rows, self.design.build_matrix(values, rows), np.sum(offsets, axis=0) if offsets else None
        )

    def _build_response(self, family: Family, rows: Rows, values: Mapping[str, Values]) -> np.ndarray:
        """Return y. One column of labels becomes codes if `family` has classes."""
        class_count = 2 if isinstance(family, named.Bernoulli) else getattr(family, "categories", None)
        for source, factor in self.response.factors.items():
            column = tables.restore_dtype(values[source].get_column())
            if class_count and len(self.response.factors) == 1 and tables.is_text(column):
                labels = pd.Categorical(column)
                self.response_levels = labels.categories.tolist()
                if len(labels.categories) != class_count:
                    raise ValueError(
                        f"{family!r} has {class_count} classes, but {factor.name!r} has "
                        f"{len(labels.categories):,}: {self.response_levels[:20]}."
                    )
                return labels.codes.astype(float)
            if factor.is_lookup:
                rows.require_numbers(column)
        self.response.require_size(values, len(rows), MAX_PARAM_COUNT)
        y, event_shape = self.response.build_matrix(values, rows), family.support.event_shape
        if y.shape[1:] != (event_shape or (1,)) or self.response.has_intercept:
            raise ValueError(
                f"The left side of formula gives the columns {self.response.column_names}, but a point of "
                f"{family!r} has shape {event_shape}."
            )
        return y if event_shape else y[:, 0]


def format_argument_name(name: str) -> str:
    """Return the name of the column that holds the vector passed as the argument `name`."""
    return f"the argument {name}"


def _match_dtype(rows: Rows, name: str, dtype: Any) -> pd.Series:
    """Return a column of a new table in the dtype that it had in the fit, or raise `TypeError`."""
    column = rows.frame[name]
    if isinstance(dtype, pd.CategoricalDtype):  # Keep the fit's codes. A new level is reported later.
        levels = list(dict.fromkeys([*dtype.categories.tolist(), *column.unique().tolist()]))
        return pd.Series(encode_levels(column, levels, name), column.index)
    if dtype.kind == "O":
        return column.astype(object)
    if dtype.kind in "Mm":
        if column.dtype.kind != dtype.kind:
            raise TypeError(
                f"The column {name!r} had dtype {dtype} in the fit, but has dtype {column.dtype}."
            )
        has_time_zones = all(isinstance(kind, pd.DatetimeTZDtype) for kind in (dtype, column.dtype))
        return column.dt.tz_convert(dtype.tz) if has_time_zones else column
    rows.require_numbers(column)
    if dtype.kind == "b" and column.isin([0, 1]).all():
        return column.astype(bool)
    return column.astype(float) if column.dtype.kind == "b" and dtype.kind != "b" else column
