"""The derivatives of a root, by the implicit function theorem. No solver is differentiated."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.autodiff import preserve_jvp, push_forward
from expfam_jax.core.settings import with_standard_promotion

Root = TypeVar("Root")
LinearSolve = Callable[[Callable[..., Any], Any, tuple[Any, ...], Any], Any]
"""Maps `(compute_residual, root, args, rhs)` to `jacobian^-1 @ rhs`, for the Jacobian in the root."""


def solve_dense(compute_residual: Callable[..., Array], root: Array, args: Any, rhs: Array) -> Array:
    """Solve with the full Jacobian of the residual."""
    return jnp.linalg.solve(jax.jacfwd(compute_residual)(root, *args), rhs)


def solve_diagonal(compute_residual: Callable[..., Array], root: Array, args: Any, rhs: Array) -> Array:
    """Solve for a residual whose every entry depends on the same entry of the root alone."""
    return rhs / jax.jvp(lambda root: compute_residual(root, *args), (root,), (jnp.ones_like(root),))[1]


def attach_implicit_derivatives(
    root: Root, compute_residual: Callable[..., Root], *args: Any, solve: LinearSolve = solve_dense
) -> Root:
    """Return `root`, with derivatives of any order that keep `compute_residual(root, *args)` constant.

    `compute_residual` is traced only under differentiation, and must not close over traced values. Only its
    derivatives are used, not its value. `root` may be a pytree if `solve` accepts one.
    """
    return preserve_jvp(
        functools.partial(_attach_jvp, compute_residual, solve), jax.lax.stop_gradient(root), args
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _attach_jvp(compute_residual: Callable[..., Any], solve: LinearSolve, root: Any, args: Any) -> Any:
    return root


@functools.partial(_attach_jvp.defjvp, symbolic_zeros=True)
@with_standard_promotion
def _compute_jvp(
    compute_residual: Callable[..., Any], solve: LinearSolve, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    root, args = primals
    root = attach_implicit_derivatives(root, compute_residual, *args, solve=solve)
    rhs = push_forward(functools.partial(compute_residual, root), args, tangents[1])
    return root, jax.tree.map(jnp.negative, solve(compute_residual, root, args, rhs))
