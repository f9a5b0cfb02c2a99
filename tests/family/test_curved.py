import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef
from expfam_jax import Status

from families import categorical, normal

X = np.random.default_rng(0).normal(2, 2, (3, 60))
tied = ef.Curved(normal, lambda theta: [1 / theta, -0.5 / theta**2])
"""The normal distribution whose standard deviation is its mean."""
hardy_weinberg = ef.Curved(categorical, lambda p: jnp.log(jnp.array([2 * p / (1 - p), p**2 / (1 - p) ** 2])))
COUNTS = {"x": [0, 1, 2], "weights": [30, 50, 20]}


def compute_tied_estimate(x):
    return (jnp.sqrt(x.mean(-1) ** 2 + 4 * (x**2).mean(-1)) - x.mean(-1)) / 2


@pytest.mark.slow
def test_invalid_batch_element_leaves_others_correct():
    x = X.copy()
    x[2, 7] = np.nan
    results, theta = ef.fit(tied, x, init=30.0, throw=False), compute_tied_estimate(x)
    assert_allclose(results.theta, theta, rtol=1e-9)
    assert_allclose(results.stderr, theta / np.sqrt(3 * 60), rtol=1e-6)
    assert_allclose(results.loglik, stats.norm.logpdf(x.T, theta, theta).sum(axis=0))
    assert_allclose(results.eta[:, 0], 1 / theta)
    assert "Row 7" in results[2].message


@pytest.mark.slow
def test_fit_accepts_pytree_theta():
    conventional = ef.Curved(normal, lambda p: jnp.array([p["mean"], -0.5]) / jnp.exp(2 * p["log_sd"][0]))
    x = 1000 + 5 * X[0]
    result = ef.fit(conventional, x, init={"mean": 900, "log_sd": np.array([4.0])})
    assert_allclose([result.theta["mean"], *result.theta["log_sd"]], [x.mean(), np.log(x.std())], rtol=1e-8)
    assert_allclose(result.stderr["mean"], x.std() / np.sqrt(60), rtol=1e-5)
    assert_allclose(result.confint()["log_sd"], np.log(x.std()) + stats.norm.ppf([[0.025, 0.975]]) / 120**0.5)
    assert "theta['log_sd'][0]" in str(result)
    sd = ef.delta_method(result, lambda p: jnp.exp(p["log_sd"]))
    assert_allclose(sd.stderr, x.std() / np.sqrt(120), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", [ef.newton(), optax.sgd(0.5), optax.lbfgs()], ids=["scoring", "sgd", "lbfgs"]
)
def test_each_solver_finds_the_estimate(solver):
    result = ef.fit(hardy_weinberg, **COUNTS, init=0.3, solver=solver, history=True)
    assert_allclose([result.theta, result.stderr], [0.45, np.sqrt(0.45 * 0.55 / 200)], rtol=1e-7)
    assert_allclose(result.history.eta[0], 0.3)
    assert result.aic == 2 - 2 * result.loglik


@pytest.mark.slow
def test_hessian_of_fit_matches_closed_form():
    def compute_from_fit(weights):
        result = ef.fit(hardy_weinberg, [0, 1, 2], weights=weights, init=0.3)
        return result.theta + result.stderr + result.loglik / 100

    def compute_closed_form(weights):
        n = weights.sum()
        p = weights @ jnp.arange(3) / (2 * n)
        loglik = weights @ jnp.log(jnp.array([(1 - p) ** 2, 2 * p * (1 - p), p**2]))
        return p + jnp.sqrt(p * (1 - p) / (2 * n)) + loglik / 100

    weights = jnp.array([3.0, 4.0, 2.0])
    assert_allclose(
        jax.jit(jax.hessian(compute_from_fit))(weights), jax.hessian(compute_closed_form)(weights), rtol=1e-5
    )


def test_failed_batch_element_keeps_shared_gradient_finite():
    def sum_estimates(scale):
        curved = ef.Curved(categorical, lambda theta: scale * theta * jnp.array([1, 0]))
        results = ef.fit(curved, [[0, 1, 1, 2], [0, 1, 7, 2]], init=0.0, throw=False)
        return jnp.where(results.ok, results.theta, 0).sum()

    assert_allclose(jax.grad(sum_estimates)(2.0), -np.log(2) / 4)


@pytest.mark.slow
def test_fit_diagnoses_redundancy_boundary_saddle_and_invalid_init():
    def fit_curved(eta_of_theta, init, x=(0, 1, 1, 2)):
        return ef.fit(ef.Curved(categorical, eta_of_theta), x, init=init, throw=False)

    redundant = fit_curved(lambda t: [t[0] + t[1], t[2]], np.ones(3))
    assert (redundant.status, redundant.rank) == (Status.REDUNDANT, 2)
    assert_allclose(redundant.distribution.prob(1), 0.5)
    assert_allclose(redundant.stderr, [np.nan, np.nan, np.sqrt(2)], rtol=1e-6)
    boundary = fit_curved(lambda t: t, np.zeros(2), x=(0, 1, 1, 1))
    assert boundary.status == Status.BOUNDARY
    assert_allclose(boundary.loglik, special.xlogy([1, 3], [0.25, 0.75]).sum(), rtol=1e-9)
    assert "stationary but not maximal" in fit_curved(lambda t: [t**2, 0], 0.0).message
    assert "At init" in fit_curved(lambda t: [jnp.log(t), 0], -1.0).message


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ef.fit(tied, X), "init=theta"),
        (lambda: ef.fit(tied, X, init=np.nan), "finite"),
        (lambda: ef.fit(ef.Curved(normal, lambda t: t), X, init=np.ones(3)), "each of the 2 statistics"),
        (lambda: ef.Curved(ef.Real(), jnp.exp), "ef.Family"),
        (lambda: ef.maxent(tied, [1, 2]), "ef.Family"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
