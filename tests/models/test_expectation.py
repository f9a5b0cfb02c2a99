import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import expfam_jax as ef
from expfam_jax.models import expectation


@pytest.mark.parametrize("is_cached", [True, False])
def test_e_step_over_overlapping_tiles_matches_numpy(is_cached):
    rng = np.random.default_rng(0)
    x, weights, coefficients = rng.poisson(3, 2503), rng.uniform(size=2503), rng.normal(size=(2, 2))
    cache = expectation.build_statistics_cache(ef.named.Poisson()._integrand, 1.0 * x[None], weights[None], 2)
    cache = cache if is_cached else cache._replace(statistics=None)
    statistics = np.stack([np.ones(len(x)), x - np.average(x, weights=weights)])
    log_joint = coefficients @ statistics - special.gammaln(x + 1)
    responsibilities = special.softmax(log_joint, axis=0)
    expected_sums = responsibilities * weights @ statistics.T / weights.sum()

    sums, loglik = expectation.compute_expected_sums(cache, coefficients[None, None])
    assert_allclose(sums[0, 0], expected_sums, rtol=1e-11)
    assert_allclose(loglik, np.average(special.logsumexp(log_joint, axis=0), weights=weights), rtol=1e-12)
    assert_allclose(expectation.sum_statistics(cache, responsibilities[None])[0], expected_sums, rtol=1e-11)
    assert_allclose(expectation.evaluate_rows(cache, coefficients[None])[0], log_joint, atol=1e-12)
