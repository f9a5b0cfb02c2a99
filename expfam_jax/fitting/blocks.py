"""Summaries that are computed block by block: from a stream of chunks, or from shards on several devices."""

import itertools
from collections.abc import Iterable

import jax.numpy as jnp

from expfam_jax.core.settings import is_cpu_backend
from expfam_jax.execution.batching import round_down_to_power_of_two
from expfam_jax.execution.devices import get_transfer_size
from expfam_jax.execution.rows import Stream, iterate_blocks
from expfam_jax.family import Family
from expfam_jax.fitting.dispatch import summarize_observations
from expfam_jax.fitting.summaries.base import Summary
from expfam_jax.fitting.summaries.data import Observations
from expfam_jax.fitting.summaries.merging import map_error_rows

# On a CPU, one compiled call reads a block of this many numbers.
_BLOCK_SIZE = 2**19
# It evaluates phi in tiles of this many numbers, which fit in the CPU's cache.
_TILE_SIZE = 2**17
_MIN_BLOCK_LENGTH, _MIN_TILE_LENGTH = 16, 256


def summarize_chunks(
    family: Family, chunks: Iterable[Observations], row_count: int = 0
) -> Summary | Observations:
    """Return the summary of `chunks`, or their observations if those do not fill one block.

    `row_count` is the length of the progress bar, or 0 if it is unknown.
    """
    block_size = get_transfer_size(_BLOCK_SIZE)
    get_length = lambda chunk: max(
        _MIN_BLOCK_LENGTH, round_down_to_power_of_two(block_size // chunk.row_size)
    )
    blocks = iterate_blocks(chunks, get_length, row_count)
    first = next(blocks)
    if first.length < get_length(first):
        return first._replace(first_row=None)
    stream = Stream(itertools.chain([first], blocks), row_count, is_threaded=True)
    tile_size = _TILE_SIZE if is_cpu_backend() else block_size
    tile_length = max(_MIN_TILE_LENGTH, round_down_to_power_of_two(tile_size // family.size))
    return summarize_blocks(first._replace(source=stream), family, tile_length)


def summarize_blocks(observations: Observations, family: Family, tile_length: int | None = None) -> Summary:
    """Return the summary of all the blocks of `observations`."""
    return observations.reduce_blocks(
        _summarize_tile, family, merge=_merge_summaries, tile_length=tile_length
    )


def _summarize_tile(family: Family, tile: Observations) -> Summary:
    summary = summarize_observations(family, tile._replace(first_row=None))
    return map_error_rows(summary, lambda row: tile.to_global_index(jnp.minimum(row, tile.length - 1)))


def _merge_summaries(first: Summary, second: Summary) -> Summary:
    return first._merge(second)
