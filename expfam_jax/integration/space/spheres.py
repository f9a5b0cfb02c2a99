"""Quadrature rules on a sphere, concentrated toward a sample."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import combine_rows, reduce_rows
from expfam_jax.core.precision import get_precision

# Two rules with exactly uniform longitudes could agree on a wrong length for an arc.
_LONGITUDE_PERTURBATION = 0.005


def build_concentration_map(mean: Array, covariance: Array) -> Array:
    """Return a matrix that contracts directions of small second moment. The smallest is the rule's pole."""
    eigenvalues, directions = jnp.linalg.eigh(covariance + jnp.outer(mean, mean))
    ratios = eigenvalues / eigenvalues[-1]
    return directions * jnp.where(ratios > 16 * get_precision().eps, jnp.minimum(3 * jnp.sqrt(ratios), 1), 1)


def build_concentrated_rule(matrix: Array, size: int) -> tuple[Array, Array]:
    """Return columns of unit vectors mapped by `matrix`, and log weights with one axis for each angle."""
    directions, weights = (get_precision().to_array(array) for array in build_uniform_rule(len(matrix), size))
    y = combine_rows(matrix, jnp.asarray(directions))
    inverse_norms = jax.lax.rsqrt(reduce_rows(jnp.add, y, jnp.square))
    log_volume = jnp.sum(jnp.log(jnp.sum(matrix**2, axis=0))) / 2
    return y * inverse_norms, np.log(weights) + (log_volume + len(matrix) * jnp.log(inverse_norms)).reshape(
        weights.shape
    )


def build_uniform_rule(dim: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return columns of unit vectors and weights that are nearly exact for polynomials of degree < `size`."""
    if dim == 2:
        t = math.tau * (np.arange(size) + 0.37) / size
        angles = t - _LONGITUDE_PERTURBATION * np.sin(t)
        return np.stack([np.cos(angles), np.sin(angles)]), math.tau / size * (
            1 - _LONGITUDE_PERTURBATION * np.cos(t)
        )
    if dim == 3:
        heights, height_weights = np.polynomial.legendre.leggauss(size // 2)
    else:
        angles = math.pi * np.arange(1, size // 2 + 1) / (size // 2 + 1)
        heights, height_weights = np.cos(angles), angles[0] * np.sin(angles) ** 2
    subsphere, weights = build_uniform_rule(dim - 1, size)
    directions = [np.repeat(heights, weights.size), *np.kron(np.sqrt(1 - heights**2), subsphere)]
    return np.stack(directions), np.multiply.outer(height_weights, weights)
