"""Grouping rows by labels of any type, and looking labels up."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from expfam_jax.data import frames
from expfam_jax.data.columns import extract_column, to_numpy_time


class Grouping(NamedTuple):
    """The rows of a data set, grouped by label."""

    labels: np.ndarray
    """The distinct labels, in sorted order."""
    order: np.ndarray
    """The row indices, sorted by label."""
    sizes: np.ndarray
    """The number of rows that have each label."""

    @classmethod
    def from_labels(cls, value: Any, name: str, is_included: np.ndarray) -> "Grouping":
        """Group the rows where `is_included` is true by `value`, a column or a data frame of labels."""
        columns = frames.get_columns(value) if frames.is_data_frame(value) else [value]
        rows = np.flatnonzero(is_included)
        labels, codes = zip(
            *(_encode_labels(column, name, rows, len(is_included)) for column in columns), strict=True
        )
        order, sorted_codes = _sort_codes(functools.reduce(_combine_codes, codes))
        starts = np.flatnonzero(np.append(True, sorted_codes[1:] != sorted_codes[:-1])[: len(rows)])
        first_rows = order[starts]
        distinct = [
            column_codes[first_rows] if column_labels is None else column_labels[column_codes[first_rows]]
            for column_labels, column_codes in zip(labels, codes, strict=True)
        ]
        if len(distinct) > 1:  # The label of a row is the tuple of its columns.
            distinct = [np.fromiter(zip(*map(to_python_labels, distinct), strict=True), object)]
        order = order if len(rows) == len(is_included) else rows[order]
        return cls(distinct[0], order, np.diff(starts, append=len(rows)))

    def split_into_blocks(self, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Split each group into blocks of `length` rows, the last of which is padded.

        Returns:
            The row indices, of shape `(block_count, length)`; a mask that is false for the padding; and the
            number of blocks of each group.
        """
        block_counts, group_ends = -(-self.sizes // length), np.cumsum(self.sizes)
        offsets = group_ends - self.sizes - length * (np.cumsum(block_counts) - block_counts)
        ends = np.repeat(group_ends, block_counts)
        starts = np.repeat(offsets, block_counts) + length * np.arange(len(ends))
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(self.order, (0, length), "edge"), length)
        return windows[starts], np.arange(length) < (ends - starts)[:, None], block_counts


def _sort_codes(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a stable sort, and the sorted codes."""
    bits = len(codes).bit_length()
    if codes.dtype.kind != "i" or max(-int(codes.min(initial=0)), int(codes.max(initial=0))) >> (62 - bits):
        order = np.argsort(codes, kind="stable")
        return order, codes[order]
    # With each row's index in the low bits, an unstable sort suffices, and is ten times as fast.
    keys = codes.astype(np.int64) << bits | np.arange(len(codes))
    keys.sort()
    return keys & (1 << bits) - 1, keys >> bits


def _encode_labels(
    column: Any, name: str, rows: np.ndarray, row_count: int
) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the sorted distinct labels of `rows` and the index of each row's; or None and the labels."""
    codes, missing, labels = extract_column(column, name)
    if len(codes) != row_count:
        raise ValueError(f"There are {row_count} observations, but {name} has shape {codes.shape}.")
    if len(rows) < row_count:
        codes, missing = codes[rows], missing[rows]
    if codes.dtype == object and not missing.any():
        index_by_label: dict[Any, int] = {}
        try:
            codes = np.array([index_by_label.setdefault(x, len(index_by_label)) for x in codes.tolist()], int)
        except TypeError:  # numpy.ma.masked is not hashable.
            if not (missing := np.fromiter(map(_is_missing, codes), bool)).any():
                raise
        else:
            labels = np.fromiter(index_by_label, object)
            missing = np.fromiter(map(_is_missing, labels), bool)[codes]
    elif codes.dtype.kind in "fMm":
        missing = missing | np.isnan(codes)
    if missing.any():
        raise ValueError(f"In {name}, the label of row {rows[missing.argmax()]} is missing. Remove that row.")
    if labels is None:
        return None, codes
    try:
        order = np.argsort(labels)
    except TypeError:
        raise TypeError(
            f"The labels in {name} mix kinds, such as numbers and strings. Convert them to one type."
        ) from None
    labels = _convert_losslessly(labels[order]) if isinstance(column, Sequence) else labels[order]
    return labels, np.argsort(order)[codes]


def _convert_losslessly(objects: np.ndarray) -> np.ndarray:
    """Give labels from a list the dtype that NumPy infers, unless that would change one of them."""
    labels = objects.tolist()
    if any(isinstance(label, tuple) for label in labels):
        return objects
    converted = np.array(labels)
    return converted if converted.dtype.kind in "Mm" or converted.tolist() == labels else objects


def _combine_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return integers that are ordered as the pairs (first, second) are."""
    first, second = (np.unique(codes, return_inverse=True)[1] for codes in (first, second))
    return first * len(second) + second


def _is_missing(label: Any) -> bool:
    return any(map(_is_missing, label)) if isinstance(label, tuple) else frames.is_missing_value(label)


def to_python_labels(labels: np.ndarray) -> list[Any]:
    """Return `labels.tolist()`, except that times with nanosecond resolution do not become integers."""
    if labels.dtype.kind not in "Mm" or np.datetime_data(labels.dtype)[0] != "ns":
        return labels.tolist()
    microseconds = labels.astype(f"{labels.dtype.kind}8[us]")
    return microseconds.tolist() if np.all(microseconds == labels) else list(labels)


def find_label(labels: np.ndarray, label: Any) -> int | None:
    """Return the index of `label`, or None. A time may be of any library's type, or be an ISO 8601 string."""
    if labels.dtype.kind in "Mm":
        with contextlib.suppress(ValueError):
            label = np.datetime64(label) if isinstance(label, str) else to_numpy_time(label)
        is_comparable = isinstance(label, labels.dtype.type)
        return next(iter(np.flatnonzero(labels == label).tolist()), None) if is_comparable else None
    candidates = labels.tolist()
    if label not in candidates:
        candidates, label = list(map(_normalize_label, candidates)), _normalize_label(label)
    return candidates.index(label) if label in candidates else None


def _normalize_label(label: Any) -> Any:
    return tuple(map(_normalize_label, label)) if isinstance(label, tuple) else to_numpy_time(label)


class GroupLabels:
    """The labels of a batch as a hashable value, which can be part of a pytree's structure."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels.copy()
        self.labels.flags.writeable = False

    def __hash__(self) -> int:
        return len(self.labels)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, GroupLabels) or len(self.labels) != len(other.labels):
            return False
        if self.labels.dtype == other.labels.dtype:
            return bool(np.array_equal(self.labels, other.labels))
        first, second = (to_python_labels(labels) for labels in (self.labels, other.labels))
        return list(map(_normalize_label, first)) == list(map(_normalize_label, second))

    def __repr__(self) -> str:
        return str(self.labels)
