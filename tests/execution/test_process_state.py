"""The library neither changes the state of the process, nor depends on JAX's default settings."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import expfam_jax as ef
from expfam_jax import named
from expfam_jax.execution.cpu import map_in_threads

from families import die, gamma

rng, KEY = np.random.default_rng(0), jax.random.key(0)
x, X = rng.gamma(3, 2, 40), rng.normal(size=(40, 2))
ROLLS, COUNTS, SPINS = rng.integers(1, 7, 40), rng.poisson(3, 40), rng.choice([-1.0, 1.0], (40, 4))


@pytest.mark.slow
def test_missing_stderr_is_tolerated_and_fork_raises():
    program = """
import multiprocessing, os, sys, warnings
import numpy as np
import expfam_jax as ef

ef.enable_x64()
stderr, sys.stderr = sys.stderr, None
summary = ef.summarize(ef.named.Exponential(), ef.Chunks([np.full(600_000, 2.0)]))
sys.stderr = stderr
print(summary.moments[0], flush=True)
multiprocessing.set_start_method("spawn")
warnings.simplefilter("ignore")
if hasattr(os, "fork") and os.fork() == 0:
    try:
        ef.fit(ef.Family(lambda x: x, ef.Integers(1, 6)), [1, 2, 4])
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    mean, message = subprocess.check_output(
        [sys.executable, "-c", program], text=True, timeout=200
    ).splitlines()
    assert float(mean) == 2
    assert 'get_context("spawn")' in message


def describe_distribution(distribution):
    values = distribution.log_prob(2.0), distribution.mean(), distribution.entropy(), distribution.cdf(2.0)
    return *values, distribution.quantile(0.3), distribution.sample(KEY, 3), ef.kl(distribution, distribution)


def describe_fit(result):
    return result.eta, result.stderr, result.confint(), result.aic, len(repr(result))


def describe_regression(result):
    return result.coef, result.pvalues, result.predict(X), result.residuals(), len(repr(result))


CALLS = {
    "finite fit": lambda: describe_fit(ef.fit(die, ROLLS, weights=COUNTS)),
    "continuous fit": lambda: describe_fit(ef.fit(gamma, x)),
    "named fit": lambda: describe_fit(ef.fit(named.Gamma(), x.reshape(4, 10))),
    "spins": lambda: ef.fit(named.Ising(4), SPINS).eta,
    "distribution": lambda: describe_distribution(die([0.3])),
    "named distribution": lambda: describe_distribution(named.Poisson().from_params(rate=3)),
    "regression": lambda: describe_regression(ef.glm(named.Poisson(), X, COUNTS)),
    "mixture": lambda: ef.fit_mixture(named.Normal(), x, 2, key=KEY).loglik,
    "second derivative": lambda: jax.hessian(lambda m: ef.maxent(die, m).eta[0])(4.0),
    "vmap": lambda: jax.vmap(lambda eta: named.Gamma()(eta).log_prob(x))(jnp.array([[1.0, -1], [2, -1]])),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_strict_promotion_gives_same_results(name):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        values = CALLS[name]()
    for value, expected in zip(*map(jax.tree.leaves, (values, CALLS[name]())), strict=True):
        assert_allclose(value, expected, rtol=1e-12)


def test_scoped_settings_reach_worker_threads():
    device = jax.devices("cpu")[-1]
    read_settings = lambda _: (jnp.zeros(1).device, jax.default_matmul_precision.value, jax.debug_infs.value)
    with jax.default_device(device), jax.default_matmul_precision("float32"), jax.debug_infs(True):
        assert set(map_in_threads(read_settings, range(8))) == {(device, "float32", True)}
    assert set(map_in_threads(read_settings, range(8))) == {read_settings(None)}


@pytest.mark.parametrize(
    "build",
    [
        lambda: ef.fit(ef.Family(jnp.positive, die.support), ROLLS),
        lambda: ef.summarize(named.Gamma(), x),
        lambda: named.Poisson()([0.3]),
        lambda: ef.glm(named.Poisson(), X, COUNTS),
    ],
)
def test_float64_pickle_raises_in_float32_mode(build):
    pickled = pickle.dumps(build())
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"ef\.enable_x64\(\)"):
        pickle.loads(pickled)


def test_family_and_entry_point_load_in_float32_mode():
    """The workers of a scikit-learn search unpickle them so, since they do not inherit float64 mode."""
    pickled = pickle.dumps((ef.fit, ef.Family(jnp.log, ef.Interval(0, 0.1)), named.Binomial(7)))
    with jax.enable_x64(False):
        fit, family, binomial = pickle.loads(pickled)
    assert fit is ef.fit
    assert family.support.high == 0.1
    assert_allclose(binomial([0.0]).mean(), 3.5)


def test_estimator_pickled_in_float64_loads_in_float32_mode():
    family, classes = named.Exponential(), np.arange(40) % 2
    prior = ef.conjugate_prior(family, moments=[1.1], n=3)
    estimators = [
        ef.sklearn.GLMRegressor(named.Poisson()).fit(X, COUNTS),
        ef.sklearn.GenerativeClassifier(family, prior=prior).fit(x[:, None], classes),
    ]
    predict = lambda regressor, classifier: [regressor.predict(X), classifier.predict_proba(x[:, None])]
    pickled = pickle.dumps(estimators)
    with jax.enable_x64(False):
        predictions = predict(*pickle.loads(pickled))
    assert all(map(np.array_equal, predictions, predict(*estimators)))


def test_error_and_warning_under_grad():
    with pytest.raises(ef.FitError, match="NO_SOLUTION") as raised:
        jax.grad(lambda mean: ef.maxent(die, mean).eta[0])(7.0)
    assert raised.value.result.status == ef.Status.NO_SOLUTION
    with pytest.warns(ef.FitWarning, match="1 OK, 1 NO_SOLUTION") as warned:
        jax.grad(lambda means: ef.maxent(die, means).eta[0, 0])(jnp.array([[4.0], [7.0]]))
    assert warned[0].filename == __file__


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statistics", "support"),
    [(ef.features.polynomial(9), ef.Interval(-1, 1)), (ef.features.fourier(5), ef.Circle())],
)
def test_many_statistics_trace_under_jit(statistics, support):
    family = ef.Family(statistics, support)
    assert jax.eval_shape(lambda x: ef.fit(family, x).eta, np.tanh(x / 9)).shape == (family.size,)


@pytest.mark.slow
def test_twelve_moments_are_solved_only_if_feasible():
    family = ef.Family(ef.features.polynomial(12), ef.Interval(-1, 1))
    nodes, weights = np.polynomial.legendre.leggauss(200)
    powers = nodes[:, None] ** np.arange(1, 13)
    moments = weights @ powers / 2 + np.random.default_rng(1).normal(0, 1e-2, 12)
    # No distribution on these nodes has the moments.
    constraints = np.column_stack([powers, np.ones(200)]).T
    assert optimize.linprog(np.zeros(200), A_eq=constraints, b_eq=np.append(moments, 1)).status == 2
    assert ef.maxent(family, moments, throw=False).status >= ef.Status.INVALID_DATA
    feasible = special.softmax(np.log(weights) + nodes) @ powers
    assert_allclose(ef.maxent(family, feasible).eta, np.eye(12)[0], atol=1e-5)
