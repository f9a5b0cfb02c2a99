"""The nonlinear operations of phi and h, each with a quantity that shows where it can make a narrow feature.

A polynomial has no narrow feature. Any other function gets one only where the argument of one of its
operations reaches a critical value. There are two kinds:

- A *crossing* has a `state` that is constant except at a jump or a kink, such as the result of a comparison.
- A *transition* has a `score` with a local minimum at each pole, peak or steep step, which rises by about 1
  over the width of that feature: `|a|` for `exp(a)` or `tanh(a)`, and `log|a|` for `1 / a` or `log(a)`.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from expfam_jax.integration.search.operations import (
    COMPARISONS,
    COMPONENT_SIGNS,
    MAX_PLAIN_EXPONENT,
    ROUNDINGS,
    SINUSOIDS,
    build_arguments,
    build_crossings,
    compute_log_size,
    is_piecewise_constant,
    is_rounding,
)
from expfam_jax.integration.search.periodicity import (
    Recurrence,
    classify_recurrence,
    find_affine_nodes,
    measure_series,
)
from expfam_jax.tracing.graph import Graph
from expfam_jax.tracing.intervals.rules import is_real

_MAX_GATE_COUNT = 16
# A sum of n harmonics that cancels to the tolerance has a peak over at least 6 / n of its period.
_MAX_UNCHECKED_HARMONIC_COUNT = 64
# That peak spans about 40 radians of the highest harmonic in float64, and 24 in float32.
_MAX_ANGLE_STEP = 16
_CONTINUOUS = {"abs", "clamp", "cummax", "cummin", "max", "min", "reduce_max", "reduce_min", "sort"}
_GATES = {"clamp", "eq", "max", "min", "ne", "select_n", *COMPARISONS}
_INTEGER_PRESERVING = {"abs", "add", "max", "min", "mul", "neg", "rem", "remainder", "square", "sub"}
_INTEGER_PRESERVING |= {"broadcast_in_dim", "concatenate", "convert_element_type", "reshape", "slice"}
_INTEGER_PRESERVING |= {"squeeze", "stack", "stop_gradient", *ROUNDINGS}


class Crossing(NamedTuple):
    """The nodes that describe the jumps or kinks of one operation."""

    state: int
    residual: int
    """A smooth function of the same shape, whose value at a jump does not depend on the parameters."""
    recurrence: Recurrence
    is_continuous: bool
    """True if the operation itself has only a kink there, as `abs` and `max` do."""
    gates: tuple[int, ...]
    """Nodes through which alone a periodic operation reaches phi. It has no effect where one is constant."""


class Transition(NamedTuple):
    """The nodes that describe the poles, peaks or steep steps of one operation."""

    score: int
    argument: int
    recurrence: Recurrence
    is_singular: bool
    """True if the score is `log|argument|`, and not `|argument|`."""
    is_shifted: bool
    """True if the argument depends on the maximum that a `logsumexp` subtracts from its components."""


class Component(NamedTuple):
    """An operand of a maximum or of a sum of exponentials, whose own peak may be one of the result."""

    node: int
    sign: int
    """1 if a maximum matters, and -1 for an operand of a minimum."""
    recurrence: Recurrence


class Switches(NamedTuple):
    """All that a search follows."""

    crossings: tuple[Crossing, ...]
    transitions: tuple[Transition, ...]
    components: tuple[Component, ...]
    angles: tuple[int, ...]
    """The arguments of the sines and cosines that other switches depend on."""
    phases: tuple[int, ...]
    """The angles of a long Fourier series, scaled so that a step of 1 cannot pass over a peak of it."""

    @property
    def is_empty(self) -> bool:
        """True if there is nothing to search for."""
        return not (self.crossings or self.transitions or self.components or self.phases)

    @property
    def gates(self) -> list[int]:
        """Those of all the crossings."""
        return sorted({gate for crossing in self.crossings for gate in crossing.gates})

    @property
    def nodes(self) -> list[int]:
        """The main node of each switch, the angles, the phases and the gates."""
        switches: Iterable[Any] = itertools.chain(self.crossings, self.transitions, self.components)
        return [switch[0] for switch in switches] + [*self.angles, *self.phases, *self.gates]

    def split(self, nodes: set[int]) -> tuple["Switches", "Switches"]:
        """Return the switches that are not among `nodes`, and those that are."""

        def select(is_inside: bool) -> Switches:
            keep_known = lambda indices: tuple(index for index in indices if is_inside or index not in nodes)
            crossings = [switch for switch in self.crossings if (switch.state in nodes) == is_inside]
            return Switches(
                tuple(switch._replace(gates=keep_known(switch.gates)) for switch in crossings),
                tuple(switch for switch in self.transitions if (switch.score in nodes) == is_inside),
                tuple(switch for switch in self.components if (switch.node in nodes) == is_inside),
                keep_known(self.angles),
                tuple(phase for phase in self.phases if (phase in nodes) == is_inside),
            )

        return select(False), select(True)


def find_switches(graph: Graph, is_discrete: bool) -> Switches:
    """Add the states and scores to `graph`, whose first input is x, with integers if `is_discrete`."""
    integers = _find_integers(graph, is_discrete)
    _skip_exact_roundings(graph, integers)
    variables = graph.find_descendants([0])
    indices = [index for index in graph.find_ancestors(graph.outputs)[1:] if index in variables]
    # The maximum that `logsumexp` subtracts is under `stop_gradient`, and its kinks cancel.
    detached = [index for index in indices if graph.nodes[index].name == "stop_gradient"]
    attached = set(graph.find_ancestors(graph.outputs, detached))
    maxima = [index for index in indices if graph.nodes[index].name == "reduce_max" and index not in attached]
    shifted = _find_shifted(graph, maxima)
    recurrences = collections.defaultdict(lambda: Recurrence.NONE, classify_recurrence(graph, integers))
    high_powers = _find_high_powers(graph, indices, find_affine_nodes(graph, integers))
    varying, sinusoids = {0}, []
    crossings: dict[int, Crossing] = {}
    transitions: dict[int, Transition] = {}
    components: list[Component] = []
    for index in indices:
        node = graph.nodes[index]
        # The operands of any other node are piecewise constant, with jumps that are already followed.
        if varying.isdisjoint(node.operands):
            continue
        is_identity = is_rounding(node) and node.operands[0] in integers
        recurrence = recurrences[index]
        if is_identity or not is_piecewise_constant(node, varying):
            varying.add(index)
        if node.name in SINUSOIDS:
            sinusoids.append(index)
        if not all(is_real(graph.nodes[operand].dtype) for operand in (index, *node.operands)):
            continue
        if not is_identity and (index in attached or node.name not in ("max", "reduce_max")):
            for state, residual in build_crossings(graph, index, varying, is_discrete):
                if graph.nodes[residual].shape != (shape := graph.nodes[state].shape):
                    (residual,) = graph.extend(functools.partial(jnp.broadcast_to, shape=shape), residual)
                gates = _find_gates(graph, index, indices) if recurrence and state not in crossings else ()
                is_continuous = node.name in _CONTINUOUS and (
                    state not in crossings or crossings[state].is_continuous
                )
                crossings[state] = Crossing(state, residual, recurrence, is_continuous, gates)
        arguments = [*build_arguments(graph, node, varying)]
        if index in high_powers:
            arguments.append((graph.extend(compute_log_size, index)[0], False))
        for argument, is_singular in arguments:
            (score,) = graph.extend(compute_log_size if is_singular else jnp.abs, argument)
            transitions.setdefault(
                score, Transition(score, argument, recurrence, is_singular, index in shifted)
            )
        if sign := COMPONENT_SIGNS.get(node.name):
            components += [Component(a, sign, recurrences[a]) for a in node.operands if a in varying]
    required = graph.find_ancestors([*crossings, *transitions])
    angles = [graph.nodes[index].operands[0] for index in sinusoids if index in required]
    groups = crossings.values(), transitions.values(), dict.fromkeys(components), dict.fromkeys(angles)
    return Switches(*map(tuple, groups), _build_phases(graph))  # type: ignore[arg-type, call-arg]


def build_pole_crossings(graph: Graph, switches: Switches) -> tuple[Crossing, ...]:
    """Return the sign changes of denominators, which make jumps such as that of `arctan(1 / (x - c))`."""
    affine = find_affine_nodes(graph, set())
    saturated = graph.find_ancestors(t.argument for t in switches.transitions if not t.is_singular)
    denominators = dict.fromkeys(
        node.operands[-1]
        for node in map(graph.nodes.__getitem__, saturated)
        if node.name == "div" or (node.name == "integer_pow" and node.params["y"] < 0)
    )
    return tuple(
        Crossing(graph.extend(lambda a: a < 0, index)[0], index, Recurrence.NONE, False, ())
        for index in denominators
        if index in affine and is_real(graph.nodes[index].dtype)
    )


def _build_phases(graph: Graph) -> tuple[int, ...]:
    angles, degree = measure_series(graph)
    if degree * sum(math.prod(graph.nodes[angle].shape) for angle in angles) <= _MAX_UNCHECKED_HARMONIC_COUNT:
        return ()
    return tuple(graph.extend(lambda a: a * (degree / _MAX_ANGLE_STEP), angle)[0] for angle in angles)


def _find_high_powers(graph: Graph, indices: list[int], affine: set[int]) -> set[int]:
    """Return the ends of the chains of products that raise a nonlinear value to a high power."""
    powers: dict[int, tuple[int, int]] = {}  # the base and the exponent
    factors: set[int] = set()
    for index in indices:
        node = graph.nodes[index]
        bases, exponents = zip(*(powers.get(operand, (operand, 1)) for operand in node.operands), strict=True)
        exponent = {"mul": 1, "square": 2, "integer_pow": node.params.get("y")}.get(node.name) or 0
        if 0 < exponent <= MAX_PLAIN_EXPONENT and len(set(bases)) == 1 and bases[0] not in affine:
            powers[index] = bases[0], exponent * sum(exponents)
            factors.update(node.operands)
    return {index for index, (_, exponent) in powers.items() if exponent > MAX_PLAIN_EXPONENT} - factors


def _skip_exact_roundings(graph: Graph, integers: set[int]) -> None:
    """Read an integer in place of its rounded value, so that a test such as `round(k) != k` is decided."""
    for index, node in enumerate(graph.nodes):
        sources = [graph.nodes[operand] for operand in node.operands]
        operands = [
            source.operands[0] if source.name in ROUNDINGS and source.operands[0] in integers else operand
            for source, operand in zip(sources, node.operands, strict=True)
        ]
        graph.nodes[index] = node._replace(operands=tuple(operands))


def _find_gates(graph: Graph, source: int, candidates: list[int]) -> tuple[int, ...]:
    """Return the bounds, selections and comparisons that every path from `source` to phi and h passes."""
    if graph.nodes[0].shape:
        return ()
    descendants = graph.find_descendants([source]) - {source}
    gates = [index for index in candidates if index in descendants and graph.nodes[index].name in _GATES]
    return tuple(
        gate for gate in gates[:_MAX_GATE_COUNT] if source not in graph.find_ancestors(graph.outputs, [gate])
    )


def _find_shifted(graph: Graph, maxima: list[int]) -> set[int]:
    """Return the nodes inside each `logsumexp` that depend on its maximum, which is one of `maxima`."""
    shifted = set(maxima)
    for index, node in enumerate(graph.nodes):
        # A `logsumexp` ends with an addition, and a `softmax` with a division.
        if not shifted.isdisjoint(node.operands) and node.name not in ("add", "div"):
            shifted.add(index)
    return shifted


def _find_integers(graph: Graph, is_discrete: bool) -> set[int]:
    """Return nodes whose values are all integers, whatever their type."""
    integers = {0} if is_discrete and not graph.nodes[0].shape else set()
    for index, node in enumerate(graph.nodes):
        if (
            not jnp.issubdtype(node.dtype, jnp.inexact)
            or (node.name in _INTEGER_PRESERVING and integers.issuperset(node.operands))
            or (node.name == "literal" and np.all(np.rint(node.params["value"]) == node.params["value"]))
        ):
            integers.add(index)
    return integers
