"""The narrow features of some functions in several dimensions: jumps along an axis, peaks and ridges."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import get_namespace, is_traced
from expfam_jax.execution.batching import round_up_to_power_of_two
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.integration.search import space
from expfam_jax.integration.search.features import Extrema, NarrowFeatures, PeakProduct, concatenate_optional
from expfam_jax.integration.search.line_features import Axis, find_line_features
from expfam_jax.integration.search.operations import MAX_SCORE
from expfam_jax.integration.search.program import SearchProgram
from expfam_jax.integration.search.quadratics import solve_quadratics
from expfam_jax.integration.search.ridges import Ridges
from expfam_jax.integration.search.switches import Switches
from expfam_jax.integration.search.tables import select_rows
from expfam_jax.supports import CoordinateKind, Line, Simplex, Sphere, Support
from expfam_jax.supports import Interval as IntervalSupport
from expfam_jax.supports.coordinates import CoordinateSystem
from expfam_jax.supports.vectors import Euclidean
from expfam_jax.tracing.graph import Graph
from expfam_jax.tracing.intervals.extension import IntervalExtension
from expfam_jax.tracing.intervals.interval import Interval, is_point, select_bounds

MAX_PEAK_COUNT = 256
"""The most peaks that are listed for each discrete state."""

# A mesh cuts every box at each jump, whatever its mass. Traced jumps need that for their derivatives.
_MAX_AXIS_JUMP_COUNT = 64
# A jump this near a face or a pole, as of a clipped logarithm, is not worth ruling out the grids of a fit.
_MAX_GUARD_DISTANCE = 1e-6
_MAX_PRODUCT_SIZE = 4096
_START_COUNT = 2
_PERIODIC_START_COUNT = 32


class _Objectives(NamedTuple):
    """A row for each function whose minimum may be a peak of phi or h: `sign` times an entry of a node."""

    entries: np.ndarray
    signs: np.ndarray
    is_relative: np.ndarray
    is_periodic: np.ndarray
    max_values: np.ndarray
    """Above this, a minimum is no feature."""

    def select(self, mask: np.ndarray) -> "_Objectives":
        return _Objectives(*(column[mask] for column in self))


def find_space_features(
    program: SearchProgram, switches: Switches, arrays: dict[int, Any], support: Support
) -> NarrowFeatures:
    """Search `support` for the features of `switches`, which depend on `arrays`."""
    features, is_complete = _search_axes(program, switches, arrays, support)
    selection = Selection(program, switches, is_complete)
    ridges = Ridges(arrays, program, switches, is_complete)
    if not selection.nodes or not len(selection.list_objectives().entries):
        return features._replace(ridges=(ridges,)) if switches.phases else features
    if is_traced((arrays, support)):
        extrema = _search_traced(selection, *lax.stop_gradient((arrays, support)))
    else:
        extrema = _search_on_host(selection, arrays, support)
    return features.merge(NarrowFeatures(extrema=(extrema,) if extrema else (), ridges=(ridges,)))


def _search_axes(
    program: SearchProgram, switches: Switches, arrays: dict[int, Any], support: Support
) -> tuple[NarrowFeatures, tuple[bool, ...]]:
    """Search the functions of one coordinate alone.

    Returns:
        Their features, and for each coordinate whether those are all jumps that the mesh is cut at.
    """
    jumps: list[Any] = [None] * support.dimension
    peaks: list[Any] = [None] * support.dimension
    is_complete = [True] * math.prod(support.event_shape)
    for coordinate, axis, line, to_axis in _list_lines(support):
        found = find_line_features(Axis(program, switches, coordinate), arrays, line)
        max_count = math.inf if is_traced(arrays) else _MAX_AXIS_JUMP_COUNT
        is_listed = found.jumps is None or (axis is not None and len(found.jumps) <= max_count)
        if to_axis is not None and isinstance(found.jumps, np.ndarray):
            is_listed &= bool(
                np.any(np.abs(found.jumps[:, None] - line.ends).min(axis=1) > _MAX_GUARD_DISTANCE)
            )
        is_complete[coordinate] = is_listed and found.peaks is None and found.unsearched is None
        if axis is not None and to_axis is None:
            jumps[axis], peaks[axis] = found.jumps if is_listed else None, found.peaks
        elif axis is not None and to_axis is not None and is_listed and found.jumps is not None:
            xp, is_present = get_namespace(found.jumps), found.jumps < 1
            u = to_axis(xp, xp.where(is_present, found.jumps, 0.5))
            jumps[axis] = concatenate_optional(jumps[axis], xp.where(is_present, u, math.inf).ravel())
    counts = [len(rows) for rows in peaks if rows is not None]
    has_product = len(counts) > 1 and math.prod(counts) <= _MAX_PRODUCT_SIZE
    features = NarrowFeatures(
        axis_jumps=tuple(jumps) if any(points is not None for points in jumps) else (),
        extrema=(PeakProduct(tuple(peaks)),) if has_product else (),
    )
    return features, tuple(is_complete)


class Selection(NamedTuple):
    """The switches of a program, without those that depend on one coordinate which `is_complete`."""

    program: SearchProgram
    switches: Switches
    is_complete: tuple[bool, ...]

    @property
    def nodes(self) -> list[int]:
        """The residuals, the arguments and the components."""
        crossings, transitions, components, *_ = self.switches
        return (
            [c.residual for c in crossings] + [t.argument for t in transitions] + [c.node for c in components]
        )

    def list_objectives(self) -> _Objectives:
        """A closed jump surrounds an extremum of its residual, as a peak does one of its argument."""
        crossings, transitions, components, *_ = self.switches
        rows: list[tuple[int, bool, int, float]] = [(0, True, switch.recurrence, 0) for switch in crossings]
        rows += [
            (0, t.is_singular, t.recurrence, math.inf if t.is_singular else MAX_SCORE) for t in transitions
        ]
        rows += [(-component.sign, False, component.recurrence, math.inf) for component in components]
        sign, is_relative, is_periodic, max_values = (
            self.program.repeat_by_entry(self.nodes, column, dtype)
            for column, dtype in zip(
                zip(*rows, strict=True), (int, bool, bool, get_precision().dtype), strict=True
            )
        )
        # The peaks of a `logsumexp` are those of its components.
        is_shifted = (
            [False] * len(crossings) + [t.is_shifted for t in transitions] + [False] * len(components)
        )
        is_selected = self.program.select_entries(self.nodes, self.is_complete)
        is_selected &= ~self.program.repeat_by_entry(self.nodes, is_shifted)
        is_sign, entries = np.nonzero(is_selected & (sign != np.array([[-1], [1]])))
        signs = get_precision().to_array(1 - 2 * is_sign)
        return _Objectives(entries, signs, is_relative[entries], is_periodic[entries], max_values[entries])


class _CoordinateLine(NamedTuple):
    """One coordinate of x."""

    coordinate: int
    axis: int | None
    """The axis that alone sets it, if there is one."""
    line: Line
    to_axis: Callable[[Any, Any], Any] | None = None
    """On a sphere or a simplex: from an array namespace and values of the coordinate to each u there."""


def _list_axis_maps(factor: Sphere | Simplex) -> list[Callable[[Any, Any], Any]]:
    """Return `to_axis` of the leading coordinates, which depend on the first axis of `factor` alone."""
    if isinstance(factor, Simplex):
        maps = [lambda xp, x: xp.log(x / (1 - x)), lambda xp, x: xp.log((1 - x) / x)]
        return maps[: 2 if factor.dimension == 1 else 1]
    if factor.dimension > 1:
        return [lambda xp, x: xp.arcsin(x)]
    return [
        lambda xp, x: xp.stack([xp.arccos(x), -xp.arccos(x)]),
        lambda xp, x: xp.stack([xp.arcsin(x), xp.where(x < 0, -math.pi, math.pi) - xp.arcsin(x)]),
    ]


def _list_lines(support: Support) -> list[_CoordinateLine]:
    """Describe each free coordinate of x."""
    lines: list[_CoordinateLine] = []
    coordinate = axis = 0
    for factor in support.factors:
        size = math.prod(factor.event_shape)
        if isinstance(factor, Sphere | Simplex):
            line = IntervalSupport(-1 if isinstance(factor, Sphere) else 0, 1)
            maps = _list_axis_maps(factor)
            lines += [
                _CoordinateLine(coordinate + index, axis if to_axis else None, line, to_axis)
                for index, to_axis in itertools.zip_longest(range(size), maps)
            ]
        elif not factor.is_enumerable:
            axis_line: Any = IntervalSupport(-math.inf, math.inf) if isinstance(factor, Euclidean) else factor
            lines += [_CoordinateLine(coordinate + index, axis + index, axis_line) for index in range(size)]
        coordinate, axis = coordinate + size, axis + factor.dimension
    return lines


def _search_on_host(selection: Selection, arrays: dict[int, Any], support: Support) -> Extrema | None:
    objectives, system = selection.list_objectives(), CoordinateSystem(support)
    is_linear = np.all(system.get_axis_mask(CoordinateKind.REAL) & ~system.logarithmic_mask)
    degrees = np.where(is_linear, selection.program.list_degrees(selection.nodes), math.inf)[
        objectives.entries
    ]
    # An affine function of u has no minimum.
    is_required = (degrees > 1) & ~_mark_redundant_entries(selection, arrays)[objectives.entries]
    if not is_required.any():
        return None
    objectives, is_quadratic = objectives.select(is_required), degrees[is_required] == 2
    with np.errstate(all="ignore"):
        build_problem = _prepare_problems(selection, arrays, support, np, MAX_PEAK_COUNT)
        results = [
            _find_extrema(
                functools.partial(build_problem, state_index), objectives, is_quadratic, support.dimension
            )
            for state_index in range(_count_distinct_labels(selection, support))
        ]
    count, dimension = (
        round_up_to_power_of_two(max(len(result.centers) for result in results)),
        support.dimension,
    )
    if not count:
        return None
    centers, whitening = (
        np.zeros((len(results), count, *[dimension] * rank), get_precision().dtype) for rank in (1, 2)
    )
    for state_index, result in enumerate(results):
        centers[state_index, : len(result.centers)], whitening[state_index, : len(result.centers)] = result[
            :2
        ]
    return Extrema(centers, whitening, get_precision().to_array([result.max_spacing for result in results]))


def _mark_redundant_entries(selection: Selection, arrays: dict[int, Any]) -> np.ndarray:
    """Return which entries of `selection.nodes` can have no feature of their own.

    The bounds may show that a state is the same for all x. A peak of the maximum of several components is a
    peak of one of them.
    """
    program, (crossings, transitions, components, *_) = selection.program, selection.switches
    infinity = np.full((*program.graph.nodes[0].shape, 1), math.inf, get_precision().dtype)
    (states,) = program.build_enclosure([[c.state for c in crossings]], arrays, np)(
        Interval(-infinity, infinity)
    )
    names = {1: "reduce_max", -1: "reduce_min"}
    is_extreme = [
        (node := program.graph.nodes[component.node]).name == names[component.sign]
        and program.select_entries(node.operands, selection.is_complete).all()
        for component in components
    ]
    nodes = selection.nodes[len(crossings) :]
    is_constant = (states.low == states.high).ravel()
    return np.append(is_constant, program.repeat_by_entry(nodes, [False] * len(transitions) + is_extreme))


def _find_extrema(
    build_problem: Callable[[_Objectives], space.Problem],
    objectives: _Objectives,
    is_quadratic: np.ndarray,
    dimension: int,
) -> Extrema:
    """Solve for the minima that have a closed form, and search for the others."""
    parts, needs_search = [], ~is_quadratic
    if is_quadratic.any():
        minima, needs_search[is_quadratic] = solve_quadratics(build_problem(objectives.select(is_quadratic)))
        parts += [_flatten_minima(minima, np.flatnonzero(is_quadratic))] if minima else []
    if needs_search.any():
        minima = space.search_space(build_problem(objectives.select(needs_search)))
        parts.append(_flatten_minima(minima, np.flatnonzero(needs_search)))
    if not parts:
        return Extrema(np.zeros((0, dimension)), np.zeros((0, dimension, dimension)), math.inf)
    *columns, is_exhausted = zip(*parts, strict=True)
    order = np.argsort(np.concatenate(columns[0]), kind="stable")
    minima = space.Minima._make([*(np.concatenate(column)[order] for column in columns), any(is_exhausted)])
    return _list_extrema(np, minima, objectives, MAX_PEAK_COUNT)


def _flatten_minima(minima: space.Minima, indices: np.ndarray) -> space.Minima:
    """Return a row for each start that has converged, with its objective numbered by `indices`."""
    rows, columns = np.nonzero(minima.values < math.inf)
    u, values, whitening = (a[rows, columns, None] for a in (minima.u, minima.values, minima.whitening))
    objectives, is_incomplete = indices[minima.objectives[rows]], minima.is_incomplete[rows]
    return space.Minima(objectives, u, values, whitening, is_incomplete, minima.is_exhausted)


@cached_jit(static_argnums=0)
def _search_traced(selection: Selection, arrays: dict[int, Any], support: Support) -> Extrema:
    objectives = selection.list_objectives()
    start_count = _PERIODIC_START_COUNT if objectives.is_periodic.any() else 1
    capacity = min(start_count * max(len(np.unique(objectives.entries)), 2), MAX_PEAK_COUNT // 2)
    build_problem = _prepare_problems(selection, arrays, support, jnp, capacity)

    def search(state_index: jax.Array) -> Extrema:
        return _list_extrema(
            jnp, space.search_space(build_problem(state_index, objectives)), objectives, capacity
        )

    return lax.map(search, jnp.arange(_count_distinct_labels(selection, support)))


def _count_distinct_labels(selection: Selection, support: Support) -> int:
    """Return the number of discrete states, or 1 if no switch depends on them."""
    is_listed = np.repeat(
        [f.is_enumerable for f in support.factors], [math.prod(f.event_shape) for f in support.factors]
    )
    masks = selection.program.get_coordinate_masks(selection.nodes)[selection.list_objectives().entries]
    return CoordinateSystem(support).state_count if masks[:, is_listed].any() else 1


def _prepare_problems(
    selection: Selection, arrays: dict[int, Any], support: Support, xp: Any, capacity: int
) -> Callable[[Any, _Objectives], space.Problem]:
    """Return a function from a discrete state and some of the objectives to the problem of their minima."""
    program, dimension, dtype = selection.program, support.dimension, get_precision().dtype
    build_enclosure = functools.cache(lambda *nodes: program.build_enclosure([nodes], arrays, xp))
    enclose_entry: Any = None
    if xp is np:
        enclose_entry = program.build_entry_enclosure(selection.nodes, arrays)
    else:  # its constants are computed outside the loop over the states
        build_enclosure(*selection.nodes)
    chart = Graph(jax.make_jaxpr(_map_to_point)(jax.ShapeDtypeStruct((dimension + 1,), dtype), support))
    inputs = dict(enumerate(jax.tree.leaves(support), 1))
    enclose_point, enclose_limits = (
        IntervalExtension(chart, outputs, inputs, xp, dtype)
        for outputs in (chart.outputs[:1], chart.outputs[1:])
    )
    origin = xp.zeros((dimension + 1, 1), dtype)
    limits = Interval(*(end.low[:, 0] for end in enclose_limits(Interval(origin, origin))))
    start_count = _PERIODIC_START_COUNT if selection.list_objectives().is_periodic.any() else _START_COUNT
    is_angle = CoordinateSystem(support).get_axis_mask(CoordinateKind.SPHERICAL)

    def build_problem(state_index: Any, objectives: _Objectives) -> space.Problem:
        nodes, entries = selection.nodes, objectives.entries
        if xp is np:
            nodes, entries = program.select_nodes(nodes, entries)

        def enclose_x(u: Interval) -> Interval:
            if xp is np and isinstance(support, Euclidean):
                return u.map(lambda bound: bound.reshape(dimension, -1))
            labels = xp.full((1, math.prod(u.low.shape[1:])), state_index, dtype)
            append_labels = lambda bound: xp.concatenate([bound.reshape(dimension, -1), labels])
            return enclose_point(u.map(append_labels))[0]

        def enclose(u: Interval) -> Interval:
            bounds = build_enclosure(*nodes)(enclose_x(u))[0].map(lambda bound: bound[entries])
            bounds = _apply_signs(xp, objectives.signs[:, None], bounds)
            return bounds.map(lambda bound: bound.reshape(len(bound), *u.low.shape[1:]))

        def enclose_selected(indices: Any, u: Interval) -> Interval:
            if xp is not np:  # which objectives are selected is not known while tracing
                return enclose(u).map(lambda bound: bound[indices, xp.arange(len(indices))])
            indices = np.repeat(indices, math.prod(u.low.shape[2:]))
            bounds = enclose_entry(enclose_x(u), objectives.entries[indices])
            return _apply_signs(xp, objectives.signs[indices], bounds).map(
                lambda a: a.reshape(u.low.shape[1:])
            )

        return space.Problem(
            xp,
            enclose,
            enclose_selected,
            objectives.is_relative,
            limits,
            is_angle,
            capacity,
            start_count,
            program.max_entry_count,
        )

    return build_problem


def _apply_signs(xp: Any, signs: Any, a: Interval) -> Interval:
    if is_point(xp, a):
        return a.map(lambda bound: signs * bound)
    return select_bounds(xp, signs < 0, Interval(-a.high, -a.low), a)


def _map_to_point(u_and_label: jax.Array, support: Support) -> tuple[jax.Array, ...]:
    system = CoordinateSystem(support)
    return system.to_points(u_and_label[-1].astype(int), u_and_label[:-1, None])[0][0], *system.limits()


def _list_extrema(xp: Any, minima: space.Minima, objectives: _Objectives, capacity: int) -> Extrema:
    """Keep the distinct minima that are features, the narrowest first."""
    dimension = minima.u.shape[-1]
    max_values, is_periodic = (
        xp.asarray(column)[minima.objectives, None]
        for column in (objectives.max_values, objectives.is_periodic)
    )
    widths = xp.where(
        minima.values < max_values, 1 / xp.linalg.norm(minima.whitening[..., -1, :], axis=-1), math.inf
    )
    is_incomplete = (minima.is_incomplete[:, None] & is_periodic) | minima.is_exhausted
    centers, whitening = minima.u.reshape(-1, dimension), minima.whitening.reshape(-1, dimension, dimension)
    # A minimum repeats an earlier one that lies within its width and is at most twice as wide.
    keys, index = widths.ravel(), np.arange(len(centers))
    distances = xp.linalg.norm((centers[None] - centers[:, None]) @ whitening.swapaxes(-1, -2), axis=-1)
    repeats = (
        (distances < 1) & (index < index[:, None]) & (keys <= 2 * keys[:, None]) & (keys[:, None] <= 2 * keys)
    )
    keys = xp.where(xp.any(repeats, axis=1), math.inf, xp.log(keys))
    kept, is_dropped = select_rows(xp, keys, min(capacity, len(keys)))
    unlisted = xp.concatenate(
        [xp.where(is_incomplete, widths, math.inf).ravel(), xp.where(is_dropped, widths.ravel(), math.inf)]
    )
    is_present = keys[kept, None] < math.inf
    return Extrema(
        xp.where(is_present, centers[kept], 0),
        xp.where(is_present[..., None], whitening[kept], 0),
        xp.min(unlisted, initial=math.inf),
    )
