"""Where an array lives: on the host, on one device, or sharded over a mesh."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from expfam_jax.core.settings import is_cpu_backend

# The bytes of input that are processed at once: on a CPU, and as a fraction of an accelerator's memory.
# Memory that is no larger than the first is used again by the allocator, rather than mapped afresh.
_CPU_BYTES, _ACCELERATOR_MEMORY_FRACTION = 30 * 2**20, 1 / 16
_ACCELERATOR_FACTOR, _TRANSFER_FACTOR = 2**9, 2**4


def get_block_size(cpu_size: int) -> int:
    """Return the size of a block, given the one that a CPU keeps in its cache. An accelerator needs more."""
    return cpu_size if is_cpu_backend() else cpu_size * _ACCELERATOR_FACTOR


def get_transfer_size(cpu_size: int) -> int:
    """Return the size of a block of a stream. The host holds several, so an accelerator's grows little."""
    return cpu_size if is_cpu_backend() else cpu_size * _TRANSFER_FACTOR


def get_memory_budget() -> int:
    """Return how many bytes of the user's data may be on a device at once."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return _CPU_BYTES if limit is None else int(limit * _ACCELERATOR_MEMORY_FRACTION)


def get_mesh_sharding(leaf: Any) -> NamedSharding | None:
    """Return the sharding of `leaf` if it is on several devices, which it is not inside `shard_map`."""
    sharding = (
        jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    )
    has_several_devices = isinstance(sharding, NamedSharding) and sharding.mesh.size > 1
    return sharding if has_several_devices and not sharding.mesh.manual_axes else None  # type: ignore[union-attr]


def to_numpy(leaf: Any) -> np.ndarray:
    """Convert `leaf` to a NumPy array. If other processes hold parts of it, they must all call this."""
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        return multihost_utils.process_allgather(leaf, tiled=True)
    return np.asarray(leaf)


def gather_to_host(tree: Any) -> Any:
    """Move to the host every leaf that is on a mesh and is not traced."""
    should_move = lambda leaf: get_mesh_sharding(leaf) and not isinstance(leaf, jax.core.Tracer)
    return jax.tree.map(lambda leaf: to_numpy(leaf) if should_move(leaf) else leaf, tree)


class MeshLayout(NamedTuple):
    """How some axes, which several arrays have in common, are partitioned over a mesh."""

    mesh: Any
    spec: tuple[Any, ...]
    """For each axis, the axes of the mesh that it is partitioned along, or None."""

    @classmethod
    def infer(
        cls, leaves: Sequence[Any], leaf_axes: Sequence[Sequence[int | None]], *, guess: bool
    ) -> "MeshLayout | None":
        """Return the layout of the first leaf that is partitioned along one of its `leaf_axes`, or None.

        Under `jit`, an array on Auto axes hides its partitioning. With `guess`, it is then taken to be
        partitioned along the first of those axes that the mesh divides. A wrong guess costs only time.
        """
        for leaf, axes in zip(leaves, leaf_axes, strict=True):
            if (sharding := get_mesh_sharding(leaf)) is None:
                continue
            mesh, partitions = sharding.mesh, dict(enumerate(sharding.spec))
            spec = [None if axis is None else partitions.get(axis) for axis in axes]
            if guess and isinstance(leaf, jax.core.Tracer) and AxisType.Explicit not in mesh.axis_types:
                divisible = [
                    j for j, axis in enumerate(axes) if axis is not None and leaf.shape[axis] % mesh.size == 0
                ]
                spec = [mesh.axis_names if [j] == divisible[:1] else None for j in range(len(axes))]
            if any(spec):
                return cls(mesh, tuple(spec))
        return None

    @property
    def shard_count(self) -> int:
        """The number of different shards."""
        return math.prod(self.mesh.shape[name] for name in jax.tree.leaves(self.spec))

    def get_spec(self, leaf_axes: Sequence[int | None]) -> PartitionSpec:
        """Return the spec of a leaf that has the common axes at `leaf_axes`."""
        partitions = {
            axis: partition for axis, partition in zip(leaf_axes, self.spec, strict=True) if axis is not None
        }
        return PartitionSpec(*map(partitions.get, range(max(partitions, default=-1) + 1)))

    def reshard(self, leaf: Any, spec: PartitionSpec) -> Any:
        """Return `leaf`, partitioned by `spec`."""
        sharding = NamedSharding(self.mesh, spec)
        if not isinstance(leaf, jax.core.Tracer) and isinstance(self.mesh, jax.sharding.Mesh):
            return jax.device_put(leaf, sharding)
        return jax.sharding.reshard(leaf, sharding) if AxisType.Explicit in self.mesh.axis_types else leaf

    def map_shards(
        self, function: Callable[..., Any], args: Any, specs: Sequence[PartitionSpec], out_spec: PartitionSpec
    ) -> Any:
        """Run `function(*args)` on each device's shards, within one program, with a spec for each leaf."""
        leaves, structure = jax.tree.flatten(args)
        run_shard = lambda *leaves: function(*jax.tree.unflatten(structure, leaves))
        # Otherwise a loop that starts from a constant fails the check of its carry's type.
        mapped_function = jax.shard_map(
            run_shard, mesh=self.mesh, in_specs=tuple(specs), out_specs=out_spec, check_vma=False
        )
        return mapped_function(*map(self.reshard, leaves, specs))


def get_batch_axes(shapes: Sequence[tuple[int, ...]], shape: tuple[int, ...]) -> list[list[int | None]]:
    """Return where each leaf has each axis of a batch of `shape`, given the leaves' leading `shapes`."""
    return [
        [
            j + len(leading) if -j <= len(leading) and leading[j] == shape[j] else None
            for j in range(-len(shape), 0)
        ]
        for leading in shapes
    ]
