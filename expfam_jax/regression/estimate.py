"""The record that each stage of a regression returns."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import infer_core_ndims
from expfam_jax.core.status import Status, get_status, has_estimate
from expfam_jax.regression.directions import Direction


class GLMEstimate(NamedTuple):
    """One regression, or a batch. If the reason code has no estimate, `params` and `basis` are NaN."""

    reason: Array
    row: Array
    """The index of the first invalid row, if there is one."""
    offending_mask: Array
    """Which params the reason code concerns."""
    params: Array
    """The coefficients, with 0 where a column was dropped."""
    basis: Array
    """Its columns are directions in the space of the params."""
    kinds: Array
    """The `Direction` of each column of `basis`."""
    dropped_mask: Array
    undetermined_mask: Array
    """Which params have no standard error."""
    rank: Array
    steps: Array
    size: Any
    """The size of a negative binomial; otherwise None."""
    strength: Array | None = None
    """The strength of the penalty, along a path."""

    @classmethod
    def from_zeros(cls, param_count: int, size: Array | None, shape: tuple[int, ...] = ()) -> "GLMEstimate":
        """Build a batch of `shape`, in which every field but `size` is zero."""
        count, mask = jnp.zeros(shape, jnp.int32), jnp.zeros((*shape, param_count), bool)
        basis = jnp.zeros((*shape, param_count, param_count), get_precision().dtype)
        params, kinds = mask.astype(basis.dtype), mask.astype(jnp.int8)
        return cls(count, count, mask, params, basis, kinds, mask, mask, count, count, size)

    @property
    def covariance_factor(self) -> Array:
        """The F for which `F @ F.T` is the covariance at unit dispersion: the estimated part of `basis`."""
        return jnp.where(self.kinds[..., None, :] == Direction.ESTIMATED, self.basis, 0)

    @property
    def status(self) -> Array:
        """The `Status` of each reason code."""
        return get_status(self.reason)

    @property
    def pending(self) -> Array:
        """True where a more robust stage might succeed."""
        return self.status >= Status.DIVERGENT

    @property
    def _core_ndims(self) -> tuple[int, ...]:
        return infer_core_ndims(self, self.reason)

    def set_reason(self, reason: Array) -> "GLMEstimate":
        """Replace the reason code of one regression, and make its numbers NaN if that has no estimate."""
        params, basis = (
            jnp.where(has_estimate(reason), array, jnp.nan) for array in (self.params, self.basis)
        )
        return self._replace(reason=reason, params=params, basis=basis)
