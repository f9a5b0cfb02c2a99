"""Widening the bounds that a rule returns, where they are NaN or where an integer wraps or is rounded."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from expfam_jax.tracing.graph import Node
from expfam_jax.tracing.intervals.interval import Interval, select_bounds
from expfam_jax.tracing.intervals.structural import MOVE_RULES

# The rules of these give no NaN, if their operands have none.
_NAN_FREE = {*MOVE_RULES, "abs", "ceil", "exp", "floor", "logistic", "max", "min", "neg", "square", "tanh"}
_COMPARISONS = {"eq", "ge", "gt", "is_finite", "le", "le_to", "lt", "lt_to", "ne", "signbit"}
# These can return the greatest integer of their type, but cannot pass it by a few.
_SATURATING = {*MOVE_RULES, "clamp", "convert_element_type", "gather", "max", "min", "select_n"}


def select_widening(xp: Any, node: Node, is_nan_free: bool) -> Callable[[Interval], Interval]:
    """Return the function that corrects the bounds on `node`. If `is_nan_free`, its operands have no NaN."""
    is_float = jnp.issubdtype(node.dtype, jnp.floating)
    if is_nan_free and node.name in (_NAN_FREE if is_float else MOVE_RULES):
        return lambda bounds: bounds
    if jnp.issubdtype(node.dtype, jnp.integer):
        limits = Interval(float(jnp.iinfo(node.dtype).min), float(jnp.iinfo(node.dtype).max))
        return functools.partial(_widen_integer, xp, limits, node.name in _SATURATING)
    if node.dtype != np.bool_:
        return functools.partial(_widen_float, xp)
    if node.name in _COMPARISONS:
        return lambda bounds: bounds
    return lambda bounds: Interval(xp.fmin(xp.fmax(bounds.low, 0), 1), xp.fmin(bounds.high, 1))


def _widen_float(xp: Any, bounds: Interval) -> Interval:
    # In NumPy, a reduction that finds no NaN is several times faster than `fmax`, and allocates nothing.
    if xp is np and not any(map(math.isnan, bounds.map(lambda bound: bound.min(initial=0)))):
        return bounds
    return Interval(xp.fmax(bounds.low, -math.inf), xp.fmin(bounds.high, math.inf))


def _widen_integer(xp: Any, limits: Interval, is_saturating: bool, bounds: Interval) -> Interval:
    eps, (low, high) = float(xp.finfo(bounds.low.dtype).eps), bounds
    is_rounded = limits.high * eps > 1
    if is_rounded and not is_saturating:  # a bound that rounds to a limit may be past it
        fits = ((limits.low < low) | (low == 0)) & (high < limits.high)
    else:
        fits = (limits.low <= low) & (high <= limits.high)
    if is_rounded:
        low = xp.maximum(low - xp.floor(eps * xp.abs(low)), limits.low)
        high = xp.minimum(high + xp.floor(eps * xp.abs(high)), limits.high)
    return select_bounds(xp, fits, Interval(low, high), limits)
