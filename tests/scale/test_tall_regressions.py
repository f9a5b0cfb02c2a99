"""Rows that are streamed or sharded give what the same rows give in one array."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax import named
from expfam_jax.execution import devices
from expfam_jax.regression import reading, streaming

from meshes import collectives, sharded

rng = np.random.default_rng(0)
N = 1400
X = rng.normal(size=(N, 3)) + np.array([0, 0, 50])
mean = np.exp(0.3 * X[:, 0] - 0.2 * X[:, 1] + 1)
COUNTS, RARE = rng.poisson(mean), np.arange(N) % 701 == 700
CASES = {
    "regular": (named.Poisson(), {"X": X, "y": COUNTS}, {}),
    "weighted": (
        named.Gamma(),
        {
            "X": X,
            "y": rng.gamma(3, mean),
            "offset": rng.normal(0, 0.1, N),
            "freq_weights": rng.integers(0, 3, N) * (np.arange(N) > 600),
            "var_weights": rng.uniform(0.5, 2, N),
        },
        {"link": "log"},
    ),
    "estimated_size": (named.NegativeBinomial(), {"X": X, "y": rng.poisson(mean * rng.gamma(2, 0.5, N))}, {}),
    "dependent": (named.Poisson(), {"X": np.column_stack([X[:, :2], X[:, 0] - X[:, 1]]), "y": COUNTS}, {}),
    "separated": (named.Poisson(), {"X": np.column_stack([X[:, :2], RARE]), "y": COUNTS * ~RARE}, {}),
    "constrained": (
        named.Poisson(),
        {"X": np.column_stack([X[:, :2] > 0, RARE]) * 1.0, "y": COUNTS * ~RARE},
        {"link": "identity"},
    ),
    "non-convex": (named.InverseGaussian(), {"X": X, "y": rng.wald(mean, 2)}, {"link": "log"}),
    "lasso": (named.Poisson(), {"X": X, "y": COUNTS}, {"penalty": ef.ElasticNet(0.2, 1.0)}),
}
STATUSES = {
    "dependent": ef.Status.REDUNDANT,
    "separated": ef.Status.BOUNDARY,
    "constrained": ef.Status.BOUNDARY,
}


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    monkeypatch.setattr(streaming, "_BLOCK_SIZE", 1)
    monkeypatch.setattr(streaming, "_MIN_BLOCK_ROW_COUNT", 280)
    monkeypatch.setattr(streaming, "_SAMPLE", 2000)


def to_chunks(columns):
    chunks = [
        {name: array[start : start + 333] for name, array in columns.items()} for start in range(0, N, 333)
    ]
    return {"X": ef.Chunks(chunks)}


LAYOUTS = {
    "streamed": to_chunks,
    "sharded": lambda columns: columns | {"X": sharded(columns["X"], "d", explicit=True)},
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_fit_matches_in_memory_fit(name, layout):
    family, columns, options = CASES[name]
    result, expected = (
        ef.glm(family, **arguments, **options, throw=False)
        for arguments in (LAYOUTS[layout](columns), columns)
    )
    assert result.status == expected.status == STATUSES.get(name, ef.Status.OK)
    has_stderr = np.isfinite(expected.stderr)
    assert_allclose(result.coef[has_stderr], expected.coef[has_stderr], rtol=1e-7, atol=1e-9)
    fields = ["stderr", "loglik"] + ["robust_stderr", "null_deviance", "n"] * (
        name in ("regular", "weighted")
    )
    for field in fields + ["size", "size_stderr"] * (name == "estimated_size"):
        assert_allclose(getattr(result, field), getattr(expected, field), rtol=1e-6, err_msg=field)
    if name == "weighted":
        assert_allclose(result.residuals(), expected.residuals(), atol=1e-7)
        assert_allclose(result.predict(), expected.predict(), rtol=1e-7)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_error_reports_global_row_index(layout):
    y = np.where(np.isin(np.arange(N), [900, 1300]), -1, COUNTS)
    with pytest.raises(ef.FitError, match="In row 900, y is outside"):
        ef.glm(named.Poisson(), **LAYOUTS[layout]({"X": X, "y": y}))


def test_mapped_files_and_frames_are_read_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_CPU_BYTES", 1000)
    monkeypatch.setattr(reading, "_MIN_STREAMED_SIZE", 1000)
    np.save(tmp_path / "X.npy", X)
    read_frames = lambda: (
        (pd.DataFrame(X[j : j + 500], columns=list("abc")), COUNTS[j : j + 500]) for j in (0, 500, 1000)
    )
    mapped = ef.glm(named.Poisson(), np.load(tmp_path / "X.npy", mmap_mode="r"), COUNTS)
    from_frames, expected = ef.glm(named.Poisson(), read_frames), ef.glm(named.Poisson(), X, COUNTS)
    assert from_frames.names == ("intercept", "a", "b", "c")
    for result in mapped, from_frames:
        assert len(result._data.X) < N / 2
        assert_allclose(result.coef, expected.coef, rtol=1e-8)


def test_a_pickle_keeps_the_totals_of_a_source_that_it_cannot_hold():
    result, expected = ef.glm(named.Poisson(), lambda: [(X, COUNTS)]), ef.glm(named.Poisson(), X, COUNTS)
    loaded = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(result))))
    for field in "coef", "stderr", "robust_stderr", "deviance", "null_deviance", "aic":
        assert_allclose(getattr(loaded, field), getattr(expected, field), rtol=1e-6, err_msg=field)
    assert_allclose(loaded.predict_interval(X[:3]), expected.predict_interval(X[:3]), rtol=1e-6)
    assert_allclose(
        ef.likelihood_ratio(loaded.null, loaded).statistic, expected.null_deviance - expected.deviance
    )
    assert str(loaded) == str(result)
    with pytest.raises(ValueError, match="source that its pickle could not hold"):
        loaded.residuals()


def test_exhausted_or_changing_source_is_refused():
    with pytest.raises(TypeError, match="only once"):
        ef.glm(named.Poisson(), iter([(X, COUNTS)]))
    with pytest.raises(ValueError, match="The data have changed"):
        ef.glm(named.Poisson(), lambda: [(X, rng.poisson(mean))])


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_sharded_rows_are_not_gathered_under_jit_and_grad(explicit):
    compute_slope = lambda X, y: ef.glm(named.Poisson(), X, y).coef[1]
    arguments = [sharded(array, "d", explicit=explicit) for array in (X, 1.0 * COUNTS)]
    compiled = jax.jit(jax.grad(compute_slope, 1)).lower(*arguments).compile()
    assert not any(str(N) in line for line in collectives(compiled))
    design, fitted = np.column_stack([np.ones(N), X]), ef.glm(named.Poisson(), X, COUNTS)
    assert_allclose(compiled(*arguments), design @ fitted.cov[1], atol=1e-10)
