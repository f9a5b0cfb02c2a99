"""The message of each reason code: its cause, and a remedy."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from expfam_jax.core.pytree import is_traced
from expfam_jax.core.status import Reason, Status, get_status
from expfam_jax.execution.devices import to_numpy
from expfam_jax.inference.estimate import Estimate

# A message lists at most this many failed fits of a batch, and this many names of statistics.
_MAX_FAILURE_COUNT, _MAX_NAME_COUNT = 5, 30

MESSAGES = {
    Reason.CONVERGED: "{success}",
    Reason.DEPENDENT: (
        "Some statistics are constant or depend on each other: {names}. The distribution is correct, but eta "
        "is not unique. Remove the statistics whose standard error is NaN."
    ),
    Reason.UNIDENTIFIED: (
        "The distribution is correct, but it does not determine {names}. Hold some of those parameters "
        "constant, or remove them."
    ),
    Reason.PSEUDOLIKELIHOOD_UNIDENTIFIED: (
        "The pseudolikelihood does not determine {names}: they depend on each other, or are unaffected by "
        "every change of one site in x. Remove those statistics, add a penalty, or use method='mcmc'."
    ),
    Reason.PERFECT_PREDICTION: (
        "Some sites are predicted perfectly by the others, as when a pair of values is never observed, so "
        "eta is unbounded for {names}. Pass penalty=ef.ElasticNet(1 / n, 0), or remove those statistics."
    ),
    Reason.THETA_UNBOUNDED: (
        "The likelihood has no maximum: it keeps increasing as {names} tend to a limit. The distribution is "
        "near that limit. Hold those parameters constant, or reparameterize so that the limit is attained."
    ),
    Reason.POISSON_LIMIT: (
        "The variance does not exceed the mean, so the estimate of size is infinite, and the distribution is "
        "the Poisson limit. Fit ef.named.Poisson(), or ConwayMaxwellPoisson() for a smaller variance."
    ),
    Reason.INVALID_START: (
        "At init, or at each default start point, Z, a moment or the log prior is infinite or inaccurate. "
        "Pass an init at which they are finite."
    ),
    Reason.SADDLE_POINT: (
        "The solver stopped at a saddle point, where the likelihood is stationary but not maximal. Pass "
        "another init."
    ),
    Reason.UNBOUNDED: (
        "The optimum is a limit in which part of the support has no mass, as when a category is never "
        "observed. The distribution is that limit, but eta is unbounded for {names}. Remove those "
        "statistics, or restrict the support."
    ),
    Reason.ON_BOUNDARY: (
        "No distribution in the family matches the moments, since the tails are too heavy. The optimum is on "
        "the boundary of the natural parameter space, where eta is zero for {names}. Remove those "
        "statistics, or use statistics that grow more slowly."
    ),
    Reason.NOT_FINITE: "Row {row} is NaN, missing or infinite. Remove it, or give it weight 0.",
    Reason.OUTSIDE_SUPPORT: "Row {row} is outside the support, {support}. {support._outside_hint}",
    Reason.INVALID_STATISTIC: "At row {row}, {names} is not finite. Remove that row, or change the family.",
    Reason.INVALID_WEIGHT: "The weight of row {row} is negative, NaN or infinite. Weights are counts.",
    Reason.ZERO_TOTAL_WEIGHT: "The total weight is not positive, so there are no observations to fit.",
    Reason.INVALID_TARGET: "The target for {names} is NaN or infinite. Pass finite moments.",
    Reason.FAMILY_MISMATCH: (
        "The summary was made for other statistics or another support. Call ef.summarize with this family."
    ),
    Reason.DEGENERATE: (
        "The sample is degenerate: it has so few distinct values, or directions, that the family can "
        "concentrate all its mass on them, and the likelihood is unbounded. Use more observations or fewer "
        "statistics."
    ),
    Reason.INFEASIBLE: (
        "The moments are infeasible: no distribution on {support} that the family can approach has them. "
        "Check the targets and their order."
    ),
    Reason.INCONSISTENT: (
        "The moments are infeasible: {names} are constant or depend on each other, and the targets violate "
        "that linear relation. Check the targets."
    ),
    Reason.CONFLICTING_TARGETS: (
        "The moments are infeasible: no distribution on {support} meets the targets for {names}. Check "
        "those targets and their order, or relax them with a penalty."
    ),
    Reason.NOT_NORMALIZABLE: (
        "Z is infinite: no density that fits the data can be normalised on {support}. Add a statistic or a "
        "base measure that makes the tails decay, or bound the support."
    ),
    Reason.TAILS_TOO_HEAVY: (
        "Z was infinite at many steps of the solver, as when no distribution of the family on {support} has "
        "tails as heavy as the moments require. Remove the statistics that grow fastest, add a base measure, "
        "or bound the support."
    ),
    Reason.UNVERIFIED: (
        "The integral could not be verified. Check that the statistics are finite on all of {support}, and "
        "that their jumps and peaks are not too many, or too narrow for {precision}{remedy}."
    ),
    Reason.ROUNDING_ERROR: (
        "The rounding error of {precision} dominates the statistics, as when the mean of x is large relative "
        "to its standard deviation. Centre and scale x inside the statistics{remedy}."
    ),
    Reason.CLOSED_FORM_MISMATCH: (
        "At the estimate, the family's log_partition differs from the integral of its statistics and base "
        "measure. Correct log_partition, or omit it."
    ),
    Reason.NEARLY_INFEASIBLE: (
        "To within the rounding error of {precision}, the moments are those of a few point masses, which no "
        "density has. Check the targets, or centre and scale x inside the statistics{remedy}."
    ),
    Reason.PRECISION_LOSS: (
        "Rounding in {precision} leaves the estimate too few digits, as when entries of x are nearly "
        "dependent, or the moments are nearly infeasible. Remove such entries, or fit the observations "
        "themselves{remedy}."
    ),
    Reason.INVALID_DERIVATIVE: (
        "At row {row}, a first or second derivative of phi or log h is not finite. Remove that row, or use "
        "another method than score matching."
    ),
    Reason.SCORE_UNDETERMINED: (
        "Score matching does not determine {names}: the observations have too few distinct values, or the "
        "rounding error of {precision} dominates. Use more observations or a ridge penalty, or centre and "
        "scale x inside the statistics{remedy}."
    ),
    Reason.IMPROPER_ESTIMATE: (
        "Z is infinite at the minimum of the score matching loss. Use more observations, add a statistic or "
        "a base measure that makes the tails decay, or use method='exact' or 'mcmc'."
    ),
    Reason.NOT_PERIODIC: (
        "There is a jump or a kink in {names} where an angle wraps from pi to -pi, which would bias score "
        "matching. Write phi and h with sines and cosines of the angle, or use method='exact' or 'mcmc'."
    ),
    Reason.NOT_MIXED: (
        "The chains did not mix: from different start points, they still disagree on {names}. Raise "
        "max_sweeps in method=ef.MCMC(...) and resume with init=result, or add a penalty to shrink eta."
    ),
    Reason.MAX_SWEEPS_REACHED: (
        "After {steps} steps, the moments of the chains had not converged to the targets, which may be "
        "infeasible. Raise max_steps, or max_sweeps in method=ef.MCMC(...), and resume with init=result."
    ),
    Reason.INTERRUPTED: "The fit was interrupted after {steps} steps. Resume it with init=result.",
    Reason.MAX_STEPS_REACHED: (
        "The solver had not converged after {steps} steps. Raise max_steps, or use solver=ef.newton()."
    ),
}


def format_message(family: Any, estimate: Estimate, success_message: str, groups: Any = None) -> str:
    """Return the cause and the remedy for one fit, or the counts and the first failures of a batch."""
    estimate = jax.tree.map(to_numpy, estimate)
    format_element = lambda index: _format_element(family, estimate, index, success_message)
    return append_search_note(format_batch_message(estimate.reason, format_element, groups), family)


def append_search_note(text: str, family: Any) -> str:
    """Add a line to `text` if `family` could be searched for narrow features only by sampling."""
    return f"{text}\n{note}" if (note := family._search_message) else text


def format_batch_message(
    reasons: np.ndarray, format_element: Callable[[tuple[int, ...]], str], groups: Any = None
) -> str:
    """Return the message of a batch, given `format_element`, which maps an index to its message."""
    if not reasons.shape:
        return format_element(())
    failures = np.argwhere(reasons != Reason.CONVERGED)
    lines = [_format_counts(get_status(reasons))]
    for index in failures[:_MAX_FAILURE_COUNT]:
        label = index.tolist() if groups is None else f"Group {groups[index].tolist()[0]!r}:"
        lines.append(f"  {label} {format_element(tuple(index))}")
    if (omitted_count := len(failures) - _MAX_FAILURE_COUNT) > 0:
        lines.append(f"  And {omitted_count:,} more: see results.status and results[i].message.")
    return "\n".join(lines)


def format_names(names: list[str]) -> str:
    """Join `names` with commas, and abbreviate a long list."""
    return ", ".join(names[:_MAX_NAME_COUNT] + ["..."] * (len(names) > _MAX_NAME_COUNT))


def format_data_error(family: Any, data_error: Any, row: Any) -> str:
    """Describe the first invalid data set of a summary. Return "" if all are valid, or are traced."""
    if is_traced(data_error) or not np.any(data_error):
        return ""
    index = tuple(np.argwhere(np.asarray(data_error) != 0)[0].tolist())
    text = MESSAGES[Reason(int(data_error[index]))].format(
        names="a statistic or the base measure",
        row=int(row[index]),
        support=family.support,
        precision="this precision",
        remedy="",
    )
    if not index:
        return text
    return f"{np.count_nonzero(data_error):,} of the data sets are invalid, first {list(index)}: {text}"


def _format_counts(statuses: np.ndarray) -> str:
    pairs = zip(*np.unique(statuses, return_counts=True), strict=True)
    counts = ", ".join(f"{count:,} {Status(code).name}" for code, count in pairs)
    return f"{statuses.size:,} fits: {counts}."


def _format_element(family: Any, estimate: Any, index: tuple[int, ...], success_message: str) -> str:
    names = list(itertools.compress(family.names, estimate.offending_mask[index]))
    text = MESSAGES[Reason(estimate.reason[index])].format(
        success=success_message,
        names=format_names(names) or "the base measure",
        row=estimate.row[index],
        steps=estimate.steps[index],
        support=family.support,
        precision=estimate.eta.dtype,
        remedy=", or call ef.enable_x64()" if estimate.eta.dtype == np.float32 else "",
    )
    return f"{Status(estimate.status[index]).name}: {text}"
