"""Constrained, local and infinite maxima, against SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import expfam_jax as ef
from benchmarks import glm_maxima
from expfam_jax import Status, named

POISSON, NEGATIVE_BINOMIAL = named.Poisson(), named.NegativeBinomial()
TWO_GROUPS = np.repeat([0, 1], 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", glm_maxima.CASES)
def test_random_fits_reach_the_maximum_of_scipy(name):
    case = glm_maxima.CASES[name]
    problems = glm_maxima.simulate_problems(case, 30, seed=1)
    expected = [glm_maxima.maximize_with_scipy(case, problem, start_count=3) for problem in problems]
    results = glm_maxima.fit_problems(case, problems)
    assert set(glm_maxima.count_failures(results, problems, expected).values()) == {0}
    for (design, _, _), coef in zip(problems, np.nan_to_num(results.coef), strict=True):
        assert np.all(case.predictor_sign * design @ coef >= 0)


def test_a_finite_size_is_preferred_to_a_less_likely_poisson_limit():
    y = np.array([0, 1, 30, 2, 500, 510, 495, 505])
    result = ef.glm(NEGATIVE_BINOMIAL, TWO_GROUPS, y)
    assert_allclose([result.size, result.loglik], [0.967219, -41.554750], atol=1e-6)
    assert_allclose(result.predict([0, 1]), [8.25, 502.5])


def test_size_maximizes_weighted_likelihood():
    y, weights = np.array([0, 1, 30, 2, 50, 51, 19, 80]), np.array([1, 2, 1, 3, 1, 1, 4, 2])
    result = ef.glm(NEGATIVE_BINOMIAL, TWO_GROUPS, y, var_weights=weights)
    mean = (np.bincount(TWO_GROUPS, weights * y) / np.bincount(TWO_GROUPS, weights))[TWO_GROUPS]
    compute_loss = lambda size: -weights @ stats.nbinom.logpmf(y, size, size / (size + mean))
    expected = optimize.minimize_scalar(compute_loss, bounds=(0.1, 10))
    assert_allclose([result.size, result.loglik], [expected.x, -expected.fun], rtol=1e-5)


@pytest.mark.slow
def test_negative_binomial_zeros_have_no_finite_maximum():
    result = ef.glm(NEGATIVE_BINOMIAL, TWO_GROUPS, np.zeros(8), throw=False)
    assert result.status == Status.BOUNDARY
    assert_allclose([result.loglik, *result.predict([0, 1])], 0, atol=1e-9)
    y = np.array([0, 0, 0, 0, 1, 9, 0, 20])
    result = ef.glm(NEGATIVE_BINOMIAL, TWO_GROUPS, y, throw=False)
    compute_loss = lambda size: -stats.nbinom.logpmf(y[4:], size, size / (size + 7.5)).sum()
    assert result.status == Status.BOUNDARY
    assert_allclose(result.size, optimize.minimize_scalar(compute_loss, bounds=(0.1, 10)).x, rtol=1e-4)


RISK_X = np.transpose(
    [[14, 6, 9, 15, 11, 9, 5, 10, 4, 11, 14, 15], [5, 18, 10, 9, 15, 11, 11, 18, 14, 19, 16, 5]]
)
RISK_Y = [0, 0, 0, 0, 1, 0, 1, 0, 0, 1, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [named.Bernoulli(), ef.Family(lambda x: x, ef.Finite([0, 1]))], ids=["named", "custom"]
)
def test_no_fitted_probability_exceeds_one(family):
    with pytest.warns(ef.FitWarning, match="BOUNDARY: The link constrains the mean"):
        result = ef.glm(family, RISK_X, RISK_Y, link="log")
    assert_allclose(result.coef.ravel(), [-5.683993, 0.188666, 0.189930], atol=1e-6)
    assert_allclose(result.loglik, -6.038316, atol=1e-6)
    assert 1 - 1e-9 < result.predict().max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("link", ["log", ef.Link(jnp.log, jnp.exp)], ids=["named", "custom"])
def test_constrained_relative_risk_matches_reduced_model(link):
    x, y = np.arange(1, 7), np.array([1, 2, 4, 9, 15, 20])
    result = ef.glm(named.Binomial(20), x, y, link=link, throw=False)
    assert result.status == Status.BOUNDARY
    assert_allclose(result.coef, [-2.893316, 0.482219], atol=1e-6)
    # On the constraint, the model is log(probability) = slope * (x - 6).
    probability = np.exp(result.coef[1] * (x[:5] - 6))
    error = np.sum(20 * (x[:5] - 6) ** 2 * probability / (1 - probability)) ** -0.5
    assert_allclose(result.stderr, [6 * error, error], rtol=1e-7)
    assert np.isnan([result.wald([1, 6]).pvalue, result.wald(np.eye(2)).pvalue]).all()
    assert np.isnan(result.predict_interval()[:, 0]).tolist() == [False] * 5 + [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "y", "link", "expected"),
    [
        ([0, 1, 2, 3], [0, 1, 3, 8], "identity", [0, 2]),
        ([0, 1, 2, 3], [0, 1e8, 3e8, 8e8], "identity", [0, 2e8]),
        ([2020, 2021, 2022, 2023], [0, 1, 3, 8], "identity", [-4040, 2]),
        ([0, 1, 2, 3], [0, 0, 0, 0], "identity", [0, 0]),
        ([0, 1, 2, 3], [0, 0, 1, 13], "sqrt", [0, 1]),
        ([0, 0, 1, 1], [0, 0, 3, 5], "sqrt", [0, 2]),
    ],
)
def test_constrained_poisson_matches_closed_form(x, y, link, expected):
    result = ef.glm(POISSON, x, y, link=link, throw=False)
    mean = (expected[0] + expected[1] * np.array(x)) ** (2 if link == "sqrt" else 1)
    assert result.status == Status.BOUNDARY
    assert_allclose(result.coef, expected, atol=1e-5 * (1 + max(expected)))
    assert_allclose(result.loglik, stats.poisson.logpmf(y, mean).sum(), rtol=1e-9, atol=1e-9)


def test_a_small_positive_mean_is_not_on_the_constraint():
    result = ef.glm(POISSON, TWO_GROUPS, [0, 0, 1, 0, 1e6, 1e6, 1e6, 1e6], link="identity")
    assert_allclose([result.coef[0], result.stderr[0]], [0.25, 0.25], rtol=1e-5)


def test_row_with_identically_zero_mean_is_ignored():
    result = ef.glm(POISSON, [0, 1, 2, 3], [0, 1, 3, 8], link="identity", intercept=False)
    assert_allclose([result.coef[0], result.stderr[0], result.robust_stderr[0]], [2, 3**-0.5, 6**-0.5])


def test_active_constraint_with_diverging_coefficient_is_reported():
    result = ef.glm(named.Binomial(10), np.eye(3)[:, 1:], [4, 10, 0], link="log", throw=False)
    assert result.status == Status.BOUNDARY
    assert_allclose(result.predict(), [0.4, 1, 0], atol=1e-9)
    assert_allclose(result.stderr, [0.15**0.5, 0.15**0.5, np.nan], rtol=1e-7)
    assert "no standard error: x1." in result.message


def test_constrained_penalized_weighted_fit_matches_slsqp():
    rng = np.random.default_rng(3)
    X, offset, weights = rng.uniform(size=(20, 3)), rng.uniform(-1, 0, 20), rng.integers(1, 4, 20)
    y, design = rng.poisson(8 * X[:, 0] ** 3), np.insert(X, 0, 1, axis=1)

    def compute_loss(params):  # Each slope is the difference of two non-negative numbers.
        coef = to_coef(params)
        mean = np.maximum(design @ coef + offset, 1e-300)
        loss = weights @ (mean - y * np.log(mean)) / weights.sum()
        return loss + 0.1 * (0.8 * params[1:].sum() + 0.1 * np.sum(coef[1:] ** 2))

    to_coef = lambda params: np.append(params[0], params[1:4] - params[4:])
    expected = optimize.minimize(
        compute_loss,
        np.append(3, np.zeros(6)),
        method="SLSQP",
        bounds=[(None, None)] + [(0, None)] * 6,
        constraints={"type": "ineq", "fun": lambda params: design @ to_coef(params) + offset},
        tol=1e-14,
    )
    options = {"offset": offset, "freq_weights": weights, "penalty": ef.ElasticNet(0.1, 0.8)}
    result = ef.glm(POISSON, X, y, link="identity", throw=False, **options)
    assert result.status == Status.BOUNDARY
    assert_allclose(result.coef, to_coef(expected.x), atol=1e-5)
    assert np.array_equal(result.coef == 0, np.abs(to_coef(expected.x)) < 1e-8)
    assert np.any(result.coef == 0)


@pytest.mark.slow
def test_derivatives_of_a_constrained_fit_follow_the_constraint():
    x, y = np.arange(4.0), np.array([0.0, 1, 3, 8])

    def compute_estimates(x):
        result = ef.glm(POISSON, x, y, link="identity")
        return jnp.append(result.coef, result.stderr[1])

    def solve_exactly(x):
        slope = y.sum() / jnp.sum(x - x[0])
        return jnp.array([-slope * x[0], slope, slope / y.sum() ** 0.5])

    assert_allclose(
        jax.jit(jax.jacrev(compute_estimates))(x + 1), jax.jacrev(solve_exactly)(x + 1), atol=1e-8
    )


def test_search_finds_highest_local_maximum():
    X = np.transpose(
        [
            [0.432, -1.129, 1.468, -1.443, 2.503, 1.854, 1.154, -0.397, -1.405, -1.296],
            [0.899, -1.602, 1.609, 0.443, 1.154, 0.473, 3.136, -0.067, 0.501, 0.311],
        ]
    )
    y = [0.3142, 19.7984, 0.0158, 3.0335, 0.0408, 0.0116, 0.2486, 1.9899, 4.7178, 8.7648]
    weights = [3, 2, 3, 1, 3, 3, 1, 3, 2, 3]
    result = ef.glm(named.InverseGaussian(), X, y, link="log", freq_weights=weights)
    assert_allclose([result.deviance, *result.coef], [206.0475, 10.4036, -11.2127, 12.5326], atol=1e-4)


def test_a_tiny_gamma_response_does_not_make_the_hessian_look_singular():
    y = np.array([1e-14, 1, 2, 3, 2, 4, 5, 9])
    result = ef.glm(named.Gamma(), TWO_GROUPS, y, link="identity")
    assert_allclose(result.coef, [1.5, 3.5])
    assert_allclose(result.stderr[0], 1.5 * np.sqrt(result.dispersion / 4))


def test_wald_accepts_estimable_contrasts_of_diverging_coefficients():
    groups = np.eye(3)[:, 1:]
    result = ef.glm(POISSON, np.repeat(groups, 3, axis=0), [0, 0, 0, 2, 3, 1, 5, 4, 6], throw=False)
    assert_allclose(result.wald([0, -1, 1]).statistic, np.log(15 / 6) ** 2 / (1 / 6 + 1 / 15))
    assert_allclose(result.wald([[1, 1, 0], [1, 0, 1]]).statistic, 6 * np.log(2) ** 2 + 15 * np.log(5) ** 2)
    assert np.isnan([result.wald([0, 1, 0]).statistic, result.wald([[0, -1, 1], [1, 0, 0]]).statistic]).all()
    half_widths = stats.norm.ppf(0.975) / np.sqrt([[np.nan], [6], [15]])
    assert_allclose(result.predict_interval(groups), [[0], [2], [5]] * np.exp(half_widths * [-1, 1]))
    assert_allclose(result.wald([0, -1, 1], robust=True).statistic, np.log(2.5) ** 2 / (2 / 36 + 2 / 225))


def test_wald_accepts_estimable_contrasts_of_aliased_coefficients():
    result = ef.glm(POISSON, np.eye(2)[TWO_GROUPS], [1, 2, 3, 0, 4, 5, 2, 4], throw=False)
    assert result.status == Status.REDUNDANT
    assert_allclose(result.wald([0, -1, 1]).statistic, np.log(15 / 6) ** 2 / (1 / 6 + 1 / 15))
    assert_allclose(result.wald([1, 0, 1]).statistic, 15 * np.log(15 / 4) ** 2)
    assert np.isnan(result.wald([0, 0, 1]).statistic)
    assert np.isnan(result.predict_interval([[0, 1], [1, 1]])[:, 0]).tolist() == [False, True]


def test_no_residual_degrees_of_freedom_are_reported():
    x, y, weights = np.arange(5), [1.0, 3, 2, 5, 4], np.full(5, 0.2)
    with pytest.warns(ef.FitWarning, match="no residual degrees of freedom.*var_weights"):
        result = ef.glm(named.Normal(), x, y, freq_weights=weights)
    assert_allclose(result.coef, [1.4, 0.8])
    assert ef.glm(named.Normal(), x, y, freq_weights=5 * weights).ok
    assert ef.glm(named.Normal(), x, y, freq_weights=weights, dispersion=2.0).ok
    with pytest.warns(ef.FitWarning, match="no residual degrees of freedom"):
        ef.glm(POISSON, x, y, freq_weights=weights, dispersion="estimate")


def test_predictions_do_not_pair_labeled_rows_by_position():
    frame, y = pd.DataFrame({"group": TWO_GROUPS}), [1, 2, 3, 0, 4, 5, 2, 4]
    offset = pd.Series(np.linspace(0, 1, 8))
    result = ef.glm(POISSON, frame, y, offset=offset)
    assert_allclose(result.predict(frame, offset=offset), result.predict())
    for method in result.predict, result.predict_interval, result.distribution:
        with pytest.raises(ValueError, match="X and offset have different indexes"):
            method(frame, offset=offset[::-1])
    with pytest.raises(ValueError, match="X and var_weights have different indexes"):
        result.distribution(frame, offset=0, var_weights=offset[::-1])
    with pytest.raises(ValueError, match="offset has a pandas index"):
        result.predict(offset=offset[::-1])
