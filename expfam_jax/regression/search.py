"""The minimum of a regression's loss: along a barrier's path if z is bounded, from many starts if needed."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import select_tree
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.regression.data import Data, sum_weighted
from expfam_jax.regression.objective import (
    MAX_CHEAP_PRODUCT_COUNT,
    GLMProblem,
    replace_loss,
    run_newton,
    subsample_rows,
)
from expfam_jax.regression.response import Response

_MAX_STEP_COUNT = 300
# Each level of the barrier is this multiple of the previous one. From its extrapolated start, a level after
# the first needs few steps, unless rounding error prevents convergence.
_LEVEL_RATIO, _MAX_LEVEL_STEP_COUNT = 0.05, 60
# The search ends after the first count of starts if they all reach one minimum, and after the second if not.
_START_COUNTS = 25, 97
# These counts apply instead where a Hessian is costly, or needs an integral for each row.
_COSTLY_START_COUNTS = 5, 17
# The distances of successive pairs of starts from the first, in standard deviations of the responses.
_START_RADII = 4.0, 1.0, 16.0, 2.0, 8.0
# A start is moved halfway to the first while its loss exceeds that one's by this many variances.
_MAX_START_LOSS, _MAX_HALVING_COUNT = 1e12, 30


class Minimum(NamedTuple):
    """The result of one descent, in the standardized params."""

    params: Array
    value: Array
    step_count: Array
    converged: Array
    level: Array
    """The last level of the barrier at which Newton's method converged."""
    previous_params: Array
    """The minimum at the level before that."""


def find_minimum(problem: GLMProblem, is_valid: Array) -> Minimum:
    """Minimize `problem`. If the data are not valid, take no step."""
    model, data = problem.objective.model, problem.objective.data
    max_step_count = jnp.where(is_valid, _MAX_STEP_COUNT, 0)
    if model.response.is_convex:
        return _find_local_minimum(problem, jnp.zeros_like(problem.preconditioner.origin), max_step_count)
    # An iteration that only refines a negative binomial's size stays near the previous minimum.
    needs_search = is_valid & ~jnp.all(jnp.isfinite(data.init)) if model.estimates_size else is_valid
    sample = subsample_rows(model, data.traceable_sample)
    if sample.row_count == data.row_count:
        return _search_random_starts(problem, needs_search, max_step_count)[0]
    sample = sample._replace(freq_weights=sample.freq_weights * (data.n / sample.n))
    with jax.disable_jit(False):  # jit is off for streamed rows.
        candidate, index = _search_random_starts(
            replace_loss(problem, data=sample), needs_search, max_step_count
        )
    starts, count = jnp.stack([jnp.zeros_like(candidate.params), candidate.params]), 1 + (index > 0)
    return _search_starts(problem, starts, (count, count), jnp.inf, max_step_count)[0]


def set_barrier_level(problem: GLMProblem, level: Array) -> GLMProblem:
    """Return `problem` with its barrier, if it has one, at `level`."""
    barrier = problem.objective.barrier
    return problem if barrier is None else replace_loss(problem, barrier=barrier._replace(level=level))


def _minimize_at_level(
    problem: GLMProblem, start: Array, max_step_count: Array, decrement_tolerance: Array | float
) -> Minimum:
    solution = run_newton(problem, start, max_step_count, decrement_tolerance)
    params = jnp.where(solution.converged, solution.params, solution.state.params)
    value = jnp.where(solution.converged, solution.value, solution.state.value)
    return Minimum(params, value, solution.steps, solution.converged, jnp.ones_like(value), params)


def _find_local_minimum(problem: GLMProblem, start: Array, max_step_count: Array) -> Minimum:
    """Descend from `start`. With a barrier, return the limit of the minima as its level falls."""
    eps, barrier = get_precision().eps, problem.objective.barrier
    if barrier is None:
        return _minimize_at_level(problem, start, max_step_count, eps**0.7)
    # At the last level, the slack of an active constraint is still well above the rounding error of z.
    level_count = round(0.75 * math.log(eps) / math.log(_LEVEL_RATIO))
    is_bounded = jnp.isfinite(barrier.constraints.lower) | jnp.isfinite(barrier.constraints.upper)

    def lower_level(state: tuple[Array, Array, Minimum]) -> tuple[Array, Array, Minimum]:
        index, _, last = state
        level = last.level * jnp.where(is_bounded, _LEVEL_RATIO, _LEVEL_RATIO**level_count)
        extrapolation = jnp.where(index > 1, _LEVEL_RATIO, 0) * (last.params - last.previous_params)
        # A step that gains much less than one row's barrier weight cannot cross a bound.
        tolerance = jnp.minimum(level * barrier.scale / problem.objective.normalizer / 100, eps**0.75)
        step_limit = jnp.where(index == 0, max_step_count, _MAX_LEVEL_STEP_COUNT)
        current = _minimize_at_level(
            set_barrier_level(problem, level), last.params + extrapolation, step_limit, tolerance
        )
        step_count = last.step_count + current.step_count
        current = current._replace(level=level, previous_params=last.params)
        keeps_last = ~current.converged & (last.level < eps**0.4)  # That level was accurate enough.
        best = select_tree(keeps_last, last, current)
        return index + 1, current.converged, best._replace(step_count=step_count)

    one = jnp.ones((), start.dtype)
    first = jnp.int32(0), jnp.array(True), Minimum(start, one, jnp.int32(0), jnp.array(False), one, start)
    should_continue = lambda state: state[1] & (state[0] < jnp.where(is_bounded, level_count, 1))
    return lax.while_loop(should_continue, lower_level, first)[2]


@cached_jit
def _search_random_starts(
    problem: GLMProblem, needs_search: Array, max_step_count: Array
) -> tuple[Minimum, Array]:
    """Call `_search_starts` on the origin, and on fixed pairs of opposite points around it."""
    model, data = problem.objective.model, problem.objective.data
    response, size = model.response, model.param_count
    is_costly = response.needs_integration or data.row_count * size**2 > MAX_CHEAP_PRODUCT_COUNT
    counts = _COSTLY_START_COUNTS if is_costly else _START_COUNTS
    directions = np.random.default_rng(0).normal(size=(counts[1] // 2, 1, size)) / size**0.5
    pairs = directions * np.resize(_START_RADII, len(directions))[:, None, None] * [[1], [-1]]
    starts = get_precision().to_array(np.pad(pairs.reshape(-1, size), ((1, 0), (0, 0))))
    limits = jnp.where(needs_search, counts[0], 1), jnp.where(needs_search, counts[1], 1)
    if response.needs_integration:
        # A distant start would take many integrals, and shrinking it would compile the integrator again.
        return _search_starts(problem, starts / 4, limits, None, max_step_count)
    total = data.reduce_blocks(_sum_squared_deviations, response, response.compute_pooled_predictor(data))
    variance = jnp.fmax(total / problem.objective.normalizer, 1)
    starts, max_increase = jnp.sqrt(variance) * starts, _MAX_START_LOSS * variance
    return _search_starts(problem, starts, limits, max_increase, max_step_count)


def _sum_squared_deviations(response: Response, pooled_z: Array, data: Data) -> Array:
    """Sum the squared distances of each row's guessed z from `pooled_z`, in the Fisher metric."""
    z = response.guess_predictors(data)
    information = response.approximate_derivatives(z, data).expected[0, 0]
    return sum_weighted(data.weights, information * (z[0] - pooled_z[0]) ** 2)


class _SearchState(NamedTuple):
    start_index: Array
    best: Minimum
    best_index: Array
    has_several_minima: Array


def _search_starts(
    problem: GLMProblem,
    starts: Array,
    counts: tuple[Array, Array],
    max_increase: Array | float | None,
    max_step_count: Array,
) -> tuple[Minimum, Array]:
    """Return the lowest minimum, and the index of the first start that reaches it.

    Args:
        problem: what to minimize.
        starts: the standardized params of each start, as a row. The first row is zero.
        counts: how many starts to try while all reach one minimum, and how many otherwise.
        max_increase: a start is halved until its loss is at most this much above the best minimum. With
            None, starts are used as they are.
        max_step_count: the limit for each start.
    """
    first_problem = set_barrier_level(problem, jnp.array(_LEVEL_RATIO, starts.dtype))

    def shrink_start(start: Array, max_value: Array) -> Array:
        def halve_factor(state: tuple[Array, Array]) -> tuple[Array, Array]:
            is_usable = first_problem.compute_value(start * state[0]) < max_value
            return jnp.where(is_usable, state[0], state[0] / 2), is_usable

        should_continue = lambda state: ~state[1] & (state[0] > 0.5**_MAX_HALVING_COUNT)
        first = jnp.ones((), start.dtype), jnp.all(start == 0)
        return start * lax.while_loop(should_continue, halve_factor, first)[0]

    def try_start(last: _SearchState) -> _SearchState:
        start, best, is_first = starts[last.start_index], last.best, last.start_index == 0
        start = start if max_increase is None else shrink_start(start, best.value + max_increase)
        current = _find_local_minimum(problem, start, max_step_count)
        # For larger params, z is mostly rounding error, and the loss may be low by accident.
        is_reliable = is_first | (jnp.max(jnp.abs(current.params)) < get_precision().eps ** -0.6)
        current = current._replace(value=jnp.where(is_reliable, current.value, jnp.nan))
        tolerance = get_precision().eps ** 0.6 * (1 + jnp.abs(current.value))
        is_lower = current.value < best.value - tolerance
        is_equal = jnp.abs(current.value - best.value) <= tolerance
        is_better = is_first | is_lower | is_equal & current.converged & ~best.converged
        best = select_tree(is_better, current, best)._replace(step_count=best.step_count + current.step_count)
        return _SearchState(
            last.start_index + 1,
            best,
            jnp.where(is_better, last.start_index, last.best_index),
            last.has_several_minima | ~is_first & ~is_equal & jnp.isfinite(current.value),
        )

    zero, infinity, false = jnp.int32(0), jnp.full((), jnp.inf, starts.dtype), jnp.array(False)
    first = _SearchState(zero, Minimum(starts[0], infinity, zero, false, infinity, starts[0]), zero, false)
    should_continue = lambda last: last.start_index < jnp.where(last.has_several_minima, counts[1], counts[0])
    last = lax.while_loop(should_continue, try_start, first)
    return last.best, last.best_index
