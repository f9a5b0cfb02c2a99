"""Checks that a product rule in several dimensions resolves the narrow features of an integrand."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.features import NO_FEATURES, NarrowFeatures
from expfam_jax.supports.coordinates import CoordinateSystem

# The mass of a peak with heavy tails is at most this many times its height times the product of its widths.
_LOG_PEAK_VOLUME = math.log(1000)


def get_features(integrand: Integrand) -> NarrowFeatures:
    """Return the features that `integrand` holds."""
    return integrand.features or NO_FEATURES


def get_extrema(integrand: Integrand, state_index: Array) -> tuple[Array, Array]:
    """Return the centers and the whitening matrices of the peaks of one discrete state."""
    parts = [
        part.select(CoordinateSystem(integrand.support), state_index)
        for part in get_features(integrand).extrema
    ]
    centers, whitening = (jnp.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return centers, whitening


def compute_principal_axes(whitening: Array) -> Array:
    """Return the rows that are one width long along each principal axis of a peak; zero for padding."""
    squares = jnp.sum(whitening**2, axis=-1, keepdims=True)
    return whitening / jnp.where(squares > 0, squares, 1)


def build_stencils(centers: Array, whitening: Array) -> Array:
    """Return for each peak its center, and the points one width away along each principal axis."""
    axes = compute_principal_axes(whitening)
    return centers[:, None] + jnp.concatenate([0 * axes[:, :1], axes, -axes], axis=1)


def find_hidden_log_masses(
    integrand: Integrand, x: Array, coordinates: Array | None, log_masses: Array, positions: dict[int, Array]
) -> list[Array]:
    """Return for each axis in `positions` the log mass of the nodes beside gaps that may hide a ridge.

    Args:
        integrand: must have `ridges` among its features.
        x: the nodes, in a flat list.
        coordinates: columns of their coordinates, or None to leave out the peaks that are not listed.
        log_masses: at the nodes, in the shape of their grid.
        positions: increasing coordinates along each axis of the grid that is to be checked.
    """
    features, shape = get_features(integrand), log_masses.shape
    masks = zip(*(ridges.mark_gaps(x, shape, positions) for ridges in features.ridges), strict=True)
    max_spacing = jnp.min(jnp.array([jnp.inf, *(jnp.min(part.max_spacing) for part in features.extrema)]))
    totals = []
    for axis, parts in zip(positions, masks, strict=True):
        mask = functools.reduce(jnp.logical_or, parts)
        if coordinates is not None:
            steps = jnp.diff(coordinates.reshape(-1, *shape), axis=1 + axis)
            mask |= jnp.sum(steps**2, axis=0) > (2 * max_spacing) ** 2
        sides = (
            jax.lax.slice_in_dim(log_masses, start, stop, axis=axis) for start, stop in ((0, -1), (1, None))
        )
        totals.append(jax.nn.logsumexp(jnp.where(mask, jnp.maximum(*sides), -jnp.inf)))
    return totals


def check_extrema(integrand: Integrand, coordinates: Array, weigh: Callable[[Array], Array]) -> Array:
    """Return True if each peak has a node within its width, or has negligible mass.

    Args:
        integrand: must have `extrema` among its features.
        coordinates: columns of `Support.coordinates` at the nodes of one discrete state.
        weigh: from `Integrand.evaluate` to the log density, plus the log of the leverage on a variance.
    """
    system = CoordinateSystem(integrand.support)

    def check_peak(state_index: Array, stencil: Array, whitening: Array) -> Array:
        x, log_measure = system.to_points(state_index, system.project(stencil).T)
        values = weigh(integrand.evaluate(x)) + log_measure
        inverse_widths = jnp.linalg.norm(whitening, axis=1)
        log_volume = _LOG_PEAK_VOLUME - jnp.sum(jnp.log(inverse_widths))
        is_negligible = 2 * jnp.max(values) - jnp.min(values) + log_volume < math.log(
            get_precision().cubature_tolerance
        )
        # A sphere has more coordinates than axes. The offset from its tangent plane counts as the narrowest.
        locate = lambda u: system.embed(u[:, None])[0][:, 0]
        tangents, offsets = jax.jacfwd(locate)(stencil[0]), coordinates - locate(stencil[0])[:, None]
        along = dot(
            tangents.T / jnp.maximum(jnp.sum(tangents**2, axis=0), get_precision().eps)[:, None], offsets
        )
        across = (offsets - dot(tangents, along)) * jnp.max(inverse_widths) / 4
        is_sampled = jnp.min(jnp.sum(dot(whitening, along) ** 2, axis=0) + jnp.sum(across**2, axis=0)) <= 1
        return is_sampled | is_negligible | (jnp.max(values) == -jnp.inf)

    def check_state(state_index: Array) -> Array:
        centers, whitening = get_extrema(integrand, state_index)
        return jax.vmap(check_peak, (None, 0, 0))(state_index, build_stencils(centers, whitening), whitening)

    return jnp.all(jax.vmap(check_state)(jnp.arange(system.state_count)))
