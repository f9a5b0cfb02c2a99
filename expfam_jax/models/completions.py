"""The enumeration of every way to fill in the missing entries of discrete observations."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.status import Reason
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Family
from expfam_jax.fitting.host_observations import HostObservations
from expfam_jax.inference.messages import MESSAGES
from expfam_jax.integration.rule import Rule
from expfam_jax.supports import Sites

# The maximum number of entries in the points and the statistics of all completions: 512 MiB in float64.
_MAX_ENTRY_COUNT = 2**26


class Completions(NamedTuple):
    """The points of the support that agree with the observed entries of each distinct row."""

    rule: Rule
    """The statistics and the log base measure of all the completions."""
    row_indices: Any
    """For each completion, the index of its distinct row. These are sorted."""
    row_weights: Any
    """The fraction of the total weight that each distinct row has."""


def enumerate_completions(family: Family, sample: HostObservations) -> Completions:
    """Complete the NaN entries of `sample`, which is one data set.

    Raises:
        ValueError: if a weight is invalid, a row has no completion, or the completions are too many.
    """
    support, weights = family.support, sample.weights
    _require_valid_weights(weights)
    weighted_rows, x = np.flatnonzero(weights), sample.x.reshape(len(weights), -1)
    _, first_indices, distinct_indices = np.unique(
        np.nan_to_num(x[weighted_rows], nan=np.inf), axis=0, return_index=True, return_inverse=True
    )
    distinct_rows = weighted_rows[first_indices]
    points, row_indices = _fill_missing_entries(
        x[distinct_rows], _list_values(support, x.shape[1]), family.size
    )
    rule, is_possible = _build_rule(family, points.reshape(-1, *support.event_shape))
    if len(impossible := distinct_rows[np.bincount(row_indices, is_possible) == 0]):
        raise ValueError(MESSAGES[Reason.OUTSIDE_SUPPORT].format(row=impossible.min(), support=support))
    row_weights = np.bincount(distinct_indices.reshape(-1), weights[weighted_rows]) / weights.sum()
    return Completions(rule, row_indices, row_weights.astype(weights.dtype))


def _require_valid_weights(weights: np.ndarray) -> None:
    if len(invalid_rows := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise ValueError(MESSAGES[Reason.INVALID_WEIGHT].format(row=invalid_rows[0]))
    if not weights.any():
        raise ValueError(MESSAGES[Reason.ZERO_TOTAL_WEIGHT].format(row=0))


def _list_values(support: Any, entry_count: int) -> list[np.ndarray]:
    """Return the values that each entry of a point can take."""
    if isinstance(support, Sites):
        return [np.array(support.values)] * entry_count
    return [np.unique(column) for column in np.asarray(support.all_points()).reshape(support.count, -1).T]


def _fill_missing_entries(
    points: np.ndarray, values: list[np.ndarray], statistic_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each combination of `values` for the NaN entries of `points`, and the index of its point."""
    value_counts = np.array(list(map(len, values)), float)
    completion_count = np.sum(np.prod(np.where(np.isnan(points), value_counts, 1), axis=1))
    if completion_count * (width := statistic_count + len(values)) > _MAX_ENTRY_COUNT:
        raise ValueError(
            f"The distinct rows of x have {completion_count:.3g} completions of {width} numbers each, but "
            f"the limit is {_MAX_ENTRY_COUNT:,} numbers. Use fewer hidden or missing entries."
        )
    row_indices = np.arange(len(points))
    for column, column_values in enumerate(values):
        repeated = np.repeat(
            np.arange(len(points)), np.where(np.isnan(points[:, column]), len(column_values), 1)
        )
        points, row_indices = points[repeated], row_indices[repeated]
        is_missing = np.isnan(points[:, column])
        points[is_missing, column] = np.resize(column_values, np.count_nonzero(is_missing))
    return points, row_indices


@cached_jit
def _build_rule(family: Family, points: Array) -> tuple[Rule, Array]:
    """Return the rule that sums over `points`, and a mask of the points that have a positive base measure."""
    log_weights = jnp.where(family.support.contains(points), 0, -jnp.inf)
    rule = Rule.from_values(family._integrand.evaluate(points), log_weights)
    return rule, rule.log_weights > -jnp.inf
