"""The mass on a line that floating point cannot resolve, because it lies within a few steps of a feature."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.integration.integrand import Integrand, compute_exponent
from expfam_jax.integration.line.adaptive import Mesh

# The end nodes of a panel lie this many times eps * |x| inside it.
_END_OFFSET = 4
_MIN_PEAK_STEPS = 64
# A logarithm is so large at a pole that the mass there counts more in its variance than in log Z.
_POLE_LEVERAGE = 10


def estimate_breakpoint_rounding(integrand: Integrand, mesh: Mesh) -> Any:
    """Return the fraction of the mass that rounding the breakpoints could move."""
    if (breakpoints := integrand.all_breakpoints) is None or integrand.support.discrete:
        return 0
    low, high, _, estimate, _ = lax.stop_gradient(mesh.panels)
    # Refinement puts further edges at the jumps of a periodic operation that are not listed.
    is_recurrent = integrand.features is not None and integrand.features.is_recurrent
    starts_at_jump = (jnp.any(low[:, None] == breakpoints, axis=1) | is_recurrent) & (low < high)
    fractions = jax.nn.softmax(estimate.log_mass) * get_precision().eps * jnp.abs(low) / (high - low)
    return jnp.sum(jnp.where(starts_at_jump, fractions, 0))


def estimate_unreachable_mass(integrand: Integrand, eta: Array, mesh: Mesh) -> Any:
    """Return the fraction of the mass at poles and peaks that lies closer to them than any node can."""
    integrand = lax.stop_gradient(integrand)
    fraction: Any = 0
    features, eps = integrand.features, get_precision().eps
    if features is None or integrand.support.discrete:
        return fraction

    def compute_fractions(x: Array, widths: Array) -> Array:
        log_partition = jax.nn.logsumexp(lax.stop_gradient(mesh.panels.estimate.log_mass))
        log_densities = compute_exponent(eta, integrand.evaluate(x.ravel())).reshape(x.shape)
        is_inside = x < integrand.support.ends[1]  # type: ignore[attr-defined]
        return jnp.where(
            is_inside & jnp.isfinite(log_densities), jnp.exp(log_densities - log_partition) * widths, 0
        )

    if features.jumps is not None:
        steps = eps * jnp.abs(jnp.where(jnp.isfinite(features.jumps), features.jumps, 0))
        sides = _END_OFFSET * get_precision().to_array([[-1], [1], [-2], [2]]) * steps
        x = jnp.concatenate(
            [features.jumps + sides, jnp.stack([features.jumps, jnp.nextafter(features.jumps, -jnp.inf)])]
        )
        near, far, at_jump = jnp.split(compute_fractions(x, steps), 3)
        # Beside a pole |x|^-a, a / (1 - a) times the mass that the end node shows is missing.
        powers = jnp.clip(jnp.log2(jnp.where(far > 0, near / far, 1)), 0, 0.99)
        fraction += _POLE_LEVERAGE * _END_OFFSET * jnp.sum(near * powers / (1 - powers))
        fraction += jnp.sum(jnp.maximum(at_jump - 2 * jnp.max(near, axis=0), 0))
    if features.peaks is not None:
        low, high = jnp.asarray(features.peaks).T
        steps = eps * jnp.abs(low)
        fractions = compute_fractions((low + high) / 2, high - low + steps)
        fraction += jnp.sum(jnp.where(high - low < _MIN_PEAK_STEPS * steps, fractions, 0))
    return fraction
