"""The detection of pairwise statistics, and their conversion to `MonomialStatistics`.

The jaxpr of phi proves that no term depends on more than two sites, whereas random trials could miss a rare
term. The coefficients then follow exactly from differences in one site and in two.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.features.monomials import MonomialStatistics, count_site_indicators
from expfam_jax.integration.integrand import Integrand
from expfam_jax.supports.sites import Sites
from expfam_jax.tracing.graph import ATOMIC_FUNCTIONS, Graph, Node

# phi is evaluated at every pair of indicators. Beyond this many operations, that would take minutes.
_MAX_OPERATION_COUNT = 2**38
_BLOCK_SIZE = 2**20
# A difference is rounding error if it is below this many times eps, relative to the values of its function.
_NOISE_EPS_MULTIPLE = 64

_STRUCTURAL = {"broadcast_in_dim", "concatenate", "copy", "neg", "pad", "reshape", "rev", "slice", "split"}
_STRUCTURAL |= {"squeeze", "stack", "tile", "transpose", "unstack"}
_LOOKUPS = {"dynamic_slice", "gather"}
_SUMS = {"cumsum", "reduce_sum"}
_ELEMENTWISE = {"abs", "and", "cos", "eq", "exp", "floor", "ge", "gt", "le", "log", "lt", "max", "min", "ne"}
_ELEMENTWISE |= {"not", "or", "rem", "remainder", "round", "sign", "sin", "sqrt", "tanh", "xor"}
_ELEMENTWISE |= {"convert_element_type", "div", "integer_pow", "select_n", "square"}
_ELEMENTWISE |= ATOMIC_FUNCTIONS.keys() - {"searchsorted"}


class _Degree(NamedTuple):
    """The maximum number of sites that an entry of an array depends on, and that one of its terms does."""

    site_count: float
    order: float


class PairwiseStructure(NamedTuple):
    """The monomials of log h and phi, which are valid wherever h is positive."""

    terms: MonomialStatistics
    forbidden_pairs: np.ndarray
    """Rows of two indicator variables. h is 0 wherever both have their greater value."""
    magnitude: float
    """The greatest absolute value of the function, among log h and phi, that is highest for its limit."""
    max_magnitude: float
    """The limit on `magnitude`, from which rounding may change a term that matters to log Z."""


def detect_pairwise_structure(integrand: Integrand, size: int) -> PairwiseStructure | None:
    """Return the structure of log h and phi if those are provably pairwise, and otherwise None.

    Both must be finite, but log h may be -inf at a pair of states of which neither is the first.
    """
    support = integrand.support
    if not isinstance(support, Sites):
        return None
    if count_detection_operations(support, size) > _MAX_OPERATION_COUNT or _find_max_order(integrand) > 2:
        return None
    return _compute_coefficients(integrand, support, size)


def count_detection_operations(support: Sites, size: int) -> int:
    """Return the approximate number of operations in detecting the structure of `size` statistics."""
    return (support.site_count * (len(support.values) - 1)) ** 2 * (support.site_count + size)


def _find_max_order(integrand: Integrand) -> float:
    point = jax.ShapeDtypeStruct(integrand.support.event_shape, get_precision().dtype)
    functions = [function for function in (integrand.statistics, integrand.log_base) if function is not None]
    program = jax.make_jaxpr(lambda x: [function(x) for function in functions])(point)
    graph = Graph(program)
    return max(
        degree.order for degree in graph.evaluate(_propagate_degree, {0: _Degree(1, 1)}, graph.outputs)
    )


def _propagate_degree(node: Node, operands: list[_Degree]) -> _Degree:
    name, site_counts, orders = node.name, *([operand[j] for operand in operands] for j in range(2))
    if not any(site_counts):
        return _Degree(0, 0)
    # Narrow and unsigned integers can overflow, so their sums are not known to be linear.
    dtype = node.dtype
    is_linear = jnp.issubdtype(dtype, jnp.floating) or (
        jnp.issubdtype(dtype, jnp.signedinteger) and dtype.itemsize > 2
    )
    is_widening = name == "convert_element_type" and dtype == get_precision().dtype
    if name in _STRUCTURAL or is_widening or (name in _LOOKUPS and not any(site_counts[1:])):
        return _Degree(max(site_counts), max(orders))
    if is_linear and name in ("add", "add_any", "sub"):
        return _Degree(sum(site_counts), max(orders))
    if is_linear and (name == "mul" or (name == "div" and not site_counts[1] and dtype.kind == "f")):
        return _Degree(sum(site_counts), sum(orders))
    if is_linear and (name in _SUMS or name in ("dot_general", "conv_general_dilated")):
        return _Degree(math.inf, sum(orders))
    if is_linear and (name == "square" or (name == "integer_pow" and node.params["y"] == 2)):
        return _Degree(site_counts[0], min(site_counts[0], 2 * orders[0]))
    if name == "select_n" and not site_counts[0]:
        return _Degree(max(site_counts), max(orders))
    return _Degree(*[sum(site_counts) if name in _ELEMENTWISE else math.inf] * 2)


def _compute_coefficients(integrand: Integrand, support: Sites, size: int) -> PairwiseStructure | None:
    """Compute the coefficients from changes of one or two sites to a nonzero state.

    The constant indicator denotes no change.
    """
    width, symbol_count = count_site_indicators(support), len(support.values)
    constant, low, step = support.site_count * width, support.values[0] * (width == 1), support.values.step
    changes = np.flatnonzero((np.arange(constant) % width > 0) | (width == 1))
    block_size = max(64, _BLOCK_SIZE // (size + support.site_count))

    def evaluate_blocks(first: np.ndarray, second: np.ndarray) -> Any:
        pairs = np.column_stack([first, second])
        for start in range(0, len(pairs), block_size):
            block = pairs[start : start + block_size]
            padded = np.resize(
                block, (min(block_size, max(len(changes) ** 2 // 2, symbol_count + len(changes))), 2)
            )
            yield block, np.asarray(_evaluate_changes(integrand, padded))[: len(block)]

    single_changes = np.append(changes, constant)
    singles = np.concatenate(
        [values for _, values in evaluate_blocks(single_changes, 0 * single_changes + constant)]
    )
    if not np.isfinite(singles).all():
        return None
    origin, indices = singles[-1], np.searchsorted(single_changes, np.arange(constant))
    first, second = (changes[side] for side in np.nonzero(changes[:, None] // width < changes // width))
    magnitudes, pair_magnitudes = np.max(np.abs(singles), axis=0), np.zeros_like(origin)
    noise = _NOISE_EPS_MULTIPLE * get_precision().eps * magnitudes
    slopes, offset, entries = (singles[:-1] - origin) / step, origin.copy(), []
    forbidden_pairs, is_integer = [np.zeros((0, 2), int)], np.all(singles == np.rint(singles), axis=0)
    for pairs, values in evaluate_blocks(first, second):
        interactions = values - singles[indices[pairs[:, 0]]] - singles[indices[pairs[:, 1]]] + origin
        is_forbidden = values[:, 0] == -np.inf
        interactions[is_forbidden, 0] = 0
        if not np.isfinite(interactions).all():
            return None
        forbidden_pairs.append(pairs[is_forbidden])
        is_integer &= np.all(values == np.rint(values), axis=0)
        if low:  # a product of spins also adds its coefficient to two slopes and to the offset
            pair_magnitudes = np.maximum(pair_magnitudes, np.max(np.abs(interactions), axis=0))
        row, column = np.nonzero(np.abs(interactions) > noise)
        entries.append((pairs[row], column, factors := interactions[row, column] / step**2))
        np.subtract.at(slopes, (indices[pairs[row]], column[:, None]), low * factors[:, None])
        np.subtract.at(offset, column, low**2 * factors)
    linear = np.vstack([slopes, offset - low * slopes.sum(axis=0)])
    row, column = np.nonzero(np.abs(linear) > noise)
    entries.append((np.column_stack([single_changes[row], 0 * row + constant]), column, linear[row, column]))
    indicators, columns, factors = map(np.concatenate, zip(*entries, strict=True))
    monomials, monomial_indices = np.unique(indicators, axis=0, return_inverse=True)
    terms = MonomialStatistics(support, monomials, columns, monomial_indices.reshape(-1), factors, False)
    magnitude, limit = _find_worst_magnitude(magnitudes, pair_magnitudes, is_integer, step)
    structure = PairwiseStructure(terms, np.concatenate(forbidden_pairs), magnitude, limit)
    return structure if len(indicators) else None


def _find_worst_magnitude(
    magnitudes: np.ndarray, pair_magnitudes: np.ndarray, is_integer: np.ndarray, step: int
) -> tuple[float, float]:
    """Return the magnitude and the limit with the greatest ratio. Each array has entries for log h and phi.

    The coefficients of an integer function are exact up to a higher limit. That does not apply to the
    `pair_magnitudes` of log h, whose terms cancel only after terms of eta · phi have been added to them.
    """
    precision = get_precision()
    max_noise = np.where(np.append(is_integer, False), 1 / step**2, precision.max_rounding_error)
    limits = max_noise / (_NOISE_EPS_MULTIPLE * precision.eps)
    values = np.append(np.maximum(magnitudes, pair_magnitudes), pair_magnitudes[0])
    index = np.argmax(values / limits)
    return float(values[index]), float(limits[index])


@cached_jit
def _evaluate_changes(integrand: Integrand, pairs: Array) -> Array:
    """Return a row of log h and phi for each of the `pairs` of changes."""
    support: Any = integrand.support
    width = count_site_indicators(support)
    states = sum(
        (indicator[:, None] // width == jnp.arange(support.site_count))
        * (indicator[:, None] % width if width > 1 else 1)
        for indicator in pairs.T
    )
    return integrand.evaluate(support._to_points(states)).T
