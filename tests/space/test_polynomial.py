import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from benchmarks import narrow_cases
from expfam_jax.fitting.quadrature.diagnostics import FittedDensity
from expfam_jax.fitting.quadrature.space.distant_modes import check_distant_modes
from expfam_jax.integration.space.enclosure import find_polynomial_degree
from expfam_jax.integration.space.grid import Region
from expfam_jax.integration.space.polynomial import Polynomial, is_exterior_negligible, search_exterior
from expfam_jax.supports.coordinates import CoordinateSystem

RADII = 10.0 ** np.arange(12)


def compute_two_wells(center, depth, z):
    """One mode is inside the unit cube. A thin one at `center` is lower by `depth`."""
    offsets, squared_distance = z - center, center @ center
    along = offsets @ center / squared_distance
    across = jnp.sum((offsets - along[..., None] * center) ** 2, axis=-1) / squared_distance
    return 20 - 40 * jnp.sum(z**2, axis=-1) * (along**2 + 400 * across) - depth * (1 + along) ** 2


@jax.jit
def search_two_wells(center, depth):
    polynomial = Polynomial(functools.partial(compute_two_wells, center, depth), 4, len(center))
    return search_exterior(polynomial, 0 * center[None], RADII), is_exterior_negligible(polynomial)


@pytest.mark.parametrize(("dimension", "degree"), [(1, 16), (2, 6), (3, 3)])
def test_bounds_enclose_each_part_and_converge_quadratically(dimension, degree):
    rng = np.random.default_rng(dimension)
    powers = narrow_cases.list_powers(dimension, degree)
    coefficients = rng.normal(size=len(powers))
    polynomial = Polynomial(lambda z: np.prod(z[:, None] ** powers, -1) @ coefficients, degree, dimension)
    bound_parts = jax.jit(polynomial.bound_parts, static_argnums=1)
    values, z = polynomial.evaluate(polynomial.build_nodes())[None], rng.uniform(-1, 1, (5000, dimension))
    parts = np.ravel_multi_index(((z.T + 1) * 2).astype(int), (4,) * dimension)
    assert np.all(polynomial.evaluate(z) <= np.asarray(bound_parts(values, 4))[0, parts])
    # The Bernstein coefficients of -z^2 on [-h, h] reach h^2 / (degree - 1), or h^2 / degree if that is odd.
    values = -np.sum(polynomial.build_nodes() ** 2, axis=1)[None]
    assert_allclose(np.max(bound_parts(values, 5)), dimension / 25 / (degree - 1 + degree % 2), rtol=1e-4)


@pytest.mark.parametrize("dimension", [2, 3])
def test_search_encloses_a_distant_thin_mode(dimension):
    rng = np.random.default_rng(0)
    for distance in 30, 500, 2e4, 3e6:
        center = distance * rng.normal(size=dimension)
        (low, high), is_negligible = search_two_wells(center, 0.0)
        assert np.all((low <= center) & (center <= high))
        assert np.max(high - low) < 30 * np.max(np.abs(center))
        assert distance > 500 or not is_negligible


def test_search_ignores_a_negligible_mode():
    bounds, _ = search_two_wells(np.array([300.0, -170.0]), 200.0)
    assert bounds.tolist() == [[-1, -1], [1, 1]]


@pytest.mark.parametrize(
    ("support", "statistics", "expected"),
    [
        (ef.Real(2), lambda x: [x, x**4], 4),
        (ef.Product(ef.Finite([0, 1]), ef.Real()), lambda x: [x[1] ** 2, (x[0] == 1) * x[1] ** 6], 6),
        (ef.Real(2), lambda x: [x, x**2], None),
        (ef.Real(2), lambda x: [x**4, jnp.cos(x)], None),
        (ef.Product(ef.Positive(), ef.Real()), lambda x: x**4, None),
    ],
)
def test_branch_and_bound_applies_to_polynomials_on_a_real_space(support, statistics, expected):
    assert find_polynomial_degree(ef.Family(statistics, support)._integrand) == expected


def test_statistics_with_zero_eta_need_not_be_polynomials():
    assert find_polynomial_degree(ef.Family(lambda x: [x**4, jnp.cos(x)], ef.Real(2))._integrand, 2) == 4


@pytest.mark.parametrize("is_fast", [True, False])
def test_grid_is_not_verified_with_a_distant_mode(is_fast):
    center = np.array([160.0, 73.0])
    family = ef.Family(lambda x: [compute_two_wells(center, 0, x / 8), jnp.sum(x**4)], ef.Real(2))
    window = np.array([[-8.0, -8], [8, 8]])
    region = Region(CoordinateSystem(family.support), np.zeros(2), np.eye(2), window, [])

    @jax.jit
    def check_density(eta):
        density = FittedDensity(eta, np.zeros(2), 20 * eta[0], np.eye(2))
        return check_distant_modes(family._integrand, region, density, is_fast)

    assert not check_density(np.array([1.0, 0]))
    assert check_density(np.array([0, -0.1]))


@pytest.mark.slow
def test_random_quartics_with_distant_modes():
    for index in range(12):
        case = narrow_cases.draw_case("2-D, quartic polynomial", index)
        result = narrow_cases.evaluate_case("2-D, quartic polynomial", case)
        assert narrow_cases.grade_result(case.expected, *result) == "right", case.description
