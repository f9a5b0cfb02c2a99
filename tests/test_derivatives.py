"""Forward and reverse mode to second order, under jit and vmap, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import logsumexp, ndtr, ndtri
from numpy.testing import assert_allclose

import expfam_jax as ef

from families import gamma, normal

pytestmark = pytest.mark.slow


def assert_same_derivatives(function, compute_expected, points, outer=jax.jacfwd, inner=jax.jacrev):
    def compute_derivatives(function):
        differentiate = lambda point: (inner(function)(point),) * 2
        return jax.jit(jax.vmap(outer(differentiate, has_aux=True)))(jnp.array(points))

    for actual, expected in zip(
        compute_derivatives(function), compute_derivatives(compute_expected), strict=True
    ):
        assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


def test_log_prob_derivatives_in_eta_and_bounds():
    def compute_log_prob(point):
        eta, low, high = point
        return ef.Family(lambda x: x**2, ef.Interval(low, high))(eta).log_prob(0.5)

    def compute_expected(point):
        eta, low, high = point
        inverse_std = jnp.sqrt(-2 * eta)
        return eta / 4 - jnp.log(
            np.sqrt(2 * np.pi) / inverse_std * (ndtr(inverse_std * high) - ndtr(inverse_std * low))
        )

    points = [[-0.5, -1, 2], [-3, 0.2, 0.9]]
    assert_same_derivatives(compute_log_prob, compute_expected, points, outer=jax.jacrev, inner=jax.jacfwd)


def test_log_prob_derivatives_in_network_weights():
    def apply_network(weights, x):
        return weights[2:] @ jnp.tanh(weights[:2] * x + jnp.array([0.3, -1.0]))

    def compute_log_prob(weights):
        return ef.Family(lambda x: [apply_network(weights, x), x**2], ef.Real())([2.0, -0.5]).log_prob(0.7)

    def compute_on_grid(weights):
        compute_exponent = lambda x: 2 * apply_network(weights, x) - x**2 / 2
        return (
            compute_exponent(0.7)
            - logsumexp(jax.vmap(compute_exponent)(jnp.linspace(-12, 12, 2401)))
            - np.log(0.01)
        )

    assert_same_derivatives(compute_log_prob, compute_on_grid, [[1, -2, 0.5, 1], [0.3, 1, -1, 2]])


def test_quantile_and_sample_derivatives_in_eta():
    key = jax.random.key(0)
    standard_draws = normal([0.0, -0.5]).sample(key, 2)

    def compute_actual(eta):
        return jnp.append(normal(eta).sample(key, 2), normal(eta).quantile(0.9))

    def compute_expected(eta):
        return -eta[0] / (2 * eta[1]) + jnp.append(standard_draws, ndtri(0.9)) / jnp.sqrt(-2 * eta[1])

    assert_same_derivatives(compute_actual, compute_expected, [[1.0, -0.3], [-4.0, -2.0]])


def test_fit_derivatives_in_data_weights_and_moments():
    half_normal = ef.Family(lambda x: x**2, ef.Positive())

    def compute_actual(point):
        result = ef.fit(half_normal, point[:2], weights=point[2:])
        return jnp.concatenate([result.eta, result.stderr, ef.maxent(half_normal, point[0]).eta])

    def compute_expected(point):
        eta = -0.5 / jnp.average(point[:2] ** 2, weights=point[2:])
        return jnp.array([eta, -eta * jnp.sqrt(2 / point[2:].sum()), -0.5 / point[0]])

    assert_same_derivatives(compute_actual, compute_expected, [[1.0, 2, 3, 1], [0.5, 7, 1, 1]])


def test_masked_batch_element_adds_nothing_to_shared_gradient():
    etas, x = jnp.array([[1.0, -1.0], [1.0, 1.0], [np.nan, -1.0]]), 2.0

    def sum_log_probs(scale, family):
        values = family(jnp.nan_to_num(etas) * scale + 0 * etas).log_prob(x)
        return jnp.where(jnp.isfinite(values), values, 0).sum()

    def compute_expected(scale):
        return jax.scipy.stats.gamma.logpdf(x, scale + 1, scale=1 / scale)

    gamma_with_breakpoint = ef.Family(gamma.statistics, ef.Positive(breakpoints=[1.0]))
    for family in gamma, gamma_with_breakpoint:
        assert_allclose(jax.grad(sum_log_probs)(1.5, family), jax.grad(compute_expected)(1.5))
        assert np.isnan(jax.grad(family.log_partition)(etas[1])).all()
