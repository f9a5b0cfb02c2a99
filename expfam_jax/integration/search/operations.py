"""For each nonlinear operation: the states that change at its jumps, and the arguments of its transitions."""

import functools
import math
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.tracing.graph import Graph, Node

MAX_SCORE = 750
"""Past this score, `exp` overflows or underflows, and the saturating functions are constant."""

# A higher power of a number near 1 falls as steeply as an exponential.
MAX_PLAIN_EXPONENT = 16

COMPARISONS = {"ge", "gt", "le", "le_to", "lt", "lt_to"}
_BITWISE = {"and", "or", "xor"}
ROUNDINGS = {"ceil", "floor", "round"}
_REMAINDERS = {"rem": jnp.trunc, "remainder": jnp.floor}
_SATURATING = {"asinh", "atan", "atanpi", "cosh", "erf", "erfc", "erfcx", "logistic", "sinh", "tanh"}
_SATURATING |= {"exp", "exp2", "exp2m1", "expm1", "log_ndtr", "ndtr"}
_SATURATING |= {"bessel_i0e", "bessel_i1e", "dawsn", "i0", "i1", "sinc"}
_SINGULAR = {"cbrt", "digamma", "gamma", "lgamma", "log", "log1mexp", "log2", "ndtri_exp", "polygamma"}
_SINGULAR |= {"div", "rsqrt", "sqrt", "zeta"}
# For other operations: what is zero at their singularities, and what is of order 1 across their steps.
_SINGULAR_ARGUMENTS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("acos", "acosh", "acospi", "asin", "asinpi", "atanh", "erf_inv"), lambda a: 1 - a**2),
    **dict.fromkeys(("atan2", "atan2pi", "hypot"), lambda a, b: a**2 + b**2),
    **dict.fromkeys(("log1p", "log2p1"), lambda a: 1 + a),
    **dict.fromkeys(("logit", "ndtri"), lambda a: a * (1 - a)),
    "betaln": jnp.multiply,
    "erfcinv": lambda a: a * (2 - a),
}
_SATURATING_ARGUMENTS: dict[str, Callable[..., Array]] = {
    "igamma": lambda a, x: (x - a) / jnp.sqrt(1 + a),
    "igammac": lambda a, x: (x - a) / jnp.sqrt(1 + a),
    "logaddexp": jnp.subtract,
    "logaddexp2": jnp.subtract,
    "regularized_incomplete_beta": lambda a, b, x: ((a + b) * x - a) / jnp.sqrt(1 + a * b / (a + b)),
}
COMPONENT_SIGNS = dict.fromkeys(("cumlogsumexp", "logaddexp", "logaddexp2", "max", "reduce_max"), 1)
COMPONENT_SIGNS |= dict.fromkeys(("min", "reduce_min"), -1)
SINUSOIDS = {"cos", "cosm1", "cospi", "sin", "sinpi"}
_TANGENT_PERIODS = {"tan": math.pi, "tanpi": 1.0}
_INTEGER_QUOTIENTS = {"div", "shift_right_arithmetic", "shift_right_logical"}
# For each operation that takes indices, where they are among its operands.
_INDEX_OPERANDS = dict.fromkeys(("dynamic_slice", "gather"), slice(1, None))
_INDEX_OPERANDS |= {
    "dynamic_update_slice": slice(2, None),
    "scatter": slice(1, 2),
    "scatter-add": slice(1, 2),
}


def is_rounding(node: Node) -> bool:
    """True if the operation rounds its operand to an integer."""
    return node.name in ROUNDINGS or (
        node.name == "convert_element_type" and jnp.issubdtype(node.dtype, jnp.integer)
    )


def _is_quotient(node: Node) -> bool:
    return node.name in _INTEGER_QUOTIENTS and jnp.issubdtype(node.dtype, jnp.integer)


def _is_bitwise(node: Node) -> bool:
    return node.name in _BITWISE and node.dtype != bool


def is_periodic(node: Node) -> bool:
    """True if the operation can have any number of features."""
    return (
        node.name in {*_TANGENT_PERIODS, *SINUSOIDS, *_REMAINDERS}
        or _is_bitwise(node)
        or _is_quotient(node)
        or is_rounding(node)
    )


def is_piecewise_constant(node: Node, varying: set[int]) -> bool:
    """True if the result is constant between jumps, although some operand is among `varying`."""
    if node.name in ("dynamic_slice", "gather"):
        return node.operands[0] not in varying
    is_index = node.name in ("argmax", "argmin", "gammasgn", "searchsorted", "sign")
    return node.dtype == bool or _is_quotient(node) or is_index or is_rounding(node)


def build_crossings(graph: Graph, index: int, varying: set[int], is_discrete: bool) -> Iterator[list[int]]:
    """Yield the state and the residual of each crossing of the node `index`."""
    node = graph.nodes[index]
    name, operands = node.name, node.operands
    if any(_is_infinite(graph.nodes[operand]) for operand in operands) and len(operands) == 2:
        return
    if name in COMPARISONS:
        yield [index, *graph.extend(jnp.subtract, *operands)]
    elif name in ("max", "min"):
        yield graph.extend(_compare, *operands)
    elif name == "clamp":
        yield from (graph.extend(_compare, operands[1], bound) for bound in operands[::2])
    elif name in ("eq", "ne") and is_discrete and operands[0] != operands[1]:
        yield graph.extend(_compare_below, *operands)
        yield graph.extend(_compare_below, *operands[::-1])
    elif _is_bitwise(node):  # it may jump wherever an operand changes
        yield from ([operand, operand] for operand in operands if operand in varying)
    elif name == "abs":
        yield [*graph.extend(_is_negative, *operands), operands[0]]
    elif name in ("gammasgn", "sign", "signbit") or is_rounding(node):
        yield [index, operands[0]]
    elif name == "convert_element_type" and node.dtype == bool and is_discrete:
        yield graph.extend(functools.partial(_compare_below, b=0), *operands)
        yield graph.extend(functools.partial(_compare_below, 0), *operands)
    elif _is_quotient(node):
        yield [index, operands[0]]
    elif name in _REMAINDERS:
        (quotient,) = graph.extend(jnp.true_divide, *operands)
        yield [*graph.extend(_REMAINDERS[name], quotient), quotient]
    elif name in _TANGENT_PERIODS:
        yield [*graph.extend(functools.partial(_count_poles, _TANGENT_PERIODS[name]), *operands), operands[0]]
    elif name in ("atan2", "atan2pi"):
        yield [*graph.extend(_is_below_cut, *operands), operands[0]]
    elif name == "searchsorted":
        yield [index, *graph.extend(_subtract_nearest, *operands)]
    elif name in ("argmax", "argmin", "reduce_max", "reduce_min"):
        sign = 1 if name.endswith("max") else -1
        yield graph.extend(functools.partial(_rank, sign, node.params["axes"]), *operands)
    elif name in ("cummax", "cummin", "sort"):
        axis = node.params["dimension" if name == "sort" else "axis"]
        yield graph.extend(functools.partial(_compare_all, axis), operands[0])
    elif name in _INDEX_OPERANDS:
        clip = functools.partial(jnp.clip, min=-1, max=max(graph.nodes[operands[0]].shape))
        yield from (
            [*graph.extend(clip, start), start]
            for start in operands[_INDEX_OPERANDS[name]]
            if start in varying
        )


def build_arguments(graph: Graph, node: Node, varying: set[int]) -> Iterator[tuple[int, bool]]:
    """Yield the argument of each transition of `node`, and whether the transition is singular."""
    name, operands = node.name, node.operands
    if name in _SATURATING:
        yield operands[0], False
    elif name in _SATURATING_ARGUMENTS:
        yield graph.extend(_SATURATING_ARGUMENTS[name], *operands)[0], False
    elif name == "cumlogsumexp":
        yield graph.extend(functools.partial(_compare_all, node.params["axis"]), *operands)[1], False
    elif name in _SINGULAR and operands[-1] in varying:
        yield operands[-1], True
    elif name in _SINGULAR_ARGUMENTS:
        yield graph.extend(_SINGULAR_ARGUMENTS[name], *operands)[0], True
    elif name == "integer_pow":
        if node.params["y"] < 0:
            yield operands[0], True
        if abs(node.params["y"]) > MAX_PLAIN_EXPONENT:
            yield (
                graph.extend(functools.partial(_compute_log_power, exponent=node.params["y"]), *operands)[0],
                False,
            )
    elif name == "pow":
        base, exponent = operands
        value = graph.nodes[exponent].params.get("value", np.nan)
        if base in varying and not np.all((value >= 0) & (value == np.floor(value))):
            yield graph.extend(_mask_polynomial_base, *operands)[0], True
        if exponent in varying:
            yield graph.extend(_compute_log_power, *operands)[0], False
        elif not np.all(np.abs(value) <= MAX_PLAIN_EXPONENT):
            yield graph.extend(_compute_steep_log_power, *operands)[0], False


def _is_infinite(node: Node) -> bool:
    return node.name == "literal" and bool(np.all(np.isinf(node.params["value"])))


def _compare(a: Array, b: Array) -> tuple[Array, Array]:
    return a < b, a - b


def _compare_below(a: Array | int, b: Array | int) -> tuple[Array, Array]:
    """One side of a test for the equality of integers, whose jump lies between two of them."""
    return jnp.less(a, b), jnp.subtract(a, b) + 0.5


def _compare_all(axis: int, a: Array) -> tuple[Array, Array]:
    return _compare(jnp.expand_dims(a, axis), jnp.expand_dims(a, axis + 1))


def _is_negative(a: Array) -> Array:
    return a < 0


def _is_below_cut(sine: Array, cosine: Array) -> Array:
    return (sine < 0) & (cosine < 0)


def _count_poles(period: float, angle: Array) -> Array:
    return jnp.floor(angle / period + 0.5)


def _subtract_nearest(knots: Array, a: Array) -> Array:
    midpoints = jnp.append(knots[:-1] / 2 + knots[1:] / 2, jnp.inf)
    return a - knots[jnp.searchsorted(midpoints, a)]


def _rank(sign: int, axes: tuple[int, ...], a: Array) -> tuple[Array, Array]:
    """Return the index of the greatest of `sign * a` over `axes`, and its lead over the next."""
    rows = sign * lax.collapse(jnp.moveaxis(a, axes, range(len(axes))), 0, len(axes))
    ascending = jnp.sort(rows, axis=0)
    return jnp.argmax(rows, axis=0), ascending[-1] - ascending[-min(2, len(rows))]


def compute_log_size(a: Array) -> Array:
    """Return the score of a singular transition."""
    return jnp.log(jnp.abs(a))


def _mask_polynomial_base(base: Array, exponent: Array) -> Array:
    return jnp.where((exponent >= 0) & (exponent == jnp.floor(exponent)), 1, base)


def _compute_log_power(base: Array, exponent: Array | int) -> Array:
    return exponent * compute_log_size(base)


def _compute_steep_log_power(base: Array, exponent: Array) -> Array:
    return jnp.where(abs(exponent) > MAX_PLAIN_EXPONENT, _compute_log_power(base, exponent), MAX_SCORE)
