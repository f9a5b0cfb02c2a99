"""Observations on the host, for the functions that split, resample or classify them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.data.observations import describe_column_vector, read_observations
from expfam_jax.execution.batching import is_transformed
from expfam_jax.execution.vectorize import broadcast_batch_shapes
from expfam_jax.family import Curved, Distribution
from expfam_jax.fitting.reading import require_family
from expfam_jax.fitting.summaries.base import Summary
from expfam_jax.fitting.summaries.data import Observations
from expfam_jax.supports import Support


class HostObservations(NamedTuple):
    """NumPy copies of `x`, of shape `(*batch, n, *event)`, and of `weights`, of shape `(*batch, n)`.

    The parameter `caller` of each method is the name of the public function, for error messages.
    """

    support: Support
    x: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_arguments(cls, caller: str, family: Any, x: Any, weights: Any) -> "HostObservations":
        """Validate and copy the arguments that a user passed."""
        family = family.family if isinstance(family, Curved) else family
        require_family(family)
        if isinstance(x, Summary):
            raise TypeError(f"{caller} needs the observations themselves, but x is a Summary.")
        if is_transformed(family, x, weights):
            raise TypeError(f"{caller} runs a Python loop, so it cannot be under jit, vmap or grad.")
        support, event_shape = family.support, family.support.event_shape
        if weights is None and (message := describe_column_vector(x, event_shape)):
            raise ValueError(message)
        x, weights = read_observations(support, x, weights)
        weights = np.ones(x.shape[-1 - len(event_shape)], x.dtype) if weights is None else weights
        shape = broadcast_batch_shapes([x.shape[: x.ndim - len(event_shape)], weights.shape])
        x, weights = (np.array(array, get_precision().dtype) for array in (x, weights))
        return cls(support, np.broadcast_to(x, shape + event_shape), np.broadcast_to(weights, shape))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch of data sets."""
        return self.weights.shape[:-1]

    @property
    def observations(self) -> Observations:
        """The same arrays, as the `Observations` that a fit takes."""
        return Observations.from_arrays(self.support, self.x, self.weights)

    @property
    def points(self) -> Any:
        """`x`, decoded to the values that users pass."""
        return self.support.decode(self.x)

    def require_single(self, caller: str) -> "HostObservations":
        """Return `self`, or raise `ValueError` if it is a batch of data sets."""
        if self.batch_shape:
            raise ValueError(f"{caller} takes one data set, but x is a batch of shape {self.batch_shape}.")
        return self

    def get_counts(self, caller: str) -> np.ndarray:
        """Return the weights as integers. An invalid weight becomes 0, and is left for a fit to report."""
        weights = np.where(np.isfinite(self.weights) & (self.weights > 0), self.weights, 0)
        if (fractional := weights[weights % 1 != 0]).size:
            raise ValueError(
                f"{caller} treats each repetition as an observation, so the weights must be whole numbers, "
                f"but one is {fractional[0]}."
            )
        return weights.astype(np.int64)

    def compute_loglik(self, distribution: Distribution, weights: Any) -> Array:
        """Return the log likelihood with other `weights`. Both arguments may have extra leading axes."""
        x = np.moveaxis(self.x, len(self.batch_shape), 0)
        x = x.reshape(len(x), *[1] * (np.ndim(weights) - self.weights.ndim), *x.shape[1:])
        log_probs = jnp.moveaxis(distribution.log_prob(self.support.decode(x)), 0, -1)
        return jnp.sum(jnp.where(weights != 0, weights * log_probs, 0), axis=-1)
