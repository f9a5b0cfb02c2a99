"""A map from a network's unconstrained output to a valid eta."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Pytree, is_traced
from expfam_jax.data.types import DataLike
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Distribution, Family
from expfam_jax.integration.integrand import Integrand, compute_exponent
from expfam_jax.integration.space import modes
from expfam_jax.integration.space.limits import check_size_limit
from expfam_jax.supports import CoordinateKind
from expfam_jax.supports.coordinates import CoordinateSystem

# Each tail keeps at least this fraction of the reference's decay rate.
_MIN_DECAY_FRACTION = 0.01
# For one, two and three dimensions: the number of rays across each axis, and the fraction of its largest
# value by which a smooth function of the direction can exceed its values on the rays.
_RAYS_PER_AXIS = 2, 65, 25
_INTERPOLATION_MARGINS = 0.0, 0.004, 0.03
# The ratio between successive radii along a ray.
_RADIUS_RATIO = 1.5
# A ray ends at this fraction of the limit of a flat coordinate.
_MAX_COORDINATE_FRACTION = 0.8


class OutputLayer(Pytree):
    """A map from any vector to a valid distribution of a family, for the last layer of a network.

    Zero maps to `reference`, and a unit step moves about one unit in its Fisher metric, whatever the scale
    of the statistics. A step that would make Z infinite is shortened, so that every tail still decays. That
    is checked at both ends of a line, and along straight rays in several dimensions.

    Args:
        reference: one distribution with a regular Fisher matrix, such as the fit to all responses together.

    Raises:
        TypeError: if `reference` is not a single `Distribution`.
        ValueError: if the Fisher matrix of `reference` is singular or not finite.

    Examples:
        >>> normal = ef.Family(lambda x: [x, x**2], ef.Real())
        >>> layer = ef.OutputLayer(normal([0.0, -0.5]))
        >>> print(layer.eta([[0.0, 0.0], [0.0, 1000.0]])[:, 1].round(3))
        [-0.5   -0.005]
    """

    family: Family
    """The family of `reference`."""
    _reference_eta: Array
    _basis: Array
    """The change of eta for a unit step of each output, in rows."""
    _decay_losses: Array
    """The fraction of the decay rate along each ray that a unit step of each output removes."""
    _interpolation_margin: Array

    def __init__(self, reference: Distribution) -> None:
        if not isinstance(reference, Distribution) or reference.batch_shape:
            is_batch = isinstance(reference, Distribution)
            actual = (
                f"batch shape {reference.batch_shape}" if is_batch else f"type {type(reference).__name__}"
            )
            raise TypeError(
                f"reference must be one Distribution, such as ef.fit(family, y).distribution, "
                f"but has {actual}."
            )
        family, eta = reference.family, reference.eta
        basis = jnp.linalg.inv(jnp.linalg.cholesky(family.fisher(eta)))
        if not is_traced(basis) and not np.isfinite(basis).all():
            raise ValueError(
                f"The Fisher matrix of reference, at eta={eta}, is singular or not finite. Check that it can "
                "be normalized, that eta is not on the boundary of the natural parameter space, and that no "
                "statistic is redundant."
            )
        coordinates = CoordinateSystem(family.support)
        if family.support.is_enumerable or coordinates.get_axis_mask(CoordinateKind.SPHERICAL).all():
            losses, margin = jnp.zeros((family.size, 1)), 0.0
        else:
            check_size_limit(family.support)
            losses = dot(basis, _compute_tail_constraints(family._integrand, eta))
            margin = _INTERPOLATION_MARGINS[coordinates.dimension - 1]
        self._set(
            family=family,
            _reference_eta=eta,
            _basis=basis,
            _decay_losses=losses,
            _interpolation_margin=jnp.asarray(margin),
        )

    def eta(self, outputs: DataLike) -> Array:
        """Map a network's outputs to natural parameters.

        The result is `reference.eta + outputs @ L^-1 / sqrt(1 + (r / 0.99)^2)`, where `L L^T` is the Fisher
        matrix of `reference`, and r is the largest fraction of a tail's decay rate that the step removes.

        Args:
            outputs: an array of shape `(*batch, size)`.

        Returns:
            eta, of shape `(*batch, size)`.

        Raises:
            ValueError: if the last axis of `outputs` does not have one entry for each statistic.

        Examples:
            >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]))
            >>> print(ef.OutputLayer(coin(0.0)).eta([1.0]))
            [2.]
        """
        steps = self.family._as_eta(outputs, "outputs")
        losses = dot(steps, self._decay_losses)
        margin = self._interpolation_margin * jnp.max(jnp.abs(losses), axis=-1, keepdims=True)
        max_loss = jnp.maximum(jnp.max(losses, axis=-1, keepdims=True) + margin, 0)
        return self._reference_eta + dot(steps, self._basis) / jnp.hypot(
            1, max_loss / (1 - _MIN_DECAY_FRACTION)
        )

    def __call__(self, outputs: DataLike) -> Distribution:
        """Map a network's outputs to distributions: `family(eta(outputs))`.

        Args:
            outputs: an array of shape `(*batch, size)`.

        Returns:
            A distribution with that batch shape.

        Raises:
            ValueError: if the last axis of `outputs` does not have one entry for each statistic.

        Examples:
            >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]))
            >>> print(ef.OutputLayer(coin(0.0))(jnp.zeros((5, 1))).batch_shape)
            (5,)
        """
        return self.family(self.eta(outputs))


@cached_jit
def _compute_tail_constraints(integrand: Integrand, eta: Array) -> Array:
    """Return a column for each ray: the growth of phi at its end, divided by the decay of the log density."""
    coordinates, precision = CoordinateSystem(integrand.support), get_precision()
    low, high = coordinates.limits()
    is_flat, is_periodic = (
        coordinates.get_axis_mask(CoordinateKind.REAL),
        coordinates.get_axis_mask(CoordinateKind.SPHERICAL),
    )
    radii = precision.to_array(_RADIUS_RATIO ** np.arange(math.log(precision.huge**0.1, _RADIUS_RATIO)))
    log_volume_growth = np.sum(~is_periodic & ~coordinates.logarithmic_mask) * math.log(_RADIUS_RATIO)
    rays = precision.to_array(_build_rays(is_periodic))

    def compute_constraint(log_density: modes.LogDensity, start: Array, direction: Array) -> Array:
        u = start + radii[:, None] * direction
        values = log_density.evaluate(log_density.system.project(u).T)
        is_in_range = (_MAX_COORDINATE_FRACTION * low <= u) & (u <= _MAX_COORDINATE_FRACTION * high)
        is_valid = jnp.all(jnp.abs(values) < precision.huge**0.9, axis=0)
        is_valid &= jnp.all(~is_flat | is_in_range, axis=1)
        last = jnp.maximum(jnp.max(jnp.where(is_valid, jnp.arange(len(radii)), 0)), 1)
        growth = values[:, last] - values[:, last - 1]
        decay = -compute_exponent(eta, growth[:, None])[0] - log_volume_growth
        return jnp.where((decay > 0) & (decay < jnp.inf), growth[1:] / decay, 0)

    def compute_state_constraints(discrete_state: Array) -> Array:
        log_density = modes.LogDensity(integrand, eta, discrete_state)
        gaussian, _ = modes.find_modes(log_density, 16, 16)[:2]
        # The coordinate axes are rays too, since the statistics may grow at different rates along them.
        axes = jnp.diag(jnp.where(is_periodic, 0, jnp.diagonal(gaussian.matrix)))
        directions = jnp.concatenate([dot(jnp.where(is_periodic, 0, rays), gaussian.matrix.T), axes, -axes])
        starts = jnp.where(is_periodic, jnp.resize(rays, directions.shape) * high, gaussian.center)
        return jax.vmap(lambda *ray: compute_constraint(log_density, *ray))(starts, directions)

    return jax.lax.map(compute_state_constraints, jnp.arange(coordinates.state_count)).reshape(-1, len(eta)).T


def _build_rays(is_periodic: np.ndarray) -> np.ndarray:
    """Return grid points in [-1, 1] on each axis, on the surface of the cube of the non-periodic axes."""
    grid = np.linspace(-1, 1, _RAYS_PER_AXIS[len(is_periodic) - 1])
    points = np.array(list(itertools.product(grid, repeat=len(is_periodic))))
    return points[np.max(np.abs(points[:, ~is_periodic]), axis=1) == 1]
