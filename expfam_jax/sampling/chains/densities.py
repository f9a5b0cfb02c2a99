"""The target density of the chains, and the reference density from which tempering leads to it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.cholesky import cholesky, invert_lower_triangular
from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.integration.integrand import Integrand
from expfam_jax.sampling.chains.encoding import ChainState, StateEncoding


class ReferenceDensity(NamedTuple):
    """A multivariate Student t density of the coordinates. Its scale matrix is also the metric of HMC."""

    center: Array
    factor: Array
    """The Cholesky factor of the scale matrix."""
    whitening: Array
    """The inverse of `factor`."""

    @classmethod
    def from_draws(cls, u: Array) -> "ReferenceDensity":
        """Match the mean and covariance of the columns of `u`. With few columns, correlations are shrunk."""
        center, precision = jnp.mean(u, axis=1), get_precision()
        covariance = dot(u - center[:, None], u.T - center) / u.shape[1]
        ridge = jnp.diagonal(covariance) * min(1, (len(u) / u.shape[1]) ** 3 + precision.eps**0.6)
        min_variance = (64 * precision.eps * center) ** 2 + precision.tiny**0.5
        factor = cholesky(covariance + jnp.diag(ridge + min_variance)) if len(u) else covariance
        return cls(center, factor, invert_lower_triangular(factor) if len(u) else factor)

    @property
    def df(self) -> int:
        """The degrees of freedom, which give heavy tails and yet a radius near that of a normal density."""
        return 6 + 2 * len(self.center)

    def compute_log_prob(self, u: Array) -> Array:
        """Return the log density at each column of `u`."""
        half_df, dimension = self.df / 2, len(self.center)
        squared_radii = jnp.sum(dot(self.whitening, u - self.center[:, None]) ** 2, axis=0)
        power = half_df + dimension / 2
        constant = math.lgamma(power) - math.lgamma(half_df) - dimension / 2 * math.log(math.tau * half_df)
        log_determinant = jnp.sum(jnp.log(jnp.diagonal(self.factor)))
        return constant - log_determinant - power * jnp.log1p(squared_radii / self.df)

    def draw_coordinates(self, key: Array, count: int, scale: Any = 1.0) -> Array:
        """Draw `count` columns, with their offsets from the center multiplied by `scale`."""
        noise = jax.random.normal(key, (len(self.center) + self.df, count), self.center.dtype)
        scales = scale / jnp.sqrt(jnp.mean(noise[: self.df] ** 2, axis=0))
        return self.center[:, None] + dot(self.factor, noise[self.df :] * scales)


class TargetDensity(NamedTuple):
    """The density h exp(eta · phi) of a state. Tempering gives reference^(1 - beta) target^beta."""

    integrand: Integrand
    eta: Array
    reference: ReferenceDensity
    step_size: Array
    """The length of a leapfrog step, in the metric of the reference density."""
    graph: Any
    """The `InteractionGraph` if the statistics are pairwise, and otherwise None."""

    @property
    def encoding(self) -> StateEncoding:
        """The encoding of the support."""
        return StateEncoding(self.integrand.support)

    def compute_log_density(self, state: ChainState) -> Array:
        """Return the unnormalized log target density of each chain, with the log Jacobian included."""
        x, log_jacobian = self.encoding.decode_state(state)
        log_density = self.integrand.compute_projection(x, jnp.append(1, self.eta)) + log_jacobian
        return jnp.where(log_jacobian == -jnp.inf, -jnp.inf, log_density)

    def compute_log_reference(self, state: ChainState) -> Array:
        """Return the log reference density of each chain, under which the sites are uniform."""
        return self.reference.compute_log_prob(state.coordinates) - float(
            np.sum(np.log(self.encoding.value_counts))
        )

    def compute_log_ratio(self, state: ChainState) -> Array:
        """Return log(target / reference), which is the derivative of the tempered log density in beta."""
        return self.compute_log_density(state) - self.compute_log_reference(state)

    def draw_reference_states(self, key: Array, count: int, scale: Any = 1.0) -> ChainState:
        """Draw `count` states from the reference density, with its scale multiplied by `scale`."""
        keys, value_counts = jax.random.split(key), self.encoding.value_counts[:, None]
        site_states = jax.random.randint(keys[0], (len(value_counts), count), 0, value_counts, jnp.int32)
        return ChainState(site_states, self.reference.draw_coordinates(keys[1], count, scale))

    def draw_overdispersed_states(self, key: Array, count: int) -> ChainState:
        """Draw starts that do not depend on the target. Half have equal sites, as an ordered phase does."""
        (site_states, u), value_counts = (
            self.draw_reference_states(key, count, 2.0),
            self.encoding.value_counts[:, None],
        )
        common_values = np.arange(count) * min(value_counts.max(initial=1), count // 4) // (count // 2)
        ordered_states = (common_values % value_counts).astype(np.int32)
        return ChainState(jnp.where(np.arange(count) < count // 2, ordered_states, site_states), u)


def temper_log_density(beta: Array, log_density: Array) -> Array:
    """Return `beta * log_density`, with NaN treated as -inf, and with 0 for every point at beta = 0."""
    return jnp.where(beta > 0, beta * jnp.where(jnp.isnan(log_density), -jnp.inf, log_density), 0)
