import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from expfam_jax import Status

from families import bimodal, categorical, die, gamma, normal, normal_eta, poisson, quartic, von_mises


@pytest.mark.parametrize(
    ("family", "x", "weights", "message"),
    [
        (gamma, [1, 2, np.nan, -1], None, "Row 2 is NaN"),
        (gamma, [1, -1, np.inf], None, r"Row 1 is outside the support, Positive\(\)"),
        (gamma, [1, 2, 0], None, "At row 2, log x is not finite"),
        (gamma, [1, 2, 3], [1, -1, 1], "weight of row 1"),
        (gamma, [1, 2, 3], [1, 1, np.nan], "weight of row 2"),
        (gamma, [1, 2, 3], [0, 0, 0], "total weight"),
        (poisson, [1, 2.5], None, "Row 1 is outside"),
        (die, [1, 2, 7], None, "Row 2 is outside"),
    ],
)
def test_invalid_data_error_names_row(family, x, weights, message):
    with pytest.raises(ef.FitError, match=message) as raised:
        ef.fit(family, x, weights=weights)
    assert raised.value.result.status == Status.INVALID_DATA
    assert np.isnan([*raised.value.result.eta, *raised.value.result.stderr, raised.value.result.loglik]).all()


def test_fit_error_pickles_with_result():
    with pytest.raises(ef.FitError) as raised:
        ef.maxent(categorical, [0.7, 0.7])
    assert pickle.loads(pickle.dumps(raised.value)).result.status == Status.NO_SOLUTION


@pytest.mark.parametrize(
    ("family", "x"),
    [
        (von_mises, [0.3] * 5),
        (von_mises, 0.3 + 2 * np.pi * np.arange(3)),
        (gamma, [1e-7]),
        (quartic, [0, 0]),
        (quartic, [0.1, 0.7, 0.1]),
    ],
)
def test_degenerate_sample_raises_no_solution(family, x):
    with pytest.raises(ef.FitError, match=r"NO_SOLUTION.*degenerate"):
        ef.fit(family, x)


def test_three_distinct_values_suffice_for_quartic():
    assert ef.fit(quartic, [0, 1, 1.01]).ok


@pytest.mark.slow
def test_invalid_batch_elements_do_not_change_others():
    x = bimodal((100, 50))
    expected = ef.fit(quartic, x)
    x[3, 7], x[40], x[41] = np.nan, 2.0, np.sign(x[41])
    with pytest.warns(ef.FitWarning, match="97 OK, 1 INVALID_DATA, 2 NO_SOLUTION") as caught:
        results = ef.fit(quartic, x)
    assert len(caught) == 1
    assert np.flatnonzero(~results.ok).tolist() == [3, 40, 41]
    assert "Row 7" in results[3].message
    assert "[3] INVALID_DATA" in str(results)
    assert np.array_equal(results.eta[results.ok], expected.eta[results.ok])


def test_unseen_category_gives_estimate_at_infinity():
    with pytest.warns(ef.FitWarning, match="BOUNDARY.* for x == 2"):
        result = ef.fit(categorical, [0, 1, 1, 1])
    assert_allclose(result.distribution.prob([0, 1, 2]), [0.25, 0.75, 0], atol=1e-12)
    assert_allclose(result.loglik, np.log(0.25) + 3 * np.log(0.75))
    assert_allclose(result.stderr, [np.sqrt(4 / 3), np.nan])


def test_rare_category_gives_finite_estimate():
    result = ef.fit(categorical, [0, 1, 2], weights=[1, 1, 1e-10])
    assert result.ok
    assert_allclose(result.eta, [0, np.log(1e-10)], atol=1e-5)


@pytest.mark.slow
def test_empty_bin_gives_estimate_at_infinity():
    family = ef.Family(ef.features.indicator(edges=[0, 0.2, 0.5]), ef.Interval(0, 1))
    with pytest.warns(ef.FitWarning, match="BOUNDARY"):
        result = ef.fit(family, [0.1, 0.6, 0.7, 0.9])
    assert_allclose(result.distribution.prob([0.1, 0.3, 0.8]), [0.25 / 0.2, 0, 0.75 / 0.5], atol=1e-9)


def test_redundant_statistics_are_named_and_not_counted():
    family = ef.Family(lambda x: [x, x**2, 2 * x + 1], ef.Real(), names=["a", "b", "c"])
    x = np.random.default_rng(0).normal(size=30)
    with pytest.warns(ef.FitWarning, match="REDUNDANT.*: a, c"):
        result = ef.fit(family, x)
    assert_allclose(result.distribution.log_prob(x), stats.norm(x.mean(), x.std()).logpdf(x))
    assert_allclose(result.aic, 4 - 2 * result.loglik)
    assert np.isnan(result.stderr).tolist() == [False, False, True]


def test_moments_that_violate_linear_dependency_have_no_solution():
    family = ef.Family(ef.features.indicator([0, 1, 2]), ef.Integers(0, 2))
    results = ef.maxent(family, [[0.1, 0.2, 0.7], [0.1, 0.2, 0.6]], throw=False)
    assert results.status.tolist() == [Status.REDUNDANT, Status.NO_SOLUTION]


def test_moments_at_and_beyond_endpoint():
    results = ef.maxent(die, [[6], [6.0001], [0], [5.9999]], throw=False)
    assert results.status.tolist() == [Status.BOUNDARY, Status.NO_SOLUTION, Status.NO_SOLUTION, Status.OK]


def test_symmetric_heavy_tailed_sample_gives_normal_boundary():
    half = np.random.default_rng(0).laplace(size=100)
    with pytest.warns(ef.FitWarning, match="BOUNDARY.*boundary of the natural parameter space"):
        result = ef.fit(quartic, np.append(half, -half))
    assert_allclose(result.eta, [*normal_eta(0, np.sqrt(np.mean(half**2))), 0, 0], atol=1e-9)


@pytest.mark.slow
def test_family_without_finite_partition_raises_divergent():
    with pytest.raises(ef.FitError, match="DIVERGENT"):
        ef.fit(ef.Family(lambda x: x, ef.Real()), [1.0, 2.0])


@pytest.mark.parametrize("offset", [1e3, 1e5, 1e9])
def test_insufficient_precision_raises_inaccurate(offset):
    with pytest.raises(ef.FitError, match=r"INACCURATE.*Centre and scale"):
        ef.fit(quartic, bimodal(80) + 10 * offset)


def test_centered_statistics_avoid_cancellation():
    x = 1.7e9 + np.random.default_rng(0).normal(0, 10, 80)
    result = ef.fit(ef.Family(ef.features.polynomial(2, center=1.7e9), ef.Real()), x)
    assert_allclose(result.eta, normal_eta((x - 1.7e9).mean(), x.std()), rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [(), (40,)])
def test_observations_detect_narrow_peak_in_base_measure(batch):
    family = ef.Family(jnp.square, ef.Real(), compute_log_narrow_peak)
    x = np.append(np.random.default_rng(0).normal(size=50), [1.3000005] * 10)
    result = ef.fit(family, np.broadcast_to(x, (*batch, 60)))
    result = result[7] if batch else result
    peak_mass = np.expm1(13) * 1e-6 * np.exp(result.eta[0] * 1.3000005**2)
    normal_mass = np.sqrt(-np.pi / result.eta[0])
    assert_allclose(
        (peak_mass * 1.3000005**2 - normal_mass / (2 * result.eta[0])) / (peak_mass + normal_mass),
        np.mean(x**2),
        rtol=1e-7,
    )
    assert "by sampling" in result.message
    assert "`real`" in result.message
    assert_allclose(result.distribution.log_prob(0), -np.log(peak_mass + normal_mass), rtol=1e-7)


def compute_log_narrow_peak(x):
    """Return log h with a narrow bin. Complex numbers have no interval rule, so only sampling detects it."""
    x = jnp.real(x + 0j)
    return 13.0 * ((x > 1.3) & (x < 1.300001))


@pytest.mark.slow
def test_observations_detect_narrow_peak_in_statistic():
    family = ef.Family(lambda x: [x**2, compute_log_narrow_peak(x)], ef.Real())
    x = np.append(np.random.default_rng(0).normal(size=50), [1.3000005] * 10)
    for data in (x, ef.summarize(family, x)):
        assert_allclose(np.diff(ef.fit(family, data).distribution.cdf([1.3, 1.300001])), 1 / 6, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ef.fit(normal, []), "empty"),
        (lambda: ef.fit(normal, np.zeros((0, 5))), "empty"),
        (lambda: ef.fit(normal, 1.0), r"shape \(\*batch, n\)"),
        (lambda: ef.fit(normal, [1, 2], weights=[1, 2, 3]), "each of the 2 observations"),
        (lambda: ef.fit(normal, np.ones((3, 2)), weights=np.ones((4, 2))), "do not broadcast"),
        (
            lambda: ef.fit(ef.Family(lambda x: x, ef.Finite([[0, 1], [1, 0]])), [[0, 1, 1]]),
            r"\(\*batch, n, 2\)",
        ),
        (lambda: ef.fit([1, 2], normal), "family must be an ef.Family"),
        (lambda: ef.fit(normal, [1, 2], solver="newton"), "optax transformation"),
        (lambda: ef.fit(normal, [1, 2], method="guess"), "method must be"),
        (lambda: ef.fit(normal, [1, 2], max_steps=0), "positive integer"),
        (lambda: ef.fit(normal, [1, 2], init=[np.nan, 1]), "init must be finite"),
        (lambda: ef.maxent(normal, [1, 2, 3]), "each of the 2 statistics"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
