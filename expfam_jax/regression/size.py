"""A negative binomial regression whose size is estimated.

Where the means differ, the likelihood may have several maxima in the size, and the Poisson limit may be one
of them. So the coefficients and the size are fitted in turn from several sizes, and each new size comes from
a scan of its whole range.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import select_tree
from expfam_jax.core.status import Reason, Status, get_status, has_estimate, select_reason
from expfam_jax.named.negative_binomial import (
    Counts,
    compute_mean_loglik,
    estimate_log_size,
    find_stationary_size,
)
from expfam_jax.regression.constraints import compute_feasible_predictors
from expfam_jax.regression.data import Data
from expfam_jax.regression.estimate import GLMEstimate
from expfam_jax.regression.model import Model

_START_SIZES = math.inf, 5.0, 0.3
_MAX_ITERATION_COUNT = 200
# The scan is even in log size, from the first of these to the second times the largest mean.
_GRID_LENGTH, _MIN_GRID_SIZE, _MAX_GRID_RATIO = 20, 0.01, 30
# A relative change of the variance below this keeps a size in the neighborhood of one maximum.
_SMALL_CHANGE = 0.1


class _FittedCounts(NamedTuple):
    """The responses with their fitted means, which average as `Counts` do."""

    model: Model
    params: Array
    total_weight: Array
    data: Any

    def average(self, function: Callable[..., Array], *args: Any) -> Array:
        """Return the weighted mean of `function(y, mean, *args)`, over all the rows."""
        return self.data.reduce_blocks(_average_block, Partial(function), args, self._replace(data=None))

    def compute_logliks(self, sizes: Array) -> Array:
        """Return the mean log likelihood at each of `sizes`, in one pass over the rows."""
        return self.data.reduce_blocks(_compute_logliks, sizes, self._replace(data=None))

    def evaluate_block(self, data: Data) -> Counts:
        """Return the counts of one block of rows."""
        means = self.model.response.compute_means(
            compute_feasible_predictors(self.model, self.params, data), data
        )
        return Counts(data.y, means, data.weights / self.total_weight)


def _average_block(function: Callable[..., Array], args: Any, counts: _FittedCounts, data: Data) -> Array:
    return counts.evaluate_block(data).average(function, *args)


def _compute_logliks(sizes: Array, counts: _FittedCounts, data: Data) -> Array:
    return lax.map(Partial(compute_mean_loglik, counts.evaluate_block(data)), sizes)


def _find_largest_mean(counts: _FittedCounts, data: Data) -> Array:
    return jnp.max(jnp.where(data.weights == 0, 0, counts.evaluate_block(data).mean))


def _sum_weights(data: Data) -> Array:
    return jnp.sum(data.weights)


def _scan_sizes(counts: _FittedCounts, largest_mean: Array) -> Array:
    """Return a lower bound, a guess and an upper bound of the log size at the highest finite maximum.

    The guess is infinite if the likelihood rises all the way to the Poisson limit.
    """
    max_log_size = jnp.log(_MAX_GRID_RATIO * jnp.maximum(largest_mean, 1))
    grid = jnp.append(jnp.linspace(math.log(_MIN_GRID_SIZE), max_log_size, _GRID_LENGTH), jnp.inf)
    logliks = counts.compute_logliks(jnp.exp(grid))
    neighbors = jnp.pad(logliks, 1, constant_values=-jnp.inf)
    # The limit stands for a maximum beyond the grid, if the counts vary more than Poisson counts do.
    moment_estimate, mean_count = estimate_log_size(counts)
    guesses = grid.at[-1].set(jnp.maximum(moment_estimate, max_log_size))
    is_peak = (logliks > neighbors[:-2]) & (logliks >= neighbors[2:]) & (guesses < jnp.inf) & (mean_count > 0)
    index = jnp.argmax(jnp.where(is_peak, logliks, -jnp.inf))
    bounds = jnp.pad(grid, 1, constant_values=(-jnp.inf, jnp.inf))
    return jnp.stack([bounds[index], jnp.where(is_peak[index], guesses[index], jnp.inf), bounds[index + 2]])


class _Search(NamedTuple):
    """The best result of the starts so far."""

    best: GLMEstimate
    best_score: Array
    """The mean log likelihood of `best`, minus any penalty."""
    failure: Array
    """The reason code of the first fit that gave no estimate, or 0."""


class _Iteration(NamedTuple):
    """The state of the alternation from one start."""

    search: _Search
    iteration_count: Array
    size: Array
    init: Array
    """NaN unless the last iteration changed the size only a little."""
    needs_scan: Array
    is_finished: Array


def _update_size(counts: _FittedCounts, last: _Iteration, largest_mean: Array, is_fitted: Array) -> Array:
    """Return the size at the highest finite maximum if `last.needs_scan`, and else at the nearest one."""
    bracket = jnp.where(is_fitted, jnp.log(last.size), jnp.inf) + get_precision().to_array([-1, 0, 1])
    # Under vmap a loop is skipped when no element needs it, whereas `lax.cond` always runs both branches.
    # The body depends on its state, so that the compiler cannot move the scan out of the loop.
    _, (lower, guess, upper) = lax.while_loop(
        lambda state: state[0],
        lambda state: (~state[0], _scan_sizes(counts, jnp.where(state[0], largest_mean, 1))),
        (last.needs_scan & is_fitted, bracket),
    )
    return find_stationary_size(counts, guess, (lower, upper))


def _finish_iteration(counts: _FittedCounts, last: _Iteration, current: GLMEstimate) -> _Iteration:
    """Record `current`, the fit at `last.size`, and choose the next size."""
    model, data, search = counts.model, counts.data, last.search
    is_fitted = has_estimate(current.reason)
    largest_mean = data.reduce_blocks(_find_largest_mean, counts._replace(data=None), merge=jnp.maximum)
    size = _update_size(counts, last, largest_mean, is_fitted)
    compute_change = lambda other: jnp.abs(1 / size - 1 / other) / (1 / size + 1 / largest_mean)
    change = compute_change(last.size)
    converged = change <= get_precision().eps ** 0.7
    is_exhausted = is_fitted & ~converged & ((last.iteration_count >= _MAX_ITERATION_COUNT) | jnp.isnan(size))
    # The Poisson limit is the first fit of all, so it is always among the known maxima.
    is_known = (search.best.size < jnp.inf) & (compute_change(search.best.size) < _SMALL_CHANGE)
    is_finished = ~is_fitted | converged | is_exhausted | is_known | (size == jnp.inf)

    score = counts.compute_logliks(last.size[None])[0]
    if model.regularizer is not None:
        n = data.n
        score -= model.regularizer.compute_value(counts.params, n) * n / counts.total_weight
    is_candidate = is_fitted & (converged | is_exhausted | (last.size == jnp.inf))
    is_better = is_candidate & (score - 64 * get_precision().eps * (1 + jnp.abs(score)) > search.best_score)
    reason = jnp.where(is_exhausted, jnp.int32(Reason.MAX_STEPS_REACHED), current.reason)
    search = _Search(
        select_tree(is_better | (last.size == jnp.inf), current._replace(reason=reason), search.best),
        jnp.where(is_better, score, search.best_score),
        jnp.where(is_fitted | (search.failure != 0), search.failure, current.reason),
    )
    is_far = ~is_finished & ~(change < _SMALL_CHANGE)
    init, size = jnp.where(is_far, jnp.nan, current.params), jnp.where(is_finished, last.size, size)
    return _Iteration(search, last.iteration_count + 1, size, init, is_far, is_finished)


def fit_with_size(
    fit: Callable[[Model, Data], GLMEstimate], model: Model, data: Data, *, is_last_stage: bool
) -> GLMEstimate:
    """Maximize the likelihood in the coefficients and the size.

    Args:
        fit: fits the coefficients at `data.size`.
        model, data: one regression.
        is_last_stage: if False, the first fit that fails ends the search, with its reason code.
    """
    cleaned, dtype, zero = model.clean_data(data), get_precision().dtype, jnp.int32(0)
    total_weight, start_sizes = cleaned.reduce_blocks(_sum_weights), jnp.array(_START_SIZES, dtype)
    init = jnp.full(model.param_count, jnp.nan, dtype) if data.init is None else data.init

    def run_iteration(last: _Iteration) -> _Iteration:
        current = fit(model, data._replace(size=last.size, init=last.init))
        return _finish_iteration(_FittedCounts(model, current.params, total_weight, cleaned), last, current)

    def try_start(index: Array, search: _Search) -> _Search:
        is_invalid = get_status(search.failure) == Status.INVALID_DATA
        should_skip = is_invalid if is_last_stage else search.failure != 0
        first = _Iteration(
            search, zero, start_sizes[index], jnp.where(index == 0, init, jnp.nan), ~should_skip, should_skip
        )
        return lax.while_loop(lambda last: ~last.is_finished, run_iteration, first).search

    first = _Search(
        GLMEstimate.from_zeros(model.param_count, start_sizes[0]), jnp.array(-jnp.inf, dtype), zero
    )
    best, _, failure = lax.fori_loop(0, len(_START_SIZES), try_start, first)
    is_limit = best.size == jnp.inf
    reason = select_reason(
        # The limit is reported only if every finite size could be fitted.
        ((failure != 0) & (is_limit | (not is_last_stage)), failure),
        (is_limit & (best.status <= Status.REDUNDANT), Reason.POISSON_LIMIT),
        otherwise=best.reason,
    )
    return best.set_reason(reason)._replace(size=jnp.where(has_estimate(reason), best.size, jnp.nan))
