"""Statistics of sites as sums of monomials, in the form that fast transforms and local updates need."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.pytree import Pytree, static
from expfam_jax.supports.sites import Sites

# A matrix product is faster than a list of pairs, unless fewer than one pair in this many is present.
_MAX_DENSE_SPARSITY = 32


def count_site_indicators(support: Sites) -> int:
    """Return the number of indicator variables of a site. A site with two values is its own variable."""
    return 1 if len(support.values) == 2 else len(support.values)


def to_indicators(support: Sites, x: Array) -> Array:
    """Return a row of indicator variables for each point, which ends with the constant 1."""
    indicators = x.reshape(len(x), support.site_count)
    if count_site_indicators(support) > 1:
        one_hot = jax.nn.one_hot(support._to_states(x), len(support.values), dtype=x.dtype)
        indicators = one_hot.reshape(len(x), -1)
    return jnp.pad(indicators, ((0, 0), (0, 1)), constant_values=1)


class MonomialStatistics(Pytree):
    """log h and phi as linear combinations of monomials in the indicator variables of distinct sites."""

    support: Sites
    monomials: Any
    """The indices of the variables in each monomial, one row for each, padded with that of the constant."""
    output_indices: Any = None
    """For each term, the index in (log h, phi) that it is added to. None if the monomials are phi."""
    monomial_indices: Any = None
    """For each term, the index of its monomial."""
    factors: Any = None
    """For each term, the number that multiplies its monomial."""
    is_independent: bool = static(default=True)
    """True if the statistics are known to be linearly independent."""

    @property
    def constant_index(self) -> int:
        """The index of the constant variable, which equals the number of the other variables."""
        return self.support.site_count * count_site_indicators(self.support)

    @property
    def is_pairwise(self) -> bool:
        """True if no monomial involves more than two sites."""
        return self.monomials.shape[1] == 2

    @property
    def is_dense(self) -> bool:
        """True if the monomials are pairwise and numerous enough to be evaluated by a matrix product."""
        return self.is_pairwise and self.constant_index**2 <= _MAX_DENSE_SPARSITY * len(self.monomials)

    @property
    def working_set_size(self) -> int:
        """The number of intermediate values in the projection of one point."""
        return self.constant_index if self.is_dense else self.constant_index + self.monomials.size

    def compute_weights(self, coefficients: Array) -> Array:
        """Return the weight of each monomial, given the `coefficients` of (log h, phi)."""
        if self.output_indices is None:
            return coefficients[1:]
        terms = coefficients[self.output_indices] * self.factors
        return jax.ops.segment_sum(terms, self.monomial_indices, len(self.monomials))

    def compute_statistics(self, values: Array, size: int) -> Array:
        """Return the `size` statistics, given the `values` of the monomials along the first axis."""
        if self.output_indices is None:
            return values
        terms = values[self.monomial_indices] * self.factors.reshape(-1, *[1] * (values.ndim - 1))
        return jax.ops.segment_sum(terms, self.output_indices, size + 1)[1:]

    def build_matrix(self, weights: Array) -> Array:
        """Return the symmetric M for which `v @ M @ v / 2` is the weighted sum of pairwise monomials in v."""
        half = jnp.zeros((self.constant_index + 1,) * 2, weights.dtype).at[*self.monomials.T].add(weights)
        return half + half.T

    def build_projector(self, coefficients: Array) -> Callable[[Array], Array]:
        """Return the function from points to `coefficients · (log h, phi)`."""
        weights = self.compute_weights(coefficients)
        if not self.is_dense:
            return lambda x: dot(weights, self._evaluate_monomials(to_indicators(self.support, x)))
        half = self.build_matrix(weights) / 2

        def project(x: Array) -> Array:
            indicators = to_indicators(self.support, x)
            return jnp.sum(dot(indicators, half) * indicators, axis=1)

        return project

    def compute_fields(self, indicators: Array, coefficients: Array) -> Array:
        """Return the gradient of `coefficients · (log h, phi)` in each row of `indicators`."""
        weights = self.compute_weights(coefficients)
        if self.is_dense:
            return dot(indicators, self.build_matrix(weights)[:, :-1])
        compute_total = lambda indicators: jnp.sum(dot(weights, self._evaluate_monomials(indicators)))
        return jax.grad(compute_total)(indicators)[:, :-1]

    def sum_monomials(self, x: Array) -> Array:
        """Return the sum of each monomial over a few points. These integers are exact in float32."""
        indicators = to_indicators(self.support, x.astype(jnp.float32))
        if self.is_dense:
            return (indicators.T @ indicators)[*self.monomials.T]
        return jnp.sum(self._evaluate_monomials(indicators), axis=1)

    def _evaluate_monomials(self, indicators: Array) -> Array:
        return math.prod(indicators.T[index] for index in self.monomials.T)  # type: ignore[return-value]
