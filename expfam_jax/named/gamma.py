"""Families in which a power of x has a gamma distribution."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from expfam_jax.core.precision import get_precision
from expfam_jax.named.base import ParamDict, Params
from expfam_jax.named.closed import MAX_WELL_CONDITIONED, Closed
from expfam_jax.named.constraints import POSITIVE, Constraint
from expfam_jax.sampling import continuous
from expfam_jax.solvers.roots import find_increasing_root
from expfam_jax.special.elementary import (
    compute_gamma_divergence,
    compute_poisson_divergence,
    evaluate_polynomial,
    multiply_log,
    safe_log,
)
from expfam_jax.special.gamma import (
    approximate_inverse_digamma,
    digamma_excess,
    gamma_excess,
    stirling_error,
    trigamma_excess,
)
from expfam_jax.special.incomplete import compute_gamma_tails
from expfam_jax.special.tails import Tails
from expfam_jax.supports import Positive, Support


def compute_gamma_term(shape: Array, mean: Array, log_mean: Array, x: Array, power: int = 1) -> Array:
    """Return the terms of a gamma log density that depend on `x`, or their limit where `x` is 0.

    They are `-shape (r - 1 - log r) - log x`, for `r = x**power / mean`.
    """
    positive_x = jnp.where(x > 0, x, 1)
    log_x = jnp.log(positive_x)
    value = (
        -compute_poisson_divergence(
            shape, (positive_x**power - mean) * (shape / mean), power * log_x - log_mean
        )
        - log_x
    )
    limit = jnp.where(power * shape > 1, -jnp.inf, jnp.where(power * shape < 1, jnp.inf, 0))
    return jnp.where(x > 0, value, -jnp.inf if power < 0 else limit + shape * (1 - log_mean))


def _estimate_shape(spread: Array) -> Array:
    """Return the shape a for which log a - digamma(a) equals `spread`."""
    compute_residual = lambda u, spread: jnp.log(spread / -digamma_excess(jnp.exp(u)))
    # Greenwood and Durand's (1960) approximations are accurate to 1e-4, so the solver needs two steps.
    small = evaluate_polynomial((0.5000876, 0.1648852, -0.0544274), spread)
    large = evaluate_polynomial((8.898919, 9.059950, 0.9775373), spread) / evaluate_polynomial(
        (17.79728, 11.968477, 1.0), spread
    )
    start = jnp.log(jnp.where(spread < 0.5772, small, large) / spread)
    return jnp.exp(find_increasing_root(compute_residual, jnp.where(spread > 0, start, jnp.nan), spread))


class _PowerGamma(Closed):
    """A family in which t = x**_power has a gamma distribution, whose `shape` and `rate` are in `Params`."""

    _power = 1

    def _support(self) -> Support:
        return Positive()

    def _linear(self, x: Array) -> Any:
        return x**self._power

    def _divergence(self, t: Array, centre: Array) -> Array:
        return compute_gamma_divergence(t, centre)

    def _expected(self, m: Params) -> tuple[Array, Array]:
        return m.shape / m.rate, -digamma_excess(m.shape)

    def _log_partition(self, m: Params) -> Array:
        return gammaln(m.shape) - m.shape * jnp.log(m.rate) - math.log(abs(self._power))

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        loss = (
            m.shape * (compute_gamma_divergence(centre, m.shape / m.rate) + spread)
            + (jnp.log(centre) - spread) / self._power
        )
        return math.log(abs(self._power)) - gamma_excess(m.shape) - loss

    def _compute_base_term(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def _log_density(self, m: Params, x: Array) -> Array:
        term = compute_gamma_term(
            m.shape, m.shape / m.rate, jnp.log(m.shape) - jnp.log(m.rate), x, self._power
        )
        return term + (math.log(abs(self._power)) - gamma_excess(m.shape))

    def _is_well_conditioned(self, m: Params) -> Array:
        return (m.shape > 1 / MAX_WELL_CONDITIONED) & (m.shape < MAX_WELL_CONDITIONED)

    def _direct_log_density(self, m: Params, x: Array) -> Array:
        value = (
            multiply_log(self._power * m.shape - 1, jnp.log(x)) - m.rate * self._linear(x) - m.log_partition
        )
        return value if self._power > 0 else jnp.where(x > 0, value, -jnp.inf)

    def _entropy(self, m: Params) -> Array:
        """Use the default closed form even if h is not 1, because `_kernel` includes all of log h."""
        return super()._entropy(m)

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        scaled = m.rate * self._linear(x)
        has_underflowed = scaled < get_precision().tiny
        log = jnp.log(jnp.where(has_underflowed, x, scaled))
        log_scaled = jnp.where(has_underflowed, self._power * log + jnp.log(m.rate), log)
        return compute_gamma_tails(m.shape, scaled, log_scaled).swap(self._power < 0)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        if self._power == 1:
            draws = continuous.draw_gamma(key, shape, m.shape) / m.rate
        else:
            draws = jnp.exp((continuous.draw_log_gamma(key, shape, m.shape) - jnp.log(m.rate)) / self._power)
        return jnp.clip(draws, continuous.get_min_draw(), get_precision().huge)

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return m.shape / m.rate, m.shape / m.rate / m.rate


class _TwoParameterGamma(_PowerGamma):
    """A family with the statistics (log x, t), in which both the shape and the rate are parameters."""

    _rate_name = "rate"
    _prefers_raw_moments = True

    def _constraints(self) -> dict[str, Constraint]:
        return {"shape": POSITIVE, self._rate_name: POSITIVE}

    def _of_eta(self, eta: Array) -> ParamDict:
        return {"shape": (eta[0] + 1) / self._power, "rate": -eta[1], self._rate_name: -eta[1]}

    def _convert_shape_and_rate(self, shape: Array, rate: Array) -> ParamDict:
        return {"eta": jnp.stack([self._power * shape - 1, -rate]), "rate": rate}

    def _moments(self, centre: Array, spread: Array) -> Array:
        return jnp.stack([(safe_log(centre) - spread) / self._power, centre])

    def _phi(self, x: Array) -> Array:
        return jnp.stack([jnp.log(x), self._linear(x)])

    def _located(self, moments: Array) -> tuple[Array, Array]:
        return moments[1], jnp.log(moments[1]) - self._power * moments[0]

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        shape = _estimate_shape(spread)
        return {"shape": shape, self._rate_name: shape / centre}

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        shape_ratio = 1 + noise[0] / (m.shape * jnp.sqrt(trigamma_excess(m.shape)))
        return {
            "shape": m.shape * shape_ratio,
            self._rate_name: m.rate * (shape_ratio - noise[1] / jnp.sqrt(m.shape)),
        }


class Gamma(_TwoParameterGamma):
    """The gamma family.

        p(x) = rate^shape x^(shape - 1) exp(-rate x) / Gamma(shape),    x > 0

    The statistics are (log x, x), and eta is (shape - 1, -rate). The parameters are `shape` and `rate`, which
    are positive. `from_params` also accepts `scale`, which is 1 / rate, in place of `rate`.

    Examples:
        >>> print(f"{ef.fit(ef.named.Gamma(), [1, 2, 3]).params['shape']:.9f}")
        5.375209484
    """

    def _names(self) -> tuple[str, ...]:
        return "log x", "x"

    def _get_aliases(self) -> dict[str, str]:
        return {"scale": "rate"}

    def _of_params(self, shape: Array, rate: Any = None, scale: Any = None) -> ParamDict:
        return self._convert_shape_and_rate(shape, 1 / scale if rate is None else rate)


class InverseGamma(_TwoParameterGamma):
    """The inverse gamma family: `scale / x` has a gamma distribution with rate 1.

        p(x) = scale^shape x^(-shape - 1) exp(-scale / x) / Gamma(shape),    x > 0

    The statistics are (log x, 1 / x), and eta is (-shape - 1, -scale). The parameters are `shape` and
    `scale`, which are positive.

    Examples:
        >>> print(ef.named.InverseGamma().from_params(shape=3.0, scale=4.0).mean())
        2.0
    """

    _power = -1
    _rate_name = "scale"

    def _names(self) -> tuple[str, ...]:
        return "log x", "1/x"

    def _of_params(self, shape: Array, scale: Array) -> ParamDict:
        return self._convert_shape_and_rate(shape, scale)

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        mean = m.rate / jnp.where(m.shape > 1, m.shape - 1, 1)
        variance = mean**2 / jnp.where(m.shape > 2, m.shape - 2, 1)
        return jnp.where(m.shape > 1, mean, jnp.inf), jnp.where(m.shape > 2, variance, jnp.inf)


class ChiSquared(_PowerGamma):
    """The chi-squared family.

        p(x) = x^(df/2 - 1) exp(-x / 2) / (2^(df/2) Gamma(df / 2)),    x > 0

    The statistic is log x, and eta is df / 2 - 1. The parameter is `df`, the degrees of freedom, which is
    positive and need not be an integer.

    Examples:
        >>> print(ef.named.ChiSquared().from_params(df=3.0).variance())
        6.0
    """

    def _names(self) -> tuple[str, ...]:
        return ("log x",)

    def _constraints(self) -> dict[str, Constraint]:
        return {"df": POSITIVE}

    def _of_eta(self, eta: Array) -> ParamDict:
        shape = (eta[0] + 1) / self._power
        return {"df": 2 * shape, "shape": shape, "rate": 0.5}

    def _of_params(self, df: Array) -> ParamDict:
        return {"eta": (self._power * df / 2 - 1)[None], "shape": df / 2, "rate": 0.5}

    def _log_base(self, x: Array) -> Array:
        return -self._linear(x) / 2

    def _phi(self, x: Array) -> Array:
        return jnp.log(x)[None]

    def _moments(self, centre: Array, spread: Array) -> Array:
        return (jnp.log(centre) - spread)[None] / self._power

    def _located(self, moments: Array) -> tuple[Array, Array]:
        """Return an arbitrary `centre` with the matching `spread`: t is a term of log h, not a statistic."""
        return jnp.ones_like(moments[0]), -self._power * moments[0]

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        target = jnp.log(centre / 2) - spread
        compute_residual = lambda u, target: u + digamma_excess(jnp.exp(u)) - target
        return {
            "df": 2
            * jnp.exp(
                find_increasing_root(compute_residual, jnp.log(approximate_inverse_digamma(target)), target)
            )
        }


class Chi(ChiSquared):
    """The chi family: the square root of a chi-squared variable.

        p(x) = x^(df - 1) exp(-x^2 / 2) / (2^(df/2 - 1) Gamma(df / 2)),    x > 0

    The statistic is log x, and eta is df - 1. The parameter is `df`, the degrees of freedom, which is
    positive and need not be an integer.

    Examples:
        >>> print(ef.named.Chi().from_params(df=3.0).eta)
        [2.]
    """

    _power = 2

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        a = m.shape
        log_deficit = (
            compute_poisson_divergence(a, 0.5, jnp.log1p(0.5 / a))
            + stirling_error(a)
            - stirling_error(a + 0.5)
        )
        return jnp.sqrt(m.df) * jnp.exp(-log_deficit), -m.df * jnp.expm1(-2 * log_deficit)
