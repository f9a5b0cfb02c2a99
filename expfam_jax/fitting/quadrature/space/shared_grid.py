"""The first stage on spheres and tori: one uniform grid, whose values of phi all batch elements share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import combine_rows, dot, reduce_rows
from expfam_jax.core.precision import get_precision
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.quadrature.diagnostics import Candidate, build_estimate
from expfam_jax.fitting.quadrature.objective import Preconditioner
from expfam_jax.fitting.quadrature.space.fixed_grid import get_fast_decrement_tolerance
from expfam_jax.fitting.quadrature.space.verification import check_between_nodes
from expfam_jax.fitting.summaries.quadrature import FitElement
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.inference.estimate import Estimate
from expfam_jax.integration.rule import Rule
from expfam_jax.integration.space.grid import Region
from expfam_jax.solvers import newton
from expfam_jax.solvers.minimize import minimize
from expfam_jax.solvers.newton import compute_newton_step
from expfam_jax.solvers.objective import Expansion
from expfam_jax.solvers.problem import MinimizationProblem
from expfam_jax.supports.coordinates import CoordinateSystem

SHARED_GRID_SIZES = 30, 36
"""The number of nodes around each sphere, on the working grid and on the verification grid."""
_MAX_NEWTON_STEPS = 9


class _Objective(NamedTuple):
    """log sum exp(log_weights + params · z) - params · mean, where only `mean` differs within a batch."""

    log_weights: Array
    statistics: Array
    products: Array
    """The rows 1, each z, and the product of each pair of z."""
    mean: Array
    noise: Array

    @classmethod
    def from_rule(cls, rule: Rule, preconditioner: Preconditioner, moments: Array) -> "_Objective":
        z, (first, second) = preconditioner.build_objective(rule).statistics, np.triu_indices(len(moments))
        products = jnp.concatenate([jnp.ones_like(z[:1]), z, z[first] * z[second]])
        return cls(
            rule.log_weights,
            z,
            products,
            combine_rows(preconditioner.transform, moments - preconditioner.moments),
            16 * preconditioner.noise,
        )

    def compute_log_masses(self, params: Array) -> Array:
        return self.log_weights + combine_rows(params, self.statistics)

    def compute_value(self, params: Array) -> Array:
        return self.compute_expansion(params).value

    def compute_expansion(self, params: Array) -> Expansion:
        # The objective is of order one wherever this grid is fine enough, so the masses need no other scale.
        offset, size = combine_rows(params, self.mean), len(params)
        sums = dot(jnp.exp(self.compute_log_masses(params) - offset - self.log_weights[0]), self.products.T)
        mean, pairs = sums[1 : 1 + size] / sums[0], np.zeros((size, size), int)
        pairs[np.triu_indices(size)] = 1 + size + np.arange(size * (size + 1) // 2)
        squares = jnp.array([[sums[entry] for entry in row] for row in np.maximum(pairs, pairs.T)]) / sums[0]
        return Expansion(
            jnp.log(sums[0]) + self.log_weights[0], mean - self.mean, squares - mean * mean[:, None]
        )


def fit_on_shared_grid(problem: FitProblem, element: FitElement) -> Estimate:
    """Solve the regular case by Newton's method. Every other batch element stays pending."""
    integrand = problem.family._integrand
    unreduced, _ = element
    data = unreduced.reduce_data(integrand).skip_validation()
    region = Region.from_system(CoordinateSystem(integrand.support))
    working_grid, verification_grid = (region.build_grid(size) for size in SHARED_GRID_SIZES)
    first, second = working_grid.build_rule(integrand), verification_grid.build_rule(integrand)
    reference = jax.nn.softmax(first.log_weights)
    preconditioner = Preconditioner.from_reference(first, dot(first.statistics, reference), reference)
    objective, verification_objective = (
        _Objective.from_rule(rule, preconditioner, data.moments) for rule in (first, second)
    )
    steps = jnp.where(data.is_valid, min(_MAX_NEWTON_STEPS, problem.max_steps), 0)
    solution = minimize(
        MinimizationProblem(objective),
        newton(),
        objective.mean,
        max_steps=steps,
        decrement_tolerance=get_fast_decrement_tolerance(),
        gradient_noise=objective.noise,
    )

    preconditioner = preconditioner._replace(moments=data.moments)
    expansion = verification_objective.compute_expansion(solution.params)
    step, false = compute_newton_step(expansion.gradient, expansion.hessian), jnp.array(False)
    candidate = Candidate(solution.params, expansion, step, false, ~false, None, None)
    log_masses = (
        verification_objective.compute_log_masses(solution.params)
        - combine_rows(solution.params, verification_objective.mean)
        - expansion.value
    )
    is_verified = solution.converged & candidate.agrees_with(
        preconditioner, solution.value, get_precision().cubature_tolerance
    )
    # A longer step indicates an estimate at infinity.
    is_verified &= reduce_rows(jnp.maximum, jnp.abs(step)) < get_precision().cubature_tolerance ** 0.75
    is_verified &= check_between_nodes(
        integrand, verification_grid, log_masses, data, preconditioner, candidate
    )

    estimate = build_estimate(
        problem,
        data,
        preconditioner,
        candidate._replace(params=solution.params + step),
        Diagnosis(is_verified=is_verified),
        has_diagnostics=False,
    )
    return estimate._replace(steps=solution.steps)
