"""Padding one small data set to one of a few shapes, so that many data sets share their compiled programs."""

import math

import jax
import numpy as np

from expfam_jax.execution.devices import get_mesh_sharding
from expfam_jax.regression.data import Data
from expfam_jax.regression.directions import Direction
from expfam_jax.regression.estimate import GLMEstimate
from expfam_jax.regression.model import Model

_MAX_DESIGN_SIZE, _MIN_ROW_COUNT, _MAX_ROW_COUNT = 2**14, 64, 2**12
# A padded design has this many columns, the constant included. The Newton system of fewer params would be
# unrolled, which takes longer to compile.
_COLUMN_COUNT = 12
# A Hessian of up to this many multiplications takes little time beside the overhead of a call.
_MAX_PRODUCT_COUNT = 2**16
_PARAM_FIELDS = "offending_mask", "params", "basis", "kinds", "dropped_mask", "undetermined_mask"


def pad_rows(data: Data) -> Data:
    """Repeat the rows of a small data set with weight 0, until their number is a power of four."""
    row_count, is_sharded = len(data.X), get_mesh_sharding(data.X) or get_mesh_sharding(data.y)
    if data.X.size > _MAX_DESIGN_SIZE or row_count > _MAX_ROW_COUNT or data.source or is_sharded:
        return data
    length = max(_MIN_ROW_COUNT, 4 ** math.ceil(math.log2(row_count) / 2))
    indices = np.arange(length)
    return data.map_rows(np.asarray).take_rows(indices % row_count, indices < row_count)


def pad_columns(model: Model, data: Data) -> tuple[Model, Data]:
    """Append columns of zeros to a design that `pad_rows` has padded, if that costs little.

    Their params come last, and `padding_mask` marks them. The model must have no penalty.
    """
    padded = model._replace(column_count=_COLUMN_COUNT - model.has_constant)
    size = padded.param_count
    if not isinstance(data.X, np.ndarray) or data.source or model.column_count > padded.column_count:
        return model, data
    if len(data.X) * size**2 > _MAX_PRODUCT_COUNT:
        return model, data
    return padded, data._replace(
        X=_pad_array(data.X, (len(data.X), padded.column_count)),
        init=None if data.init is None else _pad_array(data.init, (size,)),
        padding_mask=np.arange(size) >= model.param_count,
    )


def resize_estimate(estimate: GLMEstimate, param_count: int) -> GLMEstimate:
    """Return one estimate on the host, cut to `param_count` params or extended by params held at zero."""
    estimate = jax.tree.map(np.asarray, estimate)
    old_count = len(estimate.params)
    arrays = {name: getattr(estimate, name) for name in _PARAM_FIELDS}
    if param_count <= old_count:
        index = slice(param_count)
        return estimate._replace(**{name: array[(index,) * array.ndim] for name, array in arrays.items()})
    arrays = {name: _pad_array(array, (param_count,) * array.ndim) for name, array in arrays.items()}
    arrays["kinds"][old_count:] = Direction.ZEROED
    return estimate._replace(**arrays)


def _pad_array(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Extend `array` by zeros, several times faster than `np.pad` does."""
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
