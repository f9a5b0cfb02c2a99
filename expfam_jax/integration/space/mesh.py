"""A mesh of boxes in several dimensions, extended where it truncates mass and bisected where inaccurate."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.precision import MOMENT_TOLERANCE_FACTOR, get_precision
from expfam_jax.core.pytree import get_namespace, select_tree
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.space import cells, enclosure, modes
from expfam_jax.integration.space.cells import Box, BoxEstimate
from expfam_jax.integration.space.modes import AffineMap, LogDensity, Peaks
from expfam_jax.integration.space.peaks import MAX_RESOLVED_WIDTHS, PeakShapes, add_extrema
from expfam_jax.integration.space.resolution import get_features
from expfam_jax.supports import CoordinateKind
from expfam_jax.supports.coordinates import CoordinateSystem

BLOCK_SIZE = 8
"""The number of boxes that are evaluated at once."""
# The first box extends 7.5 standard deviations, where a normal density is negligible.
_INITIAL_HALF_WIDTH = 1.65
# This step in t is short relative to a box, and long relative to rounding.
_BOUNDARY_STEP = 1e-3
# The mesh grows to include a breakpoint up to this t, which is 1e11 standard deviations.
_MAX_BREAKPOINT = 25
# An unresolved box overestimates the mass past its faces, and a needless slab may hold the neck of a funnel,
# which cannot be resolved. So larger errors of boxes are reduced before a truncation error up to this.
_MAX_DEFERRED_ERROR = 1e-3


class Cell(NamedTuple):
    """A box, its estimate, and the axis and position at which it would be bisected."""

    box: Box
    estimate: BoxEstimate
    axis: Array
    middle: Array
    """The position of the split, or NaN if the box cannot be bisected."""


class Mesh(NamedTuple):
    """Stacked cells, of which the first `used_count` tile `bounds`. Each discrete state has its own map."""

    affine_maps: AffineMap
    bounds: Array
    cells: Cell
    used_count: Array
    diverges: Array
    errors: cells.Errors
    """The errors summed over the mesh."""

    @property
    def log_total(self) -> Array:
        """The log of the total mass."""
        return jax.nn.logsumexp(self.cells.estimate.log_mass)


class _Modes(NamedTuple):
    """The peaks of one discrete state, in t."""

    t: Array
    log_density: Array
    widths: Array
    log_boundary_density: Array
    """The log density at the highest peak if the integrand is not representable beside it, or else -inf."""
    prominence: Array
    """The increase of the log density on the ridges that the ascents started on."""
    peak_shapes: PeakShapes | None
    """The shapes of the peaks, if the integrand has some that an adjacent box could miss."""
    required_bounds: Array | None
    """If the log integrand is a polynomial, the sides outside which branch and bound found no mass."""


class _RefinementState(NamedTuple):
    mesh: Mesh
    cell_errors: Array
    """The error that bisecting each cell could remove."""
    face_errors: Array
    """The error that extending each side of each discrete state's bounds could remove."""


def index_tree(tree: Any, index: Any) -> Any:
    """Return `leaf[index]` for each leaf of `tree`."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def refine_mesh(first_statistic: int, integrand: Integrand, eta: Array) -> Mesh:
    """Refine a mesh for log Z, and for the moments from `first_statistic` on, until its slots are used."""
    system, tolerance = CoordinateSystem(integrand.support), get_precision().cubature_tolerance / 2
    slot_capacity = (256, 2048, 2048)[system.dimension - 1] + (16, 32, 128)[system.dimension - 1] * (
        system.state_count - 1
    )
    degree = enclosure.find_polynomial_degree(integrand, first_statistic or None)
    is_polynomial = enclosure.is_real_polynomial(integrand, first_statistic or None)
    affine_maps, located_modes, diverges = lax.map(
        functools.partial(_search_state, integrand, eta, degree, is_polynomial),
        jnp.arange(system.state_count),
    )

    @jax.jit  # so that finding the shapes and running share one trace
    @functools.partial(jax.vmap, in_axes=(None, None, None, None, 0))
    def evaluate_cells(
        integrand: Integrand, eta: Array, affine_maps: AffineMap, located_modes: _Modes, box: Box
    ) -> Cell:
        density = LogDensity(integrand, eta, box.state_index)
        affine_map, state_modes = index_tree((affine_maps, located_modes), box.state_index)
        # A polynomial has one mode or exact bounds. The modes of any other must show in its samples.
        max_value = None if is_polynomial else jnp.max(located_modes.log_density)
        return _evaluate_cell(density, affine_map, state_modes, box, degree, max_value)

    def refine_step(state: _RefinementState) -> _RefinementState:
        """Evaluate a block of boxes: slabs that extend the bounds if needed, and otherwise halves."""
        mesh = state.mesh
        min_face_error: Array | float = tolerance / 30
        if not is_polynomial:
            min_face_error = jnp.clip(jnp.max(state.cell_errors), min_face_error, _MAX_DEFERRED_ERROR)
        is_extending = jnp.max(state.face_errors) > min_face_error
        slabs, slab_indices, bounds = _build_slabs(system, mesh, state.face_errors, min_face_error)
        boxes, indices = select_tree(
            is_extending, (slabs, slab_indices), _bisect_cells(mesh, state.cell_errors, tolerance / 100)
        )
        new_cells = evaluate_cells(integrand, eta, affine_maps, located_modes, boxes)
        all_cells = jax.tree.map(
            lambda old, new: old.at[indices].set(new, mode="drop"), mesh.cells, new_cells
        )
        used_count = jnp.maximum(mesh.used_count, jnp.max(jnp.where(indices < slot_capacity, indices + 1, 0)))
        return _sum_errors(
            integrand,
            mesh._replace(bounds=bounds, cells=all_cells, used_count=used_count),
            located_modes,
            first_statistic,
        )

    def should_continue(state: _RefinementState) -> Array:
        is_inaccurate = (jnp.sum(state.cell_errors) > tolerance) | (
            jnp.max(state.face_errors) > tolerance / 30
        )
        return is_inaccurate & (state.mesh.used_count + BLOCK_SIZE <= slot_capacity) & ~state.mesh.diverges

    bounds = jnp.full((system.state_count, 2, system.dimension), jnp.nan, eta.dtype)
    sample = evaluate_cells.eval_shape(
        integrand, eta, affine_maps, located_modes, Box(jnp.zeros(BLOCK_SIZE, int), bounds[[0] * BLOCK_SIZE,])
    )
    empty = jax.tree.map(lambda leaf: jnp.zeros((slot_capacity, *leaf.shape[1:]), leaf.dtype), sample)
    nan_errors = cells.Errors(jnp.nan * eta[0], jnp.nan * eta, jnp.nan * eta)
    empty = empty._replace(estimate=empty.estimate.clear_mass())
    mesh = Mesh(affine_maps, bounds, empty, jnp.zeros((), int), jnp.any(diverges), nan_errors)
    return lax.while_loop(
        should_continue, refine_step, _RefinementState(mesh, 0 * empty.middle, jnp.ones_like(bounds))
    ).mesh


def _sum_errors(
    integrand: Integrand, mesh: Mesh, located_modes: _Modes, first_statistic: int
) -> _RefinementState:
    """Sum the errors. Mass beyond the bounds is estimated from the faces, peaks and breakpoints there."""
    system, (box, estimate, _, middle) = CoordinateSystem(integrand.support), mesh.cells
    (min_t, max_t), log_total = _get_limits(system), mesh.log_total
    # There is no mass beyond a finite endpoint of the integers, or beyond the range of an angle.
    sides = jnp.stack([min_t, max_t])
    is_closed = (
        (mesh.bounds == sides)
        & ~system.get_axis_mask(CoordinateKind.REAL)
        & (jnp.abs(sides) < 1 / get_precision().eps)
    )
    is_exposed = (box.sides == mesh.bounds[box.state_index]) & ~is_closed[box.state_index]
    faces, weighted = (
        jnp.where(is_exposed, jnp.exp(logs - log_total), 0)
        for logs in (estimate.log_faces, estimate.log_weighted_faces)
    )
    box_errors, leverage = cells.weight_errors(estimate, log_total)
    missed = jax.vmap(functools.partial(_bound_outside_density, integrand))(
        mesh.affine_maps, located_modes, mesh.bounds
    )
    missed = jnp.where(is_closed, 0, jnp.exp(jnp.minimum(missed - log_total, 0)))
    outside = jnp.sum(weighted, axis=(1, 2))[:, None]
    errors = cells.Errors(
        jnp.sum(box_errors.mass)
        + jnp.sum(faces)
        + jnp.sum(missed)
        + jnp.sum(jnp.exp(located_modes.log_boundary_density - log_total)),
        jnp.sum(box_errors.mean + outside * leverage.mean, axis=0),
        jnp.sum(box_errors.variance + outside * leverage.variance, axis=0),
    )
    cell_errors = (
        box_errors.mass
        + jnp.max((box_errors.mean + box_errors.variance)[:, first_statistic:], axis=1)
        / MOMENT_TOLERANCE_FACTOR
    )
    max_leverage = jnp.max((leverage.mean + leverage.variance)[:, first_statistic:], axis=1)[:, None, None]
    face_errors = missed.at[box.state_index].add(faces + weighted * max_leverage / MOMENT_TOLERANCE_FACTOR)
    if get_features(integrand).ridges:
        log_amplitude = estimate.log_amplitude[:, None, None]
        face_errors = face_errors.at[box.state_index].add(
            jnp.where(is_exposed, jnp.exp(estimate.log_faces - log_total + log_amplitude), 0)
        )
    is_at_limit = mesh.bounds == sides
    is_divergent = jnp.sum(jnp.where(is_at_limit[box.state_index], faces, 0)) > 0.5
    return _RefinementState(
        mesh._replace(errors=errors, diverges=is_divergent & (jnp.max(estimate.rounding_error) < 1e-3)),
        jnp.where(jnp.isnan(middle + cell_errors), 0, cell_errors),
        jnp.where(
            jnp.isnan(mesh.bounds),
            2,
            jnp.where(is_at_limit | jnp.isnan(face_errors), 0, jnp.minimum(face_errors, 1)),
        ),
    )


def _search_state(
    integrand: Integrand, eta: Array, degree: int | None, is_polynomial: bool, state_index: Array
) -> tuple[AffineMap, _Modes, Array]:
    density = LogDensity(integrand, eta, state_index)
    system = density.system
    candidate_count = (256, 8192, 32768)[system.dimension - 1] // min(system.state_count, 16)
    affine_map, peaks, prominence = modes.find_modes(
        density, 32 if system.state_count <= 8 else 16, candidate_count, seeks_outliers=not is_polynomial
    )
    located_modes = _convert_peaks(density, affine_map, peaks, prominence)
    if degree is not None:
        bounds = enclosure.enclose_mass(density, affine_map, peaks, degree, _list_face_positions())
        located_modes = located_modes._replace(required_bounds=bounds)
    return affine_map, located_modes, modes.has_divergent_ascent(density, peaks)


def _compute_growth(t: Any) -> Any:
    """Return the thickness of the slab that extends a face at `t` on a real axis."""
    return get_namespace(t).maximum(abs(t) / 2, 1)


def _get_max_real_t() -> float:
    return math.log(get_precision().huge) / 10


def _list_face_positions() -> np.ndarray:
    """Return each |t| at which a face of the mesh can lie on a real axis, in increasing order."""
    positions = [np.array(_INITIAL_HALF_WIDTH)]
    while positions[-1] < _get_max_real_t():
        positions.append(positions[-1] + _compute_growth(positions[-1]))
    return np.minimum(positions, _get_max_real_t())


def _convert_peaks(density: LogDensity, affine_map: AffineMap, peaks: Peaks, prominence: Array) -> _Modes:
    min_t, max_t = _get_limits(system := density.system)
    peak_shapes = None
    if get_features(density.integrand).extrema:
        peaks, peak_shapes = add_extrema(density, affine_map, peaks)
    t = jnp.clip(
        jnp.nan_to_num(cells.map_to_t(system, affine_map, peaks.u.T)), min_t[:, None] - 1, max_t[:, None] + 1
    )
    slopes = jnp.where(system.get_axis_mask(CoordinateKind.REAL)[:, None], cells.STRETCH * jnp.cosh(t), 1)
    curvatures = jnp.einsum(
        "ia,pij,ja->ap", affine_map.matrix, peaks.curvature, affine_map.matrix, precision="highest"
    )
    widths = 1 / (slopes * jnp.sqrt(jnp.maximum(curvatures, 0)))
    widths = jnp.where(
        system.get_axis_mask(CoordinateKind.INTEGER)[:, None],
        jnp.maximum(widths, cells.NODE_COUNT / MAX_RESOLVED_WIDTHS),
        widths,
    )
    return _Modes(
        t,
        peaks.height + cells.map_to_u(system, affine_map, t)[1] + 3,
        widths,
        _measure_boundary_density(density, affine_map),
        prominence,
        peak_shapes,
        None,
    )


def _measure_boundary_density(density: LogDensity, affine_map: AffineMap) -> Array:
    """Return the log density beside the center if a point there is invalid, and otherwise -inf.

    Faces of boxes pass through the center, so no box has nodes on both sides of such a boundary.
    """
    is_real = density.system.get_axis_mask(CoordinateKind.REAL)
    steps = get_precision().to_array(np.hstack([np.diag(is_real), -1.0 * np.diag(is_real)]) * _BOUNDARY_STEP)
    evaluation = cells.evaluate_density(
        density, affine_map, jnp.where(is_real, 0, affine_map.center)[:, None] + steps
    )
    return jnp.where(jnp.any(evaluation.is_invalid), jnp.max(evaluation.values), -jnp.inf)


def _get_limits(system: CoordinateSystem) -> tuple[Array, Array]:
    """Return the minimum and the maximum t of any box."""
    (low, high), is_real = system.limits(), system.get_axis_mask(CoordinateKind.REAL)
    max_t, max_integer = jnp.log(get_precision().huge) / 10, 1 / get_precision().eps
    low, high = (
        jnp.maximum(low, -max_integer),
        jnp.minimum(high + system.get_axis_mask(CoordinateKind.INTEGER), max_integer),
    )
    return jnp.where(is_real, -max_t, low), jnp.where(is_real, max_t, high)


def locate_breakpoints(integrand: Integrand, affine_map: AffineMap) -> dict[int, Array]:
    """Return the breakpoints in t of each axis that has some. Such an axis is not sheared."""
    system = CoordinateSystem(integrand.support)
    scales, is_real = (
        cells.STRETCH * jnp.diagonal(affine_map.matrix),
        system.get_axis_mask(CoordinateKind.REAL),
    )
    return {
        axis: jnp.arcsinh((u - affine_map.center[axis]) / scales[axis]) if is_real[axis] else u
        for axis, u in enumerate(system.locate_breakpoints(get_features(integrand).axis_jumps))
        if u is not None
    }


def _bound_outside_density(
    integrand: Integrand, affine_map: AffineMap, located_modes: _Modes, bounds: Array
) -> Array:
    """Return for each side of `bounds` the log density of the highest peak past it.

    It is inf if a breakpoint or a side of the required bounds lies past it.
    """
    outward = get_precision().to_array([-1, 1])[:, None, None]
    logs = jnp.max(
        jnp.where(outward * (located_modes.t - bounds[..., None]) > 0, located_modes.log_density, -jnp.inf),
        axis=2,
    )
    if located_modes.required_bounds is not None:
        is_short = outward[:, 0] * (located_modes.required_bounds - bounds) > _BOUNDARY_STEP
        logs = jnp.where(is_short, jnp.inf, logs)
    for axis, t in locate_breakpoints(integrand, affine_map).items():
        is_near = jnp.abs(t) < (
            _MAX_BREAKPOINT
            if CoordinateSystem(integrand.support).get_axis_mask(CoordinateKind.REAL)[axis]
            else jnp.inf
        )
        has_breakpoint = jnp.any((outward[:, 0] * (t - bounds[:, axis, None]) > 0) & is_near, axis=1)
        logs = logs.at[:, axis].max(jnp.where(has_breakpoint, jnp.inf, -jnp.inf))
    return logs


def _select_largest(sizes: Array, count: int, threshold: Array | float) -> tuple[Array, Array]:
    """Return the indices of the `count` largest `sizes`, and a mask of those that need refinement."""
    sizes = jnp.pad(jnp.minimum(sizes, 1e30).astype(jnp.float32), (0, max(0, count - len(sizes))))
    largest, indices = lax.top_k(sizes, count)
    return indices.astype(int), (largest > jnp.maximum(1e-3 * largest[0], threshold)).at[0].set(True)


def _build_slabs(
    system: CoordinateSystem, mesh: Mesh, face_errors: Array, min_error: Array | float
) -> tuple[Box, Array, Array]:
    """Return a first box or a slab for the states with most truncation, their slots, and the new bounds."""
    (low, high), is_integer = _get_limits(system), system.get_axis_mask(CoordinateKind.INTEGER)
    state_indices, is_needed = _select_largest(jnp.max(face_errors, axis=(1, 2)), BLOCK_SIZE, min_error)
    is_needed &= jnp.max(face_errors) > min_error

    def extend_bounds(old: Array, center: Array, face_errors: Array) -> tuple[Array, Array]:
        start = jnp.clip(center - cells.NODE_COUNT // 2, low, high - cells.NODE_COUNT)
        first_box = jnp.where(
            is_integer, jnp.stack([start, start + cells.NODE_COUNT]), jnp.stack([low, high])
        )
        first_box = jnp.where(
            system.get_axis_mask(CoordinateKind.REAL),
            get_precision().to_array([[-_INITIAL_HALF_WIDTH], [_INITIAL_HALF_WIDTH]]),
            first_box,
        )
        growth = jnp.where(
            is_integer, jnp.maximum(jnp.abs(old - center), cells.NODE_COUNT), _compute_growth(old)
        )
        is_selected = (jnp.arange(face_errors.size) == jnp.argmax(face_errors)).reshape(face_errors.shape)
        new = jnp.where(
            is_selected, jnp.clip(old + get_precision().to_array([[-1], [1]]) * growth, low, high), old
        )
        return select_tree(
            jnp.isnan(old), (first_box, first_box), (jnp.where(is_selected[::-1], old[::-1], new), new)
        )

    sides, bounds = jax.vmap(extend_bounds)(
        *index_tree((mesh.bounds, mesh.affine_maps.center, face_errors), state_indices)
    )
    indices = jnp.where(is_needed, mesh.used_count + jnp.arange(BLOCK_SIZE), len(mesh.cells.axis))
    return (
        Box(state_indices, sides),
        indices,
        mesh.bounds.at[jnp.where(is_needed, state_indices, system.state_count)].set(bounds, mode="drop"),
    )


def _bisect_cells(mesh: Mesh, cell_errors: Array, min_error: float) -> tuple[Box, Array]:
    """Return the halves of the cells with the largest errors, and their slots."""
    worst_index, is_needed = _select_largest(cell_errors, BLOCK_SIZE // 2, min_error)
    (state_indices, sides), _, axes, middles = index_tree(mesh.cells, worst_index)
    rows = jnp.arange(len(worst_index))
    halves = jnp.concatenate([sides.at[rows, side, axes].set(middles) for side in (0, 1)])
    indices = jnp.where(
        jnp.tile(is_needed, 2), jnp.append(worst_index, mesh.used_count + rows), len(cell_errors)
    )
    return Box(jnp.tile(state_indices, 2), halves), indices


def _evaluate_cell(
    density: LogDensity,
    affine_map: AffineMap,
    located_modes: _Modes,
    box: Box,
    degree: int | None,
    max_value: Array | None,
) -> Cell:
    estimate, log_errors = cells.assess_box(density, affine_map, box, located_modes.prominence, max_value)
    low, high = box.sides
    if located_modes.peak_shapes is None:
        is_inside = jnp.all((low[:, None] <= located_modes.t) & (located_modes.t <= high[:, None]), axis=0)
        is_narrow = is_inside & ((high - low)[:, None] > MAX_RESOLVED_WIDTHS * located_modes.widths)
        log_missed = jnp.max(jnp.where(is_narrow, located_modes.log_density, -jnp.inf), axis=1)
    else:
        log_missed = located_modes.peak_shapes.bound_log_masses(density.system, box)
    if degree is not None:
        log_bound, should_split = enclosure.bound_box_mass(
            density, affine_map, box, degree, estimate.max_log_density
        )
        log_missed = jnp.where(should_split, log_bound, jnp.fmin(log_missed, log_bound))
        estimate = estimate._replace(log_missed=jnp.fmin(estimate.log_missed, log_bound))
    # Lengths are multiples of the node count, so that exact boxes use all their nodes.
    is_integer = density.system.get_axis_mask(CoordinateKind.INTEGER)
    middles = jnp.where(
        is_integer, low + cells.NODE_COUNT * jnp.ceil((high - low) / (2 * cells.NODE_COUNT)), (low + high) / 2
    )
    middles = jnp.where(high - middles > 64 * get_precision().eps * (1 + jnp.abs(middles)), middles, jnp.nan)
    for axis, t in locate_breakpoints(density.integrand, affine_map).items():
        margin = 16 * get_precision().eps * jnp.abs(t)
        gaps = jnp.where(
            (low[axis] + margin < t) & (t < high[axis] - margin),
            jnp.abs(2 * t - low[axis] - high[axis]),
            jnp.inf,
        )
        middles = middles.at[axis].set(jnp.where(jnp.min(gaps) < jnp.inf, t[jnp.argmin(gaps)], middles[axis]))
        log_missed = log_missed.at[axis].max(jnp.where(jnp.min(gaps) < jnp.inf, jnp.inf, -jnp.inf))
    worst_index = jnp.argmax(jnp.fmax(log_errors, log_missed))
    estimate = estimate._replace(log_missed=jnp.maximum(estimate.log_missed, jnp.max(log_missed)))
    return Cell(box, estimate, worst_index, middles[worst_index])
