"""The graph and the switches of some functions of a point, shared by all that differ only in their arrays."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Function
from expfam_jax.integration.search.periodicity import compute_node_degrees
from expfam_jax.integration.search.switches import Switches, build_pole_crossings, find_switches
from expfam_jax.supports import Support
from expfam_jax.tracing.dependencies import find_dependencies
from expfam_jax.tracing.graph import Graph, Node
from expfam_jax.tracing.intervals.extension import IntervalExtension, find_unsupported_primitives
from expfam_jax.tracing.intervals.interval import Interval, apply_monotone
from expfam_jax.tracing.intervals.rows import build_row_enclosure

# About as many as the cache of compiled programs holds.
_CACHED_PROGRAM_COUNT = 64


class SearchProgram:
    """The graph of some functions and its switches. The inputs are x, and then the functions' arrays."""

    def __init__(self, graph: Graph, is_discrete: bool) -> None:
        self.graph = graph
        self.unsupported_primitives = find_unsupported_primitives(graph)
        self.switches = find_switches(graph, is_discrete)
        self.discontinuities = self.switches.crossings + build_pole_crossings(graph, self.switches)
        """Every crossing at which phi or h may jump."""
        self.last_result: dict[Any, Any] = {}
        """The result of the last search that needed no array, keyed by the support."""

    @functools.cached_property
    def dependencies(self) -> dict[int, np.ndarray]:
        """For each node, a mask with a row for each entry and a column for each coordinate of x."""
        return find_dependencies(self.graph)

    @functools.cached_property
    def max_entry_count(self) -> int:
        """The size of the largest node that depends on x."""
        return max(math.prod(self.graph.nodes[index].shape) for index in self.graph.find_descendants([0]))

    def list_degrees(self, nodes: Sequence[int], is_piecewise: bool = False) -> np.ndarray:
        """Return `compute_node_degrees` for each entry of `nodes`, with inf where it is no polynomial."""
        degrees = compute_node_degrees(self.graph, set(), is_piecewise)
        return self.repeat_by_entry(nodes, [degrees.get(index, math.inf) for index in nodes], float)

    def repeat_by_entry(self, nodes: Sequence[int], values: Sequence[Any], dtype: Any = bool) -> np.ndarray:
        """Repeat each of `values` once for every entry of its node."""
        return np.repeat(
            np.array(values, dtype), [math.prod(self.graph.nodes[index].shape) for index in nodes]
        )

    def get_coordinate_masks(self, nodes: Sequence[int]) -> np.ndarray:
        """Return which coordinates of x each entry of `nodes` depends on, with a row for each entry."""
        empty = np.zeros((0, math.prod(self.graph.nodes[0].shape)), bool)
        return np.concatenate([empty, *(self.dependencies[index] for index in nodes)])

    def select_entries(self, nodes: Sequence[int], is_complete: Sequence[bool]) -> np.ndarray:
        """Return a mask of the entries of `nodes` that depend on several coordinates or an incomplete one."""
        masks = self.get_coordinate_masks(nodes)
        return (masks.sum(axis=1) > 1) | np.any(masks & ~np.array(is_complete), axis=1)

    def select_nodes(self, nodes: Sequence[int], entries: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Return the `nodes` that have any of `entries`, and the indices of `entries` among theirs."""
        node_indices = self.repeat_by_entry(nodes, range(len(nodes)), int)
        used = np.unique(node_indices[entries])
        return [nodes[i] for i in used], np.cumsum(np.isin(node_indices, used))[entries] - 1

    def select_arrays(self, switches: Switches, arrays: Sequence[Any]) -> dict[int, Any]:
        """Return the `arrays` that `switches` depend on, by node."""
        ancestors = self.graph.find_ancestors(switches.nodes)
        return {index: arrays[index - 1] for index in ancestors if 0 < index <= len(arrays)}

    def build_enclosure(
        self, groups: Sequence[Sequence[int]], arrays: dict[int, Any], xp: Any
    ) -> Callable[[Interval], list[Interval]]:
        """Return a function from bounds on x to bounds on each group of nodes, with a row for each entry."""
        dtype, event_shape = get_precision().dtype, self.graph.nodes[0].shape
        extension = IntervalExtension(
            self.graph, [index for group in groups for index in group], arrays, xp, dtype
        )

        def enclose(x: Interval) -> list[Interval]:
            shape = x.low.shape[len(event_shape) :]
            bounds = iter(extension(x.map(lambda bound: bound.reshape(*event_shape, -1))))

            def stack(*arrays: Any) -> Any:
                rows = [array.reshape(-1, *shape) for array in arrays]
                return rows[0] if xp is np and len(rows) == 1 else xp.concatenate(rows)

            parts = [[next(bounds) for _ in group] for group in groups]
            build_empty = lambda: Interval(*(xp.zeros((0, *shape), dtype) for _ in range(2)))
            return [apply_monotone(xp, stack, *part) if part else build_empty() for part in parts]

        return enclose

    def build_entry_enclosure(
        self, nodes: Sequence[int], arrays: dict[int, Any]
    ) -> Callable[[Interval, np.ndarray], Interval]:
        """Return a NumPy function from bounds on x, and an entry of `nodes` for each cell, to its bounds."""
        extension = IntervalExtension(self.graph, nodes, arrays, np, get_precision().dtype)
        enclosures = [build_row_enclosure(extension, index) for index in nodes]
        shapes = [self.graph.nodes[index].shape for index in nodes]
        starts = np.cumsum([0, *map(math.prod, shapes)])

        def enclose(x: Interval, entries: np.ndarray) -> Interval:
            result = np.empty((2, len(entries)), get_precision().dtype)
            node_indices = np.searchsorted(starts, entries, side="right") - 1
            for owner in np.flatnonzero(np.bincount(node_indices)):
                cells = np.flatnonzero(node_indices == owner)
                rows, columns = np.divmod(entries[cells] - starts[owner], math.prod(shapes[owner][1:]))
                bounds = enclosures[owner](x.map(operator.methodcaller("take", cells, -1)), rows)
                result[:, cells] = [a.reshape(-1, len(cells))[columns, np.arange(len(cells))] for a in bounds]
            return Interval(*result)

        return enclose

    def compute_entries(self, nodes: Sequence[int], arrays: dict[int, Any], x: jax.Array) -> jax.Array:
        """Return the entries of `nodes` at one point as a vector, with their derivatives."""
        inputs = {index: jnp.asarray(array, self.graph.nodes[index].dtype) for index, array in arrays.items()}
        values = self.graph.evaluate(Node.compute, inputs | {0: x}, nodes)
        return jnp.concatenate(
            [jnp.zeros(0, x.dtype), *(jnp.ravel(value).astype(x.dtype) for value in values)]
        )


def trace_program(functions: Sequence[Function], support: Support) -> tuple[SearchProgram, list[Any]]:
    """Return the program of `functions` of a point of `support`, and the arrays that they hold."""
    arrays, structure = jax.tree.flatten(tuple(functions))
    types: Any = tuple((np.shape(array), getattr(array, "dtype", type(array))) for array in arrays)
    is_discrete = any(factor.discrete and not factor.is_enumerable for factor in support.factors)
    return _trace(structure, types, support.event_shape, is_discrete, get_precision().dtype), arrays


@functools.lru_cache(_CACHED_PROGRAM_COUNT)
def _trace(
    structure: Any, types: tuple[Any, ...], event_shape: tuple[int, ...], is_discrete: bool, dtype: Any
) -> SearchProgram:
    def evaluate(x: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        return [function(x) for function in jax.tree.unflatten(structure, arrays)]

    arguments = [
        jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(type_, allow_extended_dtype=True))
        for shape, type_ in ((event_shape, dtype), *types)
    ]
    return SearchProgram(Graph(jax.make_jaxpr(evaluate)(*arguments)), is_discrete)
