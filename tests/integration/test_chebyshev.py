"""The Chebyshev matrices, against closed-form integrals and sums."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax.integration import chebyshev


def test_clenshaw_curtis_rule_is_exact_for_polynomials():
    degrees = np.arange(chebyshev.NODE_COUNT)
    expected = np.where(degrees % 2, 0, 2 / (degrees + 1))
    assert_allclose(chebyshev.WEIGHTS[0] @ chebyshev.NODES[:, None] ** degrees, expected, atol=1e-14)


def test_partial_integral_matches_antiderivative():
    coefficients = chebyshev.PARTIAL_SUMS[0] @ np.exp(chebyshev.NODES)
    expected = np.exp(chebyshev.NODES) - np.exp(-1)
    assert_allclose(chebyshev.AT_NODES @ coefficients, expected, atol=1e-14)
    assert_allclose(chebyshev.evaluate_series(coefficients, chebyshev.NODES), expected, atol=1e-14)


@pytest.mark.parametrize("term_count", [40, 1000, 10**6])
def test_euler_maclaurin_weights_sum_geometric_series(term_count):
    """The terms are exp(3 t) at the midpoints of `term_count` equal cells of [-1, 1]."""
    width = 2 / term_count
    weights = np.asarray(chebyshev.compute_cell_powers(np.float64(width))) @ chebyshev.WEIGHTS
    expected = np.sinh(3) / np.sinh(3 * width / 2)
    assert_allclose(weights @ np.exp(3 * chebyshev.NODES) / width, expected, rtol=1e-13)


@pytest.mark.parametrize("term_count", [2, 3, 8, 33])
def test_evaluate_matches_cosine_series(term_count):
    coefficients, angles = np.random.default_rng(0).normal(size=term_count), np.linspace(0, np.pi, 17)
    expected = np.cos(np.outer(angles, np.arange(term_count))) @ coefficients
    assert_allclose(chebyshev.evaluate_series(coefficients, np.cos(angles)), expected, atol=1e-12)


def test_last_coefficients_bound_integration_error():
    estimate_error = lambda values: np.abs(chebyshev.LAST_COEFFICIENTS @ values).sum()
    kink = np.abs(chebyshev.NODES - 0.3)
    assert estimate_error(np.exp(chebyshev.NODES)) < 1e-14
    assert 1e-6 < abs(chebyshev.WEIGHTS[0] @ kink - (1 + 0.3**2)) < estimate_error(kink)
