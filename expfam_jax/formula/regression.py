"""A generalized linear model from a formula and a table."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from expfam_jax import regression
from expfam_jax.core.pytree import static
from expfam_jax.data.formatting import Table
from expfam_jax.data.types import DataLike, SupportsArray
from expfam_jax.family import Family
from expfam_jax.fitting.reading import require_family
from expfam_jax.formula.encoder import TableEncoder, format_argument_name
from expfam_jax.inference.errors import raise_or_warn
from expfam_jax.regression import GLMResult
from expfam_jax.regression.data import Data
from expfam_jax.regression.reading import read_row_argument

TableLike: TypeAlias = SupportsArray | Mapping[str, DataLike]
"""A pandas, polars or Arrow table, or a dict of columns."""


class FormulaResult(GLMResult):
    """A `GLMResult` whose `predict`, `predict_interval` and `distribution` take a table as X.

    Examples:
        >>> visits = {"count": [1, 3, 5, 7, None], "town": ["a", "a", "b", "b", "b"]}
        >>> result = ef.formula.glm(ef.named.Poisson(), "count ~ town", visits, missing="drop")
        >>> print(result.dropped_rows, result.names)
        [4] ('intercept', 'town[T.b]')
    """

    _encoder: TableEncoder = static()

    @property
    def dropped_rows(self) -> np.ndarray:
        """The positions of the rows that `missing="drop"` excluded from the fit."""
        return self._encoder.dropped_rows

    @property
    def levels(self) -> list[Any] | None:
        """The labels of a categorical response in the order of their codes, or None if it is numeric."""
        return self._encoder.response_levels

    def _build_table(self) -> Table:
        table, count = super()._build_table(), len(self.dropped_rows)
        coding = ", ".join(f"{code} = {level}" for code, level in enumerate(self.levels or ()))
        notes = (
            f"The response is coded {coding}." * bool(coding),
            f"Rows dropped for missing values: {count:,}." * bool(count),
        )
        return table._replace(title=f"{table.title}: {self._encoder.formula}", notes=[*notes, *table.notes])

    def _read_prediction_rows(self, X: Any, offset: Any) -> Data:
        if X is None:
            return super()._read_prediction_rows(X, offset)
        rows, design, table_offset = self._encoder.transform(X)
        rows.require_same_index(offset=offset)

        def restore_rows(array: np.ndarray) -> np.ndarray:
            """Insert NaN for each dropped row, whose prediction is then NaN."""
            if len(rows) == rows.row_count:
                return array
            restored = np.full((rows.row_count, *array.shape[1:]), np.nan)
            restored[rows.positions] = array
            return restored

        if table_offset is not None and offset is not None:
            offset = restore_rows(table_offset) + read_row_argument(offset, "offset", rows.row_count)
        elif table_offset is not None and not self._encoder.needs_offset:
            offset = restore_rows(table_offset)
        return super()._read_prediction_rows(restore_rows(design[:, : self._model.column_count]), offset)


def glm(
    family: Family,
    formula: str,
    table: TableLike,
    *,
    missing: str = "raise",
    trials: str | DataLike | None = None,
    offset: str | DataLike | None = None,
    freq_weights: str | DataLike | None = None,
    var_weights: str | DataLike | None = None,
    context: Mapping[str, Any] | None = None,
    throw: bool = True,
    **options: Any,
) -> FormulaResult:
    """Fit a generalized linear model to the columns of a table.

    Args:
        family: the family of the response, as in `ef.glm`.
        formula: a formula such as `"y ~ a * b + C(c) + offset(log(t))"`. Backticks quote a name that is not
            an identifier. The terms are executed as Python, so never use a formula from an untrusted source.
        table: a pandas, polars or Arrow table, or a dict of columns, with n rows.
        missing: "raise", or "drop" to exclude rows with a missing value in a used column or a term.
        trials, offset, freq_weights, var_weights: the name of a column, or a number or an array of shape
            `(n,)` as in `ef.glm`.
        context: additional names that the formula may use, such as your own functions. A vector with one
            value for each row is read as a column, and a Series is aligned with the table's index.
        throw: whether a failed fit raises `FitError`. If False, there is no error or warning for a status.
        options: other keyword arguments for `ef.glm`.

    Returns:
        The fitted regression, whose `predict` takes a table.

    Raises:
        ValueError: if `formula` cannot be parsed or evaluated, a column is absent or has a missing value, or
            the design matrix would be too large.
        TypeError: if `table` is not a table, or a column holds text or dates where numbers are required.
        FitError: if the fit fails and `throw` is true.

    Examples:
        >>> visits = {"count": [1, 3, 5, 7], "town": ["a", "a", "b", "b"]}
        >>> result = ef.formula.glm(ef.named.Poisson(), "count ~ town", visits)
        >>> print(f"{jnp.exp(result.params['town[T.b]']):.1f}", result.predict({"town": ["b"]}).round(6))
        3.0 [6.]
    """
    if not isinstance(family, Family):
        require_family(family)
    if missing not in ("raise", "drop"):
        raise ValueError(f"missing must be 'raise' or 'drop', but is {missing!r}.")
    arguments: dict[str, Any] = {
        "trials": trials,
        "offset": offset,
        "freq_weights": freq_weights,
        "var_weights": var_weights,
    }
    encoder = TableEncoder(formula, table, arguments, context or {}, allow_drop=missing == "drop")
    (rows, X, table_offset), y = encoder.fit(family, table, arguments, context or {})
    for name, value in arguments.items():
        if isinstance(value, str) or np.ndim(value):
            arguments[name] = rows.get_numbers(
                value if isinstance(value, str) else format_argument_name(name)
            )
    if table_offset is not None:
        arguments["offset"] = table_offset + (arguments["offset"] if encoder.needs_offset else 0)
    # A data frame carries the column names, by which a penalty may be given.
    design = pd.DataFrame(X, columns=encoder.design.column_names, copy=False)
    intercept = encoder.design.has_intercept
    fitted = regression.glm(family, design, y, intercept=intercept, throw=False, **arguments, **options)
    row = rows.positions[np.asarray(fitted._estimate.row)]
    fields: dict[str, Any] = {"_estimate": fitted._estimate._replace(row=row), "_encoder": encoder}
    result = FormulaResult(**vars(fitted) | fields)
    return raise_or_warn(result) if throw else result
