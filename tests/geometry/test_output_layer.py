import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

from families import beta, gamma, normal, normal_eta, quartic, von_mises, zeta


def sample_outputs(size):
    rng = np.random.default_rng(0)
    return rng.normal(size=(2000, size)) * 10 ** rng.uniform(-1, 4, (2000, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "get_boundary_distance"),
    [
        (normal(normal_eta(1e4, 30)), lambda eta: -eta[:, 1:]),
        (quartic([0.5, 1, 0, -1]), lambda eta: -eta[:, 3:]),
        (gamma([2.0, -1e3]), lambda eta: (eta + np.array([1, 0])) * np.array([1, -1])),
        (beta([1.0, 4.0]), lambda eta: eta + 1),
        (zeta(-3.0), lambda eta: -1 - eta),
    ],
    ids=["normal", "quartic", "gamma", "beta", "zeta"],
)
def test_outputs_are_valid_and_approach_the_boundary(reference, get_boundary_distance):
    layer = ef.OutputLayer(reference)
    fractions = get_boundary_distance(
        layer.eta(sample_outputs(reference.family.size))
    ) / get_boundary_distance(reference.eta[None])
    assert_allclose(fractions.min(axis=0), 0.01, rtol=0.01)
    assert_allclose(layer.eta(0 * reference.eta), reference.eta)


@pytest.mark.slow
def test_precision_matrix_stays_positive_definite():
    family = ef.Family(lambda x: [x, x**2, x[0] * x[1]], ef.Real(2))
    eta = ef.OutputLayer(family([1, 0, -0.5, -5e-7, 9e-4])).eta(sample_outputs(5))
    assert np.all((eta[:, 2] < 0) & (4 * eta[:, 2] * eta[:, 3] > eta[:, 4] ** 2))


@pytest.mark.slow
def test_jacobian_at_zero_whitens_fisher_matrix():
    for reference in von_mises([3.0, 1.0]), gamma([2.0, -1e3]):
        jacobian = jax.jacrev(ef.OutputLayer(reference).eta)(jnp.zeros(2))
        assert_allclose(jacobian.T @ reference.family.fisher(reference.eta) @ jacobian, np.eye(2), atol=1e-9)


@pytest.mark.slow
def test_layer_supports_jit_and_grad():
    layer, outputs, y = (
        ef.OutputLayer(gamma([2.0, -1.0])),
        sample_outputs(2)[:64] / 1e4,
        np.linspace(0.5, 8, 64),
    )

    def compute_loglik(layer, outputs):
        eta = layer.eta(outputs)
        return jax.scipy.stats.gamma.logpdf(y, eta[:, 0] + 1, scale=-1 / eta[:, 1]).sum()

    gradient = jax.jit(jax.grad(lambda layer, outputs: layer(outputs).log_prob(y).sum(), 1))(layer, outputs)
    assert_allclose(gradient, jax.grad(compute_loglik, 1)(layer, outputs), atol=1e-7)
    assert_allclose(layer(np.zeros(2)).log_prob(y), stats.gamma.logpdf(y, 3))


def test_invalid_reference_raises():
    with pytest.raises(ValueError, match="can be normalized"):
        ef.OutputLayer(normal([0.0, 1.0]))
    with pytest.raises(TypeError, match="one Distribution"):
        ef.OutputLayer(normal)
