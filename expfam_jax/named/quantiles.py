"""Numerical inversion of the tails of a named family that has no closed-form quantile."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from expfam_jax.core.precision import get_precision
from expfam_jax.named.base import ParamDict, Params
from expfam_jax.solvers.roots import attach_root_derivatives, find_least_argument
from expfam_jax.special.gamma import LOG_TAU
from expfam_jax.special.tails import reduce_to_smaller_tail


def search_quantile(family: Any, m: Params, q: Array, upper: bool | Array) -> Array:
    """Invert a tail of `m`. The equation is solved in the smaller tail, which has relative accuracy."""
    target, is_upper = reduce_to_smaller_tail(q, upper)
    x = _solve_tail_equation(*lax.stop_gradient((family, vars(m), target, is_upper)))
    if family.support.discrete:
        return x

    def compute_residual(x: Array, family: Any, values: ParamDict, target: Array, is_upper: Array) -> Array:
        return family._evaluate_tail(Params(**values), x, is_upper, True) - jnp.log(target)

    return attach_root_derivatives(x, compute_residual, family, vars(m), target, is_upper)


def _solve_tail_equation(family: Any, values: ParamDict, target: Array, is_upper: Array) -> Array:
    """Run Newton's method on the normal score of the tail, which is nearly linear.

    An upper tail is negated, so that the function increases.
    """
    m, support, sign = Params(**values), family.support, jnp.where(is_upper, -1, 1)
    compute_score = lambda signed_tail: sign * ndtri(sign * signed_tail)
    signed_target = sign * target
    target_score = compute_score(signed_target)
    mean, variance = family._mean_and_variance(m)

    def take_discrete_step(x: Array, signed_tail: Array) -> tuple[Array, Any]:
        """Return the next integer iterate. The bracket alone decides convergence."""
        step = jnp.ceil((target_score - compute_score(signed_tail)) * jnp.sqrt(variance))
        step = jnp.where(signed_tail < signed_target, jnp.maximum(step, 1), jnp.minimum(step, -1))
        return jnp.maximum(x + step, 0), False

    def take_continuous_step(x: Array, signed_tail: Array) -> tuple[Array, Any]:
        """Return the next iterate, and True if the iteration has converged."""
        score, u = compute_score(signed_tail), support.chart.to_coordinate(x)
        log_derivative = (
            family._log_density(m, x) + support.chart.compute_log_jacobian(u) + (score**2 + LOG_TAU) / 2
        )
        step = (target_score - score) * jnp.exp(-log_derivative)
        # A small step is taken in x, because the coordinate u may have less precision than x.
        is_small = jnp.abs(step) < get_precision().eps ** 0.5
        next_x = jnp.where(
            is_small,
            x + step * jnp.exp(support.chart.compute_log_jacobian(u)),
            support.chart.to_point(u + step),
        )
        return next_x, is_small & (jnp.abs(target_score - score) < get_precision().step_tolerance / 10)

    start = jnp.floor(jnp.maximum(mean + target_score * jnp.sqrt(variance), 0)) if support.discrete else mean
    start = jnp.where(jnp.isfinite(start), start, support.any_point())
    evaluate = lambda x: sign * family._evaluate_tail(m, x, is_upper, False)
    take_step = take_discrete_step if support.discrete else take_continuous_step
    return find_least_argument(evaluate, signed_target, start, take_step, support.discrete)
