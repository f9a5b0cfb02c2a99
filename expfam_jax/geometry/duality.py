"""The map from mean parameters to natural parameters, which is the inverse of `Family.moments`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.pytree import Pytree, is_traced
from expfam_jax.data.types import NamedValues
from expfam_jax.family import Distribution, Family
from expfam_jax.fitting import FitResult, maxent
from expfam_jax.integration.integrand import Integrand


def natural_parameters(family: Family, moments: NamedValues) -> Array:
    """Solve `E[phi(x)] = moments` for eta. This is the inverse of `family.moments`, and is differentiable.

    Args:
        family: the model.
        moments: the mean parameters, of shape `(*batch, size)`.

    Returns:
        eta, of shape `(*batch, size)`. It is NaN where no finite solution exists; `ef.maxent` reports why.

    Raises:
        ValueError: if the last axis of `moments` does not have one entry for each statistic.

    Examples:
        >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]))
        >>> print(f"{ef.natural_parameters(coin, 0.75)[0]:.6f}")  # log 3
        1.098612
    """
    result = maxent(family, moments, throw=False)
    return jnp.where(result._estimate.is_attained[..., None], result.eta, jnp.nan)


def project(distribution: Distribution, family: Family, **options: Any) -> FitResult:
    """Find the distribution q in `family` that minimizes `KL(distribution || q)`, by moment matching.

    Args:
        distribution: one distribution or a batch, of any family.
        family: the family to project on. Its support must contain all the mass of `distribution`.
        options: keyword arguments for `ef.maxent`.

    Returns:
        The result of `ef.maxent`, whose `distribution` is q.

    Raises:
        TypeError: if `distribution` is not a `Distribution`, or `family` is not a `Family`.
        ValueError: if the event shapes differ, or `distribution` has mass outside the family's support.
        FitError: if a single projection fails.

    Examples:
        >>> die = ef.Family(lambda x: [x, x**2], ef.Integers(1, 6))
        >>> tilted = ef.Family(lambda x: x, ef.Integers(1, 6))
        >>> print(f"{ef.project(die([4.0, -0.5]), tilted).distribution.mean():.3f}")
        3.987
    """
    if not isinstance(distribution, Distribution) or not isinstance(family, Family):
        raise TypeError(
            "distribution must be a Distribution and family a Family, but their types are "
            f"{type(distribution).__name__} and {type(family).__name__}."
        )
    source_support, support = distribution.family.support, family.support
    if source_support.event_shape != support.event_shape:
        raise ValueError(
            f"The points of distribution and of family have different shapes: {source_support.event_shape} "
            f"on {source_support}, and {support.event_shape} on {support}."
        )
    means = distribution.expect(_MaskedStatistics(family._integrand))
    has_mass_outside = (means[..., 0] > 0) | (support.discrete and not source_support.discrete)
    if not is_traced(has_mass_outside) and np.any(has_mass_outside) and options.get("throw", True):
        raise ValueError(
            f"distribution has mass outside the support of family, {support}, so every KL is infinite."
        )
    return maxent(family, jnp.where(has_mass_outside[..., None], jnp.nan, means[..., 1:]), **options)


class _MaskedStatistics(Pytree):
    """Maps a point to an indicator that it is outside a family's support, followed by its statistics."""

    integrand: Integrand

    def __call__(self, x: Array) -> Array:
        support = self.integrand.support
        is_inside = support.contains(x[None])[0]
        point = jnp.where(is_inside, support.canonicalize(x), support.any_point())
        return jnp.append(~is_inside, self.integrand.statistics(point))
