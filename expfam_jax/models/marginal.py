"""Maximum likelihood where some entries of a discrete point are hidden or missing."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.status import Reason, has_estimate
from expfam_jax.data.alignment import has_generated_names, require_same_index
from expfam_jax.data.arrays import read_exact_numbers, read_size
from expfam_jax.data.keys import create_generator
from expfam_jax.data.types import DataLike
from expfam_jax.execution.batching import Stage, run_stages
from expfam_jax.family import Family
from expfam_jax.fitting.convex import build_convex_estimate, build_minimization, minimize_loss
from expfam_jax.fitting.host_observations import HostObservations
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.reading import require_family
from expfam_jax.fitting.summaries.data import Moments
from expfam_jax.inference.errors import raise_or_warn
from expfam_jax.inference.estimate import Estimate
from expfam_jax.inference.estimators import Estimator
from expfam_jax.inference.result import FitResult
from expfam_jax.models.completions import Completions, enumerate_completions
from expfam_jax.solvers.diagnostics import Curvature, diagnose_by_spectrum, get_decrement_tolerance
from expfam_jax.solvers.objective import Expansion
from expfam_jax.solvers.penalties import ElasticNet, Regularizer, align_penalty, compute_ridge_curvature
from expfam_jax.solvers.problem import MAX_DENSE_SIZE, MinimizationProblem
from expfam_jax.supports import Sites, Support

_MAX_STEPS = 2000
# The expected norm of a start, and the maximum norm of a step in the Fisher metric.
_START_NORM, _MAX_STEP_NORM = 2, 2
# Along an unidentified direction the information vanishes only at the maximum, and so as slowly as the steps
# do. A fraction of the complete information below this many step tolerances therefore counts as zero.
_SINGULAR_TOLERANCE_MULTIPLE = 10
# Losses that differ by less than this many decrement tolerances are equal, and the lower status is preferred.
_TIE_TOLERANCE_MULTIPLE = 1e3


def fit_marginal(
    family: Family,
    x: DataLike,
    *,
    hidden: int = 0,
    key: Array | None = None,
    weights: DataLike | None = None,
    penalty: ElasticNet | None = None,
    restarts: int = 8,
    throw: bool = True,
) -> FitResult:
    """Fit a family on a finite support to points with hidden or missing entries.

    The estimate maximizes sum_i weights_i log sum_z p(x_i, z | eta), where z runs over the values of the
    unobserved entries of row i. Entries must therefore be missing at random.

    Args:
        family: a family on a finite support, with at most 1,024 statistics.
        x: one data set, of shape `(n, *event)`, with NaN for each missing entry.
        hidden: the number of entries at the end of each point that are never observed, and that `x` omits.
            An `Ising` family is then a Boltzmann machine with that many hidden units.
        key: a JAX random key for the starts. The default is `jax.random.key(0)`.
        weights: frequency weights, of shape `(n,)`.
        penalty: a lasso, ridge or elastic net penalty, as in `fit`.
        restarts: the number of random starts.
        throw: whether a failure raises `FitError`, and any other status but OK issues a `FitWarning`.

    Returns:
        The fit at the highest maximum that a start reached. Its `loglik` is that of the observed entries,
        and its `cov` is the inverse of the observed information.

    Raises:
        FitError: if `throw` is set, and no start converged.
        ValueError: if the support is not finite, `x` is a batch, a row or a weight is invalid, or the
            completions of the rows take more than 2^26 numbers.
        TypeError: if the call is under `jit`, `vmap` or `grad`.

    Examples:
        >>> pair = ef.Family(lambda x: x, ef.Binary(2))
        >>> x = [[1, 0], [0, jnp.nan], [1, 1], [1, jnp.nan]]
        >>> print(ef.fit_marginal(pair, x).distribution.mean().round(6))
        [0.75 0.5 ]
    """
    require_family(family)
    support = family.support
    if not (support.is_enumerable or isinstance(support, Sites)) or family.size > MAX_DENSE_SIZE:
        raise ValueError(
            f"fit_marginal needs a finite support and at most {MAX_DENSE_SIZE:,} statistics, "
            f"but family is {family!r}."
        )
    require_same_index(x=x, weights=weights)
    if read_size(hidden, "hidden", 0):
        x = _append_hidden_entries(support, x, hidden)
    sample = HostObservations.from_arguments("fit_marginal", family, x, weights).require_single(
        "fit_marginal"
    )
    if penalty is not None:
        penalty = align_penalty(penalty, family.names, generated_names=has_generated_names(family.names))
    rng = create_generator(jax.random.key(0) if key is None else key)
    starts = (
        rng.normal(size=(read_size(restarts, "restarts", 1), family.size)) * _START_NORM / family.size**0.5
    )
    loss = _MarginalLoss(family, enumerate_completions(family, sample))
    shared_arguments = loss, penalty and Regularizer(None, penalty), sample.weights.sum()
    estimates = run_stages((Stage(_fit_from_start, None, is_multithreaded=True),), shared_arguments, starts)
    estimator = Estimator(success_message="Converged, to the best of the maxima that the restarts found.")
    result = FitResult(family, _select_best(estimates), estimator)
    return raise_or_warn(result) if throw else result


def _append_hidden_entries(support: Support, x: Any, hidden: int) -> np.ndarray:
    """Return `x` with `hidden` more columns of NaN."""
    x = np.asarray(read_exact_numbers(support.encode(x), "x"), get_precision().dtype)
    if len(support.event_shape) != 1 or x.ndim != 2 or x.shape[1] + hidden != support.event_shape[0]:
        raise ValueError(
            f"x has shape {x.shape} and hidden is {hidden}, but the points of the support have shape "
            f"{support.event_shape}. x must have one column for each entry that is not hidden."
        )
    return np.pad(x, ((0, 0), (0, hidden)), constant_values=np.nan)


def _select_best(estimates: Estimate) -> Estimate:
    """Return the estimate with the lowest regularized loss, which `state` holds."""
    tie_breakers = _TIE_TOLERANCE_MULTIPLE * get_decrement_tolerance() * np.asarray(estimates.status)
    index = np.argmin(np.asarray(estimates.state) + tie_breakers)
    return jax.tree.map(lambda leaf: leaf[index], estimates._replace(state=None))


class _MarginalLoss(NamedTuple):
    """A(eta) minus the mean over the rows of log sum h exp(eta · phi), summed over the row's completions."""

    family: Family
    completions: Completions
    ridge: Any = 0
    """The diagonal of the penalty's Hessian, which the solver adds to that of `compute_expansion`."""

    def compute_value(self, eta: Array) -> Array:
        return self.compute_information(eta)[0].value

    def compute_information(self, eta: Array) -> tuple[Expansion, Array]:
        """Return the expansion, whose Hessian is Louis's observed information, and the Fisher matrix."""
        rule, row_indices, row_weights = self.completions
        segments: Any = {
            "segment_ids": row_indices,
            "num_segments": len(row_weights),
            "indices_are_sorted": True,
        }
        log_partition, mean, fisher = self.family._compute_cumulants(
            ("log_partition", "moments", "fisher"), eta
        )
        log_masses, statistics = rule.compute_log_masses(eta), rule.statistics.T
        maxima = jax.ops.segment_max(log_masses, **segments)
        masses = jnp.exp(log_masses - maxima[row_indices])
        totals = jax.ops.segment_sum(masses, **segments)
        probabilities = masses / totals[row_indices]
        row_means = jax.ops.segment_sum(probabilities[:, None] * statistics, **segments)
        offsets = statistics - row_means[row_indices]
        missing_information = dot(offsets.T * (row_weights[row_indices] * probabilities), offsets)
        value = log_partition - dot(row_weights, maxima + jnp.log(totals))
        return Expansion(value, mean - dot(row_weights, row_means), fisher - missing_information), fisher

    def compute_expansion(self, eta: Array) -> Expansion:
        """Return the expansion with a positive definite Hessian that bounds the step's Fisher norm."""
        (value, gradient, hessian), fisher = self.compute_information(eta)
        ridge, eps = self.ridge, get_precision().eps
        damping = jnp.diagonal(fisher) * eps**0.75 + eps**0.9
        factor = jnp.linalg.cholesky(fisher + jnp.diag(ridge + damping))
        whiten = functools.partial(jax.scipy.linalg.solve_triangular, factor, lower=True)
        eigenvalues, eigenvectors = jnp.linalg.eigh(whiten(whiten(hessian + jnp.diag(ridge)).T))
        gradient_norm = jnp.linalg.norm(whiten(gradient + ridge * eta))
        eigenvalues = jnp.maximum(jnp.abs(eigenvalues), gradient_norm / _MAX_STEP_NORM + eps**0.5)
        basis = dot(factor, eigenvectors)
        return Expansion(value, gradient, dot(basis * eigenvalues, basis.T) - jnp.diag(ridge))


def _fit_from_start(
    shared_arguments: tuple[_MarginalLoss, Regularizer | None, Array], start: Array
) -> Estimate:
    """Minimize from the standardized `start`. The estimate's `state` is its regularized loss, or `inf`."""
    (loss, regularizer, n), zero = shared_arguments, jnp.zeros_like(start)
    problem, reference = FitProblem(loss.family, max_steps=_MAX_STEPS), loss.compute_information(zero)[1]
    loss = loss._replace(ridge=compute_ridge_curvature(regularizer, zero))
    minimization = build_minimization(loss, jnp.diagonal(reference), regularizer, n)
    solution = minimize_loss(problem, minimization, minimization.to_original(start), True)
    eta = minimization.to_original(solution.params)
    (value, _, hessian), fisher = loss.compute_information(eta)
    curvature = _diagnose_curvature(minimization, eta, hessian, fisher, reference, jnp.diag(loss.ridge))
    data, variants = Moments(zero, n, 0, jnp.int32(0), jnp.int32(0)), {Reason.DEPENDENT: Reason.UNIDENTIFIED}
    estimate = build_convex_estimate(
        problem, minimization, data, solution, curvature, loss=value, variants=variants
    )
    return estimate._replace(state=jnp.where(has_estimate(estimate.reason), solution.value, jnp.inf))


def _diagnose_curvature(
    minimization: MinimizationProblem,
    eta: Array,
    hessian: Array,
    fisher: Array,
    reference: Array,
    ridge: Array,
) -> Curvature:
    """Take the rank from the observed information `hessian`, and a limit at infinity from `fisher`."""
    diagnose = functools.partial(diagnose_by_spectrum, minimization, eta)
    deflated = hessian + ridge - _SINGULAR_TOLERANCE_MULTIPLE * get_precision().step_tolerance * fisher
    observed, complete = diagnose(deflated, deflated), diagnose(fisher + ridge, reference + ridge)
    return observed._replace(
        is_unbounded=complete.is_unbounded,
        offending_mask=observed.offending_mask | complete.offending_mask,
        inverse=diagnose(hessian + ridge, reference).inverse,
    )
