"""The integral of exp(kappa x[0]) over a unit sphere, which is a modified Bessel function of any order."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Polynomial

from expfam_jax.core.autodiff import attach_jvp
from expfam_jax.special.elementary import evaluate_polynomial
from expfam_jax.special.gamma import LOG_TAU

# Debye's expansion has float64 accuracy where hypot(order, kappa) is at least this, and the power series has
# it elsewhere.
_ASYMPTOTIC_RADIUS = 30.0
_DEBYE_TERM_COUNT = 13
_SERIES_TERM_COUNT = 48


def log_sphere_integral(dim: int, kappa_squared: Array) -> Array:
    """Return the log of the integral at `kappa_squared`, in which it is smooth at 0."""
    is_large, radius, remainder = _split_log_integral(dim, kappa_squared)
    return jnp.where(is_large, radius, 0) + remainder


def log_scaled_sphere_integral(dim: int, kappa: Array) -> Array:
    """Return the log of the integral minus `kappa`."""
    if dim > 2:
        return _expand_scaled_integral(dim, kappa)
    # JAX's own function is faster, but its derivatives cancel.
    return attach_jvp(
        jnp.log(math.tau * jax.scipy.special.i0e(kappa)),
        functools.partial(_expand_scaled_integral, dim),
        kappa,
    )


def _expand_scaled_integral(dim: int, kappa: Array) -> Array:
    """Return `log_scaled_sphere_integral` in a form whose derivatives do not cancel."""
    is_large, radius, remainder = _split_log_integral(dim, kappa**2)
    return jnp.where(is_large, (dim / 2 - 1) ** 2 / (radius + kappa), -kappa) + remainder


def _split_log_integral(dim: int, kappa_squared: Array) -> tuple[Array, Array, Array]:
    """Split the log integral into the radius hypot(order, kappa) and a remainder.

    Returns:
        True where the radius is at least `_ASYMPTOTIC_RADIUS`; the radius; and the log integral, from which
            the radius is subtracted where the first result is True.
    """
    order = dim / 2 - 1
    is_large = order**2 + kappa_squared >= _ASYMPTOTIC_RADIUS**2
    radius = jnp.sqrt(jnp.where(is_large, order**2 + kappa_squared, _ASYMPTOTIC_RADIUS**2))
    inverse = max(order, _ASYMPTOTIC_RADIUS) / radius
    remainder = (
        jnp.log1p(inverse * evaluate_polynomial(_compute_debye_coefficients(order), inverse))
        - (LOG_TAU + jnp.log(radius)) / 2
    )
    remainder -= order * jnp.log(order + radius)
    if order < _ASYMPTOTIC_RADIUS:
        scaled = jnp.where(is_large, 0, kappa_squared) / _ASYMPTOTIC_RADIUS**2
        series = jnp.log1p(scaled * evaluate_polynomial(_compute_series_coefficients(order), scaled))
        remainder = jnp.where(is_large, remainder, series - order * math.log(2) - math.lgamma(order + 1))
    return is_large, radius, remainder + dim / 2 * LOG_TAU


@functools.cache
def _compute_series_coefficients(order: float) -> tuple[float, ...]:
    """Return the power series' coefficients after the first, in `(kappa / _ASYMPTOTIC_RADIUS)**2`."""
    k = np.arange(1, _SERIES_TERM_COUNT + 1)
    return tuple(np.cumprod(_ASYMPTOTIC_RADIUS**2 / 4 / (k * (order + k))).tolist())


@functools.cache
def _compute_debye_coefficients(order: float) -> tuple[float, ...]:
    """Return the coefficients of Debye's expansion (DLMF 10.41) after the first.

    The variable of the polynomial is `max(order, _ASYMPTOTIC_RADIUS) / radius`.
    """
    scale, p, term = max(order, _ASYMPTOTIC_RADIUS), Polynomial([0, 1]), Polynomial([1])
    total = np.zeros(3 * _DEBYE_TERM_COUNT + 1)
    for k in range(1, _DEBYE_TERM_COUNT + 1):
        term = p**2 * (1 - p**2) * term.deriv() / 2 + ((1 - 5 * p**2) * term).integ() / 8
        total[k : 3 * k + 1] += (
            term.coef[k:].astype(float) * (order / scale) ** np.arange(2 * k + 1) / scale**k
        )
    return tuple(total[1:].tolist())
