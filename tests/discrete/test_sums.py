import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import expfam_jax as ef

from reference import load

KEY = jax.random.key(0)


def enumerate_points(support):
    return np.array(list(itertools.product(support.values, repeat=support.site_count)), float)


def compute_ising_statistics(x):
    first, second = np.triu_indices(x.shape[1], 1)
    return np.hstack([x, x[:, first] * x[:, second]])


def compute_potts_statistics(x):
    first, second = np.triu_indices(x.shape[1], 1)
    return np.hstack([(x[:, :, None] == [1, 2]).reshape(len(x), -1), x[:, first] == x[:, second]])


def compute_trigram_statistics(x):
    initial = (3 * x[:, :1] + x[:, 1:2]) == np.arange(9)
    codes = 9 * x[:, :-2] + 3 * x[:, 1:-1] + x[:, 2:]
    return np.hstack([initial, (codes[..., None] == np.arange(27)).sum(axis=1)])


GROUPS = [(0,), (3, 12), (1, 2, 11), (0, 5, 6, 7)]
CASES = {
    "ising": (lambda: ef.named.Ising(13), compute_ising_statistics),
    "bits": (
        lambda: ef.Family(ef.features.interactions(ef.Binary(13), GROUPS), ef.Binary(13)),
        lambda x: np.column_stack([x[:, group].prod(axis=1) for group in GROUPS]),
    ),
    "potts": (lambda: ef.named.Potts(8, 3), compute_potts_statistics),
    "chain": (lambda: ef.named.MarkovChain(3, 8, order=2), compute_trigram_statistics),
    "any phi": (
        lambda: ef.Family(lambda s: [jnp.abs(s.sum()), s.prod()], ef.Spins(13)),
        lambda x: np.column_stack([np.abs(x.sum(axis=1)), x.prod(axis=1)]),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_cumulants_and_draws_match_enumeration(name):
    family, points = CASES[name][0](), enumerate_points(CASES[name][0]().support)
    statistics = CASES[name][1](points).astype(float)
    eta = np.random.default_rng(0).normal(0, 0.3, family.size)
    probabilities, distribution = softmax(statistics @ eta), family(eta)
    covariance = np.cov(statistics.T, aweights=probabilities, ddof=0)
    np.testing.assert_allclose(family.log_partition(eta), logsumexp(statistics @ eta), rtol=1e-13)
    np.testing.assert_allclose(family.moments(eta), probabilities @ statistics, atol=1e-12)
    np.testing.assert_allclose(family.fisher(eta), covariance, atol=1e-11)
    np.testing.assert_allclose(distribution.prob(points[::97]), probabilities[::97], rtol=1e-11)
    np.testing.assert_allclose(distribution.entropy(), -probabilities @ np.log(probabilities), rtol=1e-11)
    np.testing.assert_allclose(distribution.mean(), probabilities @ points, atol=1e-12)
    sample_means = CASES[name][1](np.asarray(distribution.sample(KEY, 20_000))).mean(axis=0)
    assert np.all(
        np.abs(sample_means - probabilities @ statistics) < 4.5 * np.sqrt(np.diag(covariance) / 20_000)
    )


@pytest.mark.parametrize(
    "case", load("published")["ising"]["expected"][:3], ids=lambda case: str(case["beta"])
)
def test_enumeration_matches_kaufman_solution(case):
    lattice = ef.Family(sum_bonds, ef.Spins((4, 4)))
    actual = (
        lattice.log_partition(case["beta"]),
        lattice.moments(case["beta"])[0],
        lattice.fisher(case["beta"])[0, 0],
    )
    np.testing.assert_allclose(
        actual, [case["log_Z"], case["mean_bond_sum"], case["var_bond_sum"]], rtol=1e-11
    )
    named = ef.named.Ising((4, 4), ef.features.lattice((4, 4), periodic=True))
    eta = named.from_params(fields=0, couplings=case["beta"]).eta
    np.testing.assert_allclose(named.log_partition(eta), case["log_Z"], rtol=1e-13)


def sum_bonds(s):
    return jnp.sum(s * jnp.roll(s, 1, 0) + s * jnp.roll(s, 1, 1))


def test_hard_constraint_and_third_derivative_match_closed_forms():
    sparse = ef.Family(jnp.sum, ef.Binary(14), lambda x: jnp.where(x[1:] @ x[:-1] > 0, -jnp.inf, 0))
    assert np.exp(sparse.log_partition(0.0)) == pytest.approx(987)  # a Fibonacci number
    third_derivative = jax.grad(lambda eta: ef.Family(jnp.sum, ef.Spins(13)).fisher(eta)[0, 0])(0.3)
    assert third_derivative == pytest.approx(-26 * np.tanh(0.3) / np.cosh(0.3) ** 2)


def test_long_markov_chain_matches_closed_forms():
    transition, initial = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([0.75, 0.25])
    distribution = ef.named.MarkovChain(2, 5000).from_params(initial=initial, transition=transition)
    entropy_rate = -initial @ np.sum(transition * np.log(transition), axis=1)
    assert distribution.entropy() == pytest.approx(4999 * entropy_rate - initial @ np.log(initial), rel=1e-10)
    np.testing.assert_allclose(distribution.params["transition"], transition, rtol=1e-10)
    np.testing.assert_allclose(distribution.variance(), 3 / 16, rtol=1e-10)
    uniform = distribution.family.from_params(initial=0.5, transition=0.5)
    assert ef.kl(distribution, uniform) == pytest.approx(
        5000 * np.log(2) - float(distribution.entropy()), rel=1e-10
    )


WEIGHTS = np.random.default_rng(0).normal(size=(6, 6))


@pytest.mark.parametrize(
    ("statistics", "support", "is_pairwise"),
    [
        (lambda s: [s @ WEIGHTS @ s, s.sum() ** 2, (s > 0).sum() + 1], ef.Spins(6), True),
        (lambda x: jnp.outer(x, 1 - x)[np.triu_indices(6)], ef.Binary(6), True),
        (
            lambda x: [jnp.sum(x[1:] == x[:-1]), jnp.sum(jnp.abs(x[1:] - x[:-1])), x[0]],
            ef.Strings(4, 6),
            True,
        ),
        (lambda x: jnp.all(x == 1), ef.Binary(40), False),
        (lambda s: jnp.abs(s.sum()), ef.Spins(6), False),
        (lambda s: s[0] * s[1] * s[2], ef.Spins(6), False),
        (lambda x: jnp.sum(jnp.where(x[0] > 0, x[1] * x[2], 0)), ef.Binary(6), False),
        (lambda x: x[x[0] + 1] * x[3], ef.Binary(6), False),
        (lambda x: jnp.sum(x.astype(int)) // 2, ef.Binary(6), False),
        (lambda x: (jnp.sum(x) / 2).astype(int), ef.Binary(6), False),
    ],
)
def test_pairwise_structure_is_detected_only_if_present(statistics, support, is_pairwise):
    family = ef.Family(statistics, support)
    assert (family._structured_integrand.structure is not None) == is_pairwise
    if is_pairwise:
        x, eta = enumerate_points(support), np.random.default_rng(0).normal(size=family.size)
        np.testing.assert_allclose(
            family._structured_integrand.compute_projection(x, np.append(1, eta)),
            family.statistics(x) @ eta,
            atol=1e-11,
        )


def test_support_above_size_limit_raises():
    with pytest.raises(ValueError, match=r"2\^100 points.*method='mcmc'.*pseudolikelihood"):
        ef.fit(ef.named.Ising(100), np.ones((3, 100)))
    with pytest.raises(ValueError, match="sample_mcmc"):
        ef.Family(jnp.max, ef.Strings(5, 40))(0.0).sample(KEY)
    with pytest.raises(ValueError, match="limit is"):
        ef.named.MarkovChain(27, 100, order=9)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ([(0, 4)], "from 0 to 3"),
        ([(1, 1)], "different sites"),
        ([(0, 1), (1, 0)], "again"),
        (np.ones((4, 4)), "diagonal"),
    ],
)
def test_error_names_invalid_graph(graph, message):
    with pytest.raises(ValueError, match=message):
        ef.named.Ising(4, graph)


def test_eta_lists_fields_before_couplings():
    couplings = np.array([[0, 4, 5], [4, 0, 6], [5, 6, 0]])
    distribution = ef.named.Ising(3).from_params(fields=[1, 2, 3], couplings=couplings)
    np.testing.assert_array_equal(distribution.eta, [1, 2, 3, 4, 5, 6])
    np.testing.assert_array_equal(distribution.params["couplings"], couplings)
    assert ef.named.Ising(3, [[0, 0, 1], [0, 0, 0], [1, 0, 0]]).names[3:] == ("x[0] x[2]",)
    with pytest.raises(ValueError, match="symmetric"):
        ef.named.Ising(3).from_params(fields=0, couplings=np.triu(couplings))
    with pytest.raises(TypeError, match=r"made for points of shape \(3,\)"):
        ef.Family(ef.features.pairwise(ef.Spins(3)), ef.Spins(4))
