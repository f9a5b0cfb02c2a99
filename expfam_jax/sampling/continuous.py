"""Samplers of the gamma distribution, and of the distributions that are derived from it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.sampling.rejection import draw_by_rejection, draw_normal, draw_uniform
from expfam_jax.solvers.roots import attach_root_derivatives
from expfam_jax.special.elementary import compute_poisson_divergence
from expfam_jax.special.incomplete import compute_gamma_tails


def get_min_draw() -> float:
    """Return the value that replaces an underflowed draw, with a margin that keeps logarithms finite."""
    return 16 * get_precision().tiny


def draw_log_gamma(key: Array, shape: tuple[int, ...], a: Any) -> Array:
    """Draw the logarithms of Gamma(a, 1) variates, which are finite even where the variates underflow."""
    draws, log_factors = _draw_gamma_factors(key, shape, a)
    return jnp.log(draws) + log_factors


def draw_gamma(key: Array, shape: tuple[int, ...], a: Any) -> Array:
    """Draw Gamma(a, 1) variates, which are differentiable in `a`."""
    draws, log_factors = _draw_gamma_factors(key, shape, a)
    return draws * jnp.exp(log_factors)


def _draw_gamma_factors(key: Array, shape: tuple[int, ...], a: Any) -> tuple[Array, Array]:
    """Return Gamma(a, 1) variates and 0 or, where `a < 1`, Gamma(a + 1, 1) variates and log(uniform) / a."""
    key, uniform_key = jax.random.split(key)
    boosted_a = jnp.where(a < 1, a + 1, a)
    draws = draw_by_rejection(_propose_gamma, key, shape, boosted_a)
    draws = attach_root_derivatives(
        draws, jnp.vectorize(lambda x, a: compute_gamma_tails(a, x)[0]), boosted_a
    )
    log_uniforms = jax.lax.cond(
        jnp.any(a < 1), lambda: jnp.log(draw_uniform(uniform_key, shape)), lambda: jnp.zeros_like(draws)
    )
    return draws, jnp.where(a < 1, log_uniforms / a, 0)


def _propose_gamma(key: Array, shape: tuple[int, ...], a: Array) -> tuple[Array, Array]:
    """Propose Gamma(a, 1) variates for `a >= 1`, by the method of Marsaglia and Tsang (2000)."""
    keys, d = jax.random.split(key), a - 1 / 3
    z = draw_normal(keys[0], shape)
    step = z / jnp.sqrt(9 * d)
    cube_minus_one = step * (3 + step * (3 + step))
    divergence = d * compute_poisson_divergence(1.0, cube_minus_one, 3 * jnp.log1p(step))
    return d * (1 + step) ** 3, (step <= -1) | (jnp.log(draw_uniform(keys[1], shape)) > z**2 / 2 - divergence)


def draw_dirichlet(key: Array, shape: tuple[int, ...], alpha: Array) -> Array:
    """Draw Dirichlet proportions along a last axis after `shape`. None is 0, so that its log is finite."""
    log_draws = draw_log_gamma(key, shape + alpha.shape[-1:], alpha)
    return jnp.maximum(jax.nn.softmax(log_draws), get_min_draw())


def draw_bartlett_factor(key: Array, shape: tuple[int, ...], dim: int, df: Array) -> Array:
    """Draw lower triangular matrices B for which `B @ B.T` is Wishart, with the identity as its scale."""
    keys, dtype = jax.random.split(key), get_precision().dtype
    chi_squares = 2 * draw_gamma(keys[0], (*shape, dim), (df[..., None] - jnp.arange(dim, dtype=dtype)) / 2)
    diagonal = jnp.sqrt(jnp.maximum(chi_squares, get_precision().tiny))
    return jnp.tril(draw_normal(keys[1], (*shape, dim, dim)), -1) + diagonal[..., None] * jnp.eye(
        dim, dtype=dtype
    )


def draw_polar_angle(key: Array, shape: tuple[int, ...], dim: int, kappa: Array) -> Array:
    """Draw the angles between von Mises-Fisher variates and their mean direction (Wood, 1994)."""
    df = dim - 1

    def propose_squared_tangent(key: Array, shape: tuple[int, ...], kappa: Array) -> tuple[Array, Array]:
        """Propose tan(angle / 2)^2. The test uses the versine, 1 - cos(angle), which does not cancel."""
        keys, b = jax.random.split(key), df / (2 * kappa + jnp.hypot(2 * kappa, df))
        squared_tangent = b * _draw_beta_odds(keys[0], shape, df / 2)
        versine, reference = 2 / (1 + 1 / squared_tangent), 2 * b / (1 + b)
        log_acceptance = kappa * (reference - versine) + df * jnp.log(
            (reference + versine - reference * versine) / (reference * (2 - reference))
        )
        return squared_tangent, jnp.log(draw_uniform(keys[1], shape)) > log_acceptance

    return 2 * jnp.arctan(jnp.sqrt(draw_by_rejection(propose_squared_tangent, key, shape, kappa)))


def _draw_beta_odds(key: Array, shape: tuple[int, ...], a: float) -> Array:
    """Draw z / (1 - z), where z is Beta(a, a)."""
    if a == 1:
        return 1 / draw_uniform(key, shape) - 1
    if a == 0.5:
        return jnp.tan(jnp.pi / 2 * draw_uniform(key, shape)) ** 2
    pairs = draw_gamma(key, (2, *shape), jnp.full((), a))
    return pairs[0] / pairs[1]
