"""Reductions over the rows of data, which are in memory, streamed or sharded.

A caller writes a function of some rows, and a function that merges two of its values. `Rows.reduce_blocks`
applies them on two levels. A *block* is what one device holds at once: all the rows, a range of a `Stream`,
or one of the `Shards`. A *tile* is the part of a block that one iteration of a compiled loop reads.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Protocol, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.tree_util import Partial

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Pytree, field, get_namespace, is_traced, select_tree, static
from expfam_jax.core.settings import is_cpu_backend
from expfam_jax.execution.cpu import get_core_count, jit_single_threaded, map_in_threads
from expfam_jax.execution.devices import MeshLayout, gather_to_host, get_batch_axes, get_mesh_sharding
from expfam_jax.execution.memory import allocate_aligned, release_pages
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.progress import show_progress
from expfam_jax.execution.vectorize import broadcast_batch_shapes, get_batch_shapes

RowsType = TypeVar("RowsType", bound="Rows")
Merge: TypeAlias = Callable[[Any, Any], Any]
"""An associative function of the values of two consecutive ranges of rows."""

# The index of a row is an int32.
_MAX_ROW_INDEX = 2**31 - 1


def add_trees(first: Any, second: Any) -> Any:
    """Add each pair of leaves. This is the default `Merge`."""
    return jax.tree.map(lax.add, first, second)


class DataSource(Protocol):
    """The blocks of some `Rows`, whose own arrays hold only one block or a sample."""

    def run(self, function: Callable[..., Any], rows: Any, args: Any, has_row_outputs: bool = False) -> Any:
        """Return `function(rows, *args)`, which may call `rows.reduce_blocks` any number of times.

        If `has_row_outputs`, the outputs have the rows on their first axis. `function` must be hashable.
        """

    def reduce_blocks(self, rows: Any, map_block: Callable[[Any], Any], merge: Merge) -> Any:
        """Merge the values of `map_block`, a pytree, on all the blocks."""

    def count_rows(self, rows: Any) -> int:
        """Return the number of rows in all the blocks."""


class Rows(Pytree):
    """A pytree in which some fields have an axis of rows. A subclass defines `row_axes`."""

    first_row: Any = field(core_ndim=0, default=None, kw_only=True)
    """For a block or a tile, the index of its first row among all the rows."""
    source: DataSource | None = dataclasses.field(default=None, kw_only=True)
    """None if the arrays hold all the rows."""
    weight_field: ClassVar[str] = "weights"
    """The field with the weight of each row on its last axis. None stands for weights of 1."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    @property
    def row_axes(self) -> dict[str, int]:
        """The row axis of each field that has rows, by its name. The first is never None."""
        raise NotImplementedError

    @property
    def length(self) -> int:
        """The number of rows in the arrays."""
        array, axis = self.list_arrays()[0]
        return array.shape[axis]

    @property
    def row_count(self) -> int:
        """The number of rows in all the blocks."""
        return self.length if self.source is None else self.source.count_rows(self)

    @property
    def row_size(self) -> int:
        """The number of entries in one row of all the arrays together."""
        return sum(array.size // array.shape[axis] for array, axis in self.list_arrays())

    def reduce_blocks(
        self,
        function: Callable[..., Any],
        *args: Any,
        merge: Merge = add_trees,
        tile_length: int | None = None,
    ) -> Any:
        """Merge the values of `function(*args, rows)` over all the rows, in tiles of about `tile_length`.

        `function` must ignore rows of weight 0 if there are tiles. A stream caches compiled code by
        `function` and `merge`, so they must then not be closures.
        """
        map_block = _TileLoop(Partial(function, *args), merge, tile_length)
        return map_block(self) if self.source is None else self.source.reduce_blocks(self, map_block, merge)

    def map_tiles(self, function: Callable[[Self], Any], tile_length: int) -> Any:
        """Stack the values of `function` on the tiles that `reduce_blocks` makes of the arrays."""
        length = get_tile_length(self.length, tile_length)
        return lax.map(lambda index: function(self._slice_tile(index, length)), _list_tiles(self, length))

    def to_global_index(self, row: Any) -> Any:
        """Convert the index of a row in the arrays to its index among all the rows."""
        return row if self.first_row is None else self.first_row + row

    def list_arrays(self) -> list[tuple[Any, int]]:
        """Return each array that has rows, with its row axis."""
        axes = self.row_axes.items()
        return [(array, axis) for name, axis in axes for array in jax.tree.leaves(getattr(self, name))]

    def map_rows(self, function: Callable[..., Any], *others: Self) -> Self:
        """Apply `function` to each array that has rows, and to the same array of any `others`."""
        names = [name for name in self.row_axes if getattr(self, name) is not None]
        get_fields = lambda rows: {name: getattr(rows, name) for name in names}
        return self._replace(**jax.tree.map(function, *map(get_fields, (self, *others))))

    def take_rows(self, indices: np.ndarray, is_kept: np.ndarray) -> Self:
        """Index one data set by `indices`, which may be a batch. The weight is 0 unless `is_kept`."""
        return self.map_rows(lambda array: array[indices])._mask_rows(is_kept)

    def pad_rows(self, length: int) -> Self:
        """Return NumPy arrays of `length` rows, in which the new rows are zeros and have weight 0."""

        def pad_array(array: Any, axis: int) -> np.ndarray:
            padded = np.zeros(_resize_axis(array.shape, axis, length), array.dtype)
            _slice_axis(padded, axis, 0, array.shape[axis])[...] = array
            return padded

        is_weighted = getattr(self, self.weight_field) is not None
        ones = {} if is_weighted else {self.weight_field: np.ones(self.length, get_precision().dtype)}
        return self._replace(**ones)._map_with_axes(pad_array)

    def replace_rows(self, block: Self) -> Self:
        """Return the rows of `block`, without any array that `self` lacks, and the other fields of `self`."""
        arrays = {
            name: None if getattr(self, name) is None else getattr(block, name) for name in self.row_axes
        }
        return self._replace(source=None, first_row=block.first_row, **arrays)

    def _slice_tile(self, index: Any, length: int) -> Self:
        """Return a tile. The last overlaps the previous one with weight 0, so that no array is padded."""
        start = jnp.minimum(index * length, self.length - length)
        tile = self._map_with_axes(
            lambda array, axis: lax.dynamic_slice_in_dim(
                array, start, length, axis, allow_negative_indices=False
            )
        )._replace(first_row=self.to_global_index(start))
        return tile._mask_rows(start + jnp.arange(length) >= index * length) if self.length % length else tile

    def _mask_rows(self, is_kept: Any) -> Self:
        weights = getattr(self, self.weight_field)
        xp: Any = jnp if is_traced((weights, is_kept)) else np
        weights = xp.where(is_kept, get_precision().dtype(1) if weights is None else weights, 0)
        return self._replace(**{self.weight_field: weights})

    def _map_with_axes(self, function: Callable[[Any, int], Any]) -> Self:
        map_field = lambda name, axis: jax.tree.map(lambda array: function(array, axis), getattr(self, name))
        return self._replace(**{name: map_field(name, axis) for name, axis in self.row_axes.items()})


class WeightedRows(Rows):
    """Any tree of arrays with the rows on their first axis."""

    values: Any
    weights: Any = None

    @property
    def row_axes(self) -> dict[str, int]:
        return {"values": 0, "weights": 0}


def get_tile_length(row_count: int, max_length: int) -> int:
    """Return the length of the fewest equal tiles that cover the rows. Two tiles do not amortize a loop."""
    tile_count = math.ceil(row_count / max_length)
    return row_count if tile_count <= 2 else math.ceil(row_count / tile_count)


def join_tiles(values: Any, row_count: int) -> Any:
    """Concatenate values of `Rows.map_tiles`, from `(..., tiles, k, length)` to `(..., k, row_count)`."""
    *batch_shape, _, size, length = values.shape
    joined = values.swapaxes(-3, -2).reshape(*batch_shape, size, -1)
    last_count = (row_count - 1) % length + 1
    return get_namespace(values).concatenate([joined[..., :-length], joined[..., -last_count:]], axis=-1)


class _TileLoop(Pytree):
    """A function of a block, which merges the values of `map_tile` in a compiled loop."""

    map_tile: Partial
    merge: Merge = static()
    max_length: int | None = static()

    def __call__(self, block: Rows) -> Any:
        length = get_tile_length(block.length, self.max_length or block.length)
        if length == block.length:
            return self.map_tile(block)
        # With `jit`, the tile is traced once for its shapes and for the loop.
        compute_value = jax.jit(lambda index: self.map_tile(block._slice_tile(index, length)), inline=True)

        def merge_tile(total: Any, index: Any) -> tuple[Any, None]:
            merged = self.merge(total, value := compute_value(index))
            # The loop starts from zeros, which are the identity only of a sum.
            return merged if self.merge is add_trees else select_tree(index == 0, value, merged), None

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute_value, np.int32(0)))
        return lax.scan(merge_tile, zeros, _list_tiles(block, length))[0]


def iterate_blocks(
    chunks: Iterable[RowsType], get_length: Callable[[RowsType], int], row_count: int = 0
) -> Iterator[RowsType]:
    """Yield the rows of `chunks` in new arrays of the working dtype, so that a source may reuse its buffers.

    Each block except the last has `get_length(first_chunk)` rows, so that they share one compiled program.
    `row_count` is the length of the progress bar, or 0 if it is unknown.
    """
    expected_shapes, length, read_count, dtype = None, 0, 0, get_precision().dtype
    allocate = lambda array, axis: allocate_aligned(_resize_axis(array.shape, axis, length), dtype)
    with show_progress("Reading", "rows") as progress:
        progress.set_remaining(row_count)
        for chunk in chunks:
            if (shapes := _get_row_shapes(chunk)) != (expected_shapes or shapes):
                raise ValueError(
                    f"Without the row axis, one chunk has the shapes {expected_shapes} and another has "
                    f"{shapes}."
                )
            expected_shapes, length = shapes, length or get_length(chunk)
            chunk, start = chunk.map_rows(np.asarray), 0
            while count := min(chunk.length - start, length - (filled_count := read_count % length)):
                if not filled_count:
                    first_row = np.int32(min(read_count, _MAX_ROW_INDEX - length))
                    block = chunk._map_with_axes(allocate)._replace(first_row=first_row)
                for (target, axis), (array, _) in zip(block.list_arrays(), chunk.list_arrays(), strict=True):
                    _slice_axis(target, axis, filled_count, count)[...] = _slice_axis(
                        array, axis, start, count
                    )
                    release_pages(array)
                start, read_count = start + count, read_count + count
                if not read_count % length:
                    yield block
                    progress.advance(length)
        if expected_shapes is None:
            raise ValueError("The chunks hold no rows. A generator is empty once it has been read.")
        if filled_count := read_count % length:
            yield block._map_with_axes(lambda array, axis: _slice_axis(array, axis, 0, filled_count))


class Stream(Pytree):
    """A `DataSource` whose blocks are read by a Python loop, once for each reduction."""

    reader: Iterable[Any] | None = static(default=None)
    """The blocks, as `iterate_blocks` yields them; or None if the arrays in memory are the only block."""
    row_count: int = static(default=0)
    """The number of rows of `reader`, or 0 if it is unknown."""
    is_threaded: bool = static(default=False)
    """Whether each block runs on one core, and the last is padded. No argument may then be traced."""
    preprocess: Any = None
    """A function that is applied to each block first, or None."""

    def run(self, function: Callable[..., Any], rows: Rows, args: Any, has_row_outputs: bool = False) -> Any:
        if has_row_outputs:
            values = self._map_blocks(rows, Partial(function), *args)
            return jax.tree.map(lambda *arrays: np.concatenate(arrays), *values)
        # A trace would hold every block as a constant. With jit off, Python runs the loops of `function`.
        with jax.disable_jit():
            return function(rows, *args)

    def reduce_blocks(self, rows: Rows, map_block: Callable[[Any], Any], merge: Merge) -> Any:
        # Merging values of equally many blocks makes the rounding error grow only as the log of their number.
        stack: list[Any] = []
        with jax.disable_jit(False):
            for count, value in enumerate(self._map_blocks(rows, map_block), 1):
                for _ in range((count & -count).bit_length() - 1):
                    value = _merge_values(merge, stack.pop(), value)
                stack.append(value)
            return functools.reduce(lambda later, earlier: _merge_values(merge, earlier, later), stack[::-1])

    def count_rows(self, rows: Rows) -> int:
        return rows.length if self.reader is None else self.row_count

    def preprocess_blocks(self, rows: RowsType, function: Partial) -> RowsType:
        """Apply `function` to the arrays of `rows` now, and to each block when it is read."""
        with jax.disable_jit(False):
            sample = _map_block(function, None, rows._replace(source=None))
        return sample._replace(source=self._replace(preprocess=function))

    def _map_blocks(self, rows: Rows, function: Callable[..., Any], *args: Any) -> Iterator[Any]:
        """Yield each `function(block, *args)`. The next block is read while a device works on this one."""
        blocks = map(rows.replace_rows, [rows] if self.reader is None else self.reader)
        if self.is_threaded:
            compiled = _map_block_on_one_core if is_cpu_backend() else _map_block
            pad = lambda block: block if block.length == rows.length else block.pad_rows(rows.length)
            run_block = lambda block: jax.block_until_ready(
                compiled(function, self.preprocess, pad(block), *args)
            )
            yield from map_in_threads(run_block, blocks, 1 + (get_core_count() if is_cpu_backend() else 2))
            return
        value = None
        for block in blocks:
            jax.block_until_ready(value)
            yield (value := _map_block(function, self.preprocess, block, *args))


class Shards(Pytree):
    """A `DataSource` with a block on each device. Only the values of a reduction are transferred."""

    layout: MeshLayout = static()
    """The partitioning of any batch axes, and then of the rows."""

    @classmethod
    def infer(cls, rows: Rows, *, guess: bool) -> "Shards | None":
        """Return the shards of `rows`, or None if they are not partitioned. See `MeshLayout.infer`."""
        if not any(map(get_mesh_sharding, leaves := jax.tree.leaves(rows))):
            return None
        layout = MeshLayout.infer(leaves, _get_leaf_axes(rows), guess=guess)
        return cls(layout) if layout and layout.spec[-1] else None

    def run(self, function: Callable[..., Any], rows: Rows, args: Any, has_row_outputs: bool = False) -> Any:
        outputs = _run_on_shards(function, self.layout, has_row_outputs, rows, gather_to_host(args))
        return outputs if has_row_outputs else gather_to_host(outputs)

    def reduce_blocks(self, rows: Rows, map_block: Callable[[Any], Any], merge: Merge) -> Any:
        mesh_axes = self.layout.spec[-1]
        value = map_block(rows._replace(source=None, first_row=lax.axis_index(mesh_axes) * rows.length))
        if merge is add_trees:
            return lax.psum(value, mesh_axes)
        values = lax.all_gather(value, mesh_axes)
        first, others = (jax.tree.map(lambda leaf, i=index: leaf[i], values) for index in (0, slice(1, None)))
        return lax.scan(lambda total, value: (merge(total, value), None), first, others)[0]

    def count_rows(self, rows: Rows) -> int:
        return rows.length * lax.axis_size(self.layout.spec[-1])


@cached_jit(static_argnums=(0, 1, 2))
def _run_on_shards(
    function: Callable[..., Any], layout: MeshLayout, has_row_outputs: bool, rows: Rows, args: Any
) -> Any:
    def gather_batch(leaf: Array, batch_shape: tuple[int, ...]) -> Array:
        for axis, mesh_axes in enumerate(layout.spec[:-1] if batch_shape else ()):
            leaf = lax.all_gather(leaf, mesh_axes, axis=axis, tiled=True) if mesh_axes else leaf
        return leaf

    def run_shard(rows: Rows, args: Any) -> Any:
        leaves, structure = jax.tree.flatten(outputs := function(rows._replace(source=Shards(layout)), *args))
        return jax.tree.unflatten(structure, map(gather_batch, leaves, get_batch_shapes(outputs)))

    specs = [*map(layout.get_spec, _get_leaf_axes(rows)), *(PartitionSpec() for _ in jax.tree.leaves(args))]
    out_spec = PartitionSpec(*layout.spec) if has_row_outputs else PartitionSpec()
    return layout.map_shards(run_shard, (rows, args), specs, out_spec)


def _get_leaf_axes(rows: Rows) -> list[list[int | None]]:
    """Return where each leaf has each batch axis, and then the row axis."""
    shapes = get_batch_shapes(rows)
    has_rows = [path[0].name in rows.row_axes for path, _ in jax.tree.leaves_with_path(rows)]
    leaves = zip(get_batch_axes(shapes, broadcast_batch_shapes(shapes)), shapes, has_rows, strict=True)
    return [[*batch_axes, len(shape) if is_row_array else None] for batch_axes, shape, is_row_array in leaves]


def _list_tiles(block: Rows, length: int) -> np.ndarray:
    return np.arange(math.ceil(block.length / length), dtype=np.int32)


def _apply_to_block(function: Callable[..., Any], preprocess: Any, block: Rows, *args: Any) -> Any:
    return function(block if preprocess is None else preprocess(block), *args)


_map_block, _map_block_on_one_core = cached_jit(_apply_to_block), jit_single_threaded(_apply_to_block)


@cached_jit(static_argnums=0)
def _merge_values(merge: Merge, first: Any, second: Any) -> Any:
    return merge(first, second)


def _get_row_shapes(rows: Rows) -> dict[str, tuple[int, ...]]:
    shapes = rows._map_with_axes(lambda array, axis: array.shape[:axis] + array.shape[axis + 1 :])
    return {name: shape for name in rows.row_axes if (shape := getattr(shapes, name)) is not None}


def _resize_axis(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _slice_axis(array: np.ndarray, axis: int, start: int, count: int) -> np.ndarray:
    return array[(slice(None),) * axis + (slice(start, start + count),)]
