"""The derivatives of a regression's estimates, from its score being zero. No solver is differentiated."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.autodiff import attach_jvp, detach_unless
from expfam_jax.core.linalg import dot
from expfam_jax.core.status import has_estimate
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.regression.constraints import Constraints
from expfam_jax.regression.data import Data
from expfam_jax.regression.directions import Direction, is_negligible, select_directions
from expfam_jax.regression.estimate import GLMEstimate
from expfam_jax.regression.linalg import compute_inverse_factor
from expfam_jax.regression.model import Model
from expfam_jax.regression.sums import Sums, apply_weights, sum_derivatives
from expfam_jax.solvers.implicit import attach_implicit_derivatives
from expfam_jax.solvers.penalties import compute_ridge_curvature, restrict_matrix
from expfam_jax.special.elementary import elementwise_grad


@cached_jit
def attach_score_derivatives(model: Model, data: Data, estimate: GLMEstimate) -> GLMEstimate:
    """Give the params, the basis and the size of a batch their derivatives. A failed element has none."""
    recompute = functools.partial(vectorize, _recompute_estimate)
    values = estimate.params, estimate.basis, estimate.size
    params, basis, size = attach_jvp(values, recompute, model, data, estimate)
    return estimate._replace(params=params, basis=basis, size=size)


class _ActiveSet(NamedTuple):
    """The values that identify the rows that are on a bound at the estimate."""

    constraints: Constraints
    params: Array
    covariance_factor: Array
    normals: Array
    """The constrained columns of the basis."""

    def is_on_bound(self, model: Model, data: Data) -> Array:
        """Return for each row whether its constraint is active."""
        columns = model.prepend_constant(data.X)
        is_fixed = is_negligible(dot(columns, self.covariance_factor), dot(columns, self.normals))
        return is_fixed & self.constraints.is_near_bound(model.compute_predictors(self.params, data)[0])


class _ScoreEquations(NamedTuple):
    """The unknown is a shift along the columns of `directions`, followed by a shift of the log size."""

    model: Model
    data: Data
    active_set: _ActiveSet | None
    origin: Array
    directions: Array
    signs: Array
    """The signs of the estimate, which a lasso's gradient depends on."""
    size: Any
    is_free: Array
    """Which entries of the shift are determined by the score. The others are zero."""

    def to_params(self, shift: Array) -> Array:
        return self.origin + dot(self.directions, shift[:-1])

    def shift_size(self, log_shift: Array) -> Data:
        if not self.model.estimates_size:
            return self.data
        is_finite = self.is_free[-1]
        size = jnp.where(is_finite, jnp.where(is_finite, self.size, 1) * jnp.exp(log_shift), jnp.inf)
        return self.data._replace(size=size)

    def compute_sums(self, shift: Array) -> Sums:
        """Return the derivatives of the total loss with its penalty."""
        params, data, model = self.to_params(shift), self.shift_size(shift[-1]), self.model
        sums = data.reduce_blocks(_sum_free_rows, model, self.active_set, params)
        if model.penalty is None:
            return sums
        n, ridge = data.n, compute_ridge_curvature(model.regularizer, params)
        gradient = sums.gradient + n * (ridge * params + model.penalty._thresholds * self.signs)
        return sums._replace(gradient=gradient, expected=sums.expected + jnp.diag(n * ridge))


def _compute_score(shift: Array, equations: _ScoreEquations) -> Array:
    model, params = equations.model, equations.to_params(shift)

    def compute_loglik(log_shift: Array) -> Array:
        return equations.shift_size(log_shift).reduce_blocks(_sum_loglik, model, equations.active_set, params)

    size_score = elementwise_grad(compute_loglik)(shift[-1]) if model.estimates_size else 0
    score = jnp.append(dot(equations.compute_sums(shift).gradient, equations.directions), size_score)
    return jnp.where(equations.is_free, score, shift)


def _recompute_estimate(model: Model, data: Data, estimate: GLMEstimate) -> tuple[Array, Array, Any]:
    """Return the params, the basis and the size, as differentiable functions of `model` and `data`.

    The params move along the columns of the covariance factor, in which the Hessian is the identity.
    Rows that are on a bound stay there as X and the offset change.
    """
    exists = has_estimate(estimate.reason)
    model, data = detach_unless(exists, (model, data))
    data, kinds = model.clean_data(data), estimate.kinds
    params, basis = (jnp.where(exists, value, 0) for value in (estimate.params, estimate.basis))
    origin, directions, active_set = params, select_directions(basis, kinds, Direction.ESTIMATED), None
    is_estimated = exists & (kinds == Direction.ESTIMATED)
    is_free = jnp.append(is_estimated, exists & (estimate.size < jnp.inf) if model.estimates_size else False)
    if model.response.has_bounds:
        normals = select_directions(basis, kinds, Direction.CONSTRAINED)
        active_set = _ActiveSet(Constraints.from_data(model.response, data), params, directions, normals)
        gram, rhs = data.reduce_blocks(_sum_constraints, model, active_set)
        normal_gram = restrict_matrix(jnp.any(normals != 0, axis=0), dot(normals.T, dot(gram, normals)))
        whitened = dot(normals, compute_inverse_factor(normal_gram))
        projector = dot(whitened, whitened.T)
        origin, directions = params - dot(projector, rhs), directions - dot(projector, dot(gram, directions))

    equations = _ScoreEquations(
        model, data, active_set, origin, directions, jnp.sign(params), estimate.size, is_free
    )
    zero = jnp.zeros(model.param_count + 1, origin.dtype)
    shift = attach_implicit_derivatives(zero, _compute_score, equations, solve=_solve_normal_equations)
    hessian = dot(directions.T, dot(equations.compute_sums(shift).expected, directions))
    factor = dot(directions, compute_inverse_factor(restrict_matrix(is_estimated, hessian)))
    return (
        equations.to_params(shift),
        jnp.where(is_estimated, factor, basis),
        equations.shift_size(shift[-1]).size,
    )


def _sum_constraints(model: Model, active_set: _ActiveSet, data: Data) -> tuple[Array, Array]:
    """Return the normal equations that undo the change of z at the rows that are on a bound."""
    is_active = active_set.is_on_bound(model, data) & (data.weights != 0)
    columns = model.prepend_constant(data.X) * is_active[:, None]
    z = model.compute_predictors(active_set.params, data)[0]
    return dot(columns.T, columns), dot(z - lax.stop_gradient(z), columns)


def _exclude_active_rows(
    model: Model, active_set: _ActiveSet | None, params: Array, data: Data
) -> tuple[Array, Data]:
    """Return z and the data, in which rows on a bound have weight 0, and rows of weight 0 have a valid z."""
    z = model.compute_predictors(params, data)
    if active_set is None:
        return z, data
    is_excluded = active_set.is_on_bound(model, data) | (data.weights == 0)
    z = jnp.where(is_excluded, active_set.constraints.interior, z)
    return z, data._replace(freq_weights=jnp.where(is_excluded, 0, data.freq_weights))


def _sum_free_rows(model: Model, active_set: _ActiveSet | None, params: Array, data: Data) -> Sums:
    z, data = _exclude_active_rows(model, active_set, params, data)
    derivatives = apply_weights(model.response.compute_derivatives(z, data), data)
    return sum_derivatives(model, model.prepend_constant(data.X), derivatives)


def _sum_loglik(model: Model, active_set: _ActiveSet | None, params: Array, data: Data) -> Array:
    z, data = _exclude_active_rows(model, active_set, params, data)
    return jnp.sum(data.weights * model.response.compute_log_probs(z, data, 1))


def _solve_normal_equations(
    compute_residual: Callable[..., Array], root: Array, args: Any, rhs: Array
) -> Array:
    """Solve with a Jacobian that is well conditioned but not symmetric, with no batched LAPACK call."""
    jacobian = jax.jacfwd(compute_residual)(root, *args)
    factor = compute_inverse_factor(dot(jacobian.T, jacobian))
    return dot(factor, dot(factor.T, dot(jacobian.T, rhs)))
