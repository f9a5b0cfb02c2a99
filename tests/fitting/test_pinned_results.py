"""The status, estimate and standard errors of one small case of each kind of fit, plain and under `jax.jit`.

The expected values were recorded by this library, so they detect a change and do not prove correctness.
After an intended change, record the affected cases again:

    PYTHONPATH=tests python tests/fitting/test_pinned_results.py CASE ...
"""

import functools
import json
import pathlib
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import expfam_jax as ef

import families

RECORD_PATH = pathlib.Path(__file__).parents[1] / "data" / "pinned_results.json"


class Tolerance(NamedTuple):
    estimate: float
    """In recorded standard errors; relative to the estimate if the result has no standard errors."""
    stderr: float | None
    """Relative."""


EXACT = Tolerance(1e-6, 1e-6)
# A classifier has no `stderr`. The true standard errors are about a tenth of eta, so this matches `EXACT`.
EXACT_WITHOUT_STDERR = Tolerance(1e-7, None)
# In several dimensions, a mean or covariance is verified only to 9e-6 of its own scale (docs/limits.md).
CUBATURE = Tolerance(1e-5, 1e-5)
# The Monte Carlo error is about 0.25 standard errors, and `stderr` is itself estimated from the draws.
MONTE_CARLO = Tolerance(1.0, 0.05)
# EM stops once the mean log likelihood rises by 3e-11, so the parameter error is about its square root.
EXPECTATION_MAXIMIZATION = Tolerance(1e-5, None)


class Case(NamedTuple):
    fit: Callable
    """Maps `data` to a result."""
    data: tuple
    tolerance: Tolerance = EXACT
    get_estimate: Callable = lambda result: result.eta
    supports_jit: bool = True
    """False if `fit` raises TypeError under `jax.jit` by design."""


def create_rng():
    """NumPy guarantees the stream of `RandomState`, unlike that of `default_rng`, across versions."""
    return np.random.RandomState(0)


def draw_bimodal(shape):
    rng = create_rng()
    return rng.normal(0, 0.7, shape) + rng.choice([-2, 2], shape)


def draw_directions(shape):
    vectors = create_rng().normal([1, 0.5, -1], 1, (*shape, 3))
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def draw_spins(row_count, spin_count):
    rng = create_rng()
    return np.sign(rng.normal(0.1, 1, (row_count, spin_count)) + rng.normal(0, 0.5, (row_count, 1)))


def draw_regression(draw_response):
    rng = create_rng()
    X = rng.normal(size=(60, 2))
    return X, draw_response(rng, np.exp(1 + X @ [0.3, -0.2]))


def mask_entries(x):
    return np.where(np.random.RandomState(1).uniform(size=x.shape) < 0.2, np.nan, x)


def bind_fit(family, **options):
    return functools.partial(ef.fit, family, throw=False, **options)


def get_sorted_mixture_parameters(result):
    parameters = np.column_stack([result.params["mu"], result.params["sigma"], result.weights])
    return parameters[np.argsort(parameters[:, 0])]


ISING = ef.named.Ising(4)
ZIPF = ef.Family(lambda x: [jnp.log(x), x], ef.Finite(np.arange(1, 2049)))
HARDY_WEINBERG = ef.Curved(
    families.categorical, lambda p: jnp.log(jnp.array([2 * p / (1 - p), p**2 / (1 - p) ** 2]))
)
KINKED_SQUARE = ef.Family(
    lambda x: [jnp.abs(x[0] - 0.25), x[0] * x[1]],
    ef.Product(ef.Interval(0, 1, breakpoints=[0.25]), ef.Interval(0, 1)),
)

BIMODAL = draw_bimodal(200)
POSITIVE = create_rng().gamma(3, 2, 200)
ROLLS = create_rng().choice(np.arange(1.0, 7), 50, p=[0.05, 0.1, 0.1, 0.2, 0.25, 0.3])
SPINS = draw_spins(400, 4)

CASES = {
    "named_family": Case(bind_fit(ef.named.Gamma()), (POSITIVE,)),
    "independent_product": Case(
        bind_fit(ef.independent(ef.named.Normal(), ef.named.Gamma())), (np.column_stack([BIMODAL, POSITIVE]),)
    ),
    "small_finite_support": Case(bind_fit(families.die), (ROLLS,)),
    "large_finite_support": Case(bind_fit(ZIPF), (np.ceil(30 * POSITIVE),)),
    "line": Case(bind_fit(families.quartic), (BIMODAL,)),
    "line_batch": Case(bind_fit(families.quartic), (draw_bimodal((4, 200)),)),
    "line_heavy_tails": Case(bind_fit(families.quartic), (create_rng().standard_t(2, 200),)),
    "sphere_batch": Case(bind_fit(families.von_mises_fisher), (draw_directions((64, 20)),), CUBATURE),
    "plane": Case(
        bind_fit(families.gaussian(2)),
        (create_rng().normal([1, -1], 1, (200, 2)) @ [[1, 0.5], [0, 1]],),
        CUBATURE,
    ),
    "square_with_breakpoint": Case(bind_fit(KINKED_SQUARE), (create_rng().beta(2, 3, (200, 2)),), CUBATURE),
    "spins": Case(bind_fit(ISING), (SPINS,)),
    "strings": Case(bind_fit(ef.named.MarkovChain(2, 12)), ((draw_spins(50, 12) + 1) / 2,)),
    "curved_family": Case(
        bind_fit(HARDY_WEINBERG, init=0.5),
        (np.repeat([0.0, 1, 2], [25, 19, 6]),),
        get_estimate=lambda result: result.theta,
    ),
    "log_prior": Case(bind_fit(families.die, prior=lambda eta: -10 * jnp.sum(eta**2)), (ROLLS,)),
    "elastic_net_penalty": Case(bind_fit(families.die, penalty=ef.ElasticNet(0.2, l1_ratio=0.5)), (ROLLS,)),
    "pseudolikelihood": Case(bind_fit(ISING, method="pseudolikelihood"), (SPINS,)),
    "mcmc": Case(
        lambda x: ef.fit(ISING, x, method="mcmc", key=jax.random.key(0), throw=False),
        (SPINS,),
        MONTE_CARLO,
        supports_jit=False,
    ),
    "glm_canonical_link": Case(
        functools.partial(ef.glm, ef.named.Poisson(), throw=False),
        draw_regression(lambda rng, mean: rng.poisson(mean).astype(float)),
        get_estimate=lambda result: result.coef,
    ),
    "glm_nonconcave_likelihood": Case(
        functools.partial(ef.glm, ef.named.Normal(), link="log", throw=False),
        draw_regression(lambda rng, mean: rng.normal(mean, 0.5)),
        get_estimate=lambda result: result.coef,
    ),
    "shared_parameters": Case(
        lambda x: ef.fit_classifier(families.normal, x, np.arange(200) % 2, shared="x^2", throw=False),
        (POSITIVE + 3 * (np.arange(200) % 2),),
        EXACT_WITHOUT_STDERR,
        lambda result: result.components.eta,
        supports_jit=False,
    ),
    "missing_entries": Case(
        functools.partial(ef.fit_marginal, ISING, throw=False), (mask_entries(SPINS),), supports_jit=False
    ),
    "normal_mixture": Case(
        lambda x: ef.fit_mixture(ef.named.Normal(), x, 2, key=jax.random.key(0), throw=False),
        (BIMODAL,),
        EXPECTATION_MAXIMIZATION,
        get_sorted_mixture_parameters,
        supports_jit=False,
    ),
}


def run_case(case, mode):
    """Return the status, the estimate and any standard errors of `case`, for `mode` "plain" or "jit"."""

    def compute_values(*data):
        result = case.fit(*data)
        values = {"status": result.status, "estimate": case.get_estimate(result)}
        return values if case.tolerance.stderr is None else values | {"stderr": result.stderr}

    values = (jax.jit(compute_values) if mode == "jit" else compute_values)(*case.data)
    status_names = np.vectorize(lambda code: ef.Status(code).name)(np.asarray(values["status"]))
    return {field: np.asarray(value) for field, value in values.items()} | {"status": status_names}


def load_records():
    return json.loads(RECORD_PATH.read_text())


SLOW_CASES = {"line_heavy_tails", "plane", "square_with_breakpoint", "mcmc", "shared_parameters"}


def list_modes(case):
    return ["plain", "jit"] if case.supports_jit else ["plain"]


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=[pytest.mark.slow] if mode == "jit" or name in SLOW_CASES else [])
        for name, case in CASES.items()
        for mode in list_modes(case)
    ],
)
def test_result_matches_record(name, mode):
    case, expected = CASES[name], load_records()[name][mode]
    actual = run_case(case, mode)
    assert_array_equal(actual["status"], np.asarray(expected["status"]), strict=True)
    assert actual["estimate"].shape == np.shape(expected["estimate"])
    scale = np.abs(expected.get("stderr", expected["estimate"]))
    assert_allclose((actual["estimate"] - expected["estimate"]) / scale, 0, atol=case.tolerance.estimate)
    if "stderr" in expected:
        assert actual["stderr"].shape == np.shape(expected["stderr"])
        assert_allclose(actual["stderr"], expected["stderr"], rtol=case.tolerance.stderr)


def record_case(name, mode):
    """Run one case and replace its entry in the file at `RECORD_PATH`."""
    records = load_records()
    values = run_case(CASES[name], mode)
    records.setdefault(name, {})[mode] = {field: value.tolist() for field, value in values.items()}
    lines = [f"{json.dumps(key)}: {json.dumps(records[key])}" for key in CASES if key in records]
    RECORD_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    for case_name in sys.argv[1:] or CASES:
        for case_mode in list_modes(CASES[case_name]):
            record_case(case_name, case_mode)
