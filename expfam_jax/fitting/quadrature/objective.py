"""A(eta) - eta · moments on a fixed rule, in standardized statistics, and its minimization."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from expfam_jax.core.linalg import (
    combine_rows,
    compute_weighted_gram,
    dot,
    orthonormalize_rows,
    reduce_rows,
    reduce_vector,
)
from expfam_jax.core.precision import get_precision
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.inference.estimate import History
from expfam_jax.integration.rule import Rule
from expfam_jax.solvers import newton
from expfam_jax.solvers.minimize import Solution, Trace, minimize
from expfam_jax.solvers.objective import Expansion
from expfam_jax.solvers.problem import MinimizationProblem


class Preconditioner(NamedTuple):
    """The map to z = transform (phi - moments), which has unit covariance under a reference distribution.

    The solver works on params, for which the exponent is params · z.
    """

    moments: Array
    transform: Array
    factor: Array
    """The matrix that maps eta to params."""
    relations: Array
    """Each row is zero, or a combination of the statistics that is constant under the reference."""
    stds: Array
    """The standard deviation of each statistic under the reference."""
    sizes: Array
    """The magnitude of each statistic, which determines its rounding error."""

    @classmethod
    def from_reference(cls, rule: Rule, moments: Array, reference: Array) -> "Preconditioner":
        """Standardize under the probabilities `reference` on the nodes of `rule`."""
        offsets = jnp.where(reference > 0, rule.statistics - moments[:, None], 0)
        mean = jnp.sum(offsets * reference, axis=1)
        deviations = jnp.sqrt(reference) * (offsets - mean[:, None])
        stds = jnp.sqrt(jnp.sum(deviations**2, axis=1))
        sizes = jnp.abs(moments) + jnp.abs(mean) + stds
        return cls(moments, *orthonormalize_rows(deviations, sizes), stds, sizes)

    def ignore_padding(self, is_statistic: Array | None) -> "Preconditioner":
        """Drop the relations that only state that a row of padding is zero."""
        return (
            self if is_statistic is None else self._replace(relations=self.relations * is_statistic[:, None])
        )

    @property
    def noise(self) -> Array:
        """The rounding error of each z."""
        return get_precision().eps * combine_rows(jnp.abs(self.transform), self.sizes)

    @property
    def is_dependent(self) -> Array:
        """True for each row that was dropped as a linear combination of the others."""
        return reduce_rows(jnp.logical_or, self.relations.T != 0)

    @property
    def is_imprecise(self) -> Array:
        """True if a large common offset leaves the statistics too few digits to be distinguished.

        A smaller offset can already make them appear dependent, so the tolerance is then lower.
        """
        precision, has_relations = get_precision(), reduce_rows(jnp.logical_or, self.is_dependent)
        tolerance = jnp.where(has_relations, precision.eps**0.65, 10 * precision.max_rounding_error)
        return reduce_rows(jnp.maximum, self.noise) > tolerance

    def to_eta(self, params: Array) -> Array:
        """Map `params` to the natural parameters."""
        return combine_rows(params, self.transform)

    def to_history(self, trace: Trace | None) -> History | None:
        """Map the solver's `trace` to the natural parameters."""
        return trace and History(dot(trace.params, self.transform), trace.value, trace.decrement)

    def compute_rounding_error(self, params: Array) -> Array:
        """Return the rounding error of eta · phi where the mass is."""
        return get_precision().eps * combine_rows(jnp.abs(self.to_eta(params)), self.sizes)

    def build_objective(self, rule: Rule) -> "RuleObjective":
        """Return the objective of params on `rule`."""
        z = combine_rows(self.transform, rule.statistics, self.moments)
        return RuleObjective(rule.log_weights, jnp.where(rule.log_weights == -jnp.inf, 0, z), 16 * self.noise)

    def check_relations(self, statistics: Array) -> Array:
        """Return for each column of `statistics` whether it satisfies the relations, as `moments` does."""
        # One combination with irrational coefficients represents all the relations.
        coefficients = get_precision().to_array(np.sqrt(2 + np.arange(len(self.moments)) * np.pi))
        scales = combine_rows(jnp.abs(self.relations), self.sizes)
        relation = combine_rows(coefficients / jnp.where(scales > 0, scales, 1), self.relations)
        residuals = combine_rows(relation, statistics, self.moments)
        sizes = combine_rows(jnp.abs(relation), jnp.abs(statistics), -self.sizes)
        return ~(jnp.abs(residuals) > get_precision().eps ** 0.75 * sizes)

    def is_inconsistent(self, rule: Rule) -> Array:
        """Return True if the statistics satisfy a relation at every node that `moments` violate."""
        anchor = rule.statistics[:, jnp.argmax(rule.log_weights > -jnp.inf)]
        is_absent = rule.log_weights == -jnp.inf
        holds_at_nodes = jnp.all(self._replace(moments=anchor).check_relations(rule.statistics) | is_absent)
        return holds_at_nodes & ~jnp.all(self.check_relations(rule.statistics) | is_absent)


class RuleObjective(NamedTuple):
    """log sum exp(log_weights + params · z), which is finite for all params."""

    log_weights: Array
    statistics: Array
    noise: Array

    def compute_log_masses(self, params: Array) -> Array:
        """Return the log of the unnormalized mass of each node."""
        return self.log_weights + combine_rows(params, self.statistics)

    def compute_relative_masses(self, params: Array) -> tuple[Array, Array]:
        """Return the mass of each node divided by the largest, and the log of the largest."""
        log_masses = self.compute_log_masses(params)
        max_log_mass = reduce_vector(jnp.maximum, log_masses)
        return jnp.exp(log_masses - max_log_mass), max_log_mass

    def compute_value(self, params: Array) -> Array:
        """Return the objective at `params`."""
        return jax.nn.logsumexp(self.compute_log_masses(params))

    def compute_expansion(self, params: Array) -> Expansion:
        """Return the objective, its gradient and its Hessian, from one pass over the nodes."""
        (masses, max_log_mass), size = self.compute_relative_masses(params), len(params)
        total = reduce_vector(jnp.add, masses)
        mean = dot(self.statistics, masses) / total
        squares = compute_weighted_gram(self.statistics, masses) / total
        # A ridge as large as the rounding error keeps the Hessian positive definite where variances vanish.
        ridge = get_precision().eps * (4 * size * squares + 1) * jnp.eye(size, dtype=params.dtype)
        return Expansion(max_log_mass + jnp.log(total), mean, squares - mean * mean[:, None] + ridge)

    def fit_exponent(self, reference: Array, log_density: Array) -> Array:
        """Return the params whose exponent best fits `log_density`, by least squares under `reference`."""
        log_density = jnp.where(reference > 0, log_density, 0)
        return dot(self.statistics, reference * (log_density - jnp.sum(reference * log_density)))

    def minimize(self, solver: optax.GradientTransformation, start: Array, **options: Any) -> Solution:
        """Run `solver` from `start`, with the `options` of `solvers.minimize`."""
        problem = MinimizationProblem(self)
        return minimize(
            problem, solver, start, gradient_noise=self.noise, statistics=self.statistics, **options
        )

    def is_separating(self, params: Array, margin: float = 0.0) -> Array:
        """Return True if params · z is below `-margin` at every node, so that no mean of z can be zero."""
        maximum = jnp.max(jnp.where(self.log_weights == -jnp.inf, -jnp.inf, dot(params, self.statistics)))
        return maximum < -margin - jnp.sum(jnp.abs(params) * self.noise)


def initialize(
    rule: Rule, moments: Array, log_reference: Array, init: Array | None, stride: int = 1
) -> tuple[Preconditioner, Array]:
    """Return a preconditioner from every `stride`th node, and a start: `init`, or a fit to the reference."""
    rule = Rule(rule.log_weights[::stride], rule.statistics[:, ::stride])
    log_reference = jnp.where(rule.log_weights == -jnp.inf, -jnp.inf, log_reference[::stride])
    reference = jax.nn.softmax(log_reference)
    preconditioner = Preconditioner.from_reference(rule, moments, reference)
    if init is not None:
        return preconditioner, dot(preconditioner.factor, init)
    objective = preconditioner.build_objective(rule)
    return preconditioner, objective.fit_exponent(reference, log_reference - rule.log_weights)


def run_solver(
    problem: FitProblem,
    preconditioner: Preconditioner,
    rule: Rule,
    start: Array,
    is_valid: Any,
    max_newton_steps: int,
    decrement_tolerance: float | None = None,
) -> Solution:
    """Run the solver of `problem` on `rule`, or take no step unless `is_valid`."""
    max_steps = min(max_newton_steps, problem.max_steps) if problem.solver == newton() else problem.max_steps
    return preconditioner.build_objective(rule).minimize(
        problem.solver,
        start,
        max_steps=jnp.where(is_valid, max_steps, 0),
        min_value=compute_min_value(rule),
        decrement_tolerance=decrement_tolerance,
        trace_length=problem.trace_length,
    )


def compute_min_value(rule: Rule) -> Array:
    """Return a lower bound on the objective if the moments are feasible: the least log weight, minus 1."""
    negated = jnp.where(rule.log_weights == -jnp.inf, -jnp.inf, -rule.log_weights)
    return -reduce_vector(jnp.maximum, negated) - 1
