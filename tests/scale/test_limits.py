"""A call above a size limit raises an error that gives the size, under memory and CPU time limits."""

import json
import pathlib
import subprocess
import sys

import pytest

# Each entry holds the call and a substring of its error message.
CASES = {
    "finite support": ("ef.Family(lambda x: x * jnp.ones(2000), ef.Finite(np.arange(10**5)))", "200,000,000"),
    "spins": ("ef.fit(ef.named.Ising(100), np.ones((5, 100)))", "100"),
    "unstructured sites": ("ef.Family(lambda s: jnp.sin(s.sum()), ef.Spins(60)).log_partition(1.0)", "60"),
    "tree": ("ef.fit_tree(ef.Strings(100, 1000), np.ones((5, 1000)))", "100,000"),
    "monomials": ("ef.named.Ising(100_000)", "5,000,050,000"),
    "n-grams": ("ef.named.MarkovChain(1000, 10, 5)", "1,000,000,000,000,000,000"),
    "chain coordinates": (
        "ef.sample_mcmc(ef.Family(lambda x: x @ x, ef.Real(10**5))(-1.0), jax.random.key(0), 5)",
        "100,000",
    ),
    "chain values": (
        "ef.sample_mcmc(ef.Family(jnp.sum, ef.Strings(10**6, 9))(-1.0), jax.random.key(0), 5)",
        "1,000,000",
    ),
    "candidates": (
        "ef.pursue(ef.Family(lambda x: x * jnp.ones(10**5), ef.Integers(0, 1)), [0, 1])",
        "100,000",
    ),
    "marginal": ("ef.fit_marginal(ef.named.Ising(40), np.ones((5, 10)), hidden=30)", "1.07e+09"),
    "dimensions": ("ef.Family(lambda x: x**2, ef.Real(40)).log_partition(-np.ones(40))", "40"),
    "enumerated values": (
        "ef.Family(lambda x: x**2, ef.Product(ef.Finite(range(10**5)), ef.Real())).log_partition([-1, -1])",
        "100,000",
    ),
    "full matrix": ("ef.named.MultivariateNormal(50_000)", "50,000"),
    "named covariance": ("ef.fit(ef.named.Categorical(20_000), [0, 1], throw=False).cov", "19,999"),
    "coefficients": ("ef.glm(ef.named.Poisson(), np.ones((3, 10**5)), [1, 2, 3])", "100,001"),
    "integers": ("ef.fit(ef.named.Poisson(), [2**60])", str(2**60)),
}
PROGRAM = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60,) * 2)
import jax, jax.numpy as jnp, numpy as np, expfam_jax as ef
jax.config.update("jax_platforms", "cpu")
ef.enable_x64()
for name, call in json.loads(sys.argv[1]).items():
    try:
        eval(call)
    except Exception as error:
        print(json.dumps([name, f"{type(error).__name__}: {error}"]), flush=True)
"""


@pytest.fixture(scope="module")
def error_messages():
    pytest.importorskip("resource")
    calls = json.dumps({name: call for name, (call, _) in CASES.items()})
    root = pathlib.Path(__file__).parents[2]
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM, calls], cwd=root, capture_output=True, check=False
    )
    return dict(map(json.loads, process.stdout.splitlines()))


@pytest.mark.parametrize("name", CASES)
def test_size_limit_error_gives_size(name, error_messages):
    assert error_messages[name].startswith("ValueError")
    assert CASES[name][1] in error_messages[name]
