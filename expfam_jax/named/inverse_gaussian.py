"""The inverse Gaussian family."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.named.base import ParamDict, Params
from expfam_jax.named.closed import Closed
from expfam_jax.named.constraints import POSITIVE, POSITIVE_OR_INFINITE, Constraint
from expfam_jax.sampling.rejection import draw_normal, draw_uniform
from expfam_jax.solvers.roots import attach_root_derivatives
from expfam_jax.special.elementary import differentiate_scaled_erfc, scaled_erfc
from expfam_jax.special.gamma import LOG_TAU
from expfam_jax.special.tails import Tails
from expfam_jax.supports import Positive, Support


class InverseGaussian(Closed):
    """The inverse Gaussian family.

        p(x) = sqrt(shape / (2 pi x^3)) exp(-shape (x - mean)^2 / (2 mean^2 x)),    x > 0

    The statistics are (x, 1 / x), and eta is (-shape / (2 mean^2), -shape / 2). The parameters are `mean` and
    `shape`, which are positive, and the variance is mean^3 / shape. An infinite `mean` gives the Lévy
    distribution.

    Examples:
        >>> print(ef.named.InverseGaussian().from_params(mean=2.0, shape=4.0).variance())
        2.0
    """

    def _support(self) -> Support:
        return Positive()

    def _names(self) -> tuple[str, ...]:
        return "x", "1/x"

    def _log_base(self, x: Array) -> Array:
        return -1.5 * jnp.log(x)

    def _constraints(self) -> dict[str, Constraint]:
        return {"mean": POSITIVE_OR_INFINITE, "shape": POSITIVE}

    def _of_eta(self, eta: Array) -> ParamDict:
        return {"mean": jnp.where(eta[0] == 0, jnp.inf, jnp.sqrt(eta[1] / eta[0])), "shape": -2 * eta[1]}

    def _of_params(self, mean: Array, shape: Array) -> ParamDict:
        return {"eta": -jnp.stack([shape / mean**2, shape]) / 2}

    def _divergence(self, t: Array, centre: Array) -> Array:
        return _compute_relative_offset(t, centre) ** 2 / t

    def _phi(self, x: Array) -> Array:
        return jnp.stack([x, 1 / x])

    def _moments(self, centre: Array, spread: Array) -> Array:
        return jnp.stack([centre, 1 / centre + spread])

    def _located(self, moments: Array) -> tuple[Array, Array]:
        return moments[0], moments[1] - 1 / moments[0]

    def _expected(self, m: Params) -> tuple[Array, Array]:
        return m.mean, 1 / m.shape

    def _log_partition(self, m: Params) -> Array:
        return (LOG_TAU - jnp.log(m.shape)) / 2 - 2 * jnp.sqrt(0 - m.eta[0]) * jnp.sqrt(-m.eta[1])

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        return (jnp.log(m.shape) - LOG_TAU - m.shape * (self._divergence(centre, m.mean) + spread)) / 2

    def _log_density(self, m: Params, x: Array) -> Array:
        return jnp.where(x > 0, super()._log_density(m, jnp.where(x > 0, x, 1)), -jnp.inf)

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        return {"mean": centre, "shape": 1 / spread}

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        mean = m.mean * (1 + noise[0] * jnp.sqrt(m.mean / m.shape))
        return {"mean": mean, "shape": m.shape * (1 + math.sqrt(2) * noise[1])}

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return m.mean, m.mean**3 / m.shape

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        return _compute_tails(x, m.mean, m.shape)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        """Use Michael, Schucany and Haas (1976), with the smaller root in a form that does not cancel."""
        keys, (mean, scale) = jax.random.split(key), jax.lax.stop_gradient((m.mean, m.shape))
        scaled_square = draw_normal(keys[0], shape) ** 2 / (2 * scale)
        root = 1 / (1 / mean + scaled_square + jnp.sqrt(scaled_square * (scaled_square + 2 / mean)))
        draws = jnp.where(draw_uniform(keys[1], shape) * (1 + root / mean) <= 1, root, mean**2 / root)
        return attach_root_derivatives(draws, lambda *args: _compute_tails(*args).lower, m.mean, m.shape)


def _compute_relative_offset(x: Array, mean: Array) -> Array:
    """Return x / mean - 1, which is -1 for an infinite `mean`."""
    finite_mean = jnp.where(mean == jnp.inf, 1, mean)
    return jnp.where(mean == jnp.inf, -1, (x - finite_mean) / finite_mean)


def _compute_tails(x: Array, mean: Array, shape: Array) -> Tails:
    """Return the tails at `x` from the scaled complementary error function.

    A tail is exp(-z^2) (erfcx(|z|) ± erfcx(z + 2 h)) / 2, for h^2 = shape / 2x and z = h (x / mean - 1).
    """
    h = jnp.sqrt(shape / 2) / jnp.sqrt(x)
    z = h * _compute_relative_offset(x, mean)
    # Where the difference would cancel, it is the integral of erfcx' by the two-point Gauss-Legendre rule.
    is_narrow = h < get_precision().eps ** 0.2 * jnp.maximum(1, z)
    is_upper, offset = is_narrow | (z > 0), jnp.where(is_narrow, h / math.sqrt(3), h)
    nodes = jnp.where(is_narrow, z + h - offset, jnp.where(z > 0, z, -z)), z + h + offset
    first, second = map(scaled_erfc, nodes)
    derivatives = differentiate_scaled_erfc(nodes[0], first) + differentiate_scaled_erfc(nodes[1], second)
    factor = jnp.where(is_narrow, -derivatives, first + jnp.where(is_upper, -second, second)) / 2
    factor, width = jnp.maximum(factor, get_precision().tiny), jnp.where(is_narrow, h, 1)
    log_tail = jnp.log(factor) + jnp.log(width) - z**2
    return Tails.from_smaller(jnp.exp(-(z**2)) * factor * width, log_tail, is_upper)
