"""The linear map from the columns of X to well-conditioned ones, whose coefficients are called internal."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import dot, find_argmax, orthonormalize_rows
from expfam_jax.core.precision import get_precision
from expfam_jax.regression.data import Data

_QR_TILE_LENGTH = 4096


class Design(NamedTuple):
    """The internal columns are `(X - center) @ transform`. A vector stands for a diagonal matrix."""

    center: Array
    transform: Array
    factor: Array
    """The inverse of `transform`, where it has one."""
    relations: Array | None = None
    """For each dependent column, the combination of columns that is constant; otherwise zero."""

    @classmethod
    def from_scales(cls, data: Data, should_center: bool) -> "Design":
        """Scale each column to a mean square of 1. A constant column becomes zero if it is centered."""
        total_weight, center = _compute_center(data, should_center)
        scales = jnp.sqrt(data.reduce_blocks(_average_squares, total_weight, center))
        scales = jnp.where(scales > 0, scales, 1)
        return cls(center, 1 / scales, scales)

    @classmethod
    def from_qr(cls, data: Data, should_center: bool) -> "Design":
        """Orthonormalize the columns. As in R, drop one that earlier ones explain to about 11 digits."""
        total_weight, center = _compute_center(data, should_center)
        length = max(_QR_TILE_LENGTH, 4 * len(center))
        triangle = data.reduce_blocks(
            _factor_rows, total_weight, center, merge=_merge_factors, tile_length=length
        )
        norms = jnp.hypot(jnp.linalg.norm(triangle, axis=0), center)
        basis = orthonormalize_rows(triangle.T, get_precision().eps ** -0.2 * norms)
        return cls(center, basis.transform.T, basis.factor, basis.relations)

    def transform_rows(self, X: Array) -> Array:
        """Return the internal columns of some rows of X."""
        centered = X - self.center
        return centered * self.transform if self.transform.ndim == 1 else dot(centered, self.transform)

    def build_maps(self, has_constant: bool) -> tuple[Array, Array]:
        """Return the matrices from internal coefficients to original ones, and back. A constant is first."""
        to_original, to_internal = (
            jnp.diag(matrix) if matrix.ndim == 1 else matrix for matrix in (self.transform, self.factor)
        )
        if not has_constant:
            return to_original, to_internal
        shifts = -dot(self.center, to_original)
        return _add_constant(shifts, to_original), _add_constant(self.center, to_internal)

    def build_null_directions(self, has_constant: bool) -> Array:
        """Return, at the index of each dependent column, a change of the coefficients that changes no z."""
        assert self.relations is not None
        # A relation's rounding error grows with the center, and must stay negligible on this scale.
        norms = jnp.hypot(jnp.linalg.norm(self.factor, axis=0), get_precision().eps ** 0.4 * self.center)
        directions = self.relations.T / jnp.where(norms > 0, norms, 1)
        return _add_constant(-dot(self.center, directions), directions) if has_constant else directions


def _add_constant(first_row: Array, matrix: Array) -> Array:
    """Return the block matrix `[[1, first_row], [0, matrix]]`."""
    return jnp.concatenate(
        [jnp.pad(first_row, (1, 0), constant_values=1)[None], jnp.pad(matrix, ((0, 0), (1, 0)))]
    )


def _compute_center(data: Data, should_center: bool) -> tuple[Array, Array]:
    """Return the total weight, and the mean of each column or else zero."""
    total_weight, mean = data.reduce_blocks(_compute_mean, merge=_merge_means)
    return total_weight, mean if should_center else jnp.zeros_like(mean)


def _compute_mean(data: Data) -> tuple[Array, Array]:
    """Return the total weight and the mean, taken relative to one row so that a constant column is exact."""
    weight, reference = jnp.sum(data.weights), data.X[find_argmax(data.weights)]
    return weight, reference + dot(data.weights / jnp.where(weight == 0, 1, weight), data.X - reference)


def _merge_means(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    weight = first[0] + second[0]
    return weight, jnp.where(first[0] == 0, second[1], first[1] + second[0] / weight * (second[1] - first[1]))


def _average_squares(total_weight: Array, center: Array, data: Data) -> Array:
    return dot(data.weights / total_weight, (data.X - center) ** 2)


def _merge_factors(first: Array, second: Array) -> Array:
    """Return the R of a QR factorization of the rows of both matrices."""
    return jnp.linalg.qr(jnp.concatenate([first, second]), mode="r")


def _factor_rows(total_weight: Array, center: Array, data: Data) -> Array:
    """Return the R of a QR factorization of the weighted, centered rows. It is square even for few rows."""
    rows = (data.X - center) * jnp.sqrt(data.weights / total_weight)[:, None]
    return _merge_factors(jnp.zeros(2 * center.shape, rows.dtype), rows)
