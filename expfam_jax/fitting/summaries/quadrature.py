"""The summary of data for a family that is fitted by numerical integration."""

import functools
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.autodiff import attach_jvp
from expfam_jax.core.linalg import find_argmax
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Pytree, is_traced, select_tree, static
from expfam_jax.core.status import Reason, select_reason
from expfam_jax.execution.batching import Stage, flatten_batch, restore_batch, run_stages, to_working_dtype
from expfam_jax.execution.partitioning import run_partitioned
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family import Family
from expfam_jax.fitting.summaries.base import FitData, Summary
from expfam_jax.fitting.summaries.data import CheckPoints, Moments, Observations, ReducedData
from expfam_jax.fitting.summaries.merging import select_nonempty
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.location import Location

# Two evaluations of the same phi differ by less than this multiple of eps, relative to its largest value.
_SAME_PHI_EPS_MULTIPLE = 1e3


class QuadratureSummary(Summary):
    """A summary that also keeps the observations with extreme statistics, at which a fit is verified."""

    _data: ReducedData
    _names: tuple[str, ...] = static()

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

    def _to_moments(self) -> Moments:
        data = self._data
        return Moments(data.means[..., 1:], data.n, data.means[..., 0], data.data_error, data.row)

    def _merge(self, other: "QuadratureSummary") -> "QuadratureSummary":
        return _merge_batches(self, other)

    def _is_compatible(self, family: Family) -> bool:
        return len(self.names) == family.size


class _SummarizedData(Pytree):
    """The contents of a `QuadratureSummary`, with the methods that `Observations` and `Moments` have."""

    data: ReducedData

    def compute_means(self, integrand: Integrand, is_valid: Any) -> tuple[Array, Array]:
        """Return n and the means of log h and phi, for differentiation."""
        return self.data.n, self.data.means

    def reduce_data(self, integrand: Integrand) -> ReducedData:
        """Return the stored data, with an error if `integrand` has other values at the check points."""
        data = self.data._replace(data_error=self.data.data_error.astype(jnp.int32))
        assert data.check_points is not None
        points = data.check_points._replace(is_present=data.check_points.is_present != 0)
        scale = jnp.max(jnp.where(points.is_present, jnp.abs(points.values), 0), axis=1, keepdims=True)
        tolerance = _SAME_PHI_EPS_MULTIPLE * get_precision().eps * (scale + 1)
        is_equal = jnp.all(jnp.abs(integrand.evaluate(points.x) - points.values) <= tolerance, axis=0)
        is_mismatch = jnp.any(points.is_present & ~(is_equal & integrand.support.contains(points.x)))
        error = select_reason(
            (data.data_error != 0, data.data_error), (is_mismatch, Reason.FAMILY_MISMATCH), otherwise=0
        )
        return data._replace(is_valid=error == 0, data_error=error, check_points=points)


IntegrationData: TypeAlias = Observations | Moments | _SummarizedData
"""`FitData` in a form that has the methods `reduce_data` and `compute_means`."""
FitElement: TypeAlias = tuple[IntegrationData, Array | None]
"""What a stage fits: one data set, and its `init`."""


def to_integration_data(data: FitData) -> IntegrationData:
    """Convert a summary to `IntegrationData`, and return other data unchanged."""
    if isinstance(data, QuadratureSummary):
        return _SummarizedData(data._data)
    return data._to_moments() if isinstance(data, Summary) else data


def summarize_for_quadrature(family: Family, observations: Observations) -> Summary:
    """Summarize a batch of data sets for a fit by numerical integration."""
    return run_partitioned(_summarize_partition, family, observations)


def _summarize_partition(family: Family, observations: Observations) -> Summary:
    elements, shape = flatten_batch(observations)
    stage = Stage(_reduce_element, math.prod(elements.x.shape[1:]) * family.size)
    data = run_stages((stage,), family, elements)
    if is_traced((family, elements)):
        data = _attach_derivatives(data, family._integrand, to_working_dtype(elements))
    return QuadratureSummary(restore_batch(data, shape), family.names)


def _reduce_element(family: Family, observations: Observations) -> ReducedData:
    data = observations.reduce_data(family._integrand)
    assert data.check_points is not None
    return data._replace(check_points=_select_extremes(data.check_points))


@cached_jit
@functools.partial(jax.vmap, in_axes=(0, None, 0))
def _attach_derivatives(data: ReducedData, integrand: Integrand, observations: Observations) -> ReducedData:
    values = data.n, data.means
    n, means = attach_jvp(values, Observations.compute_means, observations, integrand, data.is_valid)
    return data._replace(n=n, means=means)


def _select_extremes(points: CheckPoints) -> CheckPoints:
    """Keep the points at which each coordinate, log h and each statistic has its maximum and its minimum."""
    rows = jnp.concatenate([points.coordinates, points.values])
    index = jnp.concatenate(
        [find_argmax(jnp.where(points.is_present, signed, -jnp.inf)) for signed in (rows, -rows)]
    )
    return CheckPoints(
        points.x[index], points.coordinates[:, index], points.values[:, index], points.is_present[index]
    )


@cached_jit
def _merge_batches(first: QuadratureSummary, second: QuadratureSummary) -> QuadratureSummary:
    return first._replace(_data=vectorize(_merge_elements, first._data, second._data))


def _merge_elements(first: ReducedData, second: ReducedData) -> ReducedData:
    """Merge two data sets by the stable update of Chan, Golub and LeVeque."""
    n = first.n + second.n
    fraction, a, b = second.n / n, first.location, second.location
    difference = b.mean - a.mean
    squares = difference**2 if a.variance.ndim == 1 else jnp.outer(difference, difference)
    variance = (1 - fraction) * (a.variance + fraction * squares) + fraction * b.variance
    bounds = jnp.minimum(a.minimum, b.minimum), jnp.maximum(a.maximum, b.maximum)
    location = Location(a.mean + fraction * difference, variance, *bounds)
    assert first.check_points is not None
    assert second.check_points is not None
    fields = zip(first.check_points, second.check_points, (0, 1, 1, 0), strict=True)
    points = CheckPoints(*(jnp.concatenate(arrays, axis) for *arrays, axis in fields))
    error, row = select_tree(
        first.data_error != 0, (first.data_error, first.row), (second.data_error, second.row)
    )
    means = first.means + fraction * (second.means - first.means)
    merged = ReducedData(n, means, location, error == 0, error, row, _select_extremes(points))
    return select_nonempty(first, second, merged)
