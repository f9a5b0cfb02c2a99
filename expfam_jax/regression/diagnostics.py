"""Whether a converged regression is at a minimum, near a limit, or where rounding error hides the answer."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import select_tree
from expfam_jax.regression.objective import GLMProblem, evaluate_point, is_stationary

_MAX_STEP_COUNT = 40
# Towards a limit, each Newton step divides the remaining loss by e. The estimate takes the best of these
# multiples of the last step.
_STEP_MULTIPLES = 1.0, 3.0, 6.0, 12.0
# The relative change of the curvature along a step exceeds the first towards a limit, and is below the second
# at a minimum.
_MIN_DIVERGING_CHANGE, _MAX_STALLED_CHANGE = 0.1, 1e-3
# Powers of eps. A squared decrement is rounding error below the first, and is too small to show a limit below
# the second. Below the third, one that has stopped falling is rounding error too.
_ZERO_EXPONENT, _MIN_DIVERGING_EXPONENT, _MAX_STALLED_EXPONENT = 1.5, 1.3, 0.7


class Refinement(NamedTuple):
    """The state of the Newton steps after convergence."""

    step_count: Any
    params: Array
    step: Array
    decrement_squared: Array
    coefficients: Array
    """The internal coefficients at `params`, with the exact zeros of a lasso."""
    expected: Array
    value: Array
    """The objective before the last step."""
    is_singular: Array
    """True if a step that gains nothing still changes the Hessian, as it does on the way to a limit."""
    converged: Array
    is_stationary: Array


def refine_minimum(problem: GLMProblem, params: Array, should_refine: Array) -> Refinement:
    """Take one step and, if `should_refine`, more until they vanish or show a singular Hessian."""
    eps = get_precision().eps

    def take_step(last: Refinement) -> Refinement:
        expansion, step, expected, coefficients = evaluate_point(problem, last.params)
        value, decrement_squared = expansion.value, -dot(expansion.gradient, step)
        change = jnp.abs(dot(last.step, dot(expansion.hessian, last.step)) / last.decrement_squared - 1)
        is_singular = (change > _MIN_DIVERGING_CHANGE) & (decrement_squared > eps**_MIN_DIVERGING_EXPONENT)
        is_stalled = (change < _MAX_STALLED_CHANGE) & (decrement_squared > 0.9 * last.decrement_squared)
        is_stalled &= decrement_squared < eps**_MAX_STALLED_EXPONENT
        current = Refinement(
            step_count=last.step_count + 1,
            params=last.params + step,
            step=step,
            decrement_squared=decrement_squared,
            coefficients=coefficients,
            expected=expected,
            value=value,
            is_singular=(last.step_count > 1) & is_singular,
            converged=(last.step_count > 1) & is_stalled | (decrement_squared < eps**_ZERO_EXPONENT),
            is_stationary=is_stationary(expansion),
        )
        # A step of negligible decrement that raises the loss was rounding error along a singular direction.
        is_worse = (last.step_count > 0) & ~(value <= last.value + _get_value_tolerance(last.value))
        reverted = last._replace(
            params=last.params - last.step, step=jnp.zeros_like(step), is_singular=is_worse
        )
        return select_tree(is_worse, reverted, current)

    def should_continue(last: Refinement) -> Array:
        is_finished = (last.step_count >= _MAX_STEP_COUNT) | last.is_singular | last.converged
        return (last.step_count == 0) | should_refine & ~is_finished

    false, matrix = jnp.array(False), jnp.outer(params, params)
    first = Refinement(0, params, params, matrix[0, 0], params, matrix, matrix[0, 0], false, false, false)
    return lax.while_loop(should_continue, take_step, first)


def extrapolate_to_limit(
    problem: GLMProblem, last: Refinement, singular_directions: Array, start: Array
) -> tuple[Array, Array]:
    """Return whether the loss never rises along some direction, and the internal coefficients far along it.

    Args:
        problem: the objective, whose Hessian is singular at `last`.
        last: the result of `refine_minimum`.
        singular_directions: a matrix whose columns span the null space of the Hessian.
        start: the params at which the refinement began.
    """
    trials = last.params + jnp.array(_STEP_MULTIPLES, last.params.dtype)[:, None] * last.step
    if problem.objective.model.response.needs_integration:  # The test would compile the integrator again.
        return jnp.array(True), problem.to_original(trials[1])
    trials = jnp.concatenate([trials, start[None]])
    directions = jnp.stack([last.step, last.params])
    projected = dot(dot(directions, singular_directions), singular_directions.T)
    directions = jnp.concatenate([projected, directions])
    distance = get_precision().eps ** -0.25 + 10 * jnp.linalg.norm(last.params)
    far_points = last.params + distance * directions / jnp.linalg.norm(directions, axis=1, keepdims=True)
    values = lax.map(problem.compute_value, jnp.concatenate([trials, far_points]))
    near_values, far_values = jnp.split(values, [len(trials)])
    is_unbounded = jnp.any(far_values <= jnp.nanmin(near_values) + _get_value_tolerance(near_values[0]))
    best = problem.to_original(trials[jnp.nanargmin(near_values)])
    return is_unbounded, jnp.where(last.coefficients == 0, 0, best)


def _get_value_tolerance(value: Array) -> Array:
    """Return the increase of `value` that rounding error in large coefficients can explain."""
    return get_precision().eps ** 0.5 * (1 + jnp.abs(value))
