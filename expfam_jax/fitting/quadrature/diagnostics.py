"""The conversion of a solver's last point to an `Estimate`, with the diagnoses that all stages share."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import combine_rows, dot, reduce_rows, reduce_vector, solve_positive_definite
from expfam_jax.core.precision import get_precision
from expfam_jax.core.status import Reason
from expfam_jax.family.closed_form import compute_allowed_error
from expfam_jax.fitting.problem import FitProblem, build_failed_estimate
from expfam_jax.fitting.quadrature.objective import Preconditioner
from expfam_jax.fitting.quadrature.tabulation import FamilyShape
from expfam_jax.fitting.summaries.data import ReducedData
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.inference.estimate import Estimate
from expfam_jax.integration.rule import Rule
from expfam_jax.solvers.newton import compute_newton_step
from expfam_jax.solvers.objective import Expansion


class FittedDensity(NamedTuple):
    """An estimate as a function of the values of log h and phi, with phi measured from `moments`."""

    eta: Array
    moments: Array
    log_normalizer: Array
    transform: Array
    """The matrix that maps phi to the standardized statistics."""

    def compute_log_density(self, values: Array) -> Array:
        """Return the log density at the points where log h and phi have these `values`."""
        return values[0] + combine_rows(self.eta, values[1:], self.moments) - self.log_normalizer

    def compute_leverage(self, values: Array) -> Array:
        """Return the squared norm of the standardized statistics, which is a point's weight in a variance."""
        return reduce_rows(jnp.add, combine_rows(self.transform, values[1:], self.moments), jnp.square)

    def compute_log_influence(self, values: Array) -> Array:
        """Return the log of the density times one plus the leverage."""
        log_density = self.compute_log_density(values)
        log_influence = log_density + jnp.log1p(self.compute_leverage(values))
        return jnp.where(log_density == -jnp.inf, log_density, log_influence)


class Candidate(NamedTuple):
    """The solver's last point, evaluated on a rule."""

    params: Array
    expansion: Expansion
    step: Array
    """The next Newton step."""
    is_unbounded: Array
    matches_moments: Array
    """True if the moments match on the scale of the estimate, which may be far below the preconditioner's."""
    rule: Any
    masses: Any

    @classmethod
    def from_rule(cls, preconditioner: Preconditioner, rule: Rule, params: Array) -> "Candidate":
        """Expand the objective on `rule` at `params`.

        At a minimum, a further Newton step changes nothing. On the way to a limit it still divides the
        vanishing masses by e, and changes no others.
        """
        objective = preconditioner.build_objective(rule)
        expansion = objective.compute_expansion(params)
        masses, max_log_mass = objective.compute_relative_masses(params)
        step = compute_newton_step(expansion.gradient, expansion.hessian)
        changes = jnp.abs(combine_rows(step, objective.statistics))
        is_unbounded = reduce_vector(jnp.add, masses * changes**2 * (changes - 0.1)) > 0
        masses *= jnp.exp(max_log_mass - expansion.value)
        return cls(
            params, expansion, step, is_unbounded, _check_moments(preconditioner, rule, masses), rule, masses
        )

    def agrees_with(self, preconditioner: Preconditioner, other_value: Array, tolerance: float) -> Array:
        """Return True if the objective is within `tolerance` of another rule's, and is stationary too."""
        value, gradient, _ = self.expansion
        decrement = jnp.where(self.is_unbounded, 0, jnp.sqrt(jnp.abs(combine_rows(gradient, self.step))))
        rounding_error = (
            preconditioner.compute_rounding_error(self.params)
            + reduce_rows(jnp.maximum, preconditioner.noise)
            + get_precision().eps * jnp.abs(value)
        )
        residual = jnp.maximum(decrement, reduce_rows(jnp.maximum, jnp.abs(gradient)))
        return jnp.maximum(residual, jnp.abs(value - other_value)) <= tolerance + 4 * rounding_error

    def compute_log_masses(self, preconditioner: Preconditioner, rule: Rule) -> Array:
        """Return the log masses on `rule`, normalized by the objective at this point."""
        return preconditioner.build_objective(rule).compute_log_masses(self.params) - self.expansion.value

    def get_density(self, preconditioner: Preconditioner) -> FittedDensity:
        """Return the density at this point."""
        eta = preconditioner.to_eta(self.params)
        return FittedDensity(eta, preconditioner.moments, self.expansion.value, preconditioner.transform)

    def is_singular(self, preconditioner: Preconditioner) -> Array:
        """Return True if the Hessian is singular in a free direction, as after a long step to a limit."""
        inverse = solve_positive_definite(self.expansion.hessian, jnp.eye(len(self.params)))
        is_free = jnp.any(preconditioner.transform != 0, axis=1)
        return jnp.any((jnp.diagonal(inverse) * get_precision().eps > 0.1) & is_free)


def build_estimate(
    problem: FitProblem,
    data: ReducedData,
    preconditioner: Preconditioner,
    candidate: Candidate,
    diagnosis: Diagnosis,
    has_diagnostics: bool = True,
) -> Estimate:
    """Complete the `diagnosis` of a stage, and return its estimate.

    Without `has_diagnostics`, every estimate that is not CONVERGED stays pending.
    """
    params, (value, _, hessian), transform = candidate.params, candidate.expansion, preconditioner.transform
    eta, rounding_error = preconditioner.to_eta(params), preconditioner.compute_rounding_error(params)
    is_unbounded, is_verified = candidate.is_unbounded, diagnosis.is_verified & jnp.isfinite(value)
    if has_diagnostics:
        is_unbounded |= candidate.is_singular(preconditioner)
        is_verified &= candidate.matches_moments
    shape = FamilyShape.from_family(problem.family)
    log_partition = value + combine_rows(eta, preconditioner.moments)
    reason = diagnosis._replace(
        data_error=data.data_error,
        is_verified=is_verified,
        is_precise=~preconditioner.is_imprecise & (rounding_error <= get_precision().max_rounding_error),
        matches_closed_form=_check_closed_form(shape, eta, log_partition, rounding_error),
        is_unbounded=diagnosis.is_unbounded | is_unbounded,
        is_rank_deficient=reduce_rows(jnp.logical_or, preconditioner.is_dependent),
    ).classify()
    inverse = combine_rows(transform.T, solve_positive_definite(hessian, transform))
    values: dict[str, Any] = {
        "eta": eta,
        "inverse_fisher": (inverse + inverse.T) / 2,
        "loglik": data.n * (data.log_base - value),
    }
    if not has_diagnostics:
        reason = jnp.where((reason == Reason.CONVERGED) & data.is_valid, Reason.CONVERGED, Reason.UNVERIFIED)
        return build_failed_estimate(problem, reason, data.n)._replace(**values)

    direction = preconditioner.to_eta(solve_positive_definite(hessian, params))
    is_diverging = _find_significant_entries(direction[None], preconditioner.stds)
    is_related = _find_significant_entries(preconditioner.relations, preconditioner.sizes)
    offending_mask = jnp.where(reason == Reason.UNBOUNDED, is_diverging, is_related)
    is_dropped = ~reduce_rows(jnp.logical_or, transform != 0)
    is_counted = ~preconditioner.is_dependent
    if shape.is_statistic is not None:
        is_counted &= shape.is_statistic
    estimate = build_failed_estimate(problem, reason, data.n)._replace(
        undetermined=is_dropped | (is_unbounded & is_diverging) | (reason == Reason.ON_BOUNDARY),
        row=data.row.astype(jnp.int32),
        offending_mask=jnp.where(data.data_error != 0, ~jnp.isfinite(data.moments), offending_mask),
        rank=reduce_rows(jnp.add, is_counted.astype(jnp.int32)),
    )
    return estimate.set_values(**values)


def _check_moments(preconditioner: Preconditioner, rule: Rule, masses: Array) -> Array:
    """Return True if each residual is small relative to the standard deviation under `masses`."""
    moments, eps = preconditioner.moments, get_precision().eps
    offsets = jnp.where(masses > 0, rule.statistics - moments[:, None], 0)
    tolerances = eps**0.2 * jnp.linalg.norm(offsets * jnp.sqrt(masses), axis=1) + 1e3 * eps * jnp.abs(moments)
    is_dropped = jnp.all(preconditioner.transform == 0, axis=0)
    return jnp.all((jnp.abs(dot(offsets, masses)) <= tolerances) | is_dropped)


def _find_significant_entries(combinations: Array, scales: Array) -> Array:
    """Mask the statistics whose scaled coefficient is significant in any row of `combinations`."""
    terms = jnp.abs(combinations) * (scales + get_precision().tiny ** 0.5)
    thresholds = get_precision().eps ** 0.3 * reduce_rows(jnp.maximum, terms.T)[:, None]
    return reduce_rows(jnp.logical_or, terms > thresholds)


def _check_closed_form(shape: FamilyShape, eta: Array, log_partition: Array, rounding_error: Array) -> Any:
    if shape.closed_form is None:
        return True
    return jnp.abs(shape.closed_form(eta) - log_partition) <= compute_allowed_error(rounding_error)
