"""Interval rules for elementwise arithmetic, rounding and type conversion."""

import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from expfam_jax.tracing.graph import Node
from expfam_jax.tracing.intervals.interval import (
    UNBOUNDED,
    Interval,
    Rule,
    apply_monotone,
    compute_hull,
    enclose_corners,
    is_point,
    select_bounds,
)


def get_scalar(a: Interval) -> float:
    """Return the value of `a` if it is one number that is known while tracing, and otherwise NaN."""
    is_known = a.low is a.high and isinstance(a.low, np.ndarray) and a.low.size == 1
    return a.low.item() if is_known else math.nan


def add(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    """Enclose `a + b`."""
    return apply_monotone(xp, operator.add, a, b)


def negate(xp: Any, node: Node, a: Interval) -> Interval:
    """Enclose `-a`."""
    return apply_monotone(xp, operator.neg, a[::-1])


def _subtract(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    return apply_monotone(xp, operator.sub, a, b[::-1])


def multiply(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    """Enclose the product of two independent values."""
    for factor, other in ((a, b), (b, a)):
        if 0 < abs(value := get_scalar(factor)) < math.inf:
            return apply_monotone(xp, operator.mul, other[:: 1 if value > 0 else -1], factor)
    return enclose_corners(xp, xp.multiply, a, b)


def divide(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    """Enclose `a / b`. A zero may have either sign, so a `b` that contains one gives no bounds."""
    if jnp.issubdtype(node.dtype, jnp.integer):
        # XLA may multiply by a rounded reciprocal, after which truncation would be off by 1.
        quotient = enclose_corners(xp, lambda a, b: xp.rint((a - xp.fmod(a, b)) / b), a, b)
    elif 0 < abs(value := get_scalar(b)) < math.inf:
        return apply_monotone(xp, operator.truediv, a[:: 1 if value > 0 else -1], b)
    else:
        quotient = enclose_corners(xp, xp.divide, a, b)
    return select_bounds(xp, b.contains(0), UNBOUNDED, quotient)


def _multiply_add(xp: Any, node: Node, a: Interval, b: Interval, c: Interval) -> Interval:
    return add(xp, node, multiply(xp, node, a, b), c)


def _evaluate_polynomial(xp: Any, node: Node, a: Interval, *coefficients: Interval) -> Interval:
    value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = _multiply_add(xp, node, value, a, coefficient)
    return value


def enclose_magnitude(xp: Any, node: Node, a: Interval) -> Interval:
    """Enclose `abs(a)`."""
    if is_point(xp, a):
        return a.map(np.abs)
    return Interval(xp.maximum(xp.maximum(a.low, -a.high), 0), xp.maximum(-a.low, a.high))


def square(xp: Any, node: Node, a: Interval) -> Interval:
    """Enclose the product of a value with itself."""
    return enclose_magnitude(xp, node, a).map(xp.square)


def _subtract_square_from_one(xp: Any, node: Node, a: Interval) -> Interval:
    return Interval(*((1 - bound) * (1 + bound) for bound in enclose_magnitude(xp, node, a)[::-1]))


def _raise_to_integer(xp: Any, node: Node, a: Interval, exponent: int) -> Interval:
    magnitude = abs(exponent)
    if exponent % 2 == 0:
        power = enclose_magnitude(xp, node, a).map(lambda bound: bound**magnitude)
    else:  # NumPy's power of a negative base is many times slower
        power = a.map(lambda bound: bound * xp.abs(bound) ** (magnitude - 1))
    if exponent >= 0:
        return power
    reciprocal = Interval(1 / power.high, 1 / power.low)
    if exponent % 2 == 0:
        return reciprocal.map(xp.abs)
    return select_bounds(xp, power.contains(0), UNBOUNDED, reciprocal)


def _raise_to_power(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    """A negative base has a real power only if the exponent is an integer or the base is infinite."""
    exponent = get_scalar(b)
    if exponent.is_integer() and abs(exponent) < 64:
        return _raise_to_integer(xp, node, a, int(exponent))
    is_fixed = b.low == b.high
    is_fractional = is_fixed & (b.low != xp.floor(b.low))
    is_positive = (a.low > 0) | (is_fractional & (a.low > -math.inf))
    base = select_bounds(xp, is_positive, a, enclose_magnitude(xp, node, a))
    power = enclose_corners(xp, xp.power, base.map(lambda bound: xp.abs(xp.maximum(bound, 0))), b)
    if exponent % 1 > 0:
        return power
    is_odd = is_fixed & (xp.abs(xp.fmod(b.low, 2)) == 1)
    odd_power = compute_hull(xp, *a.map(lambda bound: bound**b.low))
    odd_power = select_bounds(xp, (b.low < 0) & a.contains(0), UNBOUNDED, odd_power)
    # A base of -0.0 changes only the sign of a zero, unless the exponent is negative.
    is_nonnegative = is_positive | is_fixed | ((a.low == 0) & (b.low > -1))
    low = xp.where(is_nonnegative, power.low, -power.high)
    return select_bounds(xp, is_odd, odd_power, Interval(low, power.high))


def _scale_by_power_of_two(xp: Any, node: Node, a: Interval, exponent: Interval) -> Interval:
    exponent = exponent.map(lambda bound: xp.clip(bound, -4096, 4096).astype(np.int32))
    return enclose_corners(xp, xp.ldexp, a, exponent)


def _enclose_remainder(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    """The result is `a - b * quotient`, which is linear while the integer quotient stays the same."""
    function, sign = (xp.fmod, a) if node.name == "rem" else (xp.remainder, b)
    corners = [(first, second) for first in a for second in (b[:1] if b.low is b.high else b)]
    remainders = [function(*corner) for corner in corners]
    # Each quotient is derived from its exact remainder, since `a / b` may round to an integer.
    first, *others = (xp.rint((a - rest) / b) for (a, b), rest in zip(corners, remainders, strict=True))
    is_linear = xp.abs(first) < 0.125 / xp.finfo(first.dtype).eps
    for other in others:
        is_linear &= other == first
    is_linear = (is_linear | ((a.low == a.high) & (b.low == b.high))) & ~b.contains(0)
    size = enclose_magnitude(xp, node, b).high
    if node.name == "rem" and jnp.issubdtype(node.dtype, jnp.integer):  # a divisor of 0 leaves `a`
        size = xp.where(b.contains(0), math.inf, size)
    period = Interval(xp.where(sign.low < 0, -size, 0), xp.where(sign.high > 0, size, 0))
    return select_bounds(xp, is_linear, compute_hull(xp, *remainders), period)


def _round(xp: Any, node: Node, a: Interval) -> Interval:
    if node.params["rounding_method"]:  # ties go to the even integer, and otherwise away from 0
        return a.map(xp.rint)
    return a.map(lambda bound: xp.trunc(bound) + xp.sign(bound) * (xp.abs(bound - xp.trunc(bound)) >= 0.5))


def _convert(xp: Any, node: Node, a: Interval) -> Interval:
    if node.dtype == bool:
        return Interval(~a.contains(0), (a.low != 0) | (a.high != 0))
    if jnp.issubdtype(node.dtype, jnp.floating):
        return a if node.dtype == a.low.dtype else a.map(lambda bound: bound.astype(node.dtype))
    if not jnp.issubdtype(node.get_operand_dtypes()[0], jnp.floating):
        return a
    limits = jnp.iinfo(node.dtype)  # a float saturates, whereas an integer wraps
    return a.map(lambda bound: xp.clip(xp.trunc(bound), float(limits.min), float(limits.max)))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("add", "add_any"), add),
    **dict.fromkeys(("fma", "fmuladd"), _multiply_add),
    **dict.fromkeys(("rem", "remainder"), _enclose_remainder),
    "abs": enclose_magnitude,
    "convert_element_type": _convert,
    "div": divide,
    "integer_pow": lambda xp, node, a: _raise_to_integer(xp, node, a, node.params["y"]),
    "ldexp": _scale_by_power_of_two,
    "mul": multiply,
    "neg": negate,
    "one_minus_square": _subtract_square_from_one,
    "polynomial": _evaluate_polynomial,
    "pow": _raise_to_power,
    "round": _round,
    "square": square,
    "sub": _subtract,
}
