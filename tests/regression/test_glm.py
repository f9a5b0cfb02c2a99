"""The classical models beyond the reference cases, against statsmodels and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import expfam_jax as ef
from expfam_jax import Status, named

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
Z = 0.5 + X @ [0.4, -0.3, 0.0]
COUNTS, SIZES = RNG.poisson(np.exp(Z)), RNG.gamma(5, np.exp(Z) / 5)
POISSON = named.Poisson()


def fit_statsmodels(family, y, X=X, **options):
    return sm.GLM(y, sm.add_constant(X), family, **options).fit(tol=1e-13)


def test_poisson_inference_matches_statsmodels():
    result, expected = ef.glm(POISSON, X, COUNTS), fit_statsmodels(sm.families.Poisson(), COUNTS)
    pairs = [
        (result.cov, expected.cov_params()),
        (result.pvalues, expected.pvalues),
        (result.confint(0.9), expected.conf_int(0.1)),
        (result.bic, expected.bic_llf),
        (result.residuals(), expected.resid_deviance),
        (result.residuals("pearson"), expected.resid_pearson),
        (result.predict(X[:4] + 1), expected.predict(sm.add_constant(X + 1)[:4])),
        (result.predict_interval(), expected.get_prediction().conf_int()),
        (result.distribution().log_prob(COUNTS).sum(), expected.llf),
    ]
    for actual, reference in pairs:
        assert_allclose(actual, reference, rtol=1e-6)
    contrasts = [[0, 1, 1, 0], [0, 0, 0, 1]]
    test = expected.wald_test((contrasts, [0.1, 0]), scalar=True)
    assert_allclose(result.wald(contrasts, [0.1, 0]), [test.statistic, 2, test.pvalue], rtol=1e-6)
    deviance_change = expected.null_deviance - expected.deviance
    assert_allclose(
        ef.likelihood_ratio(result.null, result), [deviance_change, 3, stats.chi2.sf(deviance_change, 3)]
    )
    with pytest.raises(ValueError, match="nested"):
        ef.likelihood_ratio(result, result.null)


def test_least_squares_has_t_and_f_tests():
    result, expected = ef.glm(named.Normal(), X, SIZES), sm.OLS(SIZES, sm.add_constant(X)).fit()
    assert_allclose(result.pvalues, expected.pvalues)
    assert_allclose(result.confint(), expected.conf_int())
    assert_allclose(result.robust_cov, expected.cov_HC0)
    for test in ef.likelihood_ratio(result.null, result), result.wald(np.eye(4)[1:]):
        assert_allclose([test.statistic / test.df, test.pvalue], [expected.fvalue, expected.f_pvalue])
    tiny = ef.glm(named.Normal(), X * [1e-9, 1, 1e9] + [0, 1e6, 0], 1e-12 * SIZES)
    assert_allclose(tiny.pvalues[1:], expected.pvalues[1:], rtol=1e-7)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The Sqrt link")
def test_no_intercept_sqrt_link_and_custom_link_match_statsmodels():
    expected = sm.GLM(COUNTS, X, sm.families.Poisson()).fit()
    result = ef.glm(POISSON, X, COUNTS, intercept=False)
    assert_allclose([result.coef, result.stderr], [expected.params, expected.bse], rtol=1e-6)
    assert_allclose(result.null_deviance, 2 * special.kl_div(COUNTS, 1).sum())
    expected = fit_statsmodels(sm.families.Poisson(sm.families.links.Sqrt()), COUNTS + 1)
    for link in "sqrt", ef.Link(jnp.sqrt, jnp.square):
        result = ef.glm(POISSON, X, COUNTS + 1, link=link)
        assert_allclose([result.coef, result.stderr], [expected.params, expected.bse], rtol=1e-6)


def test_converges_where_undamped_irls_diverges():
    x, y, counts = [0, 0, 0.001, 100, -1, -1], [0, 1, 0, 0, 0, 1], [50, 1, 50, 1, 5, 10]
    assert_allclose(
        ef.glm(named.Bernoulli(), x, y, freq_weights=counts).coef, [-4.603050221, -5.296345454], rtol=1e-9
    )


@pytest.mark.slow
def test_dependent_columns_are_named():
    days = np.eye(7)[np.arange(60) % 7]
    frame = pd.DataFrame(
        np.c_[days, days[:, 5:].sum(axis=1), X[:, 0]], columns=[*"ABCDEFG", "weekend", "other"]
    )
    with pytest.warns(ef.FitWarning, match="intercept, A, B, C, D, E, F, G, weekend\\. .*NaN: G, weekend"):
        result = ef.glm(POISSON, frame, COUNTS)
    assert_allclose(
        result.predict(frame), fit_statsmodels(sm.families.Poisson(), COUNTS, np.c_[days[:, :6], X[:, 0]]).mu
    )
    with pytest.raises(ValueError, match="The fit had the columns"):
        result.predict(frame[frame.columns[::-1]])


def test_likelihood_ratio_is_valid_for_an_all_zero_group():
    counts, group = [1901, 1346, 553, 202, 64, 20, 7, 3, 6], [0] * 8 + [1]
    full = ef.glm(POISSON, group, [*range(8), 0], freq_weights=counts, throw=False)
    assert full.status == Status.BOUNDARY
    assert_allclose(ef.likelihood_ratio(full.null, full), [10.179, 1, 0.00142], rtol=2e-3)


def test_underdispersed_counts_give_the_poisson_limit():
    y = RNG.binomial(8, special.expit(Z))
    with pytest.warns(ef.FitWarning, match="BOUNDARY.*Poisson"):
        result = ef.glm(named.NegativeBinomial(), X, y)
    assert result.size == np.inf
    assert_allclose([result.coef, result.stderr], [(poisson := ef.glm(POISSON, X, y)).coef, poisson.stderr])
    assert_allclose(result.loglik, poisson.loglik)


def test_batch_reports_the_status_of_each_element():
    y = 1.0 * (RNG.random((20, 60)) < special.expit(Z))
    y[1, 7], y[2], y[3, 9], y[4] = np.nan, X[:, 0] > 0, 2, 0
    with pytest.warns(ef.FitWarning, match="16 OK, 2 BOUNDARY, 2 INVALID_DATA"):
        results = ef.glm(named.Bernoulli(), X, y)
    assert "row 7, y is NaN" in results[1].message
    assert "row 9, y is outside" in results[3].message
    expected = fit_statsmodels(sm.families.Binomial(), y[11])
    assert_allclose([results.coef[11], results[11].stderr], [expected.params, expected.bse], rtol=1e-6)
    assert_allclose(results.deviance[np.array([1, 2, 4, 11])], [np.nan, 0, 0, expected.deviance], atol=1e-10)
    assert "median" in str(results)


def test_batch_of_designs_weights_and_sizes_matches_statsmodels():
    designs, weights = np.stack([X, X[::-1]]), np.ones((2, 60))
    designs[1, 50:], weights[1, 50:] = np.nan, 0
    results = ef.glm(named.NegativeBinomial([2.0, 5.0]), designs, COUNTS, freq_weights=weights)
    expected = fit_statsmodels(sm.families.NegativeBinomial(alpha=0.2), COUNTS[:50], X[::-1][:50])
    assert_allclose([results.coef[1], results.stderr[1]], [expected.params, expected.bse], rtol=1e-6)
    assert_allclose(results.loglik[1], expected.llf)
    assert results.distribution(X).batch_shape == (2, 60)


@pytest.mark.slow
def test_derivatives_in_the_data_match_finite_differences():
    def compute_estimates(shift):
        design, y = X + shift[0] * X[::-1], SIZES + shift[1] * X[:, 0] ** 2
        result = ef.glm(named.Gamma(), design, y, link="log", var_weights=1 + shift[2] * COUNTS)
        return jnp.concatenate([result.coef, result.stderr, result.deviance[None]])

    point, steps = np.full(3, 0.1), 1e-5 * np.eye(3)
    differences = np.transpose(
        [(compute_estimates(point + step) - compute_estimates(point - step)) / 2e-5 for step in steps]
    )
    assert_allclose(jax.jit(jax.jacrev(compute_estimates))(point), differences, rtol=1e-5, atol=1e-9)


def test_path_starts_at_the_null_model_and_matches_single_fits():
    path = ef.glm_path(POISSON, X, COUNTS, strengths=8)
    assert path.rank.tolist()[::7] == [1, 4]
    assert_allclose(path.strength[0], np.abs(X.T @ (COUNTS - COUNTS.mean())).max() / 60)
    assert_allclose(path.coef[3], ef.glm(POISSON, X, COUNTS, penalty=ef.ElasticNet(path.strength[3], 1)).coef)
    assert path.aic.shape == (8,)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["regular", "rare", "separated", "aliased"])
def test_subsampled_fit_matches_statsmodels(kind):
    rng, n = np.random.default_rng(1), 100_003
    design = rng.normal(size=(n, 4)) + np.array([0, 0, 100, 0])
    if kind != "regular":
        design[:, 3] = 2 * design[:, 0] if kind == "aliased" else np.isin(np.arange(n), [1, 2, 4, 6, n - 1])
    y = rng.poisson(np.exp(0.3 * design[:, 0] + 0.5 * design[:, 3])) * (
        (design[:, 3] == 0) | (kind != "separated")
    )
    result = ef.glm(POISSON, design, y, throw=False)
    assert result.status == {"separated": Status.BOUNDARY, "aliased": Status.REDUNDANT}.get(kind, Status.OK)
    rows = design[:, 3] == 0 if kind == "separated" else ...
    expected = fit_statsmodels(sm.families.Poisson(), y[rows], design[rows][:, : 4 if result.ok else 3])
    assert_allclose(result.coef[: len(expected.params)], expected.params, rtol=1e-7, atol=1e-10)
    assert_allclose(result.stderr[: len(expected.params)], expected.bse, rtol=1e-6)


def test_adjusted_pvalues_match_scipy():
    pvalues = RNG.random((2, 30)) ** 3
    assert_allclose(ef.adjust_pvalues(pvalues), stats.false_discovery_control(pvalues, axis=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": COUNTS[:5]}, "X has 60 rows"),
        ({"y": np.where(np.arange(60) == 4, 0.5, COUNTS)}, "row 4, y is outside.*integers"),
        ({"X": np.where(np.arange(60)[:, None] == 8, None, X)}, "row 8, X or the offset is NaN"),
        ({"freq_weights": -np.ones(60)}, "row 0, a weight"),
        ({"freq_weights": np.zeros(60)}, "not positive"),
        ({"link": "logistic"}, "link must be"),
        ({"trials": 3}, "trials belong to a Binomial"),
        ({"dispersion": "pearson"}, "dispersion must be"),
        ({"X": pd.DataFrame(X), "y": pd.Series(COUNTS)[::-1]}, "X and y have different indexes"),
        ({"X": np.zeros((1, 10_000)), "y": [1]}, "10,001 coefficients"),
    ],
)
def test_invalid_input_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        ef.glm(POISSON, **{"X": X, "y": COUNTS, **options})


def is_separated(design, y, is_binary):
    """Decide by linear programming whether some direction lowers one row's loss and raises no other's."""
    rows = sm.add_constant(design, has_constant="add") * np.where(y > 0, 1, -1)[:, None]
    inequalities, equalities = (rows, rows[:0]) if is_binary else (rows[y == 0], rows[y > 0])
    constraints = {
        "A_ub": -inequalities,
        "b_ub": np.zeros(len(inequalities)),
        "A_eq": equalities,
        "b_eq": np.zeros(len(equalities)),
    }
    return optimize.linprog(-inequalities.sum(axis=0), **constraints, bounds=(-1, 1)).fun < -1e-7


@pytest.mark.slow
@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "log"])
def test_separation_matches_linear_programming(link):
    rng, is_binary = np.random.default_rng(2), link != "log"
    designs = np.concatenate(
        [
            rng.normal(size=(300, 30, 2)),
            rng.permuted(np.tile(np.arange(30) < 4, (300, 1)), axis=1)[..., None],
        ],
        axis=2,
    )
    z = designs[..., 0] * rng.uniform(0, 8 if is_binary else 2, (300, 1))
    y = 1 * (rng.random(z.shape) < special.expit(z)) if is_binary else rng.poisson(np.exp(z - 1.5))
    results = ef.glm(named.Bernoulli() if is_binary else POISSON, designs, y, link=link, throw=False)
    separated = np.array([is_separated(*data_set, is_binary) for data_set in zip(designs, y, strict=True)])
    assert 0.1 < separated.mean() < 0.9
    assert np.array_equal(results.status == Status.BOUNDARY, separated)
    # A finite estimate is called undetermined only if every row of the small group is fitted perfectly.
    is_undetermined = ~separated & ~np.asarray(results.ok)
    assert np.all(results.status[is_undetermined] == Status.REDUNDANT)
    assert np.all(np.abs(results.residuals("response") * designs[..., 2])[is_undetermined] < 1e-9)


@pytest.mark.parametrize(("link", "first_index"), [("cloglog", 765), ("log", 100), ("log", 900)])
def test_separation_is_found_among_skewed_and_tied_columns(link, first_index):
    """These 300 of the data sets include some whose limit lies in a narrow cone of directions."""
    rng, is_binary, count = np.random.default_rng(5), link != "log", 1200
    designs = np.dstack(
        [rng.normal(size=(count, 30, 2)), rng.permuted(np.tile(np.arange(30) < 4, (count, 1)), axis=1)]
    )
    designs[::2, :, 1], designs[::3, :, 0] = (
        np.exp(2 * designs[::2, :, 1]),
        np.round(2 * designs[::3, :, 0]) / 2,
    )
    z = designs[..., 0] * rng.uniform(0, 15 if is_binary else 5, (count, 1))
    z += designs[..., 2] * rng.normal(0, 3, (count, 1))
    z += np.clip(designs[..., 1] * rng.normal(0, 1, (count, 1)), -50, 50 if is_binary else 3)
    y = (
        1 * (rng.random(z.shape) < special.expit(z))
        if is_binary
        else rng.poisson(np.exp(np.minimum(z - 5, 9)))
    )
    designs, y = designs[first_index : first_index + 300], y[first_index : first_index + 300]
    results = ef.glm(named.Bernoulli() if is_binary else POISSON, designs, y, link=link, throw=False)
    separated = [is_separated(*data_set, is_binary) for data_set in zip(designs, y, strict=True)]
    assert np.array_equal(results.status == Status.BOUNDARY, separated)
    assert np.isfinite(results.loglik).all()
