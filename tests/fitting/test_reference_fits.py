import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax import Status

from reference import family_of, load

pytestmark = pytest.mark.slow

FITS = load("fits")
UNSOLVABLE = [case for case in load("no_solution") if case["kind"] != "solvable"]
NEARLY_UNSOLVABLE = [case for case in load("no_solution") if case["kind"] == "solvable"]
STATUSES = {
    "infeasible": Status.NO_SOLUTION,
    "not_steep": Status.BOUNDARY,
    "redundant": Status.REDUNDANT,
    "outside_support": Status.INVALID_DATA,
    "non_finite": Status.INVALID_DATA,
}


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])


def fit_case(case):
    if "x" in case:
        return ef.fit(family_of(case), np.array(case["x"], float), throw=False)
    return ef.maxent(family_of(case), np.array(case["target"], float), throw=False)


@parametrize_cases(FITS)
def test_real_data_fit_matches_reference(case):
    result, expected = fit_case(case), case["expected"]
    rtol = 1e-6 if case["name"] == "michelson_gamma" else 1e-8
    assert result.status == (Status.BOUNDARY if "diagnosis" in expected else Status.OK)
    assert_allclose(result.eta, expected["eta"], rtol=rtol, atol=1e-10)
    assert_allclose(result.loglik, expected["loglik"], rtol=rtol)
    assert_allclose(result.stderr, np.array(expected["stderr"], float), rtol=rtol)


@parametrize_cases(UNSOLVABLE)
def test_unsolvable_case_has_expected_status(case):
    result = fit_case(case)
    boundary_status = Status.BOUNDARY if case["support"]["kind"] == "integers" else Status.NO_SOLUTION
    assert result.status == STATUSES.get(case["kind"], boundary_status)
    assert np.isnan(result.eta).all() == (result.status >= Status.INVALID_DATA)


@parametrize_cases(NEARLY_UNSOLVABLE)
def test_nearly_unsolvable_case_converges(case):
    result = fit_case(case)
    assert result.ok
    tolerance = 10 * np.array(case["eta_rounding"]) + 1e-8 * np.abs(case["eta"]) + 1e-10
    assert np.all(np.abs(result.eta - np.array(case["eta"])) <= tolerance)
