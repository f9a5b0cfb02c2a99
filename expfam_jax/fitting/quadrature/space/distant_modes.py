"""The check that an estimate with a polynomial log density has no mass far outside its grid."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import combine_rows
from expfam_jax.core.precision import get_precision
from expfam_jax.fitting.quadrature.diagnostics import FittedDensity
from expfam_jax.integration.integrand import Integrand, estimate_rounding_error
from expfam_jax.integration.space.enclosure import find_polynomial_degree, has_uniform_degree
from expfam_jax.integration.space.grid import Region
from expfam_jax.integration.space.polynomial import Polynomial, is_exterior_negligible, search_exterior

# The bounds start at this multiple of the window, which is the radius of the second shell.
_MIN_RADIUS = 1.3


def check_distant_modes(
    integrand: Integrand, region: Region, density: FittedDensity, is_fast: bool
) -> Array | bool:
    """Return False if branch and bound finds mass outside the window of `region`.

    If `is_fast`, one bound must prove instead that there is none. That is not tried if the degree is lower in
    some coordinate, since it would send every batch element to the next stage.
    """
    degree, dimension = find_polynomial_degree(integrand), len(region.center)
    if degree is None or (is_fast and not has_uniform_degree(integrand, degree)):
        return True
    low, high = region.window
    center = region.center + combine_rows((low + high) / 2, region.matrix.T)
    matrix = region.matrix * (_MIN_RADIUS * (high - low) / 2)
    threshold = math.log(get_precision().cubature_tolerance) - jnp.sum(jnp.log(jnp.diagonal(matrix)))

    def compute_excess(state_index: Array, z: Array) -> Array:
        u = center[:, None] + combine_rows(matrix, z.reshape(-1, dimension).T)
        values = integrand.evaluate(region.system.to_points(state_index, u)[0])
        heights = density.compute_log_density(values) - 4 * estimate_rounding_error(density.eta, values)
        return heights.reshape(z.shape[:-1]) - threshold

    def check_state(state_index: Array) -> Array:
        polynomial = Polynomial(functools.partial(compute_excess, state_index), degree, dimension)
        if is_fast:
            return is_exterior_negligible(polynomial)
        origin, radii = jnp.zeros_like(center)[None], get_precision().to_array([1])
        return jnp.all(jnp.isfinite(search_exterior(polynomial, origin, radii)))

    return jnp.all(lax.map(check_state, jnp.arange(region.system.state_count)))
