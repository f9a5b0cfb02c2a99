"""The problem on the nodes of one mesh, with constraints for the boundary of the natural parameter space."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.fitting.quadrature.objective import Preconditioner, RuleObjective
from expfam_jax.integration.line.adaptive import Mesh
from expfam_jax.integration.line.placement import compute_log_reference
from expfam_jax.integration.location import Location
from expfam_jax.integration.rule import Rule

# This fraction of the reference stays broad, so that the preconditioner keeps a direction of vanishing mass.
_BROAD_FRACTION = 1e-6
# A residual below this many standard deviations costs less than 1e-8 of log likelihood per observation.
_NEGLIGIBLE_RESIDUAL = 1e-4


def _get_max_radius() -> float:
    """Return the radius of the nodes that the solver uses, in standard deviations: 4e19 in float64.

    An iterate with mass beyond it indicates an optimum on the boundary.
    """
    return get_precision().eps ** -1.25


class Subproblem(NamedTuple):
    """The nodes that the solver uses, and those beyond its radius."""

    rule: Rule
    is_within_radius: Array
    log_reference: Array
    preconditioner: Preconditioner

    @classmethod
    def from_mesh(
        cls, mesh: Mesh, support: Any, location: Location, moments: Array, eta: Array, is_constrained: Array
    ) -> "Subproblem":
        """Standardize by a reference that resembles the sample, narrowed to where `eta` has its mass."""
        rule, (u, log_widths) = mesh.build_rule(), _compute_node_coordinates(support, mesh)
        broad = log_widths + compute_log_reference(support, location, u)
        broad = jax.nn.log_softmax(jnp.where(jnp.isfinite(broad + rule.log_weights), broad, -jnp.inf))
        is_near = broad - log_widths > jnp.max(jnp.where(broad > -jnp.inf, broad - log_widths, -jnp.inf)) - 20
        narrow = jax.nn.log_softmax(jnp.where(is_near, rule.compute_log_masses(eta), -jnp.inf))
        log_reference = jnp.where(
            jnp.any(jnp.isnan(narrow)), broad, jnp.logaddexp(broad + jnp.log(_BROAD_FRACTION), narrow)
        )
        log_reference = jnp.where(broad > -100, log_reference, -jnp.inf)
        preconditioner = _build_preconditioner(rule, moments, jnp.exp(log_reference), is_constrained)
        is_within_radius = (
            jnp.max(jnp.abs(preconditioner.build_objective(rule).statistics), axis=0) < _get_max_radius()
        )
        return cls(rule, is_within_radius, log_reference, preconditioner)

    @property
    def truncated_rule(self) -> Rule:
        """The rule without the nodes beyond the maximum radius."""
        return self.rule._replace(
            log_weights=jnp.where(self.is_within_radius, self.rule.log_weights, -jnp.inf)
        )

    def compute_start(self) -> Array:
        """Return the params whose density is closest to the reference."""
        return self.preconditioner.build_objective(self.truncated_rule).fit_exponent(
            jnp.exp(self.log_reference), self._log_density
        )

    def compute_entropy(self) -> Array:
        """Return the entropy of the reference relative to h, which approximates the objective's minimum."""
        return -jnp.sum(
            jnp.where(self.log_reference > -jnp.inf, jnp.exp(self.log_reference) * self._log_density, 0)
        )

    @property
    def _log_density(self) -> Array:
        return self.log_reference - self.rule.log_weights

    def build_projection(self, objective: RuleObjective) -> Callable[[Array], Array]:
        """Return a map of params that reduces the mass of any far node that alone would dominate a moment.

        The boundary of the domain is curved, so a good Newton step along it ends just outside. A line search
        would shorten that step, whereas a projection lets a distant mode move far in one step.
        """
        bound = 4 + 4 * jnp.max(dot(jnp.abs(objective.statistics), jnp.exp(self.log_reference)))
        lengths = jnp.linalg.norm(objective.statistics, axis=0)
        is_far, max_log_masses = lengths > 100 * bound, jnp.log(bound / lengths)

        def project_once(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            params, _, count = state
            log_masses = objective.compute_log_masses(params)
            excess = log_masses - jax.nn.logsumexp(jnp.where(is_far, -jnp.inf, log_masses)) - max_log_masses
            distances = jnp.where(is_far & (excess > 3), excess / lengths, 0)
            worst = jnp.argmax(distances)
            has_moved = distances[worst] > 0
            params -= jnp.where(
                has_moved, distances[worst] * (objective.statistics[:, worst] / lengths[worst]), 0
            )
            return params, has_moved, count + 1

        return lambda params: lax.while_loop(
            lambda state: state[1] & (state[2] < 12), project_once, (params, jnp.array(True), 0)
        )[0]

    def find_diverging_statistic(self, eta: Array, log_partition: Array, is_constrained: Array) -> Array:
        """Mask the free statistic that grows fastest beyond the maximum radius, if `eta` has mass there."""
        outer_log_masses = jnp.where(
            self.is_within_radius, -jnp.inf, self.rule.compute_log_masses(eta) - log_partition
        )
        growth = jnp.nan_to_num(
            jnp.abs(self.rule.statistics[:, jnp.nanargmax(outer_log_masses)]) / self.preconditioner.stds
        )
        is_fastest = jnp.arange(len(eta)) == jnp.argmax(jnp.where(is_constrained, -1, growth))
        return is_fastest & ~is_constrained & (jnp.nanmax(outer_log_masses) > -2 * jnp.log(_get_max_radius()))

    def check_constraints(self, mesh: Mesh, means: Array, is_constrained: Array) -> Array:
        """Return True if no constrained entry of eta could improve the fit, whose moments are `means`.

        An entry cannot if its moment already matches, or if its descent direction makes Z infinite.
        """
        residuals = (self.preconditioner.moments - means) / self.preconditioner.stds
        growth = jnp.where(
            mesh.tails.is_present[:, None],
            mesh.tails.integrand_values[:, 1:, 0] / self.preconditioner.stds,
            0,
        )
        sizes = jnp.abs(growth)
        is_blocked = (
            (sizes == jnp.max(sizes, axis=1, keepdims=True))
            & (sizes > _get_max_radius() ** 0.5)
            & (jnp.sign(growth) * residuals > 0)
        )
        return jnp.all(
            ~is_constrained | (jnp.abs(residuals) < _NEGLIGIBLE_RESIDUAL) | jnp.any(is_blocked, axis=0)
        )


def _compute_node_coordinates(support: Any, mesh: Mesh) -> tuple[Array, Array]:
    """Return the coordinate u of each node, and the log of its weight in u, which is -inf in the tails."""
    sample, padding = mesh.panels.sample, (0, mesh.tails.weights.size)
    x = sample.points.ravel()
    u = x if support.is_periodic else support.chart.to_coordinate(x)
    log_widths = jnp.log(sample.weights.ravel()) + sample.log_jacobian.ravel()
    log_widths -= 0 if support.is_periodic else support.chart.compute_log_jacobian(u)
    return jnp.pad(u, padding), jnp.pad(log_widths, padding, constant_values=-jnp.inf)


def _build_preconditioner(
    rule: Rule, moments: Array, reference: Array, is_constrained: Array
) -> Preconditioner:
    """Standardize in order of growth, so that the tiny eta of the fastest statistic keeps its precision."""
    mean = dot(rule.statistics, reference)[:, None]
    stds = jnp.linalg.norm(jnp.sqrt(reference) * (rule.statistics - mean), axis=1)
    growth = jnp.log(jnp.max(jnp.abs(rule.statistics), axis=1)) - jnp.log(stds)
    order = jnp.argsort(jnp.round(growth / 10))  # ties keep the user's order
    free = jnp.where(is_constrained[:, None], moments[:, None], rule.statistics)
    sorted_rule, inverse_order = rule._replace(statistics=free[order]), jnp.argsort(order)
    preconditioner = Preconditioner.from_reference(sorted_rule, moments[order], reference)
    relations = jnp.where(is_constrained[order, None], 0, preconditioner.relations)
    return Preconditioner(
        moments,
        preconditioner.transform[:, inverse_order],
        preconditioner.factor[:, inverse_order],
        relations[:, inverse_order],
        stds,
        preconditioner.sizes[inverse_order],
    )
