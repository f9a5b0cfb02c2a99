"""The integrand h(x) exp(eta · phi(x)), stored as values of log h and phi that do not depend on eta."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import UNROLLED_SIZE, dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Function, Pytree
from expfam_jax.execution.vectorize import map_row_blocks
from expfam_jax.integration.search.features import NarrowFeatures, concatenate_optional
from expfam_jax.supports import Support


class Integrand(Pytree):
    """The statistics, the base measure and the support. The functions take one point."""

    statistics: Function
    """The function phi, which returns a vector."""
    log_base: Function | None
    support: Support
    breakpoints: Any
    structure: Any = None
    """The same values as `MonomialStatistics` or `NGramCounts`, if they have that structure."""
    features: NarrowFeatures | None = None
    """The result of the search for narrow features, or None before the search."""
    elimination: Any = None
    """The result of `plan_elimination`, which needs a concrete graph and so precedes compiled code."""

    @property
    def functions(self) -> list[Function]:
        """The list of phi and, if it is given, log h."""
        return [self.statistics] if self.log_base is None else [self.statistics, self.log_base]

    @property
    def all_breakpoints(self) -> Any:
        """The declared breakpoints and the jumps that a search has found, or None."""
        return concatenate_optional(self.breakpoints, self.features and self.features.jumps)

    def compute_projection(self, x: Array, coefficients: Array) -> Array:
        """Return `coefficients @ evaluate(x)` in bounded memory. Its transpose is a weighted sum over `x`."""
        if self.structure is not None:
            return map_row_blocks(
                self.structure.build_projector(coefficients), x, self.structure.working_set_size
            )
        return map_row_blocks(lambda x: dot(coefficients, self.evaluate(x)), x, len(coefficients) + x[0].size)

    def sum_values(self, x: Array, weights: Array, size: int) -> Array:
        """Return `evaluate(x) @ weights` in bounded memory, for `size` statistics."""
        return jax.grad(lambda vector: dot(weights, self.compute_projection(x, vector)))(
            jnp.zeros(size + 1, x.dtype)
        )

    def evaluate(self, x: Array | None = None) -> Array:
        """Return log h in row 0 and phi in the others, at `x` or at all points of an enumerable support."""
        log_base = self.support._compute_log_weights() if x is None else self.support.log_measure(x)
        x = self.support.all_points() if x is None else x
        if self.log_base is not None:
            log_base += jax.vmap(self.log_base)(x)
        return jnp.concatenate([log_base[None], *jax.vmap(self._split_statistics, out_axes=1)(x)])

    def _split_statistics(self, x: Array) -> list[Array]:
        """Return phi(x) as a list, split into entries if it is short so that XLA never interleaves them."""
        statistics = self.statistics(x)
        return jnp.split(statistics, len(statistics)) if len(statistics) < UNROLLED_SIZE else [statistics]


def compute_exponent(eta: Array, integrand_values: Array) -> Array:
    """Return log h + eta · phi, where 0 * inf is 0 and a term of -inf takes precedence over one of inf."""
    log_base, statistics = integrand_values[0], integrand_values[1:]
    is_infinite = jnp.isinf(statistics)
    finite_part = jnp.sum(eta[:, None] * jnp.where(is_infinite, 0, statistics), axis=0)
    signs = jnp.where(is_infinite, jnp.sign(eta[:, None]) * jnp.sign(statistics), 0)
    is_zero = (log_base == -jnp.inf) | jnp.any(signs < 0, axis=0)
    return jnp.where(
        is_zero, -jnp.inf, jnp.where(jnp.any(signs > 0, axis=0), jnp.inf, log_base + finite_part)
    )


def estimate_rounding_error(eta: Array, integrand_values: Array) -> Array:
    """Return the rounding error of log h + eta · phi."""
    sizes = jnp.abs(integrand_values[0]) + jnp.sum(jnp.abs(eta[:, None] * integrand_values[1:]), axis=0)
    return get_precision().eps * sizes


def compute_positive_ratios(eta: Array, integrand_values: Array) -> Array:
    """Return each positive term of the exponent over the negative ones. Z diverges if one keeps growing."""
    terms = jnp.concatenate([integrand_values[:1], eta[:, None] * integrand_values[1:]])
    return jnp.maximum(terms, 0).T / -jnp.sum(jnp.minimum(terms, 0), axis=0)[:, None]
