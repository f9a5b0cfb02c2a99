"""The computations that depend on the method of a fit: its covariance, likelihood and diagnostics.

A `FitResult` holds one `Estimator`, and delegates each of these to it.
"""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.pytree import Batched, Pytree, get_namespace, is_traced, static
from expfam_jax.execution.batching import flatten_batch, to_jax_array
from expfam_jax.execution.devices import get_mesh_sharding
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family import Distribution, Family
from expfam_jax.inference.covariance import (
    get_inverse_fisher,
    invert_regularized,
    map_real_and_imaginary,
    mask_covariance,
    propagate_covariance,
)
from expfam_jax.inference.estimate import Estimate
from expfam_jax.inference.log_partition import LogPartition
from expfam_jax.solvers.penalties import Regularizer

# A covariance matrix of this size takes half a gigabyte, and a minute or two to compute.
_MAX_COVARIANCE_SIZE = 8192


class Estimator(Pytree):
    """The default estimator, for an estimate that stores its inverse Fisher matrix with its derivatives.

    Each method takes the family and the estimate of a whole batch, and may return NumPy arrays.
    """

    success_message: str = static(default="Converged.", kw_only=True)

    is_lazy = False
    """Whether the covariance is expensive, and so is cached once it is computed."""

    def build_distribution(self, family: Family, estimate: Estimate) -> Distribution:
        """Return the fitted distribution."""
        breakpoints = estimate.extra_breakpoints
        is_concrete = not is_traced(breakpoints) and not get_mesh_sharding(breakpoints)
        # Without extra breakpoints, the distribution shares its compiled code with any other of the family.
        is_unused = breakpoints is None or (is_concrete and np.isnan(np.asarray(breakpoints)).all())
        return family(to_jax_array(estimate.eta))._replace(
            _extra_breakpoints=None if is_unused else breakpoints
        )

    def attach_log_partition(
        self, distribution: Distribution, get_log_partition: Callable[[], LogPartition]
    ) -> Distribution:
        """Return `distribution`, which uses `get_log_partition` if it cannot compute log Z itself."""
        return distribution

    def compute_covariance(self, family: Any, estimate: Estimate) -> Any:
        """Return the covariance of the estimate, with NaN where it is undefined."""
        if isinstance(estimate.inverse_fisher, np.ndarray) and not is_traced((family, estimate)):
            with np.errstate(all="ignore"):
                return _divide_by_count(estimate.inverse_fisher, jax.tree.map(np.asarray, estimate))
        return _compute_covariance(self, family, estimate)

    def compute_standard_errors(
        self, family: Any, estimate: Estimate, get_covariance: Callable[[], Any]
    ) -> Any:
        """Return the standard errors of the estimate."""
        covariance = get_covariance()
        if not isinstance(covariance, np.ndarray):
            return _compute_standard_errors(covariance)
        with np.errstate(all="ignore"):
            return _compute_standard_errors.__wrapped__(covariance)

    def compute_params_errors(
        self, family: Family, estimate: Estimate, get_covariance: Callable[[], Any]
    ) -> dict[str, Array]:
        """Return the standard errors of the family's `params`, to first order."""
        if family._has_conventional_params:
            return _propagate_to_params(family, estimate.eta, get_covariance())
        return family._compute_params(
            to_jax_array(self.compute_standard_errors(family, estimate, get_covariance))
        )

    def compute_factor(self, family: Any, estimate: Estimate) -> Array | None:
        """Return a matrix R for which `R @ R.T` is the covariance, if R is known more precisely than that."""
        return None

    def compute_loglik(
        self, family: Any, estimate: Estimate, get_log_partition: Callable[[], LogPartition]
    ) -> Array:
        """Return the total log likelihood of the data."""
        return to_jax_array(estimate.loglik if estimate.observed is None else estimate.observed.loglik)

    def compute_log_partition_stderr(
        self, family: Any, estimate: Estimate, get_log_partition: Callable[[], LogPartition]
    ) -> Array:
        """Return the Monte Carlo error of the log Z in `compute_loglik`."""
        return get_log_partition().stderr

    def compute_log_partition(self, family: Family, estimate: Estimate) -> LogPartition:
        """Return log Z and the entropy at the estimate of an approximate method."""
        _raise_undefined("log_partition", "'mcmc', 'pseudolikelihood' or 'score_matching'")

    def compute_mc_stderr(self, family: Family, estimate: Estimate) -> Array:
        """Return the Monte Carlo error of eta."""
        _raise_undefined("mc_stderr", "'mcmc'")

    def get_ess(self, estimate: Estimate) -> Array:
        """Return the effective sample size of each statistic in the last run of the chains."""
        _raise_undefined("ess", "'mcmc'")

    def get_r_hat(self, estimate: Estimate) -> Array:
        """Return the Gelman-Rubin statistic of each statistic in the last run of the chains."""
        _raise_undefined("r_hat", "'mcmc'")

    def compute_pseudo_loglik(self, estimate: Estimate) -> Array:
        """Return the maximized log pseudolikelihood."""
        _raise_undefined("pseudo_loglik", "'pseudolikelihood'")

    def format_footer(self, estimate: Estimate) -> str | None:
        """Return the line under the table of one fit, or None for the line of information criteria."""
        return None

    def select_elements(self, index: Any) -> Self:
        """Return the estimator of the batch elements at `index`."""
        return self

    def _get_inverse_fisher(self, family: Any, estimate: Estimate) -> Array:
        return estimate.inverse_fisher


class QuadratureEstimator(Estimator):
    """Attaches the derivatives of the inverse Fisher matrix only on access, since they need integrals."""

    success_message: str = static(default="Converged, and the integral was verified.", kw_only=True)

    def _get_inverse_fisher(self, family: Any, estimate: Estimate) -> Array:
        return vectorize(get_inverse_fisher, family, estimate)


class MatrixFreeEstimator(Estimator):
    """Computes the covariance on first access, since the fit formed no Fisher matrix."""

    regularizer: Regularizer | None

    is_lazy = True

    def compute_covariance(self, family: Any, estimate: Estimate) -> Array:
        return self._map_matrices(type(self)._compute_one_covariance, family, estimate)

    def _compute_one_covariance(self, family: Family, estimate: Estimate) -> Array:
        return self._invert_hessian(family, family.fisher(estimate.eta), estimate) / estimate.n

    def _invert_hessian(self, family: Family, hessian: Array, estimate: Estimate) -> Array:
        return invert_regularized(
            hessian, self.regularizer, estimate, getattr(family._integrand.structure, "gauge_count", 0)
        )

    def _map_matrices(self, method: Callable[..., Array], family: Family, estimate: Estimate) -> Array:
        """Apply `method(self, family, estimate)` to each batch element in turn."""
        if family.size > _MAX_COVARIANCE_SIZE:
            raise ValueError(
                f"Standard errors are computed for up to {_MAX_COVARIANCE_SIZE:,} statistics, "
                f"but family.size is {family.size:,}."
            )
        return _map_matrices(method, self, family._attach_elimination(), estimate)


def _raise_undefined(attribute: str, methods: str) -> NoReturn:
    raise AttributeError(f"{attribute} exists only after a fit with method={methods}.")


def _divide_by_count(inverse_fisher: Any, estimate: Estimate) -> Any:
    return mask_covariance(inverse_fisher, estimate, estimate.n[..., None, None])


@cached_jit
def _compute_covariance(estimator: Estimator, family: Any, estimate: Estimate) -> Array:
    return _divide_by_count(estimator._get_inverse_fisher(family, estimate), estimate)


@cached_jit
def _compute_standard_errors(covariance: Any) -> Any:
    xp = get_namespace(covariance)
    return xp.sqrt(xp.diagonal(covariance, axis1=-2, axis2=-1))


@cached_jit
def _propagate_to_params(family: Family, eta: Array, covariance: Array) -> dict[str, Array]:
    def propagate_one(family: Family, eta: Array, covariance: Array) -> dict[str, Array]:
        def compute_errors(jacobian: Array) -> Array:
            variances = jnp.diagonal(propagate_covariance(jacobian.reshape(-1, len(eta)), covariance))
            return jnp.sqrt(variances).reshape(jacobian.shape[:-1])

        jacobians, params = jax.jacfwd(lambda eta: (family._compute_params(eta),) * 2, has_aux=True)(eta)
        return {
            name: map_real_and_imaginary(compute_errors, jacobians[name]) + 0 * params[name]
            for name in params
        }

    return vectorize(propagate_one, family, Batched(eta, 1), Batched(covariance, 2))


@cached_jit(static_argnums=0)
def _map_matrices(
    method: Callable[..., Array], estimator: Estimator, family: Family, estimate: Estimate
) -> Array:
    estimates, shape = flatten_batch(estimate)
    matrices = jax.lax.map(
        lambda element: mask_covariance(method(estimator, family, element), element), estimates
    )
    return matrices.reshape(shape + matrices.shape[1:])
