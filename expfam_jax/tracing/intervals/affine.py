"""Interval rules for operations that are linear in one operand, by the matrix of that linear map."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax.tracing.graph import Graph, Node
from expfam_jax.tracing.intervals.constants import LINEAR_ALGEBRA, compute_constant, run_in_jax
from expfam_jax.tracing.intervals.interval import Interval
from expfam_jax.tracing.intervals.structural import multiply_matrix

# Each operation is linear in any one of these operands, if all the others are constant.
LINEAR_OPERANDS = {"conv_general_dilated": (0, 1), "custom_linear_solve": (-1,), "triangular_solve": (1,)}
_MAX_SIZE = 1024


def find_linear_operand(graph: Graph, node: Node, variables: Container[int]) -> int | None:
    """Return the position of the only operand of `node` in `variables`, if `node` is linear in it."""
    positions = [position for position, index in enumerate(node.operands) if index in variables]
    linear_positions = [position % len(node.operands) for position in LINEAR_OPERANDS.get(node.name, ())]
    if len(positions) > 1 or positions[0] not in linear_positions:
        return None
    arrays = node, graph.nodes[node.operands[positions[0]]]
    is_valid = all(jnp.issubdtype(a.dtype, jnp.floating) and math.prod(a.shape) <= _MAX_SIZE for a in arrays)
    return positions[0] if is_valid else None


def build_linear_rule(
    xp: Any, node: Node, operand: Node, position: int, constants: Sequence[Any]
) -> Callable[..., Interval]:
    """Build the rule of `node` as a function of `operand`, which takes its `position` among `constants`."""
    size = math.prod(operand.shape)
    basis = np.eye(size + 1, size, dtype=operand.dtype).reshape(-1, *operand.shape)  # the last one is zero
    insert = lambda array: [*constants[:position], array, *constants[position + 1 :]]
    apply = jax.vmap(lambda array: node.compute(insert(array)))
    if xp is np and node.name in LINEAR_ALGEBRA:
        images = np.stack([compute_constant(node, insert(array)) for array in basis])
    else:
        images = run_in_jax(apply, basis) if xp is np else apply(basis)
    columns = images.reshape(size + 1, -1).T
    offset = columns[:, -1:]  # not zero if a system has further, constant right-hand sides
    matrix = columns[:, :-1] - offset

    def rule(a: Interval) -> Interval:
        product = multiply_matrix(xp, matrix, a.map(lambda bound: bound.reshape(size, -1)))
        return product.map(lambda bound: (bound + offset).reshape(*node.shape, -1))

    return rule
