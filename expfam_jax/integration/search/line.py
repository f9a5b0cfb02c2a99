"""The search of a line for the jumps, kinks, poles and peaks of a set of switches.

Each cell is split into eight children. A child is discarded if its enclosure proves that no switch has a
feature in it. Otherwise it is followed if the values at its ends show one, or if it stands out among the
eight: overestimation affects all of them alike, and a hidden feature does not.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from expfam_jax.core.precision import get_precision
from expfam_jax.integration.search.operations import MAX_SCORE
from expfam_jax.integration.search.periodicity import Recurrence
from expfam_jax.integration.search.tables import map_chunks, run_while, select_rows
from expfam_jax.tracing.intervals.interval import Interval

INITIAL_CELL_COUNT = 128
_CHILD_COUNT = 8
_AT_MINIMUM = -2
_OPTIONAL = 3
_MAX_ISOLATED_COUNT = 3
# Overestimation varies by less than this factor among the children of a cell.
_MIN_CONTRAST = 4
# A cell of the initial grid shrinks to one floating-point step in about 20 levels.
_MAX_LEVEL = 32
# A cell of this many floating-point steps on each side of a root shrinks to one step in 3 levels.
_BRACKET_STEP_COUNT = 128
# Each round locates the roots behind one more level of nested kinks.
_SECANT_ROUND_COUNT = 3
# A score that may fall this far below its values at the ends of a cell may have a minimum in it.
_MIN_DIP = 0.5
# A parabola deviates from a chord by 1/8 of its second difference. The rest is a margin for higher orders.
_MAX_CHORD_DEVIATION = 0.25
# A bounded support is split into at least this many cells wherever the enclosures are inconclusive.
_MIN_UNCERTAIN_CELL_COUNT = 512
# Rows are kept by priority, and then by distance from the origin, whose logarithm is less than this.
_PRIORITY_STEP = 1000


class Enclosures(NamedTuple):
    """Bounds with a row for each entry of each switch, and then the axes of the cells."""

    states: Interval
    residuals: Interval
    scores: Interval
    angles: Interval


class Problem(NamedTuple):
    """The functions to search, and the range and capacities of the search."""

    xp: Any
    enclose: Callable[[Interval], Enclosures]
    recurrences: tuple[np.ndarray, np.ndarray]
    """The `Recurrence` of each row of the states, and of each row of the scores."""
    low: Any
    high: Any
    is_discrete: bool
    capacities: tuple[int, int, int]
    """The maximum numbers of cells in one level, of jumps and of peaks."""
    brackets_roots: bool = False
    """True to start from a cell around each root, which needs NumPy and piecewise linear residuals."""


class Rows(NamedTuple):
    """Intervals of x."""

    low: Any
    high: Any
    priority: Any
    """The least `Recurrence` of the switches that need the row; `_OPTIONAL` if none does; inf for padding."""
    switch: Any
    """The row of the first state that is seen to change in the interval. If there is none, `_AT_MINIMUM`
    where a score is seen to have a minimum beside it, and otherwise -1."""


class Result(NamedTuple):
    """The state of a search."""

    cells: Rows
    jumps: Rows
    peaks: Rows
    searched: Interval
    """The range in which no row was dropped for lack of capacity."""
    max_spacing: Any
    """The distance at which nodes resolve every dropped row: 0 for a cell or a jump."""
    level: Any


def search_line(problem: Problem) -> Result:
    """Find the jumps and poles to a floating-point step, and an interval of about its width for each peak."""
    xp, dtype = problem.xp, get_precision().dtype
    cell_count, jump_count, peak_count = (INITIAL_CELL_COUNT, 0, 0) if xp is np else problem.capacities
    edges = xp.clip(_build_initial_edges(problem.is_discrete, cell_count), problem.low, problem.high)
    edges = _bracket_roots(problem, edges) if problem.brackets_roots else edges
    priority = xp.where(edges[:-1] < edges[1:], 0, math.inf).astype(dtype)
    cells = Rows(edges[:-1], edges[1:], priority, xp.full(len(priority), -1, np.int32))
    if problem.brackets_roots:  # the points of a bracket are not widened, as those around a confirmed jump
        cells.switch[np.diff(edges) <= _CHILD_COUNT * _get_rounding_width(np, cells.high)] = 0
    jumps, peaks = _build_padding(xp, jump_count), _build_padding(xp, peak_count)
    searched = Interval(*(xp.asarray(end, dtype) for end in (-math.inf, math.inf)))
    start = Result(cells, jumps, peaks, searched, searched.high, xp.asarray(0, np.int32))
    should_continue = lambda state: xp.any(state.cells.priority < math.inf) & (state.level < _MAX_LEVEL)
    return run_while(xp, should_continue, lambda state: _refine(problem, state), start)


def _bracket_roots(problem: Problem, edges: np.ndarray) -> np.ndarray:
    """Return `edges` and two more closely around each root, which saves most levels of its search.

    A secant gives a root exactly, once each kink of its residual is among the points.
    """
    x, margin = np.unique(edges), _BRACKET_STEP_COUNT * get_precision().eps
    for _ in range(_SECANT_ROUND_COUNT):
        residuals = problem.enclose(Interval(x[None], x[None])).residuals.low[:, 0]
        rows, starts = np.nonzero(np.sign(residuals[:, :-1]) != np.sign(residuals[:, 1:]))
        is_end_closer = np.abs(residuals[rows, starts + 1]) < np.abs(residuals[rows, starts])
        near, far = starts + is_end_closer, starts + ~is_end_closer
        with np.errstate(all="ignore"):
            slopes = (residuals[rows, far] - residuals[rows, near]) / (x[far] - x[near])
            roots = x[near] - residuals[rows, near] / slopes
            gaps = np.where(np.diff(rows) == 0, np.diff(roots), 0)
        # Two changes of one state in a bracket would be taken for rounding.
        has_pair = np.any((gaps > 0) & (gaps < _CHILD_COUNT * _get_rounding_width(np, roots[1:])))
        roots = np.unique(roots[np.isfinite(roots) & (np.abs(roots) > get_min_magnitude())])
        if has_pair or len(roots) > problem.capacities[1]:
            return edges
        x = np.union1d(x, roots)
    brackets = np.outer(roots, get_precision().to_array([1 - margin, 1 + margin]))
    return np.union1d(edges, np.clip(brackets, edges[0], edges[-1]))


def _get_rounding_width(xp: Any, x: Any) -> Any:
    """Return the distance at `x` within which rounding may change a state more than once."""
    return get_precision().eps ** 0.7 * xp.abs(x)


def _build_padding(xp: Any, count: int) -> Rows:
    zeros = xp.zeros(count, get_precision().dtype)
    return Rows(zeros, zeros, zeros + math.inf, xp.full(count, -1, np.int32))


def get_min_magnitude() -> float:
    """Return the magnitude below which x counts as zero. The search ends at its reciprocal."""
    return float(get_precision().huge ** -0.48)


def _build_initial_edges(is_discrete: bool, cell_count: int) -> np.ndarray:
    """Cover every magnitude, most finely near 1. Further cells are empty."""
    limit = math.asinh(-math.log(get_min_magnitude()) / 6)
    magnitudes = np.exp(6 * np.sinh(np.linspace(-limit, limit, INITIAL_CELL_COUNT // 2)))
    if is_discrete:
        magnitudes = np.round(np.minimum(magnitudes, 1 / get_precision().eps))
    edges = np.concatenate([-magnitudes[::-1], [0], magnitudes])
    return get_precision().to_array(np.pad(edges, (0, cell_count - INITIAL_CELL_COUNT), mode="edge"))


def _split(problem: Problem, cells: Rows) -> Any:
    """Return a column for each cell: the edges of its children, with one more point on each side."""
    xp, low, high = problem.xp, cells.low, cells.high
    steps = get_precision().to_array(np.arange(-1, _CHILD_COUNT + 2))[:, None]
    width = (high - low) / _CHILD_COUNT
    ratio = xp.where((low > 0) | (high < 0), high / xp.where(low == 0, 1, low), 1)
    is_geometric = ((ratio > 4) | (ratio < 1 / 4)) & ((width > _CHILD_COUNT) | (not problem.is_discrete))
    size = xp.maximum(xp.abs(low), xp.abs(high))
    min_width = 1 if problem.is_discrete else xp.nextafter(size, math.inf) - size
    width = xp.maximum(width, min_width)
    points = xp.where(is_geometric, low * ratio ** (steps / _CHILD_COUNT), low + steps * width)
    points = xp.round(points) if problem.is_discrete else points
    points = xp.where((steps == _CHILD_COUNT) & (width > min_width), high, points)
    return xp.clip(points, problem.low, problem.high)


class _Level(NamedTuple):
    """The children of the cells of one level. The last axis of each array runs over the cells."""

    points: Any
    at_points: Enclosures
    in_children: Enclosures
    is_active: Any
    is_final: Any
    """True for a child that is too narrow to split."""

    @property
    def low(self) -> Any:
        return self.points[1:-2]

    @property
    def high(self) -> Any:
        return self.points[2:-1]


def _evaluate_level(problem: Problem, cells: Rows) -> _Level:
    xp, eps, points = problem.xp, get_precision().eps, _split(problem, cells)
    low, high = points[1:-2], points[2:-1]
    # Until a feature is confirmed, each point is widened by a few steps, so that its bounds show rounding.
    is_exact = (cells.switch != -1) | (problem.is_discrete & (xp.abs(points) < eps**-0.5))
    margin = xp.where(is_exact, 0, 4 * eps * xp.abs(points))
    bounds = problem.enclose(
        Interval(xp.concatenate([points - margin, low]), xp.concatenate([points + margin, high]))
    )
    at_points, in_children = (
        Enclosures(*(Interval(a.low[:, part], a.high[:, part]) for a in bounds))
        for part in (slice(len(points)), slice(len(points), None))
    )
    size = xp.maximum(xp.abs(low), xp.abs(high))
    is_final = (high - low <= (1 if problem.is_discrete else eps * size)) | (size <= get_min_magnitude())
    is_active_cell = (cells.priority < math.inf) & (low < high) & (low < cells.high)
    return _Level(points, at_points, in_children, is_active_cell, is_final)


def _assess_cells(problem: Problem, cells: Rows) -> tuple[Rows, Rows, Rows, Any, Any]:
    """Return the children of `cells`, the jumps and peaks among them, their edges and the scores there."""
    xp, level = problem.xp, _evaluate_level(problem, cells)
    is_undecided, changes, nears_root = _assess_states(problem, level, cells.switch >= 0)
    dips, borders_minimum, widths = _assess_scores(xp, level)
    may_dip = (dips > _MIN_DIP) & (level.in_children.scores.low < MAX_SCORE)
    recurrences = np.concatenate(problem.recurrences)[:, None, None]
    is_recurrent = recurrences != Recurrence.NONE
    is_uncertain = level.is_active & xp.concatenate([is_undecided, may_dip])
    is_seen = level.is_active & xp.concatenate([changes, borders_minimum])

    # The points of a cell that spans a period say nothing of what lies between them.
    is_aliased = xp.any(level.in_children.angles.high - level.in_children.angles.low > 1, axis=(0, 1))
    low, high = level.in_children.scores
    varies = level.is_active & xp.concatenate([is_undecided, (low < MAX_SCORE) & (high > low + _MIN_DIP)])
    has_recurrent_change = xp.any(changes & is_recurrent[: len(changes)], axis=(0, 1))
    is_followed = is_seen | is_recurrent & (varies & is_aliased | is_uncertain & has_recurrent_change)
    uncertainties = xp.concatenate([is_undecided.astype(dips.dtype), dips])
    background = xp.sort(uncertainties, axis=1)[:, -1 - _MAX_ISOLATED_COUNT, None]
    is_followed |= is_uncertain & (uncertainties > _MIN_CONTRAST * background)
    is_followed |= is_uncertain & xp.concatenate([nears_root, xp.zeros_like(may_dip)])
    is_coarse = level.high - level.low > (problem.high - problem.low) / _MIN_UNCERTAIN_CELL_COUNT
    priority = xp.where(xp.any(is_uncertain, axis=0) & is_coarse, _OPTIONAL, math.inf)
    priority = xp.minimum(priority, _get_priority(xp, is_followed, recurrences))

    switch = xp.argmax(xp.concatenate([changes, xp.ones_like(level.is_active[None])]), axis=0)
    switch = xp.where(
        switch < len(changes), switch, xp.where(xp.any(borders_minimum, axis=0), _AT_MINIMUM, -1)
    )
    children = Rows(level.low, level.high, xp.where(level.is_final, math.inf, priority), switch)
    jumps = children._replace(priority=_get_priority(xp, is_seen & level.is_final, recurrences))
    is_ignored = (cells.priority == math.inf) | (
        is_recurrent & is_aliased & xp.any(varies, axis=1, keepdims=True)
    )[len(changes) :]
    peaks = _build_peaks(problem, level.points[1:-1], xp.where(is_ignored, math.inf, widths))
    return children, jumps, peaks, level.points, level.at_points.scores.high


def _refine(problem: Problem, state: Result) -> Result:
    """Split the cells of `state`, list what has been found, and keep the children that need more."""
    xp, entry_count = problem.xp, (2 * _CHILD_COUNT + 3) * sum(map(len, problem.recurrences))
    assess = functools.partial(_assess_cells, problem)
    children, jumps, narrow_peaks, points, scores = map_chunks(xp, assess, state.cells, entry_count)
    peaks = [narrow_peaks]
    if xp is not np or state.level == 0:
        find_peaks = functools.partial(_find_wide_peaks, xp, state.level == 0, points[1:-1])
        peaks += map_chunks(xp, find_peaks, (scores[:, 1:-1], problem.recurrences[1]), points.size, axis=0)

    cell_count, jump_count, peak_count = problem.capacities
    kept_cells, state = _keep_rows(problem, state, _join_rows(xp, children), cell_count, 0)
    kept_jumps, state = _keep_rows(problem, state, _join_rows(xp, state.jumps, jumps), jump_count, 0)
    all_peaks = _drop_repeats(xp, _join_rows(xp, state.peaks, *peaks))
    half_widths = (all_peaks.high - all_peaks.low) / 2
    kept_peaks, state = _keep_rows(problem, state, all_peaks, peak_count, half_widths)
    return state._replace(cells=kept_cells, jumps=kept_jumps, peaks=kept_peaks, level=state.level + 1)


def _assess_states(problem: Problem, level: _Level, is_exact: Any) -> tuple[Any, Any, Any]:
    """Return in which children each state may change, is seen to change, and has a residual that nears 0."""
    xp, states, in_children = problem.xp, level.at_points.states, level.in_children.states
    is_undecided, is_known = in_children.low < in_children.high, states.low == states.high
    windows = [slice(start, start + _CHILD_COUNT) for start in range(4)]
    # A jump within rounding of a point shows only in the points around it.
    highest_low = xp.stack([states.low[:, window] for window in windows]).max(axis=0)
    lowest_high = xp.stack([states.high[:, window] for window in windows]).min(axis=0)
    differs = states.low[:, 1:-2] != states.low[:, 2:-1]
    changes = is_undecided & xp.where(is_exact, differs, highest_low > lowest_high)
    if problem.is_discrete:
        changes |= is_undecided & level.is_final
    else:  # where rounding makes a state alternate, its first change stands for all
        is_wide = level.high - level.low > _get_rounding_width(xp, level.high)
        changes &= is_wide | (xp.cumsum(changes, axis=1) == 1)

    low, high = level.at_points.residuals
    sizes = Interval(xp.log(xp.maximum(xp.maximum(low, -high), 0)), xp.log(xp.maximum(-low, high)))
    is_unresolved = _measure_minima(xp, sizes, level.points) > 1
    # Beside a confirmed root, more can hide only while the residual is curved, and not merely by rounding.
    is_curved = xp.abs(xp.diff(low, 2, axis=1)) > xp.abs(low[:, 2:] - low[:, :-2]) / 4
    is_curved &= level.points[2:] - level.points[1:-1] > get_precision().eps ** 0.4 * xp.abs(level.points[2:])
    is_unresolved &= ~is_exact | is_curved
    has_root = (low[:, :-1] < 0) != (low[:, 1:] < 0)
    is_curved = xp.pad(is_curved, ((0, 0), (1, 1), (0, 0)))  # at an inflection, only the neighbors show it
    is_unresolved |= (is_curved[:, :-2] | is_curved[:, 1:-1] | is_curved[:, 2:]) & (
        has_root[:, :-1] | has_root[:, 1:]
    )
    nears_root = is_unresolved[:, :-1] | is_unresolved[:, 1:]
    # Two roots can lie in a child only if the residual deviates from its chord by more than its values.
    curvatures = xp.where(is_curved[:, 1:-1], xp.abs(xp.diff(low, 2, axis=1)), 0)
    max_deviations = _MAX_CHORD_DEVIATION * xp.maximum(curvatures[:, :-1], curvatures[:, 1:])
    nears_root |= xp.minimum(xp.abs(low[:, 1:-2]), xp.abs(low[:, 2:-1])) < max_deviations
    return is_undecided & (is_known[:, 1:-2] | is_known[:, 2:-1]), changes, nears_root


def _measure_minima(xp: Any, scores: Interval, points: Any) -> Any:
    """Return at each edge how far the higher neighbor lies above a local minimum of each score, or else 0."""
    value, lower_neighbor = scores.high[:, 1:-1], xp.minimum(scores.high[:, :-2], scores.high[:, 2:])
    rise = xp.maximum(scores.low[:, :-2], scores.low[:, 2:]) - value
    is_minimum = (scores.low[:, 1:-1] <= lower_neighbor) & (rise > 64 * get_precision().eps)
    is_inside = (points[:-2] < points[1:-1]) & (points[1:-1] < points[2:])
    return xp.where(is_minimum & is_inside & (lower_neighbor > -math.inf), rise, 0)  # -inf is underflow


def _assess_scores(xp: Any, level: _Level) -> tuple[Any, Any, Any]:
    """Look for the local minima of each score.

    Returns:
        How far each may fall in each child, which children border one that the points do not resolve, and at
        each edge the half-width of one that they resolve, or inf.
    """
    scores, lower_bounds, points = level.at_points.scores, level.in_children.scores.low, level.points
    is_active, rise = lower_bounds < MAX_SCORE, _measure_minima(xp, scores, points)
    ends = xp.minimum(scores.low[:, 1:-2], scores.low[:, 2:-1])
    dips = xp.where(level.is_active & (lower_bounds < ends), ends - lower_bounds, 0)
    borders_minimum = (rise[:, :-1] > 1) | (rise[:, 1:] > 1)
    value, spacing = scores.high[:, 1:-1], xp.minimum(points[1:-1] - points[:-2], points[2:] - points[1:-1])
    curvature = (scores.high[:, :-2] + scores.high[:, 2:]) / 2 - value
    # However flat its top, a peak is no wider than the spacing at which it was last unresolved.
    widths = spacing / xp.sqrt(xp.clip(curvature, _CHILD_COUNT**-2, 1))
    is_wide = (curvature < _CHILD_COUNT**-2) & (_CHILD_COUNT * spacing > xp.abs(points[1:-1]) / 2)
    is_peak = (rise > 0) & (rise <= 1) & (value < MAX_SCORE) & ~is_wide
    return dips, borders_minimum & is_active, xp.where(is_peak, widths, math.inf)


def _find_wide_peaks(xp: Any, is_first_level: Any, points: Any, rows: tuple[Any, np.ndarray]) -> list[Rows]:
    """Find minima that span many children of the first level: at the origin, and at each score's lowest.

    `rows` has the values of the scores at `points`, and their recurrences.
    """
    scores, recurrences = rows[0], rows[1][:, None, None]
    find_minimum = lambda mask, values: xp.min(xp.where(mask, values, math.inf), axis=(1, 2), keepdims=True)
    peaks: list[Rows] = []
    for is_center in (points == 0, scores == find_minimum(True, scores)):
        is_center = xp.broadcast_to(is_center, scores.shape)
        minimum, center = find_minimum(is_center, scores), find_minimum(is_center, points)
        offsets = points - center
        left, right = (
            find_minimum(side & (scores > minimum + 1), xp.abs(offsets))
            for side in (offsets < 0, offsets > 0)
        )
        is_minimum = xp.maximum(left, right) < find_minimum(scores < minimum - 1, xp.abs(offsets))
        width = xp.minimum(left, right) if not peaks else (left + right) / 2
        is_peak = is_first_level & is_minimum & (minimum < MAX_SCORE)
        if peaks:  # a narrower one is found from its neighbors, and one around 0 is already listed
            center += (right - left) / 2
            is_peak &= (width > xp.abs(center) / 4) & (width < xp.abs(center))
            is_peak &= recurrences == Recurrence.NONE
        priority = xp.where(is_peak, get_precision().to_array(recurrences), math.inf)
        peaks.append(Rows(center - width, center + width, priority, xp.full(width.shape, -1)))
    return peaks


def _get_priority(xp: Any, mask: Any, recurrences: np.ndarray) -> Any:
    return xp.min(xp.where(mask, get_precision().to_array(recurrences), math.inf), axis=0, initial=math.inf)


def _build_peaks(problem: Problem, centers: Any, widths: Any) -> Rows:
    """Keep the narrowest of the switches' `widths` at each of `centers`."""
    xp, width = problem.xp, problem.xp.min(widths, axis=0, initial=math.inf)
    priority = _get_priority(xp, widths < math.inf, problem.recurrences[1][:, None, None])
    return Rows(centers - width, centers + width, priority, xp.full(width.shape, -1))


def _join_rows(xp: Any, *parts: Rows) -> Rows:
    dtypes = *[get_precision().dtype] * 3, np.int32
    return Rows(
        *(
            xp.concatenate([column.ravel().astype(dtype) for column in columns])
            for dtype, *columns in zip(dtypes, *parts, strict=True)
        )
    )


def _drop_repeats(xp: Any, peaks: Rows) -> Rows:
    """Keep one of the peaks whose widths are within a factor of 2 and whose centers are closer than that."""
    if xp is np:
        peaks = Rows(*(column[peaks.priority < math.inf] for column in peaks))
    half_widths = xp.where(peaks.priority < math.inf, (peaks.high - peaks.low) / 2, 1)
    scales = 2 ** xp.floor(xp.log2(half_widths))
    bins = xp.floor(xp.where(peaks.priority < math.inf, peaks.low + half_widths, 0) / scales)
    order = xp.lexsort((peaks.priority, bins, scales))
    peaks, scales, bins = Rows(*(column[order] for column in peaks)), scales[order], bins[order]
    is_repeat = (scales == xp.roll(scales, 1)) & (bins == xp.roll(bins, 1)) & (np.arange(len(bins)) > 0)
    return peaks._replace(priority=xp.where(is_repeat, math.inf, peaks.priority))


def _keep_rows(
    problem: Problem, state: Result, rows: Rows, capacity: int, spacings: Any
) -> tuple[Rows, Result]:
    """Keep at most `capacity` rows. Record in `state` the dropped ones, and the `spacings` they need."""
    xp, origin = problem.xp, problem.xp.clip(0, problem.low, problem.high)
    distances = xp.log1p(xp.abs(xp.where(rows.priority < math.inf, rows.low, 0) - origin))
    indices, is_dropped = select_rows(xp, _PRIORITY_STEP * rows.priority + distances, capacity)
    is_dropped &= rows.priority < _OPTIONAL
    find_minimum = lambda mask, values, last: xp.minimum(
        last, xp.min(xp.where(mask, values, last), initial=math.inf)
    )
    searched = Interval(
        -find_minimum(is_dropped & (rows.low < origin), -rows.high, -state.searched.low),
        find_minimum(is_dropped & (rows.high > origin), rows.low, state.searched.high),
    )
    max_spacing = find_minimum(is_dropped, spacings, state.max_spacing)
    return Rows(*(column[indices] for column in rows)), state._replace(
        searched=searched, max_spacing=max_spacing
    )
