"""R's answers on real data."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax import Status, named

from reference import load

pytestmark = pytest.mark.slow

CASES = load("glm")
FAMILIES = {
    "gaussian": named.Normal(),
    "binomial": named.Binomial(),
    "poisson": named.Poisson(),
    "gamma": named.Gamma(),
    "inverse_gaussian": named.InverseGaussian(),
    "negative_binomial": named.NegativeBinomial(),
    "multinomial": named.Categorical(3),
}


def parametrize_cases(*kinds):
    cases = [case for case in CASES if case["expected"].get("diagnosis", case["kind"]) in kinds]
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])


@pytest.fixture(autouse=True)
def _clear_caches():
    yield
    jax.clear_caches()


def fit_case(case):
    options = {name: case[name] for name in ("link", "trials", "offset") if name in case}
    if "weights" in case:
        options["var_weights" if case["weights_kind"] == "prior" else "freq_weights"] = case["weights"]
    if "penalty" in case:
        options["penalty"] = ef.ElasticNet(case["penalty"]["lambda"], case["penalty"]["alpha"])
    if case["family"].startswith("quasi"):
        options["dispersion"] = "estimate"
    return ef.glm(
        FAMILIES[case["family"].removeprefix("quasi")], case["X"], case["y"], throw=False, **options
    )


def assert_matches(actual, expected, rtol=1e-8):
    assert_allclose(actual, np.array(expected, float).T, rtol=rtol, atol=1e-10)


@parametrize_cases("glm", "negbin", "multinomial", "aliased")
def test_fit_matches_r(case):
    result, expected = fit_case(case), dict(case["expected"])
    assert result.status == (Status.REDUNDANT if "aliased" in expected else Status.OK)
    if case["name"] == "birthwt_gamma_prior_weights":  # R's logLik is not a likelihood here.
        expected.update(loglik=expected["loglik_ml"], aic=12 - 2 * expected["loglik_ml"])
    for name in "coef", "stderr", "deviance", "null_deviance", "dispersion", "loglik", "aic", "df_residual":
        if name in expected:
            assert_matches(getattr(result, name), expected[name])
    assert_matches(result.robust_stderr, expected["stderr_hc0"], 1e-6 if "certified" in expected else 1e-8)
    if "theta" in expected:
        assert_matches([result.size, result.size_stderr], [expected["theta"], expected["theta_stderr"]])
    for name, value in expected.get("certified", {}).items():
        assert_matches(getattr(result, name), value, 1e-10)


@parametrize_cases("penalized")
def test_penalized_fit_matches_glmnet(case):
    result, expected = fit_case(case), case["expected"]
    assert result.ok
    assert_matches(result.coef, expected["coef"])
    assert_matches(result.deviance, expected["deviance"])
    assert np.flatnonzero(result.coef == 0).tolist() == expected["zero"]


@parametrize_cases("complete_separation", "quasi_separation")
def test_separation_gives_limiting_deviance_and_coefficients(case):
    result, expected = fit_case(case), case["expected"]
    assert result.status == Status.BOUNDARY
    assert_matches(result.deviance, expected["limit_deviance"])
    limits = np.array(expected.get("limit_coef", [None] * len(result.coef)), float)
    assert_matches(result.coef[np.isfinite(limits)], limits[np.isfinite(limits)])
    assert np.array_equal(np.isnan(result.stderr), np.isnan(limits))
    assert f"grow: {', '.join(np.array(result.names)[np.isnan(limits)])}." in result.message
