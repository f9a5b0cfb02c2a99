"""The bounds that a link puts on the linear predictor z, and the log barrier that enforces them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.regression.data import Data, sum_weighted
from expfam_jax.regression.model import Model
from expfam_jax.regression.response import Response, RowDerivatives

# The barrier is quadratic within this fraction of the slack that a row with a multiplier of 1 would have.
_RELATIVE_MARGIN = 1e-3


class Constraints(NamedTuple):
    """The interval in which z must lie at every row. A bound may be infinite."""

    lower: Array
    upper: Array
    interior: Array
    """A z inside the interval that fits all the rows."""

    @classmethod
    def from_data(cls, response: Response, data: Data) -> "Constraints":
        """Build the constraints for a response that `has_bounds`, and cleaned data."""
        return lax.stop_gradient(
            cls(*response.compute_bounds(data), response.compute_pooled_predictor(data)[0])
        )

    @property
    def typical_slack(self) -> Array:
        """A typical distance from the bounds."""
        slack = self.compute_slack(self.interior)
        return jnp.where((slack > 0) & (slack < jnp.inf), slack, 1)

    def compute_slack(self, z: Array) -> Array:
        """Return the distance to the nearer bound, which is negative outside the interval."""
        return jnp.minimum(z - self.lower, self.upper - z)

    def is_near_bound(self, z: Array) -> Array:
        """Return whether z is so near a bound that the constraint may be active."""
        return self.compute_slack(z) < get_precision().eps ** 0.25 * self.typical_slack


def count_rows_near_bounds(model: Model, constraints: Constraints, params: Array, data: Data) -> Array:
    """Count the rows of nonzero weight whose constraint may be active."""
    return jnp.sum(constraints.is_near_bound(model.compute_predictors(params, data)[0]) & (data.weights != 0))


def compute_feasible_predictors(model: Model, params: Array, data: Data) -> Array:
    """Return z, moved onto a bound where it is outside by no more than rounding error."""
    z = model.compute_predictors(params, data)
    if not model.response.has_bounds:
        return z
    magnitudes = dot(jnp.abs(model.prepend_constant(data.X)), jnp.abs(params)) + jnp.abs(
        model.get_offsets(data)
    )
    tolerance = get_precision().eps ** 0.6 * jnp.max(jnp.where(jnp.isfinite(magnitudes), magnitudes, 0))
    shift = lax.stop_gradient(jnp.clip(z, *model.response.compute_bounds(data)) - z)
    return z + jnp.where(jnp.abs(shift) <= tolerance, shift, 0)


class Barrier(NamedTuple):
    """A convex term for each row, which grows as `-level * scale * log(slack)` near a bound.

    It is zero beyond `constraints.typical_slack`, so it does not drive coefficients to infinity. Within
    `margin` of a bound, and outside it, a row's loss is continued as a quadratic. So the start need not be
    feasible, and the feasible set need not have an interior.
    """

    constraints: Constraints
    scale: Array
    """The change of a row's loss over a distance of `constraints.typical_slack`, roughly."""
    level: Array

    @classmethod
    def from_data(cls, response: Response, data: Data) -> "Barrier":
        """Build the barrier at level 1."""
        constraints = Constraints.from_data(response, data)
        information, weight = data.reduce_blocks(_sum_information, response, constraints.interior)
        return cls(constraints, constraints.typical_slack**2 * information / weight, jnp.ones_like(weight))

    @property
    def margin(self) -> Array:
        """The slack below which the loss is quadratic. It exceeds the rounding error of z."""
        unit, interior = self.constraints.typical_slack, self.constraints.interior
        return jnp.maximum(
            _RELATIVE_MARGIN * self.level * unit, 8 * get_precision().eps * (unit + jnp.abs(interior))
        )

    def compute_derivatives(self, response: Response, z: Array, data: Data) -> RowDerivatives:
        """Add the barrier to the loss of `response`. `expected` is a positive substitute for `observed`."""
        lower, upper, unit = self.constraints.lower, self.constraints.upper, self.constraints.typical_slack
        inside = jnp.clip(z, lower + self.margin, upper - self.margin)
        loss, gradient, expected, observed = response.compute_derivatives(inside, data)
        if observed is None:
            compute_gradient = lambda z: response.compute_derivatives(z, data).gradient
            observed = jax.jvp(compute_gradient, (inside,), (jnp.ones_like(z),))[1][None]
        expected = jnp.maximum(observed, jnp.maximum(self.level, get_precision().eps) * expected)
        for sign, slack in (1, inside[0] - lower), (-1, upper - inside[0]):
            ratio, weight = jnp.minimum(slack / unit, 1), self.level * self.scale
            loss += weight * (-jnp.log(ratio) - (1 - ratio) * (3 - ratio) / 2)
            gradient -= sign * weight / unit * (1 - ratio) ** 2 / ratio
            hessian = weight / unit**2 * (ratio**-2 - 1)
            expected, observed = expected + hessian, observed + hessian
        excess = (z - inside)[0]
        loss += excess * (gradient[0] + expected[0, 0] * excess / 2)
        observed = jnp.where(excess == 0, observed, expected)
        return RowDerivatives(loss, gradient + expected[0] * excess, expected, observed)

    def is_active(self, z: Array, previous_z: Array) -> Array:
        """Return whether each row's slack vanishes with the level, given z at the previous level."""
        slack, previous_slack = map(self.constraints.compute_slack, (z, previous_z))
        return (slack < previous_slack / 2) & (slack < self.constraints.typical_slack / 10) | (
            slack < 4 * self.margin
        )


def _sum_information(response: Response, z: Array, data: Data) -> tuple[Array, Array]:
    information = response.approximate_derivatives(jnp.full((1, len(data.X)), z), data).expected[0, 0]
    return sum_weighted(data.weights, information), jnp.sum(data.weights)
