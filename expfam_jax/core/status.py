"""The status of an integral or a fit, and the reason codes that refine it."""

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from expfam_jax.core.pytree import select_tree


class Status(enum.IntEnum):
    """Whether a fit, or `Family.check`, succeeded. Results hold the status as an integer array.

    Examples:
        >>> result = ef.fit(ef.named.Poisson(), [1, -2], throw=False)
        >>> print(ef.Status(int(result.status)).name)
        INVALID_DATA
    """

    OK = 0
    """The solver converged, and the integral was verified."""
    REDUNDANT = 1
    """The statistics are linearly dependent. The distribution is correct, but eta is not unique."""
    BOUNDARY = 2
    """The optimum is on the boundary of the natural parameter space, or at infinity."""
    INVALID_DATA = 3
    """An observation, a weight or a target moment is invalid."""
    NO_SOLUTION = 4
    """The moments are infeasible, or the sample is degenerate."""
    DIVERGENT = 5
    """The partition function Z is infinite."""
    INACCURATE = 6
    """The result could not be verified at this precision."""
    STEP_LIMIT = 7
    """The solver reached `max_steps` before it converged."""


def get_status_names(statuses: ArrayLike) -> np.ndarray:
    """Return the name of each `Status` in `statuses`."""
    return np.array([status.name for status in Status])[np.asarray(statuses, int)]


class Reason(enum.IntEnum):
    """The detailed cause of a status. The tens digit is the `Status`, which `get_status` returns."""

    CONVERGED = 0
    DEPENDENT = 10
    UNIDENTIFIED = 11
    PSEUDOLIKELIHOOD_UNIDENTIFIED = 12
    NO_RESIDUAL_DF = 13
    UNBOUNDED = 20
    ON_BOUNDARY = 21
    THETA_UNBOUNDED = 22
    POISSON_LIMIT = 23
    PERFECT_PREDICTION = 24
    NOT_FINITE = 30
    OUTSIDE_SUPPORT = 31
    INVALID_STATISTIC = 32
    INVALID_WEIGHT = 33
    ZERO_TOTAL_WEIGHT = 34
    INVALID_TARGET = 35
    FAMILY_MISMATCH = 36
    INVALID_DESIGN = 37
    INVALID_DERIVATIVE = 38
    DEGENERATE = 40
    INFEASIBLE = 41
    INCONSISTENT = 42
    CONFLICTING_TARGETS = 43
    SCORE_UNDETERMINED = 44
    NOT_NORMALIZABLE = 50
    INVALID_START = 51
    IMPROPER_ESTIMATE = 52
    UNVERIFIED = 60
    ROUNDING_ERROR = 61
    CLOSED_FORM_MISMATCH = 62
    NEARLY_INFEASIBLE = 63
    SADDLE_POINT = 64
    TAILS_TOO_HEAVY = 65
    PRECISION_LOSS = 66
    NOT_MIXED = 67
    NOT_PERIODIC = 68
    MAX_STEPS_REACHED = 70
    MAX_SWEEPS_REACHED = 71
    INTERRUPTED = 72


def get_status(reason: Any) -> Any:
    """Return the `Status` of each reason code."""
    return reason // 10


def has_estimate(reason: Any) -> Any:
    """Return for each reason code whether there is an estimate, even a redundant or unbounded one."""
    return get_status(reason) <= int(Status.BOUNDARY)  # NumPy converts an enum slowly


def select_reason(*rules: tuple[Any, Any], otherwise: Any) -> Array:
    """Return the reason of the first `(condition, reason)` that holds."""
    reason = jnp.asarray(otherwise, jnp.int32)
    for condition, candidate in reversed(rules):
        if condition is not False:
            reason = jnp.where(condition, jnp.asarray(candidate, jnp.int32), reason)
    return reason


def select_earlier_error(first: Any, second: Any) -> Any:
    """Merge the errors of two blocks of rows: tuples that start with a reason code or 0.

    A total weight of zero is an error only if both blocks have it.
    """
    is_second = (first[0] == Reason.ZERO_TOTAL_WEIGHT) | (first[0] == 0) & (
        second[0] != Reason.ZERO_TOTAL_WEIGHT
    )
    return select_tree(is_second, second, first)
