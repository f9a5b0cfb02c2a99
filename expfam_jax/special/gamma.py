"""Log Gamma and related functions, with the leading terms that would cancel subtracted analytically."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from expfam_jax.core.precision import get_precision
from expfam_jax.special.elementary import (
    compute_poisson_divergence,
    elementwise_grad,
    evaluate_polynomial,
    log_ratio,
    log_softmax,
)

LOG_TAU = math.log(math.tau)

# These are the Bernoulli numbers B(2), B(4), ..., B(18).
_BERNOULLI_NUMBERS = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798
_STIRLING_SERIES = tuple(number / ((2 * j + 1) * (2 * j + 2)) for j, number in enumerate(_BERNOULLI_NUMBERS))
# Stirling's series has float64 accuracy for arguments of at least this.
_STIRLING_THRESHOLD = 8
# The Euler-Maclaurin formula has float64 accuracy after this many terms are summed directly.
_ZETA_TERM_COUNT = 12
# These are zeta(2), ..., zeta(6).
_ZETA_VALUES = math.pi**2 / 6, 1.2020569031595942, math.pi**4 / 90, 1.03692775514337, math.pi**6 / 945
_SECOND_DIFFERENCE_SERIES = tuple((-1) ** k * zeta * (2**k - 2) / k for k, zeta in enumerate(_ZETA_VALUES, 2))


def stirling_error(a: Array) -> Array:
    """Return log Gamma(a) - (a - 1/2) log a + a - log(2 pi) / 2, which is about 1 / (12 a)."""
    is_small = a < _STIRLING_THRESHOLD
    small_a = jnp.where(is_small, a, 1)
    shifted = jnp.where(is_small, a + _STIRLING_THRESHOLD, a)
    rising_factorial = math.prod(small_a + j for j in range(1, _STIRLING_THRESHOLD + 1))
    recurrence_terms = (
        (small_a + (_STIRLING_THRESHOLD + 0.5)) * jnp.log(shifted)
        - (small_a + 0.5) * jnp.log(a)
        - jnp.log(rising_factorial)
        - _STIRLING_THRESHOLD
    )
    inverse = 1 / shifted
    return inverse * evaluate_polynomial(_STIRLING_SERIES, inverse**2) + jnp.where(
        is_small, recurrence_terms, 0
    )


def gamma_excess(a: Array) -> Array:
    """Return log Gamma(a) - a log a + a."""
    return stirling_error(a) + (LOG_TAU - jnp.log(a)) / 2


digamma_excess = elementwise_grad(gamma_excess)
"""Return digamma(a) - log a."""
trigamma_excess = elementwise_grad(digamma_excess)
"""Return trigamma(a) - 1 / a."""


def factorial_excess(count: Array) -> Array:
    """Return log(count!) - count log count + count."""
    positive = jnp.where(count == 0, 1, count)
    return jnp.where(count == 0, 0, stirling_error(positive) + (LOG_TAU + jnp.log(positive)) / 2)


def matrix_gamma_excess(dim: int, a: Array) -> Array:
    """Return the log of the multivariate Gamma function minus `dim (a log a - a)`."""
    offsets = jnp.arange(dim, dtype=a.dtype) / 2
    shifted = a - offsets
    terms = (
        gamma_excess(shifted)
        + compute_poisson_divergence(shifted, offsets, log_ratio(a, shifted, offsets))
        - offsets * jnp.log(a)
    )
    return jnp.sum(terms) + dim * (dim - 1) / 4 * math.log(math.pi)


def beta_excess(alpha: Array) -> Array:
    """Return `log_beta(alpha)` minus the sum of `alpha log(alpha / sum(alpha))` over the last axis."""
    return jnp.sum(gamma_excess(alpha), axis=-1) - gamma_excess(jnp.sum(alpha, axis=-1))


def log_beta(alpha: Array) -> Array:
    """Return the log of the multivariate beta function over the last axis of `alpha`."""
    return beta_excess(alpha) + jnp.sum(alpha * log_softmax(jnp.log(alpha)), axis=-1)


def approximate_inverse_digamma(y: Array) -> Array:
    """Return the a with digamma(a) = y, to within 35% (Minka, 2000)."""
    return jnp.where(y >= -2.22, jnp.exp(y) + 0.5, -1 / (y + np.euler_gamma))


def hurwitz_zeta(s: Array, start: Array | float) -> Array:
    """Return the sum of `k**-s` for k from `start`, for a scalar s above 1.

    Unlike JAX's `zeta`, it is differentiable in s.
    """
    regular, residual = _split_zeta(s, start, 1.0)
    return regular + residual / (s - 1)


def split_zeta_sum(s: Array, start: Array) -> tuple[Array, Array]:
    """Return the sum of `k**-s` over the positive integers below `start`, and the log of the remainder."""
    regular, residual = _split_zeta(s, start, start)
    total_regular, total_residual = _split_zeta(s, 1.0, 1.0)
    # The two poles at s = 1 are subtracted analytically.
    poles = (
        total_residual
        * jnp.expm1((1 - s) * jnp.log((start + _ZETA_TERM_COUNT) / (1 + _ZETA_TERM_COUNT)))
        / (1 - s)
    )
    log_first_term = -s * jnp.log(start)
    log_remainder = log_first_term + jnp.log(start) + jnp.log(regular / start + residual / start / (s - 1))
    return total_regular - regular * jnp.exp(log_first_term) + poles, log_remainder


def _split_zeta(s: Array, start: Array | float, scale: Array | float) -> tuple[Array, Array]:
    """Return A and B such that the sum of `(k / scale)**-s` for k from `start` is A + B / (s - 1)."""
    head = jnp.sum(jnp.exp(-s * jnp.log((start + jnp.arange(_ZETA_TERM_COUNT, dtype=s.dtype)) / scale)))
    end = start + _ZETA_TERM_COUNT
    power = jnp.exp((1 - s) * jnp.log(end / scale)) * scale
    correction, term = power / end / 2, power / end * s / end / 2
    for j, number in enumerate(_BERNOULLI_NUMBERS):
        correction += number * term
        term *= (s + 2 * j + 1) / end * (s + 2 * j + 2) / end / ((2 * j + 3) * (2 * j + 4))
    return head + correction, power


def compute_log_rising_factorial(base: Array, step: Array) -> Array:
    """Return log Gamma(base + step) - log Gamma(base) for two numbers, accurately even for a tiny `step`."""
    shifted = base + _STIRLING_THRESHOLD
    ratio = step / shifted
    log_growth, powers = jnp.log1p(ratio), get_precision().to_array(2 * np.arange(len(_STIRLING_SERIES)) + 1)
    is_tiny = ratio < get_precision().eps
    scaled_growth = jnp.where(is_tiny, 1 - ratio / 2, log_growth / jnp.where(is_tiny, 1, ratio))
    stirling_terms = (
        get_precision().to_array(_STIRLING_SERIES) * shifted**-powers * jnp.expm1(-powers * log_growth)
    )
    recurrence_terms = jnp.log1p(step / (base + get_precision().to_array(np.arange(_STIRLING_THRESHOLD))))
    leading = step * ((1 - 0.5 / shifted) * scaled_growth - 1 + jnp.log(shifted + step))
    return leading + jnp.sum(stirling_terms) - jnp.sum(recurrence_terms)


def log_gamma_second_difference(z: Array | float) -> Array:
    """Return log Gamma(1 + 2 z) - 2 log Gamma(1 + z), which is of the order of z squared."""
    is_small = z < 1e-3
    series = z**2 * evaluate_polynomial(_SECOND_DIFFERENCE_SERIES, jnp.where(is_small, z, 0))
    return jnp.where(is_small, series, gammaln(1 + 2 * z) - 2 * gammaln(1 + z))
