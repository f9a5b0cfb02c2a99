"""Every kind of family, crossed with every fitting function, option and execution mode.

A cell of this grid matches `EXPECTED_ERRORS`, or returns a `loglik` that equals the sum of `log_prob`.
"""

import functools
import itertools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import expfam_jax as ef

from contract_cases import BUILDERS, COVARIATE, LABELS, ROW_COUNT, WEIGHTS, get_case

PSEUDO_COUNT = 2.0
RIDGE = 3.0


class Cell(NamedTuple):
    kind: str
    size: int
    function: str
    option: str
    mode: str

    def __str__(self):
        return "-".join(map(str, self))


FUNCTIONS = ["fit", "maxent", "glm", "fit_mixture", "fit_classifier"]
OPTIONS = ["plain", "weights", "conjugate_prior"]
# A log prior compiles separate programs, so it is crossed with one family of each kind.
LOG_PRIOR_SIZES = {
    "custom": 4,
    "named": 1,
    "truncated": 1,
    "fixed": 1,
    "transformed": 1,
    "product": 4,
    "sites": 12,
}
CELLS = [
    Cell(kind, size, *rest)
    for kind, size in BUILDERS
    for rest in itertools.product(
        FUNCTIONS, OPTIONS + ["log_prior"] * (LOG_PRIOR_SIZES[kind] == size), ["eager", "traced"]
    )
]
HOST_FUNCTIONS = {"fit_mixture", "fit_classifier"}
EXPECTED_ERRORS = [
    ({"function": HOST_FUNCTIONS, "mode": {"traced"}}, TypeError, "cannot be under jit, vmap or grad"),
    ({"function": HOST_FUNCTIONS, "option": {"log_prior"}}, TypeError, "prior must be conjugate"),
    ({"function": {"glm"}, "option": {"conjugate_prior"}}, TypeError, "unexpected keyword argument 'prior'"),
]
"""(fields that a cell must match, exception, message). The first row that matches applies."""


def find_expected_error(cell):
    for fields, exception, message in EXPECTED_ERRORS:
        if all(getattr(cell, field) in values for field, values in fields.items()):
            return exception, message
    return None


def compute_log_prior(eta):
    return -RIDGE * jnp.sum(eta**2) / 2


@functools.cache
def get_statistics(kind, size):
    family, x = get_case(kind, size)
    return np.asarray(family.statistics(x))


@functools.cache
def get_conjugate_prior(kind, size):
    """Return a prior whose total weight, `PSEUDO_COUNT`, is divided equally among the rows of class 0."""
    family, x = get_case(kind, size)
    return ef.conjugate_prior(family, x, weights=(LABELS == 0) * PSEUDO_COUNT / np.sum(LABELS == 0))


def get_weights(cell):
    return WEIGHTS if cell.option == "weights" else np.ones(ROW_COUNT)


def get_prior(cell):
    if cell.option == "conjugate_prior":
        return get_conjugate_prior(cell.kind, cell.size)
    return compute_log_prior if cell.option == "log_prior" else None


def call_function(cell, prior, x, statistics, weights):
    """Call `cell.function`. `maxent` gets weighted moments, and `glm` gets the log prior as a ridge."""
    family, weights_argument = (
        get_case(cell.kind, cell.size).family,
        weights if cell.option == "weights" else None,
    )
    if cell.function == "maxent":
        return ef.maxent(family, weights @ statistics / weights.sum(), n=weights.sum(), prior=prior)
    if cell.function == "glm":
        options = {
            "conjugate_prior": {"prior": prior},
            "log_prior": {"penalty": ef.ElasticNet(RIDGE / ROW_COUNT, l1_ratio=0)},
        }
        return ef.glm(family, COVARIATE, x, freq_weights=weights_argument, **options.get(cell.option, {}))
    if cell.function == "fit_mixture":
        return ef.fit_mixture(
            family, x, 2, key=jax.random.key(0), weights=weights_argument, prior=prior, restarts=3
        )
    if cell.function == "fit_classifier":
        return ef.fit_classifier(family, x, LABELS, weights=weights_argument, prior=prior)
    return ef.fit(family, x, weights=weights_argument, prior=prior)


def get_arguments(cell):
    return get_case(cell.kind, cell.size).x, get_statistics(cell.kind, cell.size), get_weights(cell)


def compute_log_probs(cell, result, x):
    distribution = result.distribution(COVARIATE) if cell.function == "glm" else result.distribution
    return distribution.log_prob(x)


def check_score(cell, eta, weights):
    """Assert that the gradient of the log likelihood plus the log prior is zero at `eta`."""
    statistics = get_statistics(cell.kind, cell.size)
    moments = np.asarray(get_case(cell.kind, cell.size).family.moments(eta))
    score = weights @ (statistics - moments)
    if cell.option == "conjugate_prior":
        score += PSEUDO_COUNT * (statistics[LABELS == 0].mean(axis=0) - moments)
    elif cell.option == "log_prior":
        score -= RIDGE * np.asarray(eta)
    assert_allclose(score / weights.sum() / statistics.std(axis=0), 0, atol=1e-6)


def check_classifier(cell, result):
    """A classifier has no `loglik`, so each class is compared with `fit` on the rows of that class."""
    (family, x), weights = get_case(cell.kind, cell.size), get_weights(cell)
    log_probs = np.asarray(result.components.log_prob(x[:, None]))
    for label in (0, 1):
        class_weights = weights * (label == LABELS)
        expected = ef.fit(family, x, weights=class_weights, prior=get_prior(cell))
        assert_allclose(class_weights @ log_probs[:, label], expected.loglik, rtol=1e-7)
    log_joint = log_probs + np.log(np.bincount(LABELS, weights))
    assert_allclose(result.predict_proba(x), special.softmax(log_joint, axis=1), atol=1e-9)


def check_result(cell, result):
    (family, x), weights = get_case(cell.kind, cell.size), get_weights(cell)
    assert result.status == ef.Status.OK
    if cell.function == "fit_classifier":
        return check_classifier(cell, result)
    if cell.function in ("fit", "maxent"):
        check_score(cell, result.eta, weights)
    loglik = weights @ np.asarray(compute_log_probs(cell, result, x))
    assert np.isfinite(loglik)
    if cell.function == "maxent" and family._integrand.log_base is not None:
        loglik = np.nan  # the moments of phi do not determine the mean of log h
    assert_allclose(result.loglik, loglik, rtol=1e-7)
    assert_allclose(result.n, weights.sum(), rtol=1e-12)


def is_compiled(cell):
    """Return True for the traced cells that run under `jit`. The others are only traced, which costs less."""
    if cell.kind == "named" and cell.size == 1:
        return True
    return (cell.function, cell.option) == ("fit", "weights") and (
        cell.size == 4 or cell[:2] == ("custom", 1)
    )


def check_traced_outputs(cell, function):
    def compute_outputs(x, statistics, weights):
        result = function(x, statistics, weights)
        return result.loglik, weights @ compute_log_probs(cell, result, x)

    chex.assert_trees_all_equal_shapes_and_dtypes(*jax.eval_shape(compute_outputs, *get_arguments(cell)))


@pytest.mark.slow
@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_loglik_equals_sum_of_log_prob_or_call_raises(cell):
    function = functools.partial(call_function, cell, get_prior(cell))
    runner = jax.jit(function) if cell.mode == "traced" else function
    if expected_error := find_expected_error(cell):
        with pytest.raises(expected_error[0], match=expected_error[1]):
            runner(*get_arguments(cell))
    elif cell.mode == "eager" or is_compiled(cell):
        check_result(cell, runner(*get_arguments(cell)))
    else:
        check_traced_outputs(cell, function)
