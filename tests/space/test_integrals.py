import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef

from families import dirichlet, gaussian, gaussian_eta, labelled, poisson_gamma, von_mises_fisher


def draw_normal_parameters(rng, dim):
    """Return a random mean and covariance, with scales from 1e-6 to 1e6 and strong correlations."""
    rotation, scales = stats.ortho_group.rvs(dim, random_state=rng), 10 ** rng.uniform(-6, 6, dim)
    correlations = rotation * 10 ** rng.uniform(-3, 0, dim) @ rotation.T
    return 5 * scales * rng.normal(size=dim), correlations * scales * scales[:, None]


@pytest.mark.slow
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_normal_at_any_location_scale_and_correlation(dim):
    rng = np.random.default_rng(dim)
    for _ in range(6):
        mean, cov = draw_normal_parameters(rng, dim) if dim > 1 else (np.array([40.0]), np.eye(1))
        eta, std = gaussian_eta(mean, cov), np.sqrt(np.diag(cov))
        log_z = (eta[:dim] @ mean + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2
        assert_allclose(gaussian(dim).log_partition(eta), log_z, atol=1e-6, rtol=1e-11)
        assert_allclose(gaussian(dim).moments(eta)[:dim] / std, mean / std, atol=1e-5)
        assert gaussian(dim).log_partition(np.append(eta[:-1], -1e-6 * eta[-1])) == np.inf


@pytest.mark.slow
def test_singular_faces_are_accurate_or_nan():
    alpha = np.array([[0.05, 0.3, 1e4], [0.5, 0.5, 0.5], [1e3, 0.1, 2], [0.002, 1, 1], [-0.1, 1, 1]])
    expected = special.gammaln(alpha[:3]).sum(axis=1) - special.gammaln(alpha[:3].sum(axis=1))
    assert_allclose(dirichlet.log_partition(alpha - 1), [*expected, np.nan, np.inf], atol=1e-6)


@pytest.mark.slow
def test_von_mises_fisher_at_any_concentration():
    kappa = np.array([0.01, 30, 1e8, 1e8])
    eta = kappa[:, None] * np.array([[0, 1, 0], [0, -1, 0], [1, 0, 0], [0.6, -0.8, 0]])
    expected = kappa + np.log(-2 * np.pi * np.expm1(-2 * kappa) / kappa)
    assert_allclose(von_mises_fisher.log_partition(eta), expected, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "expected"), [(2, 2 * np.pi * special.i0(3)), (4, 4 * np.pi**2 * special.i1(3) / 3)]
)
def test_spheres_in_two_and_four_dimensions(dim, expected):
    assert_allclose(
        ef.Family(lambda x: x[-1], ef.Sphere(dim)).log_partition(3.0), np.log(expected), atol=1e-6
    )


@pytest.mark.slow
def test_several_separated_modes():
    def log_base(centers, widths, x):
        return jax.nn.logsumexp(-jnp.sum(((x - centers) / widths) ** 2, axis=1) / 2)

    rng = np.random.default_rng(0)
    for separation in 5, 50, 500:
        centers, widths = separation * rng.normal(size=(4, 2)), rng.uniform(0.7, 1.5, (4, 2))
        family, masses = (
            ef.Family(jnp.ravel, ef.Real(2), Partial(log_base, centers, widths)),
            widths.prod(axis=1),
        )
        assert_allclose(family.log_partition([0, 0]), np.log(2 * np.pi * masses.sum()), atol=1e-6)
        assert_allclose(family.moments([0, 0]), masses @ centers / masses.sum(), atol=1e-5 * separation)


@pytest.mark.slow
def test_rings_cusps_and_heavy_tails():
    family = ef.Family(lambda x: [(x @ x - 1) ** 2, jnp.linalg.norm(x), jnp.log1p(x @ x)], ef.Real(2))
    actual = family.log_partition([[-300, 0, 0], [0, -2, 0], [0, 0, -4], [0, 0, -0.5]])
    assert_allclose(actual, np.log([np.pi**1.5 / np.sqrt(300), np.pi / 2, np.pi / 3, np.inf]), atol=1e-6)
    assert not np.isfinite(family.moments([0, 0, -2.5])[0])


@pytest.mark.slow
def test_counts_with_a_continuous_coordinate():
    """Given the rate, the count is Poisson, and the rate is gamma."""
    shape, rate = np.array([0.5, 3, 200]), np.array([2, 0.5, 1])
    eta = np.stack([shape - 1, -rate - 1, np.ones(3)], axis=1)
    assert_allclose(
        poisson_gamma.log_partition(eta), special.gammaln(shape) - shape * np.log(rate), atol=1e-6
    )


@pytest.mark.slow
def test_funnel_density_is_not_reported_divergent():
    """A normal has a gamma-distributed variance. At shape 0.3 the density is unbounded, but Z is finite."""
    family = ef.Family(
        lambda x: [jnp.log(x[0]), x[0], x[1] ** 2 / x[0]], ef.Product(ef.Positive(), ef.Real())
    )
    shapes = np.array([4, 2, 0.3, -0.2, -0.3, -0.5])
    actual = family.log_partition([[shape - 1.5, -1, -0.5] for shape in shapes])
    errors = np.abs(actual - special.gammaln(shapes) - np.log(2 * np.pi) / 2)
    assert np.all(errors[:2] < 1e-6)
    assert errors[2] < 1e-6 or np.isnan(errors[2])
    assert not np.isfinite(actual[3:]).any()


@pytest.mark.slow
def test_peak_narrower_than_floating_point_spacing_is_nan():
    family = ef.Family(lambda x: (x - 1e8) ** 2, ef.Real(1))
    assert_allclose(family.log_partition([[-1], [-1e20]]), [np.log(np.pi) / 2, np.nan], atol=1e-6)


@pytest.mark.slow
def test_unbounded_sums_over_two_integers():
    family, rates = (
        ef.Family(lambda x: x, ef.Product(ef.Integers(), ef.Integers(-np.inf, 5))),
        np.array([1e-4, 0.7]),
    )
    expected = 5 * rates[1] - np.log(-np.expm1(-rates)).sum()
    assert_allclose(family.log_partition([[-rates[0], rates[1]], [0, 1]]), [expected, np.inf], atol=1e-6)


@pytest.mark.slow
def test_discrete_states_with_different_scales():
    std = np.array([1e-4, 1e4])
    expected = np.log(np.sqrt(2 * np.pi) * (std * [1, 3]) @ np.exp([2, 0.5]))
    assert_allclose(
        labelled.log_partition([0, 2 / std[0], -1 / std[1], *(-0.5 / std**2)]), expected, atol=1e-6
    )


def test_product_of_enumerable_supports_is_enumerable():
    support = ef.Product(
        ef.Finite([[0, 0], [1, 2]], weights=[1, 2]), ef.Product(ef.Integers(0, 2), ef.Finite([5]))
    )
    distribution = ef.Family(lambda x: x[2], support)(np.log(2))
    assert_allclose(distribution.prob([[1, 2, 2, 5], [0, 0, 0, 5], [0, 2, 0, 5]]), [8 / 21, 1 / 21, 0])
    assert_allclose(ef.fit(distribution.family, [[0, 0, 0, 5], [1, 2, 2, 5]]).eta, 0, atol=1e-12)


@pytest.mark.slow
def test_derivatives_in_eta_bounds_breakpoints_and_arrays():
    def compute_log_partition(arguments):
        eta, scale, high, knot = arguments
        support = ef.Product(ef.Interval(0, high, [knot]), ef.Positive())
        return ef.Family(lambda x: [x[0] > knot, scale * x[1]], support).log_partition([eta, -1.0])

    def compute_expected(arguments):
        eta, scale, high, knot = arguments
        return jnp.log((knot + jnp.exp(eta) * (high - knot)) / scale)

    def compute_derivatives(function):
        differentiate = lambda point: (jax.grad(function)(point),) * 2
        return jax.jit(jax.vmap(jax.jacfwd(differentiate, has_aux=True)))(
            jnp.array([[0.5, 2, 3, 1], [-1, 0.1, 1, 0.9]])
        )

    for actual, expected in zip(
        compute_derivatives(compute_log_partition), compute_derivatives(compute_expected), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.slow
def test_third_derivative_matches_closed_form():
    def compute_third_derivative(function):
        return jax.jit(jax.jacrev(jax.hessian(function)))(jnp.array([0.5, -0.5, 3.0]))

    compute_expected = lambda eta: gammaln(eta + 1).sum() - gammaln(eta.sum() + 3)
    assert_allclose(
        compute_third_derivative(dirichlet.log_partition),
        compute_third_derivative(compute_expected),
        rtol=1e-5,
        atol=1e-6,
    )


@pytest.mark.parametrize("support", [ef.Real(4), ef.Product(ef.Real(), ef.Finite(np.arange(2000)))], ids=repr)
def test_support_above_size_limit_raises_with_alternatives(support):
    family, point = ef.Family(lambda x: x @ x, support), np.ones((3, *support.event_shape))
    for call in functools.partial(family.log_partition, -1.0), functools.partial(ef.fit, family, point):
        with pytest.raises(ValueError, match="closed-form log_partition"):
            call()


def test_closed_form_works_in_any_dimension():
    family = ef.Family(lambda x: x @ x, ef.Real(10), log_partition=lambda eta: 5 * jnp.log(-np.pi / eta))
    assert_allclose(family(-0.5).log_prob(np.ones(10)), 10 * stats.norm.logpdf(1))
    x = np.random.default_rng(0).normal(0, 3, (20, 10))
    assert_allclose(
        ef.fit(ef.Curved(family, lambda variance: -0.5 / variance), x, init=1.0).theta, np.mean(x**2)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ef.Sphere(1), "at least 2"),
        (lambda: ef.Simplex(2.5), "integer"),
        (lambda: ef.Real(0), "at least 1"),
        (lambda: ef.Real(2, breakpoints=[1]), "Product"),
        (lambda: ef.Product(), "at least one"),
        (lambda: ef.Product([ef.Real(), ef.Real()]), "takes supports"),
    ],
)
def test_invalid_support_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
