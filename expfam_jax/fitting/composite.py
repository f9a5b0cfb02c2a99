"""The fit of a product or a transformed family, which combines the fits of its components."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.status import Status, has_estimate, select_reason
from expfam_jax.data.arrays import Numbers
from expfam_jax.derived.composite import Composite, combine_cumulants
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Distribution, Family
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.summaries.base import FitData, Summary
from expfam_jax.fitting.summaries.composite import (
    CompositeSummary,
    JacobianTerm,
    select_first_error,
    split_data,
)
from expfam_jax.fitting.summaries.data import Observations
from expfam_jax.inference.estimate import Estimate
from expfam_jax.inference.estimators import Estimator
from expfam_jax.inference.result import FitResult


def fit_components(
    solve: Callable[[FitProblem, FitData, Numbers | None], FitResult],
    problem: FitProblem,
    data: FitData,
    init: Numbers | None,
) -> FitResult:
    """Fit each component by `solve`. If one component fails, the whole fit fails."""
    family = problem.family
    component_data, jacobian_term = split_data(family, data)
    inits = [None] * len(component_data) if init is None else family._split_by_component(init)
    problems = [problem._replace(family=component) for component in family.parts]
    return _join_results(family, tuple(map(solve, problems, component_data, inits)), jacobian_term)


def summarize_components(
    summarize: Callable[[Family, Observations], Summary], family: Composite, observations: Observations
) -> Summary:
    """Reduce the observations of each component by `summarize`."""
    component_data, jacobian_term = split_data(family, observations)
    return CompositeSummary(family, tuple(map(summarize, family.parts, component_data)), jacobian_term)


class CompositeEstimator(Estimator):
    """Combines the results of independent components, whose joint covariance is block diagonal."""

    components: tuple[FitResult, ...]

    def build_distribution(self, family: Any, estimate: Estimate) -> Distribution:
        return family._build_distribution(tuple(result.distribution for result in self.components))

    def compute_covariance(self, family: Any, estimate: Estimate) -> Array:
        errors = self.compute_standard_errors(family, estimate, None)
        blocks = combine_cumulants("fisher", [result.cov for result in self.components])
        return blocks + 0 * errors[..., None] * errors[..., None, :]  # NaN also fills the off-diagonal blocks

    def compute_standard_errors(self, family: Any, estimate: Estimate, get_covariance: Any) -> Array:
        return combine_cumulants("moments", [result._compute_errors() for result in self.components])

    def compute_params_errors(self, family: Any, estimate: Estimate, get_covariance: Any) -> dict[str, Array]:
        return family._merge_params([result.params_stderr for result in self.components])

    def select_elements(self, index: Any) -> Self:
        return self._replace(components=tuple(result[index] for result in self.components))


@cached_jit
def _join_results(
    family: Composite, results: tuple[FitResult, ...], jacobian_term: JacobianTerm
) -> FitResult:
    estimates = [result._estimate for result in results]
    worst_reason = functools.reduce(jnp.maximum, [estimate.reason for estimate in estimates])
    component_errors = [
        (jnp.where(estimate.status == Status.INVALID_DATA, estimate.reason, 0), estimate.row)
        for estimate in estimates
    ]
    data_error, row = select_first_error([jacobian_term.error, *component_errors])
    reason = select_reason((data_error != 0, data_error), otherwise=worst_reason)
    concatenate = lambda vectors: combine_cumulants("moments", list(vectors))
    joint_estimate = estimates[0]._replace(
        reason=reason,
        row=jnp.broadcast_to(row, reason.shape),
        offending_mask=concatenate(
            estimate.offending_mask & (estimate.reason == reason)[..., None] for estimate in estimates
        ),
        eta=concatenate(estimate.eta for estimate in estimates),
        inverse_fisher=None,
        undetermined=concatenate(estimate.undetermined for estimate in estimates),
        loglik=sum(estimate.loglik for estimate in estimates) + jacobian_term.log_jacobian,
        rank=functools.reduce(jnp.add, [estimate.rank for estimate in estimates]),
        steps=functools.reduce(jnp.maximum, [estimate.steps for estimate in estimates]),
        extra_breakpoints=None,
        state=None,
    )
    message = " ".join(dict.fromkeys(result._estimator.success_message for result in results))
    joint_result = FitResult(family, joint_estimate, CompositeEstimator(results, success_message=message))
    is_estimate = lambda node: isinstance(node, Estimate)
    propagate = lambda node: _propagate_failure(node, reason) if is_estimate(node) else node
    return jax.tree.map(propagate, joint_result, is_leaf=is_estimate)


def _propagate_failure(estimate: Estimate, reason: Array) -> Estimate:
    """Give `estimate` the code `reason` and NaN values, wherever `reason` is a failure."""
    is_failed = ~has_estimate(reason)

    def mask_leaf(leaf: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_failed, range(is_failed.ndim, leaf.ndim)), jnp.nan, leaf)

    eta, loglik, state = jax.tree.map(mask_leaf, (estimate.eta, estimate.loglik, estimate.state))
    reason = jnp.where(is_failed, reason, estimate.reason)
    return estimate._replace(reason=reason, eta=eta, loglik=loglik, state=state)
