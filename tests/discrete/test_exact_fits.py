import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import logsumexp, softmax

import expfam_jax as ef

ISING, UPPER = ef.named.Ising(13), np.triu_indices(13, 1)


def compute_statistics(s):
    return np.hstack([s, s[:, UPPER[0]] * s[:, UPPER[1]]])


POINTS = np.array(list(itertools.product([-1.0, 1.0], repeat=13)))
STATISTICS, RNG = compute_statistics(POINTS), np.random.default_rng(0)
SPINS = RNG.choice(POINTS, 1000, p=softmax(STATISTICS @ RNG.normal(0, 0.2, ISING.size)))
MOMENTS = compute_statistics(SPINS).mean(axis=0)


def compute_moment_error(eta):
    return softmax(STATISTICS @ eta) @ STATISTICS - MOMENTS


@pytest.mark.parametrize("family", [ISING, ef.Family(lambda s: [s, jnp.outer(s, s)[UPPER]], ef.Spins(13))])
def test_fit_matches_enumerated_moments(family):
    result = ef.fit(family, SPINS)
    fisher = np.cov(STATISTICS.T, aweights=softmax(STATISTICS @ result.eta), ddof=0)
    assert np.abs(compute_moment_error(result.eta)).max() < 1e-10
    np.testing.assert_allclose(result.cov, np.linalg.inv(fisher) / 1000, atol=1e-11)
    assert result.loglik == pytest.approx(1000 * (MOMENTS @ result.eta - logsumexp(STATISTICS @ result.eta)))
    assert "and 31 more" in repr(result)


def test_boolean_spins_are_accepted_and_bits_raise():
    np.testing.assert_array_equal(ef.fit(ISING, SPINS > 0).eta, ef.fit(ISING, SPINS.astype(np.int8)).eta)
    with pytest.raises(ef.FitError, match=r"2 \* x - 1"):
        ef.fit(ISING, 1 * (SPINS > 0))


def test_summaries_and_padded_batches_match_single_fit():
    expected = ef.fit(ISING, SPINS).eta
    np.testing.assert_allclose(
        ef.fit(ISING, sum(ef.summarize(ISING, x) for x in np.split(SPINS, [300]))).eta, expected
    )
    padded, weights = np.vstack([SPINS, np.full(13, np.nan)]), np.ones((2, 1001))
    weights[0, -1] = 0
    results = ef.fit(ISING, padded, weights=weights, throw=False)
    np.testing.assert_allclose(results.eta[0], expected)
    assert "Row 1000 is NaN" in results[1].message


def test_boundary_redundancy_and_infeasibility_name_statistics():
    boundary_spins = np.where((SPINS[:, [0]] > 0) & (SPINS[:, [1]] > 0), -SPINS, SPINS)
    with pytest.warns(ef.FitWarning, match=r"BOUNDARY.*for x\[0\], x\[1\], x\[0\] x\[1\]\."):
        assert ef.fit(ISING, boundary_spins).distribution.prob(POINTS[-2048:]).sum() < 1e-10
    with pytest.raises(ef.FitError, match=r"targets for x\[0\] x\[1\], x\[0\] x\[2\], x\[1\] x\[2\]\."):
        ef.maxent(ISING, np.where(np.isin(np.arange(91), [13, 14, 25]), -0.5, MOMENTS))
    redundant = ef.Family(lambda s: [s.sum(), s[:3].prod(), 2 * s.sum()], ef.Spins(13), names=list("abc"))
    with pytest.warns(ef.FitWarning, match="each other: a, c"):
        assert ef.fit(redundant, SPINS).rank == 2
    assert ef.maxent(redundant, [1, 0, 2.001], throw=False).status == ef.Status.NO_SOLUTION


def test_lasso_satisfies_optimality_conditions():
    eta = np.asarray(ef.fit(ISING, SPINS, penalty=ef.ElasticNet(0.05, 1)).eta)
    assert 10 < np.sum(eta == 0) < 80
    assert np.abs(compute_moment_error(eta)[eta == 0]).max() <= 0.05
    np.testing.assert_allclose(compute_moment_error(eta)[eta != 0], -0.05 * np.sign(eta[eta != 0]), atol=1e-9)


def test_lbfgs_converges_and_gradient_matches_covariance():
    assert np.abs(compute_moment_error(ef.fit(ISING, SPINS, solver=optax.lbfgs()).eta)).max() < 1e-9
    gradient = jax.jit(jax.grad(lambda moments: ef.maxent(ISING, moments).eta[0]))(MOMENTS)
    np.testing.assert_allclose(gradient, 1000 * ef.fit(ISING, SPINS).cov[0], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("symbol_count", "status"), [(3, ef.Status.OK), (11, ef.Status.BOUNDARY)])
def test_markov_chain_fit_matches_observed_frequencies(symbol_count, status):
    strings = np.random.default_rng(0).integers(symbol_count, size=(300, 12))
    counts = np.zeros((symbol_count,) * 3)
    np.add.at(counts, (strings[:, :-2], strings[:, 1:-1], strings[:, 2:]), 1)
    chain = ef.named.MarkovChain(symbol_count, 12, order=2)
    result = ef.fit(chain, strings, throw=False)
    assert (result.status, result.rank) == (status, symbol_count**3 + symbol_count**2 - 2)
    np.testing.assert_allclose(result.params["transition"], counts / counts.sum(-1, keepdims=True), atol=1e-7)
    assert "transition[0, 0, 1]" in repr(result)
