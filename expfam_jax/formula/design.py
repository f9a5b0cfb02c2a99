"""Encoding evaluated factors as a matrix, with the same columns for every table."""

import itertools
import math
import os
import re
import warnings
from collections.abc import Mapping

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning
from formulaic.materializers.types import FactorValues
from formulaic.parser import types

from expfam_jax.data.arrays import MAX_EXACT_INTEGER
from expfam_jax.formula import parsing, tables
from expfam_jax.formula.factors import Factor, Values
from expfam_jax.formula.tables import Rows

# formulaic's columns, their stacked matrix, and the regression's own copy.
_MATRIX_COPY_COUNT = 3


class Design:
    """The terms of one side of a formula. The first matrix fixes the levels and columns of later ones.

    formulaic sees each factor as a variable with a generated name, so no column name has a special meaning.
    """

    def __init__(self, terms: list[types.Term], factors: Mapping[str, Factor]) -> None:
        sources = [part.expr for term in terms for part in term.factors if not parsing.is_literal(part)]
        self._keys = {source: f"_factor_{index}_" for index, source in enumerate(dict.fromkeys(sources))}
        self.factors = {source: factors[source] for source in self._keys}
        self._terms = [[part.expr for part in term.factors if not parsing.is_literal(part)] for term in terms]
        rename_factor = lambda part: (
            part if parsing.is_literal(part) else types.Factor(self._keys[part.expr], eval_method="lookup")
        )
        formula = formulaic.SimpleFormula([types.Term(map(rename_factor, term.factors)) for term in terms])
        self._spec = formulaic.ModelSpec(formula, na_action="ignore", output="numpy")
        self._levels: dict[str, list[object]] = {}

    @property
    def has_intercept(self) -> bool:
        """True if the formula has an intercept, for which the matrix has no column."""
        return [] in self._terms

    @property
    def column_names(self) -> list[str]:
        """The names of the matrix's columns, once it has been built."""
        names = {key: self.factors[source].name for source, key in self._keys.items()}
        return [
            re.sub(r"_factor_\d+_", lambda match: names.get(match[0], match[0]), name)
            for name in self._spec.column_names[self.has_intercept :]
        ]

    def require_size(self, values: Mapping[str, Values], row_count: int, max_column_count: int) -> None:
        """Raise `ValueError` if the matrix would have too many columns, or would not fit in memory."""
        widths = {
            source: values[source].get_column().nunique()
            if values[source].is_categorical
            else values[source].frame.shape[1]
            for source in self.factors
        }
        # Each term adds the products of contrasts that no earlier term spans.
        reducible = {source for source in self.factors if _spans_intercept(values[source])}
        subterms = {
            frozenset(filter(None, choice))
            for term in self._terms
            for choice in itertools.product(*([part, None] if part in reducible else [part] for part in term))
        }
        count = sum(math.prod(widths[part] - (part in reducible) for part in subterm) for subterm in subterms)
        byte_count = _MATRIX_COPY_COUNT * 8 * row_count * count
        if count <= max_column_count and byte_count <= _get_physical_memory():
            return
        largest = max(self._terms, key=lambda term: math.prod(widths[part] for part in term))
        limit = (
            f"more than the limit of {max_column_count:,}"
            if count > max_column_count
            else f"which for {row_count:,} rows need {byte_count / 2**30:,.1f} GiB, more than the memory"
        )
        raise ValueError(
            f"The formula gives {count:,} columns, {limit}. Its largest term is "
            f"{':'.join(self.factors[part].name for part in largest)}, with "
            f"{math.prod(widths[part] for part in largest):,} levels. Merge its levels, or remove it "
            'if it is an identifier, as in "y ~ . - id".'
        )

    def build_matrix(self, values: Mapping[str, Values], rows: Rows) -> np.ndarray:
        """Return the matrix for `rows`, whose factors have the `values`, none of them missing."""
        variables = {
            key: self._prepare_factor(source, values[source], rows) for source, key in self._keys.items()
        }
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            try:
                model_matrix = self._spec.get_model_matrix(
                    pd.DataFrame(index=range(len(rows))), context=variables
                )
            except DataMismatchWarning as warning:
                unlisted = str(warning).partition("{")[2].rpartition("}")[0] or warning
                raise ValueError(
                    f"A term C(..., levels=...) has a value that is not in levels: {unlisted}."
                ) from warning
        if self._spec.structure is None:
            self._spec = model_matrix.model_spec
            for source, key in self._keys.items():
                if (levels := self._spec.encoder_state[key][1].get("categories")) is not None:
                    self._levels[source] = list(levels)
        matrix = np.asarray(model_matrix, float)[:, self.has_intercept :]
        require_finite(matrix, self.column_names, rows)
        return matrix

    def _prepare_factor(self, source: str, values: Values, rows: Rows) -> FactorValues:
        """Convert `values` to floats, or to a categorical with the fitted levels."""
        factor, is_fit = self.factors[source], self._spec.structure is None
        columns = {key: tables.restore_dtype(column) for key, column in values.frame.items()}
        if values.is_matrix:
            for column in columns.values():
                rows.require_numbers(column.rename(factor.name))
            matrix = {key: column.to_numpy(float) for key, column in columns.items()}
            return FactorValues(matrix, metadata=values.metadata)
        (column,) = columns.values()
        advice = f", or write C({factor.name}) if its values are levels" * is_fit
        is_declared = values.metadata.kind is types.Factor.Kind.CATEGORICAL
        if source in self._levels:
            result = pd.Series(encode_levels(column, self._levels[source], factor.name))
        elif is_declared or (is_fit and tables.is_text(column)):
            if factor.is_lookup and tables.is_numeric_text(column):
                rows.require_numbers(column, advice)
            result = pd.Series(_convert_integers(column).astype("category").array)
        else:
            rows.require_numbers(column, advice)
            result = column.to_numpy(float)
        return FactorValues(result, metadata=values.metadata)


def require_finite(matrix: np.ndarray, names: list[str], rows: Rows) -> None:
    """Raise `ValueError` at the first entry of `matrix` that is not finite."""
    if not (is_finite := np.isfinite(matrix)).all():
        row, column = np.unravel_index(is_finite.argmin(), matrix.shape)
        position = int(rows.positions[row])
        raise ValueError(f"{names[column]} is {matrix[row, column]} in {rows.describe_row(position)}.")


def _spans_intercept(values: Values) -> bool:
    if values.metadata.kind is types.Factor.Kind.UNKNOWN:
        return values.is_categorical
    return values.metadata.spans_intercept


def _convert_integers(column: pd.Series) -> pd.Series:
    """Convert a column of integral floats, so that its levels are named 2002 and not 2002.0."""
    is_integral = column.dtype.kind == "f" and np.all((column % 1 == 0) & (abs(column) < MAX_EXACT_INTEGER))
    return column.astype(np.int64) if is_integral else column


def encode_levels(column: pd.Series, levels: list[object], name: str) -> pd.Categorical:
    """Match values to `levels` by Python's equality, for which True, 1 and 1.0 are one level."""
    codes, unique_values = pd.factorize(_convert_integers(column))
    level_codes = {level: code for code, level in enumerate(levels)}
    if unseen := [value for value in unique_values.tolist() if value not in level_codes]:
        raise ValueError(f"{name} has a level that the fit did not see: {', '.join(map(repr, unseen[:10]))}.")
    recoded = np.array([level_codes[value] for value in unique_values.tolist()])
    return pd.Categorical.from_codes(recoded[codes], pd.Index(levels, tupleize_cols=False))


def _get_physical_memory() -> float:
    """Return the machine's memory in bytes, or infinity where the system does not report it."""
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
