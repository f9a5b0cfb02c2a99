"""The step and the loop that run every solver, and the test of convergence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from expfam_jax.core.linalg import combine_rows, reduce_rows
from expfam_jax.core.precision import get_precision
from expfam_jax.solvers.conjugate_gradient import Operator
from expfam_jax.solvers.newton import newton
from expfam_jax.solvers.objective import Expansion
from expfam_jax.solvers.problem import MAX_DENSE_SIZE, MinimizationProblem, add_damping


class Trace(NamedTuple):
    """Every point that was evaluated, padded with NaN."""

    params: Array
    value: Array
    decrement: Array


class Solution(NamedTuple):
    """The state of the loop, in the standardized parameters."""

    params: Array
    value: Array
    steps: Array
    converged: Array
    stopped: Array
    state: Any
    """The state of the optax transformation."""
    trace: Trace | None
    expansion: Any = None
    """The last expansion that was computed, if `keep_expansion` was set."""
    infinite_count: Any = None
    """With `keep_expansion`, how many of the values were `inf`."""


def minimize(
    problem: MinimizationProblem,
    solver: optax.GradientTransformation,
    start: Array,
    *,
    max_steps: Any,
    min_value: Any = -jnp.inf,
    decrement_tolerance: Any = None,
    gradient_noise: Array | None = None,
    project: Callable[[Array], Array] | None = None,
    statistics: Array | None = None,
    trace_length: int = 0,
    keep_expansion: bool = False,
) -> Solution:
    """Run `solver` until the Newton step is negligible, or is within the rounding error.

    That last step is then taken, whatever the solver, so that all solvers end equally near the minimum.

    Args:
        problem: what to minimize.
        solver: any optax transformation.
        start: the first standardized parameters.
        max_steps: the maximum number of evaluations.
        min_value: stop at the first point whose value is below this.
        decrement_tolerance: a step whose squared Newton decrement is at most this is the last.
        gradient_noise: the rounding error of each entry of the gradient.
        project: moves each proposed point to a better one nearby.
        statistics: the matrix that iterative scaling works on, if there is one.
        trace_length: how many points to record.
        keep_expansion: whether to return the last expansion, whose Hessian must then be a matrix.
    """

    def take_step(last: Solution) -> Solution:
        return advance_solution(
            solver,
            last,
            *problem.compute_step(last.params),
            compute_value=problem.compute_value,
            min_value=min_value,
            decrement_tolerance=decrement_tolerance,
            gradient_noise=gradient_noise,
            project=project,
            statistics=statistics,
        )

    first = init_solution(solver, start, trace_length, keep_expansion)
    return lax.while_loop(lambda last: ~last.stopped & (last.steps < max_steps), take_step, first)


def init_solution(
    solver: optax.GradientTransformation, start: Array, trace_length: int = 0, keep_expansion: bool = False
) -> Solution:
    """Return the state before the first step. The arguments are those of `minimize`."""
    nans = lambda *shape: jnp.full(shape, jnp.nan, start.dtype)
    size, false, zero = len(start), jnp.array(False), jnp.int32(0)
    trace = Trace(nans(trace_length, size), nans(trace_length), nans(trace_length)) if trace_length else None
    kept = (Expansion(nans(), nans(size), nans(size, size)), zero) if keep_expansion else ()
    return Solution(start, nans(), zero, false, false, solver.init(start), trace, *kept)


def advance_solution(
    solver: optax.GradientTransformation,
    last: Solution,
    expansion: Expansion,
    step: Array,
    *,
    compute_value: Callable[[Array], Array] | None = None,
    min_value: Any = -jnp.inf,
    decrement_tolerance: Any = None,
    gradient_noise: Array | None = None,
    value_noise: Array | None = None,
    project: Callable[[Array], Array] | None = None,
    statistics: Array | None = None,
) -> Solution:
    """Take one step of `minimize`, for a caller that owns the loop and evaluates the objective itself.

    Args:
        solver, min_value, decrement_tolerance, gradient_noise, project, statistics: as in `minimize`.
        last: the state after the previous step, or from `init_solution`.
        expansion, step: the expansion and the Newton step at `last.params`.
        compute_value: the objective, for a solver with a line search.
        value_noise: the rounding error of the value due to cancellation, which `newton()` then tolerates.
    """
    value, decrement_squared = expansion.value, -combine_rows(expansion.gradient, step)
    converged = _has_converged(expansion, step, decrement_squared, gradient_noise, decrement_tolerance)
    if solver == newton():
        extra = {"value": value, "newton_step": step, "value_noise": value_noise}
        updates, state = newton().update(expansion.gradient, last.state, last.params, **extra)
    else:
        updates, state = _update_solver(solver, last, expansion, compute_value, statistics)
    is_below_min = value < min_value
    params = last.params + jnp.where(converged, step, jnp.where(is_below_min, 0, updates))
    is_finite = jnp.isfinite(reduce_rows(jnp.add, params) + jnp.where(last.steps, 0, value))
    stopped = converged | is_below_min | ~is_finite
    params = params if project is None else jnp.where(stopped, params, project(params))
    trace = last.trace and jax.tree.map(
        lambda rows, row: rows.at[last.steps].set(row),
        last.trace,
        Trace(last.params, value, jnp.sqrt(decrement_squared)),
    )
    kept = () if last.expansion is None else (expansion, last.infinite_count + (value == jnp.inf))
    value = jnp.where(converged, value - decrement_squared / 2, value)
    return Solution(params, value, last.steps + 1, converged, stopped, state, trace, *kept)


def _has_converged(
    expansion: Expansion, step: Array, decrement_squared: Array, noise: Array | None, tolerance: Any
) -> Array:
    sizes = jnp.maximum(jnp.abs(step), jnp.abs(expansion.gradient))
    rounding_error = 0 if noise is None else combine_rows(jnp.abs(step), noise)
    converged = reduce_rows(jnp.maximum, sizes) <= get_precision().step_tolerance
    converged |= (decrement_squared <= rounding_error) & jnp.isfinite(decrement_squared)
    if tolerance is not None:
        converged |= decrement_squared <= tolerance
    return converged & jnp.isfinite(expansion.value)  # a gradient may vanish outside the domain too


def _update_solver(
    solver: optax.GradientTransformation,
    last: Solution,
    expansion: Expansion,
    compute_value: Any,
    statistics: Array | None,
) -> tuple[Any, optax.OptState]:
    """Call `solver.update`, with the Hessian as a matrix if that is feasible."""
    (value, gradient, hessian), size = expansion, len(last.params)
    solver = optax.with_extra_args_support(solver)

    def value_fn(params: Array, hessian: Any = None, statistics: Any = None) -> Array:
        """Return the value. optax's line searches refuse extra arguments that this does not name."""
        return compute_value(params)

    def update(hessian: Any) -> tuple[Any, optax.OptState]:
        extra = {"value": value, "grad": gradient, "value_fn": value_fn, "statistics": statistics}
        return solver.update(gradient, last.state, last.params, hessian=hessian, **extra)

    if not isinstance(hessian, Operator):
        return update(hessian)
    if size <= MAX_DENSE_SIZE:
        matrix = lax.map(hessian.multiply, jnp.eye(size, dtype=last.params.dtype))
        return update(add_damping(matrix, 1 + jnp.diagonal(matrix)))
    try:
        return update(hessian)
    except (AttributeError, TypeError) as error:
        # An error that recurs with a matrix is the solver's own, and propagates from this trace.
        jax.eval_shape(update, jax.ShapeDtypeStruct((size, size), last.params.dtype))
        raise ValueError(
            f"solver uses hessian as a matrix, but this fit of {size:,} parameters is matrix-free and never "
            "forms it. Use ef.newton(), or a first-order solver such as optax.lbfgs()."
        ) from error
