"""The search of several dimensions for the isolated minima of many objectives at once.

A coarse grid at every magnitude shows which objectives have a minimum. Branch and bound then discards every
box whose lower bound exceeds the best value found, and Newton's method on finite differences gives the
position and the shape of each minimum that remains.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from expfam_jax.core.precision import get_precision
from expfam_jax.integration.search import newton
from expfam_jax.integration.search.tables import map_chunks, run_while, select_rows, sort_lowest
from expfam_jax.tracing.intervals.interval import Interval

# For one, two and three dimensions: the points on each axis of the coarse grid.
_GRID_SIZES = 256, 40, 18
_BOX_COUNT = 8
_MAX_BRANCHING_LEVELS = 8
# The most levels times objectives.
_MAX_BRANCHING_WORK = 256


class Problem(NamedTuple):
    """What to minimize, and where. Boxes are in v, where u = sinh v on an unbounded axis."""

    xp: Any
    enclose: Callable[[Interval], Interval]
    """The map from bounds on u, with the coordinates first, to bounds with a row for each objective."""
    enclose_selected: Callable[[Any, Interval], Interval]
    """The same map for selected objectives, each in its own boxes, along the second axis of u."""
    is_relative: np.ndarray
    """For each objective, whether its width is where it doubles, and not where it rises by 1."""
    limits: Interval
    """The limits of u on each axis."""
    is_angle: np.ndarray
    objective_capacity: int
    start_count: int
    """The number of minima on the grid that are refined for each objective."""
    entry_count: int
    """The size of the largest array that `enclose` computes for one box."""

    def evaluate(self, objectives: Any, u: Any) -> Any:
        """Return `objectives`, each at its own points `u`, whose coordinates are along the last axis."""
        points = self.xp.moveaxis(u, -1, 0)
        return self.enclose_selected(objectives, Interval(points, points)).high


class Minima(NamedTuple):
    """The first axis runs over the objectives that have a minimum, and the second over the starts."""

    objectives: Any
    u: Any
    values: Any
    """inf where no minimum was found."""
    whitening: Any
    is_incomplete: Any
    """For each objective, whether the grid shows more minima than were refined."""
    is_exhausted: Any
    """True if more objectives have a minimum than there is capacity for."""


def search_space(problem: Problem) -> Minima:
    """Find the minima of each objective."""
    xp, dimension = problem.xp, len(problem.is_angle)
    centers, half_widths = _build_grid(problem)
    box = Interval(*(centers + sign * half_widths for sign in (-1, 1)))
    evaluate = functools.partial(_evaluate, problem, problem.enclose)
    lower_bounds, values = map_chunks(xp, evaluate, box, problem.entry_count)
    grids = values.reshape(-1, *[_GRID_SIZES[dimension - 1]] * dimension)
    is_minimum = map_chunks(xp, functools.partial(_find_grid_minima, problem), grids, values.shape[1], axis=0)
    counts = is_minimum.sum(axis=1)
    keys = xp.where(counts > 0, 0, math.inf)
    objectives, is_dropped = select_rows(xp, keys, min(problem.objective_capacity, len(keys)))
    is_minimum, lower_bounds, values = is_minimum[objectives], lower_bounds[objectives], values[objectives]

    best = xp.argsort(xp.where(is_minimum, values, math.inf), axis=1)[:, : problem.start_count]
    best = xp.where(xp.take_along_axis(is_minimum, best, axis=1), best, best[:, :1])
    order = sort_lowest(xp, (values, lower_bounds), _BOX_COUNT)
    bounded, final_widths = _branch_and_bound(problem, objectives, centers[:, order], half_widths)
    starts = xp.concatenate([centers[:, best], bounded], axis=2)
    u = _to_coordinates(problem, starts)
    steps = _to_coordinates(problem, starts + final_widths) - u
    u, steps, axes = (
        xp.moveaxis(u, 0, -1),
        xp.moveaxis(steps, 0, -1),
        get_precision().to_array(np.eye(dimension)),
    )
    u, values, whitening = refine_minima(problem, objectives, u, steps, axes)
    values = xp.where(keys[objectives, None] == 0, values, math.inf)
    return Minima(
        objectives, u, values, whitening, counts[objectives] > problem.start_count, xp.any(is_dropped)
    )


def _build_grid(problem: Problem) -> tuple[Any, Any]:
    """Return the centers of the boxes as columns, and their half-widths, in v."""
    xp, dimension = problem.xp, len(problem.is_angle)
    size, far = _GRID_SIZES[dimension - 1], 1 / get_precision().eps
    low, high = problem.limits.map(
        lambda end: xp.where(problem.is_angle, end, xp.arcsinh(xp.clip(end, -far, far)))
    )
    # Each axis has its own small shift, so that no two points tie by symmetry.
    shifts = get_precision().to_array([0.47, 0.54, 0.44][:dimension])[:, None]
    fractions = (
        get_precision().to_array(np.indices([size] * dimension).reshape(dimension, -1) + shifts) / size
    )
    return low[:, None] + (high - low)[:, None] * fractions, (high - low)[:, None] / (2 * size)


def _to_coordinates(problem: Problem, v: Any) -> Any:
    return problem.xp.where(problem.is_angle.reshape(-1, *[1] * (v.ndim - 1)), v, problem.xp.sinh(v))


def _evaluate(problem: Problem, enclose: Callable[[Interval], Interval], box: Interval) -> tuple[Any, Any]:
    """Return each objective's lower bound on boxes in v, and its value at their centers."""
    xp, center = problem.xp, (box.low + box.high) / 2
    if xp is np:  # bounds on a point cost half as much
        to_coordinates = functools.partial(_to_coordinates, problem)
        return enclose(box.map(to_coordinates)).low, enclose(
            Interval(center, center).map(to_coordinates)
        ).high
    both = box.map(lambda bound: _to_coordinates(problem, xp.stack([bound, center], axis=-1)))
    bounds = enclose(both)
    return bounds.low[..., 0], bounds.high[..., 1]


def _find_grid_minima(problem: Problem, values: Any) -> Any:
    """A minimum is strict along one axis at least. On an angle it may lie at an end."""
    xp, is_weak, is_strict = problem.xp, values < math.inf, False
    for axis, is_angle in enumerate(problem.is_angle, 1):
        widths = [(1, 1) if other == axis else (0, 0) for other in range(values.ndim)]
        padded = (
            xp.pad(values, widths, constant_values=math.inf) if is_angle else xp.pad(values, widths, "edge")
        )
        before, after = (padded[(slice(None),) * axis + (part,)] for part in (slice(-2), slice(2, None)))
        is_weak &= values <= xp.minimum(before, after)
        is_strict |= xp.minimum(before, after) - values > 64 * get_precision().eps * xp.abs(values)
        if not is_angle:  # an objective that still falls at the end has no minimum there
            index = np.arange(values.shape[axis]).reshape(-1, *[1] * (values.ndim - 1 - axis))
            is_weak &= ((index > 0) & (index < index.size - 1)) | (before == after)
    return (is_weak & is_strict).reshape(len(values), -1)


def _branch_and_bound(problem: Problem, objectives: Any, centers: Any, half_widths: Any) -> tuple[Any, Any]:
    """Halve the boxes with the lowest bounds. Return the best that remains and the one farthest from it."""
    xp, dimension = problem.xp, len(problem.is_angle)
    corners = get_precision().to_array(list(itertools.product((-1, 1), repeat=dimension))).T[:, None, None]
    enclose = functools.partial(problem.enclose_selected, objectives)
    level_count = min(_MAX_BRANCHING_LEVELS, _MAX_BRANCHING_WORK // len(objectives)) if len(objectives) else 0

    def branch(state: tuple[Any, ...]) -> tuple[Any, ...]:
        centers, half_widths, _, level = state
        half_widths = half_widths / 2
        children = (centers[..., None] + half_widths[..., None] * corners).reshape(*centers.shape[:2], -1)
        lower_bounds, values = _evaluate(
            problem, enclose, Interval(children - half_widths, children + half_widths)
        )
        order = sort_lowest(xp, (values, lower_bounds), _BOX_COUNT)
        is_possible = xp.take_along_axis(lower_bounds, order, axis=1) <= values.min(axis=1, keepdims=True)
        return xp.take_along_axis(children, order[None], axis=2), half_widths, is_possible, level + 1

    start = centers, half_widths[..., None], xp.ones(centers.shape[1:], bool), 0
    centers, half_widths, is_possible, _ = run_while(xp, lambda state: state[3] < level_count, branch, start)
    distances = xp.sum(xp.abs(centers - centers[..., :1]), axis=0) * is_possible
    farthest = xp.take_along_axis(centers, xp.argmax(distances, axis=1)[None, :, None], axis=2)
    return xp.concatenate([centers[..., :1], farthest], axis=2), half_widths


def refine_minima(problem: Problem, objectives: Any, u: Any, steps: Any, axes: Any) -> tuple[Any, Any, Any]:
    """Run `newton.minimize` from each point `u`, with first differences of length `steps` along `axes`."""
    xp = problem.xp
    is_relative = xp.asarray(problem.is_relative)[objectives][:, None]
    is_longitude = problem.is_angle & (problem.limits.high > 2)
    limits = problem.limits.map(lambda end: xp.where(is_longitude, end * math.inf, end))
    return newton.minimize(xp, problem.evaluate, objectives, is_relative, limits, u, steps[..., None] * axes)
