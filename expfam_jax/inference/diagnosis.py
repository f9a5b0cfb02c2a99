"""The checks that a method reports for its estimate, and the one ranking that maps them to a reason code."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jax import Array

from expfam_jax.core.status import Reason, select_reason


class Diagnosis(NamedTuple):
    """Checks in decreasing order of priority. A method leaves those that it does not run at the default."""

    data_error: Any = None
    """The reason code for invalid data, or 0."""
    failure: Any = None
    """The reason code for a failure that only the method can explain, such as infeasible moments; or 0."""
    is_finite: Any = True
    """Whether the objective is finite at the estimate."""
    converged: Any = True
    is_verified: Any = True
    """Whether the integral was verified."""
    is_precise: Any = True
    """Whether the rounding error is acceptable."""
    matches_closed_form: Any = True
    is_on_boundary: Any = False
    """Whether eta lies on the boundary of the natural parameter space."""
    is_unbounded: Any = False
    """Whether the likelihood is greatest as eta goes to infinity."""
    is_rank_deficient: Any = False

    def classify(self, variants: Mapping[Reason, Reason] | None = None) -> Array:
        """Return the reason code of the first check that fails.

        Args:
            variants: codes whose messages suit the method better, keyed by those that they replace.
        """
        rules = (
            (_negate(self.is_finite), Reason.UNVERIFIED),
            (_negate(self.converged), Reason.MAX_STEPS_REACHED),
            (_negate(self.is_verified), Reason.UNVERIFIED),
            (_negate(self.is_precise), Reason.ROUNDING_ERROR),
            (_negate(self.matches_closed_form), Reason.CLOSED_FORM_MISMATCH),
            (self.is_on_boundary, Reason.ON_BOUNDARY),
            (self.is_unbounded, Reason.UNBOUNDED),
            (self.is_rank_deficient, Reason.DEPENDENT),
        )
        return select_reason(
            *((code != 0, code) for code in (self.data_error, self.failure) if code is not None),
            *((condition, (variants or {}).get(reason, reason)) for condition, reason in rules),
            otherwise=Reason.CONVERGED,
        )


def _negate(condition: Any) -> Any:
    return not condition if isinstance(condition, bool) else ~condition
