import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import expfam_jax as ef

KEY = jax.random.key(0)
STATISTICS = np.random.default_rng(0).normal(size=(600, 200))
STATISTICS[:, 9] = STATISTICS[:, 7] + STATISTICS[:, 8] + 0.6 * STATISTICS[:, 9]
STATISTICS[:, 10], STATISTICS[:, 11] = 1, 2 * STATISTICS[:, 50]
FAMILY = ef.Family(lambda row: row, ef.Finite(STATISTICS))


def sample_counts(true_eta, seed=0, n=4000):
    return np.random.default_rng(seed).multinomial(
        n, softmax(STATISTICS[:, list(true_eta)] @ list(true_eta.values()))
    )


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["bic", "held_out"])
def test_true_statistics_are_recovered(criterion):
    weights = sample_counts({3: 0.3, 120: -0.2, 199: 0.15})
    result = ef.pursue(FAMILY, STATISTICS, criterion, weights=weights, key=KEY)
    assert result.selected[:3] == (3, 120, 199)
    assert len(result.selected) <= (3 if criterion == "bic" else 5)
    selected = STATISTICS[:, result.selected]
    np.testing.assert_allclose(
        softmax(selected @ result.fit.eta) @ selected, weights @ selected / 4000, atol=1e-10
    )
    assert all(after.score < before.score for before, after in itertools.pairwise(result.path))


def test_uniform_data_select_no_statistic():
    results = [ef.pursue(FAMILY, STATISTICS, weights=sample_counts({0: 0}, seed)) for seed in range(20)]
    assert [result.selected for result in results] == [()] * 20
    assert results[0].fit.ok
    np.testing.assert_allclose(results[0].fit.aic, 8000 * np.log(600))


def test_proxy_statistic_is_removed_and_start_is_kept():
    result = ef.pursue(FAMILY, STATISTICS, weights=sample_counts({7: 0.4, 8: 0.4}, n=20_000), start=[0])
    assert sorted(result.selected) == [0, 7, 8]
    assert (result.path[1].change, result.path[-1].change) == ("+ phi[9]", "- phi[9]")
    assert (
        len(
            ef.pursue(FAMILY, STATISTICS, "aic", weights=sample_counts({7: 0.4, 8: 0.4}), max_size=1).selected
        )
        == 1
    )


@pytest.mark.slow
def test_non_normalizable_subsets_are_skipped():
    powers = ef.Family(ef.features.polynomial(5), ef.Real())
    x = ef.Family(ef.features.polynomial(4), ef.Real())([0, 0, 1.2, -0.5]).sample(KEY, 5000)
    assert sorted(ef.pursue(powers, x).names) == ["x^3", "x^4"]


@pytest.mark.slow
def test_closed_form_family_in_four_dimensions_recovers_sparse_precision():
    precision = np.eye(4) + 0.4 * np.eye(4)[[1, 0, 2, 3]]
    x = np.random.default_rng(0).multivariate_normal(np.zeros(4), np.linalg.inv(precision), 2000)
    names = ef.pursue(ef.named.MultivariateNormal(4), x).names
    assert sorted(names) == ["x[0] x[0]", "x[0] x[1]", "x[1] x[1]", "x[2] x[2]", "x[3] x[3]"]


def test_invalid_data_or_criterion_raises():
    with pytest.raises(ValueError, match="Row 1 is NaN"):
        ef.pursue(ef.Family(lambda x: [x, jnp.sqrt(x)], ef.Integers(0, 5)), [1, np.nan])
    with pytest.raises(ValueError, match="'bic', 'aic' or 'held_out'"):
        ef.pursue(FAMILY, STATISTICS, "mdl")
