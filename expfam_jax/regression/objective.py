"""The mean loss of a regression, as an objective of the shared solver.

The original coefficients are the user's. The objective takes the internal ones of a `Design`, and the
solver's preconditioner maps its standardized params to those.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.regression.constraints import Barrier
from expfam_jax.regression.data import Data
from expfam_jax.regression.design import Design
from expfam_jax.regression.linalg import make_positive_definite
from expfam_jax.regression.model import Model
from expfam_jax.regression.sums import Sums, apply_weights, get_max_tile_length, sum_derivatives
from expfam_jax.solvers import newton
from expfam_jax.solvers.minimize import Solution, minimize
from expfam_jax.solvers.newton import compute_newton_step
from expfam_jax.solvers.objective import Expansion, Information
from expfam_jax.solvers.preconditioning import Scaling, Whitening
from expfam_jax.solvers.problem import MinimizationProblem

# Towards a limit or a bound, the observed information may be far below the expected one and still be right.
_MIN_OBSERVED_FRACTION = 1e-3
# A design is subsampled to at least this many rows, and this many for each param.
_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_PARAM = 25_000, 100
MAX_CHEAP_PRODUCT_COUNT = 10**8
"""A Hessian that takes more multiplications than this is worth reusing for several steps."""


class MeanLoss(NamedTuple):
    """The loss of cleaned data over `normalizer`, as a function of the internal coefficients."""

    model: Model
    data: Data
    design: Design
    normalizer: Any = 1
    """n times the approximate dispersion."""
    barrier: Barrier | None = None
    frozen_hessian: Array | None = None
    """A matrix to use in place of the Hessian, so that a step needs only the gradient."""

    def compute_value(self, coefficients: Array) -> Array:
        """Return the mean loss."""
        return self._sum_rows(coefficients, needs_hessian=False).loss / self.normalizer

    def compute_expansion(self, coefficients: Array) -> Expansion:
        """Return the mean loss, its gradient and its `Information`."""
        is_frozen = self.frozen_hessian is not None
        sums = self._sum_original_rows(coefficients) if is_frozen else self._sum_rows(coefficients, True)
        loss, gradient, expected, observed = jax.tree.map(lambda total: total / self.normalizer, sums)
        information = Information(expected if self.frozen_hessian is None else self.frozen_hessian, observed)
        if self.data.padding_mask is not None:  # The gradient is zero there, so these params stay at zero.
            information = jax.tree.map(lambda matrix: matrix + jnp.diag(self.data.padding_mask), information)
        return Expansion(loss, gradient, information)

    def build_maps(self) -> tuple[Array, Array]:
        """Return the matrices from the internal params to the original ones, and back."""
        to_original, to_internal = self.design.build_maps(self.model.has_constant)
        return self.model.to_param_map(to_original), self.model.to_param_map(to_internal)

    def guess_coefficients(self, constant_z: Array | None = None) -> tuple[Array, Array]:
        """Return internal coefficients to start from, and the Fisher information of the total loss there.

        They are the weighted least-squares fit of `constant_z`, or by default the result of a scoring step
        from the response's guess of each row's z.
        """
        _, rhs, information, _ = self.data.reduce_blocks(
            _sum_normal_equations, self.model, self.design, constant_z
        )
        return -compute_newton_step(rhs, make_positive_definite(information)), information

    def _sum_rows(self, coefficients: Array, needs_hessian: bool) -> Sums:
        model, sum_rows = self.model, _SUM_FUNCTIONS[needs_hessian]
        length = get_max_tile_length(model.param_count * model.response.predictor_count + 1)
        return self.data.reduce_blocks(
            sum_rows, model, self.design, self.barrier, coefficients, tile_length=length
        )

    def _sum_original_rows(self, coefficients: Array) -> Sums:
        """Sum the loss and gradient from X itself. That needs no copy, but a large center costs digits."""
        to_original = self.build_maps()[0]
        loss, gradient = self.data.reduce_blocks(_sum_gradient, self.model, dot(to_original, coefficients))
        return Sums(loss, dot(gradient, to_original))


GLMProblem: TypeAlias = MinimizationProblem[MeanLoss]


class Evaluation(NamedTuple):
    """The solver's view of one point, in the standardized params."""

    expansion: Expansion
    step: Array
    expected: Array
    """The Fisher information, with any ridge."""
    next_coefficients: Array
    """The internal coefficients after `step`, with the exact zeros of a lasso."""


def build_problem(loss: MeanLoss, preconditioner: Scaling | Whitening, **options: Any) -> GLMProblem:
    """Combine `loss` with its `preconditioner`, and any other fields of a `MinimizationProblem`."""
    return MinimizationProblem(loss, preconditioner, min_observed_fraction=_MIN_OBSERVED_FRACTION, **options)


def build_scaling(variances: Array, origin: Array) -> Scaling:
    """Return the preconditioner around `origin` for a Hessian whose diagonal is about `variances`."""
    return Scaling(jnp.sqrt(jnp.where(variances > 0, variances, 1)), origin)


def replace_loss(problem: GLMProblem, **fields: Any) -> GLMProblem:
    """Return `problem` with some `fields` of its loss replaced."""
    return problem._replace(objective=problem.objective._replace(**fields))


def evaluate_point(problem: GLMProblem, params: Array) -> Evaluation:
    """Expand the objective at the standardized `params`, and find the Newton step."""
    coefficients = problem.to_original(params)
    model = problem.build_model(coefficients)
    expansion, step = problem.standardize(model)
    expected = problem.preconditioner.standardize_hessian(model.hessian.expected)
    next_coefficients = (
        problem.to_original(params + step) if model.step is None else coefficients + model.step
    )
    return Evaluation(expansion, step, expected, next_coefficients)


def estimate_gradient_noise(problem: GLMProblem) -> Array:
    """Return the rounding error of each entry of the standardized gradient."""
    preconditioner = problem.preconditioner
    noise = jnp.full_like(preconditioner.origin, get_precision().eps)
    if isinstance(preconditioner, Whitening):
        return noise
    return noise * (1 + jnp.max(jnp.abs(preconditioner.origin * preconditioner.scales)))


def run_newton(
    problem: GLMProblem, start: Array, max_steps: Any, decrement_tolerance: Any = None
) -> Solution:
    """Run Newton's method from the standardized `start`."""
    options = {"max_steps": max_steps, "decrement_tolerance": decrement_tolerance}
    return minimize(problem, newton(), start, gradient_noise=estimate_gradient_noise(problem), **options)


def is_stationary(expansion: Expansion) -> Array:
    """Return whether the value is finite and the gradient is small.

    On the boundary of the family the gradient is not, although the Hessian is so large that steps vanish.
    """
    return (jnp.max(jnp.abs(expansion.gradient)) < get_precision().eps ** 0.2) & jnp.isfinite(expansion.value)


def subsample_rows(model: Model, data: Data) -> Data:
    """Return evenly spaced rows, enough to estimate the params. The stride is odd, as rows may alternate."""
    stride = data.row_count // max(_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_PARAM * model.param_count) | 1
    return data.map_rows(lambda array: array[::stride])


def compute_internal_predictors(
    model: Model, design: Design, coefficients: Array, data: Data
) -> tuple[Array, Array]:
    """Return the internal columns of `data`, and z at the internal `coefficients`."""
    columns = model.prepend_constant(design.transform_rows(data.X))
    return columns, dot(model.to_matrix(coefficients).T, columns.T) + model.get_offsets(data)


def _sum_internal_rows(
    needs_hessian: bool,
    model: Model,
    design: Design,
    barrier: Barrier | None,
    coefficients: Array,
    data: Data,
) -> Sums:
    columns, z = compute_internal_predictors(model, design, coefficients, data)
    if barrier is None:
        derivatives = model.response.compute_derivatives(z, data)
    else:
        derivatives = barrier.compute_derivatives(model.response, z, data)
    return sum_derivatives(model, columns, apply_weights(derivatives, data), needs_hessian)


# Compiled code is cached by the identity of these functions.
_SUM_FUNCTIONS = {flag: functools.partial(_sum_internal_rows, flag) for flag in (False, True)}


def _sum_gradient(model: Model, params: Array, data: Data) -> tuple[Array, Array]:
    z = model.compute_predictors(params, data)
    loss, gradients, _, _ = apply_weights(model.response.compute_derivatives(z, data), data)
    constant_gradient = jnp.sum(gradients, axis=1, keepdims=True)[:, : int(model.has_constant)]
    gradient = jnp.concatenate([constant_gradient, dot(gradients, data.X)], axis=1)
    return jnp.sum(loss), model.select_params(gradient.T.ravel())


def _sum_normal_equations(model: Model, design: Design, constant_z: Array | None, data: Data) -> Sums:
    """Return sums whose `gradient` is the right-hand side, and whose `expected` is the matrix."""
    response = model.response
    z = (
        response.guess_predictors(data)
        if constant_z is None
        else constant_z[:, None] + jnp.zeros(len(data.X))
    )
    derivatives = response.approximate_derivatives(z, data)
    rhs = jnp.sum(derivatives.expected * (z - model.get_offsets(data)), axis=1)
    rhs = rhs - derivatives.gradient if constant_z is None else rhs
    columns = model.prepend_constant(design.transform_rows(data.X))
    return sum_derivatives(
        model, columns, apply_weights(derivatives._replace(gradient=rhs, observed=None), data)
    )
