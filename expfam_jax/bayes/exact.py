"""Posteriors and predictive distributions of the classical conjugate pairs.

At any parameters, the evidence is the likelihood times the prior divided by the posterior. So it needs no
formula of its own, and is as accurate as those three densities.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.pytree import Batched, Pytree
from expfam_jax.core.status import Reason
from expfam_jax.data.keys import read_key
from expfam_jax.data.types import DataLike
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family import Distribution
from expfam_jax.fitting import Summary
from expfam_jax.fitting.priors import Conjugate
from expfam_jax.fitting.summaries.closed_form import ClosedFormSummary
from expfam_jax.named.base import ParamDict
from expfam_jax.named.conjugate_pairs import ConjugatePair


@cached_jit
def compute_exact_posterior(
    pair: ConjugatePair, prior: Distribution | Conjugate, summary: Summary
) -> tuple[Distribution, Array]:
    """Return the posterior and the log evidence of each data set. Both are NaN for invalid data."""
    state, log_evidence = vectorize(_update_element, pair, prior, summary)
    return pair.get_prior_family()._build_distribution(state), log_evidence


def _update_element(pair: ConjugatePair, prior: Any, summary: Summary) -> tuple[ParamDict, Array]:
    """Return the state of the posterior and the log evidence, for one data set."""
    if isinstance(prior, Conjugate):
        prior_statistics = _get_sufficient_statistics(pair, prior._summary, prior.n, prior.totals / prior.n)
        hyperparams = pair.accumulate(pair.get_flat_accumulator(), *prior_statistics)
        prior = _build_distribution(pair, hyperparams)
    else:
        hyperparams = pair.to_accumulator(prior.params)
    data = summary._to_moments()
    statistics = _get_sufficient_statistics(pair, summary, data.n, jnp.where(data.n == 0, 0, data.moments))
    posterior, model, log_ratio = _update_prior(pair, prior, hyperparams, statistics)
    loglik = summary._compute_loglik(model._unwrap() if isinstance(summary, ClosedFormSummary) else model)
    is_valid = (data.data_error == 0) | (data.data_error == Reason.ZERO_TOTAL_WEIGHT)
    outputs = posterior._state, loglik + log_ratio
    return jax.tree.map(lambda leaf: jnp.where(is_valid, leaf, jnp.nan), outputs)


def _get_sufficient_statistics(
    pair: ConjugatePair, summary: Summary | None, n: Array, moments: Any
) -> tuple[Any, ...]:
    """Return n, the mean of t(x) and the mean divergence from it."""
    if isinstance(summary, ClosedFormSummary):
        return summary.reduced[:3]
    if (
        pair.summary_family is not pair.family
    ):  # A family with a fixed parameter has t(x) as its only statistic.
        return n, moments[0], jnp.zeros_like(n)
    return n, *pair.family._located(moments)


def _build_distribution(pair: ConjugatePair, hyperparams: ParamDict) -> Distribution:
    """Return the conjugate distribution that has `hyperparams`, which are in the form that data add to."""
    return pair.get_prior_family().from_params(**pair.to_params(hyperparams))


def _update_prior(
    pair: ConjugatePair, prior: Distribution, hyperparams: ParamDict, statistics: tuple[Any, ...]
) -> tuple[Distribution, Distribution, Array]:
    """Return the posterior, the model at a typical point of it, and `log(prior / posterior)` there."""
    posterior = _build_distribution(pair, pair.accumulate(hyperparams, *statistics))
    point = jax.lax.stop_gradient(pair.get_typical_point(posterior))
    return posterior, pair.build_distribution(point), prior.log_prob(point) - posterior.log_prob(point)


class Predictive(Pytree):
    """The distribution of one new observation, `p(x) = ∫ p(x | params) p(params | data) d params`.

    Examples:
        >>> uniform = ef.named.Beta().from_params(a=1, b=1)
        >>> predictive = ef.posterior(ef.named.Bernoulli(), [1, 1, 1], uniform).predictive
        >>> print(f"{predictive.prob(1):.4f}")  # Laplace's rule of succession
        0.8000
    """

    _pair: ConjugatePair
    _posterior: Distribution

    def log_prob(self, x: DataLike) -> Array:
        """Compute the log density or log mass, which is `-inf` outside the support.

        Args:
            x: points of shape `(*shape, *event)`.

        Returns:
            An array whose shape is `shape` broadcast with the posterior's batch shape.

        Examples:
            >>> uniform = ef.named.Beta().from_params(a=1, b=1)
            >>> print(ef.posterior(ef.named.Bernoulli(), [1, 1, 1], uniform).predictive.log_prob(2))
            -inf
        """
        return _compute_log_prob(self._pair, self._posterior, self._pair.family._as_points(x))

    def prob(self, x: DataLike) -> Array:
        """Compute the density or mass, `exp(log_prob(x))`.

        Args:
            x: points of shape `(*shape, *event)`.

        Returns:
            An array whose shape is `shape` broadcast with the posterior's batch shape.

        Examples:
            >>> uniform = ef.named.Beta().from_params(a=1, b=1)
            >>> print(f"{ef.posterior(ef.named.Bernoulli(), [1, 1, 1], uniform).predictive.prob(0):.4f}")
            0.2000
        """
        return jnp.exp(self.log_prob(x))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Draw independent observations, each with its own parameters from the posterior.

        Args:
            key: a JAX random key.
            shape: the number or the shape of the draws.

        Returns:
            An array of shape `(*shape, *batch, *event)`.

        Raises:
            TypeError: if `key` is not one random key.

        Examples:
            >>> uniform = ef.named.Beta().from_params(a=1, b=1)
            >>> predictive = ef.posterior(ef.named.Bernoulli(), [1, 1, 1], uniform).predictive
            >>> print(predictive.sample(jax.random.key(0), 3).shape)
            (3,)
        """
        observation_key, params_key = jax.random.split(read_key(key))
        return _sample_observations(self._pair, observation_key, self._posterior.sample(params_key, shape))


@cached_jit
def _sample_observations(pair: ConjugatePair, key: Array, params: Array) -> Array:
    return pair.build_distribution(params).sample(key)


@cached_jit
def _compute_log_prob(pair: ConjugatePair, posterior: Distribution, x: Array) -> Array:
    return vectorize(
        _compute_point_log_prob, pair, posterior, Batched(x, len(pair.family.support.event_shape))
    )


def _compute_point_log_prob(pair: ConjugatePair, posterior: Distribution, x: Array) -> Array:
    """Return the log evidence of the single observation `x`, with `posterior` as the prior."""
    support = pair.family.support
    mean, divergence = pair.summary_family._reduce_point(
        jnp.where(support.contains(x[None])[0], x, support.any_point())
    )
    _, model, log_ratio = _update_prior(
        pair, posterior, pair.to_accumulator(posterior.params), (1.0, mean, divergence)
    )
    return model.log_prob(x) + log_ratio
