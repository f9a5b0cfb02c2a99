"""The distribution of an approximate fit, on a support that is too large to sum or integrate over."""

import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.pytree import field
from expfam_jax.family import Distribution
from expfam_jax.fitting.approximate.arguments import require_eager
from expfam_jax.fitting.approximate.draws import sample_mcmc
from expfam_jax.inference.log_partition import LogPartition


class _NormalizedDistribution(Distribution):
    """A distribution whose log Z is a pytree leaf, which is valid only as long as eta is unchanged."""

    _log_partition: Array = field(core_ndim=0)

    def __init__(self, distribution: Distribution) -> None:
        super().__init__(distribution.family, distribution.eta)
        self._set(_log_partition=distribution._compute_log_partition())

    def _compute_log_partition(self) -> Array:
        return self._log_partition


class ApproximateDistribution(Distribution):
    """A distribution that takes log Z and the entropy from its fit's result, and draws from Markov chains."""

    # This is not a field, so a JAX transformation, which may change eta, drops it.
    _get_result_log_partition = None

    @classmethod
    def from_distribution(
        cls, distribution: Distribution, get_log_partition: Callable[[], LogPartition]
    ) -> Self:
        """Return a copy of `distribution` that calls `get_log_partition` when it needs log Z."""
        approximate = cls._from_state(distribution.family, distribution.eta)
        approximate._set(_get_result_log_partition=get_log_partition)
        return approximate

    def entropy(self) -> Array:
        return self._get_log_partition().entropy

    def _to_integrable(self) -> Distribution:
        # An integral raises the error for the size of the support, before any annealing.
        return Distribution(self.family, self.eta)

    def _prepare_for_jit(self) -> Distribution:
        return _NormalizedDistribution(self)

    def _compute_log_partition(self) -> Array:
        if self.family._has_explicit_log_partition:
            return super()._compute_log_partition()
        estimate = self._get_log_partition()
        return jnp.where(estimate.ok, estimate.value, jnp.nan)

    def _get_log_partition(self) -> LogPartition:
        if self._get_result_log_partition is None:
            raise TypeError(
                "The estimate of log Z is not a pytree leaf, so a distribution that has passed through a JAX "
                "transformation does not have it. Close over result.distribution, or use "
                "unnormalized_log_prob(x) and subtract result.log_partition.value."
            )
        return self._get_result_log_partition()

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        support, count = self.family.support, math.prod(shape)

        def draw_points(index: int, eta: Array) -> Array:
            if not count or jnp.isnan(eta).any():
                return jnp.full((count, *support.event_shape), jnp.nan)
            return support.encode(sample_mcmc(self.family(eta), jax.random.fold_in(key, index), count).x)

        require_eager("sample", self.family, self.eta, key)
        draws = [draw_points(index, eta) for index, eta in enumerate(self.eta.reshape(-1, self.family.size))]
        return jnp.stack(draws, axis=1).reshape(shape + self.batch_shape + support.event_shape)
