"""The encoding of a support's points as chain states: discrete sites, and unconstrained real coordinates."""

import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.supports import CoordinateKind, Interval, Simplex, Sites, Support
from expfam_jax.supports.coordinates import CoordinateSystem

# A Gibbs update evaluates phi at every value of a site, and the HMC metric is quadratic in the dimension.
_MAX_VALUE_COUNT, _MAX_DIMENSION = 4096, 2048
# A direction is represented by a vector whose log length is normal, with this standard deviation.
_LOG_RADIUS_STD = 0.25


class ChainState(NamedTuple):
    """The state of all chains. Each array has one column for each chain."""

    site_states: Array
    """The index of the value at each discrete site."""
    coordinates: Array
    """The unconstrained real coordinates."""


class StateEncoding(NamedTuple):
    """Maps between points and states. A range of integers too long to enumerate is a floored coordinate."""

    support: Support

    @classmethod
    def from_support(cls, support: Support) -> "StateEncoding":
        """Return the encoding of `support`, or raise `ValueError` if it has none or is too large."""
        if not all(isinstance(factor, Sites) or factor._has_coordinates for factor in support.factors):
            raise ValueError(f"Markov chains are not implemented for the support {support}.")
        encoding = cls(support)
        value_count, dimension = encoding.value_counts.max(initial=0), encoding.dimension
        if value_count > _MAX_VALUE_COUNT or dimension > _MAX_DIMENSION:
            raise ValueError(
                f"The support {support} has {dimension:,} coordinates and up to {value_count:,} values at a "
                f"site, but the limits of Markov chains are {_MAX_DIMENSION:,} and {_MAX_VALUE_COUNT:,}."
            )
        return encoding

    @property
    def value_counts(self) -> np.ndarray:
        """The number of values of each site."""
        return np.array(
            [count for factor in self.support.factors for count in _count_values(factor)], np.int32
        )

    @property
    def dimension(self) -> int:
        """The number of real coordinates."""
        return sum(map(_count_coordinates, self.support.factors))

    def decode_state(self, state: ChainState) -> tuple[Array, Array]:
        """Return x and the log Jacobian of the coordinates, which is -inf where they are out of range."""
        factors, log_jacobian, values = (
            self.support.factors,
            jnp.zeros(state.coordinates.shape[1], state.coordinates.dtype),
            [],
        )
        site_blocks = _split_rows(state.site_states, [len(_count_values(factor)) for factor in factors])
        coordinate_blocks = _split_rows(state.coordinates, list(map(_count_coordinates, factors)))
        for factor, site_states, u in zip(factors, site_blocks, coordinate_blocks, strict=True):
            if isinstance(factor, Sites):
                values.append(factor._to_points(site_states.T))
            elif len(site_states):
                values.append(factor.all_points()[site_states[0]])
            else:
                x, factor_log_jacobian = _decode_coordinates(factor, u)
                values.append(x)
                log_jacobian += factor_log_jacobian
        return self.support._join_components(values), log_jacobian

    def encode_points(self, x: Array) -> ChainState:
        """Return the state that decodes to `x`. An infinite coordinate is set to the finite ones' mean."""
        site_blocks, coordinate_blocks = (
            [jnp.zeros((0, len(x)), jnp.int32)],
            [jnp.zeros((0, len(x)), x.dtype)],
        )
        for factor, values in self.support._split_components(x):
            if isinstance(factor, Sites):
                site_blocks.append(factor._to_states(values).T)
            elif factor.is_enumerable:
                site_blocks.append(CoordinateSystem(factor).find_states(values).astype(jnp.int32)[None])
            elif factor.discrete:
                coordinate_blocks.append(_relax_integers(factor).coordinates(values + 0.5))
            else:
                coordinate_blocks.append(factor.coordinates(values))
        u = jnp.concatenate(coordinate_blocks)
        mean = jnp.nan_to_num(jnp.mean(u, axis=1, where=jnp.isfinite(u), keepdims=True))
        return ChainState(jnp.concatenate(site_blocks), jnp.where(jnp.isfinite(u), u, mean))


def _count_values(factor: Support) -> list[int]:
    """Return the number of values at each site of `factor`. An enumerable factor is one site."""
    if isinstance(factor, Sites):
        return [len(factor.values)] * factor.site_count
    return [factor.count] if factor.is_enumerable else []


def _count_coordinates(factor: Support) -> int:
    return (
        0
        if _count_values(factor)
        else factor.dimension + (factor._coordinate_kind is CoordinateKind.SPHERICAL)
    )


def _split_rows(rows: Array, lengths: list[int]) -> list[Array]:
    return [rows[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def _relax_integers(integers: Any) -> Support:
    """Return the interval of the reals whose floor is in `integers`."""
    return Interval(integers.low, integers.high + 1)


def _decode_coordinates(factor: Any, u: Array) -> tuple[Array, Array]:
    """Return the points of `factor` at the coordinates `u`, and the log Jacobian."""
    if factor._coordinate_kind is CoordinateKind.SPHERICAL:
        log_radius = jnp.log(jnp.sum(u**2, axis=0)) / 2
        log_density = -((log_radius / _LOG_RADIUS_STD) ** 2 + math.log(math.tau * _LOG_RADIUS_STD**2)) / 2
        log_jacobian = log_density - len(u) * log_radius
        return factor.locate(u * jnp.exp(-log_radius))[0], log_jacobian
    continuous = _relax_integers(factor) if factor.discrete else factor
    low, high = (
        jnp.array(bounds, get_precision().dtype)[:, None] for bounds in zip(*continuous.limits(), strict=True)
    )
    x, log_jacobian = continuous.locate(jnp.clip(u, low, high))
    if factor.discrete:  # The straight-through gradient of the floor still guides HMC.
        x = jnp.minimum(jnp.floor(x), factor.high) + (x - lax.stop_gradient(x))
    is_in_range = jnp.all((low <= u) & (u <= high), axis=0)
    if isinstance(factor, Simplex):  # A proportion is a product over several coordinates, and can underflow.
        is_in_range &= jnp.all(x > 0, axis=-1)
    return x, jnp.where(is_in_range, log_jacobian, -jnp.inf)
