"""Which nodes of a graph are polynomials in x, repeat with one period, or form a Fourier series."""

import enum
import math

import jax.numpy as jnp
import numpy as np

from expfam_jax.integration.search.operations import MAX_PLAIN_EXPONENT, SINUSOIDS, is_periodic, is_rounding
from expfam_jax.tracing.graph import Graph, Node
from expfam_jax.tracing.intervals import elementwise
from expfam_jax.tracing.intervals.affine import find_linear_operand
from expfam_jax.tracing.intervals.rules import is_real
from expfam_jax.tracing.intervals.structural import MOVE_RULES

_SUMS = {"add", "add_any", "cumsum", "neg", "reduce_sum", "sub", *MOVE_RULES} - {"sort"}
_KINKS = {"abs", "clamp", "max", "min"}
_MAX_DEGREE = 2**30
_SHAPE_CHANGES = {"broadcast_in_dim", "copy", "reshape", "squeeze", "stop_gradient"}


class Recurrence(enum.IntEnum):
    """How the features of a switch repeat. A search that runs out of capacity drops the highest first."""

    NONE = 0
    IRREGULAR = 1
    """There may be any number of them, or a few anywhere."""
    PERIODIC = 2


def compute_node_degrees(graph: Graph, integers: set[int], is_piecewise: bool = False) -> dict[int, int]:
    """Return the degree of each node that is a polynomial in x, or one between kinks if `is_piecewise`.

    Rounding one of `integers` has no effect.
    """
    variables, degrees = graph.find_descendants([0]), {0: 1}
    for index, node in enumerate(graph.nodes):
        operands = [operand for operand in node.operands if operand in variables]
        if not operands or not all(operand in degrees for operand in operands):
            continue
        is_float = jnp.issubdtype(node.dtype, jnp.floating)
        if node.name in ("dot_general", "mul"):
            degrees[index] = min(sum(degrees[operand] for operand in operands), _MAX_DEGREE)
        elif _is_square(graph, node):
            degrees[index] = min(2 * degrees[operands[0]], _MAX_DEGREE)
        elif (
            node.name in _SUMS
            or find_linear_operand(graph, node, variables) is not None
            or (is_piecewise and node.name in _KINKS)
            or (node.name == "div" and is_float and node.operands[1] not in variables)
            or (node.name == "convert_element_type" and is_float)
            or (is_rounding(node) and operands[0] in integers)
        ):
            degrees[index] = max(degrees[operand] for operand in operands)
    return degrees


def _is_square(graph: Graph, node: Node) -> bool:
    if node.name == "pow":
        exponent = graph.nodes[node.operands[1]].params.get("value")
        return isinstance(exponent, np.ndarray) and bool(np.all(exponent == 2))
    return node.name == "square" or (node.name == "integer_pow" and node.params["y"] == 2)


def find_affine_nodes(graph: Graph, integers: set[int]) -> set[int]:
    """Return the nodes that depend on x and are affine in it. Rounding one of `integers` has no effect."""
    return {index for index, degree in compute_node_degrees(graph, integers).items() if degree == 1}


def classify_recurrence(graph: Graph, integers: set[int]) -> dict[int, Recurrence]:
    """Return the recurrence of each node that depends on a remainder, a rounding or a sinusoid.

    An entry is periodic if it depends on x only through one entry of one such operation of an affine
    argument. The jumps of a rounding are then periodic, but its values are not.
    """
    variables, affine = graph.find_descendants([0]), find_affine_nodes(graph, integers)
    recurrences: dict[int, Recurrence] = {}
    periods: dict[int, int] = {}  # for each node with periodic values, the operation that sets the period
    for index, node in enumerate(graph.nodes):
        operands = [operand for operand in node.operands if operand in variables]
        if not operands or index in affine:
            continue
        if is_periodic(node) and operands == [node.operands[0]] and operands[0] in affine:
            recurrences[index] = Recurrence.PERIODIC
            if _has_periodic_values(node):
                periods[index] = index
        elif _is_fractional_part(graph, node, affine):
            recurrences[index], periods[index] = Recurrence.PERIODIC, index
        elif (source := _get_common_period(graph, node, [periods.get(a) for a in operands])) is not None:
            recurrences[index], periods[index] = Recurrence.PERIODIC, source
        elif is_periodic(node) or any(operand in recurrences for operand in operands):
            recurrences[index] = Recurrence.IRREGULAR
    return recurrences


def _has_periodic_values(node: Node) -> bool:
    is_unbounded = node.name in ("div", "or", "xor") or node.name.startswith("shift") or is_rounding(node)
    return not is_unbounded and node.name != "and"  # a mask may have a period longer than any list


def _is_fractional_part(graph: Graph, node: Node, affine: set[int]) -> bool:
    """True for the difference of an affine value and its own rounding."""
    return node.name == "sub" and any(
        value in affine and is_rounding(graph.nodes[rounded]) and graph.nodes[rounded].operands == (value,)
        for value, rounded in (node.operands, node.operands[::-1])
    )


def _get_common_period(graph: Graph, node: Node, sources: list[int | None]) -> int | None:
    """Return the one source of all operands, unless `node` combines entries that may differ in period."""
    source = sources[0]
    if source is None or len(set(sources)) > 1:
        return None
    shape = graph.nodes[source].shape
    keeps_entries = node.name in {*elementwise.RULES, *_SHAPE_CHANGES} and node.shape == shape
    return source if math.prod(shape) == 1 or keeps_entries else None


def measure_series(graph: Graph) -> tuple[list[int], int]:
    """Return the angles of the sinusoids in phi and h, and the degree of the outputs as a polynomial in them.

    Any other operation counts as linear, since it has a switch of its own.
    """
    variables, angles, degrees = graph.find_descendants([0]), dict[int, None](), dict[int, int]()
    for index in graph.find_ancestors(graph.outputs):
        node = graph.nodes[index]
        of_operands = [degrees[operand] for operand in node.operands]
        degree = max(of_operands, default=0)
        if node.name in SINUSOIDS and index in variables and is_real(node.dtype):
            angles[node.operands[0]], degree = None, 1
        elif node.name in ("dot_general", "mul"):
            degree = sum(of_operands)
        elif node.name in ("cumprod", "reduce_prod"):
            shape = graph.nodes[node.operands[0]].shape
            degree *= math.prod(shape[axis] for axis in node.params.get("axes", [node.params.get("axis")]))
        elif node.name in ("integer_pow", "square"):
            degree *= exponent if 0 < (exponent := node.params.get("y", 2)) <= MAX_PLAIN_EXPONENT else 1
        degrees[index] = min(degree, _MAX_DEGREE)
    return list(angles), max(degrees[index] for index in graph.outputs)
