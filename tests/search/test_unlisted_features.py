"""Features that no search lists: those far from the origin, far ridges, and the peaks of a Fourier series."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import expfam_jax as ef
from expfam_jax.fitting.quadrature.diagnostics import FittedDensity
from expfam_jax.fitting.quadrature.line.verification import check_features
from expfam_jax.integration.line.placement import Nodes, Placement
from expfam_jax.integration.search.locate import locate_features


def compute_binned_normal_log_z(low, high, mean, std, height):
    """Of exp(-((x - mean) / std)^2 / 2), raised by `height` in the bins from `low` to `high`."""
    probability = np.sum(stats.norm.cdf(high, mean, std) - stats.norm.cdf(low, mean, std))
    return math.log(math.tau**0.5 * std * (1 + math.expm1(height) * probability))


def test_single_bin_behind_periodic_operations():
    family = ef.Family(lambda x: [(x - 2000) ** 2, abs(x % 1 + jnp.floor(x) - 2000.7) < 1e-4], ef.Positive())
    expected = compute_binned_normal_log_z(2000.6999, 2000.7001, 2000, 1, 5)
    assert_allclose(family.log_partition([-0.5, 5]), expected, rtol=0, atol=1e-8)


@pytest.mark.slow
def test_bins_that_are_narrower_than_the_listed_ones():
    family = ef.Family(lambda x: [(x - 1e4) ** 2, x % 1 < 1 / x], ef.Positive())
    low = 1e4 + np.arange(-100, 100)
    high = (low + np.sqrt(low**2 + 4)) / 2
    for std, height in (1, 3), (5, 3), (1, 30):
        expected = compute_binned_normal_log_z(low, high, 1e4, std, height)
        assert_allclose(family.log_partition([-0.5 / std**2, height]), expected, rtol=0, atol=1e-7)


def test_check_features_rejects_unlisted_bins_whose_height_gives_them_mass():
    """The bins lie 10 standard deviations from the mean and contain no node."""
    mean, std, low = 5000.5, 0.05, np.array([5000.0, 5001.0])
    family = ef.Family(lambda x: [(x - mean) ** 2, x % 1 < 1e-4], ef.Positive())
    x, step = np.linspace(mean - 0.71, mean + 0.71, 96, retstep=True)
    assert np.all(x % 1 > 1e-4)
    nodes = Nodes(x, x, np.full(len(x), math.log(step)))
    log_masses = stats.norm.logpdf(x, mean, std) + nodes.log_weights
    placement = Placement(nodes, nodes, nodes, log_masses, np.False_)
    log_z, integrand = math.log(math.tau**0.5 * std), locate_features(family._integrand)
    for height, expected in (5, True), (55, False):
        missed_mass = compute_binned_normal_log_z(low, low + 1e-4, mean, std, height) - log_z
        assert (missed_mass < 3e-9) == expected
        density = FittedDensity(np.array([-0.5 / std**2, height]), np.zeros(2), log_z, np.eye(2))
        assert jax.jit(check_features)(integrand, placement, density, log_masses) == expected


def test_base_measure_that_is_zero_between_unlisted_integers():
    family = ef.Family(lambda x: (x - 1e5) ** 2, ef.Integers(0), lambda x: jnp.log(1.0 * (x % 100 == 37)))
    expected = special.logsumexp(-1e-4 * (np.arange(37, 2e5, 100) - 1e5) ** 2)
    assert_allclose(family.log_partition(-1e-4), expected, rtol=0, atol=1e-8)


@pytest.mark.slow
def test_narrow_triangle_from_interp():
    knots = np.array([4.2, 4.200001, 4.200003])
    family = ef.Family(lambda x: [x, jnp.interp(x, knots, np.array([0, 1.0, 0]))], ef.Positive())
    rates = 15 / (knots[1] - knots[::2])
    excess = np.sum(np.abs((np.exp(15 - knots[1]) - np.exp(-knots[::2])) / (rates - 1)))
    expected = math.log(1 + excess - math.exp(-knots[0]) + math.exp(-knots[2]))
    assert_allclose(family.log_partition([-1, 15.0]), expected, rtol=0, atol=1e-8)


@pytest.mark.slow
def test_fourier_series_that_cancels_except_in_one_peak():
    """The series is that of a normal bump with this `width`, less its mean."""
    harmonics, width = np.arange(1.0, 3000), 7 / 3000
    coefficients = np.exp(-((harmonics * width) ** 2) / 2) * width * (2 / math.pi) ** 0.5
    family = ef.Family(lambda x: jnp.cos(harmonics * (x - 1.234)) @ coefficients, ef.Circle())
    excess = width * integrate.quad(lambda z: np.expm1(8 * np.exp(-z * z / 2)), -12, 12)[0]
    expected = math.log(math.tau + excess) - 8 * width / math.tau**0.5
    assert_allclose(family.log_partition(8.0), expected, rtol=0, atol=1e-8)


@pytest.mark.slow
def test_far_ridge_in_an_unbounded_statistic():
    compute_ridge = lambda numpy, d: d / 20 / numpy.cosh((d - 20) / 1e-3)
    family = ef.Family(lambda x: compute_ridge(jnp, x[0] - x[1]), ef.Real(2), lambda x: -x @ x / 2)
    density = lambda d: np.expm1(108 * compute_ridge(np, d)) * stats.norm.pdf(d, 0, 2**0.5)
    excess = integrate.quad(density, 19.97, 20.03, points=[20], epsabs=0)[0]
    assert_allclose(family.log_partition(108.0), math.log(math.tau * (1 + excess)), rtol=0, atol=3e-7)


@pytest.mark.slow
def test_far_ridge_of_unbounded_terms_is_not_missed():
    def compute_triangle(x):
        return jax.nn.relu(1e3 * (x[0] - x[1] - 20) + np.array([1, 0, -1])) @ np.array([1.0, -2, 1])

    log_z = ef.Family(compute_triangle, ef.Real(2), lambda x: -x @ x / 2).log_partition(108.0)
    density = lambda z: np.expm1(108 * (1 - abs(z))) * stats.norm.pdf(20 + z / 1e3, 0, 2**0.5) / 1e3
    expected = math.log(math.tau * (1 + integrate.quad(density, -1, 1, points=[0], epsabs=0)[0]))
    assert np.isnan(log_z) or log_z == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_periodic_peaks_in_the_plane_that_narrow_with_distance():
    def compute_bump(xp, x, y):
        return xp.exp(-(xp.sin(x) ** 2 + xp.sin(y) ** 2) * (1 + x**2 + y**2))

    family = ef.Family(lambda x: [jnp.sum((x - 314.5) ** 2), compute_bump(jnp, *x)], ef.Real(2))
    offsets, step = np.linspace(-0.016, 0.016, 281, retstep=True)
    x, y = np.meshgrid(*[np.ravel(math.pi * np.arange(98, 103)[:, None] + offsets)] * 2)
    excess = np.exp(-((x - 314.5) ** 2 + (y - 314.5) ** 2) / 2) * np.expm1(12 * compute_bump(np, x, y))
    assert_allclose(family.log_partition([-0.5, 12]), math.log(math.tau + excess.sum() * step**2), atol=1e-6)
