"""Families of directions: von Mises and von Mises-Fisher."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.autodiff import attach_jvp
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import static
from expfam_jax.data.arrays import read_size
from expfam_jax.family import Family
from expfam_jax.family.tails import look_up, transform_uniform
from expfam_jax.integration.line.queries import TailQuery
from expfam_jax.named.base import ParamDict, Params
from expfam_jax.named.closed import Closed
from expfam_jax.named.constraints import NON_NEGATIVE, REAL, Constraint, constrain_to_support
from expfam_jax.sampling.continuous import draw_polar_angle
from expfam_jax.sampling.rejection import draw_normal
from expfam_jax.solvers.roots import find_increasing_root
from expfam_jax.special.bessel import log_scaled_sphere_integral, log_sphere_integral
from expfam_jax.special.elementary import elementwise_grad
from expfam_jax.supports import Circle, Interval, Sphere, Support


class _Directional(Closed):
    """A family in which t(x) is a unit vector, and eta is `kappa` times the mean `direction`.

    `Params` built from eta also have `is_diffuse`, which is True if `kappa` is below 1.
    """

    _rounding_ulps = 256  # Wrapping an angle of many periods magnifies its relative rounding error.
    _prefers_raw_moments = True

    def _convert_direction(self, direction: Array) -> Array:
        """Convert a mean `direction` to the parameter `mu`."""
        return direction

    def _of_eta(self, eta: Array) -> ParamDict:
        kappa_squared = jnp.sum(eta**2)
        length = jnp.sqrt(jnp.where(kappa_squared == 0, 1, kappa_squared))
        direction = jnp.where(kappa_squared == 0, jnp.arange(self.size) == 0, eta / length)
        kappa = jnp.where(kappa_squared == 0, 0, length)
        return {
            "mu": self._convert_direction(direction),
            "kappa": kappa,
            "direction": direction,
            "is_diffuse": kappa_squared < 1,
        }

    def _divergence(self, t: Array, centre: Array) -> Array:
        return jnp.sum((t - centre) ** 2)

    def _moments(self, centre: Array, spread: Array) -> Array:
        return centre

    def _located(self, moments: Array) -> tuple[Array, Array]:
        return moments, 1 - jnp.sum(moments**2)

    def _compute_resultant(self, kappa: Array) -> tuple[Array, Array]:
        """Return the length R of the mean of t, and 1 - R^2 without cancellation."""
        length = 2 * kappa * _differentiate_log_partition(self.size, kappa**2)
        return length, (1 + length) * -elementwise_grad(
            functools.partial(log_scaled_sphere_integral, self.size)
        )(kappa)

    def _expected(self, m: Params) -> tuple[Array, Array]:
        centre = 2 * m.eta * _differentiate_log_partition(self.size, jnp.sum(m.eta**2))
        return centre, self._compute_resultant(m.kappa)[1]

    def _log_partition(self, m: Params) -> Array:
        return log_sphere_integral(self.size, jnp.sum(m.eta**2))

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        value = self._evaluate_at_distance(m, self._divergence(centre, m.direction) + spread)
        if not hasattr(m, "is_diffuse"):
            return value
        # At eta = 0 there is no direction, but the density still has derivatives in eta.
        return jnp.where(m.is_diffuse, jnp.sum(m.eta * centre) - self._log_partition(m), value)

    def _evaluate_at_distance(self, m: Params, squared_distance: Array) -> Array:
        """Return the log density at a point whose squared distance from the mean direction is given."""
        return -m.kappa / 2 * squared_distance - log_scaled_sphere_integral(self.size, m.kappa)

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        # A resultant of exactly 0 is perturbed, so that the estimate has a direction.
        centre += (jnp.arange(self.size) == 0) * jnp.all(centre == 0) * get_precision().tiny ** 0.25
        length = jnp.linalg.norm(centre)
        target = jnp.log(length / jnp.where(spread > 0, spread, jnp.nan))
        compute_residual = lambda u, target: (
            jnp.log(jnp.divide(*self._compute_resultant(jnp.exp(u)))) - target
        )
        kappa = jnp.exp(
            find_increasing_root(compute_residual, target + jnp.log(self.size - length**2), target)
        )
        return {"mu": self._convert_direction(centre / length), "kappa": kappa}

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        radial = jnp.sum(m.direction * noise)
        radial_variance = _compute_radial_variance(self.size, m.kappa)
        tangential = (noise - radial * m.direction) / jnp.sqrt(m.kappa * self._compute_resultant(m.kappa)[0])
        return {
            "mu": self._convert_direction(m.direction + tangential),
            "kappa": m.kappa + radial / jnp.sqrt(radial_variance),
        }

    def _sample_angles(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        """Draw the angles between samples and the mean direction."""
        angles = draw_polar_angle(key, shape, self.size, m.kappa)
        return attach_jvp(angles, functools.partial(_reparameterize_angles, self.size), angles, m.kappa)


def _differentiate_log_partition(dim: int, kappa_squared: Array) -> Array:
    """Return the derivative of the log partition in `kappa_squared`."""
    return elementwise_grad(functools.partial(log_sphere_integral, dim))(kappa_squared)


def _compute_radial_variance(dim: int, kappa: Array) -> Array:
    """Return the variance of the component of t along the mean direction."""
    return elementwise_grad(elementwise_grad(functools.partial(log_scaled_sphere_integral, dim)))(kappa)


def _reparameterize_angles(dim: int, angles: Array, kappa: Array) -> Array:
    """Recompute `angles` as quantiles at fixed probabilities, which defines their derivatives in `kappa`."""
    log_base = lambda angle: (dim - 2) * jnp.log(jnp.sin(angle)) if dim > 2 else 0.0
    distribution = Family(lambda angle: -2 * jnp.sin(angle / 2) ** 2, Interval(0, math.pi), log_base)(
        kappa[..., None]
    )
    probabilities = look_up(
        TailQuery(np.False_, log=False), jax.lax.stop_gradient(distribution), angles
    ).results
    return transform_uniform(distribution, probabilities)


class VonMises(_Directional):
    """The von Mises family of angles in radians.

        p(x) = exp(kappa cos(x - mu)) / (2 pi I_0(kappa))

    The statistics are (cos x, sin x), and eta is (kappa cos mu, kappa sin mu). The parameters are the mean
    direction `mu` and the concentration `kappa`, which is non-negative.

    Examples:
        >>> print(ef.named.VonMises().from_params(mu=0.0, kappa=2.0).eta)
        [2. 0.]
    """

    def _support(self) -> Support:
        return Circle()

    def _names(self) -> tuple[str, ...]:
        return "cos x", "sin x"

    def _constraints(self) -> dict[str, Constraint]:
        return {"mu": REAL, "kappa": NON_NEGATIVE}

    def _convert_direction(self, direction: Array) -> Array:
        return jnp.arctan2(direction[1], direction[0])

    def _of_params(self, mu: Array, kappa: Array) -> ParamDict:
        return {"eta": kappa * self._linear(mu), "direction": self._linear(mu)}

    def _linear(self, x: Array) -> Any:
        return jnp.stack([jnp.cos(x), jnp.sin(x)])

    def _log_density(self, m: Params, x: Array) -> Array:
        if hasattr(m, "is_diffuse"):
            return super()._log_density(m, x)
        return self._evaluate_at_distance(m, 4 * jnp.sin((x - m.mu) / 2) ** 2)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        keys = jax.random.split(key)
        angles = self._sample_angles(m, keys[0], shape)
        return Circle().canonicalize(
            m.mu + jnp.where(jax.random.bernoulli(keys[1], shape=shape), angles, -angles)
        )


class VonMisesFisher(_Directional):
    """The von Mises-Fisher family of unit vectors.

        p(x) = kappa^(dim/2 - 1) exp(kappa mu · x) / ((2 pi)^(dim/2) I_(dim/2 - 1)(kappa))

    The statistics are x, and eta is kappa mu. The parameters are the mean direction `mu`, a unit vector of
    shape `(*batch, dim)`, and the concentration `kappa`, which is non-negative.

    Args:
        dim: the length of a point.

    Raises:
        ValueError: if `dim` is not an integer of at least 2.

    Examples:
        >>> print(ef.named.VonMisesFisher(3).from_params(mu=[0, 0, 1], kappa=4.0).eta)
        [0. 0. 4.]
    """

    dim: int = static()

    def __post_init__(self) -> None:
        self._set(dim=read_size(self.dim, "dim", 2))
        super().__post_init__()

    def _support(self) -> Support:
        return Sphere(self.dim)

    def _names(self) -> tuple[str, ...]:
        return tuple(f"x[{j}]" for j in range(self.dim))

    def _constraints(self) -> dict[str, Constraint]:
        return {"mu": constrain_to_support(self.support, "a unit vector"), "kappa": NON_NEGATIVE}

    def _of_params(self, mu: Array, kappa: Array) -> ParamDict:
        direction = self.support.canonicalize(mu)
        return {"eta": kappa * direction, "direction": direction}

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        tangential = 2 * _differentiate_log_partition(self.dim, jnp.sum(m.eta**2))
        radial = _compute_radial_variance(self.dim, m.kappa)
        return tangential * m.eta, tangential * (1 - m.direction**2) + radial * m.direction**2

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        keys = jax.random.split(key)
        angles, noise = (
            self._sample_angles(m, keys[0], shape)[..., None],
            draw_normal(keys[1], (*shape, self.dim)),
        )
        tangential = self.support.canonicalize(
            noise - jnp.sum(noise * m.direction, axis=-1, keepdims=True) * m.direction
        )
        return self.support.canonicalize(jnp.cos(angles) * m.direction + jnp.sin(angles) * tangential)
