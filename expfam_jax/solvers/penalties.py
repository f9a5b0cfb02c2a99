"""Ridge, lasso and elastic-net penalties, and the step that gives their exact zeros."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from expfam_jax.core.linalg import dot, solve_positive_definite
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Function, Pytree, is_traced, static
from expfam_jax.data import frames
from expfam_jax.data.alignment import Labels, stack_entries
from expfam_jax.data.arrays import read_floats
from expfam_jax.data.types import NamedValues

# A gradient must exceed its threshold by this many times eps to activate an entry, so that rounding error
# cannot make the active set cycle.
_ENTRY_EPS_MULTIPLE = 64
_MAX_STEPS_PER_ENTRY = 8


class ElasticNet(Pytree):
    """The penalty `strength * (l1_ratio * |b|_1 + (1 - l1_ratio) / 2 * |b|^2)`, added to the mean loss.

    Args:
        strength: a number, or a vector with one for each parameter, which a dict or a pandas Series gives
            by name. 0 leaves a parameter unpenalized.
        l1_ratio: 1 for the lasso, 0 for ridge, or a number between.

    Raises:
        ValueError: if `strength` is negative or not finite, or if `l1_ratio` is not from 0 to 1.

    Examples:
        >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]))
        >>> print(ef.fit(coin, [0, 1, 1], penalty=ef.ElasticNet(0.2, l1_ratio=1)).eta)
        [0.]
    """

    strength: Any
    l1_ratio: Any
    _labels: Labels | None = static(default=None)

    def __init__(self, strength: NamedValues, l1_ratio: ArrayLike) -> None:
        entries = frames.get_named_entries(strength)
        labels = Labels.from_value(strength) if entries else None
        values = read_floats(stack_entries(entries, "strength") if entries else strength, "strength")
        ratio = read_floats(l1_ratio, "l1_ratio")
        if values.ndim > 1 or not (is_traced(values) or np.all((values >= 0) & (values < np.inf))):
            raise ValueError(
                f"strength must be a number or a vector, finite and not negative, but is {values}."
            )
        if ratio.ndim or not (is_traced(ratio) or 0 <= ratio <= 1):
            raise ValueError(f"l1_ratio must be a number from 0 to 1, but is {ratio}.")
        self._set(strength=values, l1_ratio=ratio, _labels=labels)

    @property
    def _thresholds(self) -> Array:
        """The coefficient of each absolute value."""
        return self.strength * self.l1_ratio

    def _compute_ridge(self, vector: Array) -> Array:
        return jnp.sum(self.strength * (1 - self.l1_ratio) * vector**2) / 2

    def _rescale(self, units: Array, factor: Array | float) -> "ElasticNet":
        """Return `factor` times this penalty, as a function of the parameters divided by `units`."""
        thresholds = factor * self._thresholds * units
        strength = thresholds + factor * (self.strength - self._thresholds) * units**2
        return self._replace(strength=strength, l1_ratio=thresholds / jnp.where(strength > 0, strength, 1))


def align_penalty(penalty: object, names: Sequence[str], *, generated_names: bool = False) -> ElasticNet:
    """Check `penalty`, and put strengths that were given by name in the order of the parameters' `names`."""
    if not isinstance(penalty, ElasticNet):
        raise TypeError(f"penalty must be an ef.ElasticNet, but is of type {type(penalty).__name__}.")
    if penalty._labels is not None:
        indices = penalty._labels.match_names(
            names, "the penalty's strength", generated_names=generated_names
        )
        strength = penalty.strength if indices is None else penalty.strength[np.array(indices)]
        penalty = penalty._replace(strength=strength, _labels=None)
    if penalty.strength.shape not in ((), (len(names),)):
        raise ValueError(
            f"There are {len(names)} parameters, but the penalty has {len(penalty.strength)} strengths."
        )
    return penalty


class Regularizer(Pytree):
    """The terms that a fit adds to the mean negative log likelihood of n observations."""

    log_prior: Function | None
    penalty: ElasticNet | None

    def compute_smooth_value(self, vector: Array, n: Array | float) -> Array:
        """Return the ridge term minus the log prior over `n`."""
        value = jnp.zeros((), vector.dtype) if self.penalty is None else self.penalty._compute_ridge(vector)
        return value if self.log_prior is None else value - self.log_prior(vector) / n

    def compute_value(self, vector: Array, n: Array | float) -> Array:
        """Return the smooth value plus the L1 term."""
        l1_term = 0 if self.penalty is None else jnp.sum(self.penalty._thresholds * jnp.abs(vector))
        return self.compute_smooth_value(vector, n) + l1_term

    def get_active_mask(self, vector: Array) -> Array:
        """Return which entries of `vector` are not held at zero by the L1 term."""
        return (vector != 0) | (True if self.penalty is None else self.penalty._thresholds == 0)

    def rescale_penalty(self, units: Array, factor: Array | float) -> "Regularizer":
        """Multiply the penalty by `factor`, and make it a function of the parameters divided by `units`."""
        return self._replace(penalty=self.penalty and self.penalty._rescale(units, factor))


def compute_ridge_curvature(regularizer: Regularizer | None, like: Array) -> Array:
    """Return what the penalty adds to the diagonal of the Hessian, as a vector `like` the parameters."""
    penalty = None if regularizer is None else regularizer.penalty
    return jnp.zeros_like(like) if penalty is None else jax.grad(penalty._compute_ridge)(jnp.ones_like(like))


def restrict_matrix(active_mask: Array, matrix: Array) -> Array:
    """Return `matrix`, with the rows and columns outside `active_mask` replaced by those of the identity."""
    identity = jnp.eye(len(active_mask), dtype=matrix.dtype)
    return jnp.where(active_mask & active_mask[:, None], matrix, identity)


class _ActiveSetState(NamedTuple):
    point: Array
    signs: Array
    converged: Array
    step_count: Array | int


def minimize_l1_quadratic(origin: Array, gradient: Array, hessian: Array, thresholds: Array) -> Array:
    """Return the point that minimizes a quadratic model around `origin`, plus `thresholds · |point|`.

    Each step solves exactly for one pattern of signs, so an ill-conditioned `hessian` does not slow it.
    """
    is_unpenalized = jnp.broadcast_to(thresholds == 0, origin.shape)
    compute_gradient = lambda point: gradient + dot(hessian, point - origin)

    def take_step(last: _ActiveSetState) -> _ActiveSetState:
        is_active = is_unpenalized | (last.signs != 0)
        rhs = jnp.where(is_active, compute_gradient(last.point) + thresholds * last.signs, 0)
        step = -solve_positive_definite(restrict_matrix(is_active, hessian), rhs)
        is_crossing = ~is_unpenalized & (last.signs * (last.point + step) < 0)
        fractions = jnp.where(is_crossing, -last.point / step, 1)
        is_leaving = is_crossing & (fractions <= jnp.min(fractions))
        point = jnp.where(is_leaving, 0, last.point + jnp.min(fractions) * step)
        new_gradient = compute_gradient(point)
        is_steep = jnp.abs(new_gradient) > thresholds * (1 + _ENTRY_EPS_MULTIPLE * get_precision().eps)
        is_entering = ~jnp.any(is_crossing) & ~is_active & is_steep
        signs = jnp.where(is_entering, -jnp.sign(new_gradient), jnp.where(is_leaving, 0, last.signs))
        return _ActiveSetState(point, signs, ~jnp.any(is_crossing | is_entering), last.step_count + 1)

    max_step_count = _MAX_STEPS_PER_ENTRY * (len(origin) + 1)
    should_continue = lambda last: ~last.converged & (last.step_count < max_step_count)
    first = _ActiveSetState(origin, jnp.sign(origin), jnp.array(False), 0)
    return lax.while_loop(should_continue, take_step, first).point
