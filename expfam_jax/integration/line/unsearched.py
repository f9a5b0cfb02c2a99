"""The treatment of a panel that may hold features which the search has not listed."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.integration.chebyshev import NODE_COUNT, NODES
from expfam_jax.integration.integrand import Integrand, compute_exponent
from expfam_jax.integration.line.axes import Axis, Sample
from expfam_jax.integration.line.panels import SegmentEstimate
from expfam_jax.integration.search.amplitude import bound_exponent
from expfam_jax.integration.search.line_features import MAX_FEATURE_COUNT, MIN_LISTED_PERIOD
from expfam_jax.integration.search.program import trace_program

# With more undersampled gaps than this, a panel is not cut around one of them.
_MAX_ISOLATED_GAP_COUNT = 3
# A cut at a jump must lie this many times eps * |x| inside its panel.
_MIN_CUT_STEPS = 16


def add_unsearched_mass(
    integrand: Integrand, eta: Array, sample: Sample, estimate: SegmentEstimate
) -> tuple[SegmentEstimate, Array]:
    """Add the mass that the undersampled gaps of a panel could hide to its error.

    Returns:
        The new content, and the log of that mass for each gap, which is -inf if the gap is resolved.
    """
    features = integrand.features
    assert features is not None
    assert features.unsearched is not None
    is_marked = features.unsearched.is_undersampled(sample.points) & ~sample.is_exact
    bounds = compute_exponent(eta, sample.integrand_values)
    if features.is_recurrent:
        x = jnp.round(sample.points) if integrand.support.discrete else sample.points
        raised = bound_exponent(integrand, eta, x, bounds - sample.log_jacobian) + sample.log_jacobian
        if integrand.support.discrete:  # a feature that no node shows covers few of the integers in a gap
            raised -= jnp.log(_estimate_period(features.jumps))
        bounds = jnp.maximum(bounds, raised)
    log_widths = get_precision().to_array(np.log(np.diff(NODES)))
    log_masses = jnp.where(is_marked, jnp.maximum(bounds[:-1], bounds[1:]) + log_widths, -jnp.inf)
    log_hidden = jax.nn.logsumexp(log_masses)
    error = jnp.where(log_hidden > -jnp.inf, jnp.exp(jnp.minimum(log_hidden - estimate.log_mass, 0)), 0)
    log_mass, error = jnp.maximum(estimate.log_mass, log_hidden), jnp.maximum(estimate.mass_error, error)
    return estimate._replace(log_mass=log_mass, mass_error=error), log_masses


def _estimate_period(jumps: Array | None) -> Array | int:
    """Return the median distance between pairs of listed jumps on the integers."""
    if jumps is None or len(jumps) < MAX_FEATURE_COUNT // 2:
        return MIN_LISTED_PERIOD
    first = jnp.sort(jumps)[:MIN_LISTED_PERIOD]
    period = jnp.median(first[2:] - first[:-2])
    return jnp.where((period > 0) & (period < jnp.inf), period, 1)


def select_cuts(
    integrand: Integrand, axis: Axis, ends: tuple[Array, Array], x: Array, log_masses: Array, default: Array
) -> Array:
    """Return two edges for a panel with the nodes `x`: at jumps, around an isolated gap, or the `default`.

    `log_masses` are those of `add_unsearched_mass`.
    """
    is_marked = log_masses > -jnp.inf
    is_isolated = jnp.any(is_marked) & (jnp.sum(is_marked) <= _MAX_ISOLATED_GAP_COUNT)
    indices = jnp.clip(jnp.argmax(log_masses), 1, NODE_COUNT - 3) + np.arange(2)
    cuts = jnp.where(
        is_isolated, axis.select_cuts(*ends, jnp.asarray(get_precision().to_array(NODES))[indices]), default
    )
    program, arrays = trace_program(integrand.functions, integrand.support)
    if integrand.support.discrete or not program.switches.crossings:
        return cuts
    states, inputs = [c.state for c in program.switches.crossings], dict(enumerate(arrays, 1))
    compute_states = jax.vmap(lambda x: program.compute_entries(states, inputs, x))
    at_nodes = compute_states(x)
    counts = jnp.cumsum(is_marked & jnp.any(jnp.abs(jnp.diff(at_nodes, axis=0)) > 0, axis=1))
    gaps = jnp.argmax(counts > (counts[-1] * np.array([[1], [2]])) // 3, axis=1)

    def bisect(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = bracket[0] / 2 + bracket[1] / 2
        is_past = jnp.any(compute_states(middle) != at_nodes[gaps], axis=1)
        return jnp.where(is_past, bracket[0], middle), jnp.where(is_past, middle, bracket[1])

    def is_wide(bracket: tuple[Array, Array]) -> Array:
        step = get_precision().eps * jnp.abs(bracket[1]) + get_precision().tiny ** 0.5
        return jnp.any(bracket[1] - bracket[0] > step) & (counts[-1] > 0)

    jumps = lax.while_loop(is_wide, bisect, (x[gaps], x[gaps + 1]))[1]
    low, high = ends
    # A single jump leaves the second cut to halve the longer side.
    middle = jumps[0] / 2 + jnp.where(jumps[0] - low > high - jumps[0], low, high) / 2
    jumps = jnp.sort(jumps.at[1].set(jnp.where(counts[-1] > 1, jumps[1], middle)))
    lengths = jnp.diff(jumps, prepend=low[None], append=high[None])
    is_usable = (counts[-1] > 0) & jnp.all(lengths > _MIN_CUT_STEPS * get_precision().eps * jnp.abs(jumps[0]))
    return jnp.where(is_usable, jumps, cuts)
