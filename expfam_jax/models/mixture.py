"""A finite mixture of distributions of one family."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.pytree import Pytree, is_traced
from expfam_jax.data.arrays import Numbers, read_floats
from expfam_jax.data.keys import read_key
from expfam_jax.data.types import DataLike
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Distribution, Family
from expfam_jax.family.distribution_functions import DistributionFunctionsMixin
from expfam_jax.models.mixture_tails import compute_tail, invert_tail, mix_log_tails
from expfam_jax.supports.vectors import get_normalization_tolerance


class Mixture(Pytree, DistributionFunctionsMixin):
    """A finite mixture, p(x) = sum_j weights_j p(x | eta_j), or a batch of them.

    Args:
        weights: the probabilities of the k components, of shape `(*batch, k)`.
        components: a batch of distributions, with batch shape `(*batch, k)`.

    Raises:
        ValueError: if the shapes differ, or if `weights` has a negative entry or does not sum to 1.

    Examples:
        >>> pair = ef.Mixture([0.5, 0.5], ef.named.Normal().from_params(mu=[-1, 1], sigma=1))
        >>> print(pair.variance(), pair.responsibilities(0.0))
        2.0 [0.5 0.5]
    """

    weights: Array
    """The probabilities of the components, of shape `(*batch, k)`."""
    components: Distribution
    """The components, as a distribution with batch shape `(*batch, k)`."""

    def __init__(self, weights: DataLike, components: Distribution) -> None:
        probabilities = jnp.asarray(read_floats(weights, "weights"))
        if not probabilities.ndim or probabilities.shape != components.batch_shape:
            raise ValueError(
                f"weights must have the batch shape of components, {components.batch_shape}, with at least "
                f"one axis, but has shape {probabilities.shape}."
            )
        if not is_traced(probabilities):
            _require_probabilities(np.asarray(probabilities))
        self._set(weights=probabilities, components=components)

    @property
    def family(self) -> Family:
        """The family of the components."""
        return self.components.family

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch of mixtures, which excludes the axis of the components."""
        return self.weights.shape[:-1]

    def log_joint(self, x: DataLike) -> Array:
        """Return the joint log density of x and each component, log weights_j + log p(x | eta_j).

        Args:
            x: points of shape `(*shape, *event)`, where `shape` broadcasts against `batch_shape`.

        Returns:
            An array of the broadcast shape, with a last axis for the components.

        Raises:
            ValueError: if the last axes of `x` are not the event shape of the support.

        Examples:
            >>> pair = ef.Mixture([0.5, 0.5], ef.named.Normal().from_params(mu=[-1, 1], sigma=1))
            >>> print(pair.log_joint(1.0).round(3))
            [-3.612 -1.612]
        """
        support, points = self.family.support, self.family._as_points(x)
        points = support.decode(points[(..., None) + (slice(None),) * len(support.event_shape)])
        return jnp.log(self.weights) + self.components.log_prob(points)

    def log_prob(self, x: DataLike) -> Array:
        """Return the log density or log mass, log sum_j weights_j p(x | eta_j).

        Args:
            x: points of shape `(*shape, *event)`, where `shape` broadcasts against `batch_shape`.

        Returns:
            An array of the broadcast shape, with `-inf` for a point outside the support.

        Raises:
            ValueError: if the last axes of `x` are not the event shape of the support.

        Examples:
            >>> pair = ef.Mixture([0.5, 0.5], ef.named.Normal().from_params(mu=[-1, 1], sigma=1))
            >>> print(f"{pair.log_prob(0.0):.4f}")
            -1.4189
        """
        return _logsumexp(self.log_joint(x))

    def prob(self, x: DataLike) -> Array:
        """Return the density or mass, sum_j weights_j p(x | eta_j).

        Args:
            x: points of shape `(*shape, *event)`, where `shape` broadcasts against `batch_shape`.

        Returns:
            An array of the broadcast shape, with 0 for a point outside the support.

        Raises:
            ValueError: if the last axes of `x` are not the event shape of the support.

        Examples:
            >>> pair = ef.Mixture([0.5, 0.5], ef.named.Normal().from_params(mu=[-1, 1], sigma=1))
            >>> print(f"{pair.prob(0.0):.4f}")
            0.2420
        """
        return jnp.exp(self.log_prob(x))

    def responsibilities(self, x: DataLike) -> Array:
        """Return the posterior probability of each component, weights_j p(x | eta_j) / p(x).

        Args:
            x: points of shape `(*shape, *event)`, where `shape` broadcasts against `batch_shape`.

        Returns:
            An array of the broadcast shape, with a last axis for the components. It is NaN where p(x) = 0.

        Raises:
            ValueError: if the last axes of `x` are not the event shape of the support.

        Examples:
            >>> pair = ef.Mixture([0.5, 0.5], ef.named.Normal().from_params(mu=[-1, 1], sigma=1))
            >>> print(pair.responsibilities(1.0).round(3))
            [0.119 0.881]
        """
        return _softmax(self.log_joint(x))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Draw independent points from each mixture of the batch.

        Args:
            key: a JAX random key.
            shape: the number of draws, or the shape of an array of them.

        Returns:
            An array of shape `(*shape, *batch, *event)`.

        Raises:
            TypeError: if `key` is not one random key.

        Examples:
            >>> pair = ef.Mixture([0.5, 0.5], ef.named.Normal().from_params(mu=[-1, 1], sigma=1))
            >>> print(pair.sample(jax.random.key(0), 5).shape)
            (5,)
        """
        draw_key, index_key = jax.random.split(read_key(key))
        draws, axis = self.components.sample(draw_key, shape), np.size(shape) + self.weights.ndim - 1
        indices = jax.random.categorical(index_key, jnp.log(self.weights), shape=draws.shape[:axis])
        indices = indices.reshape(indices.shape + (1,) * (draws.ndim - axis))
        return jnp.take_along_axis(draws, indices, axis).squeeze(axis)

    def mean(self) -> Array:
        """Return the mean of x, sum_j weights_j E[x | eta_j].

        Returns:
            An array of shape `(*batch, *event)`.

        Examples:
            >>> pair = ef.Mixture([0.5, 0.5], ef.named.Normal().from_params(mu=[-1, 1], sigma=1))
            >>> print(pair.mean())
            0.0
        """
        return self._average_components(self.components.mean())

    def variance(self) -> Array:
        """Return the variance of each entry of x, sum_j weights_j (Var[x | eta_j] + |E[x | eta_j] - E[x]|^2).

        Returns:
            An array of shape `(*batch, *event)`.

        Examples:
            >>> pair = ef.Mixture([0.5, 0.5], ef.named.Normal().from_params(mu=[-1, 1], sigma=1))
            >>> print(pair.variance())
            2.0
        """
        offsets = self.components.mean() - jnp.expand_dims(self.mean(), self.weights.ndim - 1)
        return self._average_components(self.components.variance() + jnp.abs(offsets) ** 2)

    def _compute_tail(self, x: Numbers, upper: bool, log: bool) -> Array:
        if not log:
            return compute_tail(self.weights, self.components, x, upper)
        compute_log_tails = self.components.log_sf if upper else self.components.log_cdf
        return mix_log_tails(self.weights, compute_log_tails(x[..., None]))

    def _invert_tail(self, q: Numbers, upper: bool) -> Array:
        return invert_tail(self.weights, self.components, q, upper)

    def _average_components(self, values: Array) -> Array:
        weights = self.weights.reshape(self.weights.shape + (1,) * (values.ndim - self.weights.ndim))
        return jnp.sum(weights * values, axis=self.weights.ndim - 1)


def _require_probabilities(weights: np.ndarray) -> None:
    """Raise `ValueError` unless `weights` are probabilities, or the NaN of a failed fit."""
    is_invalid = np.any(weights < 0, axis=-1) | (
        np.abs(weights.sum(axis=-1) - 1) > get_normalization_tolerance()
    )
    if np.any(is_invalid):
        raise ValueError(
            f"weights must be nonnegative and sum to 1 on the last axis, but holds {weights[is_invalid][0]}."
        )


_logsumexp = cached_jit(lambda log_joint: jax.nn.logsumexp(log_joint, axis=-1))
_softmax = cached_jit(jax.nn.softmax)
