"""The coefficients of a regression, and their uncertainty."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from expfam_jax.core.linalg import dot
from expfam_jax.core.pytree import Batched, Pytree, static, transient
from expfam_jax.data.alignment import order_by_name
from expfam_jax.data.arrays import read_floats
from expfam_jax.data.types import NamedValues
from expfam_jax.execution.batching import to_jax_array
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family import Family
from expfam_jax.inference.covariance import require_level
from expfam_jax.regression.classical import Classical
from expfam_jax.regression.data import Data
from expfam_jax.regression.directions import Direction, is_identified, is_negligible, select_directions
from expfam_jax.regression.estimate import GLMEstimate
from expfam_jax.regression.hypotheses import (
    HypothesisTest,
    compute_critical_value,
    compute_two_sided_pvalues,
    compute_upper_tail,
)
from expfam_jax.regression.linalg import compute_inverse_factor
from expfam_jax.regression.measures import FittedModel, FittedQuantity, compute_stderr
from expfam_jax.regression.model import Model
from expfam_jax.regression.reading import generate_column_names


class CoefficientResult(Pytree):
    """The part of a `GLMResult` that concerns the coefficients. It computes each number on request."""

    _model: Model
    _data: Data
    _estimate: GLMEstimate
    _known_dispersion: Any
    """The number that was given as `dispersion`; otherwise None."""
    _estimates_dispersion: bool = static()
    _column_names: tuple[str, ...] = static()
    _saved_totals: dict[str, Any] | None = transient()
    """The totals over the rows, in a result that is pickled without the source of its rows."""

    @property
    def family(self) -> Family:
        """The family of the response."""
        return self._model.response.family

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the rows of `coef`."""
        return ("intercept",) * self._model.has_intercept + self._column_names

    @property
    def coef(self) -> Array:
        """The coefficients, of shape `(*batch, len(names))`, with NaN for a dropped column.

        Unless the model is classical, a last axis has an entry for each natural parameter that varies.
        """
        return self._to_coef(self._params)

    @property
    def params(self) -> dict[str, Array]:
        """The rows of `coef`, by name."""
        rows = jnp.moveaxis(self.coef, self._estimate.reason.ndim, 0)
        return dict(zip(self.names, rows, strict=True))

    @property
    def fixed_eta(self) -> dict[str, Array]:
        """The estimates of the natural parameters that do not vary, by name."""
        indices, response = np.cumsum(self._model.free_mask[:1]) - 1, self._model.response
        return {
            self.family.names[j]: self._params[..., indices[j]]
            for j in range(response.predictor_count)
            if j not in response.varying_indices
        }

    @property
    def stderr(self) -> Array:
        """The standard errors of `coef`, from the expected information and the dispersion."""
        return self._to_coef(self._compute_stderr(robust=False))

    @property
    def robust_stderr(self) -> Array:
        """The standard errors of `coef` from the sandwich HC0, which allows any variance function."""
        return self._to_coef(self._compute_stderr(robust=True))

    @property
    def cov(self) -> Array:
        """The covariance of the entries of `coef`, which are taken row by row."""
        return self._compute_covariance(robust=False)

    @property
    def robust_cov(self) -> Array:
        """The sandwich covariance HC0 of the entries of `coef`."""
        return self._compute_covariance(robust=True)

    @property
    def pvalues(self) -> Array:
        """The Wald p-value for each coefficient being zero: Student's if the dispersion was estimated."""
        return self._to_coef(self._compute_pvalues())

    def confint(self, level: float = 0.95, *, robust: bool = False) -> Array:
        """Compute the Wald intervals `coef +- q * stderr`, for a normal or Student quantile q.

        Args:
            level: the coverage probability.
            robust: whether to use `robust_stderr`.

        Returns:
            The lower and upper ends, of shape `(*coef.shape, 2)`.

        Raises:
            ValueError: if `level` is not between 0 and 1.

        Examples:
            >>> result = ef.glm(ef.named.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7])
            >>> print(result.confint()[0].round(3))  # log 2 +- 1.96 / 2
            [-0.287  1.673]
        """
        half_width = self._compute_critical_value(level)[..., None] * self._compute_stderr(robust)
        return jnp.stack([self._to_coef(self._params + sign * half_width) for sign in (-1, 1)], axis=-1)

    def wald(
        self, contrasts: NamedValues, values: ArrayLike = 0.0, *, robust: bool = False
    ) -> HypothesisTest:
        """Test that `C @ coef` is `values`, by `d @ inv(C @ cov @ C.T) @ d` of the difference d.

        Args:
            contrasts: C, of shape `(count, coef.size)` or `(coef.size,)` for one element of the batch.
            values: a number, or one for each row of C.
            robust: whether to use `robust_cov`.

        Returns:
            The test, which is NaN unless the contrasts are estimable. They may be estimable although
            coefficients in them diverge or were dropped.

        Raises:
            ValueError: if `contrasts` has the wrong shape, or dependent rows.

        Examples:
            >>> result = ef.glm(ef.named.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7])
            >>> print(f"{result.wald([0, 1]).statistic:.4f}")  # 3 (log 3)^2
            3.6208
        """
        indices = self._coef_indices.ravel()
        if len(indices) == len(self.names):
            is_unnamed = self._has_generated_names
            contrasts = order_by_name(contrasts, self.names, "contrasts", generated_names=is_unnamed)
        rows = np.atleast_2d(read_floats(contrasts, "contrasts"))
        if rows.ndim != 2 or rows.shape[1] != len(indices) or np.linalg.matrix_rank(rows) < len(rows):
            raise ValueError(
                f"contrasts must be independent rows of {len(indices)} numbers, but has shape {rows.shape}."
            )
        matrix = np.zeros((len(rows), self._model.param_count), rows.dtype)
        matrix[:, indices] = rows
        values = jnp.broadcast_to(read_floats(values, "values"), len(rows))
        statistic = _compute_wald_statistics(matrix, values, self._compute_factor(robust), self._estimate)
        df = jnp.full_like(statistic, len(rows))
        return HypothesisTest(statistic, df, compute_upper_tail(statistic, df, self._dispersion_df))

    @property
    def dispersion(self) -> Array:
        """The dispersion, which is Pearson's estimate unless it was given or is 1 by definition."""
        if self._estimates_dispersion:
            return self._evaluate(FittedModel.compute_pearson_dispersion)
        known = self._known_dispersion
        return jnp.full(self._estimate.reason.shape, 1.0 if known is None else known)

    @property
    def n(self) -> Array:
        """The number of observations, counting frequency weights."""
        return self._evaluate(FittedModel.count_observations)

    @property
    def rank(self) -> Array:
        """The number of estimated coefficients. Dropped columns and a lasso's zeros do not count."""
        return to_jax_array(self._estimate.rank)

    @property
    def df_residual(self) -> Array:
        """The residual degrees of freedom, `n - rank`."""
        return self.n - self.rank

    @property
    def _params(self) -> Array:
        return _mask_with_nan(self._estimate.dropped_mask, self._estimate.params)

    @property
    def _param_names(self) -> tuple[str, ...]:
        row_names = ("intercept",) * self._model.has_constant + self._column_names
        needs_prefix = self._model.response.predictor_count > 1
        return tuple(
            f"{self.family.names[j]}: " * needs_prefix + row_names[i]
            for i, j in np.argwhere(self._model.free_mask)
        )

    @property
    def _has_generated_names(self) -> bool:
        return self._column_names == generate_column_names(len(self._column_names))

    @property
    def _coef_indices(self) -> np.ndarray:
        """The index in the params of each entry of `coef`."""
        model, mask = self._model, self._model.free_mask
        indices = (np.cumsum(mask) - 1).reshape(mask.shape)[model.has_constant and not model.has_intercept :]
        is_classical = isinstance(model.response, Classical)
        return indices[:, 0 if is_classical else np.array(model.response.varying_indices)]

    @property
    def _dispersion_df(self) -> Array | None:
        """The degrees of freedom of an estimated dispersion; otherwise None."""
        return self.df_residual if self._estimates_dispersion else None

    @property
    def _is_scaled(self) -> bool:
        """True if there is a dispersion, estimated or known."""
        return self._estimates_dispersion or self._known_dispersion is not None

    def _to_coef(self, params: Array) -> Array:
        return params if isinstance(self._model.response, Classical) else params[..., self._coef_indices]

    def _evaluate(self, method: Callable[..., Any], arrays: Any = ()) -> Array:
        """Evaluate a method of `FittedModel` that sums over the rows, for each element of the batch."""
        compute = lambda: to_jax_array(
            FittedQuantity(method).evaluate(self._model, self._data, self._estimate, arrays)
        )
        return self._get_saved_total(method.__name__, compute)

    def _evaluate_rows(
        self, method: Callable[..., Any], data: Data, *options: Any, arrays: Any = ()
    ) -> Array:
        """Evaluate a method of `FittedModel` that has a value for each row of `data`."""
        measure = FittedQuantity(method, options, has_row_outputs=True)
        return to_jax_array(measure.evaluate(self._model, data, self._estimate, arrays))

    def _get_saved_total(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, or its saved value in a result pickled without the source of its rows."""
        totals = {} if self._saved_totals is None else self._saved_totals
        if key not in totals:
            totals[key] = compute()
        return totals[key]

    def _compute_factor(self, robust: bool) -> Array:
        """Return the F for which `F @ F.T` is the covariance of the params."""
        if robust:
            return self._evaluate(FittedModel.compute_sandwich_factor)
        return self._scale_by_dispersion(_get_covariance_factor(self._estimate), 2)

    def _compute_stderr(self, robust: bool) -> Array:
        estimate = self._estimate
        if robust:
            kinds = np.full(self._model.param_count, Direction.ESTIMATED, np.int8)
            return compute_stderr(self._compute_factor(robust), kinds, estimate.undetermined_mask)
        stderr = compute_stderr(estimate.basis, estimate.kinds, estimate.undetermined_mask)
        return self._scale_by_dispersion(stderr, 1)

    def _scale_by_dispersion(self, values: Array, core_ndim: int) -> Array:
        return values * jnp.sqrt(self.dispersion)[(..., *[None] * core_ndim)] if self._is_scaled else values

    def _compute_covariance(self, robust: bool) -> Array:
        factor = _mask_with_nan(self._estimate.undetermined_mask[..., None], self._compute_factor(robust))
        factor = factor[..., self._coef_indices.ravel(), :]
        return dot(factor, factor.mT)

    def _compute_pvalues(self) -> Array:
        return compute_two_sided_pvalues(
            self._params / self._compute_stderr(robust=False), self._dispersion_df
        )

    def _compute_critical_value(self, level: float) -> Array:
        require_level(level)
        return compute_critical_value(level, self._dispersion_df)


@cached_jit
def _mask_with_nan(mask: Array, values: Array) -> Array:
    return jnp.where(mask, jnp.nan, values)


@cached_jit
def _get_covariance_factor(estimate: GLMEstimate) -> Array:
    return estimate.covariance_factor


@cached_jit
def _compute_wald_statistics(contrasts: Array, values: Array, factor: Array, estimate: GLMEstimate) -> Array:
    def compute_statistic(contrasts: Array, values: Array, factor: Array, estimate: GLMEstimate) -> Array:
        loadings, differences = dot(contrasts, factor), dot(contrasts, estimate.params) - values
        whitened = dot(differences, compute_inverse_factor(dot(loadings, loadings.T)))
        return jnp.where(_is_testable(contrasts, estimate), jnp.sum(whitened**2), jnp.nan)

    arrays = Batched(contrasts, 2), Batched(values, 1), Batched(factor, 2)
    return vectorize(compute_statistic, *arrays, estimate)


def _is_testable(contrasts: Array, estimate: GLMEstimate) -> Array:
    """Return whether every combination of the rows of `contrasts` is estimable, with a positive variance.

    As in R, contrasts that leave out the dropped coefficients are tested in the model without those columns.
    """
    loadings, kinds, is_used = dot(contrasts, estimate.basis), estimate.kinds, jnp.any(contrasts != 0, axis=0)
    is_zeroed = estimate.undetermined_mask & ~estimate.offending_mask & ~estimate.dropped_mask
    is_estimable = jnp.all(is_identified(loadings, kinds, jnp.any(is_used & estimate.dropped_mask)))
    estimated = select_directions(loadings, kinds, Direction.ESTIMATED)
    constrained = select_directions(loadings, kinds, Direction.CONSTRAINED)
    constrained = dot(constrained.T, compute_inverse_factor(dot(estimated, estimated.T)))
    is_fixed = is_negligible(jnp.ones(1), constrained.ravel()) | jnp.isnan(constrained).any()
    return is_estimable & ~is_fixed & ~jnp.any(is_used & is_zeroed)
