"""Normal families of vectors and of complex numbers."""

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
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import static
from expfam_jax.data.arrays import read_size
from expfam_jax.family import Distribution
from expfam_jax.named.base import ParamDict, Params, State
from expfam_jax.named.closed import Closed, Sample
from expfam_jax.named.conditioning import MultivariateNormalDistribution
from expfam_jax.named.constraints import COMPLEX, POSITIVE, REAL, Constraint, constrain_positive_definite
from expfam_jax.named.symmetric import (
    as_matrix_size,
    eta_to_precision,
    format_entry_names,
    pack_triangle,
    precision_to_eta,
    transform_scatter_noise,
    unpack_triangle,
)
from expfam_jax.sampling.rejection import draw_normal
from expfam_jax.special.gamma import LOG_TAU
from expfam_jax.supports import Complex, Real, Support


class _CorrelatedNormal(Closed):
    """A normal family with a full covariance matrix.

    x is `location + cov_factor @ z` for standard normal z, and `whitening` is the inverse of `cov_factor`.
    """

    dim: int = static(init=False)

    def _to_conventional(self, location: Array, cov: Array) -> ParamDict:
        """Return the conventional parameters."""
        return {"mean": location, "cov": cov}

    def _names(self) -> tuple[str, ...]:
        return *(f"x[{j}]" for j in range(self.dim)), *format_entry_names("x[{}] x[{}]", self.dim)

    def _of_eta(self, eta: Array) -> ParamDict:
        whitening = (precision_factor := cholesky(eta_to_precision(eta[self.dim :]))).T
        cov_factor = invert_lower_triangular(precision_factor).T
        location, cov = dot(cov_factor, dot(cov_factor.T, eta[: self.dim])), dot(cov_factor, cov_factor.T)
        is_valid = jnp.all(jnp.isfinite(location) & jnp.isfinite(jnp.diagonal(cov)))
        return {
            "location": location,
            "cov_factor": cov_factor,
            "whitening": whitening,
            "valid": is_valid,
            **self._to_conventional(location, cov),
        }

    def _derive_params(self, location: Array, cov: Array) -> ParamDict:
        """Return eta and the derived attributes of `Params`."""
        cov_factor = cholesky(cov)
        whitening = invert_lower_triangular(cov_factor)
        eta = jnp.append(
            dot(whitening.T, dot(whitening, location)), precision_to_eta(dot(whitening.T, whitening))
        )
        return {"location": location, "cov_factor": cov_factor, "whitening": whitening, "eta": eta}

    def _divergence(self, t: Array, centre: Array) -> Array:
        return jnp.outer(t - centre, t - centre)

    def _reduce_sample(self, sample: Sample) -> tuple[Any, Any, Array]:
        """Compute the covariance by one matrix product, without an outer product for each observation."""
        centre = self._compute_centre(sample)
        offsets = sample.x - centre
        return centre, dot(offsets.T * sample.weights, offsets), jnp.zeros((), centre.dtype)

    def _moments(self, centre: Array, spread: Array) -> Array:
        return jnp.append(centre, pack_triangle(spread + jnp.outer(centre, centre)))

    def _located(self, moments: Array) -> tuple[Array, Array]:
        centre = moments[: self.dim]
        return centre, unpack_triangle(moments[self.dim :]) - jnp.outer(centre, centre)

    def _expected(self, m: Params) -> tuple[Array, Array]:
        return m.location, dot(m.cov_factor, m.cov_factor.T)

    def _log_partition(self, m: Params) -> Array:
        squared_norm = jnp.sum(dot(m.cov_factor.T, m.eta[: self.dim]) ** 2)
        return (squared_norm + compute_log_determinant(m.cov_factor) + self.dim * LOG_TAU) / 2

    def _log_density(self, m: Params, x: Array) -> Array:
        squared_distance = jnp.sum(dot(x - m.location, m.whitening.T) ** 2)
        return -(squared_distance + compute_log_determinant(m.cov_factor) + self.dim * LOG_TAU) / 2

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        return self._log_density(m, centre) - jnp.sum(dot(m.whitening, spread) * m.whitening) / 2

    def _entropy(self, m: Params) -> Array:
        return (compute_log_determinant(m.cov_factor) + self.dim * (LOG_TAU + 1)) / 2

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        is_regular = _compute_max_variance_inflation(spread) * get_precision().eps < 1 / (16 * self.dim)
        return self._to_conventional(centre, jnp.where(is_regular, (spread + spread.T) / 2, jnp.nan))

    def _is_inaccurate(self, m: Params) -> Any:
        return (
            _compute_max_variance_inflation(dot(m.cov_factor, m.cov_factor.T)) * get_precision().eps
            > get_precision().max_rounding_error
        )

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        cov = dot(m.cov_factor, m.cov_factor.T) + transform_scatter_noise(m.cov_factor, noise[self.dim :])
        return self._to_conventional(m.location + dot(m.cov_factor, noise[: self.dim]), cov)

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return m.location, jnp.sum(m.cov_factor**2, axis=1)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        noise = draw_normal(key, (*shape, self.dim))
        return m.location + jnp.einsum("...ij,...j->...i", m.cov_factor, noise, precision="highest")


def _compute_max_variance_inflation(cov: Array) -> Array:
    """Return the largest ratio of an entry's variance to its variance given the other entries."""
    return jnp.max(jnp.diagonal(cov) * jnp.diagonal(invert_positive_definite(cov)))


class MultivariateNormal(Closed):
    """The multivariate normal family. Its distributions have `condition` and `marginal` methods.

        p(x) = exp(-(x - mean)^T cov^-1 (x - mean) / 2) / sqrt(det(2 pi cov))

    The statistics are x followed by the second-order terms in the table. The parameters are `mean`, of shape
    `(*batch, dim)`, and the one in the table.

    | `covariance` | second-order statistics | parameter |
    | --- | --- | --- |
    | "full" | the upper triangle of x x^T in row order | `cov`, of shape `(*batch, dim, dim)` |
    | "diagonal" | the square of each entry | `variance`, of shape `(*batch, dim)` |
    | "isotropic" | the sum of the squares | `variance`, of shape `batch` |

    Args:
        dim: the length of a point.
        covariance: the structure of the covariance matrix.

    Raises:
        ValueError: if `covariance` is not in the table, or if `dim` is not a positive integer or exceeds
            1,024 with a full covariance.

    Examples:
        >>> joint = ef.named.MultivariateNormal(2).from_params(mean=[0, 0], cov=[[1, 0.5], [0.5, 1]])
        >>> print(joint.condition([0], [2.0]).params["mean"])
        [1.]
    """

    dim: int = static()
    covariance: str = static(default="full")

    def __new__(cls, dim: int = 0, covariance: str = "full") -> Any:
        subclasses: dict[str, Any] = {
            "full": _FullCovariance,
            "diagonal": _DiagonalCovariance,
            "isotropic": _IsotropicCovariance,
        }
        if covariance not in subclasses:
            raise ValueError(f"covariance must be one of {list(subclasses)}, but is {covariance!r}.")
        return object.__new__(subclasses[covariance] if cls is MultivariateNormal else cls)

    def __post_init__(self) -> None:
        self._set(
            dim=as_matrix_size(self.dim) if self.covariance == "full" else read_size(self.dim, "dim", 1)
        )
        super().__post_init__()

    def _support(self) -> Support:
        return Real(self.dim)

    def _build_distribution(self, state: State) -> Distribution:
        return MultivariateNormalDistribution._from_state(self, state)

    def __repr__(self) -> str:
        suffix = "" if self.covariance == "full" else f", covariance={self.covariance!r}"
        return f"MultivariateNormal(dim={self.dim}{suffix})"


class _FullCovariance(MultivariateNormal, _CorrelatedNormal):
    def _constraints(self) -> dict[str, Constraint]:
        return {"mean": REAL.broadcast_to(self.dim), "cov": constrain_positive_definite(self.dim)}

    def _of_params(self, mean: Array, cov: Array) -> ParamDict:
        return self._derive_params(mean, cov)

    def _compute_estimate_variances(self, m: Params) -> ParamDict:
        variances = jnp.diagonal(m.cov)
        return {"mean": variances, "cov": m.cov**2 + jnp.outer(variances, variances)}


class _DiagonalCovariance(MultivariateNormal):
    def _pool_squares(self, squares: Array) -> Array:
        """Reduce `squares`, which has a term for each entry of x, to a term for each variance parameter."""
        return squares

    def _names(self) -> tuple[str, ...]:
        return tuple(f"x[{j}]{power}" for power in ("", "^2") for j in range(self.dim))

    def _constraints(self) -> dict[str, Constraint]:
        return {"mean": REAL.broadcast_to(self.dim), "variance": POSITIVE.broadcast_to(self.dim)}

    def _of_eta(self, eta: Array) -> ParamDict:
        variance = -0.5 / eta[self.dim :].reshape(self._constraints()["variance"].shape)
        return {"mean": eta[: self.dim] * variance, "variance": variance}

    def _of_params(self, mean: Array, variance: Array) -> ParamDict:
        return {"eta": jnp.append(mean / variance, -0.5 / variance)}

    def _divergence(self, t: Array, centre: Array) -> Array:
        return self._pool_squares((t - centre) ** 2)

    def _moments(self, centre: Array, spread: Array) -> Array:
        return jnp.append(centre, self._pool_squares(centre**2) + spread)

    def _located(self, moments: Array) -> tuple[Array, Array]:
        squares = self._pool_squares(moments[: self.dim] ** 2)
        return moments[: self.dim], moments[self.dim :].reshape(squares.shape) - squares

    def _expected(self, m: Params) -> tuple[Array, Array]:
        return m.mean, m.variance * self._pool_squares(jnp.ones_like(m.mean))

    def _log_partition(self, m: Params) -> Array:
        return jnp.sum(m.eta[: self.dim] ** 2 * m.variance + jnp.log(m.variance) + LOG_TAU) / 2

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        logs = jnp.broadcast_to(jnp.log(m.variance) + LOG_TAU, self.dim)
        return -(jnp.sum((self._divergence(centre, m.mean) + spread) / m.variance) + jnp.sum(logs)) / 2

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        return {"mean": centre, "variance": spread / self._pool_squares(jnp.ones_like(centre))}

    def _compute_estimate_variances(self, m: Params) -> ParamDict:
        ones = jnp.ones_like(m.mean)
        return {"mean": m.variance * ones, "variance": 2 * m.variance**2 / self._pool_squares(ones)}

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        shifts = {"mean": noise[: self.dim], "variance": noise[self.dim :].reshape(m.variance.shape)}
        return {
            name: getattr(m, name) + jnp.sqrt(variance) * shifts[name]
            for name, variance in self._compute_estimate_variances(m).items()
        }

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return m.mean, jnp.broadcast_to(m.variance, self.dim)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        std = jnp.sqrt(m.variance).reshape(*m.mean.shape[:-1], -1)
        return m.mean + std * draw_normal(key, (*shape, self.dim))


class _IsotropicCovariance(_DiagonalCovariance):
    def _pool_squares(self, squares: Array) -> Array:
        return jnp.sum(squares)

    def _names(self) -> tuple[str, ...]:
        return *(f"x[{j}]" for j in range(self.dim)), "|x|^2"

    def _constraints(self) -> dict[str, Constraint]:
        return {"mean": REAL.broadcast_to(self.dim), "variance": POSITIVE}


class ComplexNormal(_CorrelatedNormal):
    """The complex normal family: the real and imaginary parts of z are jointly normal.

        (re, im) ~ Normal((Re mean, Im mean), cov)
        cov = [[variance + Re c, Im c], [Im c, variance - Re c]] / 2,    c = pseudo_variance

    The statistics are (re, im, re^2, re im, im^2). The parameters are the complex `mean`; `variance`, which
    is E|z - mean|^2; and the complex `pseudo_variance`, which is E(z - mean)^2 and has a modulus below
    `variance`. A pseudo-variance of 0 gives the circularly symmetric distribution.

    The standard error of a complex parameter is complex: its real and imaginary parts are the standard errors
    of the parameter's real and imaginary parts.

    Examples:
        >>> print(ef.named.ComplexNormal().from_params(mean=1 + 2j, variance=1, pseudo_variance=0).mean())
        (1+2j)
    """

    dim: int = static(init=False, default=2)

    def _support(self) -> Support:
        return Complex()

    def _names(self) -> tuple[str, ...]:
        return "re", "im", "re^2", "re im", "im^2"

    def _constraints(self) -> dict[str, Constraint]:
        bounded = COMPLEX._replace(description="smaller in modulus than variance")
        return {"mean": COMPLEX, "variance": POSITIVE, "pseudo_variance": bounded}

    def _check_constraints(self, m: Params) -> ParamDict:
        return super()._check_constraints(m) | {"pseudo_variance": jnp.abs(m.pseudo_variance) < m.variance}

    def _to_conventional(self, location: Array, cov: Array) -> ParamDict:
        pseudo_variance = Complex().decode(jnp.stack([cov[0, 0] - cov[1, 1], 2 * cov[0, 1]]))
        return {
            "mean": Complex().decode(location),
            "variance": jnp.trace(cov),
            "pseudo_variance": pseudo_variance,
        }

    def _of_params(self, mean: Array, variance: Array, pseudo_variance: Array) -> ParamDict:
        real, imaginary = pseudo_variance.real, pseudo_variance.imag
        cov = jnp.array([[variance + real, imaginary], [imaginary, variance - real]]) / 2
        return self._derive_params(jnp.stack([mean.real, mean.imag]), cov)

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return m.location, m.variance
