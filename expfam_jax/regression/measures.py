"""The quantities that are computed from one fitted regression and its data when they are requested."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.autodiff import detach_unless
from expfam_jax.core.linalg import dot
from expfam_jax.core.status import has_estimate
from expfam_jax.execution.batching import to_working_dtype
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.regression import classical
from expfam_jax.regression.constraints import compute_feasible_predictors
from expfam_jax.regression.data import Data, sum_weighted
from expfam_jax.regression.directions import Direction, is_fixed_by_constraints, is_identified
from expfam_jax.regression.dispatch import run_on_rows
from expfam_jax.regression.estimate import GLMEstimate
from expfam_jax.regression.host_integration import attach_cumulants, can_integrate_on_host
from expfam_jax.regression.hypotheses import compute_two_sided_pvalues
from expfam_jax.regression.links import as_link
from expfam_jax.regression.model import Model
from expfam_jax.regression.sums import apply_weights
from expfam_jax.solvers.roots import find_increasing_root
from expfam_jax.special.elementary import elementwise_grad
from expfam_jax.special.gamma import digamma_excess


class TableValues(NamedTuple):
    """Every number of a printed table that is not a field of the estimate."""

    stderr: Any
    pvalues: Any
    n: Any
    deviance: Any
    dispersion: Any
    loglik: Any
    size_stderr: Any


def _sum_over_source(method: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a method that sums over one block of rows into one that sums over all the blocks."""
    sum_block = lambda model, estimate, args, data: method(FittedModel(model, data, estimate), *args)
    return functools.wraps(method)(
        lambda self, *args: self.data.reduce_blocks(sum_block, self.model, self.estimate, args)
    )


class FittedModel(NamedTuple):
    """One element of a batch of regressions, with cleaned data."""

    model: Model
    data: Data
    estimate: GLMEstimate

    @property
    def z(self) -> Array:
        """The linear predictors at the estimate."""
        return compute_feasible_predictors(self.model, self.estimate.params, self.data)

    def count_observations(self) -> Array:
        """Return n."""
        return self.data.n

    @_sum_over_source
    def compute_deviance(self) -> Array:
        """Return the unscaled deviance."""
        return sum_weighted(self.data.weights, self.model.response.compute_deviances(self.z, self.data))

    def compute_pooled_deviance(self) -> Array:
        """Return the null deviance of a classical model with an intercept and no offset."""
        response: Any = self.model.response
        return self._compute_deviance_at(response.compute_pooled_mean(self.data))

    @_sum_over_source
    def _compute_deviance_at(self, mean: Array) -> Array:
        response = self.model.response._replace(link=as_link("identity"))
        z = jnp.full((1, len(self.data.X)), mean)
        return sum_weighted(self.data.weights, response.compute_deviances(z, self.data))

    def compute_pearson_dispersion(self) -> Array:
        """Return Pearson's chi-squared over the residual degrees of freedom."""
        df_residual = self.data.n - self.estimate.rank
        return self._sum_pearson_squares() / jnp.where(df_residual > 0, df_residual, jnp.nan)

    @_sum_over_source
    def _sum_pearson_squares(self) -> Array:
        return sum_weighted(
            self.data.weights, self.model.response.compute_residuals(self.z, self.data)[1] ** 2
        )

    def _compute_loglik_dispersion(self) -> Array:
        """Return the dispersion at which the log likelihood is taken: as in R, the deviance over n.

        R's value is not a likelihood for a gamma with variance weights, so there this maximizes it.
        """
        deviance = self.compute_deviance()
        if not isinstance(self.model.response, classical.Gamma) or self.data.var_weights is None:
            return deviance / self.data.n

        def compute_residual(log_dispersion: Array, deviance: Array, fitted: FittedModel) -> Array:
            return jnp.log(fitted._compute_expected_deviance(jnp.exp(log_dispersion)) / deviance)

        return jnp.exp(
            find_increasing_root(compute_residual, jnp.log(deviance / self.data.n), deviance, self)
        )

    @_sum_over_source
    def _compute_expected_deviance(self, dispersion: Array) -> Array:
        weights = self.data.weights
        shapes = jnp.where(weights == 0, 1, self.data.var_weights) / dispersion
        return -2 * sum_weighted(weights, digamma_excess(shapes))

    def compute_loglik(self, dispersion: Any = None) -> Array:
        """Return the log likelihood, with every constant."""
        if not self.model.response.has_dispersion:
            return self._compute_loglik_at(1.0)
        dispersion = self._compute_loglik_dispersion() if dispersion is None else dispersion
        return jnp.where(dispersion == 0, jnp.inf, self._compute_loglik_at(dispersion))

    @_sum_over_source
    def _compute_loglik_at(self, dispersion: Any) -> Array:
        data, response = self.data, self.model.response
        if not response.has_dispersion:
            return sum_weighted(data.weights, response.compute_log_probs(self.z, data, 1))
        dispersions = dispersion / (
            1 if data.var_weights is None else jnp.where(data.weights == 0, 1, data.var_weights)
        )
        return sum_weighted(data.counts, response.compute_log_probs(self.z, data, dispersions))

    def compute_size_stderr(self) -> Array:
        """Return the standard error of a negative binomial's size, with the means held fixed as in MASS."""
        compute_loglik = lambda size: self._replace(data=self.data._replace(size=size)).compute_loglik()
        information = -elementwise_grad(elementwise_grad(compute_loglik))(self.data.size)
        return jnp.where(self.data.size < jnp.inf, information**-0.5, jnp.nan)

    def compute_summary(self, estimates_dispersion: bool, known_dispersion: Any) -> TableValues:
        """Return the numbers of a printed table, so that one program computes them all."""
        estimate, n = self.estimate, self.data.n
        dispersion = 1.0 if known_dispersion is None else known_dispersion
        dispersion = self.compute_pearson_dispersion() if estimates_dispersion else dispersion
        is_quasi = (
            estimates_dispersion or known_dispersion is not None
        ) and not self.model.response.has_dispersion
        df_residual = n - estimate.rank if estimates_dispersion else None
        with jax.disable_jit(False):  # jit is off for streamed rows.
            stderr = (
                compute_stderr(estimate.basis, estimate.kinds, estimate.undetermined_mask) * dispersion**0.5
            )
            pvalues = compute_two_sided_pvalues(estimate.params / stderr, df_residual)
        loglik = jnp.nan if is_quasi else self.compute_loglik(known_dispersion)
        size_stderr = self.compute_size_stderr() if self.model.estimates_size else jnp.nan
        return TableValues(stderr, pvalues, n, self.compute_deviance(), dispersion, loglik, size_stderr)

    def compute_sandwich_factor(self) -> Array:
        """Return a factor of the covariance HC0, whose outer matrices invert the expected information."""
        eigenvalues, eigenvectors = jnp.linalg.eigh(self._sum_score_products())
        return dot(self.estimate.covariance_factor, eigenvectors * jnp.sqrt(jnp.maximum(eigenvalues, 0)))

    @_sum_over_source
    def _sum_score_products(self) -> Array:
        """Sum the outer products of each observation's whitened score."""
        model, data = self.model, self.data
        gradients = apply_weights(model.response.compute_derivatives(self.z, data), data).gradient
        gradients /= jnp.sqrt(jnp.where(data.counts > 0, data.counts, 1))
        if model.response.has_bounds:  # A row that is exactly on a bound has no score.
            is_on_bound = jnp.isin(self.z, jnp.stack(model.response.compute_bounds(data)))
            gradients = jnp.where(is_on_bound, 0, gradients)
        compute_score = lambda row, gradient: model.select_params(jnp.outer(row, gradient).ravel())
        scores = jax.vmap(compute_score)(model.prepend_constant(data.X), gradients.T)
        whitened = dot(scores, self.estimate.covariance_factor)
        return dot(whitened.T, whitened)

    @_sum_over_source
    def compute_null_gradient(self, null_params: Array) -> Array:
        """Return the gradient of the total loss in each coefficient of X, at the fit without X."""
        model, data = self.model, self.data
        z = model._replace(column_count=0).compute_predictors(null_params, data._replace(X=data.X[:, :0]))
        gradients = apply_weights(model.response.compute_derivatives(z, data), data).gradient
        return dot(gradients[np.array(model.response.varying_indices)], data.X)

    def compute_residuals(self, kind: str) -> Array:
        """Return the residuals of this `kind`, with NaN for a row of weight 0."""
        data, response, z = self.data, self.model.response, self.z
        residuals, pearson = response.compute_residuals(z, data)
        to_column = lambda vector: vector.reshape(-1, *[1] * (pearson.ndim - 1))
        weights = 1 if data.var_weights is None else to_column(jnp.sqrt(data.var_weights))
        if kind == "pearson":
            residuals = pearson * weights
        elif kind == "deviance":
            residuals = jnp.sign(residuals) * jnp.sqrt(response.compute_deviances(z, data)) * weights
        return jnp.where(to_column(data.counts) == 0, jnp.nan, residuals)

    def compute_row_predictors(self) -> Array:
        """Return z, with the rows on the first axis."""
        return self.z.T

    def compute_means(self) -> Array:
        """Return each row's prediction."""
        return self.model.response.compute_means(self.z, self.data)

    def compute_intervals(self, covariance_factor: Array, critical_value: Array) -> Array:
        """Return a Wald interval for each prediction, with its ends on the last axis."""
        model, data, estimate = self
        if model.response.predictor_count == 1:
            half_width = critical_value * self._compute_predictor_stderr(covariance_factor)
            means = [model.response.compute_means(self.z + sign * half_width, data) for sign in (-1, 1)]
            ends = jnp.stack(means, axis=-1)
            return jnp.where(ends[..., :1] > ends[..., 1:], ends[..., ::-1], ends)
        compute_means = lambda params: model.response.compute_means(
            model.compute_predictors(params, data), data
        )
        mean, differentiate = jax.linearize(compute_means, estimate.params)
        loadings = jax.vmap(differentiate, out_axes=-1)(estimate.basis.T)
        # A mean that has reached its limit moves in no direction, although its coefficients diverge.
        is_saturated = jnp.all(loadings == 0, axis=-1) & jnp.any(estimate.kinds == Direction.SINGULAR)
        stderr = jnp.linalg.norm(jax.vmap(differentiate)(covariance_factor.T), axis=0)
        has_stderr = is_identified(loadings, estimate.kinds) & ~is_saturated
        half_width = critical_value * jnp.where(has_stderr, stderr, jnp.nan)
        ends = jnp.stack([mean - half_width, mean + half_width], axis=-1)
        return jnp.clip(ends, 0, 1) if hasattr(model.response.family, "categories") else ends

    def _compute_predictor_stderr(self, covariance_factor: Array) -> Array:
        """Return the standard error of each row's one z, or NaN if z is not estimable or is on a bound."""
        columns, kinds = self.model.prepend_constant(self.data.X), self.estimate.kinds
        loadings = dot(columns, self.estimate.basis)
        has_stderr = is_identified(loadings, kinds) & ~is_fixed_by_constraints(loadings, kinds)
        return jnp.where(has_stderr, jnp.linalg.norm(dot(columns, covariance_factor), axis=1), jnp.nan)


@cached_jit
def compute_stderr(basis: Array, kinds: Array, undetermined_mask: Array) -> Array:
    """Return the norm of each row of the estimated columns of `basis`, or NaN where that is undetermined."""
    is_used = (kinds[..., None, :] == Direction.ESTIMATED) & ~jnp.isnan(basis)
    variances = jnp.sum(jnp.where(is_used, basis, 0) ** 2, axis=-1)
    is_unknown = undetermined_mask | jnp.isnan(basis[..., 0])
    return jnp.where(is_unknown, jnp.nan, jnp.sqrt(jnp.where(is_unknown, 1, variances)))


# The methods that need cumulants at the estimate alone, and whether they may need the deviance.
_NEEDS_DEVIANCE: dict[Any, bool] = {
    FittedModel.compute_deviance: True,
    FittedModel.compute_summary: True,
    FittedModel.compute_residuals: True,
    FittedModel.compute_loglik: False,
    FittedModel.compute_pearson_dispersion: False,
    FittedModel.compute_sandwich_factor: False,
}


@dataclasses.dataclass(frozen=True)
class FittedQuantity:
    """A method of `FittedModel` as a function of a batch. Equal instances share their compiled code."""

    method: Callable[..., Any]
    options: tuple[Any, ...] = ()
    """The static arguments of `method`, which come before its arrays."""
    has_row_outputs: bool = False
    """True if the outputs have the rows on their first axis."""

    def evaluate(self, model: Model, data: Data, estimate: GLMEstimate, arrays: Any = ()) -> Any:
        """Return the method's value for each element of the batch, or NaN where the fit failed."""
        can_use_host = self.method in _NEEDS_DEVIANCE and can_integrate_on_host(model, data, estimate)
        if can_use_host and has_estimate(np.asarray(estimate.reason)):
            data = attach_cumulants(model, estimate.params, data, _NEEDS_DEVIANCE[self.method])
        return run_on_rows(self, data, (model, estimate, arrays), self.has_row_outputs)

    @cached_jit(static_argnums=0)
    def __call__(self, data: Data, model: Model, estimate: GLMEstimate, arrays: Any) -> Any:
        return vectorize(self._evaluate_element, data.map_rows(to_working_dtype), model, estimate, arrays)

    def _evaluate_element(self, data: Data, model: Model, estimate: GLMEstimate, arrays: Any) -> Any:
        exists = has_estimate(estimate.reason)
        model, data, estimate, arrays = detach_unless(exists, (model, data, estimate, arrays))
        data = data._replace(size=estimate.size)
        fitted = FittedModel(model, data if data.y is None else model.clean_data(data), estimate)
        values = self.method(fitted, *self.options, *arrays)
        return jax.tree.map(lambda leaf: jnp.where(exists, leaf, jnp.nan), values)
