import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import interpolate

import expfam_jax as ef
from expfam_jax.features import fourier, indicator, join, polynomial, spline

X = np.linspace(-3, 8, 45)


def evaluate_features(features, x=X):
    return np.asarray(jax.vmap(features)(x)).T


def test_polynomial_gives_standardized_powers():
    features = polynomial(2, center=1, scale=2)
    assert_allclose(evaluate_features(features), [(X - 1) / 2, (X - 1) ** 2 / 4])
    assert features.names == ("((x - 1)/2)", "((x - 1)/2)^2")


def test_fourier_matches_cosines_and_sines():
    expected = [
        function(2 * np.pi * harmonic * X / 24) for harmonic in (1, 2, 3) for function in (np.cos, np.sin)
    ]
    assert_allclose(evaluate_features(fourier(3, period=24)), expected, atol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize("degree", [1, 2, 3, 4])
def test_spline_equals_twice_integrated_b_spline(degree):
    knots = np.array([0, 0.4, 2, 3, 5.5])
    for start, row in enumerate(evaluate_features(spline(knots, degree))[1:]):
        window = knots[start : start + degree]
        expected = np.maximum(X - window.mean(), 0)
        if degree > 1:
            basis_element = interpolate.BSpline.basis_element(window)
            is_inside = (window[0] < X) & (window[-1] > X)
            antiderivative = basis_element.antiderivative(2)
            expected[is_inside] = antiderivative(X[is_inside]) / basis_element.integrate(
                window[0], window[-1]
            )
        assert_allclose(row, expected, atol=1e-12)


def test_join_concatenates_values_names_and_breakpoints():
    features = join(indicator([0.5]), indicator(edges=[-np.inf, 0, 1]), jnp.sin) + (lambda x: [x, 2 * x])
    assert_allclose(evaluate_features(features), [X == 0.5, X < 0, (X >= 0) & (X < 1), np.sin(X), X, 2 * X])
    assert features.names == ("x == 0.5", "-inf <= x < 0", "0 <= x < 1", "sin", "f1[0]", "f1[1]")
    assert features.breakpoints.tolist() == [0, 0.5, 1]


def test_family_uses_names_and_breakpoints_of_features():
    family = ef.Family(indicator(edges=[0.3, 0.3 + 1e-7]), ef.Interval(0, 1))
    assert family.names == ("0.3 <= x < 0.3000001",)
    assert_allclose(family.log_partition(20.0), np.log1p(np.expm1(20) * 1e-7), atol=1e-8)


@pytest.mark.slow
def test_spline_fit_matches_sample_moments():
    x = np.random.default_rng(0).standard_t(4, (40, 300))
    family = ef.Family(spline([-3, -1, 0, 1, 3]), ef.Real())
    assert_allclose(family.moments(ef.fit(family, x).eta), family.statistics(x).mean(axis=1), atol=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: polynomial(0), "positive integer"),
        (lambda: polynomial(2, scale=0), "scale positive"),
        (lambda: fourier(1.5), "positive integer"),
        (lambda: spline([0, 2, 1]), "increasing"),
        (lambda: spline([0, 1]), "at least 3"),
        (lambda: indicator(), "either values"),
        (lambda: indicator(edges=[1]), "two edges"),
        (lambda: join(), "nothing to join"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
