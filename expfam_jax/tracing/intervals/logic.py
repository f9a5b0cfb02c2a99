"""Interval rules for comparisons, selections and bit operations."""

import functools
import math
from typing import Any

import jax.numpy as jnp

from expfam_jax.tracing.graph import Node
from expfam_jax.tracing.intervals.interval import (
    UNBOUNDED,
    Interval,
    Rule,
    apply_monotone,
    enclose_corners,
    select_bounds,
)


def _compare_less(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    return Interval(a.high < b.low, a.low < b.high)


def _compare_less_equal(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    return Interval(a.high <= b.low, a.low <= b.high)


def _compare_equal(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    if node.operands[0] == node.operands[1]:  # a test for NaN
        return Interval(a.low == a.low, a.low == a.low)
    return Interval((a.high <= b.low) & (b.high <= a.low), (a.low <= b.high) & (b.low <= a.high))


def _compare_unequal(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    low, high = _compare_equal(xp, node, a, b)
    return Interval(~high, ~low)


def _check_finite(xp: Any, node: Node, a: Interval) -> Interval:
    return Interval(xp.isfinite(a.low) & xp.isfinite(a.high), (a.low < math.inf) & (a.high > -math.inf))


def _take_minimum(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    return apply_monotone(xp, xp.minimum, a, b)


def _take_maximum(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    return apply_monotone(xp, xp.maximum, a, b)


def _clamp(xp: Any, node: Node, low: Interval, a: Interval, high: Interval) -> Interval:
    return _take_minimum(xp, node, _take_maximum(xp, node, low, a), high)


def _select(xp: Any, node: Node, index: Interval, *cases: Interval) -> Interval:
    """Take the hull of the cases that `index` allows, and that are not NaN."""
    conditions = [
        index.low <= 0,
        *map(index.contains, range(1, len(cases) - 1)),
        index.high >= len(cases) - 1,
    ]
    empty = Interval(math.nan, math.nan)
    allowed = [select_bounds(xp, *pair, empty) for pair in zip(conditions, cases, strict=False)]
    lows, highs = zip(*allowed, strict=True)
    return Interval(functools.reduce(xp.fmin, lows), functools.reduce(xp.fmax, highs))


def _invert(xp: Any, node: Node, a: Interval) -> Interval:
    all_ones = 1 if node.dtype == bool else float(jnp.iinfo(node.dtype).min + jnp.iinfo(node.dtype).max)
    return Interval(all_ones - a.high, all_ones - a.low)


def _make_bitwise_rule(name: str, boolean_rule: Rule) -> Rule:
    """Make a rule that is exact for single integers."""

    def rule(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
        if node.dtype == bool:
            return boolean_rule(xp, node, a, b)
        exact = getattr(xp, name)(a.low.astype(node.dtype), b.low.astype(node.dtype)).astype(a.low.dtype)
        is_representable = xp.maximum(xp.abs(a.low), xp.abs(b.low)) < 1 / xp.finfo(a.low.dtype).eps
        is_point = (a.low == a.high) & (b.low == b.high) & is_representable
        maximum = xp.minimum(a.high, b.high) if node.name == "and" else a.high + b.high
        bounds = select_bounds(xp, (a.low >= 0) & (b.low >= 0), Interval(0, maximum), UNBOUNDED)
        return select_bounds(xp, is_point, Interval(exact, exact), bounds)

    return rule


def _shift(xp: Any, node: Node, a: Interval, count: Interval) -> Interval:
    limits, direction = jnp.iinfo(node.dtype), 1 if node.name == "shift_left" else -1
    is_valid = (count.low >= 0) & (count.high < limits.bits)
    if node.name == "shift_right_logical":
        is_valid = is_valid & (a.low >= 0)
    if node.name == "shift_right_arithmetic" and limits.min == 0:  # the highest bit is taken as a sign
        is_valid = is_valid & (a.high < 2.0 ** (limits.bits - 1))
    shifted = enclose_corners(xp, xp.multiply, a, count.map(lambda bound: 2.0 ** (direction * bound)))
    return select_bounds(xp, is_valid, shifted.map(xp.floor), UNBOUNDED)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("le", "le_to"), _compare_less_equal),
    **dict.fromkeys(("lt", "lt_to"), _compare_less),
    **dict.fromkeys(("shift_left", "shift_right_arithmetic", "shift_right_logical"), _shift),
    "and": _make_bitwise_rule("bitwise_and", _take_minimum),
    "clamp": _clamp,
    "eq": _compare_equal,
    "ge": lambda xp, node, a, b: _compare_less_equal(xp, node, b, a),
    "gt": lambda xp, node, a, b: _compare_less(xp, node, b, a),
    "is_finite": _check_finite,
    "max": _take_maximum,
    "min": _take_minimum,
    "ne": _compare_unequal,
    "not": _invert,
    "or": _make_bitwise_rule("bitwise_or", _take_maximum),
    "select_n": _select,
    "signbit": lambda xp, node, a: Interval(a.high < 0, a.low <= 0),
    "xor": _make_bitwise_rule("bitwise_xor", _compare_unequal),
}
