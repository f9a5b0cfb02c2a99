"""Roots of increasing scalar functions, with implicit derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from expfam_jax.core.precision import get_precision
from expfam_jax.solvers.implicit import attach_implicit_derivatives, solve_diagonal

_MAX_STEP_COUNT = 100
# After this many steps, a search ignores proposals and only bisects.
_MAX_PROPOSAL_COUNT = 12


class _Bracket(NamedTuple):
    point: Array
    low: Array
    high: Array
    error: Array
    """The length of the last Newton step, or its equivalent after a bisection."""
    step_count: Array | int


def find_increasing_root(
    function: Callable[..., Array], start: Array, *args: Any, bounds: tuple[Array, Array] | None = None
) -> Array:
    """Find the u at which `function(u, *args)` is 0, by bracketed Newton steps. Return NaN on failure.

    `function` must be increasing, and should be nearly linear in u on a scale of about 1.
    With `bounds`, the search stays between them, and ends at one of them if it finds no root there.
    """
    start, detached_args, bounds = lax.stop_gradient((start, args, bounds))

    def take_step(last: _Bracket) -> _Bracket:
        u = last.point
        value, derivative = jax.jvp(lambda u: function(u, *detached_args), (u,), (jnp.ones_like(u),))
        low, high = jnp.where(value < 0, u, last.low), jnp.where(value < 0, last.high, u)
        max_step = 2 + jnp.abs(u) / 4
        proposal = u - jnp.clip(value / jnp.maximum(derivative, get_precision().tiny), -max_step, max_step)
        point = jnp.where((proposal < low) | (proposal > high), (low + high) / 2, proposal)
        # The length of a bisection does not bound the distance to the root, but that of the bracket does.
        error = jnp.where(point == proposal, jnp.abs(point - u), jnp.sqrt(high - low) / 100)
        return _Bracket(point, low, high, error, last.step_count + 1)

    infinity = jnp.full_like(start, jnp.inf)
    is_inaccurate = lambda last: last.error > get_precision().step_tolerance / 10
    should_continue = lambda last: is_inaccurate(last) & (last.step_count < _MAX_STEP_COUNT)
    first = _Bracket(start, *(bounds or (-infinity, infinity)), infinity, 0)
    last = lax.while_loop(should_continue, take_step, first)
    return attach_root_derivatives(jnp.where(is_inaccurate(last), jnp.nan, last.point), function, *args)


def attach_root_derivatives(root: Array, function: Callable[..., Array], *args: Any) -> Array:
    """Return `root`, with the derivatives that keep each entry of `function(root, *args)` constant."""
    return attach_implicit_derivatives(root, function, *args, solve=solve_diagonal)


class _Bisection(NamedTuple):
    trial: Array
    low_bits: Array
    """The bit pattern of the greatest number whose value is known to be below the level."""
    high_bits: Array
    """The bit pattern of the least number whose value is known to be at least the level."""
    step_count: Array | int
    is_finished: Array


def find_least_argument(
    function: Callable[[Array], Array],
    level: Array,
    start: ArrayLike = 1.0,
    propose: Callable[[Array, Array], tuple[Array, Any]] | None = None,
    is_integer: bool = False,
) -> Array:
    """Find the least x in [0, inf] with `function(x) >= level`. Return NaN if `function` does.

    Non-negative floats are ordered as their bit patterns are, so bisecting those ends within 64 steps.

    Args:
        function: a non-decreasing scalar function.
        level: the value to reach.
        start: the first number to try.
        propose: maps a number and its value to a better number, and to whether that has converged.
        is_integer: whether x must be an integer.
    """
    dtype = np.dtype(get_precision().dtype)
    to_bits = lambda number: lax.bitcast_convert_type(number, np.dtype(f"i{dtype.itemsize}"))
    to_float = lambda bits: jnp.where(bits < 0, -1, lax.bitcast_convert_type(bits, dtype))

    def take_step(last: _Bisection) -> _Bisection:
        value, trial_bits = function(last.trial), to_bits(last.trial)
        low = jnp.where(value < level, trial_bits, last.low_bits)
        high = jnp.where(value < level, last.high_bits, trial_bits)
        middle, is_closed = to_float(low + (high - low) // 2), high - low <= 1
        if is_integer:
            middle = jnp.maximum(jnp.floor(middle), to_float(low) + 1)
            is_closed |= middle >= to_float(high)
        proposal, converged = (middle, False) if propose is None else propose(last.trial, value)
        is_inside = (low < to_bits(proposal)) & (to_bits(proposal) < high)
        is_usable = (last.step_count < _MAX_PROPOSAL_COUNT) & is_inside | converged
        trial = jnp.where(is_closed, to_float(high), jnp.where(is_usable, proposal, middle))
        is_nan = jnp.isnan(value + level)
        is_finished = is_closed | converged | is_nan
        return _Bisection(jnp.where(is_nan, jnp.nan, trial), low, high, last.step_count + 1, is_finished)

    infinity = to_bits(jnp.array(jnp.inf, dtype))
    first = _Bisection(jnp.asarray(start, dtype), -jnp.ones_like(infinity), infinity, 0, jnp.array(False))
    return lax.while_loop(lambda last: ~last.is_finished, take_step, first).trial
