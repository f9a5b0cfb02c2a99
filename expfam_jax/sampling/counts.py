"""Samplers of counts. The draws are floats, and have no derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.sampling.rejection import draw_by_rejection, draw_uniform
from expfam_jax.special.elementary import compute_poisson_divergence, safe_log
from expfam_jax.special.gamma import factorial_excess

# Hörmann's envelope is valid from this mean on, and a smaller mean is sampled by inversion.
_MIN_REJECTION_MEAN = 10
# With such a mean, less than 1e-25 of the mass lies beyond this count.
_MAX_INVERSION_COUNT = 64
_UNROLLED_STEP_COUNT = 8


def draw_poisson(key: Array, shape: tuple[int, ...], rate: Array) -> Array:
    """Draw Poisson counts with mean `rate`."""
    return _draw_counts(key, shape, rate, None)


def draw_binomial(key: Array, shape: tuple[int, ...], trials: Any, p: Array, q: Array) -> Array:
    """Draw binomial counts with success probability `p`, where `q` is 1 - p to full precision."""
    minority_counts = _draw_counts(key, shape, trials * jnp.minimum(p, q), trials)
    return lax.stop_gradient(jnp.where(p <= q, minority_counts, trials - minority_counts))


def draw_multinomial(key: Array, shape: tuple[int, ...], trials: Any, probs: Array) -> Array:
    """Draw multinomial counts along a last axis after `shape`, as a sequence of conditional binomials."""
    probs = jnp.moveaxis(lax.stop_gradient(probs), -1, 0)
    tails = lax.cumsum(probs, reverse=True)
    scales = jnp.where(tails[:-1] > 0, tails[:-1], 1)

    def draw_category(remaining: Array, arguments: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        key, p, q = arguments
        count = draw_binomial(key, shape, remaining, p, q)
        return remaining - count, count

    arguments = jax.random.split(key, len(scales)), probs[:-1] / scales, tails[1:] / scales
    last_count, counts = lax.scan(draw_category, jnp.full(shape, trials, probs.dtype), arguments)
    return jnp.moveaxis(jnp.concatenate([counts, last_count[None]]), 0, -1)


def draw_zeta(key: Array, shape: tuple[int, ...], exponent: Array) -> Array:
    """Draw positive integers k with mass proportional to `k**-exponent` (Devroye, 1986)."""

    def propose_count(key: Array, shape: tuple[int, ...], power: Array) -> tuple[Array, Array]:
        u, v = draw_uniform(key, (2, *shape))
        k = jnp.floor(jnp.minimum(u ** (-1 / power), get_precision().huge ** 0.9))
        return k, v * k * jnp.expm1(-power * jnp.log1p(1 / k)) < jnp.expm1(-power * jnp.log(2))

    return draw_by_rejection(propose_count, key, shape, exponent - 1)


def _draw_counts(key: Array, shape: tuple[int, ...], mean: Array, trials: Any) -> Array:
    """Draw binomial counts with p at most 1/2, or Poisson counts if `trials` is None."""
    keys, (mean, trials) = jax.random.split(key), lax.stop_gradient((mean, trials))
    is_small, build_zeros = mean < _MIN_REJECTION_MEAN, lambda: jnp.zeros(shape, get_precision().dtype)
    parameters = [jnp.where(is_small, _MIN_REJECTION_MEAN, mean)]
    parameters += [] if trials is None else [jnp.where(is_small, 2.0 * _MIN_REJECTION_MEAN, trials)]
    draw_small = lambda: _draw_by_inversion(keys[0], shape, jnp.where(is_small, mean, 0), trials)
    draw_large = lambda: draw_by_rejection(_propose_count, keys[1], shape, *parameters)
    small_draws = lax.cond(jnp.any(is_small), draw_small, build_zeros)
    large_draws = lax.cond(jnp.all(is_small), build_zeros, draw_large)
    return jnp.where(is_small, small_draws, large_draws)


def _draw_by_inversion(key: Array, shape: tuple[int, ...], mean: Array, trials: Any) -> Array:
    """Accumulate the masses from 0 until their sum exceeds a uniform variate."""
    if trials is None:
        zero_mass, compute_factor = jnp.exp(-mean), lambda k: mean
    else:
        p = mean / jnp.maximum(trials, 1)
        zero_mass, compute_factor = jnp.exp(trials * jnp.log1p(-p)), lambda k: (trials - k) * (p / (1 - p))
    u = draw_uniform(key, shape)

    def add_masses(state: Any) -> Any:
        k, mass, total, count = state
        for _ in range(_UNROLLED_STEP_COUNT):
            # Rounding can keep the total below u, so the count also stops at a negligible upper-tail mass.
            count += (u > total) & (mass > get_precision().eps ** 1.2 * (k > mean))
            mass *= compute_factor(k) / (k + 1)
            total, k = total + mass, k + 1
        return k, mass, total, count

    should_continue = lambda state: (state[0] < _MAX_INVERSION_COUNT) & jnp.any(state[3] == state[0])
    initial = jnp.zeros((), u.dtype), zero_mass, zero_mass, jnp.zeros_like(u)
    count = lax.while_loop(should_continue, add_masses, initial)[3]
    return count if trials is None else jnp.minimum(count, trials)


def _propose_count(
    key: Array, shape: tuple[int, ...], mean: Array, trials: Any = None
) -> tuple[Array, Array]:
    """Propose counts by Hörmann's transformed rejection (1993), and test them against the exact masses."""

    def compute_negative_log_mass(k: Array) -> Any:
        terms = [(k, mean - k, mean)] + ([] if trials is None else [(trials - k, k - mean, trials - mean)])
        return sum(
            compute_poisson_divergence(count, difference, jnp.log(expected) - safe_log(count))
            + factorial_excess(count)
            for count, difference, expected in terms
        )

    p = 0 if trials is None else mean / trials
    std = jnp.sqrt(mean * (1 - p))
    b = 1.15 + 2.53 * std
    a = -0.0873 + 0.0248 * b + 0.01 * p
    u, v = draw_uniform(key, (2, *shape))
    tail = jnp.minimum(u, 1 - u)
    k = jnp.floor((2 * a / tail + b) * (u - 0.5) + mean + 0.5)
    log_threshold = jnp.log(v * (2.83 + 5.1 / b) * std / (a / tail**2 + b))
    is_outside = (k < 0) if trials is None else (k < 0) | (k > trials)
    log_ratio = compute_negative_log_mass(jnp.floor(mean + p)) - compute_negative_log_mass(k)
    return k, is_outside | (log_threshold > log_ratio)
