"""Upper bounds on the total degree of the outputs of a graph, as polynomials in its first input."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from expfam_jax.tracing.graph import Graph, Node
from expfam_jax.tracing.intervals import elementwise, indexing, structural
from expfam_jax.tracing.intervals.affine import find_linear_operand
from expfam_jax.tracing.intervals.constants import compute_constant
from expfam_jax.tracing.intervals.interval import Interval
from expfam_jax.tracing.intervals.rules import has_rule

# The interval rules of these only move entries, and so do the same for degrees.
_MOVES = structural.MOVE_RULES.keys() - {"sort"}
_LOOKUPS = {"dynamic_slice", "gather"}
_LINEAR_ELEMENTWISE = {"add", "add_any", "convert_element_type", "neg", "sub"}
# Each reduction or accumulation, with the one that it applies to degrees.
_REDUCTIONS = {
    "cumprod": "cumsum",
    "cumsum": "cummax",
    "reduce_prod": "reduce_sum",
    "reduce_sum": "reduce_max",
}


def find_degrees(graph: Graph, input_degrees: np.ndarray) -> list[np.ndarray]:
    """Return a bound on the degree of each entry of each output, or inf where none is proved.

    `input_degrees` is 1 for each coordinate of the first input that is a variable, and otherwise 0.
    """
    variables = graph.find_descendants([0])
    unknown = graph.find_descendants(i for i, node in enumerate(graph.nodes) if node.name == "input")

    def compute_value(index: int) -> np.ndarray | None:
        return None if index in unknown else graph.evaluate(compute_constant, {}, [index])[0]

    def propagate(node: Node, operands: list[np.ndarray]) -> np.ndarray:
        if not any(degrees.any() for degrees in operands):
            return np.zeros(node.shape)
        if not jnp.issubdtype(node.dtype, jnp.floating):
            degrees = _propagate_nonlinear(node, operands)
        elif node.name in _LOOKUPS and all(index not in unknown for index in node.operands[1:]):
            degrees = _apply_rule(node, node.name, [operands[0], *map(compute_value, node.operands[1:])])
        elif node.name == "pow":
            degrees = _propagate_power(operands[0], compute_value(node.operands[1]), operands[1])
        elif find_linear_operand(graph, node, variables) is not None:
            degrees = _get_max_degree(operands)
        else:
            degrees = _propagate_arithmetic(node, operands)
        return np.broadcast_to(np.where(np.isnan(degrees), math.inf, degrees), node.shape)

    with np.errstate(invalid="ignore"):
        return graph.evaluate(propagate, {0: np.asarray(input_degrees, float)}, graph.outputs)


def _propagate_arithmetic(node: Node, operands: list[np.ndarray]) -> np.ndarray:
    name, first, others = node.name, operands[0], operands[1:]
    if name in _MOVES or name in _REDUCTIONS:
        return _apply_rule(node, _REDUCTIONS.get(name, name), operands)
    if name in _LINEAR_ELEMENTWISE:
        return functools.reduce(np.maximum, operands)
    if name == "mul":
        return first + others[0]
    if name == "div":
        return np.where(others[0] > 0, math.inf, first)
    if name in ("square", "integer_pow"):
        return _propagate_power(first, np.asarray(node.params.get("y", 2)), np.zeros(()))
    if name == "select_n":
        return np.where(first > 0, math.inf, functools.reduce(np.maximum, others))
    if name == "dot_general":
        return _get_max_degree([first]) + _get_max_degree(others)
    if name in indexing.RULES and has_rule(node):
        # An index that depends on a variable is an integer, so its degree is already inf.
        return _get_max_degree(operands)
    return _propagate_nonlinear(node, operands)


def _propagate_power(
    base: np.ndarray, exponent: np.ndarray | None, exponent_degrees: np.ndarray
) -> np.ndarray:
    """`exponent` is None if its value is not part of the program."""
    if exponent is None:
        return np.where(base + exponent_degrees > 0, math.inf, 0)
    return np.where((base == 0) | ((exponent >= 0) & (exponent % 1 == 0)), base * exponent, math.inf)


def _propagate_nonlinear(node: Node, operands: list[np.ndarray]) -> np.ndarray:
    if node.name not in elementwise.RULES:
        return np.array(math.inf)
    return np.where(functools.reduce(np.maximum, operands) > 0, math.inf, 0)


def _get_max_degree(operands: list[np.ndarray]) -> np.ndarray:
    return np.array(max(degrees.max(initial=0) for degrees in operands))


def _apply_rule(node: Node, name: str, operands: Sequence[np.ndarray | None]) -> np.ndarray:
    """Apply the interval rule of the primitive `name` to points, with the parameters of `node`."""
    points = [np.asarray(operand, float)[..., None] for operand in operands]
    rule = (structural.RULES | indexing.RULES)[name]
    return np.asarray(rule(np, node, *(Interval(point, point) for point in points)).high)[..., 0]
