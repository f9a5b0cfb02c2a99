"""Euclidean space, the complex plane, spheres, simplices and the positive definite matrices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.cholesky import cholesky
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import static
from expfam_jax.data.arrays import Numbers, read_complex_pairs, read_size
from expfam_jax.data.types import DataLike
from expfam_jax.supports.base import CoordinateKind, Space
from expfam_jax.supports.charts import Identity, Logit

# A sum of at most this many terms is unrolled, so that XLA fuses it with the adjacent operations.
_MAX_UNROLLED_LENGTH = 8


def get_normalization_tolerance() -> float:
    """Return the allowed distance of a norm or a sum from 1: about the error of storing it in float32."""
    return max(1e-6, 64 * get_precision().eps)


class _Vectors(Space):
    """A continuous support whose points are vectors of length `dim`."""

    dim: int = static()

    def __post_init__(self) -> None:
        min_dim = 1 if isinstance(self, Euclidean) else 2
        self._set(dim=read_size(self.dim, "dim, the length of a point,", min_dim))

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (self.dim,)

    def any_point(self) -> Array:
        return self.canonicalize(jnp.linspace(0.5, 1, self.dim))

    def coordinates(self, x: Array) -> Array:
        return x.T

    def locate(self, coordinates: Array) -> tuple[Array, Array]:
        return coordinates.T, jnp.zeros_like(coordinates[0])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dim})"


class Euclidean(_Vectors):
    """All vectors of length `dim`. `Real(dim)` constructs it."""

    @property
    def dimension(self) -> int:
        return self.dim

    def contains(self, x: Array) -> Array:
        return jnp.all(jnp.isfinite(x), axis=-1)

    def limits(self) -> list[tuple[Any, Any]]:
        return [Identity().limits()] * self.dim

    def __repr__(self) -> str:
        return f"Real({self.dim})"


class Complex(Euclidean):
    """The complex plane, with area as its measure.

    Data and draws are complex numbers. phi and h receive a vector of the real and the imaginary part.

    Examples:
        >>> print(ef.Family(lambda z: z @ z, ef.Complex()).statistics(3 + 4j))
        [25.]
    """

    dim: int = static(init=False, default=2)
    """The length of an encoded point."""

    def encode(self, x: DataLike) -> Numbers:
        return read_complex_pairs(x, "x")

    def decode(self, x: Numbers) -> Array:
        return jax.lax.complex(x[..., 0], x[..., 1])

    def __repr__(self) -> str:
        return "Complex()"


class Sphere(_Vectors):
    """Vectors of length `dim` with norm 1, with surface area as their measure.

    A norm within 1e-6 of 1 is accepted, and is normalized before use.

    Args:
        dim: the length of a point, at least 2.

    Raises:
        ValueError: if `dim` is not an integer from 2.

    Examples:
        >>> print(ef.Sphere(2).contains(jnp.array([[0.6, 0.8], [1.0, 1.0]])))
        [ True False]
    """

    @property
    def _coordinate_kind(self) -> CoordinateKind:
        return CoordinateKind.SPHERICAL

    @property
    def dimension(self) -> int:
        return self.dim - 1

    def contains(self, x: Array) -> Array:
        return jnp.abs(_sum_entries(x**2) - 1) <= 2 * get_normalization_tolerance()

    def canonicalize(self, x: Array) -> Array:
        squared_norm = _sum_entries(x**2)[..., None]
        return x * jax.lax.rsqrt(jnp.where(squared_norm > 0, squared_norm, 1))


class Simplex(_Vectors):
    """Vectors of `dim` proportions that sum to 1, with volume in the first `dim - 1` as their measure.

    A sum within 1e-6 of 1 is accepted, and is normalized before use. The statistics receive every proportion
    to full precision, so write `x[-1]` for the last, and not 1 minus the others.

    Args:
        dim: the length of a point, at least 2.

    Raises:
        ValueError: if `dim` is not an integer from 2.

    Examples:
        >>> print(ef.Simplex(2).contains(jnp.array([[0.25, 0.75], [0.5, 0.6]])))
        [ True False]
    """

    @property
    def dimension(self) -> int:
        return self.dim - 1

    def contains(self, x: Array) -> Array:
        return jnp.all(x >= 0, axis=-1) & (jnp.abs(_sum_entries(x) - 1) <= get_normalization_tolerance())

    def canonicalize(self, x: Array) -> Array:
        total = _sum_entries(x)[..., None]
        return x / jnp.where(total > 0, total, 1)

    def coordinates(self, x: Array) -> Array:
        # The log odds of each proportion against the later ones are independent under a Dirichlet.
        return jnp.stack([jnp.log(x[:, j] / _sum_entries(x[:, j + 1 :])) for j in range(self.dim - 1)])

    def locate(self, coordinates: Array) -> tuple[Array, Array]:
        log_proportions, log_remainder = [], jnp.zeros_like(coordinates[0])
        for log_odds in coordinates:
            correction = jnp.log1p(jnp.exp(-jnp.abs(log_odds)))
            log_proportions.append(log_remainder + jnp.minimum(log_odds, 0) - correction)
            log_remainder = log_remainder - jnp.maximum(log_odds, 0) - correction
        return jnp.stack([jnp.exp(log) for log in (*log_proportions, log_remainder)], axis=-1), sum(
            log_proportions, log_remainder
        )

    def limits(self) -> list[tuple[Any, Any]]:
        low, _ = Logit(0.0, 1.0).limits()
        return [(low, -low)] * self.dimension


def _sum_entries(x: Array) -> Array:
    if x.shape[-1] > _MAX_UNROLLED_LENGTH:
        return x.sum(axis=-1)
    return sum((x[..., j] for j in range(1, x.shape[-1])), x[..., 0])


class PositiveDefinite(Space):
    """Symmetric positive definite matrices of `dim` rows, with volume in the upper triangle as the measure.

    An asymmetry of 1e-6, on the scale of the diagonal, is accepted, and is removed before use.

    Args:
        dim: the number of rows and of columns.

    Raises:
        ValueError: if `dim` is not a positive integer.

    Examples:
        >>> print(ef.PositiveDefinite(2).contains(jnp.array([jnp.eye(2), -jnp.eye(2)])))
        [ True False]
    """

    dim: int = static()
    """The number of rows and of columns."""

    def __post_init__(self) -> None:
        self._set(dim=read_size(self.dim, "dim", 1))

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.dim, self.dim

    @property
    def dimension(self) -> int:
        return self.dim * (self.dim + 1) // 2

    @property
    def _has_coordinates(self) -> bool:
        return False

    def any_point(self) -> Array:
        return jnp.eye(self.dim, dtype=get_precision().dtype)

    def contains(self, x: Array) -> Array:
        scales = jnp.sqrt(jnp.diagonal(x, axis1=-2, axis2=-1))
        is_symmetric = (
            jnp.abs(x - x.mT) <= get_normalization_tolerance() * scales[..., None] * scales[..., None, :]
        )
        factors = jnp.vectorize(cholesky, signature="(n,n)->(n,n)")(x)
        return jnp.all(is_symmetric & jnp.isfinite(factors), axis=(-2, -1))

    def canonicalize(self, x: Array) -> Array:
        return (x + x.mT) / 2

    def __repr__(self) -> str:
        return f"PositiveDefinite({self.dim})"
