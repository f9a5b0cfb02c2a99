"""Padding of observations with rows of weight 0, so that few shapes are compiled."""

import math

import jax

from expfam_jax.core.pytree import is_traced
from expfam_jax.core.settings import is_cpu_backend
from expfam_jax.execution.devices import get_mesh_sharding
from expfam_jax.fitting.summaries.data import Observations

# Padding to this many observations in total costs microseconds, and compiling a new shape costs seconds.
_MAX_CHEAP_TOTAL = 2**16


def pad_observations(observations: Observations) -> Observations:
    """Pad a single data set, or a small batch, to one of a few lengths."""
    x, weights, axis = observations.x, observations.weights, observations.row_axes["x"]
    if is_traced(observations) or get_mesh_sharding(x) or get_mesh_sharding(weights):
        return observations
    n, batch_size, event_size = x.shape[axis], math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if weights is not None:
        batch_size = max(batch_size, weights.size // n)
    min_length, base = (1024, 8) if batch_size == 1 else (64, 4)
    length = min_length * base ** max(0, math.ceil(math.log(n / min_length, base) - 1e-9))
    if batch_size * length * max(1, event_size // 4) > _MAX_CHEAP_TOTAL:
        if batch_size > 1 or (isinstance(x, jax.Array) and not is_cpu_backend()):
            return observations
        # A large event makes each row expensive, so there are then eight lengths for each power of two.
        granularity = 2 ** max(0, math.ceil(math.log2(n)) - 4 * (event_size >= 8))
        length = granularity * math.ceil(n / granularity)
    return observations.pad_rows(length)
