"""MAP estimates and penalties."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import expfam_jax as ef
from expfam_jax import Status, named

import families

RNG = np.random.default_rng(0)
POINTS = np.arange(12.0)
STATISTICS = np.stack([POINTS, POINTS**2, POINTS**3, np.sin(POINTS), POINTS == 4, POINTS % 2], axis=1)
TABULATED = ef.Family(lambda x: jnp.asarray(STATISTICS)[x], ef.Integers(0, 11))


def compute_normal_log_prior(eta):
    return jnp.sum(jax.scipy.stats.norm.logpdf(eta))


@pytest.mark.slow
def test_map_with_log_prior_matches_root_finding():
    x = np.array([[0, 0, 0], [1, 4, 2]])
    for family in named.Poisson(), families.poisson:
        results = ef.fit(family, x, prior=compute_normal_log_prior)
        expected = np.array(
            [
                optimize.brentq(lambda eta, total=total: total - 3 * np.exp(eta) - eta, -5, 5)
                for total in (0, 7)
            ]
        )
        assert_allclose(results.eta[:, 0], expected, rtol=1e-8)
        assert_allclose(results.stderr[:, 0], (3 * np.exp(expected) + 1) ** -0.5, rtol=1e-6)
        assert_allclose(results.loglik, stats.poisson.logpmf(x, np.exp(expected)[:, None]).sum(axis=1))


@pytest.mark.slow
def test_prior_gives_estimate_for_degenerate_sample():
    for family in named.Normal(), families.normal:
        eta = ef.fit(family, [2.0], prior=compute_normal_log_prior).eta
        mean, variance = -eta[0] / eta[1] / 2, -0.5 / eta[1]
        assert_allclose(eta, [2 - mean, 4 - mean**2 - variance], rtol=1e-7)


def test_map_with_cauchy_prior_is_stationary():
    cauchy = lambda eta: -jnp.log1p((eta[0] / 0.3) ** 2)
    eta = ef.fit(named.Bernoulli(), [0, 1], weights=[2, 30], prior=cauchy).eta[0]
    assert_allclose(30 - 32 * special.expit(eta), 2 * eta / (0.09 + eta**2))


def test_map_reports_loss_of_precision():
    x = RNG.normal(1e9, 1, 50)
    assert ef.fit(named.Normal(), x, prior=lambda eta: 0 * eta[0], throw=False).status >= Status.INACCURATE


@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0])
def test_elastic_net_satisfies_optimality_conditions(l1_ratio):
    x = RNG.binomial(11, RNG.uniform(0.1, 0.9, (40, 1)), (40, 30))
    results = ef.fit(TABULATED, x, penalty=ef.ElasticNet(0.05, l1_ratio))
    eta = np.asarray(results.eta)
    gradient = (
        STATISTICS[x].mean(axis=1)
        - special.softmax(eta @ STATISTICS.T, axis=1) @ STATISTICS
        - 0.05 * (1 - l1_ratio) * eta
    )
    assert_allclose(gradient[eta != 0], 0.05 * l1_ratio * np.sign(eta[eta != 0]), atol=1e-8)
    assert np.all(np.abs(gradient[eta == 0]) <= 0.05 * l1_ratio)
    assert (np.mean(eta == 0) > 0.2) == (l1_ratio > 0)
    assert np.array_equal(results.rank, np.sum(eta != 0, axis=1))
    assert np.array_equal(np.isnan(results.stderr), eta == 0)


def test_lasso_selects_among_redundant_statistics():
    family = ef.Family(ef.features.indicator([0, 1, 2]), ef.Finite([0, 1, 2]))
    result = ef.fit(family, [0, 1, 2], weights=[10, 30, 60], penalty=ef.ElasticNet(0.05, 1))
    assert_allclose(result.eta, np.log([0.15 / 0.3, 1, 0.55 / 0.3]))


@pytest.mark.slow
def test_penalty_works_on_unbounded_support_and_with_optax_solver():
    x, penalty = families.bimodal(200), ef.ElasticNet([0.5, 0, 5, 0], 1)
    even = ef.fit(families.quartic, x, penalty=penalty).eta
    assert even[0] == even[2] == 0
    assert_allclose(families.quartic.moments(even)[1::2], [np.mean(x**2), np.mean(x**4)])
    fit_with = lambda solver: (
        ef.fit(families.die, [1, 2, 2], penalty=ef.ElasticNet(0.3, 0.5), solver=solver).eta
    )
    assert_allclose(fit_with(optax.sgd(0.5)), fit_with(None))


@pytest.mark.slow
def test_derivatives_in_prior_and_penalty_match_finite_differences():
    def compute_estimates(strength):
        with_prior = ef.fit(families.die, [1, 2, 2], prior=lambda eta: -strength * eta[0] ** 2)
        penalized = ef.fit(TABULATED, [1, 4, 4, 7, 9], penalty=ef.ElasticNet(strength, 0.7))
        return jnp.concatenate([with_prior.eta, with_prior.stderr, penalized.eta])

    estimates = jax.jit(compute_estimates)
    assert_allclose(
        jax.jacfwd(estimates)(0.1), (estimates(0.10001) - estimates(0.09999)) / 2e-5, rtol=1e-5, atol=1e-12
    )


def test_curved_family_applies_prior_to_theta():
    curved = ef.Curved(named.Normal(), lambda theta: [theta["mean"], -0.5])
    assert_allclose(
        ef.fit(curved, [1, 2, 5], init={"mean": 0.0}, prior=lambda theta: -(theta["mean"] ** 2) / 2).theta[
            "mean"
        ],
        2,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [families.gamma, named.Gamma(), ef.transform(named.Gamma(), jnp.sqrt, jnp.square)], ids=repr
)
def test_conjugate_prior_equals_weighted_pseudo_observations(family):
    x, pseudo_x = np.array([[2.0, 2.0], [1.0, 3.0]]), np.array([0.5, 4.0])
    pooled = ef.fit(family, np.c_[x, [pseudo_x, pseudo_x]], weights=[1, 1, 0.25, 0.25])
    from_points = ef.conjugate_prior(family, pseudo_x, weights=[0.25, 0.25])
    from_moments = ef.conjugate_prior(family, moments=family.statistics(pseudo_x).mean(axis=0), n=0.5)
    for prior in from_points, from_moments:
        results = ef.fit(family, x, prior=prior)
        assert_allclose([results.eta, results.stderr], [pooled.eta, pooled.stderr], rtol=1e-7)
        assert_allclose(results.loglik, pooled.distribution.log_prob(x.T).sum(axis=0), rtol=1e-7)
        assert results[1].n == 2
    assert "Row 1" in ef.fit(family, [1, -1], prior=from_moments, throw=False).message


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ef.fit(named.Poisson(), [1], prior=3), TypeError, "prior must be a function"),
        (lambda: ef.fit(named.Normal(), [1], prior=lambda eta: -(eta**2)), ValueError, "one number"),
        (
            lambda: ef.fit(named.Poisson(), [1], prior=named.Normal()([0, -1])),
            TypeError,
            r"requires a prior of Gamma\(\)",
        ),
        (
            lambda: ef.fit(named.Poisson(), [1], prior=lambda eta: -np.inf),
            ef.FitError,
            "log prior is infinite",
        ),
        (
            lambda: ef.fit(named.Poisson(), [1], prior=ef.conjugate_prior(named.Geometric(), [1])),
            ValueError,
            "conjugate to",
        ),
        (lambda: ef.fit(named.Poisson(), [1], penalty=0.1), TypeError, "ElasticNet"),
        (lambda: ef.fit(named.Poisson(), [1], penalty=ef.ElasticNet([1, 2], 1)), ValueError, "2 strengths"),
        (lambda: ef.ElasticNet(-1, 1), ValueError, "not negative"),
        (lambda: ef.ElasticNet(1, 2), ValueError, "from 0 to 1"),
        (lambda: ef.maxent(named.Poisson(), 1.0, prior=compute_normal_log_prior), ValueError, "Give n"),
        (lambda: ef.conjugate_prior(named.Poisson(), [1, -1]), ValueError, "Row 1 is outside"),
        (lambda: ef.conjugate_prior(named.Poisson(), moments=-1, n=2), ValueError, "infeasible"),
        (lambda: ef.conjugate_prior(named.Poisson(), moments=1), TypeError, "moments and n"),
    ],
)
def test_invalid_prior_or_penalty_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
