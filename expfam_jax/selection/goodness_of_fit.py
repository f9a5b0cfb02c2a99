"""A goodness-of-fit test, calibrated by the parametric bootstrap."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.data.arrays import read_size
from expfam_jax.data.formatting import DataFrameMixin, Table, to_long_format
from expfam_jax.data.keys import read_key
from expfam_jax.data.types import DataLike
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import get_batch_shapes
from expfam_jax.family import Curved, Distribution, Family
from expfam_jax.fitting import FitResult, fit
from expfam_jax.fitting.host_observations import HostObservations
from expfam_jax.selection.resampling import split_into_batches, warn_of_failed_replicates

# A vector has no cdf, so several scalar projections of it are ranked among those of draws from the model.
_PROJECTION_COUNT, _DRAWS_PER_OBSERVATION = 12, 3


@dataclasses.dataclass(frozen=True, repr=False)
class GoodnessOfFit(DataFrameMixin):
    """The result of `goodness_of_fit`. A small `pvalue` is evidence against the family.

    Examples:
        >>> skewed = jax.random.exponential(jax.random.key(0), (100,))
        >>> result = ef.goodness_of_fit(ef.named.Normal(), skewed, jax.random.key(1), 99)
        >>> print(result.simulated.shape, result.statistic > result.simulated.max())
        (99,) True
    """

    statistic: Array
    """The test statistic of the original data, with the shape of the batch."""
    pvalue: Array
    """The p-value, with the shape of the batch."""
    simulated: Array
    """The test statistic of each replicate, of shape `(replicates, *batch)`. It is NaN if the fit failed."""
    fit: FitResult
    """The fit to the original data."""

    def _build_table(self) -> Table:
        title = f"Goodness of fit of {self.fit.family!r}, from {len(self.simulated):,} replicates"
        return Table(title, notes=[f"statistic = {self.statistic}", f"p-value = {self.pvalue}"])

    def _build_columns(self) -> dict[str, Any]:
        return to_long_format({}, {}, {"statistic": self.statistic, "pvalue": self.pvalue})


def goodness_of_fit(
    family: Family | Curved,
    x: DataLike,
    key: Array,
    replicates: int = 999,
    *,
    statistic: Callable[[Array, Distribution], Array] | None = None,
    **options: Any,
) -> GoodnessOfFit:
    """Test whether `x` could have come from `family`, by refitting data that are simulated from its fit.

    The p-value is `(1 + k) / (1 + m)`, where k of the m successful replicates have a statistic at least as
    large as that of `x`.

    The default statistic is Anderson and Darling's. Ties on a discrete support are broken at random. For
    vectors, it is averaged over several projections, and draws from the model replace the cdf.

    Args:
        family: the model.
        x: observations of shape `(*batch, n, *event)`.
        key: a JAX random key.
        replicates: the number of data sets to simulate.
        statistic: a function of one data set, of shape `(n, *event)`, and of its fitted distribution. It
            returns one number, which is large if they disagree.
        options: keyword arguments for `fit`, other than `weights`.

    Returns:
        The statistic, its p-value and its simulated values.

    Raises:
        FitError: if the fit of a single original data set fails. Failed replicates give a `FitWarning`.
        TypeError: if `weights` is given, `x` is a `Summary`, or the call is traced, as by `jit`.

    Examples:
        >>> skewed = jax.random.exponential(jax.random.key(0), (100,))
        >>> print(ef.goodness_of_fit(ef.named.Normal(), skewed, jax.random.key(1), 99).pvalue)
        0.01
    """
    if "weights" in options:
        raise TypeError("goodness_of_fit takes no weights. Repeat the rows of x instead, as np.repeat does.")
    sample = HostObservations.from_arguments("goodness_of_fit", family, x, None)
    projection_key, observed_key, replicate_key = jax.random.split(read_key(key), 3)
    original, throw = fit(family, x, **options), options.pop("throw", True)
    distribution, row_axis = original.distribution, len(sample.batch_shape)

    def compute_statistic(x: Any, distributions: Distribution, key: Array) -> Array:
        """Return the statistic of each data set, for observations along the first axis of `x`."""
        if statistic is None:
            return _compute_anderson_darling(_transform_to_uniform(distributions, x, key, projection_key))
        return _map_statistic(statistic, jnp.asarray(x), distributions)

    points = sample.support.decode(np.moveaxis(sample.x, row_axis, 0))
    observed, batches = compute_statistic(points, distribution, observed_key), []
    size_factor = _PROJECTION_COUNT * _DRAWS_PER_OBSERVATION if sample.support.event_shape else 1
    for indices in split_into_batches(read_size(replicates, "replicates", 1), sample.x.size * size_factor):
        draw_key, statistic_key = jax.random.split(jax.random.fold_in(replicate_key, indices[0]))
        draws = distribution.sample(draw_key, (sample.weights.shape[-1], len(indices)))
        refitted = fit(family, jnp.moveaxis(draws, 0, row_axis + 1), throw=False, **options)
        # The log likelihood of a failed fit is NaN, and makes the statistic NaN.
        batches.append(compute_statistic(draws, refitted.distribution, statistic_key) + 0 * refitted.loglik)
    simulated = jnp.concatenate(batches)
    if throw:
        warn_of_failed_replicates(np.isnan(np.asarray(simulated)))
    pvalue = (1 + jnp.sum(simulated >= observed, axis=0)) / (1 + jnp.sum(~jnp.isnan(simulated), axis=0))
    pvalue = jnp.where(jnp.isnan(observed + 0 * original.loglik), jnp.nan, pvalue)
    return GoodnessOfFit(observed, pvalue, simulated, original)


def _map_statistic(statistic: Callable[..., Array], x: Array, distributions: Distribution) -> Array:
    """Apply the user's `statistic` to each batch element, for `x` of shape `(n, *batch, *event)`."""
    batch_shape = distributions.batch_shape
    distributions = distributions._broadcast_to(batch_shape)
    in_axes = jax.tree.unflatten(
        jax.tree.structure(distributions), [0 if shape else None for shape in get_batch_shapes(distributions)]
    )
    for _ in batch_shape:
        statistic = jax.vmap(statistic, (1, in_axes))
    return jnp.reshape(statistic(x, distributions), batch_shape)


def _transform_to_uniform(distributions: Distribution, x: Any, key: Array, projection_key: Array) -> Array:
    """Return values that are uniform on [0, 1] under the model, of shape `(n, *batch, projection_count)`."""
    support, keys = distributions.family.support, jax.random.split(key)
    if support.event_shape:
        draws = distributions.sample(keys[0], _DRAWS_PER_OBSERVATION * len(x))
        flatten_events = lambda x: support.encode(x).reshape(len(x), *distributions.batch_shape, -1)
        return _rank_projections(
            flatten_events(jnp.asarray(x)), flatten_events(draws), keys[1], projection_key
        )
    x = support.canonicalize(jnp.asarray(x))
    uniforms = distributions.cdf(x)
    if support.discrete:
        uniforms -= jax.random.uniform(keys[0], x.shape, get_precision().dtype) * distributions.prob(x)
    return uniforms[..., None]


@cached_jit
def _rank_projections(x: Array, draws: Array, key: Array, projection_key: Array) -> Array:
    """Return the fractional ranks among `draws` of the projections and the norm of the standardized `x`."""
    mean, std = jnp.mean(draws, axis=0), jnp.std(draws, axis=0)
    points = (jnp.concatenate([x, draws]) - mean) / jnp.where(std > 0, std, 1)
    directions = jax.random.normal(projection_key, (x.shape[-1], _PROJECTION_COUNT - 1), x.dtype)
    axes = jnp.eye(x.shape[-1], _PROJECTION_COUNT // 2, dtype=x.dtype)
    directions = directions.at[:, : min(axes.shape)].set(axes[:, : min(axes.shape)])
    values = jnp.concatenate([dot(points, directions), jnp.linalg.norm(points, axis=-1, keepdims=True)], -1)
    values += get_precision().eps ** 0.5 * jax.random.normal(key, values.shape, x.dtype)  # Noise breaks ties.
    ranks = jnp.vectorize(jnp.searchsorted, signature="(m),(n)->(n)")(
        jnp.sort(jnp.moveaxis(values[len(x) :], 0, -1)), jnp.moveaxis(values[: len(x)], 0, -1)
    )
    return (jnp.moveaxis(ranks, -1, 0) + 0.5) / (len(draws) + 1)


@cached_jit
def _compute_anderson_darling(uniforms: Array) -> Array:
    """Return the Anderson-Darling statistic along the first axis, averaged over the last axis."""
    n, precision = len(uniforms), get_precision()
    uniforms = jnp.clip(jnp.sort(jnp.moveaxis(uniforms, 0, -1)), precision.tiny, 1 - precision.eps)
    terms = (2 * jnp.arange(n) + 1) * (jnp.log(uniforms) + jnp.log1p(-uniforms[..., ::-1]))
    return jnp.mean(-n - jnp.mean(terms, axis=-1), axis=-1)
