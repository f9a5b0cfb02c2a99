"""Families in which a function of x has an exponential distribution."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from expfam_jax.named.base import ParamDict, Params
from expfam_jax.named.closed import Closed
from expfam_jax.named.constraints import POSITIVE, REAL, Constraint
from expfam_jax.special.elementary import log_ratio, multiply_log, safe_log
from expfam_jax.special.gamma import log_gamma_second_difference
from expfam_jax.special.tails import Tails, invert_hazard, reduce_to_smaller_tail
from expfam_jax.supports import Interval, Positive, Real, Support


class _TransformedExponential(Closed):
    """A family in which t(x) is exponential, with a `rate` of -eta."""

    _parameter_name = "rate"

    def _get_exponent(self) -> Array | float:
        """Return the exponent for which the family's one conventional parameter is `rate**exponent`."""
        return 1

    def _support(self) -> Support:
        return Positive()

    def _constraints(self) -> dict[str, Constraint]:
        return {self._parameter_name: POSITIVE}

    def _of_eta(self, eta: Array) -> ParamDict:
        rate = -eta[0]
        values = {"rate": rate, "log_rate": jnp.log(rate)}
        values[self._parameter_name] = jnp.where(eta[0] < 0, -eta[0], jnp.nan) ** self._get_exponent()
        return values

    def _of_params(self, **params: Array) -> ParamDict:
        rate = params[self._parameter_name] ** (1 / self._get_exponent())
        return {
            "eta": -rate[None],
            "rate": rate,
            "log_rate": jnp.log(params[self._parameter_name]) / self._get_exponent(),
        }

    def _expected(self, m: Params) -> tuple[Any, Any]:
        return 1 / m.rate, jnp.zeros_like(m.rate)

    def _log_partition(self, m: Params) -> Array:
        return -m.log_rate

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        return m.log_rate - m.rate * centre

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        return {self._parameter_name: jnp.where(centre > 0, centre, jnp.nan) ** -self._get_exponent()}

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        value = getattr(m, self._parameter_name)
        return {self._parameter_name: value * (1 + self._get_exponent() * noise[0])}

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        t = self._linear(x)
        return Tails.from_hazard(m.rate * t, m.log_rate + jnp.log(t))


class Exponential(_TransformedExponential):
    """The family of exponential distributions.

        p(x) = rate exp(-rate x),    x >= 0

    The statistic is x, and eta is -rate. The parameter is `rate`, which is positive. `from_params` also
    accepts `scale`, which is 1 / rate, in place of `rate`.

    Examples:
        >>> print(ef.named.Exponential().from_params(rate=4.0).mean())
        0.25
    """

    def _names(self) -> tuple[str, ...]:
        return ("x",)

    def _get_aliases(self) -> dict[str, str]:
        return {"scale": "rate"}

    def _of_params(self, **params: Array) -> ParamDict:
        return super()._of_params(rate=params["rate"] if "rate" in params else 1 / params["scale"])

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return 1 / m.rate, 1 / m.rate**2

    def _invert_tail(self, m: Params, q: Array, upper: bool | Array) -> Array:
        return invert_hazard(q, upper) / m.rate

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.exponential(key, shape, m.rate.dtype) * (1 / m.rate)


class Laplace(_TransformedExponential):
    """The Laplace family with a fixed location.

        p(x) = exp(-|x - location| / scale) / (2 scale)

    The statistic is |x - location|, and eta is -1 / scale. The parameter is `scale`, which is positive.

    Args:
        location: the median, as a scalar or a batch.

    Raises:
        ValueError: if `location` is not finite.

    Examples:
        >>> print(ef.named.Laplace(1.0).from_params(scale=2.0).variance())
        8.0
    """

    location: Array | float = 0.0
    _parameter_name = "scale"

    def __post_init__(self) -> None:
        self._set(location=REAL.read_fixed(self.location, "location"))
        super().__post_init__()

    @property
    def _is_differentiable(self) -> bool:
        return False

    def _get_exponent(self) -> Array | float:
        return -1

    def _support(self) -> Support:
        return Real()

    def _names(self) -> tuple[str, ...]:
        return ("|x - location|",)

    def _linear(self, x: Array) -> Any:
        return jnp.abs(x - self.location)

    def _log_partition(self, m: Params) -> Array:
        return math.log(2) - m.log_rate

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        return super()._kernel(m, centre, spread) - math.log(2)

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return self.location + jnp.zeros_like(m.scale), 2 * m.scale**2

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        z = (x - self.location) / m.scale
        exponent = jnp.where(z < 0, z, -z)
        return Tails.from_smaller(jnp.exp(exponent) / 2, exponent - math.log(2), z >= 0)

    def _invert_tail(self, m: Params, q: Array, upper: bool | Array) -> Array:
        target, is_upper = reduce_to_smaller_tail(q, upper)
        log = jnp.log(2 * target)
        return self.location + m.scale * jnp.where(is_upper, -log, log)


class Weibull(_TransformedExponential):
    """The Weibull family with a fixed shape.

        p(x) = (shape / scale) (x / scale)^(shape - 1) exp(-(x / scale)^shape),    x >= 0

    The statistic is x^shape, and eta is -scale^(-shape). The parameter is `scale`, which is positive.

    Args:
        shape: the exponent of x, as a scalar or a batch.

    Raises:
        ValueError: if `shape` is not positive and finite.

    Examples:
        >>> print(ef.named.Weibull(2.0).from_params(scale=0.5).eta)
        [-4.]
    """

    shape: Array | float
    _parameter_name = "scale"

    def __post_init__(self) -> None:
        self._set(shape=POSITIVE.read_fixed(self.shape, "shape"))
        super().__post_init__()

    def _get_exponent(self) -> Array | float:
        return -1 / self.shape

    def _names(self) -> tuple[str, ...]:
        return ("x^shape",)

    def _linear(self, x: Array) -> Any:
        return x**self.shape

    def _log_base(self, x: Array) -> Array:
        return jnp.log(self.shape) + multiply_log(self.shape - 1, safe_log(x))

    def _log_density(self, m: Params, x: Array) -> Array:
        log = _log_quotient(x, m.scale)
        power = jnp.where(x > 0, jnp.exp(self.shape * jnp.where(x > 0, log, 0)), 0)
        return jnp.log(self.shape / m.scale) + multiply_log(self.shape - 1, log) - power

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        mean = m.scale * jnp.exp(gammaln(1 + 1 / self.shape))
        return mean, mean**2 * jnp.expm1(log_gamma_second_difference(1 / self.shape))

    def _entropy(self, m: Params) -> Array:
        return np.euler_gamma * (1 - 1 / self.shape) + jnp.log(m.scale / self.shape) + 1

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        log_hazard = self.shape * _log_quotient(x, m.scale)
        return Tails.from_hazard(jnp.exp(log_hazard), log_hazard)

    def _invert_tail(self, m: Params, q: Array, upper: bool | Array) -> Array:
        return m.scale * jnp.exp(jnp.log(invert_hazard(q, upper)) / self.shape)


class Rayleigh(_TransformedExponential):
    """The Rayleigh family: the norm of two independent normal variables with mean 0.

        p(x) = x exp(-x^2 / (2 scale^2)) / scale^2,    x >= 0

    The statistic is x^2 / 2, and eta is -1 / scale^2. The parameter is `scale`, the standard deviation of the
    normal variables.

    Examples:
        >>> print(ef.named.Rayleigh().from_params(scale=0.5).eta)
        [-4.]
    """

    _parameter_name = "scale"

    def _get_exponent(self) -> Array | float:
        return -0.5

    def _names(self) -> tuple[str, ...]:
        return ("x^2/2",)

    def _linear(self, x: Array) -> Any:
        return x**2 / 2

    def _log_base(self, x: Array) -> Array:
        return safe_log(x)

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return m.scale * math.sqrt(math.pi / 2), m.scale**2 * (2 - math.pi / 2)

    def _entropy(self, m: Params) -> Array:
        return 1 + jnp.log(m.scale / math.sqrt(2)) + np.euler_gamma / 2

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        return Tails.from_hazard((x / m.scale) ** 2 / 2, 2 * jnp.log(x) + m.log_rate - math.log(2))

    def _invert_tail(self, m: Params, q: Array, upper: bool | Array) -> Array:
        return m.scale * jnp.sqrt(2 * invert_hazard(q, upper))


class Pareto(_TransformedExponential):
    """The Pareto family with a fixed scale.

        p(x) = shape scale^shape / x^(shape + 1),    x >= scale

    The statistic is log(x / scale), and eta is -shape. The parameter is `shape`, which is positive.

    Args:
        scale: the lower endpoint of the support, as a scalar or a batch.

    Raises:
        ValueError: if `scale` is not positive and finite.

    Examples:
        >>> print(ef.named.Pareto(2.0).from_params(shape=3.0).mean())
        3.0
    """

    scale: Array | float = 1.0
    _parameter_name = "shape"

    def __post_init__(self) -> None:
        self._set(scale=POSITIVE.read_fixed(self.scale, "scale"))
        super().__post_init__()

    def _support(self) -> Support:
        return Interval._from_lower_endpoint(self.scale)

    def _names(self) -> tuple[str, ...]:
        return ("log(x/scale)",)

    def _linear(self, x: Array) -> Any:
        return _log_quotient(x, self.scale)

    def _log_base(self, x: Array) -> Array:
        return -jnp.log(x)

    def _log_density(self, m: Params, x: Array) -> Array:
        return m.log_rate - jnp.log(self.scale) - (m.shape + 1) * jnp.log1p((x - self.scale) / self.scale)

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        excess = self.scale / jnp.where(m.shape > 1, m.shape - 1, 1)
        variance = excess**2 * m.shape / jnp.where(m.shape > 2, m.shape - 2, 1)
        return jnp.where(m.shape > 1, excess * m.shape, jnp.inf), jnp.where(m.shape > 2, variance, jnp.inf)

    def _entropy(self, m: Params) -> Array:
        return jnp.log(self.scale / m.shape) + 1 / m.shape + 1

    def _invert_tail(self, m: Params, q: Array, upper: bool | Array) -> Array:
        return self.scale * jnp.exp(invert_hazard(q, upper) / m.shape)


def _log_quotient(x: Array, scale: Array | float) -> Array:
    """Return log(x / scale), with relative accuracy where `x` is close to `scale`."""
    return log_ratio(x, scale, x - scale)
