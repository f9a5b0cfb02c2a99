"""Conversion of a user's arguments to the data that a fit takes: observations, a summary or moments."""

import functools
import math
from typing import Any

import jax
import numpy as np

from expfam_jax.core.pytree import is_traced
from expfam_jax.core.settings import is_cpu_backend
from expfam_jax.data import frames, streams
from expfam_jax.data.alignment import order_by_statistic, require_same_index
from expfam_jax.data.arrays import read_exact_numbers, read_floats
from expfam_jax.data.buffers import copy_if_borrowed
from expfam_jax.data.observations import read_row_values
from expfam_jax.execution.batching import is_transformed
from expfam_jax.execution.devices import get_memory_budget
from expfam_jax.execution.rows import Shards
from expfam_jax.family import Family
from expfam_jax.fitting.blocks import summarize_blocks, summarize_chunks
from expfam_jax.fitting.groups import summarize_groups
from expfam_jax.fitting.priors import Conjugate
from expfam_jax.fitting.summaries.base import Summary
from expfam_jax.fitting.summaries.data import Moments, Observations
from expfam_jax.fitting.summaries.padding import pad_observations

# A data set with more rows than this is read in blocks, which is faster and needs no new program.
_MAX_UNBLOCKED_ROWS = 2**19


def read_and_reduce_data(
    family: Family, x: Any, weights: Any, groups: Any = None, *, keep_rows: bool = False
) -> Observations | Summary:
    """Apply `read_data` and then `reduce_data`."""
    return reduce_data(family, read_data(family, x, weights, groups), keep_rows=keep_rows)


def read_data(family: Family, x: Any, weights: Any, groups: Any) -> Observations | Summary:
    """Return validated observations; or a summary, for `groups` and for a long stream."""
    require_compatible_data(family, x, weights)
    support = family.support
    if groups is not None:
        return summarize_groups(family, x, weights, groups)
    if isinstance(x, Summary):
        return x
    if streams.is_stream(x):
        family._require_exponential()
        if is_transformed(family):
            raise TypeError("x is read in chunks from Python, so summarize it outside jit, vmap and grad.")
        read_chunk = functools.partial(Observations.from_arguments, support)
        return summarize_chunks(family, streams.iterate_chunks({"x": x, "weights": weights}, read_chunk))
    return Observations.from_arguments(support, x, weights)


def reduce_data(family: Family, data: Observations | Summary, *, keep_rows: bool) -> Observations | Summary:
    """Summarize long or sharded observations unless `keep_rows` is true, and pad any others."""
    if isinstance(data, Summary):
        return data
    if family._is_exponential and not keep_rows:
        if shards := Shards.infer(data, guess=False):
            return shards.run(summarize_blocks, jax.tree.map(copy_if_borrowed, data), (family,))
        if _is_long(data) and not is_transformed(family):
            return summarize_chunks(family, [data], data.length)
    return pad_observations(data)


def read_moments(family: Family, moments: Any, n: Any) -> Moments:
    """Validate target `moments` against `family`. An `n` of None becomes NaN."""
    require_family(family)
    if frames.is_data_frame(moments):
        require_same_index(moments=moments, n=n)
    moments = read_exact_numbers(order_by_statistic(moments, family.names, "moments"), "moments")
    moments = family._as_vectors(copy_if_borrowed(moments), "moments")
    count = n if isinstance(n, jax.Array) else read_row_values(np.nan if n is None else n, "n", read_floats)
    return Moments.from_targets(family._integrand, moments, count)


def require_same_groups(data: object, prior: Any) -> None:
    """Raise `ValueError` if `data` and a conjugate `prior` were summarized with different groups."""
    if not (isinstance(data, Summary) and isinstance(prior, Conjugate) and prior._summary is not None):
        return
    labels, prior_labels = data._labels, prior._summary._labels
    if labels is not None and prior_labels is not None and labels != prior_labels:
        raise ValueError(f"The data have the groups {labels}, but the prior has the groups {prior_labels}.")


def require_family(family: Any) -> None:
    """Raise `TypeError` unless `family` is a `Family`, and `ValueError` if it is a batch of them."""
    if isinstance(family, type):
        raise TypeError(f"family must be an ef.Family, but is the class {family.__name__}. Call it.")
    if not isinstance(family, Family):
        raise TypeError(f"family must be an ef.Family, but is of type {type(family).__name__}.")
    if family._batch_shape:
        raise ValueError(
            f"family is a batch of shape {family._batch_shape}. Fit its batch elements under jax.vmap."
        )


def require_compatible_data(family: Family, x: Any, weights: Any) -> None:
    """Apply `require_family`, and raise `ValueError` if `x` is a summary that does not suit the call."""
    require_family(family)
    if not isinstance(x, Summary):
        return
    if weights is not None:
        raise ValueError("x is a Summary, which already holds its weights. Pass weights to ef.summarize.")
    if len(x.names) != family.size:
        raise ValueError(f"The summary has {len(x.names)} statistics, but the family has {family.size}.")
    if not x._is_compatible(family):
        raise ValueError(f"The summary was not made for {family!r}. Call ef.summarize with that family.")
    family._require_exponential()


def _is_long(observations: Observations) -> bool:
    """Return True if `observations` are on the host, and too many rows or bytes for one compiled call."""
    x, axis = observations.x, observations.row_axes["x"]
    if (
        x.size <= _MAX_UNBLOCKED_ROWS
        or is_traced(observations)
        or not (is_cpu_backend() or isinstance(x, np.ndarray))
    ):
        return False
    return (
        x.shape[axis] > _MAX_UNBLOCKED_ROWS
        or math.prod(x.shape[axis:]) * x.dtype.itemsize > get_memory_budget()
    )
