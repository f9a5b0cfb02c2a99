"""Summaries of long-format data: one for each group label, with no group padded to the longest."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax.core.pytree import is_traced
from expfam_jax.data import streams
from expfam_jax.data.alignment import require_same_index
from expfam_jax.data.groups import Grouping, GroupLabels
from expfam_jax.execution.batching import round_down_to_power_of_two
from expfam_jax.execution.devices import gather_to_host
from expfam_jax.family import Family
from expfam_jax.fitting.dispatch import summarize_observations
from expfam_jax.fitting.summaries.base import Summary
from expfam_jax.fitting.summaries.data import Observations
from expfam_jax.fitting.summaries.merging import map_error_rows, merge_segments

_MIN_BLOCK_ROWS = 16


def summarize_groups(family: Family, x: Any, weights: Any, groups: Any) -> Summary:
    """Return a batch of summaries, one for each label in `groups`, in sorted order."""
    if isinstance(x, Summary) or streams.is_stream(x):
        raise TypeError(
            f"groups needs x as an array, but x is a {type(x).__name__}. A summary that was made with groups "
            "keeps them."
        )
    if is_traced(groups):
        raise TypeError("groups set the shape of the result, so they cannot be traced. Close over them.")
    require_same_index(x=x, weights=weights, groups=groups)
    observations = gather_to_host(Observations.from_arguments(family.support, x, weights))
    if any(observations.row_axes.values()):
        shapes = jax.tree.map(np.shape, observations)
        raise ValueError(
            f"With groups, x must have one row for each label and no batch axes, but its shape is {shapes.x}"
            + ("." if weights is None else f", and that of weights is {shapes.weights}.")
        )
    grouping = Grouping.from_labels(groups, "groups", np.ones(len(observations.x), bool))
    summarize = _summarize_in_blocks if family._is_exponential else _summarize_by_size
    return summarize(family, observations, grouping)._replace(_labels=GroupLabels(grouping.labels))


def _summarize_in_blocks(family: Family, observations: Observations, grouping: Grouping) -> Summary:
    """Split each group into blocks of about the mean group size, and merge the summaries of its blocks."""
    mean_size = round_down_to_power_of_two(2 * len(grouping.order) // len(grouping.sizes) - 1)
    rows, is_row, block_counts = grouping.split_into_blocks(max(_MIN_BLOCK_ROWS, mean_size))
    return merge_segments(_summarize_rows(family, observations, rows, is_row), block_counts)


def _summarize_by_size(family: Family, observations: Observations, grouping: Grouping) -> Summary:
    """Summarize groups of similar size in one batch, for a family whose summaries cannot be merged."""
    labels, order, sizes = grouping
    lengths, summaries = 8 ** np.ceil(np.log2(np.maximum(sizes, 64)) / 3).astype(int), []
    for length in np.unique(lengths).tolist():
        is_selected = lengths == length
        selection = Grouping(labels[is_selected], order[np.repeat(is_selected, sizes)], sizes[is_selected])
        summaries.append(_summarize_rows(family, observations, *selection.split_into_blocks(length)[:2]))
    indices = np.argsort(np.argsort(lengths, kind="stable"))
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[indices], *summaries)


def _summarize_rows(
    family: Family, observations: Observations, rows: np.ndarray, is_row: np.ndarray
) -> Summary:
    """Return a summary for each row of the index matrix `rows`. A data error names its original row."""
    summaries = summarize_observations(family, observations.take_rows(rows, is_row))
    xp: Any = jnp if is_traced(summaries) else np

    def to_original_row(row: Any) -> Any:
        indices = xp.clip(xp.asarray(row), 0, rows.shape[1] - 1)[:, None]
        return xp.take_along_axis(rows, indices, 1)[:, 0].astype(np.int32)

    return map_error_rows(summaries, to_original_row)
