"""The expected output of each page, from NumPy, SciPy, statsmodels and closed forms.

A check takes only the input data from the page. Where those are JAX draws, which differ between versions of
JAX, the expected values are computed from the draws that the page made.
"""

import itertools

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats
from sklearn.linear_model import PoissonRegressor
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV

from pages import parse_numbers

FACES = np.arange(1.0, 7.0)
DIE_STATISTICS = FACES[:, None] ** [1, 2]
POISSON = sm.families.Poisson()


def solve_moments(statistics, moments):
    """Return eta, the probabilities and the Fisher matrix for one row of `statistics` per point."""

    def compute_cumulants(eta):
        probabilities = special.softmax(statistics @ eta)
        return (
            probabilities,
            probabilities @ statistics,
            np.atleast_2d(np.cov(statistics.T, aweights=probabilities, ddof=0)),
        )

    eta = optimize.least_squares(
        lambda eta: compute_cumulants(eta)[1] - moments,
        np.zeros(len(moments)),
        lambda eta: compute_cumulants(eta)[2],
        **dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15),
    ).x
    probabilities, _, fisher = compute_cumulants(eta)
    return eta, probabilities, fisher


def compute_stderr(fisher, n):
    return np.sqrt(np.diag(np.linalg.inv(n * fisher)))


def fit_gamma(x):
    """Return the shape and the rate, their standard errors, and the log likelihood."""
    shape, _, scale = stats.gamma.fit(x, floc=0)
    fisher = np.array([[special.polygamma(1, shape), -scale], [-scale, shape * scale**2]])
    loglik = stats.gamma(shape, scale=scale).logpdf(x).sum()
    return np.array([shape, 1 / scale]), compute_stderr(fisher, len(x)), loglik


def check_gamma_table(page, x):
    params, stderr, loglik = fit_gamma(x)
    page.assert_prints(np.column_stack([params, stderr]), len(x), loglik)


def check_quartic_table(page, x):
    """Fit on a grid in standardized units. Return the log density and the log likelihood."""
    grid, spacing = np.linspace(-6, 6, 2001, retstep=True)
    powers, mean, std = np.arange(1, 5), x.mean(), x.std()
    statistics = grid[:, None] ** powers
    theta, _, fisher = solve_moments(statistics, np.mean(((x - mean) / std)[:, None] ** powers, axis=0))
    log_partition = special.logsumexp(statistics @ theta) + np.log(spacing * std)
    log_density = lambda x: ((np.asarray(x) - mean) / std)[..., None] ** powers @ theta - log_partition
    to_original = (
        special.comb(powers, powers[:, None]) * (-mean) ** (1.0 * powers - powers[:, None]) / std**powers
    )
    stderr = np.sqrt(np.diag(to_original @ np.linalg.inv(len(x) * fisher) @ to_original.T))
    page.assert_prints(np.column_stack([to_original @ theta, stderr]), len(x), log_density(x).sum())
    return log_density, log_density(x).sum()


def check_glm_table(page, expected):
    columns = [expected.params, expected.bse, expected.tvalues, expected.pvalues]
    page.assert_prints(
        np.column_stack(columns), expected.deviance, expected.llf, expected.aic, tolerance=1e-6
    )


def check_comparison(page, models):
    """`models` holds a (parameter count, log likelihood) pair for each model."""
    rows = sorted(
        ((count, loglik, 2 * count - 2 * loglik) for count, loglik in models), key=lambda row: row[2]
    )
    page.assert_prints(rows)


def compute_normal_loglik(x):
    return stats.norm(x.mean(), x.std()).logpdf(x).sum()


def get_printed_numbers(page, fragment):
    return np.array([value for value, _ in parse_numbers(page.get_statement(fragment).output)])


def assert_lasso_optimal(params, score, thresholds):
    """Assert the Karush-Kuhn-Tucker conditions, where `score` is the gradient of the mean log likelihood."""
    active = np.not_equal(params, 0)
    assert_allclose(score[active], (thresholds * np.sign(params))[active], atol=1e-6)
    assert np.all(np.abs(score[~active]) <= thresholds[~active])


def select_lasso_strength(X, counts):
    """Return the strength with the lowest BIC on a Poisson lasso path of 20 points."""

    def compute_bic(strength):
        params = sm.GLM(counts, X, POISSON).fit_regularized(alpha=strength * np.array([0, 1, 1, 1])).params
        return (
            np.count_nonzero(params) * np.log(len(X))
            - 2 * stats.poisson(np.exp(X @ params)).logpmf(counts).sum()
        )

    max_strength = np.max(np.abs(X.T @ (counts - counts.mean()))) / len(X)
    return min(max_strength * np.geomspace(1, 1e-3, 20), key=compute_bic)


def check_readme(page):
    check_quartic_table(page, page.variables["many"][0])
    page.assert_prints_text("10,000 fits: 10,000 OK.")
    table = pd.DataFrame(page.variables["table"])
    check_glm_table(page, smf.glm("visits ~ town", table, family=POISSON).fit(tol=1e-12))


def check_tutorial(page):
    x, season = page.variables["waiting"], page.variables["season"]
    log_density, loglik = check_quartic_table(page, x)
    upper_tail = integrate.quad(lambda x: np.exp(log_density(x)), 90, 150)[0]
    page.assert_prints(np.exp(log_density(70)), upper_tail)
    draws = get_printed_numbers(page, ".sample(")
    assert len(draws) == 5
    assert np.all(log_density(draws) > -15)
    check_comparison(page, [(4, loglik), (2, compute_normal_loglik(x)), (2, fit_gamma(x)[2])])
    page.assert_prints_text("1,000 fits: 1,000 OK.")
    page.assert_prints([(x[season == name].mean(), x[season == name].std()) for name in ("summer", "winter")])


def check_bayes(page):
    statistics = (FACES[:, None] - 3.5) ** [1, 2, 3]
    moments = statistics[[0, 1, 2, 2, 3, 3, 3, 5]].mean(axis=0)
    eta = get_printed_numbers(page, "ef.ElasticNet(0.2")
    assert_lasso_optimal(eta, moments - special.softmax(statistics @ eta) @ statistics, np.full(3, 0.2))
    posterior = stats.gamma(2 + 7, scale=1 / (1 + 4))
    log_evidence = special.gammaln(9) - 9 * np.log(5) - special.gammaln(np.array([0, 2, 1, 4]) + 1).sum()
    page.assert_prints(posterior.ppf([0.025, 0.975]), log_evidence)
    page.assert_prints((5 / 6) ** 9)


def check_contributing(page):
    inversions = np.array([[0.0], [1], [1], [2], [2], [3]])
    eta, _, fisher = solve_moments(inversions, [0.75])
    page.assert_prints(eta, compute_stderr(fisher, 4), 4 * (0.75 * eta - special.logsumexp(inversions @ eta)))
    page.assert_prints(solve_moments(inversions, [1.0])[0])
    page.assert_prints(-1.5 / np.mean(np.square([0.5, 1.0, 1.5, 3.0])))
    page.assert_prints(np.log(np.pi), tolerance=1e-6)
    logits = special.logit([0.2, 0.5, 0.6, 0.9])
    page.assert_prints(logits.mean(), logits.std() / 2, logits.std(), logits.std() / np.sqrt(8))


def check_custom_models(page):
    rolls = np.asarray(page.variables["rolls"])
    solve_centered = lambda c: solve_moments((FACES[:, None] - c) ** 2, [np.mean((rolls - c) ** 2)])[0]
    page.assert_prints(solve_centered(3), solve_centered(5))
    statistics = rolls[:, None] ** [1, 2]
    eta, probabilities, fisher = solve_moments(DIE_STATISTICS, statistics.mean(axis=0))
    cov, variance = np.linalg.inv(8 * fisher), -0.5 / eta[1]
    jacobian = np.array([[variance, 2 * eta[0] * variance**2], [0, variance**1.5]])
    stderr = np.sqrt(np.diag(jacobian @ cov @ jacobian.T))
    page.assert_prints(eta[0] * variance, np.sqrt(variance), stderr)
    gradient = probabilities[5] * (DIE_STATISTICS[5] - statistics.mean(axis=0))
    page.assert_prints(probabilities[5], np.sqrt(gradient @ cov @ gradient))
    influence = (statistics - statistics.mean(axis=0)) @ cov[0]
    assert_allclose(page.get_statement("jax.grad(lambda weights").value, influence, rtol=1e-7)


def check_families(page):
    assert_allclose(page.get_statement("gamma.log_partition(").value, np.log(2), rtol=1e-8)
    shapes, rates = np.array([3.0, 1.5]), np.array([1.0, 3.0])
    moments = np.column_stack([special.digamma(shapes) - np.log(rates), shapes / rates])
    assert_allclose(page.get_statement("gamma.moments(").value, moments, rtol=1e-7)
    k = np.arange(21)
    inflated, geometric = special.softmax(-0.3 * k + (k == 0)), special.softmax(-0.3 * k)
    assert page.get_statement("counts.quantile(0.9)").value == np.searchsorted(np.cumsum(inflated), 0.9)
    assert_allclose(page.get_statement("ef.kl(counts").value, stats.entropy(inflated, geometric))
    empirical = np.bincount([0, 0, 1, 4, 2], minlength=21)
    assert_allclose(page.get_statement("ef.kl([").value, stats.entropy(empirical, inflated))


def check_fitting(page):
    weights = np.array([8, 10, 15, 20, 30, 17])
    eta, probabilities, fisher = solve_moments(DIE_STATISTICS, weights @ DIE_STATISTICS / 100)
    page.assert_prints(
        np.column_stack([eta, compute_stderr(fisher, 100)]), 100, weights @ np.log(probabilities)
    )
    page.assert_prints(solve_moments(DIE_STATISTICS, [4.5, 22.0])[1])
    fisher = solve_moments(DIE_STATISTICS, np.mean(page.variables["rolls"][3][:, None] ** [1, 2], axis=0))[2]
    page.assert_prints(compute_stderr(fisher, 50))
    page.assert_prints_text("1,000 fits: 1,000 OK.")
    steps, decrement = get_printed_numbers(page, "history.decrement")
    assert steps > 10
    assert decrement < 1e-5


def check_formulas(page):
    claims = page.variables["claims"]
    expected = smf.glm("count ~ age * town", claims, family=POISSON, offset=np.log(claims.years)).fit(
        tol=1e-12
    )
    for row in zip(expected.params, expected.bse, expected.tvalues, expected.pvalues, strict=True):
        page.assert_prints(row, expected.deviance, expected.llf, tolerance=1e-6)
    page.assert_prints(expected.predict(pd.DataFrame({"age": [30], "town": ["Bath"]}), offset=0))
    page.assert_prints(claims.groupby("town")["count"].mean())


def check_large(page):
    compute_statistics = lambda x: np.column_stack(
        [x, (x[:, :, None] * x[:, None])[:, *np.triu_indices(8, 1)]]
    )
    states = np.array(list(itertools.product([-1.0, 1.0], repeat=8)))
    moments = compute_statistics(np.asarray(page.variables["spins"])).mean(axis=0)
    eta, _, fisher = solve_moments(compute_statistics(states), moments)
    assert_allclose(page.variables["exact"].eta, eta, atol=1e-7)
    couplings, mc_stderr, r_hat = np.split(get_printed_numbers(page, "sampled.r_hat"), [64, 100])
    errors = couplings.reshape(8, 8)[np.triu_indices(8, 1)] - eta[8:]
    assert np.all(np.abs(errors) < 5 * mc_stderr[8:])
    assert np.all(mc_stderr < compute_stderr(fisher, 1000) / 2)
    column = page.variables["points"][:, 0]
    stderr = np.std((column - column.mean()) ** 2, ddof=1) / (2 * column.var() ** 2 * 1000**0.5)
    assert_allclose(get_printed_numbers(page, "matched.params_stderr"), [-0.5 / column.var(), stderr], 1e-6)
    assert_allclose(r_hat, np.ones(36), atol=0.1)
    page.assert_prints([1 / 6, 1 / 6, 1 / 6, 1 / 2], 3)


def check_models(page):
    x = page.variables["x"][:, None]
    expected = GaussianMixture(2, tol=1e-14, reg_covar=0, max_iter=10_000, means_init=[[55], [80]]).fit(x)
    params = expected.weights_, expected.means_, np.sqrt(expected.covariances_)
    page.assert_prints(*params, 200, 200 * expected.score(x), tolerance=1e-5)
    page.assert_prints_text("['short' 'long']")


def check_named(page):
    x = np.asarray(page.variables["x"])
    check_gamma_table(page, x)
    (shape, rate), stderr, _ = fit_gamma(x)
    page.assert_prints(shape, stderr[0], stats.gamma(shape, scale=1 / rate).ppf(0.99))
    page.assert_prints(np.array([1, 2]) + np.array([[-1], [0], [1]]) / 3)
    page.assert_prints(optimize.brentq(lambda rate: rate / -np.expm1(-rate) - 2.4, 1, 3))
    assert_allclose(get_printed_numbers(page, '"shape_1"'), [shape], rtol=1e-8)


def check_notebooks(page):
    check_gamma_table(page, page.variables["x"])
    regressor = PoissonRegressor(solver="newton-cholesky", tol=1e-12)
    search = GridSearchCV(regressor, {"alpha": [0.01, 1.0]}).fit(
        page.variables["X"], page.variables["counts"]
    )
    page.assert_prints(search.best_params_["alpha"], search.best_estimator_.coef_, tolerance=1e-6)


def check_regression(page):
    X, counts, y = sm.add_constant(page.variables["X"]), page.variables["counts"], page.variables["y"]
    expected = sm.GLM(counts, X, POISSON).fit(tol=1e-12)
    check_glm_table(page, expected)
    page.assert_prints(expected.get_prediction(X[:2]).conf_int(), expected.pvalues[3], tolerance=1e-6)

    def compute_score(coefficients):
        linear, precision = coefficients.reshape(2, 4) @ X.T
        mean = linear / precision
        return np.ravel([y - mean, y**2 - mean**2 - 1 / precision] @ X)

    coefficients = optimize.root(compute_score, [0, 1, 0, 0, 1, 0, -0.5, 0], tol=1e-12).x
    page.assert_prints((X[:2] @ coefficients[4:]) ** -0.5)
    strength, *coefficients = get_printed_numbers(page, "best.strength")
    gradient = X.T @ (counts - np.exp(X @ coefficients)) / len(X)
    assert_lasso_optimal(coefficients, gradient, strength * np.array([0, 1, 1, 1]))
    assert_allclose(strength, select_lasso_strength(X, counts), rtol=1e-6)
    assert get_printed_numbers(page, "adjust_pvalues").tolist() == [0]  # no response depends on X


def check_scaling(page):
    check_gamma_table(page, np.concatenate(list(page.variables["chunks"]())))
    rng = np.random.default_rng(0)
    labels = rng.choice(["common", "rare"], 1000, p=[0.98, 0.02])
    page.assert_prints(fit_gamma(rng.gamma(3, 2, 1000)[labels == "rare"])[0])
    page.assert_prints_text("['common' 'rare']")
    page.assert_prints(fit_gamma(page.variables["many"].ravel())[0])


def check_selection(page):
    x = page.variables["x"]
    params, stderr, loglik = fit_gamma(x)
    check_comparison(page, [(2, loglik), (2, compute_normal_loglik(x))])
    # The folds and the resamples are random. For two parameters, the expected gap is about 2 / n.
    _, training, held_out, *_ = get_printed_numbers(page, "ef.cross_validate(")
    assert loglik / 200 - 0.05 < held_out < loglik / 200 < training < loglik / 200 + 0.01
    table = get_printed_numbers(page, "ef.bootstrap(")[5:13].reshape(2, 4)
    assert_allclose(table[:, 0], params, rtol=1e-5)
    assert_allclose(table[:, 1], stderr, rtol=0.25)
    assert_allclose(table[:, 2:], params[:, None] + np.outer(stderr, [-1.96, 1.96]), rtol=0.1)


def check_statuses(page):
    page.assert_prints_text("INVALID_DATA: Row 2 is outside the support")


CHECKS = {
    "README.md": check_readme,
    "bayes.md": check_bayes,
    "contributing.md": check_contributing,
    "custom-models.md": check_custom_models,
    "families.md": check_families,
    "fitting.md": check_fitting,
    "formulas.md": check_formulas,
    "large.md": check_large,
    "models.md": check_models,
    "named.md": check_named,
    "notebooks.md": check_notebooks,
    "regression.md": check_regression,
    "scaling.md": check_scaling,
    "selection.md": check_selection,
    "statuses.md": check_statuses,
    "tutorial.md": check_tutorial,
}
