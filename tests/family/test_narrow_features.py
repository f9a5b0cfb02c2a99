"""Narrow features of phi and h are integrated without breakpoints, by every public route."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import expfam_jax as ef
from benchmarks import narrow_cases

LOG_NORMAL_Z = math.log(math.tau) / 2


def compute_bump(x, center, width, numpy=jnp):
    return numpy.exp(-(((x - center) / width) ** 2) / 2)


def integrate_panels(function, endpoints):
    """SciPy's integral of a scalar or vector function, over each pair of consecutive `endpoints`."""
    panels = itertools.pairwise(endpoints)
    return sum(integrate.quad_vec(function, low, high, epsabs=1e-15, epsrel=1e-11)[0] for low, high in panels)


def compute_sech_log_base(x):
    sech = lambda rate, center: 1 / jnp.cosh(rate * (x - center))
    return jnp.log(sech(10, 0.2) ** 2 + sech(100, 0.4) ** 4 + sech(1000, 0.6) ** 6)


def compute_single_line_log_z():
    density = lambda x: np.exp(-x / 1000 + 6 * compute_bump(x, 661.7, 0.01, np))
    return math.log(integrate_panels(density, [0, 661.6, 661.8, 3000]))


# The arguments of `Family`, eta, and log Z.
EXAMPLES = {
    "bin": (
        (lambda x: [x, x * x, (x > 2.3) & (x < 2.33)], ef.Real()),
        [0, -0.5, 3],
        LOG_NORMAL_Z + math.log1p(math.expm1(3) * (special.ndtr(2.33) - special.ndtr(2.3))),
    ),
    "spike": (
        (lambda x: [x, x == 5000], ef.Integers(0)),
        [-1 / 5000, math.log(5000)],
        math.log(-1 / math.expm1(-1 / 5000) + 4999 / math.e),
    ),
    "periodic indicator": (
        (lambda x: [x, x % 1000 == 0], ef.Integers(0)),
        [-0.001, 2],
        math.log(-1 / math.expm1(-0.001) - math.expm1(2) / math.expm1(-1)),
    ),
    "spectral line": (
        (lambda x: [x / 1000, compute_bump(x, 661.7, 0.01)], ef.Interval(0, 3000)),
        [-1, 6],
        compute_single_line_log_z(),
    ),
    # F. Johansson's test integral for Arb.
    "three sech peaks": (
        (lambda x: x, ef.Interval(0, 1), compute_sech_log_base),
        [0.0],
        math.log(0.21080273550054928),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_log_partition_includes_the_feature(name):
    arguments, eta, expected = EXAMPLES[name]
    family = ef.Family(*arguments)
    assert family.check(eta).status == ef.Status.OK
    assert_allclose(family.log_partition(eta), expected, rtol=0, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bin", "spike", "three sech peaks"])
def test_log_partition_includes_the_feature_in_float32(name):
    arguments, eta, expected = EXAMPLES[name]
    with jax.enable_x64(False):
        log_z = ef.Family(*arguments).log_partition(eta)
    assert log_z.dtype == np.float32
    assert_allclose(log_z, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_narrow_mode_of_the_base_measure_in_the_plane():
    def compute_log_base(x):
        narrow = -jnp.sum((x - np.array([3.0, 2.0])) ** 2) / (2 * 0.01**2) - 2 * math.log(0.01)
        return jnp.logaddexp(-jnp.sum(x**2) / 2, narrow)

    family = ef.Family(lambda x: x, ef.Real(2), compute_log_base)
    assert_allclose(family.log_partition([0.0, 0.0]), math.log(4 * math.pi), rtol=0, atol=1e-6)
    assert_allclose(family.moments([0.0, 0.0]), [1.5, 1], rtol=0, atol=1e-4)


def test_expectation_of_a_narrow_indicator():
    normal = ef.Family(lambda x: [x, x * x], ef.Real())([0, -0.5])
    expected = special.ndtr(1.01) - special.ndtr(1)
    assert_allclose(normal.expect(lambda x: (x > 1) & (x < 1.01)), expected, rtol=1e-7)


LINE_CENTERS, LINE_HEIGHTS = np.array([661.7, 1173.2, 1332.5]), np.array([1, 0.8, 0.7])
SPECTRUM_ENDPOINTS = np.sort([0, 3000, *(LINE_CENTERS - 1), *(LINE_CENTERS + 1)])


def compute_spectrum_statistics(x, numpy=jnp):
    lines = compute_bump(numpy.asarray(x)[..., None], LINE_CENTERS, 0.1, numpy)
    return numpy.stack([x / 1000, lines @ LINE_HEIGHTS], axis=-1)


def draw_spectrum(row_count):
    """Draws at eta = (-1, 8), from the inverse of a trapezoidal distribution function."""
    panels = itertools.pairwise(SPECTRUM_ENDPOINTS)
    grid = np.unique([np.linspace(low, high, 5000) for low, high in panels])
    density = np.exp(compute_spectrum_statistics(grid, np) @ [-1, 8])
    mass = integrate.cumulative_trapezoid(density, grid, initial=0)
    return np.interp(np.random.default_rng(0).random(row_count), mass / mass[-1], grid)


def fit_spectrum_with_scipy(x):
    moments = compute_spectrum_statistics(x, np).mean(axis=0)

    def compute_residual(eta):
        def compute_integrands(point):
            phi = compute_spectrum_statistics(point, np)
            return np.exp(phi @ eta) * np.append(1, phi)

        integrals = integrate_panels(compute_integrands, SPECTRUM_ENDPOINTS)
        return integrals[1:] / integrals[0] - moments

    solution = optimize.root(compute_residual, [-1, 8], tol=1e-10)
    assert solution.success
    return solution.x


SPECTRUM_FITS = {
    "summary": (5000, lambda family, x: ef.fit(family, ef.summarize(family, x))),
    "long data": (550_000, ef.fit),
    "maxent": (5000, lambda family, x: ef.maxent(family, compute_spectrum_statistics(x, np).mean(axis=0))),
}


@pytest.mark.slow
@pytest.mark.parametrize("route", SPECTRUM_FITS)
def test_fit_of_spectral_lines_matches_scipy(route):
    row_count, fit = SPECTRUM_FITS[route]
    x = draw_spectrum(row_count)
    result = fit(ef.Family(compute_spectrum_statistics, ef.Interval(0, 3000)), x)
    assert result.status == ef.Status.OK
    assert_allclose(result.eta, fit_spectrum_with_scipy(x), rtol=1e-6)


@pytest.mark.slow
def test_grouped_fit_of_spectral_lines_matches_scipy():
    x, groups = draw_spectrum(5000), np.arange(5000) % 2
    result = ef.fit(ef.Family(compute_spectrum_statistics, ef.Interval(0, 3000)), x, groups=groups)
    assert np.all(result.status == ef.Status.OK)
    assert_allclose(result.eta, [fit_spectrum_with_scipy(x[groups == group]) for group in (0, 1)], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "case_count", "is_traced"),
    [
        ("bin, normal", 50, False),
        ("bin, normal", 50, True),
        ("bump, trend", 50, False),
        ("Lorentzian, log_base", 50, False),
        ("spike, Poisson", 50, False),
        ("periodic, geometric", 50, False),
        ("2-D, 3 isotropic, log of a sum", 6, False),
    ],
)
def test_random_integrals(name, case_count, is_traced):
    """None is wrong and at most 2% are flagged. `benchmarks/narrow_features.py` runs every kind."""
    indices = {"right": [], "flagged": [], "wrong": []}
    for index in range(case_count):
        case = narrow_cases.draw_case(name, index)
        result = narrow_cases.evaluate_case(name, case, is_traced)
        indices[narrow_cases.grade_result(case.expected, *result)].append(index)
    assert indices["wrong"] == []
    assert len(indices["flagged"]) <= 0.02 * case_count, indices["flagged"]


RANDOM_EDGES = np.sort(np.random.default_rng(1).random(200))
RANDOM_STEPS = np.random.default_rng(2).normal(0, 0.3, 200)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("staircase", "edges", "levels"),
    [
        (lambda x: (x > RANDOM_EDGES) @ RANDOM_STEPS, RANDOM_EDGES, np.append(0, np.cumsum(RANDOM_STEPS))),
        (lambda x: jnp.floor(201 * x) % 3, np.arange(1, 201) / 201, np.arange(201) % 3),
    ],
    ids=["comparisons", "floor"],
)
def test_200_undeclared_jumps(staircase, edges, levels):
    family, eta = ef.Family(lambda x: [x, staircase(x)], ef.Interval(0, 1)), [2.0, 0.7]
    masses = np.exp(0.7 * levels) * np.diff(np.exp(2 * np.concatenate([[0], edges, [1]]))) / 2
    assert family.check(eta).status == ef.Status.OK
    assert_allclose(family.log_partition(eta), math.log(masses.sum()), rtol=0, atol=1e-8)
    assert_allclose(family.moments(eta)[1], masses @ levels / masses.sum(), rtol=0, atol=1e-7)


# A standard normal whose density is multiplied by exp(HEIGHT) in a bin, which then holds 36% of the mass.
CENTER, HALF_WIDTH, HEIGHT = 1.3, 2.0**-20, 14.36
LOW, HIGH = CENTER - HALF_WIDTH, CENTER + HALF_WIDTH
BIN_ETA = np.array([0, -0.5, HEIGHT])


def build_bin_family(center=CENTER):
    return narrow_cases.KINDS["bin, normal"].build_family(jnp.array([center, HALF_WIDTH, 0, 0, 0, 0]))


def compute_bin_mass(x=np.inf, center=CENTER):
    """The mass up to x, over sqrt(2 pi). The midpoint rule in the bin has a relative error of 1e-12."""
    low = center - HALF_WIDTH
    length = np.clip(x - low, 0, 2 * HALF_WIDTH)
    return special.ndtr(x) + math.expm1(HEIGHT) * length * stats.norm.pdf(low + length / 2)


BIN_PROBABILITY = math.exp(HEIGHT) * 2 * HALF_WIDTH * stats.norm.pdf(CENTER) / compute_bin_mass()
POINTS = np.array([-1, LOW - 1e-3, LOW + HALF_WIDTH / 2, CENTER, HIGH + 1e-3, 3])


def test_cdf_rises_across_a_bin():
    expected = compute_bin_mass(POINTS) / compute_bin_mass()
    assert_allclose(build_bin_family()(BIN_ETA).cdf(POINTS), expected, rtol=1e-7)


@pytest.mark.slow
def test_quantiles_resolve_a_bin():
    quantiles = build_bin_family()(BIN_ETA).quantile(compute_bin_mass(POINTS) / compute_bin_mass())
    assert_allclose(quantiles, POINTS, rtol=0, atol=1e-6)
    assert_allclose(quantiles[2:4], POINTS[2:4], rtol=0, atol=1e-5 * HALF_WIDTH)


def test_draws_fall_in_a_bin():
    draws = np.asarray(build_bin_family()(BIN_ETA).sample(jax.random.key(0), 4000))
    assert stats.kstest(compute_bin_mass(draws) / compute_bin_mass(), "uniform").pvalue > 1e-3
    assert stats.binomtest(int(np.sum((draws > LOW) & (draws < HIGH))), 4000, BIN_PROBABILITY).pvalue > 1e-3


def test_expectation_includes_a_bin():
    excess = compute_bin_mass() - 1
    expected = (math.exp(-0.5) + excess * math.cos(CENTER)) / (1 + excess)
    assert_allclose(build_bin_family()(BIN_ETA).expect(jnp.cos), expected, rtol=1e-7)


def test_kl_includes_the_bins_of_both_distributions():
    """log p - log q is HEIGHT in p's bin and -HEIGHT in q's, plus the log ratio of the normalizers."""
    other_center = -0.2
    p, q = build_bin_family()(BIN_ETA), build_bin_family(other_center)(BIN_ETA)
    other_probability = 2 * HALF_WIDTH * stats.norm.pdf(other_center) / compute_bin_mass()
    log_ratio = math.log(compute_bin_mass(center=other_center) / compute_bin_mass())
    expected = HEIGHT * (BIN_PROBABILITY - other_probability) + log_ratio
    assert_allclose(ef.kl(p, q), expected, rtol=1e-7)


@pytest.mark.slow
def test_truncated_family_keeps_a_bin():
    family = ef.truncate(build_bin_family(), ef.Interval(-0.5, 2))
    expected = LOG_NORMAL_Z + math.log(compute_bin_mass(2) - compute_bin_mass(-0.5))
    assert_allclose(family.log_partition(BIN_ETA), expected, rtol=0, atol=1e-8)


def test_transformed_family_keeps_a_bin():
    distribution = ef.transform(build_bin_family(), jnp.exp, jnp.log)(BIN_ETA)
    excess = compute_bin_mass() - 1
    assert_allclose(distribution.prob(2.0), stats.lognorm(1).pdf(2) / (1 + excess), rtol=1e-8)
    expected_mean = (math.exp(0.5) + excess * math.exp(CENTER)) / (1 + excess)
    assert_allclose(distribution.mean(), expected_mean, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("center", [2.1, math.pi - 1e-5], ids=["interior", "across the cut"])
def test_narrow_peak_on_the_circle(center):
    """h = 1 + exp(-2 (sin((x - center) / 2) / width)^2) / width, a von Mises peak on a uniform density."""
    width = 1e-5

    def compute_log_base(center, x):
        return jnp.log1p(jnp.exp(-2 * (jnp.sin((x - center) / 2) / width) ** 2) / width)

    family = ef.Family(jnp.cos, ef.Circle(), jax.tree_util.Partial(compute_log_base, center))
    excess = special.i0e(width**-2) / width
    assert_allclose(family.log_partition(0.0), math.log(math.tau * (1 + excess)), rtol=0, atol=1e-8)
    assert_allclose(family.moments(0.0), [math.cos(center) * excess / (1 + excess)], rtol=1e-7)


@pytest.mark.slow
def test_vmap_over_the_position_of_a_bin():
    centers = np.linspace(-2.9, 3.1, 20)
    log_z = jax.jit(jax.vmap(lambda center: build_bin_family(center).log_partition(BIN_ETA)))(centers)
    assert_allclose(log_z, LOG_NORMAL_Z + np.log(compute_bin_mass(center=centers)), rtol=0, atol=1e-8)


def test_feature_follows_leaves_that_change_after_construction():
    def compute_statistics(center, x):
        return [x, x**2, jnp.abs(x - center) < HALF_WIDTH]

    family = ef.Family(jax.tree_util.Partial(compute_statistics, jnp.array(CENTER)), ef.Real())
    original_log_z = family.log_partition(BIN_ETA)  # fills any cache on the family
    moved = jax.tree.map(lambda leaf: leaf - 2, family)
    assert moved.statistics(CENTER - 2)[2] == 1
    expected = LOG_NORMAL_Z + np.log(compute_bin_mass(center=np.array([CENTER, CENTER - 2])))
    assert_allclose([original_log_z, moved.log_partition(BIN_ETA)], expected, rtol=0, atol=1e-8)


@pytest.mark.slow
def test_gradient_in_the_position_of_a_bump():
    width, height = 1e-4, 10.0

    def compute_log_z(center):
        family = ef.Family(lambda x: [x**2, compute_bump(x, center, width)], ef.Real())
        return family.log_partition([-0.5, height])

    def compute_excess(offset):
        """The bump's contribution to Z and to dZ / d center, in the coordinate (x - center) / width."""
        x = CENTER + width * offset
        return width * np.exp(-(x**2) / 2) * np.expm1(height * np.exp(-(offset**2) / 2)) * np.array([1, -x])

    excess, derivative = integrate_panels(compute_excess, [-12, 0, 12])
    log_z, gradient = jax.jit(jax.value_and_grad(compute_log_z))(CENTER)
    assert_allclose(log_z, math.log(math.tau**0.5 + excess), rtol=0, atol=1e-8)
    # The two flanks contribute terms of order 1 / width, which cancel.
    assert_allclose(gradient, derivative / (math.tau**0.5 + excess), rtol=1e-5)


@pytest.mark.slow
def test_gradient_in_the_edges_of_a_bin():
    def compute_log_z(edges):
        family = ef.Family(lambda x: [x**2, (x > edges[0]) & (x < edges[1])], ef.Real())
        return family.log_partition([-0.5, HEIGHT])

    edges = np.array([LOW, HIGH])
    log_z, gradient = jax.jit(jax.value_and_grad(compute_log_z))(edges)
    assert_allclose(log_z, LOG_NORMAL_Z + math.log(compute_bin_mass()), rtol=0, atol=1e-8)
    expected = math.expm1(HEIGHT) * stats.norm.pdf(edges) * [-1, 1] / compute_bin_mass()
    assert_allclose(gradient, expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1e-13, 1e-15, 1e-16])
def test_heavy_peak_of_a_few_floating_point_steps_is_flagged(width):
    widths = np.array([width])
    family = ef.Family(lambda x: [x * x, jnp.exp(-(((x - 1.3) / widths[0]) ** 2))], ef.Real())
    assert family.check([-0.5, 1 - math.log(width)]).status == ef.Status.INACCURATE
