"""Constant folding by NumPy, which saves the time that JAX would take to compile each operation."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax.tracing.graph import Graph, Node
from expfam_jax.tracing.intervals.interval import Interval
from expfam_jax.tracing.intervals.rules import RULES, has_rule, is_real

_MAX_EXACT_INTEGER = 2**53


def compute_constant(node: Node, operands: Sequence[Any]) -> Any:
    """Apply the operation of `node` to concrete arrays, by NumPy if possible and otherwise by JAX."""
    if node.name == "literal":
        return convert_to_numpy(node.params["value"])
    if node.name in LINEAR_ALGEBRA and is_real(node.dtype):
        with contextlib.suppress(np.linalg.LinAlgError):  # where JAX returns NaN or inf
            return LINEAR_ALGEBRA[node.name](node, *operands).astype(node.dtype)
    if has_rule(node):
        points = [np.asarray(operand, float)[..., None] for operand in operands]
        low, high = RULES[node.name](np, node, *(Interval(point, point) for point in points))
        if np.array_equal(low, high, equal_nan=True) and _is_exact(node, low, operands):
            return np.broadcast_to(low, (*node.shape, 1))[..., 0].astype(node.dtype)
    return run_in_jax(node.compute, operands)


def run_in_jax(function: Callable[..., Any], *arguments: Any) -> Any:
    """Compile and run `function`, even while a program is being traced, and return NumPy arrays."""
    with jax.ensure_compile_time_eval():
        return jax.tree.map(convert_to_numpy, jax.jit(function)(*arguments))


def convert_to_numpy(value: Any) -> Any:
    """Return `value` as a NumPy array, unless it is a random key."""
    is_key = jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.extended)
    return value if is_key else np.asarray(value)


def _is_exact(node: Node, value: Any, operands: Sequence[np.ndarray]) -> bool:
    """Return False if an integer `value` would wrap, or may have been rounded as a float."""
    if not jnp.issubdtype(node.dtype, jnp.integer):
        return True
    limits = jnp.iinfo(node.dtype)
    integers = [value, *(operand for operand in operands if operand.dtype.kind in "iu")]
    fits = np.all((limits.min <= value) & (value <= limits.max))
    return bool(fits) and all(np.all(np.abs(array, dtype=float) < _MAX_EXACT_INTEGER) for array in integers)


def _solve_triangular(node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a = np.tril(a) if node.params["lower"] else np.triu(a)
    if node.params["unit_diagonal"]:
        a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a)
    a = a.mT if node.params["transpose_a"] else a
    return np.linalg.solve(a, b) if node.params["left_side"] else np.linalg.solve(a.mT, b.mT).mT


def _decompose_lu(node: Node, a: np.ndarray) -> np.ndarray:
    """Return the factors, the pivots or the permutation of Gaussian elimination with partial pivoting."""
    results = np.empty(node.shape, node.dtype)
    for batch_index in np.ndindex(a.shape[:-2]):
        factors, pivots, permutation = a[batch_index].copy(), [], np.arange(a.shape[-2])
        for k in range(min(factors.shape)):
            pivots.append(pivot := k + int(np.argmax(np.abs(factors[k:, k]))))
            factors[[k, pivot]], permutation[[k, pivot]] = factors[[pivot, k]], permutation[[pivot, k]]
            factors[k + 1 :, k] /= factors[k, k] or 1
            factors[k + 1 :, k + 1 :] -= np.outer(factors[k + 1 :, k], factors[k, k + 1 :])
        results[batch_index] = (factors, pivots, permutation)[node.output_index]
    return results


def _solve_linear_system(node: Node, *operands: np.ndarray) -> np.ndarray:
    """The operands are the constants of `matvec`, `vecmat`, `solve` and `transpose_solve`, and then b."""
    _, start, stop, end = itertools.accumulate(node.params["const_lengths"])
    graph = Graph(node.params["jaxprs"].solve)
    inputs = dict(enumerate([*operands[start:stop], *operands[end:]]))
    return graph.evaluate(compute_constant, inputs, [graph.outputs[node.output_index]])[0]


LINEAR_ALGEBRA: dict[str, Callable[..., np.ndarray]] = {
    "cholesky": lambda node, a: np.linalg.cholesky(a),
    "custom_linear_solve": _solve_linear_system,
    "lu": _decompose_lu,
    "triangular_solve": _solve_triangular,
}
