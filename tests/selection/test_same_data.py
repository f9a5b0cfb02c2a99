"""Likelihoods of different data are not compared, and those of the same data are."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from expfam_jax.regression import streaming

N, rng = ef.named, np.random.default_rng(0)
X, ORDER = rng.normal(size=(60, 2)), rng.permutation(60)
COUNTS, OTHER_COUNTS = rng.poisson(np.exp(1 + X[:, 0] / 2), (2, 60))
TIMES, OTHER_TIMES = 1 + rng.gamma(3, 2, (2, 60))
WEIGHTS = rng.uniform(0.5, 2, 60)


def assert_rejected(restricted, full, message="were fitted to different data"):
    with pytest.raises(ValueError, match=f"The first fit and the second {message}"):
        ef.likelihood_ratio(restricted, full)
    with pytest.raises(ValueError, match=f"'a' and 'b' {message}"):
        ef.compare({"a": restricted, "b": full})


def assert_accepted(restricted, full, expected):
    assert_allclose(ef.likelihood_ratio(restricted, full).statistic, expected, rtol=1e-5)
    assert np.isfinite(ef.compare({"a": restricted, "b": full}).scores).all()


def compute_poisson_statistic(**weights):
    fits = [sm.GLM(COUNTS, sm.add_constant(x), sm.families.Poisson(), **weights).fit() for x in (X[:, 0], X)]
    return fits[0].deviance - fits[1].deviance


def test_regressions_on_different_rows_or_weights_raise():
    full = ef.glm(N.Poisson(), X, COUNTS)
    for y in OTHER_COUNTS, COUNTS + (np.arange(60) == 59), COUNTS[ORDER]:
        assert_rejected(ef.glm(N.Poisson(), X[:, 0], y), full)
    weighted = ef.glm(N.Poisson(), X, COUNTS, freq_weights=WEIGHTS)
    assert_rejected(ef.glm(N.Poisson(), X[:, 0], COUNTS, freq_weights=WEIGHTS[::-1]), weighted)
    assert_rejected(ef.glm(N.Normal(), X[:, 0], np.log(TIMES)), ef.glm(N.Normal(), X, TIMES))
    assert_rejected(ef.glm(N.Normal(), X[:, 0], 1.7e9 + OTHER_TIMES), ef.glm(N.Normal(), X, 1.7e9 + TIMES))


def test_permuted_binary_responses_or_different_trials_raise():
    y, other_x = COUNTS > 2, rng.normal(size=60)
    assert_rejected(ef.glm(N.Bernoulli(), other_x, y[ORDER]), ef.glm(N.Bernoulli(), X, y))
    fits = [ef.glm(N.Binomial(), x, COUNTS, trials=trials) for x, trials in ((X[:, 0], 30), (X, 40))]
    assert_rejected(*fits)


def test_regressions_on_the_same_rows_in_another_order_or_type_are_accepted():
    full, expected = ef.glm(N.Poisson(), X, COUNTS), compute_poisson_statistic()
    assert_accepted(ef.glm(N.Poisson(), X[:, 0], COUNTS.astype(np.float32)), full, expected)
    assert_accepted(ef.glm(N.Poisson(), X[ORDER, 0], COUNTS[ORDER]), full, expected)
    assert_allclose(jax.jit(ef.likelihood_ratio)(ef.glm(N.Poisson(), X[:, 0], COUNTS), full)[0], expected)
    restricted = ef.glm(N.Poisson(), X[ORDER, 0], COUNTS[ORDER], freq_weights=WEIGHTS[ORDER])
    full = ef.glm(N.Poisson(), X, COUNTS, freq_weights=WEIGHTS)
    assert_accepted(restricted, full, compute_poisson_statistic(freq_weights=WEIGHTS))


def test_variance_weights_may_differ_in_a_ranking_but_not_in_a_test():
    unweighted, weighted = (
        ef.glm(N.Normal(), X[:, 0], TIMES),
        ef.glm(N.Normal(), X, TIMES, var_weights=WEIGHTS),
    )
    expected = [
        sm.OLS(TIMES, sm.add_constant(X[:, 0])).fit(),
        sm.WLS(TIMES, sm.add_constant(X), WEIGHTS).fit(),
    ]
    assert_allclose(ef.compare({"a": unweighted, "b": weighted}).scores, [fit.aic + 2 for fit in expected])
    with pytest.raises(ValueError, match="different data"):
        ef.likelihood_ratio(unweighted, weighted)


def test_formulas_that_drop_different_rows_or_transform_the_response_raise():
    table = pd.DataFrame({"t": TIMES, "a": X[:, 0], "b": X[:, 1]})
    fit = lambda formula, table: ef.formula.glm(N.Normal(), formula, table, missing="drop")
    assert_rejected(fit("log(t) ~ a", table), fit("t ~ a + b", table))
    table = table.assign(c=table.a.mask(table.index == 5), b=table.b.mask(table.index == 6))
    assert_rejected(fit("t ~ c", table), fit("t ~ a + b", table))
    assert ef.compare({"a": fit("t ~ a", table), "b": fit("t ~ I(a**2)", table.sort_values("a"))}).best


def test_a_batch_of_regressions_names_the_data_set_that_differs():
    full = ef.glm(N.Poisson(), X, np.stack([COUNTS, OTHER_COUNTS]))
    restricted = ef.glm(N.Poisson(), X[:, 0], COUNTS)
    assert_rejected(restricted, full, r"were fitted to different data in data set \[1\]")
    assert_accepted(restricted, full[0], compute_poisson_statistic())


def test_streamed_regression_is_compared_by_its_row_sample(monkeypatch):
    monkeypatch.setattr(streaming, "_SAMPLE", 100)
    streamed = ef.glm(N.Poisson(), ef.Chunks([(X[:30], COUNTS[:30]), (X[30:], COUNTS[30:])]))
    assert_accepted(ef.glm(N.Poisson(), X[:, 0], COUNTS), streamed, compute_poisson_statistic())
    assert_rejected(ef.glm(N.Poisson(), X[:, 0], OTHER_COUNTS), streamed)


def compute_gamma_statistic(x):
    logliks = [family(*family.fit(x, floc=0)).logpdf(x).sum() for family in (stats.expon, stats.gamma)]
    return 2 * (logliks[1] - logliks[0])


def test_fits_of_different_rows_or_weights_raise():
    full = ef.fit(N.Gamma(), TIMES)
    for x in OTHER_TIMES, np.log(TIMES), TIMES + 1e-3 * (np.arange(60) == 7), TIMES.mean() + 0 * TIMES:
        assert_rejected(ef.fit(N.Exponential(), x), full)
    weighted = ef.fit(N.Gamma(), TIMES, weights=WEIGHTS)
    assert_rejected(ef.fit(N.Exponential(), TIMES, weights=WEIGHTS[::-1]), weighted)
    for other in {"b": N.LogNormal()}, {"b": ef.glm(N.Normal(), X, TIMES)}:
        with pytest.raises(ValueError, match="different data"):
            ef.compare({"a": ef.fit(N.Normal(), np.log(TIMES))} | other, TIMES)
        assert ef.compare({"a": ef.fit(N.Normal(), TIMES[ORDER])} | other, TIMES).best


def test_fits_of_the_same_rows_in_any_form_are_accepted():
    full, expected = ef.fit(N.Gamma(), TIMES), compute_gamma_statistic(TIMES)
    padded = {"x": np.append(TIMES, np.nan), "weights": np.arange(61) < 60}
    chunks = ef.Chunks([TIMES[20:], TIMES[:20]])
    for x in TIMES[ORDER], TIMES.astype(np.float32), np.exp(np.log(TIMES)), jax.numpy.asarray(TIMES), chunks:
        assert_accepted(ef.fit(N.Exponential(), x), full, expected)
    assert_accepted(ef.fit(N.Exponential(), **padded), full, expected)
    assert_accepted(jax.jit(ef.fit)(N.Exponential(), TIMES), full, expected)
    values, counts = np.unique(COUNTS + 1, return_counts=True)
    histogram = ef.fit(N.Exponential(), values, weights=counts)
    assert_accepted(histogram, ef.fit(N.Gamma(), COUNTS + 1.0), compute_gamma_statistic(COUNTS + 1))


def test_permuting_one_column_changes_the_data():
    full = ef.fit(N.MultivariateNormal(2), X)
    diagonal = N.MultivariateNormal(2, "diagonal")
    assert_accepted(ef.fit(diagonal, X[ORDER]), full, -60 * np.log(1 - np.corrcoef(X.T)[0, 1] ** 2))
    assert_rejected(ef.fit(diagonal, np.column_stack([X[:, 0], X[ORDER, 1]])), full)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(60,), (20_000,), (600_000,), (400, 60)])
def test_difference_is_detected_after_buffer_reuse(shape):
    buffer = rng.gamma(3, 2, shape)
    full, same = ef.fit(N.Gamma(), buffer), ef.fit(N.Exponential(), buffer)
    buffer[:] = rng.gamma(3, 2, shape)
    assert_rejected(ef.fit(N.Exponential(), buffer), full)
    assert np.all(ef.likelihood_ratio(same, full).statistic > 0)


def test_indexed_batch_keeps_data_of_its_elements():
    x = rng.gamma(3, 2, (400, 60))
    full, restricted = ef.fit(N.Gamma(), x), ef.fit(N.Exponential(), x[7])
    assert_accepted(restricted, full[5:][2], compute_gamma_statistic(x[7]))
    assert_rejected(restricted, full[8])
    x[3] = np.nan  # A failed fit is not compared.
    test = ef.likelihood_ratio(ef.fit(N.Exponential(), x, throw=False), full)
    assert np.flatnonzero(np.isnan(test.pvalue)).tolist() == [3]


def test_summaries_and_groups_are_compared_by_their_shared_statistics():
    fit_summary = lambda family, x: ef.fit(
        family, ef.summarize(family, x[:30]) + ef.summarize(family, x[30:])
    )
    for full in fit_summary(N.Gamma(), TIMES), ef.fit(N.Gamma(), TIMES):
        assert_accepted(fit_summary(N.Exponential(), TIMES[ORDER]), full, compute_gamma_statistic(TIMES))
        assert_rejected(fit_summary(N.Exponential(), OTHER_TIMES), full)
    groups = np.arange(60) % 2
    full = ef.fit(N.Gamma(), TIMES, groups=groups)
    expected = [compute_gamma_statistic(TIMES[start::2]) for start in (0, 1)]
    assert_accepted(ef.fit(N.Exponential(), TIMES[ORDER], groups=groups[ORDER]), full, expected)
    assert_accepted(ef.fit(N.Exponential(), TIMES[1::2]), full.group(1), expected[1])
    assert_rejected(ef.fit(N.Exponential(), TIMES, groups=1 - groups), full)
    assert_rejected(
        ef.fit(N.Exponential(), TIMES, groups=1 + groups), full, "were fitted to different groups"
    )


def test_mixture_of_different_rows_raises():
    mixture = ef.fit_mixture(N.Poisson(), COUNTS, 2, key=jax.random.key(0))
    comparison = ef.compare({"one": N.Poisson(), "two": mixture}, COUNTS[ORDER])
    assert_allclose(comparison.scores[0], 2 - 2 * stats.poisson(COUNTS.mean()).logpmf(COUNTS).sum())
    with pytest.raises(ValueError, match="'two' and 'one' were fitted to different data"):
        ef.compare({"one": N.Poisson(), "two": mixture}, OTHER_COUNTS)
