"""Tight bounds on `logsumexp`, which JAX traces as `log(abs(sum(b * exp(a - m)))) + m` with `m = max(a)`.

Rules for the separate operations do not know that `m` cancels. Their bounds are three times too wide, and
infinite once `a` varies by 710 in a cell.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from expfam_jax.tracing.graph import Graph, Node
from expfam_jax.tracing.intervals.arithmetic import add
from expfam_jax.tracing.intervals.functions import get_function
from expfam_jax.tracing.intervals.interval import Interval, select_bounds
from expfam_jax.tracing.intervals.rules import has_rule


def match_logsumexp(xp: Any, graph: Graph, node: Node) -> tuple[Callable[..., Interval], list[int]] | None:
    """If `node` is the last addition of a `logsumexp`, return a rule for it and the operands of that rule."""

    def descend(start: Node | None, *names: str) -> Node | None:
        """Follow first operands from `start`, as long as they have these `names`."""
        for name in names:
            start = graph.nodes[start.operands[0]] if start else None
            start = start if start and start.name == name else None
        return start

    total = descend(node, "log", "abs", "reduce_sum") if node.name == "add" and has_rule(node) else None
    product = descend(total, "mul")
    difference = descend(product or total, "exp", "sub")
    if total is None or difference is None:
        return None
    shift, axes = graph.nodes[difference.operands[1]], tuple(total.params["axes"])
    kept_axes = tuple(axis for axis in range(len(shift.shape)) if axis not in axes)
    is_maximum = graph.nodes[node.operands[1]].name == "stop_gradient" and shift.operands == node.operands[1:]
    if not is_maximum or tuple(shift.params.get("broadcast_dimensions", (-1,))) != kept_axes:
        return None
    exponents, weights = difference.operands[0], product.operands[1:] if product else ()
    if graph.nodes[exponents].shape != graph.nodes[total.operands[0]].shape:
        return None
    return functools.partial(_enclose_logsumexp, xp, node, axes), [*node.operands, exponents, *weights]


def _enclose_logsumexp(
    xp: Any,
    node: Node,
    axes: tuple[int, ...],
    logarithm: Interval,
    shift: Interval,
    a: Interval,
    weights: Interval | None = None,
) -> Interval:
    reduce = functools.partial(_compute_logsumexp, xp, axes)
    if weights is None:
        return a.map(reduce)
    terms = add(xp, node, a, weights.map(xp.log))
    is_increasing = xp.broadcast_to(weights.low >= 0, terms.low.shape).all(axes)
    return select_bounds(xp, is_increasing, terms.map(reduce), add(xp, node, logarithm, shift))


def _compute_logsumexp(xp: Any, axes: tuple[int, ...], a: Any) -> Any:
    maximum = a.max(axes, keepdims=True, initial=-math.inf)
    shift = xp.where(xp.isfinite(maximum), maximum, 0)
    return xp.log(get_function(xp, "exp")(a - shift).sum(axes)) + shift.squeeze(axes)
