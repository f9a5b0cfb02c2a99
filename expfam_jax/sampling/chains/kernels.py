"""Compiled runs of a few sweeps: at fixed temperatures with replica exchange, or during annealing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.sampling.chains.densities import TargetDensity
from expfam_jax.sampling.chains.encoding import ChainState
from expfam_jax.sampling.chains.gibbs import build_pairwise_sweep, update_sites
from expfam_jax.sampling.chains.hamiltonian import update_coordinates

SWEEPS_PER_CALL = 16
"""The sweeps in one compiled call: enough to amortize its overhead, and few enough to allow an interrupt."""

_TARGET_ACCEPTANCE = 0.75
_MIN_STEP_SIZE, _MAX_STEP_SIZE = 1e-12, 1.2


def clip_step_size(step_size: Array) -> Array:
    """Keep `step_size` positive, and within the stability limit of the leapfrog integrator."""
    return jnp.clip(step_size, _MIN_STEP_SIZE, _MAX_STEP_SIZE)


@cached_jit
def run_sweeps(
    target: TargetDensity, state: ChainState, ladder: Array, key: Array, is_tuning: Any
) -> tuple[ChainState, Array, ChainState]:
    """Update chains that are in equal blocks at the inverse temperatures `ladder`, which start at 1.

    Returns:
        The last state; the step size, which adapts only if `is_tuning`; and the states of the first block
        after each sweep, concatenated along the axis of the chains.
    """
    sweep, chain_count = _build_sweep(target), state.coordinates.shape[1] // len(ladder)

    def take_step(
        carry: tuple[ChainState, Array], inputs: Any
    ) -> tuple[tuple[ChainState, Array], ChainState]:
        (state, step_size), (keys, parity) = carry, inputs
        state, acceptance = sweep(state, step_size, jnp.repeat(ladder, chain_count), keys[0])
        state = _exchange_replicas(target, state, ladder, parity, keys[1]) if len(ladder) > 1 else state
        adapted_step_size = clip_step_size(step_size * jnp.exp(acceptance - _TARGET_ACCEPTANCE))
        step_size = jnp.where(is_tuning, adapted_step_size, step_size)
        return (state, step_size), jax.tree.map(lambda rows: rows[:, :chain_count], state)

    inputs = jax.random.split(key, (SWEEPS_PER_CALL, 2)), np.arange(SWEEPS_PER_CALL) % 2
    (state, step_size), history = lax.scan(take_step, (state, target.step_size), inputs)
    concatenate_sweeps = lambda rows: rows.swapaxes(0, 1).reshape(
        rows.shape[1], SWEEPS_PER_CALL * chain_count
    )
    return state, step_size, jax.tree.map(concatenate_sweeps, history)


@cached_jit
def run_annealing_sweeps(
    target: TargetDensity, state: ChainState, betas: Array, key: Array
) -> tuple[ChainState, Array, Array]:
    """Run one sweep at each of `betas[1:]`.

    Returns:
        The last state and, from before each sweep, log(target / reference) and log h + eta · phi.
    """
    sweep = _build_sweep(target)

    def take_step(state: ChainState, inputs: Any) -> tuple[ChainState, Any]:
        (beta, key), log_density = inputs, target.compute_log_density(state)
        next_state, _ = sweep(state, target.step_size, jnp.full_like(log_density, beta), key)
        log_ratio = log_density - target.compute_log_reference(state)
        return next_state, (log_ratio, log_density - target.encoding.decode_state(state)[1])

    inputs: Any = betas[1:], jax.random.split(key, len(betas) - 1)
    state, outputs = lax.scan(take_step, state, inputs)
    return state, outputs[0], outputs[1]


def _build_sweep(
    target: TargetDensity,
) -> Callable[[ChainState, Array, Array, Array], tuple[ChainState, Array]]:
    """Return the function `(state, step_size, beta, key) -> (state, acceptance)`.

    Without real coordinates the acceptance rate has no use, and `step_size` is returned as a placeholder.
    """
    pairwise_sweep = target.graph and build_pairwise_sweep(
        target.integrand.structure, target.graph, target.eta
    )

    def run_sweep(state: ChainState, step_size: Array, beta: Array, key: Array) -> tuple[ChainState, Array]:
        if pairwise_sweep:
            return state._replace(site_states=pairwise_sweep(state.site_states, beta, key)), step_size
        keys = jax.random.split(key)
        state = update_sites(target, state, beta, keys[0]) if len(state.site_states) else state
        if not len(state.coordinates):
            return state, step_size
        return update_coordinates(target._replace(step_size=step_size), state, beta, keys[1])

    return run_sweep


def _exchange_replicas(
    target: TargetDensity, state: ChainState, ladder: Array, parity: Array, key: Array
) -> ChainState:
    """Propose swaps between adjacent temperatures. Alternating `parity` keeps a state moving one way."""
    log_ratios, levels = target.compute_log_ratio(state).reshape(len(ladder), -1), jnp.arange(len(ladder))
    chain_count = log_ratios.shape[1]
    partners = jnp.clip(levels + jnp.where(levels % 2 == parity, 1, -1), 0, len(ladder) - 1)
    uniforms = jax.random.uniform(key, log_ratios.shape, log_ratios.dtype)[jnp.minimum(levels, partners)]
    is_accepted = jnp.log(uniforms) < (ladder - ladder[partners])[:, None] * (
        log_ratios[partners] - log_ratios
    )
    indices = jnp.where(is_accepted, partners[:, None], levels[:, None]) * chain_count + np.arange(
        chain_count
    )
    return jax.tree.map(lambda rows: rows[:, indices.reshape(-1)], state)
