"""Elementary and special functions by name, in NumPy and in JAX.

Importing `scipy.special` takes longer than a whole search, so the common special functions are written here.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import jax.scipy.special
import numpy as np

# Below this, `exp` is 0 even in float64.
_MIN_EXPONENT = -746


@functools.cache
def get_function(xp: Any, name: str) -> Callable[..., Any]:
    """Return the function of the namespace `xp` that NumPy, SciPy or JAX calls `name`."""
    if name in _GENERIC_FUNCTIONS:
        return functools.partial(_GENERIC_FUNCTIONS[name], xp)
    if xp is np and name in _NUMPY_FUNCTIONS:
        return _NUMPY_FUNCTIONS[name]
    if hasattr(xp, name):
        return getattr(xp, name)
    return getattr(importlib.import_module("scipy.special") if xp is np else jax.scipy.special, name)


def _compute_sinpi(xp: Any, x: Any) -> Any:
    nearest = xp.rint(x)
    return xp.sin(math.pi * (x - nearest)) * (1 - 2 * (nearest % 2))


def _compute_cospi(xp: Any, x: Any) -> Any:
    nearest = xp.rint(x)
    return xp.sin(math.pi * (0.5 - xp.abs(x - nearest))) * (1 - 2 * (nearest % 2))


def _map_entries(function: Callable[[float], float], x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(function, x.ravel().tolist()), float, x.size).reshape(x.shape)


def _compute_exp(x: np.ndarray) -> np.ndarray:
    """NumPy takes several times longer where the result underflows."""
    is_zero = x < _MIN_EXPONENT
    return np.exp(np.where(is_zero, 0, x)) * ~is_zero if is_zero.any() else np.exp(x)


def _compute_logaddexp(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`np.logaddexp` is not vectorized. The difference of equal infinities is NaN, and counts as 0."""
    return np.maximum(a, b) + np.log1p(_compute_exp(np.fmin(-np.abs(a - b), 0)))


def _compute_gammaln(x: np.ndarray) -> np.ndarray:
    """Return inf for x <= 0, and where `math.lgamma` would overflow."""
    is_infinite = (x <= 0) | (x > np.float64(2.5e305))
    return np.where(is_infinite, math.inf, _map_entries(math.lgamma, np.where(is_infinite, 1, x)))


def _compute_betaln(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For a large operand, Stirling's series avoids the cancellation of two values of gammaln."""
    small, large = np.minimum(a, b, dtype=float), np.maximum(a, b, dtype=float)
    total = small + large
    series = (
        small * (1 - np.log(total)) - (large - 0.5) * np.log1p(small / large) + small / total / large / 12
    )
    difference = np.where(large > 1e3, series, _compute_gammaln(large) - _compute_gammaln(total))
    return _compute_gammaln(small) + difference


def _compute_ndtr(x: np.ndarray) -> np.ndarray:
    return _map_entries(math.erfc, -math.sqrt(0.5) * x.astype(float)) / 2


def _compute_log_ndtr(x: np.ndarray) -> np.ndarray:
    x = x.astype(float)
    tail = _compute_ndtr(-np.abs(x))
    series = np.polyval([-945, 105, -15, 3, -1, 1], 1 / x**2)
    asymptote = np.log(series / -x) - (0.5 * x) * x - math.log(math.tau) / 2
    return np.where(x > 0, np.log1p(-tail), np.where(x > -37, np.log(tail), asymptote))


def _compute_i0e(x: np.ndarray) -> np.ndarray:
    x = np.abs(x, dtype=float)
    series = np.polyval([3675 / 32768, 75 / 1024, 9 / 128, 1 / 8, 1], 1 / x)
    return np.where(x < 700, np.i0(x) * np.exp(-x), series / np.sqrt(x) / math.sqrt(math.tau))


_GENERIC_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "acospi": lambda xp, x: xp.arccos(x) / math.pi,
    "asinpi": lambda xp, x: xp.arcsin(x) / math.pi,
    "atanpi": lambda xp, x: xp.arctan(x) / math.pi,
    "cosm1": lambda xp, x: -2 * xp.sin(x / 2) ** 2,
    "cospi": _compute_cospi,
    "exp2m1": lambda xp, x: xp.where(x < 1, xp.expm1(math.log(2) * x), xp.exp2(x) - 1),
    "log1mexp": lambda xp, x: xp.where(x < 1, xp.log(-xp.expm1(-x)), xp.log1p(-xp.exp(-x))),
    "log2p1": lambda xp, x: xp.log1p(x) / math.log(2),
    "logit": lambda xp, x: xp.where(x < 0.25, xp.log(x / (1 - x)), 2 * xp.arctanh(2 * x - 1)),
    "sinpi": _compute_sinpi,
    "tanpi": lambda xp, x: _compute_sinpi(xp, x) / _compute_cospi(xp, x),
}
_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "betaln": _compute_betaln,
    "erf": functools.partial(_map_entries, math.erf),
    "erfc": functools.partial(_map_entries, math.erfc),
    "exp": _compute_exp,
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "gammaln": _compute_gammaln,
    "i0e": _compute_i0e,
    "log_ndtr": _compute_log_ndtr,
    "logaddexp": _compute_logaddexp,
    "ndtr": _compute_ndtr,
}
