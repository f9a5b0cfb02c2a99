"""What a first call compiles: phi apart from the solver, and nothing that is already on disk."""

import os
import stat
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import expfam_jax as ef
from expfam_jax.execution import program_cache

X = np.random.default_rng(0).normal(size=300) * 0.6 + np.arange(300) % 2 * 2 - 1
GRID = np.linspace(-7, 7, 1401)

CACHED_FIT = """
import sys
import jax
import jax.numpy as jnp
import expfam_jax as ef

jnp.ones(3).sum()  # a compilation before the cache is enabled
print(ef.enable_compilation_cache(*sys.argv[1:]))
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rsplit("/")[-1]))
print(ef.fit(ef.named.Poisson(), [1, 2, 6]).eta[0], events.count("cache_misses"), events.count("cache_hits"))
"""


def solve_on_grid(statistics, points, x):
    """Return the maximum-likelihood eta and its Fisher matrix on equally weighted `points`."""
    table, moments = np.array(statistics(points)), np.mean(statistics(x), axis=1)
    compute_masses = lambda eta: special.softmax(eta @ table)
    compute_fisher = lambda eta: np.atleast_2d(np.cov(table, aweights=compute_masses(eta), bias=True))
    eta = optimize.minimize(
        lambda eta: special.logsumexp(eta @ table) - eta @ moments,
        np.zeros(len(table)),
        method="trust-exact",
        jac=lambda eta: table @ compute_masses(eta) - moments,
        hess=compute_fisher,
        options={"gtol": 1e-11},
    ).x
    return eta, compute_fisher(eta)


def list_compiled_functions(call):
    before = set(program_cache._ENTRIES)
    result = call()
    return result, {key[0].__name__ for key in set(program_cache._ENTRIES) - before}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator runs each stage as one program")
@pytest.mark.parametrize(
    ("support", "points", "x"),
    [(ef.Real(), GRID, X), (ef.Integers(-4, 4), np.arange(-4.0, 5), np.round(X))],
    ids=["line", "finite"],
)
@pytest.mark.parametrize(
    "statistics",
    [
        lambda x: [x, x**2, jnp.sin(1.25 * x), x**4],
        lambda x: [x / 3, x**2, x**4],
        lambda x: [x**4 / 7],
    ],
    ids=["same_size", "smaller", "one_statistic"],
)
def test_edited_phi_reuses_solver(support, points, x, statistics):
    ef.fit(ef.Family(lambda x: [x, x**2, x**3, x**4], support), x)
    result, compiled = list_compiled_functions(lambda: ef.fit(ef.Family(statistics, support), x))
    assert not any("solve" in name or "blocks" in name for name in compiled)
    eta, fisher = solve_on_grid(statistics, points, x)
    assert result.ok
    assert result.rank == len(eta)
    assert_allclose(result.eta, eta, rtol=1e-6, atol=1e-12)
    assert_allclose(result.cov, np.linalg.inv(fisher) / len(x), rtol=1e-6, atol=1e-14)


def test_padded_fit_reports_only_true_redundancy():
    family = ef.Family(lambda x: [x, x**2, 2 * x], ef.Real(), names=["a", "b", "c"])
    with pytest.warns(ef.FitWarning, match=r"depend on each other: a, c\."):
        result = ef.fit(family, X)
    assert result.rank == 2
    assert np.isnan(result.stderr).tolist() == [False, False, True]


def run_cached_fit(*args, **environment):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name} | environment
    output = subprocess.check_output([sys.executable, "-c", CACHED_FIT, *args], env=environment, text=True)
    directory, numbers = output.splitlines()
    return directory, *map(float, numbers.split())


@pytest.mark.slow
def test_second_process_compiles_nothing(tmp_path):
    directory, eta, miss_count, hit_count = run_cached_fit(XDG_CACHE_HOME=str(tmp_path))
    assert directory == str(tmp_path / "expfam_jax" / "compiled")
    assert os.name != "posix" or stat.S_IMODE(os.stat(directory).st_mode) == 0o700
    assert_allclose(eta, np.log(3), rtol=1e-6)
    assert miss_count > 0
    assert hit_count == 0
    assert run_cached_fit(directory) == (directory, eta, 0, miss_count)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_world_writable_cache_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    before = jax.config.jax_compilation_cache_dir
    with pytest.raises(PermissionError, match="any user can write"):
        ef.enable_compilation_cache(tmp_path)
    assert jax.config.jax_compilation_cache_dir == before


def test_batch_fits_with_jit_disabled():
    x = X[:80].reshape(4, 20)
    with jax.disable_jit():
        result = ef.fit(ef.Family(lambda x: [x, x**2], ef.Real()), x)
    assert_allclose(result.eta[:, 1], -0.5 / np.var(x, axis=1), rtol=1e-6)
