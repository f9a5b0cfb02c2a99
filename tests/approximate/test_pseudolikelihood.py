import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, logsumexp

import expfam_jax as ef

KEY = jax.random.key(0)
MIXED_SUPPORT = ef.Product(ef.Spins(2), ef.Integers(0, 2), ef.Finite([1, 5], [1, 3]))
FAMILIES = {
    "ising": lambda: ef.named.Ising(9),
    "sparse bits": lambda: ef.Family(
        ef.features.interactions(ef.Binary(5), [(0,), (1, 2, 3), (3, 4)]), ef.Binary(5)
    ),
    "potts": lambda: ef.named.Potts(4, 3),
    "any phi": lambda: ef.Family(
        lambda x: [jnp.abs(x.sum() - 3), x[0] * x[2]], MIXED_SUPPORT, lambda x: -x[2]
    ),
}


def compute_log_pseudolikelihood(distribution, x):
    """Compute the log pseudolikelihood from joint probabilities, by varying one site of `x` at a time."""
    total, points = 0, np.asarray(distribution.family.support.all_points())
    for site in range(x.shape[1]):
        variants = [np.where(np.arange(x.shape[1]) == site, value, x) for value in np.unique(points[:, site])]
        total += np.sum(
            distribution.log_prob(x) - logsumexp(distribution.log_prob(np.array(variants)), axis=0)
        )
    return float(total)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_estimate_is_stationary_point(name):
    family, rng = FAMILIES[name](), np.random.default_rng(0)
    x = np.asarray(family(rng.normal(0, 0.3, family.size)).sample(KEY, 1500))
    result = ef.fit(family, x, method="pseudolikelihood")
    assert result.pseudo_loglik == pytest.approx(
        compute_log_pseudolikelihood(result.distribution, x), rel=1e-10
    )
    for step in 1e-4 * rng.normal(size=(3, family.size)):
        forward, backward = (
            compute_log_pseudolikelihood(family(result.eta + sign * step), x) for sign in (1, -1)
        )
        assert abs(forward - backward) < 1e-6
    assert result.loglik == pytest.approx(float(result.distribution.log_prob(x).sum()))


@pytest.mark.slow
def test_sandwich_standard_errors_are_calibrated():
    family = ef.named.Ising(3)
    eta = np.array([0.2, -0.1, 0.3, 0.6, 0.5, -0.2])
    results = ef.fit(family, family(eta).sample(KEY, (400, 1000)), method="pseudolikelihood")
    np.testing.assert_allclose(np.std((results.eta - eta) / results.stderr, axis=0), 1, atol=0.12)


@pytest.mark.slow
def test_lasso_recovers_sparse_graph_of_fifty_spins():
    ring = ef.named.Ising(50, ef.features.lattice(50)).from_params(fields=0, couplings=0.5)
    chain = ef.named.MarkovChain(2, 50).from_params(initial=0.5, transition=jax.nn.softmax(np.eye(2)))
    x, family = 2 * np.asarray(chain.sample(KEY, 3000)) - 1, ef.named.Ising(50)
    result = ef.fit(family, x, method="pseudolikelihood", penalty=ef.ElasticNet(0.14, 1))
    edges = np.argwhere(np.triu(np.abs(result.params["couplings"]) > 0.1))
    np.testing.assert_array_equal(edges, ef.features.lattice(50))
    assert result.rank < 3 * ring.family.size
    compute_loss = lambda eta: (
        jnp.sum(jax.nn.softplus(-2 * x * (eta[:50] + x @ family(eta).params["couplings"]))) / len(x)
    )
    gradient = jax.grad(compute_loss)(result.eta)
    assert np.abs(gradient).max() < 0.14 + 1e-6
    np.testing.assert_allclose(
        gradient[result.eta != 0], -0.14 * np.sign(result.eta[result.eta != 0]), atol=1e-6
    )


def test_perfect_prediction_warns_boundary():
    x = np.random.default_rng(0).choice([-1, 1], (1500, 9))
    x[:, 4] = x[:, 2]
    with pytest.warns(ef.FitWarning, match=r"predicted perfectly.*x\[2\] x\[4\]"):
        ef.fit(ef.named.Ising(9), x, method="pseudolikelihood")


def test_redundant_statistics_leave_other_standard_errors_unchanged():
    rng = np.random.default_rng(0)
    x = 1.0 * ((rng.random((500, 1)) < 0.75) == (rng.random((500, 4)) < 0.7))
    family = ef.Family(lambda x: [x.sum(), x[1:] @ x[:-1], 2 * x[1:] @ x[:-1]], ef.Binary(4))
    result = ef.fit(family, x, method="pseudolikelihood", throw=False)
    assert result.status == ef.Status.REDUNDANT
    # Without the third statistic, this is a logistic regression on the sum of neighbors, clustered by row.
    padded = np.pad(x, [(0, 0), (1, 1)])
    design = np.stack([np.ones_like(x), padded[:, 2:] + padded[:, :-2]], axis=-1)
    means = expit(design @ (np.array([[1, 0, 0], [0, 1, 2]]) @ result.eta))
    inverse = np.linalg.inv(np.einsum("ns,nsi,nsj->ij", means * (1 - means), design, design))
    influences = np.einsum("ns,nsi->ni", x - means, design) @ inverse[0]
    expected = np.sqrt(influences @ influences * 500 / 499)
    np.testing.assert_allclose(result.stderr, [expected, np.nan, np.nan], rtol=1e-8)


def test_unsupported_arguments_raise():
    with pytest.raises(ValueError, match="observations themselves"):
        ef.maxent(ef.named.Ising(2), [0, 0, 0], method="pseudolikelihood")
    with pytest.raises(ValueError, match="method='mcmc'"):
        ef.fit(ef.named.Normal(), [1, 2], method="pseudolikelihood")
    with pytest.raises(ValueError, match="'exact', 'score_matching', 'pseudolikelihood' or 'mcmc'"):
        ef.fit(ef.named.Normal(), [1, 2], method="gibbs")
