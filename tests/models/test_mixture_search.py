"""The search reaches the likelihood of the generating parameters, which comes from SciPy."""

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp
from sklearn.datasets import load_digits

import expfam_jax as ef
from benchmarks.random_mixtures import CASES, LAYOUTS, draw_mixture
from expfam_jax.models import search

KEY = jax.random.key(0)
NORMAL = ef.named.Normal()


def draw_components(distributions, counts, seed=0):
    """Return rows from SciPy distributions, in order, and their log likelihood under the mixture."""
    rng = np.random.default_rng(seed)
    x = np.concatenate(
        [
            distribution.rvs(count, random_state=rng)
            for distribution, count in zip(distributions, counts, strict=True)
        ]
    )
    log_densities = [
        (distribution.logpmf if hasattr(distribution, "logpmf") else distribution.logpdf)(x)
        for distribution in distributions
    ]
    return x.astype(float), logsumexp(log_densities, b=np.divide(counts, len(x))[:, None], axis=0).sum()


def assert_reaches_loglik(result, x, expected, weights=1):
    """Assert that `loglik` is that of the returned distribution, and is at least `expected`."""
    assert result.ok
    np.testing.assert_allclose(result.loglik, np.sum(weights * result.distribution.log_prob(x)), rtol=1e-9)
    assert result.loglik >= expected


@pytest.mark.slow
@pytest.mark.parametrize("has_prior", [False, True])
def test_product_of_poissons_reaches_generating_loglik(has_prior):
    family, rates = ef.independent(ef.named.Poisson(), ef.named.Poisson()), np.array([2, 12])
    x = np.random.default_rng(0).poisson(np.repeat(rates, 150)[:, None], (300, 2))
    prior = ef.conjugate_prior(family, x, weights=np.full(300, 1e-4)) if has_prior else None
    expected = logsumexp(stats.poisson(rates).logpmf(x[..., None]).sum(axis=1), b=0.5, axis=1).sum()
    assert_reaches_loglik(ef.fit_mixture(family, x, 2, key=KEY, prior=prior), x, expected)


@pytest.mark.slow
@pytest.mark.parametrize("has_prior", [False, True])
def test_product_of_bernoullis_fits_constant_pixels(has_prior):
    digits = load_digits()
    selected = digits.target < 2
    x, labels = (digits.data[selected, 24:40] > 7).astype(float), digits.target[selected]
    family = ef.independent(*[ef.named.Bernoulli()] * 16)
    prior = ef.conjugate_prior(family, np.eye(2)[:, [0] * 16], weights=[0.01, 0.01]) if has_prior else None
    means = np.stack([x[labels == label].mean(axis=0) for label in (0, 1)])
    log_masses = stats.bernoulli(means).logpmf(x[:, None]).sum(axis=2)
    expected = logsumexp(log_masses, b=np.bincount(labels) / len(x), axis=1).sum()
    assert_reaches_loglik(ef.fit_mixture(family, x, 2, key=KEY, prior=prior), x, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["normal", "Poisson"])
def test_random_mixtures_reach_generating_loglik(name):
    case = CASES[name]
    for seed in range(2 * len(LAYOUTS)):
        x, expected = draw_mixture(case, seed)
        result = ef.fit_mixture(case.family, x, case.components, key=jax.random.key(seed))
        assert_reaches_loglik(result, x, expected)


@pytest.mark.slow
@pytest.mark.long_running
@pytest.mark.parametrize(("rare_mean", "separation"), [(30, 4), (-15, 30)], ids=["outside", "between"])
def test_rare_component_is_found_in_subsampled_data(rare_mean, separation):
    distributions = [stats.norm(mean) for mean in (0, -separation, rare_mean)]
    x, expected = draw_components(distributions, [49_990, 49_990, 20])
    for seed in range(3):
        assert_reaches_loglik(ef.fit_mixture(NORMAL, x, 3, key=jax.random.key(seed)), x, expected)


@pytest.mark.slow
@pytest.mark.long_running
def test_overlapping_components_are_separated_on_full_data():
    means = np.random.default_rng(0).normal(0, 2, (6, 3))
    means[1] = means[0] + [0.9, 0.9, 1.0]
    x, expected = draw_components([stats.multivariate_normal(mean) for mean in means], [25_000] * 6)
    result = ef.fit_mixture(ef.named.MultivariateNormal(3), x, 6, key=KEY)
    assert_reaches_loglik(result, x, expected)
    assert result.weights.min() > 0.01


def test_reseeding_recovers_from_a_start_with_a_redundant_component(monkeypatch):
    x, expected = draw_components([stats.norm(mean) for mean in (0, 40, 46)], [600, 200, 200])
    labels = np.where(x > 20, 2, x > 0)
    monkeypatch.setattr(search, "draw_labels", lambda cache, rng, count, _: np.tile(labels, (1, count, 1)))
    assert_reaches_loglik(ef.fit_mixture(NORMAL, x, 3, key=KEY), x, expected)


@pytest.mark.parametrize(
    ("distribution", "count"), [(stats.norm(0, 300), 2), (stats.norm(50, 0.05), 5)], ids=["broad", "isolated"]
)
def test_small_regular_component_is_kept(distribution, count):
    x, expected = draw_components([stats.norm(-5), stats.norm(5), distribution], [500, 500 - count, count])
    result = ef.fit_mixture(NORMAL, x, 3, key=KEY)
    assert_reaches_loglik(result, x, expected)
    np.testing.assert_allclose(1000 * result.weights.min(), count, atol=0.4)


@pytest.mark.parametrize("distance", [1e3, 1e6, 1e12])
def test_distant_normals_keep_precision(distance):
    x, expected = draw_components([stats.norm(mean) for mean in (0, 5, distance)], [300, 300, 400])
    result = ef.fit_mixture(NORMAL, x, 3, key=KEY)
    assert_reaches_loglik(result, x, expected)
    np.testing.assert_allclose(result.params["sigma"][2], np.std(x[600:] - distance), rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "distributions", "options"),
    [
        (NORMAL, [stats.norm(0), stats.norm(1e6)], {}),
        (NORMAL, [stats.norm(0), stats.norm(1e6)], {"shared": "sigma"}),
        (NORMAL, [stats.norm(0, 1e6), stats.norm(1e6, 0.1)], {}),
        (ef.named.Exponential(), [stats.expon(scale=1e-9), stats.expon(scale=1e9)], {}),
    ],
    ids=["distant", "shared", "nested", "scales"],
)
def test_components_on_different_scales_reach_generating_loglik(family, distributions, options):
    x, expected = draw_components(distributions, [500, 500])
    assert_reaches_loglik(ef.fit_mixture(family, x, 2, key=KEY, **options), x, expected)


def test_fit_is_invariant_to_scale_of_weights():
    x, expected = draw_components([stats.norm(0), stats.norm(3, 0.05), stats.norm(9)], [500, 100, 400])
    result = ef.fit_mixture(NORMAL, x, 3, key=KEY, weights=np.full(1000, 1e-3))
    assert_reaches_loglik(result, x, 1e-3 * expected, 1e-3)
    np.testing.assert_allclose(result.n, 1)
