"""The interval extension of a graph: bounds on its nodes, as a function of bounds on its first input."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax.tracing.graph import Graph, Node
from expfam_jax.tracing.intervals.affine import build_linear_rule, find_linear_operand
from expfam_jax.tracing.intervals.constants import compute_constant, convert_to_numpy
from expfam_jax.tracing.intervals.interval import UNBOUNDED, Interval, apply_monotone
from expfam_jax.tracing.intervals.logsumexp import match_logsumexp
from expfam_jax.tracing.intervals.rules import RULES, has_rule, is_real
from expfam_jax.tracing.intervals.widening import select_widening


class Step(NamedTuple):
    """The computation of one node that depends on the first input."""

    node: Node
    dtype: Any
    widen: Callable[[Interval], Interval]
    rule: Callable[..., Interval]
    operands: Sequence[int]

    def apply(self, xp: Any, operands: Iterable[Any], cell_count: int) -> Interval:
        """Return the bounds on the node, from those on its `operands`."""
        bounds = self.widen(apply_monotone(xp, lambda a: xp.asarray(a, self.dtype), self.rule(*operands)))
        shape = (*self.node.shape, cell_count)
        if bounds.low.shape == bounds.high.shape == shape:
            return bounds
        return apply_monotone(xp, lambda a: a if a.shape == shape else xp.broadcast_to(a, shape), bounds)


class IntervalExtension:
    """Encloses the nodes `outputs` of `graph`, given the values of all its inputs but the first.

    What does not depend on the first input is computed once. With `xp=numpy`, nothing is compiled but
    convolutions, and operations on constants that have no rule.
    """

    def __init__(
        self, graph: Graph, outputs: Sequence[int], inputs: Mapping[int, Any], xp: Any, dtype: Any
    ) -> None:
        self.graph, self._outputs, self._xp, self._dtype = graph, outputs, xp, dtype
        self._variables = graph.find_descendants([0])
        required = graph.find_ancestors(outputs)
        variables = [index for index in required if index in self._variables and index != 0]
        operands = {operand for index in variables for operand in graph.nodes[index].operands}
        constants = sorted({*operands, *outputs} - self._variables)
        if xp is np:
            inputs = {index: convert_to_numpy(inputs[index]) for index in required if index in inputs}
        with np.errstate(all="ignore"):
            arrays = graph.evaluate(compute_constant if xp is np else _trace_constant, inputs, constants)
            self._arrays = dict(zip(constants, arrays, strict=True))
            self.constants = {
                index: self._convert_to_interval(array)
                for index, array in self._arrays.items()
                if is_real(graph.nodes[index].dtype)
            }
            self.steps = {index: self._prepare_step(graph.nodes[index]) for index in variables}
        self._last_uses = {operand: index for index, step in self.steps.items() for operand in step.operands}
        self._last_uses |= dict.fromkeys(outputs, -1)

    def __call__(
        self, x: Interval, intercept: Callable[[int, Interval], Interval] | None = None
    ) -> list[Interval]:
        """Return the bounds on each output, for the cells along the last axis of `x`.

        `intercept` is given the index and the bounds of each computed node, and returns the bounds to use.
        """
        values = self.constants | {0: x}
        with np.errstate(all="ignore"):
            for index, step in self.steps.items():
                values[index] = step.apply(self._xp, map(values.get, step.operands), x.low.shape[-1])
                if intercept is not None:
                    values[index] = intercept(index, values[index])
                for operand in step.operands:  # a network on many cells would otherwise hold gigabytes
                    if self._last_uses[operand] == index:
                        values.pop(operand, None)
        return [values[index] for index in self._outputs]

    def _convert_to_interval(self, array: Any) -> Interval:
        """A scalar that is known stays in NumPy, so that rules can branch on it while tracing."""
        xp = np if np.ndim(array) == 0 and not isinstance(array, jax.Array) else self._xp
        bound = xp.asarray(array, self._dtype)[..., None]
        return Interval(bound, bound)

    def _prepare_step(self, node: Node) -> Step:
        xp, graph = self._xp, self.graph
        widen = select_widening(xp, node, self._variables.issuperset(node.operands))
        build_step = functools.partial(Step, node, self._dtype, widen)
        if match := match_logsumexp(xp, graph, node):
            return build_step(match[0], match[1])
        if has_rule(node):
            return build_step(functools.partial(RULES[node.name], xp, node), node.operands)
        position = find_linear_operand(graph, node, self._variables)
        if position is None:
            return build_step(lambda *_: Interval(0, 1) if node.dtype == bool else UNBOUNDED, node.operands)
        index, constants = node.operands[position], [*map(self._arrays.get, node.operands)]
        return build_step(build_linear_rule(xp, node, graph.nodes[index], position, constants), [index])


def find_unsupported_primitives(graph: Graph) -> tuple[str, ...]:
    """Return the names of the operations on the first input that get no bounds."""
    variables = graph.find_descendants([0])
    nodes = [graph.nodes[index] for index in graph.find_ancestors(graph.outputs, [0]) if index in variables]
    names = {
        node.name
        for node in nodes
        if not has_rule(node) and find_linear_operand(graph, node, variables) is None
    }
    return tuple(sorted(names))


def _trace_constant(node: Node, operands: list[Any]) -> Any:
    """A conversion of a known scalar, which JAX adds to most Python numbers, is done by NumPy."""
    is_known = all(isinstance(operand, np.ndarray) and operand.ndim == 0 for operand in operands)
    if node.name == "convert_element_type" and is_known:
        return compute_constant(node, operands)
    return node.compute(operands)
