"""Tail probabilities in arbitrary precision, and the comparison of a distribution's methods with them.

An oracle maps a point to its lower and upper tail. Either may be None, for the complement of the other.
"""

import mpmath as mp
import numpy as np
from numpy.testing import assert_allclose

METHODS = "cdf", "sf", "log_cdf", "log_sf"


def normal_tails(x):
    return (None, mp.ncdf(-x)) if x > 0 else (mp.ncdf(x), None)


def gamma_tails(shape, x):
    shape = mp.mpf(shape)
    if x > shape + 1:
        return None, mp.gammainc(shape, x, mp.inf, regularized=True)
    return mp.gammainc(shape, 0, x, regularized=True), None


def beta_tails(a, b, x):
    if x > mp.mpf(a) / (a + b):
        return None, mp.betainc(b, a, 0, mp.fsub(1, x, exact=True), regularized=True)
    return mp.betainc(a, b, 0, x, regularized=True), None


def poisson_tails(rate, x):
    return gamma_tails(mp.floor(x) + 1, mp.mpf(rate))[::-1]


def zeta_tails(exponent, x):
    return None, mp.zeta(exponent, mp.floor(x) + 1) / mp.zeta(exponent)


@mp.workdps(80)
def tabulate_tails(oracle, points):
    """Return an array with a row for each of METHODS."""
    rows = []
    for x in points:
        lower, upper = oracle(mp.mpf(float(x)))
        lower, upper = 1 - upper if lower is None else lower, 1 - lower if upper is None else upper
        logs = (
            mp.log1p(-other) if other < 0.5 else mp.log(tail)
            for tail, other in ((lower, upper), (upper, lower))
        )
        rows.append([float(value) for value in (lower, upper, *logs)])
    return np.array(rows).T


def assert_tails_close(actual, oracle, points, rtol):
    """Compare the results of METHODS. Only values that underflow get an absolute tolerance."""
    for name, values, expected in zip(METHODS, actual, tabulate_tails(oracle, points), strict=True):
        assert_allclose(values, expected, rtol=rtol, atol=np.finfo(values.dtype).tiny, err_msg=name)


def assert_inverses_close(quantiles, upper_quantiles, oracle, levels, discrete, rtol):
    """Check that each result lies within `rtol` of the point at which the exact tail passes its level."""
    for row, sign, points in ((0, 1, quantiles), (1, -1, upper_quantiles)):
        for level, x in zip(levels, np.asarray(points, float), strict=True):
            assert np.isfinite(x), (METHODS[row], level)
            margin = max(rtol * abs(x), 1e-300)
            bracket = (x - 1, x) if discrete and margin < 1 else (x - margin, x + margin)
            # On the integers, a tail passes a level above 1/2 as soon as it rounds to that level.
            rounding_error = sign * np.finfo(float).eps / 4 if discrete and level > 0.5 else 0
            log_level = np.log1p(float(level) - 1 - rounding_error) if level > 0.5 else np.log(float(level))
            before, after = sign * (tabulate_tails(oracle, bracket)[row + 2] - log_level)
            assert before < 0 <= after, (METHODS[row], level, x)
