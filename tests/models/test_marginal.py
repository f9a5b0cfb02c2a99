import itertools

import jax
import numpy as np
import pytest
from scipy import optimize
from scipy.special import logsumexp

import expfam_jax as ef

KEY = jax.random.key(0)


def build_loglik(family, x):
    """Return the marginal log likelihood as a function of eta, by enumerating the support."""
    points = np.array(list(itertools.product(family.support.values, repeat=x.shape[1])))
    statistics = np.asarray(family.statistics(points))
    is_completion = np.all((x[:, None] == points) | np.isnan(x[:, None]), axis=2)
    rows, counts = np.unique(is_completion, axis=0, return_counts=True)
    return lambda eta: (
        counts @ logsumexp(statistics @ eta, b=rows, axis=1) - len(x) * logsumexp(statistics @ eta)
    )


def test_missing_entries_match_direct_optimization():
    family, rng = ef.named.Potts(3, 3), np.random.default_rng(0)
    x = np.array(family(rng.normal(0, 0.5, family.size)).sample(KEY, 800))
    x[rng.random(x.shape) < 0.3] = np.nan
    loglik, result = build_loglik(family, x), ef.fit_marginal(family, x)
    expected = optimize.minimize(lambda eta: -loglik(eta), np.zeros(family.size), jac="3-point")
    np.testing.assert_allclose(result.eta, expected.x, atol=1e-6)
    np.testing.assert_allclose(result.loglik, -expected.fun)
    step = 1e-3 * rng.normal(size=family.size)
    second_difference = 2 * loglik(expected.x) - loglik(expected.x + step) - loglik(expected.x - step)
    np.testing.assert_allclose(step @ np.linalg.solve(result.cov, step), second_difference, rtol=1e-4)


def test_boltzmann_machine_recovers_hidden_couplings():
    machine = ef.named.Ising(7, [(i, 6) for i in range(6)])
    generator = machine.from_params(fields=0.2, couplings=[0.9, -0.7, 0.5, 0.8, -0.4, 0.6])
    x = np.array(generator.sample(KEY, 5000))
    result = ef.fit_marginal(machine, x[:, :6] > 0, hidden=1)
    assert np.all(np.abs(np.abs(result.eta) - np.abs(generator.eta)) < 4 * result.stderr)
    x[:, 6] = np.nan
    np.testing.assert_allclose(result.loglik, build_loglik(machine, x)(np.asarray(result.eta)))


def test_unidentified_parameters_are_redundant():
    x = np.random.default_rng(0).choice([-1, 1], (500, 1), p=[0.3, 0.7])
    with pytest.warns(ef.FitWarning, match="REDUNDANT.*does not determine"):
        result = ef.fit_marginal(ef.named.Ising(2), x, hidden=1)
    assert result.rank == 1
    np.testing.assert_allclose(result.distribution.mean()[0], x.mean(), atol=1e-7)


def test_invalid_input_raises_descriptive_errors():
    with pytest.raises(ValueError, match=r"Row 1 is outside.*2 \* x - 1"):
        ef.fit_marginal(ef.named.Ising(3), [[1, 1], [0, 1]], hidden=1)
    with pytest.raises(ValueError, match="completions"):
        ef.fit_marginal(ef.named.Ising(24), [[1], [-1]], hidden=23)
    with pytest.raises(ValueError, match="finite support"):
        ef.fit_marginal(ef.named.Normal(), [1, np.nan])


def test_elastic_net_satisfies_optimality_conditions():
    family, rng = ef.named.Ising(3), np.random.default_rng(0)
    x = rng.choice([-1.0, 1.0], (300, 3), p=[0.3, 0.7])
    x[rng.random(x.shape) < 0.3] = np.nan
    result, loglik = ef.fit_marginal(family, x, penalty=ef.ElasticNet(0.2, 0.5)), build_loglik(family, x)
    eta = np.asarray(result.eta)
    score = optimize.approx_fprime(eta, loglik) / len(x) - 0.1 * eta
    assert 0 < result.rank == np.count_nonzero(eta) < family.size
    np.testing.assert_allclose(score[eta != 0], 0.1 * np.sign(eta[eta != 0]), atol=1e-6)
    assert np.all(np.abs(score[eta == 0]) <= 0.1)
    np.testing.assert_allclose(result.loglik, loglik(eta))


def test_constant_entry_gives_estimate_at_infinity():
    x = [[1, 0], [1, np.nan], [1, 1], [np.nan, 1], [1, 1]]
    result = ef.fit_marginal(ef.Family(lambda x: x, ef.Binary(2)), x, throw=False)
    assert result.status == ef.Status.BOUNDARY
    np.testing.assert_allclose(result.distribution.mean(), [1, 0.75], atol=1e-7)
    np.testing.assert_allclose(result.stderr, [np.nan, (4 * 0.75 * 0.25) ** -0.5], rtol=1e-6)
