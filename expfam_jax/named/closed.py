"""The base class of named families whose density, estimate and samples need no integration.

Raw means of phi suffer cancellation, as the mean of x^2 does for data far from zero. So phi is split into
t(x) and a convex function of t, and a sample is reduced to two quantities: `centre`, the mean of t, and
`spread`, the mean Bregman divergence of t from `centre` under that convex function. For a normal sample, they
are the mean and the variance.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.autodiff import replace_invalid
from expfam_jax.core.cholesky import cholesky, invert_lower_triangular
from expfam_jax.core.linalg import dot, reduce_rows
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Function
from expfam_jax.data.types import DataLike, NamedValues
from expfam_jax.family import Distribution
from expfam_jax.named.base import Named, ParamDict, Params, State
from expfam_jax.named.distribution import ClosedDistribution
from expfam_jax.named.quantiles import search_quantile
from expfam_jax.sampling.rejection import draw_uniform
from expfam_jax.special.elementary import multiply_log
from expfam_jax.special.tails import Tails

MAX_WELL_CONDITIONED = 300
"""The direct log density is well conditioned for shapes and counts between 1 / this value and this value."""


class Sample(NamedTuple):
    """Valid observations with their normalized weights."""

    x: Array
    weights: Array
    """The weights divided by their sum, or a scalar if they are all equal."""
    reference_point: Array
    """An observation with the largest weight."""

    def mean(self, function: Callable[[Array], Any]) -> Any:
        """Return the weighted mean of `function`, which maps one point to a pytree of arrays."""

        def average(values: Array) -> Array:
            if self.weights.ndim == 0:
                return jnp.sum(values, axis=0) * self.weights
            return jnp.sum(values * self.weights.reshape(-1, *[1] * (values.ndim - 1)), axis=0)

        if self.x.ndim == 1 and jax.eval_shape(function, self.reference_point).ndim:
            # When each column is reduced separately, XLA stores none of them.
            return jnp.stack([average(column) for column in jax.vmap(lambda x: list(function(x)))(self.x)])
        return jax.tree.map(average, jax.vmap(function)(self.x))


class Closed(Named):
    """A named family with closed forms.

    Each hook except `_sample` takes one point `x` and the `Params` `m` of one batch element. The defaults are
    valid for a family whose only statistic is t.
    """

    _rounding_ulps = 4
    """Observations whose t differ by at most this multiple of eps, relatively, are treated as equal."""

    _prefers_raw_moments = False
    """True if `spread` costs much more than the mean of phi, so that a fit tries the mean of phi first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        required = ("_divergence", "_moments", "_located") if self.size > 1 else ()
        if missing := [name for name in required if not self._is_overridden(name)]:
            raise TypeError(
                f"{type(self).__name__} has {self.size} statistics, so it must define {', '.join(missing)}: "
                "the defaults are valid for one statistic only."
            )

    def _linear(self, x: Array) -> Any:
        """Return t(x), which is an array or a tuple of arrays."""
        return x

    def _divergence(self, t: Any, centre: Any) -> Any:
        """Return the Bregman divergence of `t` from `centre`."""
        return jnp.zeros((), get_precision().dtype)

    def _moments(self, centre: Any, spread: Any) -> Array:
        """Return the mean of phi for a sample with this `centre` and `spread`."""
        return centre[None]

    def _located(self, moments: Array) -> tuple[Any, Any]:
        """Return a `centre` and a `spread` for which the mean of phi is `moments`."""
        return moments[0], jnp.zeros_like(moments[0])

    def _expected(self, m: Params) -> tuple[Any, Any]:
        """Return the `centre` and the `spread` of the distribution `m`."""
        return self._located(jax.grad(self._evaluate_log_partition)(m.eta))

    @abc.abstractmethod
    def _log_partition(self, m: Params) -> Array:
        """Return A(eta)."""

    @abc.abstractmethod
    def _kernel(self, m: Params, centre: Any, spread: Any) -> Array:
        """Return the mean log density of a sample minus the mean of `_compute_base_term`."""

    def _compute_base_term(self, x: Array) -> Array:
        """Return log h(x) minus any terms of it that `_kernel` includes."""
        return self._log_base(x)

    @abc.abstractmethod
    def _estimate(self, centre: Any, spread: Any) -> ParamDict:
        """Return the maximum-likelihood parameters, or invalid ones if the estimate does not exist."""

    def _find_infinite_entries(self, m: Params) -> Array:
        """Return a mask of the entries of an estimate's eta that represent infinity, as log(tiny) does."""
        return self.support.discrete & (jnp.abs(m.eta) > -0.45 * jnp.log(get_precision().tiny))

    def _is_inaccurate(self, m: Params) -> Any:
        """Return True if rounding error makes the estimate `m` inaccurate."""
        return False

    def _perturbed(self, m: Params, noise: Array) -> Any:
        """Return a state that varies with standard normal `noise` as an estimate does, to first order.

        The default factors the Fisher matrix. Override it where that matrix can be ill-conditioned.
        """
        fisher = jax.hessian(self._evaluate_log_partition)(m.eta)
        if self.size == 1:
            return m.eta + noise / jnp.sqrt(fisher[0])
        return m.eta + dot(noise, invert_lower_triangular(cholesky(fisher)))

    def _get_noise_size(self) -> int:
        """Return the length of the `noise` argument of `_perturbed`."""
        return self.size

    def _compute_estimate_variances(self, m: Params) -> ParamDict:
        """Return the variance of each parameter's estimate from one observation.

        This hook is optional. It serves families with too many parameters to perturb one at a time.
        """
        raise NotImplementedError

    def _mean_and_variance(self, m: Params) -> tuple[Array, Array]:
        """Return the mean and the variance of each entry of x. Without this hook, they are integrated."""
        raise NotImplementedError

    def _entropy(self, m: Params) -> Array:
        """Return the entropy. The default is valid only if `_compute_base_term` is zero.

        The entropy of a family that overrides `_log_base` is integrated unless it overrides this hook too.
        """
        return -self._kernel(m, *self._expected(m))

    def _compute_tails(self, m: Params, x: Array) -> Tails:
        """Return both tails at a point of the support that is below its upper end."""
        raise NotImplementedError

    def _invert_tail(self, m: Params, q: Array, upper: bool | Array) -> Array:
        """Return the smallest x with P(X > x) <= q if `upper`, or else P(X <= x) >= q, for 0 < q < 1."""
        return search_quantile(self, m, q, upper)

    def _sample(self, m: Params, key: Array, shape: tuple[int, ...]) -> Array:
        """Draw samples for a batched `m`, whose batch shape is the end of `shape`.

        The default requires `_invert_tail` to broadcast.
        """
        return self._invert_tail(m, draw_uniform(key, shape), False)

    def _log_density(self, m: Params, x: Array) -> Array:
        """Return the log density at a point of the support, in a form that has no cancellation."""
        return self._kernel(m, *self._reduce_point(x)) + self._compute_base_term(x)

    def _is_well_conditioned(self, m: Params) -> Any:
        """Return True if `_direct_log_density` loses at most three digits. This hook is optional."""
        raise NotImplementedError

    def _direct_log_density(self, m: Params, x: Array) -> Array:
        """Return eta · phi(x) + log h(x) - A, which is faster than `_log_density`."""
        return reduce_rows(jnp.add, multiply_log(m.eta, self._phi(x))) + self._log_base(x) - m.log_partition

    def _phi(self, x: Array) -> Array:
        return self._moments(*self._reduce_point(x))

    def _reduce_sample(self, sample: Sample) -> tuple[Any, Any, Array]:
        """Return the `centre`, the `spread` and the mean of `_compute_base_term` over `sample`."""
        centre = self._compute_centre(sample)
        spread = sample.mean(lambda x: self._divergence(self._linear(x), centre))
        return centre, spread, sample.mean(self._compute_base_term)

    def _compute_centre(self, sample: Sample) -> Any:
        """Return the mean of t, from differences to one observation so that a common offset cancels."""
        reference = jax.lax.stop_gradient(self._linear(sample.reference_point))
        offsets = sample.mean(lambda x: jax.tree.map(jnp.subtract, self._linear(x), reference))
        return jax.tree.map(jnp.add, reference, offsets)

    def _zero_negligible_spread(self, centre: Any, spread: Any) -> Any:
        """Return `spread`, or 0 where it is no larger than the rounding error of `centre` could cause."""
        perturbed = jax.tree.map(lambda leaf: leaf * (1 + self._rounding_ulps * get_precision().eps), centre)
        return jnp.where(jnp.abs(spread) < jnp.abs(self._divergence(perturbed, centre)), 0, spread)

    def _reduce_point(self, x: Array) -> tuple[Any, Any]:
        """Return the `centre` and the `spread` of a sample whose only point is `x`."""
        t = self._linear(x)
        return t, jnp.zeros_like(jax.eval_shape(self._divergence, t, t))

    def _evaluate_tail(self, m: Params, x: Array, upper: bool | Array, log: bool) -> Array:
        """Return one field of `_compute_tails`, extended to any x."""
        support: Any = self.support
        x = jnp.floor(x) if support.discrete else x
        low, high = support.ends
        is_below, is_above = x < low if support.discrete else x <= low, x >= high
        is_outside = is_below | is_above
        placeholder = low if support.discrete and low > -jnp.inf else support.any_point()
        inside = self._compute_tails(m, jnp.where(is_outside, placeholder, x)).select(upper, log)
        outside = jnp.where(is_above ^ upper, 0 if log else 1, -jnp.inf if log else 0)
        return jnp.where(jnp.isnan(x), jnp.nan, jnp.where(is_outside, outside, inside))

    def _evaluate_log_partition(self, eta: Array) -> Array:
        """Return A(eta), which is infinite outside the natural parameter space."""
        m = self._build_params(eta)
        value = replace_invalid(self._log_partition(m), m.valid, eta, jnp.inf)
        return jnp.where(jnp.any(jnp.isnan(eta)), jnp.nan, value)

    def _build_distribution(self, state: State) -> Distribution:
        """Return the distribution that stores `state`, which may be batched."""
        return ClosedDistribution._from_state(self, state)

    @property
    def _closed_form(self) -> Function:
        return self._bind_method("_evaluate_log_partition")

    def __call__(self, eta: NamedValues) -> Distribution:
        return self._build_distribution(jnp.asarray(self._as_eta(eta)))

    def from_params(self, **params: DataLike) -> Distribution:
        """Return the distribution with the given conventional parameters, which it stores exactly.

        Args:
            **params: the parameters that the family's docstring names, each of shape `(*batch,
                *parameter_shape)`. The batch axes broadcast.

        Returns:
            A distribution of batch shape `batch`. Under `jit` or `vmap`, a batch element with a value out of
                range is NaN.

        Raises:
            TypeError: if a parameter is missing, unknown or not numeric.
            ValueError: if a parameter has the wrong shape, or a concrete value is out of range.

        Examples:
            >>> ef.named.Normal().from_params(mu=[0.0, 1.0, 2.0], sigma=1.0).batch_shape
            (3,)
        """
        return self._build_distribution(self._read_params(params))
