"""Damped Newton's method, as an optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from expfam_jax.core.cholesky import cholesky, invert_lower_triangular
from expfam_jax.core.linalg import combine_rows, dot, reduce_rows, solve_positive_definite
from expfam_jax.core.pytree import select_tree
from expfam_jax.solvers.conjugate_gradient import Operator

# The fraction of the predicted decrease that a step must achieve (Armijo's condition).
_SUFFICIENT_DECREASE = 1e-4
# LAPACK would distribute a batch of larger systems among threads, and may deadlock: see `core.cholesky`.
_MAX_BATCHED_SOLVE_SIZE = 16
# The rounding error of a value is at most this many times eps, relative to the value and the parameters.
_ROUNDING_EPS_MULTIPLE = 64


class NewtonState(NamedTuple):
    """The last accepted point, and the step being tried from it."""

    params: Array
    value: Array
    step: Array
    predicted_change: Array
    """The change of the value that the gradient predicts for the step."""


def newton() -> optax.GradientTransformationExtraArgs:
    """Return damped Newton's method for a convex function of one vector, which is the default solver.

    Each update tests the last step by the new `value`. If the step did not lower it enough, or left the
    domain, the update backtracks to a shorter step; otherwise it takes `-hessian^-1 gradient`. So a step
    costs one evaluation, and the elements of a batch never wait for each other's line searches.

    Returns:
        An optax transformation. Its `update` takes `value`, and either a `hessian` of shape `(size, size)`
        or a `value_fn` to differentiate.

    Examples:
        >>> solver, x = ef.newton(), jnp.array([3.0])  # minimize x^2
        >>> step, state = solver.update(2 * x, solver.init(x), x, value=9.0, hessian=jnp.array([[2.0]]))
        >>> print(x + step)
        [0.]
    """
    return optax.GradientTransformationExtraArgs(_init, _update)


def compute_newton_step(gradient: Array, hessian: Array | Operator) -> Array:
    """Return the step to the minimum of the quadratic model."""
    if isinstance(hessian, Operator):
        return -hessian.solve(gradient)
    if len(gradient) <= _MAX_BATCHED_SOLVE_SIZE:
        return -solve_positive_definite(hessian, gradient)
    inverse = invert_lower_triangular(cholesky(hessian))
    return -dot(dot(inverse, gradient), inverse)


def _init(params: Any) -> NewtonState:
    zero = jnp.zeros((), params.dtype)
    return NewtonState(params, zero + jnp.inf, jnp.zeros_like(params), zero)


def _update(
    updates: Any,
    state: Any,
    params: Any = None,
    *,
    value: Any = None,
    hessian: Any = None,
    newton_step: Any = None,
    value_noise: Any = None,
    **extra: Any,
) -> tuple[Array, NewtonState]:
    step = newton_step
    if step is None:
        step = compute_newton_step(
            updates, jax.hessian(extra["value_fn"])(params) if hessian is None else hessian
        )
    accepted_state = NewtonState(params, value, step, combine_rows(updates, step))
    magnitude = 1 + jnp.abs(state.value) + reduce_rows(jnp.add, jnp.abs(state.params))
    rounding_error = _ROUNDING_EPS_MULTIPLE * jnp.finfo(params.dtype).eps * magnitude
    rounding_error = rounding_error if value_noise is None else rounding_error + value_noise
    is_accepted = value <= state.value + _SUFFICIENT_DECREASE * state.predicted_change + rounding_error
    is_accepted &= jnp.isfinite(value + accepted_state.predicted_change)
    state = select_tree(is_accepted, accepted_state, _shorten_step(state))
    return state.params - params + state.step, state


def _shorten_step(state: NewtonState) -> NewtonState:
    """Halve the step. One far longer than the parameters comes from a nearly singular Hessian: cap it."""
    max_length = 4 + reduce_rows(jnp.maximum, jnp.abs(state.params))
    factor = jnp.minimum(0.5, max_length / reduce_rows(jnp.maximum, jnp.abs(state.step)))
    return state._replace(step=factor * state.step, predicted_change=factor * state.predicted_change)
