"""One distribution of a family, or a batch of them."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.autodiff import attach_jvp
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Batched, Function, Pytree, field
from expfam_jax.data.arrays import Numbers
from expfam_jax.data.keys import read_key
from expfam_jax.data.types import DataLike, NamedValues, PointFunction
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import get_batch_shape, map_with_values, vectorize
from expfam_jax.family.distribution_functions import DistributionFunctionsMixin
from expfam_jax.family.tails import answer_query, transform_uniform
from expfam_jax.integration import partition
from expfam_jax.integration.integral import compute_integral
from expfam_jax.integration.integrand import Integrand, compute_exponent
from expfam_jax.integration.line.queries import InverseQuery, TailQuery
from expfam_jax.integration.search.features import NO_FEATURES, NarrowFeatures
from expfam_jax.integration.search.locate import find_features
from expfam_jax.supports import Space
from expfam_jax.tracing.capture import capture_function

if TYPE_CHECKING:
    from expfam_jax.family.family import Family


class Distribution(Pytree, DistributionFunctionsMixin):
    """The distribution of `family` with natural parameters `eta`. Construct one by calling the family.

    The arguments of its methods broadcast against `batch`. Where Z is infinite or cannot be verified, every
    method returns NaN.

    Args:
        family: the exponential family.
        eta: natural parameters of shape `(*batch, size)`, or a mapping from the family's `names` to values.

    Raises:
        ValueError: if `eta` does not have one entry for each statistic.

    Examples:
        >>> normal = ef.Family(lambda x: [x, x**2], ef.Real())([0.0, -0.5])
        >>> print(f"{normal.quantile(0.975):.6f}")
        1.959964
    """

    family: "Family"
    """The family that the distribution belongs to."""
    _state: Any = field(core_ndim=lambda self: self._state_core_ndims)
    """eta, unless a subclass holds the parameters in a more exact form."""
    _extra_breakpoints: Array | None = field(core_ndim=1)
    """The points at which a fit found narrow features, padded with NaN."""

    def __init__(self, family: "Family", eta: NamedValues) -> None:
        self._set(family=family, _state=jnp.asarray(family._as_eta(eta)), _extra_breakpoints=None)

    @classmethod
    def _from_state(cls, family: "Family", state: Any) -> Self:
        """Construct the distribution from a `state` that is already validated."""
        return object.__new__(cls)._replace(family=family, _state=state, _extra_breakpoints=None)

    @property
    def eta(self) -> Array:
        """The natural parameters, of shape `(*batch, size)`."""
        return self._state

    @property
    def params(self) -> dict[str, Array]:
        """The conventional parameters of a named family, and otherwise the entries of eta by name."""
        return self.family._compute_params(self.eta)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch of distributions."""
        return get_batch_shape(self)

    def log_prob(self, x: DataLike) -> Array:
        """Return log p(x) = log h(x) + eta · phi(x) - A(eta), a log density or a log mass.

        Args:
            x: points of shape `(..., *event)`, whose leading axes broadcast against `batch_shape`.

        Returns:
            An array of the broadcast shape, which is `-inf` outside the support.

        Raises:
            ValueError: if the shape of `x` does not end with the support's `event_shape`.

        Examples:
            >>> print(f"{ef.named.Normal().from_params(mu=1, sigma=2).log_prob(1):.4f}")
            -1.6121
        """
        return _compute_log_prob(self, self.family._as_points(x), self._compute_log_partition())

    def unnormalized_log_prob(self, x: DataLike) -> Array:
        """Return log h(x) + eta · phi(x), which needs no log Z and so works on a support of any size.

        Args:
            x: points of shape `(..., *event)`, whose leading axes broadcast against `batch_shape`.

        Returns:
            An array of the broadcast shape, which is `-inf` outside the support. It is finite even if Z is
            not.

        Raises:
            ValueError: if the shape of `x` does not end with the support's `event_shape`.

        Examples:
            >>> ring = ef.Family(lambda s: s @ jnp.roll(s, 1), ef.Spins(100))
            >>> print(ring([0.5]).unnormalized_log_prob(jnp.ones(100)))
            50.0
        """
        offset = jnp.where(jnp.isnan(self.eta).any(axis=-1), jnp.nan, 0)
        return _compute_log_prob(Distribution(self.family, self.eta), self.family._as_points(x), offset)

    def prob(self, x: DataLike) -> Array:
        """Return p(x) = exp(`log_prob(x)`), a density or a mass.

        Args:
            x: points of shape `(..., *event)`, whose leading axes broadcast against `batch_shape`.

        Returns:
            An array of the broadcast shape, which is 0 outside the support.

        Raises:
            ValueError: if the shape of `x` does not end with the support's `event_shape`.

        Examples:
            >>> print(f"{ef.named.Normal().from_params(mu=1, sigma=2).prob(1):.4f}")
            0.1995
        """
        return jnp.exp(self.log_prob(x))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Draw independent points. On a line they are drawn by inversion, and so have derivatives in eta.

        Args:
            key: a JAX random key.
            shape: the number or the shape of the draws from each distribution.

        Returns:
            An array of shape `(*shape, *batch, *event)`.

        Examples:
            >>> ef.named.Normal().from_params(mu=1, sigma=2).sample(jax.random.key(0), 3).shape
            (3,)
        """
        shape = tuple(np.atleast_1d(np.array(shape, int)).tolist())
        return self.family.support.decode(self._sample(read_key(key), shape))

    def expect(self, function: PointFunction) -> Array:
        """Compute E[function(x)] by summation or numerical integration.

        Args:
            function: a function of one point that returns a number or an array.

        Returns:
            An array of shape `batch_shape`, followed by the shape that `function` returns.

        Raises:
            TypeError: if JAX cannot trace `function`.

        Examples:
            >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]))([0.0])
            >>> print(coin.expect(lambda x: 4 * x))
            2.0
        """
        support = self.family.support
        captured, shape = capture_function(
            function, "function", support.event_shape, discrete=support.discrete
        )
        return self._integrate_function(1, captured).reshape(self.batch_shape + shape)

    def mean(self) -> Array:
        """Compute E[x]. On a circle, x is the angle in [-pi, pi].

        Returns:
            An array of shape `(*batch, *event)`.

        Examples:
            >>> print(ef.named.Normal().from_params(mu=1, sigma=2).mean())
            1.0
        """
        return self._compute_entry_cumulants(1)

    def variance(self) -> Array:
        """Compute E[(x - E[x])^2] for each entry of x.

        Returns:
            An array of shape `(*batch, *event)`.

        Examples:
            >>> print(ef.named.Normal().from_params(mu=1, sigma=2).variance())
            4.0
        """
        return self._compute_entry_cumulants(2)

    def entropy(self) -> Array:
        """Compute the entropy -E[log p(x)] in nats, where p includes h.

        Returns:
            An array of shape `batch_shape`.

        Examples:
            >>> print(f"{ef.named.Normal().from_params(mu=1, sigma=2).entropy():.4f}")
            2.1121
        """
        distribution = self._to_integrable()._locate_features()
        return distribution._compute_log_partition() - _compute_mean_exponent(distribution)

    def __repr__(self) -> str:
        return f"Distribution({self.family!r}, eta={self.eta})"

    @property
    def _state_core_ndims(self) -> tuple[int, ...]:
        return (1,)

    def _to_integrable(self) -> "Distribution":
        """Return the same distribution, in the form that numerical integration uses."""
        return self

    def _prepare_for_jit(self) -> "Distribution":
        """Return the same distribution, in a form whose `log_prob` works if it is an argument of `jit`."""
        return self

    def _locate_features(self) -> Self:
        """Return the same distribution, of the family with its narrow features."""
        family = self.family._locate_features()
        return self if family is self.family else self._replace(family=family)

    def _compute_tail(self, x: Numbers, upper: bool, log: bool) -> Array:
        return answer_query(TailQuery(np.bool_(upper), log), self._to_integrable()._locate_features(), x)

    def _invert_tail(self, q: Numbers, upper: bool) -> Array:
        return answer_query(InverseQuery(np.bool_(upper)), self._to_integrable()._locate_features(), q)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Return encoded draws of shape `(*shape, *batch, *event)`."""
        return _draw_samples(self._to_integrable()._locate_features(), key, shape)

    def _integrate_function(self, order: int, function: Function) -> Array:
        """Return the mean (`order` 1) or the variance (`order` 2) of each entry of a vector `function`."""
        distribution = self._to_integrable()
        family = distribution.family
        features = None if family._batch_shape else find_features([function], family.support)
        return _integrate_cumulant(order, distribution._locate_features(), function, features)

    def _compute_entry_cumulants(self, order: int) -> Array:
        """Return the mean (`order` 1) or the variance (`order` 2) of each entry of x."""
        shape = self.batch_shape + self.family.support.event_shape
        distribution = self._to_integrable()._locate_features()
        return _integrate_cumulant(order, distribution, Function(jnp.ravel), NO_FEATURES).reshape(shape)

    def _broadcast_to(self, shape: tuple[int, ...]) -> Self:
        """Broadcast the parameters to the batch shape `shape`."""
        if shape == self.batch_shape:
            return self
        leaves, structure = jax.tree.flatten(self._state)
        broadcast = [
            jnp.broadcast_to(leaf, shape + leaf.shape[leaf.ndim - core_ndim :])
            for leaf, core_ndim in zip(map(jnp.asarray, leaves), self._state_core_ndims, strict=True)
        ]
        return self._replace(_state=jax.tree.unflatten(structure, broadcast))

    def _unwrap(self) -> "Distribution":
        """Return the same distribution in the largest family that it is known to belong to."""
        return self

    def _compute_closed_form_kl(self, other: "Distribution") -> Array | None:
        """Return KL(self || other), or None if it needs integration."""
        return None

    def _compute_log_partition(self) -> Array:
        """Return A(eta), or NaN if it is not finite."""
        return _replace_infinite(
            self.family._compute_cumulant("log_partition", self.eta, self._extra_breakpoints)
        )

    def _compute_mean(
        self,
        function: Callable[[Array], Array],
        features: NarrowFeatures | None,
        extra_breakpoints: Array | None = None,
    ) -> Array:
        """Return the mean of a vector pytree `function` with these `features`, for an unbatched eta."""
        points = self._extra_breakpoints if extra_breakpoints is None else extra_breakpoints
        return partition.compute_function_cumulant(
            1, self.family._integrand, Function(function), features, self.eta, points
        )


class Exponent(Pytree):
    """log h + eta · phi at one point, as a vector of length one."""

    integrand: Integrand
    eta: Array

    def __call__(self, x: Array) -> Array:
        if self.integrand.structure is not None:
            return self.integrand.compute_projection(x[None], jnp.append(1, self.eta))
        return compute_exponent(self.eta, self.integrand.evaluate(x[None]))


@cached_jit
def _replace_infinite(value: Array) -> Array:
    return value + jnp.where(jnp.isfinite(value), 0, jnp.nan)


@cached_jit
def _compute_log_prob(distribution: Distribution, x: Array, log_partition: Array) -> Array:
    def evaluate_point(element: Distribution, x: Array) -> Array:
        support = element.family.support
        is_inside = support.contains(x[None])[0]
        # phi is not evaluated outside the support, where it could put NaN into a gradient.
        point = jnp.where(is_inside, support.canonicalize(x), support.any_point())
        value = Exponent(element.family._integrand, jnp.nan_to_num(element.eta))(point)[0]
        outside_value = jnp.where(jnp.any(jnp.isnan(x)), jnp.nan, -jnp.inf)
        return jnp.where(is_inside, value, outside_value)

    return (
        vectorize(evaluate_point, distribution, Batched(x, len(distribution.family.support.event_shape)))
        - log_partition
    )


@cached_jit(static_argnums=0)
def _integrate_cumulant(
    order: int, distribution: Distribution, function: Function, features: NarrowFeatures | None
) -> Array:
    def compute_element(element: Distribution) -> Array:
        return partition.compute_function_cumulant(
            order, element.family._integrand, function, features, element.eta, element._extra_breakpoints
        )

    return vectorize(compute_element, distribution)


@cached_jit
def _compute_mean_exponent(distribution: Distribution) -> Array:
    def compute_element(element: Distribution) -> Array:
        return element._compute_mean(Exponent(element.family._integrand, element.eta), NO_FEATURES)[0]

    return vectorize(compute_element, distribution)


@cached_jit(static_argnums=2)
def _draw_samples(distribution: Distribution, key: Array, shape: tuple[int, ...]) -> Array:
    support = distribution.family.support
    if isinstance(support, Space) and not support.is_enumerable:
        return _sample_space(distribution, key, shape)
    min_uniform = get_precision().eps / 2
    uniform = jax.random.uniform(
        key, shape + distribution.batch_shape, get_precision().dtype, minval=min_uniform
    )
    return transform_uniform(distribution, uniform)


def _sample_space(distribution: Distribution, key: Array, shape: tuple[int, ...]) -> Array:
    """Draw from each distribution on a multivariate support, with a key of its own."""

    def compute_element(element: Distribution, indices: Array) -> Array:
        integral = compute_integral(element.family._integrand, element.eta)
        draws = integral.rule.draw(jax.random.fold_in(key, indices[0]), len(indices))
        return jnp.where(integral.sentinel == 0, draws, jnp.nan)

    batch, support = distribution.batch_shape, distribution.family.support
    indices = jnp.broadcast_to(jnp.arange(math.prod(batch)).reshape(batch), shape + batch)
    if not indices.size:
        return jnp.zeros(indices.shape + support.event_shape)
    draws = map_with_values(compute_element, lax.stop_gradient(distribution), indices)
    if support.discrete:
        return draws
    # A draw by rejection has no derivative, and zero would be a wrong one.
    return attach_jvp(draws, lambda draws, eta: jnp.nan * draws * jnp.sum(eta), draws, distribution.eta)
