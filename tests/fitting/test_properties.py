import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats

import expfam_jax as ef

from families import beta, bimodal, gamma, normal, normal_eta, poisson, quartic, von_mises

SEEDS = st.integers(0, 2**31)
SAMPLERS = {
    "quartic": (quartic, lambda rng, shape: bimodal(shape, rng)),
    "gamma": (gamma, lambda rng, shape: rng.gamma(rng.uniform(0.5, 9), 3, shape)),
    "beta": (beta, lambda rng, shape: rng.beta(*rng.uniform(1, 9, 2), shape)),
    "von mises": (von_mises, lambda rng, shape: rng.vonmises(rng.uniform(-4, 4), rng.uniform(0, 50), shape)),
    "poisson": (poisson, lambda rng, shape: rng.poisson(10 ** rng.uniform(0, 5), shape)),
}
parametrize_samplers = pytest.mark.parametrize(("family", "sampler"), SAMPLERS.values(), ids=SAMPLERS)


@pytest.mark.slow
@parametrize_samplers
@given(seed=SEEDS)
def test_moments_match_at_estimate(family, sampler, seed):
    x = sampler(np.random.default_rng(seed), 80)
    result, statistics = ef.fit(family, x), np.asarray(family.statistics(x))
    assert_allclose(
        (family.moments(result.eta) - statistics.mean(axis=0)) / statistics.std(axis=0), 0, atol=1e-7
    )
    assert_allclose(result.loglik, result.distribution.log_prob(x).sum(), atol=1e-6)
    assert_allclose(result.cov, np.linalg.inv(80 * family.fisher(result.eta)), rtol=1e-6, atol=1e-9)


@pytest.mark.slow
@parametrize_samplers
def test_batch_equals_loop(family, sampler):
    x = sampler(np.random.default_rng(0), (4, 10, 80))
    batch = ef.fit(family, x)
    assert batch.eta.shape == (4, 10, family.size)
    for index in np.ndindex(4, 10):
        single = ef.fit(family, x[index])
        assert_allclose((batch[index].eta - single.eta) / single.stderr, 0, atol=1e-7)
        assert_allclose(batch[index].stderr, single.stderr, rtol=1e-7)
        assert_allclose(batch[index].loglik, single.loglik, atol=1e-6)


@parametrize_samplers
@given(seed=SEEDS)
def test_weights_equal_repetition(family, sampler, seed):
    rng = np.random.default_rng(seed)
    x, counts = sampler(rng, 60), rng.integers(0, 4, 60)
    weighted, repeated = (
        ef.fit(family, np.where(counts > 0, x, np.nan), weights=counts),
        ef.fit(family, np.repeat(x, counts)),
    )
    for name in ("eta", "stderr", "loglik", "n", "bic"):
        assert_allclose(getattr(weighted, name), getattr(repeated, name), rtol=1e-8, atol=1e-10)


@given(st.floats(-50, 50), st.floats(-20, 20))
def test_fit_is_equivariant_under_shift_and_scale(shift, log_scale):
    x, scale = bimodal(80), 10**log_scale
    transformed = ef.fit(quartic, scale * (x + shift)).distribution
    assert_allclose(
        transformed.log_prob(scale * (x + shift)) + np.log(scale),
        ef.fit(quartic, x).distribution.log_prob(x),
        atol=1e-7,
    )


def test_fit_is_invariant_under_rescaled_statistics():
    x = bimodal(80)
    rescaled = ef.fit(ef.Family(lambda x: [x, 1e6 * x**2, 1e-9 * x**3, x**4], ef.Real()), x)
    expected = ef.fit(quartic, x)
    assert_allclose(rescaled.eta * np.array([1, 1e6, 1e-9, 1]), expected.eta, rtol=1e-9)
    assert rescaled.steps == expected.steps


def test_three_point_gamma_fit_matches_reference():
    eta = ef.fit(gamma, [1, 2, 3]).eta
    assert_allclose([eta[0] + 1, -1 / eta[1]], [5.375209484, 0.372078522])


def test_normal_inference_matches_closed_form():
    x = np.random.default_rng(0).normal(3, 2, 50)
    result, loglik = ef.fit(normal, x), stats.norm(x.mean(), x.std()).logpdf(x).sum()
    assert_allclose(result.eta, normal_eta(x.mean(), x.std()))
    assert_allclose(
        [result.loglik, result.aic, result.bic], [loglik, 4 - 2 * loglik, 2 * np.log(50) - 2 * loglik]
    )
    stderr = np.sqrt(0.5 / 50) / x.var()
    assert_allclose(result.confint(0.9)[1], stats.norm(-0.5 / x.var(), stderr).interval(0.9))
    assert_allclose(result.params["x^2"], -0.5 / x.var())
    assert all(
        fragment in str(result)
        for fragment in ("x^2", "std. error", "log likelihood", "AIC", "BIC", "OK", f"{stderr:.6g}")
    )


@given(st.floats(-100, 100), st.floats(-8, 8))
def test_maxent_converges_at_any_scale_without_init(offset, log_std):
    std = 10**log_std
    result = ef.maxent(normal, [offset * std, (offset**2 + 1) * std**2])
    assert_allclose(result.eta * np.array([std, std**2]), [offset, -0.5], rtol=1e-7, atol=1e-8)


def test_maxent_with_base_measure_and_sample_size():
    result = ef.maxent(poisson, [[2.0], [700.0]], n=10)
    assert_allclose(result.eta[:, 0], np.log([2, 700]))
    assert_allclose(result.stderr[:, 0], (10 * np.array([2, 700])) ** -0.5)
    assert np.isnan(result.loglik).all()


@pytest.mark.parametrize("seed", range(6))
def test_heavy_tailed_fit_with_distant_mode_matches_moments(seed):
    x = np.random.default_rng(seed).standard_t(4, 200)
    result = ef.fit(quartic, x)
    exponent = np.polynomial.Polynomial([0, *result.eta])
    modes = np.sort(exponent.deriv().roots().real)
    breakpoints = np.unique([-1e5, 1e5, *(modes[:, None] + [-30, 0, 30]).ravel()])
    integrand = lambda t: t ** np.arange(5) * np.exp(exponent(t))
    integrals = integrate.quad_vec(
        integrand, breakpoints[0], breakpoints[-1], points=breakpoints[1:-1], epsrel=1e-10
    )[0]
    assert_allclose(
        integrals[1:] / integrals[0], np.mean(x[:, None] ** np.arange(1, 5), axis=0), rtol=1e-6, atol=1e-7
    )


@pytest.mark.slow
@parametrize_samplers
def test_merged_summaries_equal_single_fit(family, sampler):
    x = sampler(np.random.default_rng(1), 90)
    empty = ef.summarize(family, [np.nan], weights=[0])
    merged = sum(
        [empty, ef.summarize(family, x[:1]), ef.summarize(family, x[1:30]), ef.summarize(family, x[30:])]
    )
    assert merged.n == 90
    assert_allclose(merged.moments, family.statistics(x).mean(axis=0), rtol=1e-13)
    for name in ("eta", "stderr", "loglik"):
        assert_allclose(getattr(ef.fit(family, merged), name), getattr(ef.fit(family, x), name), rtol=1e-8)


def test_summary_of_another_family_raises():
    with pytest.raises(ef.FitError, match="other statistics"):
        ef.fit(gamma, ef.summarize(normal, [1.0, 2.0, 4.0]))
    with pytest.raises(ValueError, match="cannot merge"):
        ef.summarize(gamma, [1.0]) + ef.summarize(normal, [1.0])


def test_kink_at_center_of_symmetric_data():
    assert_allclose(ef.fit(ef.Family(jnp.abs, ef.Real()), [-2, -1, 1, 2]).eta, -1 / 1.5, rtol=1e-8)


@pytest.mark.slow
def test_closed_form_is_verified_against_integral():
    def create_exponential(offset):
        return ef.Family(
            jnp.positive, ef.Positive(), log_partition=jax.tree_util.Partial(compute_log_partition, offset)
        )

    compute_log_partition = lambda offset, eta: offset - jnp.log(-eta[0])
    assert_allclose(ef.fit(create_exponential(0.0), [1, 3]).eta, [-0.5])
    with pytest.raises(ef.FitError, match="log_partition differs"):
        ef.fit(create_exponential(0.01), [1, 3])
