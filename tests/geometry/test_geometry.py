import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special

import expfam_jax as ef

from families import categorical, die, gamma, normal, normal_eta


def test_natural_parameters_inverts_moments():
    moments = [[0.2, 0.5], [0.6, 0.6], [0.5, 0.5]]
    expected = [np.log([2 / 3, 5 / 3]), [np.nan] * 2, [np.nan] * 2]
    assert_allclose(ef.natural_parameters(categorical, moments), expected)
    round_trip = lambda eta: ef.natural_parameters(categorical, categorical.moments(eta))
    assert_allclose(jax.jacrev(round_trip)(jnp.array([0.3, -1.0])), np.eye(2), atol=1e-10)


def test_fisher_product_and_solve_match_closed_form():
    std, vectors = np.array([[1e-3], [1e3]]), np.array([[1.0, 2.0], [-3.0, 0.5]])
    eta, diagonal = normal_eta(0, std[:, 0]), np.hstack([std**2, 2 * std**4])
    assert_allclose(ef.fisher_product(normal, eta, vectors / diagonal), vectors, rtol=1e-7)
    assert_allclose(ef.fisher_solve(normal, eta, vectors), vectors / diagonal, rtol=1e-7)
    assert_allclose(ef.fisher_solve(normal, eta, vectors, damping=1), vectors / diagonal / 2, rtol=1e-7)


def test_singular_fisher_matrix_gives_nan_unless_damped():
    softmax = ef.Family(ef.features.indicator([0, 1, 2]), ef.Integers(0, 2))
    eta, vector = np.array([0.1, 0.7, -0.4]), np.array([1.0, -1.0, 0.0])
    assert np.isnan(ef.fisher_solve(softmax, eta, vector)).all()
    solution = ef.fisher_solve(softmax, eta, vector, damping=1e-8)
    assert_allclose(ef.fisher_product(softmax, eta, solution), vector, atol=1e-6)


@pytest.mark.slow
def test_projection_matches_moments():
    assert_allclose(ef.project(gamma([3.0, -2.0]), normal).eta, normal_eta(2, 1), rtol=1e-8)
    assert_allclose(ef.project(die(0.0), normal).eta, normal_eta(3.5, np.sqrt(35 / 12)), rtol=1e-8)
    with pytest.raises(ValueError, match="mass outside"):
        ef.project(die(0.0), categorical)


def test_one_natural_gradient_step_minimizes_kl():
    """The natural gradient of KL(q || p) in q's eta is the difference of the two etas."""
    target, eta = jnp.array([1.0, -2.0]), {"q": jnp.array([[0.5, 0.1], [-1.0, 0.0]])}
    optimizer = optax.chain(ef.natural_gradient(categorical), optax.sgd(1.0))
    gradient = jax.grad(lambda eta: ef.kl(categorical(eta["q"]), categorical(target)).sum())(eta)
    updates, _ = jax.jit(optimizer.update)(gradient, optimizer.init(eta), eta)
    assert_allclose(optax.apply_updates(eta, updates)["q"], [target, target])


def test_natural_gradient_of_curved_family_matches_closed_form():
    curved = ef.Curved(normal, lambda p: jnp.array([p["mean"], -0.5]) / p["std"] ** 2)
    optimizer, theta = ef.natural_gradient(curved), {"mean": 1.0, "std": 3.0}
    updates, _ = optimizer.update({"mean": 1.0, "std": 1.0}, optimizer.init(theta), theta)
    assert_allclose([updates["mean"], updates["std"]], [9, 4.5])
    with pytest.raises(ValueError, match="pass them"):
        optimizer.update(theta, optimizer.init(theta))


def test_batched_delta_method_matches_multinomial_covariance():
    counts = np.array([[20, 30, 50], [5, 90, 5], [1, np.nan, 1]])
    results = ef.fit(categorical, [0, 1, 2], weights=counts, throw=False)
    derived = ef.delta_method(results, lambda eta: {"proportions": categorical.moments(eta)})
    proportions = counts[:, 1:] / counts.sum(axis=1, keepdims=True)
    assert_allclose(derived.value["proportions"], proportions)
    assert_allclose(derived.stderr["proportions"], np.sqrt(proportions * (1 - proportions) / 100))
    assert_allclose(derived.cov[:, 0, 1], -proportions.prod(axis=1) / 100)


def test_delta_method_matches_gamma_standard_errors():
    x = np.random.default_rng(0).gamma(3, 2, 100)
    result = ef.fit(gamma, x)
    shape, rate = result.eta[0] + 1, -result.eta[1]
    derived = ef.delta_method(result, lambda eta: jnp.array([-(eta[0] + 1) / eta[1], eta[0]]))
    variance = shape / (shape * special.polygamma(1, shape) - 1)
    assert_allclose(derived.stderr, np.sqrt(np.array([shape / rate**2, variance]) / 100), rtol=1e-7)
