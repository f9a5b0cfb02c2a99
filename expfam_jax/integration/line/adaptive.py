"""A mesh of panels on a line, refined where the error is largest."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from expfam_jax.core.autodiff import attach_jvp
from expfam_jax.core.precision import get_precision
from expfam_jax.execution.vectorize import make_sequential
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.line.axes import Axis, Sample, build_axis
from expfam_jax.integration.line.moving_edges import build_kink_sentinel, find_edge_switches
from expfam_jax.integration.line.panels import SegmentEstimate, assess_panel
from expfam_jax.integration.line.tails import (
    Tail,
    TailDiagnosis,
    evaluate_last_points,
    extrapolate_values,
    find_tails,
)
from expfam_jax.integration.line.unsearched import add_unsearched_mass, select_cuts
from expfam_jax.integration.rule import Rule

# This many panels hold 6,000 integers summed one by one, or about eight jumps that only sampling finds.
_BASE_SLOT_COUNT = 216
# Refinement ends this factor below the tolerance, since the error estimate is itself approximate.
_TOLERANCE_MARGIN = 30
# An edge beyond this |u| toward a finite endpoint has the derivatives of that endpoint.
_ENDPOINT_COORDINATE = 7.9
_BLOCK_SIZE = 32
_MIN_PANEL_STEPS = 16
# The first panels have several nodes in a peak that is wider than this in u, up to |u| = 10.
_MIN_SAMPLED_WIDTH = 0.5


class Panels(NamedTuple):
    """Stacked panels in arbitrary order. An unused slot has `low == high`."""

    low: Array
    high: Array
    sample: Sample
    estimate: SegmentEstimate
    cuts: Array


Criterion = Callable[[Panels, Tail, TailDiagnosis], Array]
"""A function from the fields of a mesh to each panel's contribution to the error."""


class Mesh(NamedTuple):
    """Panels, and the two tails beyond them."""

    panels: Panels
    tails: Tail
    diagnoses: TailDiagnosis

    def build_rule(self) -> Rule:
        """Return the rule on all nodes: those of each panel in turn, and then those of the tails."""
        segments = self.panels.sample, self.tails
        integrand_values = [
            jnp.swapaxes(segment.integrand_values, 0, 1).reshape(segment.integrand_values.shape[1], -1)
            for segment in segments
        ]
        weights = [segment.weights.reshape(-1) for segment in segments]
        return Rule.from_values(jnp.concatenate(integrand_values, axis=1), jnp.log(jnp.concatenate(weights)))


def count_slots(integrand: Integrand) -> int:
    """Return the maximum number of panels in a mesh for `integrand`."""
    breakpoints, features = integrand.all_breakpoints, integrand.features
    assert features is not None
    # Between periodic jumps on the integers, a range may be too short to interpolate.
    slots_per_jump = 8 if integrand.support.discrete and features.unsearched else 3
    edge_count = 0 if features.peaks is None else features.peaks.size
    jump_count = 0 if breakpoints is None else len(breakpoints)
    return _BASE_SLOT_COUNT + max(features.panel_count, edge_count) + slots_per_jump * jump_count


def build_mesh(
    integrand: Integrand,
    eta: Array,
    extra_breakpoints: Array | None,
    criterion: Criterion,
    split_evenly: bool,
) -> Mesh:
    """Refine a mesh until `criterion` is below the tolerance or all slots are used.

    `extra_breakpoints` are additional edges, padded with NaN, and `split_evenly` is passed to `assess_panel`.
    The mesh is chosen without derivatives. Its integrand values have derivatives in the arrays that
    `integrand` holds.
    """
    return attach_derivatives(
        integrand, refine_mesh(integrand, eta, extra_breakpoints, criterion, split_evenly)
    )


def refine_mesh(
    integrand: Integrand,
    eta: Array,
    extra_breakpoints: Array | None,
    criterion: Criterion,
    split_evenly: bool,
) -> Mesh:
    """Return the mesh of `build_mesh` without derivatives. `criterion` may be a `Partial` with arrays."""
    criterion = criterion if isinstance(criterion, Partial) else Partial(criterion)
    return make_sequential(functools.partial(_refine, split_evenly))(
        *lax.stop_gradient((criterion, integrand, eta, extra_breakpoints))
    )


def attach_derivatives(integrand: Integrand, mesh: Mesh) -> Mesh:
    """Give the edges and values of a refined mesh their derivatives in the arrays that `integrand` holds."""
    panels, tails, diagnoses = mesh
    stored = panels.low, panels.high, panels.sample.integrand_values, tails.edge, tails.integrand_values
    low, high, integrand_values, edges, tail_values = attach_jvp(stored, _resample, integrand, mesh)
    panels = panels._replace(
        low=low, high=high, sample=panels.sample._replace(integrand_values=integrand_values)
    )
    return Mesh(panels, tails._replace(edge=edges, integrand_values=tail_values), diagnoses)


class _RefinementState(NamedTuple):
    panels: Panels
    used_count: Array
    worst_index: Array
    error: Array


def _refine(
    split_evenly: bool,
    criterion: Criterion,
    integrand: Integrand,
    eta: Array,
    extra_breakpoints: Array | None,
) -> Mesh:
    axis, slot_capacity = build_axis(integrand), count_slots(integrand)
    tails, diagnoses = find_tails(integrand, axis, eta)
    edges = _build_initial_edges(
        integrand, axis, [*_list_feature_edges(integrand, axis), extra_breakpoints], tails.edge, slot_capacity
    )
    initial_count, offsets = jnp.sum(edges[:-1] < edges[1:]), jnp.arange(3)

    @jax.jit  # so that finding the shapes and running share one trace
    @functools.partial(jax.vmap, in_axes=(None, None, None, 0, 0))
    def evaluate_panels(integrand: Integrand, axis: Axis, eta: Array, low: Array, high: Array) -> Panels:
        sample = axis.sample_panel(integrand, low, high)
        estimate, cuts = assess_panel(sample, eta, split_evenly)
        cuts = axis.select_cuts(low, high, cuts)
        if integrand.features and integrand.features.unsearched:
            estimate, log_masses = add_unsearched_mass(integrand, eta, sample, estimate)
            if integrand.features.is_recurrent:
                cuts = select_cuts(integrand, axis, (low, high), sample.points, log_masses, cuts)
        return Panels(low, high, sample, estimate, cuts)

    def find_worst_panel(panels: Panels) -> tuple[Array, Array]:
        errors = jnp.where(jnp.isnan(panels.cuts[:, 0]), 0, criterion(panels, tails, diagnoses))
        return jnp.argmax(errors), jnp.where(jnp.any(diagnoses.diverges), 0, jnp.sum(errors))

    def refine_step(state: _RefinementState) -> _RefinementState:
        """Evaluate three panels: the next initial ones, or else the thirds of the one with most error."""
        panels, used_count, worst_index, error = state
        is_initial = used_count < initial_count
        split_edges = jnp.concatenate(
            [panels.low[worst_index, None], panels.cuts[worst_index], panels.high[worst_index, None]]
        )
        bounds = jnp.where(is_initial, lax.dynamic_slice_in_dim(edges, used_count, 4), split_edges)
        indices = jnp.where(
            is_initial, used_count + offsets, jnp.where(offsets == 0, worst_index, used_count + offsets - 1)
        )
        new_panels = evaluate_panels(integrand, axis, eta, bounds[:-1], bounds[1:])
        panels = jax.tree.map(lambda old, new: old.at[indices].set(new), panels, new_panels)
        used_count = indices[-1] + 1
        return _RefinementState(
            panels,
            used_count,
            *lax.cond(used_count < initial_count, lambda _: (worst_index, error), find_worst_panel, panels),
        )

    def should_continue(state: _RefinementState) -> Array:
        return (state.used_count < initial_count) | (
            state.error > get_precision().tolerance / _TOLERANCE_MARGIN
        ) & (state.used_count + 2 <= slot_capacity)

    shapes = evaluate_panels.eval_shape(integrand, axis, eta, edges[:3], edges[:3])
    empty = jax.tree.map(lambda leaf: jnp.zeros((slot_capacity, *leaf.shape[1:]), leaf.dtype), shapes)
    empty = empty._replace(
        estimate=empty.estimate._replace(log_mass=jnp.full(slot_capacity, -jnp.inf, eta.dtype))
    )
    start = _RefinementState(empty, 0 * initial_count, 0 * initial_count, jnp.zeros((), eta.dtype))
    return Mesh(lax.while_loop(should_continue, refine_step, start).panels, tails, diagnoses)


def _list_feature_edges(integrand: Integrand, axis: Axis) -> list[Any]:
    """Return arrays of edges, with None for an empty one and NaN for an edge that is not needed."""
    features, edges = integrand.features, [integrand.all_breakpoints]
    assert features is not None
    if features.peaks is not None:
        low, high = axis.chart.to_coordinate(jnp.asarray(features.peaks)).T
        is_wide = high - low > _MIN_SAMPLED_WIDTH * jnp.maximum(1, jnp.minimum(abs(low), abs(high)) / 10)
        is_wide &= jnp.isfinite(high - low)
        edges.append(jnp.where(is_wide[:, None], jnp.nan, features.peaks).ravel())
    if features.unsearched is not None:
        edges.append(features.unsearched.edges)
    return edges


def _build_initial_edges(
    integrand: Integrand, axis: Axis, extra_edges: list[Any], ends: Array, slot_capacity: int
) -> Array:
    """Return distinct sorted edges from one of `ends` to the other, padded with the last."""
    low, high = ends
    inner = jnp.concatenate(
        [axis.build_initial_edges(), *(extra for extra in extra_edges if extra is not None)]
    )
    if integrand.features and integrand.features.jumps is not None and not integrand.support.discrete:
        # A panel of a few floating-point steps would have its nodes on the wrong side of the jump.
        jumps = jnp.asarray(integrand.all_breakpoints)
        is_near = jnp.abs(inner[:, None] - jumps) <= _MIN_PANEL_STEPS * get_precision().eps * jnp.abs(
            inner[:, None]
        )
        inner = jnp.where(
            jnp.any(is_near, axis=1) & jnp.isfinite(inner), jumps[jnp.argmax(is_near, axis=1)], inner
        )
    inner = jnp.where(jnp.isnan(inner), high, jnp.clip(axis.round_edge(inner), low, high))
    edges = jnp.unique(jnp.append(inner, low), size=slot_capacity, fill_value=high)
    return jnp.append(edges, high).astype(low.dtype)


def _resample(integrand: Integrand, mesh: Mesh) -> tuple[Array, ...]:
    """Recompute the edges and values that depend on `integrand`.

    A segment with negligible mass is replaced by the heaviest panel, since phi may overflow on it.
    """
    panels, tails, diagnoses = mesh
    axis, heaviest = build_axis(integrand), jnp.argmax(panels.estimate.log_mass)
    negligible = panels.estimate.log_mass[heaviest] + jnp.log(get_precision().tiny) / 2
    is_active = panels.estimate.log_mass > negligible
    detached = jnp.concatenate(
        [jnp.where(is_active, edge, edge[heaviest]) for edge in (panels.low, panels.high)]
    )
    perturbed = _attach_edge_derivatives(integrand, axis, detached)
    if edge_switches := find_edge_switches(integrand, panels.low, panels.high, is_active):
        perturbed = edge_switches.move(integrand, detached, perturbed)
    low, high = jnp.split(perturbed, 2)
    integrand_values = _sample_active_panels(integrand, axis, low, high, is_active)
    if edge_switches:
        integrand_values = integrand_values.at[heaviest].add(edge_switches.sentinel)
    is_inner = is_active & (panels.low > tails.edge[0])
    if (sentinel := build_kink_sentinel(integrand, panels.low, is_inner)) is not None:
        integrand_values = integrand_values.at[heaviest].add(sentinel)

    is_active = diagnoses.estimate.log_mass > negligible
    edges = _attach_edge_derivatives(
        integrand, axis, jnp.where(is_active, tails.edge, panels.sample.points[heaviest, 16])
    )
    step_sizes = jnp.where(is_active, tails.step_size, 0)
    last, gaps = jax.vmap(evaluate_last_points, (None, None, 0, 0))(integrand, axis, edges, step_sizes)
    return (
        low,
        high,
        integrand_values,
        edges,
        jax.vmap(extrapolate_values)(last, jnp.where(is_active[:, None], gaps, 1), tails.rate),
    )


def _sample_active_panels(
    integrand: Integrand, axis: Axis, low: Array, high: Array, is_active: Array
) -> Array:
    """Return the integrand values of the panels. If features have added slots, skip unused blocks."""
    features = integrand.features
    assert features is not None
    # Derivatives need only the first-order correction for the rounding of x.
    integrand = integrand._replace(features=features._replace(peaks=None))
    sample = lambda low, high: (
        jax.vmap(axis.sample_panel, (None, 0, 0))(integrand, low, high).integrand_values
    )
    if features.jumps is None and features.peaks is None:
        return sample(low, high)

    def sample_block(block: tuple[Array, ...]) -> Array:
        empty = jax.eval_shape(sample, *block[:2])
        return lax.cond(jnp.any(block[2]), sample, lambda *_: jnp.zeros_like(empty), *block[:2])

    padding = 0, -len(low) % _BLOCK_SIZE
    blocks = tuple(
        jnp.pad(array, padding, mode="edge").reshape(-1, _BLOCK_SIZE) for array in (low, high, is_active)
    )
    return lax.collapse(lax.map(jax.checkpoint(sample_block), blocks), 0, 2)[: len(low)]


def _attach_edge_derivatives(integrand: Integrand, axis: Axis, edges: Array) -> Array:
    """Return `edges` with the derivatives of the breakpoint that each lies on, or of a nearby endpoint."""
    if integrand.support.discrete:
        return edges
    u = lax.stop_gradient(axis.chart.to_coordinate(edges))
    low, high = integrand.support.ends  # type: ignore[attr-defined]
    is_near_end = (u < -_ENDPOINT_COORDINATE) & jnp.isfinite(low) | (u > _ENDPOINT_COORDINATE) & jnp.isfinite(
        high
    )
    sources = jnp.where(is_near_end, axis.chart.to_point(jnp.where(is_near_end, u, 0)), 0)
    if (breakpoints := integrand.all_breakpoints) is not None:
        breakpoints = breakpoints[::-1]  # a jump that was found takes precedence over a declared breakpoint
        is_on_breakpoint = edges[:, None] == breakpoints
        sources = jnp.where(
            jnp.any(is_on_breakpoint, axis=1),
            jnp.asarray(breakpoints)[jnp.argmax(is_on_breakpoint, axis=1)],
            sources,
        )
    return edges + (sources - lax.stop_gradient(sources))
