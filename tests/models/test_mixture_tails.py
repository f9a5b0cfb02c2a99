import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp

import expfam_jax as ef

WEIGHTS = np.array([0.2, 0.8])
MEANS, DEVIATIONS = np.array([-3.0, 1.0]), np.array([1.0, 2.0])
REFERENCE = stats.norm(MEANS, DEVIATIONS)


def build_normals(means=MEANS):
    return ef.Mixture(WEIGHTS, ef.named.Normal().from_params(mu=means, sigma=DEVIATIONS))


def test_tails_have_relative_accuracy():
    mixture, x = build_normals(), np.array([-np.inf, -200, -60, -3, 0, 3, 60, 200, np.inf])
    lower, upper = REFERENCE.cdf(x[:, None]) @ WEIGHTS, REFERENCE.sf(x[:, None]) @ WEIGHTS
    assert_allclose(mixture.cdf(x), lower, rtol=1e-12)
    assert_allclose(mixture.sf(x), upper, rtol=1e-12)
    for method, log_tails, complement in [
        (mixture.log_cdf, REFERENCE.logcdf, upper),
        (mixture.log_sf, REFERENCE.logsf, lower),
    ]:
        expected = logsumexp(log_tails(x[:, None]), b=WEIGHTS, axis=1)
        expected[complement < 0.5] = np.log1p(-complement[complement < 0.5])
        assert_allclose(method(x), expected, rtol=1e-12)


@pytest.mark.parametrize(("inverse", "tail", "opposite"), [("quantile", "cdf", "sf"), ("isf", "sf", "cdf")])
def test_inverses_have_relative_accuracy(inverse, tail, opposite):
    invert, q = getattr(build_normals(), inverse), np.array([1e-300, 1e-20, 0.3, 0.9, 1 - 2**-50])
    x = np.asarray(invert(q))[:, None]
    assert_allclose(getattr(REFERENCE, tail)(x) @ WEIGHTS, q, rtol=1e-11)
    assert_allclose(getattr(REFERENCE, opposite)(x) @ WEIGHTS, 1 - q, rtol=1e-11)
    endpoint = np.inf if inverse == "quantile" else -np.inf
    assert_array_equal(invert([0, 1, -0.1, 1.1, np.nan]), [-endpoint, endpoint, np.nan, np.nan, np.nan])


def test_quantile_inverts_cdf_for_components_of_very_different_scales():
    rates, q = np.array([1e100, 1e-100]), np.array([1e-9, 0.1, 0.6])
    x = ef.Mixture(WEIGHTS, ef.named.Exponential().from_params(rate=rates)).quantile(q)
    assert_allclose(-np.expm1(-rates * x[:, None]) @ WEIGHTS, q, rtol=1e-12)


@pytest.mark.slow
def test_discrete_inverses_return_support_points():
    mixture, x = ef.Mixture(WEIGHTS, ef.named.Poisson().from_params(rate=[1, 9])), np.arange(30.0)
    reference = stats.poisson([1, 9])
    assert_allclose(mixture.cdf(x), reference.cdf(x[:, None]) @ WEIGHTS, rtol=1e-13)
    assert_array_equal(mixture.quantile(mixture.cdf(x)), x)
    assert_array_equal(mixture.isf(reference.sf(5 * x[:, None]) @ WEIGHTS), 5 * x)
    assert_array_equal(mixture.isf(reference.sf(5 * x[:, None]) @ WEIGHTS * (1 - 1e-9)), 5 * x + 1)


def test_gradient_of_extreme_quantile_equals_responsibilities():
    x, gradient = jax.jit(jax.value_and_grad(lambda means: build_normals(means).isf(1e-30)))(MEANS)
    densities = WEIGHTS * REFERENCE.pdf(x)
    assert_allclose(gradient, densities / densities.sum(), rtol=1e-9)


def test_batched_quantile_on_finite_support():
    points, eta = np.array([-2.5, 0, 4]), np.array([[[-1.0], [0.5]], [[0.0], [2.0]]])
    mixtures = ef.Mixture([WEIGHTS, WEIGHTS], ef.Family(lambda x: x, ef.Finite(points))(eta))
    cdf = WEIGHTS @ np.cumsum(jax.nn.softmax(eta * points), axis=-1)
    assert_array_equal(mixtures.quantile(0.999 * cdf.T), np.stack([points, points], axis=1))
