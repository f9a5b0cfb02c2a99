"""Intervals and the circle, with length as their measure."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from expfam_jax.core.pytree import is_traced, static
from expfam_jax.data.arrays import Numbers, read_numbers
from expfam_jax.supports.base import Line
from expfam_jax.supports.vectors import Euclidean

# These endpoints are static fields. The infinite ones select the chart, and with the finite ones the compiler
# can see that the logarithms in a chart equal those in the statistics.
_CONSTANT_ENDS = (-math.inf, 0.0, 1.0, math.inf)


class Interval(Line):
    """The real numbers from `low` to `high`, with length as their measure.

    Args:
        low: the lower endpoint, a scalar. It is included if it is finite.
        high: the upper endpoint, a scalar. It is included if it is finite.
        breakpoints: points at which the statistics have a jump, a kink or a narrow peak. They are needed
            only for an operation that has no interval rule, which `Family.check` names.

    Raises:
        ValueError: if an endpoint is not a scalar, if `low < high` is false, or if a breakpoint is NaN.

    Examples:
        >>> print(ef.Interval(0, 2).contains(jnp.array([0.0, 2.0, 3.0])))
        [ True  True False]
    """

    _leaves: tuple[Any, Any]
    _constants: tuple[float | None, float | None] = static()
    breakpoints: Any
    """The declared breakpoints as a vector, or None if there are none."""

    def __init__(
        self, low: ArrayLike, high: ArrayLike, breakpoints: ArrayLike | Sequence[float] = ()
    ) -> None:
        low, high = _as_endpoint(low, "low"), _as_endpoint(high, "high")
        if not is_traced((low, high)) and not low < high:
            raise ValueError(f"An Interval needs low < high, but has low={low} and high={high}.")
        constants = tuple(None if is_traced(end) or end not in _CONSTANT_ENDS else end for end in (low, high))
        leaves = tuple(
            end if constant is None else None for end, constant in zip((low, high), constants, strict=True)
        )
        self._set(_leaves=leaves, _constants=constants, breakpoints=as_breakpoints(breakpoints))

    @staticmethod
    def _from_lower_endpoint(low: Any) -> "Interval":
        """Return the half line from a finite `low`, which may be a batch."""
        return Interval(0, math.inf)._replace(_leaves=(low, None), _constants=(None, math.inf))

    @property
    def low(self) -> Any:
        """The lower endpoint."""
        return self._leaves[0] if self._constants[0] is None else self._constants[0]

    @property
    def high(self) -> Any:
        """The upper endpoint."""
        return self._leaves[1] if self._constants[1] is None else self._constants[1]

    @property
    def ends(self) -> tuple[Any, Any]:
        return self.low, self.high

    def __repr__(self) -> str:
        return f"Interval({self.low}, {self.high})"


class Real(Interval):
    """The real line with length as its measure or, given `dim`, all vectors of that length with volume.

    Args:
        dim: the length of a point. By default a point is a scalar.
        breakpoints: as for `Interval`. Only the real line takes them.

    Raises:
        ValueError: if `dim` is not a positive integer, or is given together with `breakpoints`.

    Examples:
        >>> ef.Real().event_shape, ef.Real(3).event_shape
        ((), (3,))
    """

    def __new__(cls, dim: int | None = None, *, breakpoints: ArrayLike | Sequence[float] = ()) -> Any:
        if dim is not None and np.size(breakpoints):
            raise ValueError(
                f"breakpoints={breakpoints} needs scalar points, but dim={dim}. "
                "Use Product(Real(breakpoints=...), ...)."
            )
        return super().__new__(cls) if dim is None else Euclidean(dim)

    def __init__(self, dim: int | None = None, *, breakpoints: ArrayLike | Sequence[float] = ()) -> None:
        super().__init__(-math.inf, math.inf, breakpoints)

    def __repr__(self) -> str:
        return "Real()"


class Positive(Interval):
    """The positive real numbers, with length as their measure. Zero is included if phi is finite there.

    Args:
        breakpoints: as for `Interval`.

    Examples:
        >>> ef.Positive().ends
        (0.0, inf)
    """

    def __init__(self, *, breakpoints: ArrayLike | Sequence[float] = ()) -> None:
        super().__init__(0.0, math.inf, breakpoints)

    def __repr__(self) -> str:
        return "Positive()"


class Circle(Line):
    """Angles in radians, with length as their measure. Any real angle is wrapped to [-pi, pi] before use.

    Args:
        breakpoints: as for `Interval`.

    Examples:
        >>> print(f"{ef.Family(lambda x: x, ef.Circle()).statistics(7.0)[0]:.4f}")  # 7 - 2 pi
        0.7168
    """

    breakpoints: Any
    """The declared breakpoints as a vector, or None if there are none."""

    def __init__(self, *, breakpoints: ArrayLike | Sequence[float] = ()) -> None:
        self._set(breakpoints=as_breakpoints(breakpoints))

    @property
    def ends(self) -> tuple[Any, Any]:
        return -math.pi, math.pi

    @property
    def is_periodic(self) -> bool:
        return True

    def contains(self, x: Array) -> Array:
        return jnp.isfinite(x)

    def canonicalize(self, x: Array) -> Array:
        return x - math.tau * jnp.round(x / math.tau)

    def coordinates(self, x: Array) -> Array:
        return jnp.stack([jnp.cos(x), jnp.sin(x)])

    def locate(self, coordinates: Array) -> tuple[Array, Array]:
        return jnp.arctan2(coordinates[1], coordinates[0]), jnp.zeros_like(coordinates[0])

    def __repr__(self) -> str:
        return "Circle()"


def as_breakpoints(breakpoints: ArrayLike | Sequence[float]) -> Numbers | None:
    """Return a vector of floats, or None if there are no breakpoints, so that no pytree has an empty leaf."""
    points = read_numbers(breakpoints, "breakpoints").astype(float).reshape(-1)
    if not is_traced(points) and np.isnan(np.asarray(points)).any():
        raise ValueError(f"breakpoints must not contain NaN, but is {points}.")
    return points if points.size else None


def _as_endpoint(value: ArrayLike, name: str) -> Any:
    end = read_numbers(value, name)
    if end.ndim:
        raise ValueError(f"{name} must be one number, but has shape {end.shape}. For a batch, use jax.vmap.")
    return end.astype(float) if is_traced(end) else float(end)
