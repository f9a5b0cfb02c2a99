"""Start points for the methods in which every step needs a finite Z. Any of them may be invalid."""

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.derived.base import DerivedFamily
from expfam_jax.derived.fixed import Fixed
from expfam_jax.derived.subset import Subset
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Family
from expfam_jax.named.base import Named
from expfam_jax.supports.coordinates import CoordinateSystem

_START_COUNT = 4


@cached_jit
def build_initial_etas(family: Family) -> Array:
    """Return a few rows of eta for `family`, which do not depend on the data."""
    if isinstance(family, Named):
        return jnp.tile(family._build_example().eta, (_START_COUNT, 1))
    if isinstance(family, DerivedFamily):
        etas = jnp.concatenate([build_initial_etas(component) for component in family.parts], axis=1)
        if isinstance(family, Subset):
            return jnp.take(etas, family.index, axis=1, fill_value=0)
        return etas[:, family._free_indices] if isinstance(family, Fixed) else etas
    zeros = jnp.zeros(family.size, get_precision().dtype)
    gaussians = (
        _fit_gaussians(family)
        if family.support._has_coordinates and not family.support.is_enumerable
        else (zeros, zeros)
    )
    return jnp.stack([*gaussians, zeros, zeros - 1])


def _fit_gaussians(family: Family) -> tuple[Array, Array]:
    """Return the etas closest to a Gaussian in the support's coordinates, and to one with lighter tails."""
    x, log_measure, coordinates = CoordinateSystem(family.support).sample_points((1.5,), 64 + 8 * family.size)
    values = jnp.nan_to_num(family._integrand.evaluate(x), posinf=0, neginf=0)
    squares = jnp.sum(coordinates**2, axis=0) / 2
    exponents = -jnp.stack([squares, squares + jnp.sum(coordinates**4, axis=0) / 8]) - log_measure - values[0]
    gaussian, light_tailed = jnp.linalg.lstsq(values.at[0].set(1).T, exponents.T)[0][1:].T
    return gaussian, light_tailed
