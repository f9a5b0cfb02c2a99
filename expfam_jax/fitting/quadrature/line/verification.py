"""The checks that an estimate from a fixed rule on a line must pass."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.fitting.quadrature.diagnostics import Candidate, FittedDensity
from expfam_jax.fitting.quadrature.objective import Preconditioner
from expfam_jax.fitting.quadrature.tabulation import pad_statistics
from expfam_jax.fitting.summaries.data import CheckPoints, ReducedData
from expfam_jax.integration import smoothness
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.line.axes import is_smooth
from expfam_jax.integration.line.placement import Placement, compute_range, to_coordinate, to_point
from expfam_jax.integration.line.resolution import FixedRule, check_resolution
from expfam_jax.integration.rule import Rule
from expfam_jax.integration.search.amplitude import bound_amplitude
from expfam_jax.supports import Line

# A far peak can weigh on the moments through a large power of x, even with a log mass of -60.
_NEGLIGIBLE_PEAK = -100.0


def has_features(integrand: Integrand) -> bool:
    """Return True if `check_features` has anything to check."""
    return integrand.support.discrete or bool(jax.tree.leaves(integrand.features))


def check_features(
    integrand: Integrand, placement: Placement, density: FittedDensity, log_masses: Array
) -> Array:
    """Return True if the second rule resolves each narrow feature, and skips no pattern on the integers."""
    support: Any = integrand.support

    def compute_log_influence(values: Array) -> Array:
        return density.compute_log_influence(pad_statistics(values, 1 + len(density.eta)))

    if integrand.features and integrand.features.is_recurrent and not support.discrete:
        log_masses += bound_amplitude(
            integrand, density.eta[: jax.eval_shape(integrand.statistics, placement.second.x[0]).size]
        )
    x, is_exact = placement.second.x, placement.is_exact
    rule = FixedRule(x, log_masses, compute_log_influence, is_exact, not support.discrete)
    is_resolved = check_resolution(integrand, rule)
    if support.discrete:
        is_resolved &= is_exact | is_smooth(integrand, *support.ends)
    return is_resolved


class Verifier(NamedTuple):
    """An estimate from the first rule of a placement, evaluated on the second."""

    support: Line
    has_breakpoints: bool
    data: ReducedData
    placement: Placement
    preconditioner: Preconditioner
    candidate: Candidate

    def compute_log_masses(self) -> Array:
        """Return the normalized log masses of the second rule."""
        return self.candidate.compute_log_masses(self.preconditioner, self.candidate.rule)

    def check_smoothness(self, first: Rule) -> Array:
        """Return True unless the masses on the two interleaved rules show a discontinuous derivative."""
        if self.has_breakpoints or self.support.discrete:
            return jnp.array(True)
        log_masses = self.candidate.compute_log_masses(self.preconditioner, first)
        masses = jnp.stack([jnp.exp(log_masses), self.candidate.masses], axis=1).ravel() / 2
        high_frequencies = jnp.abs(dot(smoothness.build_high_frequency_rows(len(masses))[1:], masses))
        rounding_error = self.preconditioner.compute_rounding_error(self.candidate.params)
        return jnp.max(high_frequencies) <= get_precision().tolerance + 4 * rounding_error

    def check_between_nodes(self, smooth_integrand: Integrand | None) -> Array:
        """Return True if no peak can lie between the nodes, and no observation is in a feature they miss."""
        nodes = self.placement.second
        values = self.compute_log_masses() - nodes.log_weights
        if not self.has_breakpoints:
            has_hidden_peak = smoothness.has_sharp_maximum(values, _NEGLIGIBLE_PEAK)
        else:
            upper_bounds = smoothness.bound_peaks(nodes.u, values, jnp.zeros(2, bool))
            has_hidden_peak = jnp.any((upper_bounds > values) & (upper_bounds > _NEGLIGIBLE_PEAK))
        misses_point = self.data.check_points is not None and self._misses_check_point(
            self.data.check_points, values, smooth_integrand
        )
        return ~(has_hidden_peak | misses_point) | self.placement.is_exact

    def check_tail_mass(self, ray_values: Array) -> Array:
        """Return True if on each ray the integrand is negligible, and decreases until phi overflows."""
        rays = self.placement.rays
        if not rays.x.size:
            return jnp.array(True)

        density = self.candidate.get_density(self.preconditioner)
        values = density.compute_log_density(ray_values) + rays.log_weights.ravel()
        values = jnp.where(jnp.isfinite(values), values, -jnp.inf).reshape(rays.x.shape)
        weights = jnp.exp(values) * (1 + density.compute_leverage(ray_values)).reshape(rays.x.shape)
        is_heavy = (weights > get_precision().tolerance) & (values > -jnp.inf)
        # A ray is clipped at the limit of its chart, where equal values may be rounded differently.
        is_increasing = values[:, 1:] - get_precision().eps ** 0.5 * jnp.abs(values[:, 1:]) > values[:, :-1]
        return ~jnp.any(is_heavy[:, :-1] | is_increasing)

    def check_relations(self, ray_values: Array) -> Array:
        """Return True if the linear relations among the statistics hold at every node and on the rays."""
        rules = self.candidate.rule, self.placement.rays.build_rule(self.support, ray_values)
        is_satisfied = [
            self.preconditioner.check_relations(rule.statistics) | (rule.log_weights == -jnp.inf)
            for rule in rules
        ]
        return jnp.all(jnp.concatenate(is_satisfied))

    def _misses_check_point(
        self, check_points: CheckPoints, values: Array, smooth_integrand: Integrand | None
    ) -> Array:
        support, nodes, location = self.support, self.placement.second, self.data.location
        candidate, density = self.candidate, self.candidate.get_density(self.preconditioner)
        u = to_coordinate(support, location, check_points.x, check_points.coordinates)
        observed = density.compute_log_density(check_points.values)
        noise = self.preconditioner.compute_rounding_error(candidate.params)
        noise += get_precision().eps * jnp.abs(candidate.expansion.value)
        if smooth_integrand is not None:

            def compute_log_density(u: Array) -> Array:
                return density.compute_log_density(smooth_integrand.evaluate(to_point(support, u)))

            node_count = 12 + 2 * len(candidate.params)  # enough for a Fourier series with that many terms
            residuals = smoothness.compute_polynomial_residuals(
                compute_log_density, *compute_range(support, location), node_count, noise, u, observed
            )
        else:
            cells = smoothness.build_chords(nodes.u, values, noise + get_precision().eps * jnp.abs(values))
            residuals = smoothness.compute_chord_residuals(cells, u, observed)
        return jnp.any(check_points.is_present & ~(residuals <= 1) & (nodes.u[0] <= u) & (u <= nodes.u[-1]))
