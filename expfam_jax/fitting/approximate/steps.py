"""One step of Monte Carlo maximum likelihood, from the measurements of one run of the chains."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.fitting.approximate.curvature import build_preconditioner, compute_statistics_covariance
from expfam_jax.fitting.convex import build_minimization, minimize_loss
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.summaries.data import Moments
from expfam_jax.integration.integrand import Integrand
from expfam_jax.sampling.chains.diagnostics import Measurement
from expfam_jax.solvers import newton
from expfam_jax.solvers.conjugate_gradient import Operator
from expfam_jax.solvers.objective import Expansion
from expfam_jax.solvers.problem import MAX_DENSE_SIZE, MinimizationProblem

# A step is shortened until the draws, reweighted to its endpoint, keep this fraction of their sample size.
_MIN_OVERLAP = 0.3
# With pairwise terms, products with the Fisher matrix are far cheaper than its entries.
_MAX_DENSE_PAIRWISE_SIZE = 256
_MAX_SOLVER_STEPS = 2000


class MCMCProblem(NamedTuple):
    """The arguments that all steps of one fit share."""

    problem: FitProblem
    integrand: Integrand
    data: Moments
    variances: Any
    """The variances of the statistics under the uniform distribution; zero on a continuous support."""

    @property
    def is_dense(self) -> bool:
        """True if the Fisher matrix is formed, and False if it is an `Operator`."""
        is_pairwise = getattr(self.integrand.structure, "is_dense", False)
        return self.problem.family.size <= (_MAX_DENSE_PAIRWISE_SIZE if is_pairwise else MAX_DENSE_SIZE)


class _Quadratic(NamedTuple):
    """The second-order expansion of the loss around `origin`."""

    origin: Array
    gradient: Array
    fisher: Any

    def compute_value(self, eta: Array) -> Array:
        return self.compute_expansion(eta).value

    def compute_expansion(self, eta: Array) -> Expansion:
        shift = eta - self.origin
        if isinstance(self.fisher, Operator):
            change = jax.lax.cond(jnp.any(shift != 0), self.fisher.multiply, lambda zero: zero, shift)
        else:
            change = dot(self.fisher, shift)
        return Expansion(dot(shift, self.gradient + change / 2), self.gradient + change, self.fisher)


class Proposal(NamedTuple):
    """A step of eta, with two squared norms in the approximate inverse Fisher metric."""

    step: Array
    is_full_step: Any
    """True if `step` was not shortened."""
    gradient: Array
    decrement_squared: Any
    """The squared norm of `gradient`."""
    noise: Any
    """The squared norm of the Monte Carlo error of `gradient`."""


def compute_missing_variances(fisher: Array, measurement: Measurement) -> Array:
    """Return the variance over the whole run, for each statistic that is too rare in the stored draws."""
    return jnp.where(jnp.diagonal(fisher) < measurement.variance / 4, measurement.variance, 0)


def build_quadratic_model(
    shared: MCMCProblem, eta: Array, measurement: Measurement, draws: Array
) -> MinimizationProblem:
    """Model the loss, with the gradient from the whole run and the Hessian from the stored `draws`."""
    integrand, gradient = shared.integrand, measurement.mean - shared.data.moments
    fractions = jnp.full(len(draws), 1 / len(draws))
    # A statistic that is too rare for the draws to show its variance must not take a huge step.
    ridge = shared.variances / len(draws) / 4
    ridge += jnp.maximum(jnp.abs(gradient) * jnp.sqrt(shared.variances) / 2 - measurement.variance, 0)
    if shared.is_dense:
        fisher: Any = compute_statistics_covariance(integrand, draws, fractions, eta)
        fisher += jnp.diag(ridge + compute_missing_variances(fisher, measurement))
    else:

        def multiply(vector: Array) -> Array:
            changes, pull_back = jax.vjp(
                lambda vector: integrand.compute_projection(draws, jnp.append(0, vector)), vector
            )
            return pull_back(fractions * (changes - jnp.mean(changes)))[0] + ridge * vector

        variances = measurement.variance + ridge + get_precision().tiny
        fisher = Operator(multiply, build_preconditioner(integrand, draws, fractions, variances))
    return build_minimization(
        _Quadratic(eta, gradient, fisher),
        measurement.variance + ridge,
        shared.problem.regularizer,
        shared.data.n,
    )


@cached_jit
def propose_step(shared: MCMCProblem, eta: Array, measurement: Measurement, draws: Array) -> Proposal:
    """Minimize a quadratic model of the loss with the problem's solver, and limit the length of the step."""
    minimization, problem = build_quadratic_model(shared, eta, measurement, draws), shared.problem
    model = minimization.build_model(eta)
    step = model.step
    if problem.solver != newton():
        limited = problem._replace(max_steps=_MAX_SOLVER_STEPS, history=False)
        solution = minimize_loss(
            limited, minimization, eta, True, decrement_tolerance=model.decrement_squared / 100
        )
        step = minimization.to_original(solution.params) - eta
    is_active = minimization.get_active_mask(eta + step)
    rows = jnp.vstack([model.gradient, measurement.deviations * is_active])
    if shared.is_dense:
        metric = model.hessian + jnp.diag(
            minimization.preconditioner.scales**2 * 8 * len(eta) * get_precision().eps
        )
        squared_norms = jnp.sum(rows.T * jax.scipy.linalg.solve(metric, rows.T, assume_a="pos"), axis=0)
    else:
        squared_norms = jnp.sum(rows * jax.vmap(model.hessian.precondition)(rows), axis=1)
    changes = shared.integrand.compute_projection(draws[: 2**13], jnp.append(0, step))
    fractions = get_precision().to_array(0.7 ** np.arange(100))
    overlaps = 1 / jnp.sum(jax.nn.softmax(fractions[:, None] * changes) ** 2, axis=1) / len(changes)
    index = jnp.argmax(overlaps >= _MIN_OVERLAP)
    return Proposal(
        step * jnp.asarray(fractions)[index],
        index == 0,
        model.gradient,
        squared_norms[0],
        jnp.sum(squared_norms[1:]),
    )
