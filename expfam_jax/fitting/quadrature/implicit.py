"""The derivatives of one fit, from the condition grad A(eta) = moments. A failed fit has none."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.autodiff import attach_jvp, detach_unless
from expfam_jax.core.linalg import dot
from expfam_jax.core.status import has_estimate
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Family
from expfam_jax.fitting.summaries.quadrature import IntegrationData
from expfam_jax.inference.covariance import get_inverse_fisher, zero_if_failed
from expfam_jax.inference.estimate import Estimate
from expfam_jax.solvers.implicit import attach_implicit_derivatives


@cached_jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0))
def attach_derivatives(family: Family, data: IntegrationData, estimate: Estimate) -> Estimate:
    """Return a flat batch of estimates, with derivatives in the family and the data."""
    values = estimate.eta, estimate.loglik, estimate.n
    eta, loglik, n = attach_jvp(values, _recompute_estimate, family, data, estimate)
    return estimate._replace(eta=eta, loglik=loglik, n=n)


def _recompute_estimate(
    family: Family, data: IntegrationData, estimate: Estimate
) -> tuple[Array, Array, Array]:
    """Return eta, the log likelihood and n, as differentiable functions of `family` and `data`."""
    is_valid = has_estimate(estimate.reason)
    # Evaluating phi again in the backward pass is faster than storing it for every observation.
    total_weight, means = jax.checkpoint(
        lambda family, data: data.compute_means(family._integrand, is_valid), prevent_cse=False
    )(family, data)
    n, loglik = (
        jnp.where(is_valid & jnp.isfinite(value), value, 0) for value in (estimate.n, estimate.loglik)
    )
    root = zero_if_failed(estimate, estimate.eta), loglik / jnp.where(n > 0, n, 1)
    eta, mean_loglik = attach_implicit_derivatives(
        root, _compute_residual, family, estimate, means, solve=_solve_with_stored_inverse
    )
    n = attach_jvp(n, jnp.positive, total_weight)
    return eta, n * mean_loglik, n


def _compute_residual(root: Any, family: Family, estimate: Estimate, means: Array) -> tuple[Array, Array]:
    """Return the residuals of eta and of the mean log likelihood, given the `means` of log h and phi."""
    eta, mean_loglik = root
    # The values are placeholders, so that nothing is integrated unless `family` is perturbed.
    cumulants = attach_jvp(jnp.zeros_like(means), _compute_cumulants, family, estimate._replace(eta=eta))
    difference = cumulants - means
    return difference[1:], mean_loglik + difference[0] - dot(eta, means[1:])


def _compute_cumulants(family: Family, estimate: Estimate) -> Array:
    """Return A(eta), followed by its gradient."""
    family, names = detach_unless(has_estimate(estimate.reason), family), ("log_partition", "moments")
    cumulants = family._compute_cumulants(names, estimate.eta, estimate.extra_breakpoints)
    return zero_if_failed(estimate, jnp.append(*cumulants))


def _solve_with_stored_inverse(_: Any, root: Any, args: Any, rhs: Any) -> tuple[Array, Array]:
    """Solve with the Jacobian, which is block diagonal because the likelihood is stationary in eta."""
    family, estimate, _ = args
    return dot(get_inverse_fisher(family, estimate._replace(eta=root[0])), rhs[0]), rhs[1]
