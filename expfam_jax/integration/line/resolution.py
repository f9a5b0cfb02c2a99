"""The check that a fixed rule resolves every narrow feature of an integrand that could hold mass."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import reduce_rows, reduce_vector
from expfam_jax.core.precision import get_precision
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.features import concatenate_optional


class FixedRule(NamedTuple):
    """The nodes of a rule, with the distribution that it has found."""

    x: Array
    """The nodes, which are increasing except on a circle."""
    log_masses: Array
    """The normalized log masses at the nodes."""
    weigh: Callable[[Array], Array]
    """The map from `Integrand.evaluate` to the log density plus the log leverage on a variance."""
    is_exact: Any
    """True if every integer between the first node and the last is a node."""
    follows_jumps: bool
    """True if the panels of the rule end at the jumps."""

    def contains(self, integrand: Integrand, low: Array, high: Array) -> Array:
        """Return which ranges from `low` to `high` lie between the first node and the last."""
        return (self.x[0] <= low) & (high <= self.x[-1]) | integrand.support.is_periodic

    def bound_log_length(self, integrand: Integrand, x: Array) -> Array:
        """Return the log of an upper bound on the length of the region around each `x`."""
        return jnp.log(jnp.abs(x) + (math.tau if integrand.support.is_periodic else self.x[-1] - self.x[0]))


def check_resolution(integrand: Integrand, rule: FixedRule) -> Array:
    """Return True if each feature is resolved by the nodes of `rule`, or has negligible mass."""
    features, is_resolved = integrand.features, jnp.array(True)
    assert features is not None
    if features.jumps is not None:
        is_resolved &= _check_jumps(integrand, rule, features.jumps)
    if features.peaks is not None:
        is_resolved &= _check_peaks(integrand, rule, features.peaks)
    centers = None if features.peaks is None else (features.peaks[:, 0] + features.peaks[:, 1]) / 2
    if (positions := concatenate_optional(features.jumps, centers)) is not None and len(positions) > 1:
        is_resolved &= _check_gaps(integrand, rule, jnp.sort(positions))
    if features.unsearched is not None:
        has_mass = jnp.maximum(rule.log_masses[:-1], rule.log_masses[1:]) > _get_negligible_log_mass()
        is_resolved &= rule.is_exact | ~jnp.any(features.unsearched.is_undersampled(rule.x) & has_mass)
    return is_resolved


def _check_jumps(integrand: Integrand, rule: FixedRule, jumps: Array) -> Array:
    before, after = _get_sides(integrand, jumps)
    is_inside = rule.contains(integrand, before, after)
    values = _compute_log_weights_at(
        integrand, rule, jnp.stack([before, after, jumps, jnp.nextafter(jumps, before)])
    )
    is_peak = jnp.max(values[2:], axis=0) > jnp.max(values[:2], axis=0) + 1  # a few floating-point steps wide
    is_resolved = is_inside & (rule.is_exact | rule.follows_jumps & ~is_peak)
    log_masses = jnp.max(values, axis=0) + rule.bound_log_length(integrand, jumps)
    return jnp.all(is_resolved | (log_masses < _get_negligible_log_mass()) | _is_padding(integrand, jumps))


def _check_peaks(integrand: Integrand, rule: FixedRule, peaks: Array) -> Array:
    low, high = peaks[:, 0], peaks[:, 1]
    count = _count_nodes(rule, low, high)
    is_resolved = (count >= 2) | (rule.is_exact & (count >= 1))
    values = _compute_log_weights_at(
        integrand, rule, low + (high - low) * get_precision().to_array([[0.02], [0.5], [0.98]])
    )
    # Between these points the log density can rise by no more than it differs among them.
    highest = reduce_rows(jnp.maximum, values)
    log_masses = 2 * highest - reduce_rows(jnp.minimum, values) + rule.bound_log_length(integrand, low)
    is_negligible = (log_masses < _get_negligible_log_mass()) | (highest == -jnp.inf)
    return jnp.all(is_resolved | is_negligible | _is_padding(integrand, low))


def _check_gaps(integrand: Integrand, rule: FixedRule, positions: Array) -> Array:
    """Return False if a mode with mass lies between two features and outside the nodes, as in a mixture."""
    before, after = _get_sides(integrand, positions)
    low, high = after[:-1], before[1:]
    left, middle, right = _compute_log_weights_at(integrand, rule, jnp.stack([low, (low + high) / 2, high]))
    log_masses = 2 * middle - jnp.minimum(left, right) + jnp.log(high - low + integrand.support.discrete)
    has_mode = (middle > jnp.maximum(left, right)) & (log_masses > _get_negligible_log_mass())
    is_sampled = rule.contains(integrand, (low + high) / 2, (low + high) / 2)
    return ~jnp.any(has_mode & ~is_sampled & ~_is_padding(integrand, positions[1:]))


def _count_nodes(rule: FixedRule, low: Array, high: Array) -> Array:
    count = lambda low, high: reduce_vector(
        jnp.add, ((low <= rule.x) & (rule.x <= high)).astype(rule.x.dtype)
    )
    return jax.vmap(count)(low, high)


def _get_sides(integrand: Integrand, jumps: Array) -> tuple[Array, Array]:
    if integrand.support.discrete:
        return jumps - 1, jumps
    step = 8 * get_precision().eps * jnp.abs(jumps) + get_precision().tiny ** 0.5
    return jumps - step, jumps + step


def _is_padding(integrand: Integrand, positions: Array) -> Array:
    return positions >= integrand.support.ends[1] + integrand.support.discrete  # type: ignore[attr-defined]


def _compute_log_weights_at(integrand: Integrand, rule: FixedRule, x: Array) -> Array:
    support = integrand.support
    points = jnp.round(x.ravel()) if support.discrete else x.ravel()
    points = jnp.where(support.contains(points), points, support.any_point())
    return rule.weigh(integrand.evaluate(points)).reshape(x.shape)


def _get_negligible_log_mass() -> float:
    return math.log(get_precision().tolerance / 10)
