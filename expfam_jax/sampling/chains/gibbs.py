"""Gibbs updates of the discrete sites: in sequence for any phi, or by color for pairwise statistics.

A chromatic update reads only the neighbors of a site, and updates together the sites that share no monomial.
The rounding error of its float32 is negligible beside the Monte Carlo error. Each site has one indicator
variable if it is binary, and otherwise one for each value.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.features.monomials import MonomialStatistics, count_site_indicators
from expfam_jax.sampling.chains.densities import TargetDensity, temper_log_density
from expfam_jax.sampling.chains.encoding import ChainState

# A dense matrix product is faster than gathers once the degree times this exceeds the number of variables.
_GATHER_COST_RATIO = 8
_MAX_UNROLLED_DEGREE = 9


def update_sites(target: TargetDensity, state: ChainState, beta: Array, key: Array) -> ChainState:
    """Draw each site in sequence from its conditional distribution given the others."""
    value_counts, chain_indices = (
        jnp.asarray(target.encoding.value_counts),
        np.arange(state.site_states.shape[1]),
    )
    offsets = np.arange(target.encoding.value_counts.max(), dtype=np.int32)[:, None]
    uniforms = jax.random.uniform(key, state.site_states.shape, target.eta.dtype)

    def update_site(site: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        site_states, current_log_density = carry
        candidates = (site_states[site] + offsets) % value_counts[site]
        evaluate_row = lambda row: target.compute_log_density(
            state._replace(site_states=site_states.at[site].set(row))
        )
        log_densities = jnp.vstack([current_log_density, lax.map(evaluate_row, candidates[1:])])
        # If every value has zero density, one is drawn uniformly, so the chain can reach a feasible state.
        logits = jnp.maximum(temper_log_density(beta, log_densities), jnp.finfo(log_densities.dtype).min)
        indices = _select_category(jnp.where(offsets < value_counts[site], logits, -jnp.inf), uniforms[site])
        return site_states.at[site].set(candidates[indices, chain_indices]), log_densities[
            indices, chain_indices
        ]

    initial = state.site_states, target.compute_log_density(state)
    return state._replace(site_states=lax.fori_loop(0, len(value_counts), update_site, initial)[0])


def _select_category(logits: Array, uniforms: Array) -> Array:
    """Invert the distribution function of `logits`, along their first axis, at `uniforms`."""
    totals = jnp.cumsum(jnp.exp(logits - jnp.max(logits, axis=0)), axis=0)
    return jnp.sum(totals[:-1] <= uniforms * totals[-1], axis=0, dtype=jnp.int32)


class InteractionGraph(NamedTuple):
    """The sites in independent sets of equal size. The variables follow that order, then the constant."""

    sites: Array
    """The sites of each set as one row, padded with an index past the end."""
    site_indices: Array
    """The index of each site in the flattened `sites`."""
    neighbors: Array
    """For each variable, the variables with which it shares a monomial."""
    monomials: Array
    """The indices of those monomials, padded with an index past the end."""

    @classmethod
    def from_terms(cls, terms: MonomialStatistics) -> "InteractionGraph":
        """Color the graph of the pairwise monomials `terms`."""
        width, site_count, pairs = (
            count_site_indicators(terms.support),
            terms.support.site_count,
            np.asarray(terms.monomials),
        )
        sources, targets = np.concatenate([pairs, pairs[:, ::-1]]).T
        edges = np.flatnonzero(sources < terms.constant_index)
        edges = edges[np.argsort(sources[edges], kind="stable")]
        sources, targets = sources[edges], targets[edges]
        sites = _group_by_color(_color_greedily(site_count, sources // width, targets // width))
        site_indices = np.argsort(sites.reshape(-1), kind="stable")[:site_count]
        variable_indices = np.append(width * site_indices[:, None] + np.arange(width), width * sites.size)
        rows, columns = variable_indices[sources], np.arange(len(sources)) - np.searchsorted(sources, sources)
        neighbors = np.zeros((width * sites.size, columns.max(initial=0) + 1), np.int32)
        monomials = np.full_like(neighbors, len(pairs))
        neighbors[rows, columns], monomials[rows, columns] = variable_indices[targets], edges % len(pairs)
        return cls(*map(jnp.asarray, (sites, site_indices, neighbors, monomials)))


def _color_greedily(site_count: int, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return a color for each site that differs from its neighbors' colors. `sources` must be sorted."""
    colors, offsets = np.full(site_count + 1, -1), np.searchsorted(sources, np.arange(site_count + 1))
    for site, (start, stop) in enumerate(itertools.pairwise(offsets)):
        neighbor_colors = set(colors[targets[start:stop]].tolist())
        colors[site] = next(color for color in itertools.count() if color not in neighbor_colors)
    return colors[:-1]


def _group_by_color(colors: np.ndarray) -> np.ndarray:
    """Return rows of equal length, each of which holds sites of one color."""
    classes = [np.flatnonzero(colors == color) for color in range(colors.max() + 1)]
    length = math.ceil(len(colors) / len(classes))
    padded = [np.pad(sites, (0, -len(sites) % length), constant_values=len(colors)) for sites in classes]
    return np.concatenate(padded).reshape(-1, length)


def build_pairwise_sweep(
    terms: MonomialStatistics, graph: InteractionGraph, eta: Array
) -> Callable[[Array, Array, Array], Array]:
    """Return the function `(site_states, beta, key) -> site_states` that runs one sweep."""
    values, width, (set_count, set_size) = (
        terms.support.values,
        count_site_indicators(terms.support),
        graph.sites.shape,
    )
    couplings = jnp.append(terms.compute_weights(jnp.append(1, eta)), 0)[graph.monomials].astype(np.float32)
    (variable_count, degree), row_count = couplings.shape, set_size * width
    is_dense = _GATHER_COST_RATIO * degree > variable_count
    if is_dense:
        matrix = jnp.zeros((variable_count, variable_count + 1), np.float32)
        couplings = matrix.at[np.arange(variable_count)[:, None], graph.neighbors].add(couplings)

    def compute_fields(variables: Array, start: Array) -> Array:
        block, neighbors = (
            lax.dynamic_slice_in_dim(array, start, row_count) for array in (couplings, graph.neighbors)
        )
        if is_dense:
            return jnp.matmul(block, variables, precision="highest")
        add_neighbor = lambda column, total: total + block[:, column, None] * variables[neighbors[:, column]]
        zeros = jnp.zeros((row_count, variables.shape[1]), np.float32)
        return lax.fori_loop(0, degree, add_neighbor, zeros, unroll=min(degree, _MAX_UNROLLED_DEGREE))

    def convert_to_variables(site_states: Array) -> Array:
        if width == 1:
            return (values.start + values.step * site_states).astype(np.float32)
        return jax.nn.one_hot(site_states, width, dtype=np.float32, axis=1).reshape(-1, site_states.shape[1])

    def run_sweep(site_states: Array, beta: Array, key: Array) -> Array:
        uniforms = jax.random.uniform(key, (set_count, set_size, site_states.shape[1]), np.float32)
        beta = beta.astype(np.float32)

        def update_set(index: Array, variables: Array) -> Array:
            logits = beta * compute_fields(variables, index * row_count)
            if width == 1:
                draws = uniforms[index] * (1 + jnp.exp(-values.step * logits)) < 1
            else:
                draws = _select_category(logits.reshape(set_size, width, -1).swapaxes(0, 1), uniforms[index])
            return lax.dynamic_update_slice_in_dim(
                variables, convert_to_variables(draws), index * row_count, 0
            )

        variables = convert_to_variables(site_states[graph.sites.reshape(-1)])
        variables = lax.fori_loop(
            0, set_count, update_set, jnp.pad(variables, ((0, 1), (0, 0)), constant_values=1)
        )
        variables = variables[:-1].reshape(set_count * set_size, width, -1)[graph.site_indices]
        return (variables[:, 0] == values[1] if width == 1 else jnp.argmax(variables, axis=1)).astype(
            jnp.int32
        )

    return run_sweep
