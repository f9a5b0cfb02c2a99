"""The Poisson and geometric families."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from expfam_jax.named.base import ParamDict, Params
from expfam_jax.named.closed import Closed
from expfam_jax.named.constraints import NON_NEGATIVE, Constraint
from expfam_jax.sampling import counts
from expfam_jax.special.elementary import (
    clamp_log,
    compute_poisson_divergence,
    log1mexp,
    multiply_log,
    safe_log,
    safe_log1m,
)
from expfam_jax.special.gamma import factorial_excess
from expfam_jax.special.incomplete import compute_gamma_tails
from expfam_jax.special.tails import Tails, invert_hazard
from expfam_jax.supports import Integers, Support

_POSITIVE_PROBABILITY = Constraint("above 0 and at most 1", lambda p: (p > 0) & (p <= 1), lambda: 0.5)


class CountFamily(Closed):
    """A family on the non-negative integers whose statistic is x."""

    def _support(self) -> Support:
        return Integers()

    def _names(self) -> tuple[str, ...]:
        return ("x",)


class Poisson(CountFamily):
    """The Poisson family.

        P(x) = rate^x exp(-rate) / x!,    x = 0, 1, ...

    The statistic is x, and eta is log rate. The parameter is `rate`, the mean, which is non-negative.

    Examples:
        >>> print(ef.named.Poisson().from_params(rate=3.5).variance())
        3.5
    """

    def _constraints(self) -> dict[str, Constraint]:
        return {"rate": NON_NEGATIVE}

    def _of_eta(self, eta: Array) -> ParamDict:
        return {"rate": jnp.exp(eta[0]), "log_rate": eta[0]}

    def _of_params(self, rate: Array) -> ParamDict:
        return {"eta": clamp_log(safe_log(rate))[None], "log_rate": safe_log(rate)}

    def _log_base(self, x: Array) -> Array:
        return -gammaln(x + 1)

    def _divergence(self, t: Array, centre: Array) -> Array:
        return compute_poisson_divergence(t, centre - t, safe_log(centre) - safe_log(t))

    def _expected(self, m: Params) -> tuple[Any, Any]:
        return m.rate, jnp.zeros_like(m.rate)

    def _log_partition(self, m: Params) -> Array:
        return m.rate

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        return -compute_poisson_divergence(centre, m.rate - centre, m.log_rate - safe_log(centre)) - spread

    def _compute_base_term(self, x: Array) -> Array:
        return -factorial_excess(x)

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        return {"rate": centre}

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return m.rate, m.rate

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        return compute_gamma_tails(x + 1, m.rate, m.log_rate).swap(True)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        return counts.draw_poisson(key, shape, m.rate)


class Geometric(CountFamily):
    """The geometric family: the number of failures before the first success.

        P(x) = p (1 - p)^x,    x = 0, 1, ...

    The statistic is x, and eta is log(1 - p). The parameter is `p`, the probability of success, which is
    above 0 and at most 1.

    Examples:
        >>> print(f"{ef.named.Geometric().from_params(p=0.25).mean():.3f}")
        3.000
    """

    def _constraints(self) -> dict[str, Constraint]:
        return {"p": _POSITIVE_PROBABILITY}

    def _of_eta(self, eta: Array) -> ParamDict:
        return {"p": -jnp.expm1(eta[0]), "log_p": log1mexp(eta[0]), "log_q": eta[0]}

    def _of_params(self, p: Array) -> ParamDict:
        return {"eta": clamp_log(safe_log1m(p))[None], "log_p": jnp.log(p), "log_q": safe_log1m(p)}

    def _expected(self, m: Params) -> tuple[Any, Any]:
        return jnp.exp(m.log_q) / m.p, jnp.zeros_like(m.p)

    def _log_partition(self, m: Params) -> Array:
        return -m.log_p

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        return m.log_p + multiply_log(centre, m.log_q)

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        return {"p": 1 / (1 + centre)}

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        mean = self._expected(m)[0]
        return mean, mean / m.p

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        return Tails.from_hazard(-(x + 1) * m.log_q, jnp.log1p(x) + m.log_p)

    def _invert_tail(self, m: Params, q: Array, upper: bool | Array) -> Array:
        return jnp.floor(invert_hazard(q, upper) / -m.log_q)
