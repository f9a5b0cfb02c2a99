"""How a status reaches the user: as an error, as a warning, or as a field of the result."""

import sys
import warnings
from typing import Any

import jax
from jax import Array

from expfam_jax.core.pytree import is_traced
from expfam_jax.core.status import Reason, Status, get_status, has_estimate
from expfam_jax.execution.batching import to_jax_array
from expfam_jax.execution.devices import to_numpy


class StatusMixin:
    """The status attributes that every kind of result has."""

    _estimate: Any
    _is_precision_dependent = True

    @property
    def steps(self) -> Array:
        """The number of points that the solver evaluated."""
        return to_jax_array(self._estimate.steps)

    @property
    def status(self) -> Array:
        """The `Status` of each fit, as an integer array with the shape of the batch."""
        return to_jax_array(self._estimate.status)

    @property
    def ok(self) -> Array:
        """True for each fit whose status is `Status.OK`."""
        return to_jax_array(self._estimate.status == Status.OK)


def raise_or_warn(result: Any) -> Any:
    """Raise for a single fit that failed, and warn of any other status but OK. Traced code does neither."""
    if is_traced(result._estimate.reason):
        return result
    reason = to_numpy(result._estimate.reason)
    # An interrupted fit is returned, so that it can be resumed.
    if not reason.shape and not has_estimate(reason) and reason != Reason.INTERRUPTED:
        raise FitError(_detach_result(result))
    if (get_status(reason) != int(Status.OK)).any():
        warn_caller(_detach_result(result).message)
    return result


def warn_caller(message: str) -> None:
    """Issue a `FitWarning` that points to the innermost frame outside this library."""
    frame, stacklevel = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("expfam_jax."):
        frame, stacklevel = frame.f_back, stacklevel + 1
    warnings.warn(message, FitWarning, stacklevel=stacklevel)


def _detach_result(result: Any) -> Any:
    """Under `jax.grad`, replace the tracers by their values, so that the result can be read afterwards."""
    if not is_traced(result):
        return result
    detached = jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, result)
    return detached._copy_transient_fields(result)


class FitError(ValueError):
    """The error that is raised when a single fit has no estimate, unless `throw=False`.

    Args:
        result: the failed result, with its `status` and `message`. It is stored as the attribute `result`.

    Examples:
        >>> try:
        ...     ef.fit(ef.named.Poisson(), [1, -2])
        ... except ef.FitError as error:
        ...     print(error.result.status == ef.Status.INVALID_DATA)
        True
    """

    def __init__(self, result: Any) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.message


class FitWarning(UserWarning):
    """The warning that a fit is REDUNDANT or on the BOUNDARY, or that some fits of a batch are not OK.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     result = ef.fit(ef.named.Poisson(), [0, 0])
        >>> print(caught[0].category.__name__)
        FitWarning
    """
