"""Distributions of the families that have closed forms."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax.core.autodiff import attach_jvp, replace_invalid
from expfam_jax.core.linalg import reduce_rows
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Batched, Function, are_trees_equal, infer_core_ndims
from expfam_jax.data.arrays import Numbers
from expfam_jax.data.types import DataLike
from expfam_jax.execution.devices import get_mesh_sharding
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import broadcast_batch_shapes, map_row_blocks, vectorize
from expfam_jax.family import Distribution, Family
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.features import NO_FEATURES
from expfam_jax.named.base import ParamDict, Params
from expfam_jax.special.tails import extend_inverse, reduce_to_smaller_tail

# With fewer entries of x for each batch element, the direct log density is not worth compiling.
_MIN_DIRECT_FORMULA_SIZE = 1024
# The working-set size, in array entries, that is assumed for one iteratively computed value in a row block.
_ITERATION_WORKING_SET = 256
# A bound on the relative error of a discrete closed-form tail, in units of eps.
_DISCRETE_TAIL_ULPS = 256


class ClosedDistribution(Distribution):
    """A distribution that stores eta or the conventional parameters as given, so that neither is rounded."""

    family: Any

    @property
    def eta(self) -> Array:
        return self._map_params(_get_eta) if isinstance(self._state, dict) else self._state

    @property
    def params(self) -> dict[str, Array]:
        return self.family._compute_params(self._state)

    def log_prob(self, x: DataLike) -> Array:
        return _compute_log_prob(self, self.family._as_points(x))

    def mean(self) -> Array:
        return self.family.support.decode(super().mean())

    def entropy(self) -> Array:
        has_closed_form = self.family._is_overridden("_entropy") or not self.family._is_overridden(
            "_log_base"
        )
        return self._map_params(_compute_entropy) if has_closed_form else super().entropy()

    def __repr__(self) -> str:
        params = ", ".join(f"{name}={value}" for name, value in self.params.items())
        return f"{self.family!r}.from_params({params})"

    @property
    def _state_core_ndims(self) -> tuple[int, ...]:
        return self.family._get_state_core_ndims(self._state)

    def _map_params(self, function: Callable[..., Any], value: Any = None) -> Any:
        """Evaluate `function(family, m, value)` across the batch. Invalid elements give NaN."""
        return _map_batch(function, self, value)

    def _to_integrable(self) -> Distribution:
        return Distribution._from_state(_DensityFamily(self), np.zeros(1, get_precision().dtype))

    def _compute_tail(self, x: Numbers, upper: bool, log: bool) -> Array:
        if not self.family._is_overridden("_compute_tails"):
            return super()._compute_tail(x, upper, log)
        return _map_in_blocks(_TailQuery(upper, log), self, x)

    def _invert_tail(self, q: Numbers, upper: bool) -> Array:
        if not self.family._is_overridden("_compute_tails"):
            return super()._invert_tail(q, upper)
        return _map_in_blocks(_InverseQuery(upper), self, q)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        has_closed_form = self.family._is_overridden("_sample") or self.family._is_overridden(
            "_compute_tails"
        )
        return _draw_samples(self, key, shape) if has_closed_form else super()._sample(key, shape)

    def _compute_entry_cumulants(self, order: int) -> Array:
        if not self.family._is_overridden("_mean_and_variance"):
            return super()._compute_entry_cumulants(order)
        return self._map_params(_compute_mean_and_variance)[order - 1]

    def _compute_closed_form_kl(self, other: Distribution) -> Array | None:
        if not isinstance(other, ClosedDistribution) or not are_trees_equal(self.family, other.family):
            return None
        if not self.family._is_exponential:
            return None
        return self._map_params(_compute_kl, other)


class _DensityFamily(Family):
    """A family whose base measure is `distribution`, so that integration uses the exact log density."""

    distribution: ClosedDistribution

    def __post_init__(self) -> None:
        self._set(names=("0",), _core_ndims=self.distribution._core_ndims)

    @property
    def _integrand(self) -> Integrand:
        log_base = Function(Partial(_evaluate_log_density, self.distribution))
        return Integrand(
            Function(_compute_zero_statistic),
            log_base,
            self.distribution.family.support,
            None,
            features=NO_FEATURES,
        )

    @property
    def _is_smooth(self) -> bool:
        return True

    @property
    def _closed_form(self) -> Function:
        return Function(jnp.sum)


def _evaluate_log_density(distribution: ClosedDistribution, x: Array) -> Array:
    m = distribution.family._build_params(distribution._state)
    return jnp.where(m.valid, distribution.family._log_density(m, x), jnp.nan)


def _compute_zero_statistic(x: Array) -> Array:
    return jnp.zeros(1, x.dtype)


@cached_jit(static_argnums=0)
def _map_batch(function: Callable[..., Any], distribution: Any, value: Any) -> Any:
    def evaluate_element(distribution: ClosedDistribution, value: Any) -> Any:
        family, state = distribution.family, distribution._state
        m = family._build_params(state)
        return replace_invalid(function(family, m, value), m.valid, state)

    return vectorize(evaluate_element, distribution, value)


@cached_jit(static_argnums=0)
def _map_in_blocks(function: Callable[..., Array], distribution: ClosedDistribution, values: Array) -> Array:
    """Evaluate an iterative `function` at `values`, one block of rows at a time.

    A block fits in the CPU cache, and its loop ends when its own slowest value has converged.
    """
    batch = distribution.batch_shape
    shape = broadcast_batch_shapes([values.shape, batch])
    if get_mesh_sharding(values) or shape[len(shape) - len(batch) :] != batch or not values.size:
        return distribution._map_params(function, Batched(values, 0))
    rows = jnp.broadcast_to(values, shape).reshape(-1, *batch)
    results = map_row_blocks(
        lambda rows: distribution._map_params(function, Batched(rows, 0)),
        rows,
        _ITERATION_WORKING_SET * math.prod(batch),
    )
    return results.reshape(shape)


def _get_eta(family: Any, m: Params, _: None) -> Array:
    return m.eta


def _evaluate_inside_support(family: Any, m: Params, x: Array) -> Array:
    """Return the log density inside the support and 0 outside, where it could make a gradient NaN."""
    is_inside = family.support.contains(x[None])[0]
    value = family._log_density(
        m, family.support.canonicalize(jnp.where(is_inside, x, family.support.any_point()))
    )
    return jnp.where(is_inside, value, 0)


def _evaluate_at_point(log_density: Callable[..., Array], family: Any, values: ParamDict, x: Array) -> Array:
    """Evaluate `log_density` at `x`. The result is -inf outside the support, and NaN for invalid input."""
    m, support = Params(**values), family.support
    fallback = jnp.minimum(reduce_rows(jnp.minimum, x.reshape(-1)), jnp.where(m.valid, -jnp.inf, jnp.nan))
    value = log_density(family, m, support.canonicalize(x))
    return jnp.where(support.contains(x[None])[0] & m.valid, value, fallback)


def _compute_density_params(distribution: ClosedDistribution) -> ParamDict:
    """Return the attributes of `Params` with the log partition, which does not depend on x."""
    m = distribution.family._build_params(distribution._state)
    return {**vars(m), "log_partition": distribution.family._log_partition(m)}


@cached_jit
def _compute_log_prob(distribution: ClosedDistribution, x: Array) -> Array:
    """Return the log density, by the direct formula if x is large and every element is well conditioned."""
    detached, detached_x = jax.lax.stop_gradient((distribution, x))
    family, values = detached.family, vectorize(_compute_density_params, detached)
    event_ndim = len(distribution.family.support.event_shape)
    params = Batched(values, infer_core_ndims(values, values["valid"]))

    def evaluate(log_density: Callable[..., Array]) -> Array:
        function = functools.partial(_evaluate_at_point, log_density)
        return vectorize(function, family, params, Batched(detached_x, event_ndim))

    evaluate_robust = functools.partial(evaluate, type(family)._log_density)
    evaluate_direct = functools.partial(evaluate, type(family)._direct_log_density)
    has_many_points = x.size >= _MIN_DIRECT_FORMULA_SIZE * values["valid"].size
    if has_many_points and family._is_overridden("_is_well_conditioned"):
        is_well_conditioned = vectorize(
            lambda family, values: family._is_well_conditioned(Params(**values)), family, params
        )
        value = jax.lax.cond(jnp.all(is_well_conditioned), evaluate_direct, evaluate_robust)
    else:
        value = evaluate_robust()
    return attach_jvp(
        value,
        lambda distribution, x: distribution._map_params(_evaluate_inside_support, Batched(x, event_ndim)),
        distribution,
        x,
    )


def _compute_mean_and_variance(family: Any, m: Params, _: None) -> tuple[Array, Array]:
    return family._mean_and_variance(m)


def _compute_entropy(family: Any, m: Params, _: None) -> Array:
    return family._entropy(m)


@dataclasses.dataclass(frozen=True)
class _TailQuery:
    """A function that evaluates one tail. Equal options give equal instances, which share a program."""

    upper: bool
    log: bool

    def __call__(self, family: Any, m: Params, x: Array) -> Array:
        return family._evaluate_tail(m, x, self.upper, self.log)


@dataclasses.dataclass(frozen=True)
class _InverseQuery:
    """A function that inverts one tail. Equal options give equal instances, which share a program."""

    upper: bool

    def __call__(self, family: Any, m: Params, q: Array) -> Array:
        def invert(q: Array) -> Array:
            if not family.support.discrete:
                return family._invert_tail(m, q, self.upper)
            rtol = _DISCRETE_TAIL_ULPS * get_precision().eps
            return family._invert_tail(m, *reduce_to_smaller_tail(q, self.upper, rtol))

        return extend_inverse(invert, family.support.ends, q, self.upper)


def _compute_kl(family: Any, m: Params, other: ClosedDistribution) -> Array:
    expected, other_params = family._expected(m), family._build_params(other._state)
    return replace_invalid(
        family._kernel(m, *expected) - family._kernel(other_params, *expected),
        other_params.valid,
        other._state,
    )


@cached_jit(static_argnums=2)
def _draw_samples(distribution: ClosedDistribution, key: Array, shape: tuple[int, ...]) -> Array:
    family, shape = distribution.family, shape + distribution.batch_shape
    compute_params = lambda distribution: vars(distribution.family._build_params(distribution._state))
    values = vectorize(compute_params, distribution)
    event_shape = family.support.event_shape
    if 0 in shape:
        return jnp.zeros(shape + event_shape)
    is_valid = values["valid"].reshape(values["valid"].shape + (1,) * len(event_shape))
    return jnp.where(is_valid, family._sample(Params(**values), key, shape), jnp.nan)
