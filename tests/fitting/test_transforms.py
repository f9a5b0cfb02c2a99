import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import expfam_jax as ef

from families import bimodal, categorical, normal, normal_eta, quartic


@pytest.mark.slow
def test_jit_and_vmap_run_every_stage_without_raising():
    x = bimodal((40, 100))
    x[0, 5], x[1], x[2] = np.nan, 1.0, np.random.default_rng(0).standard_t(3, 100)
    eager = ef.fit(quartic, x, throw=False)
    compiled = jax.jit(jax.vmap(functools.partial(ef.fit, quartic)))(x)
    assert compiled.status.tolist() == eager.status.tolist() == [3, 4] + [0] * 38
    assert_allclose(compiled.eta, eager.eta, rtol=1e-7)
    assert_allclose(compiled.stderr, eager.stderr, rtol=1e-6)
    assert "Row 5" in compiled[0].message
    assert compiled.distribution.log_prob(0.0).shape == (40,)


@pytest.mark.slow
def test_constant_data_under_jit_and_nested_vmap():
    x = np.array([[[0, 1, 2, 2]] * 3, [[0, 0, 1, 2]] * 3])
    expected = np.log([[[1, 2]] * 3, [[0.5, 0.5]] * 3])
    assert_allclose(jax.jit(lambda: ef.fit(categorical, x).eta)(), expected, atol=1e-12)
    assert_allclose(jax.vmap(jax.vmap(lambda x: ef.fit(categorical, x).eta))(x), expected, atol=1e-12)


def test_vmap_over_arrays_captured_by_statistics():
    def fit_scaled(scale):
        return ef.fit(ef.Family(lambda x: scale * x, ef.Finite([0, 1])), [0, 1, 1, 1])

    results = jax.vmap(fit_scaled)(jnp.array([1.0, 2.0]))
    assert_allclose(results.eta[:, 0], np.log(3) / np.array([1, 2]))
    assert_allclose(results[1].distribution.prob(1), 0.75)


@pytest.mark.slow
def test_derivatives_in_data_and_weights():
    def combine_outputs(eta, loglik, stderr):
        return eta[0] + 2 * eta[1] + loglik + stderr

    def compute_actual(x, weights):
        result = ef.fit(normal, x, weights=weights)
        return combine_outputs(result.eta, result.loglik, result.stderr[1])

    def compute_expected(x, weights):
        n, mean = weights.sum(), jnp.average(x, weights=weights)
        variance = jnp.average((x - mean) ** 2, weights=weights)
        loglik = -n / 2 * (jnp.log(2 * jnp.pi * variance) + 1)
        return combine_outputs([mean / variance, -0.5 / variance], loglik, jnp.sqrt(0.5 / n) / variance)

    arguments = jnp.array([0.3, -1.0, 2.0, 0.7]), jnp.array([1.0, 2.0, 0.0, 3.0])
    assert_allclose(
        jax.grad(compute_actual, (0, 1))(*arguments),
        jax.grad(compute_expected, (0, 1))(*arguments),
        rtol=1e-7,
        atol=1e-9,
    )


def test_second_derivative_in_moments():
    family = ef.Family(lambda x: x, ef.Finite([0, 1]))
    hessian = jax.hessian(lambda p: ef.maxent(family, p).eta[0])(0.2)
    assert_allclose(hessian, 1 / 0.8**2 - 1 / 0.2**2)


def test_failed_batch_element_keeps_shared_gradient_finite():
    def sum_estimates(scale):
        results = ef.fit(
            ef.Family(lambda x: scale * x, ef.Finite([0, 1])), [[0, 1, 1], [0, np.nan, 1]], throw=False
        )
        return jnp.where(results.ok, results.eta[:, 0] + results.stderr[:, 0], 0).sum()

    assert_allclose(jax.grad(sum_estimates)(2.0), -(special.logit(2 / 3) + np.sqrt(1.5)) / 4)


def test_summary_is_differentiable():
    gradient = jax.grad(lambda x: ef.summarize(normal, x).moments[1])(jnp.array([1.0, 3.0]))
    assert_allclose(gradient, [1, 3])


def test_different_lengths_share_compiled_programs():
    traces = []

    def statistics(x):
        traces.append(x)
        return [x, x**2]

    family, rng, retrace_count = ef.Family(statistics, ef.Real()), np.random.default_rng(0), 0
    for length in range(10, 2010, 10):
        x, trace_count = rng.normal(size=length), len(traces)
        assert_allclose(ef.fit(family, x).eta, normal_eta(x.mean(), x.std()), atol=1e-8)
        retrace_count += len(traces) > trace_count
    assert retrace_count <= 2


def test_fit_lowers_for_cuda_without_callbacks():
    lowered = (
        jax.jit(lambda x: ef.fit(normal, x).eta)
        .trace(jnp.ones((40, 100)))
        .lower(lowering_platforms=("cuda",))
    )
    assert "callback" not in lowered.as_text()
