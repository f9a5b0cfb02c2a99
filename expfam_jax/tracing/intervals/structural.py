"""Interval rules for operations that move, reduce or contract the entries of arrays."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from expfam_jax.tracing.graph import Node
from expfam_jax.tracing.intervals.arithmetic import multiply, square
from expfam_jax.tracing.intervals.interval import Interval, Rule, apply_monotone, is_point


def _make_monotone_rule(function: Callable[..., Any]) -> Rule:
    """Make the rule of `function(xp, node, *arrays)`, which is nondecreasing in every entry."""

    def rule(xp: Any, node: Node, *operands: Interval) -> Interval:
        if len(operands) == 1:
            return operands[0].map(lambda bound: function(xp, node, bound))
        cell_count = max(a.low.shape[-1] for a in operands)
        expand = lambda bound: xp.broadcast_to(bound, (*bound.shape[:-1], cell_count))
        return apply_monotone(xp, lambda *bounds: function(xp, node, *map(expand, bounds)), *operands)

    return rule


def _reshape(xp: Any, node: Node, a: Any) -> Any:
    if node.name == "reshape" and node.params["dimensions"]:
        a = a.transpose(*node.params["dimensions"], -1)
    return a.reshape(*node.shape, a.shape[-1])


def _broadcast(xp: Any, node: Node, a: Any) -> Any:
    sizes = dict(zip(node.params["broadcast_dimensions"], a.shape, strict=False))
    a = a.reshape(*(sizes.get(axis, 1) for axis in range(len(node.shape))), a.shape[-1])
    return xp.broadcast_to(a, (*node.shape, a.shape[-1]))


def _slice(xp: Any, node: Node, a: Any) -> Any:
    strides = node.params["strides"] or itertools.repeat(1)
    return a[tuple(map(slice, node.params["start_indices"], node.params["limit_indices"], strides))]


def _split(xp: Any, node: Node, a: Any) -> Any:
    return xp.split(a, np.cumsum(node.params["sizes"])[:-1], node.params["axis"])[node.output_index]


def _pad(xp: Any, node: Node, a: Any, fill: Any) -> Any:
    for axis, (before, _, between) in enumerate(node.params["padding_config"]):
        source, offset = np.divmod(np.arange(node.shape[axis]) - before, between + 1)
        is_copied = (offset == 0) & (source >= 0) & (source < a.shape[axis])
        extended = xp.concatenate(
            [a, xp.broadcast_to(fill, (*a.shape[:axis], 1, *a.shape[axis + 1 :]))], axis
        )
        a = xp.take(extended, np.where(is_copied, source, a.shape[axis]), axis)
    return a


def _make_reduction_rule(name: str, **options: Any) -> Rule:
    return _make_monotone_rule(
        lambda xp, node, a: getattr(xp, name)(a, axis=tuple(node.params["axes"]), **options)
    )


def _make_cumulative_rule(ufunc: np.ufunc) -> Rule:
    def accumulate(xp: Any, node: Node, a: Any) -> Any:
        axis, reverse = node.params["axis"], node.params["reverse"]
        if xp is not np:
            return getattr(lax, node.name)(a, axis, reverse)
        return (
            np.flip(ufunc.accumulate(np.flip(a, axis), axis), axis) if reverse else ufunc.accumulate(a, axis)
        )

    return _make_monotone_rule(accumulate)


def _compute_partial_products(xp: Any, node: Node, factors: Interval) -> list[Interval]:
    """Return the products of the first 0, 1, 2, ... entries along the first axis."""
    one = np.ones(1, factors.low.dtype)
    product = functools.partial(multiply, xp, node)
    return list(itertools.accumulate(map(Interval, *factors), product, initial=Interval(one, one)))


def _reduce_product(xp: Any, node: Node, a: Interval) -> Interval:
    axes = node.params["axes"]
    factors = a.map(lambda bound: xp.moveaxis(bound, axes, range(len(axes))))
    factors = factors.map(lambda bound: bound.reshape(-1, *node.shape, bound.shape[-1]))
    return _compute_partial_products(xp, node, factors)[-1]


def _accumulate_product(xp: Any, node: Node, a: Interval) -> Interval:
    axis, order = node.params["axis"], -1 if node.params["reverse"] else 1
    products = _compute_partial_products(xp, node, a.map(lambda bound: xp.moveaxis(bound, axis, 0)[::order]))
    return Interval(*(xp.stack(bounds[1:][::order], axis) for bounds in zip(*products, strict=True)))


def _locate_maximum(xp: Any, node: Node, a: Interval) -> Interval:
    """Enclose an `argmax`, which is the first of equal maxima."""
    (axis,) = node.params["axes"]
    a = Interval(-a.high, -a.low) if node.name == "argmin" else a
    a = a.map(lambda bound: xp.moveaxis(bound, axis, -1))
    index, best, floor = np.arange(a.low.shape[-1]), a.low.argmax(-1), a.low.max(-1, keepdims=True)
    is_possible = xp.where(index <= best[..., None], a.high >= floor, a.high > floor)
    return Interval(is_possible.argmax(-1), index[-1] - is_possible[..., ::-1].argmax(-1))


def _search_sorted(xp: Any, node: Node, knots: Interval, a: Interval) -> Interval:
    """The bounds hold for either `side`."""
    if knots.is_constant():
        ascending = knots.low[:, 0]
        return Interval(xp.searchsorted(ascending, a.low), xp.searchsorted(ascending, a.high, side="right"))
    low, high = a.map(lambda bound: bound[..., None, :])
    return Interval((knots.high < low).sum(-2), (knots.low <= high).sum(-2))


def multiply_matrix(xp: Any, matrix: Any, a: Interval) -> Interval:
    """Enclose the product of a constant `matrix` and `a`, along the last axis but one of `a`."""
    if is_point(xp, a):
        return a.map(lambda bound: matrix @ bound)
    positive, negative = xp.maximum(matrix, 0), xp.minimum(matrix, 0)
    return Interval(positive @ a.low + negative @ a.high, positive @ a.high + negative @ a.low)


def _contract(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    contracted, batch = node.params["dimension_numbers"]
    a, b = _group_axes(a, batch[0], contracted[0]), _group_axes(b, batch[1], contracted[1])
    is_symmetric = node.operands[0] == node.operands[1] and (contracted[0], batch[0]) == (
        contracted[1],
        batch[1],
    )
    if a.is_constant():
        product = multiply_matrix(xp, a.low[:, None, ..., 0], b).map(lambda bound: bound.swapaxes(1, 2))
    elif b.is_constant():
        product = multiply_matrix(xp, b.low[:, None, ..., 0], a)
    elif is_symmetric and a.low.shape[1] == 1:
        product = square(xp, node, a).map(lambda bound: bound.sum(-2))
    else:
        terms = multiply(
            xp, node, a.map(lambda bound: bound[:, :, None]), b.map(lambda bound: bound[:, None])
        )
        product = terms.map(lambda bound: bound.sum(-2))
    return product.map(lambda bound: bound.reshape(*node.shape, bound.shape[-1]))


def _group_axes(a: Interval, batch: Sequence[int], contracted: Sequence[int]) -> Interval:
    """Reshape to (batch, free, contracted, cells)."""
    *shape, cell_count = a.low.shape
    groups = batch, [axis for axis in range(len(shape)) if axis not in (*batch, *contracted)], contracted
    sizes = [math.prod(shape[axis] for axis in group) for group in groups]
    return a.map(lambda bound: bound.transpose(*itertools.chain(*groups), -1).reshape(*sizes, cell_count))


def _build_iota(xp: Any, node: Node) -> Interval:
    values = np.indices((*node.shape, 1))[node.params["dimension"]]
    return Interval(values, values)


_MOVES: dict[str, Any] = {
    **dict.fromkeys(("copy", "name", "stop_gradient"), lambda xp, node, a: a),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda xp, node, *arrays: xp.concatenate(arrays, node.params["dimension"]),
    "pad": _pad,
    "rev": lambda xp, node, a: xp.flip(a, node.params["dimensions"]),
    "slice": _slice,
    "sort": lambda xp, node, a: xp.sort(a, node.params["dimension"]),
    "split": _split,
    "stack": lambda xp, node, *arrays: xp.stack(arrays, node.params["axis"]),
    "tile": lambda xp, node, a: xp.tile(a, (*node.params["reps"], 1)),
    "transpose": lambda xp, node, a: a.transpose(*node.params["permutation"], -1),
    "unstack": lambda xp, node, a: a[(slice(None),) * node.params["axis"] + (node.output_index,)],
}
MOVE_RULES = {name: _make_monotone_rule(function) for name, function in _MOVES.items()}
RULES: dict[str, Rule] = {
    **MOVE_RULES,
    **dict.fromkeys(("argmax", "argmin"), _locate_maximum),
    "cumlogsumexp": _make_cumulative_rule(np.logaddexp),
    "cummax": _make_cumulative_rule(np.maximum),
    "cummin": _make_cumulative_rule(np.minimum),
    "cumprod": _accumulate_product,
    "cumsum": _make_cumulative_rule(np.add),
    "dot_general": _contract,
    "iota": _build_iota,
    "reduce_and": _make_reduction_rule("min", initial=1),
    "reduce_max": _make_reduction_rule("max", initial=-math.inf),
    "reduce_min": _make_reduction_rule("min", initial=math.inf),
    "reduce_or": _make_reduction_rule("max", initial=0),
    "reduce_prod": _reduce_product,
    "reduce_sum": _make_reduction_rule("sum"),
    "searchsorted": _search_sorted,
}
