"""An estimate of log Z and of the entropy, with their Monte Carlo errors."""

from typing import Any, NamedTuple

import numpy as np

from expfam_jax.core.status import Status

_MESSAGES = {
    Status.OK: "The variance of the importance weights is within the tolerance.",
    Status.DIVERGENT: "Z is infinite: the density does not decay in some direction.",
    Status.INACCURATE: (
        "Annealing failed: the distribution has a sharp phase transition, a mode that the chains missed, or "
        "points where it is undefined. Raise max_sweeps in method=ef.MCMC(...)."
    ),
}


class LogPartition(NamedTuple):
    """log Z and the entropy, as `estimate_log_partition` returns them. Each field has the batch's shape.

    The numbers are NaN unless the status is OK, except that `value` is `inf` where Z diverges.

    Examples:
        >>> print(ef.LogPartition(1.5, 0.01, 1.2, 0.02, ef.Status.OK).ok)
        True
    """

    value: Any
    """The estimate of log Z."""
    stderr: Any
    """The Monte Carlo standard error of `value`."""
    entropy: Any
    """The estimate of the entropy, in nats."""
    entropy_stderr: Any
    """The Monte Carlo standard error of `entropy`."""
    status: Any
    """The `Status` of each estimate: OK, DIVERGENT or INACCURATE."""

    @property
    def ok(self) -> Any:
        """True for each estimate whose status is `Status.OK`."""
        return self.status == Status.OK

    @property
    def message(self) -> str:
        """The cause of the worst status in the batch, and a remedy."""
        status = Status(int(np.max(self.status)))
        return f"{status.name}: {_MESSAGES[status]}"
