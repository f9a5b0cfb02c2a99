"""The first stage of a regression, which accepts only a finite, well-conditioned estimate."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.regression.constraints import Constraints, count_rows_near_bounds
from expfam_jax.regression.data import Data, RowCumulants
from expfam_jax.regression.design import Design
from expfam_jax.regression.estimate import GLMEstimate
from expfam_jax.regression.host_integration import integrate_rows
from expfam_jax.regression.linalg import compute_inverse_factor, compute_variance_inflation
from expfam_jax.regression.model import Model
from expfam_jax.regression.objective import (
    MAX_CHEAP_PRODUCT_COUNT,
    Evaluation,
    GLMProblem,
    MeanLoss,
    build_problem,
    build_scaling,
    compute_internal_predictors,
    estimate_gradient_noise,
    evaluate_point,
    is_stationary,
    replace_loss,
    run_newton,
    subsample_rows,
)
from expfam_jax.solvers import newton
from expfam_jax.solvers.minimize import Solution, advance_solution, init_solution

_MAX_STEP_COUNT = 16
# A costly Hessian is computed at most this many times. It costs one gradient for every so many params.
_MAX_HESSIAN_COUNT, _PARAMS_PER_GRADIENT = 7, 16
# The steps on a subsample, and then on all the rows with the Hessian of the subsample.
_SAMPLE_STEP_COUNT, _FIRST_STEP_COUNT = 6, 10
# The start of a subsampled fit is guessed from every so many rows of the subsample.
_GUESS_STRIDE = 5
# A column that depends on fewer rows of the subsample than this is left to the steps on all the rows.
_MIN_EFFECTIVE_ROW_COUNT = 100
# These powers of eps bound the variance inflation, and the scale of a column relative to its center, below
# which its variation is rounding error.
_MAX_INFLATION_EXPONENT, _MIN_SCALE_EXPONENT = -0.36, 0.6


class _Checkpoint(NamedTuple):
    """What the exact Hessian at one point shows."""

    expected: Array
    next_coefficients: Array
    step_length: Array
    """The largest entry of the Newton step, or at least 1 if the point is not stationary."""

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> "_Checkpoint":
        length = jnp.max(jnp.abs(evaluation.step))
        length = jnp.where(is_stationary(evaluation.expansion), length, jnp.maximum(length, 1))
        return cls(evaluation.expected, evaluation.next_coefficients, length)

    @classmethod
    def from_placeholders(cls, params: Array) -> "_Checkpoint":
        return cls(jnp.diag(params), params, jnp.full((), jnp.inf, params.dtype))


class _NewtonLoop(NamedTuple):
    solution: Solution
    checkpoint: _Checkpoint
    is_finished: Array


class _FrozenLoop(NamedTuple):
    params: Array
    hessian: Array
    checkpoint: _Checkpoint
    step_count: Array
    hessian_count: Any


def fit_fast(model: Model, data: Data) -> GLMEstimate:
    """Fit one data set. The estimate stays pending unless it is finite and well conditioned."""
    problem, sample_problem, hessian = _build_problems(model, data)
    row_count, start = problem.objective.data.row_count, jnp.zeros(model.param_count, hessian.dtype)
    if sample_problem.objective.data.row_count < row_count:
        checkpoint, step_count = _minimize_with_frozen_hessians(problem, *_fit_sample(sample_problem))
    elif row_count * model.param_count**2 > MAX_CHEAP_PRODUCT_COUNT:
        checkpoint, step_count = _minimize_with_frozen_hessians(problem, start, hessian, _FIRST_STEP_COUNT)
    elif data.padding_mask is None:
        solution = run_newton(problem, start, _MAX_STEP_COUNT)
        checkpoint = _Checkpoint.from_evaluation(evaluate_point(problem, solution.params))
        step_count = solution.steps + 1
    else:  # This form compiles the objective only once, but does more work in each step.
        last = lax.while_loop(
            lambda last: ~last.is_finished, lambda last: _take_step(problem, last), _init_loop(start)
        )
        checkpoint, step_count = last.checkpoint, last.solution.steps
    return _build_estimate(problem, checkpoint, step_count)


def fit_fast_on_host(model: Model, data: Data) -> GLMEstimate:
    """Do as `fit_fast` does, from a Python loop that integrates the rows between compiled steps."""
    problem, last, etas = _start_host_loop(model, data)
    while not last.is_finished:
        cumulants = integrate_rows(model.response.family, etas, data)
        last, etas, estimate = _advance_host_loop(problem, last, cumulants)
    return estimate


@cached_jit
def _start_host_loop(model: Model, data: Data) -> tuple[GLMProblem, _NewtonLoop, Array]:
    problem = _build_problems(model, data)[0]
    first = _init_loop(jnp.zeros_like(problem.preconditioner.origin))
    return problem, first, _compute_etas(problem, first)


@cached_jit
def _advance_host_loop(
    problem: GLMProblem, last: _NewtonLoop, cumulants: RowCumulants
) -> tuple[_NewtonLoop, Array, GLMEstimate]:
    last = _take_step(replace_loss(problem, data=problem.objective.data._replace(cumulants=cumulants)), last)
    return last, _compute_etas(problem, last), _build_estimate(problem, last.checkpoint, last.solution.steps)


def _compute_etas(problem: GLMProblem, last: _NewtonLoop) -> Array:
    loss, coefficients = problem.objective, problem.to_original(last.solution.params)
    return compute_internal_predictors(loss.model, loss.design, coefficients, loss.data)[1].T


def _build_problems(model: Model, data: Data) -> tuple[GLMProblem, GLMProblem, Array]:
    """Return the problems on all the rows and on a subsample, and the standardized Hessian at the guess."""
    data = model.clean_data(data)
    sample = subsample_rows(model, data.sample)
    design = Design.from_scales(
        sample._replace(freq_weights=None, var_weights=None, trials=None), model.has_intercept
    )
    dispersion = model.response.guess_dispersion(sample)
    loss = MeanLoss(model, sample, design, dispersion * sample.n)
    is_subsampled = sample.row_count < data.row_count
    guess_rows = sample.map_rows(lambda array: array[::_GUESS_STRIDE]) if is_subsampled else sample
    start, information = loss._replace(data=guess_rows).guess_coefficients()
    information /= dispersion * guess_rows.n
    if data.init is not None:
        start = jnp.where(jnp.all(jnp.isfinite(data.init)), dot(loss.build_maps()[1], data.init), start)
    sample_problem = build_problem(loss, build_scaling(jnp.diagonal(information), start))
    problem = replace_loss(sample_problem, data=data, normalizer=dispersion * data.n)
    return problem, sample_problem, problem.preconditioner.standardize_hessian(information)


def _init_loop(start: Array) -> _NewtonLoop:
    return _NewtonLoop(init_solution(newton(), start), _Checkpoint.from_placeholders(start), jnp.array(False))


def _take_step(problem: GLMProblem, last: _NewtonLoop) -> _NewtonLoop:
    """Advance the solver. One more step follows its last, so that one call site also checks the result."""
    evaluation, noise = evaluate_point(problem, last.solution.params), estimate_gradient_noise(problem)
    solution = advance_solution(
        newton(), last.solution, evaluation.expansion, evaluation.step, gradient_noise=noise
    )
    is_finished = last.solution.stopped | (last.solution.steps >= _MAX_STEP_COUNT)
    return _NewtonLoop(solution, _Checkpoint.from_evaluation(evaluation), is_finished)


def _build_estimate(problem: GLMProblem, checkpoint: _Checkpoint, step_count: Array) -> GLMEstimate:
    loss, precision = problem.objective, get_precision()
    model, data, design, to_original = loss.model, loss.data, loss.design, loss.build_maps()[0]
    factor = compute_inverse_factor(checkpoint.expected)
    params = dot(to_original, checkpoint.next_coefficients)
    is_regular = checkpoint.step_length <= precision.step_tolerance
    is_regular &= (
        compute_variance_inflation(checkpoint.expected, factor) < precision.eps**_MAX_INFLATION_EXPONENT
    )
    is_regular &= jnp.all(design.factor > precision.eps**_MIN_SCALE_EXPONENT * jnp.abs(design.center))
    if model.response.has_bounds:
        constraints = Constraints.from_data(model.response, subsample_rows(model, data.sample))
        is_regular &= data.reduce_blocks(count_rows_near_bounds, model, constraints, params) == 0
    padding_count = 0 if data.padding_mask is None else jnp.sum(data.padding_mask, dtype=jnp.int32)
    return GLMEstimate.from_zeros(model.param_count, data.size)._replace(
        reason=Diagnosis(is_verified=is_regular).classify(),
        params=params,
        basis=dot(to_original, factor / problem.preconditioner.scales[:, None]) / jnp.sqrt(loss.normalizer),
        rank=jnp.int32(model.param_count) - padding_count,
        steps=step_count,
    )


def _fit_sample(problem: GLMProblem) -> tuple[Array, Array, Array]:
    """Return the estimate and the Hessian on a subsample, and how many steps may use that Hessian."""
    loss, scaling = problem.objective, problem.preconditioner
    second, fourth = loss.data.reduce_blocks(_sum_powers, loss.model, loss.design)
    is_rare = loss.model.repeat_for_params(~(second**2 > _MIN_EFFECTIVE_ROW_COUNT * fourth))
    # A huge damping holds the coefficient of a rare column at zero.
    problem = problem._replace(relative_damping=is_rare / get_precision().eps)
    start = jnp.where(is_rare, -scaling.origin * scaling.scales, 0)
    params = run_newton(problem, start, _SAMPLE_STEP_COUNT, len(start) / loss.data.row_count).params
    return params, problem.compute_step(params)[0].hessian, jnp.where(jnp.any(is_rare), 0, _FIRST_STEP_COUNT)


def _sum_powers(model: Model, design: Design, data: Data) -> tuple[Array, Array]:
    squares = model.prepend_constant(design.transform_rows(data.X)) ** 2
    return jnp.sum(squares, axis=0), jnp.sum(squares**2, axis=0)


def _minimize_with_frozen_hessians(
    problem: GLMProblem, start: Array, hessian: Array, first_step_count: Any
) -> tuple[_Checkpoint, Array]:
    """Take several steps with each Hessian, until the exact one shows no step. Also return the step count."""
    size, scales, tolerance = len(start), problem.preconditioner.scales, get_precision().step_tolerance

    def refresh_hessian(last: _FrozenLoop) -> _FrozenLoop:
        max_steps = jnp.where(
            last.hessian_count == 0, first_step_count, 1 + max(2, size // _PARAMS_PER_GRADIENT)
        )
        frozen = replace_loss(problem, frozen_hessian=last.hessian * jnp.outer(scales, scales))
        # The step after one of this squared decrement is several times shorter than the tolerance.
        solution = run_newton(frozen, last.params, max_steps, size * (2 * tolerance) ** 2)
        params = jnp.where(solution.converged | (solution.steps == 0), solution.params, solution.state.params)
        evaluation, step_count = evaluate_point(problem, params), last.step_count + solution.steps + 1
        checkpoint = _Checkpoint.from_evaluation(evaluation)
        return _FrozenLoop(
            params, evaluation.expansion.hessian, checkpoint, step_count, last.hessian_count + 1
        )

    def should_continue(last: _FrozenLoop) -> Array:
        return (last.checkpoint.step_length > tolerance) & (last.hessian_count < _MAX_HESSIAN_COUNT)

    first = _FrozenLoop(start, hessian, _Checkpoint.from_placeholders(start), jnp.int32(0), 0)
    last = lax.while_loop(should_continue, refresh_hessian, first)
    return last.checkpoint, last.step_count
