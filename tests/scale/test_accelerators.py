"""The checks of the accelerator code paths that run on any backend."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax import named
from expfam_jax.core.pytree import is_traced
from expfam_jax.execution import program_cache

from families import bimodal, die, dirichlet, gamma, quartic

rng, KEY = np.random.default_rng(0), jax.random.key(0)
x, X = rng.gamma(3, 2, (8, 40)), rng.normal(size=(40, 2))
spins, proportions = rng.choice([-1.0, 1.0], (40, 4)), rng.dirichlet([2, 3, 4], 40)
ETA, ISING, RIDGE = np.array([1.0, -1.0]), named.Ising(4), ef.ElasticNet(0.1, 0.5)


def evaluate_methods(distribution, point):
    values = [
        distribution.log_prob(point),
        distribution.sample(KEY, 2),
        distribution.mean(),
        distribution.entropy(),
        ef.kl(distribution, distribution),
    ]
    return values + ([] if np.ndim(point) else [distribution.cdf(point), distribution.quantile(0.5)])


def evaluate_regression(y):
    result = ef.glm(named.NegativeBinomial(), X, jnp.round(y))
    return result.stderr, result.robust_stderr, result.pvalues, result.aic, result.predict_interval(X)


TRACEABLE_CALLS = {
    "fit": (lambda x: ef.fit(gamma, x).stderr, x),
    "fit in several dimensions": (lambda x: ef.fit(dirichlet, x).eta, proportions),
    "gradient of a fit": (jax.grad(lambda m: ef.maxent(die, m).eta[0]), 4.0),
    "named fit": (lambda x: ef.fit(named.Gamma(), x).params_stderr, x),
    "penalized fit": (lambda x: ef.fit(named.Gamma(), x, penalty=RIDGE).eta, x[0]),
    "curved fit": (lambda x: ef.fit(ef.Curved(named.Gamma(), lambda t: t * ETA), x, init=1.0).theta, x[0]),
    "groups": (lambda x: ef.summarize(gamma, x, groups=np.arange(40) // 37).moments, x[0]),
    "spins": (
        lambda x: [ef.fit(ISING, x, method=method).eta for method in ("exact", "pseudolikelihood")],
        spins,
    ),
    "chain": (lambda x: ef.fit(named.MarkovChain(2, 4), x).eta, (spins + 1) / 2),
    "reweight": (lambda targets: ef.reweight(X, targets).weights, np.zeros(2)),
    "distribution": (lambda eta: [evaluate_methods(gamma(eta), 1.0), gamma.check(eta)], ETA),
    "named distribution": (lambda eta: evaluate_methods(named.Gamma()(eta), 1.0), ETA),
    "draws in several dimensions": (lambda eta: dirichlet(eta).sample(KEY, 2), np.ones(3)),
    "geometry": (lambda eta: [ef.fisher_solve(die, eta, eta), ef.OutputLayer(die(eta)).eta(eta)], np.ones(1)),
    "posterior": (lambda x: ef.posterior(named.Exponential(), x, named.Gamma()(ETA)).log_evidence, x),
    "glm": (evaluate_regression, x),
}
HOST_LOOP_CALLS = {
    "chunks": lambda: ef.summarize(named.Gamma(), ef.Chunks([np.ones(2**22)])),
    "mcmc": lambda: ef.fit(ISING, spins, method="mcmc", key=KEY),
    "annealing": lambda: ef.estimate_log_partition(ef.Family(lambda x: x**2, ef.Real(2)), [-1.0, -1.0], KEY),
    "mixture": lambda: ef.fit_mixture(named.Normal(), bimodal(100), 2, key=KEY),
    "marginal": lambda: ef.fit_marginal(named.Ising(2), spins[:, :2]),
    "pursuit": lambda: ef.pursue(ISING, spins),
    "resampling": lambda: ef.goodness_of_fit(named.Exponential(), x[0], KEY, 9),
}


@pytest.fixture(scope="module", autouse=True)
def _patch_backend_to_gpu():
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        yield


def assert_lowers_for_cuda(compiled, *args, **options):
    program = compiled.trace(*args, **options).lower(lowering_platforms=("cuda",)).as_text()
    assert not re.findall(r"callback|infeed|outfeed|stablehlo\.(?:send|recv)|lapack", program)


def test_cuda_check_detects_callback():
    with pytest.raises((AssertionError, ValueError)):
        assert_lowers_for_cuda(jax.jit(lambda x: jax.pure_callback(np.sin, x, x)), ETA)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRACEABLE_CALLS)
def test_entry_point_lowers_for_cuda_without_callback(name):
    function, argument = TRACEABLE_CALLS[name]
    assert_lowers_for_cuda(jax.jit(function), argument)


@pytest.mark.slow
@pytest.mark.parametrize("name", HOST_LOOP_CALLS)
def test_host_loop_steps_lower_for_cuda(name, monkeypatch):
    add_entry, checked = program_cache._add_entry, []

    def check_and_add_entry(key, jitted, leaves):
        if not is_traced(leaves):
            assert_lowers_for_cuda(jitted, *leaves)
            checked.append(key)
        return add_entry(key, jitted, leaves)

    monkeypatch.setattr(program_cache, "_ENTRIES", {})
    monkeypatch.setattr(program_cache, "_add_entry", check_and_add_entry)
    HOST_LOOP_CALLS[name]()
    assert checked


@pytest.mark.slow
def test_accelerator_stages_match_moments():
    data = bimodal((6, 100))
    data[2, 5] = np.nan
    results = ef.fit(quartic, data, throw=False)
    assert results.status.tolist() == [0, 0, ef.Status.INVALID_DATA, 0, 0, 0]
    grid = np.linspace(-9, 9, 2001)[:, None] ** np.arange(1, 5)
    means = jax.nn.softmax(results.eta @ grid.T) @ grid
    assert_allclose(means, np.mean(data[..., None] ** np.arange(1, 5), axis=1), rtol=1e-7)


@pytest.mark.slow
def test_vmap_over_support_bounds():
    compute_log_partition = lambda high: ef.Family(lambda x: x, ef.Interval(0, high)).log_partition([-1.0])
    highs = np.array([0.5, 2.0, 3.0])
    assert_allclose(jax.vmap(compute_log_partition)(highs), np.log1p(-np.exp(-highs)), rtol=1e-9)


def test_reweight_in_single_block():
    features = rng.normal(size=(2**16 + 1, 4))
    weights = jax.nn.softmax(features @ np.array([0.1, -0.2, 0.0, 0.3]))
    assert_allclose(ef.reweight(features, weights @ features).weights, weights, rtol=1e-6)


def test_accelerator_block_size_is_bounded_for_large_batch_elements():
    features = rng.normal(size=(2**14, 64))
    compute_weights = jax.jit(lambda features, targets: ef.reweight(features, targets).weights)
    program = compute_weights.lower(features, np.zeros((1000, 64))).as_text()
    sizes = [np.prod(list(map(int, shape.split("x")))) for shape in re.findall(r"<([\dx]+)xf64", program)]
    assert 10 * features.size < max(sizes) <= 2**27
