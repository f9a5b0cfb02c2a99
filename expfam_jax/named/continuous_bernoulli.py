"""The continuous Bernoulli family."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.named.base import ParamDict, Params
from expfam_jax.named.closed import Closed
from expfam_jax.named.constraints import Constraint
from expfam_jax.solvers.roots import find_increasing_root
from expfam_jax.special.elementary import elementwise_grad, evaluate_polynomial
from expfam_jax.special.tails import Tails
from expfam_jax.supports import Interval, Support

# These are the coefficients of the series of (sinh(eta / 2) / (eta / 2) - 1) / eta^2 in eta^2.
_SINH_SERIES = tuple(1 / (4**k * math.factorial(2 * k + 1)) for k in range(1, 10))
_INTERIOR_PROBABILITY = Constraint("between 0 and 1", lambda p: (p > 0) & (p < 1), lambda: 0.5)


class ContinuousBernoulli(Closed):
    """The continuous Bernoulli family.

        p(x) = eta exp(eta x) / (exp(eta) - 1),    0 <= x <= 1

    The statistic is x, and eta is logit p, so the density is proportional to p^x (1 - p)^(1 - x). The
    parameter is `p`, strictly between 0 and 1. `from_params` also accepts `logits`, which is eta, in place of
    `p`.

    Examples:
        >>> print(ef.named.ContinuousBernoulli().from_params(p=0.5).mean())
        0.5
    """

    def _support(self) -> Support:
        return Interval(0, 1)

    def _names(self) -> tuple[str, ...]:
        return ("x",)

    def _constraints(self) -> dict[str, Constraint]:
        return {"p": _INTERIOR_PROBABILITY}

    def _get_aliases(self) -> dict[str, str]:
        return {"logits": "p"}

    def _check_constraints(self, m: Params) -> ParamDict:
        # Finite logits are valid even where p rounds to 0 or 1.
        return {"p": jnp.isfinite(m.logits)}

    def _of_eta(self, eta: Array) -> ParamDict:
        return {"p": jax.nn.sigmoid(eta[0]), "logits": eta[0]}

    def _of_params(self, p: Any = None, logits: Any = None) -> ParamDict:
        if p is None:
            return {"eta": logits[None], "p": jax.nn.sigmoid(logits)}
        logits = jnp.log(p) - jnp.log1p(-p)
        return {"eta": logits[None], "logits": logits}

    def _log_partition(self, m: Params) -> Array:
        return _log_mean_exp(m.logits)

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        # An increasing density has its mass near 1, so x is measured from 1 to avoid cancellation.
        is_increasing = m.logits > 0
        return m.logits * (centre - is_increasing) - _log_mean_exp(
            jnp.where(is_increasing, -m.logits, m.logits)
        )

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        log_odds = jnp.log(centre) - jnp.log1p(-centre)
        compute_residual = lambda u, log_odds: (
            jnp.log(_compute_mean(2 * jnp.sinh(u)) / _compute_mean(-2 * jnp.sinh(u))) - log_odds
        )
        return {
            "logits": 2
            * jnp.sinh(
                find_increasing_root(
                    compute_residual, jnp.where(jnp.isinf(log_odds), jnp.nan, log_odds), log_odds
                )
            )
        }

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        return _compute_mean(m.logits), elementwise_grad(_compute_mean)(m.logits)

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        below, above = (
            _compute_log_density_ratio(m.logits, x, 1 - x),
            _compute_log_density_ratio(-m.logits, 1 - x, x),
        )
        return Tails.from_both(
            x * jnp.exp(below), (1 - x) * jnp.exp(above), jnp.log(x) + below, jnp.log1p(-x) + above
        )

    def _invert_tail(self, m: Params, q: Array, upper: bool | Array) -> Array:
        """Solve exp(eta x) = above + below exp(eta), where `below` and `above` are the two tails."""
        below, above = jnp.where(upper, 1 - q, q), jnp.where(upper, q, 1 - q)
        is_uniform, is_increasing = jnp.abs(m.logits) < 1e-5, m.logits > 0
        series = below + below * above * m.logits * (1 / 2 + (above - below) * m.logits / 6)
        eta = jnp.where(is_uniform, 1, m.logits)
        excess = below * jnp.expm1(jnp.minimum(eta, math.log(get_precision().huge) - 1))
        # The second form avoids cancellation in 1 + excess, and overflow in exp(eta).
        needs_sum = (excess < -0.5) | (eta > 30) & (excess > 1)
        decay = jnp.exp(-jnp.abs(eta))
        total = jnp.where(is_increasing, below + above * decay, above + below * decay)
        x = jnp.where(
            needs_sum, is_increasing + jnp.log(total) / eta, jnp.log1p(jnp.where(needs_sum, 0, excess)) / eta
        )
        return jnp.where(is_uniform, series, x)


def _compute_log_density_ratio(eta: Array, x: Array, complement: Array) -> Array:
    """Return log(P(X <= x) / x), where `complement` is 1 - x to full precision."""
    decay = jnp.where(eta > 0, -eta, eta)
    return (eta > 0) * decay * complement + _log_mean_exp(decay * x) - _log_mean_exp(decay)


def _log_mean_exp(eta: Array) -> Array:
    """Return log((exp(eta) - 1) / eta)."""
    is_small = jnp.abs(eta) < 1
    square, magnitude = jnp.where(is_small, eta, 0) ** 2, jnp.where(is_small, 1, jnp.abs(eta))
    direct = jnp.where(eta > 0, eta, 0) + (jnp.log1p(-jnp.exp(-magnitude)) - jnp.log(magnitude))
    return jnp.where(
        is_small, eta / 2 + jnp.log1p(square * evaluate_polynomial(_SINH_SERIES, square)), direct
    )


_compute_mean = elementwise_grad(_log_mean_exp)
