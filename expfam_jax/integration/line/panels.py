"""The mass and moments of each panel, and its contribution to the total error."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.linalg import combine_rows, dot
from expfam_jax.core.precision import get_precision
from expfam_jax.integration.chebyshev import LAST_COEFFICIENTS, NODE_COUNT, NODES
from expfam_jax.integration.integrand import compute_exponent, estimate_rounding_error
from expfam_jax.integration.line.axes import Sample
from expfam_jax.integration.smoothness import bound_peaks

# The nodes that cut a panel into three parts of about equal width.
_THIRDS = 13, 19
# Where a smooth log density spans more than this, cutting near the heavy end reaches the mass sooner.
_MAX_EVENLY_SPLIT_RANGE = 3000


class SegmentEstimate(NamedTuple):
    """The distribution within one segment of the line. The last three fields have an entry per statistic."""

    log_mass: Array
    mass_error: Array
    """The relative error of the mass, in excess of what rounding explains."""
    rounding_error: Array
    """The mean rounding error of the exponent."""
    mean: Array
    std: Array
    mean_error: Array


class Errors(NamedTuple):
    """The contribution of each segment to the error of log Z, and of each mean and variance on its scale."""

    mass: Array
    mean: Array
    variance: Array


def assess_panel(sample: Sample, eta: Array, split_evenly: bool) -> tuple[SegmentEstimate, Array]:
    """Return the estimate of a panel, and the two t at which to split it.

    With `split_evenly`, a steep but smooth panel is cut in thirds, so that its light end is resolved too.
    """
    t, eps = get_precision().to_array(NODES), get_precision().eps
    values = jnp.where(sample.weights > 0, compute_exponent(eta, sample.integrand_values), -jnp.inf)
    inward_changes = sample.inward_changes[0] + combine_rows(eta, sample.inward_changes[1:])
    # An end node lies slightly inside its edge, and a peak may lie in that margin.
    margin_bounds = jnp.where(
        (inward_changes * eps**0.5 < -1) & (inward_changes > -jnp.inf), -inward_changes * eps**0.5, 0
    )
    upper_bounds = bound_peaks(t, values, inward_changes > 0) + lax.pad(
        margin_bounds, np.zeros((), t.dtype), [(0, 0, NODE_COUNT - 2)]
    )
    upper_bounds = jnp.where(sample.is_exact, values, upper_bounds)
    is_hidden = upper_bounds > values
    estimate, densities, deviations = estimate_moments(
        upper_bounds, sample.weights, sample.integrand_values[1:]
    )

    rounding_error = jnp.sum(
        jnp.where(
            densities > 0,
            sample.weights * densities * estimate_rounding_error(eta, sample.integrand_values),
            0,
        )
    )
    last_coefficients = dot(
        jnp.concatenate([densities[None], deviations]), get_precision().to_array(LAST_COEFFICIENTS.T)
    )
    truncation_errors = jnp.where(sample.is_exact, 0, jnp.sum(jnp.abs(last_coefficients), axis=1))
    rounding_floors = (2 * rounding_error + 8 * eps) * estimate.std + 4 * eps * jnp.abs(estimate.mean)
    estimate = estimate._replace(
        mass_error=jnp.where(
            sample.is_unreliable | jnp.any(is_hidden),
            1,
            jnp.maximum(truncation_errors[0] - 2 * rounding_error - 8 * eps, 0),
        ),
        rounding_error=rounding_error,
        mean_error=jnp.maximum(truncation_errors[1:] - rounding_floors, 0),
    )
    nodes = _select_cut_nodes(densities, is_hidden)
    if split_evenly:
        is_smooth = jnp.sum(jnp.abs(dot(get_precision().to_array(LAST_COEFFICIENTS), values))) < 1e-2
        is_even = is_smooth & (jnp.ptp(values) < _MAX_EVENLY_SPLIT_RANGE) & ~jnp.any(is_hidden)
        nodes = jnp.where(is_even, jnp.array(_THIRDS), nodes)
    return estimate, jnp.asarray(t)[nodes]


def estimate_moments(
    values: Array, weights: Array, statistics: Array
) -> tuple[SegmentEstimate, Array, Array]:
    """Return a segment's estimate without errors, its density at the nodes, and that times centered phi."""
    sqrt_densities, log_mass = _compute_sqrt_densities(values, weights)
    statistics = jnp.where(sqrt_densities > 0, statistics, 0)
    mean = jnp.sum(weights * sqrt_densities**2 * statistics, axis=1)
    deviations = sqrt_densities * (statistics - mean[:, None])
    std = _compute_norm(jnp.sqrt(weights) * deviations, axis=1)
    zero = jnp.zeros_like(log_mass)
    return (
        SegmentEstimate(log_mass, zero, zero, mean, std, 0 * mean),
        sqrt_densities**2,
        sqrt_densities * deviations,
    )


def _compute_sqrt_densities(values: Array, weights: Array | float) -> tuple[Array, Array]:
    """Return the square roots of the normalized densities, which prevent overflow, and the log mass."""
    maximum = jnp.max(values)
    # XLA may round `values` differently for each use, and at large magnitudes one ulp overflows exp.
    maximum = jnp.where(maximum == -jnp.inf, 0, maximum - 4 * get_precision().eps * jnp.abs(maximum))
    sqrt_densities = jnp.exp(jnp.minimum(values - maximum, 1) / 2)
    mass = jnp.sum(weights * sqrt_densities**2)
    return jnp.where(mass == 0, 0, sqrt_densities / jnp.sqrt(mass)), maximum + jnp.log(mass)


def _select_cut_nodes(densities: Array, is_hidden: Array) -> Array:
    """Return the two nodes that bracket a hidden peak or a jump, or else split the panel in thirds."""
    changes = jnp.abs(jnp.diff(densities))
    peak, jump = jnp.argmax(densities), jnp.argmax(changes)
    first = jnp.where(is_hidden[peak], peak - 1, jump)
    last = jnp.where(is_hidden[peak], peak + 1, jump + 1)
    # At an endpoint, the middle panel takes the next few gaps, which cover the nearby scales.
    low_end, high_end, thirds = (
        jnp.array([1, 6]),
        jnp.array([NODE_COUNT - 7, NODE_COUNT - 2]),
        jnp.array(_THIRDS),
    )
    nodes = jnp.where(
        first < 1, low_end, jnp.where(last > NODE_COUNT - 2, high_end, jnp.stack([first, last]))
    )
    return jnp.where(is_hidden[peak] | (changes[jump] > 0.45 * jnp.sum(changes)), nodes, thirds)


def weight_errors(estimates: SegmentEstimate) -> Errors:
    """Weight the error of each stacked segment by its fraction of the mass and of the moments."""
    sqrt_densities = _compute_sqrt_densities(estimates.log_mass, 1.0)[0][:, None]
    mean = jnp.sum(sqrt_densities * (sqrt_densities * estimates.mean), axis=0)
    offsets = jnp.abs(sqrt_densities * (estimates.mean - mean))
    sizes = offsets + sqrt_densities * estimates.std
    min_scale = 1e3 * get_precision().eps * jnp.abs(mean) + get_precision().tiny  # for a constant statistic
    deviation = jnp.sum(sqrt_densities * sizes, axis=0) + min_scale
    std = _compute_norm(sizes, axis=0) + min_scale
    mass_errors, mean_errors = estimates.mass_error[:, None], sqrt_densities * estimates.mean_error
    variance = mass_errors * (offsets / std) ** 2 + 2 * (mean_errors / std) * (sizes / std)
    # Where the mass underflows, the derivatives of log Z omit its contribution to the variance.
    underflow_errors = jnp.where(sqrt_densities**2 < get_precision().tiny ** 0.8, (sizes / std) ** 2, 0)
    return Errors(
        (mass_errors * sqrt_densities**2)[:, 0],
        sqrt_densities * (mass_errors * offsets + mean_errors) / deviation,
        variance + underflow_errors,
    )


def _compute_norm(entries: Array, axis: int) -> Array:
    """Return the Euclidean norm along `axis`, without overflow."""
    largest = jnp.max(jnp.abs(entries), axis, keepdims=True) + get_precision().tiny
    return jnp.squeeze(largest, axis) * jnp.sqrt(jnp.sum((entries / largest) ** 2, axis))
