"""The result of `Family.check`."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
from jax import Array


class _Fields(NamedTuple):
    status: Array
    error: Array


class Check(_Fields):
    """The status and the estimated error of log Z, from `Family.check`. It unpacks as `status, error`.

    Attributes:
        status: `Status.OK`, `Status.DIVERGENT` or `Status.INACCURATE`.
        error: the estimated absolute error of log Z, rounding included.
        message: names the operations of phi and h in which narrow features were searched for by sampling
            alone. It is empty if interval arithmetic covers them all.

    Examples:
        >>> status, error = ef.Family(lambda x: x, ef.Finite([0, 1])).check([0.0])
        >>> print(status == ef.Status.OK, error < 1e-5)
        True True
    """

    message: str = ""

    def __new__(cls, status: Array, error: Array, message: str = "") -> Self:
        check = super().__new__(cls, status, error)
        check.message = message
        return check

    def __repr__(self) -> str:
        return super().__repr__()[:-1] + (f", message={self.message!r})" if self.message else ")")


def _flatten_check(check: Check) -> tuple[tuple[Array, Array], str]:
    return (check.status, check.error), check.message


def _unflatten_check(message: str, fields: Sequence[Array]) -> Check:
    return Check(fields[0], fields[1], message)


# As a plain named tuple, a check would lose its message in a JAX transformation.
jax.tree_util.register_pytree_node(Check, _flatten_check, _unflatten_check)
