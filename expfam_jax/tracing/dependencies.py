"""Which coordinates of the first input of a graph each entry of each node depends on."""

import functools
import math

import numpy as np

from expfam_jax.tracing.graph import Graph, Node
from expfam_jax.tracing.intervals import elementwise, structural
from expfam_jax.tracing.intervals.interval import Interval

# The interval rules of these move or add entries, and so do the same for a mask.
_REARRANGEMENTS = {"broadcast_in_dim", "concatenate", "reduce_sum", "reshape", "rev", "slice", "split"}
_REARRANGEMENTS |= {"squeeze", "stack", "tile", "transpose", "unstack"}


def find_dependencies(graph: Graph) -> dict[int, np.ndarray]:
    """Return a mask for each node, with a row for each entry and a column for each coordinate."""
    shape = graph.nodes[0].shape
    count = math.prod(shape)

    def propagate(node: Node, operands: list[np.ndarray]) -> np.ndarray:
        if node.name in _REARRANGEMENTS:
            return (
                structural.RULES[node.name](np, node, *(Interval(mask, mask) for mask in operands)).high > 0
            )
        if node.name not in elementwise.RULES:
            operands = [np.asarray(mask.reshape(-1, count).any(axis=0)) for mask in operands]
        return functools.reduce(np.logical_or, operands, np.zeros((*node.shape, count), bool))

    indices = range(len(graph.nodes))
    masks = graph.evaluate(propagate, {0: np.eye(count, dtype=bool).reshape(*shape, count)}, indices)
    return {index: mask.reshape(-1, count) for index, mask in enumerate(masks)}
