"""Reductions over plain arrays give the same value for every source and tile length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from expfam_jax.execution.rows import Shards, Stream, WeightedRows, iterate_blocks, join_tiles

from meshes import sharded

rng = np.random.default_rng(0)
VALUES, WEIGHTS = rng.uniform(1, 2, (92, 3)), rng.integers(1, 4, 92).astype(float)
VALUES[[50, 80], 0] = 0.5


def sum_values(rows):
    return rows.weights @ rows.values


def find_minimum(rows):
    values = jnp.where(rows.weights == 0, jnp.inf, rows.values[:, 0])
    return jnp.min(values), jnp.int32(rows.to_global_index(jnp.argmin(values)))


def select_first_minimum(first, second):
    return jax.tree.map(lambda a, b: jnp.where(first[0] <= second[0], a, b), first, second)


def reduce_in_tiles(rows):
    minimum = rows.reduce_blocks(find_minimum, merge=select_first_minimum, tile_length=5)
    return rows.reduce_blocks(sum_values, tile_length=5), minimum, rows.row_count


def read_blocks():
    chunks = map(WeightedRows, np.split(VALUES, [1, 60]), np.split(WEIGHTS, [1, 60]))
    return list(iterate_blocks(chunks, lambda _: 17))


@pytest.mark.parametrize("location", ["memory", "stream", "threaded stream", "shards"])
def test_reduction_counts_each_row_once_and_in_order(location):
    if location == "memory":
        outputs = reduce_in_tiles(WeightedRows(VALUES, WEIGHTS))
    elif location == "shards":
        rows = WeightedRows(sharded(VALUES, "d"), WEIGHTS)
        outputs = Shards.infer(rows, guess=False).run(reduce_in_tiles, rows, ())
    else:
        stream = Stream(blocks := read_blocks(), len(VALUES), is_threaded=location != "stream")
        outputs = stream.run(reduce_in_tiles, blocks[0]._replace(source=stream), ())
    total, minimum, row_count = outputs
    assert_allclose(total, WEIGHTS @ VALUES, rtol=1e-14)
    assert (*minimum, row_count) == (0.5, 50, 92)


def test_blocks_have_one_length_for_any_chunks():
    blocks = read_blocks()
    assert [block.length for block in blocks] == [17] * 5 + [7]
    assert [block.first_row for block in blocks] == list(range(0, 92, 17))
    assert_array_equal(np.concatenate([block.values for block in blocks]), VALUES)


@pytest.mark.parametrize("tile_length", [5, 23, 50])
def test_joined_tiles_hold_each_row_once(tile_length):
    tiles = WeightedRows(VALUES).map_tiles(lambda tile: tile.values.T, tile_length)
    assert_array_equal(join_tiles(tiles, len(VALUES)), VALUES.T)


def test_padding_has_weight_zero():
    rows = WeightedRows(VALUES[:2])
    assert rows.pad_rows(3).weights.tolist() == [1, 1, 0]
    batch = rows.take_rows(np.array([[1, 0], [0, 0]]), np.array([[True, True], [True, False]]))
    assert batch.weights.tolist() == [[1, 1], [1, 0]]
    assert_array_equal(batch.values[0], VALUES[1::-1])
