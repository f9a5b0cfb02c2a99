import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax.core import linalg

parametrize_sizes = pytest.mark.parametrize("size", [1, 3, 12])


@parametrize_sizes
def test_products_and_solves_match_numpy(size):
    rng = np.random.default_rng(0)
    statistics, weights, rhs = rng.normal(size=(size, 32)), rng.random(32), rng.normal(size=(size, size))
    matrix = linalg.compute_weighted_gram(jnp.array(statistics), weights)
    assert_allclose(matrix, statistics @ np.diag(weights) @ statistics.T)
    assert_allclose(linalg.solve_positive_definite(matrix, jnp.array(rhs)), np.linalg.solve(matrix, rhs))
    assert np.isnan(linalg.solve_positive_definite(-matrix, jnp.array(rhs))).all()
    assert_allclose(linalg.combine_rows(rhs, statistics, rhs[0]), rhs @ (statistics - rhs[0][:, None]))


@parametrize_sizes
def test_orthonormalize_rows_detects_dependent_row(size):
    statistics = np.random.default_rng(0).normal(size=(size, 32))
    statistics = np.vstack([statistics, statistics.sum(axis=0)])
    basis = linalg.orthonormalize_rows(jnp.array(statistics), jnp.linalg.norm(statistics, axis=1))
    rows = basis.transform @ statistics
    assert_allclose(rows @ rows.T, np.diag([1] * size + [0]), atol=1e-12)
    assert_allclose(basis.factor.T @ rows, statistics, atol=1e-12)
    assert_allclose(basis.relations[-1], [-1] * size + [1])
