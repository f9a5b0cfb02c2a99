"""The joint distributions of a normal mean and its precision: normal-gamma and normal-Wishart."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.cholesky import cholesky, invert_lower_triangular, invert_positive_definite
from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import static
from expfam_jax.named.base import ParamDict, Params
from expfam_jax.named.constraints import (
    POSITIVE,
    REAL,
    Constraint,
    constrain_above,
    constrain_positive_definite,
)
from expfam_jax.named.symmetric import (
    as_matrix_size,
    eta_to_precision,
    format_entry_names,
    pack_triangle,
    precision_to_eta,
    unpack_triangle,
)
from expfam_jax.named.wishart import WishartBase, compute_wishart_moments, invert_triangular_batch
from expfam_jax.sampling.rejection import draw_normal
from expfam_jax.special.gamma import LOG_TAU
from expfam_jax.supports import Positive, PositiveDefinite, Product, Real, Support


def _solve_location(precision: Array, product: Array) -> Array:
    """Return mu from the `precision` P and the `product` P mu."""
    inverse = invert_lower_triangular(cholesky(precision))
    return dot(inverse.T, dot(inverse, product))


class _MeanAndPrecision(WishartBase):
    """A family in which P is Wishart, and mu given P is normal with mean `location` and precision count P.

    t is (P, P mu). `spread` has two entries: the mean divergence of P, and the mean squared distance of mu in
    the metric P.
    """

    def _to_conventional(self, location: Array, count: Array, shape: Array, mean_matrix: Array) -> ParamDict:
        """Return the conventional parameters."""
        return {"mean": location, "count": count, "df": 2 * shape, "scale": mean_matrix / (2 * shape)}

    def _of_eta(self, eta: Array) -> ParamDict:
        matrix, vector, last = jnp.split(eta[1:], [self.size - self.dim - 2, self.size - 2])
        shape, count = eta[0] + self.dim / 2, -2 * last[0]
        location = vector / count
        mean_matrix = (
            2 * shape * invert_positive_definite(eta_to_precision(matrix) - jnp.outer(vector, location))
        )
        return {
            "location": location,
            "shape": shape,
            "mean_matrix": mean_matrix,
            **self._to_conventional(location, count, shape, mean_matrix),
        }

    def _derive_params(self, location: Array, count: Array, shape: Array, mean_matrix: Array) -> ParamDict:
        """Return eta and the derived attributes of `Params`."""
        matrix = 2 * shape * invert_positive_definite(mean_matrix) + count * jnp.outer(location, location)
        eta = jnp.hstack([shape - self.dim / 2, precision_to_eta(matrix), count * location, -count / 2])
        return {"eta": eta, "location": location, "shape": shape, "mean_matrix": mean_matrix}

    def _split_point(self, x: Array) -> tuple[Array, Array]:
        """Split one point into mu and P."""
        return x[: self.dim], x[self.dim :].reshape(self.dim, self.dim)

    def _linear(self, x: Array) -> Any:
        mu, precision = self._split_point(x)
        return precision, dot(precision, mu)

    def _divergence(self, t: Any, centre: Any) -> Array:
        offset = _solve_location(*t) - _solve_location(*centre)
        return jnp.stack([self._compute_matrix_divergence(t[0], centre[0]), dot(offset, dot(t[0], offset))])

    def _phi(self, x: Array) -> Array:
        (mu, precision), (_, product) = self._split_point(x), self._linear(x)
        return jnp.hstack(
            [self._compute_mean_log_det(precision), pack_triangle(precision), product, dot(mu, product)]
        )

    def _moments(self, centre: Any, spread: Array) -> Array:
        square = dot(centre[1], _solve_location(*centre)) + spread[1]
        return jnp.hstack(
            [self._compute_mean_log_det(centre[0], spread[0]), pack_triangle(centre[0]), centre[1], square]
        )

    def _located(self, moments: Array) -> tuple[Any, Array]:
        centre = unpack_triangle(moments[1 : -self.dim - 1]), moments[-self.dim - 1 : -1]
        point_moments = self._moments(centre, jnp.zeros(2, moments.dtype))
        return centre, jnp.stack([point_moments[0] - moments[0], moments[-1] - point_moments[-1]])

    def _expected(self, m: Params) -> tuple[Any, Array]:
        return (m.mean_matrix, dot(m.mean_matrix, m.location)), jnp.stack(
            [self._compute_expected_divergence(m.shape), self.dim / m.count]
        )

    def _log_partition(self, m: Params) -> Array:
        return self._compute_wishart_log_partition(m) + self.dim / 2 * (LOG_TAU - jnp.log(m.count))

    def _evaluate_kernel(self, m: Params, mu: Array, precision: Array, spread: Any) -> Array:
        """Return the mean log density of a sample with this `spread` around `mu` and `precision`."""
        squared_distance = dot(mu - m.location, dot(precision, mu - m.location)) + spread[1]
        normal_term = (self.dim * (jnp.log(m.count) - LOG_TAU) - m.count * squared_distance) / 2
        return self._compute_wishart_kernel(m, precision, spread[0], -self.dim / 2) + normal_term

    def _kernel(self, m: Params, centre: Any, spread: Array) -> Array:
        return self._evaluate_kernel(m, _solve_location(*centre), centre[0], spread)

    def _log_density(self, m: Params, x: Array) -> Array:
        return self._evaluate_kernel(m, *self._split_point(x), (0, 0))

    def _estimate(self, centre: Any, spread: Array) -> ParamDict:
        location = _solve_location(*centre)
        rounding_error = (64 * get_precision().eps) ** 2 * dot(
            jnp.abs(location), dot(jnp.abs(centre[0]), jnp.abs(location))
        )
        count = self.dim / jnp.where(spread[1] > rounding_error, spread[1], jnp.nan)
        return self._to_conventional(location, count, self._estimate_shape(spread[0]), centre[0])

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        whitening = invert_lower_triangular(cholesky(m.count * m.mean_matrix))
        count = m.count * (1 + noise[self.dim] * (2 / self.dim) ** 0.5)
        wishart = self._perturb_wishart(m, noise[self.dim + 1 :])
        return self._to_conventional(m.location + dot(noise[: self.dim], whitening), count, *wishart)

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        """Return the moments of mu, which has a Student's t distribution, followed by those of P."""
        student_df, (mean, variance) = 2 * m.shape - self.dim + 1, compute_wishart_moments(m)
        squares = 2 * m.shape / m.count * jnp.diagonal(invert_positive_definite(m.mean_matrix))
        mu_variance = jnp.where(
            student_df > 2, squares / jnp.where(student_df > 2, student_df - 2, 1), jnp.inf
        )
        return jnp.append(jnp.where(student_df > 1, m.location, jnp.nan), mean), jnp.append(
            mu_variance, variance
        )

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        keys = jax.random.split(key)
        factors = self._sample_wishart_factors(m, keys[0], shape)
        offsets = jnp.sum(
            draw_normal(keys[1], (*shape, self.dim, 1)) * invert_triangular_batch(factors), axis=-2
        )
        mu = m.location + offsets / jnp.sqrt(m.count[..., None])
        return jnp.append(mu, dot(factors, factors.mT).reshape(*shape, -1), axis=-1)


class NormalWishart(_MeanAndPrecision):
    """The normal-Wishart family of a mean vector mu and a precision matrix P.

        p(mu, P) = Normal(mu; mean, (count P)^-1) Wishart(P; df, scale)

    A point is one vector: the `dim` entries of mu, and then those of P in row order. The statistics are log
    det P, the upper triangle of P, P mu and mu^T P mu. The parameters are `mean`, of shape `(*batch, dim)`;
    `count`, which is positive; `df`, which is above dim - 1; and the positive definite `scale`, of shape
    `(*batch, dim, dim)`.

    Args:
        dim: the length of mu.

    Raises:
        ValueError: if `dim` is not an integer from 1 to 1,024.

    Examples:
        >>> prior = ef.named.NormalWishart(2).from_params(mean=[1, 2], count=1, df=4, scale=jnp.eye(2))
        >>> print(prior.mean())
        [1. 2. 4. 0. 0. 4.]
    """

    dim: int = static()

    def __post_init__(self) -> None:
        self._set(dim=as_matrix_size(self.dim))
        super().__post_init__()

    def _support(self) -> Support:
        return Product(Real(self.dim), PositiveDefinite(self.dim))

    def _names(self) -> tuple[str, ...]:
        products = [f"(P mu)[{j}]" for j in range(self.dim)]
        return "log det P", *format_entry_names("P[{}, {}]", self.dim), *products, "mu P mu"

    def _constraints(self) -> dict[str, Constraint]:
        wishart = {"df": constrain_above(self.dim - 1), "scale": constrain_positive_definite(self.dim)}
        return {"mean": REAL.broadcast_to(self.dim), "count": POSITIVE, **wishart}

    def _of_params(self, mean: Array, count: Array, df: Array, scale: Array) -> ParamDict:
        return self._derive_params(mean, count, df / 2, df * scale)


class NormalGamma(_MeanAndPrecision):
    """The normal-gamma family of a mean mu and a precision tau.

        p(mu, tau) = Normal(mu; mean, 1 / (count tau)) Gamma(tau; shape, rate)

    A point is the pair (mu, tau). The statistics are (log tau, tau, tau mu, tau mu^2). The parameters are
    `mean`, and `count`, `shape` and `rate`, which are positive.

    Examples:
        >>> print(ef.named.NormalGamma().from_params(mean=1, count=2, shape=6, rate=3).mean())
        [1. 2.]
    """

    dim: int = static(init=False, default=1)

    def _support(self) -> Support:
        return Product(Real(), Positive())

    def _names(self) -> tuple[str, ...]:
        return "log tau", "tau", "tau mu", "tau mu^2"

    def _constraints(self) -> dict[str, Constraint]:
        return {"mean": REAL, "count": POSITIVE, "shape": POSITIVE, "rate": POSITIVE}

    def _to_conventional(self, location: Array, count: Array, shape: Array, mean_matrix: Array) -> ParamDict:
        return {"mean": location[0], "count": count, "shape": shape, "rate": shape / mean_matrix[0, 0]}

    def _of_params(self, mean: Array, count: Array, shape: Array, rate: Array) -> ParamDict:
        return self._derive_params(mean[None], count, shape, (shape / rate)[None, None])

    def _log_density(self, m: Params, x: Array) -> Array:
        at_zero = jnp.where(
            m.shape > 0.5, -jnp.inf, jnp.where(m.shape < 0.5, jnp.inf, -self._log_partition(m))
        )
        return jnp.where(x[1] > 0, super()._log_density(m, jnp.where(x[1] > 0, x, 1)), at_zero)
