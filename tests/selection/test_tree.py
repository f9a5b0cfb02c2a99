"""Chow-Liu trees, against scikit-learn's mutual information, SciPy's spanning tree and counting."""

import jax
import numpy as np
import pytest
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.stats import entropy
from sklearn.metrics import mutual_info_score

import expfam_jax as ef


def draw_states(symbol_count, site_count, row_count=500):
    rng = np.random.default_rng(0)
    states = rng.integers(symbol_count, size=(row_count, site_count))
    for site in range(1, site_count):
        is_copied = rng.random(row_count) < 0.4
        states[is_copied, site] = (states[is_copied, rng.integers(site)] + 1) % symbol_count
    return states[:, rng.permutation(site_count)]


@pytest.mark.parametrize("support", [ef.Spins((2, 3)), ef.Binary(6), ef.Strings(3, 12)], ids=str)
def test_tree_and_likelihood_match_mutual_information(support):
    states = draw_states(len(support.values), support.site_count)
    weights = np.random.default_rng(1).integers(4, size=len(states))
    repeated = np.repeat(states, weights, axis=0)
    information = np.array([[mutual_info_score(a, b) for a in repeated.T] for b in repeated.T])
    edges = np.argwhere(minimum_spanning_tree(-np.triu(information, 1)).toarray())
    edges = np.unique(np.sort(edges, axis=1), axis=0)
    x = np.array(support.values, float)[states].reshape(-1, *support.shape)
    unweighted = np.repeat(x, weights, axis=0)
    x[weights == 0] = np.nan
    mean_loglik = information[*edges.T].sum() - sum(entropy(np.bincount(column)) for column in repeated.T)
    for result in ef.fit_tree(support, x, weights=weights), ef.fit_tree(support, unweighted):
        np.testing.assert_array_equal(result.edges, edges)
        np.testing.assert_allclose(result.mutual_information, information[*edges.T], rtol=1e-10)
        assert result.fit.loglik == pytest.approx(len(repeated) * mean_loglik, rel=1e-11)
        assert result.fit._estimate.steps <= 2  # The start point is the estimate.
    statistics = result.fit.family.statistics(unweighted)
    np.testing.assert_allclose(result.fit.family.moments(result.fit.eta), statistics.mean(axis=0), atol=1e-11)
    assert f"x[{edges[0, 0]}], x[{edges[0, 1]}]" in repr(result)
    assert result.to_frame()["second"].tolist() == edges[:, 1].tolist()


def test_unobserved_pair_is_boundary_unless_penalized():
    x = draw_states(2, 6)
    x[:, 1] = x[:, 0]
    with pytest.warns(ef.FitWarning):
        result = ef.fit_tree(ef.Binary(6), x)
    assert result.fit.status == ef.Status.BOUNDARY
    assert [0, 1] in result.edges.tolist()
    assert ef.fit_tree(ef.Binary(6), x, penalty=ef.ElasticNet(0.01, 0.0)).fit.status == ef.Status.OK


@pytest.mark.parametrize(
    ("x", "weights", "message"),
    [
        ([[1, 1], [1, 0]], None, "Row 1 of x is outside Spins"),
        ([[1, np.nan], [1, 1]], [1, 1], "Row 0 of x is outside Spins"),
        ([[1, 1], [1, -1]], [1, -1], "nonnegative"),
        ([[1, 1], [1, -1]], [0, 0], "not all 0"),
        (np.ones((3, 4, 2)), None, "one data set"),
    ],
)
def test_invalid_data_raises(x, weights, message):
    with pytest.raises(ValueError, match=message):
        ef.fit_tree(ef.Spins(2), x, weights=weights)


def test_invalid_support_or_traced_data_raises():
    with pytest.raises(TypeError, match="support must be"):
        ef.fit_tree(ef.Real(2), np.ones((3, 2)))
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda x: ef.fit_tree(ef.Spins(2), x).edges)(np.ones((3, 2)))
