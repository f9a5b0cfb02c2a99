"""Links between a mean and a linear predictor z."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit, ndtr, ndtri
from jax.typing import ArrayLike

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Function, Pytree, is_traced, static
from expfam_jax.special.elementary import log1mexp, safe_log, safe_log1m, scaled_erfc, softplus
from expfam_jax.tracing.capture import capture_function

PROBE_MEANS = 0.6, 0.3, 3.0, 30.0
"""The domain of any usual link holds at least one of these."""
_INVERSE_TOLERANCE = 1e-4
# Below this z, two terms of a series give the log of the cloglog link's mean to full precision.
_CLOGLOG_SERIES_LIMIT = -20


class Link(Pytree):
    """A custom link function g of a regression, in which g(mean) = z = X @ coef + offset.

    Args:
        predictor: g, a function from one mean to one z.
        mean: the inverse of g.

    Raises:
        ValueError: if `mean` is not the inverse of `predictor`.

    Examples:
        >>> cauchit = ef.Link(lambda p: jnp.tan(jnp.pi * (p - 0.5)), lambda z: 0.5 + jnp.arctan(z) / jnp.pi)
        >>> print(ef.glm(ef.named.Binomial(4), [0, 1], [2, 3], link=cauchit).coef.round(9) + 0)
        [0. 1.]
    """

    _functions: tuple[Function, Function] | None
    """The user's g and its inverse, or None for a built-in link."""
    name: str = static()

    def __init__(self, predictor: Callable[[Array], ArrayLike], mean: Callable[[Array], ArrayLike]) -> None:
        functions = (
            capture_function(predictor, "predictor", (), scalar=True)[0],
            capture_function(mean, "mean", (), scalar=True)[0],
        )
        self._set(_functions=functions, name="custom")
        means = get_precision().to_array(PROBE_MEANS)
        round_trip = self.mean(self.predictor(means))
        if not is_traced(round_trip) and not (jnp.abs(round_trip / means - 1) < _INVERSE_TOLERANCE).any():
            raise ValueError(
                f"mean must be the inverse of predictor, but mean(predictor(m)) is {round_trip} "
                f"for m = {means}."
            )

    def predictor(self, mean: Array) -> Array:
        """Apply the link.

        Args:
            mean: means of any shape.

        Returns:
            z = g(mean), of the same shape.

        Examples:
            >>> print(ef.Link(jnp.sqrt, jnp.square).predictor(jnp.array([4.0, 9.0])))
            [2. 3.]
        """
        if self._functions is None:
            return _LINKS[self.name][0](mean)
        return _apply_elementwise(self._functions[0], mean)

    def mean(self, z: Array) -> Array:
        """Apply the inverse of the link.

        Args:
            z: linear predictors of any shape.

        Returns:
            The means, of the same shape.

        Examples:
            >>> print(ef.Link(jnp.sqrt, jnp.square).mean(jnp.array([2.0, 3.0])))
            [4. 9.]
        """
        return (
            _LINKS[self.name][1](z) if self._functions is None else _apply_elementwise(self._functions[1], z)
        )

    def _compute_log_mean(self, z: Array) -> Array:
        """Return log(mean), which is accurate where the mean underflows, and NaN where it is negative."""
        return _LOG_MEANS[self.name][0](z) if self.name in _LOG_MEANS else safe_log(self.mean(z))

    def _compute_log_complement(self, z: Array) -> Array:
        """Return log(1 - mean), which is accurate where the mean rounds to 1."""
        return _LOG_MEANS[self.name][1](z) if self.name in _LOG_MEANS else safe_log1m(self.mean(z))


def as_link(link: str | Link) -> Link:
    """Return the built-in link of this name, or a `Link` as it is."""
    if isinstance(link, Link):
        return link
    if not isinstance(link, str) or link not in _LINKS:
        raise ValueError(f"link must be an ef.Link or one of {list(_LINKS)}, but is {link!r}.")
    return object.__new__(Link)._replace(_functions=None, name=link)


def _apply_elementwise(function: Function, values: Array) -> Array:
    return jax.vmap(function)(jnp.ravel(values)).reshape(jnp.shape(values))


def _log_ndtr(z: Array) -> Array:
    magnitude = jnp.where(z < 0, -z, z) / math.sqrt(2)
    log_tail = jnp.log(scaled_erfc(magnitude) / 2) - magnitude**2
    return jnp.where(z < 0, log_tail, jnp.log1p(-jnp.exp(log_tail)))


def _compute_hazard(z: Array) -> Array:
    """Return exp(z), capped against overflow far beyond where the cloglog link's mean rounds to 1."""
    return jnp.exp(jnp.minimum(z, math.log(get_precision().huge) / 4))


def _compute_cloglog_log_mean(z: Array) -> Array:
    direct = log1mexp(-_compute_hazard(jnp.maximum(z, _CLOGLOG_SERIES_LIMIT)))
    return jnp.where(z < _CLOGLOG_SERIES_LIMIT, z - _compute_hazard(z) / 2, direct)


# Each link, and its inverse.
_LINKS: dict[str, tuple[Any, Any]] = {
    "identity": (lambda mean: mean, lambda z: z),
    "log": (jnp.log, jnp.exp),
    "logit": (logit, jax.nn.sigmoid),
    "probit": (ndtri, ndtr),
    "cloglog": (lambda mean: jnp.log(-jnp.log1p(-mean)), lambda z: -jnp.expm1(-jnp.exp(z))),
    "inverse": (lambda mean: 1 / mean, lambda z: 1 / z),
    "inverse_squared": (lambda mean: 1 / mean**2, lambda z: 1 / jnp.sqrt(z)),
    "sqrt": (jnp.sqrt, lambda z: jnp.where(z < 0, jnp.nan, z) ** 2),
}
# log(mean) and log(1 - mean), as functions of z.
_LOG_MEANS: dict[str, tuple[Any, Any]] = {
    "log": (lambda z: z, log1mexp),
    "logit": (lambda z: -softplus(-z), lambda z: -softplus(z)),
    "probit": (_log_ndtr, lambda z: _log_ndtr(-z)),
    "cloglog": (_compute_cloglog_log_mean, lambda z: -_compute_hazard(z)),
}
