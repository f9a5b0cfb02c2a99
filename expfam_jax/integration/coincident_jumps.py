"""NaN for the derivative in a parameter that separates two coincident jumps, since it does not exist.

A mesh has one edge for all the jumps at a point, so it gives their boundary terms only if they have one
velocity. The jumps may cancel, as the edges of a bin of zero width do. For a derivative of `order` 2, a kink
counts as a jump.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.autodiff import contract_jacobian, select_leaves
from expfam_jax.core.precision import get_precision
from expfam_jax.core.settings import with_standard_promotion
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.program import SearchProgram, trace_program
from expfam_jax.tracing.intervals.interval import Interval

_MARGIN_STEPS = 8


def compute_margins(x: Array) -> Array:
    """Return the distances within which a jump counts as lying at `x`."""
    return _MARGIN_STEPS * get_precision().eps * jnp.abs(x) + get_precision().tiny ** 0.4


def can_jumps_coincide(program: SearchProgram, order: int = 1) -> bool:
    """Return False if `program` has no jump of this `order`, or one that is not a search among knots."""
    states = [program.graph.nodes[crossing.state] for crossing in program.discontinuities]
    is_single = len(states) == 1 and states[0].name != "searchsorted" and np.prod(states[0].shape) == 1
    return not is_single and any(
        order > 1 or not crossing.is_continuous for crossing in program.discontinuities
    )


def find_separating_entries(
    integrand: Integrand, is_selected: Sequence[bool], sides: Array, has_mass: Array, order: int = 1
) -> list[Array]:
    """Return for each selected leaf a mask of the entries that give coincident jumps unequal velocities.

    Args:
        integrand: without derivatives.
        is_selected: for each leaf of `integrand`, True if it is a parameter.
        sides: shape `(2, points, *event_shape)`, the x just before and just after each point.
        has_mass: shape `(points,)`, False for a point to ignore.
        order: that of the derivative.
    """
    program, arrays = trace_program(integrand.functions, integrand.support)
    is_root, is_hidden, slopes = _find_roots(integrand, sides, order)
    is_shared = has_mass & (jnp.sum(is_root, axis=(0, 2)) > 1)

    def compare_velocities() -> list[Array]:
        # Coincident kinks have a derivative, even if comparisons define them.
        is_jump = order > 1 or is_hidden | _detect_jumps(program, arrays, sides)
        is_compared = is_root & (is_shared & is_jump)[:, None]
        # The centered weights of a point sum to zero, and so cancel its velocities only if all are equal.
        weights = is_compared * get_precision().to_array(np.random.default_rng(0).uniform(1, 2, slopes.shape))
        means = jnp.mean(weights, axis=(0, 2), keepdims=True, where=is_compared)
        cotangents = jnp.where(is_compared, jnp.stack([weights - means, weights]) / slopes, 0)
        # phi may not be differentiable at the other points.
        x = sides[:, jnp.where(is_shared, jnp.arange(len(is_shared)), jnp.argmax(is_shared))]
        compute_residuals = lambda integrand: _compute_entries("residual", integrand, x)
        parameters, restricted = select_leaves(compute_residuals, (integrand,), is_selected)
        (gradients,) = jax.vmap(jax.vjp(restricted, parameters)[1])(cotangents)
        tolerance = get_precision().eps ** 0.5
        return [jnp.abs(differences) > tolerance * jnp.abs(totals) for differences, totals in gradients]

    parameters, _ = select_leaves(lambda _: None, integrand, is_selected)
    empty_masks = [jnp.zeros(np.shape(parameter), bool) for parameter in parameters]
    return lax.cond(jnp.any(is_shared), compare_velocities, lambda: empty_masks)


def _compute_entries(field: str, integrand: Integrand, sides: Array) -> Array:
    """Return the states or the residuals at `sides`, with shape `(2, points, entries)`."""
    program, arrays = trace_program(integrand.functions, integrand.support)
    nodes = [getattr(crossing, field) for crossing in program.discontinuities]
    return jax.vmap(jax.vmap(lambda x: program.compute_entries(nodes, dict(enumerate(arrays, 1)), x)))(sides)


def _find_roots(integrand: Integrand, sides: Array, order: int) -> tuple[Array, Array, Array]:
    """Find the crossings between `sides`.

    Returns:
        A mask of the side and the entry of each residual that gives the velocity of one; a mask of the points
        with a hidden one, which changes no state; and the slopes of the residuals.
    """
    program, _ = trace_program(integrand.functions, integrand.support)
    crossings, event_axes = program.discontinuities, tuple(range(1, sides.ndim - 1))
    states = [crossing.state for crossing in crossings]
    is_kink = program.repeat_by_entry(states, [crossing.is_continuous for crossing in crossings])
    is_index = program.repeat_by_entry(
        states, [program.graph.nodes[i].name == "searchsorted" for i in states]
    )
    widths = jnp.max(jnp.abs(sides[1] - sides[0]), axis=event_axes, keepdims=True)
    directions = jnp.broadcast_to((sides[1] - sides[0]) / widths, sides.shape)
    residuals, slopes = jax.jvp(lambda x: _compute_entries("residual", integrand, x), (sides,), (directions,))
    widths, magnitudes = widths.reshape(-1, 1), jnp.max(jnp.abs(sides[0]), axis=event_axes)[:, None]
    changes = jnp.abs(jnp.diff(_compute_entries("state", integrand, sides), axis=0))[0]

    # A residual that itself jumps, as that of a comparison with a remainder can, has no velocity.
    max_changes = jnp.abs(slopes[0]) * (4 * widths + get_precision().eps ** 0.5 * magnitudes)
    is_crossed = (changes > 0) & (jnp.abs(residuals[1] - residuals[0]) < max_changes)
    # On a line, an edge follows a jump in preference to a kink. A face of a box may follow either.
    if not event_axes and order == 1:
        is_crossed &= ~is_kink
    # A residual that reaches zero and turns back, as |x - c| - w does at w = 0, has a root on each side.
    distances = residuals / slopes * get_precision().to_array([-1, 1])[:, None, None]
    is_touched = (distances >= 0) & (distances < widths) & ~is_crossed & ~is_kink
    # So has the index that `searchsorted` finds among equal knots.
    is_root = jnp.stack([is_crossed, is_crossed & is_index & (changes > 1)]) | is_touched
    is_root &= jnp.isfinite(slopes) & (slopes != 0)
    return is_root, jnp.any(is_touched & (changes == 0), axis=(0, 2)), slopes


def _detect_jumps(program: SearchProgram, arrays: list[Any], sides: Array) -> Array:
    """Return True for each point at which phi or h may jump, with the crossings in any order.

    Interval arithmetic treats the comparisons as independent, so jumps do not cancel in the bounds.
    """
    x = jnp.moveaxis(sides, 1, -1)
    enclose = program.build_enclosure([program.graph.outputs], dict(enumerate(arrays, 1)), jnp)
    ((low, high),) = enclose(Interval(jnp.minimum(*x), jnp.maximum(*x)))
    relative_ranges = (high - low) / (1 + jnp.minimum(jnp.abs(low), jnp.abs(high)))
    return ~jnp.all(relative_ranges <= get_precision().eps ** 0.5, axis=0)


def build_separation_sentinel(masks: Sequence[Array], parameters: Sequence[Any]) -> Array:
    """Return zero, whose derivative in each entry of `parameters` is NaN where its mask is True."""
    zero = jnp.zeros((), get_precision().dtype)
    return sum(map(_attach_nan_derivatives, masks, map(jnp.asarray, parameters)), zero)


@jax.custom_jvp
def _attach_nan_derivatives(mask: Array, parameter: Array) -> Array:
    return jnp.zeros((), parameter.dtype)


@_attach_nan_derivatives.defjvp
@with_standard_promotion
def _compute_nan_derivatives_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    mask, parameter = primals
    jacobian = jnp.where(mask, jnp.nan, jnp.zeros_like(parameter))
    return _attach_nan_derivatives(*primals), contract_jacobian(jacobian, tangents[1])
