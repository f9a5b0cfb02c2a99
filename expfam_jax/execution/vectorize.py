"""Code that is written for one batch element, broadcast over leading axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from expfam_jax.core.autodiff import contract_jacobian, get_perturbed_mask, select_leaves
from expfam_jax.core.pytree import Batched, get_core_ndims, unwrap_batched
from expfam_jax.core.settings import is_cpu_backend, with_standard_promotion
from expfam_jax.execution.accelerator import get_accelerator_width, measure_working_set
from expfam_jax.execution.devices import MeshLayout, get_batch_axes, get_block_size

# The working set of one block of rows, in numbers.
_BLOCK_SIZE = 2**18


def get_batch_shapes(tree: Any) -> list[tuple[int, ...]]:
    """Return for each leaf the axes that precede its core dimensions."""
    pairs = zip(map(np.shape, jax.tree.leaves(tree)), get_core_ndims(tree), strict=True)
    return [shape[: len(shape) - core_ndim] for shape, core_ndim in pairs]


def get_batch_shape(tree: Any) -> tuple[int, ...]:
    """Return the shape that the batch axes of all leaves broadcast to."""
    return broadcast_batch_shapes(get_batch_shapes(tree) or [()])


def broadcast_batch_shapes(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the shape that `shapes` broadcast to, or raise `ValueError`."""
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        description = " and ".join(str(shape) for shape in dict.fromkeys(shapes) if shape)
        raise ValueError(f"The batch shapes {description} do not broadcast together.") from None


def vectorize(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, broadcast over the batch axes of `args`. Wrap a plain array in `Batched`.

    Work that does not depend on an axis is not repeated along it.
    """
    leaves, structure = jax.tree.flatten(unwrap_batched(args))
    shapes = get_batch_shapes(args)
    shape = broadcast_batch_shapes(shapes)
    if layout := MeshLayout.infer(leaves, batch_axes := get_batch_axes(shapes, shape), guess=False):
        map_shard = lambda *args: vectorize(function, *args)
        return layout.map_shards(
            map_shard, args, list(map(layout.get_spec, batch_axes)), PartitionSpec(*layout.spec)
        )

    def mapped(*leaves: Any) -> Any:
        return function(*jax.tree.unflatten(structure, leaves))

    for axis in range(1, len(shape) + 1):
        axes = [
            0 if len(leaf_shape) >= axis and leaf_shape[-axis] == shape[-axis] else None
            for leaf_shape in shapes
        ]
        mapped = jax.vmap(mapped, tuple(axes))
    unit_axes = [
        [i for i, size in enumerate(leaf_shape) if size != shape[i - len(leaf_shape)]]
        for leaf_shape in shapes
    ]
    return mapped(*(jnp.squeeze(leaf, axes) for leaf, axes in zip(leaves, unit_axes, strict=True)))


def vectorize_scalar(function: Callable[..., Any]) -> Callable[..., Any]:
    """Broadcast a function of scalars over arrays."""
    return functools.wraps(function)(lambda *args: vectorize(function, *(Batched(a, 0) for a in args)))


def map_row_blocks(function: Callable[[Any], Any], rows: Any, working_set_size: int) -> Any:
    """Return `function(rows)` in bounded memory, if it treats each row alone with this working set."""
    block_count = min(len(rows), math.ceil(len(rows) * working_set_size / get_block_size(_BLOCK_SIZE)))
    if block_count <= 1:
        return function(rows)
    length = math.ceil(len(rows) / block_count)
    padding = jnp.broadcast_to(rows[0], (block_count * length - len(rows), *rows.shape[1:]))
    padded = jnp.concatenate([rows, padding]).reshape(block_count, length, *rows.shape[1:])
    results = lax.map(jax.checkpoint(function, prevent_cse=False), padded)
    return results.reshape(-1, *results.shape[2:])[: len(rows)]


def map_elements(function: Callable[[Any], Any], elements: Any) -> Any:
    """Act as `lax.map`, for work whose length differs by element, so that a CPU gains nothing by `vmap`."""
    if is_cpu_backend():
        return lax.map(function, elements)
    count = len(jax.tree.leaves(elements)[0])
    return lax.map(
        function, elements, batch_size=get_accelerator_width(count, measure_working_set(function, elements))
    )


def map_batched_leaves(function: Callable[..., Any], args: tuple[Any, ...], batched: Any) -> Any:
    """Apply `map_elements` over the leaves of `args` that `batched` marks."""
    elements, restricted = select_leaves(function, args, batched)
    return map_elements(restricted, elements)


def map_with_values(function: Callable[[Any, Any], Any], tree: Any, values: Any) -> Any:
    """Broadcast a batched `tree` against `values`, with one call `function(element, values)` for each."""
    shapes = get_batch_shapes(tree)
    shape = broadcast_batch_shapes([*shapes, values.shape])
    batch = broadcast_batch_shapes([*shapes, (1,) * len(shape)])
    axes = [axis for axis, size in enumerate(batch) if size != 1]
    values = jnp.moveaxis(jnp.broadcast_to(values, shape), axes, range(len(axes)))
    count, value_count = math.prod(batch), math.prod(values.shape[len(axes) :])

    def flatten(leaf: Any, leaf_shape: tuple[int, ...]) -> Any:
        core_shape = np.shape(leaf)[len(leaf_shape) :]
        return jnp.broadcast_to(leaf, batch + core_shape).reshape(count, *core_shape) if leaf_shape else leaf

    leaves, structure = jax.tree.flatten(unwrap_batched(tree))
    elements = jax.tree.unflatten(structure, map(flatten, leaves, shapes))
    results = map_batched_leaves(
        function, (elements, values.reshape(count, value_count)), [*map(bool, shapes), True]
    )
    return jnp.moveaxis(results.reshape(values.shape + results.shape[2:]), range(len(axes)), axes)


def make_sequential(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `vmap` run `function` by `map_elements`, in the memory of one element.

    Derivatives of any order stay inside the loop too, as full Jacobians, so the outputs must be small.
    """
    sequential = jax.custom_batching.custom_vmap(function)

    @sequential.def_vmap
    @with_standard_promotion
    def map_batch(size: int, batched: Any, *args: Any) -> tuple[Any, Any]:
        outputs = map_batched_leaves(sequential if is_cpu_backend() else function, args, batched)
        return outputs, jax.tree.map(lambda _: True, outputs)

    differentiable = jax.custom_jvp(sequential)

    @functools.partial(differentiable.defjvp, symbolic_zeros=True)
    @with_standard_promotion
    def compute_jvp(args: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        is_perturbed = get_perturbed_mask(tangents)
        outputs, jacobians = make_sequential(
            functools.partial(_evaluate_with_jacobian, function, is_perturbed)
        )(*args)
        perturbations, _ = select_leaves(function, tangents, is_perturbed)

        return outputs, jax.tree.map(
            lambda _, blocks: sum(map(contract_jacobian, blocks, perturbations)), outputs, jacobians
        )

    return differentiable


def _evaluate_with_jacobian(
    function: Callable[..., Any], is_perturbed: list[bool], *args: Any
) -> tuple[Any, Any]:
    values, restricted = select_leaves(function, args, is_perturbed)
    jacobians, outputs = jax.jacrev(lambda values: (restricted(values),) * 2, has_aux=True)(values)
    return outputs, jacobians


def form_symmetric_matrix(product: Callable[[Array], Array], like: Array, working_set_size: int) -> Array:
    """Return the symmetric matrix of a `product` with vectors `like` this one."""
    index = jnp.arange(len(like))
    rows = map_row_blocks(
        jax.vmap(lambda j: product((index == j).astype(like.dtype))), index, working_set_size // 16
    )
    return (rows + rows.T) / 2
