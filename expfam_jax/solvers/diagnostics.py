"""Whether a minimization has ended at a unique minimum, at a redundant one, or on the way to infinity."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.solvers.penalties import restrict_matrix
from expfam_jax.solvers.problem import MinimizationProblem, QuadraticModel

# A converged step leaves a squared decrement below this fraction of the tolerance, unless it is diverging.
_MAX_DECREMENT_RATIO = 1e-3
# A parameter diverges if its step exceeds this fraction of the longest.
_MIN_DIVERGING_FRACTION = 0.3
# The fast diagnosis verifies a Hessian whose eigenvalues exceed the singular threshold by about this factor.
_REGULAR_MARGIN = 1e3
# A parameter is reported if its squared loading exceeds this fraction of the greatest. The second applies if
# the family has redundancies by design, which give every parameter some loading.
_MIN_LOADING, _MIN_LOADING_WITH_GAUGE = 1e-4, 1e-1


class Curvature(NamedTuple):
    """The diagnosis that follows from the Hessian at the last point."""

    rank: Array
    offending_mask: Array
    """Which parameters are unbounded or, if none is, redundant."""
    inverse: Array | None = None
    """The pseudo-inverse of the Hessian."""
    is_unbounded: Any = False
    is_rank_deficient: Any = False
    is_verified: Any = True
    """False if a more robust diagnosis is needed."""


def get_decrement_tolerance() -> float:
    """Return the squared Newton decrement at which a step is the last."""
    return get_precision().step_tolerance ** 2


def _get_singular_threshold() -> float:
    """Return the least nonzero standardized eigenvalue. One on the way to infinity ends far below it."""
    return get_precision().eps ** 0.6


def diagnose_by_step(
    problem: MinimizationProblem, point: Array, model: QuadraticModel, gauge_count: int = 0
) -> Curvature:
    """Diagnose without a matrix. At a minimum the next decrement is 0; towards infinity, 1/e of the last."""
    lengths = jnp.abs(model.step * problem.preconditioner.scales)
    is_unbounded = model.decrement_squared > _MAX_DECREMENT_RATIO * get_decrement_tolerance()
    is_unbounded &= jnp.max(lengths) > get_precision().step_tolerance ** 0.4
    rank = jnp.minimum(jnp.sum(problem.get_active_mask(point)), len(point) - gauge_count)
    is_diverging = is_unbounded & (lengths > _MIN_DIVERGING_FRACTION * jnp.max(lengths))
    return Curvature(rank, is_diverging, is_unbounded=is_unbounded)


def diagnose_by_inverse(problem: MinimizationProblem, hessian: Array) -> Curvature:
    """Diagnose quickly, and verify only a well-conditioned `hessian`."""
    size, factor = len(hessian), jax.lax.linalg.cholesky(hessian, symmetrize_input=False)
    inverse_factor = jax.scipy.linalg.solve_triangular(factor, jnp.eye(size, dtype=factor.dtype), lower=True)
    inverse = dot(inverse_factor.T, inverse_factor)
    max_variance = jnp.max(jnp.diagonal(inverse) * problem.preconditioner.scales**2)
    is_regular = max_variance * _get_singular_threshold() < 1 / _REGULAR_MARGIN
    return Curvature(jnp.array(size), jnp.zeros(size, bool), inverse, is_verified=is_regular)


def diagnose_by_spectrum(
    problem: MinimizationProblem, point: Array, hessian: Array, reference: Array, gauge_count: int = 0
) -> Curvature:
    """Diagnose by eigenvalues, and compare with those of the `reference` Hessian at an interior point.

    A null direction that `reference` shares is a redundancy, and any other leads to infinity.
    The first `gauge_count` redundancies are part of the family's design, and are not reported.
    """
    (eigenvalues, eigenvectors), (reference_values, reference_vectors) = (
        _decompose_hessian(problem, point, matrix) for matrix in (hessian, reference)
    )
    is_null = eigenvalues < _get_singular_threshold()
    is_redundant = reference_values < _get_singular_threshold()
    is_unbounded = jnp.sum(is_null) > jnp.sum(is_redundant)
    is_rank_deficient = jnp.sum(is_redundant) > gauge_count
    null_loadings = dot(eigenvectors**2, 1.0 * is_null)
    redundant_loadings = dot(reference_vectors**2, 1.0 * is_redundant)
    loadings = jnp.where(is_unbounded, null_loadings - redundant_loadings, redundant_loadings)
    is_prominent = loadings > (_MIN_LOADING_WITH_GAUGE if gauge_count else _MIN_LOADING) * jnp.max(loadings)
    is_active = problem.get_active_mask(point)
    inverse = dot(eigenvectors * jnp.where(is_null, 0, 1 / eigenvalues), eigenvectors.T)
    return Curvature(
        rank=jnp.sum(is_active) - jnp.sum(is_redundant),
        offending_mask=(is_unbounded | is_rank_deficient) & is_prominent,
        inverse=problem.preconditioner.standardize_hessian(inverse) * jnp.outer(is_active, is_active),
        is_unbounded=is_unbounded,
        is_rank_deficient=is_rank_deficient,
    )


def combine_null_directions(problem: MinimizationProblem, point: Array, hessian: Array) -> Array:
    """Return one generic combination of the null directions of `hessian`, which represents them all."""
    eigenvalues, eigenvectors = _decompose_hessian(problem, point, hessian)
    coefficients = (eigenvalues < _get_singular_threshold()) * jnp.sin(1 + jnp.arange(len(point)))
    return problem.to_original(dot(eigenvectors, coefficients))


def _decompose_hessian(problem: MinimizationProblem, point: Array, hessian: Array) -> tuple[Array, Array]:
    standardized = problem.preconditioner.standardize_hessian(hessian)
    return jnp.linalg.eigh(restrict_matrix(problem.get_active_mask(point), standardized))
