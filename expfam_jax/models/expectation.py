"""The E-step, which is two matrix products once phi is cached."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.pytree import static
from expfam_jax.execution.devices import get_block_size
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.rows import Rows, WeightedRows, get_tile_length, join_tiles
from expfam_jax.execution.vectorize import map_elements
from expfam_jax.fitting.summaries.data import Observations
from expfam_jax.fitting.summaries.means import clean_observations
from expfam_jax.integration.integrand import Integrand

# The number of responsibilities of one start in one tile of rows.
_TILE_SIZE, _MIN_TILE_LENGTH = 2**13, 256
# If the statistics have more entries than this, each E-step recomputes them.
_MAX_CACHED_ENTRY_COUNT = 2**26

MAX_PADDED_SIZE = 2**9
"""With at most this many sums, an M-step takes negligible time, and the E-step skips all starts after the
first if they are NaN. A single run can then be padded to reuse the compiled loop of the starts."""


class StatisticsCache(Rows):
    """Data sets along the first axis of each array; or one data set, inside `_map_data_sets`."""

    integrand: Integrand
    x: Array
    weights: Array
    statistics: Any
    """For each tile, the matrix whose columns are (1, phi(x) - mean). None if they would be too large."""
    n: Array
    log_base: Array
    """The mean of log h."""
    mean: Array
    """The mean of phi."""
    std: Array
    """The standard deviation of phi, estimated from the first tile."""
    tile_length: int = static(kw_only=True)

    @property
    def row_axes(self) -> dict[str, int]:
        return {"x": self.n.ndim, "weights": self.weights.ndim - 1}

    def get_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return x and the weights on the host, with axes for the data sets and the rows."""
        return np.asarray(self.x), np.asarray(self.weights)

    def compute_statistics(self) -> Array:
        """Return the `statistics` of this tile, whether or not they are cached."""
        if self.statistics is None:
            return _center_statistics(self.integrand, self.x, self.mean)
        index = -(-self.to_global_index(0) // self.length)
        return lax.dynamic_index_in_dim(self.statistics, index, keepdims=False)

    def standardize_statistics(self, data_sets: slice) -> np.ndarray:
        """Return (phi - mean) / std on the host, with axes for `data_sets`, the statistics and the rows."""
        x, mean, std = (np.asarray(array)[data_sets] for array in (self.x, self.mean, self.std))
        if self.statistics is None:
            return np.asarray(_center_data_sets(self.integrand, x, mean))[:, 1:] / std[..., None]
        return join_tiles(np.asarray(self.statistics)[data_sets, :, 1:], self.length) / std[..., None]


@cached_jit(static_argnums=3)
def build_statistics_cache(
    integrand: Integrand, x: Array, weights: Array, component_count: int, mean: Array | None = None
) -> StatisticsCache:
    """Cache phi for the data sets along the first axis. A subsample passes the full data's `mean` of phi."""
    size = jax.eval_shape(integrand.statistics, x[0, 0]).size
    max_length = max(_MIN_TILE_LENGTH, get_block_size(_TILE_SIZE) // max(component_count, 8))
    length = get_tile_length(x.shape[1], max_length)
    should_cache = weights.size * size <= _MAX_CACHED_ENTRY_COUNT

    def cache_data_set(x: Array, weights: Array, mean: Array | None) -> tuple[Any, ...]:
        support = integrand.support
        x, weights = clean_observations(support, Observations.from_arrays(support, x, weights))
        n = jnp.sum(weights)
        means = integrand.sum_values(x, weights / n, size)
        mean = means[1:] if mean is None else mean
        center_tile = lambda tile: _center_statistics(integrand, tile.values, mean)
        statistics = WeightedRows(x).map_tiles(center_tile, length) if should_cache else None
        squares = _center_statistics(integrand, x[:length], mean)[1:] ** 2
        std = jnp.sqrt(dot(squares, weights[:length]) / jnp.sum(weights[:length]))
        return x, weights, statistics, n, means[0], mean, jnp.where(std > 0, std, 1)

    return StatisticsCache(integrand, *jax.vmap(cache_data_set)(x, weights, mean), tile_length=length)


@cached_jit
def compute_expected_sums(cache: StatisticsCache, coefficients: Array) -> tuple[Array, Array]:
    """Take an E-step, and return the next sums and the mean log likelihoods.

    `coefficients` has axes for the data sets, the starts, the components and the statistics. Its product
    with `cache.statistics` is log(weight * density / h).
    """
    is_batch, may_be_padded = len(coefficients) > 1, coefficients.size <= MAX_PADDED_SIZE

    def sum_data_set(cache: StatisticsCache, coefficients: Array) -> tuple[Array, Array]:
        start_count, is_finished = len(coefficients), jnp.all(jnp.isnan(coefficients[..., 0]), axis=1)
        sum_all = sum_active = lambda: _sum_starts(cache, coefficients)
        if may_be_padded and start_count > 1:
            sum_first = lambda: _pad_with_nan(_sum_starts(cache, coefficients[:1]), start_count)
            sum_active = lambda: lax.cond(jnp.all(is_finished[1:]), sum_first, sum_all)
        fill_with_nan = lambda: (jnp.nan * coefficients, jnp.nan * coefficients[:, 0, 0])
        return lax.cond(jnp.all(is_finished), fill_with_nan, sum_active) if is_batch else sum_active()

    sums, loglik = _map_data_sets(sum_data_set, cache, coefficients)
    return sums, loglik + cache.log_base[:, None]


@cached_jit
def sum_statistics(cache: StatisticsCache, responsibilities: Array) -> Array:
    """Return one start's sums, from `responsibilities` of shape (data sets, components, rows)."""

    def sum_data_set(cache: StatisticsCache, responsibilities: Array) -> Array:
        weighted = cache._replace(weights=responsibilities * cache.weights)
        sum_tile = lambda tile: dot(tile.weights, tile.compute_statistics().T)
        return weighted.reduce_blocks(sum_tile, tile_length=cache.tile_length) / cache.n

    return _map_data_sets(sum_data_set, cache, responsibilities)


@cached_jit
def evaluate_rows(cache: StatisticsCache, coefficients: Array) -> Array:
    """Return log h plus `coefficients` times the statistics, with shape (data sets, components, rows)."""

    def evaluate_data_set(cache: StatisticsCache, coefficients: Array) -> Array:
        def evaluate_tile(tile: StatisticsCache) -> Array:
            return dot(coefficients, tile.compute_statistics()) + tile.integrand.evaluate(tile.x)[0]

        return join_tiles(cache.map_tiles(evaluate_tile, cache.tile_length), cache.length)

    return _map_data_sets(evaluate_data_set, cache, coefficients)


def _sum_starts(cache: StatisticsCache, coefficients: Array) -> tuple[Array, Array]:
    """For one data set, return each start's next sums and its mean log likelihood without log h."""

    def sum_tile(tile: StatisticsCache) -> tuple[Array, Array]:
        statistics = tile.compute_statistics()
        log_joint = dot(coefficients.reshape(-1, len(statistics)), statistics).reshape(
            *coefficients.shape[:2], -1
        )
        maximum = jnp.max(log_joint, axis=1, keepdims=True)
        masses = jnp.exp(log_joint - maximum)
        totals = jnp.sum(masses, axis=1, keepdims=True)
        sums = dot((masses * (1 / totals) * tile.weights).reshape(-1, tile.length), statistics.T)
        return sums.reshape(coefficients.shape), dot((maximum + jnp.log(totals))[:, 0], tile.weights)

    sums, total = cache.reduce_blocks(sum_tile, tile_length=cache.tile_length)
    return sums / cache.n, total / cache.n


def _pad_with_nan(arrays: Any, length: int) -> Any:
    """Extend the first axis of each of `arrays` from 1 to `length`."""
    pad_array = lambda array: jnp.where(
        np.arange(length).reshape(-1, *[1] * (array.ndim - 1)) == 0, array, jnp.nan
    )
    return jax.tree.map(pad_array, arrays)


def _center_statistics(integrand: Integrand, x: Array, mean: Array) -> Array:
    offsets = jax.vmap(integrand.statistics, out_axes=1)(x) - mean[:, None]
    return jnp.pad(offsets, ((1, 0), (0, 0)), constant_values=1)


@cached_jit
def _center_data_sets(integrand: Integrand, x: Array, mean: Array) -> Array:
    return jax.vmap(_center_statistics, (None, 0, 0))(integrand, x, mean)


def _map_data_sets(
    function: Callable[[StatisticsCache, Array], Any], cache: StatisticsCache, inputs: Array
) -> Any:
    """Apply `function(cache, inputs)` to each data set."""
    apply_function = lambda element: function(element[0]._replace(integrand=cache.integrand), element[1])
    return map_elements(apply_function, (cache._replace(integrand=None), inputs))
