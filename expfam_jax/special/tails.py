"""The two tail probabilities at a point, each with relative accuracy, and the targets of their inverses."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from expfam_jax.core.precision import get_precision
from expfam_jax.special.elementary import log1mexp, safe_log1m, scaled_erfc


class Tails(NamedTuple):
    """P(X <= x), P(X > x) and their logarithms. The compiler removes the fields that are not read."""

    lower: Array
    upper: Array
    log_lower: Array
    log_upper: Array

    @classmethod
    def from_smaller(cls, probability: Array, log_probability: Array, is_upper: ArrayLike) -> "Tails":
        """Complete the tails from one that is not close to 1, which is the upper one where `is_upper`."""
        tails = cls(probability, 1 - probability, log_probability, safe_log1m(probability))
        return tails.swap(is_upper)

    @classmethod
    def from_both(cls, lower: Array, upper: Array, log_lower: Array, log_upper: Array) -> "Tails":
        """Combine two accurate tails, replacing the logarithm of the larger by log1p of minus the smaller."""
        return cls(
            lower,
            upper,
            jnp.where(upper < 0.5, safe_log1m(upper), log_lower),
            jnp.where(lower < 0.5, safe_log1m(lower), log_upper),
        )

    @classmethod
    def from_hazard(cls, hazard: Array, log_hazard: Array) -> "Tails":
        """Complete the tails from the cumulative hazard -log P(X > x), and its log in case it underflows."""
        is_small = hazard < get_precision().eps ** 2
        log_lower = jnp.where(is_small, log_hazard, log1mexp(-jnp.where(is_small, 1, hazard)))
        return cls(-jnp.expm1(-hazard), jnp.exp(-hazard), log_lower, -hazard)

    def swap(self, condition: ArrayLike) -> "Tails":
        """Exchange the lower and the upper tail where `condition` holds."""
        swapped = self.upper, self.lower, self.log_upper, self.log_lower
        return Tails(*(jnp.where(condition, new, old) for new, old in zip(swapped, self, strict=True)))

    def select(self, upper: bool | Array, log: bool) -> Array:
        """Return the upper tail where `upper` and otherwise the lower, as a logarithm if `log`."""
        pair = (self.log_lower, self.log_upper) if log else (self.lower, self.upper)
        return pair[upper] if isinstance(upper, bool) else jnp.where(upper, pair[1], pair[0])


def compute_normal_tails(z: Array) -> Tails:
    """Return the tails of the standard normal distribution at z."""
    distance = jnp.where(z > 0, z, -z) * math.sqrt(0.5)
    return Tails.from_smaller(lax.erfc(distance) / 2, jnp.log(scaled_erfc(distance) / 2) - distance**2, z > 0)


def invert_hazard(q: Array, upper: bool | Array) -> Array:
    """Return the cumulative hazard at which the upper tail (if `upper`) or the lower tail equals q."""
    return jnp.where(upper, -jnp.log(q), -jnp.log1p(-q))


def reduce_to_smaller_tail(q: Array, upper: bool | Array, rtol: float | None = None) -> tuple[Array, Array]:
    """Restate the equation `tail(x) = q` for the tail that is at most 1/2. The subtraction 1 - q is exact.

    Args:
        q: a probability strictly between 0 and 1.
        upper: True if q is a probability of the upper tail.
        rtol: on a discrete support, the relative error of a computed tail. The target moves by that error
            and by the rounding of q, so that `quantile(cdf(x))` and `isf(sf(x))` return x.

    Returns:
        The target probability, and True where it is one of the upper tail.
    """
    is_complement = q > 0.5
    target, is_upper = jnp.where(is_complement, 1 - q, q), is_complement ^ upper
    if rtol is not None:
        eps = get_precision().eps
        margin = target * (rtol - 4 * eps * jnp.log(2 * target)) + jnp.where(is_complement, eps / 4, 0)
        target += jnp.where(is_upper, margin, -margin)
    return target, is_upper


def compute_odds(probability: Array, is_upper: Array) -> Array:
    """Return P(X <= x) / P(X > x) from the smaller tail: one increasing search key for both tails."""
    return jnp.where(is_upper, 1 - probability, probability) / jnp.where(
        is_upper, probability, 1 - probability
    )


def extend_inverse(
    invert: Callable[[Array], Array], ends: tuple[ArrayLike, ArrayLike], q: Array, upper: bool | Array
) -> Array:
    """Extend the inverse of a tail to q = 0 and q = 1, which give the `ends`. Any q beyond them gives NaN."""
    is_interior = (q > 0) & (q < 1)
    end = jnp.where((q == 0) | (q == 1), jnp.where((q == 1) ^ upper, ends[1], ends[0]), jnp.nan)
    return jnp.where(is_interior, invert(jnp.where(is_interior, q, 0.5)), end)
