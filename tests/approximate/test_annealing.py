import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import gammaln, i0, logsumexp

import expfam_jax as ef

from reference import load

pytestmark = pytest.mark.long_running
KEY = jax.random.key(0)
KAUFMAN_CASES = load("published")["ising"]["expected"]
LATTICES = {
    side: ef.Family(lambda s: jnp.sum(s * jnp.roll(s, 1, 0) + s * jnp.roll(s, 1, 1)), ef.Spins((side, side)))
    for side in (8, 16)
}


def assert_close(estimate, expected):
    assert abs(estimate.value - expected) < min(0.1, 4 * estimate.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("case", KAUFMAN_CASES[3:], ids=lambda case: f"{case['L']}-{case['beta']:.2f}")
def test_ising_lattice_matches_kaufman_solution(case):
    estimate = ef.estimate_log_partition(LATTICES[case["L"]], case["beta"], KEY, tolerance=0.03)
    assert_close(estimate, case["log_Z"])
    assert (
        abs(estimate.entropy - case["log_Z"] + case["beta"] * case["mean_bond_sum"])
        < 4 * estimate.entropy_stderr
    )


@pytest.mark.slow
def test_maxent_recovers_critical_coupling():
    case = KAUFMAN_CASES[7]
    result = ef.maxent(LATTICES[16], case["mean_bond_sum"], method=ef.MCMC(ess=2000, chains=128), key=KEY)
    assert abs(result.eta[0] - case["beta"]) < 4 * result.mc_stderr[0] < 0.01 * case["beta"]


def test_log_partition_of_non_pairwise_statistics():
    family, up_counts = ef.Family(lambda s: jnp.abs(s.sum()) ** 1.5, ef.Spins(30)), np.arange(31)
    log_masses = (
        gammaln(31)
        - gammaln(up_counts + 1)
        - gammaln(31 - up_counts)
        + 0.1 * np.abs(2 * up_counts - 30) ** 1.5
    )
    assert_close(ef.estimate_log_partition(family, 0.1, KEY), logsumexp(log_masses))


@pytest.mark.slow
def test_log_partition_on_product_of_every_support_type():
    support = ef.Product(
        ef.Positive(), ef.Circle(), ef.Integers(), ef.Integers(1, 3), ef.Simplex(3), ef.Real()
    )
    statistics = lambda x: [x[0], jnp.cos(x[1]), x[2], x[3], jnp.log(x[4]), (x[7] - 1000) ** 2]
    family = ef.Family(statistics, support, lambda x: -jax.scipy.special.gammaln(x[2] + 1))
    partition = (
        1 / 0.01 * 2 * np.pi * i0(3) * np.exp(np.e) * np.exp([0.5, 1, 1.5]).sum() / 12 * (np.pi / 1e4) ** 0.5
    )
    assert_close(ef.estimate_log_partition(family, [-0.01, 3, 1, 0.5, 2, -1e4], KEY), np.log(partition))


@pytest.mark.slow
def test_separated_modes_are_integrated_and_divergence_is_flagged():
    double_well = ef.Family(lambda x: [x[0], jnp.sum((x**2 - 25) ** 2)], ef.Real(2))
    grid = np.linspace(-8, 8, 20001)
    expected = sum(
        logsumexp(coefficient * grid - (grid**2 - 25) ** 2 / 10) + np.log(16 / 20000)
        for coefficient in (0.1, 0)
    )
    assert_close(ef.estimate_log_partition(double_well, [0.1, -0.1], KEY), expected)
    failed = ef.estimate_log_partition(double_well, [[0.1, 1e-3], [np.nan, 0], [0, 0]], KEY)
    np.testing.assert_array_equal(failed.value[:2], [np.inf, np.nan])
    assert not failed.ok.any()


def test_missed_narrow_mode_raises_inaccurate():
    narrow_peak = ef.Family(lambda x: jnp.all(x == 1), ef.Binary(40))
    with pytest.raises(ef.FitError, match="INACCURATE"):
        ef.estimate_log_partition(narrow_peak, 40.0, KEY)


@pytest.mark.slow
def test_tempering_mixes_between_symmetric_modes():
    ferromagnet = ef.named.Ising(30).from_params(fields=0.01, couplings=0.1)
    draws, up_counts = ef.sample_mcmc(ferromagnet, KEY, 4000), np.arange(31)
    log_masses = (
        -gammaln(up_counts + 1)
        - gammaln(31 - up_counts)
        + 0.01 * (2 * up_counts - 30)
        + 0.05 * (2 * up_counts - 30) ** 2
    )
    assert (
        abs(np.mean(draws.x.sum(axis=1) > 0) - np.exp(logsumexp(log_masses[16:]) - logsumexp(log_masses)))
        < 0.035
    )
    unmixed = ef.sample_mcmc(ferromagnet, KEY, 4000, method=ef.MCMC(tempering=False), throw=False)
    assert unmixed.status == ef.Status.INACCURATE
    assert unmixed.r_hat > 2
