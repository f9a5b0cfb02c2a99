"""Tabulation of the cumulative masses of one distribution, on its whole support or in a window of a tail."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from expfam_jax.core.autodiff import attach_jvp
from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.integration import chebyshev
from expfam_jax.integration.integral import compute_integral
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.line.adaptive import Mesh, attach_derivatives, refine_mesh
from expfam_jax.integration.line.axes import Sample, build_axis
from expfam_jax.integration.line.curve import Curve, Extrapolation
from expfam_jax.integration.line.segments import (
    Segments,
    Window,
    accumulate_both_ways,
    estimate_tail_errors,
    get_max_log_mass,
    select_log_scale,
    sort_segments,
)
from expfam_jax.integration.line.steps import Steps
from expfam_jax.integration.line.tails import measure_rate
from expfam_jax.integration.search.locate import locate_features
from expfam_jax.special.elementary import safe_log

# The log of a factor that bounds a sum of segments by the largest, with a margin for unresolved ones.
_LOG_BOUND_MARGIN = 10


def tabulate_tails(integrand: Integrand, eta: Array, extra_breakpoints: Array | None) -> Steps | Curve:
    """Tabulate both tails of the whole distribution."""
    integrand = locate_features(integrand)
    integral = compute_integral(
        integrand, eta, extra_breakpoints, Partial(estimate_tail_errors, None), split_evenly=True
    )
    sentinel = jnp.where(integral.sentinel == 0, 0, jnp.nan)
    if integral.mesh is None:
        return Steps(integrand.support.all_points(), integral.rule.compute_log_masses(eta), sentinel)
    return _build_curve(integrand, eta, integral.mesh, None, None)._replace(sentinel=sentinel)


def tabulate_window(
    integrand: Integrand, eta: Array, extra_breakpoints: Array | None, window: Window, log_partition: Array
) -> Curve:
    """Tabulate the part of one tail that lies in `window`, on a mesh that is refined for that part alone."""
    integrand, window = locate_features(integrand), lax.stop_gradient(window)
    edges = (
        window.boundary[None] if extra_breakpoints is None else jnp.append(extra_breakpoints, window.boundary)
    )
    mesh = refine_mesh(integrand, eta, edges, Partial(estimate_tail_errors, window), split_evenly=True)
    # Derivatives are kept for the heaviest segments, which must be those of the window.
    segments = sort_segments(*mesh, window)
    log_masses = jnp.zeros_like(segments.log_mass).at[segments.order].set(segments.log_mass)
    panels = mesh.panels._replace(estimate=mesh.panels.estimate._replace(log_mass=log_masses[:-2]))
    diagnoses = mesh.diagnoses._replace(estimate=mesh.diagnoses.estimate._replace(log_mass=log_masses[-2:]))
    mesh = attach_derivatives(integrand, Mesh(panels, mesh.tails, diagnoses))
    return _build_curve(integrand, eta, mesh, window, log_partition)


def _build_curve(
    integrand: Integrand, eta: Array, mesh: Mesh, window: Window | None, log_partition: Array | None
) -> Curve:
    """Tabulate a refined mesh. Without a `window`, the mesh itself gives `log_partition`."""
    panels, tails, diagnoses = mesh
    segments = sort_segments(panels, tails, diagnoses, None)
    panel_logs, tail_logs = jnp.split(mesh.build_rule().compute_log_masses(eta), [panels.sample.weights.size])
    panel_logs, tail_logs = (
        jnp.where(estimate.log_mass[:, None] == -jnp.inf, -jnp.inf, logs.reshape(len(estimate.log_mass), -1))
        for logs, estimate in ((panel_logs, panels.estimate), (tail_logs, diagnoses.estimate))
    )
    log_scale = select_log_scale(jnp.append(panel_logs, tail_logs), window)
    tail_excess = jnp.maximum(
        jnp.max(lax.stop_gradient(tail_logs), axis=1) - log_scale - get_max_log_mass(), 0
    )
    node_masses = _exponentiate(panel_logs - log_scale)
    tail_masses = jnp.sum(_exponentiate(tail_logs - log_scale - tail_excess[:, None]), axis=1)
    log_unit = jnp.zeros_like(log_scale) if log_partition is None else log_scale - log_partition
    if log_partition is None:
        total = jnp.sum(node_masses) + jnp.sum(tail_masses)
        node_masses, tail_masses = node_masses / total, tail_masses / total
        log_partition = log_scale = log_scale + jnp.log(total)

    sort = lambda rows: jnp.pad(rows, [(0, 2)] + [(0, 0)] * (rows.ndim - 1))[segments.order]
    masses = jnp.append(jnp.sum(node_masses, axis=1), tail_masses)[segments.order]
    coefficients, partial_sums = _integrate_panels(panels.sample, node_masses, integrand.support.discrete)
    is_interpolated = sort(~panels.sample.is_exact)
    errors = _accumulate_errors(segments, is_interpolated, *lax.stop_gradient((masses, log_scale)))
    log_bounds = jnp.stack([lax.cummax(segments.log_mass), lax.cummax(segments.log_mass, reverse=True)])
    rates = attach_jvp(
        tails.rate, measure_rate, tails.rate, jnp.where(tail_masses[:, None] > 0, tail_logs, 0)
    )
    scales = jnp.abs(tails.step_size) + 1 / tails.rate
    return Curve(
        axis=build_axis(integrand),
        segments=segments,
        last_index=jnp.sum(segments.low < jnp.inf) - 1,
        is_exact=sort(panels.sample.is_exact),
        masses=masses,
        cumulative=accumulate_both_ways(masses),
        coefficients=sort(coefficients),
        partial_sums=jax.vmap(sort)(partial_sums),
        errors=errors,
        log_bounds=log_bounds + (_LOG_BOUND_MARGIN - lax.stop_gradient(log_partition)),
        extrapolation=Extrapolation(tails.edge, rates, safe_log(tail_masses) + tail_excess, scales),
        window=window,
        log_unit=log_unit,
        log_partition=log_partition,
        sentinel=jnp.zeros_like(log_unit),
    )


def _exponentiate(log_masses: Array) -> Array:
    """Return the masses, clipped against overflow without losing the derivatives of their logarithms."""
    return jnp.exp(attach_jvp(jnp.minimum(log_masses, get_max_log_mass()), jnp.positive, log_masses))


def _integrate_panels(sample: Sample, node_masses: Array, is_discrete: bool) -> tuple[Array, Array]:
    """Return the `coefficients` and the `partial_sums` of a `Curve`, in the order of the slots."""
    heights = node_masses / jnp.where(sample.weights > 0, sample.weights, 1)
    terms = dot(get_precision().to_array(chebyshev.PARTIAL_SUMS), heights.T)
    coefficients = jnp.sum(chebyshev.compute_cell_powers(sample.cell_width)[:, None] * terms, axis=0).T
    below = jnp.pad(dot(coefficients, get_precision().to_array(chebyshev.AT_NODES.T)), ((0, 0), (1, 0)))
    interpolated = jnp.stack([below, below - jnp.sum(node_masses, axis=1, keepdims=True)])
    if not is_discrete:
        return coefficients, interpolated
    summed = accumulate_both_ways(node_masses) * get_precision().to_array([1, -1])[:, None, None]
    return coefficients, jnp.where(sample.is_exact[:, None], summed, interpolated)


def _accumulate_errors(segments: Segments, is_interpolated: Array, masses: Array, log_scale: Array) -> Array:
    """Return the `errors` of a `Curve`: truncation errors from a segment outwards, and its own rounding."""
    log_masses = segments.log_mass - 16 * get_precision().eps * jnp.abs(segments.log_mass) - log_scale
    upper_estimates = jnp.maximum(masses, jnp.exp(jnp.minimum(log_masses, get_max_log_mass())))
    below, above = accumulate_both_ways(segments.truncation_error * upper_estimates)
    return jnp.stack([below[1:], above[:-1]]) + is_interpolated * segments.interpolation_error * masses
