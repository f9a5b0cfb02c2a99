import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import expfam_jax as ef
from expfam_jax import Status

from families import dirichlet, gaussian, gaussian_eta, labelled, poisson_gamma, von_mises_fisher

QUARTIC = ef.Family(lambda x: [x, x**2, x**3, x**4, x[0] * x[1]], ef.Real(2))


def compute_gaussian_mle(x):
    return gaussian_eta(x.mean(axis=0), np.cov(x.T, bias=True))


def draw_correlated(shape, dim=2):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(*shape, dim)) @ rng.normal(size=(dim, dim)) + 20) * [1e-3, 1e4, 1][:dim]


@pytest.mark.slow
def test_batch_with_invalid_and_degenerate_elements():
    x = draw_correlated((6, 50))
    x[0, 3, 1], x[1], x[2, :, 1] = np.nan, x[1, 0], 3e6 * x[2, :, 0]
    results = ef.fit(gaussian(2), x, throw=False)
    assert results.status.tolist() == [Status.INVALID_DATA] + [Status.NO_SOLUTION] * 2 + [Status.OK] * 3
    assert "Row 3" in results[0].message
    assert_allclose(results.eta[3:], [compute_gaussian_mle(rows) for rows in x[3:]], rtol=1e-7)


@pytest.mark.slow
def test_three_dimensional_fit_from_merged_summaries():
    x = draw_correlated((80,), dim=3)
    summary = ef.summarize(gaussian(3), x[:30]) + ef.summarize(gaussian(3), x[30:])
    assert_allclose(ef.fit(gaussian(3), summary).eta, compute_gaussian_mle(x), rtol=1e-7)


@pytest.mark.slow
def test_maxent_converges_at_any_location_and_scale():
    rng = np.random.default_rng(0)
    for _ in range(20):
        std, rho = 10 ** rng.uniform(-5, 5, 2), rng.uniform(-0.99, 0.99)
        mean, cov = std * rng.normal(0, 30, 2), np.outer(std, std) * [[1, rho], [rho, 1]]
        moments = np.append(mean, (cov + np.outer(mean, mean))[np.triu_indices(2)])
        assert_allclose(ef.maxent(gaussian(2), moments).eta, gaussian_eta(mean, cov), rtol=1e-5)
    assert ef.maxent(gaussian(2), [0, 0, 1, 2, 1], throw=False).status == Status.NO_SOLUTION


@pytest.mark.slow
def test_von_mises_fisher_fit_at_any_concentration():
    kappas = np.geomspace(0.5, 1e5, 64)
    x = np.array([stats.vonmises_fisher([0.6, 0, -0.8], kappa, seed=1).rvs(40) for kappa in kappas])
    for eta, mean in zip(ef.fit(von_mises_fisher, x).eta, x.mean(axis=1), strict=True):
        length = np.linalg.norm(mean)
        kappa = optimize.brentq(lambda k, length=length: 1 / np.tanh(k) - 1 / k - length, 1e-3, 1e7)
        assert_allclose(eta, kappa * mean / length, atol=1e-6 * kappa)


@pytest.mark.slow
def test_dirichlet_fit_with_singular_faces_and_boundary_data():
    x = np.random.default_rng(0).dirichlet([0.1, 0.4, 3], 200)
    alpha = ef.fit(dirichlet, x).eta + 1
    digamma = jax.scipy.special.digamma
    assert_allclose(digamma(alpha) - digamma(alpha.sum()), np.log(x).mean(axis=0), rtol=1e-6)
    assert ef.fit(dirichlet, [[0.1, 0.5, 0.4]] * 5, throw=False).status == Status.NO_SOLUTION
    with pytest.raises(ef.FitError, match="row 1"):
        ef.fit(dirichlet, [[0.1, 0.5, 0.4], [0, 0.5, 0.5]])
    with pytest.raises(ef.FitError, match="Row 0 is outside the support"):
        ef.fit(dirichlet, [[10, 50, 40], [0.2, 0.3, 0.5]])


@pytest.mark.slow
@pytest.mark.parametrize("separation", [2, 3000])
def test_discrete_states_with_separate_normal_distributions(separation):
    rng = np.random.default_rng(0)
    groups = rng.normal(0, 1, 30), rng.normal(separation, 3, 70)
    x = np.column_stack([np.repeat([0, 1], [30, 70]), np.concatenate(groups)])
    result = ef.fit(labelled, x)
    expected = sum(
        stats.norm.logpdf(group, group.mean(), group.std()).sum() + len(group) * np.log(len(group) / 100)
        for group in groups
    )
    assert_allclose(result.loglik, expected, rtol=1e-7)
    assert_allclose(result.eta[3:], [-0.5 / group.var() for group in groups], rtol=1e-5)


@pytest.mark.slow
def test_mixed_count_and_rate_fit_with_lbfgs():
    rng = np.random.default_rng(0)
    rates = rng.gamma(3, 2, 300)
    x = np.column_stack([rng.poisson(np.sqrt(rates)), rates])
    result = ef.fit(poisson_gamma, x, solver=optax.lbfgs(), history=True)
    assert_allclose(poisson_gamma.moments(result.eta), poisson_gamma.statistics(x).mean(axis=0), rtol=1e-6)
    assert len(result.history.eta) == result.steps > 2


@pytest.mark.slow
def test_narrow_clusters_match_moments():
    rng = np.random.default_rng(0)
    x = rng.normal(0, 0.01, (400, 2)) + rng.choice([-1, 1], (400, 2))
    assert_allclose(QUARTIC.moments(ef.fit(QUARTIC, x).eta), QUARTIC.statistics(x).mean(axis=0), atol=1e-6)


@pytest.mark.slow
def test_tails_heavier_than_family_are_inaccurate():
    x = np.random.default_rng(0).laplace(size=(100, 2))
    result = ef.fit(QUARTIC, np.concatenate([x, -x, x * [1, -1], x * [-1, 1]]), throw=False)
    assert result.status == Status.INACCURATE
    assert "tails as heavy" in result.message


@pytest.mark.slow
def test_arc_indicator_is_integrated_accurately():
    family = ef.Family(lambda x: (x[0] > 0) & (x[0] < 3.1), ef.Product(ef.Circle()))
    x = np.broadcast_to([[1.0], [2], [3], [-1]], (64, 4, 1))
    assert_allclose(ef.fit(family, x).eta, np.log(3 * (2 * np.pi - 3.1) / 3.1), atol=1e-6)


@pytest.mark.slow
def test_declared_narrow_peak_without_observations_is_integrated():
    support = ef.Product(ef.Interval(0, 1, [0.5, 0.500001]), ef.Finite([0, 1]))
    family = ef.Family(lambda x: x[1], support, lambda x: 14 * x[1] * (x[0] > 0.5) * (x[0] < 0.500001))
    assert_allclose(ef.fit(family, [[0.2, 0], [0.9, 1]]).eta, -np.log1p(1e-6 * np.expm1(14)), atol=1e-6)


def test_fit_gradient_matches_closed_form():
    x = np.random.default_rng(0).normal(size=(20, 1))
    gradient = jax.grad(lambda x: ef.fit(gaussian(1), x).eta[1])(x)
    assert_allclose(gradient, jax.grad(lambda x: -0.5 / jnp.var(x))(x), atol=1e-7)
