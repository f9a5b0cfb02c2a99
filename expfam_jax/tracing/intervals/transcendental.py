"""Interval rules for elementary and special functions, from their monotonicity and their extrema."""

import math
from typing import Any

from expfam_jax.tracing.graph import Node
from expfam_jax.tracing.intervals.arithmetic import divide, enclose_magnitude
from expfam_jax.tracing.intervals.functions import get_function
from expfam_jax.tracing.intervals.interval import (
    UNBOUNDED,
    Interval,
    Rule,
    apply_monotone,
    compute_hull,
    enclose_corners,
    select_bounds,
)

_GAMMALN_ARGMIN = 1.4616321449683623
_I1E_ARGMAX = 1.5451272582
_DAWSN_ARGMAX = 0.9241388730
_MIN_SINC = -0.2173

_INCREASING, _DECREASING = 1, -1
_NONNEGATIVE, _UNIT, _SIGNED_UNIT = Interval(0, math.inf), Interval(0, 1), Interval(-1, 1)


def _make_monotone_rule(name: str, *directions: int, domain: Interval = UNBOUNDED) -> Rule:
    """Make the rule of a function with one direction for each operand. It is NaN outside `domain`."""

    def rule(xp: Any, node: Node, *operands: Interval) -> Interval:
        if domain is not UNBOUNDED:
            operands = tuple(a.map(lambda bound: xp.clip(bound, *domain)) for a in operands)
        ends = (a[::step] for a, step in zip(operands, directions, strict=True))
        return apply_monotone(xp, get_function(xp, name), *ends)

    return rule


def _make_increasing_rule(name: str, domain: Interval = UNBOUNDED) -> Rule:
    return _make_monotone_rule(name, _INCREASING, domain=domain)


def _make_decreasing_rule(name: str, domain: Interval = UNBOUNDED) -> Rule:
    return _make_monotone_rule(name, _DECREASING, domain=domain)


def _make_even_rule(rule: Rule) -> Rule:
    """Apply `rule` to the magnitudes of the operands."""
    return lambda xp, node, *operands: rule(xp, node, *(enclose_magnitude(xp, node, a) for a in operands))


def _make_odd_rule(name: str, argmax: float) -> Rule:
    """Make the rule of an odd function that is positive for x > 0, and has one maximum there."""

    def rule(xp: Any, node: Node, a: Interval) -> Interval:
        points = xp.stack([*a, xp.clip(-argmax, *a), xp.clip(argmax, *a)])
        values = get_function(xp, name)(points)
        return Interval(values.min(0), values.max(0))

    return rule


def _restrict_to_positive(rule: Rule) -> Rule:
    """Give no bounds unless all operands are positive, for a function with poles at 0, -1, -2, ..."""

    def restricted(xp: Any, node: Node, *operands: Interval) -> Interval:
        is_valid: Any = True
        for a in operands:
            is_valid = is_valid & (a.low > 0)
        safe_operands = [a.map(lambda bound: xp.where(bound > 0, bound, 1)) for a in operands]
        return select_bounds(xp, is_valid, rule(xp, node, *safe_operands), UNBOUNDED)

    return restricted


def _make_probability_rule(name: str, *directions: int) -> Rule:
    """Make the rule of a distribution function of the last operand, whose parameters are positive."""
    monotone_rule = _make_monotone_rule(name, *directions, domain=_NONNEGATIVE)

    def rule(xp: Any, node: Node, *operands: Interval) -> Interval:
        *parameters, x = operands
        x = x.map(lambda bound: xp.minimum(bound, 1)) if name == "betainc" else x
        low, high = monotone_rule(xp, node, *parameters, x)
        return Interval(xp.fmax(low, 0), xp.fmin(high, 1))

    return rule


def _contains_multiple(xp: Any, a: Interval, offset: float, period: float) -> Any:
    """Return where `a` may contain `offset + k * period` for an integer k, unless it is a single point."""
    low, high = a.map(lambda bound: (bound - offset) / period)
    margin = 4 * xp.finfo(low.dtype).eps * xp.maximum(xp.abs(low), xp.abs(high))
    return ~(xp.ceil(low - margin) > high + margin) & (a.low < a.high)


def _make_sinusoid_rule(name: str, argmax: float, period: float, extrema: Interval = _SIGNED_UNIT) -> Rule:
    def rule(xp: Any, node: Node, a: Interval) -> Interval:
        ends = compute_hull(xp, *a.map(get_function(xp, name)))
        return Interval(
            xp.where(_contains_multiple(xp, a, argmax + period / 2, period), extrema.low, ends.low),
            xp.where(_contains_multiple(xp, a, argmax, period), extrema.high, ends.high),
        )

    return rule


def _make_tangent_rule(name: str, period: float) -> Rule:
    def rule(xp: Any, node: Node, a: Interval) -> Interval:
        ends = a.map(get_function(xp, name))
        return select_bounds(xp, _contains_multiple(xp, a, period / 2, period), UNBOUNDED, ends)

    return rule


def _enclose_arctan2(xp: Any, node: Node, a: Interval, b: Interval) -> Interval:
    crosses_cut = a.contains(0) & (b.low <= 0)
    angle = select_bounds(xp, crosses_cut, Interval(-math.pi, math.pi), enclose_corners(xp, xp.arctan2, a, b))
    return angle.map(lambda bound: bound / math.pi) if node.name == "atan2pi" else angle


def _enclose_sinc(xp: Any, node: Node, a: Interval) -> Interval:
    """It falls from 0 to beyond 1, and after that is sin(pi a) / (pi a) with no cancellation."""
    size = enclose_magnitude(xp, node, a)
    ratio = divide(xp, node, RULES["sinpi"](xp, node, size), size.map(lambda bound: math.pi * bound))
    low = xp.where(size.high <= 1, xp.sinc(size.high), xp.fmax(ratio.low, _MIN_SINC))
    return Interval(low, xp.where(size.low <= 0.5, xp.sinc(size.low), xp.fmin(ratio.high, 1)))


def _enclose_rsqrt(xp: Any, node: Node, a: Interval) -> Interval:
    """At -0.0 it is -inf."""
    reciprocal = Interval(1 / xp.sqrt(a.high), 1 / xp.sqrt(a.low))
    return select_bounds(xp, a.low > 0, reciprocal, UNBOUNDED)


def _enclose_gammaln(xp: Any, node: Node, a: Interval) -> Interval:
    at_low, at_high = a.map(get_function(xp, "gammaln"))
    low = xp.where(a.contains(_GAMMALN_ARGMIN), math.lgamma(_GAMMALN_ARGMIN), xp.minimum(at_low, at_high))
    return select_bounds(xp, a.low < 0, UNBOUNDED, Interval(low, xp.maximum(at_low, at_high)))


def _enclose_polygamma(xp: Any, node: Node, order: Interval, a: Interval) -> Interval:
    polygamma = get_function(xp, "polygamma")
    ends = a.map(lambda bound: polygamma(order.low.astype(int), xp.where(bound > 0, bound, 1)))
    bounds = Interval(xp.minimum(*ends), xp.maximum(*ends))
    return select_bounds(xp, (a.low > 0) & (order.low == order.high), bounds, UNBOUNDED)


def _enclose_zeta(xp: Any, node: Node, exponent: Interval, offset: Interval) -> Interval:
    """It falls with `offset`, and with `exponent` too if no term has a base below 1."""
    is_monotone = (exponent.low > 1) & ((offset.low >= 1) | (exponent.low == exponent.high))
    rule = _restrict_to_positive(_make_monotone_rule("zeta", _DECREASING, _DECREASING))
    return select_bounds(xp, is_monotone, rule(xp, node, exponent, offset), UNBOUNDED)


RULES: dict[str, Rule] = {
    **{name: _make_increasing_rule(name) for name in ("cbrt", "ceil", "floor", "sign", "sinh", "tanh")},
    **{name: _make_increasing_rule(name) for name in ("atanpi", "exp", "exp2", "exp2m1", "expm1")},
    **{name: _make_increasing_rule(name) for name in ("erf", "i1", "log_ndtr", "ndtr")},
    **{name: _make_increasing_rule(name, _NONNEGATIVE) for name in ("log", "log1mexp", "log2", "sqrt")},
    **{name: _make_increasing_rule(name, Interval(-1, math.inf)) for name in ("log1p", "log2p1")},
    **{name: _make_increasing_rule(name, _UNIT) for name in ("logit", "ndtri")},
    **{name: _make_decreasing_rule(name) for name in ("erfc", "erfcx")},
    **{name: _make_even_rule(_make_increasing_rule(name)) for name in ("cosh", "i0")},
    **{
        name: _make_monotone_rule(name, _INCREASING, _INCREASING)
        for name in ("logaddexp", "logaddexp2", "nextafter")
    },
    **dict.fromkeys(("atan2", "atan2pi"), _enclose_arctan2),
    "acos": _make_decreasing_rule("arccos", _SIGNED_UNIT),
    "acosh": _make_increasing_rule("arccosh", Interval(1, math.inf)),
    "acospi": _make_decreasing_rule("acospi", _SIGNED_UNIT),
    "asin": _make_increasing_rule("arcsin", _SIGNED_UNIT),
    "asinh": _make_increasing_rule("arcsinh"),
    "asinpi": _make_increasing_rule("asinpi", _SIGNED_UNIT),
    "atan": _make_increasing_rule("arctan"),
    "atanh": _make_increasing_rule("arctanh", _SIGNED_UNIT),
    "bessel_i0e": _make_even_rule(_make_decreasing_rule("i0e")),
    "bessel_i1e": _make_odd_rule("i1e", _I1E_ARGMAX),
    "betaln": _restrict_to_positive(_make_monotone_rule("betaln", _DECREASING, _DECREASING)),
    "cos": _make_sinusoid_rule("cos", 0, math.tau),
    "cosm1": _make_sinusoid_rule("cosm1", 0, math.tau, Interval(-2, 0)),
    "cospi": _make_sinusoid_rule("cospi", 0, 2),
    "dawsn": _make_odd_rule("dawsn", _DAWSN_ARGMAX),
    "digamma": _restrict_to_positive(_make_increasing_rule("digamma")),
    "erf_inv": _make_increasing_rule("erfinv", _SIGNED_UNIT),
    "erfcinv": _make_decreasing_rule("erfcinv", Interval(0, 2)),
    "gamma": _restrict_to_positive(lambda xp, node, a: _enclose_gammaln(xp, node, a).map(xp.exp)),
    "gammasgn": lambda xp, node, a: Interval(xp.where(a.low > 0, 1, -1), 1),
    "hypot": _make_even_rule(_make_monotone_rule("hypot", _INCREASING, _INCREASING)),
    "igamma": _make_probability_rule("gammainc", _DECREASING, _INCREASING),
    "igammac": _make_probability_rule("gammaincc", _INCREASING, _DECREASING),
    "lgamma": _enclose_gammaln,
    "logistic": _make_increasing_rule("expit"),
    "ndtri_exp": _make_increasing_rule("ndtri_exp", Interval(-math.inf, 0)),
    "polygamma": _enclose_polygamma,
    "regularized_incomplete_beta": _make_probability_rule("betainc", _DECREASING, _INCREASING, _INCREASING),
    "rsqrt": _enclose_rsqrt,
    "sin": _make_sinusoid_rule("sin", math.pi / 2, math.tau),
    "sinc": _enclose_sinc,
    "sinpi": _make_sinusoid_rule("sinpi", 0.5, 2),
    "tan": _make_tangent_rule("tan", math.pi),
    "tanpi": _make_tangent_rule("tanpi", 1),
    "zeta": _enclose_zeta,
}
