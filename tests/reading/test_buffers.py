"""A result does not depend on what the caller does to an argument after the call."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import expfam_jax as ef
from expfam_jax.execution.memory import allocate_aligned
from expfam_jax.regression.data import Data
from expfam_jax.regression.reading import store_data

GAMMA, POISSON = ef.named.Gamma(), ef.named.Poisson()


def create_buffer(values):
    """Copy `values` to an aligned array, since JAX on a CPU aliases only aligned arrays."""
    buffer = allocate_aligned(np.shape(values), float)
    buffer[...] = values
    return buffer


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2000, 1000), (60, 1000)])
@pytest.mark.parametrize("reduce", [ef.summarize, lambda *args: ef.fit(*args, throw=False)])
def test_buffer_can_be_overwritten_immediately_after_call(reduce, shape):
    x = np.random.default_rng(0).gamma(3, 1, shape)
    buffer, scales, results = create_buffer(x), [1, 10, 100, 1000] * 3, []
    for scale in scales:
        np.multiply(x, scale, out=buffer)
        results.append(reduce(GAMMA, buffer))
        buffer[-1] = np.nan
    for scale, result in zip(scales, results, strict=True):
        means = result.moments[:, 1] if reduce is ef.summarize else result.distribution.mean()
        assert_allclose(means, scale * x.mean(axis=1), rtol=1e-9)


@pytest.mark.parametrize("row_count", [6, 140_000])
def test_reweight_copies_its_matrix(row_count):
    matrix = create_buffer(np.random.default_rng(0).normal(size=(row_count, 2)))
    targets = matrix.mean(axis=0) + 0.01
    result = ef.reweight(pd.DataFrame(matrix, copy=False), targets)
    matrix *= 2
    assert_allclose(result.fit.family.moments(result.fit.eta), targets, rtol=1e-8)


def test_vjp_copies_its_data():
    x = create_buffer(np.random.default_rng(0).poisson(3, (2, 40_000)))
    expected = (x - x.mean(axis=1, keepdims=True)).sum(axis=0) / x.shape[1]
    _, pullback = jax.vjp(lambda w: ef.fit(POISSON, x, weights=w).params["rate"].sum(), np.ones(x.shape[1]))
    x[:] = 0
    assert_allclose(pullback(1.0)[0], expected, atol=1e-14)


@pytest.mark.parametrize(
    "create",
    [
        lambda values: ef.Finite(values, values),
        lambda values: ef.Real(breakpoints=values),
        lambda values: ef.ElasticNet(values, 0.5),
        lambda values: ef.features.indicator(values),
        lambda values: ef.named.Dirichlet(3)(values),
        lambda values: POISSON.from_params(rate=values),
        lambda values: ef.maxent(POISSON, values[:, None], n=values),
        lambda values: ef.conjugate_prior(POISSON, values, weights=values),
        lambda values: ef.summarize(POISSON, values, values, groups=values),
        lambda values: ef.glm(POISSON, values, values, freq_weights=values),
    ],
)
def test_no_leaf_aliases_an_argument(create):
    values = create_buffer([1, 2, 4])
    leaves = jax.tree.leaves(create(values))
    expected = list(map(np.array, leaves))
    values[:] = -1
    assert leaves
    for leaf, copy in zip(leaves, expected, strict=True):
        assert_array_equal(leaf, copy)


def test_memory_mapped_regression_copies_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("expfam_jax.regression.reading.get_memory_budget", lambda: 2**10)
    monkeypatch.setattr("expfam_jax.regression.streaming._SAMPLE", 2**16)
    rng = np.random.default_rng(0)
    np.save(tmp_path / "X.npy", rng.normal(size=(2**19 + 1, 2)))
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    weights = np.ones(len(X))
    data = store_data(Data(X, np.zeros(len(X)), freq_weights=weights))
    weights *= 2
    assert sum(block.freq_weights.sum() for block in data.source.reader) == len(X)
