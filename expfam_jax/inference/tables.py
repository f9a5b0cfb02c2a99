"""A `FitResult` as a printed table, and as the columns of a data frame."""

import itertools
import statistics
from typing import Any

import numpy as np
from jax import Array

from expfam_jax.core.status import get_status_names, has_estimate
from expfam_jax.data.formatting import Table, to_long_format
from expfam_jax.family.curved import FlattenedCurved
from expfam_jax.inference.criteria import format_sample_size_note

_Z_95 = statistics.NormalDist().inv_cdf(0.975)
# The limits of a printed table: the entries of one parameter, the rows, and the parameters of a group.
_MAX_ENTRY_COUNT, _MAX_ROW_COUNT, _MAX_COLUMN_COUNT = 30, 60, 6


def build_table(result: Any) -> Table:
    """Return the parameters of one fit or of a few groups; or their quantiles over a batch."""
    reason, family = np.asarray(result._estimate.reason), result.family
    is_conventional, notes = _has_conventional_params(family), []
    if is_conventional:
        title, symbol = repr(family), "estimate"
        names, values = flatten_params(result.params, reason.ndim)
    else:
        title, symbol = f"Exponential family on {family.support!r}", "theta" if result._is_curved else "eta"
        names = list(family.names[:_MAX_ROW_COUNT])
        values = np.asarray(result._estimate.eta)[..., :_MAX_ROW_COUNT]
        if family.size > _MAX_ROW_COUNT:
            notes.append(f"... and {family.size - _MAX_ROW_COUNT:,} more")

    if result.groups is not None and len(values) <= _MAX_ROW_COUNT and len(names) <= _MAX_COLUMN_COUNT:
        headers, cells = ["n", *names], np.column_stack([result.n, values])
        names = list(map(str, result.groups))
    elif reason.shape:
        headers, cells = [f"{symbol}: 5%", "median", "95%"], compute_quantiles(values[has_estimate(reason)])
    elif not result._is_stderr_shown:
        headers, cells = [symbol], values[:, None]
    elif is_conventional:  # a Wald interval could leave the range of the parameter
        errors = flatten_params(result.params_stderr, 0)[1]
        headers, cells = [symbol, "std. error"], np.column_stack([values, errors])
    else:
        errors = np.asarray(result._compute_errors())[:_MAX_ROW_COUNT]
        headers = [symbol, "std. error", "2.5%", "97.5%"]
        cells = np.column_stack([values, errors, values - _Z_95 * errors, values + _Z_95 * errors])

    if not reason.shape:
        notes += [result._footer, format_sample_size_note(result.n, result.rank)]
    return Table(title, headers, names, cells, [*notes, result.message])


def compute_quantiles(rows: np.ndarray) -> np.ndarray:
    """Return the 5%, 50% and 95% quantiles of each column of `rows`, along a last axis."""
    if not len(rows):
        return np.full((rows.shape[1], 3), np.nan)
    return np.quantile(rows, [0.05, 0.5, 0.95], axis=0, method="nearest").T


def build_columns(result: Any) -> dict[str, np.ndarray]:
    """Return the columns of a data frame that has a row for each parameter of each fit."""
    status, family = np.asarray(result.status), result.family
    if _has_conventional_params(family):
        names, values = flatten_params(result.params, status.ndim, None)
        by_parameter = {
            "estimate": values,
            "stderr": flatten_params(result.params_stderr, status.ndim, None)[1],
        }
    else:
        names, by_parameter = list(family.names), {"estimate": result._vector}
        if result._is_stderr_shown:
            by_parameter["stderr"] = result._compute_errors()
    by_fit = {"n": result.n, "loglik": result.loglik, "status": get_status_names(status)}
    return to_long_format({"name": names}, by_parameter, by_fit, result.groups)


def flatten_params(
    params: dict[str, Array], batch_ndim: int, max_count: int | None = _MAX_ENTRY_COUNT
) -> tuple[list[str], np.ndarray]:
    """Return a name and a column for each real number in the first `max_count` entries of each parameter.

    Only the upper triangle of a symmetric matrix is included.
    """
    names, columns = [], []
    for name, value in params.items():
        array = np.asarray(value)
        real_arrays = {".real": array.real, ".imag": array.imag} if np.iscomplexobj(array) else {"": array}
        core_shape = array.shape[batch_ndim:]
        is_symmetric = len(core_shape) == 2 and name != "transition"
        indices = (index for index in np.ndindex(core_shape) if not is_symmetric or index[0] <= index[1])
        for index, suffix in itertools.product(itertools.islice(indices, max_count), real_arrays):
            names.append(name + (str(list(index)) if index else "") + suffix)
            columns.append(real_arrays[suffix][..., *index])
        if next(indices, None) is not None:
            names[-1] += " (of more)"
    return names, np.stack(columns, axis=-1)


def _has_conventional_params(family: Any) -> bool:
    return not isinstance(family, FlattenedCurved) and family._has_conventional_params
