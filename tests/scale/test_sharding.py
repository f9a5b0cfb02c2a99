import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax import named

from families import quartic
from meshes import collectives, sharded

rng = np.random.default_rng(0)
SHAPE = 16, 256
CASES = {
    "integrated": (quartic, rng.normal(0, 0.7, SHAPE) + rng.choice([-2, 2], SHAPE)),
    "enumerable": (
        ef.Family(lambda x: [x, x**2], ef.Finite(np.arange(9))),
        1.0 * rng.binomial(8, 0.4, SHAPE),
    ),
    "closed_form": (named.Gamma(), rng.gamma(3, 2, SHAPE)),
    "product": (ef.independent(named.Exponential(), named.Normal()), rng.gamma(3, 2, (*SHAPE, 2))),
    "spins": (named.Ising(4), rng.choice([-1.0, 1.0], (*SHAPE, 4))),
}
parametrize_axis_types = pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])


def assert_results_close(actual, expected, shard_shape=None):
    for field in "eta", "stderr", "loglik", "aic", "status":
        value = getattr(actual, field)
        assert_allclose(value, getattr(expected, field), rtol=1e-8, atol=1e-10)
        assert (
            shard_shape is None or value.sharding.shard_shape(value.shape)[: len(shard_shape)] == shard_shape
        )


@pytest.mark.slow
@parametrize_axis_types
@pytest.mark.parametrize("name", CASES)
def test_sharded_batch_stays_sharded(name, explicit):
    family, x = CASES[name]
    x = np.where(np.arange(16).reshape(-1, *[1] * (x.ndim - 1)) == 9, np.nan, x)
    with pytest.warns(ef.FitWarning, match=r"15 OK, 1 INVALID_DATA.\n  \[9\]"):
        actual = ef.fit(family, sharded(x, "d", explicit=explicit))
    expected = ef.fit(family, x, throw=False)
    assert_results_close(actual, expected, (4,))
    assert_results_close(actual[5], expected[5])
    assert repr(actual) == repr(expected)
    assert_allclose(actual.distribution.log_prob(x[:, 0]), expected.distribution.log_prob(x[:, 0]))


@pytest.mark.slow
@parametrize_axis_types
@pytest.mark.parametrize("name", ["enumerable", "closed_form"])
def test_compiled_batch_has_no_collectives(name, explicit):
    family, x = CASES[name]
    fit = lambda x: (lambda result: (result.eta, result.stderr))(ef.fit(family, x))
    compiled = jax.jit(fit).lower(sharded_x := sharded(x, "d", explicit=explicit)).compile()
    assert collectives(compiled) == []
    for actual, expected in zip(compiled(sharded_x), fit(x), strict=True):
        assert_allclose(actual, expected, rtol=1e-8)
        assert actual.sharding.shard_shape(actual.shape)[0] == 4


@pytest.mark.slow
@parametrize_axis_types
@pytest.mark.parametrize("name", CASES)
def test_sharded_observations_are_reduced(name, explicit):
    (family, x), weights = CASES[name], rng.integers(0, 3, 256) * (np.arange(256) > 70)
    actual = ef.fit(family, sharded(x[0], "d", explicit=explicit), weights=weights)
    assert_results_close(actual, ef.fit(family, x[0], weights=weights))


@pytest.mark.slow
@parametrize_axis_types
def test_sharded_observations_under_jit_and_grad(explicit):
    family, x = CASES["closed_form"]
    compute_gradient = jax.grad(lambda x: ef.fit(family, x).params["shape"])
    compiled = jax.jit(compute_gradient).lower(sharded_x := sharded(x[0], "d", explicit=explicit)).compile()
    assert not any("256" in line for line in collectives(compiled))
    assert_allclose(compiled(sharded_x), compute_gradient(x[0]), rtol=1e-8)


@parametrize_axis_types
def test_batch_and_observations_sharded_together(explicit):
    family, x = CASES["closed_form"]
    x = np.where(np.arange(256) == 200, np.where(np.arange(16) == 3, -1, 1)[:, None] * x, x)
    sharded_x = sharded(x, "a", "b", explicit=explicit)
    with jax.set_mesh(sharded_x.sharding.mesh):
        actual = ef.fit(family, sharded_x, throw=False)
    assert_results_close(actual, ef.fit(family, x, throw=False))
    assert "Row 200 is outside" in actual[3].message


@pytest.mark.slow
@parametrize_axis_types
def test_sharded_responses_share_design_matrix(explicit):
    X, y = rng.normal(size=(60, 2)), rng.gamma(3, 2, (16, 60))
    actual, expected = (
        ef.glm(named.Gamma(), X, y, link="log") for y in (sharded(y, "d", explicit=explicit), y)
    )
    for field in "coef", "stderr", "deviance", "pvalues":
        assert_allclose(value := getattr(actual, field), getattr(expected, field), rtol=1e-8)
        assert value.sharding.shard_shape(value.shape)[0] == 4
    assert_allclose(actual[3].predict(), expected[3].predict())
    assert repr(actual) == repr(expected)


@pytest.mark.slow
def test_two_processes_match_single_process():
    example = pathlib.Path(__file__).parents[2] / "examples" / "two_processes.py"
    environment = os.environ | {"PYTHONPATH": str(example.parents[1])}
    output = subprocess.check_output([sys.executable, example], env=environment, text=True, timeout=600)
    differences = [float(line.rpartition(" ")[2]) for line in output.splitlines() if "differs" in line]
    assert len(differences) == 6
    assert max(differences) < 1e-9
