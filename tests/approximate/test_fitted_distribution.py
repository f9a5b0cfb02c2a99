"""The distribution of an approximate fit, on supports that have no exact log Z."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef
from expfam_jax.fitting.approximate import partition

SITE_COUNT = 40
# Rounding leaves phi unchanged, but hides its pairwise structure from variable elimination.
RING = ef.Family(lambda s: jnp.round(s @ jnp.roll(s, 1)), ef.Spins(SITE_COUNT))


def test_unnormalized_log_prob_includes_base_measure_and_broadcasts():
    family = ef.Family(lambda x: x.sum(), ef.Product(*[ef.Positive()] * 5), log_base=lambda x: jnp.log(x[0]))
    x = np.array([np.full(5, 2.0), np.full(5, -1.0)])[:, None]
    expected = [[np.log(2) - 10, np.log(2) + 30, np.nan], [-np.inf, -np.inf, np.nan]]
    np.testing.assert_allclose(family([[-1], [3], [np.nan]]).unnormalized_log_prob(x), expected)


def test_unnormalized_log_prob_of_named_family():
    poisson = ef.named.Poisson().from_params(rate=3)
    np.testing.assert_allclose(poisson.unnormalized_log_prob([0, 4]), stats.poisson.logpmf([0, 4], 3) + 3)


@pytest.mark.slow
def test_pseudolikelihood_distribution_matches_transfer_matrix():
    x = np.cumprod(np.random.default_rng(0).choice([-1, 1], (2, 100, SITE_COUNT), p=[0.3, 0.7]), axis=-1)
    result = ef.fit(RING, x, method="pseudolikelihood")
    distribution, eta = result.distribution, np.asarray(result.eta[:, 0])
    # The smaller eigenvalue of the transfer matrix adds less than 1e-12.
    log_partition = SITE_COUNT * np.log(2 * np.cosh(eta))
    log_prob, estimate = distribution.log_prob(np.ones(SITE_COUNT)), result.log_partition
    assert np.all(np.abs(log_prob - (SITE_COUNT * eta - log_partition)) < 4 * estimate.stderr)
    np.testing.assert_allclose(distribution.log_prob(x.swapaxes(0, 1)).sum(0), result.loglik)
    entropy = log_partition - SITE_COUNT * eta * np.tanh(eta)
    assert np.all(np.abs(distribution.entropy() - entropy) < 4 * estimate.entropy_stderr)
    # The rows are distinct, so each has the empirical probability 1 / 100.
    np.testing.assert_allclose(ef.kl(x, distribution), -np.log(100) - result.loglik / 100)
    with pytest.raises(ValueError, match="too many to sum over"):
        ef.kl(distribution, distribution)

    draws = distribution.sample(jax.random.key(0), (10, 100))
    assert draws.shape == (10, 100, 2, SITE_COUNT)
    correlations = np.mean(draws * np.roll(draws, 1, -1), axis=(0, 1, 3))
    np.testing.assert_allclose(correlations, np.tanh(eta), atol=0.02)

    with pytest.raises(TypeError, match=r"not a pytree leaf.*unnormalized_log_prob"):
        jax.tree.map(lambda leaf: 2 * leaf, distribution).log_prob(x[0, 0])


@pytest.mark.slow
def test_score_matching_distribution_matches_normal():
    x = np.random.default_rng(0).normal(0, 2, (200, 4))
    result = ef.fit(ef.Family(lambda x: x**2, ef.Real(4)), x, method="score_matching")
    expected = stats.norm.logpdf(x[0], 0, np.sqrt(np.mean(x**2, axis=0))).sum()
    assert abs(result.distribution.log_prob(x[0]) - expected) < 4 * result.log_partition.stderr < 0.1


@pytest.mark.slow
def test_closed_form_beyond_integration_gives_exact_loglik(monkeypatch):
    x = np.random.default_rng(0).normal(0, 2, (200, 4))
    family = ef.Family(lambda x: x**2, ef.Real(4), log_partition=lambda eta: jnp.log(-np.pi / eta).sum() / 2)
    result = ef.fit(family, x, method="score_matching")
    expected = stats.norm(0, np.sqrt(np.mean(x**2, axis=0)))
    with monkeypatch.context() as patch:
        patch.setattr(partition, "estimate_log_partition", lambda *_, **__: pytest.fail("annealing ran"))
        assert result.loglik == pytest.approx(expected.logpdf(x).sum(), rel=1e-10)
        assert result.loglik_stderr == 0
    np.testing.assert_allclose(result.distribution.log_prob(x), expected.logpdf(x).sum(axis=1), rtol=1e-10)
    error = result.distribution.entropy() - expected.entropy().sum()
    assert abs(error) < 4 * result.log_partition.entropy_stderr
