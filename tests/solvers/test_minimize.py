"""The solver on plain arrays, against closed forms and scikit-learn."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import linear_model

from expfam_jax.solvers import ElasticNet, newton
from expfam_jax.solvers.conjugate_gradient import Operator
from expfam_jax.solvers.minimize import advance_solution, init_solution, minimize
from expfam_jax.solvers.objective import Expansion, Information
from expfam_jax.solvers.penalties import Regularizer
from expfam_jax.solvers.preconditioning import Scaling
from expfam_jax.solvers.problem import MinimizationProblem

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3)) * [1, 10, 0.1]
Y = X @ [1, 0.2, 0] + RNG.normal(size=40)
GRAM = X.T @ X / 40
SCALES = 2.0 ** np.array([0, 3, -3])


def build_operator(matrix):
    return Operator(lambda vector: matrix @ vector, lambda vector: vector / np.diag(matrix))


HESSIANS = {"matrix": GRAM, "operator": build_operator(GRAM), "information": Information(2 * GRAM, GRAM)}


class LeastSquares(NamedTuple):
    hessian: object

    def compute_value(self, params):
        return jnp.mean((Y - X @ params) ** 2) / 2

    def compute_expansion(self, params):
        return Expansion(*jax.value_and_grad(self.compute_value)(params), self.hessian)


@pytest.mark.parametrize("kind", HESSIANS)
def test_penalized_least_squares_matches_ridge_formula_and_scikit_learn(kind):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def solve(penalty):
        problem = MinimizationProblem(
            LeastSquares(HESSIANS[kind]), Scaling(SCALES), Regularizer(None, penalty)
        )
        solution = minimize(problem, newton(), jnp.zeros(3), max_steps=50)
        return problem.to_original(solution.params), solution.converged

    chex.clear_trace_counter()
    expected = {0.0: np.linalg.solve(GRAM + 0.1 * np.eye(3), X.T @ Y / 40)}
    for l1_ratio in 0.5, 1.0:
        model = linear_model.ElasticNet(0.1, l1_ratio=l1_ratio, fit_intercept=False, tol=1e-14)
        expected[l1_ratio] = model.fit(X, Y).coef_
    assert expected[1.0][2] == 0
    for l1_ratio, expected_params in expected.items():
        params, converged = solve(ElasticNet(0.1, l1_ratio))
        assert converged
        chex.assert_trees_all_close(params, expected_params, rtol=1e-6)  # A zero must be exact.


def test_rescaled_penalty_has_the_same_value_in_other_units():
    regularizer, params = Regularizer(None, ElasticNet([0.0, 0.3, 2.0], 0.25)), np.array([1.0, -2.0, 0.5])
    expected = 0.3 * (0.25 * 2 + 0.375 * 4) + 2 * (0.25 * 0.5 + 0.375 * 0.25)
    value = regularizer.rescale_penalty(SCALES, 3.0).compute_value(params / SCALES, 1)
    chex.assert_trees_all_close(value, 3 * expected, rtol=1e-12)


@pytest.mark.parametrize(("observed", "expected"), [(0.5, 0.5), (0.01, 1), (-1, 1)])
def test_observed_information_is_used_only_if_positive_enough(observed, expected):
    problem = MinimizationProblem(
        LeastSquares(Information(GRAM, observed * GRAM)), Scaling(SCALES, np.ones(3))
    )
    step = problem.compute_step(jnp.zeros(3))[1] / SCALES
    chex.assert_trees_all_close(expected * step, np.linalg.lstsq(X, Y)[0] - 1, rtol=1e-10)


class LogBarrier:
    """The sum of x - log(x), which is NaN for a negative x and has its minimum at 1."""

    def compute_value(self, params):
        return jnp.sum(params - jnp.log(params))

    def compute_expansion(self, params):
        return Expansion(self.compute_value(params), 1 - 1 / params, jnp.diag(params**-2))


def test_host_loop_backtracks_into_the_domain_as_the_compiled_loop_does():
    problem, start = MinimizationProblem(LogBarrier()), jnp.array([5.0, 0.1])
    take_step = jax.jit(lambda last: advance_solution(newton(), last, *problem.compute_step(last.params)))
    solution = init_solution(newton(), start)
    while not solution.stopped:
        solution = take_step(solution)
    chex.assert_trees_all_close(solution.params, np.ones(2), rtol=1e-10)
    assert solution.steps == minimize(problem, newton(), start, max_steps=50).steps
    assert not minimize(problem, newton(), start, max_steps=2).converged


def test_operator_solves_full_and_restricted_systems():
    operator, rhs = build_operator(GRAM), jnp.array([1.0, -2.0, 3.0])
    chex.assert_trees_all_close(operator.solve(rhs, 1e-20), np.linalg.solve(GRAM, rhs), rtol=1e-8)
    restricted = operator.restrict(np.array([True, True, False])).solve(rhs, 1e-20)
    chex.assert_trees_all_close(restricted, np.append(np.linalg.solve(GRAM[:2, :2], rhs[:2]), 0), rtol=1e-8)
