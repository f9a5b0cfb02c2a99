"""The location of the mass, estimated from moments alone.

A continuous statistic equals its mean somewhere within the mass, so the estimate spans such crossings.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.location import Location
from expfam_jax.supports import Space
from expfam_jax.supports.charts import Identity

_SCAN_SIZE = 256
_BISECTION_COUNT = 40


def estimate_location(integrand: Integrand, moments: Array) -> Location:
    """Return an approximate location of the distribution whose mean of phi is `moments`."""
    support: Any = integrand.support
    if support.is_enumerable or support.is_periodic or isinstance(support, Space):
        dimension = len(support.coordinates(support.any_point()[None]))
        location = Location(*(jnp.full(dimension, value, moments.dtype) for value in (0, 0.5, -1, 1)))
        return (
            location._replace(variance=jnp.diag(location.variance))
            if isinstance(support, Space)
            else location
        )

    def exceeds_moments(u: Array) -> Array:
        x = jnp.round(u) if support.discrete else support.chart.to_point(u)
        return integrand.evaluate(x)[1:] > moments[:, None]

    u = _build_scan(support)
    is_above = exceeds_moments(u)
    has_crossing = is_above[:, 1:] != is_above[:, :-1]
    is_found, origin = jnp.any(has_crossing, axis=1), jnp.clip(0, u[0], u[-1])
    for _ in range(2):  # the crossings nearest to zero, and then those nearest to the first of them
        cells = jnp.argmin(
            jnp.where(has_crossing, jnp.abs(u[1:] - origin) + jnp.abs(u[:-1] - origin), jnp.inf), axis=1
        )
        origin = jnp.where(jnp.any(is_found), u[cells[jnp.argmax(is_found)]], origin)
    starts_above = jnp.take_along_axis(is_above, cells[:, None], axis=1)[:, 0]

    def bisect_brackets(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        is_before_crossing = jnp.diagonal(exceeds_moments(middle)) == starts_above
        return jnp.where(is_before_crossing, middle, bracket[0]), jnp.where(
            is_before_crossing, bracket[1], middle
        )

    crossings, _ = lax.fori_loop(0, _BISECTION_COUNT, bisect_brackets, (u[cells], u[cells + 1]))
    center = jnp.where(jnp.any(is_found), crossings[jnp.argmax(is_found)], origin)
    crossings = jnp.where(is_found, crossings, center)
    low, high, cell_width = (
        jnp.min(crossings),
        jnp.max(crossings),
        jnp.max(jnp.where(is_found, jnp.diff(u)[cells], 0)),
    )
    # The distance between the crossings of a narrow distribution is about its variance over the cell width.
    span = jnp.maximum(high - low, support.discrete)
    scale = jnp.where(
        span > 0,
        jnp.maximum(span, 2 * jnp.sqrt(span) * jnp.sqrt(cell_width)),
        jnp.where(cell_width > 0, cell_width, 1),
    )
    return Location(center[None], scale[None] ** 2, low[None], high[None])


def _build_scan(support: Any) -> Array:
    """Return coordinates at every magnitude, which are densest near a magnitude of 1."""
    limit = np.log(get_precision().huge) - 10
    u = 8 * np.sinh(np.linspace(-1, 1, _SCAN_SIZE) * np.arcsinh(limit / 8))
    if isinstance(support.chart, Identity):
        u = np.concatenate([-np.exp(u[::-1]), np.exp(u)])
    return jnp.clip(
        get_precision().to_array(u), *(support.ends if support.discrete else support.chart.limits())
    )
