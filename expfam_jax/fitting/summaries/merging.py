"""Merging the summaries along the first batch axis, in one compiled program."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from expfam_jax.core.autodiff import select_leaves
from expfam_jax.core.pytree import select_tree
from expfam_jax.core.status import Reason
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import get_batch_shapes
from expfam_jax.fitting.summaries.base import Summary

# The maximum number of pairs that one step of the compiled loop merges.
_MAX_PAIRS_PER_STEP = 64


def select_nonempty(first: Any, second: Any, merged: Any) -> Any:
    """Return `merged`; or, if one of two data sets has a total weight of zero, the other one."""
    is_first_empty, is_second_empty = (
        first.data_error == Reason.ZERO_TOTAL_WEIGHT,
        second.data_error == Reason.ZERO_TOTAL_WEIGHT,
    )
    return select_tree(is_first_empty, second, select_tree(is_second_empty, first, merged))


def map_error_rows(summary: Summary, function: Callable[[Any], Any]) -> Summary:
    """Apply `function` to the row index of each data error in `summary`."""
    map_leaf = lambda path, leaf: function(leaf) if getattr(path[-1], "name", "") == "row" else leaf
    return jax.tree.map_with_path(map_leaf, summary)


def merge_segments(summaries: Summary, lengths: np.ndarray) -> Summary:
    """Merge each segment of the first axis by pairwise reduction. The segments have these `lengths`."""
    starts = np.cumsum(lengths) - lengths
    indices = np.arange(lengths.sum())
    offsets, sizes = indices - np.repeat(starts, lengths), np.repeat(lengths, lengths)
    strides = [2**power for power in range(int(lengths.max() - 1).bit_length())]
    levels = [indices[(offsets % (2 * stride) == 0) & (offsets + stride < sizes)] for stride in strides]
    pair_count = min(_MAX_PAIRS_PER_STEP, max(map(len, levels), default=1))
    # A step with fewer pairs repeats some of them, which then write the same values twice.
    steps = [
        np.resize(step, pair_count) + np.array([[0], [stride]])
        for stride, level in zip(strides, levels, strict=True)
        for step in np.split(level, range(pair_count, len(level), pair_count))
    ]
    is_batched = tuple(map(bool, get_batch_shapes(summaries)))
    pairs = np.array(steps, int).reshape(-1, 2, pair_count)
    return _merge_pairs(is_batched, summaries, pairs, starts)


@cached_jit(static_argnums=0)
def _merge_pairs(
    is_batched: tuple[bool, ...], summaries: Summary, pairs: Any, result_indices: Any
) -> Summary:
    """At each step, merge the summaries at `pairs[step, 1]` into those at `pairs[step, 0]`."""
    leaves, rebuild = select_leaves(lambda summary: summary, (summaries,), is_batched)

    def run_step(leaves: list[Any], step: Any) -> tuple[list[Any], None]:
        first, second = (rebuild([leaf[indices] for leaf in leaves]) for indices in step)
        merged = itertools.compress(jax.tree.leaves(first._merge(second)), is_batched)
        return [leaf.at[step[0]].set(rows) for leaf, rows in zip(leaves, merged, strict=True)], None

    if len(pairs):
        leaves = lax.scan(run_step, leaves, pairs)[0]
    return rebuild([leaf[result_indices] for leaf in leaves])
