"""The fast path for log Z on a line, for smooth integrands with light tails.

A scan of every magnitude, whose nodes do not depend on eta, locates the mass. A trapezoid rule on that range
must then verify that the integrand is smooth.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.linalg import combine_rows, compute_weighted_gram, dot, reduce_rows, reduce_vector
from expfam_jax.core.precision import MOMENT_TOLERANCE_FACTOR, get_precision
from expfam_jax.core.status import Status
from expfam_jax.integration.integrand import Integrand, compute_positive_ratios
from expfam_jax.integration.line.resolution import FixedRule, check_resolution
from expfam_jax.integration.partition import PartitionResult
from expfam_jax.integration.search.amplitude import bound_amplitude
from expfam_jax.integration.smoothness import build_high_frequency_rows, has_sharp_maximum
from expfam_jax.supports.charts import Identity

NODE_COUNT = 192
_SCAN_SIZE = 384
_ZOOM_SIZE = 32
_MAX_ZOOM_COUNT = 6
# A distant peak of small mass can still affect the moments, through a large power of x.
_NEGLIGIBLE_PEAK = -70.0


class _Window(NamedTuple):
    """A range of u that holds the mass."""

    low: Array
    high: Array
    center: Array
    fraction: Array
    """The width of the window, as a fraction of the range of the nodes that it was found from."""


def integrate_on_fixed_rule(integrand: Integrand, eta: Array) -> PartitionResult:
    """Return all outputs with the status OK, or the status INACCURATE with undefined values."""
    support: Any = integrand.support
    if support.is_periodic:
        x = jnp.asarray(
            get_precision().to_array(math.tau * (np.arange(NODE_COUNT) + 0.3) / NODE_COUNT - math.pi)
        )
        result, _, log_masses = _sum_nodes(
            eta, integrand.evaluate(x), math.log(math.tau / NODE_COUNT), is_exact=False
        )
        return _set_status(result, _check_features(integrand, eta, result, x, log_masses))
    scan = _Scan.from_integrand(integrand, eta)
    window = _shrink_window(integrand, eta, _find_window(scan.u, scan.values))
    nodes, log_weights = (_build_integer_nodes if support.discrete else _build_sinh_nodes)(support, window)
    result, negligible_ends, log_masses = _sum_nodes(
        eta, _evaluate_integrand(integrand, nodes), log_weights, is_exact=support.discrete
    )

    # The nodes must span the window, and end where the mass is negligible or the support ends.
    (min_u, max_u), margin = support.limits()[0], (window.high - window.low) / 64
    is_closed = support.discrete & jnp.stack([nodes[0] <= min_u, nodes[-1] >= max_u])
    is_verified = (nodes[0] <= window.low + margin) & (nodes[-1] >= window.high - margin)
    is_verified &= jnp.all(negligible_ends | is_closed) & scan.is_complete(support)
    weighted = _add_leverage(scan.values, scan.integrand_values, jnp.diagonal(result.fisher))
    has_mass = weighted + scan.log_widths > result.log_partition + math.log(get_precision().tolerance)
    is_verified &= ~reduce_vector(jnp.logical_or, has_mass & ((scan.u < nodes[0]) | (scan.u > nodes[-1])))
    is_verified &= scan.has_decreasing_tails(support, eta, weighted)
    x = support.locate(nodes[None])[0]
    return _set_status(result, is_verified & _check_features(integrand, eta, result, x, log_masses))


def _set_status(result: PartitionResult, is_verified: Array) -> PartitionResult:
    return result._replace(status=jnp.where(is_verified, result.status, Status.INACCURATE).astype(jnp.int32))


def _check_features(
    integrand: Integrand, eta: Array, result: PartitionResult, x: Array, log_masses: Array
) -> Array:
    def weigh(integrand_values: Array) -> Array:
        values = _compute_exponent(eta, integrand_values) - result.log_partition
        return _add_leverage(values, integrand_values, jnp.diagonal(result.fisher))

    if integrand.features and integrand.features.is_recurrent and not integrand.support.discrete:
        log_masses += bound_amplitude(integrand, eta)
    return check_resolution(integrand, FixedRule(x, log_masses, weigh, integrand.support.discrete, False))


def _add_leverage(values: Array, integrand_values: Array, variances: Array) -> Array:
    """Add to the log densities `values` the log of each point's leverage on a variance."""
    log_sizes = 2 * jnp.log(jnp.abs(integrand_values[1:]) + get_precision().tiny) - math.log(
        MOMENT_TOLERANCE_FACTOR
    )
    leverage = reduce_rows(jnp.maximum, log_sizes - jnp.log(variances)[:, None])
    return jnp.where(values > -jnp.inf, values + jnp.maximum(leverage, 0), -jnp.inf)


class _Scan(NamedTuple):
    """The integrand at every magnitude. Only the values depend on eta."""

    u: Array
    integrand_values: Array
    is_usable: Array
    values: Array

    @classmethod
    def from_integrand(cls, integrand: Integrand, eta: Array) -> "_Scan":
        u = _build_scan_nodes(integrand.support)
        integrand_values = _evaluate_integrand(integrand, u)
        is_usable = ~reduce_rows(jnp.logical_or, ~(jnp.abs(integrand_values) < get_precision().huge ** 0.9))
        return cls(
            u,
            integrand_values,
            is_usable,
            jnp.where(is_usable, _compute_exponent(eta, integrand_values), -jnp.inf),
        )

    @property
    def log_widths(self) -> Array:
        return jnp.log(jnp.asarray(jnp.gradient(self.u)))

    def is_complete(self, support: Any) -> Array:
        """Return True if overflow explains the unusable nodes: all are distant, with none usable beyond."""
        is_central = jnp.abs(jnp.arcsinh(self.u) if isinstance(support.chart, Identity) else self.u) < 5
        return (jnp.sum(jnp.diff(jnp.pad(self.is_usable, 1))) == 2) & jnp.all(self.is_usable | ~is_central)

    def has_decreasing_tails(self, support: Any, eta: Array, weighted: Array) -> Array:
        """Return False if a tail increases or has a growing positive term, since it may diverge."""
        is_distinct = jnp.diff(self.u) > 0
        first = jnp.argmax(self.is_usable[:-1] & is_distinct)
        last = len(self.u) - 1 - jnp.argmax((self.is_usable[1:] & is_distinct)[::-1])
        outer, inner = jnp.stack([first, last]), jnp.stack([first + 2, last - 2])
        is_decreasing = (weighted[outer] < weighted[inner] - 0.01) | (weighted[outer] == -jnp.inf)
        outer_ratios, inner_ratios = (
            compute_positive_ratios(eta, self.integrand_values[:, indices]) for indices in (outer, inner)
        )
        is_growing = jnp.any((inner_ratios > 0) & (outer_ratios > (1 + 1e-3) * inner_ratios), axis=1)
        is_closed = np.isfinite(support.ends) if support.discrete else False
        return jnp.all(is_decreasing & ~is_growing | is_closed)


def _build_scan_nodes(support: Any) -> Array:
    """Return increasing u at every magnitude of x, most densely near a magnitude of 1."""
    logs = 6 * np.sinh(np.linspace(-1, 1, _SCAN_SIZE) * np.arcsinh((math.log(get_precision().huge) - 12) / 6))
    u = get_precision().to_array(np.sinh(logs) if isinstance(support.chart, Identity) else logs)
    return jnp.clip(jnp.round(u) if support.discrete else u, *support.limits()[0])


def _evaluate_integrand(integrand: Integrand, u: Array) -> Array:
    x, log_jacobian = integrand.support.locate(u[None])
    return integrand.evaluate(x).at[0].add(log_jacobian)


def _compute_exponent(eta: Array, integrand_values: Array) -> Array:
    return integrand_values[0] + combine_rows(eta, integrand_values[1:])


def _find_window(u: Array, values: Array) -> _Window:
    """Return the range of `u` around all nodes with mass, and all local maxima that could hide mass."""
    maximum = reduce_vector(jnp.maximum, values)
    padded = jnp.pad(values, 1, constant_values=-jnp.inf)
    left, right = values - padded[:-2], values - padded[2:]
    is_maximum = (left >= 0) & (right >= 0) & (jnp.minimum(left, right) + (left + right < jnp.inf) > 0)
    is_kept = values > maximum + math.log(get_precision().tolerance) - 10
    is_kept |= is_maximum & (values + 2 * jnp.maximum(left, right) > maximum + _NEGLIGIBLE_PEAK)
    neighbors = jnp.pad(u, 1, mode="edge")
    low = -reduce_vector(jnp.maximum, jnp.where(is_kept, -neighbors[:-2], -jnp.inf))
    high = reduce_vector(jnp.maximum, jnp.where(is_kept, neighbors[2:], -jnp.inf))
    core_weights = jnp.maximum(values - maximum + 4, 0)
    center = reduce_vector(jnp.add, core_weights * u) / reduce_vector(jnp.add, core_weights)
    return _Window(low, high, center, (high - low) / (u[-1] - u[0]))


def _shrink_window(integrand: Integrand, eta: Array, window: _Window) -> _Window:
    fractions = get_precision().to_array(np.linspace(0, 1, _ZOOM_SIZE))

    def zoom(state: tuple[_Window, Any]) -> tuple[_Window, Any]:
        u = state[0].low + (state[0].high - state[0].low) * fractions
        u = jnp.round(u) if integrand.support.discrete else u
        return _find_window(u, _compute_exponent(eta, _evaluate_integrand(integrand, u))), state[1] + 1

    def should_continue(state: tuple[_Window, Any]) -> Array:
        window, count = state
        is_long = window.high - window.low >= NODE_COUNT if integrand.support.discrete else True
        return is_long & (window.fraction < 0.5) & (count < _MAX_ZOOM_COUNT)

    return lax.while_loop(should_continue, zoom, (window._replace(fraction=0 * window.fraction), 0))[0]


def _build_sinh_nodes(support: Any, window: _Window) -> tuple[Array, Array]:
    """Return nodes that are evenly spaced in t, where u = center + scale sinh t, and their log weights."""
    low, high, center, _ = window
    scale = jnp.maximum(jnp.minimum(center - low, high - center), (high - low) / 200) / 2
    start, stop = jnp.arcsinh((jnp.stack([low, high]) - center) / scale)
    growth = jnp.exp(start + (stop - start) * get_precision().to_array(np.linspace(0, 1, NODE_COUNT)))
    spacings = scale / 2 * (stop - start) / (NODE_COUNT - 1) * (growth + 1 / growth)
    return center + scale / 2 * (growth - 1 / growth), jnp.log(spacings)


def _build_integer_nodes(support: Any, window: _Window) -> tuple[Array, Array]:
    low, high = support.limits()[0]
    start = jnp.clip(jnp.round((window.low + window.high - NODE_COUNT) / 2), low, high - NODE_COUNT + 1)
    return start + get_precision().to_array(np.arange(NODE_COUNT)), jnp.zeros_like(start)


def _sum_nodes(
    eta: Array, integrand_values: Array, log_weights: Any, is_exact: bool
) -> tuple[PartitionResult, Array, Array]:
    """Sum over the nodes, and check the high-frequency error unless `is_exact`.

    Returns:
        The result, whether each end is negligible, and the log masses relative to the greatest.
    """
    values = _compute_exponent(eta, integrand_values) + log_weights
    maximum = reduce_vector(jnp.maximum, values)
    masses = jnp.exp(values - maximum)
    total = reduce_vector(jnp.add, masses)
    masses /= total
    mean = dot(integrand_values[1:], masses)
    offsets = integrand_values[1:] - mean[:, None]
    fisher = compute_weighted_gram(offsets, masses)
    variances = jnp.diagonal(fisher)

    sizes = jnp.abs(mean) + jnp.sqrt(variances)
    rounding_error = get_precision().eps * (
        combine_rows(jnp.abs(eta), sizes) + dot(jnp.abs(integrand_values[0]), masses)
    )
    tolerance = get_precision().tolerance + 4 * rounding_error
    weighted = masses * offsets
    summands = jnp.concatenate([masses[None], weighted, weighted * offsets])
    errors = reduce_rows(jnp.maximum, jnp.abs(dot(summands, build_high_frequency_rows(NODE_COUNT).T)).T) * (
        not is_exact
    )
    error, (mean_errors, variance_errors) = errors[0], jnp.split(errors[1:], 2)
    moment_errors = mean_errors / jnp.sqrt(variances) + variance_errors / variances
    is_verified = (error <= tolerance) & (
        reduce_rows(jnp.maximum, moment_errors) <= MOMENT_TOLERANCE_FACTOR * tolerance
    )
    is_verified &= rounding_error <= get_precision().max_rounding_error
    is_verified &= is_exact | ~has_sharp_maximum(values - maximum, _NEGLIGIBLE_PEAK)
    leverage = reduce_rows(jnp.maximum, offsets[:, :: NODE_COUNT - 1] ** 2 / variances[:, None])
    is_end_negligible = (
        8 * masses[:: NODE_COUNT - 1] * (1 + leverage / MOMENT_TOLERANCE_FACTOR) < get_precision().tolerance
    )
    status = jnp.where(is_verified, Status.OK, Status.INACCURATE).astype(jnp.int32)
    return (
        PartitionResult(
            maximum + jnp.log(total), mean, (fisher + fisher.T) / 2, status, error + rounding_error
        ),
        is_end_negligible,
        values - maximum,
    )
