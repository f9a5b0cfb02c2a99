"""Logarithms, polynomials, divergences and the scaled complementary error function."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.core.settings import with_standard_promotion

# The series of (atanh(s) - s) / s^3 in s^2 has float64 accuracy for |s| < 1/7 with these coefficients.
_ATANH_SERIES = tuple(1 / (2 * j + 3) for j in range(9))
# These are the coefficients of the asymptotic series of x exp(x^2) erfc(x) in 1 / x^2.
_ERFC_SERIES = tuple(math.prod(0.5 - j for j in range(1, k + 1)) / math.sqrt(math.pi) for k in range(20))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def evaluate_polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """Return the sum of `coefficients[j] * x**j`. Each derivative is evaluated as a shorter polynomial."""
    return functools.reduce(
        lambda total, coefficient: total * x + coefficient, reversed(coefficients), jnp.zeros_like(x)
    )


@evaluate_polynomial.defjvp
@with_standard_promotion
def _polynomial_jvp(coefficients: tuple[float, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    derivative_coefficients = tuple(j * coefficient for j, coefficient in enumerate(coefficients))[1:]
    return evaluate_polynomial(coefficients, *primals), evaluate_polynomial(
        derivative_coefficients, *primals
    ) * tangents[0]


def elementwise_grad(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Return the derivative of an elementwise `function`, as a function."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def safe_log(x: Any) -> Array:
    """Return log x, with a derivative of 0 at x = 0 so that an unselected branch gives no NaN gradient."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def safe_log1m(x: Any) -> Array:
    """Return log(1 - x), with a derivative of 0 at x = 1."""
    return jnp.where(x == 1, -jnp.inf, jnp.log1p(-jnp.where(x == 1, 0, x)))


def clamp_log(log: Array) -> Array:
    """Replace -inf in `log` by the log of the smallest positive normal number."""
    return jnp.where(log == -jnp.inf, jnp.log(get_precision().tiny), log)


def multiply_log(factor: Any, log: Any) -> Array:
    """Return `factor * log`, which is 0 where `factor` is 0 even if `log` is infinite or NaN."""
    return factor * jnp.where((factor == 0) & ~jnp.isfinite(log), 0, log)


def log_ratio(numerator: Any, denominator: Any, difference: Any) -> Array:
    """Return log(numerator / denominator), given their `difference` to full precision."""
    is_near = jnp.abs(difference) < denominator / 2
    return jnp.where(
        is_near,
        jnp.log1p(jnp.where(is_near, difference, 0) / denominator),
        safe_log(numerator) - jnp.log(denominator),
    )


def softplus(x: Array) -> Array:
    """Return log(1 + exp x)."""
    return jnp.where(x > 0, x, 0) + jnp.log1p(jnp.exp(jnp.where(x > 0, -x, x)))


def log1mexp(x: Array) -> Array:
    """Return log(1 - exp x) for negative x."""
    is_near = x > -1
    return jnp.where(
        is_near,
        jnp.log(-jnp.expm1(jnp.where(is_near, x, -1))),
        jnp.log1p(-jnp.exp(jnp.where(is_near, -1, x))),
    )


def log_softmax(logits: Array) -> Array:
    """Return the log softmax over the last axis, with relative accuracy in the largest entry too."""
    is_max = jnp.arange(logits.shape[-1]) == jnp.argmax(logits, axis=-1, keepdims=True)
    offsets = jnp.where(is_max, 0, logits - jnp.sum(jnp.where(is_max, logits, 0), axis=-1, keepdims=True))
    return offsets - jnp.log1p(jnp.sum(jnp.where(is_max, 0, jnp.exp(offsets)), axis=-1, keepdims=True))


def compute_poisson_divergence(count: Any, excess: Any, log_ratio: Any) -> Array:
    """Return `mean - count - count log(mean / count)`, which is half a Poisson deviance.

    Densities of large counts and shapes have no cancellation when they are written with this function.

    Args:
        count: the observed count.
        excess: `mean - count`, to full precision.
        log_ratio: `log(mean / count)`.
    """
    is_near = jnp.abs(excess) < count / 4
    small_excess = jnp.where(is_near, excess, 0)
    s = small_excess / jnp.where(is_near, 2 * count + excess, 1)
    series = s * (small_excess - 2 * count * s * s * evaluate_polynomial(_ATANH_SERIES, s * s))
    return jnp.where(is_near, series, excess - multiply_log(count, log_ratio))


def compute_gamma_divergence(x: Array, mean: Array) -> Array:
    """Return r - 1 - log r for r = x / mean, which is half a gamma deviance."""
    return compute_poisson_divergence(1.0, (x - mean) * (1 / mean), safe_log(x) - jnp.log(mean))


def scaled_erfc(x: Array) -> Array:
    """Return exp(x^2) erfc(x) for positive x. JAX's `erfcx` returns 0 near x = 26.6."""
    is_large, small_x, inverse = _split_erfc_argument(x)
    return jnp.where(
        is_large,
        inverse * evaluate_polynomial(_ERFC_SERIES, inverse**2),
        jnp.exp(small_x**2) * jax.lax.erfc(small_x),
    )


def differentiate_scaled_erfc(x: Array, value: Array) -> Array:
    """Return the derivative of `scaled_erfc` at x, given its `value` there."""
    is_large, small_x, inverse = _split_erfc_argument(x)
    series = 2 * inverse**2 * evaluate_polynomial(_ERFC_SERIES[1:], inverse**2)
    return jnp.where(is_large, series, 2 * small_x * value - 2 / math.sqrt(math.pi))


def _split_erfc_argument(x: Array) -> tuple[Array, Array, Array]:
    """Return True where the asymptotic series reaches the working precision, x elsewhere, and 1 / x there."""
    is_large = x > (8 if get_precision().eps < 1e-10 else 4.5)
    return is_large, jnp.where(is_large, 0, x), 1 / jnp.where(is_large, x, 8)
