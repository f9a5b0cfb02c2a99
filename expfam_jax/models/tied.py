"""The joint fit of components whose natural parameters are partly equal, by Newton's method."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.pytree import Batched, Pytree, get_core_ndims, static
from expfam_jax.core.status import Reason, select_reason
from expfam_jax.execution.batching import Stage, flatten_batch, restore_batch, run_stages
from expfam_jax.family import Family
from expfam_jax.fitting.convex import build_minimization, minimize_loss
from expfam_jax.fitting.dispatch import fit_problem
from expfam_jax.fitting.problem import FitProblem, build_failed_estimate
from expfam_jax.fitting.summaries.data import Moments
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.inference.estimate import Estimate
from expfam_jax.inference.estimators import Estimator
from expfam_jax.inference.result import FitResult
from expfam_jax.solvers.diagnostics import diagnose_by_spectrum
from expfam_jax.solvers.objective import Expansion

_MAX_STEPS = 100


def fit_tied(family: Family, shared_indices: tuple[int, ...], data: Moments, init: Any) -> FitResult:
    """Fit the components on the last batch axis of `data`, with equal entries `shared_indices` of eta.

    The components succeed or fail together. Their standard errors and log likelihoods are NaN.
    """
    data = Moments(data.moments, *jnp.broadcast_arrays(data.n, data.log_base, data.data_error, data.row))
    if init is None:
        n = jnp.sum(data.n, axis=-1)
        mean = jnp.sum(data.n[..., None] * data.moments, axis=-2) / n[..., None]
        init = fit_problem(FitProblem(family), Moments.from_targets(family._integrand, mean, n), None).eta[
            ..., None, :
        ]
    # The components are a core axis here, since they are fitted together.
    joint_data = Batched(data, tuple(ndim + 1 for ndim in get_core_ndims(data)))
    elements, batch_shape = flatten_batch(
        (joint_data, Batched(jnp.broadcast_to(init, data.moments.shape), 2))
    )
    joint = run_stages((Stage(_fit_element, None),), _TiedProblem(family, shared_indices), elements)
    return FitResult(family, restore_batch(joint.components, batch_shape), Estimator())


class _TiedProblem(Pytree):
    family: Family
    shared_indices: tuple[int, ...] = static()

    def build_theta_indices(self, component_count: int) -> np.ndarray:
        """Return for each component and each entry of eta its index in theta, the free parameters."""
        size = self.family.size
        is_local = ~np.isin(np.arange(size), self.shared_indices)
        identifiers = np.arange(size) + size * is_local * np.arange(component_count)[:, None]
        return np.unique(identifiers, return_inverse=True)[1].reshape(identifiers.shape)


class _TiedLoss(NamedTuple):
    """The weighted mean of A(eta) - eta · moments over the components, where eta is `theta[indices]`."""

    family: Family
    indices: np.ndarray
    weights: Array
    moments: Array

    def compute_expansion(self, theta: Array) -> Expansion:
        eta, indices = theta[self.indices], self.indices
        log_partition, mean, fisher = self.family._compute_cumulants(
            ("log_partition", "moments", "fisher"), eta
        )
        gradient = jnp.zeros_like(theta).at[indices].add(self.weights[:, None] * (mean - self.moments))
        hessian = jnp.zeros(2 * theta.shape, theta.dtype)
        hessian = hessian.at[indices[:, :, None], indices[:, None]].add(self.weights[:, None, None] * fisher)
        value = dot(self.weights, log_partition - jnp.sum(eta * self.moments, axis=1))
        return Expansion(value, gradient, hessian)

    def compute_value(self, theta: Array) -> Array:
        return self.compute_expansion(theta).value


class _JointEstimate(NamedTuple):
    """Wraps the estimates, so that `run_stages` does not take the axis of the components for a batch axis."""

    components: Estimate


def _fit_element(tied: _TiedProblem, element: tuple[Moments, Array]) -> _JointEstimate:
    (data, init), family = element, tied.family
    problem, indices = FitProblem(family, max_steps=_MAX_STEPS), tied.build_theta_indices(len(data.n))
    loss = _TiedLoss(family, indices, data.n / jnp.sum(data.n), data.moments)
    start = jnp.zeros(indices.max() + 1, init.dtype).at[indices].set(init)
    reference = loss.compute_expansion(start).hessian
    minimization = build_minimization(loss, jnp.diagonal(reference))
    solution = minimize_loss(
        problem, minimization, start, jnp.all(jax.vmap(Moments.find_data_error)(data) == 0)
    )
    theta = minimization.to_original(solution.params)
    curvature = diagnose_by_spectrum(minimization, theta, loss.compute_expansion(theta).hessian, reference)
    # On a continuous support, a vanishing curvature means that a component is collapsing.
    is_collapsed = curvature.is_unbounded & (not family.support.discrete) | ~solution.converged
    diagnosis = Diagnosis(
        failure=select_reason((is_collapsed, Reason.DEGENERATE), otherwise=0),
        is_unbounded=curvature.is_unbounded,
        is_rank_deficient=curvature.is_rank_deficient,
    )

    def build_estimate(data: Moments, indices: Array) -> Estimate:
        data_error, offending_mask = data.find_data_error(), curvature.offending_mask[indices]
        reason = diagnosis._replace(data_error=data_error).classify()
        estimate = build_failed_estimate(problem, reason, data.n).set_values(eta=theta[indices])
        return estimate._replace(
            row=data.row.astype(jnp.int32),
            offending_mask=jnp.where(data_error != 0, ~jnp.isfinite(data.moments), offending_mask),
            undetermined=offending_mask,
            steps=solution.steps,
        )

    return _JointEstimate(jax.vmap(build_estimate)(data, jnp.asarray(indices)))
