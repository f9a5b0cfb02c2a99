"""An objective with its regularizer and its preconditioner, and the Newton step of their sum."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.cholesky import cholesky
from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.solvers.conjugate_gradient import Operator
from expfam_jax.solvers.newton import compute_newton_step
from expfam_jax.solvers.objective import Expansion, Information, Objective
from expfam_jax.solvers.penalties import Regularizer, minimize_l1_quadratic
from expfam_jax.solvers.preconditioning import SINGULAR_EPS_MULTIPLE, Scaling, Whitening

MAX_DENSE_SIZE = 1024
"""With more parameters than this, a Hessian is formed as a matrix only if nothing cheaper is known."""
# A dense preconditioner amplifies the rounding error of a singular Hessian. Where that makes the damped
# matrix indefinite, the damping is multiplied by this.
_EXTRA_DAMPING_FACTOR = 64
ObjectiveType = TypeVar("ObjectiveType", bound=Objective)


class QuadraticModel(NamedTuple):
    """The objective plus the regularizer around one point, in the original parameters."""

    loss: Array
    """The value of the objective alone."""
    value: Array
    gradient: Array
    """With a penalty, the gradient mapping `-metric @ step`, which is zero at the minimum."""
    hessian: Any
    """The Hessian of the objective and the smooth part of the regularizer."""
    metric: Any
    """The positive definite approximation of `hessian` that defines the step."""
    step: Any
    """The proximal Newton step, which ends on exact zeros. None if it is left to `standardize`."""

    @property
    def decrement_squared(self) -> Array:
        """Twice the decrease that the model predicts for `step`."""
        return -dot(self.gradient, self.step)


class MinimizationProblem(NamedTuple, Generic[ObjectiveType]):
    """`objective + regularizer` for `n` observations. Without a preconditioner there is no regularizer."""

    objective: ObjectiveType
    preconditioner: Any = None
    """A `Scaling` or a `Whitening`. With a `Scaling`, the regularizer must be convex. With a `Whitening`,
    the objective's Hessian must be an `Information`."""
    regularizer: Regularizer | None = None
    n: Any = 1
    min_observed_fraction: float = 1 / 20
    """Steps use the observed information once it exceeds this fraction of the expected in every direction."""
    relative_damping: Any = None
    """What is added to the diagonal of a standardized `Information`, as a fraction of its greatest entry,
    so that curvatures that vanish stay positive. It is one number, or one for each parameter."""

    def to_original(self, params: Array) -> Array:
        """Map standardized parameters to those of the objective."""
        return params if self.preconditioner is None else self.preconditioner.to_original(params)

    def compute_value(self, params: Array) -> Array:
        """Return the regularized value at the standardized `params`."""
        point = self.to_original(params)
        loss = self.objective.compute_value(point)
        return loss if self.regularizer is None else loss + self.regularizer.compute_value(point, self.n)

    def get_active_mask(self, point: Array) -> Array:
        """Return which of the original parameters are not held at zero by a lasso."""
        return (
            jnp.ones(len(point), bool)
            if self.regularizer is None
            else self.regularizer.get_active_mask(point)
        )

    def compute_step(self, params: Array) -> tuple[Expansion, Array]:
        """Return the expansion at the standardized `params` and the Newton step, both standardized."""
        if self.preconditioner is None:
            expansion = self.objective.compute_expansion(params)
            return expansion, compute_newton_step(expansion.gradient, expansion.hessian)
        return self.standardize(self.build_model(self.to_original(params)))

    def build_model(self, point: Array, expansion: Expansion | None = None) -> QuadraticModel:
        """Regularize the objective's `expansion` at the original `point`, which is computed if not given."""
        loss, gradient, hessian = self.objective.compute_expansion(point) if expansion is None else expansion
        value, multiply, penalty = loss, None, None
        if self.regularizer is not None:
            compute_smooth_value = functools.partial(self.regularizer.compute_smooth_value, n=self.n)
            smooth_gradient, multiply = jax.linearize(jax.grad(compute_smooth_value), point)
            value, gradient = loss + self.regularizer.compute_value(point, self.n), gradient + smooth_gradient
            penalty = self.regularizer.penalty
        hessian, metric = self._add_curvature(hessian, multiply, penalty is not None)
        if penalty is None:
            step = None if isinstance(hessian, Information) else -_solve(metric, gradient)
            return QuadraticModel(loss, value, gradient, hessian, metric, step)
        if isinstance(metric, Operator):
            step = metric.minimize_l1_quadratic(point, gradient, penalty._thresholds) - point
            return QuadraticModel(loss, value, -metric.multiply(step), hessian, metric, step)
        step = minimize_l1_quadratic(point, gradient, metric, penalty._thresholds) - point
        return QuadraticModel(loss, value, -dot(metric, step), hessian, metric, step)

    def standardize(self, model: QuadraticModel) -> tuple[Expansion, Array]:
        """Return the expansion and the step of `model` in the standardized parameters."""
        preconditioner = self.preconditioner
        gradient = preconditioner.standardize_gradient(model.gradient)
        if model.step is None or isinstance(preconditioner, Whitening):
            information = model.hessian._replace(expected=model.metric)
            information = jax.tree.map(preconditioner.standardize_hessian, information)
            hessian = self._select_hessian(information, jnp.ones_like(gradient))
            return Expansion(model.value, gradient, hessian), compute_newton_step(gradient, hessian)
        metric, scales = model.metric, preconditioner.scales
        if isinstance(metric, Operator):
            standardized: Any = Operator(
                lambda vector: metric.multiply(vector / scales) / scales,
                lambda vector: metric.precondition(vector * scales) * scales,
            )
        else:
            standardized = preconditioner.standardize_hessian(metric)
        return Expansion(model.value, gradient, standardized), model.step * scales

    def _add_curvature(
        self, hessian: Any, multiply: Callable[[Array], Array] | None, has_penalty: bool
    ) -> tuple[Any, Any]:
        """Add the matrix behind `multiply` to `hessian`. Return the sum, and a positive definite metric."""
        if isinstance(hessian, Operator):
            if multiply is None:
                return hessian, hessian
            total = dataclasses.replace(hessian, multiply=lambda v: hessian.multiply(v) + multiply(v))
            return total, total
        if isinstance(hessian, Information):
            if multiply is None:
                return hessian, hessian.expected
            curvature = _form_matrix(multiply, hessian.expected)
            if not isinstance(self.preconditioner, Scaling):
                return _regularize_information(hessian, curvature, has_penalty)
            information = jax.tree.map(lambda matrix: matrix + curvature, hessian)
            return information, self._select_hessian(information, self.preconditioner.scales**2)
        total = hessian if multiply is None else hessian + _form_matrix(multiply, hessian)
        return total, add_damping(total, self.preconditioner.scales**2 + jnp.diagonal(total))

    def _select_hessian(self, information: Information, units: Array) -> Array:
        """Return the damped observed information if it is positive enough, and otherwise the expected one.

        `units` is the diagonal of the standardized identity matrix, in the coordinates of `information`.
        """
        expected, observed = information
        min_observed = self.min_observed_fraction * expected
        if self.relative_damping is None:
            if observed is None:
                return expected
            return jnp.where(_is_positive_definite(observed - min_observed), observed, expected)
        damping = jnp.diag(self.relative_damping * jnp.max(jnp.diagonal(expected) / units) * units)
        if observed is None:
            return expected + damping
        candidates = jnp.stack([observed + damping - min_observed, expected + damping / 2])
        uses_observed, is_damping_enough = jax.vmap(_is_positive_definite)(candidates)
        fallback = expected + jnp.where(is_damping_enough, 1, _EXTRA_DAMPING_FACTOR) * damping
        return jnp.where(uses_observed, observed + damping, fallback)


def _is_positive_definite(matrix: Array) -> Array:
    return jnp.isfinite(cholesky(matrix)[-1, -1])


def add_damping(matrix: Array, diagonal: Array) -> Array:
    """Make a semidefinite `matrix` positive definite, by adding the rounding error of `diagonal`."""
    return matrix + jnp.diag(4 * len(matrix) * get_precision().eps * diagonal)


def _form_matrix(multiply: Callable[[Array], Array], like: Array) -> Array:
    return jax.vmap(multiply)(jnp.eye(len(like), dtype=like.dtype))


def _regularize_information(
    information: Information, curvature: Array, has_penalty: bool
) -> tuple[Information, Array]:
    """Add `curvature`. A prior need not be log-concave, so the metric takes only its positive part."""
    expected = information.expected + curvature
    scales = jnp.sqrt(
        jnp.diagonal(information.expected) + jnp.abs(jnp.diagonal(curvature)) + get_precision().tiny
    )
    eigenvalues, eigenvectors = jnp.linalg.eigh(curvature / scales / scales[:, None])
    metric = (
        expected - dot(eigenvectors * jnp.minimum(eigenvalues, 0), eigenvectors.T) * scales * scales[:, None]
    )
    if not has_penalty:
        return jax.tree.map(lambda matrix: matrix + curvature, information), metric
    # A lasso chooses among redundant statistics, so the metric must allow steps along them. Its proximal step
    # needs a convex model, which rules out the observed information.
    metric = add_damping(metric, SINGULAR_EPS_MULTIPLE * scales**2)
    return Information(expected, metric), metric


def _solve(metric: Array | Operator, rhs: Array) -> Array:
    if isinstance(metric, Operator):
        return metric.solve(rhs)
    return jax.scipy.linalg.cho_solve((lax.linalg.cholesky(metric, symmetrize_input=False), True), rhs)
