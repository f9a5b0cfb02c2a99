"""The covariance of an estimate, with its derivatives, and its propagation to other quantities."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.autodiff import detach_unless
from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import get_namespace, is_traced
from expfam_jax.core.status import has_estimate
from expfam_jax.family import Family
from expfam_jax.inference.estimate import Estimate
from expfam_jax.solvers.diagnostics import diagnose_by_spectrum
from expfam_jax.solvers.implicit import attach_implicit_derivatives
from expfam_jax.solvers.penalties import Regularizer
from expfam_jax.solvers.preconditioning import Scaling
from expfam_jax.solvers.problem import MinimizationProblem

# A standard deviation may be rounding error if it is below this many times eps, relative to the greatest.
_NOISE_EPS_MULTIPLE = 64


def get_inverse_fisher(family: Family, estimate: Estimate) -> Array:
    """Return the stored inverse Fisher matrix of one fit, with its derivatives in eta and in `family`."""
    eta, inverse = (zero_if_failed(estimate, value) for value in (estimate.eta, estimate.inverse_fisher))
    solve = lambda _, inverse, args, rhs: dot(inverse, rhs)
    return attach_implicit_derivatives(
        inverse, _multiply_by_fisher, family, eta, estimate.extra_breakpoints, solve=solve
    )


def _multiply_by_fisher(inverse: Array, family: Family, eta: Array, extra_breakpoints: Array | None) -> Array:
    is_valid = jnp.any(inverse != 0)
    family, eta = detach_unless(is_valid, (family, eta))
    return dot(jnp.where(is_valid, family._compute_cumulant("fisher", eta, extra_breakpoints), 0), inverse)


def zero_if_failed(estimate: Estimate, value: Array) -> Array:
    """Return `value`, or zeros if the single fit `estimate` has failed."""
    return jnp.where(has_estimate(estimate.reason), value, 0)


def mask_covariance(covariance: Any, estimate: Estimate, n: Any = 1) -> Any:
    """Return `covariance / n`, with NaN for each entry that has no standard error."""
    xp, undetermined = get_namespace(covariance, estimate.reason, n), estimate.undetermined
    is_unknown = undetermined[..., None] | undetermined[..., None, :]
    is_unknown |= ~has_estimate(estimate.reason)[..., None, None]
    divisor = xp.where(is_unknown, 1, n)
    return xp.where(is_unknown, xp.nan, xp.where(is_unknown, 0, covariance) / divisor)


def invert_regularized(
    hessian: Array, regularizer: Regularizer | None, estimate: Estimate, gauge_count: int
) -> Array:
    """Return the pseudo-inverse of `hessian` plus the curvature of `regularizer`, for one fit.

    Only the zeros of a lasso are held fixed. Any other undetermined entry adds to the variances of the rest.
    """
    is_active = jnp.ones(len(hessian), bool)
    if regularizer is not None:
        hessian += jax.hessian(regularizer.compute_smooth_value)(estimate.eta, estimate.n)
        is_active = regularizer.get_active_mask(estimate.eta)
    diagonal = jnp.diagonal(hessian)
    noise = (_NOISE_EPS_MULTIPLE * get_precision().eps) ** 2 * jnp.max(diagonal)
    is_free = is_active & (diagonal > jnp.where(estimate.undetermined, noise, 0))
    scales = jnp.where(is_free, diagonal**-0.5, 0)
    correlation = hessian * scales * scales[:, None]
    # An eigendecomposition costs about ten times as much as a Cholesky factorization.
    inverse = jax.lax.cond(
        has_estimate(estimate.reason) & jnp.any(is_free & estimate.undetermined),
        lambda: _invert_by_spectrum(correlation),
        lambda: _invert_by_cholesky(correlation, is_free, gauge_count),
    )
    return inverse * scales * scales[:, None]


def _invert_by_spectrum(correlation: Array) -> Array:
    ones = jnp.ones_like(correlation[0])
    problem: Any = MinimizationProblem(None, Scaling(ones))
    return jnp.asarray(diagnose_by_spectrum(problem, ones, correlation, correlation).inverse)


def _invert_by_cholesky(correlation: Array, is_free: Array, gauge_count: int) -> Array:
    identity = jnp.eye(len(correlation), dtype=correlation.dtype)
    # With gauge directions, inverse @ correlation @ inverse approximates the pseudo-inverse. Without them,
    # damping would only hide a singular matrix.
    damping = jnp.where(is_free, get_precision().eps ** 0.6 if gauge_count else 0, 1)
    inverse = jax.scipy.linalg.cho_solve(
        jax.scipy.linalg.cho_factor(correlation + damping * identity), identity
    )
    return dot(inverse, dot(correlation, inverse)) if gauge_count else inverse


def require_level(level: float) -> None:
    """Raise `ValueError` unless the confidence `level` is strictly between 0 and 1."""
    if not is_traced(level) and not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level}.")


def propagate_covariance(jacobian: Array, covariance: Array) -> Array:
    """Return `jacobian @ covariance @ jacobian.T`, with NaN only where it depends on a NaN variance."""
    is_unknown = jnp.any((jacobian != 0) & jnp.isnan(jnp.diagonal(covariance)), axis=1)
    product = dot(dot(jacobian, jnp.nan_to_num(covariance)), jacobian.T)
    return jnp.where(is_unknown | is_unknown[:, None], jnp.nan, product)


def map_real_and_imaginary(function: Callable[[Array], Array], array: Array) -> Array:
    """Apply `function` to a real `array`, or separately to the real and imaginary parts of a complex one."""
    if jnp.iscomplexobj(array):
        return jax.lax.complex(function(array.real), function(array.imag))
    return function(array)
