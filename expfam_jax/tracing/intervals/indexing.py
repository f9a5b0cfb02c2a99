"""Interval rules for operations that read or write entries at computed indices."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from expfam_jax.tracing.graph import Node
from expfam_jax.tracing.intervals.interval import Interval, Rule, select_bounds


class _Windows(NamedTuple):
    """For each entry that is read or written, where it lies in the indexed array."""

    indices: list[Interval]
    """One for each axis of the indexed array, clipped to it."""
    is_outside: Interval
    """True if the entry's window needed clipping."""


def _locate_windows(
    xp: Any, shape: Sequence[int], starts: Sequence[Interval | None], offsets: Sequence[np.ndarray]
) -> _Windows:
    """On each axis of an array of `shape`, a window has the indices `start + offset`."""
    indices, is_outside = [], Interval(np.False_, np.False_)
    for size, start, offset in zip(shape, starts, offsets, strict=True):
        index = Interval(*[offset[..., None]] * 2)
        if start is not None:
            last = size - offset.size
            is_outside = Interval(
                is_outside.low | (start.high < 0) | (start.low > last),
                is_outside.high | (start.low < 0) | (start.high > last),
            )
            index = start.map(functools.partial(_clip_window, xp, last, index.low))
        indices.append(index)
    return _Windows(indices, is_outside)


def _clip_window(xp: Any, last_start: int, offset: np.ndarray, start: Any) -> Any:
    return xp.clip(start, 0, last_start).astype(int) + offset


def _locate_batched_windows(
    xp: Any, node: Node, shape: Sequence[int], indices: Interval, entries_shape: Sequence[int]
) -> _Windows:
    """Decode the dimension numbers of a gather or a scatter, which have the same fields in the same order."""
    window_axes, collapsed_axes, indexed_axes, *batching_axes = node.params["dimension_numbers"]
    batched = dict(zip(*batching_axes, strict=True))
    grid = np.indices(entries_shape, sparse=True)
    window_offsets = (grid[axis] for axis in window_axes)
    batch_offsets = [offset for axis, offset in enumerate(grid) if axis not in window_axes]
    offsets = [np.zeros((), int)] * len(shape)
    for axis in range(len(shape)):
        if axis not in collapsed_axes:
            offsets[axis] = batch_offsets[batched[axis]] if axis in batched else next(window_offsets)
    indices = indices.map(
        lambda bound: xp.expand_dims(xp.moveaxis(bound, -2, 0), [1 + i for i in window_axes])
    )
    starts = {axis: indices.map(operator.itemgetter(column)) for column, axis in enumerate(indexed_axes)}
    windows = _locate_windows(xp, shape, [starts.get(axis) for axis in range(len(shape))], offsets)
    is_clipped = node.params["mode"] == lax.GatherScatterMode.CLIP or (
        node.name == "gather" and node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
    )
    return windows._replace(is_outside=Interval(np.False_, np.False_)) if is_clipped else windows


def _read_entries(xp: Any, table: Interval, indices: list[Interval]) -> Interval:
    """Index each axis of `table`. Where an index is a range, take the hull of the whole table."""
    index = (*(bounds.low for bounds in indices), np.arange(table.low.shape[-1]))
    entries = table.map(lambda bound: xp.asarray(bound)[index])
    ranges = [bounds.low != bounds.high for bounds in indices if bounds.low is not bounds.high]
    if not ranges:
        return entries
    axes = tuple(range(len(indices)))
    hull = Interval(table.low.min(axes), table.high.max(axes))
    return select_bounds(xp, functools.reduce(operator.or_, ranges), hull, entries)


def _write_entries(xp: Any, node: Node, a: Interval, updates: Interval, windows: _Windows) -> Interval:
    """Set or add `updates`. The result of two updates that set one entry is undefined."""
    size, is_sum = math.prod(node.shape), node.name == "scatter-add"
    cell_count = max(bounds.low.shape[-1] for bounds in (a, updates, *windows.indices))

    def flatten(bound: Any, shape: Sequence[int], cell_count: int) -> Any:
        return xp.broadcast_to(bound, (*shape, cell_count)).reshape(-1, cell_count)

    update_shape = updates.low.shape[:-1]
    a = a.map(lambda bound: flatten(bound, node.shape, cell_count))
    updates = updates.map(lambda bound: flatten(bound, update_shape, cell_count))
    if all(index.is_constant() for index in windows.indices):
        strides = [math.prod(node.shape[axis + 1 :]) for axis in range(len(node.shape))]
        rows = sum(index.low * stride for index, stride in zip(windows.indices, strides, strict=True))
        rows = flatten(xp.where(windows.is_outside.low, size, rows), update_shape, 1)[:, 0]
        result = Interval(*(_write_rows(xp, *pair, rows, is_sum) for pair in zip(a, updates, strict=True)))
    else:  # the masks have the axes (entry of a, update, cell)
        must_write, may_write = ~windows.is_outside.high, ~windows.is_outside.low
        targets = np.indices(node.shape).reshape(len(node.shape), size, *[1] * len(update_shape), 1)
        for index, target in zip(windows.indices, targets, strict=True):
            may_write = may_write & index.contains(target)
            must_write = must_write & (index.low == target) & (index.high == target)
        masks = (flatten(mask, (size, *update_shape), cell_count) for mask in (must_write, may_write))
        is_written = Interval(*(mask.reshape(size, -1, cell_count) for mask in masks))
        result = (_add_masked if is_sum else _set_masked)(xp, a, updates, is_written)
    return result.map(lambda bound: bound.reshape(*node.shape, cell_count))


def _write_rows(xp: Any, a: Any, updates: Any, rows: Any, is_sum: bool) -> Any:
    """A row of `len(a)` drops its update."""
    if xp is not np:
        return a.at[rows].add(updates, mode="drop") if is_sum else a.at[rows].set(updates, mode="drop")
    extended = np.concatenate([a, a[:1]])
    if is_sum:
        np.add.at(extended, rows, updates)
    else:
        extended[rows] = updates
    return extended[:-1]


def _add_masked(xp: Any, a: Interval, updates: Interval, is_written: Interval) -> Interval:
    low = xp.where(is_written.low | (is_written.high & (updates.low < 0)), updates.low, 0)
    high = xp.where(is_written.low | (is_written.high & (updates.high > 0)), updates.high, 0)
    return Interval(a.low + low.sum(1), a.high + high.sum(1))


def _set_masked(xp: Any, a: Interval, updates: Interval, is_written: Interval) -> Interval:
    empty = Interval(math.inf, -math.inf)
    kept = select_bounds(xp, is_written.low.any(1), empty, a)
    written = select_bounds(xp, is_written.high, updates, empty)
    return Interval(xp.minimum(kept.low, written.low.min(1)), xp.maximum(kept.high, written.high.max(1)))


def _slice_dynamically(xp: Any, node: Node, a: Interval, *starts: Interval) -> Interval:
    windows = _locate_windows(xp, a.low.shape[:-1], starts, np.indices(node.shape, sparse=True))
    return _read_entries(xp, a, windows.indices)


def _update_slice(xp: Any, node: Node, a: Interval, update: Interval, *starts: Interval) -> Interval:
    windows = _locate_windows(xp, node.shape, starts, np.indices(update.low.shape[:-1], sparse=True))
    return _write_entries(xp, node, a, update, _Windows(windows.indices, Interval(np.False_, np.False_)))


def _gather(xp: Any, node: Node, a: Interval, indices: Interval) -> Interval:
    windows = _locate_batched_windows(xp, node, a.low.shape[:-1], indices, node.shape)
    entries = _read_entries(xp, a, windows.indices)
    if node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return entries
    fill = float(node.params["fill_value"])
    hull = Interval(xp.fmin(entries.low, fill), xp.fmax(entries.high, fill))
    entries = select_bounds(xp, windows.is_outside.high, hull, entries)
    return select_bounds(xp, windows.is_outside.low, Interval(fill, fill), entries)


def _scatter(xp: Any, node: Node, a: Interval, indices: Interval, updates: Interval) -> Interval:
    windows = _locate_batched_windows(xp, node, node.shape, indices, updates.low.shape[:-1])
    return _write_entries(xp, node, a, updates, windows)


RULES: dict[str, Rule] = {
    "dynamic_slice": _slice_dynamically,
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "scatter": _scatter,
    "scatter-add": _scatter,
}
