"""Hyvärinen's score matching: a fit of the gradient of the log density, which needs no Z.

With q the density of the coordinates of `supports.displacement`, the loss is the mean over the observations
of `|grad log q|^2 / 2 + laplacian(log q)`. Integration by parts shows that its expectation is half the mean
squared error of `grad log q`, plus a constant. In those coordinates it has no boundary term.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.autodiff import attach_jvp, detach_unless
from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Batched, is_traced, static
from expfam_jax.core.status import Reason, Status, has_estimate, select_reason
from expfam_jax.data.arrays import Numbers
from expfam_jax.execution.batching import Stage, flatten_batch, restore_batch, run_stages, to_working_dtype
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.rows import WeightedRows
from expfam_jax.execution.vectorize import map_row_blocks
from expfam_jax.family import Family
from expfam_jax.fitting.approximate.curvature import compute_sandwich
from expfam_jax.fitting.approximate.partition import ApproximateEstimator
from expfam_jax.fitting.approximate.regularity import (
    check_normalizable,
    find_wraparound_discontinuities,
    require_smooth,
)
from expfam_jax.fitting.convex import build_convex_estimate, build_minimization, minimize_loss
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.summaries.base import FitData
from expfam_jax.fitting.summaries.data import Moments, Observations
from expfam_jax.fitting.summaries.means import compute_moments
from expfam_jax.inference.covariance import zero_if_failed
from expfam_jax.inference.estimate import Estimate
from expfam_jax.inference.result import FitResult
from expfam_jax.integration.integrand import Integrand
from expfam_jax.solvers.diagnostics import diagnose_by_spectrum
from expfam_jax.solvers.implicit import attach_implicit_derivatives
from expfam_jax.solvers.objective import Expansion
from expfam_jax.solvers.penalties import Regularizer, compute_ridge_curvature
from expfam_jax.supports.displacement import count_displacement_axes, displace_point

# The Hessian is a dense matrix, whose eigenvalues take about a minute at this size.
_MAX_SIZE = 4096
# The derivatives of one block of rows have about this many entries.
_BLOCK_SIZE = 2**20
# The number of points besides the observations at which a linear relation among the statistics must hold.
_PROBE_COUNT = 16
# A derivative is rounding error if it is below this many times eps, relative to the terms of its statistic.
_NOISE_EPS_MULTIPLE = 64


class _ScoreLoss(NamedTuple):
    """The loss, which is quadratic in eta. Index 0 of each array is for log h and the log Jacobian."""

    gram: Array
    """The mean inner products of the gradients."""
    laplacians: Array
    """The mean Laplacians."""

    def compute_value(self, eta: Array) -> Array:
        """Return the loss, minus its value at zero."""
        return dot(eta, dot(self.gram[1:, 1:], eta) / 2 + self.gram[0, 1:] + self.laplacians[1:])

    def compute_expansion(self, eta: Array) -> Expansion:
        """Return the loss, its gradient and its Hessian."""
        return Expansion(*jax.value_and_grad(self.compute_value)(eta), self.gram[1:, 1:])


def _differentiate_along(integrand: Integrand, x: Array, direction: Array) -> tuple[Array, Array]:
    """Return the first and the second derivative of log q's terms at one point `x`, along `direction`."""

    def evaluate(u: Array) -> Array:
        point, log_jacobian = displace_point(integrand.support, x, u)
        return integrand.evaluate(point[None])[:, 0].at[0].add(log_jacobian)

    compute_slopes = lambda u: jax.jvp(evaluate, (u,), (direction,))[1]
    return jax.jvp(compute_slopes, (jnp.zeros_like(direction),), (direction,))


def _compute_derivatives(integrand: Integrand, x: Array) -> tuple[Array, Array]:
    """Return the gradients at one point `x`, with a row for each coordinate, and the Laplacians."""
    axes = jnp.eye(count_displacement_axes(integrand.support), dtype=x.dtype)
    gradients, second_derivatives = jax.vmap(functools.partial(_differentiate_along, integrand, x))(axes)
    return gradients, jnp.sum(second_derivatives, axis=0)


def _clean_rows(integrand: Integrand, observations: Observations) -> tuple[Array, Array, Array]:
    """Return points with finite derivatives, their fractions of the weight, and which rows were replaced.

    A valid row of weight 0 is kept, since the derivative in its weight depends on it.
    """
    support, x, weights = integrand.support, observations.x, observations.weights
    detached_integrand, detached_x = lax.stop_gradient((integrand, x))
    direction = jnp.linspace(1, 2, count_displacement_axes(support), dtype=x.dtype)

    def is_finite(point: Array) -> Array:
        derivatives = _differentiate_along(detached_integrand, support.canonicalize(point), direction)
        return jnp.all(jnp.isfinite(jnp.stack(derivatives)))

    working_set_size = jax.eval_shape(integrand.statistics, x[0]).size
    is_valid = support.contains(x) & map_row_blocks(jax.vmap(is_finite), detached_x, working_set_size)
    x = jnp.where(is_valid.reshape(-1, *[1] * (x.ndim - 1)), x, detached_x[jnp.argmax(is_valid)])
    weights = jnp.where(is_valid, jnp.ones((), x.dtype) if weights is None else weights, 0)
    return support.canonicalize(x), weights / jnp.sum(weights), ~is_valid


def _build_loss(integrand: Integrand, x: Array, fractions: Array, size: int) -> _ScoreLoss:
    """Average the derivatives over the points `x`, in bounded memory."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def sum_tile(tile: WeightedRows) -> _ScoreLoss:
        gradients, laplacians = jax.vmap(functools.partial(_compute_derivatives, integrand))(tile.values)
        weighted = (tile.weights[:, None, None] * gradients).reshape(-1, size + 1)
        return _ScoreLoss(dot(weighted.T, gradients.reshape(-1, size + 1)), dot(tile.weights, laplacians))

    tile_length = math.ceil(_BLOCK_SIZE / (x[0].size * size))
    return WeightedRows(x, fractions).reduce_blocks(sum_tile, tile_length=tile_length)


def _probe_statistics(integrand: Integrand, observation: Array, variances: Array) -> tuple[Array, Array]:
    """Return the gradients of phi at points other than the data, and which statistics are constant.

    `variances` are the mean squared gradients at the data.
    """
    support, precision = integrand.support, get_precision()
    centers = jnp.stack([observation, support.any_point().astype(observation.dtype)] * (_PROBE_COUNT // 2))
    offsets = np.random.default_rng(0).normal(size=(_PROBE_COUNT, count_displacement_axes(support)))

    def probe_point(center: Array, u: Array) -> tuple[Array, Array, Array]:
        x = displace_point(support, center, u)[0]
        gradients = _compute_derivatives(integrand, x)[0][:, 1:]
        # The radial derivative shows the size of terms that cancel, as those of x @ x - 1 do on a sphere.
        values, radial_slopes = jax.jvp(integrand.statistics, (x,), (x,))
        changes = jnp.max(jnp.abs(gradients), axis=0) * jnp.maximum(1, jnp.max(jnp.abs(x)))
        return gradients, changes, jnp.abs(values) + jnp.abs(radial_slopes)

    gradients, changes, magnitudes = (
        jnp.nan_to_num(array, posinf=0, neginf=0)
        for array in jax.vmap(probe_point)(centers, precision.to_array(offsets))
    )
    noise = _NOISE_EPS_MULTIPLE * precision.eps * jnp.max(magnitudes, axis=0)
    is_constant = (jnp.max(changes, axis=0) <= noise) & (jnp.sqrt(variances) <= noise)
    return jnp.where(is_constant, 0, gradients), is_constant


def _build_probe_hessian(gradients: Array, scales: Array) -> Array:
    """Return the Gram matrix of `gradients`, with each probe's rescaled to norm 1 in units of `scales`."""
    norms = jnp.linalg.norm(gradients / scales, axis=(1, 2), keepdims=True)
    rows = (gradients / jnp.where(norms > 0, norms, 1)).reshape(-1, len(scales))
    return dot(rows.T, rows)


def _fit_element(problem: FitProblem, element: tuple[Observations, Moments, Any]) -> Estimate:
    (observations, data, init), integrand = element, problem.family._integrand
    x, fractions, is_invalid = _clean_rows(integrand, observations)
    data_error, row = observations.find_data_error(integrand.support, is_invalid)
    data_error = jnp.where(data_error == Reason.INVALID_STATISTIC, Reason.INVALID_DERIVATIVE, data_error)
    has_error = data.data_error != 0
    data = data._replace(
        data_error=jnp.where(has_error, data.data_error, data_error), row=jnp.where(has_error, data.row, row)
    )

    loss = _build_loss(integrand, x, fractions, problem.family.size)
    probes, is_constant = _probe_statistics(integrand, x[jnp.argmax(fractions)], jnp.diagonal(loss.gram)[1:])
    is_kept = jnp.append(True, ~is_constant)
    loss = _ScoreLoss(loss.gram * jnp.outer(is_kept, is_kept), loss.laplacians * is_kept)

    start = jnp.zeros_like(data.moments) if init is None else init
    variances = jnp.diagonal(loss.gram)[1:] + compute_ridge_curvature(problem.regularizer, start)
    minimization = build_minimization(loss, variances, problem.regularizer, data.n)
    # The loss has the units of 1 / x^2, so the tolerance is relative to its total decrease.
    loss_scale = minimization.build_model(start).decrement_squared + dot(start, dot(loss.gram[1:, 1:], start))
    tolerance = get_precision().eps ** 0.5 * loss_scale
    solution = minimize_loss(
        problem, minimization, start, data.data_error == 0, decrement_tolerance=tolerance
    )
    # One more step removes the bias of the solver's damping.
    eta, scales = minimization.to_original(solution.params), minimization.preconditioner.scales
    model = minimization.build_model(eta)
    eta += model.step

    # A null direction of the Hessian is a redundancy only if it is also one away from the observations.
    reference = model.hessian + _build_probe_hessian(probes, scales)
    curvature = diagnose_by_spectrum(minimization, eta, model.hessian, reference)
    has_wraparound_discontinuity = find_wraparound_discontinuities(integrand, x[0])
    failure = select_reason(
        (jnp.any(has_wraparound_discontinuity), Reason.NOT_PERIODIC),
        (curvature.is_unbounded, Reason.SCORE_UNDETERMINED),
        otherwise=0,
    )
    mask = jnp.where(
        failure == Reason.NOT_PERIODIC, has_wraparound_discontinuity[1:], curvature.offending_mask
    )
    return build_convex_estimate(
        problem,
        minimization,
        data,
        solution._replace(params=eta * scales),
        curvature._replace(offending_mask=mask),
        failure=failure,
        variants={Reason.UNVERIFIED: Reason.SCORE_UNDETERMINED},
    )


@cached_jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0))
def _attach_derivatives(problem: FitProblem, observations: Observations, estimate: Estimate) -> Estimate:
    """Give each estimate the derivatives that keep the gradient of its loss zero. A failed fit has none."""
    is_valid = has_estimate(estimate.reason)
    integrand, regularizer, observations = detach_unless(
        is_valid, (problem.family._integrand, problem.regularizer, to_working_dtype(observations))
    )
    loss = _build_loss(integrand, *_clean_rows(integrand, observations)[:2], problem.family.size)
    loss = jax.tree.map(functools.partial(zero_if_failed, estimate), loss)
    n = estimate.n if observations.weights is None else attach_jvp(estimate.n, jnp.sum, observations.weights)
    args = estimate, loss, regularizer, jnp.where(is_valid, n, 1)
    eta = attach_implicit_derivatives(
        zero_if_failed(estimate, estimate.eta), _compute_gradient, *args, solve=_solve_with_stored_inverse
    )
    return estimate._replace(
        eta=jnp.where(is_valid, eta, estimate.eta),
        n=n,
        inverse_fisher=jnp.where(is_valid, _get_inverse_hessian(eta, *args), estimate.inverse_fisher),
    )


def _compute_gradient(
    eta: Array, estimate: Estimate, loss: _ScoreLoss, regularizer: Regularizer | None, n: Array
) -> Array:
    """Return the regularized gradient, or zeros if the fit `estimate` has failed."""
    gradient = jax.grad(loss.compute_value)(eta)
    if regularizer is not None:
        gradient += jax.grad(regularizer.compute_value)(eta, n)
    return zero_if_failed(estimate, gradient)


def _get_inverse_hessian(eta: Array, estimate: Estimate, *args: Any) -> Array:
    """Return the stored pseudo-inverse with its derivatives. Its rows for the zeros of a lasso are zero."""
    multiply = lambda inverse, *args: dot(jax.jacfwd(_compute_gradient)(*args), inverse)
    solve = lambda _, inverse, args, rhs: dot(inverse, rhs)
    inverse = zero_if_failed(estimate, estimate.inverse_fisher)
    return attach_implicit_derivatives(inverse, multiply, eta, estimate, *args, solve=solve)


def _solve_with_stored_inverse(_: Any, eta: Array, args: Any, rhs: Array) -> Array:
    return dot(_get_inverse_hessian(eta, *args), rhs)


class ScoreMatchingState(NamedTuple):
    """The data that the result keeps, for its covariance and its likelihood."""

    data: Moments
    observations: Observations


class ScoreMatchingEstimator(ApproximateEstimator):
    """Computes the sandwich covariance. The estimate's `inverse_fisher` is the loss's inverse Hessian."""

    success_message: str = static(default="Converged, by score matching.", kw_only=True)

    def format_footer(self, estimate: Estimate) -> str:
        return f"n = {estimate.n:.10g}, steps = {estimate.steps}"

    def _compute_one_covariance(self, family: Family, estimate: Estimate) -> Array:
        x, fractions, _ = _clean_rows(self.integrand, to_working_dtype(estimate.state.observations))
        eta, inverse = (jnp.nan_to_num(array) for array in (estimate.eta, estimate.inverse_fisher))

        def compute_row_gradient(point: Array) -> Array:
            gradients, laplacians = _compute_derivatives(self.integrand, point)
            return (dot(dot(gradients, jnp.append(1, eta)), gradients) + laplacians)[1:]

        compute_gradients = lambda x: map_row_blocks(jax.vmap(compute_row_gradient), x, x[0].size * len(eta))
        return compute_sandwich(inverse, compute_gradients, x, fractions, estimate.n)


def fit_score_matching(
    problem: FitProblem, data: FitData, init: Numbers | None, key: Array | None
) -> FitResult:
    """Fit one data set or a batch. `key` is kept for a later estimate of log Z."""
    family = problem.family
    if not isinstance(data, Observations):
        raise ValueError(
            "method='score_matching' needs the observations themselves, but got moments or a summary, to "
            "which groups and chunks are reduced too. Pass an array, with weights for groups, or use "
            "method='mcmc'."
        )
    if family.size > _MAX_SIZE:
        raise ValueError(
            f"Score matching fits up to {_MAX_SIZE:,} statistics, but family.size is {family.size:,}."
        )
    require_smooth(family)
    elements, shape = flatten_batch((data, compute_moments(family, data), Batched(init, 1)))
    observations, moments, _ = elements
    estimate = run_stages((Stage(_fit_element, None, is_multithreaded=True),), problem, elements)
    status = check_normalizable(family, estimate.eta, observations)
    estimate = _reject_unnormalizable(estimate, status).trim_history()
    if is_traced((problem, elements)):
        estimate = _attach_derivatives(problem, observations, estimate)
    estimate = estimate._replace(state=ScoreMatchingState(moments, observations))
    estimator = ScoreMatchingEstimator(problem.regularizer, family._integrand, key)
    return FitResult(family, restore_batch(estimate, shape), estimator)


@cached_jit
@jax.vmap
def _reject_unnormalizable(estimate: Estimate, status: Array) -> Estimate:
    """Fail each estimate for which `status`, that of Z, is not OK."""
    reason = select_reason(
        (~has_estimate(estimate.reason) | (status == Status.OK), estimate.reason),
        (status == Status.DIVERGENT, Reason.IMPROPER_ESTIMATE),
        otherwise=Reason.UNVERIFIED,
    )
    return estimate._replace(reason=reason).set_values(
        eta=estimate.eta, inverse_fisher=estimate.inverse_fisher
    )
