"""The tails of y = forward(x), from those of x, where `forward` maps one interval onto another.

Near an end of its interval, x may be rounded much more coarsely than y: logit(x) = 40 has x = 1 in float64.
A result that depends on the lost digits is NaN.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.precision import MOMENT_TOLERANCE_FACTOR, get_precision
from expfam_jax.core.pytree import Batched, is_traced
from expfam_jax.data.arrays import Numbers
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family import Distribution
from expfam_jax.special.tails import extend_inverse
from expfam_jax.supports import Interval

if TYPE_CHECKING:
    from expfam_jax.derived.transformed import Transformed


def compute_image_tail(
    family: "Transformed", base: Distribution, y: Numbers, upper: bool, log: bool
) -> Array:
    """Return P(Y > y) if `upper` and otherwise P(Y <= y), where `base` is the distribution of x."""
    x = _map_points(_pull_back, (), family, y)
    tail = _call_with_base_tail(family, lambda base_upper: base._compute_tail(x, base_upper, log), upper)
    return _map_points(_verify_tail, (upper, log), family, y, x, tail)


def invert_image_tail(family: "Transformed", base: Distribution, q: Numbers, upper: bool) -> Array:
    """Return the y at which the tail of `compute_image_tail` equals q."""
    interior = _replace_boundary_levels(q)
    x = _call_with_base_tail(family, lambda base_upper: base._invert_tail(interior, base_upper), upper)
    return _map_points(_push_forward, (upper,), family, q, x)


@cached_jit
def _replace_boundary_levels(q: Array) -> Array:
    """Replace each probability outside (0, 1) by 0.5. `_push_forward` supplies the results for those."""
    return jnp.where((q > 0) & (q < 1), q, 0.5)


@cached_jit(static_argnums=(0, 1))
def _map_points(
    function: Callable[..., Array], options: tuple[bool, ...], family: "Transformed", *arrays: Array
) -> Array:
    """Apply `function(*options, family, *scalars)` over the broadcast batch of `family` and `arrays`."""
    return vectorize(functools.partial(function, *options), family, *(Batched(a, 0) for a in arrays))


def _call_with_base_tail(family: "Transformed", function: Callable[[bool], Array], upper: bool) -> Array:
    """Call `function` with the tail of x that maps to the tail `upper` of y."""
    with jax.ensure_compile_time_eval():
        is_increasing = _map_points(_is_increasing, (), family)
    if is_increasing.ndim:
        return jnp.where(is_increasing, function(upper), function(not upper))
    if is_traced(is_increasing):
        return lax.cond(is_increasing, lambda: function(upper), lambda: function(not upper))
    return function(bool(is_increasing) == upper)


def _get_intervals(family: "Transformed") -> tuple[Interval, Interval]:
    """Return the supports of x and of y."""
    source, image = family.parts[0].support, family.support
    assert isinstance(source, Interval)
    assert isinstance(image, Interval)
    return source, image


def _is_increasing(family: "Transformed") -> Array:
    first, second = _get_intervals(family)[0].chart.to_point(
        get_precision().to_array([-0.5, 0.5]) + jnp.zeros(2)
    )
    return family._apply_forward(first) < family._apply_forward(second)


class _Endpoint(NamedTuple):
    """The floating-point resolution at one endpoint of the interval of x."""

    direction: int
    """1 at the lower end and -1 at the upper."""
    point: Array
    neighbor: Array
    """The nearest float inside the interval."""
    is_lossy: Array
    """True if neighboring floats there map to distant values of y."""

    def estimate_rounding(self, x: Array) -> Array:
        """Return the relative error of the distance from x to this end, or 0 if y resolves it no better."""
        error = jnp.where(
            jnp.isinf(self.point), 0, get_precision().eps / 2 * jnp.abs(self.point / (x - self.point))
        )
        is_saturated = self.direction * x <= self.direction * self.neighbor
        return jnp.where(self.is_lossy, jnp.where(is_saturated, 1, error), 0)


def _describe_endpoints(family: "Transformed") -> list[_Endpoint]:
    """Return the resolution at the lower and at the upper endpoint of the interval of x."""
    family, precision = lax.stop_gradient(family), get_precision()

    def describe(direction: int, end: float | Array) -> _Endpoint:
        point = jnp.asarray(end, precision.dtype)
        step = direction * jnp.maximum(
            jnp.abs(jnp.nextafter(point, direction * jnp.inf) - point), precision.tiny
        )
        first, second = (
            jnp.where(jnp.isinf(point), -direction * precision.huge / count, point + count * step)
            for count in (1, 2)
        )
        outer, inner = family._apply_forward(first), family._apply_forward(second)
        tolerance = MOMENT_TOLERANCE_FACTOR * precision.tolerance * jnp.abs(inner) + precision.tiny**0.9
        return _Endpoint(direction, point, first, ~(jnp.abs(outer - inner) <= tolerance))

    return [describe(*pair) for pair in zip((1, -1), _get_intervals(family)[0].ends, strict=True)]


def _pull_back(family: "Transformed", y: Array) -> Array:
    """Return the x of y, moved inside its interval if rounding put it on an end."""
    low, high = _get_intervals(family)[1].ends
    x = family._apply_inverse(jnp.where((y <= low) | (y >= high), family.support.any_point(), y))
    for end in _describe_endpoints(family):
        x = jnp.where(end.direction * x < end.direction * end.neighbor, end.neighbor, x)
    return x


def _verify_tail(upper: bool, log: bool, family: "Transformed", y: Array, x: Array, tail: Array) -> Array:
    """Return `tail`, extended beyond the support of y, and NaN where the rounding of x dominates it."""
    base_upper, is_accurate = _is_increasing(family) == upper, jnp.array(True)
    for end in _describe_endpoints(family):
        error = end.estimate_rounding(x)
        # A tail of 0 at a rounded x bounds the true one. A probability near 1 needs only absolute accuracy.
        is_implied = tail == 0
        if not log:
            is_complement = base_upper == (end.direction > 0)
            is_implied |= is_complement & (
                (1 - tail) * error <= MOMENT_TOLERANCE_FACTOR * get_precision().tolerance
            )
        is_accurate &= (error <= get_precision().max_rounding_error) | is_implied
    low, high = _get_intervals(family)[1].ends
    outside_value = jnp.where((y >= high) ^ upper, 0 if log else 1, -jnp.inf if log else 0)
    is_outside = ((y <= low) | (y >= high)) & ~jnp.isnan(tail)
    return jnp.where(is_outside, outside_value, tail * jnp.where(is_accurate, 1, jnp.nan))


def _push_forward(upper: bool, family: "Transformed", q: Array, x: Array) -> Array:
    """Return the y of a quantile x, or NaN where the rounding of x dominates it."""
    error = jnp.maximum(*(end.estimate_rounding(x) for end in _describe_endpoints(family)))
    y = family._apply_forward(x) * jnp.where(error > get_precision().max_rounding_error, jnp.nan, 1)
    return jnp.where(
        jnp.isnan(x), jnp.nan, extend_inverse(lambda _: y, _get_intervals(family)[1].ends, q, upper)
    )
