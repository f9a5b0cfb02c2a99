"""One factor of a formula: its values in the fit, and the check that `predict` reproduces them."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.materializers.types.factor_values import FactorValuesMetadata
from formulaic.parser import types
from formulaic.utils.cast import as_columns

from expfam_jax.formula import parsing, tables
from expfam_jax.formula.expressions import Expression
from expfam_jax.formula.tables import Rows

# The number of rows on which a factor is evaluated again, besides those with the extreme values.
_SAMPLE_ROW_COUNT = 64
# A matrix product may round differently for another number of rows. It is relative to the largest value.
_REPRODUCTION_TOLERANCE = 1e-9


class Values(NamedTuple):
    """The values of a factor, before categories are encoded."""

    frame: pd.DataFrame
    """The values, indexed by the positions of their rows."""
    is_matrix: bool
    """True if the columns have names of their own, as those of a spline do."""
    metadata: FactorValuesMetadata

    @property
    def is_categorical(self) -> bool:
        """True for text, categories and the result of `C`."""
        is_declared = self.metadata.kind is types.Factor.Kind.CATEGORICAL
        return not self.is_matrix and (is_declared or tables.is_text(self.get_column()))

    def get_column(self) -> pd.Series:
        """Return the first column."""
        return self.frame.iloc[:, 0]

    def find_missing(self) -> np.ndarray:
        """Return the positions of the rows that have a missing value."""
        return self.frame.index.to_numpy()[self.frame.isna().any(axis=1).to_numpy()]

    def select_rows(self, positions: np.ndarray) -> "Values":
        """Select rows by their positions in the user's table."""
        return self._replace(frame=self.frame.loc[positions])


class Factor:
    """A column or a Python expression, with its fitted state."""

    def __init__(
        self,
        factor: types.Factor,
        column_names: Collection[str],
        context: Mapping[str, Any],
        row_variables: Collection[str],
    ) -> None:
        self.name, self.is_lookup = parsing.get_factor_name(factor), parsing.is_lookup(factor)
        self.expression = Expression(parsing.parse_factor(factor), column_names, context, row_variables)
        self.is_row_wise = True
        """False if the value in a row depends on other rows in a way that the fit could not record."""
        self._reference: tuple[Rows, Values] | None = None

    def fit(self, rows: Rows) -> Values:
        """Compute the state from `rows`, return their values, and test if other rows can be evaluated."""
        if self.is_lookup:
            return self._evaluate(rows)
        with contextlib.suppress(TypeError, ValueError):  # An error is raised again below.
            values = self._evaluate(rows, is_fit=True)
            samples = self._select_samples(rows)
            if all(_are_equal(self._evaluate(sample), values) for sample in samples):
                if any(map(callable, self.expression.context.values())):
                    reference = values.select_rows(np.unique(samples[0].positions))
                    self._reference = samples[0], reference._replace(metadata=FactorValuesMetadata())
                return values
        # The code may also reach pandas objects other than the columns, which align with the user's labels.
        self.is_row_wise = False
        values = self._evaluate(rows, is_fit=True, labels=rows.labels)
        if len(rows) < rows.row_count:
            self._require_order_independence(rows, values)
        return values

    def transform(self, rows: Rows) -> Values:
        """Return the values of new `rows`, with the fitted state."""
        if not self.is_row_wise:
            raise ValueError(
                f"The term {self.name} cannot be evaluated on a new table: its value in a row depends on the "
                "other rows, so it would differ from the fit's. Compute it as a column of both tables, or "
                "call predict() with no table for the fitted rows."
            )
        if self._reference is not None and not _are_equal(
            self._evaluate(self._reference[0]), self._reference[1]
        ):
            raise ValueError(
                f"The term {self.name} no longer gives the values that it gave in the fit: a function in "
                "context depends on state that has changed. Fit again."
            )
        return self._evaluate(rows)

    def describe_missing(self, rows: Rows, values: Values) -> str:
        """Describe the missing values that the factor has computed."""
        positions = values.find_missing()
        if values.is_categorical:
            return rows.describe_missing(self.name, positions)
        return (
            f"{self.name} is nan in {rows.describe_row(int(positions[0]))}, and is missing in "
            f"{len(positions):,} of {rows.row_count:,} rows"
        )

    def _evaluate(self, rows: Rows, is_fit: bool = False, labels: pd.Index | None = None) -> Values:
        if self.is_lookup:
            return Values(rows.frame[self.expression.columns], False, FactorValuesMetadata())
        try:
            result = self.expression.evaluate(rows.frame, is_fit=is_fit, labels=labels)
        except Exception as error:
            is_type_error = isinstance(error, TypeError) or "could not convert string" in str(error)
            for name in self.expression.columns if is_type_error else ():
                rows.require_numbers(rows.frame[name])
            advice = " For a power, write **." * ("^" in self.name)
            reason = f"{type(error).__name__}: {parsing.decode_names(str(error)).rstrip('.')}"
            raise ValueError(f"The term {self.name} cannot be evaluated ({reason}).{advice}") from error
        metadata = FactorValues(result).__formulaic_metadata__
        columns = as_columns(result)
        columns = columns.__wrapped__ if isinstance(columns, FactorValues) else columns
        is_matrix = isinstance(columns, dict)
        series = {
            key: tables.read_series(column, f"The term {self.name}")
            for key, column in (columns if is_matrix else {self.name: columns}).items()
            if not (is_matrix and str(key).startswith("__"))  # formulaic stores metadata there.
        }
        for column in series.values():
            if len(column) != len(rows):
                raise ValueError(f"The term {self.name} has {len(column):,} values for {len(rows):,} rows.")
        frame = pd.DataFrame(series, index=pd.RangeIndex(len(rows)), copy=False)
        return Values(frame.set_axis(rows.frame.index), is_matrix, metadata)

    def _select_samples(self, rows: Rows) -> list[Rows]:
        """Return subsets of `rows` whose order, size, range and moments differ from those of all rows."""
        columns = [rows.frame[name] for name in self.expression.columns]
        ordered = [column for column in columns if not tables.is_text(column)]
        extremes = [index for column in ordered for index in (column.argmin(), column.argmax())]
        count = min(_SAMPLE_ROW_COUNT, (len(rows) + 1) // 2)
        shuffled = np.random.default_rng(0).choice(len(rows), count, replace=False).tolist()
        subsets = [shuffled + extremes, *([index] * 2 for index in dict.fromkeys([*shuffled[:2], *extremes]))]
        used_columns = Rows(rows.frame[self.expression.columns], rows.row_count, None)
        return [used_columns.select_rows(rows.positions[subset]) for subset in subsets]

    def _require_order_independence(self, rows: Rows, values: Values) -> None:
        """Raise `ValueError` for a lag or a running sum, which would skip the dropped rows."""
        shuffled = rows.select_rows(np.random.default_rng(0).permutation(rows.positions))
        if not _are_equal(self._evaluate(shuffled), values):
            raise ValueError(
                f"The term {self.name} depends on the order of the rows, and {rows.row_count - len(rows):,} "
                "rows with missing values were dropped. Compute it as a column of the table."
            )


def _are_equal(actual: Values, expected: Values) -> bool:
    """Return whether `actual` equals the rows of `expected` at the same positions."""
    if not actual.frame.columns.equals(expected.frame.columns):
        return False
    for key, column in actual.frame.items():
        reference = expected.frame[key].loc[column.index]
        if column.dtype.kind == reference.dtype.kind == "f":
            scale = np.max(np.abs(reference.to_numpy()), initial=0, where=np.isfinite(reference.to_numpy()))
            is_equal = np.allclose(column, reference, 0, _REPRODUCTION_TOLERANCE * scale, equal_nan=True)
        else:
            is_equal = column.dropna().tolist() == reference.dropna().tolist()
        if not (is_equal and column.isna().equals(reference.isna())):
            return False
    return True
