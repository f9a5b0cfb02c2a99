"""The cumulants of each row, integrated from Python between compiled programs.

Inside a program, every call site of the integrator compiles both its fixed and its adaptive rule. From Python
all calls share one program for the fixed rule, and the adaptive rule is compiled only if some row needs it.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax.execution.batching import is_transformed
from expfam_jax.execution.devices import get_mesh_sharding
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import get_batch_shape
from expfam_jax.family import Family
from expfam_jax.regression.data import Data, RowCumulants
from expfam_jax.regression.model import Model
from expfam_jax.regression.moment_matching import CUMULANT_NAMES, compute_min_losses_on_host


def can_integrate_on_host(model: Model, data: Data, *others: Any) -> bool:
    """Return True for one eager regression in memory whose z is the eta of a family with no closed form."""
    if not (model.response.needs_integration and model.response.is_convex) or data.source is not None:
        return False
    if is_transformed(model, data, others) or get_batch_shape((data, others)):
        return False
    return not any(map(get_mesh_sharding, jax.tree.leaves(data))) and bool(_get_used_mask(data).any())


def compute_pooled_fisher(family: Family, eta: Array, data: Data) -> np.ndarray:
    """Return the Fisher matrix at `eta`. It is evaluated for every row, to share the rows' program."""
    row_count = int(np.count_nonzero(_get_used_mask(data)))
    return np.asarray(
        family._compute_cumulants(CUMULANT_NAMES, np.tile(np.asarray(eta), (row_count, 1)))[-1]
    )[0]


def integrate_rows(family: Family, etas: Array, data: Data) -> RowCumulants:
    """Return the cumulants at `etas`, which has a row for each row of `data`. Rows of weight 0 get zeros."""
    is_used = _get_used_mask(data)
    cumulants = family._compute_cumulants(CUMULANT_NAMES, np.asarray(etas)[is_used])
    return RowCumulants(*(_scatter_rows(values, is_used) for values in cumulants))


def attach_cumulants(model: Model, params: Array, data: Data, needs_deviance: bool) -> Data:
    """Return `data` with the cumulants at the finite `params`, and the minimum losses if they are needed."""
    family, is_used = model.response.family, _get_used_mask(data)
    etas, statistics = jax.device_get(_evaluate_rows(model, params, data))
    cumulants = integrate_rows(family, etas, data)
    if needs_deviance and family.size == 1:
        min_losses = compute_min_losses_on_host(family, statistics[is_used], etas[is_used])
        cumulants = cumulants._replace(min_loss=_scatter_rows(min_losses, is_used))
    return data._replace(cumulants=cumulants)


@cached_jit
def _evaluate_rows(model: Model, params: Array, data: Data) -> tuple[Array, Array]:
    response: Any = model.response
    return model.compute_predictors(params, data).T, response.compute_statistics(data)


def _get_used_mask(data: Data) -> np.ndarray:
    return np.ones(len(data.X), bool) if data.freq_weights is None else np.asarray(data.freq_weights) != 0


def _scatter_rows(values: Any, is_used: np.ndarray) -> np.ndarray:
    scattered = np.zeros((len(is_used), *values.shape[1:]), values.dtype)
    scattered[is_used] = values
    return scattered
