"""Loops and row selection that take only the live rows in NumPy, and have fixed shapes when traced."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

State = TypeVar("State")

# Temporary arrays of this many entries stay in the CPU cache, and the allocator reuses their pages.
_CHUNK_ENTRY_COUNT = 2**15
# NumPy is slow along a shorter last axis.
_MIN_CHUNK_LENGTH = 8


def run_while(
    xp: Any, condition: Callable[[State], Any], body: Callable[[State], State], state: State
) -> State:
    """Apply `body` to `state` for as long as `condition` holds."""
    if xp is not np:
        return lax.while_loop(condition, body, state)
    with np.errstate(all="ignore"):
        while condition(state):
            state = body(state)
    return state


def map_chunks(xp: Any, function: Callable[[Any], Any], arrays: Any, entry_count: int, axis: int = -1) -> Any:
    """Return `function(arrays)`, in NumPy by slices along the `axis` of each array and each result.

    `entry_count` is the size of the largest temporary array, for one index along `axis`.
    """
    size, step = (
        jax.tree.leaves(arrays)[0].shape[axis],
        max(_CHUNK_ENTRY_COUNT // max(entry_count, 1), _MIN_CHUNK_LENGTH),
    )
    if xp is not np or size <= step:
        return function(arrays)
    get_chunk = lambda start, array: array[
        (slice(None),) * (axis % array.ndim) + (slice(start, start + step),)
    ]
    results = [
        function(jax.tree.map(functools.partial(get_chunk, start), arrays)) for start in range(0, size, step)
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis), *results)


def sort_lowest(xp: Any, keys: tuple[Any, ...], count: int) -> Any:
    """Return the first `count` columns of `lexsort(keys)`, for matrices `keys` without NaN."""
    if xp is not np:
        return xp.lexsort(keys)[:, :count]
    rows, columns = np.nonzero(keys[-1] <= np.partition(keys[-1], count - 1)[:, count - 1, None])
    order = np.lexsort((*(key[rows, columns] for key in keys), rows))
    return columns[order[np.searchsorted(rows, np.arange(len(keys[-1])))[:, None] + np.arange(count)]]


def select_rows(xp: Any, keys: Any, capacity: int) -> tuple[Any, Any]:
    """Select up to `capacity` rows with the lowest `keys`. A row whose key is infinite is padding.

    Returns:
        Their indices, and a mask of the rows that did not fit. NumPy selects no padding.
    """
    if xp is np:
        live = np.flatnonzero(keys < np.inf)
        indices = live[np.argsort(keys[live], kind="stable")[:capacity]]
        is_dropped = keys < np.inf
        is_dropped[indices] = False
        return indices, is_dropped
    _, selected = lax.top_k(-keys.astype(np.float32), capacity)
    return selected, (keys < np.inf).at[selected].set(False)
