"""Fits with a prior or a penalty."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from expfam_jax.core.pytree import Function, Pytree, are_trees_equal, field
from expfam_jax.core.status import Reason
from expfam_jax.data.alignment import has_generated_names
from expfam_jax.data.types import NamedValues
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Curved, Distribution, Family
from expfam_jax.family.curved import TreeLayout
from expfam_jax.fitting.dispatch import fit_problem, summarize_observations
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.summaries.base import FitData, Summary
from expfam_jax.fitting.summaries.data import Moments, Observations
from expfam_jax.inference.estimate import Observed
from expfam_jax.inference.result import FitResult
from expfam_jax.named.conjugate_pairs import AdditivePair, require_conjugate_pair
from expfam_jax.solvers.penalties import Regularizer, align_penalty
from expfam_jax.tracing.capture import capture_function


class Conjugate(Pytree):
    """A density of eta proportional to `exp(eta · totals - n A(eta))`. Create one with `conjugate_prior`.

    Examples:
        >>> prior = ef.conjugate_prior(ef.named.Poisson(), [1, 3])
        >>> print(prior.n, prior.totals)
        2.0 [4.]
    """

    family: Family
    """The family to which the prior is conjugate."""
    n: Array = field(core_ndim=0)
    """The number of pseudo-observations, of shape `batch`."""
    totals: Array = field(core_ndim=1)
    """The sum of phi over the pseudo-observations, of shape `(*batch, size)`."""
    # The summary of the pseudo-observations, if they were given, is more precise than `totals`.
    _summary: Summary | None

    def __call__(self, eta: NamedValues) -> Array:
        """Compute the unnormalized log density, `eta · totals - n A(eta)`.

        Args:
            eta: natural parameters, of shape `(*batch, size)`.

        Returns:
            An array of shape `batch`, which is `-inf` where Z diverges.

        Raises:
            ValueError: if `eta` does not have one entry for each statistic.

        Examples:
            >>> print(ef.conjugate_prior(ef.named.Poisson(), [1, 3])([0.0]))
            -2.0
        """
        vector = self.family._as_eta(eta)
        log_partition = self.family.log_partition(vector)
        value = jnp.sum(vector * self.totals, axis=-1) - self.n * log_partition
        return jnp.where(log_partition == jnp.inf, -jnp.inf, value)

    def __repr__(self) -> str:
        return f"conjugate_prior({self.family!r}, moments={self.totals / self.n[..., None]}, n={self.n})"


Prior: TypeAlias = Callable[[Any], ArrayLike] | Conjugate | Distribution
"""A log density of eta or of theta, a conjugate prior, or a classical conjugate distribution."""


def require_conjugate(prior: Conjugate, family: Family) -> None:
    """Raise `ValueError` if `prior` was made for another family."""
    if not are_trees_equal(prior.family, family, if_traced=True):
        raise ValueError(f"The prior is conjugate to {prior.family!r}, but the family is {family!r}.")


def add_regularizer(problem: FitProblem, init: NamedValues | None, prior: Any, penalty: Any) -> FitProblem:
    """Return `problem` with a log density `prior` and a `penalty`, on eta or on a theta like `init`."""
    if prior is None and penalty is None:
        return problem
    family = problem.family
    if isinstance(family, Curved):
        layout = TreeLayout.from_tree(init)
        names, are_names_generated = layout.names, False
        prior = Partial(_evaluate_at_eta, prior, family) if isinstance(prior, Conjugate) else prior
        prior = Partial(_evaluate_at_theta, Function(prior), layout) if callable(prior) else prior
    else:
        names, are_names_generated = family.names, has_generated_names(family.names)
    if penalty is not None:
        penalty = align_penalty(penalty, names, generated_names=are_names_generated)
    if prior is not None:
        prior = capture_function(prior, "prior", (len(names),), scalar=True)[0]
    return problem._replace(regularizer=Regularizer(prior, penalty))


def _evaluate_at_eta(prior: Conjugate, curved: Curved, theta: Any) -> Array:
    return prior(curved.eta(theta))


def _evaluate_at_theta(prior: Function, layout: TreeLayout, vector: Array) -> Array:
    return prior(layout.unflatten(vector))


def to_log_prior(family: Family, prior: Distribution) -> Any:
    """Convert a classical `prior` on the conventional parameters of `family` to a log density of eta."""
    pair = require_conjugate_pair(family, prior.family)
    if not isinstance(pair, AdditivePair):
        return Partial(type(pair).log_density, pair, prior)
    n, totals = pair.compute_pseudo_observations(prior.params)
    return Conjugate(family, n, totals, None)


def fit_with_pseudo_observations(
    problem: FitProblem, data: FitData, init: NamedValues | None, prior: Conjugate
) -> FitResult:
    """Find the posterior mode, which is the estimate from `data` and the pseudo-observations together."""
    data = summarize_observations(problem.family, data) if isinstance(data, Observations) else data
    result = fit_problem(problem, merge_pseudo_observations(data, prior), init)
    if isinstance(data, Moments):
        n, loglik = data.n, data.compute_loglik(result.distribution)
    else:
        n, loglik = data._to_moments().n, data._compute_loglik(result.distribution)
    shape = result._estimate.reason.shape
    observed = Observed(jnp.broadcast_to(n, shape), jnp.broadcast_to(loglik, shape))
    return result._replace(_estimate=result._estimate._replace(observed=observed))


def merge_pseudo_observations(data: Summary | Moments, prior: Conjugate) -> Summary | Moments:
    """Add the pseudo-observations of `prior` to `data`. Summaries are merged as such, to keep precision."""
    if isinstance(data, Summary) and type(data) is type(prior._summary):
        return data._merge(prior._summary)
    return _add_totals(data._to_moments() if isinstance(data, Summary) else data, prior.n, prior.totals)


@cached_jit
def _add_totals(data: Moments, count: Array, totals: Array) -> Moments:
    n, is_empty = data.n + count, data.n == 0
    moments = (jnp.where(is_empty[..., None], 0, data.n[..., None] * data.moments) + totals) / n[..., None]
    data_error = jnp.where(is_empty & (data.data_error == Reason.ZERO_TOTAL_WEIGHT), 0, data.data_error)
    return Moments(moments, n, jnp.full((), jnp.nan), data_error, data.row)
