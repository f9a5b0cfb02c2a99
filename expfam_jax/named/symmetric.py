"""Conversions between symmetric matrices and statistics, which are their upper triangles in row order."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.data.arrays import read_size

# A matrix of this size has half a million statistics.
_MAX_DIM = 1024


def as_matrix_size(dim: int) -> int:
    """Check that `dim` is a valid number of rows for a full matrix, and return it as an int."""
    if read_size(dim, "dim", 1) > _MAX_DIM:
        raise ValueError(f"dim is {dim:,}, but the limit for a full matrix is {_MAX_DIM:,}.")
    return int(dim)


def pack_triangle(matrix: Array) -> Array:
    """Return the entries on and above the diagonal, in row order."""
    return matrix[np.triu_indices(len(matrix))]


def unpack_triangle(entries: Array) -> Array:
    """Return the symmetric matrix whose upper triangle is `entries`."""
    dim = math.isqrt(2 * len(entries))
    indices = np.zeros((dim, dim), np.int32)
    indices[np.triu_indices(dim)] = np.arange(len(entries))
    return entries[np.maximum(indices, indices.T)]


def precision_to_eta(precision: Array) -> Array:
    """Return the eta for which `eta · pack_triangle(S)` is `-trace(precision @ S) / 2`."""
    return -pack_triangle(precision - jnp.diag(jnp.diagonal(precision)) / 2)


def eta_to_precision(eta: Array) -> Array:
    """Return the precision matrix that `precision_to_eta` maps to `eta`."""
    matrix = unpack_triangle(eta)
    return -matrix - jnp.diag(jnp.diagonal(matrix))


def format_entry_names(template: str, dim: int) -> list[str]:
    """Format `template` with the row and the column of each entry of the upper triangle."""
    return [template.format(i, j) for i, j in zip(*np.triu_indices(dim), strict=True)]


def transform_scatter_noise(factor: Array, noise: Array) -> Array:
    """Map standard normal `noise` to a matrix with the covariance of `outer(x, x)`.

    Here x is normal with mean 0 and covariance `factor @ factor.T`.
    """
    matrix = unpack_triangle(noise)
    return dot(dot(factor, matrix + (math.sqrt(2) - 1) * jnp.diag(jnp.diagonal(matrix))), factor.T)
