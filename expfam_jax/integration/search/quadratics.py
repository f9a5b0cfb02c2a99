"""The minima of objectives that are polynomials of degree 2 in u, in closed form and in NumPy."""

import numpy as np

from expfam_jax.core.precision import get_precision
from expfam_jax.integration.search import newton
from expfam_jax.integration.search.space import Minima, Problem, refine_minima


def solve_quadratics(problem: Problem) -> tuple[Minima | None, np.ndarray]:
    """Find the minimum of each objective whose Hessian is positive definite and well conditioned.

    Returns:
        Those minima or None, and a mask of the objectives that still need a search, as those of ridges do.
    """
    eps, dimension = get_precision().eps, len(problem.is_angle)
    offsets, to_gradient, to_hessian = newton.build_stencil(dimension)

    def evaluate_stencil(objectives: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return problem.evaluate(objectives, steps[:, None, None] * offsets)

    # Differences of a quadratic have no truncation error, so the longest step gives the best Hessian.
    objectives = np.arange(len(problem.is_relative))
    values = evaluate_stencil(objectives, np.full(len(objectives), 1 / eps, offsets.dtype))
    hessians = (values - values[:, :1]) @ to_hessian * eps**2
    hessians = np.where(np.isfinite(hessians).all(axis=1, keepdims=True), hessians, 0)
    curvatures, axes = np.linalg.eigh(hessians.reshape(-1, dimension, dimension))
    min_curvatures, max_curvatures, noise = (
        curvatures[:, 0],
        curvatures[:, -1],
        eps**2.5 * np.abs(values).max(axis=1),
    )
    # An objective has no minimum if its least eigenvalue is below minus half of its greatest.
    needs_search = ~(min_curvatures < -np.maximum(noise, max_curvatures / 2))
    is_definite = min_curvatures > np.maximum(noise, max_curvatures / newton.MAX_ASPECT_RATIO**2)
    solved = np.flatnonzero(is_definite)[: problem.objective_capacity]
    if not len(solved):
        return None, needs_search

    curvatures, axes = curvatures[solved], axes[solved].mT
    steps = 1 + np.sqrt(np.abs(values[solved, 0]) / min_curvatures[solved])
    gradients = evaluate_stencil(solved, steps) @ to_gradient / steps[:, None]
    u = -np.einsum("nij,nik,nk->nj", axes / curvatures[..., None], axes, gradients)[:, None]
    u = np.where(np.isfinite(u), u, 0)
    units = newton.compute_units(np, problem.is_relative[solved, None], problem.evaluate(solved, u))
    widths = np.clip(np.sqrt(units / curvatures)[:, None], newton.compute_min_length(np, u), 1 / eps)
    u, values, whitening = refine_minima(problem, solved, u, widths, axes[:, None])
    needs_search[is_definite] = False
    needs_search[solved] = values[:, 0] == np.inf
    is_exhausted = is_definite.sum() > len(solved)
    return Minima(solved, u, values, whitening, np.zeros(len(solved), bool), is_exhausted), needs_search
