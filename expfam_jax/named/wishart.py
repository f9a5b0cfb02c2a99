"""Families of positive definite matrices: Wishart and inverse Wishart."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.cholesky import (
    cholesky,
    compute_log_determinant,
    invert_lower_triangular,
    invert_positive_definite,
)
from expfam_jax.core.linalg import dot
from expfam_jax.core.pytree import static
from expfam_jax.named.base import ParamDict, Params
from expfam_jax.named.closed import Closed
from expfam_jax.named.constraints import Constraint, constrain_above, constrain_positive_definite
from expfam_jax.named.symmetric import (
    as_matrix_size,
    eta_to_precision,
    format_entry_names,
    pack_triangle,
    precision_to_eta,
    transform_scatter_noise,
    unpack_triangle,
)
from expfam_jax.sampling.continuous import draw_bartlett_factor
from expfam_jax.solvers.roots import find_increasing_root
from expfam_jax.special.elementary import compute_gamma_divergence, elementwise_grad
from expfam_jax.special.gamma import matrix_gamma_excess
from expfam_jax.supports import PositiveDefinite, Support


class WishartBase(Closed):
    """A family in which t includes a Wishart matrix.

    Its `Params` include the `shape` of that matrix, which is df / 2, and its mean, `mean_matrix`.
    """

    dim: int = static(init=False)

    def _compute_matrix_divergence(self, matrix: Array, centre: Array) -> Array:
        """Return tr R - dim - log det R, for R = centre^-1 matrix."""
        centre_factor, factor = cholesky(centre), cholesky(matrix)
        off_diagonal = jnp.tril(dot(invert_lower_triangular(centre_factor), factor - centre_factor), -1)
        return jnp.sum(
            compute_gamma_divergence(jnp.diagonal(factor) ** 2, jnp.diagonal(centre_factor) ** 2)
        ) + jnp.sum(off_diagonal**2)

    def _compute_mean_log_det(self, centre: Array, spread: Array | float = 0) -> Array:
        """Return the mean log determinant of a sample with this `centre` and `spread`."""
        return compute_log_determinant(cholesky(centre)) - spread

    def _compute_gamma_excess(self, shape: Array) -> Array:
        return matrix_gamma_excess(self.dim, shape)

    def _compute_expected_divergence(self, shape: Array) -> Array:
        """Return the expected value of `_compute_matrix_divergence` from the mean."""
        return -elementwise_grad(self._compute_gamma_excess)(shape)

    def _compute_wishart_log_partition(self, m: Params) -> Array:
        return self._compute_gamma_excess(m.shape) + m.shape * (
            self._compute_mean_log_det(m.mean_matrix) - self.dim
        )

    def _compute_wishart_kernel(self, m: Params, centre: Array, spread: Array, power: float) -> Array:
        """Return the mean log density, where the base measure contributes the determinant to this `power`."""
        loss = m.shape * (
            self._compute_matrix_divergence(centre, m.mean_matrix) + spread
        ) + self._compute_gamma_excess(m.shape)
        return power * self._compute_mean_log_det(centre, spread) - loss

    def _estimate_shape(self, spread: Array) -> Array:
        """Return the maximum-likelihood shape, at which the expected divergence equals `spread`."""
        min_shape, target = (self.dim - 1) / 2, jnp.log(jnp.where(spread > 0, spread, jnp.nan))
        compute_residual = lambda u, target: (
            target - jnp.log(self._compute_expected_divergence(min_shape + jnp.exp(u)))
        )
        return min_shape + jnp.exp(
            find_increasing_root(compute_residual, math.log(self.dim * (self.dim + 1) / 4) - target, target)
        )

    def _perturb_wishart(self, m: Params, noise: Array) -> tuple[Array, Array]:
        """Return the shape and the mean matrix, perturbed by `noise` as in `_perturbed`."""
        shape = m.shape + noise[0] / jnp.sqrt(-elementwise_grad(self._compute_expected_divergence)(m.shape))
        return shape, m.mean_matrix + transform_scatter_noise(cholesky(m.mean_matrix), noise[1:]) / jnp.sqrt(
            2 * m.shape
        )

    def _sample_wishart_factors(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        """Draw the Cholesky factors of Wishart matrices."""
        factor = _vectorize_matrix_function(cholesky)(m.mean_matrix / (2 * m.shape[..., None, None]))
        return dot(factor, draw_bartlett_factor(key, shape, self.dim, 2 * m.shape))


_vectorize_matrix_function = functools.partial(jnp.vectorize, signature="(n,n)->(n,n)")


invert_triangular_batch = _vectorize_matrix_function(invert_lower_triangular)
"""Invert each matrix in a batch of lower triangular matrices."""


class Wishart(WishartBase):
    """The Wishart family of symmetric positive definite matrices.

        p(x) = det(x)^((df - dim - 1) / 2) exp(-tr(scale^-1 x) / 2) / Z
        Z = det(2 scale)^(df / 2) Gamma_dim(df / 2)

    The statistics are log det x and the upper triangle of x in row order. The parameters are the degrees of
    freedom `df`, which is above dim - 1, and the positive definite `scale`, of shape `(*batch, dim, dim)`.

    Args:
        dim: the number of rows of a point.

    Raises:
        ValueError: if `dim` is not an integer from 1 to 1,024.

    Examples:
        >>> print(ef.named.Wishart(2).from_params(df=3.0, scale=jnp.eye(2)).mean())
        [[3. 0.]
         [0. 3.]]
    """

    dim: int = static()
    _sign = 1

    def __post_init__(self) -> None:
        self._set(dim=as_matrix_size(self.dim))
        super().__post_init__()

    def _support(self) -> Support:
        return PositiveDefinite(self.dim)

    def _names(self) -> tuple[str, ...]:
        return "log det x", *format_entry_names("x[{}, {}]" if self._sign > 0 else "inv(x)[{}, {}]", self.dim)

    def _constraints(self) -> dict[str, Constraint]:
        return {"df": constrain_above(self.dim - 1), "scale": constrain_positive_definite(self.dim)}

    def _to_conventional(self, shape: Array, mean_matrix: Array) -> ParamDict:
        """Return the conventional parameters."""
        return {"df": 2 * shape, "scale": self._linear(mean_matrix / (2 * shape))}

    def _of_eta(self, eta: Array) -> ParamDict:
        shape = self._sign * (eta[0] + (self.dim + 1) / 2)
        mean_matrix = 2 * shape * invert_positive_definite(eta_to_precision(eta[1:]))
        return {"shape": shape, "mean_matrix": mean_matrix, **self._to_conventional(shape, mean_matrix)}

    def _of_params(self, df: Array, scale: Array) -> ParamDict:
        wishart_scale = self._linear(scale)
        eta = jnp.append(
            (self._sign * df - self.dim - 1) / 2, precision_to_eta(invert_positive_definite(wishart_scale))
        )
        return {"eta": eta, "shape": df / 2, "mean_matrix": df * wishart_scale}

    def _divergence(self, t: Array, centre: Array) -> Array:
        return self._compute_matrix_divergence(t, centre)

    def _moments(self, centre: Array, spread: Array) -> Array:
        return jnp.append(self._sign * self._compute_mean_log_det(centre, spread), pack_triangle(centre))

    def _located(self, moments: Array) -> tuple[Array, Array]:
        centre = unpack_triangle(moments[1:])
        return centre, self._compute_mean_log_det(centre, self._sign * moments[0])

    def _expected(self, m: Params) -> tuple[Array, Array]:
        return m.mean_matrix, self._compute_expected_divergence(m.shape)

    def _log_partition(self, m: Params) -> Array:
        return self._compute_wishart_log_partition(m)

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        return self._compute_wishart_kernel(m, centre, spread, -self._sign * (self.dim + 1) / 2)

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        return self._to_conventional(self._estimate_shape(spread), centre)

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        return self._to_conventional(*self._perturb_wishart(m, noise))

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return compute_wishart_moments(m)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        factors = self._sample_wishart_factors(m, key, shape)
        factors = factors if self._sign > 0 else invert_triangular_batch(factors).mT
        return dot(factors, factors.mT)


def compute_wishart_moments(m: Params) -> tuple[Array, Array]:
    """Return the mean and the variance of each entry of a Wishart matrix."""
    diagonal = jnp.diagonal(m.mean_matrix)
    return m.mean_matrix, (m.mean_matrix**2 + jnp.outer(diagonal, diagonal)) / (2 * m.shape)


class InverseWishart(Wishart):
    """The inverse Wishart family: the inverse of x is Wishart, with `df` and the inverse of `scale`.

        p(x) = det(x)^(-(df + dim + 1) / 2) exp(-tr(scale x^-1) / 2) / Z
        Z = det(scale / 2)^(-df / 2) Gamma_dim(df / 2)

    The statistics are log det x and the upper triangle of x^-1 in row order. The parameters are the degrees
    of freedom `df`, which is above dim - 1, and the positive definite `scale`, of shape `(*batch, dim, dim)`.

    Args:
        dim: the number of rows of a point.

    Raises:
        ValueError: if `dim` is not an integer from 1 to 1,024.

    Examples:
        >>> print(ef.named.InverseWishart(2).from_params(df=5.0, scale=jnp.eye(2)).mean())
        [[0.5 0. ]
         [0.  0.5]]
    """

    _sign = -1

    def _linear(self, x: Array) -> Any:
        return invert_positive_definite(x)

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        excess_df, diagonal = m.df - self.dim, jnp.diagonal(m.scale)
        squares = (excess_df + 1) * m.scale**2 + (excess_df - 1) * jnp.outer(diagonal, diagonal)
        # An infinite mean has a sign only on the diagonal, and the variance requires a finite mean.
        divergent_mean = jnp.where(jnp.eye(self.dim, dtype=bool), jnp.inf, jnp.nan)
        mean = jnp.where(excess_df > 1, m.scale / jnp.where(excess_df > 1, excess_df - 1, 1), divergent_mean)
        divisor = jnp.where(excess_df > 3, excess_df * (excess_df - 1) ** 2 * (excess_df - 3), 1)
        return mean, jnp.where(excess_df > 3, squares / divisor, jnp.inf)
