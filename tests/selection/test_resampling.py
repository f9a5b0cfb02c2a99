import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef

KEY = jax.random.key(0)


def test_bca_intervals_match_scipy():
    x = np.random.default_rng(0).gamma(2, 3, 60)
    result = ef.bootstrap(ef.named.Normal(), x, KEY, 40_000)
    expected = stats.bootstrap((x,), np.std, n_resamples=40_000, random_state=0)
    np.testing.assert_allclose(result.params_confint()["sigma"], expected.confidence_interval, rtol=0.01)
    np.testing.assert_allclose(result.params_stderr["sigma"], expected.standard_error, rtol=0.02)
    assert "sigma" in repr(result)


@pytest.mark.slow
def test_bca_intervals_have_nominal_coverage():
    x = np.random.default_rng(0).gamma(2, 3, (1000, 100))
    low, high = np.moveaxis(ef.bootstrap(ef.named.Gamma(), x, KEY, 399).confint(0.9), -1, 0)
    coverage = np.mean((low < [1, -1 / 3]) & (high > [1, -1 / 3]), axis=0)
    np.testing.assert_allclose(coverage, 0.9, atol=0.03)


def test_bootstrap_treats_weights_as_repetitions():
    result = ef.bootstrap(ef.named.Bernoulli(), [0, 1], KEY, 20_000, weights=[900, 100])
    np.testing.assert_allclose(result.params_stderr["p"], (0.09 / 1000) ** 0.5, rtol=0.03)
    np.testing.assert_allclose(
        result.params_confint()["p"], stats.binomtest(100, 1000).proportion_ci(), atol=0.0015
    )


def test_failed_replicates_are_reported():
    with pytest.warns(ef.FitWarning, match="replicates could not be fitted"):
        assert np.isfinite(ef.bootstrap(ef.named.Normal(), [1, 2, 4], KEY).stderr).all()


def test_default_statistic_matches_scipy_anderson_darling():
    x = np.random.default_rng(0).normal(size=40)
    known_params = {"scale": x.std(), "loc": x.mean()}
    expected = stats.goodness_of_fit(stats.norm, x, known_params=known_params, n_mc_samples=9).statistic
    np.testing.assert_allclose(ef.goodness_of_fit(ef.named.Normal(), x, KEY, 9).statistic, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "null", "alternative"),
    [
        (ef.named.Gamma(), stats.gamma(2), stats.uniform(0, 1)),
        (ef.named.Poisson(), stats.poisson(3), stats.nbinom(1.5, 0.3)),
        (
            ef.named.MultivariateNormal(2),
            stats.multivariate_normal([0, 5]),
            stats.multivariate_t([0, 5], df=2),
        ),
    ],
    ids=["gamma", "poisson", "vectors"],
)
def test_goodness_of_fit_has_nominal_size_and_power(family, null, alternative):
    x = np.concatenate([null.rvs((500, 50), 0), alternative.rvs((100, 50), 1)])
    is_rejected = ef.goodness_of_fit(family, x, KEY, 19).pvalue <= 0.1
    assert 0.06 < is_rejected[:500].mean() < 0.14 < 0.7 < is_rejected[500:].mean()


def test_goodness_of_fit_accepts_custom_statistic():
    compute_dispersion = lambda x, distribution: jnp.var(x) / distribution.variance()
    x = np.stack([stats.poisson(3).rvs(80, 0), stats.nbinom(2, 0.4).rvs(80, 0)])
    result = ef.goodness_of_fit(ef.named.Poisson(), x, KEY, 199, statistic=compute_dispersion)
    np.testing.assert_allclose(result.statistic, x.var(axis=1) / x.mean(axis=1))
    assert result.pvalue[1] < 0.01 < result.pvalue[0]


def test_likelihood_ratio_has_nominal_size():
    x = np.random.default_rng(0).exponential(size=(4000, 200))
    pvalues = ef.likelihood_ratio(ef.fit(ef.named.Exponential(), x), ef.fit(ef.named.Gamma(), x)).pvalue
    assert 0.04 < np.mean(pvalues <= 0.05) < 0.062
