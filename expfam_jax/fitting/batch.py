"""A batch of fits, run through their stages and given their derivatives."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from expfam_jax.core.autodiff import attach_jvp
from expfam_jax.core.pytree import Batched, is_traced
from expfam_jax.execution.batching import Stage, flatten_batch, restore_batch, run_stages, to_working_dtype
from expfam_jax.execution.partitioning import run_partitioned
from expfam_jax.fitting.summaries.base import FitData
from expfam_jax.fitting.summaries.quadrature import IntegrationData
from expfam_jax.inference.estimate import Estimate


@dataclasses.dataclass(frozen=True)
class BatchFit:
    """A method that fits each batch element in stages. Compiled code is cached by it."""

    select_stages: Callable[[Any, Any, Any], tuple[Stage, ...]]
    """`select_stages(shared, data, init)`, for a flattened batch."""
    attach_derivatives: Callable[[Any, Any, Estimate], Estimate]
    """`attach_derivatives(shared, (data, init), estimates)`, for a flattened batch."""

    def run(self, shared: Any, data: FitData | IntegrationData, init: Batched) -> Estimate:
        """Fit a batch of any shape, on any devices."""
        return run_partitioned(self._run_partition, shared, data, init).trim_history()

    def _run_partition(self, shared: Any, data: FitData | IntegrationData, init: Batched) -> Estimate:
        elements, shape = flatten_batch((data, init))
        estimates = run_stages(self.select_stages(shared, *elements), shared, elements)
        if is_traced((shared, elements)):
            estimates = self.attach_derivatives(shared, to_working_dtype(elements), estimates)
        return restore_batch(estimates, shape)


def attach_nan_derivatives(shared: Any, elements: Any, estimates: Estimate) -> Estimate:
    """Give `estimates` NaN derivatives, for a method that has none, since zero would be wrong."""
    is_float = lambda leaf: jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    inputs = list(filter(is_float, jax.tree.leaves((shared, elements))))
    add_nan = lambda values, inputs: [value + jnp.nan * sum(map(jnp.sum, inputs)) for value in values]
    values = [estimates.eta, estimates.loglik]
    eta, loglik = attach_jvp(values, add_nan, values, inputs)
    return estimates._replace(eta=eta, loglik=loglik)
