"""The edges of a mesh that move with a jump which they lie on or enclose, whether it is listed or not.

Refinement confines each jump to a narrow panel. Moving both edges of that panel gives the boundary term.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.autodiff import attach_jvp, get_perturbed_mask, select_leaves
from expfam_jax.core.settings import with_standard_promotion
from expfam_jax.integration import coincident_jumps
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.line_features import Axis, track_jumps
from expfam_jax.integration.search.program import trace_program


class EdgeSwitches(NamedTuple):
    """The sorted edges of a mesh, each with the row of the state whose jump it follows, or -1."""

    axis: Axis
    edges: Array
    rows: Array
    sentinel: Array
    """Zero, with a NaN derivative in each parameter that separates two coincident jumps."""

    def move(self, integrand: Integrand, edges: Array, default: Array) -> Array:
        """Return `edges` with the derivatives of their jumps, and `default` for those that follow none."""
        arrays = dict(enumerate(jax.tree.leaves(integrand.functions), 1))
        rows = self.rows[jnp.searchsorted(self.edges, edges)]
        return jnp.where(rows >= 0, track_jumps(self.axis, arrays, edges, rows), default)


def find_edge_switches(
    integrand: Integrand, low: Array, high: Array, is_active: Array
) -> EdgeSwitches | None:
    """Match the edges of the panels from `low` to `high` to jumps. Return None if listed jumps suffice."""
    program, arrays = trace_program(integrand.functions, integrand.support)
    crossings, parametric = program.discontinuities, program.graph.find_descendants(range(1, len(arrays) + 1))
    is_needed = any(c.residual in parametric and (c.recurrence or not c.is_continuous) for c in crossings)
    if integrand.support.discrete or not is_needed:
        return None
    states, inputs = [c.state for c in crossings], dict(enumerate(lax.stop_gradient(arrays), 1))
    is_jump = ~program.repeat_by_entry(states, [c.is_continuous for c in crossings])

    starts = jnp.where(low < high, low, jnp.inf)
    order, end = jnp.argsort(starts), jnp.max(jnp.where(low < high, high, -jnp.inf))
    edges = jnp.minimum(jnp.append(starts[order], end), end)
    steps = coincident_jumps.compute_margins(edges)
    sides = jnp.stack([edges - steps, edges + steps])
    before, after = jax.vmap(jax.vmap(lambda x: program.compute_entries(states, inputs, x)))(sides)

    def select_row(changes: Array) -> Array:
        """A jump takes precedence over a kink."""
        return jnp.where(changes.any(axis=1), jnp.argmax(changes * np.where(is_jump, 2, 1), axis=1), -1)

    is_crossed = (jnp.abs(after - before) > 0) & is_jump
    is_inside = (edges[0] < edges) & (edges < end)
    has_mass = jnp.append(is_active[order], False) | jnp.append(False, is_active[order])
    sentinel = jnp.zeros((), edges.dtype)
    if coincident_jumps.can_jumps_coincide(program):
        sentinel = _build_sentinel(integrand._replace(features=None), sides, is_inside & has_mass)
    edge_rows = select_row(is_crossed)
    panel_rows = select_row((jnp.abs(before[1:] - after[:-1]) > 0) & is_active[order, None])
    widths = jnp.pad(jnp.where(panel_rows >= 0, jnp.diff(edges), jnp.inf), 1, constant_values=jnp.inf)
    panel_rows = jnp.pad(panel_rows, 1, constant_values=-1)
    rows = jnp.where(widths[:-1] < widths[1:], panel_rows[:-1], panel_rows[1:])
    if (breakpoints := integrand.all_breakpoints) is not None:
        rows = jnp.where(jnp.any(edges[:, None] == breakpoints, axis=1), -1, rows)
    rows = jnp.where(is_inside, jnp.where(edge_rows >= 0, edge_rows, rows), -1)
    return EdgeSwitches(Axis(program, program.switches._replace(crossings=crossings)), edges, rows, sentinel)


def _build_sentinel(integrand: Integrand, sides: Array, has_mass: Array, order: int = 1) -> Array:
    """Return `EdgeSwitches.sentinel`, for the edges between `sides` that have mass."""
    is_float = [jnp.issubdtype(jnp.result_type(leaf), jnp.floating) for leaf in jax.tree.leaves(integrand)]
    masks = coincident_jumps.find_separating_entries(
        lax.stop_gradient(integrand), is_float, sides, has_mass, order
    )
    parameters, _ = select_leaves(lambda _: None, integrand, is_float)
    return coincident_jumps.build_separation_sentinel(masks, parameters)


def build_kink_sentinel(integrand: Integrand, edges: Array, has_mass: Array) -> Array | None:
    """Return zero, with a NaN second derivative in each parameter that separates two kinks on one of `edges`.

    Return None if `integrand` can have no such pair.
    """
    program, arrays = trace_program(integrand.functions, integrand.support)
    parametric = program.graph.find_descendants(range(1, len(arrays) + 1))
    is_moving = any(crossing.residual in parametric for crossing in program.discontinuities)
    if integrand.support.discrete or not is_moving or not coincident_jumps.can_jumps_coincide(program, 2):
        return None
    margins = coincident_jumps.compute_margins(edges)
    sides = jnp.stack([edges - margins, edges + margins])
    return _attach_kink_sentinel(integrand._replace(features=None), sides, has_mass)


@jax.custom_jvp
def _attach_kink_sentinel(integrand: Integrand, sides: Array, has_mass: Array) -> Array:
    return jnp.zeros((), sides.dtype)


@functools.partial(_attach_kink_sentinel.defjvp, symbolic_zeros=True)
@with_standard_promotion
def _compute_kink_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The gradient is zero, and only its own derivative searches for coincident kinks."""
    is_perturbed = get_perturbed_mask(tangents[0])
    changes, _ = select_leaves(lambda _: None, tangents[0], is_perturbed)

    def expand_gradient(integrand: Integrand, sides: Array, has_mass: Array) -> list[Array]:
        detached = lax.stop_gradient(integrand)
        masks = coincident_jumps.find_separating_entries(detached, is_perturbed, sides, has_mass, 2)
        sentinel = _build_sentinel(integrand, sides, has_mass, 2)
        return [jnp.where(mask, sentinel, 0) for mask in masks]

    zero = _attach_kink_sentinel(*primals)
    gradient = attach_jvp(
        [jnp.zeros(change.shape, zero.dtype) for change in changes], expand_gradient, *primals
    )
    return zero, sum(map(jnp.vdot, gradient, changes), jnp.zeros_like(zero))
