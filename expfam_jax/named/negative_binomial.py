"""The negative binomial family, with its size fixed or estimated."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from expfam_jax.core.precision import get_precision
from expfam_jax.named.base import ParamDict, Params
from expfam_jax.named.closed import Sample
from expfam_jax.named.constraints import NON_NEGATIVE, POSITIVE_OR_INFINITE, Constraint
from expfam_jax.named.counts import CountFamily
from expfam_jax.sampling import continuous, counts
from expfam_jax.solvers.roots import find_increasing_root
from expfam_jax.special.elementary import (
    clamp_log,
    compute_poisson_divergence,
    elementwise_grad,
    log1mexp,
    log_ratio,
    multiply_log,
    safe_log,
)
from expfam_jax.special.gamma import factorial_excess, stirling_error
from expfam_jax.special.incomplete import compute_beta_tails
from expfam_jax.special.tails import Tails


def clamp_size(size: ArrayLike) -> Array:
    """Clamp `size` to a finite value at which the distribution is Poisson to the working precision."""
    return jnp.minimum(size, get_precision().huge ** 0.4)


def compute_negative_binomial_divergence(x: Array, mean: Array, log_mean: Array, size: Array) -> Array:
    """Return half the deviance, computed as that of `x` failures and `size` successes (Loader, 2000)."""
    log_total_ratio, excess = log_ratio(x + size, mean + size, x - mean), (mean - x) / (1 + mean / size)
    return compute_poisson_divergence(
        x, excess, log_mean - safe_log(x) + log_total_ratio
    ) + compute_poisson_divergence(size, -excess, log_total_ratio)


def _compute_saturated_loglik(x: Array, size: Array) -> Array:
    """Return the log probability of `x` under the distribution whose mean is `x`."""
    return stirling_error(x + size) - stirling_error(size) - jnp.log1p(x / size) / 2 - factorial_excess(x)


class _SupportsAverage(Protocol):
    """Counts with their means, in memory or in a data source."""

    def average(self, function: Callable[..., Any], *args: Any) -> Array:
        """Return the weighted mean over the observations of each result of `function(x, mean, *args)`."""


class Counts(NamedTuple):
    """Counts in memory, with their means and their normalized weights."""

    x: Array
    mean: Array
    weights: Array

    def average(self, function: Callable[..., Any], *args: Any) -> Array:
        """Return the weighted mean over the observations of each result of `function(x, mean, *args)`."""
        values = function(self.x, self.mean, *args)
        return jnp.stack([jnp.sum(jnp.where(self.weights == 0, 0, self.weights * row)) for row in values])


def _compute_loglik_terms(x: Array, mean: Array, size: Array) -> tuple[Array, Array]:
    """Return the saturated log likelihood and half the deviance, which both increase with `size`.

    The log likelihood is the first minus the second.
    """
    return _compute_saturated_loglik(x, size), compute_negative_binomial_divergence(
        x, mean, safe_log(mean), size
    )


def _compute_moment_terms(x: Array, mean: Array) -> tuple[Array, Array, Array]:
    """Return the terms whose means are the variance in excess of Poisson, the count and the squared mean."""
    return (x - mean) ** 2 - x, x, mean**2 + 0 * x


def compute_mean_loglik(counts: Counts, size: Array) -> Array:
    """Return the mean log likelihood of `counts` at their means. `size` may be infinite."""
    return jnp.subtract(*counts.average(_compute_loglik_terms, clamp_size(size)))


def estimate_log_size(counts: _SupportsAverage) -> tuple[Array, Array]:
    """Return the method-of-moments estimate of the log size, and the mean count.

    The estimate is infinite if the variance of `counts` does not exceed the Poisson variance.
    """
    excess_variance, mean_count, squared_mean = jax.lax.stop_gradient(counts.average(_compute_moment_terms))
    is_finite = excess_variance > get_precision().eps ** 0.75 * mean_count
    return jnp.where(
        is_finite, jnp.log(squared_mean / excess_variance), jnp.inf
    ) + 0 * excess_variance, mean_count


def find_stationary_size(
    counts: _SupportsAverage, start: Array, bounds: tuple[Array, Array] | None = None
) -> Array:
    """Return the size at a local maximum of the likelihood. `start` and `bounds` are logs of sizes.

    An infinite `start` gives an infinite size.
    """
    is_finite = start < jnp.inf

    def compute_residual(u: Array, is_finite: Array, counts: _SupportsAverage) -> Array:
        derivatives = elementwise_grad(lambda size: counts.average(_compute_loglik_terms, size))(jnp.exp(u))
        saturated_derivative, deviance_derivative = jnp.where(is_finite, derivatives, 1)
        return jnp.where(is_finite, jnp.log(deviance_derivative / saturated_derivative), u)

    bounds = bounds and (jnp.where(is_finite, bounds[0], -1), jnp.where(is_finite, bounds[1], 1))
    root = find_increasing_root(
        compute_residual, jnp.where(is_finite, start, 0), is_finite, counts, bounds=bounds
    )
    return jnp.where(is_finite, jnp.exp(root), start)


class NegativeBinomial(CountFamily):
    """The negative binomial family: the number of failures before `size` successes.

        P(x) = C(x + size - 1, x) p^size (1 - p)^x,    p = size / (size + mean),    x = 0, 1, ...

    With a fixed size, the statistic is x, and eta is log(1 - p). The parameter is `mean`, which is
    non-negative, and the variance is mean + mean^2 / size. `from_params` also accepts `p` in place of `mean`.
    An infinite size gives the Poisson distribution.

    Args:
        size: the fixed size, as a scalar or a batch. If it is None, `size` is a second parameter, which
            `from_params` takes and a fit estimates, and the family has no eta.

    Raises:
        ValueError: if `size` is not positive.

    Examples:
        >>> result = ef.fit(ef.named.NegativeBinomial(), [0, 1, 1, 3, 10])
        >>> print(f"{result.params['mean']:.1f} {result.params['size']:.4f}")
        3.0 0.8824
    """

    successes: Any = None
    """The constructor's `size`. The attribute `size` is the number of statistics, as for any family."""

    def __new__(cls, size: ArrayLike | None = None) -> Any:
        return object.__new__(
            _UnknownSizeNegativeBinomial if size is None and cls is NegativeBinomial else cls
        )

    def __init__(self, size: ArrayLike | None = None) -> None:
        self._set(successes=None if size is None else POSITIVE_OR_INFINITE.read_fixed(size, "size"))
        self.__post_init__()

    def __getnewargs__(self) -> tuple[Any]:
        return (self.successes,)

    def __repr__(self) -> str:
        return f"NegativeBinomial({'' if self.successes is None else f'size={self.successes}'})"

    def _constraints(self) -> dict[str, Constraint]:
        return {"mean": NON_NEGATIVE}

    def _get_aliases(self) -> dict[str, str]:
        return {"p": "mean"}

    def _of_eta(self, eta: Array) -> ParamDict:
        size = clamp_size(self.successes)
        log_mean = jnp.log(size) + eta[0] - log1mexp(eta[0])
        return {
            "mean": size / jnp.expm1(-eta[0]),
            "log_mean": log_mean,
            "clamped_size": size,
            "valid": eta[0] < 0,
        }

    def _of_params(self, mean: Any = None, p: Any = None, size: Any = None) -> ParamDict:
        size = clamp_size(self.successes if size is None else size)
        mean = size * (1 - p) / p if mean is None else mean
        eta = jnp.where(
            mean > size, -jnp.log1p(size / jnp.maximum(mean, size)), safe_log(mean) - jnp.log(mean + size)
        )
        return {"eta": clamp_log(eta)[None], "mean": mean, "log_mean": safe_log(mean), "clamped_size": size}

    def _log_base(self, x: Array) -> Array:
        size = clamp_size(self.successes)
        return (
            _compute_saturated_loglik(x, size)
            + size * jnp.log1p(x / size)
            + multiply_log(x, jnp.log(x + size) - safe_log(x))
        )

    def _divergence(self, t: Array, centre: Array) -> Array:
        return compute_negative_binomial_divergence(t, centre, safe_log(centre), clamp_size(self.successes))

    def _expected(self, m: Params) -> tuple[Any, Any]:
        return m.mean, jnp.zeros_like(m.mean)

    def _log_partition(self, m: Params) -> Array:
        return -m.clamped_size * log1mexp(m.eta[0])

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        return -compute_negative_binomial_divergence(centre, m.mean, m.log_mean, m.clamped_size) - spread

    def _compute_base_term(self, x: Array) -> Array:
        return _compute_saturated_loglik(x, clamp_size(self.successes))

    def _log_density(self, m: Params, x: Array) -> Array:
        return _compute_saturated_loglik(x, m.clamped_size) - compute_negative_binomial_divergence(
            x, m.mean, m.log_mean, m.clamped_size
        )

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        return {"mean": centre}

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        return {"mean": m.mean + noise[0] * jnp.sqrt(self._mean_and_variance(m)[1])}

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return m.mean, m.mean * (1 + m.mean / m.clamped_size)

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        total = m.mean + m.clamped_size
        failure, success = m.mean / total, m.clamped_size / total
        log_failure = jnp.where(
            failure < get_precision().tiny, m.log_mean - jnp.log(total), safe_log(failure)
        )
        return compute_beta_tails(
            x + 1, m.clamped_size, failure, success, (log_failure, safe_log(success))
        ).swap(True)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        keys = jax.random.split(key)
        size = jax.lax.stop_gradient(m.clamped_size)
        return counts.draw_poisson(
            keys[0], shape, continuous.draw_gamma(keys[1], shape, size) / size * m.mean
        )


class _UnknownSizeNegativeBinomial(NegativeBinomial):
    """The negative binomial family with an estimated size, which is not an exponential family.

    The `centre` of a sample is its mean, the inverse of the estimated size, and the information on the size.
    """

    _is_exponential = False

    def _constraints(self) -> dict[str, Constraint]:
        return {"size": POSITIVE_OR_INFINITE, "mean": NON_NEGATIVE}

    def _require_exponential(self) -> None:
        raise ValueError(
            "NegativeBinomial() has no natural parameters or sufficient statistics until its size is fixed. "
            "Use NegativeBinomial(size)."
        )

    def _of_params(
        self, mean: Any = None, p: Any = None, size: Any = None, information: Any = None
    ) -> ParamDict:
        return super()._of_params(mean, p, size)

    def _compute_base_term(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def _get_noise_size(self) -> int:
        return 2

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        """Perturb the size according to its observed information."""
        shift = jnp.where(m.size < jnp.inf, noise[1] / jnp.sqrt(m.information), 0)
        return super()._perturbed(m, noise) | {"size": m.size + shift}

    def _find_infinite_entries(self, m: Params) -> Array:
        return (m.size == jnp.inf)[None]

    def _reduce_sample(self, sample: Sample) -> tuple[Any, Any, Array]:
        mean = self._compute_centre(sample)
        observations = Counts(sample.x, mean, sample.weights)
        # When all counts have the same mean, the local maximum is unique.
        size = find_stationary_size(observations, estimate_log_size(observations)[0])
        loglik = lambda size: jnp.subtract(*observations.average(_compute_loglik_terms, size))
        information = -elementwise_grad(elementwise_grad(loglik))(jnp.where(size < jnp.inf, size, 1))
        base_term, spread = observations.average(_compute_loglik_terms, clamp_size(size))
        return (mean, 1 / size, information), spread, base_term

    def _zero_negligible_spread(self, centre: Any, spread: Array) -> Array:
        return spread

    def _kernel(self, m: Params, centre: Any, spread: Array) -> Array:
        return -spread

    def _estimate(self, centre: Any, spread: Array) -> ParamDict:
        mean, dispersion, information = centre
        size = jnp.where(dispersion > 0, 1 / jnp.where(dispersion > 0, dispersion, 1), jnp.inf)
        return {"mean": mean, "size": size, "information": information}
