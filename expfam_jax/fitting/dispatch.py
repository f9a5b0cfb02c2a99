"""The selection of the method that fits a family, which also determines how its data are summarized."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.pytree import Batched
from expfam_jax.data.types import NamedValues
from expfam_jax.derived.composite import Composite
from expfam_jax.derived.fixed import Fixed
from expfam_jax.execution.vectorize import get_batch_shape
from expfam_jax.family import Curved, Family
from expfam_jax.fitting.approximate.arguments import read_settings
from expfam_jax.fitting.approximate.mcmc import MCMCState, fit_mcmc
from expfam_jax.fitting.approximate.pseudolikelihood import fit_pseudolikelihood
from expfam_jax.fitting.approximate.score_matching import fit_score_matching
from expfam_jax.fitting.closed_form import fit_closed_form
from expfam_jax.fitting.composite import fit_components, summarize_components
from expfam_jax.fitting.direct import fit_by_scoring, fit_curved, require_finite_init
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.quadrature.stages import fit_by_quadrature
from expfam_jax.fitting.starts import build_initial_etas
from expfam_jax.fitting.summaries.base import FitData, Summary
from expfam_jax.fitting.summaries.closed_form import ClosedFormSummary
from expfam_jax.fitting.summaries.data import Observations
from expfam_jax.fitting.summaries.means import summarize_means
from expfam_jax.fitting.summaries.quadrature import QuadratureSummary, summarize_for_quadrature
from expfam_jax.fitting.sums.structured import fit_by_sums
from expfam_jax.inference.result import FitResult
from expfam_jax.integration.space.limits import check_size_limit, is_within_size_limit
from expfam_jax.named.closed import Closed
from expfam_jax.sampling.chains.settings import MCMC
from expfam_jax.solvers import gis
from expfam_jax.supports import Sites, Space

Start: TypeAlias = NamedValues | MCMCState | None
"""An initial eta or theta, the chains of an earlier fit, or None for the default."""


class FitMethod(NamedTuple):
    """A method of fitting, with the function that makes the summary that it takes."""

    fit: Callable[[FitProblem, FitData, Any], FitResult]
    """`fit(problem, data, init)`, where the data are observations, a summary or moments."""
    summarize: Callable[[Any, Observations], Summary] = summarize_for_quadrature


def fit_problem(
    problem: FitProblem, data: FitData, init: Start, method: str | MCMC = "exact", key: Any = None
) -> FitResult:
    """Fit observations, a summary or moments, with no warning or error for a status."""
    batched_inputs: object = data
    if not isinstance(problem.family, Curved) and not isinstance(init, MCMCState):
        init = None if init is None else require_finite_init(problem.family._as_eta(init, "init"))
        batched_inputs = data, Batched(init, 1)
    if 0 in (shape := get_batch_shape(batched_inputs)):
        raise ValueError(f"The batch is empty: its shape is {shape}.")
    return select_method(problem, data, init, method, key).fit(problem, data, init)


def summarize_observations(family: Family, observations: Observations) -> Summary:
    """Return the kind of summary that the default fit of `family` takes."""
    return select_method(FitProblem(family)).summarize(family, observations)


def select_method(
    problem: FitProblem,
    data: FitData | None = None,
    init: Start = None,
    method: str | MCMC = "exact",
    key: Any = None,
) -> FitMethod:
    """Select the method for `problem`. Without `data`, select the one whose summary the family should use."""
    family, is_regularized = problem.family, problem.regularizer is not None
    if method == "pseudolikelihood":
        return FitMethod(functools.partial(fit_pseudolikelihood, key=key))
    if method == "score_matching":
        return FitMethod(functools.partial(fit_score_matching, key=key))
    if method != "exact":
        return FitMethod(functools.partial(fit_mcmc, key=key, settings=read_settings(method)))
    if isinstance(family, Curved):
        return FitMethod(fit_curved)
    if not is_regularized and not isinstance(data, QuadratureSummary):
        if isinstance(family, Closed) and problem.is_default and not _has_extra_batch_axes(init, data):
            return FitMethod(fit_closed_form, ClosedFormSummary.from_data)
        if isinstance(family, Composite) and not problem.history:
            summarize = functools.partial(summarize_components, summarize_observations)
            return FitMethod(functools.partial(fit_components, fit_problem), summarize)
    family._require_exponential()
    if _has_structured_sums(family) and (problem.solver != gis() or not family.support.is_enumerable):
        return FitMethod(fit_by_sums, summarize_means)
    if is_regularized or not _is_integrated(family):
        return FitMethod(functools.partial(fit_by_scoring, _select_starts))
    return FitMethod(
        fit_by_quadrature,
        summarize_for_quadrature if is_within_size_limit(family.support) else summarize_means,
    )


def _has_extra_batch_axes(init: Start, data: FitData | None) -> bool:
    """Return True if broadcasting with `init` enlarges the batch of `data`."""
    return init is not None and get_batch_shape((data, Batched(init, 1))) != get_batch_shape(data)


def _has_structured_sums(family: Family) -> bool:
    """Return True if the support is a set of sites, and there is a faster sum than by enumeration."""
    support = family.support
    if not isinstance(support, Sites) or family._has_explicit_log_partition:
        return False
    return not support.is_enumerable or family._integrand.structure is not None


def _is_integrated(family: Family) -> bool:
    """Return False if a closed form of log Z is used unverified.

    That is so beyond the size limits of integration, and for a named multivariate family with fixed entries.
    """
    support = family.support
    if (
        isinstance(family, Fixed)
        and family._has_explicit_log_partition
        and isinstance(support, Space)
        and not support.is_enumerable
    ):
        return False
    return is_within_size_limit(support) or not family._has_explicit_log_partition


def _select_starts(problem: FitProblem, data: FitData) -> Array:
    """Return rows of eta: some that do not depend on `data`, and the unregularized estimate if cheap."""
    family = problem.family
    if not family._has_explicit_log_partition:
        check_size_limit(family.support)
    rows = build_initial_etas(jax.lax.stop_gradient(family))
    is_integrated = (
        problem.regularizer is not None and _is_integrated(family) and not family.support.is_enumerable
    )
    if not (is_integrated or isinstance(family, Closed | Composite)):
        return rows
    result = fit_problem(FitProblem(family), data, None)
    eta = jnp.where(result._estimate.is_attained[..., None], jax.lax.stop_gradient(result.eta), jnp.nan)
    return jnp.append(jnp.broadcast_to(rows, eta.shape[:-1] + rows.shape), eta[..., None, :], axis=-2)
