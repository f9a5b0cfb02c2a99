"""Hamiltonian Monte Carlo on the real coordinates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.sampling.chains.densities import TargetDensity, temper_log_density
from expfam_jax.sampling.chains.encoding import ChainState

_MAX_LEAPFROG_STEPS = 32
# The range of a trajectory's length, around the quarter period pi / 2 of a standard normal density.
_MIN_TRAJECTORY_LENGTH, _MAX_TRAJECTORY_LENGTH = 1.2, 2.2


class _PhasePoint(NamedTuple):
    position: Array
    momentum: Array
    log_density: Array
    gradient: Array
    """The gradient of `log_density` in the whitened coordinates."""


def update_coordinates(
    target: TargetDensity, state: ChainState, beta: Array, key: Array
) -> tuple[ChainState, Array]:
    """Run one trajectory for each chain. Also return the mean acceptance probability of those at beta = 1."""
    keys, (dimension, chain_count), reference = (
        jax.random.split(key, 3),
        state.coordinates.shape,
        target.reference,
    )
    jitter, uniforms = jax.random.uniform(keys[0], (2, chain_count), state.coordinates.dtype)
    # The curvature of the tempered density is the weighted sum of the target's and the reference's.
    step_sizes = target.step_size / jnp.sqrt(
        beta + (1 - beta) * target.step_size**2 * max(1, dimension / 4) ** 0.5
    )
    # A tenth of the step sizes are much shorter, so that a chain can leave a region of high curvature.
    step_sizes *= jnp.where(jitter < 0.1, (10 * jitter) ** 3, 0.5 + 0.7 * jitter)
    length = jax.random.uniform(keys[1], minval=_MIN_TRAJECTORY_LENGTH, maxval=_MAX_TRAJECTORY_LENGTH)
    step_count = jnp.minimum(jnp.ceil(length / target.step_size), _MAX_LEAPFROG_STEPS)

    def sum_log_densities(u: Array) -> tuple[Array, Array]:
        values = temper_log_density(beta, target.compute_log_density(state._replace(coordinates=u)))
        values += (1 - beta) * reference.compute_log_prob(u)
        return jnp.sum(values), values

    def build_point(position: Array, momentum: Array) -> _PhasePoint:
        gradient, log_density = jax.grad(sum_log_densities, has_aux=True)(position)
        gradient = dot(reference.factor.T, jnp.nan_to_num(gradient, posinf=0, neginf=0))
        return _PhasePoint(position, momentum, log_density, gradient)

    def take_leapfrog_step(_: Array, last: _PhasePoint) -> _PhasePoint:
        momentum = last.momentum + step_sizes / 2 * last.gradient
        point = build_point(last.position + step_sizes * dot(reference.factor, momentum), momentum)
        return point._replace(momentum=momentum + step_sizes / 2 * point.gradient)

    first = build_point(
        state.coordinates, jax.random.normal(keys[2], state.coordinates.shape, state.coordinates.dtype)
    )
    last = lax.fori_loop(0, step_count.astype(int), take_leapfrog_step, first)
    log_ratio = (
        last.log_density - first.log_density - jnp.sum(last.momentum**2 - first.momentum**2, axis=0) / 2
    )
    is_valid = jnp.isfinite(last.log_density) & ~jnp.isnan(log_ratio)
    acceptance = jnp.where(is_valid, jnp.exp(jnp.minimum(log_ratio, 0)), 0)
    state = state._replace(coordinates=jnp.where(uniforms < acceptance, last.position, state.coordinates))
    return state, jnp.mean(acceptance, where=beta == 1)
