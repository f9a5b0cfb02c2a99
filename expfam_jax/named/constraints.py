"""Constraints on the values of conventional parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.pytree import is_traced
from expfam_jax.data.arrays import Numbers, read_complex_pairs, read_floats
from expfam_jax.data.types import DataLike
from expfam_jax.supports import Complex, PositiveDefinite, Support


class Constraint(NamedTuple):
    """The shape and the valid range of one parameter, for one batch element."""

    description: str
    """The end of the error message "<parameter> must be ..."."""
    is_satisfied: Callable[[Any], Any]
    build_example: Callable[[], Any]
    """A function that returns an arbitrary valid value."""
    shape: tuple[int, ...] = ()
    is_complex: bool = False

    def broadcast_to(self, *shape: int) -> "Constraint":
        """Return the constraint on an array of `shape` whose entries each satisfy this one."""
        return self._replace(shape=shape, build_example=lambda: jnp.full(shape, self.build_example()))

    def read(self, value: DataLike, name: str) -> Numbers:
        """Convert `value` to an array of shape `(*batch, *self.shape)`, without checking its range."""
        if self.is_complex:
            return Complex().decode(jnp.asarray(read_floats(read_complex_pairs(value, name), name)))
        array = read_floats(value, name)
        if array.shape[array.ndim - len(self.shape) :] != self.shape:
            expected = ", ".join(["*batch", *map(str, self.shape)])
            raise ValueError(f"{name} must have shape ({expected}), but its shape is {array.shape}.")
        return array

    def read_fixed(self, value: DataLike, name: str) -> Any:
        """Convert and check a constructor argument. A concrete scalar is returned as a Python float."""
        array = self.read(value, name)
        if not is_traced(array) and not np.all(self.is_satisfied(np.asarray(array))):
            raise ValueError(f"{name} must be {self.description}, but is {value}.")
        return array if is_traced(array) or array.ndim else float(array)


def constrain_above(bound: float) -> Constraint:
    """Return the constraint that a value is finite and greater than `bound`."""
    description = f"finite and above {bound:g}" if bound else "positive and finite"
    return Constraint(description, lambda value: (value > bound) & (value < jnp.inf), lambda: bound + 1.0)


def constrain_to_support(support: Support, description: str) -> Constraint:
    """Return the constraint that a value is a point of `support`."""

    def is_satisfied(value: Array) -> Array:
        return support.contains(value[None])[0]

    return Constraint(description, is_satisfied, support.any_point, support.event_shape)


def constrain_positive_definite(dim: int) -> Constraint:
    """Return the constraint on a covariance or scale matrix with `dim` rows."""
    return constrain_to_support(PositiveDefinite(dim), "symmetric and positive definite")


REAL = Constraint("finite", lambda value: abs(value) < jnp.inf, lambda: 0.0)
COMPLEX = REAL._replace(is_complex=True, build_example=lambda: 0j)
POSITIVE = constrain_above(0)
POSITIVE_OR_INFINITE = Constraint("positive", lambda value: value > 0, lambda: 1.0)
NON_NEGATIVE = Constraint(
    "finite and not negative", lambda value: (value >= 0) & (value < jnp.inf), lambda: 1.0
)
PROBABILITY = Constraint("from 0 to 1", lambda value: (value >= 0) & (value <= 1), lambda: 0.5)
