"""The entry points: `fit`, `maxent` and `summarize`."""

from typing import Any, TypeAlias

import jax
import numpy as np
import optax
from jax import Array

from expfam_jax.core.pytree import is_traced
from expfam_jax.core.status import Status, has_estimate
from expfam_jax.data.buffers import copy_if_borrowed, wait_if_borrowed
from expfam_jax.data.keys import read_key
from expfam_jax.data.observations import describe_column_vector
from expfam_jax.data.types import ChunkSource, DataLike, NamedValues
from expfam_jax.execution.devices import to_numpy
from expfam_jax.family import Curved, Distribution, Family
from expfam_jax.fitting.approximate.mcmc import MCMCState
from expfam_jax.fitting.data_record import DataRecord
from expfam_jax.fitting.dispatch import fit_problem, summarize_observations
from expfam_jax.fitting.priors import (
    Conjugate,
    Prior,
    add_regularizer,
    fit_with_pseudo_observations,
    require_conjugate,
    to_log_prior,
)
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.reading import (
    read_and_reduce_data,
    read_data,
    read_moments,
    reduce_data,
    require_family,
    require_same_groups,
)
from expfam_jax.fitting.summaries.base import FitData, Summary
from expfam_jax.inference.errors import raise_or_warn, warn_caller
from expfam_jax.inference.result import FitResult
from expfam_jax.sampling.chains.settings import MCMC
from expfam_jax.solvers import ElasticNet

InitialValue: TypeAlias = NamedValues | FitResult
"""A start point: eta, the theta of a `Curved` family, or an earlier result."""


def fit(
    family: Family | Curved,
    x: DataLike | ChunkSource | Summary,
    *,
    weights: DataLike | ChunkSource | None = None,
    groups: DataLike | None = None,
    prior: Prior | None = None,
    penalty: ElasticNet | None = None,
    solver: optax.GradientTransformation | None = None,
    init: InitialValue | None = None,
    method: str | MCMC = "exact",
    key: Array | None = None,
    max_steps: int | None = None,
    history: bool = False,
    throw: bool = True,
) -> FitResult:
    """Fit a family by maximum likelihood or MAP, to one data set or to a batch.

    The estimate minimizes `A(eta) - eta · mean(phi(x)) + penalty(eta) - log prior(eta) / n`.

    Args:
        family: the model. The result for a `Curved` one also has `theta`.
        x: observations of shape `(*batch, n, *event)`, which may be memory-mapped or sharded; a source of
            `Chunks` of them; or a `Summary`.
        weights: the frequency of each observation, of shape `(*batch, n)`. A row of weight 0 is ignored
            whatever `x` holds there, so it can pad a ragged batch.
        groups: a label for each observation, or a data frame of labels. Each group is fitted separately.
        prior: a log density of eta, an `ef.conjugate_prior`, or a classical conjugate distribution such as a
            beta for a Bernoulli. The estimate is then the mode of the posterior density of eta.
        penalty: an `ef.ElasticNet` on eta. For a `Curved` family, it and a log density apply to theta.
        solver: any optax transformation; `ef.newton()` by default. It works on standardized statistics.
        init: an optional initial eta, of shape `(*batch, size)`. A `Curved` family requires an initial
            theta. Given an earlier result, the fit resumes from its estimate.
        method: "exact", "score_matching", "pseudolikelihood" or "mcmc". An `ef.MCMC` selects "mcmc" with its
            settings.
        key: a JAX random key, which "mcmc" requires.
        max_steps: the maximum number of evaluations: by default 500 for Newton's method, and 20,000 for
            other solvers.
        history: whether to record every step in `result.history`.
        throw: whether a single failed fit raises `FitError`, and any other status but OK issues a
            `FitWarning`. If False, only `result.status` reports them.

    Returns:
        A `FitResult` whose arrays start with the batch axes. With `groups`, the batch has an element for
        each label, in sorted order.

    Raises:
        FitError: if `throw` is true and a single fit has no estimate. Traced code never raises it.
        ValueError: if the shape or the value of an argument is invalid.
        TypeError: if `family` or `solver` has the wrong type.

    Examples:
        >>> gamma = ef.Family(lambda x: [jnp.log(x), x], ef.Positive())
        >>> print(f"shape {ef.fit(gamma, [1, 2, 3]).eta[0] + 1:.6f}")
        shape 5.375209
    """
    problem = FitProblem.from_options(family, solver, max_steps, history)
    full_family = family.family if isinstance(family, Curved) else family

    # Read the data. An approximate method needs every row, and keeps the rows in its result.
    data = read_data(full_family, x, weights, groups)
    record = DataRecord.from_data(full_family, data)
    data = reduce_data(full_family, data, keep_rows=method != "exact")
    require_same_groups(data, prior)
    labels = None
    if isinstance(data, Summary):
        labels, data = data.groups, data._drop_labels()
    elif method != "exact" or is_traced((family, data, init, prior, penalty)):
        data = jax.tree.map(copy_if_borrowed, data)  # `wait_if_borrowed` cannot block on a tracer

    # Select the method, and run it.
    result = wait_if_borrowed(_fit_with_options(problem, data, init, prior, penalty, method, key), data)

    # Add to the result what is not part of its pytree.
    result = result._replace(groups=labels, _data_record=record.add_summary(data))
    if weights is None and prior is None:
        _report_column_vector(result, describe_column_vector(x, full_family.support.event_shape), throw)

    return raise_or_warn(result) if throw else result


def maxent(
    family: Family,
    moments: NamedValues,
    *,
    n: DataLike | None = None,
    prior: Prior | None = None,
    penalty: ElasticNet | None = None,
    solver: optax.GradientTransformation | None = None,
    init: InitialValue | None = None,
    method: str | MCMC = "exact",
    key: Array | None = None,
    max_steps: int | None = None,
    history: bool = False,
    throw: bool = True,
) -> FitResult:
    """Find the distribution of maximum entropy whose mean of phi is `moments`.

    Its eta minimizes `A(eta) - eta · moments`. With a base measure h, it is the distribution of minimum
    relative entropy from h.

    Args:
        family: the model, which defines phi, h and the support.
        moments: the targets, of shape `(*batch, size)`; or a dict, a Series or a data frame by name.
        n: the number of observations behind the moments, of shape `batch`. Without it, `cov`, `stderr` and
            `loglik` are NaN.
        prior: as in `fit`. It requires `n`.
        penalty: as in `fit`.
        solver: as in `fit`.
        init: as in `fit`.
        method: "exact", "mcmc" or an `ef.MCMC`.
        key: as in `fit`.
        max_steps: as in `fit`.
        history: as in `fit`.
        throw: as in `fit`.

    Returns:
        A `FitResult` whose arrays start with the batch axes.

    Raises:
        FitError: if `throw` is true and a single fit has no estimate, as when `moments` are infeasible.
        ValueError: if the shape or the value of an argument is invalid.
        TypeError: if `family` or `solver` has the wrong type.

    Examples:
        >>> die = ef.Family(lambda x: x, ef.Integers(1, 6))
        >>> print(f"{ef.maxent(die, [4.5]).distribution.prob(6):.4f}")
        0.3475
    """
    data = read_moments(family, moments, n)
    if prior is not None and n is None:
        raise ValueError("prior is weighed against the number of observations, but n is None. Give n.")
    problem = FitProblem.from_options(family, solver, max_steps, history)
    result = _fit_with_options(problem, data, init, prior, penalty, method, key)
    return raise_or_warn(result) if throw else result


def summarize(
    family: Family,
    x: DataLike | ChunkSource | Summary,
    weights: DataLike | ChunkSource | None = None,
    *,
    groups: DataLike | None = None,
) -> Summary:
    """Reduce observations to their sufficient statistics, which `fit` takes in place of `x`.

    Summaries can be added. Invalid data are reported when the summary is fitted.

    Args:
        family: the model whose statistics are averaged.
        x: observations of shape `(*batch, n, *event)`, or a source of `Chunks` of them.
        weights: the frequency of each observation, of shape `(*batch, n)`.
        groups: a label for each observation, or a data frame of labels. Each group is summarized separately.

    Returns:
        A `Summary`, whose `n` has shape `batch` and whose `moments` have shape `(*batch, size)`.

    Raises:
        ValueError: if the shape of an argument is invalid.
        TypeError: if `family` is not a `Family`.

    Examples:
        >>> normal = ef.Family(lambda x: [x, x**2], ef.Real())
        >>> print((ef.summarize(normal, [1, 2]) + ef.summarize(normal, [6])).moments[0])
        3.0
    """
    require_family(family)
    family._require_exponential()
    data = read_and_reduce_data(family, x, weights, groups)
    if isinstance(data, Summary):
        return data
    if is_traced((family, data)):
        data = jax.tree.map(copy_if_borrowed, data)
    return wait_if_borrowed(summarize_observations(family, data), data)


def _fit_with_options(
    problem: FitProblem,
    data: FitData,
    init: InitialValue | None,
    prior: Any,
    penalty: Any,
    method: str | MCMC,
    key: Any,
) -> FitResult:
    """Read the options that `fit` and `maxent` share, apply `prior` and `penalty`, and fit."""
    is_curved = isinstance(problem.family, Curved)
    family = problem.family.family if is_curved else problem.family
    init, key = _read_method_options(family, is_curved, method, init, key)
    prior = _read_prior(family, is_curved, method, prior, penalty)
    if isinstance(prior, Conjugate) and penalty is None and not is_curved:
        return fit_with_pseudo_observations(problem, data, init, prior)
    return fit_problem(add_regularizer(problem, init, prior, penalty), data, init, method, key)


def _read_method_options(
    family: Family, is_curved: bool, method: str | MCMC, init: InitialValue | None, key: Any
) -> tuple[Any, Any]:
    """Validate `method`, and return `init` and `key` in the form that it takes."""
    is_mcmc = isinstance(method, MCMC) or method == "mcmc"
    if not is_mcmc and method not in ("exact", "score_matching", "pseudolikelihood"):
        raise ValueError(
            f"method must be 'exact', 'score_matching', 'pseudolikelihood' or 'mcmc', but is {method!r}."
        )
    if is_curved and method != "exact":
        raise ValueError(f"A Curved family is fitted only by method='exact', but method is {method!r}.")
    if is_curved and init is None:
        raise ValueError("A Curved family needs a start point, but init is None. Pass init=theta.")
    if isinstance(init, FitResult):
        init = _get_start(family, init, is_mcmc)
    if is_mcmc or (key is not None and method != "exact"):
        key = read_key(key)
    return init, key


def _read_prior(family: Family, is_curved: bool, method: str | MCMC, prior: Any, penalty: Any) -> Any:
    """Validate `prior` for `family` and `method`, and return it as a log density or a `Conjugate`."""
    if prior is not None or penalty is not None:
        family._require_exponential()
    if isinstance(prior, Distribution) and not is_curved:
        prior = to_log_prior(family, prior)
    if isinstance(prior, Conjugate):
        require_conjugate(prior, family)
        if method != "exact":
            raise ValueError(
                f"A conjugate prior needs the exact log Z, but method is {method!r}. Pass a log density of "
                "eta as prior, or a penalty."
            )
    return prior


def _get_start(family: Family, previous: FitResult, is_mcmc: bool) -> Any:
    """Return the estimate of a `previous` result; or the state of its chains, if both fits are by MCMC."""
    if is_mcmc and isinstance(previous._estimate.state, MCMCState):
        family._as_eta(previous.eta, "init")  # validates its size
        return previous._estimate.state
    return previous.theta if previous._is_curved else previous.eta


def _report_column_vector(result: FitResult, note: str | None, throw: bool) -> None:
    """Report the `note` that x is a batch of single observations, which is more often an extra axis."""
    if not note:
        return
    result._set(_input_note=note)
    if throw and not is_traced(result):
        if not np.any(has_estimate(to_numpy(result._estimate.reason))):
            raise ValueError(note)
        # For any other status, the warning of `raise_or_warn` includes the note.
        if np.all(to_numpy(result._estimate.status) == Status.OK):
            warn_caller(f"{note} For the batch, pass throw=False.")
