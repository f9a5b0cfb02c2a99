"""The search of a line, which runs in NumPy and compiles nothing."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.integration.search import line
from expfam_jax.integration.search.locate import find_features

KNOTS = np.sort(np.random.default_rng(0).normal(size=300))


def search(function, support):
    """Return the jumps, the peaks and the unsearched range, without padding."""
    features = find_features(ef.Family(function, support)._integrand.functions, support)
    jumps = np.zeros(0) if features.jumps is None else features.jumps
    peaks = np.zeros((0, 2)) if features.peaks is None else features.peaks
    return jumps[jumps < support.ends[1]], peaks[peaks[:, 0] < peaks[:, 1]], features.unsearched


@pytest.mark.parametrize(
    ("function", "support"),
    [
        (lambda x: [x, x**2, x**3.0], ef.Real()),
        (lambda x: [jnp.log(x * x), x**1.5, 1 / x, jnp.abs(x), jnp.exp(-x)], ef.Positive()),
        (lambda x: [jnp.log(x - 2), jnp.log(5 - x), jnp.sqrt(x - 2)], ef.Interval(2, 5)),
        (lambda x: [x.astype(int), special.gammaln(x + 1)], ef.Integers(0)),
        (lambda x: [jnp.cos(x), jnp.sin(9 * x)], ef.Circle()),
    ],
)
def test_function_that_is_smooth_on_the_support_has_no_feature(function, support):
    jumps, peaks, unsearched = search(function, support)
    assert (len(jumps), len(peaks), unsearched) == (0, 0, None)


JUMPS = {
    "bin": (lambda x: (x > 1.3) & (x < 1.300001), ef.Real(), [1.3, 1.300001]),
    "kink at zero": (jnp.abs, ef.Real(), [0]),
    "pole": (lambda x: 1 / (x - 0.3), ef.Real(), [0.3]),
    "triangle": (
        lambda x: jnp.max(jnp.array([0, 1 - 1e6 * jnp.abs(x - 2)])),
        ef.Real(),
        [2 - 1e-6, 2, 2 + 1e-6],
    ),
    "roots on a steep trend": (lambda x: (x - 1.3) * (x - 1.3001) * 9**x < 0, ef.Real(), [1.3, 1.3001]),
    "expanded quadratic": (lambda x: x * x - 2000 * x + 1e6 - 1e-4 < 0, ef.Real(), [999.99, 1000.01]),
    "digitize": (lambda x: jnp.digitize(x, KNOTS) % 3, ef.Real(), KNOTS),
    "cond": (lambda x: jax.lax.cond(x < 1e-30, jnp.sin, jnp.cos, x), ef.Positive(), [1e-30]),
    "floor": (jnp.floor, ef.Interval(1e6 - 0.5, 1e6 + 1.5), [1e6, 1e6 + 1]),
    "capped floor": (lambda x: jnp.minimum(jnp.floor(x), 3), ef.Positive(), [1, 2, 3]),
    "one quotient": (lambda x: x.astype(int) // 10 == 500, ef.Integers(1), [5000, 5010]),
    "spike": (lambda x: x == 5e9, ef.Integers(0), [5e9, 5e9 + 1]),
    "table": (lambda x: jnp.asarray(KNOTS)[jnp.minimum(x, 299)], ef.Integers(0), np.arange(1, 300)),
}


@pytest.mark.parametrize("name", JUMPS)
def test_jumps_are_located(name):
    function, support, expected = JUMPS[name]
    jumps, _, unsearched = search(function, support)
    assert_allclose(jumps, expected, rtol=1e-11 if name == "expanded quadratic" else 1e-15)
    assert unsearched is None


PEAK_SHAPES = {
    "bump": lambda z: jnp.exp(-(z**2)),
    "odd bump": lambda z: z * jnp.exp(-(z**2)),
    "flat top": lambda z: jnp.exp(-(z**8)),
    "Lorentzian": lambda z: 1 / (1 + z**2),
    "sech": lambda z: jnp.cosh(z) ** -2,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "high power": lambda z: (1 + z**2 / 100) ** -100,
}


@pytest.mark.parametrize("name", PEAK_SHAPES)
@pytest.mark.parametrize(("center", "width"), [(2.37, 1e-9), (0, 1e-6), (0, 1e6), (-1e20, 1e12), (10, 8)])
def test_peak_is_located_with_its_width(name, center, width):
    jumps, peaks, _ = search(lambda x: x + 1e-6 * PEAK_SHAPES[name]((x - center) / width), ef.Real())
    low, high = (peaks[np.argmin(peaks[:, 1] - peaks[:, 0])] - center) / width
    assert len(jumps) == 0
    assert low < 0 < high
    assert 0.2 < high - low < 8


@pytest.mark.parametrize("center", [1.0, 0.37, 2.9])
def test_three_close_roots_of_an_expanded_cubic_are_located(center):
    roots = center + np.array([-1e-4, 0, 1e-4])
    _, a, b, c = np.poly(roots)
    jumps, _, _ = search(lambda x: x**3 + a * x * x + b * x + c > 0, ef.Interval(-3, 4.2))
    assert np.abs(jumps[:, None] - roots).min(axis=0).max() < 1e-5


def test_pair_of_roots_beside_a_cluster_of_an_expanded_quintic_is_located():
    roots = np.array([-0.66972922, -0.6302454, -0.62961406, -0.61676032, -0.61431806])
    coefficients = np.poly(roots)[::-1]
    compute_sign = lambda x: sum(coefficient * x**k for k, coefficient in enumerate(coefficients)) > 0
    jumps, _, _ = search(compute_sign, ef.Interval(-3, 4.2))
    assert np.abs(jumps[:, None] - roots).min(axis=0).max() < 1e-5


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_knots_of_a_spline_are_located_in_few_levels(scale, monkeypatch):
    results, search_line = [], line.search_line
    monkeypatch.setattr(
        line, "search_line", lambda problem: results.append(search_line(problem)) or results[-1]
    )
    jumps, _, _ = search(ef.features.spline(scale * KNOTS[::40]), ef.Real())
    assert_allclose(jumps, scale * KNOTS[::40], rtol=1e-15)
    assert results[0].level <= 4


def test_peak_of_repeated_squares_is_located():
    """The power is about exp(-(2^12 (x - 0.2))^2)."""
    power = lambda x: functools.reduce(lambda y, _: y * y, range(24), 1 - (x - 0.2) ** 2)
    _, peaks, _ = search(power, ef.Interval(0, 1))
    low, high = (peaks[np.argmin(peaks[:, 1] - peaks[:, 0])] - 0.2) * 2**12
    assert -4 < low < 0 < high < 4


def test_periodic_features_are_listed_from_the_origin():
    jumps, _, unsearched = search(lambda x: [x % 1000 == 0, x == 1e9], ef.Integers(0))
    spikes = np.arange(1000, unsearched.high, 1000)
    assert len(spikes) > 200
    assert np.isin(np.concatenate([spikes, spikes + 1, [1e9, 1e9 + 1]]), jumps).all()
    assert unsearched.max_spacing <= 1


def test_peaks_between_the_jumps_of_a_remainder_are_listed():
    _, peaks, unsearched = search(lambda x: jnp.exp(-(((x % 1 - 0.3) / 1e-4) ** 2)), ef.Positive())
    expected = np.arange(0.3, unsearched.high - 1)
    assert len(expected) > 100
    assert np.all(np.any((peaks[:, :1] < expected) & (expected < peaks[:, 1:]), axis=0))


def test_too_many_jumps_leave_a_range_that_no_rule_resolves():
    _, _, unsearched = search(lambda x: jnp.digitize(x, np.arange(1.0, 2000)), ef.Positive())
    assert 500 < unsearched.high < 2000
    assert unsearched.max_spacing == 0


def test_bitwise_operation_needs_every_integer():
    _, _, unsearched = search(lambda x: x.astype(int) & (x.astype(int) - 1) == 0, ef.Integers(0))
    assert unsearched.max_spacing <= 1


@pytest.mark.parametrize(
    ("function", "support", "center"),
    [
        (lambda x: jax.scipy.stats.poisson.pmf(x, 1e8), ef.Integers(0), 1e8),
        (
            lambda x: 1 / (1 + ((x + 0.1 * jnp.sin(x) - 10_000 * math.pi) / 1e-6) ** 2),
            ef.Positive(),
            10_000 * math.pi,
        ),
    ],
)
def test_peak_is_located_behind_a_periodic_operation(function, support, center):
    _, peaks, _ = search(function, support)
    assert np.any((peaks[:, 0] < center) & (center < peaks[:, 1]) & (peaks[:, 1] < 1.001 * center))


def test_complex_operations_are_left_to_sampling():
    family = ef.Family(
        lambda x: [jnp.exp(1j * x).real, jnp.abs((x + 1j) ** 1.5), (x**1j).imag], ef.Interval(1, 2)
    )
    assert find_features(family._integrand.functions, family.support).jumps is None
    assert "`exp`" in family._search_message


def test_overlapping_kernels_do_not_exhaust_the_search():
    centers = np.random.default_rng(0).normal(size=700)
    _, _, unsearched = search(lambda x: special.logsumexp(-(((x - centers) / 0.3) ** 2)), ef.Real())
    assert unsearched is None


def test_check_names_an_operation_that_is_only_sampled():
    halve = lambda x: jax.lax.while_loop(lambda value: value > 1, lambda value: value / 2, x)
    family = ef.Family(lambda x: x, ef.Interval(0, 1), halve)
    status, _ = check = family.check(-1.0)
    assert status == ef.Status.OK
    assert "by sampling" in check.message
    assert "`while`" in jax.tree.map(jnp.asarray, check).message
    assert_allclose(family.log_partition(-2.0), math.log(1 - math.exp(-1)))
    assert ef.Family(lambda x: x, ef.Integers(0, 3), halve).check(-1.0).message == ""
