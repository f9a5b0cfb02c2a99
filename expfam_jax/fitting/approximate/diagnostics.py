"""The diagnosis of a Monte Carlo estimate as regular, redundant or unbounded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.fitting.approximate.curvature import compute_statistics_covariance
from expfam_jax.fitting.approximate.steps import MCMCProblem, build_quadratic_model
from expfam_jax.fitting.convex import build_minimization
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.inference.estimate import Estimate
from expfam_jax.sampling.chains.densities import TargetDensity
from expfam_jax.sampling.chains.diagnostics import Measurement
from expfam_jax.solvers.diagnostics import Curvature, diagnose_by_spectrum

_CHECK_POINT_COUNT = 512


def build_empty_estimate(shared: MCMCProblem, reason: Any, steps: int) -> Estimate:
    """Return an estimate of NaN with the code `reason`, as NumPy arrays."""
    data, size = shared.data, shared.problem.family.size
    nans: Any = np.full(size, np.nan, get_precision().dtype)
    to_int32: Any = np.int32
    return Estimate(
        reason=to_int32(reason),
        row=to_int32(data.row),
        offending_mask=~np.isfinite(data.moments),
        eta=nans,
        inverse_fisher=None,
        undetermined=~np.isnan(nans),
        loglik=nans[0],
        n=data.n,
        rank=to_int32(size),
        steps=to_int32(steps),
        extra_breakpoints=None,
        history=None,
    )


@cached_jit
def diagnose_estimate(
    shared: MCMCProblem,
    density: TargetDensity,
    eta: Array,
    measurement: Measurement,
    draws: Array,
    recession: Any,
    key: Array,
) -> tuple[Array, Array, Array, Array]:
    """Return the reason code, the offending mask, the undetermined mask and the rank at `eta`.

    `recession` is a direction in which eta may be unbounded, or None.
    """
    minimization, integrand, moments = (
        build_quadratic_model(shared, eta, measurement, draws),
        shared.integrand,
        shared.data.moments,
    )
    starts = density.draw_overdispersed_states(key, _CHECK_POINT_COUNT)
    is_allowed = jnp.isfinite(density.compute_log_density(starts)).reshape(-1, *[1] * (draws.ndim - 1))
    check_points = jnp.concatenate(
        [
            jnp.where(is_allowed, density.encoding.decode_state(starts)[0], draws[0]),
            draws[-_CHECK_POINT_COUNT:],
        ]
    )
    is_active, gauge_count = minimization.get_active_mask(eta), getattr(integrand.structure, "gauge_count", 0)
    curvature = Curvature(jnp.minimum(jnp.sum(is_active), len(eta) - gauge_count), is_active & False)
    if shared.problem.regularizer is None and shared.is_dense:
        x = jnp.concatenate([check_points, draws])
        covariance = compute_statistics_covariance(integrand, x, jnp.ones(len(x), x.dtype), eta)
        minimization = build_minimization(minimization.objective, jnp.diagonal(covariance))
        curvature = diagnose_by_spectrum(minimization, eta, covariance, covariance, gauge_count)
    is_extreme = jnp.zeros(len(eta), bool)
    if shared.problem.regularizer is None and integrand.support.discrete:
        offsets = jax.vmap(integrand.statistics)(check_points) - moments
        is_extreme = _is_on_hull_boundary(offsets)
        if recession is not None:
            sizes = jnp.abs(recession) * jnp.sqrt(shared.variances)
            is_extreme |= _is_on_hull_boundary(dot(offsets, recession)[:, None], 1e-4) & (
                sizes > 0.1 * jnp.max(sizes)
            )
    offending_mask = jnp.where(jnp.any(is_extreme), is_extreme, curvature.offending_mask)
    is_unbounded = jnp.any(is_extreme) | curvature.is_unbounded
    reason = Diagnosis(is_unbounded=is_unbounded, is_rank_deficient=curvature.is_rank_deficient).classify()
    return reason, offending_mask, offending_mask | ~is_active, curvature.rank.astype(jnp.int32)


def _is_on_hull_boundary(offsets: Array, tolerance: float = 0.0) -> Array:
    """Return for each column whether the `offsets` from the target vary, but never in sign."""
    low, high = jnp.min(offsets, axis=0), jnp.max(offsets, axis=0)
    return (high > low) & (jnp.minimum(-low, high) <= (tolerance + 64 * get_precision().eps) * (high - low))
