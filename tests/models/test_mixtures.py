import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import logsumexp

import expfam_jax as ef

from reference import load

KEY = jax.random.key(0)
FAITHFUL = pd.read_csv(pathlib.Path(__file__).parents[2] / "examples" / "faithful.csv")
MCLUST = load("published")["faithful_mixtures"]["expected"]
CUSTOM_NORMAL = ef.Family(lambda x: [x, x**2], ef.Real())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "shared"),
    [
        ("waiting_2_V", ef.named.Normal(), ()),
        ("waiting_2_E", ef.named.Normal(), "sigma"),
        ("waiting_2_V", CUSTOM_NORMAL, ()),
        ("waiting_2_E", CUSTOM_NORMAL, [1]),
        ("both_2_VVV", ef.named.MultivariateNormal(2), ()),
        ("both_3_EEE", ef.named.MultivariateNormal(2), "cov"),
    ],
)
def test_fit_matches_mclust(name, family, shared):
    case = MCLUST[name]
    x = FAITHFUL[case["columns"]]
    result = ef.fit_mixture(family, x, len(case["weights"]), key=KEY, shared=shared)
    np.testing.assert_allclose(result.loglik, case["loglik"], rtol=1e-9)
    np.testing.assert_allclose(result.weights, case["weights"], atol=2e-4)
    np.testing.assert_allclose(np.ravel(result.components.mean()), np.ravel(case["means"]), rtol=1e-4)
    np.testing.assert_allclose(result.bic, case["n_parameters"] * np.log(272) - 2 * case["loglik"])
    np.testing.assert_allclose(result.distribution.log_prob(x.squeeze()).sum(), result.loglik)
    assert "component 1" in repr(result)


def test_poisson_mixture_matches_direct_optimization():
    values, counts = np.arange(10), np.array([162, 267, 271, 185, 111, 61, 27, 8, 3, 1])  # Hasselblad (1969)

    def compute_loss(theta):
        log_masses = stats.poisson(theta[1:]).logpmf(values[:, None])
        return -counts @ logsumexp(log_masses, b=[theta[0], 1 - theta[0]], axis=1)

    expected = optimize.minimize(
        compute_loss, [0.4, 1, 3], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-12}
    )
    result = ef.fit_mixture(ef.named.Poisson(), values, 2, key=KEY, weights=counts)
    np.testing.assert_allclose(result.loglik, -expected.fun, atol=1e-5)
    assert result.steps < 300  # Unaccelerated EM takes thousands of steps.


def test_batch_isolates_invalid_element_and_large_offset():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 400)) + 6 * (np.arange(400) < 100)
    x[1], x[2, 5] = x[0] + 1e9, np.nan
    with pytest.warns(ef.FitWarning, match="2 OK, 1 INVALID_DATA"):
        results = ef.fit_mixture(ef.named.Normal(), x, 2, key=KEY)
    np.testing.assert_allclose(results.params["sigma"][1], results.params["sigma"][0], rtol=1e-5)
    responsibilities = results.responsibilities(x)
    np.testing.assert_allclose(responsibilities[:2].mean(axis=1), results.weights[:2], atol=1e-6)
    assert "Row 5 is NaN" in results.message
    assert np.isnan(results.loglik[2])


@pytest.mark.slow
def test_collapsed_component_raises_unless_regularized():
    x = np.append(np.random.default_rng(0).normal(size=60), [50.0] * 4)
    with pytest.raises(ef.FitError, match="collapsed"):
        ef.fit_mixture(ef.named.Normal(), x, 2, key=KEY)
    with pytest.raises(ef.FitError, match="collapsed"):
        ef.fit_mixture(ef.named.Normal(), np.append(x[:61], 50.001), 2, key=KEY)
    prior = ef.conjugate_prior(ef.named.Normal(), x, weights=np.full(64, 1e-4))
    for options in {"shared": "sigma"}, {"prior": prior}:
        result = ef.fit_mixture(ef.named.Normal(), x, 2, key=KEY, **options)
        np.testing.assert_allclose(result.weights, [60 / 64, 4 / 64], atol=1e-3)


@pytest.mark.slow
def test_subsampled_search_recovers_means():
    rng = np.random.default_rng(0)
    means, labels = rng.normal(0, 4, (6, 3)), rng.integers(6, size=30_000)
    x = means[labels] + rng.normal(size=(30_000, 3))
    result = ef.fit_mixture(ef.named.MultivariateNormal(3, "diagonal"), x, 6, key=KEY)
    np.testing.assert_allclose(result.params["mean"], means[np.argsort(means[:, 0])], atol=0.08)


@pytest.mark.slow
def test_binary_component_on_boundary_is_recovered():
    rng = np.random.default_rng(0)
    probabilities = np.array([[0, 0.1, 0.2, 0.1, 0.9], [0.8, 0.9, 0.7, 0.8, 0.2]])
    x = rng.random((3000, 5)) < probabilities[rng.integers(2, size=3000)]
    result = ef.fit_mixture(ef.Family(lambda x: x, ef.Binary(5)), x, 2, key=KEY)
    np.testing.assert_allclose(result.components.mean(), probabilities, atol=0.04)


def test_arguments_are_validated_as_in_other_fits():
    x, family = FAITHFUL["waiting"], ef.named.Normal()
    legacy_key = np.asarray(jax.random.key_data(KEY))
    result = ef.fit_mixture(family, x, 2, key=legacy_key)
    np.testing.assert_allclose(result.loglik, MCLUST["waiting_2_V"]["loglik"])
    np.testing.assert_array_equal(result.distribution.sample(legacy_key), result.distribution.sample(KEY))
    with pytest.raises(ValueError, match="different indexes"):
        ef.fit_mixture(family, x, 2, key=KEY, weights=x.sort_values())
    with pytest.raises(ValueError, match=r"batch shape is \(3,\)"):
        ef.fit_mixture(family, x, 2, key=KEY, prior=ef.conjugate_prior(family, np.eye(3)))
    with pytest.raises(TypeError, match="jit, vmap or grad"):
        jax.vmap(lambda key: ef.fit_mixture(family, x, 2, key=key).loglik)(jax.random.split(KEY))


def test_batched_prior_applies_per_component():
    x, family = FAITHFUL["waiting"].to_numpy(), ef.named.Normal()
    result = ef.fit_mixture(family, x, 2, key=KEY, prior=ef.conjugate_prior(family, [[85, 95], [45, 55]]))
    responsibilities = result.responsibilities(x)
    expected = (x @ responsibilities + np.array([100, 180])) / (responsibilities.sum(axis=0) + 2)
    np.testing.assert_allclose(result.params["mu"], expected, rtol=1e-5)


def test_mixture_samples_and_moments_match_scipy():
    mixture = ef.Mixture([0.2, 0.8], ef.named.Normal().from_params(mu=[-3, 1], sigma=[1, 2]))
    cdf = lambda x: 0.2 * stats.norm(-3, 1).cdf(x) + 0.8 * stats.norm(1, 2).cdf(x)
    assert stats.kstest(mixture.sample(KEY, 5000), cdf).pvalue > 0.01
    np.testing.assert_allclose(mixture.cdf(jnp.array([-2.0, 3.0])), cdf(np.array([-2, 3])))
    np.testing.assert_allclose([mixture.mean(), mixture.variance()], [0.2, 0.2 * 10 + 0.8 * 5 - 0.04])
