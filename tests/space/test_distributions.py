import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

from families import dirichlet, gaussian, gaussian_eta, labelled, poisson_gamma, von_mises_fisher

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
ALPHA = np.array([[0.3, 2, 5], [40, 40, 1]])


def test_dirichlet_matches_scipy():
    distributions, references, x = (
        dirichlet(ALPHA - 1),
        [stats.dirichlet(alpha) for alpha in ALPHA],
        [0.2, 0.3, 0.5],
    )
    assert_allclose(distributions.log_prob(x), [reference.logpdf(x) for reference in references], atol=1e-6)
    assert_allclose(distributions.entropy(), [reference.entropy() for reference in references], atol=1e-5)
    assert_allclose(distributions.variance(), [reference.var() for reference in references], rtol=1e-5)
    assert np.all(distributions.log_prob([[[0.2, 0.3, 0.6]], [[-0.1, 0.6, 0.5]]]) == -np.inf)
    draws = distributions.sample(KEY, 20_000)
    for batch_index, coordinate in np.ndindex(2, 3):
        a = ALPHA[batch_index, coordinate]
        assert (
            stats.kstest(
                draws[:, batch_index, coordinate], stats.beta(a, ALPHA[batch_index].sum() - a).cdf
            ).pvalue
            > 1e-3
        )


def test_sphere_draws_match_marginals():
    draws = von_mises_fisher([[0, 0, 5.0], [np.nan, 0, 0]]).sample(KEY, 20_000)
    assert np.isnan(draws[:, 1]).all()
    x, y, z = draws[:, 0].T
    assert stats.kstest(1 - z, stats.truncexpon(10, scale=0.2).cdf).pvalue > 1e-3
    assert stats.kstest(np.arctan2(y, x), stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > 1e-3


def test_mixed_discrete_and_continuous_draws_match_marginals():
    counts, rates = poisson_gamma([2.0, -1.5, 1.0]).sample(KEY, 20_000).T
    assert stats.kstest(rates, stats.gamma(3, scale=2).cdf).pvalue > 1e-3
    expected = np.diff(stats.nbinom(3, 1 / 3).cdf([*range(-1, 15), np.inf]))
    assert stats.chisquare(np.bincount(np.minimum(counts, 15).astype(int)), 20_000 * expected).pvalue > 1e-3
    labels, values = labelled([0, 0, 0, -0.5, -2.0]).sample(KEY, 20_000).T
    assert stats.binomtest(int(labels.sum()), 20_000, 0.6).pvalue > 1e-3
    assert stats.kstest(values[labels == 1], stats.norm(0, 0.5).cdf).pvalue > 1e-3


def test_rejection_sample_gradient_is_nan():
    draw_coordinate = lambda eta: von_mises_fisher(eta).sample(KEY)[0]
    assert np.isnan(jax.jit(jax.grad(draw_coordinate))(jnp.ones(3))).all()


def test_kl_and_expect_match_closed_forms():
    p, q = (
        gaussian(2)(gaussian_eta(mean, cov))
        for mean, cov in (([1, 2], [[2, 1], [1, 2]]), ([0, 0], np.eye(2)))
    )
    assert_allclose(ef.kl(p, q), (4 + 5 - 2 - np.log(3)) / 2, atol=1e-5)
    assert_allclose(p.expect(lambda x: jnp.cos(x[0] - x[1])), np.cos(1) * np.exp(-1), atol=1e-5)
    with pytest.raises(ValueError, match="one support"):
        ef.kl(dirichlet(ALPHA[0]), von_mises_fisher(ALPHA[0]))
