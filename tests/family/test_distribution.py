import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import expfam_jax as ef

from families import beta, die, gamma, normal, normal_eta, poisson, quartic, von_mises, zeta

FACES = np.arange(1, 7)
REFERENCE_CASES = {
    "normal": (normal, normal_eta(36, 1), stats.norm(36, 1)),
    "narrow normal": (normal, normal_eta(10, 0.1), stats.norm(10, 0.1)),
    "gamma": (gamma, [147, -1], stats.gamma(148)),
    "singular gamma": (gamma, [-0.9, -3], stats.gamma(0.1, scale=1 / 3)),
    "beta": (beta, [1, 4], stats.beta(2, 5)),
    "poisson": (poisson, [np.log(3.5)], stats.poisson(3.5)),
    "wide poisson": (poisson, [np.log(2e5)], stats.poisson(2e5)),
    "die": (die, [0.3], stats.rv_discrete(values=(FACES, special.softmax(0.3 * FACES)))()),
}
parametrize_references = pytest.mark.parametrize(
    ("family", "eta", "reference"), REFERENCE_CASES.values(), ids=REFERENCE_CASES
)
LEVELS = np.array([1e-12, 1e-4, 0.1, 0.45, 0.9, 1 - 1e-6])


@pytest.mark.slow
@parametrize_references
def test_density_moments_and_entropy_match_scipy(family, eta, reference):
    distribution, x = family(eta), reference.ppf(LEVELS)
    if family.support.discrete:
        assert_allclose(distribution.log_prob(x), reference.logpmf(x), atol=1e-8)
        entropy = special.entr(reference.pmf(np.arange(300_000))).sum()
    else:
        assert_allclose(distribution.log_prob(x), reference.logpdf(x), atol=1e-8)
        entropy = reference.entropy()
    assert_allclose(
        [distribution.mean(), distribution.variance(), distribution.entropy()],
        [reference.mean(), reference.var(), entropy],
        rtol=1e-8,
    )


@pytest.mark.slow
@parametrize_references
def test_cdf_and_quantile_match_scipy(family, eta, reference):
    distribution, x = family(eta), reference.ppf(LEVELS)
    assert_allclose(distribution.cdf(x), reference.cdf(x), rtol=1e-7)
    assert_allclose(distribution.quantile(LEVELS), x, rtol=1e-7)
    assert_allclose(distribution.quantile(distribution.cdf(x)), x, rtol=1e-7)
    assert_allclose(
        distribution.cdf([-np.inf, -1e300, 1e300, np.inf, np.nan, -np.inf]), [0, 0, 1, 1, np.nan, 0]
    )
    assert_allclose(
        distribution.quantile([0, 1, -0.1, 1.1, np.nan, 0])[:5],
        [*reference.support(), np.nan, np.nan, np.nan],
    )


@pytest.mark.slow
@parametrize_references
def test_samples_pass_kolmogorov_smirnov_test(family, eta, reference):
    draws = np.asarray(family(eta).sample(jax.random.key(0), 20_000))
    lower_cdf = reference.cdf(draws - 1 if family.support.discrete else draws)
    uniform = lower_cdf + np.random.default_rng(0).random(len(draws)) * (reference.cdf(draws) - lower_cdf)
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3


@pytest.mark.slow
@given(st.floats(-30, 30), st.floats(-30, 30))
def test_density_on_circle_integrates_to_one(a, b):
    x = np.linspace(0, 2 * np.pi, 400, endpoint=False)
    assert_allclose(2 * np.pi * von_mises([a, b]).prob(x).mean(), 1, rtol=1e-9)


def test_density_on_interval_integrates_to_one():
    x = np.linspace(2, 10, 1025)
    power_law = ef.Family(jnp.log, ef.Interval(2, 10))(-2.5)
    assert_allclose(integrate.romb(np.asarray(power_law.prob(x)), x[1] - x[0]), 1, rtol=1e-10)


def test_concentrated_von_mises_density_is_periodic():
    assert_allclose(von_mises([800, 0]).prob([0.1, 0.1 + 6 * np.pi]), 0.2073272544)


def test_density_is_zero_outside_support():
    assert_allclose(gamma([1, -1]).log_prob([-1, np.inf, np.nan]), [-np.inf, -np.inf, np.nan])
    assert poisson(0.0).prob([-1, 0.5]).tolist() == [0, 0]
    assert die(0.0).prob(7) == 0


def test_zero_eta_cancels_infinite_statistic():
    assert_allclose(gamma([0, -1]).prob(0), 1)
    assert_allclose(beta([0, 0]).prob([0, 1]), 1)


def test_log_prob_gradient_is_correct_at_zero_eta():
    gradient = jax.grad(lambda eta: beta(eta).log_prob(jnp.array([0.5, 0.5])).sum())(jnp.zeros(2))
    assert_allclose(gradient, 0.6137056389)


def test_truncation_to_extreme_tail_is_accurate():
    squares = ef.features.polynomial(2)
    assert_allclose(
        ef.Family(squares, ef.Interval(-20, -1))(normal_eta(1.35, 0.01)).log_prob(-15),
        -1308989.935,
        atol=1e-3,
    )
    assert_allclose(
        ef.Family(squares, ef.Interval(-np.inf, 0))(normal_eta(1.8, 1.2)).variance(), 0.2153470947
    )


@pytest.mark.slow
def test_divergent_moments_are_not_finite():
    exponents = np.array([[1.1], [2.0], [2.5]])
    assert_allclose(zeta(-exponents).mean(), [np.inf, np.inf, special.zeta(1.5) / special.zeta(2.5)])
    assert np.isposinf(zeta(-exponents).variance()).all()
    assert np.isnan(ef.Family(lambda x: jnp.log1p(x**2), ef.Real())(-1.0).mean())


def test_cdf_of_heavy_tailed_zeta_matches_scipy():
    x = np.array([1, 30, 1e3, 1e7, 1e14, 1e100])
    assert_allclose(zeta(-1.1).cdf(x), 1 - special.zeta(1.1, x + 1) / special.zeta(1.1), atol=1e-9)


def test_expect_matches_closed_forms():
    actual = normal([0, -0.5]).expect(lambda x: jnp.array([[jnp.exp(x), x > 1], [jnp.abs(x), 1]]))
    assert_allclose(actual, [[np.exp(0.5), stats.norm.sf(1)], [np.sqrt(2 / np.pi), 1]], rtol=1e-7)


@pytest.mark.slow
def test_divergent_eta_gives_nan():
    distribution = normal([0, 0.5])
    assert np.isnan([distribution.log_prob(0), distribution.mean(), distribution.entropy()]).all()
    assert np.isnan(distribution.cdf(LEVELS)).all()
    assert np.isnan(distribution.sample(jax.random.key(0), 6)).all()


def test_arguments_broadcast_against_the_batch():
    means, x = np.array([[0.0], [1.0]]), np.array([-1.0, 0.0, 2.0]) + np.zeros((4, 1, 1))
    distributions = normal(normal_eta(means, 1.0))
    assert_allclose(distributions.log_prob(x), stats.norm(means).logpdf(x))
    assert_allclose(distributions.cdf(x), stats.norm(means).cdf(x))


@pytest.mark.slow
def test_batch_built_under_vmap_keeps_its_endpoints():
    highs = jnp.array([1.0, 2.0, 3.0])
    distributions = jax.vmap(lambda high: ef.Family(lambda x: x, ef.Interval(0, high))(0.0))(highs)
    draws = distributions.sample(jax.random.key(0), (500,))
    assert draws.shape == (500, 3)
    assert_allclose(draws.max(axis=0), highs, rtol=0.02)
    assert_allclose(distributions.prob(1.5), [0, 1 / 2, 1 / 3])


@pytest.mark.slow
def test_quantile_gradient_matches_closed_form():
    gradient = jax.jit(jax.grad(lambda eta: normal(eta).quantile(0.9)))(jnp.array([0.0, -0.5]))
    assert_allclose(gradient, [1, stats.norm.ppf(0.9)], rtol=1e-7)


def test_vector_points_have_mean_and_samples_but_no_cdf():
    corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    distribution = ef.Family(lambda x: x, ef.Finite(corners))([1.0, -2.0])
    assert_allclose(distribution.mean(), special.expit([1, -2]))
    assert_allclose(
        distribution.sample(jax.random.key(1), 4000).mean(axis=0), special.expit([1, -2]), atol=0.03
    )
    with pytest.raises(ValueError, match="points that are numbers"):
        distribution.cdf(0)


@pytest.mark.slow
def test_kl_matches_closed_form_within_and_between_families():
    assert_allclose(
        ef.kl(normal(normal_eta([0, 1], 1)), normal(normal_eta(1, 2))), np.log(2) + np.array([2, 1]) / 8 - 0.5
    )
    exponential = ef.Family(lambda x: x, ef.Positive())(-1.0)
    assert_allclose(ef.kl(gamma([2, -1]), exponential), 3 - stats.gamma(3).entropy())
    with pytest.raises(ValueError, match="one support"):
        ef.kl(normal([0, -1]), exponential)


def test_kl_is_infinite_where_q_has_no_mass():
    weighted_die = ef.Family(lambda x: x, ef.Finite(FACES, [0, 1, 1, 1, 1, 1]))(0.0)
    assert ef.kl(die(0.0), weighted_die) == np.inf
    assert_allclose(ef.kl(weighted_die, die(0.0)), np.log(6 / 5))


@pytest.mark.slow
def test_kl_from_observations_uses_empirical_distribution():
    expected = special.rel_entr([0.5, 0.25, 0.25], stats.poisson(1).pmf([0, 1, 4])).sum()
    assert_allclose(ef.kl([[0, 4, 1, 0], [0, 0, 0, 0]], poisson(0.0)), [expected, 1])
    assert_allclose(ef.kl([0, 1, 4, np.nan], poisson(0.0), weights=[2, 1, 1, 0]), expected)
    with pytest.raises(ValueError, match="no density"):
        ef.kl([0.1, 0.2], normal([0, -1]))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [0.05, 3.0])
def test_interpolated_quantiles_match_scipy(shape):
    q = np.append(np.random.default_rng(0).random(30_000), [0, 1e-12, 1 - 1e-7, 1, np.nan])
    assert_allclose(gamma([shape - 1, -1]).quantile(q), stats.gamma(shape).ppf(q), rtol=1e-8)


@pytest.mark.slow
def test_interpolated_quantiles_invert_bimodal_cdf():
    distribution, q = quartic([0.1, 8, 0, -1]), np.random.default_rng(0).random(30_000)
    assert_allclose(distribution.cdf(distribution.quantile(q)), q, atol=1e-11)
