"""The data of a fit: observations or moments, and the `ReducedData` that both reduce to."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import UNROLLED_SIZE, find_argmax, materialize, reduce_jointly, reduce_rows
from expfam_jax.core.pytree import Pytree, field, infer_core_ndims, static
from expfam_jax.core.status import Reason, select_reason
from expfam_jax.data.observations import read_observations
from expfam_jax.execution.rows import Rows
from expfam_jax.family import Distribution
from expfam_jax.fitting.summaries.location import estimate_location
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.location import Location
from expfam_jax.integration.space.limits import is_within_size_limit
from expfam_jax.supports import Space, Support

# The errors of one row. Their position is packed with the row index into one int32.
_ROW_ERROR_COUNT, _FIRST_ROW_ERROR = 4, int(Reason.NOT_FINITE)
_NO_ROW_ERROR = 2**31 - 1


class CheckPoints(NamedTuple):
    """Observations at which a quadrature rule must agree with the integrand."""

    x: Array
    coordinates: Array
    values: Array
    """log h and phi, of shape `(1 + size, points)`."""
    is_present: Array
    """False for a row of weight 0."""


class ReducedData(NamedTuple):
    """Everything that a fit by integration needs from one data set."""

    n: Array
    means: Array
    """The mean of log h, followed by the moments to match."""
    location: Location
    is_valid: Array
    """False if there is a data error. This is much cheaper to compute than the error itself."""
    data_error: Array
    """The `Reason` that makes the data invalid, or 0."""
    row: Array
    check_points: CheckPoints | None
    """None for moments without observations."""

    @property
    def _core_ndims(self) -> tuple[int, ...]:
        return infer_core_ndims(self, self.n)

    @property
    def log_base(self) -> Array:
        """The mean of log h."""
        return self.means[0]

    @property
    def moments(self) -> Array:
        """The mean of phi."""
        return self.means[1:]

    def skip_validation(self) -> "ReducedData":
        """Drop the data error, so that it is not compiled. A fast stage needs only `is_valid`."""
        return self._replace(data_error=jnp.int32(0))


class Observations(Rows):
    """The points and the weights of one data set, or of a batch."""

    x: Any = field(core_ndim=lambda self: 1 + self.event_ndim)
    weights: Any = field(core_ndim=1)
    event_ndim: int = static()

    @classmethod
    def from_arrays(cls, support: Support, x: Any, weights: Any) -> "Observations":
        """Wrap arrays of points of `support` and of their weights, which may be None."""
        return cls(x, weights, len(support.event_shape))

    @classmethod
    def from_arguments(cls, support: Support, x: Any, weights: Any) -> "Observations":
        """Convert the `x` and the `weights` that a user passed to arrays, and validate their shapes."""
        return cls.from_arrays(support, *read_observations(support, x, weights))

    @property
    def row_axes(self) -> dict[str, int]:
        weights_axis = 0 if self.weights is None else self.weights.ndim - 1
        return {"x": self.x.ndim - self.event_ndim - 1, "weights": weights_axis}

    def reduce_data(self, integrand: Integrand) -> ReducedData:
        """Validate and average the observations of one data set."""
        support = integrand.support
        return self.reduce_values(support, integrand.evaluate(support.canonicalize(self.x)), integrand)

    def compute_location(self, support: Support) -> Location:
        """Return the location of the observations, which does not depend on phi."""
        return self.reduce_values(support, jnp.zeros((1, len(self.x)), self.x.dtype)).location

    def reduce_values(
        self, support: Support, values: Array, integrand: Integrand | None = None
    ) -> ReducedData:
        """Validate and average `values`, which are log h and phi at the observations.

        Given `integrand`, the values at one point are recomputed, so that XLA need not store all `values`.
        """
        weights, is_inside = self.weights, support.contains(self.x)
        is_present = jnp.ones(len(self.x), bool) if weights is None else weights != 0
        x = support.canonicalize(self.x)
        coordinates = _compute_coordinates(support, x)
        if support.is_periodic:
            one = jnp.where(is_inside, 1, jnp.nan)
            coordinates, values = materialize(coordinates, one), materialize(values, one)
        points = CheckPoints(x, coordinates, values, is_present)
        n = jnp.asarray(len(x), x.dtype) if weights is None else jnp.sum(weights)
        index = 0 if weights is None else find_argmax(weights)
        fractions = 1 / n if weights is None else jnp.where(weights < 0, jnp.nan, weights / n)
        anchor_values = values[:, index] if integrand is None else integrand.evaluate(x[index][None])[:, 0]
        means, location = _compute_shifted_means(
            support, points, x[index], anchor_values, jnp.where(is_inside, fractions, jnp.nan)
        )
        is_nonfinite = reduce_rows(jnp.logical_or, values, lambda row: ~jnp.isfinite(row))
        is_valid = ~reduce_rows(jnp.logical_or, ~jnp.isfinite(means)) & (n > 0)
        return ReducedData(n, means, location, is_valid, *self.find_data_error(support, is_nonfinite), points)

    def compute_means(self, integrand: Integrand, is_valid: Any) -> tuple[Array, Array]:
        """Return n and the means of log h and phi, for differentiation.

        Invalid rows are replaced before phi is evaluated, so that they put no NaN into a gradient.
        """
        support, x, weights = integrand.support, self.x, self.weights
        detached = jax.lax.stop_gradient(integrand).evaluate(jax.lax.stop_gradient(support.canonicalize(x)))
        is_valid_row = is_valid & support.contains(x) & jnp.all(jnp.isfinite(detached), axis=0)
        x = jnp.where(
            is_valid_row.reshape(-1, *[1] * (x.ndim - 1)), support.canonicalize(x), support.any_point()
        )
        weights = jnp.where(is_valid_row, 1.0 if weights is None else weights, 0)
        n = jnp.sum(weights)
        return n, jnp.sum(weights * integrand.evaluate(x), axis=1) / jnp.where(is_valid, n, 1)

    def find_data_error(self, support: Support, is_nonfinite: Array) -> tuple[Array, Array]:
        """Return the `Reason` that makes the data invalid, or 0; and the first row that it applies to.

        `is_nonfinite` is True for each row at which phi or log h is not finite.
        """
        weights = jnp.ones(()) if self.weights is None else self.weights
        reasons = select_reason(
            (~jnp.isfinite(weights) | (weights < 0), Reason.INVALID_WEIGHT),
            (~jnp.all(jnp.isfinite(self.x.reshape(len(self.x), -1)), axis=1), Reason.NOT_FINITE),
            (~support.contains(self.x), Reason.OUTSIDE_SUPPORT),
            (is_nonfinite, Reason.INVALID_STATISTIC),
            otherwise=0,
        )
        # One minimum finds both the row and its reason.
        keys = _ROW_ERROR_COUNT * jnp.arange(len(reasons), dtype=jnp.int32) + reasons - _FIRST_ROW_ERROR
        key = jnp.min(jnp.where((weights != 0) & (reasons != 0), keys, _NO_ROW_ERROR))
        weight_error = jnp.where(jnp.sum(weights) == 0, Reason.ZERO_TOTAL_WEIGHT, 0).astype(jnp.int32)
        reason = jnp.where(key == _NO_ROW_ERROR, weight_error, _FIRST_ROW_ERROR + key % _ROW_ERROR_COUNT)
        return reason, key // _ROW_ERROR_COUNT


def _compute_coordinates(support: Support, x: Array) -> Array:
    """Return the coordinates of `x`, or no rows if `support` has too many dimensions for quadrature."""
    return support.coordinates(x) if is_within_size_limit(support) else jnp.zeros((0, len(x)), x.dtype)


def _compute_shifted_means(
    support: Support, points: CheckPoints, anchor: Array, anchor_values: Array, fractions: Array
) -> tuple[Array, Location]:
    """Return the means of `points.values` and the location of the points, with the weights `fractions`.

    Differences from one observation, the `anchor`, are averaged, so a large common offset costs no precision.
    """
    anchor_values, center = (
        jnp.nan_to_num(values, posinf=0, neginf=0)
        for values in (anchor_values, _compute_coordinates(support, anchor[None])[:, 0])
    )
    # An observation at an endpoint of the support has no finite coordinate, and takes that of the anchor.
    offsets = [row - shift for row, shift in zip(points.coordinates, center, strict=True)]
    offsets = [jnp.where(points.is_present & jnp.isfinite(row), row, 0) for row in offsets]
    is_unrolled = len(anchor_values) <= UNROLLED_SIZE
    terms = (
        [row - shift for row, shift in zip(points.values, anchor_values, strict=True)] if is_unrolled else []
    )
    size, has_covariance = len(offsets), isinstance(support, Space)
    pairs = np.transpose(np.triu_indices(size)) if has_covariance else [(j, j) for j in range(size)]
    terms += offsets + [offsets[i] * offsets[j] for i, j in pairs]
    weighted = [jnp.where(points.is_present, fractions * term, 0) for term in terms]
    sums, minima = reduce_jointly(weighted, offsets + [-row for row in offsets]) if terms else ([], [])
    if is_unrolled:
        means, sums = jnp.stack(sums[: len(anchor_values)]), sums[len(anchor_values) :]
    else:
        differences = points.values - anchor_values[:, None]
        means = jnp.sum(jnp.where(points.is_present, fractions * differences, 0), axis=1)
    mean, minimum, negated_maximum = jnp.array(sums[:size] + minima, center.dtype).reshape(3, size)
    squares = jnp.array(sums[size:], center.dtype)
    if has_covariance:
        upper = jnp.zeros((size, size), center.dtype).at[np.triu_indices(size)].set(squares)
        variance = upper + jnp.triu(upper, 1).T - jnp.outer(mean, mean)
    else:
        variance = jnp.maximum(squares - mean**2, 0)
    return anchor_values + means, Location(
        center + mean, variance, center + minimum, center - negated_maximum
    )


class Moments(Pytree):
    """The moments to match, without observations."""

    moments: Any = field(core_ndim=1)
    n: Any = field(core_ndim=0)
    log_base: Any = field(core_ndim=0)
    """The mean of log h, or NaN if it is unknown."""
    data_error: Any = field(core_ndim=0)
    """The `Reason` that made the observations behind the moments invalid, or 0."""
    row: Any = field(core_ndim=0)

    @classmethod
    def from_targets(cls, integrand: Integrand, moments: Any, n: Any) -> "Moments":
        """Wrap the `moments` that a user passed. The mean of log h is known only if h is 1."""
        has_log_base = integrand.support._is_weighted or integrand.log_base is not None
        return cls(moments, n, np.array(np.nan if has_log_base else 0.0), np.array(0), np.array(0))

    def compute_loglik(self, distribution: Distribution) -> Array:
        """Return the log likelihood of the data behind a batch of moments."""
        exponent = self.log_base + jnp.sum(distribution.eta * self.moments, axis=-1)
        return jnp.where(self.n == 0, 0, self.n * (exponent - distribution._compute_log_partition()))

    def find_data_error(self) -> Array:
        """Return the `Reason` that makes the moments of one data set invalid, or 0."""
        return select_reason(
            (self.data_error != 0, self.data_error),
            (~jnp.all(jnp.isfinite(self.moments)), Reason.INVALID_TARGET),
            (self.n <= 0, Reason.ZERO_TOTAL_WEIGHT),
            otherwise=0,
        )

    def compute_means(self, integrand: Integrand, is_valid: Any) -> tuple[Array, Array]:
        """Return n and the means of log h and phi, for differentiation."""
        return self.n, jnp.append(jnp.nan_to_num(self.log_base), self.moments)

    def reduce_data(self, integrand: Integrand) -> ReducedData:
        """Validate the moments of one data set, and estimate the location of the mass from them."""
        error, means = self.find_data_error(), jnp.append(self.log_base, self.moments)
        location = estimate_location(integrand, self.moments)
        return ReducedData(self.n, means, location, error == 0, error, self.row.astype(jnp.int32), None)
