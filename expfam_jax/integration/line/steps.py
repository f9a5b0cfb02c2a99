"""Both tails of a distribution on an enumerable support."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.integration.line.segments import accumulate_both_ways
from expfam_jax.special.tails import Tails, compute_odds


class Steps(NamedTuple):
    """The sorted points, and their unnormalized log masses. Every sum is exact up to rounding."""

    points: Array
    log_masses: Array
    sentinel: Array

    @property
    def log_partition(self) -> Array:
        """The log of the total mass."""
        return jax.nn.logsumexp(self.log_masses)

    @property
    def ends(self) -> tuple[Array, Array]:
        """The first and the last point with mass."""
        has_mass = self.log_masses > -jnp.inf
        return self.points[jnp.argmax(has_mass)], self.points[-1 - jnp.argmax(has_mass[::-1])]

    def tabulate(self) -> Array:
        """Return the lower and the upper tail before each point and after the last, as two rows."""
        return accumulate_both_ways(jax.nn.softmax(self.log_masses))

    def tabulate_logs(self) -> Array:
        """Return the logarithms of `tabulate`, which do not underflow."""
        floor = -get_precision().huge / 4  # replaces -inf, whose derivatives in a sum would be NaN
        logs = jnp.pad(jnp.maximum(jax.nn.log_softmax(self.log_masses), floor), 1, constant_values=floor)
        sums = jnp.stack([lax.cumlogsumexp(logs[:-1]), lax.cumlogsumexp(logs[1:], reverse=True)])
        return jnp.where(sums <= floor, -jnp.inf, sums)

    def evaluate(self, x: Array, upper: Array, log: bool) -> Array:
        """Return P(X > x) if `upper` and otherwise P(X <= x), as a logarithm if `log`."""
        sums, log_sums = self.tabulate(), self.tabulate_logs()
        is_upper = sums[1] < sums[0]
        smaller, log_smaller = (jnp.where(is_upper, pair[1], pair[0]) for pair in (sums, log_sums))
        tails = Tails.from_smaller(smaller, log_smaller, is_upper).select(upper, log)
        return tails[jnp.searchsorted(self.points, x, side="right")]

    def invert(self, target: Array, is_upper: Array) -> tuple[Array, Array]:
        """Return the first point at which the tail passes `target`, and True since that is exact."""
        below, above = lax.stop_gradient(self.tabulate())[:, 1:]
        odds = compute_odds(jnp.minimum(below, above), above < below)
        return self.points[jnp.searchsorted(odds, compute_odds(target, is_upper))], jnp.array(True)

    def draw(self, uniform: Array) -> Array:
        """Return the point that a uniform variate maps to."""
        sums = jnp.cumsum(jax.nn.softmax(self.log_masses))
        return self.points[jnp.searchsorted(sums, uniform * sums[-1])]
