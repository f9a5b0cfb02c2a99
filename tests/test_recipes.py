"""The extension recipes in docs/contributing.md, with the classes and the solver that the page defines."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef

from families import die, gamma, von_mises_fisher
from pages import run_page

KEY = jax.random.key(0)
PROPORTIONS = np.random.default_rng(0).beta(2, 3, 50)
SPINS = np.random.default_rng(0).choice([-1.0, 1.0], (200, 3), p=[0.4, 0.6])
ROLLS = [1, 2, 3, 3, 4, 4, 4, 6]


@pytest.fixture(scope="module")
def recipes():
    return run_page("docs/contributing.md").variables


def test_custom_finite_support_matches_enumeration(recipes):
    family, eta = recipes["mallows"], -0.7
    permutations = np.array(list(itertools.permutations(range(3))))
    inversions = np.array([0, 1, 1, 2, 2, 3])
    expected = special.softmax(eta * inversions)
    assert_allclose(family([eta]).prob(permutations), expected, rtol=1e-12)
    assert family([eta]).prob([0, 0, 1]) == 0
    assert_allclose(ef.fit(family, permutations, weights=expected).eta, [eta], rtol=1e-9)
    draws = np.asarray(family([eta]).sample(KEY, 2000))
    counts = np.all(draws[:, None] == permutations, axis=2).sum(axis=0)
    assert stats.chisquare(counts, 2000 * expected).pvalue > 1e-5
    assert ef.fit(family, [[0, 1, 2], [0, 0, 1]], throw=False).status == ef.Status.INVALID_DATA


@pytest.mark.slow
def test_custom_line_support_matches_maxwell(recipes):
    family, expected = recipes["maxwell"], stats.maxwell(scale=2)
    distribution, x = family([-1 / 8]), np.array([0.5, 1.0, 1.5, 3.0])
    assert_allclose(family.log_partition([-1 / 8]), 1.5 * np.log(8 * np.pi), rtol=1e-8)
    assert_allclose(distribution.log_prob(x), expected.logpdf(x), rtol=1e-8)
    assert_allclose(distribution.cdf(x), expected.cdf(x), rtol=1e-7)
    assert stats.kstest(distribution.sample(KEY, 500), expected.cdf).pvalue > 1e-5
    result, scale = ef.fit(family, x), np.sqrt(np.mean(x**2) / 3)
    assert_allclose(result.eta, [-0.5 / scale**2], rtol=1e-8)
    assert_allclose(result.loglik, stats.maxwell(scale=scale).logpdf(x).sum(), rtol=1e-8)
    assert ef.fit(family, -x, throw=False).status == ef.Status.INVALID_DATA


@pytest.mark.parametrize(("ends", "eta"), [((2, 5), 1.0), ((-np.inf, 3.0), 2.0)])
def test_custom_line_is_integrated_between_endpoints(ends, eta):
    support = type("Segment", (ef.Line,), {"ends": ends})()
    expected = np.log(np.diff(np.exp(eta * np.array(ends)))[0] / eta)
    assert_allclose(ef.Family(lambda x: x, support).log_partition([eta]), expected, rtol=1e-8)


@pytest.mark.slow
def test_custom_space_support_matches_order_statistics(recipes):
    """The order statistics of two independent normals have twice their joint density."""
    family, x = recipes["sorted_normal"], np.sort(np.random.default_rng(0).normal(0, 2, (50, 2)))
    result, scale = ef.fit(family, x), np.sqrt(np.mean(x**2))
    expected = np.log(2) + stats.norm(0, scale).logpdf(x).sum(axis=1)
    assert_allclose(result.eta, [-0.5 / scale**2], rtol=1e-6)
    assert_allclose(result.loglik, expected.sum(), rtol=1e-6)
    assert_allclose(result.distribution.log_prob(x), expected, rtol=1e-6)
    assert ef.fit(family, x[:, ::-1], throw=False).status == ef.Status.INVALID_DATA


@pytest.mark.slow
def test_custom_named_distribution_matches_scipy(recipes):
    family, expected = recipes["LogitNormal"](), stats.johnsonsb(-0.4 / 0.8, 1 / 0.8)
    distribution, x = family.from_params(mu=0.4, sigma=0.8), PROPORTIONS
    assert_allclose(family.statistics(x), special.logit(x)[:, None] ** [1, 2], rtol=1e-12)
    assert_allclose(distribution.log_prob(x), expected.logpdf(x), rtol=1e-10)
    assert_allclose(distribution.cdf(x), expected.cdf(x), rtol=1e-7)
    assert_allclose(distribution.quantile(x), expected.ppf(x), rtol=1e-7)
    assert_allclose(distribution.entropy(), expected.entropy(), rtol=1e-6)
    assert_allclose(family.moments(distribution.eta), [0.4, 0.4**2 + 0.8**2], rtol=1e-12)
    assert stats.kstest(distribution.sample(KEY, 500), expected.cdf).pvalue > 1e-5
    divergence = ef.kl(distribution, family.from_params(mu=0.0, sigma=1.0))
    assert_allclose(divergence, (0.8**2 + 0.4**2 - 1) / 2 - np.log(0.8), rtol=1e-12)


def test_custom_named_fit_matches_closed_form(recipes):
    family, x, logits = recipes["LogitNormal"](), PROPORTIONS, special.logit(PROPORTIONS)
    mu, sigma, n = logits.mean(), logits.std(), len(x)
    result = ef.fit(family, x)
    assert_allclose(result.loglik, stats.johnsonsb(-mu / sigma, 1 / sigma).logpdf(x).sum(), rtol=1e-10)
    assert_allclose(list(result.params_stderr.values()), sigma / np.sqrt([n, 2 * n]), rtol=1e-10)
    fisher = sigma**2 * np.array([[1, 2 * mu], [2 * mu, 4 * mu**2 + 2 * sigma**2]])
    assert_allclose(result.cov, np.linalg.inv(n * fisher), rtol=1e-10)
    merged = ef.summarize(family, x[:25]) + ef.summarize(family, x[25:])
    for other in (result, ef.fit(family, merged), ef.maxent(family, [mu, mu**2 + sigma**2])):
        assert_allclose(list(other.params.values()), [mu, sigma], rtol=1e-10)


def remove_methods(cls, *names):
    methods = {name: value for name, value in vars(cls).items() if callable(value) and "__" not in name}
    return type("Incomplete", cls.__bases__, {name: methods[name] for name in methods.keys() - set(names)})


@pytest.mark.parametrize("method", ["_divergence", "_moments", "_located", "_kernel", "_estimate"])
def test_named_family_without_required_method_raises(recipes, method):
    with pytest.raises(TypeError, match=method):
        remove_methods(recipes["LogitNormal"], method)()


def create_curved_die():
    return ef.Curved(ef.Family(lambda x: [x, x**2], ef.Integers(1, 6)), lambda t: jnp.array([t, -0.1]))


ISING = ef.named.Ising(3)
FIT_CASES = {
    "finite": (die, ROLLS, {}),
    "large finite": (ef.Family(lambda x: x, ef.Finite(np.linspace(0, 7, 4096))), [0, 0, 7], {}),
    "line": (gamma, PROPORTIONS, {}),
    "sphere": (von_mises_fisher, SPINS / np.sqrt(3), {}),
    "named": (ef.named.Bernoulli(), SPINS[:, 0] > 0, {}),
    "product": (ef.independent(die, die), np.column_stack([ROLLS, ROLLS]), {}),
    "penalty": (die, ROLLS, {"penalty": ef.ElasticNet(0.01, 0.5)}),
    "curved": (create_curved_die(), ROLLS, {"init": 0.0}),
    "ising": (ISING, SPINS, {}),
    "ising with lasso": (ISING, SPINS, {"penalty": ef.ElasticNet(0.1, 1.0)}),
    "markov chain": (ef.named.MarkovChain(2, 3), 1 * (SPINS > 0), {}),
    "pseudolikelihood": (ISING, SPINS, {"method": "pseudolikelihood"}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "x", "options"), FIT_CASES.values(), ids=FIT_CASES)
def test_custom_solver_converges_to_newton_estimate(recipes, family, x, options):
    result, expected = ef.fit(family, x, solver=recipes["jacobi"], **options), ef.fit(family, x, **options)
    assert result.ok
    assert result.steps > expected.steps  # so the solver ran
    chex.assert_trees_all_close(result.params, expected.params, rtol=1e-6, atol=1e-8)
    assert np.array_equal(result.eta == 0, expected.eta == 0)


@pytest.mark.slow
def test_solver_with_markov_chain_monte_carlo(recipes):
    result = ef.fit(ISING, SPINS, solver=recipes["jacobi"], method="mcmc", key=KEY)
    assert result.ok
    assert np.all(np.abs(result.eta - ef.fit(ISING, SPINS).eta) < 6 * result.mc_stderr)


def create_solver(compute_step):
    return optax.GradientTransformationExtraArgs(
        lambda params: (), lambda gradient, state, params, **extra: (compute_step(params, **extra), state)
    )


def compute_hessian_error(params, *, hessian, value_fn, **_):
    return jnp.full_like(params, jnp.max(jnp.abs(hessian - jax.hessian(value_fn)(params))))


def test_hessian_is_second_derivative_of_value_fn():
    """The solver's first step is the error of `hessian`. The statistics have unequal scales."""
    family = ef.Family(lambda x: [30 * x[0], x[1] / 7, x[0] * x[1]], ef.Spins(3))
    options = {"method": "pseudolikelihood", "max_steps": 2, "history": True, "throw": False}
    result = ef.fit(family, SPINS, solver=create_solver(compute_hessian_error), **options)
    assert_allclose(result.history.eta[1], 0, atol=1e-6)


def test_matrix_free_fit_rejects_only_solvers_that_use_hessian(recipes):
    family, x = ef.named.MarkovChain(33, 4), np.zeros((2, 4))
    fit_with = lambda solver: jax.eval_shape(functools.partial(ef.fit, family, solver=solver), x)
    with pytest.raises(ValueError, match="solver uses hessian as a matrix, but this fit of 1,122 parameters"):
        fit_with(recipes["jacobi"])
    with pytest.raises(TypeError, match="required keyword-only argument: 'absent'"):
        fit_with(create_solver(lambda params, *, absent, **_: params))
    assert fit_with(optax.chain(ef.newton(), optax.scale(0.5))).family.size == 1122


def test_glm_rejects_solver_argument(recipes):
    with pytest.raises(TypeError, match="unexpected keyword argument 'solver'"):
        ef.glm(ef.named.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7], solver=recipes["jacobi"])
