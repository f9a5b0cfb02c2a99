"""Custom derivatives for values that have already been computed."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from expfam_jax.core.pytree import is_traced
from expfam_jax.core.settings import with_standard_promotion

Value = TypeVar("Value")


def preserve_jvp(function: Callable[..., Value], *args: Any) -> Value:
    """Call the `custom_jvp` `function` so that its rule also gives derivatives after a `grad` of a `scan`.

    When JAX 0.10 linearizes a `scan`, it replaces each `custom_jvp` in the body by its primal function, whose
    derivative here is zero. The outer `custom_jvp` is then replaced by a checkpoint, which stays intact.
    """
    return _preserve_jvp(function, args) if is_traced(args) else function(*args)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _preserve_jvp(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return jax.checkpoint(function, prevent_cse=False)(*args)


@functools.partial(_preserve_jvp.defjvp, symbolic_zeros=True)
@with_standard_promotion
def _compute_preserved_jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    # The rule of `function` supplies the value too, since that of `recompute_under_jvp` replaces it.
    return _evaluate_jvp(function, *primals, *tangents)


def attach_jvp(value: Value, function: Callable[..., Any], *args: Any) -> Value:
    """Return `value`, with the derivatives of `function(*args)`. Only differentiation runs `function`."""
    return preserve_jvp(functools.partial(_attach_jvp, function), jax.lax.stop_gradient(value), args)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_jvp(function: Callable[..., Any], value: Any, args: tuple[Any, ...]) -> Any:
    return value


@functools.partial(_attach_jvp.defjvp, symbolic_zeros=True)
@with_standard_promotion
def _compute_attached_jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    value, args = primals
    return attach_jvp(value, function, *args), push_forward(function, args, tangents[1])


def recompute_under_jvp(value: Value, function: Callable[..., Value], *args: Any) -> Value:
    """Return `value`; or, under differentiation, `function(*args)`, which must be equivalent."""
    return preserve_jvp(functools.partial(_recompute_under_jvp, function), jax.lax.stop_gradient(value), args)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _recompute_under_jvp(function: Callable[..., Any], value: Any, args: tuple[Any, ...]) -> Any:
    return value


@functools.partial(_recompute_under_jvp.defjvp, symbolic_zeros=True)
@with_standard_promotion
def _compute_recomputed_jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    return function(*primals[1]), push_forward(function, primals[1], tangents[1])


def attach_expansion(
    values: tuple[Any, ...], function: Callable[[Any, Any], Any], vector: Any, constants: Any
) -> Any:
    """Act as `attach_jvp` for `function(vector, constants)`, given its first derivatives in `vector` too.

    `values` holds the value, the Jacobian, and so on.
    """
    attach = functools.partial(_attach_expansion, function)
    return preserve_jvp(attach, jax.lax.stop_gradient(values), vector, constants)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_expansion(
    function: Callable[[Any, Any], Any], values: tuple[Any, ...], vector: Any, constants: Any
) -> Any:
    return values[0]


@functools.partial(_attach_expansion.defjvp, symbolic_zeros=True)
@with_standard_promotion
def _compute_expansion_jvp(
    function: Callable[[Any, Any], Any], primals: Any, tangents: Any
) -> tuple[Any, Any]:
    (values, vector, constants), (_, d_vector, d_constants) = primals, tangents
    value = attach_expansion(values, function, vector, constants)
    if len(values) == 1 or any(get_perturbed_mask(d_constants)) or not any(get_perturbed_mask(d_vector)):
        return value, push_forward(function, (vector, constants), (d_vector, d_constants))
    jacobian = attach_expansion(values[1:], jax.jacrev(function), vector, constants)
    return value, contract_jacobian(jacobian, d_vector)


def contract_jacobian(jacobian: Any, tangent: Any) -> Any:
    """Return `jacobian` times `tangent`, where zero times NaN is zero in forward and in reverse mode.

    A failed batch element that the user has masked out then adds nothing to a shared gradient.
    """
    is_nonfinite = ~jnp.isfinite(jacobian)
    factors = jnp.where(is_nonfinite, jacobian, 1)
    # A linear solve is the one public operation that takes its own transpose as an opaque function.
    scale = lambda _, rhs: jnp.where(rhs == 0, 0, factors * rhs)
    nonfinite_terms = jax.lax.custom_linear_solve(
        lambda lhs: lhs / factors, jnp.where(is_nonfinite, tangent, 0), scale, symmetric=True
    )
    terms = jnp.where(is_nonfinite, nonfinite_terms, jnp.where(is_nonfinite, 0, jacobian) * tangent)
    return jnp.sum(terms, axis=tuple(range(-jnp.ndim(tangent), 0)))


def push_forward(function: Callable[..., Any], args: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    """Return the tangent of `function(*args)`, for a rule with symbolic zeros, which cost nothing."""
    return _evaluate_jvp(function, args, tangents)[1]


def _evaluate_jvp(function: Callable[..., Any], args: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    is_perturbed = get_perturbed_mask(tangents)
    values, restricted = select_leaves(function, args, is_perturbed)
    return jax.jvp(restricted, (values,), (select_leaves(function, tangents, is_perturbed)[0],))


def get_perturbed_mask(tangents: Any) -> list[bool]:
    """Return for each leaf of `tangents` whether it is not a symbolic zero."""
    return [not isinstance(leaf, jax.custom_derivatives.SymbolicZero) for leaf in jax.tree.leaves(tangents)]


def select_leaves(
    function: Callable[..., Any], args: Any, mask: Any
) -> tuple[list[Any], Callable[[Any], Any]]:
    """Return the leaves of `args` that `mask` selects, and `function` as a function of those alone."""
    leaves, structure = jax.tree.flatten(args)
    pairs = list(zip(leaves, jax.tree.leaves(mask), strict=True))

    def restricted(values: Any) -> Any:
        replacements = iter(values)
        merged = [next(replacements) if is_selected else leaf for leaf, is_selected in pairs]
        return function(*jax.tree.unflatten(structure, merged))

    return [leaf for leaf, is_selected in pairs if is_selected], restricted


def detach_unless(is_valid: Any, tree: Any) -> Any:
    """Stop the gradient of `tree` unless `is_valid`, so that NaN cotangents never reach shared arrays."""
    return jax.tree.map(lambda leaf: jnp.where(is_valid, leaf, jax.lax.stop_gradient(leaf)), tree)


def replace_invalid(value: Any, valid: Any, inputs: Any, otherwise: ArrayLike = jnp.nan) -> Any:
    """Return `value` where it is `valid`, and elsewhere `otherwise`, with NaN derivatives in `inputs`."""
    total: Any = sum(jnp.sum(jnp.real(leaf)) for leaf in jax.tree.leaves(inputs))
    sentinel = _attach_sentinel_jvp(jnp.where(valid, 0, otherwise).astype(total.dtype), total)
    return jax.tree.map(lambda leaf: jnp.where(valid, leaf, sentinel), value)


@jax.custom_jvp
def _attach_sentinel_jvp(sentinel: Any, total: Any) -> Any:
    return sentinel


@_attach_sentinel_jvp.defjvp
@with_standard_promotion
def _compute_sentinel_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _attach_sentinel_jvp(*primals), contract_jacobian(
        jnp.where(primals[0] == 0, 0, jnp.nan), tangents[1]
    )


def make_reverse_differentiable(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Give derivatives in both modes to a function of a short vector whose loops allow only forward mode."""
    differentiable = jax.custom_jvp(function)

    @differentiable.defjvp
    @with_standard_promotion
    def compute_jvp(args: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        return differentiable(*args), jnp.sum(
            make_reverse_differentiable(jax.jacfwd(function))(*args) * tangents[0], axis=-1
        )

    return differentiable
