"""Bounds on one row of a node for each cell, in NumPy, without computing the other rows where possible."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from expfam_jax.tracing.graph import Graph, Node
from expfam_jax.tracing.intervals import elementwise
from expfam_jax.tracing.intervals.extension import IntervalExtension, Step
from expfam_jax.tracing.intervals.interval import Interval
from expfam_jax.tracing.intervals.rules import RULES, has_rule

# A node, and the axis along which each cell selects one row, or None for all its rows.
_Key = tuple[int, int | None]


def build_row_enclosure(
    extension: IntervalExtension, output: int
) -> Callable[[Interval, np.ndarray], Interval]:
    """Return a function from x and `rows` to the bounds on row `rows[i]` of the node `output` in cell i."""
    graph, result = extension.graph, (output, 0 if extension.graph.nodes[output].shape else None)
    steps: dict[_Key, tuple[Step | None, list[_Key]]] = {}
    pending: list[_Key] = [result]
    while pending:
        index, axis = key = pending.pop()
        if key not in steps and (axis is not None or index in extension.steps):
            steps[key] = _plan_step(graph, extension.steps.get(index), index, axis)
            pending += steps[key][1]
    order = sorted(steps, key=lambda key: (key[0], key[1] is not None))
    last_uses = {operand: key for key in order for operand in steps[key][1]}
    constants: dict[_Key, Interval] = {(index, None): a for index, a in extension.constants.items()}

    def enclose(x: Interval, rows: np.ndarray) -> Interval:
        values = constants | {(0, None): x}
        with np.errstate(all="ignore"):
            for key in order:
                step, operands = steps[key]
                if step is None:
                    values[key] = values[operands[0]].map(functools.partial(_take_rows, rows, key[1]))
                else:
                    values[key] = step.apply(np, map(values.get, operands), len(rows))
                for operand in operands:  # so that the allocator reuses its pages
                    if last_uses[operand] == key:
                        values.pop(operand, None)
        return values[result]

    return enclose


def _plan_step(
    graph: Graph, step: Step | None, index: int, axis: int | None
) -> tuple[Step | None, list[_Key]]:
    """Return the step for the key `(index, axis)`, or None for `_take_rows`, and its operands."""
    node = graph.nodes[index]
    if step is not None and axis is None:
        return step, [(operand, None) for operand in step.operands]
    if step is not None and axis is not None and step.operands == node.operands and has_rule(node):
        axes = _map_axis(node, [graph.nodes[operand].shape for operand in node.operands], axis)
        if axes is not None:
            node = node._replace(shape=(*node.shape[:axis], 1, *node.shape[axis + 1 :]))
            step = step._replace(rule=functools.partial(RULES[node.name], np, node), node=node)
            return step, list(zip(node.operands, axes, strict=True))
    return None, [(index, None)]


def _take_rows(rows: np.ndarray, axis: Any, bound: np.ndarray) -> np.ndarray:
    if bound.shape[-1] == 1:
        return bound.swapaxes(axis, -1).take(rows, axis=-1)
    return np.take_along_axis(bound, rows.reshape(*[1] * (bound.ndim - 1), -1), axis)


def _map_axis(node: Node, shapes: list[tuple[int, ...]], axis: int) -> list[int | None] | None:
    """Return the axis of each operand that becomes `axis` of `node`, or None if its rows are not separate."""
    size, params = node.shape[axis], node.params
    if node.name in elementwise.RULES:
        offsets = [axis + len(shape) - len(node.shape) for shape in shapes]
        return [i if i >= 0 and shape[i] == size else None for i, shape in zip(offsets, shapes, strict=True)]
    if node.name == "broadcast_in_dim":
        sources = {
            target: i for i, target in enumerate(params["broadcast_dimensions"]) if shapes[0][i] == size
        }
        return [sources.get(axis)]
    if node.name in ("reduce_max", "reduce_min", "reduce_prod", "reduce_sum"):
        return [[i for i in range(len(shapes[0])) if i not in params["axes"]][axis]]
    if node.name == "dot_general":
        contracted, batch = params["dimension_numbers"]
        left, right = (
            [i for i in range(len(shape)) if i not in (*summed, *shared)]
            for shape, summed, shared in zip(shapes, contracted, batch, strict=True)
        )
        pairs = [*zip(*batch, strict=True), *((i, None) for i in left), *((None, i) for i in right)]
        is_outer_square = node.operands[0] == node.operands[1] and None in pairs[axis]
        return None if is_outer_square else list(pairs[axis])
    return None
