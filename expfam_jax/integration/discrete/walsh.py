"""Exact sums for products of spins or bits, by the Walsh-Hadamard transform.

One transform maps the coefficients of the products to the exponent at every point. Its transpose maps the
probabilities to the mean of every product, and those means determine the Fisher matrix. Points and products
are indexed by bit masks. With the sites split into two halves, a transform is a matrix product on each side,
and only the columns of low-order products are needed.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Pytree
from expfam_jax.features.monomials import MonomialStatistics
from expfam_jax.integration.discrete.enumeration import draw_indices
from expfam_jax.integration.discrete.magnitudes import compute_weight_magnitudes
from expfam_jax.integration.rule import Cumulants


class _Half(NamedTuple):
    """Half of the sites, with their products sorted by order."""

    site_count: int
    low: int
    """The lesser value of a site."""

    def count_products(self, order: int) -> int:
        """Return the number of products of at most `order` sites."""
        return sum(math.comb(self.site_count, length) for length in range(order + 1))

    def find_indices(self, masks: Array) -> Array:
        """Return the sorted indices of the products with these `masks`."""
        return jnp.asarray(np.argsort(self._list_masks()).astype(np.int32))[masks]

    def build_matrix(self, order: int) -> Array:
        """Return a matrix with a row for each point, and a column for each product of up to `order` sites."""
        lows = (
            ~jnp.arange(2**self.site_count, dtype=jnp.int32)[:, None]
            & self._list_masks()[: self.count_products(order)]
        )
        values = 1 - 2 * (jax.lax.population_count(lows) & 1) if self.low else lows == 0
        return values.astype(get_precision().dtype)

    def _list_masks(self) -> np.ndarray:
        return np.argsort(np.bitwise_count(np.arange(2**self.site_count)), kind="stable").astype(np.int32)


def count_transform_products(terms: MonomialStatistics) -> float:
    """Return the approximate number of multiplications in one transform."""
    return 2.0**terms.support.site_count * _Half(terms.support.site_count // 2, 0).count_products(
        terms.monomials.shape[1]
    )


class Walsh(Pytree):
    """The exact sum for monomial statistics of sites with two values."""

    terms: MonomialStatistics

    def compute_cumulants(self, eta: Array) -> Cumulants:
        """Return the cumulants, from two transforms."""
        masks, has_spins = self._list_masks(), self.terms.support.values[0] < 0
        pairs = (jnp.bitwise_xor if has_spins else jnp.bitwise_or)(masks, masks[:, None])
        log_partition, means = self._compute_means(eta, jnp.vstack([masks, pairs]))
        compute_statistics = functools.partial(self.terms.compute_statistics, size=len(eta))
        covariance = means[1:] - jnp.outer(means[0], means[0])
        return Cumulants(
            log_partition, compute_statistics(means[0]), compute_statistics(compute_statistics(covariance).T)
        )

    def log_partition(self, eta: Array) -> Array:
        """Return log Z in a form that supports every derivative."""
        return jax.nn.logsumexp(self._compute_exponents(eta))

    def compute_marginals(self, eta: Array) -> Array:
        """Return the probability of each value at each site."""
        values = self.terms.support.values
        high = (self._compute_means(eta, self._list_indicator_masks()[:-1])[1] - values.start) / values.step
        return jnp.stack([1 - high, high], axis=1)

    def compute_term_magnitude(self, eta: Array) -> Array:
        """Return the mean of the total magnitude of the weighted monomials."""
        magnitudes = compute_weight_magnitudes(self.terms, eta)
        if self.terms.support.values[0] < 0:
            return jnp.sum(magnitudes)
        return dot(magnitudes, self._compute_means(eta, self._list_masks())[1])

    def draw(self, eta: Array, key: Array, count: int) -> Array:
        """Draw `count` independent points."""
        return self.terms.support._get_points_at(
            draw_indices(key, self._compute_exponents(eta).reshape(-1), count)
        )

    def _split_sites(self) -> tuple[_Half, _Half, int]:
        """Return the two halves of the sites, and the maximum order of a monomial."""
        site_count, low = self.terms.support.site_count, self.terms.support.values[0]
        return (
            _Half(site_count - site_count // 2, low),
            _Half(site_count // 2, low),
            self.terms.monomials.shape[1],
        )

    def _find_indices(self, masks: Any) -> tuple[Array, Array]:
        first, second, _ = self._split_sites()
        return first.find_indices(masks >> second.site_count), second.find_indices(
            masks % 2**second.site_count
        )

    def _list_indicator_masks(self) -> np.ndarray:
        """Return the bit mask of each indicator variable."""
        return (1 << np.arange(self.terms.support.site_count + 1, dtype=np.int32)[::-1]) // 2

    def _list_masks(self) -> Array:
        return jnp.sum(
            jnp.asarray(self._list_indicator_masks())[self.terms.monomials], axis=1, dtype=jnp.int32
        )

    def _compute_exponents(self, eta: Array) -> Array:
        (first, second, order), weights = self._split_sites(), self.terms.compute_weights(jnp.append(1, eta))
        coefficients = jnp.zeros((first.count_products(order), second.count_products(order)), eta.dtype)
        coefficients = coefficients.at[self._find_indices(self._list_masks())].add(weights)
        return dot(dot(first.build_matrix(order), coefficients), second.build_matrix(order).T)

    def _compute_means(self, eta: Array, masks: Any) -> tuple[Array, Array]:
        """Return log Z and the means of products of up to two monomials, each of low order in one half."""
        (first, second, order), exponents = self._split_sites(), self._compute_exponents(eta)
        masses = jnp.exp(exponents - (maximum := jax.lax.stop_gradient(jnp.max(exponents))))
        narrow = dot(first.build_matrix(2 * order).T, dot(masses, second.build_matrix(order)))
        wide = dot(dot(first.build_matrix(order - 1).T, masses), second.build_matrix(2 * order))
        rows, columns = self._find_indices(masks)
        indices = jnp.where(
            columns < narrow.shape[1],
            rows * narrow.shape[1] + columns,
            narrow.size + rows * wide.shape[1] + columns,
        )
        return maximum + jnp.log(narrow[0, 0]), jnp.append(narrow, wide)[indices] / narrow[0, 0]
