"""Running the stages of a regression on one data set or a batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax.core.pytree import is_traced
from expfam_jax.core.status import Reason, has_estimate
from expfam_jax.execution.batching import Stage, flatten_batch, is_transformed, run_stages, to_working_dtype
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import get_batch_shape, get_batch_shapes
from expfam_jax.regression.data import Data
from expfam_jax.regression.dispatch import run_on_rows
from expfam_jax.regression.estimate import GLMEstimate
from expfam_jax.regression.fast import fit_fast, fit_fast_on_host
from expfam_jax.regression.host_integration import can_integrate_on_host
from expfam_jax.regression.implicit import attach_score_derivatives
from expfam_jax.regression.model import Model
from expfam_jax.regression.padding import pad_columns, pad_rows, resize_estimate
from expfam_jax.regression.robust import fit_robust
from expfam_jax.regression.size import fit_with_size


def fit_model(model: Model, data: Data) -> GLMEstimate:
    """Fit one data set or a batch. No status raises an error or a warning."""
    if 0 in (shape := get_batch_shape(data)):
        raise ValueError(f"The batch is empty: its shape is {shape}.")
    if shape or is_transformed(model, data):
        return run_on_rows(_fit_batch, data, (model,))
    data = pad_rows(data)
    if model.penalty is None and (_has_fast_stage(model) or can_integrate_on_host(model, data)):
        estimate = _run_fast_stage(*pad_columns(model, data))
        if has_estimate(np.asarray(estimate.reason)):
            return resize_estimate(estimate, model.param_count)
    return run_on_rows(_ROBUST_STAGE.fit_data_set, data, (model,))


def _has_fast_stage(model: Model) -> bool:
    return model.penalty is None and model.response.is_convex and not model.response.needs_integration


def _run_fast_stage(model: Model, data: Data) -> GLMEstimate:
    if model.response.needs_integration:
        return fit_fast_on_host(model, data)
    return run_on_rows(_FAST_STAGE.fit_data_set, data, (model,))


@dataclasses.dataclass(frozen=True)
class _GLMStage:
    """A method of fitting the coefficients, with what every stage adds to it."""

    fit_coefficients: Callable[[Model, Data], GLMEstimate]

    def __call__(self, shared: tuple[Model, Data], element: Any) -> GLMEstimate:
        """Fit one element of a batch, whose arrays are None where the batch shares them."""
        model, shared_data = shared
        merge = lambda shared_leaf, leaf: shared_leaf if leaf is None else leaf
        data = jax.tree.map(merge, shared_data, element[0], is_leaf=lambda leaf: leaf is None)
        return self.fit_data_set(data, model)

    @cached_jit(static_argnums=0)
    def fit_data_set(self, data: Data, model: Model) -> GLMEstimate:
        """Fit one data set, as one compiled program unless its rows are streamed."""
        if model.estimates_size:
            return fit_with_size(self.fit_coefficients, model, data, is_last_stage=self == _ROBUST_STAGE)
        estimate = self.fit_coefficients(model, data)
        return _check_residual_df(model, data, estimate) if model.response.estimates_dispersion else estimate


_FAST_STAGE, _ROBUST_STAGE = _GLMStage(fit_fast), _GLMStage(fit_robust)


def _check_residual_df(model: Model, data: Data, estimate: GLMEstimate) -> GLMEstimate:
    """Flag a fit that leaves no degrees of freedom from which to estimate the dispersion."""
    has_no_df = (estimate.reason == Reason.CONVERGED) & (data.n <= estimate.rank)
    if model.penalty is not None:  # A penalized fit often has more coefficients than rows.
        has_no_df &= data.reduce_blocks(_count_used_rows) > estimate.rank
    return estimate._replace(reason=jnp.where(has_no_df, jnp.int32(Reason.NO_RESIDUAL_DF), estimate.reason))


def _count_used_rows(data: Data) -> jax.Array:
    return jnp.sum(data.counts != 0)


def _fit_batch(data: Data, model: Model) -> GLMEstimate:
    """Run the stages on a batch, holding one copy of each array that its elements share."""
    leaves, structure = jax.tree.flatten(data)
    pairs = list(zip(leaves, get_batch_shapes(data), strict=True))
    batched_data = jax.tree.unflatten(structure, [leaf if shape else None for leaf, shape in pairs])
    shared_data = jax.tree.unflatten(structure, [None if shape else leaf for leaf, shape in pairs])
    elements, shape = flatten_batch((batched_data, np.zeros(())))

    shares_design = batched_data.X is None and bool(shape)
    row_size = model.response.predictor_count * (2 if shares_design else model.param_count + 1)
    stages = (Stage(_FAST_STAGE, data.X.shape[-2] * row_size),) * _has_fast_stage(model)
    shared = model._replace(shares_design=shares_design), shared_data
    estimate = run_stages((*stages, Stage(_ROBUST_STAGE, None)), shared, elements)
    estimate = jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), estimate)
    if not is_traced((model, data)):
        return estimate
    return attach_score_derivatives(model, data.map_rows(to_working_dtype), estimate)
