"""The regularized incomplete gamma and beta functions, for scalar shapes of any magnitude."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.autodiff import make_reverse_differentiable
from expfam_jax.core.precision import get_precision
from expfam_jax.special.elementary import compute_poisson_divergence, safe_log
from expfam_jax.special.gamma import compute_log_rising_factorial, gamma_excess
from expfam_jax.special.tails import Tails

# At the mean, shapes of 1e12 need about this many terms.
_MAX_TERM_COUNT = 100_000
# The terms of the series for a small shape fall by a factor of at least about 1/2 each.
_SERIES_TERM_COUNT = 60


def compute_gamma_tails(shape: Array, x: Array, log_x: Array | None = None) -> Tails:
    """Return the tails at `x` of the gamma distribution with `shape` and rate 1.

    `log_x` keeps the lower tail accurate where `x` has underflowed.
    """
    has_overflowed, x = x == jnp.inf, jnp.minimum(x, get_precision().huge)
    log_x = safe_log(x) if log_x is None else log_x
    log_prefactor = -compute_poisson_divergence(shape, x - shape, log_x - jnp.log(shape)) - gamma_excess(
        shape
    )
    # A gamma distribution is the limit of a beta distribution as the second shape tends to infinity.
    large_shape = jnp.full_like(x, get_precision().huge ** 0.5)
    lower = _Endpoint(shape, x / (x + large_shape), log_x - jnp.log(large_shape))
    upper = _Endpoint(large_shape, large_shape / (x + large_shape), jnp.zeros_like(x))
    return _compute_tails(lower, upper, jnp.where(has_overflowed, -jnp.inf, log_prefactor), is_gamma=True)


def compute_beta_tails(
    a: Array, b: Array, x: Array, complement: Array, logs: tuple[Array, Array] | None = None
) -> Tails:
    """Return the tails of Beta(a, b) at `x`, where `complement` is 1 - x to full precision.

    `logs` holds the logs of `x` and `complement`, and keeps the tails accurate where either has underflowed.
    """
    log_x, log_complement = (safe_log(x), safe_log(complement)) if logs is None else logs
    total, excess = a + b, b * x - a * complement
    log_prefactor = gamma_excess(total) - sum(
        compute_poisson_divergence(shape, sign * excess, log + jnp.log1p(other / shape)) + gamma_excess(shape)
        for shape, other, log, sign in ((a, b, log_x, 1), (b, a, log_complement, -1))
    )
    return _compute_tails(
        _Endpoint(a, x, log_x), _Endpoint(b, complement, log_complement), log_prefactor, is_gamma=False
    )


class _Endpoint(NamedTuple):
    """One end of a beta distribution: the shape that governs it, and the distance from x to it."""

    shape: Array
    distance: Array
    log_distance: Array


def _compute_tails(lower: _Endpoint, upper: _Endpoint, log_prefactor: Array, is_gamma: bool) -> Tails:
    """Evaluate the continued fraction of the tail for which it converges, and complement it."""
    (a, x, _), (b, complement, _) = lower, upper
    is_lower = (b + 1) * x < (a + 1) * complement
    # The log of the continued fraction is then smaller than the rounding error of `log_prefactor`.
    is_negligible = log_prefactor < -1e3 / get_precision().eps
    arguments = jnp.where(is_lower, jnp.array([a, b, x, complement]), jnp.array([b, a, complement, x]))
    log_tail = log_prefactor - jnp.log(
        _evaluate_continued_fraction(jnp.where(is_negligible, jnp.array([1, 1, 0, 1]), arguments))
    )
    tail = jnp.exp(log_tail)
    tails = Tails.from_smaller(tail, log_tail, ~is_lower)
    tails = _correct_complement(tails, lower, b, is_lower & (tail > 0.5))
    if is_gamma:
        return tails
    return _correct_complement(tails.swap(True), upper, a, ~is_lower & (tail > 0.5)).swap(True)


def _correct_complement(tails: Tails, endpoint: _Endpoint, other_shape: Array, is_complement: Array) -> Tails:
    """Recompute an upper tail that was taken as 1 minus the lower, where a small shape makes that cancel."""
    is_needed = is_complement & (endpoint.shape < get_precision().eps ** (1 / 7))
    arguments = jnp.array([endpoint.shape, other_shape, endpoint.distance, endpoint.log_distance])
    log_lower = _sum_small_shape_series(jnp.where(is_needed, arguments, 1))
    upper = -jnp.expm1(log_lower)
    corrected = tails.lower, upper, log_lower, jnp.log(upper)
    return Tails(tails.lower, *(jnp.where(is_needed, corrected[j], tails[j]) for j in (1, 2, 3)))


@make_reverse_differentiable
def _sum_small_shape_series(arguments: Array) -> Array:
    """Return the log of the lower tail of a beta, as a sum of terms of the order of its first shape a.

    If a is 1, this returns -1 at no cost: unlike a `cond`, a loop of zero steps is skipped under `vmap` too.
    """

    def evaluate(state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b, x, log_x = state[0]

        def add_term(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            n = index.astype(x.dtype)
            term = sums[0] * ((n - b) * x / n)
            return term, sums[1] + term / (a + n)

        start = jnp.ones_like(x), jnp.zeros_like(x)
        series = lax.fori_loop(jnp.int32(1), jnp.int32(_SERIES_TERM_COUNT), add_term, start)[1]
        rising = jax.vmap(compute_log_rising_factorial, (0, None))(jnp.stack([b, jnp.ones_like(b)]), a)
        return jnp.ones_like(state[0]), a * log_x + rising[0] - rising[1] + jnp.log1p(a * series)

    initial = arguments, -jnp.ones_like(arguments[0])
    return lax.while_loop(lambda state: state[0][0] < 1, evaluate, initial)[1]


class _Convergent(NamedTuple):
    """The loop state of the continued fraction after `term_count` terms."""

    term_count: Array
    value: Array
    change: Array
    ratio: Array
    bound: Array
    """A bound on `change`, and on its derivative where an integer b terminates the fraction."""


@make_reverse_differentiable
def _evaluate_continued_fraction(arguments: Array) -> Array:
    """Return x^a (1 - x)^b / B(a, b) divided by the lower tail, for `arguments` (a, b, x, 1 - x).

    This evaluates DiDonato and Morris's continued fraction by Steed's method.
    """
    a, b, x, complement = arguments
    distance = a * complement - b * x + 1

    def compute_terms(m: Array) -> tuple[Array, Array]:
        """Return the partial numerator divided by b - m, and the partial denominator."""
        scaled_x = x / (a + (2 * m - 1))
        numerator = m * ((a + (m - 1)) * scaled_x) * ((a + b + (m - 1)) * scaled_x)
        return numerator, m + m * (b - m) * scaled_x + (a + m) / (a + 2 * m + 1) * (
            distance + m * (1 + complement)
        )

    def add_term(last: _Convergent) -> _Convergent:
        m = last.term_count + 1
        numerator, denominator = compute_terms(m)
        ratio = 1 / (denominator + numerator * (b - m) * last.ratio)
        factor = -numerator * ratio * last.ratio
        change = factor * (b - m) * last.change
        bound = jnp.abs(factor) * jnp.maximum(jnp.abs(b - m), 1) * last.bound
        return _Convergent(m, last.value + change, change, ratio, bound)

    def is_unconverged(last: _Convergent) -> Array:
        return last.bound > get_precision().eps / 8 * last.value

    numerator, denominator = compute_terms(one := jnp.ones_like(a))
    change, bound = numerator * (b - 1) / denominator, numerator * (b + 1) / denominator
    first = _Convergent(one, a / (a + 1) * distance + change, change, 1 / denominator, jnp.abs(bound))
    last = lax.while_loop(
        lambda last: is_unconverged(last) & (last.term_count < _MAX_TERM_COUNT), add_term, first
    )
    return last.value + jnp.where(is_unconverged(last), jnp.nan, 0)
