"""The summary of data that consists of the mean of phi alone, computed in bounded memory."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import find_argmax
from expfam_jax.core.pytree import select_tree
from expfam_jax.execution.batching import to_working_dtype
from expfam_jax.execution.partitioning import run_partitioned
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family import Family
from expfam_jax.fitting.summaries.base import FamilySummary, FitData, Summary
from expfam_jax.fitting.summaries.data import Moments, Observations
from expfam_jax.fitting.summaries.merging import select_nonempty
from expfam_jax.integration.integrand import Integrand
from expfam_jax.supports import Support


class MeanSummary(FamilySummary):
    """A summary for a support on which no quadrature rule has to be located."""

    family: Family
    means: Moments

    def _to_moments(self) -> Moments:
        return self.means

    def _merge(self, other: "MeanSummary") -> "MeanSummary":
        return self._replace(means=vectorize(_merge_moments, self.means, other.means))


def summarize_means(family: Family, observations: Observations) -> Summary:
    """Reduce a batch of data sets to the mean of phi."""
    return MeanSummary(family, compute_moments(family, observations))


def compute_moments(family: Family, data: FitData) -> Moments:
    """Return the `Moments` of observations, of a summary or of moments."""
    if isinstance(data, Observations):
        return run_partitioned(_average_observations, family._structured_integrand, data)
    return data._to_moments() if isinstance(data, Summary) else data


def clean_observations(support: Support, observations: Observations) -> tuple[Array, Array]:
    """Return points at which phi is safe to evaluate, and weights that are 0 for rows outside `support`."""
    x, weights, is_inside = observations.x, observations.weights, support.contains(observations.x)
    x = jnp.where(is_inside.reshape(-1, *[1] * (x.ndim - 1)), support.canonicalize(x), support.any_point())
    weights = jnp.where(is_inside, jnp.ones((), x.dtype) if weights is None else weights, 0)
    return jnp.where((weights > 0).reshape(-1, *[1] * (x.ndim - 1)), x, x[find_argmax(weights)]), weights


@cached_jit
def _average_observations(integrand: Integrand, observations: Observations) -> Moments:
    size = jax.eval_shape(integrand.statistics, integrand.support.any_point()).size

    def average_element(integrand: Integrand, observations: Observations) -> Moments:
        x, weights = clean_observations(integrand.support, observations)
        n = jnp.sum(weights)
        means = integrand.sum_values(x, weights, size) / jnp.where(n > 0, n, 1)
        is_nonfinite = jnp.zeros(len(x), bool)
        if integrand.structure is None:
            is_nonfinite = ~jnp.isfinite(
                lax.stop_gradient(integrand.compute_projection(x, jnp.ones_like(means)))
            )
        return Moments(means[1:], n, means[0], *observations.find_data_error(integrand.support, is_nonfinite))

    return vectorize(average_element, integrand, to_working_dtype(observations))


@cached_jit
def _merge_moments(first: Moments, second: Moments) -> Moments:
    n = first.n + second.n
    average = lambda a, b: (first.n * a + second.n * b) / n
    error = select_tree(first.data_error != 0, (first.data_error, first.row), (second.data_error, second.row))
    merged = Moments(
        average(first.moments, second.moments), n, average(first.log_base, second.log_base), *error
    )
    return select_nonempty(first, second, merged)
