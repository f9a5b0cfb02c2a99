"""The arrays that every method of fitting returns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.pytree import infer_core_ndims, is_traced
from expfam_jax.core.status import Status, get_status, has_estimate


class History(NamedTuple):
    """Every point that the solver evaluated, rejected ones included. A batch is padded with NaN."""

    eta: Array
    """The points, of shape `(*batch, steps, size)`."""
    objective: Array
    """A(eta) - eta · moments, on the quadrature rule in use."""
    decrement: Array
    """The Newton decrement: the distance of the moments from their targets, in the Fisher metric."""


class Observed(NamedTuple):
    """The totals of the data alone, without the pseudo-observations of a conjugate prior."""

    n: Array
    loglik: Array


class Estimate(NamedTuple):
    """The arrays of one fit. Unless `has_estimate(reason)`, the estimated values are NaN."""

    reason: Array
    """The `Reason` code."""
    row: Array
    """The index of the observation that `reason` refers to."""
    offending_mask: Array
    """True for each statistic that `reason` refers to."""
    eta: Array
    inverse_fisher: Any
    """Zero for the statistics that are not free. None if it is computed only on access."""
    undetermined: Array
    """True for each entry of eta that has no standard error."""
    loglik: Array
    n: Array
    rank: Array
    steps: Array
    extra_breakpoints: Array | None
    """On a line: the positions of narrow features that were detected at observations, padded with NaN."""
    history: History | None
    state: Any = None
    """Data that are specific to the method, such as closed-form parameters or the state of the chains."""
    observed: Observed | None = None
    """Set if `n` and `loglik` also count the pseudo-observations of a prior."""

    @property
    def status(self) -> Array:
        """The `Status` of `reason`."""
        return get_status(self.reason)

    @property
    def _core_ndims(self) -> tuple[int, ...]:
        return infer_core_ndims(self, self.reason)

    @property
    def is_attained(self) -> Array:
        """True if the optimum is attained at a finite eta that matches the moments."""
        return self.status <= Status.REDUNDANT

    @property
    def pending(self) -> Array:
        """True if a more robust stage might succeed where this one failed."""
        return self.status >= int(Status.DIVERGENT)

    def set_values(self, **values: Any) -> "Estimate":
        """Return a copy with the fields `values`, which become NaN unless `has_estimate(reason)`."""
        is_valid = has_estimate(self.reason)
        return self._replace(**jax.tree.map(lambda leaf: jnp.where(is_valid, leaf, jnp.nan), values))

    def trim_history(self) -> "Estimate":
        """Return a copy whose history has only as many steps as the longest fit in the batch."""
        if self.history is None or is_traced(self.reason):
            return self
        index = (slice(None),) * self.reason.ndim + (slice(int(self.steps.max())),)
        return self._replace(history=jax.tree.map(lambda leaf: leaf[index], self.history))


def append_history(history: Any, step_count: Array, continuation: Any) -> Any:
    """Return the first `step_count` steps of a `History` or a `Trace`, followed by `continuation`."""

    def join_steps(old: Array, new: Array) -> Array:
        is_old = (jnp.arange(len(old)) < step_count).reshape(-1, *[1] * (old.ndim - 1))
        return jnp.where(is_old, old, jnp.roll(new, step_count, axis=0))

    return history and jax.tree.map(join_steps, history, continuation)
