"""Posteriors, against quadrature over the parameter and against textbook formulas."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import expfam_jax as ef
from expfam_jax import named

KEY = jax.random.key(0)
BETA = named.Beta().from_params(a=2, b=3), stats.beta(2, 3)
GAMMA = named.Gamma().from_params(shape=3, rate=2), stats.gamma(3, 0, 0.5)
INVERSE_GAMMA = named.InverseGamma().from_params(shape=3, scale=2), stats.invgamma(3, 0, 2)
NORMAL = named.Normal().from_params(mu=1, sigma=0.5), stats.norm(1, 0.5)
COUNTS, POSITIVE_VALUES = [1, 0, 3, 1], [1.2, 2.5, 1.7]

# A case is the family, the prior, data, SciPy's log likelihood, and the map from the parameter to eta.
PAIRS = {
    "Bernoulli": (named.Bernoulli(), BETA, [1, 0, 1], stats.bernoulli.logpmf, special.logit),
    "binomial": (named.Binomial(4), BETA, COUNTS, lambda x, p: stats.binom.logpmf(x, 4, p), special.logit),
    "geometric": (
        named.Geometric(),
        BETA,
        COUNTS,
        lambda x, p: stats.geom.logpmf(x, p, -1),
        lambda p: np.log1p(-p),
    ),
    "negative binomial": (
        named.NegativeBinomial(2.5),
        BETA,
        COUNTS,
        lambda x, p: stats.nbinom.logpmf(x, 2.5, p),
        lambda p: np.log1p(-p),
    ),
    "Poisson": (named.Poisson(), GAMMA, COUNTS, stats.poisson.logpmf, np.log),
    "exponential": (
        named.Exponential(),
        GAMMA,
        POSITIVE_VALUES,
        lambda x, r: stats.expon.logpdf(x, 0, 1 / r),
        np.negative,
    ),
    "Pareto": (named.Pareto(), GAMMA, POSITIVE_VALUES, stats.pareto.logpdf, np.negative),
    "Laplace": (
        named.Laplace(2),
        INVERSE_GAMMA,
        POSITIVE_VALUES,
        lambda x, b: stats.laplace.logpdf(x, 2, b),
        lambda b: -1 / b,
    ),
    "Rayleigh": (
        named.Rayleigh(),
        INVERSE_GAMMA,
        POSITIVE_VALUES,
        lambda x, v: stats.rayleigh.logpdf(x, 0, v**0.5),
        lambda v: -1 / v,
    ),
    "known shape": (
        ef.fix(named.Gamma(), {"log x": 1.5}),
        GAMMA,
        POSITIVE_VALUES,
        lambda x, r: stats.gamma.logpdf(x, 2.5, 0, 1 / r),
        np.negative,
    ),
    "known variance": (
        ef.fix(named.Normal(), {"x^2": -1 / 8}),
        NORMAL,
        POSITIVE_VALUES,
        lambda x, m: stats.norm.logpdf(x, m, 2),
        lambda m: m / 4,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_one_parameter_posterior_matches_quadrature(name):
    family, (prior, scipy_prior), x, log_likelihood, to_eta = PAIRS[name]
    joint = lambda value, x: np.exp(np.sum(log_likelihood(x, value)) + scipy_prior.logpdf(value))
    evidence = lambda x: integrate.quad(
        joint,
        *scipy_prior.ppf([1e-15, 1 - 1e-9]),
        args=(x,),
        points=scipy_prior.ppf([0.1, 0.9, 0.9999]),
        epsabs=0,
    )[0]
    posterior, median = ef.posterior(family, x, prior), scipy_prior.median()
    assert posterior.exact
    assert_allclose(posterior.log_evidence, np.log(evidence(x)), rtol=1e-6)
    assert_allclose(posterior.distribution.prob(median), joint(median, x) / evidence(x), rtol=1e-6)
    assert_allclose(posterior.predictive.prob(x[0]), evidence([*x, x[0]]) / evidence(x), rtol=1e-6)
    eta_density = lambda value: joint(value, x) / abs(to_eta(value + 1e-6) - to_eta(value - 1e-6))
    mode = optimize.minimize_scalar(
        lambda value: -eta_density(value), bounds=scipy_prior.ppf([0.001, 0.999])
    ).x
    assert_allclose(ef.fit(family, x, prior=prior).eta[0], to_eta(mode), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_dirichlet_posterior_matches_dirichlet_multinomial():
    alpha, x = np.array([0.5, 1, 2]), np.array([[3, 0, 2]])
    prior = named.Dirichlet(3).from_params(alpha=alpha)
    posterior = ef.posterior(named.Multinomial(3, 5), x, prior)
    assert_allclose(posterior.log_evidence, stats.dirichlet_multinomial.logpmf(x[0], alpha, 5))
    assert_allclose(
        posterior.predictive.log_prob([[1, 1, 3], [1, 1, 1]]),
        [stats.dirichlet_multinomial.logpmf([1, 1, 3], alpha + x[0], 5), -np.inf],
    )
    labels = ef.posterior(named.Categorical(3), [0, 2], prior, weights=[3, 2])
    probabilities = (alpha + x[0]) / 8.5
    assert_allclose(labels.predictive.prob([0, 1, 2]), probabilities)
    assert_allclose(
        np.bincount(np.asarray(labels.predictive.sample(KEY, 20_000), int)) / 20_000,
        probabilities,
        atol=0.015,
    )
    assert_allclose(
        ef.fit(named.Categorical(3), [0, 2], weights=[3, 2], prior=prior).params["probs"], probabilities
    )


@pytest.mark.parametrize("offset", [0, 1e9])
def test_normal_gamma_evidence_matches_student_t(offset):
    x = np.array([0.5, 2.0, -1.0, 3.0])
    prior = named.NormalGamma().from_params(mean=offset + 1, count=2, shape=3, rate=4)
    posterior = ef.posterior(named.Normal(), x + offset, prior)
    student = lambda n: stats.multivariate_t(np.ones(n), 4 / 3 * (np.eye(n) + 1 / 2), df=6)
    assert_allclose(posterior.log_evidence, student(4).logpdf(x), rtol=1e-12 if not offset else 1e-7)
    assert_allclose(
        posterior.predictive.log_prob(offset + 2),
        student(5).logpdf([*x, 2]) - student(4).logpdf(x),
        rtol=1e-6,
    )
    first = ef.posterior(named.Normal(), x[:1] + offset, prior)
    second = ef.posterior(named.Normal(), x[1:] + offset, first.distribution)
    assert_allclose(first.log_evidence + second.log_evidence, posterior.log_evidence)
    if not offset:
        params, mode = posterior.distribution.params, ef.fit(named.Normal(), x, prior=prior).params
        assert_allclose(
            [mode["mu"], mode["sigma"] ** -2], [params["mean"], (params["shape"] - 1.5) / params["rate"]]
        )


def test_normal_wishart_evidence_matches_sequential_updates():
    scale, x = np.array([[1, 0.3], [0.3, 2]]), np.array([[0.5, 1], [2, -1], [1, 1]])
    prior, evidence = named.NormalWishart(2).from_params(mean=[1, 0], count=2, df=4, scale=scale), 0
    posterior = ef.posterior(named.MultivariateNormal(2), x, prior)
    for row in x:
        mean, count, df, scale = map(np.asarray, prior.params.values())
        shape = np.linalg.inv(scale) * (count + 1) / (count * (df - 1))
        evidence += stats.multivariate_t(mean, shape, df=df - 1).logpdf(row)
        prior = ef.posterior(named.MultivariateNormal(2), row[None], prior).distribution
    assert_allclose(posterior.log_evidence, evidence)
    assert_allclose(posterior.distribution.eta, prior.eta)
    assert posterior.members(KEY, 5).batch_shape == (5,)


def test_pseudo_observations_give_the_classical_posterior():
    pseudo_prior = ef.conjugate_prior(named.Poisson(), moments=1.5, n=2)
    actual, expected = (ef.posterior(named.Poisson(), COUNTS, prior) for prior in (pseudo_prior, GAMMA[0]))
    assert_allclose(actual.distribution.eta, expected.distribution.eta)
    assert_allclose(actual.log_evidence, expected.log_evidence)
    normal = ef.posterior(
        named.Normal(), POSITIVE_VALUES, ef.conjugate_prior(named.Normal(), [0, 2])
    ).distribution.params
    pooled = np.array([0, 2, *POSITIVE_VALUES])
    assert_allclose(list(normal.values()), [pooled.mean(), 5, 4, 2.5 * pooled.var()])


def test_batch_handles_empty_and_invalid_elements():
    with pytest.warns(ef.FitWarning, match=r"first \[2\]: Row 1 is outside"):
        posterior = ef.posterior(
            named.Poisson(), [[1, 4], [9, 9], [1, -1]], GAMMA[0], weights=[[1, 1], [0, 0], [1, 1]]
        )
    assert_allclose(posterior.distribution.params["shape"], [8, 3, np.nan])
    assert_allclose(posterior.log_evidence[1:], [0, np.nan], atol=1e-14)
    with pytest.raises(ValueError, match="Row 1 is outside"):
        ef.posterior(named.Poisson(), [1, -1], GAMMA[0])


@pytest.mark.slow
def test_laplace_is_exact_for_a_normal_posterior():
    family = ef.fix(named.Normal(), {"x^2": -0.5})
    laplace = ef.posterior(family, POSITIVE_VALUES, lambda eta: NORMAL[0].log_prob(eta[0]))
    assert not laplace.exact
    assert_allclose(
        laplace.log_evidence, stats.multivariate_normal(np.ones(3), np.eye(3) + 0.25).logpdf(POSITIVE_VALUES)
    )
    assert_allclose(
        [laplace.distribution.mean()[0], laplace.distribution.variance()[0]],
        [(4 + sum(POSITIVE_VALUES)) / 7, 1 / 7],
    )
    with pytest.raises(ValueError, match="members"):
        _ = laplace.predictive


def test_laplace_with_pseudo_observations_approximates_exact_evidence():
    coin = ef.Family(lambda x: x, ef.Finite([0, 1]))
    posterior = ef.posterior(
        coin, [0, 1], ef.conjugate_prior(coin, [0, 1], weights=[30, 20]), weights=[40, 60]
    )
    assert_allclose(posterior.log_evidence, special.betaln(70, 80) - special.betaln(30, 20), atol=0.005)
