"""What a solver needs to know of the smooth function that it minimizes."""

from typing import Any, NamedTuple, Protocol

from jax import Array


class Information(NamedTuple):
    """The curvature of a negative log likelihood that need not be convex."""

    expected: Array
    """The Fisher information, which is positive semidefinite."""
    observed: Array | None
    """The Hessian, or None if it equals `expected`."""


class Expansion(NamedTuple):
    """A function to second order at one point."""

    value: Array
    gradient: Array
    hessian: Any
    """A positive semidefinite matrix, an `Operator` or an `Information`."""


class Objective(Protocol):
    """A smooth function of one vector. Penalties and preconditioning belong to the solver."""

    def compute_value(self, params: Array, /) -> Array:
        """Return the value, which is `inf` or NaN outside the domain."""

    def compute_expansion(self, params: Array, /) -> Expansion:
        """Return the value, the gradient and the Hessian."""
