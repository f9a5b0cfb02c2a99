"""The interface between a regression and the distribution of its response."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Pytree
from expfam_jax.family import Distribution, Family
from expfam_jax.regression.data import Data
from expfam_jax.regression.links import Link

# A link reaches a mean only if its inverse gives that mean back to within this.
_INVERSE_TOLERANCE = 1e-3


class RowDerivatives(NamedTuple):
    """Each row's negative log likelihood at unit dispersion, up to a constant, and its derivatives in z."""

    loss: Array
    gradient: Array
    expected: Array
    """The Fisher information, of shape `(predictor_count, predictor_count, row_count)`."""
    observed: Array | None
    """The Hessian, or None if `expected` stands for it."""


def is_infinite_predictor(z: Array) -> Array:
    """Return whether z is infinite, or is a pole of a link that rounding made finite, as tan(pi / 2) is."""
    return jnp.abs(z) > 0.01 / get_precision().eps


def compute_link_bounds(link: Link, extreme_means: Array, interior: Array) -> tuple[Array, Array]:
    """Return the interval around z = `interior` that ends where `link` reaches one of `extreme_means`.

    A mean that is NaN, or that the link does not reach at a finite z, gives no bound.
    """
    ends = link.predictor(extreme_means)
    is_missed = jnp.abs(link.mean(ends) - extreme_means) > _INVERSE_TOLERANCE
    is_bound = ~jnp.isnan(ends) & ~is_infinite_predictor(ends) & ~is_missed
    lower = jnp.max(jnp.where(is_bound & (ends < interior), ends, -jnp.inf))
    return lower, jnp.min(jnp.where(is_bound & (ends > interior), ends, jnp.inf))


class Response(Pytree, abc.ABC):
    """Methods take one data set, and linear predictors z of shape `(predictor_count, row_count)`."""

    family: Family

    has_dispersion = False
    """True if the variance has a factor to estimate."""

    @property
    def predictor_count(self) -> int:
        """The number of linear predictors of each row."""
        return 1

    @property
    def varying_indices(self) -> tuple[int, ...]:
        """The indices of the predictors that are linear in X. The others are constants."""
        return (0,)

    @property
    def needs_integration(self) -> bool:
        """True if the loss is an integral, which takes seconds to compile for each call site."""
        return False

    @property
    def is_convex(self) -> bool:
        """True if each row's loss is known to be convex in z, so that a local minimum is the global one."""
        return True

    @property
    def has_bounds(self) -> bool:
        """True if z may have a finite bound at which a row's loss is finite, as a mean of 0 is for y = 0."""
        return False

    @property
    def estimates_dispersion(self) -> bool:
        """True if the dispersion is estimated from the Pearson residuals."""
        return False

    @property
    def margin_count(self) -> int:
        """The number of margins of each row in `compute_margins`, or 0 if they are not known."""
        return 0

    def compute_margins(self, data: Data) -> Array:
        """Return an array of shape `(row_count, margin_count, predictor_count)`.

        A row's loss never rises along a direction d of its predictors if `margins @ d >= 0`.
        """
        raise NotImplementedError

    def compute_bounds(self, data: Data) -> tuple[Array, Array]:
        """Return the lower and upper bounds of z, which may be infinite."""
        return jnp.array(-jnp.inf), jnp.array(jnp.inf)

    @abc.abstractmethod
    def is_in_support(self, data: Data) -> Array:
        """Return for each row whether the family can generate its response."""

    @abc.abstractmethod
    def get_valid_y(self) -> Array:
        """Return one response that is in the support."""

    @abc.abstractmethod
    def compute_derivatives(self, z: Array, data: Data) -> RowDerivatives:
        """Return each row's loss and its derivatives. The loss is NaN or infinite where z is invalid."""

    def approximate_derivatives(self, z: Array, data: Data) -> RowDerivatives:
        """Approximate `compute_derivatives` at a guessed z, well enough to set the start and the scales."""
        return self.compute_derivatives(z, data)

    @abc.abstractmethod
    def compute_pooled_predictor(self, data: Data) -> Array:
        """Return one valid z for all the rows, of shape `(predictor_count,)`."""

    def guess_predictors(self, data: Data) -> Array:
        """Return a valid z for each row, near the best one for that row if that is cheap to find."""
        shape = self.predictor_count, len(data.X)
        return jnp.broadcast_to(self.compute_pooled_predictor(data)[:, None], shape)

    def guess_dispersion(self, data: Data) -> Array | float:
        """Return the order of magnitude of the dispersion."""
        return 1.0

    @abc.abstractmethod
    def compute_means(self, z: Array, data: Data) -> Array:
        """Return the predictions, with the rows on the first axis."""

    @abc.abstractmethod
    def compute_residuals(self, z: Array, data: Data) -> tuple[Array, Array]:
        """Return the response residuals and the Pearson residuals, with the rows on the first axis."""

    @abc.abstractmethod
    def compute_deviances(self, z: Array, data: Data) -> Array:
        """Return each row's deviance."""

    @abc.abstractmethod
    def build_distribution(self, z: Array, data: Data, dispersion: Array | float) -> Distribution:
        """Return each row's distribution. `dispersion` has been divided by the variance weights."""

    def compute_log_probs(self, z: Array, data: Data, dispersion: Array | float) -> Array:
        """Return each row's log likelihood."""
        return self.build_distribution(z, data, dispersion).log_prob(self.family.support.decode(data.y))
