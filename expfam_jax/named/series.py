"""Families of counts whose normalizing constant is a standard series."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from expfam_jax.core.precision import get_precision
from expfam_jax.named.base import Named, ParamDict, Params
from expfam_jax.named.closed import Closed
from expfam_jax.named.constraints import NON_NEGATIVE, POSITIVE, Constraint, constrain_above
from expfam_jax.sampling import counts
from expfam_jax.sampling.rejection import draw_uniform
from expfam_jax.solvers.roots import find_increasing_root
from expfam_jax.special.elementary import (
    clamp_log,
    elementwise_grad,
    evaluate_polynomial,
    log1mexp,
    multiply_log,
    safe_log,
    softplus,
)
from expfam_jax.special.gamma import hurwitz_zeta, split_zeta_sum
from expfam_jax.special.tails import Tails
from expfam_jax.supports import Integers, Support

# These are the coefficients of the series of (-log(1 - p) / p - 1) / p in p.
_LOG_SERIES = tuple(1 / k for k in range(2, 16))


class Logarithmic(Closed):
    """Fisher's logarithmic series family.

        P(x) = -p^x / (x log(1 - p)),    x = 1, 2, ...

    The statistic is x, and eta is log p. The parameter is `p`, which is at least 0 and below 1.

    Examples:
        >>> print(f"{ef.named.Logarithmic().from_params(p=0.5).mean():.5f}")  # 1 / log 2
        1.44270
    """

    def _support(self) -> Support:
        return Integers(1)

    def _names(self) -> tuple[str, ...]:
        return ("x",)

    def _log_base(self, x: Array) -> Array:
        return -jnp.log(x)

    def _constraints(self) -> dict[str, Constraint]:
        return {"p": Constraint("at least 0 and below 1", lambda p: (p >= 0) & (p < 1), lambda: 0.5)}

    def _of_eta(self, eta: Array) -> ParamDict:
        return {"p": jnp.exp(eta[0]), "log_p": eta[0], "valid": eta[0] < 0}

    def _of_params(self, p: Array) -> ParamDict:
        return {"eta": clamp_log(safe_log(p))[None], "log_p": safe_log(p)}

    def _log_partition(self, m: Params) -> Array:
        return m.log_p + _compute_log_series(m.log_p)

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        return multiply_log(centre - 1, m.log_p) - _compute_log_series(m.log_p)

    def _estimate(self, centre: Array, spread: Array) -> Any:
        target = jnp.log(jnp.where(centre == 1, 1, centre - 1))
        compute_residual = lambda u, target: (
            jnp.log(elementwise_grad(_compute_log_series)(-softplus(-u))) - target
        )
        log_p = -softplus(-find_increasing_root(compute_residual, target + 1, target))
        return clamp_log(jnp.where(centre == 1, -jnp.inf, log_p))[None]

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return 1 + elementwise_grad(_compute_log_series)(m.log_p), elementwise_grad(
            elementwise_grad(_compute_log_series)
        )(m.log_p)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        """Use Kemp (1981): draw the parameter of a geometric distribution, and then sample from it."""
        u, v = draw_uniform(key, (2, *shape))
        return jnp.floor(1 + jnp.log(v) / log1mexp(u * log1mexp(m.log_p)))


def _compute_log_series(log_p: Array) -> Array:
    """Return the log of the sum of p^(k - 1) / k over the positive integers k."""
    is_small = log_p < -3
    p, large_log_p = jnp.exp(log_p), jnp.where(is_small, -1, log_p)
    return jnp.where(
        is_small,
        jnp.log1p(p * evaluate_polynomial(_LOG_SERIES, p)),
        jnp.log(-log1mexp(large_log_p)) - large_log_p,
    )


class Zeta(Closed):
    """The zeta family, which is Zipf's law on all positive integers.

        P(x) = x^(-exponent) / zeta(exponent),    x = 1, 2, ...

    The statistic is log x, and eta is -exponent. The parameter is `exponent`, which is above 1.

    Examples:
        >>> print(f"{ef.named.Zeta().from_params(exponent=2.0).prob(1):.5f}")  # 6 / pi^2
        0.60793
    """

    def _support(self) -> Support:
        return Integers(1)

    def _names(self) -> tuple[str, ...]:
        return ("log x",)

    def _constraints(self) -> dict[str, Constraint]:
        return {"exponent": constrain_above(1)}

    def _of_eta(self, eta: Array) -> ParamDict:
        return {"exponent": -eta[0]}

    def _of_params(self, exponent: Array) -> ParamDict:
        return {"eta": -exponent[None]}

    def _linear(self, x: Array) -> Any:
        return jnp.log(x)

    def _log_partition(self, m: Params) -> Array:
        return _log_zeta(m.exponent)

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        return -m.exponent * centre - _log_zeta(m.exponent)

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        target = jnp.log(jnp.where(centre == 0, 1, centre))
        compute_residual = lambda u, target: target - jnp.log(-elementwise_grad(_log_zeta)(1 + softplus(u)))
        exponent = 1 + softplus(find_increasing_root(compute_residual, -target, target))
        return {"exponent": jnp.where(centre == 0, -jnp.log2(get_precision().tiny), exponent)}

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        """Use sums that omit x = 1, so that a small variance has relative accuracy."""
        s = m.exponent
        zeroth, first, second = (hurwitz_zeta(jnp.where(s - k > 1, s - k, 2), 2.0) for k in range(3))
        excess = (first - zeroth) / (1 + zeroth)
        variance = (second - 2 * first + zeroth) / (1 + zeroth) - excess**2
        return jnp.where(s > 2, 1 + excess, jnp.inf), jnp.where(s > 3, variance, jnp.inf)

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        (head, log_remainder), log_total = split_zeta_sum(m.exponent, x + 1), _log_zeta(m.exponent)
        log_lower, log_upper = jnp.log(head) - log_total, log_remainder - log_total
        log_smaller = jnp.where(log_upper < log_lower, log_upper, log_lower)
        return Tails.from_smaller(jnp.exp(log_smaller), log_smaller, log_upper < log_lower)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        return counts.draw_zeta(key, shape, m.exponent)


def _log_zeta(s: Array) -> Array:
    return jnp.log1p(hurwitz_zeta(s, 2.0))


class ConwayMaxwellPoisson(Named):
    """The Conway-Maxwell-Poisson family. Its normalizing constant is summed numerically.

        P(x) ∝ lambda^x / (x!)^nu,    x = 0, 1, ...

    The statistics are (x, log x!), and eta is (log lambda, -nu). The parameters are `lambda` and `nu`, which
    are positive. `nu` may be 0 if `lambda` is below 1. Since `lambda` is a Python keyword, `from_params` also
    accepts it as `lambda_`.

    Examples:
        >>> print(ef.named.ConwayMaxwellPoisson().from_params(lambda_=1.0, nu=2.0).eta)
        [ 0. -2.]
    """

    def _support(self) -> Support:
        return Integers()

    def _names(self) -> tuple[str, ...]:
        return "x", "log x!"

    def _phi(self, x: Array) -> Array:
        return jnp.stack([x, gammaln(x + 1)])

    def _constraints(self) -> dict[str, Constraint]:
        nu = NON_NEGATIVE._replace(description="positive and finite, or 0 with lambda below 1")
        return {"lambda": POSITIVE, "nu": nu}

    def _check_constraints(self, m: Params) -> ParamDict:
        validity = super()._check_constraints(m)
        return validity | {"nu": validity["nu"] & ((m.nu > 0) | (m.eta[0] < 0))}

    def _of_eta(self, eta: Array) -> ParamDict:
        return {
            "lambda": jnp.exp(eta[0]),
            "nu": 0 - eta[1],
            "valid": (eta[1] < 0) | (eta[1] == 0) & (eta[0] < 0),
        }

    def _of_params(self, **params: Array) -> ParamDict:
        return {"eta": jnp.stack([jnp.log(params["lambda"]), -params["nu"]])}
