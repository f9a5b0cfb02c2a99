import pathlib

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import expfam_jax as ef

from reference import load

SCHOOLS = pd.read_csv(pathlib.Path(__file__).parents[1] / "data" / "apiclus1.csv")
RAKING = load("published")["api_raking"]
INDICATORS = pd.get_dummies(SCHOOLS[["stype", "sch.wide"]])
PROPORTIONS = {
    f"{margin}_{level}": count / 6194
    for margin, counts in RAKING["inputs"]["margins"].items()
    for level, count in counts.items()
}


@pytest.mark.slow
def test_raking_matches_r_survey_package():
    expected = np.array(RAKING["expected"]["weights"])
    for targets in PROPORTIONS, pd.Series(PROPORTIONS)[::-1], list(PROPORTIONS.values()):
        result = ef.reweight(INDICATORS, targets, SCHOOLS.pw)
        np.testing.assert_allclose(6194 * result.weights, expected, rtol=1e-9)
    assert result.ok
    assert result.ess == pytest.approx(expected.sum() ** 2 / np.sum(expected**2))


@pytest.mark.slow
def test_error_names_infeasible_targets():
    with pytest.raises(ef.FitError, match=r"sch\.wide_No, sch\.wide_Yes are constant or depend"):
        ef.reweight(INDICATORS, PROPORTIONS | {"sch.wide_No": 0.3})
    frame = SCHOOLS[["api00", "enroll"]].assign(high=SCHOOLS.stype == "H", large=SCHOOLS.stype != "E")
    with pytest.raises(ef.FitError, match=r"targets for api00\."):
        ef.reweight(frame, [1000, 500, 0.1, 0.3])
    with pytest.raises(ef.FitError, match=r"targets for high, large\."):
        ef.reweight(frame, [650, 500, 0.3, 0.2])


def test_error_names_invalid_input():
    with pytest.raises(ValueError, match="Row 1 of column 0 is NaN"):
        ef.reweight([1.0, np.nan, 3.0], [2.0])
    with pytest.raises(ValueError, match="Row 1 of column 0 is NaN, missing or infinite"):
        ef.reweight([1.0, np.inf, 3.0], [2.0])
    with pytest.raises(ValueError, match="row 2 has -1"):
        ef.reweight([1.0, 2.0, 3.0], [2.0], [1, 1, -1])
    with pytest.raises(ValueError, match="targets are named"):
        ef.reweight(INDICATORS, {"stype_E": 0.5})


@pytest.mark.slow
def test_ridge_penalty_relaxes_infeasible_targets():
    result = ef.reweight([0.0, 1.0, 2.0], [3.0], penalty=ef.ElasticNet(0.5, 0))
    assert result.weights @ np.arange(3.0) == pytest.approx(3 - 0.5 * result.fit.eta[0])


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [3000, 50_001])
def test_reweight_recovers_known_weights_on_many_rows(row_count):
    rng = np.random.default_rng(0)
    indicators = np.sort(rng.integers(3, size=row_count))[:, None] == np.arange(3)
    features = np.column_stack([rng.normal(50, 9, (row_count, 3)), indicators, np.arange(row_count) < 3])
    base_weights = rng.lognormal(size=row_count) * (np.arange(row_count) % 7 != 6)
    etas = rng.normal(0, 0.04, (2, 7))
    weights = softmax(etas @ features.T, axis=1) * base_weights
    weights /= weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        ef.reweight(features, weights @ features, base_weights).weights, weights, rtol=1e-6
    )
    boundary_weights = weights[0] * (features[:, 6] == 0)
    with pytest.warns(ef.FitWarning, match="BOUNDARY.*column 6"):
        actual = ef.reweight(
            features, boundary_weights @ features / boundary_weights.sum(), base_weights
        ).weights
    np.testing.assert_allclose(actual, boundary_weights / boundary_weights.sum(), atol=1e-9)


def test_large_finite_support_matches_closed_form_covariance():
    rng = np.random.default_rng(1)
    features, eta = rng.normal(size=(40_000, 8)), rng.normal(0, 0.2, 8)
    probabilities = softmax(features @ eta)
    result = ef.maxent(ef.Family(lambda row: row, ef.Finite(features)), probabilities @ features, n=1)
    np.testing.assert_allclose(result.eta, eta, atol=1e-9)
    np.testing.assert_allclose(
        result.cov, np.linalg.inv(np.cov(features.T, aweights=probabilities, ddof=0)), atol=1e-4
    )
    assert result.loglik == pytest.approx(probabilities @ np.log(probabilities), abs=1e-9)
