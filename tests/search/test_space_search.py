"""The search of several dimensions, and the integrals that rest on it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from numpy.testing import assert_allclose
from scipy import integrate, stats

import expfam_jax as ef
from expfam_jax.integration.search import space
from expfam_jax.integration.search.locate import find_features
from expfam_jax.integration.search.program import trace_program
from expfam_jax.tracing.intervals.interval import Interval

CENTERS = np.array([[0, 0, 0], [3, 2, 1], [1e4, -3e3, 50], [-700, 800, 900]])
FACTORS = np.random.default_rng(0).normal(size=(4, 3, 3)) * [10, 1, 0.3]
PRECISIONS = FACTORS @ FACTORS.mT / np.array([1, 1e-6, 1, 0.01])[:, None, None]


def search(function, support):
    return find_features(ef.Family(function, support)._integrand.functions, support)


def measure_distances(features, points):
    """Return how many widths each point lies from the nearest listed peak."""
    ((centers,), (whitening,), _) = features.extrema[0]
    is_present = whitening.any(axis=(1, 2))
    offsets = np.asarray(points)[:, None] - centers[is_present]
    return np.linalg.norm(np.einsum("pij,npj->npi", whitening[is_present], offsets), axis=-1).min(axis=1)


def test_correlated_components_are_located_with_their_shapes():
    compute_exponents = lambda x: -jnp.einsum("ki,kij,kj->k", x - CENTERS, PRECISIONS, x - CENTERS) / 2
    features = search(lambda x: special.logsumexp(compute_exponents(x)), ef.Real(3))
    variances, axes = np.linalg.eigh(np.linalg.inv(PRECISIONS))
    assert measure_distances(features, CENTERS).max() < 0.1
    for axis in range(3):
        points = CENTERS + np.sqrt(variances[:, axis, None]) * axes[..., axis]
        assert_allclose(measure_distances(features, points), 1, atol=0.1)


@pytest.mark.parametrize(("scale", "width"), [(0, 1e-20), (1, 1e-6), (1e12, 1e3), (1e-3, 1e6)])
def test_gaussian_kernels_are_located_in_closed_form(scale, width, monkeypatch):
    monkeypatch.delattr(space, "search_space")
    centers = scale * np.random.default_rng(0).normal(size=(50, 2))
    features = search(
        lambda x: special.logsumexp(-jnp.sum(((x - centers) / width) ** 2, axis=1) / 2), ef.Real(2)
    )
    assert measure_distances(features, centers).max() < 1e-3
    assert_allclose(np.linalg.norm(features.extrema[0].whitening[0, 0], axis=1), 1 / width, rtol=1e-3)


def test_normal_densities_are_located_in_closed_form(monkeypatch):
    monkeypatch.delattr(space, "search_space")
    covariance = np.eye(3) + 0.5
    compute_exponents = lambda x: jax.scipy.stats.multivariate_normal.logpdf(x, CENTERS, covariance)
    features = search(lambda x: special.logsumexp(compute_exponents(x)), ef.Real(3))
    assert measure_distances(features, CENTERS).max() < 1e-3


def test_degenerate_quadratic_is_searched():
    centers, weights = np.array([[1.0, 2], [-5, 7]]), np.array([[1e6, 1e6], [1e6, 1e-2]])
    features = search(lambda x: jnp.exp(-jnp.sum(weights * (x - centers) ** 2, axis=1)), ef.Real(2))
    assert measure_distances(features, centers).max() < 1


def test_one_layer_of_units_has_ridges_and_no_peak(monkeypatch):
    monkeypatch.delattr(space, "search_space")
    features = search(lambda x: jnp.tanh(FACTORS[0] @ x + 1), ef.Real(3))
    assert (len(features.extrema), len(features.ridges)) == (0, 1)


def test_branch_and_bound_separates_two_minima_of_one_argument():
    features = search(lambda x: jnp.exp(-1e6 * jnp.sum((x - 5) ** 2) * jnp.sum((x - 6) ** 2)), ef.Real(2))
    assert measure_distances(features, [[5, 5], [6, 6]]).max() < 0.1


def test_jumps_along_the_axes_are_listed():
    support = ef.Product(ef.Integers(0), ef.Real())
    first, second = search(lambda x: (x[0] == 500) & (x[1] > 2) & (x[1] < 2.001), support).axis_jumps
    assert_allclose(first, [500, 501])
    assert_allclose(second, [2, 2.001], rtol=1e-15)


def test_logarithms_of_proportions_need_no_checks():
    features = search(jnp.log, ef.Simplex(3))
    assert (features.axis_jumps, features.extrema, features.ridges) == ((), (), ())


def compute_log_normal(x):
    return -x @ x / 2 - math.log(math.tau)


@pytest.mark.slow
@pytest.mark.parametrize(("offset", "width", "height"), [(1, 1e-4, 2), (14, 1e-3, 57)])
def test_oblique_ridge_is_integrated(offset, width, height):
    offset, width = np.array([offset], float), np.array([width])
    family = ef.Family(
        lambda x: jnp.exp(-(((x[0] - x[1] - offset) / width) ** 2)), ef.Real(2), compute_log_normal
    )
    density = lambda z: (
        np.expm1(height * np.exp(-z * z)) * stats.norm.pdf(offset[0] + width[0] * z, 0, 2**0.5)
    )
    expected = math.log1p(width[0] * integrate.quad(density, -30, 30, points=[0], epsabs=0)[0])
    assert_allclose(family.log_partition(float(height)), expected, rtol=0, atol=3e-7)


@pytest.mark.slow
def test_oblique_strip_is_flagged():
    strip = lambda x: (x[0] - x[1] > 1) & (x[0] - x[1] < 1.0001)
    assert ef.Family(strip, ef.Real(2), compute_log_normal).check(3.0).status == ef.Status.INACCURATE


@pytest.mark.slow
def test_mixture_of_products_of_densities_is_integrated():
    means, stds = np.array([[0, 0], [3, 2], [900, -4000.0]]), np.array([[1, 1], [1e-3, 2e-3], [1, 0.1]])
    log_base = lambda x: jnp.log(jnp.sum(jnp.prod(jax.scipy.stats.norm.pdf(x, means, stds), axis=1)))
    family = ef.Family(lambda x: x[0], ef.Real(2), log_base)
    assert_allclose(family.log_partition(0.0), math.log(3), rtol=0, atol=3e-7)


@pytest.mark.slow
def test_oblique_kink_is_integrated():
    family = ef.Family(lambda x: jnp.abs(x[0] - x[1]), ef.Real(2), compute_log_normal)
    assert_allclose(family.log_partition(-1.0), 1 + math.log(math.erfc(1)), rtol=0, atol=3e-7)


@pytest.mark.slow
def test_inflated_diagonal_of_two_counts_is_summed():
    log_base = lambda x: -jnp.sum(special.gammaln(x + 1))
    family = ef.Family(
        lambda x: [x[0], x[1], x[0] == x[1]], ef.Product(ef.Integers(0), ef.Integers(0)), log_base
    )
    expected = 6100 + math.log1p(math.expm1(1) * stats.skellam.pmf(0, 3000, 3100))
    assert_allclose(family.log_partition([math.log(3000), math.log(3100), 1]), expected, rtol=0, atol=3e-7)


@pytest.mark.parametrize(
    ("function", "support", "expected"),
    [
        (lambda x: x[0] > 0.3, ef.Sphere(3), [math.asin(0.3)]),
        (lambda x: x[1] > 0.3, ef.Sphere(2), [math.asin(0.3), math.pi - math.asin(0.3)]),
        (lambda x: x[0] > 0.3, ef.Simplex(3), [special.logit(0.3)]),
    ],
)
def test_jumps_along_the_first_axis_of_a_sphere_or_simplex_are_listed(function, support, expected):
    assert_allclose(search(function, support).axis_jumps[0], expected, rtol=1e-14)


def test_bounds_on_selected_entries_equal_those_on_all_entries():
    def compute_statistics(x):
        exponents = -jnp.einsum("ki,kij,kj->k", x - CENTERS, PRECISIONS, x - CENTERS)
        hidden = jnp.tanh(FACTORS @ jnp.tanh(FACTORS[0] @ x))
        return jnp.append(hidden, jnp.log1p(x @ x) + special.logsumexp(exponents + jnp.cumsum(hidden[:, 0])))

    program, arrays = trace_program(
        ef.Family(compute_statistics, ef.Real(3))._integrand.functions, ef.Real(3)
    )
    nodes, inputs = program.switches.nodes, dict(enumerate(arrays, 1))
    rng = np.random.default_rng(0)
    low = rng.normal(size=(3, 200))
    x = Interval(low, low + rng.random(200))
    (bounds,) = program.build_enclosure([nodes], inputs, np)(x)
    entries = rng.integers(len(bounds.low), size=200)
    expected = np.array(bounds)[:, entries, np.arange(200)]
    assert_allclose(program.build_entry_enclosure(nodes, inputs)(x, entries), expected, rtol=1e-9)
