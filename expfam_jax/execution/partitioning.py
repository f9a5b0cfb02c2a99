"""A batch that is partitioned: into a shard on each device, or into blocks that fit in memory."""

import concurrent.futures
import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from expfam_jax.core.settings import is_cpu_backend, with_current_settings
from expfam_jax.execution.batching import is_transformed
from expfam_jax.execution.devices import (
    MeshLayout,
    gather_to_host,
    get_batch_axes,
    get_memory_budget,
    get_mesh_sharding,
)
from expfam_jax.execution.memory import release_pages, to_jax_dtype
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.progress import show_progress
from expfam_jax.execution.vectorize import broadcast_batch_shapes, get_batch_shapes

# No device has a memory budget below this many bytes, so a smaller batch need not query it.
_MIN_MEMORY_BUDGET = 2**16


def run_partitioned(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, whose outputs all start with the batch axes of `args`.

    If that batch is sharded, each device works on its own elements alone, and the outputs are sharded too.
    `function` must be hashable, since compiled code is cached by it.
    """
    leaves = jax.tree.leaves(args)
    is_sharded = any(map(get_mesh_sharding, leaves))
    size = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray))
    if not is_sharded and (size <= _MIN_MEMORY_BUDGET or size <= get_memory_budget()):
        return function(*args)
    shapes = get_batch_shapes(args)
    shape = broadcast_batch_shapes(shapes)
    batch_axes, is_staged = get_batch_axes(shapes, shape), is_transformed(leaves)
    if not is_sharded:
        return function(*args) if is_staged else _run_in_blocks(function, args, batch_axes, shape)
    if (layout := MeshLayout.infer(leaves, batch_axes, guess=True)) is None:
        return function(*gather_to_host(args))
    specs = tuple(map(layout.get_spec, batch_axes))
    if is_staged:
        return _run_shard_map(function, layout, specs, args)
    return _run_each_shard(lambda *args: run_partitioned(function, *args), args, layout, specs, shape)


@cached_jit(static_argnums=(0, 1, 2))
def _run_shard_map(function: Callable[..., Any], layout: MeshLayout, specs: Any, args: Any) -> Any:
    return layout.map_shards(function, args, specs, PartitionSpec(*layout.spec))


def _run_each_shard(
    function: Callable[..., Any], args: Any, layout: MeshLayout, specs: Any, shape: tuple[int, ...]
) -> Any:
    """Each shard is a call of its own, so that a later stage is compiled and run only where it is needed."""
    leaves, structure = jax.tree.flatten(args)
    leaves = [
        layout.reshard(leaf, spec) if get_mesh_sharding(leaf) else leaf
        for leaf, spec in zip(leaves, specs, strict=True)
    ]
    devices = layout.mesh.local_devices

    def get_shard(device: Any, leaf: Any, spec: PartitionSpec) -> Any:
        if get_mesh_sharding(leaf):
            local = next(shard.data for shard in leaf.addressable_shards if shard.device == device)
            return (
                np.asarray(local) if is_cpu_backend() else local
            )  # a CPU's devices then share their compiled code
        if not any(spec):
            return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf
        return np.asarray(leaf)[NamedSharding(layout.mesh, spec).devices_indices_map(leaf.shape)[device]]

    @with_current_settings
    def run_on_device(device: Any) -> Any:
        context = contextlib.nullcontext() if is_cpu_backend() else jax.default_device(device)
        with jax.set_mesh(None), context:
            parts = [get_shard(device, *pair) for pair in zip(leaves, specs, strict=True)]
            return jax.device_put(function(*jax.tree.unflatten(structure, parts)), device)

    def join_shards(*shards: jax.Array) -> jax.Array:
        sharding = NamedSharding(layout.mesh, PartitionSpec(*layout.spec))
        return jax.make_array_from_single_device_arrays(
            shape + shards[0].shape[len(shape) :], sharding, shards
        )

    # One shard already keeps all of a CPU's cores busy.
    with concurrent.futures.ThreadPoolExecutor(len(devices)) as pool:
        return jax.tree.map(join_shards, *(map if is_cpu_backend() else pool.map)(run_on_device, devices))


def _run_in_blocks(function: Callable[..., Any], args: Any, batch_axes: Any, shape: tuple[int, ...]) -> Any:
    """Split the first long axis. The last block overlaps the one before, so that all have one shape."""
    leaves, structure = jax.tree.flatten(args)
    axis = next((axis for axis, length in enumerate(shape) if length > 1), None)
    axes = [None if axis is None else local[axis] for local in batch_axes]
    size = sum(leaf.nbytes for leaf, leaf_axis in zip(leaves, axes, strict=True) if leaf_axis is not None)
    if axis is None or size <= get_memory_budget():
        return function(*args)
    count, results = shape[axis], None
    length = math.ceil(count / math.ceil(2 * size / get_memory_budget()))

    def launch_block(start: int) -> tuple[int, slice, Any]:
        rows = slice(min(start, count - length), start + length)
        block = [
            leaf if leaf_axis is None else leaf[_build_index(leaf_axis, rows)]
            for leaf, leaf_axis in zip(leaves, axes, strict=True)
        ]
        return (
            start,
            rows,
            run_partitioned(function, *jax.tree.unflatten(structure, map(to_jax_dtype, block))),
        )

    with show_progress("Batch", "elements") as progress:
        progress.set_remaining(math.prod(shape))
        # Two blocks share the budget, so that one is copied while the device works on the other.
        parts = itertools.chain(map(launch_block, range(0, count, length)), [(0, slice(0), None)])
        for (start, rows, block_results), _ in itertools.pairwise(parts):
            if results is None:
                results = jax.tree.map(
                    lambda leaf: np.empty(shape + leaf.shape[len(shape) :], leaf.dtype), block_results
                )
            for rows_out, local in zip(jax.tree.leaves(results), jax.tree.leaves(block_results), strict=True):
                rows_out[_build_index(axis, rows)] = np.asarray(local)
            release_pages(*leaves)
            progress.advance(min(length, count - start) * math.prod(shape) // count)
    return results


def _build_index(axis: int, rows: slice) -> tuple[slice, ...]:
    return (slice(None),) * axis + (rows,)
