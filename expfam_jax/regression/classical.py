"""The classical responses, each of which has a link on its mean."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import expfam_jax.named as named
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import static
from expfam_jax.family import Distribution
from expfam_jax.named.negative_binomial import clamp_size, compute_negative_binomial_divergence
from expfam_jax.regression.data import Data
from expfam_jax.regression.links import PROBE_MEANS, Link
from expfam_jax.regression.response import (
    Response,
    RowDerivatives,
    compute_link_bounds,
    is_infinite_predictor,
)
from expfam_jax.special.elementary import (
    compute_gamma_divergence,
    compute_poisson_divergence,
    elementwise_grad,
    safe_log,
    softplus,
)
from expfam_jax.special.gamma import factorial_excess

# A guessed variance is at least this times the squared mean, so that constant responses still have a scale.
_MIN_RELATIVE_VARIANCE = 1e-6


class Classical(Response):
    """The private methods take z as a vector with an entry for each row."""

    link: Link
    is_quasi: bool = static(default=False)
    """True if only the mean and the variance are modeled, so that counts need not be integers."""
    is_dispersion_known: bool = static(default=False)

    default_link = canonical_link = "log"
    convex_links = frozenset[str]()
    bounding_links = frozenset[str]()
    """The links that may reach one of `_get_extreme_means` at a finite z."""

    @property
    def is_convex(self) -> bool:
        return self.link.name in self.convex_links

    @property
    def has_bounds(self) -> bool:
        return self.link.name in self.bounding_links

    @property
    def estimates_dispersion(self) -> bool:
        return (self.has_dispersion or self.is_quasi) and not self.is_dispersion_known

    @property
    def margin_count(self) -> int:
        return 0 if self.has_dispersion else 2

    def compute_margins(self, data: Data) -> Array:
        # The loss of a response at an end of its range falls as z goes to an infinity that has that mean.
        extreme_means = self._get_extreme_means()
        ends = self.link.predictor(extreme_means)
        signs = jnp.where(is_infinite_predictor(ends), jnp.sign(ends), 0)
        is_extreme = self._get_rates(data)[:, None] == extreme_means
        sign = jnp.sum(jnp.where(is_extreme, signs, 0), axis=1, keepdims=True)
        return jnp.where(sign == 0, get_precision().to_array([1, -1]), sign)[..., None]

    def compute_bounds(self, data: Data) -> tuple[Array, Array]:
        candidates = self.link.predictor(jnp.asarray(get_precision().to_array(PROBE_MEANS)))
        interior = candidates[jnp.argmax(jnp.isfinite(candidates))]
        return compute_link_bounds(self.link, self._get_extreme_means(), interior)

    def compute_pooled_mean(self, data: Data) -> Array:
        """Return the mean of the model with only an intercept and no offset."""
        return jnp.divide(*data.reduce_blocks(Classical._sum_rates, self))

    def get_valid_y(self) -> Array:
        return jnp.ones(())

    def is_in_support(self, data: Data) -> Array:
        return data.y > 0

    def compute_derivatives(self, z: Array, data: Data) -> RowDerivatives:
        compute_loss, ones = lambda z: self._compute_loss(z, data), jnp.ones_like(z[0])
        differentiate = lambda z: jax.jvp(compute_loss, (z,), (ones,))
        (loss, gradient), (_, hessian) = jax.jvp(differentiate, (z[0],), (ones,))
        if self.link.name == self.canonical_link:
            return RowDerivatives(loss, gradient[None], hessian[None, None], None)
        information = self._compute_information(z[0], data)
        return RowDerivatives(loss, gradient[None], information[None, None], hessian[None, None])

    def compute_pooled_predictor(self, data: Data) -> Array:
        mean = self.compute_pooled_mean(data)
        z = self.link.predictor(mean)
        is_interior = jnp.isfinite(z)
        if self.has_bounds:
            is_interior &= jnp.all(mean != self._get_extreme_means())
        return jnp.where(is_interior, z, self.link.predictor(jnp.full_like(mean, 0.5)))[None]

    def guess_predictors(self, data: Data) -> Array:
        z = self.link.predictor(self._guess_means(self.compute_pooled_mean(data), data))
        return jnp.where(jnp.isfinite(z), z, self.compute_pooled_predictor(data))[None]

    def guess_dispersion(self, data: Data) -> Array | float:
        if not self.has_dispersion:
            return 1.0
        mean = self.compute_pooled_mean(data)
        variance = data.reduce_blocks(_sum_squares, mean) / data.n + _MIN_RELATIVE_VARIANCE * mean**2
        return jnp.where(variance > 0, variance / self._compute_variance(mean, data), 1)

    def compute_means(self, z: Array, data: Data) -> Array:
        return self.link.mean(z[0])

    def compute_residuals(self, z: Array, data: Data) -> tuple[Array, Array]:
        means = self.compute_means(z, data)
        residuals, variance = self._get_rates(data) - means, self._compute_variance(means, data)
        return residuals, residuals / jnp.sqrt(jnp.where(residuals == 0, 1, variance))

    @abc.abstractmethod
    def _compute_loss(self, z: Array, data: Data) -> Array: ...

    @abc.abstractmethod
    def _compute_variance(self, mean: Array, data: Data) -> Array: ...

    def _compute_information(self, z: Array, data: Data) -> Array:
        return elementwise_grad(self.link.mean)(z) ** 2 / self._compute_variance(self.link.mean(z), data)

    def _get_extreme_means(self) -> Array:
        """Return the ends of the range of the mean at which some response has a finite loss."""
        return jnp.zeros(1)

    def _get_rates(self, data: Data) -> Array:
        """Return the responses on the scale of the mean."""
        return data.y

    def _get_rate_weights(self, data: Data) -> Array:
        return data.weights

    def _sum_rates(self, data: Data) -> tuple[Array, Array]:
        weights = self._get_rate_weights(data)
        return jnp.sum(weights * self._get_rates(data)), jnp.sum(weights)

    def _guess_means(self, pooled_mean: Array, data: Data) -> Array:
        """Return a mean near each row's rate, at which the link is finite."""
        return data.y


def _sum_squares(mean: Array, data: Data) -> Array:
    return jnp.sum(data.weights * (data.y - mean) ** 2)


class Gaussian(Classical):
    """A real response with a constant variance."""

    has_dispersion = True
    default_link = canonical_link = "identity"
    convex_links, bounding_links = frozenset({"identity"}), frozenset({"sqrt", "custom"})

    def _get_extreme_means(self) -> Array:
        """Return 0 if the link allows no negative mean, and otherwise NaN."""
        return jnp.where(jnp.isnan(self.link.predictor(-jnp.ones(1))), 0, jnp.nan)

    def is_in_support(self, data: Data) -> Array:
        return jnp.isfinite(data.y)

    def _compute_loss(self, z: Array, data: Data) -> Array:
        return (data.y - self.link.mean(z)) ** 2 / 2

    def _compute_variance(self, mean: Array, data: Data) -> Array:
        return jnp.ones_like(mean)

    def compute_deviances(self, z: Array, data: Data) -> Array:
        return 2 * self._compute_loss(z[0], data)

    def build_distribution(self, z: Array, data: Data, dispersion: Array | float) -> Distribution:
        return self.family.from_params(mu=self.compute_means(z, data), sigma=jnp.sqrt(dispersion))


class _Positive(Classical):
    """A positive response whose variance is a power of its mean."""

    has_dispersion = True

    def _guess_means(self, pooled_mean: Array, data: Data) -> Array:
        # Where the information is a power of the mean, that of one tiny response would set every scale.
        return data.y if self.is_convex or self.link.name == "log" else jnp.maximum(data.y, pooled_mean / 100)


class Gamma(_Positive):
    """A positive response with a constant coefficient of variation."""

    default_link = canonical_link = "inverse"
    convex_links = frozenset({"inverse", "log"})

    def _compute_loss(self, z: Array, data: Data) -> Array:
        return data.y / self.link.mean(z) + self.link._compute_log_mean(z)

    def _compute_variance(self, mean: Array, data: Data) -> Array:
        return mean**2

    def compute_deviances(self, z: Array, data: Data) -> Array:
        return 2 * compute_gamma_divergence(data.y, self.compute_means(z, data))

    def build_distribution(self, z: Array, data: Data, dispersion: Array | float) -> Distribution:
        return self.family.from_params(shape=1 / dispersion, scale=dispersion * self.compute_means(z, data))


class InverseGaussian(_Positive):
    """A positive response whose variance grows as the cube of the mean."""

    default_link = canonical_link = "inverse_squared"
    convex_links, bounding_links = frozenset({"inverse_squared", "inverse"}), frozenset({"inverse", "custom"})

    def _get_extreme_means(self) -> Array:
        return jnp.full(1, jnp.inf)

    def _compute_reciprocal_mean(self, z: Array) -> Array:
        """Return 1 / mean. The likelihood stays finite as the mean overflows, so no method uses the mean."""
        if self.link.name == "log":
            return jnp.exp(-z)
        return z if self.link.name == "inverse" else 1 / self.link.mean(z)

    def _compute_loss(self, z: Array, data: Data) -> Array:
        reciprocal = self._compute_reciprocal_mean(z)
        return jnp.where(reciprocal >= 0, (data.y * reciprocal - 1) ** 2 / (2 * data.y), jnp.inf)

    def _compute_information(self, z: Array, data: Data) -> Array:
        return elementwise_grad(self.link._compute_log_mean)(z) ** 2 * self._compute_reciprocal_mean(z)

    def _compute_variance(self, mean: Array, data: Data) -> Array:
        return mean**3

    def compute_residuals(self, z: Array, data: Data) -> tuple[Array, Array]:
        reciprocal = self._compute_reciprocal_mean(z[0])
        return data.y - self.compute_means(z, data), (data.y * reciprocal - 1) * jnp.sqrt(reciprocal)

    def compute_log_probs(self, z: Array, data: Data, dispersion: Array | float) -> Array:
        normalizer = jnp.log(2 * jnp.pi * dispersion) + 3 * jnp.log(data.y)
        return -normalizer / 2 - self._compute_loss(z[0], data) / dispersion

    def compute_deviances(self, z: Array, data: Data) -> Array:
        return 2 * self._compute_loss(z[0], data)

    def build_distribution(self, z: Array, data: Data, dispersion: Array | float) -> Distribution:
        return self.family.from_params(mean=self.compute_means(z, data), shape=1 / dispersion)


class Poisson(Classical):
    """Counts whose variance is their mean."""

    convex_links = frozenset({"log", "identity", "sqrt"})
    bounding_links = frozenset({"identity", "sqrt", "custom"})

    def is_in_support(self, data: Data) -> Array:
        return (data.y >= 0) & (self.is_quasi | (data.y == jnp.floor(data.y)))

    def _compute_loss(self, z: Array, data: Data) -> Array:
        return self.link.mean(z) - data.y * self.link._compute_log_mean(z)

    def _compute_variance(self, mean: Array, data: Data) -> Array:
        return mean

    def _guess_means(self, pooled_mean: Array, data: Data) -> Array:
        return data.y + jnp.where(pooled_mean > 0, jnp.minimum(pooled_mean / 2, 0.5), 0.5)

    def compute_deviances(self, z: Array, data: Data) -> Array:
        log_ratio = self.link._compute_log_mean(z[0]) - safe_log(data.y)
        return 2 * compute_poisson_divergence(data.y, self.compute_means(z, data) - data.y, log_ratio)

    def build_distribution(self, z: Array, data: Data, dispersion: Array | float) -> Distribution:
        return self.family.from_params(rate=self.compute_means(z, data))


class NegativeBinomial(Poisson):
    """Counts whose variance is mean + mean^2 / size."""

    canonical_link = ""
    convex_links = frozenset({"log"})

    def _compute_loss(self, z: Array, data: Data) -> Array:
        size = clamp_size(data.size)
        return (data.y + size) * jnp.log1p(self.link.mean(z) / size) - data.y * self.link._compute_log_mean(z)

    def _compute_variance(self, mean: Array, data: Data) -> Array:
        return mean * (1 + mean / data.size)

    def _compute_information(self, z: Array, data: Data) -> Array:
        mean = self.link.mean(z)
        return elementwise_grad(self.link._compute_log_mean)(z) ** 2 * mean / (1 + mean / data.size)

    def compute_deviances(self, z: Array, data: Data) -> Array:
        log_means = self.link._compute_log_mean(z[0])
        return 2 * compute_negative_binomial_divergence(
            data.y, self.compute_means(z, data), log_means, clamp_size(data.size)
        )

    def build_distribution(self, z: Array, data: Data, dispersion: Array | float) -> Distribution:
        return named.NegativeBinomial().from_params(size=data.size, mean=self.compute_means(z, data))


class Binomial(Classical):
    """Counts of successes in trials. The mean is the probability of one success."""

    default_link = canonical_link = "logit"
    convex_links = frozenset({"logit", "probit", "cloglog", "log", "identity", "sqrt"})
    bounding_links = frozenset({"log", "identity", "sqrt", "inverse", "inverse_squared", "custom"})

    def _get_extreme_means(self) -> Array:
        return jnp.array([0.0, 1.0])

    def _get_trials(self, data: Data) -> Any:
        return getattr(self.family, "trials", 1) * 1.0 if data.trials is None else data.trials

    def get_valid_y(self) -> Array:
        return jnp.zeros(())

    def is_in_support(self, data: Data) -> Array:
        trials = self._get_trials(data)
        is_integer = (data.y == jnp.floor(data.y)) & (trials == jnp.floor(trials))
        return (data.y >= 0) & (data.y <= trials) & (self.is_quasi | is_integer)

    def _compute_loss(self, z: Array, data: Data) -> Array:
        failures = self._get_trials(data) - data.y
        if self.link.name == "logit":  # This needs one exponential and one logarithm, and does not cancel.
            magnitude = jnp.where(z > 0, z, -z)
            linear_term = jnp.where(z > 0, failures, data.y) * magnitude
            return self._get_trials(data) * softplus(-magnitude) + linear_term
        return -data.y * self.link._compute_log_mean(z) - failures * self.link._compute_log_complement(z)

    def _compute_variance(self, mean: Array, data: Data) -> Array:
        return mean * (1 - mean) / self._get_trials(data)

    def _compute_information(self, z: Array, data: Data) -> Array:
        link = self.link
        return (
            -self._get_trials(data)
            * elementwise_grad(link._compute_log_mean)(z)
            * elementwise_grad(link._compute_log_complement)(z)
        )

    def _get_rates(self, data: Data) -> Array:
        trials = self._get_trials(data)
        return data.y / jnp.where(trials > 0, trials, 1)

    def _get_rate_weights(self, data: Data) -> Array:
        return data.weights * self._get_trials(data)

    def _guess_means(self, pooled_mean: Array, data: Data) -> Array:
        return (data.y + 0.5) / (self._get_trials(data) + 1)

    def compute_deviances(self, z: Array, data: Data) -> Array:
        trials = self._get_trials(data)

        def compute_term(count: Array, log_probability: Array) -> Array:
            log_ratio = log_probability + safe_log(trials) - safe_log(count)
            return compute_poisson_divergence(count, trials * jnp.exp(log_probability) - count, log_ratio)

        success_term = compute_term(data.y, self.link._compute_log_mean(z[0]))
        return 2 * (success_term + compute_term(trials - data.y, self.link._compute_log_complement(z[0])))

    def compute_log_probs(self, z: Array, data: Data, dispersion: Array | float) -> Array:
        trials = self._get_trials(data) + jnp.zeros_like(data.y)
        saturated = factorial_excess(trials) - factorial_excess(data.y) - factorial_excess(trials - data.y)
        return saturated - self.compute_deviances(z, data) / 2

    def build_distribution(self, z: Array, data: Data, dispersion: Array | float) -> Distribution:
        logits = self.link._compute_log_mean(z[0]) - self.link._compute_log_complement(z[0])
        return self.family.from_params(logits=logits)


RESPONSE_TYPES: dict[Any, type[Classical]] = {
    named.Normal: Gaussian,
    named.Gamma: Gamma,
    named.InverseGaussian: InverseGaussian,
    named.Poisson: Poisson,
    named.NegativeBinomial: NegativeBinomial,
    named.Bernoulli: Binomial,
    named.Binomial: Binomial,
}
