"""The maximum-likelihood estimate of a Dirichlet distribution, by Newton's method.

The Fisher matrix is diagonal plus rank one, so a step takes linear time.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.solvers.implicit import attach_implicit_derivatives
from expfam_jax.special.elementary import compute_gamma_divergence
from expfam_jax.special.gamma import approximate_inverse_digamma, digamma_excess, trigamma_excess

_MAX_STEP_COUNT = 100


class _Iterate(NamedTuple):
    alpha: Array
    relative_change: Array
    step_count: Array | int


def invert_fisher(alpha: Array) -> tuple[Array, Array]:
    """Return the inverse Fisher matrix as `diag(diagonal) + coefficient * outer(diagonal, diagonal)`.

    Returns:
        The pair `(diagonal, coefficient)`.
    """
    values = jnp.append(alpha, jnp.sum(alpha))
    scaled_excess = values * trigamma_excess(values)
    diagonal = values / (1 + scaled_excess)
    deficits = (
        diagonal * scaled_excess
    )  # This equals values - diagonal, without cancellation where alpha is large.
    denominator = jnp.where(
        values[-1] > 1, jnp.sum(deficits[:-1]) - deficits[-1], diagonal[-1] - jnp.sum(diagonal[:-1])
    )
    return diagonal[:-1], 1 / denominator


def estimate_concentrations(centre: Array, spread: Array) -> Array:
    """Return the alpha for which the mean of log x is `log(centre) - spread`, or NaN if none exists."""
    detached = lax.stop_gradient((centre, spread))

    def take_step(last: _Iterate) -> _Iterate:
        relative_step = -_solve_fisher(last.alpha, _compute_gradient(last.alpha, *detached)) / last.alpha
        # A negative step is applied as a division, which keeps alpha positive.
        factor = jnp.where(relative_step > 0, 1 + relative_step, 1 / (1 - relative_step))
        return _Iterate(last.alpha * factor, jnp.max(jnp.abs(relative_step)), last.step_count + 1)

    is_unconverged = lambda last: last.relative_change > get_precision().step_tolerance / 10
    should_continue = lambda last: is_unconverged(last) & (last.step_count < _MAX_STEP_COUNT)
    first = _Iterate(_compute_initial_alpha(*detached), jnp.full((), jnp.inf, centre.dtype), 0)
    last = lax.while_loop(should_continue, take_step, first)
    alpha = jnp.where(is_unconverged(last), jnp.nan, last.alpha)
    return attach_implicit_derivatives(
        alpha, _compute_gradient, centre, spread, solve=lambda _, alpha, args, rhs: _solve_fisher(alpha, rhs)
    )


def _compute_initial_alpha(centre: Array, spread: Array) -> Array:
    """Approximate alpha, given that the geometric means sum to about 1 - (dim - 1) / (2 sum(alpha))."""
    deficit = -jnp.sum(centre * jnp.expm1(-spread))
    total = (len(centre) - 1) / 2 / jnp.where(deficit > 0, deficit, jnp.nan)
    return approximate_inverse_digamma(jnp.log(total * centre) + digamma_excess(total) - spread)


def _compute_gradient(alpha: Array, centre: Array, spread: Array) -> Array:
    """Return the gradient of the mean negative log likelihood in `alpha`.

    It is arranged so that its large terms cancel exactly in the direction of `alpha`.
    """
    values = jnp.append(alpha, jnp.sum(alpha))
    mean, digamma_terms = alpha / values[-1], digamma_excess(values)
    relative_error = (centre - mean) / mean - jnp.sum(centre - mean)
    log_ratios = jnp.where(
        jnp.abs(relative_error) < 0.5,
        compute_gamma_divergence(centre, mean) - relative_error,
        jnp.log(mean / centre),
    )
    return spread + log_ratios + digamma_terms[:-1] - digamma_terms[-1]


def _solve_fisher(alpha: Array, rhs: Array) -> Array:
    """Solve `fisher(alpha) @ x = rhs` for x."""
    diagonal, coefficient = invert_fisher(alpha)
    return diagonal * (rhs + coefficient * jnp.sum(diagonal * rhs))
