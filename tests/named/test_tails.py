"""The tails of the named families and their inverses, against arbitrary-precision oracles."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import tail_oracles as oracles
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from tail_oracles import METHODS, assert_inverses_close, assert_tails_close

import expfam_jax as ef
from expfam_jax import named

LEVELS = np.array([1e-30, 1e-7, 0.3, 0.6, 1 - 2.0**-40])


def compute_hazard_tails(hazard):
    return -mp.expm1(-hazard), mp.exp(-hazard)


def compute_inverse_gaussian_tails(mean, shape, x):
    scale = mp.sqrt(shape / x)
    reflected = mp.exp(2 * mp.mpf(shape) / mean) * mp.ncdf(-scale * (x / mean + 1))
    return mp.ncdf(scale * (x / mean - 1)) + reflected, mp.ncdf(scale * (1 - x / mean)) - reflected


def compute_continuous_bernoulli_tails(logits, x):
    x = min(x, 1)
    return mp.expm1(logits * x) / mp.expm1(logits), mp.expm1(-logits * (1 - x)) / mp.expm1(-logits)


def extend_oracle(oracle, low, high=mp.inf):
    """Extend an oracle to points below `low`, and to those from `high` on."""
    return lambda *args: (0, 1) if args[-1] < low else (1, 0) if args[-1] >= high else oracle(*args)


# Each case has a family, a batch of parameters, an oracle that takes the parameters and x, and the points.
CASES = {
    "normal": (
        named.Normal(),
        {"mu": [0.0, 3.0], "sigma": [1.0, 0.5]},
        lambda mu, sigma, x: oracles.normal_tails((x - mu) / sigma),
        [-1e10, -50, -9, 0, 7.9, 30, 50],
    ),
    "log-normal": (
        named.LogNormal(),
        {"mu": [0.5], "sigma": [2.0]},
        lambda mu, sigma, x: oracles.normal_tails((mp.log(x) - mu) / sigma),
        [1e-300, 0.1, 1e9, 1e300],
    ),
    "exponential": (
        named.Exponential(),
        {"rate": [2.0, 1e-200]},
        lambda rate, x: compute_hazard_tails(rate * x),
        [1e-200, 0.1, 30, 2000],
    ),
    "Laplace": (
        named.Laplace(1.0),
        {"scale": [2.0]},
        lambda scale, x: (
            (mp.exp((x - 1) / scale) / 2, None) if x < 1 else (None, mp.exp((1 - x) / scale) / 2)
        ),
        [-3000, -80, 1, 80, 3000],
    ),
    "Weibull": (
        named.Weibull(2.5),
        {"scale": [3.0]},
        lambda scale, x: compute_hazard_tails((x / scale) ** 2.5),
        [1e-200, 1, 20, 1e4],
    ),
    "Rayleigh": (
        named.Rayleigh(),
        {"scale": [3.0]},
        lambda scale, x: compute_hazard_tails((x / scale) ** 2 / 2),
        [1e-200, 1, 40, 1e4],
    ),
    "Pareto": (
        named.Pareto(2.0),
        {"shape": [3.0]},
        extend_oracle(lambda shape, x: compute_hazard_tails(shape * mp.log(x / 2)), 2),
        [1, 2 + 1e-12, 5, 1e300],
    ),
    "gamma": (
        named.Gamma(),
        {"shape": [2.0, 300.0, 0.5], "rate": [1.0, 1e-20, 1.0]},
        lambda shape, rate, x: oracles.gamma_tails(shape, rate * x),
        [1e-300, 0.5, 45, 2000, 3e22, 1e200],
    ),
    "inverse gamma": (
        named.InverseGamma(),
        {"shape": [3.0], "scale": [2.0]},
        lambda shape, scale, x: oracles.gamma_tails(shape, scale / x)[::-1],
        [1e-4, 0.03, 1, 1e200],
    ),
    "chi": (
        named.Chi(),
        {"df": [3.0]},
        lambda df, x: oracles.gamma_tails(df / 2, x**2 / 2),
        [1e-200, 1, 12, 60],
    ),
    "beta": (
        named.Beta(),
        {"a": [2.0, 400.0, 0.5], "b": [5.0, 300.0, 0.5]},
        extend_oracle(oracles.beta_tails, 0, 1),
        [1e-300, 1e-3, 0.5, 0.9, 1 - 1e-15, 1],
    ),
    "continuous Bernoulli": (
        named.ContinuousBernoulli(),
        {"logits": [1e-7, 2.0, 40.0, 2000.0, -1e9]},
        compute_continuous_bernoulli_tails,
        [1e-100, 1e-9, 0.4, 1 - 1e-15],
    ),
    "inverse Gaussian": (
        named.InverseGaussian(),
        {"mean": [2.0, 1.0, np.inf], "shape": [3.0, 1e-9, 1.0]},
        compute_inverse_gaussian_tails,
        [1e-4, 0.5, 2, 100, 3000, 1e7, 1e14],
    ),
    "Bernoulli": (
        named.Bernoulli(),
        {"logits": [0.2, -50.0, 900.0]},
        extend_oracle(lambda logits, _: (1 / (1 + mp.exp(logits)), 1 / (1 + mp.exp(-logits))), 0, 1),
        [-1, 0, 0.5, 1],
    ),
    "binomial": (
        named.Binomial(2000),
        {"p": [0.4, 1e-12]},
        extend_oracle(
            lambda p, x: oracles.beta_tails(mp.floor(x) + 1, 2000 - mp.floor(x), mp.mpf(p))[::-1], 0, 2000
        ),
        [-0.5, 0, 800.5, 1100, 1999, 2000],
    ),
    "Poisson": (
        named.Poisson(),
        {"rate": [3.5, 2000.0, 1e-20]},
        extend_oracle(oracles.poisson_tails, 0),
        [-1, 0, 3, 40.5, 2000, 1e6],
    ),
    "geometric": (
        named.Geometric(),
        {"p": [0.3, 1e-40]},
        extend_oracle(lambda p, x: compute_hazard_tails(-(x + 1) * mp.log1p(-p)), 0),
        [0, 3, 200, 1e5],
    ),
    "negative binomial": (
        named.NegativeBinomial(),
        {"size": [2.5, 1e-9], "mean": [4.0, 1e-8]},
        extend_oracle(
            lambda size, mean, x: oracles.beta_tails(x + 1, size, mean / (mp.mpf(mean) + size))[::-1], 0
        ),
        [0, 3, 200, 5000],
    ),
    "zeta": (
        named.Zeta(),
        {"exponent": [2.5, 60.0]},
        extend_oracle(oracles.zeta_tails, 1),
        [0, 1, 30, 1e9, 1e200],
    ),
}


@jax.jit
def evaluate_tails(distribution, x):
    return [getattr(distribution, name)(x) for name in METHODS]


def check_batch(family, params, oracle, points, rtol, levels=None):
    """Compare each element of a batch with the oracle: the tails, and their inverses at any `levels`."""
    distribution = family.from_params(**params)
    points = jnp.array(points, float)
    tails = np.array(evaluate_tails(distribution, points[:, None]))
    inverses = (
        [] if levels is None else [distribution.quantile(levels[:, None]), distribution.isf(levels[:, None])]
    )
    for index, values in enumerate(zip(*params.values(), strict=True)):
        element_oracle = lambda x, values=values: oracle(*values, x)
        assert_tails_close(tails[..., index], element_oracle, points, rtol)
        if inverses:
            quantiles = np.array(inverses)[..., index]
            assert_inverses_close(*quantiles, element_oracle, levels, family.support.discrete, rtol)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_tails_and_inverses_have_relative_accuracy(name):
    check_batch(*CASES[name], rtol=1e-10, levels=LEVELS)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("gamma", {"shape": [1e-12, 1e-3, 0.02], "rate": [1.0, 1.0, 1.0]}),
        ("beta", {"a": [1e-12, 3.0, 1e-9], "b": [3.0, 1e-12, 1e-14]}),
        ("zeta", {"exponent": [1 + 1e-10, 1.01]}),
    ],
)
def test_small_tail_at_extreme_shape_has_relative_accuracy(name, params):
    family, _, oracle, points = CASES[name]
    check_batch(family, params, oracle, points, rtol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "params", "points"),
    [
        ("normal", {"mu": [0.0], "sigma": [1.0]}, [-50, -6, 0.5, 6, 12, 1e10]),
        ("gamma", {"shape": [2.0, 2.0**-20], "rate": [1.0, 1.0]}, [1e-30, 0.5, 45, 2000, 1e30]),
        ("inverse Gaussian", {"mean": [2.0], "shape": [3.0]}, [0.01, 2, 30, 60, 100, 3000]),
        ("Poisson", {"rate": [3.5]}, [0, 3, 25, 1000]),
    ],
)
def test_float32_tails_have_relative_accuracy(name, params, points):
    family, _, oracle, _ = CASES[name]
    with jax.enable_x64(False):
        check_batch(family, params, oracle, points, rtol=2e-4)


def test_tails_at_and_beyond_support_endpoints():
    distribution = named.Gamma().from_params(shape=2.0, rate=1.0)
    x = np.array([-np.inf, -1, 0, np.inf, np.nan])
    expected = stats.gamma(2)
    assert_array_equal(
        evaluate_tails(distribution, x),
        [expected.cdf(x), expected.sf(x), expected.logcdf(x), expected.logsf(x)],
    )
    assert_array_equal(distribution.isf([0, 1, -0.1, 1.1, np.nan]), [np.inf, 0, np.nan, np.nan, np.nan])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Poisson", "geometric"])
def test_discrete_quantile_and_isf_invert_cdf_and_sf(name):
    family, params, *_ = CASES[name]
    distribution, x = family.from_params(**{key: value[0] for key, value in params.items()}), np.arange(150.0)
    assert_array_equal(distribution.isf(distribution.sf(x)), x)
    levels = np.asarray(distribution.cdf(x))
    is_distinct = np.append(True, np.diff(levels) > 0) & (levels < 1)
    assert_array_equal(distribution.quantile(levels)[is_distinct], x[is_distinct])


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "x"), [(2.0, 2000.0), (1e-4, 0.25)])
def test_log_sf_and_isf_gradients_match_mpmath(shape, x):
    build_distribution = lambda shape: named.Gamma().from_params(shape=shape, rate=1.0)
    log_sf = lambda shape, x: mp.log(mp.gammainc(shape, x, mp.inf, regularized=True))
    differentiate = lambda x: np.array(
        [mp.diff(log_sf, (shape, x), order) for order in ((1, 0), (0, 1))], float
    )
    assert_allclose(
        jax.grad(lambda *args: build_distribution(args[0]).log_sf(args[1]), (0, 1))(shape, x),
        differentiate(x),
        rtol=1e-9,
    )
    point, gradient = jax.value_and_grad(lambda shape: build_distribution(shape).isf(1e-200))(shape)
    assert_allclose(gradient, -np.divide(*differentiate(float(point))), rtol=1e-9)


@pytest.mark.slow
def test_fixed_and_transformed_families_keep_closed_form_accuracy():
    standard_normal = ef.fix(named.Normal(), {"x^2": -0.5})([0.0])
    assert_allclose(
        [standard_normal.log_sf(50.0), standard_normal.isf(1e-100)],
        [stats.norm.logsf(50), stats.norm.isf(1e-100)],
    )
    gamma = named.Gamma().from_params(shape=2.0, rate=1.0)
    increasing, decreasing = (
        ef.transform(gamma, jnp.log, jnp.exp),
        ef.transform(gamma, jnp.reciprocal, jnp.reciprocal),
    )
    for distribution, oracle, points in (
        (increasing, lambda y: oracles.gamma_tails(2, mp.exp(y)), [-500, -30, 0.1, 4, 8]),
        (decreasing, lambda y: oracles.gamma_tails(2, 1 / y)[::-1], [1e-4, 0.02, 1, 1e9, 1e200]),
    ):
        points = np.array(points, float)
        assert_tails_close([getattr(distribution, name)(points) for name in METHODS], oracle, points, 1e-10)
        assert_inverses_close(
            distribution.quantile(LEVELS), distribution.isf(LEVELS), oracle, LEVELS, False, 1e-10
        )


def test_transform_direction_may_be_traced_or_batched():
    normal = named.Normal().from_params(mu=1.0, sigma=1.0)
    build_distribution = lambda scale: ef.transform(
        normal, lambda x: scale * x, lambda y: y / scale, ef.Real()
    )
    scales, expected = jnp.array([2.0, -2.0]), stats.norm([2, -2], 2).sf(40)
    assert_allclose(
        jax.jit(jax.vmap(lambda scale: build_distribution(scale).sf(40.0)))(scales), expected, rtol=1e-11
    )
    assert_allclose(jax.vmap(build_distribution)(scales).sf(40.0), expected, rtol=1e-11)


@pytest.mark.slow
def test_transformed_tail_is_nan_where_inverse_loses_precision():
    logit = lambda x: jnp.log(x) - jnp.log1p(-x)
    logistic = ef.transform(named.Beta().from_params(a=1.0, b=1.0), logit, jax.nn.sigmoid)
    y = np.array([-800.0, -40, 10, 33, 40])
    assert_allclose(logistic.cdf(y)[1:], stats.logistic.cdf(y[1:]))
    assert_allclose(logistic.log_cdf(y), [np.nan, *stats.logistic.logcdf(y[1:3]), np.nan, np.nan])
    assert_allclose(logistic.sf(y), [*stats.logistic.sf(y[:3]), np.nan, np.nan])
    assert_allclose(
        logistic.isf([0, 1e-30, 1e-5, 0.9, 1]), [np.inf, np.nan, *stats.logistic.isf([1e-5, 0.9, 1])]
    )
