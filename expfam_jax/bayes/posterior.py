"""The posterior of a family's parameters: exact for a classical pair, or else Laplace's approximation."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from expfam_jax.bayes.exact import Predictive, compute_exact_posterior
from expfam_jax.core.pytree import Pytree
from expfam_jax.core.status import Reason
from expfam_jax.data.formatting import Table, TableMixin
from expfam_jax.data.types import ChunkSource, DataLike
from expfam_jax.family import Distribution, Family
from expfam_jax.fitting import FitResult, Summary, fit, maxent, summarize
from expfam_jax.fitting.priors import Conjugate, require_conjugate
from expfam_jax.fitting.reading import require_compatible_data, require_same_groups
from expfam_jax.inference.errors import warn_caller
from expfam_jax.inference.messages import format_data_error
from expfam_jax.named import MultivariateNormal
from expfam_jax.named.conjugate_pairs import ConjugatePair, find_conjugate_pair, require_conjugate_pair

Prior: TypeAlias = Distribution | Conjugate | Callable[[Array], ArrayLike]
"""A classical conjugate distribution, the result of `conjugate_prior`, or a log density of one eta."""


class Posterior(Pytree, TableMixin):
    """The result of `posterior`, for one data set or a batch.

    Examples:
        >>> uniform = ef.named.Beta().from_params(a=1, b=1)
        >>> result = ef.posterior(ef.named.Bernoulli(), [1, 1, 1], uniform)
        >>> print(result.exact, f"{result.distribution.params['a']:.1f}")
        True 4.0
    """

    family: Family
    """The family of the observations."""
    distribution: Distribution
    """If `exact`, the distribution of the conventional parameters, which can be the prior of another update.

    Otherwise, a normal distribution of eta that is centered on the posterior mode.
    """
    log_evidence: Array
    """The log marginal likelihood, with the shape of the batch. It is NaN if the prior is improper."""
    _pair: ConjugatePair | None

    @property
    def exact(self) -> bool:
        """True for a classical conjugate pair, and False for Laplace's approximation."""
        return self._pair is not None

    @property
    def predictive(self) -> Predictive:
        """The distribution of a new observation, with `log_prob`, `prob` and `sample`. It needs `exact`."""
        if self._pair is None:
            raise ValueError(
                f"predictive requires an exact posterior, but that of {self.family!r} is Laplace's "
                "approximation. Average over members(key, shape) instead."
            )
        return Predictive(self._pair, self.distribution)

    def members(self, key: Array, shape: int | Sequence[int] = ()) -> Distribution:
        """Draw parameters from the posterior, and return the family's distributions at them.

        Args:
            key: a JAX random key.
            shape: the number or the shape of the draws.

        Returns:
            A distribution with batch shape `(*shape, *batch)`. A draw from Laplace's approximation may lie
            outside the natural parameter space, and then gives NaN.

        Raises:
            TypeError: if `key` is not one random key.

        Examples:
            >>> uniform = ef.named.Beta().from_params(a=1, b=1)
            >>> result = ef.posterior(ef.named.Bernoulli(), [1, 1, 1], uniform)
            >>> print(result.members(jax.random.key(0), 3).batch_shape)
            (3,)
        """
        draws = self.distribution.sample(key, shape)
        return self.family(draws) if self._pair is None else self._pair.build_distribution(draws)

    def _build_table(self) -> Table:
        kind = "Exact posterior" if self.exact else "Laplace posterior of eta"
        return Table(f"{kind}: {self.distribution!r}", notes=[f"log evidence = {self.log_evidence}"])


def posterior(
    family: Family, x: DataLike | ChunkSource | Summary, prior: Prior, *, weights: DataLike | None = None
) -> Posterior:
    """Compute the posterior of the parameters, which is proportional to `p(x | params) p(params)`.

    It is exact for a classical conjugate pair, and is otherwise Laplace's approximation for eta.

    Args:
        family: the model.
        x: observations of shape `(*batch, n, *event)`, in any form that `fit` takes.
        prior: a classical conjugate distribution, an `ef.conjugate_prior`, or a log density of one eta.
            `log_evidence` is correct only if that density is normalized.
        weights: the number of repetitions of each observation, of shape `(*batch, n)`.

    Returns:
        The posterior distribution, with the log evidence.

    Raises:
        TypeError: if `prior` is None, or is a distribution that is not conjugate to `family`.
        ValueError: if a single data set is invalid. In a batch, it gives NaN and a `FitWarning`.
        FitError: if Laplace's approximation finds no posterior mode for a single data set.

    Examples:
        >>> uniform = ef.named.Beta().from_params(a=1, b=1)
        >>> print(f"{ef.posterior(ef.named.Bernoulli(), [1, 1, 1], uniform).predictive.prob(1):.4f}")
        0.8000
    """
    require_compatible_data(family, x, weights)
    family._require_exponential()
    if prior is None:
        raise TypeError("prior must be a distribution, an ef.conjugate_prior or a function, but is None.")
    pair: ConjugatePair | None = None
    if isinstance(prior, Conjugate):
        require_conjugate(prior, family)
        pair = find_conjugate_pair(family)
    elif isinstance(prior, Distribution):
        pair = require_conjugate_pair(family, prior.family)
    if pair is None:
        return _approximate_posterior(family, fit(family, x, weights=weights, prior=prior), prior)
    require_same_groups(x, prior)
    summary = x._drop_labels() if isinstance(x, Summary) else summarize(pair.summary_family, x, weights)
    data = summary._to_moments()
    if message := format_data_error(
        family, jnp.where(data.data_error == Reason.ZERO_TOTAL_WEIGHT, 0, data.data_error), data.row
    ):
        if not data.data_error.shape:
            raise ValueError(message)
        warn_caller(message)
    distribution, log_evidence = compute_exact_posterior(pair, prior, summary)
    return Posterior(family, distribution, log_evidence, pair)


def _approximate_posterior(family: Family, mode: FitResult, prior: Any) -> Posterior:
    """Return Laplace's approximation around the MAP estimate `mode`."""
    if isinstance(prior, Conjugate):  # Its normalizing constant is approximated by the same method.
        if prior._summary:
            prior_mode = fit(family, prior._summary, throw=False)
        else:
            prior_mode = maxent(family, prior.totals / prior.n[..., None], n=prior.n, throw=False)
        log_prior = prior(mode.eta) - prior(prior_mode.eta) - prior_mode._log_volume
    else:
        log_prior = jnp.vectorize(lambda eta: jnp.reshape(prior(eta), ()), signature="(k)->()")(mode.eta)
    covariance = mode.cov
    normal = MultivariateNormal(family.size)  # type: ignore[abstract]
    distribution = normal._build_distribution({"mean": mode.eta, "cov": (covariance + covariance.mT) / 2})
    log_evidence = mode.loglik + log_prior + jnp.where(mode.ok, mode._log_volume, jnp.nan)
    return Posterior(family, distribution, log_evidence, None)
