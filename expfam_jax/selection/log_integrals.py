"""The log integral of a density that is approximately standard normal, with its error.

Each value of the density may itself be an integral, so a host loop evaluates it in large batches. SciPy 1.13
has no cubature that takes batches: `nquad` evaluates one point at a time.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

LogDensity = Callable[[np.ndarray], np.ndarray]
"""Maps points of shape `(count, dimension)` to log densities, which are NaN where they are unknown."""

_RELATIVE_TOLERANCE, _MAX_EVALUATIONS = 1e-7, 300_000
# The nodes of the coarse rule are every second node of the fine rule.
_FINE_NODE_COUNT, _COARSE_NODE_COUNT = 9, 5
_INITIAL_CELLS_PER_AXIS = 8
# One iteration splits the cells whose error is at least this fraction of the largest.
_SPLIT_FRACTION = 1 / 16
# The map to all of space is infinite on the faces of the cube, so the nodes stay inside them.
_MAX_COORDINATE = 1 - 1e-7
# A log density that exceeds the initial maximum by more than this could overflow the sums.
_MAX_LOG_RATIO = 600

_DRAW_COUNT, _MAX_ADAPTATIONS = 8192, 3
# The proposal has this many degrees of freedom plus the dimension, so its tails are heavier than a normal's.
_BASE_DF = 7
# Adaptation stops at the first effective sample size. The last attempt fails below the second.
_TARGET_ESS, _MIN_ESS = _DRAW_COUNT / 2, _DRAW_COUNT / 25
# A proposal that is wider than the target keeps the importance weights bounded.
_COVARIANCE_INFLATION = 1.2


def integrate_by_cubature(log_density: LogDensity, dimension: int) -> tuple[float, float]:
    """Integrate adaptively over the cube [-1, 1]^dimension, which `z = 3 t / (1 - t^2)` maps to all space.

    Returns:
        The log integral and its error, or NaN for both if the density has no usable maximum.
    """
    nodes, weights = _build_product_rules(dimension)
    width = 2 / _INITIAL_CELLS_PER_AXIS
    corners = np.indices((_INITIAL_CELLS_PER_AXIS,) * dimension).reshape(dimension, -1).T * width - 1
    # A cell is its lower corner and its widths, in an array of shape (2, dimension).
    new_cells, cells = np.stack([corners, np.full_like(corners, width)], 1), np.zeros((0, 2, dimension))
    estimates, unknown_mass, evaluation_count, log_scale = np.zeros((0, dimension + 1)), 0.0, 0, np.nan
    while len(new_cells):
        log_values = _evaluate_on_cube(log_density, new_cells[:, :1] + new_cells[:, 1:] * nodes)
        log_scale = log_scale if evaluation_count else np.fmax.reduce(log_values, axis=None)
        if not np.isfinite(log_scale) or np.any(log_values > log_scale + _MAX_LOG_RATIO):
            return np.nan, np.nan
        masses = np.nan_to_num(np.exp(log_values - log_scale)) * np.prod(new_cells[:, 1], axis=1)[:, None]
        cells, estimates = np.concatenate([cells, new_cells]), np.concatenate([estimates, masses @ weights.T])
        # In a refined cell, a node with an unknown value may hold as much mass as the largest known one.
        has_unknown = np.isnan(log_values).any(axis=1) & (evaluation_count > 0)
        unknown_mass = max(unknown_mass, np.sum(masses.max(axis=1), where=has_unknown))
        evaluation_count += log_values.size
        errors, total = np.abs(estimates[:, 1:] - estimates[:, :1]), estimates[:, 0].sum()
        cell_errors, tolerance = errors.max(axis=1), _RELATIVE_TOLERANCE * total
        should_split = cell_errors >= max(_SPLIT_FRACTION * cell_errors.max(), tolerance / len(cells))
        should_split &= errors.sum() > tolerance and evaluation_count < _MAX_EVALUATIONS
        new_cells = _bisect_cells(cells[should_split], errors[should_split].argmax(axis=1))
        cells, estimates = cells[~should_split], estimates[~should_split]
    return log_scale + np.log(total), (errors.sum() + unknown_mass) / total


def _build_clenshaw_curtis_rule(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes and weights on [0, 1]. The endpoints are nodes, so no jump is missed between two cells."""
    nodes = chebyshev.chebpts2(node_count)
    integrals = [0 if degree % 2 else 1 / (1 - degree**2) for degree in range(node_count)]
    return (nodes + 1) / 2, np.linalg.solve(chebyshev.chebvander(nodes, node_count - 1).T, integrals)


def _build_product_rules(dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes in the unit cube, and rows of weights: the fine rule, then one coarsened on each axis."""
    nodes, fine = _build_clenshaw_curtis_rule(_FINE_NODE_COUNT)
    coarse = np.insert(_build_clenshaw_curtis_rule(_COARSE_NODE_COUNT)[1], range(1, _COARSE_NODE_COUNT), 0)
    grid = np.indices((_FINE_NODE_COUNT,) * dimension).reshape(dimension, -1).T
    weights = [
        np.prod(np.where(np.arange(dimension) == axis, coarse[grid], fine[grid]), 1)
        for axis in range(-1, dimension)
    ]
    return nodes[grid], np.array(weights)


def _evaluate_on_cube(log_density: LogDensity, t: np.ndarray) -> np.ndarray:
    """Return the log density plus the log Jacobian at `t` of shape `(cell_count, node_count, dimension)`."""
    t = np.clip(t, -_MAX_COORDINATE, _MAX_COORDINATE)
    log_values = log_density((3 * t / (1 - t**2)).reshape(-1, t.shape[2])).reshape(t.shape[:2])
    return log_values + np.sum(np.log(3 * (1 + t**2) / (1 - t**2) ** 2), axis=2)


def _bisect_cells(cells: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Split each cell along its entry of `axes`, and return the lower halves followed by the upper halves."""
    corners, widths = cells[:, 0], cells[:, 1]
    new_widths = widths * np.where(np.arange(cells.shape[2]) == axes[:, None], 0.5, 1)
    new_corners = corners, corners + widths - new_widths
    return np.concatenate([np.stack([corner, new_widths], axis=1) for corner in new_corners])


def integrate_by_sampling(
    log_density: LogDensity, dimension: int, rng: np.random.Generator
) -> tuple[float, float]:
    """Integrate by importance sampling from a Student t proposal, which adapts to the weighted draws.

    Returns:
        The log integral and its standard error, or NaN for both if the effective sample size stays too small.
    """
    mean, factor, df = np.zeros(dimension), np.eye(dimension), _BASE_DF + dimension
    power = (df + dimension) / 2
    log_constant = math.lgamma(power) - math.lgamma(df / 2) - dimension / 2 * math.log(math.pi * df)
    for attempt in range(_MAX_ADAPTATIONS + 1):
        noise = rng.normal(size=(_DRAW_COUNT, dimension)) / np.sqrt(rng.chisquare(df, (_DRAW_COUNT, 1)) / df)
        log_proposal = log_constant - power * np.log1p(np.sum(noise**2, axis=1) / df)
        z = mean + noise @ factor.T
        log_weights = log_density(z) - log_proposal + np.sum(np.log(np.diagonal(factor)))
        if not np.isfinite(log_scale := np.fmax.reduce(log_weights)):
            break
        weights = np.nan_to_num(np.exp(log_weights - log_scale))
        ess = weights.sum() ** 2 / np.sum(weights**2)
        if ess > (_TARGET_ESS if attempt < _MAX_ADAPTATIONS else _MIN_ESS):
            error = weights.std() / weights.mean() / _DRAW_COUNT**0.5
            return log_scale + np.log(weights.mean()), error + np.mean(np.isnan(log_weights))
        # A covariance from few effective draws is mostly noise, so it is averaged with the previous one.
        step_size = ess / (ess + 10 * dimension)
        covariance = _COVARIANCE_INFLATION * np.cov(z.T, aweights=weights, ddof=0)
        mean += step_size * (weights @ z / weights.sum() - mean)
        factor = np.linalg.cholesky(step_size * covariance + (1 - step_size) * factor @ factor.T)
    return np.nan, np.nan
