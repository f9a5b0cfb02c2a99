"""Linear maps to standardized coordinates, in which the curvature of an objective is of order one."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision

SINGULAR_EPS_MULTIPLE = 1e3
"""An eigenvalue of a correlation matrix counts as zero below this many times the machine epsilon."""


class Scaling(NamedTuple):
    """A diagonal preconditioner: the original parameters are `origin + params / scales`."""

    scales: Array
    """The zeros of a lasso survive standardization exactly if these are powers of two, with no origin."""
    origin: Array | None = None

    @classmethod
    def from_variances(cls, variances: Array) -> "Scaling":
        """Build powers of two from an approximate diagonal of the Hessian."""
        exponents = jnp.round(jnp.log2(jnp.where(variances > 0, variances, 1)) / 2).astype(int)
        return cls(jnp.ldexp(jnp.ones_like(variances), exponents))

    @property
    def basis(self) -> Array:
        """The Jacobian of `to_original`."""
        return jnp.diag(1 / self.scales)

    def to_original(self, params: Array) -> Array:
        """Map standardized parameters, along the last axis, to the original ones."""
        return params / self.scales if self.origin is None else self.origin + params / self.scales

    def standardize_gradient(self, gradient: Array) -> Array:
        """Map a gradient in the original parameters to one in the standardized parameters."""
        return gradient / self.scales

    def standardize_hessian(self, hessian: Array) -> Array:
        """Map a Hessian in the original parameters to one in the standardized parameters."""
        return hessian / jnp.outer(self.scales, self.scales)


class Whitening(NamedTuple):
    """A dense preconditioner: the original parameters are `origin + basis @ params`."""

    origin: Array
    basis: Array
    """A column of zeros is a direction without curvature, along which the solver does not move."""

    def to_original(self, params: Array) -> Array:
        """Map standardized parameters, along the last axis, to the original ones."""
        return self.origin + dot(params, self.basis.T)

    def standardize_gradient(self, gradient: Array) -> Array:
        """Map a gradient in the original parameters to one in the standardized parameters."""
        return dot(gradient, self.basis)

    def standardize_hessian(self, hessian: Array) -> Array:
        """Map a Hessian to the standardized parameters, with 1 on the diagonal for a column of zeros."""
        return dot(dot(self.basis.T, hessian), self.basis) + jnp.diag(jnp.all(self.basis == 0, axis=0))


def compute_whitening_basis(matrix: Array) -> tuple[Array, Array]:
    """Whiten a positive semidefinite matrix.

    Returns:
        A basis in which it is the identity, with a column of zeros for each null direction, and a mask of the
        entries that take part in a null direction.
    """
    eps, scales = get_precision().eps, jnp.sqrt(jnp.diagonal(matrix))
    scales = jnp.where(scales > 0, scales, 1)
    eigenvalues, eigenvectors = jnp.linalg.eigh(matrix / scales / scales[:, None])
    is_regular = eigenvalues > SINGULAR_EPS_MULTIPLE * eps
    is_unidentified = jnp.any(~is_regular & (jnp.abs(eigenvectors) > eps**0.25), axis=1)
    return jnp.where(is_regular, eigenvectors / jnp.sqrt(eigenvalues) / scales[:, None], 0), is_unidentified
