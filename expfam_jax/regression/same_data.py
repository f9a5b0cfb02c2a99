"""The check that fits whose likelihoods are compared have the same data."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from expfam_jax.core.precision import get_precision
from expfam_jax.core.status import Status
from expfam_jax.data import row_sample
from expfam_jax.data.row_sample import RowSample
from expfam_jax.execution.batching import is_transformed
from expfam_jax.execution.devices import gather_to_host
from expfam_jax.execution.rows import Stream
from expfam_jax.fitting.data_record import DataRecord, match_records
from expfam_jax.inference.criteria import CriteriaMixin
from expfam_jax.regression.classical import Binomial
from expfam_jax.regression.data import Data

if TYPE_CHECKING:
    from expfam_jax.regression.result import GLMResult


def require_same_data(results: Mapping[str, CriteriaMixin], *, is_nested: bool = False) -> None:
    """Raise `ValueError` if two results with equal n were fitted to different rows or weights.

    Args:
        results: fits, by their names in a message. Failed data sets and traced results are skipped.
        is_nested: True if regressions must also have the same `var_weights`, which are otherwise part of
            the model.
    """
    earlier: dict[str, CriteriaMixin] = {}
    for name, result in results.items():
        if is_transformed(result):
            continue
        for other_name, other in earlier.items():
            if _compare_pair(f"{other_name} and {name}", other, result, is_nested):
                break
        earlier[name] = result


def have_equal_n(first: CriteriaMixin, second: CriteriaMixin) -> np.ndarray:
    """Return for each data set whether n is equal, up to the rounding of a sum of weights."""
    return abs(first.n - second.n) <= get_precision().eps ** 0.75 * first.n


def _compare_pair(names: str, first: CriteriaMixin, second: CriteriaMixin, is_nested: bool) -> bool:
    """Raise if the data differ. Return True if they were found to be equal in every data set."""
    groups = [getattr(result, "groups", None) for result in (first, second)]
    if groups[0] is not None and groups[1] is not None and not np.array_equal(groups[0], groups[1]):
        raise ValueError(f"{names} were fitted to different groups: {groups[0]} and {groups[1]}.")
    with np.errstate(all="ignore"):  # The data of a failed fit may be NaN.
        is_same = _match_results(first, second, is_nested)
    if is_same is None or is_same.all():
        return is_same is not None
    statuses = [np.asarray(result.status) for result in (first, second)]  # type: ignore[attr-defined]
    is_checked = (np.maximum(*statuses) <= Status.BOUNDARY) & np.asarray(have_equal_n(first, second))
    if (differs := is_checked & ~is_same).any():
        index = ", ".join(map(str, np.argwhere(differs)[0]))
        raise ValueError(
            f"{names} were fitted to different data{f' in data set [{index}]' * bool(index)}: n is equal, "
            "but their rows or weights differ, so their likelihoods cannot be compared. Fit both to the "
            f"same rows, in the same order if they hold over {row_sample.MAX_SAMPLE_SIZE:,} numbers. Instead "
            "of a fit of log(x), fit x by ef.named.LogNormal or ef.transform."
        )
    return bool(is_checked.all())


def _match_results(first: CriteriaMixin, second: CriteriaMixin, is_nested: bool) -> np.ndarray | None:
    if _is_regression(first) and _is_regression(second):
        return _match_regressions(first, second, is_nested)
    records = _get_record(first), _get_record(second)
    return None if records[0] is None or records[1] is None else match_records(records[0], records[1])


def _get_record(result: CriteriaMixin) -> DataRecord | None:
    if _is_regression(result):
        return DataRecord(result.family, _get_responses(result, []))
    return result._data_record


def _is_regression(result: CriteriaMixin) -> TypeGuard["GLMResult"]:
    return isinstance(getattr(result, "_data", None), Data)


def _match_regressions(first: "GLMResult", second: "GLMResult", is_nested: bool) -> np.ndarray | None:
    """Compare the responses. If their order differs, the designs must be in that other order too."""
    fields = "y", "trials", "freq_weights", "var_weights"
    if all(getattr(first._data, name) is getattr(second._data, name) for name in fields):
        return np.array(True)
    pair = first, second
    has_trials = all(isinstance(result._model.response, Binomial) for result in pair)
    extra = ["trials"] * (has_trials and any(result._data.trials is not None for result in pair))
    extra += ["var_weights"] * (is_nested and any(result._data.var_weights is not None for result in pair))
    rows, other_rows = (_get_responses(result, extra) for result in pair)
    in_order = row_sample.match_in_order(rows, other_rows)
    if rows.positions is not None or other_rows.positions is not None:
        return in_order
    if in_order is not None and in_order.all():
        return in_order
    is_reordered = row_sample.match_in_any_order(rows, other_rows)
    if is_reordered.any() and first._model.column_count and second._model.column_count:
        is_reordered = is_reordered & _match_designs((first._data, second._data), (rows, other_rows))
    return is_reordered if in_order is None else is_reordered | in_order


def _get_responses(result: "GLMResult", extra: list[str]) -> RowSample:
    """Return the responses that are in memory, with the `extra` fields of `Data` as further columns."""
    data, event_ndim = gather_to_host(result._data._replace(X=None)), len(result.family.support.event_shape)
    y = np.asarray(data.y)
    values = y.reshape(*y.shape[: y.ndim - event_ndim], -1)
    for name in extra:
        default = getattr(result.family, "trials", 1) if name == "trials" else 1
        column = np.asarray(default if getattr(data, name) is None else getattr(data, name))
        values = np.concatenate(_broadcast_rows(values, column[..., None]), axis=-1)
    weights = np.ones(values.shape[-2]) if data.freq_weights is None else np.asarray(data.freq_weights)
    # With no dispersion, `var_weights` multiplies the log likelihood as `freq_weights` does.
    if data.var_weights is not None:
        var_weights = np.asarray(data.var_weights)
        weights = np.where(
            var_weights == 0, 0, weights if result._model.response.has_dispersion else weights * var_weights
        )
    if data.trials is not None:
        weights = np.where(np.asarray(data.trials) == 0, 0, weights)
    if not isinstance(data.source, Stream) or data.source.reader is None:
        return RowSample(values, weights, None, values.shape[-2])
    row_count = data.source.row_count
    stride = round(row_count / len(values))  # A stream keeps evenly spaced rows.
    return RowSample(values, weights, stride * np.arange(len(values)), row_count)


def _broadcast_rows(*arrays: np.ndarray) -> list[np.ndarray]:
    shape = np.broadcast_shapes(*(array.shape[:-1] for array in arrays))
    return [np.broadcast_to(array, shape + array.shape[-1:]) for array in arrays]


def _match_designs(data: tuple[Data, Data], samples: tuple[RowSample, RowSample]) -> np.ndarray:
    """Return whether two designs agree with responses that are equal up to their order.

    Some column must occur in both with the same responses. If no column occurs in both, the responses
    decide, unless they are binary: other rows may then have the same counts by coincidence.
    """
    arrays = [sample.get_arrays() for sample in samples]
    y_mean, y_std = row_sample.compute_location_scale(*arrays[0])
    features, designs = [], [np.asarray(data_set.X, float) for data_set in data]
    for design, (y, weights) in zip(designs, arrays, strict=True):
        design = np.where(weights[..., None] == 0, 0, design)
        mean, std = row_sample.compute_location_scale(design, weights)
        z, response = (design - mean) / std, np.sin(1 + np.mean((y - y_mean) / y_std, axis=-1, keepdims=True))
        moments = [
            row_sample.average_rows(product, weights) for product in (z * z, np.cos(z + 1), z * response)
        ]
        features.append([moments[0], mean / std, np.log(std), moments[1], moments[2]])
    tolerance = math.sqrt(row_sample.compute_tolerance(*designs))
    is_close = [np.isclose(a.mT, b, tolerance, tolerance) for a, b in zip(*features, strict=True)]
    is_varying = features[0][0].mT > 0.5
    is_shared = is_varying & is_close[1] & is_close[2] & is_close[3]
    y, weights = arrays[0]
    is_binary = len(np.unique(y[..., 0][np.broadcast_to(weights != 0, y.shape[:-1])])) <= 2
    has_shared = is_shared.any(axis=(-2, -1))
    return np.where(has_shared, (is_shared & is_close[4]).any(axis=(-2, -1)), not is_binary)
