"""Increasing maps from a coordinate u on the real line to a point x of an interval."""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Pytree, static

# The margin below overflow and above underflow, which allows for sums and small factors.
_SAFETY_FACTOR = 1e4
# The distance from a finite endpoint, in units of eps, below which a point counts as that endpoint.
_MIN_ENDPOINT_ULPS = 16


class Chart(Pytree, abc.ABC):
    """An increasing bijection from the coordinate u to the point x."""

    @abc.abstractmethod
    def to_point(self, u: Array) -> Array:
        """Return the point x at the coordinate `u`."""

    @abc.abstractmethod
    def to_coordinate(self, x: Array) -> Array:
        """Return the coordinate u of the point `x`."""

    @abc.abstractmethod
    def compute_log_jacobian(self, u: Array) -> Array:
        """Return log(dx/du) at `u`."""

    @abc.abstractmethod
    def limits(self) -> tuple[Any, Any]:
        """Return the range of u in which floating point distinguishes x from the endpoints."""


class Identity(Chart):
    """The chart x = u."""

    def to_point(self, u: Array) -> Array:
        return u

    def to_coordinate(self, x: Array) -> Array:
        return x

    def compute_log_jacobian(self, u: Array) -> Array:
        return jnp.zeros_like(u)

    def limits(self) -> tuple[Any, Any]:
        return -get_precision().huge / _SAFETY_FACTOR, get_precision().huge / _SAFETY_FACTOR


class Sinh(Chart):
    """The chart x = sinh u, which covers every floating-point magnitude with a short range of u."""

    def to_point(self, u: Array) -> Array:
        return jnp.sinh(u)

    def to_coordinate(self, x: Array) -> Array:
        return jnp.arcsinh(x)

    def compute_log_jacobian(self, u: Array) -> Array:
        return jnp.logaddexp(u, -u) - math.log(2)

    def limits(self) -> tuple[Any, Any]:
        return -_get_max_log(), _get_max_log()


class Log(Chart):
    """The chart of a half line, in which the distance from `end` is proportional to exp(direction * u)."""

    end: Any
    direction: int = static()

    @property
    def _scale(self) -> Any:
        if isinstance(self.end, float):
            return max(1.0, abs(self.end))
        return jax.lax.stop_gradient(jnp.maximum(1, jnp.abs(self.end)))

    def to_point(self, u: Array) -> Array:
        return self.end + self.direction * self._scale * jnp.exp(self.direction * u)

    def to_coordinate(self, x: Array) -> Array:
        return self.direction * (jnp.log(self.direction * (x - self.end)) - jnp.log(self._scale))

    def compute_log_jacobian(self, u: Array) -> Array:
        return self.direction * u + jnp.log(self._scale)

    def limits(self) -> tuple[Any, Any]:
        lower, upper = _compute_log_min_distance(self.end, self._scale), _get_max_log() - jnp.log(self._scale)
        return (lower, upper) if self.direction > 0 else (-upper, -lower)


class Logit(Chart):
    """The chart x = low + (high - low) sigmoid(u) of a bounded interval."""

    low: Any
    high: Any
    is_unit_interval: bool = static(default=False)
    """True if `low` and `high` are the constants 0 and 1."""

    def to_point(self, u: Array) -> Array:
        ratio = jnp.exp(-jnp.abs(u))
        distance = (self.high - self.low) * ratio / (1 + ratio)
        return jnp.where(u < 0, self.low + distance, self.high - distance)

    def to_coordinate(self, x: Array) -> Array:
        if self.is_unit_interval:
            return jnp.log(x) - jnp.log1p(-x)
        return jnp.log((x - self.low) / (self.high - x))

    def compute_log_jacobian(self, u: Array) -> Array:
        return jnp.log(self.high - self.low) - jnp.abs(u) - 2 * jnp.log1p(jnp.exp(-jnp.abs(u)))

    def limits(self) -> tuple[Any, Any]:
        width = self.high - self.low
        return _compute_log_min_distance(self.low, width), -_compute_log_min_distance(self.high, width)


def _get_max_log() -> float:
    return math.log(get_precision().huge / _SAFETY_FACTOR)


def _compute_log_min_distance(end: Any, scale: Any) -> Array:
    """Return the log of the smallest resolvable distance from `end`, divided by `scale`."""
    min_distance = _SAFETY_FACTOR * get_precision().tiny * jnp.maximum(1, scale)
    return jnp.log(jnp.maximum(_MIN_ENDPOINT_ULPS * get_precision().eps * jnp.abs(end), min_distance) / scale)
