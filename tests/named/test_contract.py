"""The mathematical identities that every named family satisfies."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

from named_cases import CASES

SAMPLE_COUNT, OBSERVATION_COUNT = 40_000, 500


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def distribution(case):
    return case.family.from_params(**case.params)


@pytest.fixture(scope="module")
def samples(distribution):
    return np.asarray(distribution.sample(jax.random.key(1), SAMPLE_COUNT))


@pytest.fixture(scope="module")
def custom_family(case):
    return ef.Family(case.phi, case.support or case.family.support, case.log_base)


@pytest.fixture(scope="module")
def result(case, samples):
    return ef.fit(case.family, samples[:OBSERVATION_COUNT])


def compute_expected_log_prob(case, x):
    return (getattr(case.oracle, "logpmf", None) or case.oracle.logpdf)(x)


def assert_mean_close(values, expected):
    errors = np.std(values, axis=0) / np.sqrt(len(values))
    assert np.all(np.abs(np.mean(values, axis=0) - expected) <= 4.5 * errors + 1e-12)


def test_every_family_has_a_case():
    graphical_models = {
        "Ising",
        "MarkovChain",
        "Potts",
    }  # These have no closed forms, and tests/discrete covers them.
    assert {name.split()[0] for name in CASES} | graphical_models == set(ef.named.__all__)


@pytest.mark.slow
def test_log_prob_matches_oracle(case, distribution, samples):
    x = samples[:20]
    assert_allclose(distribution.log_prob(x), compute_expected_log_prob(case, x), rtol=1e-10, atol=1e-12)
    assert_allclose(
        case.family(distribution.eta).log_prob(x), compute_expected_log_prob(case, x), rtol=1e-10, atol=1e-12
    )


@pytest.mark.slow
def test_entropy_matches_oracle(case, distribution, samples):
    if hasattr(case.oracle, "entropy"):
        assert_allclose(distribution.entropy(), case.oracle.entropy(), rtol=1e-8)
    else:
        assert_mean_close(-compute_expected_log_prob(case, samples[:2000]), distribution.entropy())


@pytest.mark.slow
def test_cdf_matches_oracle_quantile_and_samples(case, distribution, samples):
    if case.family.support.event_shape:
        with pytest.raises(ValueError, match="points that are numbers"):
            distribution.cdf(0.0)
        return
    x, probabilities = samples[:20], np.asarray(distribution.cdf(samples))
    assert_allclose(probabilities[:20], case.oracle.cdf(x), rtol=1e-9)
    assert_allclose(
        distribution.quantile(probabilities[:20][probabilities[:20] < 1]),
        x[probabilities[:20] < 1],
        rtol=1e-8,
    )
    if case.family.support.discrete:
        probabilities = probabilities - np.random.default_rng(0).random(SAMPLE_COUNT) * np.exp(
            compute_expected_log_prob(case, samples)
        )
    assert stats.kstest(probabilities, "uniform").pvalue > 1e-3


@pytest.mark.slow
def test_moments_match_samples(case, distribution, samples, custom_family):
    phi = np.asarray(custom_family.statistics(samples))
    assert_allclose(case.family.statistics(samples[:20]), phi[:20], rtol=1e-10, atol=1e-13)
    moments, fisher = case.family.moments(distribution.eta), case.family.fisher(distribution.eta)
    assert_mean_close(phi, moments)
    centered = (phi - moments)[:, :8]
    assert_mean_close(centered[:, None] * centered[:, :, None], fisher[:8, :8])
    assert_mean_close(samples, distribution.mean())
    assert_mean_close(np.abs(samples - distribution.mean()) ** 2, distribution.variance())


def test_parameter_maps_round_trip(case, distribution):
    params = case.family(distribution.eta).params
    assert list(params) == list(case.params)
    for name, value in case.params.items():
        assert_allclose(params[name], value, rtol=1e-12, atol=1e-14)
    assert_allclose(case.family.from_params(**params).eta, distribution.eta, rtol=1e-12, atol=1e-14)


@pytest.mark.slow
def test_fit_matches_moments_and_inverse_fisher(case, samples, custom_family, result):
    x, family = samples[:OBSERVATION_COUNT], case.family
    assert result.ok
    assert_allclose(
        family.moments(result.eta), custom_family.statistics(x).mean(axis=0), rtol=1e-9, atol=1e-12
    )
    assert_allclose(result.loglik, result.distribution.log_prob(x).sum(), rtol=1e-10)
    cov = np.linalg.inv(family.fisher(result.eta)) / OBSERVATION_COUNT
    assert_allclose(result.cov, cov, rtol=1e-7, atol=1e-10 * cov.max())
    assert_allclose(result.stderr, np.sqrt(np.diag(cov)), rtol=1e-7)
    for name, value in case.fit(x).items() if case.fit else ():
        assert_allclose(result.params[name], value, rtol=1e-7)


@pytest.mark.slow
def test_params_stderr_matches_delta_method(case, result):
    params = lambda eta: case.family(eta).params
    jacobians, cov = jax.jit(jax.jacfwd(params))(result.eta), np.asarray(result.cov)
    for name, error in result.params_stderr.items():
        for get_component in np.real, np.imag:
            jacobian = get_component(jacobians[name])
            assert_allclose(
                get_component(error), np.sqrt(np.sum(jacobian @ cov * jacobian, axis=-1)), rtol=1e-7
            )
        assert name in str(result)


@pytest.mark.slow
def test_fits_from_summaries_and_moments_match_fit_from_data(case, samples, result):
    x = samples[:OBSERVATION_COUNT]
    summary = ef.summarize(case.family, x[:100]) + ef.summarize(case.family, x[100:])
    merged = ef.fit(case.family, summary)
    assert_allclose(merged.eta, result.eta, rtol=1e-8)
    assert_allclose(merged.loglik, result.loglik, rtol=1e-10)
    assert_allclose(ef.maxent(case.family, summary.moments).eta, result.eta, rtol=1e-8)


@pytest.mark.slow
def test_kl_is_bregman_divergence_of_log_partition(case, distribution, samples, result):
    family, other = case.family, result.distribution
    log_partition_difference = family.log_partition(other.eta) - family.log_partition(distribution.eta)
    assert_allclose(
        ef.kl(distribution, other),
        log_partition_difference - (other.eta - distribution.eta) @ family.moments(distribution.eta),
        atol=1e-10,
    )


@pytest.mark.slow
def test_closed_forms_match_custom_family(case, distribution, samples, custom_family, result):
    if case.support is None:
        with pytest.raises(ValueError, match="integration"):
            custom_family.log_partition(distribution.eta)
        return
    tolerance = 1e-5 if case.support.event_shape else 1e-7
    for method in "log_partition", "moments", "fisher":
        actual, expected = (
            getattr(family, method)(distribution.eta) for family in (case.family, custom_family)
        )
        assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 10)
    if not case.support.event_shape:
        other = ef.fit(custom_family, samples[:OBSERVATION_COUNT])
        assert_allclose(result.eta, other.eta, rtol=1e-7)
        assert_allclose(result.loglik, other.loglik, rtol=1e-8)
