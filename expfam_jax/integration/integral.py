"""The integration rule for one eta, with its status and error estimate."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.precision import MOMENT_TOLERANCE_FACTOR, get_precision
from expfam_jax.core.status import Status
from expfam_jax.integration.discrete.sums import ExactSum, require_sums
from expfam_jax.integration.integrand import Integrand, compute_exponent, estimate_rounding_error
from expfam_jax.integration.line.adaptive import Criterion, Mesh, Panels, build_mesh
from expfam_jax.integration.line.panels import weight_errors
from expfam_jax.integration.line.rounding import estimate_breakpoint_rounding, estimate_unreachable_mass
from expfam_jax.integration.rule import Rule
from expfam_jax.integration.search.locate import locate_features
from expfam_jax.integration.space.cubature import Cubature
from expfam_jax.supports import Sites, Space


class Integral(NamedTuple):
    """A rule and its status.

    A sentinel is added to a result. It is 0 if the result is accurate, an infinity if the result is infinite,
    and otherwise NaN.
    """

    rule: Any
    """A `Rule`, a `Cubature` in several dimensions, or an `ExactSum` on sites."""
    status: Array
    error: Array
    mean_sentinels: Array
    variance_sentinels: Array
    mesh: Mesh | None

    @property
    def sentinel(self) -> Array:
        """The sentinel of log Z."""
        return jnp.where(
            self.status == Status.OK, 0, jnp.where(self.status == Status.DIVERGENT, jnp.inf, jnp.nan)
        )


class _Estimate(NamedTuple):
    """An integral before its error is compared with the tolerance."""

    rule: Any
    diverges: Array
    error: Array
    mean_sentinels: Array
    variance_sentinels: Array
    mesh: Mesh | None = None


def compute_moment_errors(order: int, first_statistic: int, panels: Panels, *_: object) -> Array:
    """Return each panel's error in log Z and in the moments up to `order`, from `first_statistic` on."""
    errors = weight_errors(panels.estimate)
    moment_errors = errors.mean + errors.variance if order == 2 else errors.mean
    return errors.mass + jnp.max(moment_errors[:, first_statistic:], axis=1) / MOMENT_TOLERANCE_FACTOR


def compute_integral(
    integrand: Integrand,
    eta: Array,
    extra_breakpoints: Array | None = None,
    criterion: Criterion | None = None,
    first_statistic: int = 0,
    split_evenly: bool = False,
) -> Integral:
    """Sum over an enumerable support, or refine a mesh on any other.

    The error is controlled for log Z and for the moments of the statistics from index `first_statistic` on.
    The other parameters apply on a line: `criterion` replaces that error criterion, `extra_breakpoints` mark
    narrow features, and `split_evenly` suits a criterion that needs relative accuracy in the tails.
    """
    eta = lax.stop_gradient(eta)
    if integrand.support.is_enumerable:
        return _sum_enumerable(integrand, eta)
    if isinstance(integrand.support, Sites):
        return _sum_sites(ExactSum(require_sums(integrand, len(eta)), eta))
    integrand = locate_features(integrand)
    if isinstance(integrand.support, Space):
        return _integrate_space(Cubature.from_integrand(integrand, eta, first_statistic))
    mesh = build_mesh(
        integrand,
        eta,
        extra_breakpoints,
        criterion or functools.partial(compute_moment_errors, 2, first_statistic),
        split_evenly,
    )
    diagnoses, tolerance = mesh.diagnoses, get_precision().tolerance
    errors = weight_errors(
        jax.tree.map(lambda *leaves: jnp.concatenate(leaves), mesh.panels.estimate, diagnoses.estimate)
    )
    error, mean_error, variance_error = (jnp.sum(error, axis=0) for error in errors)

    infinite_mean = jnp.sum(diagnoses.infinite_mean, axis=0)
    mean_sentinels = jnp.where(infinite_mean != 0, infinite_mean, _select_sentinel(mean_error, tolerance))
    infinite_variance = jnp.any(diagnoses.infinite_variance, axis=0)
    variance_sentinels = jnp.where(
        infinite_variance, jnp.inf, _select_sentinel(mean_error + variance_error, tolerance)
    )
    error += estimate_unreachable_mass(integrand, eta, mesh)
    rule, diverges = mesh.build_rule(), jnp.any(diagnoses.diverges)
    estimate = _Estimate(rule, diverges, error, mean_sentinels, variance_sentinels, mesh)
    return _check_estimate(
        estimate,
        eta,
        _estimate_mean_rounding_error(rule, eta) + estimate_breakpoint_rounding(integrand, mesh),
        tolerance,
    )


def _integrate_space(cubature: Cubature) -> Integral:
    mesh, tolerance = cubature.mesh, get_precision().cubature_tolerance
    error, mean_error, variance_error = mesh.errors
    sentinels = (
        _select_sentinel(mean_error, tolerance),
        _select_sentinel(mean_error + variance_error, tolerance),
    )
    rounding_error = jnp.sum(cubature.probabilities * mesh.cells.estimate.rounding_error)
    return _check_estimate(
        _Estimate(cubature, mesh.diverges, error, *sentinels), cubature.eta, rounding_error, tolerance
    )


def _sum_sites(exact_sum: ExactSum) -> Integral:
    """Return the integral of an exact sum, which is not finite if a statistic is not finite at some point."""
    diverges, sentinels = exact_sum.compute_cumulants()[0] == jnp.inf, jnp.zeros_like(exact_sum.eta)
    estimate = _Estimate(exact_sum, diverges, jnp.zeros(()), sentinels, sentinels)
    return _check_estimate(estimate, exact_sum.eta, exact_sum.estimate_rounding_error(), 0)


def _sum_enumerable(integrand: Integrand, eta: Array) -> Integral:
    integrand_values = integrand.evaluate()
    values = lax.stop_gradient(compute_exponent(eta, integrand_values))
    # A statistic may be infinite at a point with mass, if its eta is zero.
    is_unbounded = jnp.isinf(integrand_values[1:]) & (values > -jnp.inf)
    mean_sentinels = lax.stop_gradient(jnp.sum(jnp.where(is_unbounded, integrand_values[1:], 0), axis=1))
    rule = Rule.from_values(
        integrand_values.at[1:].set(jnp.where(is_unbounded, 0, integrand_values[1:])), jnp.zeros_like(values)
    )
    estimate = _Estimate(
        rule, jnp.any(values == jnp.inf), jnp.zeros(()), mean_sentinels, jnp.abs(mean_sentinels)
    )
    return _check_estimate(estimate, eta, _estimate_mean_rounding_error(rule, eta), 0)


def _select_sentinel(error: Array, tolerance: float) -> Array:
    return jnp.where(error <= MOMENT_TOLERANCE_FACTOR * tolerance, 0, jnp.nan)


def _estimate_mean_rounding_error(rule: Rule, eta: Array) -> Array:
    """Return the mean rounding error of the exponent under the distribution."""
    rule = lax.stop_gradient(rule)
    masses = jax.nn.softmax(rule.compute_log_masses(eta))
    integrand_values = jnp.concatenate([rule.log_weights[None], rule.statistics])
    return jnp.sum(jnp.where(masses == 0, 0, masses * estimate_rounding_error(eta, integrand_values)))


def _check_estimate(estimate: _Estimate, eta: Array, rounding_error: Array, tolerance: float) -> Integral:
    is_accurate = (estimate.error <= tolerance + 4 * rounding_error) & (
        rounding_error <= get_precision().max_rounding_error
    )
    diverges = estimate.diverges & jnp.all(jnp.isfinite(eta))
    status = jnp.where(diverges, Status.DIVERGENT, jnp.where(is_accurate, Status.OK, Status.INACCURATE))
    mean_sentinels, variance_sentinels = (
        jnp.where(status == Status.OK, sentinels, jnp.nan)
        for sentinels in (estimate.mean_sentinels, estimate.variance_sentinels)
    )
    error = jnp.where(diverges, jnp.nan, estimate.error + rounding_error)
    return Integral(
        estimate.rule, status.astype(jnp.int32), error, mean_sentinels, variance_sentinels, estimate.mesh
    )
