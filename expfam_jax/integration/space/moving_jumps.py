"""NaN for the derivatives that lack the boundary term of a jump which no face of the mesh follows.

A derivative of an integral gains the size of each jump times its velocity, integrated over its surface. That
term is estimated from the gaps between nodes in which a switch changes state. A kink has it at second order.

A derivative is also NaN if the integrand's derivative has a jump that the mesh does not resolve. That happens
where a parameter near zero scales the jump, so that refinement ignores it. And it is NaN if the parameter
separates two coincident jumps, whether a face follows them or not.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.autodiff import (
    attach_jvp,
    contract_jacobian,
    get_perturbed_mask,
    push_forward,
    select_leaves,
)
from expfam_jax.core.precision import get_precision
from expfam_jax.core.settings import with_standard_promotion
from expfam_jax.integration import coincident_jumps
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.program import trace_program
from expfam_jax.integration.search.switches import Crossing
from expfam_jax.integration.space import cells
from expfam_jax.integration.space.cells import Box
from expfam_jax.integration.space.mesh import Mesh, index_tree, locate_breakpoints
from expfam_jax.integration.space.modes import AffineMap, LogDensity
from expfam_jax.supports import CoordinateKind
from expfam_jax.supports.coordinates import CoordinateSystem

# The gaps that are examined along each axis of a box.
_GAP_COUNT = 8
# Lines that are examined for coincident jumps lie up to this fraction of a box from its nodes.
_LINE_OFFSET = 0.01
# Refinement does not control derivatives, so their error may be this multiple of the tolerance.
_DERIVATIVE_TOLERANCE_FACTOR = 300


class Problem(NamedTuple):
    """A refined mesh, without derivatives."""

    eta: Array
    mesh: Mesh
    stds: Array
    """The standard deviations of the statistics."""


def build_sentinels(integrand: Integrand, problem: Problem) -> Array:
    """Return two zeros to add to log Z and to the moments, with NaN derivatives where a term is missing."""
    return _attach_sentinels(1, integrand, lax.stop_gradient(problem))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_sentinels(order: int, integrand: Integrand, problem: Problem) -> Array:
    return jnp.zeros(2, problem.eta.dtype)


@functools.partial(_attach_sentinels.defjvp, symbolic_zeros=True)
@with_standard_promotion
def _compute_sentinels_jvp(order: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (integrand, problem), zeros = primals, _attach_sentinels(order, *primals)
    is_perturbed, tolerance = get_perturbed_mask(tangents[0]), get_precision().cubature_tolerance
    changes, _ = select_leaves(lambda _: None, tangents[0], is_perturbed)
    tangent = jnp.zeros_like(zeros)
    if crossings := _select_moving_crossings(integrand, tangents[0]):
        terms = _estimate_missing_terms(order, crossings, is_perturbed, *lax.stop_gradient(primals))
        jacobians = [jnp.where(term <= tolerance, jnp.zeros_like(term), jnp.nan) for term in terms]
        if order == 1:
            expand = functools.partial(_expand_kink_sentinels, crossings, is_perturbed)
            jacobians = attach_jvp(jacobians, expand, integrand, problem)
        tangent = sum(map(contract_jacobian, jacobians, changes), tangent)
        program, _ = trace_program(integrand.functions, integrand.support)
        if order == 1 and coincident_jumps.can_jumps_coincide(program):
            build = functools.partial(
                _build_separation_sentinel, program.discontinuities, is_perturbed, problem
            )
            tangent += push_forward(build, (integrand,), tangents[:1])
    if order == 1 and (jumps := _select_scalable_jumps(integrand, tangents[0])):
        errors = _sum_over_gaps(
            _BoxView.estimate_gap_errors, jumps, is_perturbed, *lax.stop_gradient(primals)
        )
        max_error = _DERIVATIVE_TOLERANCE_FACTOR * tolerance
        jacobians = [jnp.where(error > max_error, jnp.nan, jnp.zeros_like(error)) for error in errors]
        tangent = sum(map(contract_jacobian, jacobians, changes), tangent)
    return zeros, tangent


def _estimate_missing_terms(
    order: int,
    crossings: Sequence[Crossing],
    is_perturbed: list[bool],
    integrand: Integrand,
    problem: Problem,
) -> list[Array]:
    """Return for each perturbed leaf the boundary terms that the derivative of this `order` omits."""
    if order == 1:
        return _sum_over_gaps(_BoxView.estimate_jump_terms, crossings, is_perturbed, integrand, problem)
    terms = _sum_over_gaps(_BoxView.estimate_kink_terms, crossings, is_perturbed, integrand, problem)
    program, _ = trace_program(integrand.functions, integrand.support)
    if not coincident_jumps.can_jumps_coincide(program, order):
        return terms
    counts = _count_separations(order, program.discontinuities, is_perturbed, integrand, problem)
    return list(map(jnp.add, terms, counts))


def _count_separations(
    order: int,
    crossings: Sequence[Crossing],
    is_perturbed: list[bool],
    integrand: Integrand,
    problem: Problem,
) -> list[Array]:
    """Return for each entry of each perturbed leaf in how many boxes it separates coincident jumps."""
    find = functools.partial(_BoxView.find_separating_entries, order=order)
    return _sum_over_gaps(find, crossings, is_perturbed, integrand, problem, _BoxView.sample_gaps)


def _expand_kink_sentinels(
    crossings: Sequence[Crossing], is_perturbed: list[bool], integrand: Integrand, problem: Problem
) -> list[Array]:
    """Return zeros like the Jacobian, whose derivative is NaN between two parameters that move a kink."""
    sentinel = _attach_sentinels(2, integrand, problem)[0]
    terms = _estimate_missing_terms(2, crossings, is_perturbed, *lax.stop_gradient((integrand, problem)))
    return [jnp.where(term <= get_precision().cubature_tolerance, 0, sentinel) for term in terms]


def _build_separation_sentinel(
    crossings: Sequence[Crossing], is_perturbed: list[bool], problem: Problem, integrand: Integrand
) -> Array:
    """Return zero, with NaN derivatives of every order in the entries that separate coincident jumps."""
    counts = _count_separations(1, crossings, is_perturbed, *lax.stop_gradient((integrand, problem)))
    parameters, _ = select_leaves(lambda _: None, integrand, is_perturbed)
    sentinel = coincident_jumps.build_separation_sentinel([count[0] > 0 for count in counts], parameters)
    total = sum(jnp.sum(jnp.where(jnp.isfinite(p), p - lax.stop_gradient(p), 0)) for p in parameters)
    return sentinel * jnp.exp(total)


def _select_moving_crossings(integrand: Integrand, tangent: Integrand) -> list[Crossing]:
    """Return the crossings that move relative to the nodes. The nodes move with the ends of the support."""
    if CoordinateSystem(integrand.support).get_axis_mask(CoordinateKind.INTEGER).all():
        return []
    program, _ = trace_program(integrand.functions, integrand.support)
    is_perturbed = [any(get_perturbed_mask(tangent.support)), *get_perturbed_mask(tangent.functions)]
    perturbed = program.graph.find_descendants(np.flatnonzero(is_perturbed).tolist())
    return [crossing for crossing in program.discontinuities if crossing.residual in perturbed]


def _select_scalable_jumps(integrand: Integrand, tangent: Integrand) -> list[Crossing]:
    """Return the crossings that may be jumps, if a perturbed array of phi or h could scale them."""
    if CoordinateSystem(integrand.support).get_axis_mask(CoordinateKind.INTEGER).all() or not any(
        get_perturbed_mask(tangent.functions)
    ):
        return []
    program, _ = trace_program(integrand.functions, integrand.support)
    return [crossing for crossing in program.discontinuities if not crossing.is_continuous]


def _sum_over_gaps(
    estimate: Callable[..., list[Array]],
    crossings: Sequence[Crossing],
    is_perturbed: Any,
    integrand: Integrand,
    problem: Problem,
    select: Callable[..., "_Gaps"] | None = None,
) -> list[Array]:
    """Return for each perturbed leaf the errors of log Z and of the moments, summed from `estimate`."""
    mesh, axes = (
        problem.mesh,
        np.flatnonzero(~CoordinateSystem(integrand.support).get_axis_mask(CoordinateKind.INTEGER)).tolist(),
    )

    def add_box(index: Array, totals: list[Array]) -> list[Array]:
        box = index_tree(mesh.cells.box, index)
        view = _BoxView(crossings, integrand, problem, index_tree(mesh.affine_maps, box.state_index), box)
        for axis in axes:
            gaps = (select or _BoxView.select_gaps)(view, axis)
            add = lambda totals, gaps=gaps: list(map(jnp.add, totals, estimate(view, is_perturbed, gaps)))
            totals = lax.cond(jnp.any(gaps.weights > 0), add, list, totals)
        return totals

    leaves, _ = select_leaves(lambda _: None, integrand, is_perturbed)
    zeros = [jnp.zeros((2, *np.shape(leaf)), problem.eta.dtype) for leaf in leaves]
    return lax.fori_loop(0, mesh.used_count, add_box, zeros)


class _Gaps(NamedTuple):
    """Segments along one axis, in which a state changes."""

    start: Array
    stop: Array
    """Columns of t, like those of `start`."""
    weights: Array
    """The density in t over Z, times the area across the axis that the segment stands for; 0 for padding."""


class _Brackets(NamedTuple):
    """The first crossing in each gap. Positions are columns of t."""

    start: Array
    direction: Array
    sides: tuple[Array, Array]
    is_crossed: Array
    """True for each entry of the states that differs between the `sides`."""


def _draw_factors(shape: tuple[int, ...]) -> np.ndarray:
    """Return fixed unequal factors, which keep the opposite terms of two jumps from canceling."""
    return get_precision().to_array(np.random.default_rng(0).uniform(1, 2, shape))


class _BoxView(NamedTuple):
    """The selected crossings within one box."""

    crossings: Sequence[Crossing]
    integrand: Integrand
    problem: Problem
    affine_map: AffineMap
    box: Box

    def evaluate(self, t: Array) -> cells.Evaluation:
        """Evaluate the integrand at columns of t."""
        return cells.evaluate_density(
            LogDensity(self.integrand, self.problem.eta, self.box.state_index), self.affine_map, t
        )

    def compute_entries(self, field: str, integrand: Integrand, t: Array) -> Array:
        """Return the states or the residuals at columns of t, with a row for each entry."""
        system, (program, arrays) = (
            CoordinateSystem(integrand.support),
            trace_program(integrand.functions, integrand.support),
        )
        x, _ = system.to_points(self.box.state_index, cells.map_to_u(system, self.affine_map, t)[0])
        nodes, inputs = [getattr(c, field) for c in self.crossings], dict(enumerate(arrays, 1))
        return jax.vmap(lambda x: program.compute_entries(nodes, inputs, x), out_axes=1)(x)

    def list_gaps(self, axis: int, spans_breakpoints: bool) -> _Gaps:
        """Return the gaps along `axis`, by line and by position. One without a crossing has weight 0."""
        system, eps = CoordinateSystem(self.integrand.support), get_precision().eps
        grid_shape = (cells.NODE_COUNT,) * system.dimension
        as_lines = lambda rows: jnp.moveaxis(rows.reshape(-1, *grid_shape), 1 + axis, -1).reshape(
            -1, cells.NODE_COUNT ** (system.dimension - 1), cells.NODE_COUNT
        )
        t, weights = map(as_lines, cells.build_nodes(system, self.affine_map, self.box))
        faces = self.box.sides[:, axis]
        margins = 16 * eps * (1 + jnp.abs(faces))
        ends = faces - 4 * margins
        if spans_breakpoints:
            # The nodes are symmetric, so a line of them could pass through the intersection of two jumps.
            low, high = self.box.sides[..., None, None]
            targets = low + (high - low) * (_draw_factors(low.shape) - 1)
            is_integer = system.get_axis_mask(CoordinateKind.INTEGER)[:, None, None]
            t = jnp.where(is_integer, t, t + _LINE_OFFSET * (targets - t))
        elif (listed := locate_breakpoints(self.integrand, self.affine_map).get(axis)) is not None:
            is_listed = jnp.any(jnp.abs(faces[:, None] - listed) <= margins[:, None], axis=1)
            ends = jnp.where(is_listed, t[axis, 0, :: cells.NODE_COUNT - 1], ends)
        t = t.at[axis, :, :: cells.NODE_COUNT - 1].set(ends)

        states = self.compute_entries("state", self.integrand, t.reshape(len(t), -1)).reshape(
            -1, *t.shape[1:]
        )
        values = (
            self.evaluate(t.reshape(len(t), -1)).values.reshape(t.shape[1:]) - self.problem.mesh.log_total
        )
        areas = jnp.abs(jnp.sum(weights[0], axis=1, keepdims=True)) / (faces[1] - faces[0])
        is_crossed = jnp.any(jnp.abs(jnp.diff(states)) > 0, axis=0)
        fluxes = jnp.where(is_crossed, areas * jnp.exp(jnp.maximum(values[:, :-1], values[:, 1:])), 0)
        return _Gaps(t[..., :-1], t[..., 1:], fluxes)

    def select_gaps(self, axis: int) -> _Gaps:
        """Return the heaviest gaps along `axis`. They tile the mesh, except across a breakpoint."""
        start, stop, fluxes = (lax.collapse(part, -2) for part in self.list_gaps(axis, False))
        _, indices = lax.top_k(jnp.log(fluxes).astype(jnp.float32), _GAP_COUNT)
        weights = fluxes[indices] * jnp.maximum(jnp.sum(fluxes > 0) / _GAP_COUNT, 1)
        return _Gaps(start[:, indices], stop[:, indices], weights)

    def sample_gaps(self, axis: int) -> _Gaps:
        """Return the heaviest gap at each position along `axis`, including one across the lower face."""
        gaps = self.list_gaps(axis, True)
        lines = jnp.argmax(gaps.weights, axis=0)
        return _Gaps(*(part[..., lines, jnp.arange(len(lines))] for part in gaps))

    def bracket_crossings(self, gaps: _Gaps) -> _Brackets:
        """Narrow each of `gaps` to its first crossing by bisection."""
        compute_states = functools.partial(self.compute_entries, "state", self.integrand)
        # phi may not be differentiable in a gap that is padding.
        start, stop = (jnp.where(gaps.weights > 0, end, end[:, :1]) for end in gaps[:2])
        direction = jnp.sign(stop - start)
        first = compute_states(start)

        def bisect(_: Any, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            is_past = jnp.any(jnp.abs(compute_states(middle) - first) > 0, axis=0)
            return jnp.where(is_past, ends[0], middle), jnp.where(is_past, middle, ends[1])

        start, stop = lax.fori_loop(0, int(-0.7 * np.log2(get_precision().eps)), bisect, (start, stop))
        # Both sides must be clear of the rounding of x, in which several crossings may disagree.
        step = stop - start + 16 * get_precision().eps * (1 + jnp.abs(start)) * direction
        sides = start - step, stop + step
        is_crossed = jnp.abs(compute_states(sides[1]) - compute_states(sides[0])) > 0
        return _Brackets(start, direction, sides, is_crossed)

    def estimate_jump_terms(self, is_perturbed: Any, gaps: _Gaps) -> list[Array]:
        """Return for each perturbed leaf the two boundary terms of first derivatives in `gaps`."""
        brackets = self.bracket_crossings(gaps)
        sizes = self.measure_jumps(*brackets.sides)
        return self.sum_velocities(is_perturbed, brackets, sizes * gaps.weights)

    def estimate_kink_terms(self, is_perturbed: Any, gaps: _Gaps) -> list[Array]:
        """Return for each perturbed leaf the two boundary terms in `gaps`, for jumps of size 1."""
        return self.sum_velocities(is_perturbed, self.bracket_crossings(gaps), jnp.tile(gaps.weights, (2, 1)))

    def estimate_gap_errors(self, is_perturbed: Any, gaps: _Gaps) -> list[Array]:
        """Return for each perturbed leaf the mass of `gaps` times the jump of the integrand's derivative.

        An entry that moves a crossing gets zero, since `estimate_jump_terms` checks it.
        """
        brackets, eta = self.bracket_crossings(gaps), self.problem.eta
        masses = (
            gaps.weights * jnp.sum(jnp.abs(gaps.stop - gaps.start), axis=0) * _draw_factors((_GAP_COUNT,))
        )
        scales = _draw_factors(eta.shape) / (self.problem.stds + get_precision().tiny ** 0.4)

        def sum_jumps(integrand: Integrand) -> Array:
            view = self._replace(integrand=integrand)
            _, integrand_values, values, _, _ = view.evaluate(jnp.concatenate(brackets.sides, axis=1))
            statistics = jnp.sum(scales[:, None] * integrand_values[1:], axis=0)
            before, after = jnp.split(jnp.stack([values, values + statistics]), 2, axis=1)
            return jnp.sum(masses * (after - before), axis=1)

        leaves, restricted = select_leaves(sum_jumps, (self.integrand,), is_perturbed)
        speeds = self.sum_velocities(is_perturbed, brackets, jnp.tile(gaps.weights, (2, 1)))
        pairs = zip(jax.jacrev(restricted)(leaves), speeds, strict=True)
        return [jnp.where((speed == 0) & jnp.isfinite(error), jnp.abs(error), 0) for error, speed in pairs]

    def find_separating_entries(self, is_perturbed: Any, gaps: _Gaps, order: int) -> list[Array]:
        """Return for each perturbed leaf a mask of the entries that separate coincident jumps in `gaps`."""
        system, t = (
            CoordinateSystem(self.integrand.support),
            jnp.concatenate(self.bracket_crossings(gaps).sides, axis=1),
        )
        x, _ = system.to_points(self.box.state_index, cells.map_to_u(system, self.affine_map, t)[0])
        before, after = jnp.split(x, 2)
        margins = jnp.sign(after - before) * coincident_jumps.compute_margins(before)
        sides, has_mass = jnp.stack([before - margins, after + margins]), gaps.weights > get_precision().eps
        return coincident_jumps.find_separating_entries(self.integrand, is_perturbed, sides, has_mass, order)

    def sum_velocities(self, is_perturbed: Any, brackets: _Brackets, weights: Array) -> list[Array]:
        """Return for each perturbed leaf the absolute sums of the velocities, with each row of `weights`."""
        start, direction, _, is_crossed = brackets
        _, slopes = jax.jvp(
            functools.partial(self.compute_entries, "residual", self.integrand), (start,), (direction,)
        )
        scales = jnp.where(is_crossed & (jnp.abs(slopes) > 0), _draw_factors(slopes.shape) / slopes, 0)
        leaves, compute_residuals = select_leaves(
            lambda integrand: self.compute_entries("residual", integrand, start),
            (self.integrand,),
            is_perturbed,
        )
        apply_vjp = jax.vjp(compute_residuals, leaves)[1]
        return list(map(jnp.abs, jax.vmap(apply_vjp)(scales * weights[:, None])[0]))

    def measure_jumps(self, start: Array, stop: Array) -> Array:
        """Return the relative jump of the density, and the greatest of that and the statistics' jumps."""
        t = jnp.stack([start - 4 * (stop - start), start, stop, stop + 4 * (stop - start)], axis=2)
        _, integrand_values, values, _, _ = self.evaluate(t.reshape(len(t), -1))
        values = values.reshape(1, -1, 4)
        densities = jnp.exp(values - jnp.max(values, axis=2, keepdims=True))
        stds = self.problem.stds[:, None, None] + get_precision().tiny ** 0.4
        rows = jnp.concatenate([densities, integrand_values[1:].reshape(-1, *t.shape[1:]) / stds])
        magnitudes = jnp.concatenate([1 + jnp.abs(jnp.max(values, axis=2)), jnp.abs(rows[1:, :, 1])])
        # At a kink, the change across the crossing is less than the changes beside it.
        left, across, right = jnp.moveaxis(jnp.abs(jnp.diff(rows)), -1, 0)
        sizes = jnp.fmax(across - left - right - 64 * get_precision().eps * magnitudes, 0)
        return jnp.stack([sizes[0], jnp.max(sizes, axis=0)])
