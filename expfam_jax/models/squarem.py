"""The EM loop, accelerated by SQUAREM (Varadhan and Roland, 2008).

A cycle is three EM steps: a plain one, one from an extrapolation of the last two, and a stabilizing one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.execution.devices import get_block_size
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.progress import Progress
from expfam_jax.models.em import EMModel, Iterate
from expfam_jax.models.expectation import StatisticsCache

_STEPS_PER_CYCLE = 3
# The initial bound on the extrapolation's step length, and the factor by which the bound grows or shrinks.
_STEP_LENGTH_FACTOR = 4
# With too many components, the likelihood has a ridge on which EM is very slow. A run has converged if this
# many cycles raise the total log likelihood by no more than this.
_RIDGE_CYCLE_COUNT, _MAX_RIDGE_INCREASE = 40, 0.05
# The number of multiplications in the E-steps of one compiled call, which bounds the time between progress
# updates and the latency of an interrupt.
_PRODUCTS_PER_CALL = 2**30


class Run(NamedTuple):
    """The last iterate of EM on the host, for each data set and start."""

    iterate: Iterate
    converged: np.ndarray
    steps: np.ndarray


class _Settings(NamedTuple):
    """The stopping rule, and the units of the sums in which the length of a step is measured."""

    tolerance: np.ndarray
    max_steps: int
    scales: np.ndarray


class _State(NamedTuple):
    """The loop state between two EM steps."""

    phase: Any
    """The kind of the next step: 0 for the first, and then 1, 2 and 3 in each cycle."""
    sums: Any
    """The input of the next step."""
    init: Any
    """The eta from which the next M-step starts."""
    iterate: Iterate
    """The result of the last complete cycle."""
    plain_iterate: Iterate
    """The result of this cycle's plain step."""
    proposed_length: Any
    max_length: Any
    is_extrapolated: Any
    """True if the step from this cycle's extrapolation has a finite objective."""
    objectives: Any
    """The objectives after the last `_RIDGE_CYCLE_COUNT` cycles."""
    converged: Any
    steps: Any
    should_continue: Any


def run_squarem(
    model: EMModel,
    cache: StatisticsCache,
    sums: np.ndarray,
    tolerance: Any,
    max_steps: int,
    progress: Progress,
) -> Run:
    """Run EM from `sums` until a cycle raises the mean log likelihood by no more than `tolerance`."""
    tolerance = np.broadcast_to(tolerance, (len(sums), 1)).astype(sums.dtype)
    settings, state = _Settings(tolerance, max_steps, model.get_scales(cache, sums)), _init_state(cache, sums)
    products_per_step = sums[0].size * cache.weights.size
    steps_per_call = int(np.clip(get_block_size(_PRODUCTS_PER_CALL) // products_per_step, 1, 2**20))
    while np.asarray(state.should_continue).any():
        if model.is_traceable:
            step_count, state = _run_compiled_loop(model, cache, settings, steps_per_call, state)
        else:  # Outside a trace, the M-step compiles only the stages that it needs.
            iterate = model.update(cache, state.sums, state.init if state.phase else None)
            step_count, state = 1, _update_state(cache, settings, state, iterate)
        progress.advance(int(step_count))
    return Run(*jax.device_get((state.iterate, state.converged, state.steps)))


def _init_state(cache: StatisticsCache, sums: np.ndarray) -> _State:
    run_shape, eta = sums.shape[:2], np.zeros(sums.shape[:-1] + cache.mean.shape[1:], sums.dtype)
    placeholder = Iterate(sums, eta, sums[..., 0], sums[..., 0, 0], sums[..., 0, 0], sums)
    length, false = np.full(run_shape, _STEP_LENGTH_FACTOR, sums.dtype), np.zeros(run_shape, bool)
    return _State(
        phase=np.int32(0),
        sums=sums,
        init=eta,
        iterate=placeholder,
        plain_iterate=placeholder,
        proposed_length=length,
        max_length=length,
        is_extrapolated=false,
        objectives=np.full((_RIDGE_CYCLE_COUNT, *run_shape), -np.inf, sums.dtype),
        converged=false,
        steps=np.ones(run_shape, np.int32),
        should_continue=~false,
    )


@cached_jit
def _run_compiled_loop(
    model: EMModel, cache: StatisticsCache, settings: _Settings, max_step_count: Array, state: _State
) -> tuple[Any, _State]:
    """Take up to `max_step_count` steps, and return their number and the new state."""

    def take_step(carry: tuple[Any, _State]) -> tuple[Any, _State]:
        step_count, state = carry
        return step_count + 1, _update_state(cache, settings, state, model.update(cache, state.sums, None))

    should_continue = lambda carry: (carry[0] < max_step_count) & jnp.any(carry[1].should_continue)
    return lax.while_loop(should_continue, take_step, (0, state))


@cached_jit
def _update_state(cache: StatisticsCache, settings: _Settings, state: _State, iterate: Iterate) -> _State:
    """Record the `iterate` that `state.sums` gave, and choose the sums of the next step."""
    handlers = [_start_cycle, _extrapolate_sums, _check_extrapolation, _finish_cycle]
    state = lax.switch(state.phase, handlers, cache, settings, state, iterate)
    should_continue = ~state.converged & jnp.isfinite(state.iterate.objective)
    should_continue &= state.steps < settings.max_steps
    return state._replace(
        phase=state.phase % _STEPS_PER_CYCLE + 1,
        sums=jnp.where(should_continue[..., None, None], state.sums, jnp.nan),
        init=jnp.nan_to_num(state.init, posinf=0, neginf=0),
        should_continue=should_continue,
    )


def _start_cycle(cache: StatisticsCache, settings: _Settings, state: _State, iterate: Iterate) -> _State:
    objectives = jnp.append(state.objectives[1:], iterate.objective[None], axis=0)
    return state._replace(iterate=iterate, sums=iterate.sums, init=iterate.eta, objectives=objectives)


def _extrapolate_sums(cache: StatisticsCache, settings: _Settings, state: _State, plain: Iterate) -> _State:
    origin, middle, scales = state.iterate.input_sums, state.iterate.sums, settings.scales[:, None, None]
    first_difference, second_difference = middle - origin, plain.sums - 2 * middle + origin
    compute_norm = lambda difference: jnp.sqrt(jnp.sum((difference / scales) ** 2, axis=(2, 3)))
    proposed_length = compute_norm(first_difference) / compute_norm(second_difference)
    state = state._replace(plain_iterate=plain, init=plain.eta, proposed_length=proposed_length)
    length = _clip_step_length(state)[..., None, None]
    return state._replace(sums=origin + 2 * length * first_difference + length**2 * second_difference)


def _clip_step_length(state: _State) -> Array:
    return jnp.clip(jnp.nan_to_num(state.proposed_length, nan=1), 1, state.max_length)


def _check_extrapolation(
    cache: StatisticsCache, settings: _Settings, state: _State, extrapolated: Iterate
) -> _State:
    is_extrapolated = jnp.isfinite(extrapolated.objective)
    iterate = extrapolated.select_runs(is_extrapolated, state.plain_iterate)
    return state._replace(is_extrapolated=is_extrapolated, sums=iterate.sums, init=iterate.eta)


def _finish_cycle(cache: StatisticsCache, settings: _Settings, state: _State, stabilized: Iterate) -> _State:
    plain, is_active, length = state.plain_iterate, state.should_continue, _clip_step_length(state)
    # An extrapolation is rejected if even its stabilizing step ends below the plain step.
    is_accepted = (stabilized.objective >= plain.objective) | ~state.is_extrapolated
    is_accelerated = state.is_extrapolated & is_accepted
    iterate = stabilized.select_runs(is_accepted & jnp.isfinite(plain.objective), plain)
    iterate = iterate.select_runs(is_active, state.iterate)
    increase = jnp.where(is_accelerated | (length <= 1), iterate.objective - state.iterate.objective, jnp.inf)
    is_on_ridge = iterate.objective <= state.objectives[0] + _MAX_RIDGE_INCREASE / cache.n[:, None]
    converged = jnp.isfinite(iterate.objective) & ((jnp.abs(increase) <= settings.tolerance) | is_on_ridge)
    is_clipped = state.proposed_length >= state.max_length
    raised_length = jnp.where(is_clipped, _STEP_LENGTH_FACTOR * state.max_length, state.max_length)
    return _start_cycle(cache, settings, state, iterate)._replace(
        max_length=jnp.where(is_accelerated, raised_length, jnp.maximum(length / _STEP_LENGTH_FACTOR, 1)),
        converged=state.converged | is_active & converged,
        steps=state.steps + _STEPS_PER_CYCLE * is_active.astype(jnp.int32),
    )
