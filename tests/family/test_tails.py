import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import tail_oracles as oracles
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from tail_oracles import METHODS, assert_inverses_close, assert_tails_close

import expfam_jax as ef

from families import beta, die, gamma, normal, normal_eta, poisson, zeta

# Arguments of one shape share their compiled programs.
LEVELS = np.array([1e-300, 1e-60, 1e-12, 0.3, 0.9, 1 - 2.0**-50])


def check_tails(distribution, oracle, points, levels=None, rtol=1e-8):
    points = jnp.array(points, float)
    assert_tails_close([getattr(distribution, name)(points) for name in METHODS], oracle, points, rtol)
    if levels is not None:
        inverses = distribution.quantile(levels), distribution.isf(levels)
        assert_inverses_close(*inverses, oracle, levels, distribution.family.support.discrete, rtol)


def check_log_tails(distribution, oracle, points, rtol=1e-8):
    """Compile a third of the programs of `check_tails`. A logarithm near 0 tests the opposite probability."""
    points = jnp.array(points, float)
    actual = np.array([distribution.log_cdf(points), distribution.log_sf(points)])
    assert_allclose(
        actual, oracles.tabulate_tails(oracle, points)[2:], rtol=rtol, atol=np.finfo(actual.dtype).tiny
    )


@pytest.mark.slow
def test_integrated_normal_tails_match_oracle():
    distribution = normal([0, -0.5])
    check_tails(distribution, oracles.normal_tails, [-50, -20, -9, 0, 8.3, 30], LEVELS)
    check_tails(distribution, oracles.normal_tails, [-1e100, -1e9, -1e4, 37, 3e6, 1e15])
    assert_allclose(distribution.quantile(LEVELS)[-1], 7.956038125, rtol=1e-9)
    check_tails(
        normal(normal_eta(36, 0.5)),
        lambda x: oracles.normal_tails(2 * x - 72),
        [0, 25, 33, 36, 41, 99],
        LEVELS,
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [2.0, 1.5, 148.0])
def test_integrated_gamma_tails_match_oracle(shape):
    oracle = lambda x: oracles.gamma_tails(shape, x)
    check_tails(gamma([shape - 1, -1]), oracle, [1e-306, 1e-30, 1, 45, 500, 2000], LEVELS)


def test_tails_include_mass_below_smallest_float():
    distribution, x = gamma([2.0**-10 - 1, -1]), np.array([0, 1e-307, 1e-305, 1e-9, 1, 50])
    assert_allclose(
        [distribution.cdf(x), distribution.sf(x)],
        [special.gammainc(2.0**-10, x), special.gammaincc(2.0**-10, x)],
        rtol=1e-8,
    )
    assert_allclose(distribution.quantile(LEVELS), stats.gamma(2.0**-10).ppf(LEVELS), rtol=1e-6)


@pytest.mark.slow
def test_log_tails_are_accurate_near_finite_endpoint():
    for a, b in (2, 5), (0.5, 0.5):
        oracle = lambda x, a=a, b=b: oracles.beta_tails(a, b, x)
        check_log_tails(beta([a - 1, b - 1]), oracle, [1e-200, 1e-9, 0.4, 1 - 1e-6, 1 - 1e-13, 1 - 2.0**-53])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "points"),
    [
        (3.5, [0, 3.5, 30, 150, 1000, 1e9]),
        (2e4, [0, 17_000, 19_000, 20_000, 21_500, 30_000]),
        (1e-12, [0, 1, 5, 20, 32, 33]),
    ],
)
def test_summed_poisson_tails_match_oracle(rate, points):
    oracle = lambda x: (0, 1) if x < 0 else oracles.poisson_tails(rate, x)
    distribution = poisson([np.log(rate)])
    check_tails(distribution, oracle, points, LEVELS * [1, 1, 1.1, 1, 1, 1 - 1e-9])
    points = np.floor(points)
    levels = np.asarray(distribution.sf(points))
    is_interior = (levels > 0) & (levels < 1)
    assert_array_equal(distribution.isf(levels)[is_interior], points[is_interior])


@pytest.mark.slow
def test_power_tail_on_integers_matches_oracle():
    x = np.array([1, 30, 1e3, 1e7, 1e14, 1e100])
    assert_allclose(
        zeta(-4.5).log_sf(x), oracles.tabulate_tails(lambda x: oracles.zeta_tails(4.5, x), x)[3], rtol=1e-9
    )


def test_tails_on_finite_support_match_oracle():
    def oracle(x):
        masses = [mp.exp(-300 * face) for face in range(1, 7)]
        return sum(masses[: int(x)]) / sum(masses), sum(masses[int(x) :]) / sum(masses)

    check_tails(die(-300.0), oracle, [0, 1, 2.5, 4, 5, 6], LEVELS)
    fair, faces = die(0.0), np.arange(1.0, 7)
    assert_array_equal([fair.quantile(faces / 6), fair.isf(1 - faces / 6)], [faces, faces])
    assert_allclose(jax.grad(lambda eta: die(eta).log_sf(4.0))(-300.0), 4)


def test_tails_at_and_beyond_endpoints_match_scipy():
    distribution, expected = gamma([1, -1]), stats.gamma(2)
    x = np.array([-np.inf, -1, 0, 1e306, np.inf, np.nan])
    assert_array_equal([distribution.cdf(x), distribution.sf(x)], [expected.cdf(x), expected.sf(x)])
    assert_array_equal(distribution.log_cdf(x), expected.logcdf(x))
    # The mesh ends before 1e306, and an exponential tail cannot be extrapolated as a power.
    assert_array_equal(distribution.log_sf(x), [0, 0, 0, np.nan, -np.inf, np.nan])
    assert_array_equal(
        distribution.isf([0, 1, -0.1, 1.1, np.nan, 0]), [np.inf, 0, np.nan, np.nan, np.nan, np.inf]
    )
    assert np.isnan([getattr(gamma([1, 1]), name)(LEVELS) for name in (*METHODS, "isf")]).all()
    assert distribution.sf(np.zeros((0, 2))).shape == (0, 2)


@pytest.mark.slow
def test_log_sf_broadcasts_dense_grid_against_batch():
    means, x = np.array([0.0, 5.0]), np.linspace(-60, 60, 3001)[:, None]
    assert_allclose(
        normal(normal_eta(means, 1.0)).log_sf(x), special.log_ndtr(means - x), rtol=1e-8, atol=1e-307
    )


@pytest.mark.slow
def test_log_sf_resolves_distant_mode_jump_and_zero_density():
    def log_base(x):
        two_modes = jnp.logaddexp(-(x**2) / 2, -900 - (x - 100) ** 2 / 2)
        return jnp.where(x < 103, two_modes + 5 * (x > 99), -jnp.inf)

    mass = lambda low, high: (
        mp.ncdf(-low) - mp.ncdf(-high) + mp.exp(-900) * (mp.ncdf(high - 100) - mp.ncdf(low - 100))
    )
    oracle = lambda x: (None, mass(min(x, 99), 99) + mp.exp(5) * mass(min(max(x, 99), 103), 103))
    x = np.array([20, 42, 70, 99.5, 103 - 1e-6, 103, 200])
    actual = ef.Family(lambda x: x, ef.Real(), log_base)(0.0).log_sf(x)
    assert_allclose(actual, oracles.tabulate_tails(oracle, x)[3], rtol=1e-9)


@pytest.mark.slow
def test_log_tails_of_extreme_truncation_match_oracle():
    distribution = ef.truncate(ef.named.Normal(), ef.Interval(50, np.inf)).from_params(mu=0, sigma=1)
    oracle = lambda x: (None, min(mp.ncdf(-x) / mp.ncdf(-50), 1))
    check_log_tails(distribution, oracle, [49, 50 + 1e-11, 50.01, 51, 60, 200])


@pytest.mark.slow
def test_log_cdf_on_circle_matches_mpmath():
    density = lambda x: mp.exp(500 * (mp.cos(x - 1) - 1)) / (2 * mp.pi * mp.besseli(0, 500) * mp.exp(-500))
    integrate = lambda *ends: (
        mp.quad(lambda x: density(x) / density(max(ends, key=density)), np.linspace(*ends, 60))
        * density(max(ends, key=density))
    )
    distribution = ef.named.VonMises().from_params(mu=1, kappa=500)
    expected = [mp.log(integrate(-np.pi, -2.0)), mp.log(integrate(-np.pi, 0.0)), -integrate(1.6, np.pi)]
    assert_allclose(distribution.log_cdf([-2.0, 0.0, 1.6]), np.array(expected, float), rtol=1e-8)


@pytest.mark.slow
def test_log_sf_is_differentiable_in_eta_x_and_closure_array():
    def compute_log_sf(eta, scale, x):
        return ef.Family(lambda x: [x, scale * x**2], ef.Real())(eta).log_sf(x)

    x = np.array([-30, -9, 0, 9, 50, 300.0])
    gradients = jax.jit(jax.vmap(jax.grad(compute_log_sf, (0, 1, 2)), (None, None, 0)))(
        jnp.array([0, -0.5]), 1.0, x
    )
    hazard = np.exp(stats.norm.logpdf(x) - special.log_ndtr(-x))
    expected = [hazard, x * hazard, -x * hazard / 2, -hazard]
    assert_allclose([*gradients[0].T, *gradients[1:]], expected, rtol=1e-7, atol=1e-12)


@pytest.mark.slow
def test_extreme_quantile_derivative_matches_closed_form():
    jacobian = jax.jit(jax.jacfwd(lambda eta: gamma(eta).isf(LEVELS)))(jnp.array([1.0, -1.0]))
    assert_allclose(jacobian[:, 1], stats.gamma(2).isf(LEVELS), rtol=1e-7)


@pytest.mark.slow
def test_log_tails_are_accurate_in_float32():
    with jax.enable_x64(False):
        check_log_tails(normal([0, -0.5]), oracles.normal_tails, [-50, -11, -5, 0.5, 6, 1e6], rtol=2e-4)
