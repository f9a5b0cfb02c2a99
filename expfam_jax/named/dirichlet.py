"""Families of proportions that sum to 1: beta, Dirichlet and generalized Dirichlet."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import static
from expfam_jax.data.arrays import read_size
from expfam_jax.integration.integrand import compute_exponent
from expfam_jax.named.base import ParamDict, Params
from expfam_jax.named.closed import MAX_WELL_CONDITIONED, Closed
from expfam_jax.named.constraints import POSITIVE, Constraint
from expfam_jax.named.dirichlet_fit import estimate_concentrations, invert_fisher
from expfam_jax.named.gamma import compute_gamma_term
from expfam_jax.sampling.continuous import draw_dirichlet, draw_log_gamma, get_min_draw
from expfam_jax.special.elementary import compute_gamma_divergence, log_softmax, multiply_log, safe_log
from expfam_jax.special.gamma import beta_excess, digamma_excess, gamma_excess, log_beta
from expfam_jax.special.incomplete import compute_beta_tails
from expfam_jax.special.tails import Tails
from expfam_jax.supports import Interval, Simplex, Support


class _Proportions(Closed):
    """A family in which t(x) is Dirichlet along its last axis, with the `alpha` that is in `Params`."""

    _prefers_raw_moments = True

    def _to_conventional(self, alpha: Array) -> ParamDict:
        """Return the conventional parameters."""
        return {"alpha": alpha}

    def _divergence(self, t: Array, centre: Array) -> Array:
        return compute_gamma_divergence(t, centre)

    def _moments(self, centre: Array, spread: Array) -> Array:
        return safe_log(centre) - spread

    def _located(self, moments: Array) -> tuple[Array, Array]:
        logs = log_softmax(moments)
        # A geometric mean can underflow, so the centre is clamped and the spread holds the difference.
        clamped = jnp.maximum(logs, jnp.log(get_precision().tiny) / 4)
        offset = jnp.max(logs, -1, keepdims=True) - jnp.max(moments, -1, keepdims=True)
        return jnp.exp(clamped), offset + (clamped - logs)

    def _expected(self, m: Params) -> tuple[Array, Array]:
        total = jnp.sum(m.alpha, axis=-1, keepdims=True)
        return m.alpha / total, digamma_excess(total) - digamma_excess(m.alpha)

    def _log_partition(self, m: Params) -> Array:
        return jnp.sum(log_beta(m.alpha))

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        total = jnp.sum(m.alpha, axis=-1, keepdims=True)
        terms = compute_gamma_term(m.alpha, m.alpha / total, jnp.log(m.alpha / total), centre)
        return jnp.sum(terms - (m.alpha - 1) * spread) - jnp.sum(beta_excess(m.alpha))

    def _is_well_conditioned(self, m: Params) -> Array:
        return jnp.all((m.alpha > 1 / MAX_WELL_CONDITIONED) & (m.alpha < MAX_WELL_CONDITIONED))

    def _estimate(self, centre: Array, spread: Array) -> ParamDict:
        return self._to_conventional(
            jnp.vectorize(estimate_concentrations, signature="(k),(k)->(k)")(centre, spread)
        )

    def _perturbed(self, m: Params, noise: Array) -> ParamDict:
        diagonal, coefficient = jnp.vectorize(invert_fisher, signature="(k)->(k),()")(m.alpha)
        noise = noise.reshape(*diagonal.shape[:-1], -1)
        return self._to_conventional(
            m.alpha
            + jnp.sqrt(diagonal) * noise[..., 1:]
            + diagonal * (jnp.sqrt(coefficient) * noise[..., 0])[..., None]
        )

    def _get_noise_size(self) -> int:
        return self.size + 1


class Beta(_Proportions):
    """The beta family.

        p(x) = x^(a - 1) (1 - x)^(b - 1) / B(a, b),    0 < x < 1

    The statistics are (log x, log(1 - x)), and eta is (a - 1, b - 1). The parameters are `a` and `b`, which
    are positive.

    Examples:
        >>> print(ef.named.Beta().from_params(a=1.0, b=3.0).mean())
        0.25
    """

    def _support(self) -> Support:
        return Interval(0, 1)

    def _names(self) -> tuple[str, ...]:
        return "log x", "log(1 - x)"

    def _constraints(self) -> dict[str, Constraint]:
        return {"a": POSITIVE, "b": POSITIVE}

    def _to_conventional(self, alpha: Array) -> ParamDict:
        return {"a": alpha[0], "b": alpha[1]}

    def _of_eta(self, eta: Array) -> ParamDict:
        return {"alpha": eta + 1, **self._to_conventional(eta + 1)}

    def _of_params(self, a: Array, b: Array) -> ParamDict:
        return {"alpha": jnp.stack([a, b]), "eta": jnp.stack([a, b]) - 1}

    def _linear(self, x: Array) -> Array:
        return jnp.stack([x, 1 - x])

    def _phi(self, x: Array) -> Array:
        return jnp.stack([jnp.log(x), jnp.log1p(-x)])

    def _log_density(self, m: Params, x: Array) -> Array:
        """Evaluate `_kernel` with the terms of x and 1 - x unrolled, which is several times faster."""
        total = m.a + m.b
        terms = (
            compute_gamma_term(a, a / total, jnp.log(a) - jnp.log(total), t) - gamma_excess(a)
            for a, t in ((m.a, x), (m.b, 1 - x))
        )
        return sum(terms, gamma_excess(total))

    def _direct_log_density(self, m: Params, x: Array) -> Array:
        return multiply_log(m.a - 1, jnp.log(x)) + multiply_log(m.b - 1, jnp.log(1 - x)) - m.log_partition

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        total = m.a + m.b
        return m.a / total, m.a / total * (m.b / total) / (total + 1)

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        return compute_beta_tails(m.a, m.b, x, 1 - x)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        first, second = map(draw_log_gamma, jax.random.split(key), (shape, shape), (m.a, m.b))
        return jnp.clip(jax.nn.sigmoid(first - second), get_min_draw(), 1 - get_precision().eps / 2)


class _OnSimplex(_Proportions):
    dim: int = static()

    def __post_init__(self) -> None:
        self._set(dim=read_size(self.dim, "dim", 2))
        super().__post_init__()

    def _support(self) -> Support:
        return Simplex(self.dim)


class Dirichlet(_OnSimplex):
    """The Dirichlet family on the simplex.

        p(x) = Gamma(sum(alpha)) prod_j x[j]^(alpha[j] - 1) / Gamma(alpha[j])

    The statistics are log x, and eta is alpha - 1. The parameter is `alpha`, of shape `(*batch, dim)`, which
    is positive.

    Args:
        dim: the length of a point.

    Raises:
        ValueError: if `dim` is not an integer of at least 2.

    Examples:
        >>> print(ef.named.Dirichlet(3).from_params(alpha=[1.0, 2.0, 5.0]).mean())
        [0.125 0.25  0.625]
    """

    def _names(self) -> tuple[str, ...]:
        return tuple(f"log x[{j}]" for j in range(self.dim))

    def _constraints(self) -> dict[str, Constraint]:
        return {"alpha": POSITIVE.broadcast_to(self.dim)}

    def _of_eta(self, eta: Array) -> ParamDict:
        return {"alpha": eta + 1}

    def _of_params(self, alpha: Array) -> ParamDict:
        return {"eta": alpha - 1}

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        logs = log_softmax(jnp.log(m.alpha))
        return jnp.exp(logs), jnp.exp(logs) * -jnp.expm1(logs) / (jnp.sum(m.alpha) + 1)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        return draw_dirichlet(key, shape, m.alpha)


class GeneralizedDirichlet(_OnSimplex):
    """Connor and Mosimann's generalized Dirichlet family on the simplex.

        p(x) = prod_(j < dim - 1) Beta(x[j] / r[j]; a[j], b[j]) / r[j],    r[j] = sum(x[j:])

    The statistics are `log x[j]` followed by `log r[j + 1]`, for j < dim - 1. The parameters are `a` and `b`,
    each of shape `(*batch, dim - 1)`, which are positive.

    Args:
        dim: the length of a point.

    Raises:
        ValueError: if `dim` is not an integer of at least 2.

    Examples:
        >>> print(ef.named.GeneralizedDirichlet(3).from_params(a=[1.0, 1.0], b=[1.0, 1.0]).mean())
        [0.5  0.25 0.25]
    """

    def _names(self) -> tuple[str, ...]:
        indices = range(self.dim - 1)
        return *(f"log x[{j}]" for j in indices), *(f"log sum(x[{j + 1}:])" for j in indices)

    def _constraints(self) -> dict[str, Constraint]:
        return {"a": POSITIVE.broadcast_to(self.dim - 1), "b": POSITIVE.broadcast_to(self.dim - 1)}

    def _to_conventional(self, alpha: Array) -> ParamDict:
        return {"a": alpha[:, 0], "b": alpha[:, 1]}

    def _of_eta(self, eta: Array) -> ParamDict:
        a, remainder_eta = eta[: self.dim - 1] + 1, eta[self.dim - 1 :]
        b = lax.cumsum(remainder_eta + jnp.append(a[1:], 1), reverse=True)
        return {"alpha": jnp.stack([a, b], axis=1), "a": a, "b": b}

    def _of_params(self, a: Array, b: Array) -> ParamDict:
        return {"alpha": jnp.stack([a, b], axis=1), "eta": jnp.append(a - 1, b - jnp.append((a + b)[1:], 1))}

    def _linear(self, x: Array) -> Array:
        remainders = lax.cumsum(x, reverse=True)
        return jnp.stack([x[:-1], remainders[1:]], axis=1) / remainders[:-1, None]

    def _phi(self, x: Array) -> Array:
        return jnp.log(jnp.append(x[:-1], lax.cumsum(x[1:], reverse=True)))

    def _moments(self, centre: Array, spread: Array) -> Array:
        log_fractions, log_complements = super()._moments(centre, spread).T
        log_remainders = jnp.cumsum(log_complements)
        return jnp.append(log_fractions + jnp.pad(log_remainders[:-1], (1, 0)), log_remainders)

    def _located(self, moments: Array) -> tuple[Array, Array]:
        logs = moments.reshape(2, -1)
        return super()._located((logs - jnp.pad(logs[1, :-1], (1, 0))).T)

    def _kernel(self, m: Params, centre: Array, spread: Array) -> Array:
        return super()._kernel(m, centre, spread) - jnp.sum(self._moments(centre, spread)[self.dim - 1 : -1])

    def _log_density(self, m: Params, x: Array) -> Array:
        # If a remainder is 0, the later fractions in t(x) are 0 / 0, so the density is computed from phi.
        has_zero_remainder = x[-2] + x[-1] == 0
        value = super()._log_density(m, jnp.where(has_zero_remainder, 1 / self.dim, x))
        return jnp.where(
            has_zero_remainder,
            compute_exponent(m.eta, jnp.pad(self._phi(x), (1, 0))[:, None])[0] - self._log_partition(m),
            value,
        )

    def _get_noise_size(self) -> int:
        return 3 * (self.dim - 1)

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        total = m.a + m.b
        log_mean = _compute_log_proportions(jnp.log(m.a / total), jnp.log(m.b / total))
        log_moment_ratio = _compute_log_proportions(
            jnp.log1p(m.b / m.a / (total + 1)), jnp.log1p(m.a / m.b / (total + 1))
        )
        return jnp.exp(log_mean), jnp.exp(2 * log_mean) * jnp.expm1(log_moment_ratio)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        logs = log_softmax(draw_log_gamma(key, (*shape, self.dim - 1, 2), m.alpha))
        return jnp.maximum(jnp.exp(_compute_log_proportions(logs[..., 0], logs[..., 1])), get_min_draw())


def _compute_log_proportions(log_fractions: Array, log_complements: Array) -> Array:
    """Return the logs of the proportions from those of the stick-breaking fractions and their complements."""
    zeros = jnp.zeros_like(log_complements[..., :1])
    return jnp.append(log_fractions, zeros, axis=-1) + jnp.append(
        zeros, jnp.cumsum(log_complements, axis=-1), axis=-1
    )
