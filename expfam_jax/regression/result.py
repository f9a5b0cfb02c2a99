"""The result of a regression."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import expfam_jax.named as named
from expfam_jax.core.pytree import Batched
from expfam_jax.core.status import has_estimate
from expfam_jax.data import frames
from expfam_jax.data.alignment import require_same_index
from expfam_jax.data.formatting import DataFrameMixin, Table
from expfam_jax.data.types import DataLike
from expfam_jax.execution.batching import to_jax_array
from expfam_jax.execution.devices import gather_to_host
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Distribution
from expfam_jax.inference.criteria import CriteriaMixin
from expfam_jax.inference.errors import StatusMixin
from expfam_jax.inference.messages import append_search_note
from expfam_jax.inference.result import BatchSelection
from expfam_jax.regression import classical, report
from expfam_jax.regression.coefficients import CoefficientResult
from expfam_jax.regression.data import Data
from expfam_jax.regression.estimate import GLMEstimate
from expfam_jax.regression.measures import FittedModel, FittedQuantity, TableValues
from expfam_jax.regression.padding import pad_columns, pad_rows, resize_estimate
from expfam_jax.regression.reading import read_design, read_offset, read_row_argument, store_data
from expfam_jax.regression.response import Response
from expfam_jax.regression.stages import fit_model


class GLMResult(DataFrameMixin, CoefficientResult, StatusMixin, CriteriaMixin):
    """One regression, or a batch of them. `print` shows a table, and `results[i]` is one element of a batch.

    Each array starts with the axes of the batch. Numbers that the status does not vouch for are NaN.

    Examples:
        >>> result = ef.glm(ef.named.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7])
        >>> print(f"{result.params['x0']:.4f} +- {result.stderr[1]:.4f}")
        1.0986 +- 0.5774
    """

    @property
    def message(self) -> str:
        """The reason for the status, and the remedy. A batch gives counts and its first few failures."""
        return append_search_note(report.format_message(self), self.family)

    @property
    def deviance(self) -> Array:
        """The unscaled deviance, which is -2 `loglik` for a family with several natural parameters."""
        return self._evaluate(FittedModel.compute_deviance)

    @property
    def null(self) -> Self:
        """The fit without X, which keeps the intercept and the offset."""
        return self._get_null(self._model.estimates_size)

    @property
    def null_deviance(self) -> Array:
        """The deviance of the fit without X. For a negative binomial, it is taken at this fit's size."""
        is_classical = isinstance(self._model.response, classical.Classical)
        if is_classical and self._model.has_intercept and self._data.offset is None:
            return self._evaluate(FittedModel.compute_pooled_deviance)
        return self._get_null(estimates_size=False).deviance + 0 * self._estimate.params[..., 0]

    @property
    def loglik(self) -> Array:
        """The log likelihood with every constant, as in R. It is NaN for a quasi model."""
        if self._is_quasi:
            return jnp.full(self._estimate.reason.shape, jnp.nan)
        return self._evaluate(FittedModel.compute_loglik, (Batched(self._known_dispersion, 0),))

    @property
    def size(self) -> Array | None:
        """The size of a negative binomial, or None for another family."""
        return to_jax_array(self._estimate.size)

    @property
    def size_stderr(self) -> Array | None:
        """The standard error of `size`, or None if that was not estimated."""
        return self._evaluate(FittedModel.compute_size_stderr) if self._model.estimates_size else None

    @property
    def strength(self) -> Array | None:
        """The strength of the penalty for each fit of `glm_path`, or None for another result."""
        return self._estimate.strength

    def residuals(self, kind: str = "deviance") -> Array:
        """Compute the unscaled residuals. For a model in natural parameters, they are those of phi(y).

        Args:
            kind: "response" for `y - mean`, "pearson" for that over the standard deviation at unit
                dispersion, or "deviance" for the signed square root of each row's deviance.

        Returns:
            An array of shape `(*batch, n)`, with a further axis if there are several statistics. It is NaN
            for a row of weight 0.

        Raises:
            ValueError: if `kind` is unknown, or is "deviance" for a family with several statistics.

        Examples:
            >>> result = ef.glm(ef.named.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7])
            >>> print(result.residuals("response").round(6))
            [-1.  1. -1.  1.]
        """
        kinds = ["deviance"] * (self._model.response.predictor_count == 1) + ["pearson", "response"]
        if kind not in kinds:
            raise ValueError(f"kind must be one of {kinds}, but is {kind!r}.")
        return self._evaluate_rows(FittedModel.compute_residuals, self._data, kind)

    def predict(self, X: DataLike | None = None, *, offset: DataLike | None = None) -> Array:
        """Compute the mean of each row. It is a probability for a binomial, and for each category.

        Args:
            X: new rows, of shape `(*batch, n, p)`; by default, the fitted rows.
            offset: the offset of those rows, which is required if the fit had one.

        Returns:
            The means, of shape `(*batch, n, *event)`, or `(*batch, n, categories)` for a categorical family.

        Raises:
            ValueError: if `X` does not have the fitted columns, or if a required `offset` is missing.

        Examples:
            >>> result = ef.glm(ef.named.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7])
            >>> print(result.predict([0, 2]).round(6))
            [ 2. 18.]
        """
        return self._evaluate_rows(FittedModel.compute_means, self._read_prediction_rows(X, offset))

    def predict_interval(
        self,
        X: DataLike | None = None,
        *,
        offset: DataLike | None = None,
        level: float = 0.95,
        robust: bool = False,
    ) -> Array:
        """Compute Wald intervals for `predict`: in the linear predictor if there is one, or else in the mean.

        Args:
            X, offset: as in `predict`.
            level: the coverage probability.
            robust: whether to use `robust_cov`.

        Returns:
            The lower and upper ends along a last axis. They are NaN for a mean that is not estimable.

        Raises:
            ValueError: as `predict` does, or if `level` is not between 0 and 1.

        Examples:
            >>> result = ef.glm(ef.named.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7])
            >>> print(result.predict_interval([0]).round(3))  # 2 exp(+-1.96 / 2)
            [[0.751 5.329]]
        """
        arrays = Batched(self._compute_factor(robust), 2), Batched(self._compute_critical_value(level), 0)
        return self._evaluate_rows(
            FittedModel.compute_intervals, self._read_prediction_rows(X, offset), arrays=arrays
        )

    def distribution(
        self,
        X: DataLike | None = None,
        *,
        offset: DataLike | None = None,
        trials: int | None = None,
        var_weights: DataLike | None = None,
    ) -> Distribution:
        """Build the distribution of a new response at each row, at the estimated coefficients.

        Args:
            X, offset: as in `predict`.
            trials: for a binomial, one number of trials for all the rows. It is required if the fit had any.
            var_weights: the divisor of each row's variance, of shape `(*batch, n)`.

        Returns:
            A distribution of batch shape `(*batch, n)`.

        Raises:
            ValueError: as `predict` does; for a quasi model; or if `trials` does not suit the family.

        Examples:
            >>> result = ef.glm(ef.named.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7])
            >>> print(result.distribution([0, 1]).params["rate"].round(6))
            [2. 6.]
        """
        self._require_aligned_rows(X, offset=offset, var_weights=var_weights)
        response, data = self._model.response, self._read_prediction_rows(X, offset)
        if self._is_quasi:
            raise ValueError("A quasi model gives a mean and a variance, but no distribution.")
        if trials is not None or self._data.trials is not None:
            if trials is None or not isinstance(response, classical.Binomial):
                raise ValueError(
                    f"trials must be one integer exactly when the response is binomial, but is {trials} "
                    f"for {self.family!r}."
                )
            response = response._replace(family=named.Binomial(trials))
        z = self._evaluate_rows(FittedModel.compute_row_predictors, data)
        weights = read_row_argument(var_weights, "var_weights", z.shape[-2])
        dispersion = self.dispersion[..., None] / (1 if weights is None else weights)
        size = None if self._estimate.size is None else self._estimate.size[..., None]
        data = Data(None, None, size=size, pooled_eta=data.pooled_eta)
        return _build_distribution(response, jnp.moveaxis(z, -1, 0), data, dispersion)

    def __getitem__(self, index: Any) -> Self:
        selection = BatchSelection.from_index(self._estimate.reason.shape, index)
        return self._replace(
            _data=selection.select_broadcast(self._data), _estimate=selection.select(self._estimate)
        )

    def __getstate__(self) -> Any:
        """If a pickle cannot hold the source of streamed rows, save every total over those rows in it."""
        reader = getattr(self._data.source, "reader", None)
        if reader is None or reader.is_picklable():
            return super().__getstate__()
        saved = self._replace(_saved_totals={})
        names = ["n", "deviance", "loglik", "dispersion", "robust_stderr", "size_stderr", "null_deviance"]
        names += ["null"] * bool(self._model.column_count) + ["_summary"] * (not self._estimate.reason.shape)
        for name in names:
            getattr(saved, name)
        return super(GLMResult, saved).__getstate__()

    def _build_table(self) -> Table:
        return report.build_table(self)

    def _build_columns(self) -> dict[str, Any]:
        return report.build_frame_columns(self)

    @property
    def _is_quasi(self) -> bool:
        return self._is_scaled and not self._model.response.has_dispersion

    @property
    def _parameter_count(self) -> Array:
        return self.rank + self._has_nuisance_parameter

    @property
    def _has_nuisance_parameter(self) -> bool:
        """True if a dispersion or a size is estimated."""
        return self._model.estimates_size or self._estimates_dispersion

    @property
    def _summary(self) -> TableValues:
        """The numbers of the table of one regression, on the host."""
        return self._get_saved_total("summary", self._compute_summary)

    def _compute_summary(self) -> TableValues:
        size, estimate = self._model.param_count, gather_to_host(self._estimate)
        if not has_estimate(np.asarray(estimate.reason)):
            return TableValues(np.full(size, np.nan), np.full(size, np.nan), *[np.nan] * 5)
        model, data = pad_columns(
            self._model._replace(penalty=None), pad_rows(self._data._replace(init=None))
        )
        estimate = resize_estimate(estimate._replace(strength=None), model.param_count)
        measure = FittedQuantity(FittedModel.compute_summary, (self._estimates_dispersion,))
        summary = jax.device_get(measure.evaluate(model, data, estimate, (self._known_dispersion,)))
        return summary._replace(stderr=summary.stderr[:size], pvalues=summary.pvalues[:size])

    def _get_null(self, estimates_size: bool) -> Self:
        if not self._model.column_count and estimates_size == self._model.estimates_size:
            return self
        key = f"null, estimates_size={estimates_size}"
        return self._get_saved_total(key, lambda: self._fit_null(estimates_size))

    def _fit_null(self, estimates_size: bool) -> Self:
        model = self._model._replace(column_count=0, penalty=None, estimates_size=estimates_size)
        size = self._data.size if estimates_size else self._estimate.size
        data = self._data._replace(X=jnp.zeros((*self._data.X.shape[:-1], 0)), size=size, init=None)
        if model.param_count:
            estimate = fit_model(model, data)
        else:
            reason = jnp.where(has_estimate(self._estimate.reason), 0, self._estimate.reason)
            estimate = GLMEstimate.from_zeros(0, self._estimate.size, reason.shape)
            estimate = estimate._replace(reason=reason, row=self._estimate.row)
        return self._replace(_model=model, _data=data, _estimate=estimate, _column_names=())

    def _require_aligned_rows(self, X: Any, **arguments: Any) -> None:
        """Raise ValueError if a pandas index may pair `arguments` with other rows than their positions do."""
        require_same_index(X=X, **arguments)
        for name, value in arguments.items():
            index = frames.get_index(value)
            if X is not None or index is None:
                continue
            if not self._has_generated_names or index.tolist() != list(range(len(index))):
                raise ValueError(
                    f"{name} has a pandas index, but a result does not keep the index of the fitted rows. "
                    f"Pass X too, or pass {name}.to_numpy() to pair the rows by position."
                )

    def _read_prediction_rows(self, X: Any, offset: Any) -> Data:
        """Return the data of the rows at which to predict."""
        self._require_aligned_rows(X, offset=offset)
        data, names = self._data, self._column_names
        if X is None and offset is None:
            return Data(data.X, None, offset=data.offset, pooled_eta=data.pooled_eta, source=data.source)
        if offset is None and data.offset is not None:
            raise ValueError("The fit had an offset, so new rows need theirs. Pass offset=0 for none.")
        given_names = tuple(map(str, frames.get_column_names(X) or names))
        if given_names != names and not self._has_generated_names:
            raise ValueError(f"The fit had the columns {list(names)}, but X has {list(given_names)}.")
        if X is None and data.source is not None:
            raise ValueError(
                "The fitted rows are read in blocks, with their own offset. For another offset, pass X too."
            )
        X = data.X if X is None else read_design(X, self._model.column_count)
        offset = read_offset(offset, X.shape[-2], len(self._model.response.varying_indices))
        return store_data(Data(X, None, offset=offset, pooled_eta=data.pooled_eta))


@cached_jit
def _build_distribution(response: Response, z: Array, data: Data, dispersion: Array) -> Distribution:
    return response.build_distribution(z, data, dispersion)
