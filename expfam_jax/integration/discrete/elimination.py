"""Exact sums for pairwise statistics on a graph of small treewidth, by variable elimination.

One scan runs over the rows of a `Schedule`, so the program does not grow with the number of sites. Every
table is padded to the width of the order, and holds logarithms.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.pytree import Pytree, static
from expfam_jax.execution.vectorize import form_symmetric_matrix
from expfam_jax.features.monomials import MonomialStatistics, count_site_indicators
from expfam_jax.integration.discrete.magnitudes import (
    compute_weight_magnitudes,
    differentiate_in_eps,
    perturb_messages,
)
from expfam_jax.integration.discrete.ordering import Schedule, build_schedule
from expfam_jax.integration.rule import Cumulants


def list_edges(terms: MonomialStatistics, forbidden_pairs: np.ndarray) -> np.ndarray:
    """Return the distinct pairs of sites that share a monomial or one of the `forbidden_pairs`."""
    support = terms.support
    pairs = np.vstack([terms.monomials, forbidden_pairs]) // count_site_indicators(support)
    first, second = np.sort(pairs[pairs.max(axis=1) < support.site_count], axis=1).astype(np.int64).T
    return np.column_stack(np.divmod(np.unique(first * support.site_count + second), support.site_count))


class Elimination(Pytree):
    """The exact sum for pairwise monomials, in time that is linear in the number of sites."""

    terms: MonomialStatistics
    schedule: Schedule
    monomial_indices: Any
    """The flat index of each monomial's weight, among the coefficients of pairs, of sites and of 1."""
    forbidden_indices: Any
    """The flat indices, among the coefficients of pairs, of the pairs of states at which h is 0."""
    stack_size: int = static()

    @classmethod
    def from_order(
        cls, terms: MonomialStatistics, forbidden_pairs: np.ndarray, order: np.ndarray
    ) -> "Elimination":
        """Plan the sum in this `order`. h is 0 where both indicators of a forbidden pair are highest."""
        site_count, indicator_count = terms.support.site_count, count_site_indicators(terms.support)
        schedule = build_schedule(list_edges(terms, forbidden_pairs), order, len(terms.support.values))
        steps, width = np.append(np.argsort(schedule.sites), site_count), schedule.separators.shape[1]
        pair_shape = site_count, width, indicator_count, indicator_count

        def find_indices(pairs: np.ndarray) -> np.ndarray:
            pairs = np.take_along_axis(pairs, np.argsort(steps[pairs // indicator_count], axis=1), axis=1)
            (site, neighbor), (state, neighbor_state) = np.divmod(pairs.T, indicator_count)
            indices = math.prod(pair_shape) + steps[site] * indicator_count + state
            is_pair = neighbor < site_count
            step = steps[site[is_pair]]
            axis = np.nonzero(schedule.separators[step] == neighbor[is_pair, None])[1]
            coordinates = step, axis, state[is_pair], neighbor_state[is_pair]
            indices[is_pair] = np.ravel_multi_index(coordinates, pair_shape) if width else 0
            return indices.astype(np.int32)

        indices = find_indices(np.asarray(terms.monomials)), find_indices(forbidden_pairs)
        return cls(terms, schedule, *indices, int(schedule.stack_indices.max()) + 1)

    @property
    def table_size(self) -> int:
        """The number of states of a clique."""
        return len(self.terms.support.values) ** (self.schedule.separators.shape[1] + 1)

    def log_partition(self, eta: Array) -> Array:
        """Return log Z in a form that supports every derivative."""
        return self._sum_weights(self._compute_weights(eta))

    def compute_cumulants(self, eta: Array) -> Cumulants:
        """Return the cumulants, by differentiating the elimination."""
        (value, mean), apply_jvp = jax.linearize(jax.value_and_grad(self.log_partition), eta)
        working_set_size = len(eta) + self.terms.support.site_count * self.table_size
        return Cumulants(
            value, mean, form_symmetric_matrix(lambda vector: apply_jvp(vector)[1], eta, working_set_size)
        )

    def compute_marginals(self, eta: Array) -> Array:
        """Return the probability of each value at each site."""
        site_tables, pair_tables = self._build_potentials(self._compute_weights(eta))
        marginals = jax.grad(lambda tables: self._eliminate_sites(tables, pair_tables)[0])(site_tables)
        return jnp.zeros_like(marginals).at[self.schedule.sites].set(marginals)

    def compute_mean_projection(self, eta: Array, coefficients: Array) -> Array:
        """Return the mean of `coefficients · (log h, phi)`, whose gradient needs no Fisher matrix."""
        direction = self.terms.compute_weights(coefficients)
        return jax.jvp(self._sum_weights, (self._compute_weights(eta),), (direction,))[1]

    def compute_term_magnitude(self, eta: Array) -> Array:
        """Return the mean of the total magnitude of the weighted monomials and of the messages."""
        weights, magnitudes = self._compute_weights(eta), compute_weight_magnitudes(self.terms, eta)
        has_spins = self.terms.support.values[0] < 0

        def perturb_sum(eps: Array) -> Array:
            # A product of spins has magnitude 1, and any other monomial is its own magnitude.
            potentials = self._build_potentials(weights if has_spins else weights + eps * magnitudes)
            return self._eliminate_sites(*potentials, eps)[0]

        return differentiate_in_eps(perturb_sum) + (jnp.sum(magnitudes) if has_spins else 0)

    def estimate_variances(self, eta: Array) -> Array:
        """Return the variances that the statistics would have if their monomials were uncorrelated."""
        terms, means = self.terms, jax.grad(self._sum_weights)(self._compute_weights(eta))
        variances = jnp.maximum((1 if terms.support.values[0] < 0 else means) - means**2, 0)
        squared_terms = terms if terms.factors is None else terms._replace(factors=terms.factors**2)
        return squared_terms.compute_statistics(variances, len(eta))

    def draw(self, eta: Array, key: Array, count: int) -> Array:
        """Draw `count` independent points, each site conditional on its separator, in reverse order."""
        support, schedule = self.terms.support, self.schedule
        strides = len(support.values) ** np.arange(schedule.separators.shape[1], dtype=np.int32)[::-1]

        def draw_site(states: Array, step: tuple[Any, ...]) -> tuple[Array, None]:
            key, site, separator, table = step
            columns = jnp.sum(strides[:, None] * states[separator], axis=0)
            totals = jnp.cumsum(jax.nn.softmax(table, axis=0), axis=0)[:, columns]
            thresholds = jax.random.uniform(key, (count,), eta.dtype) * totals[-1]
            return states.at[site].set(jnp.sum(totals[:-1] <= thresholds, axis=0, dtype=jnp.int32)), None

        _, tables = self._eliminate_sites(*self._build_potentials(self._compute_weights(eta)))
        steps = jax.random.split(key, support.site_count), schedule.sites, schedule.separators, tables
        states = jnp.zeros((support.site_count + 1, count), jnp.int32)
        return support._to_points(lax.scan(draw_site, states, steps, reverse=True)[0][:-1].T)

    def _compute_weights(self, eta: Array) -> Array:
        return self.terms.compute_weights(jnp.append(1, eta))

    def _sum_weights(self, weights: Array) -> Array:
        """Return log Z, given the weight of each monomial."""
        return self._eliminate_sites(*self._build_potentials(weights))[0]

    def _build_potentials(self, weights: Array) -> tuple[Array, Array]:
        """Return the log potentials of each step: `[step, state]` and `[step, axis, state, axis_state]`."""
        support, indicator_count = self.terms.support, count_site_indicators(self.terms.support)
        pair_shape = *self.schedule.separators.shape, indicator_count, indicator_count
        pair_count = math.prod(pair_shape)
        coefficients = jnp.zeros(pair_count + self.terms.constant_index + 1, weights.dtype)
        pairs, sites, constant = jnp.split(
            coefficients.at[self.monomial_indices].add(weights), [pair_count, len(coefficients) - 1]
        )
        log_mask = jnp.zeros_like(pairs).at[self.forbidden_indices].set(-jnp.inf).reshape(pair_shape)
        sites, pairs = sites.reshape(-1, indicator_count), pairs.reshape(pair_shape)
        if indicator_count == 1:
            values = jnp.array(support.values, weights.dtype)
            sites, pairs = sites * values, pairs * jnp.outer(values, values)
            log_mask = jnp.pad(log_mask, [(0, 0), (0, 0), (1, 0), (1, 0)])
        return sites + constant / support.site_count, pairs + log_mask

    def _eliminate_sites(
        self, site_tables: Array, pair_tables: Array, eps: Array | None = None
    ) -> tuple[Array, Array]:
        """Return log Z, and the table of each step with axes for its site and for its whole separator."""
        state_count = site_tables.shape[1]

        def eliminate_site(stack: Array, step: tuple[Any, ...]) -> tuple[Array, Any]:
            site_table, pair_table, parent_strides, (index, parent_index) = step
            incoming = perturb_messages(stack[index], eps)
            table = incoming.reshape(state_count, -1) + _add_outer(site_table, pair_table)
            message = _sum_over_site(table)
            maximum = lax.stop_gradient(jnp.max(message))
            offsets = parent_strides[:, None, None] * jnp.arange(state_count, dtype=jnp.int32)
            expanded = (message - maximum)[_add_outer(jnp.zeros(1, jnp.int32), offsets)[0]]
            rows = jnp.arange(self.stack_size)[:, None]
            stack = jnp.where(rows == index, 0, stack) + jnp.where(rows == parent_index, expanded, 0)
            return stack, (maximum, table)

        steps = site_tables, pair_tables, self.schedule.parent_strides, self.schedule.stack_indices
        stack = jnp.zeros((self.stack_size, self.table_size), site_tables.dtype)
        stack, outputs = lax.scan(eliminate_site, stack, steps)
        maxima, tables = outputs
        return jnp.sum(maxima) + stack[0, 0], tables


def _add_outer(vector: Array, matrices: Array) -> Array:
    """Return `vector[i] + matrices[0, i, a] + matrices[1, i, b] + ...`, with the axes a, b, ... flattened."""
    total = vector[:, None]
    for matrix in matrices[::-1]:
        total = (matrix[:, :, None] + total[:, None]).reshape(len(vector), -1)
    return total


def _sum_over_site(table: Array) -> Array:
    """Return `logsumexp` over the first axis, with zero derivatives in a column that is all -inf."""
    maximum = lax.stop_gradient(jnp.max(table, axis=0))
    is_empty = maximum == -jnp.inf
    total = jnp.sum(jnp.exp(table - jnp.where(is_empty, 0, maximum)), axis=0)
    return maximum + jnp.log(jnp.where(is_empty, 1, total))
