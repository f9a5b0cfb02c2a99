"""A distribution whose statistics have a structure that allows faster sums than enumeration."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.pytree import Batched, are_trees_equal
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family.distribution import Distribution
from expfam_jax.integration.discrete.elimination import Elimination
from expfam_jax.integration.discrete.enumeration import Enumeration
from expfam_jax.integration.discrete.sums import require_sums


class StructuredDistribution(Distribution):
    """The entropy, the KL divergence and the marginals follow from the derivatives of an exact sum."""

    def entropy(self) -> Array:
        integrand = self.family._locate_features()._integrand
        if integrand.log_base is not None and not isinstance(integrand.elimination, Elimination):
            return super().entropy()
        return self._compute_log_partition() - self._compute_mean_exponent(1, self.eta)

    def _prepare_for_jit(self) -> Distribution:
        return self._locate_features()

    def _compute_closed_form_kl(self, other: Distribution) -> Array | None:
        if not are_trees_equal(self.family, other.family):
            return None
        mean_exponent_difference = self._compute_mean_exponent(0, self.eta - other.eta)
        return mean_exponent_difference + other._compute_log_partition() - self._compute_log_partition()

    def _compute_mean_exponent(self, base_power: int, eta: Array) -> Array:
        """Return the mean of `base_power * log h + eta · phi`. Only an elimination includes log h."""
        located = self._locate_features()
        if isinstance(located.family._integrand.elimination, Elimination):
            return _compute_mean_projection(located, base_power, eta)
        return jnp.sum(eta * self.family.moments(self.eta), axis=-1)

    def _compute_entry_cumulants(self, order: int) -> Array:
        located = self._locate_features()
        if isinstance(require_sums(located.family._integrand, self.family.size), Enumeration):
            return super()._compute_entry_cumulants(order)
        return _compute_site_cumulants(order, located, self._compute_log_partition())


@cached_jit
def _compute_mean_projection(distribution: Distribution, base_power: int, eta: Array) -> Array:
    def compute_element(element: Distribution, eta: Array) -> Array:
        elimination = element.family._integrand.elimination
        return elimination.compute_mean_projection(element.eta, jnp.append(base_power, eta))

    return vectorize(compute_element, distribution, Batched(eta, 1))


@cached_jit(static_argnums=0)
def _compute_site_cumulants(order: int, distribution: Distribution, log_partition: Array) -> Array:
    """Return the mean (`order` 1) or the variance (`order` 2) of each site; NaN if `log_partition` is."""

    def compute_element(element: Any, log_partition: Array) -> Array:
        sums: Any = require_sums(element.family._integrand, element.family.size)
        probabilities, support = sums.compute_marginals(element.eta), element.family.support
        values = jnp.array(support.values, probabilities.dtype)
        mean = dot(probabilities, values)
        cumulants = mean if order == 1 else jnp.sum(probabilities * (values - mean[:, None]) ** 2, axis=1)
        return cumulants.reshape(support.shape) * jnp.where(jnp.isnan(log_partition), jnp.nan, 1)

    return vectorize(compute_element, distribution, Batched(log_partition, 0))
