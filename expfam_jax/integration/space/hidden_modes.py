"""A test for modes between the nodes of a box, however narrow, from the samples of any smooth log integrand.

The depth of a point is how far its log density lies below the highest mode. Near another mode with mass, the
depth is a quadratic form times a smooth factor. So its logarithm has a singularity, whose second differences
at the nearest nodes depend neither on the width of the mode nor on an exponential trend of the factor.
"""

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.program import trace_program

# This is added to each depth, so that a mode which the nodes resolve is no singularity.
_DEPTH_OFFSET = 30.0
# A mode at the center of a cube of nodes puts their log depth log(11 / 3) / 2 = 0.65 below a chord.
_MAX_CONVEXITY = 0.5
# A jump is convex at every scale. Where one may occur, a shorter range of t is not tested.
_MIN_WIDTH_WITH_JUMPS = 0.7


def bound_hidden_excess(integrand: Integrand, depths: Array, positions: list[Array]) -> Array:
    """Return for each axis how far a mode between nodes could exceed the highest, or -inf if none shows.

    Args:
        integrand: is inspected only for jumps.
        depths: nonnegative values on a product grid. Those that are not finite are ignored.
        positions: the increasing t of the nodes along each axis.
    """
    has_jumps = bool(trace_program(integrand.functions, integrand.support)[0].discontinuities)
    # At a greater depth, the mode would be narrower than the rounding of the nodes.
    max_depth = get_precision().eps ** -1.5
    depths = jnp.where(jnp.isfinite(depths), jnp.minimum(depths + _DEPTH_OFFSET, max_depth), jnp.nan)
    log_depths, bounds = jnp.log(depths), []
    for axis, t in enumerate(positions):
        is_singular = _subtract_from_chords(log_depths, t, axis) > _MAX_CONVEXITY
        if has_jumps:
            is_singular &= t[-1] - t[0] > _MIN_WIDTH_WITH_JUMPS
        bounds.append(jnp.max(jnp.where(is_singular, _subtract_from_chords(depths, t, axis), -jnp.inf)))
    return jnp.stack(bounds)


def _subtract_from_chords(values: Array, t: Array, axis: int) -> Array:
    """Return how far each interior value lies below the chord between its two neighbors along `axis`."""
    values = jnp.moveaxis(values, axis, -1)
    fractions = (t[1:-1] - t[:-2]) / (t[2:] - t[:-2])
    return (1 - fractions) * values[..., :-2] + fractions * values[..., 2:] - values[..., 1:-1]
