"""The structure that all regressions of a batch share."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.pytree import Pytree, static
from expfam_jax.regression.data import Data
from expfam_jax.regression.response import Response
from expfam_jax.solvers.penalties import ElasticNet, Regularizer


class Model(Pytree):
    """The coefficients form a matrix with a row for each column of X and a column for each predictor.

    `params` is the vector of its free entries, row by row.
    """

    response: Response
    penalty: ElasticNet | None
    """The penalty has a strength for each of the params."""
    column_count: int = static()
    has_intercept: bool = static()
    estimates_size: bool = static(default=False)
    """True if a negative binomial's size is estimated."""
    shares_design: bool = static(default=False)
    """True if a batch of responses is fitted on one design."""

    @property
    def has_constant(self) -> bool:
        """True if the coefficient matrix has a first row for a column of ones."""
        return self.has_intercept or len(self.response.varying_indices) < self.response.predictor_count

    @property
    def free_mask(self) -> np.ndarray:
        """Which entries of the coefficient matrix are params."""
        is_varying = np.zeros(self.response.predictor_count, bool)
        is_varying[list(self.response.varying_indices)] = True
        mask = np.tile(is_varying, (self.has_constant + self.column_count, 1))
        mask[: int(self.has_constant)] = ~is_varying | self.has_intercept
        return mask

    @property
    def param_count(self) -> int:
        """The number of params."""
        constant_count = self.response.predictor_count - len(self.response.varying_indices)
        return constant_count + len(self.response.varying_indices) * (self.has_intercept + self.column_count)

    @property
    def regularizer(self) -> Regularizer | None:
        """The penalty, in the form that the solver takes."""
        return None if self.penalty is None else Regularizer(None, self.penalty)

    def to_matrix(self, params: Array) -> Array:
        """Return the coefficient matrix."""
        mask = self.free_mask
        if mask.all():
            return params.reshape(mask.shape)
        return jnp.zeros(mask.shape, params.dtype).at[np.nonzero(mask)].set(params)

    def select_params(self, array: Array) -> Array:
        """Restrict a vector or a square matrix over all entries of the coefficient matrix to the params."""
        mask = self.free_mask
        return array if mask.all() else array[np.ix_(*[np.flatnonzero(mask)] * array.ndim)]

    def repeat_for_params(self, vector: Array) -> Array:
        """Give each of the params the entry of `vector` for its row of the coefficient matrix."""
        return self.select_params(jnp.repeat(vector, self.response.predictor_count))

    def to_param_map(self, matrix: Array) -> Array:
        """Convert a linear map of the rows of the coefficient matrix to a map of the params."""
        if (count := self.response.predictor_count) == 1:
            return matrix
        return self.select_params(jnp.kron(matrix, jnp.eye(count, dtype=matrix.dtype)))

    def prepend_constant(self, columns: Array) -> Array:
        """Put a column of ones before `columns`, if the model has a constant."""
        return jnp.pad(columns, ((0, 0), (int(self.has_constant), 0)), constant_values=1)

    def get_offsets(self, data: Data) -> Any:
        """Return the offset of each predictor and row, or 0 if there is none."""
        if data.offset is None:
            return 0
        zeros = jnp.zeros((self.response.predictor_count, len(data.X)), data.X.dtype)
        return zeros.at[np.array(self.response.varying_indices)].set(data.offset.T)

    def compute_predictors(self, params: Array, data: Data) -> Array:
        """Return z, of shape `(predictor_count, row_count)`, from the original params."""
        matrix = self.to_matrix(params)
        constants = matrix[:1].T if self.has_constant else 0
        return dot(data.X, matrix[int(self.has_constant) :]).T + constants + self.get_offsets(data)

    def clean_data(self, data: Data) -> Data:
        """Put valid numbers in the rows of weight 0, and give any other invalid row a weight of NaN."""
        return data.preprocess_blocks(Model._clean_block, self)

    def _clean_block(self, data: Data) -> Data:
        if not data.has_weights:
            freq_weights = jnp.where(self.response.is_in_support(data), 1, jnp.nan)
            return data._replace(freq_weights=freq_weights.astype(data.X.dtype))
        is_valid, counts = ~jnp.any(jnp.stack(self.find_invalid_rows(data)), axis=0), data.counts
        y = jnp.where(is_valid.reshape(-1, *[1] * (data.y.ndim - 1)), data.y, self.response.get_valid_y())
        freq_weights = jnp.where(is_valid, counts, jnp.where(counts == 0, 0, jnp.nan))
        others = data._replace(y=None, freq_weights=None, cumulants=None)
        others = others.map_rows(lambda array: jnp.where(jnp.isfinite(array), array, 0))
        return others._replace(y=y, freq_weights=freq_weights, cumulants=data.cumulants)

    def find_invalid_rows(self, data: Data) -> tuple[Array, ...]:
        """Return row masks: a bad weight, X or offset not finite, y not finite, and y outside the support."""
        is_finite = lambda array: jnp.all(jnp.isfinite(array.reshape(len(data.X), -1)), axis=1)
        has_valid_weight, has_design = jnp.ones(len(data.X), bool), jnp.all(jnp.isfinite(data.X), axis=1)
        for factor in data.freq_weights, data.var_weights, data.trials:
            has_valid_weight &= True if factor is None else jnp.isfinite(factor) & (factor >= 0)
        has_design &= True if data.offset is None else is_finite(data.offset)
        return ~has_valid_weight, ~has_design, ~is_finite(data.y), ~self.response.is_in_support(data)
