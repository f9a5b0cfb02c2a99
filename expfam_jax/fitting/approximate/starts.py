"""The start points of Monte Carlo maximum likelihood."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.status import Status
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.fitting.approximate.pseudolikelihood import fit_pseudolikelihood
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.summaries.data import Observations
from expfam_jax.sampling.chains.densities import ReferenceDensity, TargetDensity
from expfam_jax.solvers import ElasticNet
from expfam_jax.solvers.penalties import Regularizer

_MAX_STEPS = 60


def compute_pseudolikelihood_start(problem: FitProblem, observations: Observations) -> tuple[Any, Any]:
    """Return an initial eta; and, if the pseudolikelihood has no maximum, its direction of recession."""
    problem = FitProblem(problem.family, max_steps=_MAX_STEPS, regularizer=problem.regularizer)
    estimate = fit_pseudolikelihood(problem, observations, None, None)._estimate
    if estimate.is_attained:
        return estimate.eta, None
    ridge = Regularizer(None, ElasticNet(1 / estimate.n, 0.0))
    penalized = fit_pseudolikelihood(problem._replace(regularizer=ridge), observations, None, None)._estimate
    return np.nan_to_num(penalized.eta), estimate.state.step if estimate.status == Status.BOUNDARY else None


@cached_jit
def compute_gaussian_start(density: TargetDensity, x: Array | None, key: Array) -> Array:
    """Return the eta closest to a Gaussian in the coordinates of `x`, with slightly lighter tails."""
    density = (
        density
        if x is None
        else density._replace(
            reference=ReferenceDensity.from_draws(density.encoding.encode_points(x).coordinates)
        )
    )
    state = density.draw_reference_states(key, 1024 + 16 * len(density.eta))
    z = dot(density.reference.whitening, state.coordinates - density.reference.center[:, None])
    points, log_jacobian = density.encoding.decode_state(state)
    values = density.integrand.evaluate(points)
    is_finite = jnp.all(jnp.isfinite(values), axis=0) & jnp.isfinite(log_jacobian)
    exponent = -jnp.sum(0.35 * z**2 + z**4 / 50, axis=0) - log_jacobian - values[0]
    matrix = jnp.vstack([exponent, values[1:]])
    matrix = jnp.where(
        is_finite, matrix - jnp.nanmedian(jnp.where(is_finite, matrix, jnp.nan), axis=1, keepdims=True), 0
    )
    # A few points where a statistic is huge, as exp(u) can be, must not dominate the least-squares fit.
    quartiles = jnp.quantile(jnp.abs(matrix), 0.75, axis=1, keepdims=True)
    weights = is_finite / (1 + jnp.mean(jnp.where(quartiles > 0, matrix / quartiles, 0) ** 2, axis=0))
    matrix = jnp.sqrt(weights) * (matrix - dot(matrix, weights / jnp.sum(weights))[:, None])
    scales = jnp.linalg.norm(matrix[1:], axis=1) + get_precision().tiny
    return jnp.linalg.lstsq(matrix[1:].T / scales, matrix[0])[0] / scales
