import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import betaln, gammaln

import expfam_jax as ef

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(3, (2, 15))
POISSON_EVIDENCE = (
    gammaln(2 + COUNTS.sum(1))
    - (2 + COUNTS.sum(1)) * np.log(15.5)
    + 2 * np.log(0.5)
    - gammaln(COUNTS + 1).sum(1)
)


def assert_within_stderr(result, expected, tolerance):
    assert np.all(np.abs(result.value - expected) <= 4 * result.stderr + 1e-9)
    assert np.all(result.stderr < tolerance)


def test_conjugate_pair_evidence_is_exact():
    result = ef.evidence(ef.named.Poisson(), COUNTS, ef.named.Gamma().from_params(shape=2, rate=0.5))
    max_loglik = stats.poisson(COUNTS.mean(1, keepdims=True)).logpmf(COUNTS).sum(1)
    assert result.method == "exact"
    np.testing.assert_allclose(result, POISSON_EVIDENCE)
    np.testing.assert_allclose(result.occam_factor, np.exp(POISSON_EVIDENCE - max_loglik))


@pytest.mark.slow
def test_cubature_in_one_dimension_matches_closed_form():
    family = ef.Family(lambda x: x, ef.Integers(), lambda x: -jax.scipy.special.gammaln(x + 1))
    prior = lambda eta: 2 * np.log(0.5) + 2 * eta[0] - 0.5 * jnp.exp(eta[0])
    assert_within_stderr(ef.evidence(family, COUNTS, prior), POISSON_EVIDENCE, 1e-6)


@pytest.mark.slow
def test_evidence_with_discontinuous_prior_or_infinite_mle():
    coin, prior = ef.named.Bernoulli(), lambda eta: jax.scipy.stats.uniform.logpdf(eta[0], -1, 3)
    expected = integrate.quad(lambda eta: (1 + np.exp(-eta)) ** -7 / (1 + np.exp(eta)) ** 2 / 3, -1, 2)[0]
    assert_within_stderr(ef.evidence(coin, [1] * 7 + [0] * 2, prior), np.log(expected), 1e-6)
    logistic = lambda eta: jax.scipy.stats.logistic.logpdf(eta[0])
    assert float(ef.evidence(coin, [1] * 7, logistic)) == pytest.approx(betaln(8, 1))


def test_cubature_in_two_dimensions_matches_student_t():
    x = RNG.normal(40, 3, 6)

    def compute_log_prior(eta):
        """Return the normal-gamma log density, plus the log Jacobian from eta to the mean and precision."""
        tau = jnp.abs(2 * eta[1])
        value = jax.scipy.stats.gamma.logpdf(tau, 2, scale=0.1) + jnp.log(2 / tau)
        return jnp.where(
            eta[1] < 0, value + jax.scipy.stats.norm.logpdf(eta[0] / tau, 30, 4 / tau**0.5), -jnp.inf
        )

    expected = stats.multivariate_t(np.full(6, 30), 5 * (np.eye(6) + 16), df=4).logpdf(x)
    assert_within_stderr(ef.evidence(ef.named.Normal(), x, compute_log_prior), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("face_count", "tolerance"), [(3, 1e-6), (6, 0.03)])
def test_generic_conjugate_prior_matches_dirichlet_multinomial(face_count, tolerance):
    die, counts = (
        ef.Family(ef.features.indicator(range(1, face_count)), ef.Integers(0, face_count - 1)),
        np.arange(face_count),
    )
    result = ef.evidence(
        die, np.arange(face_count), ef.conjugate_prior(die, np.arange(face_count)), weights=counts
    )
    assert result.method == ("integration" if face_count == 3 else "importance sampling")
    assert_within_stderr(
        result,
        gammaln(counts + 1).sum() + gammaln(face_count) - gammaln(face_count + counts.sum()),
        tolerance,
    )


def test_invalid_data_raise():
    with pytest.raises(ef.FitError, match="Row 1"):
        ef.evidence(ef.named.Bernoulli(), [1, 2], lambda eta: jax.scipy.stats.logistic.logpdf(eta[0]))
