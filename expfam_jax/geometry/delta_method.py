"""Standard errors of a function of an estimate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.pytree import Batched
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family.curved import TreeLayout
from expfam_jax.fitting import FitResult
from expfam_jax.inference.covariance import propagate_covariance


class Derived(NamedTuple):
    """The result of `delta_method`. Each array starts with the axes of the batch.

    Examples:
        >>> result = ef.fit(ef.named.Bernoulli(), [0, 1], weights=[80, 20])
        >>> value, stderr, cov = ef.delta_method(result, lambda eta: {"odds": jnp.exp(eta[0])})
        >>> print(f"{value['odds']:.2f} +- {stderr['odds']:.4f}", cov.shape)
        0.25 +- 0.0625 (1, 1)
    """

    value: Any
    """The function's value at the estimate: an array or a pytree."""
    stderr: Any
    """The standard errors, with the structure of `value`."""
    cov: Array
    """The covariance matrix of the entries of `value`, with its leaves flattened and concatenated."""


def delta_method(result: FitResult, function: Callable[[Any], Any]) -> Derived:
    """Evaluate `function` at the estimate, with its first-order covariance `J cov J^T` for its Jacobian J.

    Args:
        result: one fit or a batch of fits.
        function: a differentiable function of one eta, of shape `(size,)`, or of the theta of a `Curved`
            family. It returns a number, an array or a pytree.

    Returns:
        The value, its standard errors and its covariance. They are NaN for a failed fit.

    Examples:
        >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]))
        >>> result = ef.fit(coin, [0, 1], weights=[80, 20])
        >>> probability = ef.delta_method(result, lambda eta: coin(eta).prob(1))
        >>> print(f"{probability.value:.2f} +- {probability.stderr:.2f}")
        0.20 +- 0.04
    """

    def evaluate_flattened(vector: Array) -> tuple[Array, Any]:
        value = function(result._unflatten(vector))
        return TreeLayout.from_tree(value).flatten(value), value

    def propagate_element(vector: Array, input_covariance: Array, factor: Array | None) -> Derived:
        jacobian, value = jax.jacfwd(evaluate_flattened, has_aux=True)(vector)
        covariance = propagate_covariance(jacobian, input_covariance)
        if factor is not None:  # The factor loses fewer digits. The second term keeps the NaN entries.
            covariance = dot(dot(jacobian, factor), dot(jacobian, factor).T) + 0 * covariance
        covariance = jnp.where(jnp.any(jnp.isnan(vector)), jnp.nan, covariance)
        return Derived(
            value, TreeLayout.from_tree(value).unflatten(jnp.sqrt(jnp.diagonal(covariance))), covariance
        )

    factor = result._compute_factor()
    return vectorize(
        propagate_element, Batched(result._vector, 1), Batched(result.cov, 2), Batched(factor, 2)
    )
