"""The reference cases in tests/data, as families."""

import functools
import json
import math
import pathlib

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

import expfam_jax as ef


def load(name):
    return json.loads((pathlib.Path(__file__).parent / "data" / f"{name}.json").read_text())


@functools.cache
def _parse_function(expression):
    return eval(f"lambda x: {expression}", {"jnp": jnp, "gammaln": gammaln})


def _create_support(case):
    kind, low, high, dim = (case["support"][key] for key in ("kind", "low", "high", "dim"))
    if kind == "box":
        return ef.Product(*map(ef.Interval, low, high))
    if dim > 1:
        return {"sphere": ef.Sphere, "simplex": ef.Simplex}.get(kind, ef.Real)(dim)
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if kind == "circle":
        return ef.Circle()
    return ef.Integers(low, high) if kind == "integers" else ef.Interval(low, high)


def family_of(case):
    statistics = _parse_function(f"jnp.array([{', '.join(case.get('stats') or case['statistics'])}])")
    log_base = case["log_base"] and _parse_function(case["log_base"])
    return ef.Family(statistics, _create_support(case), log_base)


def grade(case, log_z, mean, cov, tolerance=1e-8, moment_tolerance=1e-6):
    """Return "wrong" if any value is outside its tolerance, "flagged" if any is NaN, or else "right"."""
    log_z, mean, cov = (np.asarray(value, float) for value in (log_z, mean, cov))
    if case["tier"] == "divergent":
        if np.isfinite(log_z) or np.isfinite(mean).any() or np.isfinite(cov).any():
            return "wrong"
        return "right" if log_z == np.inf else "flagged"
    rounding = 100 * case["rounding"]
    expected_mean, expected_cov = np.array(case["mean"], float), np.array(case["cov"], float)
    scale = np.sqrt(np.diag(expected_cov))
    scale = np.where(np.isnan(scale), np.abs(expected_mean), scale)
    actual = np.concatenate([[log_z], mean, cov.ravel()])
    expected = np.concatenate([[case["log_z"]], expected_mean, expected_cov.ravel()])
    scales = np.concatenate([scale, np.outer(scale, scale).ravel()])
    tolerances = np.append(
        tolerance + rounding + 1e-13 * abs(case["log_z"]), (moment_tolerance + rounding) * scales
    )
    is_infinite = np.isnan(expected)
    if np.isfinite(actual[is_infinite]).any() or np.isinf(actual[~is_infinite]).any():
        return "wrong"
    if (np.abs(actual - expected) > tolerances).any():
        return "wrong"
    return "flagged" if np.isnan(actual[~is_infinite]).any() else "right"
