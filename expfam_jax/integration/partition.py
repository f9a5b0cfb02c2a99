"""log Z and its derivatives for one eta. A divergent value is infinite, and an inaccurate one is NaN."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.autodiff import replace_invalid
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Function, Pytree
from expfam_jax.core.settings import with_standard_promotion
from expfam_jax.core.status import Status
from expfam_jax.execution.vectorize import make_sequential
from expfam_jax.integration.discrete.sums import ExactSum
from expfam_jax.integration.integral import Integral, compute_integral, compute_moment_errors
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.features import NarrowFeatures
from expfam_jax.integration.search.locate import find_features, locate_features


class PartitionResult(NamedTuple):
    """The outputs of one integral."""

    log_partition: Array
    moments: Array
    fisher: Array
    status: Array
    error: Array

    @property
    def pending(self) -> Array:
        """True if the status is not OK, so that a later stage should try a refined rule."""
        return self.status != Status.OK


def _compute_log_partition(integral: Integral, eta: Array) -> Array:
    """Return log Z, whose first two derivatives are finite only if the corresponding moments are."""
    value = _apply_sentinels(integral.rule.log_partition(eta), integral.sentinel)
    return value + _attach_sentinels(eta, integral.mean_sentinels, integral.variance_sentinels)


def _compute_moments(integral: Integral, eta: Array) -> Array:
    gradient = _apply_sentinels(jax.grad(integral.rule.log_partition)(eta), integral.mean_sentinels)
    return gradient + _attach_diagonal_jacobian(eta, integral.variance_sentinels)


def _compute_fisher(integral: Integral, eta: Array) -> Array:
    """Return the Fisher matrix. A covariance is NaN unless both variances are accurate."""
    sentinels = integral.variance_sentinels
    sentinels = jnp.where(jnp.eye(len(eta), dtype=bool), sentinels, 0 * sentinels + 0 * sentinels[:, None])
    rule = integral.rule
    hessian = rule.compute_fisher(eta) if isinstance(rule, ExactSum) else jax.hessian(rule.log_partition)(eta)
    return _apply_sentinels(hessian / 2 + hessian.T / 2, sentinels)


_FIELD_FUNCTIONS: dict[str, Callable[[Integral, Array], Array]] = {
    "log_partition": _compute_log_partition,
    "moments": _compute_moments,
    "fisher": _compute_fisher,
    "status": lambda integral, _: integral.status,
    "error": lambda integral, _: integral.error,
}


def compute_fields(
    names: tuple[str, ...], integrand: Integrand, eta: Array, extra_breakpoints: Array | None
) -> tuple[Array, ...]:
    """Compute the fields `names` of `PartitionResult` from one integral."""
    return make_sequential(functools.partial(_compute_fields, names))(
        locate_features(integrand), eta, extra_breakpoints
    )


def _compute_fields(
    names: tuple[str, ...], integrand: Integrand, eta: Array, extra_breakpoints: Array | None
) -> tuple[Array, ...]:
    integral = compute_integral(integrand, eta, extra_breakpoints)
    return tuple(_invalidate_derivatives(integrand, _FIELD_FUNCTIONS[name](integral, eta)) for name in names)


def compute_function_cumulant(
    order: int,
    integrand: Integrand,
    function: Function,
    features: NarrowFeatures | None,
    eta: Array,
    extra_breakpoints: Array | None,
) -> Array:
    """Return the mean (`order` 1) or the variance (`order` 2) of each entry of `function` of one point.

    `function` is appended to the statistics with natural parameters of zero, and log Z is differentiated in
    those. `features` are the narrow features of `function`, or None to search for them.
    """
    integrand = locate_features(integrand)
    assert integrand.features is not None
    features = features or find_features([function], integrand.support)
    integrand = integrand._replace(features=integrand.features.merge(features))
    return make_sequential(functools.partial(_compute_function_cumulant, order))(
        integrand, function, eta, extra_breakpoints
    )


def _compute_function_cumulant(
    order: int, integrand: Integrand, function: Function, eta: Array, extra_breakpoints: Array | None
) -> Array:
    point = jax.ShapeDtypeStruct(integrand.support.event_shape, get_precision().dtype)
    zeros = jnp.zeros_like(jax.eval_shape(function, point))
    extended = integrand._replace(
        statistics=Function(_Concatenation(integrand.statistics, function)), structure=None, elimination=None
    )
    criterion = functools.partial(compute_moment_errors, order, len(eta))
    integral = compute_integral(extended, jnp.append(eta, zeros), extra_breakpoints, criterion, len(eta))
    compute_mean = jax.grad(lambda extra: integral.rule.log_partition(jnp.append(eta, extra)))
    if order == 1:
        value, sentinels = compute_mean(zeros), integral.mean_sentinels
    else:
        value, sentinels = jnp.diagonal(jax.jacfwd(compute_mean)(zeros)), integral.variance_sentinels
    return _invalidate_derivatives(extended, _apply_sentinels(value, sentinels[len(eta) :]))


class _Concatenation(Pytree):
    first: Function
    second: Function

    def __call__(self, x: Array) -> Array:
        return jnp.concatenate([self.first(x), self.second(x)])


def _apply_sentinels(value: Array, sentinels: Array) -> Array:
    return jnp.where(sentinels == 0, value, sentinels)


def _invalidate_derivatives(integrand: Integrand, value: Array) -> Array:
    """Return `value`, with NaN derivatives in the arrays of phi and h where it is not finite."""
    is_float = lambda array: jnp.issubdtype(jnp.result_type(array), jnp.floating)
    parameters = list(filter(is_float, jax.tree.leaves(integrand.functions)))
    if not parameters or not is_float(value):
        return value
    zeros = jnp.zeros_like(value)
    return value + replace_invalid(zeros, jnp.isfinite(value), parameters, lax.stop_gradient(value))


@jax.custom_jvp
def _attach_sentinels(eta: Array, mean_sentinels: Array, variance_sentinels: Array) -> Array:
    """Return zero, with the sentinels as its gradient and as the diagonal of its Hessian."""
    return jnp.zeros((), eta.dtype)


@_attach_sentinels.defjvp
@with_standard_promotion
def _compute_sentinels_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    eta, mean_sentinels, variance_sentinels = primals
    gradient = lax.stop_gradient(mean_sentinels) + _attach_diagonal_jacobian(eta, variance_sentinels)
    return _attach_sentinels(*primals), jnp.sum(gradient * tangents[0])


@jax.custom_jvp
def _attach_diagonal_jacobian(eta: Array, diagonal: Array) -> Array:
    return jnp.zeros_like(eta)


@_attach_diagonal_jacobian.defjvp
@with_standard_promotion
def _compute_diagonal_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _attach_diagonal_jacobian(*primals), lax.stop_gradient(primals[1]) * tangents[0]
