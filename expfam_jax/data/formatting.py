"""Formatting a result as text, as HTML and as a data frame."""

import html
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from expfam_jax.core.extras import import_extra
from expfam_jax.core.pytree import is_traced
from expfam_jax.data.frames import to_frame_column


class Table(NamedTuple):
    """A matrix with named rows and columns, between a title and notes."""

    title: str
    column_names: Sequence[str] = ()
    row_names: Sequence[str] = ()
    values: Any = ()
    notes: Sequence[str] = ()
    """The lines below the matrix. Empty strings are omitted."""

    def format_text(self) -> str:
        """Return the table as plain text with aligned columns."""
        rows = self._format_rows()
        width = max((len(name) for name, _ in rows), default=0)
        lines = [name.ljust(width) + "".join(" " + cell.rjust(13) for cell in row) for name, row in rows]
        return "\n".join(filter(None, [self.title, *lines, *self.notes]))

    def format_html(self) -> str:
        """Return the table as HTML. All text is escaped, since it may contain the user's names."""
        lines = [
            _format_element("th", name, "text-align: left")
            + "".join(_format_element("td" if index else "th", cell, "text-align: right") for cell in row)
            for index, (name, row) in enumerate(self._format_rows())
        ]
        table = "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>" if lines else ""
        notes = "".join(_format_element("p", note, "white-space: pre-wrap") for note in self.notes if note)
        title = _format_element("p", self.title, "font-weight: bold")
        # These classes keep a notebook from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{table}{notes}</div>'

    def _format_rows(self) -> list[tuple[str, Sequence[str]]]:
        """Return the name and the cells of each row, starting with the header."""
        if not self.column_names:
            return []
        cells = ([f"{value:.6g}" for value in row] for row in self.values)
        return [("", self.column_names), *zip(self.row_names, cells, strict=True)]


def _format_element(tag: str, text: str, style: str) -> str:
    return f'<{tag} style="{style}">{html.escape(text)}</{tag}>'


class TableMixin:
    """A result that prints as a table, on a terminal and in a notebook."""

    def _build_table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}(traced)" if is_traced(self) else self._build_table().format_text()

    def _repr_html_(self) -> str:
        return self._build_table().format_html()


class DataFrameMixin(TableMixin):
    """A result that prints as a table and converts to a data frame."""

    def _build_columns(self) -> dict[str, Any]:
        raise NotImplementedError

    def to_frame(self, library: str = "pandas") -> Any:
        """Convert the result to a data frame.

        Args:
            library: "pandas" or "polars".

        Returns:
            A `DataFrame` of that library. A batch is in long format: the column "member" holds the index of
            the batch element, or the column "group" holds its label after a fit by groups.

        Raises:
            ValueError: if `library` is another name.
            ImportError: if that library is not installed.

        Examples:
            >>> frame = ef.fit(ef.named.Poisson(), [1, 3]).to_frame()
            >>> print(frame["name"][0], frame["estimate"][0])
            rate 2.0
        """
        if library not in ("pandas", "polars"):
            raise ValueError(f"library must be 'pandas' or 'polars', but is {library!r}.")
        columns = {
            name: to_frame_column(np.asarray(values), library)
            for name, values in self._build_columns().items()
        }
        return import_extra(library, "to_frame").DataFrame(columns)


def to_long_format(
    shared: dict[str, Any], per_row: dict[str, Any], per_element: dict[str, Any], groups: Any = None
) -> dict[str, np.ndarray]:
    """Return flat columns that have the same number of rows for each batch element.

    Args:
        shared: arrays of shape `(row_count,)` that all batch elements share, such as names.
        per_row: arrays of shape `(*batch, row_count)`.
        per_element: arrays of shape `batch`.
        groups: the labels of a batch with one axis, which replace the column of batch indices.
    """
    columns = {name: np.asarray(value) for name, value in (shared | per_row).items()}
    columns |= {name: np.asarray(value)[..., None] for name, value in per_element.items()}
    shape = np.broadcast_shapes(*(column.shape for column in columns.values()))
    indices: Any = np.indices(shape, sparse=True)[:-1]
    keys = {"member" + f"_{axis}" * (len(indices) > 1): index for axis, index in enumerate(indices)}
    keys = keys if groups is None else {"group": groups[:, None]}
    return {name: np.broadcast_to(column, shape).ravel() for name, column in (keys | columns).items()}
