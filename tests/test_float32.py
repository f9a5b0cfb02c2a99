import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef

from families import gaussian_eta
from reference import family_of, grade, load

UNIVARIATE_CASES = [case for case in load("log_partition") if case["support"]["dim"] == 1]


@pytest.fixture(autouse=True)
def _disable_x64():
    with jax.enable_x64(False):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("case", UNIVARIATE_CASES, ids=lambda case: case["name"])
def test_reference_integral_is_accurate_or_nan(case):
    family, eta = family_of(case), case["eta"]
    cumulants = family.log_partition(eta), family.moments(eta), family.fisher(eta)
    rounding = case["rounding"] * 2**29  # the ratio of the float32 and float64 epsilons
    assert cumulants[0].dtype == np.float32
    case_grade = grade(
        {**case, "rounding": rounding / 25}, *cumulants, 1e-4 + 2e-7 * abs(case["log_z"] or 0), 2e-3
    )
    assert case_grade == "right" if case["tier"] == "ordinary" and rounding < 1e-4 else case_grade != "wrong"


def test_bivariate_normal_fit_matches_closed_form():
    family = ef.Family(lambda x: [x, x[0] ** 2, x[0] * x[1], x[1] ** 2], ef.Real(2))
    x = np.random.default_rng(0).multivariate_normal([1, 2], [[2, 1], [1, 3]], 500).astype(np.float32)
    assert_allclose(ef.fit(family, x).eta, gaussian_eta(x.mean(axis=0), np.cov(x.T, bias=True)), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("support", [ef.Real(), ef.Sphere(3)], ids=repr)
def test_every_matrix_product_uses_highest_precision(support):
    matrix = np.ones((10, *support.event_shape), np.float32)
    family = ef.Family(lambda x: jnp.sin(jnp.dot(matrix, x)), support)
    program = jax.jit(jax.grad(lambda x: ef.fit(family, x).distribution.log_prob(x[0, 0]).sum()))
    products = re.findall(r"dot_general.*", program.lower(jnp.ones((64, 5, *support.event_shape))).as_text())
    assert products
    assert all("HIGHEST" in product for product in products)
