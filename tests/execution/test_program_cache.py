"""Compiled programs are held in a cache of bounded size."""

import gc
import weakref

import chex
import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import expfam_jax as ef
from expfam_jax.execution import program_cache

from compilation import count_compilations

FACES = np.arange(1, 7)


def count_executables():
    gc.collect()
    return len(jax.extend.backend.get_backend().live_executables())


def compute_log_partition(center):
    return ef.Family(lambda x: (x - center) ** 2, ef.Integers(1, 6)).log_partition([-1.0])


def test_program_is_traced_once():
    double = program_cache.cached_jit(chex.assert_max_traces(lambda factor, x: factor * x, 1), 0)
    assert [double(2, np.array(value)) for value in (1.0, 2.0)] == [2, 4]


def test_disable_jit_runs_function_on_values():
    with jax.disable_jit():
        assert program_cache.cached_jit(float)(np.array(2.0)) == 2


@pytest.mark.slow
def test_executable_count_is_bounded(monkeypatch):
    monkeypatch.setattr(program_cache, "_ENTRIES", {})
    monkeypatch.setattr(program_cache, "MAX_EQUATION_COUNT", 2000)
    counts = []
    for center in np.linspace(1, 6, 24).tolist():
        assert_allclose(compute_log_partition(center), special.logsumexp(-((FACES - center) ** 2)))
        counts.append(len(program_cache._ENTRIES))
        if len(counts) == 12:
            executable_count = count_executables()
    assert max(counts) < 12
    assert count_executables() <= executable_count


def test_recently_used_program_is_not_evicted(monkeypatch):
    monkeypatch.setattr(program_cache, "_ENTRIES", {})
    monkeypatch.setattr(program_cache, "MAX_EQUATION_COUNT", 200)
    scale = program_cache.cached_jit(jnp.multiply, 0)
    scale(0, np.ones(3))
    with count_compilations() as compilations:
        for factor in range(1, 9):
            assert_allclose(scale(factor, np.ones(3)) + np.asarray(scale(0, np.ones(3))).item(0), factor)
    assert len(compilations) <= 8 + 1  # one for each factor, and the addition


def test_equal_function_is_not_kept_alive():
    references = []
    for _ in range(3):
        statistics = lambda x: x**3
        references.append(weakref.ref(statistics))
        ef.Family(statistics, ef.Integers(1, 6)).log_partition([-1.0])
    gc.collect()
    assert [reference() is None for reference in references] == [True, True, False]
