"""A quadrature rule: weighted nodes that replace a support."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import dot


class Cumulants(NamedTuple):
    """The log of the mass of some points, and the mean and covariance of phi among them."""

    log_mass: Array
    mean: Array
    covariance: Array

    @classmethod
    def create_empty(cls, eta: Array) -> "Cumulants":
        """Return the cumulants of an empty set of points, shaped for `eta`."""
        return cls(jnp.array(-jnp.inf, eta.dtype), jnp.zeros_like(eta), jnp.zeros(2 * eta.shape, eta.dtype))

    def merge(self, other: "Cumulants") -> "Cumulants":
        """Return the cumulants of the union of both sets of points."""
        log_mass, difference = jnp.logaddexp(self.log_mass, other.log_mass), other.mean - self.mean
        weight, other_weight = (
            jnp.exp(cumulants.log_mass - _replace_empty_log_mass(log_mass)) for cumulants in (self, other)
        )
        covariance = (
            weight * (self.covariance + other_weight * jnp.outer(difference, difference))
            + other_weight * other.covariance
        )
        return Cumulants(log_mass, weight * self.mean + other_weight * other.mean, covariance)


class Rule(NamedTuple):
    """Z(eta) is the sum over the nodes of exp(log_weights + eta · statistics)."""

    log_weights: Array
    """The log weights, including log h. An excluded node has -inf here, and statistics of zero."""
    statistics: Array
    """The values of phi, with one column for each node."""

    @classmethod
    def from_values(cls, integrand_values: Array, log_weights: Array) -> "Rule":
        """Build a rule from `Integrand.evaluate` at the nodes, excluding those with an infinite statistic."""
        log_weights = jnp.where(log_weights == -jnp.inf, -jnp.inf, log_weights + integrand_values[0])
        is_included = (log_weights != -jnp.inf) & ~jnp.any(jnp.isinf(integrand_values[1:]), axis=0)
        return cls(
            jnp.where(is_included, log_weights, -jnp.inf), jnp.where(is_included, integrand_values[1:], 0)
        )

    @classmethod
    def from_unchecked_values(cls, integrand_values: Array, log_weights: Array) -> "Rule":
        """Build a rule that keeps infinite statistics, so that later checks fail on them."""
        return cls(
            jnp.where(log_weights == -jnp.inf, -jnp.inf, log_weights + integrand_values[0]),
            integrand_values[1:],
        )

    def compute_log_masses(self, eta: Array) -> Array:
        """Return the log of each node's term of Z."""
        return self.log_weights + dot(eta, self.statistics)

    def compute_cumulants(self, eta: Array) -> Cumulants:
        """Return the cumulants of all nodes, which are finite apart from the log mass if there is no mass."""
        log_masses = self.compute_log_masses(eta)
        log_mass = jax.nn.logsumexp(log_masses)
        masses = jnp.exp(log_masses - _replace_empty_log_mass(log_mass))
        mean = dot(self.statistics, masses)
        offsets = self.statistics - mean[:, None]
        return Cumulants(log_mass, mean, dot(offsets * masses, offsets.T))

    def log_partition(self, eta: Array) -> Array:
        """Return log Z, expanded about the mean so that its derivatives in `eta` have no cancellation."""
        detached_eta = lax.stop_gradient(eta)
        log_masses = self.compute_log_masses(detached_eta)
        masses = lax.stop_gradient(jax.nn.softmax(log_masses))
        mean = lax.stop_gradient(dot(self.statistics, masses))
        offsets = jnp.where(masses > 0, self.statistics - mean[:, None], 0)  # their powers could overflow
        return dot(eta - detached_eta, mean) + jax.nn.logsumexp(log_masses + dot(eta - detached_eta, offsets))


def _replace_empty_log_mass(log_mass: Array) -> Array:
    return jnp.where(log_mass == -jnp.inf, 0, log_mass)
