"""The sum over every point of a support of sites, one block at a time, for any phi."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.pytree import Pytree, static
from expfam_jax.execution.devices import get_block_size
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.rule import Cumulants, Rule

# The entries in the statistics of one block.
_BLOCK_SIZE = 2**17
# The points whose masses are in memory at once for drawing.
_CHUNK_SIZE = 2**22


class Enumeration(Pytree):
    """A sum by enumeration, whose memory does not grow with the number of points."""

    integrand: Integrand
    size: int = static()

    @property
    def point_count(self) -> int:
        """The number of points."""
        support: Any = self.integrand.support
        return len(support.values) ** support.site_count

    @property
    def block_size(self) -> int:
        """The number of points in a block."""
        support: Any = self.integrand.support
        return min(
            self.point_count,
            2 ** max(8, int(math.log2(get_block_size(_BLOCK_SIZE) / (self.size + support.site_count)))),
        )

    def compute_cumulants(self, eta: Array) -> Cumulants:
        """Return the cumulants, from one pass over the points."""

        def merge_block(block: Array, total: Cumulants) -> Cumulants:
            return total.merge(self._build_block_rule(block).compute_cumulants(eta))

        return lax.fori_loop(
            0, math.ceil(self.point_count / self.block_size), merge_block, Cumulants.create_empty(eta)
        )

    def log_partition(self, eta: Array) -> Array:
        """Return log Z in a form that supports every derivative."""
        shift = lax.stop_gradient(self).compute_cumulants(lax.stop_gradient(eta)).log_mass
        compute_mass = jax.checkpoint(
            lambda block: jnp.sum(jnp.exp(self._build_block_rule(block).compute_log_masses(eta) - shift))
        )
        return shift + jnp.log(
            jnp.sum(lax.map(compute_mass, jnp.arange(math.ceil(self.point_count / self.block_size))))
        )

    def draw(self, eta: Array, key: Array, count: int) -> Array:
        """Draw `count` independent points, by weighted reservoir sampling over chunks of points."""
        block_count = min(math.ceil(self.point_count / self.block_size), _CHUNK_SIZE // self.block_size)

        def process_chunk(chunk: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            log_masses = lax.map(
                lambda block: self._build_block_rule(block).compute_log_masses(eta),
                chunk * block_count + jnp.arange(block_count),
            )
            keys, log_mass = jax.random.split(jax.random.fold_in(key, chunk)), jax.nn.logsumexp(log_masses)
            candidates = chunk * block_count * self.block_size + draw_indices(
                keys[0], log_masses.reshape(-1), count
            )
            log_total = jnp.logaddexp(state[1], log_mass)
            is_replaced = jax.random.uniform(keys[1], (count,), eta.dtype) < jnp.exp(log_mass - log_total)
            return jnp.where(is_replaced, candidates, state[0]).astype(jnp.int32), log_total

        initial = jnp.zeros(count, jnp.int32), jnp.array(-jnp.inf, eta.dtype)
        index, _ = lax.fori_loop(
            0, math.ceil(self.point_count / (block_count * self.block_size)), process_chunk, initial
        )
        return self.integrand.support._get_points_at(index)  # type: ignore[attr-defined]

    def _build_block_rule(self, block: Array) -> Rule:
        index = (block * self.block_size + jnp.arange(self.block_size)).astype(jnp.int32)
        integrand_values = self.integrand.evaluate(self.integrand.support._get_points_at(index))  # type: ignore[attr-defined]
        is_included = (index < self.point_count) & (integrand_values[0] != -jnp.inf)
        return Rule(
            jnp.where(is_included, integrand_values[0], -jnp.inf),
            jnp.where(is_included, integrand_values[1:], 0),
        )


def draw_indices(key: Array, log_masses: Array, count: int) -> Array:
    """Draw `count` independent indices, with probabilities proportional to `exp(log_masses)`."""
    # The masses are summed in rows, so that no cumulative sum is long enough to round small ones away.
    width = 2 ** math.ceil(math.log2(len(log_masses)) / 2)
    masses = jnp.exp(log_masses - jnp.max(log_masses))
    totals = jnp.cumsum(jnp.pad(masses, (0, -len(masses) % width)).reshape(-1, width), axis=1)
    first, second = 1 - jax.random.uniform(key, (2, count), masses.dtype)
    row_totals = jnp.cumsum(totals[:, -1])
    row = jnp.searchsorted(row_totals, first * row_totals[-1])
    threshold, column = second * totals[row, -1], jnp.zeros_like(row)
    for bit in reversed(range(width.bit_length() - 1)):
        column += jnp.where(totals[row, column + (1 << bit) - 1] < threshold, 1 << bit, 0)
    return row * width + column
