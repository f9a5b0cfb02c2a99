"""The working precision, and the tolerances that follow from it."""

from typing import Any, NamedTuple

import jax
import numpy as np

MOMENT_TOLERANCE_FACTOR = 30
"""A moment on its own scale may have this many times the error of log Z, since it weighs the tails."""


def enable_x64() -> None:
    """Turn on JAX's float64 mode for the whole process. Call it before creating any array.

    Examples:
        >>> ef.enable_x64()
        >>> print(jnp.ones(1).dtype)
        float64
    """
    jax.config.update("jax_enable_x64", True)
    jax.clear_caches()  # NumPy constants stay cached as float32 otherwise


class Precision(NamedTuple):
    """The limits of one floating-point type, and the tolerances of results that are computed in it."""

    dtype: Any
    eps: float
    tiny: float
    huge: float
    tolerance: float
    """The largest estimated error of log Z that is accepted, beyond rounding."""
    cubature_tolerance: float
    """The tolerance in several dimensions, where each digit costs far more."""
    max_rounding_error: float
    """The largest rounding error of eta · phi at which a density is still worth returning."""
    step_tolerance: float
    """A standardized Newton step this short leaves an error of about its square."""

    def to_array(self, constant: Any) -> Any:
        """Return a new copy of a NumPy constant, in this type."""
        return np.array(constant, dtype=self.dtype)


def _build_precision(dtype: Any, **tolerances: float) -> Precision:
    limits = np.finfo(dtype)
    return Precision(dtype, float(limits.eps), float(limits.tiny), float(limits.max), **tolerances)


_DOUBLE = _build_precision(
    np.float64, tolerance=3e-9, cubature_tolerance=3e-7, max_rounding_error=1e-5, step_tolerance=1e-6
)
_SINGLE = _build_precision(
    np.float32, tolerance=2e-5, cubature_tolerance=2e-5, max_rounding_error=1e-3, step_tolerance=1e-3
)


def get_precision() -> Precision:
    """Return the limits of float64 if JAX has it on, and otherwise those of float32."""
    return _DOUBLE if jax.enable_x64.value else _SINGLE
