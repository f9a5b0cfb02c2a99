"""Estimates of the means of statistics from a run of chains, with their Monte Carlo errors.

Chains with similar starts form a group. Groups are independent, so the variance of their means gives the
Monte Carlo error for any autocorrelation, and it is inflated if the chains still depend on their starts.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import map_row_blocks
from expfam_jax.features.monomials import MonomialStatistics
from expfam_jax.integration.integrand import Integrand

GROUP_COUNT = 64
MAX_R_HAT = 1.05
# A variance is zero if it is within the rounding error of this many machine epsilons.
_ROUNDING_EPS_MULTIPLE = 64


class CenteredSums(NamedTuple):
    """The sums of the statistics minus a center, and of the squares of those differences."""

    totals: Array
    """The sums, with one row for each group."""
    squares: Array


@cached_jit
def sum_statistics(integrand: Integrand, x: Array, center: Array) -> CenteredSums:
    """Sum phi - `center` over the points `x`, of shape (sweeps, chains, *event)."""
    event_shape, structure = x.shape[2:], integrand.structure
    groups = (
        x.reshape(len(x), GROUP_COUNT, -1, *event_shape).swapaxes(0, 1).reshape(GROUP_COUNT, -1, *event_shape)
    )
    count = groups.shape[1]
    if isinstance(structure, MonomialStatistics) and structure.output_indices is None:
        totals = jax.vmap(structure.sum_monomials)(groups).astype(x.dtype)
        # A product of spins or of bits has the same two values as one of them, so its square is affine in it.
        low, high = structure.support.values
        total, offsets = jnp.sum(totals, axis=0), (low - center, high - center)
        squares = (
            sum(offsets) * (total - GROUP_COUNT * count * center)
            - GROUP_COUNT * count * offsets[0] * offsets[1]
        )
        return CenteredSums(totals - count * center, squares)

    def sum_group(x: Array) -> Array:
        offsets = jax.vmap(integrand.statistics)(x) - center
        return jnp.stack([jnp.sum(offsets, axis=0), jnp.sum(offsets**2, axis=0)])

    sums = map_row_blocks(jax.vmap(sum_group), groups, count * len(center))
    return CenteredSums(sums[:, 0], jnp.sum(sums[:, 1], axis=0))


class Measurement(NamedTuple):
    """The estimates from one run. The last axis of each array is that of the statistics."""

    mean: Any
    variance: Any
    deviations: Any
    """A matrix D with one row for each group, for which `D.T @ D` is the covariance of `mean`."""
    ess: Any
    """The effective sample size."""
    between_fraction: Any
    """The fraction of the variance that lies between half chains, which is 1 if they do not move."""

    @classmethod
    def from_sums(
        cls, halves: list[CenteredSums], center: Any, sweep_count: int, chain_count: int
    ) -> "Measurement":
        """Combine the sums about `center` of the two `halves` of a run."""
        draw_count = sweep_count * chain_count
        means = np.array([half.totals for half in halves], float) * (2 * GROUP_COUNT / draw_count)
        mean = means.mean(axis=(0, 1))
        squares = sum(np.asarray(half.squares, float) for half in halves) / draw_count
        rounding = _ROUNDING_EPS_MULTIPLE * np.finfo(halves[0].squares.dtype).eps
        is_varying = squares - mean**2 > rounding * squares + (rounding * center) ** 2
        variance = np.where(is_varying, squares - mean**2, 0)
        deviations = is_varying * (means.mean(axis=0) - mean) / np.sqrt(GROUP_COUNT * (GROUP_COUNT - 1))
        squared_errors = np.sum(deviations**2, axis=0)
        ess = np.divide(
            variance, squared_errors, out=np.full_like(mean, draw_count), where=squared_errors > 0
        )
        between_variance = chain_count / GROUP_COUNT * means.var(axis=(0, 1), ddof=1)
        between_fraction = np.divide(between_variance, variance, out=np.zeros_like(mean), where=is_varying)
        return cls(center + mean, variance, deviations, ess, np.minimum(between_fraction, 1))

    @property
    def r_hat(self) -> Any:
        """The Gelman-Rubin statistic of the split chains."""
        with np.errstate(divide="ignore"):
            return (1 - self.between_fraction) ** -0.5

    @property
    def is_mixed(self) -> bool:
        """True if R-hat is acceptable for every statistic."""
        return bool(np.all(self.r_hat <= MAX_R_HAT))

    @property
    def is_stuck(self) -> bool:
        """True if some statistic varies more between the chains than within them."""
        return bool(np.max(self.between_fraction) > 0.5)

    @property
    def harmonic_mean_ess(self) -> float:
        """The harmonic mean of `ess` over the statistics."""
        return float(1 / np.mean(1 / self.ess))
