"""Families in which x, or a function of x, has a univariate normal distribution."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from expfam_jax.derived import transform
from expfam_jax.family import Family
from expfam_jax.named.base import ParamDict, Params
from expfam_jax.named.closed import Closed
from expfam_jax.named.constraints import POSITIVE, REAL, Constraint
from expfam_jax.sampling.rejection import draw_normal
from expfam_jax.special.elementary import log1mexp, softplus
from expfam_jax.special.gamma import LOG_TAU
from expfam_jax.special.tails import Tails, compute_normal_tails
from expfam_jax.supports import Positive, Real, Support


class _TransformedNormal(Closed):
    """A family in which t(x) is normal, with mean `mu` and standard deviation `sigma`."""

    def _invert_linear(self, t: Array) -> Array:
        """Return the x for which t(x) equals `t`."""
        return t

    def _constraints(self) -> dict[str, Constraint]:
        return {"mu": REAL, "sigma": POSITIVE}

    def _of_eta(self, eta: Array) -> ParamDict:
        return {"mu": -eta[0] / (2 * eta[1]), "sigma": 1 / jnp.sqrt(-2 * eta[1])}

    def _of_params(self, mu: Array, sigma: Array) -> ParamDict:
        return {"eta": jnp.stack([mu, -0.5]) / sigma**2}

    def _divergence(self, t: Array, centre: Array) -> Array:
        return (t - centre) ** 2

    def _moments(self, centre: Array, spread: Array) -> Array:
        return jnp.stack([centre, centre**2 + spread])

    def _located(self, moments: Array) -> tuple[Array, Array]:
        return moments[0], moments[1] - moments[0] ** 2

    def _expected(self, m: Params) -> tuple[Array, Array]:
        return m.mu, m.sigma**2

    def _log_partition(self, m: Params) -> Array:
        return -(m.eta[0] ** 2) / (4 * m.eta[1]) + jnp.log(-math.pi / m.eta[1]) / 2

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        inverse_sigma = 1 / m.sigma
        return -(((centre - m.mu) * inverse_sigma) ** 2) / 2 - (
            (spread * inverse_sigma * inverse_sigma + LOG_TAU) / 2 + jnp.log(m.sigma)
        )

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        return {"mu": centre, "sigma": jnp.sqrt(spread)}

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        return {"mu": m.mu + m.sigma * noise[0], "sigma": m.sigma * (1 + noise[1] / math.sqrt(2))}

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        return compute_normal_tails((self._linear(x) - m.mu) / m.sigma)

    def _invert_tail(self, m: Params, q: Array, upper: bool | Array) -> Array:
        return self._invert_linear(m.mu + jnp.where(upper, -m.sigma, m.sigma) * ndtri(q))

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        return self._invert_linear(m.mu + m.sigma * draw_normal(key, shape))


class Normal(_TransformedNormal):
    """The normal family.

        p(x) = exp(-(x - mu)^2 / (2 sigma^2)) / (sigma sqrt(2 pi))

    The statistics are (x, x^2), and eta is (mu / sigma^2, -1 / (2 sigma^2)). The parameters are the mean `mu`
    and the standard deviation `sigma`.

    Examples:
        >>> result = ef.fit(ef.named.Normal(), [1e9 - 1, 1e9, 1e9 + 1])
        >>> print(f"{result.params['sigma']:.12f}")  # the square root of 2/3
        0.816496580928
    """

    def _support(self) -> Support:
        return Real()

    def _names(self) -> tuple[str, ...]:
        return "x", "x^2"

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return self._expected(m)


class LogNormal(_TransformedNormal):
    """The log-normal family.

        p(x) = exp(-(log x - mu)^2 / (2 sigma^2)) / (x sigma sqrt(2 pi)),    x > 0

    The statistics are (log x, (log x)^2), and eta is (mu / sigma^2, -1 / (2 sigma^2)). The parameters are the
    mean `mu` and the standard deviation `sigma` of log x.

    Examples:
        >>> print(f"{ef.named.LogNormal().from_params(mu=0.5, sigma=1.0).mean():.5f}")  # exp(1)
        2.71828
    """

    def _support(self) -> Support:
        return Positive()

    def _names(self) -> tuple[str, ...]:
        return "log x", "(log x)^2"

    def _linear(self, x: Array) -> Any:
        return jnp.log(x)

    def _invert_linear(self, t: Array) -> Array:
        return jnp.exp(t)

    def _log_base(self, x: Array) -> Array:
        return -jnp.log(x)

    def _log_density(self, m: Params, x: Array) -> Array:
        return jnp.where(x > 0, super()._log_density(m, jnp.where(x > 0, x, 1)), -jnp.inf)

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        mean = jnp.exp(m.mu + m.sigma**2 / 2)
        return mean, mean**2 * jnp.expm1(m.sigma**2)

    def _entropy(self, m: Params) -> Array:
        return super()._entropy(m) + m.mu


def SoftplusNormal() -> Family:
    """Return the family of x = log(1 + exp z), where z is normal.

        p(x) = exp(-(z - mu)^2 / (2 sigma^2)) / ((1 - exp(-x)) sigma sqrt(2 pi)),    x > 0

    The statistics are (z, z^2) for z = log(exp x - 1), and eta is (mu / sigma^2, -1 / (2 sigma^2)). The
    parameters are the mean `mu` and the standard deviation `sigma` of z.

    Returns:
        `Normal()` transformed by softplus.

    Examples:
        >>> print(ef.named.SoftplusNormal().from_params(mu=1.0, sigma=1.0).eta)
        [ 1.  -0.5]
    """
    return transform(Normal(), softplus, _invert_softplus, Positive())


def _invert_softplus(x: Array) -> Array:
    return x + log1mexp(-x)
