"""A batch of independent problems, run through increasingly robust stages.

Each stage sees only the elements that the last one left pending, so a hard element does not slow the others.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import is_traced, unwrap_batched
from expfam_jax.core.settings import is_cpu_backend, with_standard_promotion
from expfam_jax.execution.accelerator import get_accelerator_width, measure_working_set
from expfam_jax.execution.cpu import get_core_count, jit_single_threaded, map_in_threads
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import broadcast_batch_shapes, get_batch_shapes, map_batched_leaves

# The working set of one block, in numbers, which a CPU keeps in its cache.
_CPU_BLOCK_SIZE = 2**16
_CPU_WIDTH = 32
# The limits of one compiled call: enough to hide its overhead, few enough to distribute.
_MAX_CHUNK_SIZE = 2**18
_MAX_CHUNK_LENGTH = 512
# Up to this many elements run a stage phase by phase. More would amortize one program for the whole stage.
_MAX_PHASED_COUNT = 3


class Stage(NamedTuple):
    """One attempt at a batch element. It must be hashable, since compiled code is cached by it."""

    attempt: Callable[[Any, Any], Any]
    """`attempt(shared, element)` returns a pytree with a boolean `pending`."""
    working_set_size: int | None
    """The working set of one element, in numbers; None if elements gain nothing from `vmap`."""
    min_batch_size: int = 1
    """A smaller batch skips the stage, since it would not amortize the compilation."""
    is_multithreaded: bool = False
    """Whether one element can occupy all the cores, and is worth the compiler's full optimization."""
    has_phases: bool = False
    """Whether `attempt` only joins `jit_phase` functions, and so can be called outside any program."""

    def get_cpu_width(self, count: int) -> int:
        """Return how many of `count` elements a CPU runs under one `vmap`: a power of two."""
        max_width = _CPU_BLOCK_SIZE // (self.working_set_size or _CPU_BLOCK_SIZE)
        # Elements under `vmap` wait for the slowest, which is worth it only if they are very small.
        default_width = _CPU_WIDTH if count >= _MAX_CHUNK_LENGTH else _CPU_WIDTH // 2
        return round_down_to_power_of_two(
            min(max_width, max(default_width, max_width**2 // 512), 4 * _CPU_WIDTH, count)
        )


def run_stages(stages: tuple[Stage, ...], shared: Any, elements: Any) -> Any:
    """Return the result for each of `elements`, whose leaves have one leading axis and any real dtype.

    Outside a JAX transformation, a stage is compiled only once some element needs it, and a CPU uses all its
    cores and returns NumPy arrays. Nothing is differentiated.
    """
    if is_traced((shared, elements)):  # under a plain `grad`, this leaves arrays
        shared, elements = lax.stop_gradient((shared, elements))
    if is_transformed(shared, elements):
        return _run_compiled(stages, shared, elements)
    if not is_cpu_backend():
        return _run_on_accelerator(stages, shared, jax.device_put(elements))
    results, pending = None, np.arange(_count_elements(elements))
    elements = jax.tree.map(np.asarray, elements)
    for stage in _select_stages(stages, elements):
        if results is not None:
            pending = np.flatnonzero(results.pending)
            if not len(pending):
                break
            results = jax.tree.map(lambda leaf: np.require(leaf, requirements="W"), results)
        run = _run_phases if stage.has_phases and len(pending) <= _MAX_PHASED_COUNT else _run_chunks
        results = run(stage, shared, elements, pending, results)
    return results


def update_pending(values: Any, pending: Any, function: Callable[[Any], Any], elements: Any) -> Any:
    """Replace `values` by `function(element)` for each element that is `pending`. The others cost nothing."""
    count = len(pending)
    width = max(count // 32, min(count, _CPU_WIDTH))

    def update_block(state: tuple[Any, Any]) -> tuple[Any, Any]:
        values, pending = state
        (index,) = jnp.nonzero(pending, size=width, fill_value=count)
        guarded_elements = _prevent_hoisting(elements, index) if count == 1 else elements
        block_results = jax.vmap(function)(jax.tree.map(lambda leaf: leaf[index], guarded_elements))
        write_rows = lambda rows, new_rows: rows.at[index].set(new_rows, mode="drop")
        return jax.tree.map(write_rows, values, block_results), write_rows(pending, False)

    return lax.while_loop(lambda state: jnp.any(state[1]), update_block, (values, pending))[0]


def flatten_batch(tree: Any) -> tuple[Any, tuple[int, ...]]:
    """Return `tree` with one leading axis over the whole batch in every leaf, and the shape of the batch."""
    shapes = get_batch_shapes(tree)
    shape = broadcast_batch_shapes(shapes)
    leaves, structure = jax.tree.flatten(unwrap_batched(tree))

    def flatten(leaf: Any, leaf_shape: tuple[int, ...]) -> Any:
        stays_on_device = is_traced(leaf) or (isinstance(leaf, jax.Array) and not is_cpu_backend())
        xp, core_shape = jnp if stays_on_device else np, leaf.shape[len(leaf_shape) :]
        return (
            xp.asarray(leaf) if leaf_shape == shape else xp.broadcast_to(leaf, shape + core_shape)
        ).reshape(math.prod(shape), *core_shape)

    return jax.tree.unflatten(structure, map(flatten, leaves, shapes)), shape


def restore_batch(tree: Any, shape: tuple[int, ...]) -> Any:
    """Invert `flatten_batch`. A small result stays on the host, since moving it takes longer than a fit."""
    tree = jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), tree)
    return jax.device_put(tree) if math.prod(shape) > 4096 else tree


def to_working_dtype(tree: Any) -> Any:
    """Cast every leaf to floats of the working precision."""
    return jax.tree.map(_cast_leaf, tree)


@cached_jit
def to_jax_array(array: Any) -> Any:
    """Convert a NumPy array to a JAX array, several times faster than `jax.device_put` does."""
    return array


def is_transformed(*trees: Any) -> bool:
    """Return True if `trees` hold a tracer, or under an outer `jit` in which they are constants.

    This is the one test of whether a call may read values and run Python between its compiled programs.
    """
    return is_traced(trees) or is_traced(_return_zero())


@cached_jit
def _return_zero() -> Any:
    return 0


def _prevent_hoisting(tree: Any, counter: Any) -> Any:
    """Stop the compiler from moving the work on a batch of one out of its loop, where it would always run."""
    return lax.optimization_barrier((tree, counter))[0]


def _select_stages(stages: tuple[Stage, ...], elements: Any) -> list[Stage]:
    count = _count_elements(elements)
    return [stage for stage in stages if stage.min_batch_size <= count]


def _count_elements(elements: Any) -> int:
    return len(jax.tree.leaves(elements)[0])


def round_down_to_power_of_two(number: int) -> int:
    """Return the greatest power of two that does not exceed `number`, or 1."""
    return 1 << max(number, 1).bit_length() - 1


def round_up_to_power_of_two(count: int) -> int:
    """Return 0 for 0, and otherwise the least power of two that is at least `count`."""
    return count and 1 << (count - 1).bit_length()


def _cast_leaf(leaf: Any) -> Any:
    return leaf if leaf.dtype == get_precision().dtype else leaf.astype(get_precision().dtype)


@cached_jit(static_argnums=0)
def _run_attempt(stage: Stage, shared: Any, element: Any) -> Any:
    """This is jitted so that a stage is traced once, however often its shapes are needed."""
    return stage.attempt(shared, to_working_dtype(element))


def _run_blocks(stage: Stage, shared: Any, elements: Any, count: Any, order: Any = None) -> Any:
    """Return the results of the first `count` elements, taken in `order`, followed by padding."""
    size = _count_elements(elements)
    if is_cpu_backend():
        width = stage.get_cpu_width(size)
    else:
        footprint = stage.working_set_size or measure_working_set(
            functools.partial(_run_attempt, stage, shared), elements
        )
        width = get_accelerator_width(size, footprint)

    def run_block(block: Any, results: Any) -> Any:
        start = jnp.minimum(block * width, size - width)
        slice_block = functools.partial(
            lax.dynamic_slice_in_dim, start_index=start, slice_size=width, allow_negative_indices=False
        )
        is_single_retry = order is not None and size == 1
        guarded_shared, guarded_elements = (
            _prevent_hoisting((shared, elements), block) if is_single_retry else (shared, elements)
        )
        attempt = functools.partial(_run_attempt, stage, guarded_shared)
        selected = jax.tree.map(
            slice_block if order is None else lambda leaf: leaf[slice_block(order)], guarded_elements
        )
        if width > 1:
            block_results = jax.vmap(attempt)(selected)
        else:  # without vmap, branches and loops stay real
            block_results = jax.tree.map(
                lambda leaf: leaf[None], attempt(jax.tree.map(lambda leaf: leaf[0], selected))
            )
        write_rows = functools.partial(
            lax.dynamic_update_slice_in_dim, start_index=start, axis=0, allow_negative_indices=False
        )
        return jax.tree.map(write_rows, results, block_results)

    shapes = jax.eval_shape(
        functools.partial(_run_attempt, stage), shared, jax.tree.map(lambda leaf: leaf[0], elements)
    )
    zeros = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), shapes)
    return lax.fori_loop(0, (count + width - 1) // width, run_block, zeros)


_run_chunk = jit_single_threaded(_run_blocks, static_argnums=0)

_run_heavy_chunk = cached_jit(_run_blocks, static_argnums=0)


def _run_phases(stage: Stage, shared: Any, elements: Any, indices: np.ndarray, results: Any) -> Any:
    """Run one stage on each of `elements[indices]` in turn, and write over their `results`."""
    count = _count_elements(elements)
    for index in indices:
        element = jax.tree.map(lambda leaf, index=index: _cast_leaf(leaf[index, ...]), elements)
        result = jax.tree.map(lambda leaf: np.asarray(leaf)[None], stage.attempt(shared, element))
        if count == 1:
            return result
        results = _write_rows(results, count, [index], result)
    return results


def _run_chunks(stage: Stage, shared: Any, elements: Any, index: np.ndarray, results: Any) -> Any:
    """Run one stage on `elements[index]`, in padded chunks of one shape, and write over their `results`."""
    leaves, structure = jax.tree.flatten(elements)
    count = len(leaves[0])
    rounded_count = 1 if count == 1 else 4 ** math.ceil(math.log2(max(count, 16)) / 2)
    max_length = _MAX_CHUNK_SIZE // sum(leaf[0].size for leaf in leaves)
    capacity = round_down_to_power_of_two(min(_MAX_CHUNK_LENGTH, max_length, rounded_count))
    worker_count = (
        get_core_count() if len(index) * (stage.working_set_size or _CPU_BLOCK_SIZE) > _CPU_BLOCK_SIZE else 1
    )
    worker_count, run_chunk = (1, _run_heavy_chunk) if stage.is_multithreaded else (worker_count, _run_chunk)
    width, round_count = stage.get_cpu_width(capacity), math.ceil(len(index) / (worker_count * capacity))
    size = width * math.ceil(len(index) / (worker_count * round_count * width))

    def run(start: int) -> Any:
        selected = index[start : start + size]
        is_contiguous = len(index) == count >= start + capacity  # and so needs no copy
        rows: Any = (
            slice(start, start + capacity)
            if is_contiguous
            else selected.take(np.arange(capacity), mode="clip")
        )
        chunk = jax.tree.unflatten(structure, [_cast_leaf(leaf[rows]) for leaf in leaves])
        block_results = run_chunk(stage, shared, chunk, len(selected))
        return jax.tree.map(lambda leaf: np.asarray(leaf)[: len(selected)], block_results)

    starts = range(0, len(index), size)
    if results is None and len(starts) == 1:
        return run(0)
    chunks = map(run, starts) if min(worker_count, len(starts)) == 1 else map_in_threads(run, starts)
    for start, block_results in zip(starts, chunks, strict=True):
        results = _write_rows(results, count, index[start : start + size], block_results)
    return results


def _write_rows(results: Any, count: int, indices: Any, new_results: Any) -> Any:
    """Write `new_results` at `indices` of `results`, or of `count` new rows if `results` is None."""
    if results is None:
        results = jax.tree.map(lambda leaf: np.empty((count, *leaf.shape[1:]), leaf.dtype), new_results)
    for rows, new_rows in zip(jax.tree.leaves(results), jax.tree.leaves(new_results), strict=True):
        rows[indices] = new_rows
    return results


def _run_on_accelerator(stages: tuple[Stage, ...], shared: Any, elements: Any) -> Any:
    """The host reads one flag between two stages, and nothing during one."""
    results = None
    for stage in _select_stages(stages, elements):
        if results is None or jnp.any(results.pending):
            results = _run_pending(stage, shared, elements, results)
    return results


@cached_jit(static_argnums=0)
def _run_pending(stage: Stage, shared: Any, elements: Any, results: Any) -> Any:
    """Run one stage on the pending elements, or on all if there are no `results` yet."""
    if results is None:
        return _run_blocks(stage, shared, elements, _count_elements(elements))
    pending = results.pending
    (order,) = jnp.nonzero(pending, size=len(pending))
    retried = _run_blocks(stage, shared, elements, jnp.sum(pending), order)
    return jax.tree.map(functools.partial(_merge_pending, pending), results, retried)


@cached_jit(static_argnums=0)
def _run_compiled(stages: tuple[Stage, ...], shared: Any, elements: Any) -> Any:
    """Run all stages as one program. `vmap` enlarges its batch, so that no element waits for another."""

    def run_in_order(shared: Any, elements: Any) -> Any:
        results = None
        for stage in _select_stages(stages, elements):
            results = _run_pending(stage, shared, elements, results)
        return results

    run = jax.custom_batching.custom_vmap(run_in_order)

    @run.def_vmap
    @with_standard_promotion
    def run_larger_batch(size: int, batched: Any, shared: Any, elements: Any) -> tuple[Any, Any]:
        if size == 0:
            raise ValueError("The batch is empty: jax.vmap maps this fit over an axis of size 0.")
        if any(jax.tree.leaves(batched[0])):
            # An accelerator maps by `vmap`, which must not lead back to this rule.
            results = map_batched_leaves(
                run if is_cpu_backend() else run_in_order, (shared, elements), batched
            )
        else:
            elements = jax.tree.map(
                lambda leaf, has_axis: lax.collapse(leaf if has_axis else lax.broadcast(leaf, (size,)), 0, 2),
                elements,
                batched[1],
            )
            results = jax.tree.map(
                lambda leaf: leaf.reshape(size, -1, *leaf.shape[1:]), run(shared, elements)
            )
        return results, jax.tree.map(lambda _: True, results)

    return run(shared, elements)


def _merge_pending(pending: Any, rows: Any, new_rows: Any) -> Any:
    return jnp.where(pending.reshape(-1, *[1] * (rows.ndim - 1)), new_rows[jnp.cumsum(pending) - 1], rows)
