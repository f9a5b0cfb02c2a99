"""The modes of the integrand and their shape, from a multistart maximization of its logarithm."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.linalg import combine_rows, dot, find_argmax, reduce_rows, solve_positive_definite
from expfam_jax.core.precision import get_precision
from expfam_jax.integration.integrand import Integrand, compute_exponent, estimate_rounding_error
from expfam_jax.integration.smoothness import is_divergent_tail
from expfam_jax.integration.space.resolution import get_extrema, get_features
from expfam_jax.supports import CoordinateKind
from expfam_jax.supports.coordinates import CoordinateSystem

_PASS_COUNT = 3
# A pass searches around this many peaks. An odd number keeps both directions of a line at each.
_CENTER_COUNT = 7
_MAX_STEPS = 48
_MAX_EXTRA_STARTS = 32
# Projecting on each ridge evaluates all of them.
_MAX_RIDGE_COUNT = 256
# Far from a root of a quadratic, each Newton step only halves the distance.
_PROJECTION_STEPS = 32
_MAX_RIDGE_STARTS = 8
# A ridge is compared with the points this fraction of its distance before and after it.
_RELATIVE_RIDGE_OFFSET = 0.01
_NEGLIGIBLE_DEPTH = 40
_NEWTON_MULTIPLES = np.array([2.0**-14, 2.0**-9, 2.0**-5, 0.125, 0.5, 1, 2, 3, 5, 40])
# The lengths of steps that use no curvature, relative to the magnitude of the point.
_RELATIVE_STEPS = np.array([1e-7, 1e-4, 1e-2, 0.2, 0.9, 30, 1e5])


class AffineMap(NamedTuple):
    """The map u = center + matrix z that standardizes the highest peak. It changes only the real axes."""

    center: Array
    matrix: Array


class Peaks(NamedTuple):
    """The final point of each ascent."""

    u: Array
    height: Array
    curvature: Array
    """Minus the Hessian of the log integrand."""


class LogDensity(NamedTuple):
    """The log integrand as a function of the coordinates u of one discrete state."""

    integrand: Integrand
    eta: Array
    state_index: Array

    @property
    def system(self) -> CoordinateSystem:
        """The coordinate system of the support."""
        return CoordinateSystem(self.integrand.support)

    def evaluate(self, u: Array) -> Array:
        """Return `Integrand.evaluate` at columns of `u`, with the log measure added to the first row."""
        x, log_measure = self.system.to_points(self.state_index, u)
        return self.integrand.evaluate(x).at[0].add(log_measure)

    def compute_heights(self, points: Array) -> Array:
        """Return a lower bound on the log integrand at rows of u, so that ascents ignore rounding error."""
        integrand_values = self.evaluate(points.reshape(-1, points.shape[-1]).T)
        heights = compute_exponent(self.eta, integrand_values) - 4 * estimate_rounding_error(
            self.eta, integrand_values
        )
        return jnp.where(jnp.abs(heights) < get_precision().huge / 1e3, heights, -jnp.inf).reshape(
            points.shape[:-1]
        )

    @jax.jit
    def compute_derivatives(self, u: Array) -> tuple[Array, Array]:
        """Return the gradient of the log integrand at `u` and minus its Hessian, with 0 where not finite."""

        def compute_gradient(u: Array) -> tuple[Array, Array]:
            gradient = jax.jacfwd(lambda u: compute_exponent(self.eta, self.evaluate(u[:, None]))[0])(u)
            return gradient, gradient

        hessian, gradient = (
            jnp.where(jnp.isfinite(array), array, 0)
            for array in jax.jacfwd(compute_gradient, has_aux=True)(u)
        )
        return gradient, -hessian


def find_modes(
    density: LogDensity, count: int, candidate_count: int, seeks_outliers: bool = False
) -> tuple[AffineMap, Peaks, Array]:
    """Ascend from `count` starts at all magnitudes, and then twice more from around the highest peaks.

    Each pass adds `count // 2` starts: the best of `candidate_count` points after one Newton step. Those are
    the highest, or if `seeks_outliers`, the highest relative to the quadratic models of the others.

    Returns:
        The affine map, the peaks, and the greatest prominence of a ridge that is high enough to hold mass.
    """
    system = density.system
    size, (low, high) = system.dimension, system.limits()
    select_candidates = _select_outliers if seeks_outliers else _select_distinct
    extra_starts = [_select_extrema(density)] if get_features(density.integrand).extrema else []

    def run_pass(
        carry: tuple[AffineMap, Array], offsets: Array
    ) -> tuple[tuple[AffineMap, Array], tuple[Peaks, Array]]:
        affine_map, best_points = carry
        centers = jnp.resize(best_points, offsets.shape)
        starts = centers + dot(offsets, affine_map.matrix.T)
        # Where u is already a logarithm, most magnitudes would be out of range.
        is_beyond = system.get_axis_mask(CoordinateKind.REAL) & ((starts < low) | (starts > high))
        starts = density.system.project(jnp.where(is_beyond, centers + jnp.arcsinh(offsets), starts))
        starts, candidates = starts[:count], starts[count:]
        candidates = select_candidates(_take_newton_steps(density, candidates), count // 2)
        starts = jnp.concatenate([best_points, starts, candidates])
        on_ridges, prominences = _project_on_ridges(density, best_points[0], affine_map)
        starts = jnp.concatenate([on_ridges, starts, *extra_starts])
        peaks = jax.vmap(functools.partial(_run_ascent, density))(starts)
        is_high = peaks.height[: len(on_ridges)] > jnp.max(peaks.height) - _NEGLIGIBLE_DEPTH
        prominence = jnp.max(jnp.where(is_high & (prominences > 0), prominences, 0), initial=0)
        return (_fit_affine_map(density, peaks), _select_distinct(peaks, _CENTER_COUNT)), (peaks, prominence)

    origin = AffineMap(jnp.zeros(size, low.dtype), jnp.eye(size, dtype=low.dtype))
    all_offsets = get_precision().to_array(
        np.concatenate([_build_starts(count, size), _build_candidates(candidate_count, size)], axis=1)
    )
    (affine_map, _), (peaks, prominences) = lax.scan(
        run_pass, (origin, density.system.project(jnp.zeros((_CENTER_COUNT, size)))), all_offsets
    )
    return affine_map, jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), peaks), jnp.max(prominences)


def _select_extrema(density: LogDensity) -> Array:
    """Return the centers of the highest peaks among the features of the integrand."""
    centers = density.system.project(get_extrema(density.integrand, density.state_index)[0])
    return centers[jnp.argsort(-density.compute_heights(centers))[:_MAX_EXTRA_STARTS]]


def _project_on_ridges(density: LogDensity, start: Array, affine_map: AffineMap) -> tuple[Array, Array]:
    """Return the highest of the points nearest to `start`, in the metric of `affine_map`, on each ridge.

    An ascent from outside a narrow ridge never finds it, however much mass it holds.

    Returns:
        The points, and how far the log density at each exceeds that on both sides of it.
    """
    system, ridges = density.system, get_features(density.integrand).ridges

    def compute_levels(u: Array) -> Array:
        x = system.to_points(density.state_index, u[:, None])[0][0]
        return jnp.concatenate([array.compute_levels(x) for array in ridges])

    def take_newton_step(u: Array, index: Array) -> Array:
        compute_level = lambda z: compute_levels(u + combine_rows(z, affine_map.matrix.T))[index]
        level, gradient = jax.value_and_grad(compute_level)(jnp.zeros_like(u))
        step = combine_rows(gradient * (level / jnp.sum(gradient**2)), affine_map.matrix.T)
        return u - jnp.where(jnp.isfinite(step), step, 0)

    count = jax.eval_shape(compute_levels, start).size if ridges else 0
    if not 0 < count <= _MAX_RIDGE_COUNT:
        return start[None][:0], start[:0]
    take_step = lambda _, points: jax.vmap(take_newton_step)(points, jnp.arange(count))
    points = system.project(lax.fori_loop(0, _PROJECTION_STEPS, take_step, jnp.tile(start, (count, 1))))
    offsets = (points - start) * get_precision().to_array([0, -1, 1])[:, None, None] * _RELATIVE_RIDGE_OFFSET
    heights, before, after = density.compute_heights(system.project(points + offsets))
    highest = jnp.argsort(-heights)[:_MAX_RIDGE_STARTS]
    return points[highest], (heights - jnp.maximum(before, after))[highest]


def has_divergent_ascent(density: LogDensity, peaks: Peaks) -> Array:
    """Return True if an ascent reached the limit of floating point with a nondecreasing log integrand."""
    system, max_magnitude = density.system, get_precision().huge ** (1 / 12)
    (low, high), is_huge = system.limits(), peaks.height > max_magnitude
    is_at_limit = system.get_axis_mask(CoordinateKind.REAL) & ((peaks.u <= low) | (peaks.u >= high))
    is_at_limit |= (jnp.abs(peaks.u) > min(max_magnitude, 0.5 / get_precision().eps)) | ~system.get_axis_mask(
        CoordinateKind.SPHERICAL
    ) & is_huge[:, None]
    # A funnel also increases without bound, but only along its axis, so an adjacent ray must increase too.
    adjacent = jnp.where(
        system.get_axis_mask(CoordinateKind.REAL) & ~is_huge[:, None], peaks.u + 0.5, peaks.u
    )
    rays = [
        jnp.where(is_at_limit, fraction * peaks.u, jnp.stack([peaks.u, adjacent]))
        for fraction in (1, 0.875, 0.75)
    ]
    heights = density.compute_heights(density.system.project(jnp.stack(rays)))
    is_increasing = is_divergent_tail(heights, jnp.ones(2), get_precision().eps ** 0.5 * jnp.abs(heights[0]))
    is_increasing = jnp.all(is_increasing & jnp.isfinite(heights[0]), axis=0)
    return jnp.any(jnp.any(is_at_limit, axis=1) & is_increasing & (peaks.height >= jnp.max(peaks.height) - 1))


def _build_starts(count: int, size: int) -> np.ndarray:
    """Return fixed offsets for each pass. Only in the first does each coordinate have its own magnitude."""
    generator, local_count = np.random.default_rng(0), count // 4
    offsets = 2 * generator.normal(size=(_PASS_COUNT, count, size))
    offsets[0, local_count:] *= 10 ** generator.uniform(-3, 7, (count - local_count, size))
    # The candidates cover intermediate distances. These starts also detect a divergence at large ones.
    offsets[1:, local_count:] *= np.exp(
        np.geomspace(1, 0.9 * np.log(get_precision().huge), count - local_count)
    )[:, None]
    return offsets


def _build_candidates(count: int, size: int) -> np.ndarray:
    """Return for each pass points that are uniform in direction, at distances from 3 to 30,000."""
    multiples = {1: [0.5, 0], 2: [0.6180339887, 0], 3: [0.7548776662, 0.5698402910]}[size]
    turns = np.arange(_PASS_COUNT * count).reshape(_PASS_COUNT, count, 1) * multiples % 1
    heights = (2 * turns[..., 1] - 1) * (size == 3)
    ring = np.sqrt(1 - heights**2) * np.exp(2j * np.pi * turns[..., 0])
    lengths = 3 * 1e4 ** (np.linspace(0, 1, count) ** 1.5)
    return np.stack([ring.real, ring.imag, heights], axis=-1)[..., :size] * lengths[:, None]


def _take_newton_steps(density: LogDensity, candidates: Array) -> Peaks:
    """Return the points that `candidates` reach in one step, with height -inf where it is not concave."""
    gradients, curvatures = jax.vmap(density.compute_derivatives)(candidates)
    steps = jax.vmap(solve_positive_definite)(curvatures, gradients)
    is_concave = jnp.all(jnp.isfinite(steps), axis=1)
    iterates = density.system.project(candidates + jnp.where(is_concave[:, None], steps, 0))
    return Peaks(iterates, jnp.where(is_concave, density.compute_heights(iterates), -jnp.inf), curvatures)


def _select_outliers(peaks: Peaks, count: int) -> Array:
    """Return the highest point, and then each whose depth the earlier ones overestimate by the most.

    The depth is the distance below the highest point, and each selected point predicts it by a quadratic. A
    point near a distant narrow mode is far lower than many near a known one, but not relative to that.
    """
    depths = jnp.where(peaks.height > -jnp.inf, jnp.max(peaks.height) - peaks.height + 1, jnp.inf)

    def take_best(predictions: Array, _: None) -> tuple[Array, Array]:
        best = find_argmax(predictions / depths)
        offsets = (peaks.u - peaks.u[best]).T
        squares = reduce_rows(jnp.add, offsets * combine_rows(peaks.curvature[best], offsets))
        return jnp.fmin(predictions, depths[best] + squares / 2).at[best].set(0), peaks.u[best]

    return lax.scan(take_best, jnp.full_like(depths, get_precision().huge ** 0.5), length=count)[1]


def _select_distinct(peaks: Peaks, count: int) -> Array:
    """Return the `count` highest points on distinct peaks, with repeats if there are too few."""

    def take_best(heights: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = jnp.argmax(heights)
        offsets = (peaks.u - peaks.u[best]).T
        is_same_peak = reduce_rows(jnp.add, offsets * combine_rows(peaks.curvature[best], offsets)) < 25
        return jnp.where(is_same_peak, -jnp.inf, heights), (peaks.u[best], heights[best] > -jnp.inf)

    points, is_distinct = lax.scan(take_best, peaks.height, length=count)[1]
    return points[jnp.arange(count) % jnp.maximum(jnp.sum(is_distinct), 1)]


class _Ascent(NamedTuple):
    peak: Peaks
    increase: Array
    step_count: Any


def _run_ascent(density: LogDensity, start: Array) -> Peaks:
    """Ascend from `start`, trying many lengths of the Newton step, each axis and a convex direction."""

    def take_step(state: _Ascent) -> _Ascent:
        u, height, _ = state.peak
        gradient, curvature = density.compute_derivatives(u)
        newton, convex_direction = _compute_directions(gradient, curvature)
        directions = jnp.concatenate(
            [
                jnp.diag(jnp.where(gradient < 0, -1, 1) * (1 + jnp.abs(u))),
                convex_direction[None] / jnp.max(jnp.abs(convex_direction) / (1 + jnp.abs(u))),
            ]
        )
        steps = jnp.concatenate(
            [
                get_precision().to_array(_NEWTON_MULTIPLES[:, None]) * newton,
                (get_precision().to_array(_RELATIVE_STEPS[:, None, None]) * directions).reshape(-1, len(u)),
            ]
        )
        trials = jnp.concatenate([u[None], density.system.project(u + steps)])
        heights = density.compute_heights(trials)
        best = jnp.argmax(heights)
        increase = jnp.where(best == 0, 0, heights[best] - height)
        return _Ascent(Peaks(trials[best], heights[best], curvature), increase, state.step_count + 1)

    minus_infinity = jnp.array(-jnp.inf, start.dtype)
    first = _Ascent(Peaks(start, minus_infinity, 0 * jnp.outer(start, start)), -minus_infinity, 0)
    return lax.while_loop(
        lambda state: (state.increase > 1e-2) & (state.step_count < _MAX_STEPS), take_step, first
    ).peak


def _compute_directions(gradient: Array, curvature: Array) -> tuple[Array, Array]:
    """Return the Newton step with absolute eigenvalues, and the ascent direction of least curvature."""
    scales = jnp.sqrt(jnp.max(jnp.abs(curvature), axis=0))
    scales = jnp.where(jnp.diagonal(curvature) != 0, jnp.sqrt(jnp.abs(jnp.diagonal(curvature))), scales)
    scales = jnp.where(scales > 0, scales, 1)
    sizes, axes = jnp.linalg.eigh(jnp.clip(curvature / scales / scales[:, None], -1e6, 1e6))
    slopes = combine_rows(gradient / scales, axes)
    newton = combine_rows(slopes / jnp.maximum(jnp.abs(sizes), 16 * get_precision().eps), axes.T)
    return newton / scales, jnp.where(slopes[0] < 0, -1, 1) * axes[:, 0] / scales


def _fit_affine_map(density: LogDensity, peaks: Peaks) -> AffineMap:
    """Return the map that shears by the mean curvature of the high peaks, and scales to the highest."""
    system, best = density.system, jnp.argmax(peaks.height)
    is_real, center = system.get_axis_mask(CoordinateKind.REAL), peaks.u[best]
    # The matrix is lower triangular, so the first axis keeps its direction under any shear.
    breakpoints = system.locate_breakpoints(get_features(density.integrand).axis_jumps)
    is_sheared = is_real & np.array([points is None or axis == 0 for axis, points in enumerate(breakpoints)])
    identity = jnp.eye(len(center), dtype=center.dtype)
    is_high = peaks.height >= peaks.height[best] - 10
    curvature = jnp.sum(jnp.where(is_high[:, None, None], peaks.curvature, 0), axis=0) / jnp.sum(is_high)

    def rescale(matrix: Array, shear: Array) -> tuple[Array, None]:
        scaled = jnp.where(np.outer(is_sheared, is_sheared), dot(dot(matrix.T, curvature), matrix), 0)
        # An axis along which the peak decreases only at higher order is left uncorrelated.
        lengths = jnp.sqrt(jnp.maximum(jnp.diagonal(scaled), 0.02))
        correlations = jnp.where(identity == 1, 1, scaled / lengths / lengths[:, None])
        factor = jnp.linalg.cholesky(jnp.linalg.inv(correlations)) / lengths[:, None]
        matrix = dot(matrix, jnp.where(shear & jnp.all(jnp.isfinite(factor)), factor, identity))
        widths = _measure_widths(density, center, peaks.height[best], matrix)
        return jnp.where(is_real, matrix * widths, identity), None

    return AffineMap(center, lax.scan(rescale, identity, jnp.array([False, True]))[0])


def _measure_widths(density: LogDensity, center: Array, height: Array, directions: Array) -> Array:
    """Return for each column of `directions` the std of a normal whose log density drops by 2 as soon."""
    max_power = int(np.log2(get_precision().huge) / 8) + 16
    powers = get_precision().to_array(np.arange(-max_power, max_power, 0.5))
    steps = get_precision().to_array([-1, 1])[:, None, None, None] * (2**powers)[:, None, None] * directions.T
    points, (low, high) = center + steps, density.system.limits()
    has_decreased = (density.compute_heights(density.system.project(points)) < height - 2) | jnp.any(
        (points < low) | (points > high), -1
    )
    # A peak on the boundary of a region of zero density has only the width of its other side.
    first = jnp.where(
        jnp.any(has_decreased, axis=1), jnp.asarray(powers)[jnp.argmax(has_decreased, axis=1)], 0
    )
    return 2 ** (jnp.maximum(jnp.mean(first, axis=0), jnp.max(first, axis=0) - 3) - 1.25)
