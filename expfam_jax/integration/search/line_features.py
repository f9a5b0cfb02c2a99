"""The narrow features on a line: found on the host if possible, and otherwise in compiled code."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.autodiff import attach_jvp
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Pytree, is_traced, static
from expfam_jax.execution.batching import round_up_to_power_of_two
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.integration.search import line
from expfam_jax.integration.search.features import NO_FEATURES, NarrowFeatures, Unsearched
from expfam_jax.integration.search.operations import MAX_SCORE
from expfam_jax.integration.search.periodicity import Recurrence
from expfam_jax.integration.search.program import SearchProgram
from expfam_jax.integration.search.switches import Switches
from expfam_jax.supports import Line
from expfam_jax.tracing.intervals.interval import Interval

MAX_FEATURE_COUNT = 512
"""The most jumps, and the most peaks, that are listed."""

# Up to three cells are followed for one feature.
_MAX_CELL_COUNT = 3 * MAX_FEATURE_COUNT
# A Lorentzian of relative width 1e-9 needs this many.
_PANELS_PER_PEAK = 32
_MAX_PEAK_PANELS = 2048
# Traced peaks may all be wide, as in a neural network, and derivatives visit every panel.
_MAX_TRACED_PEAK_PANELS = 256
_MIN_TRACED_COUNT = 4
# A mesh sums this many consecutive integers in one panel.
MIN_LISTED_PERIOD = 32
# A circle is searched a little past its ends, where a peak may lie.
_CIRCLE_END = 3.2
# The nodes show a transition whose score varies by less than this between them.
_MAX_SCORE_STEP = 4
# A panel is sure to show a peak in a series of this many harmonics, over one period.
_HARMONICS_PER_PANEL = 8


class Axis(NamedTuple):
    """The switches of a program that are functions of one coordinate of x alone."""

    program: SearchProgram
    switches: Switches
    coordinate: int = 0

    def select_rows(self, nodes: Sequence[int]) -> Any:
        """Return an index of the entries of `nodes` that depend on no other coordinate."""
        if not self.program.graph.nodes[0].shape:
            return slice(None)
        masks = self.program.get_coordinate_masks(nodes)
        return np.flatnonzero(masks[:, self.coordinate] & (masks.sum(axis=1) == 1))

    def get_recurrences(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the `Recurrence` of each entry of the states, and of the scores."""
        (states, _, scores, _), (crossings, transitions, *_) = self.groups, self.switches
        state_recurrences = self.program.repeat_by_entry(
            states, [switch.recurrence for switch in crossings], int
        )
        score_recurrences = self.program.repeat_by_entry(
            scores, [switch.recurrence for switch in transitions], int
        )
        return state_recurrences[self.select_rows(states)], score_recurrences[self.select_rows(scores)]

    def is_piecewise_linear(self) -> bool:
        """True if there is no score and no recurrence, and each residual is affine between its kinks."""
        (state_recurrences, score_recurrences), (states, residuals, *_) = self.get_recurrences(), self.groups
        if len(score_recurrences) or state_recurrences.any() or len(state_recurrences) > MAX_FEATURE_COUNT:
            return False
        degrees = self.program.list_degrees(residuals, is_piecewise=True)
        return bool(np.all(degrees[self.select_rows(states)] == 1))

    @property
    def groups(self) -> list[Sequence[int]]:
        """The nodes of each field of `line.Enclosures`."""
        crossings, transitions, _, angles, _ = self.switches
        states, residuals = [c.state for c in crossings], [c.residual for c in crossings]
        return [states, residuals, [switch.score for switch in transitions], angles]

    def embed(self, xp: Any, x: Any) -> Any:
        """Return points whose every coordinate is `x`, with the event axes first."""
        return xp.broadcast_to(x, self.program.graph.nodes[0].shape + x.shape)


class GapCheck(Pytree):
    """The test by interval arithmetic that the gaps between some nodes have no feature."""

    arrays: dict[int, Any]
    axis: Axis = static()
    is_discrete: bool = static()

    def mark_gaps(self, x: Array) -> Array:
        """Return which gaps between the consecutive nodes `x` the enclosures do not clear."""
        (program, switches, _), (arrays, x) = self.axis, lax.stop_gradient((self.arrays, x))
        x = jnp.round(x) if self.is_discrete else x
        gaps = Interval(jnp.minimum(x[:-1], x[1:])[None], jnp.maximum(x[:-1], x[1:])[None])
        (phases,) = program.build_enclosure([switches.phases], arrays, jnp)(gaps)
        states, _, (low, high), _ = _build_enclosure(self.axis, arrays, jnp)(gaps)
        # Far from its critical value, a saturating function is constant or a plain exponential.
        is_saturating = program.repeat_by_entry(
            self.axis.groups[2], [not switch.is_singular for switch in switches.transitions]
        )
        max_steps = _MAX_SCORE_STEP + jnp.where(is_saturating[:, None, None], low, 0)
        is_steep = (high - low > max_steps) & (low < MAX_SCORE)
        masks = states.low < states.high, is_steep, phases.high - phases.low > 1
        return jnp.any(jnp.concatenate(masks), axis=(0, 1))


def find_series_features(axis: Axis, arrays: dict[int, Any], support: Line) -> NarrowFeatures:
    """Return the check of the node spacing that a long Fourier series needs. Its peaks depend on eta."""
    if not (phases := axis.switches.phases):
        return NO_FEATURES
    check = GapCheck(arrays, axis._replace(switches=Switches((), (), (), (), phases)), support.discrete)
    harmonic_count = sum(math.prod(axis.program.graph.nodes[phase].shape) for phase in phases)
    panel_count = min(round_up_to_power_of_two(harmonic_count) // _HARMONICS_PER_PANEL, _MAX_PEAK_PANELS)
    infinity, zero = map(get_precision().to_array, (math.inf, 0))
    unsearched = Unsearched(infinity, infinity, zero, check)
    return NarrowFeatures(None, None, unsearched, panel_count, is_recurrent=True)


def find_line_features(axis: Axis, arrays: dict[int, Any], support: Line) -> NarrowFeatures:
    """Search `support` along `axis`, whose switches depend on `arrays`."""
    axis = axis._replace(switches=axis.switches._replace(phases=()))
    if not any(map(len, axis.get_recurrences())):
        return NO_FEATURES
    if is_traced(arrays):
        return _search_traced(axis, arrays, support)
    ends = tuple(
        default if is_traced(end) else float(end)
        for end, default in zip(support.ends, (-math.inf, math.inf), strict=True)
    )
    return _search_on_host(axis, arrays, support, tuple(get_precision().to_array(ends)))


def _search_on_host(
    axis: Axis, arrays: dict[int, Any], support: Line, ends: tuple[Any, ...]
) -> NarrowFeatures:
    """List only what is found, padded to a power of two so that similar families share compiled code."""
    result = _search(axis, arrays, np, support, ends, (_MAX_CELL_COUNT, MAX_FEATURE_COUNT, MAX_FEATURE_COUNT))
    with np.errstate(all="ignore"):
        positions = _get_positions(np, result.jumps, support, ends)
        peaks = _get_peaks(np, result.peaks, ends)
    unsearched = Unsearched(*result.searched, result.max_spacing)
    is_listed = [np.full(len(rows.low), True) for rows in (result.jumps, result.peaks)]
    is_partial = unsearched.low > ends[0] or unsearched.high < ends[1]
    is_recurrent = bool(is_partial and np.concatenate(axis.get_recurrences()).any())
    if is_recurrent and _is_dense(result, support):
        # Irregular features stay listed if they are few, since they may then lie anywhere.
        is_listed = [
            rows.priority <= (np.sum(rows.priority == Recurrence.IRREGULAR) < MIN_LISTED_PERIOD)
            for rows in (result.jumps, result.peaks)
        ]
        unsearched = Unsearched(*map(get_precision().to_array, (math.inf, unsearched.high, 0)))
    # Isolated integers are summed one by one, whatever the enclosures show.
    if is_recurrent and not (support.discrete and _measure_recurrent_rows(result)[1] <= 1):
        unsearched = unsearched._replace(check=GapCheck(arrays, axis, support.discrete))
    jumps = _deduplicate_jumps(positions[is_listed[0] & (positions < ends[1] + support.discrete)], support)
    peaks = _deduplicate_peaks(peaks[is_listed[1] & (peaks[:, 0] < peaks[:, 1])])
    scales = np.minimum(np.abs(peaks[:, 0]) + 1, ends[1] - ends[0])
    narrow_count = int(np.sum(peaks[:, 1] - peaks[:, 0] < scales / 4))
    panel_count = min(_PANELS_PER_PEAK * round_up_to_power_of_two(narrow_count), _MAX_PEAK_PANELS)
    padding = _get_padding(support, ends)
    return NarrowFeatures(
        _pad(jumps, padding),
        _pad(peaks, padding),
        unsearched if is_partial else None,
        panel_count,
        is_recurrent,
    )


@cached_jit(static_argnums=0)
def _search_traced(axis: Axis, arrays: dict[int, Any], support: Line) -> NarrowFeatures:
    """List as many features as the number of switches suggests, with the derivatives of the jumps."""
    state_recurrences, score_recurrences = axis.get_recurrences()
    has_indices = any(axis.program.graph.nodes[state].dtype != bool for state in axis.groups[0])
    jump_count, peak_count = (
        min(
            round_up_to_power_of_two(max(factor * len(mask), bool(is_unlimited) * MAX_FEATURE_COUNT // 2)),
            MAX_FEATURE_COUNT,
        )
        for mask, factor, is_unlimited in (
            (state_recurrences, 2, state_recurrences.any() or has_indices),
            (score_recurrences, 4, score_recurrences.any()),
        )
    )
    cell_count = min(max(jump_count + peak_count, line.INITIAL_CELL_COUNT), MAX_FEATURE_COUNT)
    capacities = cell_count, max(jump_count + peak_count // 4, _MIN_TRACED_COUNT), max(peak_count, 1)
    ends = tuple(jnp.asarray(end, get_precision().dtype) for end in lax.stop_gradient(support).ends)
    result = _search(axis, lax.stop_gradient(arrays), jnp, support, ends, capacities)
    positions, peaks = _get_positions(jnp, result.jumps, support, ends), _get_peaks(jnp, result.peaks, ends)
    is_recurrent = bool(state_recurrences.any() or score_recurrences.any())
    check = (
        GapCheck(lax.stop_gradient(arrays), axis, False) if is_recurrent and not support.discrete else None
    )
    unsearched = Unsearched(*result.searched, result.max_spacing, check)
    padding = _get_padding(support, ends)
    is_jump = positions < ends[1] + support.discrete
    positions = jnp.where(is_jump, positions, padding)
    peaks = jnp.where(peaks[:, :1] < peaks[:, 1:], peaks, padding)
    panel_count = min(_PANELS_PER_PEAK * peak_count // 4, _MAX_TRACED_PEAK_PANELS)
    if not jump_count:
        # Poles are listed as peaks of no width, which leaves the rules for smooth phi in use.
        poles = jnp.stack([positions, positions], axis=1)
        return NarrowFeatures(None, jnp.concatenate([peaks, poles]), unsearched, panel_count, is_recurrent)
    if not support.discrete:
        track = functools.partial(track_jumps, axis)
        positions = attach_jvp(
            positions, track, arrays, positions, jnp.where(is_jump, result.jumps.switch, -1)
        )
    return NarrowFeatures(positions, peaks if peak_count else None, unsearched, panel_count, is_recurrent)


def _search(
    axis: Axis, arrays: dict[int, Any], xp: Any, support: Line, ends: tuple[Any, ...], capacities: Any
) -> line.Result:
    low, high = get_precision().to_array([-_CIRCLE_END, _CIRCLE_END]) if support.is_periodic else ends
    enclose = _build_enclosure(axis, arrays, xp)
    brackets_roots = xp is np and not support.discrete and axis.is_piecewise_linear()
    return line.search_line(
        line.Problem(
            xp, enclose, axis.get_recurrences(), low, high, support.discrete, capacities, brackets_roots
        )
    )


def _build_enclosure(axis: Axis, arrays: dict[int, Any], xp: Any) -> Callable[[Interval], line.Enclosures]:
    gates = axis.switches.gates
    enclose_all = axis.program.build_enclosure([*axis.groups, *([gate] for gate in gates)], arrays, xp)
    states, _, scores, angles = axis.groups
    rows = list(map(axis.select_rows, (states, states, scores, angles)))
    gated_rows = [
        axis.program.repeat_by_entry(states, [gate in crossing.gates for crossing in axis.switches.crossings])
        for gate in gates
    ]

    def enclose(x: Interval) -> line.Enclosures:
        groups = enclose_all(x.map(functools.partial(axis.embed, xp)))
        bounds = line.Enclosures(*(Interval(a.low[i], a.high[i]) for a, i in zip(groups, rows, strict=False)))
        low, high = bounds.states
        for gate, is_gated in zip(groups[len(rows) :], gated_rows, strict=True):
            high = xp.where(is_gated[:, None, None] & xp.all(gate.low == gate.high, axis=0), low, high)
        return bounds._replace(states=Interval(low, high))

    return enclose


def _get_padding(support: Line, ends: tuple[Any, ...]) -> Any:
    return ends[1] + support.discrete


def _get_positions(xp: Any, jumps: line.Rows, support: Line, ends: tuple[Any, ...]) -> Any:
    """Return one x for each row, or inf for padding and for a jump that lies on an end."""
    if support.discrete:
        return xp.where(jumps.priority < math.inf, jumps.high, math.inf)
    x = xp.where(xp.abs(jumps.high) <= line.get_min_magnitude(), 0, jumps.high)
    margin = 16 * get_precision().eps * xp.abs(x)
    return xp.where(
        (jumps.priority < math.inf) & (x - margin > ends[0]) & (x + margin < ends[1]), x, math.inf
    )


def _get_peaks(xp: Any, peaks: line.Rows, ends: tuple[Any, ...]) -> Any:
    """Return the two ends of each row, which are equal for padding."""
    return xp.where(peaks.priority[:, None] < math.inf, xp.clip(xp.stack(peaks[:2], axis=1), *ends), 0)


def _measure_recurrent_rows(result: line.Result) -> tuple[float, float]:
    """Return the greatest distance between listed recurrent features, and the least distance or width."""
    jumps, peaks = (
        line.Rows(*(column[(rows.priority > 0) & result.searched.contains(rows.low)] for column in rows))
        for rows in (result.jumps, result.peaks)
    )
    gaps = np.diff(np.sort(np.append(jumps.low, peaks.low)))
    widths = np.append(np.diff(np.unique(jumps.low)), peaks.high - peaks.low)
    return gaps.max() if len(gaps) else math.inf, widths.min(initial=math.inf)


def _is_dense(result: line.Result, support: Line) -> bool:
    """True if nodes that resolve the recurrent features everywhere cost less than listing them."""
    period, width = _measure_recurrent_rows(result)
    if np.any(result.jumps.priority > 0):
        return support.discrete and period < MIN_LISTED_PERIOD
    return period < MIN_LISTED_PERIOD * max(width / 2, support.discrete)


def _deduplicate_jumps(jumps: np.ndarray, support: Line) -> np.ndarray:
    jumps = np.unique(jumps)
    tolerance = 0 if support.discrete else 4 * get_precision().eps
    return jumps[np.diff(jumps, prepend=-math.inf) > tolerance * np.abs(jumps)]


def _deduplicate_peaks(peaks: np.ndarray) -> np.ndarray:
    """Drop a peak whose center lies in a narrower one that is at least a quarter as wide."""
    peaks = peaks[np.argsort(peaks[:, 1] - peaks[:, 0])]
    centers, widths, is_kept = peaks.mean(axis=1), peaks[:, 1] - peaks[:, 0], np.full(len(peaks), True)
    for index, (low, high) in enumerate(peaks):
        if is_kept[index]:
            is_covered = (low <= centers) & (centers <= high) & (widths <= 4 * (high - low))
            is_kept[index + 1 :] &= ~is_covered[index + 1 :]
    return peaks[is_kept]


def _pad(rows: np.ndarray, value: Any) -> np.ndarray | None:
    padding = np.full((round_up_to_power_of_two(len(rows)) - len(rows), *rows.shape[1:]), value, rows.dtype)
    return np.concatenate([rows, padding]) if len(rows) else None


def track_jumps(axis: Axis, arrays: dict[int, Any], jumps: Array, switches: Array) -> Array:
    """Move each jump so that its residual stays constant. Two Newton steps give three exact derivatives."""
    residuals, rows = axis.groups[1], axis.select_rows(axis.groups[0])

    def track(jump: Array, switch: Array) -> Array:
        def compute_residual(x: Array) -> Array:
            return axis.program.compute_entries(residuals, arrays, axis.embed(jnp, x))[rows][switch]

        x = lax.stop_gradient(jump)
        for _ in range(2):
            residual, slope = jax.jvp(compute_residual, (x,), (jnp.ones_like(x),))
            moves = (switch >= 0) & (slope != 0) & jnp.isfinite(slope)
            x -= jnp.where(moves, (residual - lax.stop_gradient(residual)) / jnp.where(moves, slope, 1), 0)
        return x

    # phi may not be differentiable at the padding, so that is replaced by a true jump, or by any point.
    substitute = jnp.where(jnp.any(switches >= 0), jumps[jnp.argmax(switches >= 0)], 0.5)
    return jax.vmap(track)(jnp.where(switches >= 0, jumps, substitute), switches)
