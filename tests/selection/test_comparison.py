import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef

RNG = np.random.default_rng(0)
X = RNG.gamma(3, 2, 60)
FAMILIES = {"normal": ef.named.Normal(), "gamma": ef.named.Gamma(), "exponential": ef.named.Exponential()}
LOGLIKS = np.array(
    [
        stats.norm(*stats.norm.fit(X)).logpdf(X).sum(),
        stats.gamma(*stats.gamma.fit(X, floc=0)).logpdf(X).sum(),
        stats.expon(0, X.mean()).logpdf(X).sum(),
    ]
)
PARAM_COUNTS = np.array([2, 2, 1])


@pytest.mark.parametrize(
    ("criterion", "penalty"),
    [
        ("aic", 2 * PARAM_COUNTS),
        ("aicc", 2 * PARAM_COUNTS * 60 / (59 - PARAM_COUNTS)),
        ("bic", PARAM_COUNTS * np.log(60)),
    ],
)
def test_scores_and_weights_match_scipy(criterion, penalty):
    comparison, scores = ef.compare(FAMILIES, X, criterion=criterion), penalty - 2 * LOGLIKS
    np.testing.assert_allclose(comparison.scores, scores)
    np.testing.assert_allclose(comparison.weights, jax.nn.softmax(-scores / 2))
    assert comparison.best == "gamma"
    assert [line.split()[0] for line in repr(comparison).splitlines()[2:]] == [
        "gamma",
        "normal",
        "exponential",
    ]


def test_redundant_statistics_do_not_count():
    expected = -LOGLIKS[2] + np.log(60 / (2 * np.pi)) / 2 + np.log(X.mean() ** 2) / 2
    comparison = ef.compare(
        FAMILIES | {"redundant": ef.Family(lambda x: [x, 2 * x], ef.Positive())}, X, criterion="mdl"
    )
    np.testing.assert_allclose(comparison.scores[2:], expected)
    np.testing.assert_allclose(comparison["redundant"].aic, comparison["exponential"].aic)


def test_failed_fit_is_reported_with_zero_weight():
    comparison = ef.compare(FAMILIES, [-1, 2, 3, 5])
    np.testing.assert_array_equal(comparison.weights, [1, 0, 0])
    assert "gamma: failed. INVALID_DATA: Row 0 is outside" in repr(comparison)
    assert "normal: Note: there are only 2 observations a parameter" in repr(comparison)
    assert "only 2 observations" in repr(comparison["normal"])


def test_batch_has_best_model_for_each_data_set():
    comparison = ef.compare(
        FAMILIES, np.stack([RNG.normal(0, 1, 300), RNG.gamma(3, 1, 300), np.full(300, np.nan)])
    )
    assert comparison.best.tolist() == ["normal", "gamma", None]
    assert "3 data sets" in repr(comparison)


def test_incomparable_likelihoods_raise():
    with pytest.raises(ValueError, match="mass cannot be ranked against a density"):
        ef.compare({"poisson": ef.named.Poisson(), "normal": ef.named.Normal()}, [1, 2, 4])
    with pytest.raises(ValueError, match="different dimensions"):
        ef.compare({"a": ef.named.Dirichlet(3), "b": ef.named.MultivariateNormal(3)}, np.eye(3) / 2 + 1 / 6)
    with pytest.raises(ValueError, match="mass cannot"):
        ef.likelihood_ratio(ef.fit(ef.named.Poisson(), [1, 2, 4]), ef.fit(ef.named.Normal(), [1, 2, 4]))
    with pytest.raises(ValueError, match="different numbers"):
        ef.compare({"a": ef.fit(FAMILIES["gamma"], X[:30]), "b": FAMILIES["normal"]}, X)


def test_leave_one_out_cross_validation_matches_loop():
    x = X[:9]
    result = ef.cross_validate(ef.named.Normal(), x, jax.random.key(0), folds=9)
    distributions = [stats.norm(*stats.norm.fit(np.delete(x, j))) for j in range(9)]
    held_out = np.mean([distribution.logpdf(x[j]) for j, distribution in enumerate(distributions)])
    np.testing.assert_allclose(result.held_out, held_out)
    np.testing.assert_allclose(
        result.gap, -np.mean([distribution.entropy() for distribution in distributions]) - held_out
    )
    assert "only 4 observations a parameter" in repr(result)


@pytest.mark.slow
def test_generalization_gap_is_about_rank_over_n():
    cubic = ef.Family(ef.features.polynomial(3), ef.Integers(0, 9))
    result = ef.cross_validate(cubic, RNG.integers(10, size=(600, 200)), jax.random.key(0))
    assert 2.7 < 160 * jnp.mean(result.gap) < 3.4
    weighted = ef.cross_validate(cubic, np.arange(10), jax.random.key(0), weights=np.full(10, 1000))
    assert abs(weighted.held_out + np.log(10)) < 1e-3
    with pytest.raises(ValueError, match="whole numbers"):
        ef.cross_validate(cubic, np.arange(10), jax.random.key(0), weights=np.full(10, 0.5))
