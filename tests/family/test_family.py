import math
import pickle

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef

from families import beta, gamma, normal, normal_eta, poisson, quartic, zeta


@given(st.floats(-40, 40), st.floats(-300, 300))
def test_normal_cumulants_are_accurate_at_any_scale(log_sd, offset):
    sd = 10**log_sd
    eta = normal_eta(offset * sd, sd)
    assert_allclose(
        normal.log_partition(eta), offset**2 / 2 + math.log(sd * math.sqrt(math.tau)), rtol=1e-13, atol=1e-9
    )
    assert_allclose(normal.moments(eta)[0] / sd, offset, atol=1e-7)
    assert_allclose(normal.fisher(eta)[0, 0], sd**2, rtol=1e-7)


@given(st.floats(-2.5, 6), st.floats(-30, 30))
def test_gamma_cumulants_are_accurate_at_any_shape_and_rate(log_shape, log_rate):
    eta = [10**log_shape - 1, -(10**log_rate)]
    shape, rate = eta[0] + 1, -eta[1]
    assert_allclose(
        gamma.log_partition(eta), special.gammaln(shape) - shape * np.log(rate), rtol=1e-13, atol=1e-7
    )
    assert_allclose(np.diag(gamma.fisher(eta)), [special.polygamma(1, shape), shape / rate**2], rtol=1e-6)


@given(st.lists(st.floats(-3, 3), min_size=3, max_size=3), st.floats(0.01, 3))
def test_fisher_is_positive_semidefinite(lower_coefficients, leading):
    fisher = np.asarray(quartic.fisher([*lower_coefficients, -leading]))
    scale = np.sqrt(np.diag(fisher))
    assert np.array_equal(fisher, fisher.T)
    assert np.linalg.eigvalsh(fisher / np.outer(scale, scale)).min() > -1e-12


def test_check_distinguishes_divergent_from_inaccurate():
    etas = [[0, -0.5], [0, 0.5], normal_eta(1e9, 1), [np.nan, -1]]
    check = normal.check(etas)
    assert check.status.tolist() == [
        ef.Status.OK,
        ef.Status.DIVERGENT,
        ef.Status.INACCURATE,
        ef.Status.INACCURATE,
    ]
    assert check.error[0] < 1e-9
    assert check.error[2] > 1e-3
    assert_allclose(normal.log_partition(etas), [math.log(math.tau) / 2, np.inf, np.nan, np.nan])
    assert np.isnan(normal.moments(etas)[1:]).all()


@pytest.mark.slow
def test_third_derivatives_match_closed_form_under_jit_and_vmap():
    def compute_closed_form(eta):
        return gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1])

    def compute_third_derivatives(function):
        return jax.jit(jax.vmap(jax.jacrev(jax.hessian(function))))(jnp.array([[1.5, -1.0], [-0.7, -20.0]]))

    assert_allclose(
        compute_third_derivatives(gamma.log_partition),
        compute_third_derivatives(compute_closed_form),
        rtol=1e-8,
        atol=1e-10,
    )


@pytest.mark.slow
def test_gradient_is_infinite_for_infinite_moment():
    levy = ef.Family(lambda x: [1 / x, x], ef.Positive(), lambda x: -1.5 * jnp.log(x))
    assert_allclose(jax.grad(levy.log_partition)(jnp.array([-0.5, 0.0])), [1, np.inf])


@pytest.mark.slow
def test_log_partition_is_differentiable_in_endpoint_and_closure_array():
    def compute_log_partition(arguments):
        scale, high = arguments
        return ef.Family(lambda x: [scale * x, x > 1], ef.Interval(0, high)).log_partition([-1.0, 0.5])

    def compute_closed_form(arguments):
        scale, high = arguments
        return jnp.log(
            (1 - jnp.exp(-scale) + jnp.exp(0.5) * (jnp.exp(-scale) - jnp.exp(-scale * high))) / scale
        )

    points = jnp.array([[0.7, 2.0], [0.1, 3.0]])
    assert_allclose(
        jax.jit(jax.vmap(jax.grad(compute_log_partition)))(points),
        jax.vmap(jax.grad(compute_closed_form))(points),
        rtol=1e-8,
    )


@pytest.mark.slow
def test_kink_at_center_of_symmetric_density_is_resolved():
    assert_allclose(
        ef.Family(jnp.abs, ef.Real()).log_partition([[-1], [-30]]), np.log([2, 2 / 30]), rtol=1e-8
    )


def test_divergence_beyond_largest_float_is_detected():
    family = ef.Family(lambda x: [x, x * jnp.log1p(x)], ef.Positive())
    assert not np.isfinite(family.log_partition([-1, 1e-4]))


def test_divergence_at_endpoint_with_negligible_density_is_detected():
    family = ef.Family(lambda x: [x, jnp.log1p(-x)], ef.Interval(0, 1))
    actual = family.log_partition([[-1000, -1.01], [-1000, -1], [-1000, -0.5]])
    assert actual[0] == np.inf
    assert not np.isfinite(actual[1])
    assert_allclose(actual[2], np.log(2 * special.hyp1f1(1, 1.5, -1000)), rtol=1e-9)


def test_methods_broadcast():
    etas = normal_eta(np.arange(6.0).reshape(2, 3), 2.0)
    assert_allclose(normal.moments(etas)[..., 0], np.arange(6).reshape(2, 3), atol=1e-9)
    assert normal.fisher(etas).shape == (2, 3, 2, 2)
    assert_allclose(normal.statistics([[1, 2]]), [[[1, 1], [2, 4]]])


def test_log_partition_is_finite_where_z_overflows():
    assert_allclose(poisson.log_partition(math.log(800)), 800, rtol=1e-13)


def test_log_beta_avoids_cancellation():
    assert_allclose(beta.log_partition([2, 1e20]), -137.4619584, atol=1e-7)
    # With the shapes exchanged, the mass lies between 1 and the largest float below it.
    assert np.isnan(beta.log_partition([1e20, 2]))


def test_gradient_is_accurate_where_exp_of_logits_overflows():
    family = ef.Family(ef.features.indicator([0, 1, 2]), ef.Integers(0, 2))
    assert_allclose(jax.grad(family.log_partition)(jnp.array([800.0, 810, 0]))[0], 4.53978687e-5)


@pytest.mark.parametrize("exponent", [1.001, 1.5, 30])
def test_zeta_log_partition_matches_mpmath(exponent):
    assert_allclose(zeta.log_partition(-exponent), float(mpmath.log(mpmath.zeta(exponent))), atol=1e-9)


@pytest.mark.slow
def test_short_period_on_integers_is_not_interpolated():
    periodic = ef.Family(lambda x: [x, x % 10 == 0], ef.Integers(), lambda x: -gammaln(x + 1))
    x = np.arange(20_000)
    expected = 1e4 + np.log(stats.poisson(1e4).pmf(x) @ np.exp(x % 10 == 0))
    assert_allclose(periodic.log_partition([np.log(1e4), 1]), expected, atol=1e-8)
    assert np.isnan(periodic.log_partition([np.log(1e8), 1]))


@pytest.mark.slow
def test_base_measure_with_zero_region_and_overflow_is_integrated():
    def log_base(x):
        return jnp.where((x > 1) & (x < 2), -jnp.inf, -0.51 * jnp.log1p(x**2))

    family = ef.Family(jnp.tanh, ef.Real(), log_base)
    expected = special.beta(0.5, 0.01) - float(mpmath.quad(lambda x: (1 + x * x) ** -0.51, [1, 2]))
    assert_allclose(family.log_partition(0.0), np.log(expected), atol=1e-8)


@pytest.mark.slow
def test_nan_statistics_inside_support_give_inaccurate_status():
    family = ef.Family(lambda x: [jnp.sqrt(x), x**2], ef.Real())
    assert family.check([0.1, -1]).status == ef.Status.INACCURATE


def test_repeated_names_keep_every_parameter():
    family = ef.Family(lambda x: [x, x**2], ef.Finite([0, 1, 2]), names=["power", "power"])
    assert family([1.0, 2.0]).params == {"power": 1, "power (2)": 2}


def test_family_survives_pickle_round_trip():
    family = pickle.loads(pickle.dumps(ef.Family(ef.features.polynomial(2), ef.Finite([0, 1]))))
    assert_allclose(family.log_partition([1, 1]), math.log(1 + math.e**2))


@pytest.mark.parametrize(
    "statistics",
    [math.log, np.log, lambda x: x if x > 0 else -x, lambda x: None, lambda x: x[0], lambda x: 1j * x],
)
def test_untraceable_statistics_raise(statistics):
    with pytest.raises(TypeError, match="JAX cannot trace statistics"):
        ef.Family(statistics, ef.Real())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ef.Family(lambda x: x, ef.Real), "support must be"),
        (lambda: ef.Family([1, 2], ef.Real()), "must be a function"),
        (lambda: ef.Family(lambda x: [], ef.Real()), "at least one statistic"),
        (lambda: ef.Family(lambda x: x, ef.Real(), lambda x: [x, x]), "log_base must return one number"),
        (lambda: ef.Family(lambda x: x, ef.Real(), names=["a", "b"]), "1 statistics, but 2 names"),
        (lambda: ef.Family(lambda x: x * jnp.ones(2000), ef.Finite(np.arange(10**5))), "the limit is"),
        (lambda: normal.log_partition([1, 2, 3]), "each of the 2 statistics"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
