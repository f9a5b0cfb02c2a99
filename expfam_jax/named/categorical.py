"""Families of trials that each result in one of a finite number of categories."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import static
from expfam_jax.data.arrays import read_size
from expfam_jax.named.base import ParamDict, Params
from expfam_jax.named.closed import MAX_WELL_CONDITIONED, Closed, Sample
from expfam_jax.named.constraints import PROBABILITY, Constraint, constrain_to_support
from expfam_jax.sampling import counts
from expfam_jax.sampling.rejection import draw_uniform
from expfam_jax.special.elementary import (
    clamp_log,
    compute_poisson_divergence,
    log_softmax,
    multiply_log,
    safe_log,
    safe_log1m,
    softplus,
)
from expfam_jax.special.gamma import factorial_excess
from expfam_jax.special.incomplete import compute_beta_tails
from expfam_jax.special.tails import Tails
from expfam_jax.supports import Compositions, Finite, Integers, Simplex, Support

# Up to this many categories, sampling compares with every cumulative probability in place of a binary search.
_MAX_LINEAR_SEARCH_SIZE = 16


def _sum_over_categories(term: Callable[..., Array], *vectors: Array) -> Array:
    """Sum `term` over the categories. Two categories are unrolled, which is several times faster."""
    return jnp.add(*map(term, *vectors)) if len(vectors[0]) == 2 else jnp.sum(term(*vectors))


class _Trials(Closed):
    """A family in which t(x) is the count of each category, and phi omits the first count.

    Its `Params` include the `probabilities` of the categories and their `log_probabilities`.
    """

    @property
    def _trial_count(self) -> float:
        return float(getattr(self, "trials", 1))

    def _moments(self, centre: Array, spread: Array) -> Array:
        return centre[1:]

    def _located(self, moments: Array) -> tuple[Array, Array]:
        first = self._trial_count - jnp.sum(moments)
        first = jnp.where(jnp.abs(first) < self.size * get_precision().eps * self._trial_count, 0, first)
        return jnp.append(first, moments), jnp.zeros_like(first)

    def _expected(self, m: Params) -> tuple[Array, Array]:
        return self._trial_count * m.probabilities, jnp.zeros_like(m.probabilities[0])

    def _log_partition(self, m: Params) -> Array:
        return -self._trial_count * m.log_probabilities[0]

    def _compute_half_deviance(self, t: Array, centre: Array, log_centre: Array) -> Array:
        """Return half the deviance of the counts `t` from the means `centre`, whose logs are `log_centre`."""
        return _sum_over_categories(
            lambda t, centre, log: compute_poisson_divergence(t, centre - t, log - safe_log(t)),
            t,
            centre,
            log_centre,
        )

    def _divergence(self, t: Array, centre: Array) -> Array:
        return self._compute_half_deviance(t, centre, safe_log(centre))

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        return (
            -self._compute_half_deviance(
                centre, self._trial_count * m.probabilities, np.log(self._trial_count) + m.log_probabilities
            )
            - spread
        )

    def _compute_log_coefficient(self, x: Array) -> Array:
        """Return the log of the multinomial coefficient of the counts t(x)."""
        return gammaln(self._trial_count + 1) - jnp.sum(gammaln(self._linear(x) + 1))

    def _is_well_conditioned(self, m: Params) -> bool:
        return self._trial_count < MAX_WELL_CONDITIONED

    def _direct_log_density(self, m: Params, x: Array) -> Array:
        log_factorials = get_precision().to_array(
            [math.lgamma(k + 1) for k in range(min(int(self._trial_count), MAX_WELL_CONDITIONED) + 1)]
        )
        compute_term = lambda count, log: (
            multiply_log(count, log) - jnp.take(log_factorials, count.astype(jnp.int32), mode="clip")
        )
        return _sum_over_categories(compute_term, self._linear(x), m.log_probabilities) + log_factorials[-1]

    def _compute_base_term(self, x: Array) -> Array:
        return factorial_excess(jnp.asarray(self._trial_count, x.dtype)) - _sum_over_categories(
            factorial_excess, self._linear(x)
        )


class _BinaryTrials(_Trials):
    """Trials with two categories, where x is the number of successes."""

    def _support(self) -> Support:
        return Integers(0, self._trial_count)

    def _names(self) -> tuple[str, ...]:
        return ("x",)

    def _constraints(self) -> dict[str, Constraint]:
        return {"p": PROBABILITY}

    def _get_aliases(self) -> dict[str, str]:
        return {"logits": "p"}

    def _of_eta(self, eta: Array) -> ParamDict:
        log_probabilities = -jnp.stack([softplus(eta[0]), softplus(-eta[0])])
        return {
            "p": jnp.exp(log_probabilities[1]),
            "probabilities": jnp.exp(log_probabilities),
            "log_probabilities": log_probabilities,
        }

    def _of_params(self, p: Any = None, logits: Any = None) -> ParamDict:
        if p is None:
            return {"eta": logits[None], **self._of_eta(logits[None])}
        log_probabilities = jnp.stack([safe_log1m(p), safe_log(p)])
        return {
            "eta": jnp.diff(clamp_log(log_probabilities)),
            "probabilities": jnp.stack([1 - p, p]),
            "log_probabilities": log_probabilities,
        }

    def _linear(self, x: Array) -> Any:
        return jnp.stack([self._trial_count - x, x])

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        return {"p": centre[1] / jnp.sum(centre)}

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        return {"p": m.p + noise[0] * jnp.sqrt(jnp.prod(m.probabilities) / self._trial_count)}

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return self._trial_count * m.p, self._trial_count * m.p * m.probabilities[0]


class Bernoulli(_BinaryTrials):
    """The Bernoulli family.

        P(x) = p^x (1 - p)^(1 - x),    x = 0 or 1

    The statistic is x, and eta is logit p. The parameter is `p`, from 0 to 1. `from_params` also accepts
    `logits`, the log odds, in place of `p`.

    Examples:
        >>> print(ef.named.Bernoulli().from_params(p=0.25).mean())
        0.25
    """

    def _log_density(self, m: Params, x: Array) -> Array:
        return jnp.where(x == 1, m.log_probabilities[1], m.log_probabilities[0])

    _direct_log_density = _log_density

    def _entropy(self, m: Params) -> Array:
        return -jnp.sum(multiply_log(m.probabilities, m.log_probabilities))

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        is_upper = m.probabilities[1] < m.probabilities[0]
        probability, log = (
            jnp.where(is_upper, pair[1], pair[0]) for pair in (m.probabilities, m.log_probabilities)
        )
        return Tails.from_smaller(probability, log, is_upper)

    def _invert_tail(self, m: Params, q: Array, upper: bool | Array) -> Array:
        return jnp.where(upper, q < m.probabilities[1], q > m.probabilities[0]).astype(q.dtype)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.bernoulli(key, m.p, shape).astype(m.p.dtype)


class Binomial(_BinaryTrials):
    """The binomial family: the number of successes in a fixed number of independent trials.

        P(x) = C(trials, x) p^x (1 - p)^(trials - x),    x = 0, ..., trials

    The statistic is x, and eta is logit p. The parameter is `p`, from 0 to 1. `from_params` also accepts
    `logits`, the log odds, in place of `p`.

    Args:
        trials: the number of trials.

    Raises:
        ValueError: if `trials` is not a positive integer.

    Examples:
        >>> print(ef.named.Binomial(10).from_params(p=0.25).mean())
        2.5
    """

    trials: int = static(default=1)

    def __post_init__(self) -> None:
        self._set(trials=read_size(self.trials, "trials", 1))
        super().__post_init__()

    def _log_base(self, x: Array) -> Array:
        return self._compute_log_coefficient(x)

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        return compute_beta_tails(
            x + 1,
            self._trial_count - x,
            m.p,
            m.probabilities[0],
            (m.log_probabilities[1], m.log_probabilities[0]),
        ).swap(True)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        return counts.draw_binomial(key, shape, self._trial_count, m.p, m.probabilities[..., 0])


class _CategoricalTrials(_Trials):
    """Trials with any number of categories."""

    categories: int = static()

    def __post_init__(self) -> None:
        self._set(categories=read_size(self.categories, "categories", 2))
        super().__post_init__()

    def _constraints(self) -> dict[str, Constraint]:
        return {"probs": constrain_to_support(Simplex(self.categories), "not negative, with a sum of 1")}

    def _get_aliases(self) -> dict[str, str]:
        return {"logits": "probs"}

    def _convert_logits(self, logits: Array) -> ParamDict:
        log_probabilities = log_softmax(logits)
        return {
            "probs": jnp.exp(log_probabilities),
            "probabilities": jnp.exp(log_probabilities),
            "log_probabilities": log_probabilities,
        }

    def _of_eta(self, eta: Array) -> ParamDict:
        return self._convert_logits(jnp.pad(eta, (1, 0)))

    def _of_params(self, probs: Any = None, logits: Any = None) -> ParamDict:
        if probs is None:
            values = self._convert_logits(logits)
        else:
            values = {
                "probabilities": (probabilities := probs / jnp.sum(probs)),
                "log_probabilities": safe_log(probabilities),
            }
        log_probabilities = clamp_log(values["log_probabilities"])
        return {"eta": log_probabilities[1:] - log_probabilities[0], **values}

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        return {"probs": centre / jnp.sum(centre)}

    def _get_noise_size(self) -> int:
        return self.categories

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        shifts = noise * jnp.sqrt(m.probabilities / self._trial_count)
        return {"probs": m.probabilities + shifts - m.probabilities * jnp.sum(shifts)}

    def _compute_estimate_variances(self, m: Params) -> ParamDict:
        return {"probs": m.probabilities * -jnp.expm1(m.log_probabilities) / self._trial_count}


class Categorical(_CategoricalTrials):
    """The categorical family.

        P(x) = probs[x],    x = 0, ..., categories - 1

    The statistics are the indicators of x == j for j >= 1, and eta is `log(probs[j] / probs[0])`. The
    parameter is `probs`, of shape `(*batch, categories)`, which is non-negative and sums to 1. `from_params`
    also accepts `logits`, the unnormalized log probabilities, in place of `probs`.

    Args:
        categories: the number of categories.

    Raises:
        ValueError: if `categories` is not an integer of at least 2.

    Examples:
        >>> print(ef.named.Categorical(3).from_params(probs=[0.5, 0.25, 0.25]).mean())
        0.75
    """

    def _support(self) -> Support:
        return _build_category_support(self.categories)

    def _names(self) -> tuple[str, ...]:
        return tuple(f"x == {j}" for j in range(1, self.categories))

    def _linear(self, x: Array) -> Any:
        return (x == jnp.arange(self.categories)).astype(x.dtype)

    def _divergence(self, t: Array, centre: Array) -> Array:
        return jnp.zeros_like(t[0])

    def _reduce_sample(self, sample: Sample) -> tuple[Any, Any, Array]:
        zero, weights = 0 * jnp.sum(sample.weights), jnp.broadcast_to(sample.weights, sample.x.shape)
        return jax.ops.segment_sum(weights, sample.x.astype(int), self.categories), zero, zero

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        return jnp.sum(multiply_log(centre, m.log_probabilities))

    def _compute_base_term(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def _log_density(self, m: Params, x: Array) -> Array:
        return jnp.take(m.log_probabilities, x.astype(jnp.int32), mode="clip")

    _direct_log_density = _log_density

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        values = jnp.arange(self.categories)
        mean = jnp.sum(m.probabilities * values)
        return mean, jnp.sum(m.probabilities * (values - mean) ** 2)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        cumulative = jnp.cumsum(m.probabilities, axis=-1)
        method = "compare_all" if self.categories <= _MAX_LINEAR_SEARCH_SIZE else "scan_unrolled"
        search = jnp.vectorize(functools.partial(jnp.searchsorted, method=method), signature="(k),()->()")
        return search(cumulative, draw_uniform(key, shape) * cumulative[..., -1]).astype(cumulative.dtype)


@functools.cache
def _build_category_support(count: int) -> Support:
    return Integers(0, count - 1) if Integers(0, count - 1).is_enumerable else Finite(np.arange(count))


class Multinomial(_CategoricalTrials):
    """The multinomial family: the count of each category in a fixed number of independent trials.

        P(x) = trials! prod_j probs[j]^x[j] / x[j]!,    sum(x) = trials

    The statistics are `x[1:]`, and eta is `log(probs[j] / probs[0])` for j >= 1. The parameter is `probs`, of
    shape `(*batch, categories)`, which is non-negative and sums to 1. `from_params` also accepts `logits`,
    the unnormalized log probabilities, in place of `probs`.

    Args:
        categories: the number of categories, which is the length of a point.
        trials: the number of trials.

    Raises:
        ValueError: if `categories` is not an integer of at least 2, or `trials` is not a positive integer.

    Examples:
        >>> print(ef.named.Multinomial(3, trials=8).from_params(probs=[0.5, 0.25, 0.25]).mean())
        [4. 2. 2.]
    """

    trials: int = static()

    def __post_init__(self) -> None:
        self._set(trials=read_size(self.trials, "trials", 1))
        super().__post_init__()

    def _support(self) -> Support:
        return Compositions(self.categories, self.trials)

    def _names(self) -> tuple[str, ...]:
        return tuple(f"x[{j}]" for j in range(1, self.categories))

    def _log_base(self, x: Array) -> Array:
        return self._compute_log_coefficient(x)

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return self._trial_count * m.probabilities, self._trial_count * m.probabilities * -jnp.expm1(
            m.log_probabilities
        )

    def _entropy(self, m: Params) -> Array:
        """Return the entropy as a sum over the counts, each of which is marginally binomial."""

        def compute_count_term(probability: Array, log_probability: Array) -> Array:
            mean, log_mean = (
                self._trial_count * probability,
                np.log(self._trial_count) + clamp_log(log_probability),
            )
            loss = lambda x: (
                compute_poisson_divergence(x, mean - x, log_mean - safe_log(x)) + factorial_excess(x)
            )
            return Binomial(self.trials).from_params(p=probability).expect(loss)

        return jnp.sum(jax.vmap(compute_count_term)(m.probabilities, m.log_probabilities)) - factorial_excess(
            jnp.full_like(m.log_probabilities[0], self._trial_count)
        )

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        return counts.draw_multinomial(key, shape, self._trial_count, m.probabilities)
