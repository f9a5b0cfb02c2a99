"""Where a narrow ridge or strip may pass between the nodes of a product rule.

The arguments of the switches are smooth where phi is not, so their values at the nodes show it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Pytree, static
from expfam_jax.integration.search.program import SearchProgram
from expfam_jax.integration.search.switches import Switches

# Nodes sample a transition if its argument changes by less than this between them.
_MAX_ARGUMENT_STEP = 8
# Past this argument, a transition is complete to far below the tolerance of an integral.
_SATURATED_ARGUMENT = 25
_MAX_SLOPE_CHANGE = 0.1


class Ridges(Pytree):
    """The switches of a program, without those that depend on one coordinate which `is_complete`."""

    arrays: dict[int, Any]
    program: SearchProgram = static()
    switches: Switches = static()
    is_complete: tuple[bool, ...] = static()

    def mark_gaps(self, x: Array, shape: tuple[int, ...], positions: dict[int, Array]) -> list[Array]:
        """Find the gaps between nodes that may hide a feature.

        Args:
            x: the nodes, in a flat list.
            shape: that of the grid which they form.
            positions: for each axis of the grid to check, increasing coordinates along it.

        Returns:
            For each of those axes, a mask over the grid that is one shorter along that axis.
        """
        crossings, transitions = self.switches.crossings, self.switches.transitions
        groups = [
            [c.state for c in crossings],
            [c.residual for c in crossings],
            [t.argument for t in transitions],
        ]
        of_crossings, of_transitions = (
            self.program.select_entries(group, self.is_complete) for group in groups[1:]
        )
        states, residuals, arguments = (
            self._evaluate(group, x)[np.flatnonzero(mask)].reshape(-1, *shape)
            for group, mask in zip(groups, (of_crossings, of_crossings, of_transitions), strict=True)
        )
        is_singular = self.program.repeat_by_entry(groups[2], [t.is_singular for t in transitions])
        is_singular = is_singular[of_transitions]
        phases = self._evaluate(self.switches.phases, x).reshape(-1, *shape)
        masks = []
        for axis, t in positions.items():
            along = lambda values, axis=axis: jnp.moveaxis(values, 1 + axis, -1)
            mask = _mark_strips(t, along(states), along(residuals))
            mask |= _mark_transitions(t, along(arguments), is_singular.reshape(-1, *[1] * len(shape)))
            mask |= jnp.any(jnp.abs(jnp.diff(along(phases))) > 1, axis=0)
            masks.append(jnp.moveaxis(mask, -1, axis))
        return masks

    def compute_levels(self, x: Array) -> Array:
        """Return at one point the residuals and arguments that are zero along a ridge."""
        crossings, transitions = self.switches.crossings, self.switches.transitions
        nodes = [c.residual for c in crossings]
        nodes += [t.argument for t in transitions if not (t.is_singular or t.is_shifted)]
        entries = self.program.compute_entries(nodes, lax.stop_gradient(self.arrays), x)
        return entries[np.flatnonzero(self.program.select_entries(nodes, self.is_complete))]

    def _evaluate(self, nodes: Sequence[int], x: Array) -> Array:
        arrays = lax.stop_gradient(self.arrays)
        return jax.vmap(lambda x: self.program.compute_entries(nodes, arrays, x), out_axes=1)(x)


def _mark_strips(t: Array, states: Array, residuals: Array) -> Array:
    """One jump shows in the values of phi, but two in one gap may not."""
    steps = jnp.abs(jnp.diff(states))
    fractions = residuals[..., :-1] / -jnp.diff(residuals)
    first, last = (
        jnp.where(steps > 0, sign * fractions, jnp.inf).min(axis=0, initial=jnp.inf) for sign in (1, -1)
    )
    ends, lowest = _bound_below(t, jnp.abs(residuals))
    is_hidden = (steps > 1) & (residuals[..., :-1] * residuals[..., 1:] > 0) | (steps == 0) & (ends > 0) & (
        lowest < 0
    ) & ~_is_near_root(residuals)
    return (-last - first > get_precision().eps ** 0.7) | jnp.any(is_hidden, axis=0)


def _mark_transitions(t: Array, arguments: Array, is_singular: Any) -> Array:
    ends, lowest = _bound_below(t, jnp.abs(arguments))
    has_root = arguments[..., :-1] * arguments[..., 1:] < 0
    is_steep = has_root & (is_singular | (jnp.abs(jnp.diff(arguments)) > _MAX_ARGUMENT_STEP))
    threshold = jnp.where(is_singular, ends / 4, jnp.minimum(ends - _MAX_ARGUMENT_STEP, _SATURATED_ARGUMENT))
    is_exponential = is_singular & _mark_straight_ends(t, jnp.log(jnp.abs(arguments)))
    return jnp.any(is_steep | (lowest < threshold) & ~_is_near_root(arguments) & ~is_exponential, axis=0)


def _is_near_root(values: Array) -> Array:
    """Return in which gaps, or beside which, `values` change sign, which makes their size a poor guide."""
    changes = values[..., :-1] * values[..., 1:] < 0
    padded = jnp.pad(changes, [(0, 0)] * (values.ndim - 1) + [(1, 1)])
    return changes | padded[..., :-2] | padded[..., 2:]


def _bound_below(t: Array, values: Array) -> tuple[Array, Array]:
    """Return for each gap the lesser of `values` at its ends, and the least that a convex dip could reach."""
    widths = jnp.diff(t)
    slopes = jnp.diff(values) / widths
    pad = lambda array, before: jnp.pad(
        array, [(0, 0)] * (array.ndim - 1) + [(before, 1 - before)], constant_values=-jnp.inf
    )
    from_left = pad(values[..., 1:-1] + slopes[..., :-1] * widths[1:], 1)
    from_right = pad(values[..., 1:-1] - slopes[..., 1:] * widths[:-1], 0)
    ends, lowest = jnp.minimum(values[..., :-1], values[..., 1:]), jnp.maximum(from_left, from_right)
    return ends, jnp.where(_mark_straight_ends(t, values), ends, lowest)


def _mark_straight_ends(t: Array, values: Array) -> Array:
    """Return the end gaps that continue the slope of their one neighbor. They hide no dip."""
    slopes = jnp.diff(values) / jnp.diff(t)
    mask = jnp.zeros(slopes.shape, bool)
    for end, neighbor in (0, 1), (-1, -2):
        change = jnp.abs(slopes[..., end] - slopes[..., neighbor])
        mask = mask.at[..., end].set(change < _MAX_SLOPE_CHANGE * jnp.abs(slopes[..., neighbor]))
    return mask
