"""One box of a mesh in several dimensions: its nodes, its mass and moments, and the axis to split."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import combine_rows, dot
from expfam_jax.core.precision import MOMENT_TOLERANCE_FACTOR, get_precision
from expfam_jax.integration import chebyshev
from expfam_jax.integration.integrand import compute_exponent, estimate_rounding_error
from expfam_jax.integration.search.amplitude import MAX_LOG_AMPLITUDE, bound_amplitude
from expfam_jax.integration.smoothness import bound_peaks
from expfam_jax.integration.space.hidden_modes import bound_hidden_excess
from expfam_jax.integration.space.modes import AffineMap, LogDensity
from expfam_jax.integration.space.resolution import find_hidden_log_masses, get_features
from expfam_jax.supports import CoordinateKind
from expfam_jax.supports.coordinates import CoordinateSystem

NODE_COUNT = 17
"""The number of nodes on each axis."""
STRETCH = 3.0
"""On a real axis z = STRETCH sinh(t), so t is nearly linear across a standard peak and logarithmic beyond."""

_NODES = chebyshev.build_nodes(NODE_COUNT)
_TO_COEFFICIENTS = np.linalg.inv(np.polynomial.chebyshev.chebvander(_NODES, NODE_COUNT - 1))
_SUMS = chebyshev.build_partial_sums(np.eye(NODE_COUNT)).sum(axis=1)
# In a range of at least this many integers, the nodes round to distinct points.
_MIN_INTERPOLATED_COUNT = 128


class Box(NamedTuple):
    """A range of t on each axis, for one discrete state."""

    state_index: Array
    sides: Array
    """A row of lower endpoints, and one of upper endpoints. A range of integers excludes its upper one."""


class Errors(NamedTuple):
    """The errors of the mass, and of the mean and the variance of each statistic."""

    mass: Array
    mean: Array
    variance: Array


class BoxEstimate(NamedTuple):
    """The distribution within a box."""

    log_mass: Array
    mean: Array
    covariance: Array
    rounding_error: Array
    errors: Errors
    """The errors, relative to the mass of the box."""
    log_missed: Array
    """The log of an upper bound on the mass that the nodes miss."""
    log_faces: Array
    """The log of the mass that each face would truncate, if it were a face of the mesh."""
    log_weighted_faces: Array
    """`log_faces`, weighted by the deviation of the statistics on the face from their mean in the box."""
    log_amplitude: Array
    """The maximum increase of the log density that a ridge could cause."""
    max_value: Array
    """The greatest log density in t."""
    max_log_density: Array
    """The greatest log density in x."""
    max_linear_term: Array
    """The greatest eta · phi."""

    def clear_mass(self) -> "BoxEstimate":
        """Return a copy with zero mass."""
        names = [name for name in self._fields if name.startswith(("log_", "max_"))]
        empty_fields: dict[str, Any] = {name: jnp.full_like(getattr(self, name), -jnp.inf) for name in names}
        return self._replace(**empty_fields)


class Evaluation(NamedTuple):
    """The integrand at some values of t."""

    x: Array
    integrand_values: Array
    """`Integrand.evaluate`, with the log measure of t added to the first row."""
    values: Array
    is_invalid: Array
    """True where the integrand is not representable in floating point. `values` is -inf there."""
    log_measure: Array


def map_to_u(system: CoordinateSystem, affine_map: AffineMap, t: Array) -> tuple[Array, Array]:
    """Return u and log du/dt at columns of `t`."""
    is_real = system.get_axis_mask(CoordinateKind.REAL)[:, None]
    growth = jnp.exp(jnp.where(is_real, t, 0))
    z = STRETCH / 2 * (growth - 1 / growth)
    slopes = jnp.where(is_real, STRETCH / 2 * (growth + 1 / growth), 1)
    u = jnp.where(is_real, affine_map.center[:, None] + combine_rows(affine_map.matrix, z), t)
    return u, jnp.sum(jnp.log(jnp.diagonal(affine_map.matrix))) + jnp.log(
        functools.reduce(jnp.multiply, slopes)
    )


def map_to_t(system: CoordinateSystem, affine_map: AffineMap, u: Array) -> Array:
    """Return t at columns of `u`."""
    z = jax.scipy.linalg.solve_triangular(affine_map.matrix, u - affine_map.center[:, None], lower=True)
    return jnp.where(system.get_axis_mask(CoordinateKind.REAL)[:, None], jnp.arcsinh(z / STRETCH), u)


def evaluate_density(density: LogDensity, affine_map: AffineMap, t: Array) -> Evaluation:
    """Evaluate the integrand at columns of `t`."""
    system, (low, high) = density.system, density.system.limits()
    u, log_jacobian = map_to_u(system, affine_map, t)
    x, log_measure = system.to_points(density.state_index, u)
    integrand_values = density.integrand.evaluate(x).at[0].add(log_measure + log_jacobian)
    values = compute_exponent(density.eta, integrand_values)
    is_in_range = jnp.all(jnp.abs(integrand_values[1:]) < get_precision().huge ** 0.45, axis=0) & (
        values < jnp.inf
    )
    is_invalid = (values != -jnp.inf) & ~is_in_range | jnp.any(
        (u < low[:, None]) | (u > high[:, None]), axis=0
    )
    return Evaluation(
        x, integrand_values, jnp.where(is_invalid, -jnp.inf, values), is_invalid, log_measure + log_jacobian
    )


class _AxisRule(NamedTuple):
    t: Array
    weights: Array
    to_errors: Array
    """The map from values to the last coefficients of their polynomial, in units of mass."""
    tail_lengths: Array
    """The length beyond each face by which the value on that face is weighted."""
    is_unreliable: Array


def _build_axis_rules(system: CoordinateSystem, affine_map: AffineMap, box: Box) -> list[_AxisRule]:
    return [
        _build_integer_rule(low, high, center) if is_integer else _build_continuous_rule(low, high)
        for is_integer, low, high, center in zip(
            system.get_axis_mask(CoordinateKind.INTEGER), *box.sides, affine_map.center, strict=True
        )
    ]


def _build_continuous_rule(low: Array, high: Array) -> _AxisRule:
    half_width = (high - low) / 2
    # The end nodes lie just inside, on this box's side of a jump at its face.
    inside = 1 - get_precision().cubature_tolerance / 10
    t = (low + high) / 2 + half_width * get_precision().to_array(np.clip(_NODES, -inside, inside))
    weights, last = (
        get_precision().to_array(_SUMS[0] @ _TO_COEFFICIENTS),
        get_precision().to_array(_TO_COEFFICIENTS[-4:]),
    )
    return _AxisRule(t, half_width * weights, half_width * last, jnp.full(2, 4, low.dtype), jnp.array(False))


def _build_integer_rule(low: Array, high: Array, center: Array) -> _AxisRule:
    """Return a rule on every integer of a short range, or else one that sums an interpolating polynomial."""
    count, is_exact, is_wide = high - low, high - low <= NODE_COUNT, high - low >= _MIN_INTERPOLATED_COUNT
    fractions = jnp.where(
        is_exact,
        get_precision().to_array(np.linspace(0, 1, NODE_COUNT)),
        get_precision().to_array(_NODES + 1) / 2,
    )
    t = low + jnp.round((count - 1) * fractions)
    offsets = jnp.where(is_wide, (2 * (t - low) + 1) / count - 1, get_precision().to_array(_NODES))
    to_coefficients = jnp.linalg.inv(jnp.cos(jnp.arccos(offsets)[:, None] * jnp.arange(NODE_COUNT)))
    sums = combine_rows(
        chebyshev.compute_cell_powers(jnp.where(is_wide, 2 / count, 0)),
        jnp.asarray(get_precision().to_array(_SUMS)),
    )
    weights = jnp.where(
        is_exact, 1 / jnp.sum(t == t[:, None], axis=0), count / 2 * dot(sums, to_coefficients)
    )
    tail_lengths = 4 * jnp.maximum(jnp.abs(jnp.stack([low, high]) - center), 1)
    return _AxisRule(
        t,
        weights,
        jnp.where(is_exact, 0, count / 2 * to_coefficients[-4:]),
        tail_lengths,
        ~is_exact & ~is_wide,
    )


def _expand_along(vector: Array, axis: int, size: int) -> Array:
    return vector.reshape([-1 if other == axis else 1 for other in range(size)])


def _build_product_rule(axes: list[_AxisRule]) -> tuple[Array, Array]:
    """Return columns of t at every node, and the weights as an array with one axis for each of `axes`."""
    weights = [_expand_along(axis.weights, index, len(axes)) for index, axis in enumerate(axes)]
    t = jnp.stack(jnp.meshgrid(*(axis.t for axis in axes), indexing="ij"))
    return t.reshape(len(axes), -1), functools.reduce(jnp.multiply, weights)


def build_nodes(system: CoordinateSystem, affine_map: AffineMap, box: Box) -> tuple[Array, Array]:
    """Return columns of t at every node of `box`, and their weights."""
    t, weights = _build_product_rule(_build_axis_rules(system, affine_map, box))
    return t, weights.ravel()


def assess_box(
    density: LogDensity, affine_map: AffineMap, box: Box, prominence: Array, max_value: Array | None
) -> tuple[BoxEstimate, Array]:
    """Return the estimate of `box`, and for each axis the log of the error that bisecting it would reduce.

    `prominence` is the known increase of the log density on a ridge. `max_value` is the log density in t of
    the highest mode, or None to omit the test for other modes between the nodes.
    """
    axes = _build_axis_rules(density.system, affine_map, box)
    t, weights = _build_product_rule(axes)
    x, integrand_values, values, is_invalid, log_measure = evaluate_density(density, affine_map, t)
    log_mass, probabilities = _normalize_masses(values, weights.ravel())
    statistics = jnp.where(probabilities != 0, integrand_values[1:], 0)
    mean = dot(statistics, probabilities)
    offsets = statistics - mean[:, None]
    covariance = dot(offsets * probabilities, offsets.T)
    rounding_error = jnp.sum(
        jnp.where(
            probabilities > 0, probabilities * estimate_rounding_error(density.eta, integrand_values), 0
        )
    )
    # The nodes are rounded too, which matters for a peak only a few floating-point steps wide.
    steps = get_precision().eps * jnp.abs(affine_map.center) / jnp.diagonal(affine_map.matrix)
    rounding_error += jnp.sum(jnp.where(density.system.get_axis_mask(CoordinateKind.REAL), steps, 0))

    # The summands are the mass, and each first and second moment on its own scale.
    std = jnp.sqrt(jnp.abs(jnp.diagonal(covariance))) + _get_min_scale(mean)
    z, rounding_errors = offsets / std[:, None], 8 * get_precision().eps * jnp.abs(mean) / std
    summands = jnp.concatenate([probabilities[None], probabilities * z, probabilities * z * z]).reshape(
        -1, *weights.shape
    )
    errors, faces = (
        jnp.stack(arrays)
        for arrays in zip(
            *map(functools.partial(_estimate_axis_errors, summands), enumerate(axes)), strict=True
        )
    )
    errors = jnp.maximum(
        errors
        - 2 * rounding_error
        - 16 * get_precision().eps
        - jnp.pad(jnp.tile(rounding_errors, 2), (1, 0)),
        0,
    )
    log_missed = jnp.stack(
        [_bound_missed_mass(values, is_invalid, weights, *pair) for pair in enumerate(axes)]
    )
    if max_value is not None:
        depths = jnp.maximum(max_value - values, 0)
        depths += 4 * estimate_rounding_error(density.eta, integrand_values)
        excess = bound_hidden_excess(
            density.integrand, depths.reshape(weights.shape), [axis.t for axis in axes]
        )
        log_missed = jnp.fmax(log_missed, jnp.where(_mark_interpolated(axes), max_value + excess, -jnp.inf))
    log_amplitude = jnp.zeros_like(log_mass)
    if get_features(density.integrand).ridges:
        corners = x.reshape(*weights.shape, *x.shape[1:])[(slice(None, None, NODE_COUNT - 1),) * len(axes)]
        log_amplitude = bound_amplitude(density.integrand, density.eta, corners.reshape(-1, *x.shape[1:]))
        log_amplitude = jnp.clip(prominence, log_amplitude, MAX_LOG_AMPLITUDE)
        log_masses = values.reshape(weights.shape) + jnp.log(jnp.abs(weights)) + log_amplitude
        positions, u = dict(enumerate(axis.t for axis in axes)), map_to_u(density.system, affine_map, t)[0]
        hidden = jnp.stack(find_hidden_log_masses(density.integrand, x, u, log_masses, positions))
        log_missed = jnp.fmax(log_missed, jnp.where(_mark_interpolated(axes), hidden, -jnp.inf))
    mass_errors, mean_errors, variance_errors = jnp.split(jnp.sum(errors, axis=0), [1, 1 + len(mean)])
    compute_maximum = lambda offset: jnp.max(jnp.where(values > -jnp.inf, values - offset, -jnp.inf))
    estimate = BoxEstimate(
        log_mass=log_mass,
        mean=mean,
        covariance=covariance,
        rounding_error=rounding_error,
        errors=Errors(mass_errors[0], mean_errors * std, variance_errors * std**2),
        log_missed=jnp.max(log_missed),
        log_faces=log_mass + jnp.log(faces[:, 0].T),
        log_weighted_faces=log_mass + jnp.log(jnp.max(faces, axis=1).T),
        log_amplitude=log_amplitude,
        max_value=jnp.max(values),
        max_log_density=compute_maximum(log_measure),
        max_linear_term=compute_maximum(integrand_values[0]),
    )
    log_errors = log_mass + jnp.log(errors[:, 0] + jnp.max(errors, axis=1) / MOMENT_TOLERANCE_FACTOR)
    return estimate, jnp.fmax(log_errors, log_missed)


def _mark_interpolated(axes: list[_AxisRule]) -> Array:
    """Return a mask of the `axes` that have points between their nodes."""
    return jnp.stack([jnp.any(axis.to_errors != 0) for axis in axes])


def _normalize_masses(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return the log of the total mass, and each node's fraction of it."""
    maximum = jnp.max(values)
    # XLA may round `values` differently for each use, and at large magnitudes one ulp overflows exp.
    maximum = jnp.where(maximum == -jnp.inf, 0, maximum - 4 * get_precision().eps * jnp.abs(maximum))
    masses = weights * jnp.exp(jnp.minimum(values - maximum, 1))
    total = jnp.sum(masses)
    return maximum + jnp.log(total), jnp.where(total > 0, masses / total, 0)


def _get_min_scale(mean: Array) -> Array:
    """Return the scale that is assigned to a constant statistic."""
    return 1e3 * get_precision().eps * jnp.abs(mean) + get_precision().tiny ** 0.45


def _estimate_axis_errors(summands: Array, indexed_axis: tuple[int, _AxisRule]) -> tuple[Array, Array]:
    """Return for each row of `summands` its truncation error along one axis, and its mass past each face."""
    index, axis = indexed_axis
    profile = (
        jnp.sum(summands, axis=[1 + other for other in range(summands.ndim - 1) if other != index])
        / axis.weights
    )
    truncation_errors = jnp.sum(jnp.abs(dot(profile, axis.to_errors.T)), axis=1)
    truncation_errors += jnp.where(axis.is_unreliable, dot(jnp.abs(profile), jnp.abs(axis.weights)), 0)
    return truncation_errors, jnp.abs(profile[:, :: NODE_COUNT - 1]) * axis.tail_lengths


def _bound_missed_mass(
    values: Array, is_invalid: Array, weights: Array, index: int, axis: _AxisRule
) -> Array:
    """Return the log of the mass that lines along one axis may miss, between nodes or past invalid ones."""
    values, is_invalid, weights = (
        jnp.moveaxis(array.reshape(weights.shape), index, 0).reshape(NODE_COUNT, -1)
        for array in (values, is_invalid, weights)
    )
    upper_bounds = jax.vmap(bound_peaks, (None, 1, None), 1)(axis.t, values, jnp.ones(2, bool))
    is_interpolated = jnp.any(axis.to_errors != 0)
    hidden = jnp.where(
        is_interpolated & (upper_bounds > values), upper_bounds + jnp.log(jnp.abs(weights)), -jnp.inf
    )
    # A tail beyond an invalid node is missed however thin the box is, so its bound ignores the width.
    log_boundary_masses = jnp.where(
        is_invalid[1:] != is_invalid[:-1], jnp.maximum(values[1:], values[:-1]), -jnp.inf
    )
    log_boundary_masses += jnp.log(jnp.abs(weights[0] / axis.weights[0]) * weights.shape[1])
    return jnp.maximum(jnp.max(hidden) + 2, jnp.max(log_boundary_masses))


def weight_errors(estimates: BoxEstimate, log_total: Array) -> tuple[Errors, Errors]:
    """Return each box's contribution to the error of log Z, and of each mean and variance on its scale.

    The second result is the contribution that a unit of missing mass in each box would make.
    """
    probabilities = jnp.exp(estimates.log_mass - log_total)[:, None]
    mean = jnp.sum(probabilities * estimates.mean, axis=0)
    offsets = jnp.abs(estimates.mean - mean)
    squares = offsets**2 + jnp.abs(jnp.diagonal(estimates.covariance, axis1=1, axis2=2))
    std = jnp.sqrt(jnp.sum(probabilities * squares, axis=0)) + _get_min_scale(mean)
    # The error of a mean is scaled by the mean deviation, which an infinite variance does not inflate.
    mean_scales = std / (jnp.sum(probabilities * jnp.sqrt(squares), axis=0) + _get_min_scale(mean))
    offsets, leverage = offsets / std, jnp.minimum(jnp.sqrt(squares) / std, get_precision().huge ** 0.4)
    missed = jnp.exp(jnp.minimum(estimates.log_missed - log_total, 10))[:, None]
    mass_errors, mean_errors = (
        probabilities * estimates.errors.mass[:, None],
        probabilities * estimates.errors.mean / std,
    )
    variance_errors = (
        probabilities * estimates.errors.variance / std**2
        + (mass_errors * offsets + 2 * mean_errors) * offsets
    )
    mass, mean = (mass_errors + missed)[:, 0], mass_errors * offsets + mean_errors + missed * leverage
    box_errors = Errors(mass, mean_scales * mean, variance_errors + missed * leverage**2)
    return box_errors, Errors(jnp.ones_like(mass), mean_scales * leverage, leverage**2)
