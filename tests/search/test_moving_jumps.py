"""A derivative in a parameter that moves a jump has the boundary term, or is NaN."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate

import expfam_jax as ef

pytestmark = pytest.mark.slow


def test_gradient_on_a_sphere_is_exact_or_nan():
    """x[0] is uniform on [-1, 1]. The first jump is listed, and the second depends on two coordinates."""

    def compute_log_z(params):
        threshold, radius, scale, knot = params

        def compute_statistic(x):
            height = x[0] + 1e-30 * x[1]
            ramp = jnp.where(height > knot, height - knot, 0)
            return (x[0] > threshold) + scale * (jnp.hypot(x[1], x[2]) < radius) + ramp

        return ef.Family(compute_statistic, ef.Sphere(3)).log_partition(1.0)

    def integrate_density(weigh):
        integrand = lambda z: weigh(z) * np.exp((z > 0.3) + 0.5 * (abs(z) > 0.8) + max(z + 0.4, 0))
        return integrate.quad(integrand, -1, 1, points=[-0.8, -0.4, 0.3, 0.8])[0]

    log_z, gradient = jax.jit(jax.value_and_grad(compute_log_z))(np.array([0.3, 0.6, 0.5, -0.4]))
    mass = integrate_density(np.ones_like)
    expected = [
        -math.expm1(1) * math.exp(0.7),
        np.nan,
        integrate_density(lambda z: abs(z) > 0.8),
        -integrate_density(lambda z: z > -0.4),
    ]
    assert_allclose(log_z, math.log(math.tau * mass), rtol=0, atol=3e-7)
    assert_allclose(gradient, np.array(expected) / mass, rtol=1e-4)


def test_gradient_includes_jumps_that_are_unlisted_or_lie_on_a_kink():
    """Periodic bins beyond the listed ones, a step at a fixed kink, and a step that a pole makes."""

    def compute_statistic(numpy, params, x):
        steps = ((x - params[0]) % 1 < 0.3) + 1.0 * (x > params[1]) + numpy.arctan(1 / (x - params[2]))
        return steps - 8 * (x - 5000) ** 2 - abs(x - 5000)

    def compute_log_z(params):
        return ef.Family(lambda x: compute_statistic(jnp, params, x), ef.Positive()).log_partition(1.0)

    def compute_expected_log_z(params):
        points = [5000, *params[1:], *(np.arange(4997, 5003)[:, None] + params[0] + [0, 0.3]).ravel()]
        density = lambda x: np.exp(compute_statistic(np, params, x))
        return math.log(integrate.quad(density, 4997, 5003, points=points, epsabs=1e-12, limit=200)[0])

    params = np.array([0.2, 5000, 4999.9])
    log_z, gradient = jax.jit(jax.value_and_grad(compute_log_z))(params)
    differences = [
        compute_expected_log_z(params + step) - compute_expected_log_z(params - step)
        for step in 1e-5 * np.eye(3)
    ]
    assert_allclose(log_z, compute_expected_log_z(params), rtol=0, atol=1e-8)
    assert_allclose(gradient, np.array(differences) / 2e-5, rtol=1e-4)


def test_gradient_in_the_scale_of_an_unrefined_jump_is_nan():
    """With a scale of 0 the density is smooth, so the mesh does not resolve the edge of the disc."""

    def compute_log_z(params):
        scale, precision = params
        log_base = lambda x: scale * (jnp.sum(x**2) < 0.75) - precision * jnp.sum(x**2) / 2
        return ef.Family(lambda x: x, ef.Real(2), log_base).log_partition([0.0, 0.0])

    log_z, gradient = jax.jit(jax.value_and_grad(compute_log_z))(np.array([0.0, 1.0]))
    assert_allclose(log_z, math.log(math.tau), rtol=0, atol=3e-7)
    assert_allclose(gradient, [np.nan, -1], rtol=1e-5)


def test_gradient_is_nan_only_if_it_separates_coincident_jumps():
    """Two steps lie at `first` and `second` plus `shift`, and two ramps at `knot` and at 0."""

    def compute_statistic(numpy, params, x):
        first, second, shift, knot = params
        steps = 1.0 * (x > first + shift) + 0.5 * (3 * x > 3 * (second + shift))
        return steps + numpy.where(x > knot, x - knot, 0) + numpy.where(x > 0, x, 0)

    def compute_log_z(params):
        return ef.Family(lambda x: compute_statistic(jnp, params, x), ef.Interval(-1, 1)).log_partition(1.0)

    def compute_expected_log_z(params):
        points = [0, params[3], *(params[:2] + params[2])]
        density = lambda x: np.exp(compute_statistic(np, params, x))
        return math.log(integrate.quad(density, -1, 1, points=points)[0])

    compute_gradient = jax.jit(jax.grad(compute_log_z))
    for second, is_defined in (0.3, np.array([False, False, True, True])), (0.4, True):
        params = np.array([0.3, second, 0, 0])
        differences = [
            compute_expected_log_z(params + step) - compute_expected_log_z(params - step)
            for step in 1e-6 * np.eye(4)
        ]
        expected = np.where(is_defined, np.array(differences) / 2e-6, np.nan)
        assert_allclose(compute_gradient(params), expected, rtol=1e-5)


def test_gradient_in_equal_knots_is_nan():
    def compute_log_z(knots):
        family = ef.Family(lambda x: jnp.array([0.0, 1, 0])[jnp.searchsorted(knots, x)], ef.Interval(0, 1))
        return family.log_partition(math.log(2))

    compute_gradient = jax.jit(jax.grad(compute_log_z))  # Z = 1 + knots[1] - knots[0]
    assert_allclose(compute_gradient(np.array([0.25, 0.5])), [-0.8, 0.8], rtol=1e-6)
    assert np.all(np.isnan(compute_gradient(np.array([0.25, 0.25]))))


def compute_bin_statistics(numpy, params, x):
    """Indicators of two bins, a step, and adjacent bins whose `threshold` is compared in three ways."""
    low, high, shift, center, half_width, step, threshold, height = params
    return numpy.stack(
        [
            1.0 * ((x > low + shift) & (x < high + shift)),
            1.0 * (abs(x - center) < half_width),
            0.5 * (x > step) + height * ((x > 0.5) & (x <= threshold)),
            0.25 * (x > threshold) + 0.5 * (3 * x > 3 * threshold),
        ]
    )


def compute_bin_log_z(params):
    """The exact log Z on [-1, 1] at eta = 1, where the density is piecewise constant."""
    low, high, shift, center, half_width, step, threshold, _ = params
    jumps = [low + shift, high + shift, center - half_width, center + half_width, step, 0.5, threshold]
    edges = np.sort([-1, *jumps, 1])
    statistics = compute_bin_statistics(np, params, (edges[:-1] + edges[1:]) / 2)
    return math.log(np.diff(edges) @ np.exp(statistics.sum(axis=0)))


@pytest.mark.parametrize(
    "support", [ef.Interval(-1, 1), ef.Product(ef.Interval(-1, 1), ef.Interval(0, 1))], ids=["line", "plane"]
)
def test_gradient_is_nan_where_one_sided_derivatives_differ(support):
    def compute_log_z(params):
        family = ef.Family(lambda x: compute_bin_statistics(jnp, params, jnp.ravel(x)[0]), support)
        return family.log_partition(np.ones(4))

    compute_gradient = jax.jit(jax.grad(compute_log_z))
    for params, undefined_indices in [
        ([-0.6, -0.5, 0, -0.2, 0.1, 0.3, 0.7, 2], []),
        ([-0.6, -0.6, 0, -0.2, 0.1, 0.3, 0.7, 2], [0, 1]),
        ([-0.6, -0.5, 0, -0.2, 0, 0.3, 0.7, 2], [4]),
        ([0, 0, 0, -0.2, 0.1, 0.3, 0.7, 2], [0, 1]),
        ([-0.6, -0.5, 0, 0, 0, 0.3, 0.7, 2], [4]),
        ([-0.6, -0.5, 0, -0.2, 0.1, 0.5, 0.7, 2], [5]),
        ([-0.6, -0.5, 0, -0.2, 0.1, 0.7, 0.7, 2], [5, 6]),
    ]:
        params = np.array(params, float)
        left, right = (
            np.array(
                [
                    compute_bin_log_z(params + offset) - compute_bin_log_z(params)
                    for offset in step * np.eye(8)
                ]
            )
            / step
            for step in (-1e-7, 1e-7)
        )
        assert np.flatnonzero(abs(right - left) > 1e-4).tolist() == undefined_indices
        right[undefined_indices] = np.nan
        assert_allclose(compute_gradient(params), right, rtol=1e-5, atol=1e-7, err_msg=str(params))


def test_gradient_of_a_mean_is_nan_for_a_bin_of_zero_width_or_a_divergent_integral():
    """At eta = 0 the mean is exp(-rate * low) - exp(-rate * high)."""

    def compute_mean(params):
        low, high, rate = params
        family = ef.Family(lambda x: 1.0 * ((x > low) & (x < high)), ef.Positive(), lambda x: -rate * x)
        return family.moments(np.zeros(1))[0]

    compute_gradient = jax.jit(jax.grad(compute_mean))
    expected = [-math.exp(-1), math.exp(-2), 2 * math.exp(-2) - math.exp(-1)]
    assert_allclose(compute_gradient(np.array([1.0, 2, 1])), expected, rtol=1e-6)
    assert_allclose(compute_gradient(np.array([1.0, 1, 1])), [np.nan, np.nan, 0], atol=1e-9)
    assert np.all(np.isnan(compute_gradient(np.array([1.0, 2, -1]))))


@pytest.mark.parametrize(
    "support",
    [ef.Interval(-1, 1, breakpoints=[0.5]), ef.Product(ef.Interval(-1, 1), ef.Interval(0, 1))],
    ids=["line", "plane"],
)
def test_hessian_is_nan_only_in_parameters_that_separate_coincident_kinks(support):
    def compute_exponent(numpy, params, x):
        return params[2] * abs(x - params[0]) + numpy.maximum(x - params[1], 0)

    def compute_log_z(params):
        family = ef.Family(lambda x: compute_exponent(jnp, params, jnp.ravel(x)[0]), support)
        return family.log_partition(np.ones(1))

    def integrate_log_z(params):
        compute_density = lambda x: np.exp(compute_exponent(np, params, x))
        return math.log(integrate.quad(compute_density, -1, 1, points=params[:2], epsabs=1e-13)[0])

    def difference_twice(params, a, b):
        values = [integrate_log_z(params + offset) for offset in (a + b, a - b, b - a, -a - b)]
        return np.dot(values, [1, -1, -1, 1]) / (4 * a.sum() * b.sum())

    compute_hessian, steps = jax.jit(jax.hessian(compute_log_z)), 1e-4 * np.eye(3)
    for params in np.array([[0.3, 0.3, -1], [0.5, 0.2, -1]]):
        expected = np.array([[difference_twice(params, a, b) for a in steps] for b in steps])
        if params[0] == params[1]:
            expected[:2, :2] = np.nan
        assert_allclose(compute_hessian(params), expected, atol=1e-5)
