"""Small regressions share their compiled programs, and padding changes no result."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special

import expfam_jax as ef
from expfam_jax import named
from expfam_jax.execution import program_cache
from expfam_jax.regression import stages

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (60, 5))
COUNTS = RNG.poisson(np.exp(0.5 + 0.6 * X[:, 0]))


def read_table(result):
    """Return the printed coefficient, standard error, statistic and p-value of each param."""
    return np.array(
        [line.split()[-4:] for line in str(result).splitlines()[2 : 2 + len(result.names)]], float
    )


def test_other_row_and_column_counts_compile_nothing(monkeypatch):
    str(ef.glm(named.Poisson(), X[:, :3], COUNTS))
    monkeypatch.setattr(program_cache, "_add_entry", lambda key, *_: pytest.fail(f"{key[0]} was compiled."))
    for row_count, column_count in (60, 4), (50, 1):
        design, y = X[:row_count, :column_count], COUNTS[:row_count]
        expected = sm.GLM(y, sm.add_constant(design), sm.families.Poisson()).fit(tol=1e-13)
        columns = [expected.params, expected.bse, expected.tvalues, expected.pvalues]
        assert_allclose(read_table(ef.glm(named.Poisson(), design, y)), np.transpose(columns), rtol=1e-5)


def test_table_with_estimated_dispersion_matches_least_squares():
    result, expected = ef.glm(named.Normal(), X, COUNTS), sm.OLS(COUNTS, sm.add_constant(X)).fit()
    columns = [expected.params, expected.bse, expected.tvalues, expected.pvalues]
    assert_allclose(read_table(result), np.transpose(columns), rtol=1e-5)
    assert f"n = 60, deviance = {expected.ssr:.8g}, dispersion = {expected.scale:.6g}" in str(result)
    assert f"log likelihood = {expected.llf:.8g}, AIC = {expected.aic + 2:.8g}" in str(result)


@pytest.mark.slow
def test_integrated_response_needs_no_robust_stage(monkeypatch):
    monkeypatch.setattr(stages, "_ROBUST_STAGE", None)
    y, weights = COUNTS + 1.0, np.arange(60) % 3
    design = np.where(weights[:, None] == 0, np.nan, X[:, :2])
    result = ef.glm(ef.truncate(named.Poisson(), ef.Integers(1)), design, y, freq_weights=weights)
    y = np.repeat(y, weights)
    model = sm.TruncatedLFPoisson(y, sm.add_constant(np.repeat(design, weights, axis=0)))
    expected = model.fit(method="newton", disp=False)
    assert_allclose([result.coef[:, 0], result.stderr[:, 0]], [expected.params, expected.bse], rtol=1e-5)

    def compute_min_loss(count):
        compute_loss = lambda eta: np.log(np.expm1(np.exp(eta))) - eta * count + special.gammaln(count + 1)
        return 0 if count == 1 else optimize.minimize_scalar(compute_loss, bounds=(-3, 3)).fun

    deviance = -2 * (expected.llf + sum(map(compute_min_loss, y)))
    assert_allclose([result.loglik, result.deviance], [expected.llf, deviance])
    assert_allclose(np.nansum(weights * result.residuals() ** 2), deviance)
