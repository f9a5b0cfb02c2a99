"""An enclosure of an array, for each of many cells."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Interval(NamedTuple):
    """Bounds on every value that is not NaN, up to rounding. Booleans and integers are held as floats.

    The last axis runs over the cells, and has length 1 for a constant. An operation that turns NaN into
    a number, such as a comparison, is bounded only where its operands are not NaN.
    """

    low: Any
    high: Any

    def map(self, function: Callable[[Any], Any]) -> "Interval":
        """Apply a nondecreasing `function` to both bounds."""
        low = function(self.low)
        return Interval(low, low if self.high is self.low else function(self.high))

    def contains(self, value: Any) -> Any:
        """Return where `value` lies between the bounds."""
        return (self.low <= value) & (value <= self.high)

    def is_constant(self) -> bool:
        """Return True if this is known to be one array, the same in all cells."""
        return self.low is self.high and self.low.shape[-1] == 1


# Called with the array namespace `xp`, the node and its operands. It may return NaN for an infinite bound,
# and any shape that broadcasts to that of the node.
Rule = Callable[..., Interval]
UNBOUNDED = Interval(-math.inf, math.inf)


def is_point(xp: Any, a: Sequence[Any]) -> bool:
    """Return True if both bounds are one NumPy array. XLA removes repeated work by itself."""
    return xp is np and a[0] is a[1]


def apply_monotone(xp: Any, function: Callable[..., Any], *operands: Sequence[Any]) -> Interval:
    """Enclose a `function` that is least at the first bounds of `operands`, and greatest at the second."""
    lows, highs = zip(*operands, strict=True)
    low = function(*lows)
    return Interval(low, low if xp is np and all(map(operator.is_, lows, highs)) else function(*highs))


def compute_hull(xp: Any, *values: Any) -> Interval:
    """Return the minimum and maximum of `values`. NaN, as of `0 * inf`, is skipped."""
    return Interval(functools.reduce(xp.fmin, values), functools.reduce(xp.fmax, values))


def enclose_corners(xp: Any, function: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
    """Enclose a `function` that is monotone in each operand while the other is fixed."""
    firsts, seconds = (bounds[:1] if bounds.low is bounds.high else bounds for bounds in (a, b))
    return compute_hull(xp, *(function(first, second) for first in firsts for second in seconds))


def select_bounds(xp: Any, condition: Any, chosen: Interval, otherwise: Interval) -> Interval:
    """Return `chosen` where `condition` holds, and `otherwise` elsewhere."""
    return Interval(*(xp.where(condition, *pair) for pair in zip(chosen, otherwise, strict=True)))
