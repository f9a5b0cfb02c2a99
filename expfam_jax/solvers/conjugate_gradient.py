"""Newton steps for a Hessian that is too large to form, and is known only by its products with vectors."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision

_MAX_PRODUCT_COUNT = 250
# The squared relative error of a step is bounded by its squared Newton decrement, clipped to this range, so
# that Newton's method converges superlinearly.
_MIN_SQUARED_ERROR, _MAX_SQUARED_ERROR = 1e-4, 0.03
_MAX_ACTIVE_SET_COUNT, _MAX_HALVING_COUNT = 8, 30


class _SolveState(NamedTuple):
    point: Array
    residual: Array
    direction: Array
    residual_norm_squared: Array
    """The squared norm of `residual`, in the metric of the preconditioner."""
    product_count: Array | int


class _ActiveSetState(NamedTuple):
    point: Array
    gradient: Array
    """The gradient of the quadratic model at `point`."""
    converged: Array
    step_count: Array | int


class _Trial(NamedTuple):
    halving_count: Array | int
    point: Array
    gradient_change: Array


@dataclasses.dataclass(frozen=True)
class Operator:
    """A positive semidefinite matrix. It is not a tuple, so that no solver can convert it to an array."""

    multiply: Callable[[Array], Array]
    precondition: Callable[[Array], Array]
    """An approximation of the product with the inverse matrix."""

    def solve(self, rhs: Array, error: float | None = None) -> Array:
        """Solve the linear system by conjugate gradients, to a squared relative `error`."""
        first_direction = self.precondition(rhs)
        norm_squared = dot(rhs, first_direction)
        tolerance = norm_squared * (
            jnp.clip(norm_squared, _MIN_SQUARED_ERROR, _MAX_SQUARED_ERROR) if error is None else error
        )
        tolerance = jnp.maximum(tolerance, jnp.minimum(norm_squared / 2, get_precision().step_tolerance ** 3))

        def take_step(last: _SolveState) -> _SolveState:
            product = self.multiply(last.direction)
            curvature = dot(last.direction, product)
            step_size = jnp.where(curvature > 0, last.residual_norm_squared / curvature, 0)
            residual = last.residual - step_size * product
            preconditioned = self.precondition(residual)
            norm_squared = jnp.where(curvature > 0, dot(residual, preconditioned), 0)
            direction = preconditioned + norm_squared / last.residual_norm_squared * last.direction
            point = last.point + step_size * last.direction
            return _SolveState(point, residual, direction, norm_squared, last.product_count + 1)

        def should_continue(last: _SolveState) -> Array:
            return (last.residual_norm_squared > tolerance) & (last.product_count < _MAX_PRODUCT_COUNT)

        first = _SolveState(0 * rhs, rhs, first_direction, norm_squared, 0)
        return lax.while_loop(should_continue, take_step, first).point

    def restrict(self, active_mask: Array) -> "Operator":
        """Return the operator with zeros in the rows and columns outside `active_mask`."""
        return Operator(
            lambda vector: active_mask * self.multiply(active_mask * vector),
            lambda vector: active_mask * self.precondition(active_mask * vector),
        )

    def minimize_l1_quadratic(self, origin: Array, gradient: Array, thresholds: Array) -> Array:
        """Approximate `penalties.minimize_l1_quadratic`. Many entries may reach zero in one step."""

        def take_step(last: _ActiveSetState) -> _ActiveSetState:
            point, entering_signs = last.point, -jnp.sign(last.gradient)
            signs = jnp.where(
                point != 0, jnp.sign(point), entering_signs * (jnp.abs(last.gradient) > thresholds)
            )
            active_mask = (signs != 0) | (thresholds == 0)
            rhs = active_mask * (last.gradient + thresholds * signs)
            step = -self.restrict(active_mask).solve(rhs)

            def evaluate_trial(halving_count: Array | int) -> _Trial:
                trial = point + step * 0.5**halving_count
                trial = jnp.where((signs * trial < 0) & (thresholds > 0), 0, trial)
                return _Trial(halving_count + 1, trial, self.multiply(trial - point))

            def should_halve(trial: _Trial) -> Array:
                increase = dot(trial.point - point, rhs + trial.gradient_change / 2)
                return (increase > 0) & (trial.halving_count < _MAX_HALVING_COUNT)

            trial = lax.while_loop(
                should_halve, lambda trial: evaluate_trial(trial.halving_count), evaluate_trial(0)
            )
            converged = jnp.all(trial.point == point + step)
            return _ActiveSetState(
                trial.point, last.gradient + trial.gradient_change, converged, last.step_count + 1
            )

        should_continue = lambda last: ~last.converged & (last.step_count < _MAX_ACTIVE_SET_COUNT)
        first = _ActiveSetState(origin, gradient, jnp.array(False), 0)
        return lax.while_loop(should_continue, take_step, first).point
