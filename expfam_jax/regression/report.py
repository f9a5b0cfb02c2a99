"""The messages, the printed table and the data frame of a regression."""

import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from expfam_jax.core.status import Reason, Status, get_status_names, has_estimate
from expfam_jax.data.formatting import Table, to_long_format
from expfam_jax.execution.devices import to_numpy
from expfam_jax.inference import messages
from expfam_jax.inference.tables import compute_quantiles
from expfam_jax.regression.classical import Classical
from expfam_jax.regression.measures import TableValues

if TYPE_CHECKING:
    from expfam_jax.regression.result import GLMResult

_MESSAGES = {
    **messages.MESSAGES,
    Reason.CONVERGED: "Converged.",
    Reason.DEPENDENT: (
        "Some columns depend on each other: {names}. The fitted values are right, but the coefficients are "
        "not unique. {dropped}"
    ),
    Reason.UNIDENTIFIED: (
        "The fitted values are right, but to within rounding the likelihood does not depend on these "
        "coefficients: {names}. The rows that they act on are already fitted perfectly. Drop them."
    ),
    Reason.UNBOUNDED: (
        "The likelihood keeps increasing as these coefficients grow: {names}. The data are separated, or a "
        "group has only zeros. The deviance and the other coefficients are those of the limit. Merge such "
        "groups, add a penalty, or test by ef.likelihood_ratio."
    ),
    Reason.ON_BOUNDARY: (
        "The link constrains the mean, and the maximum puts some rows on the constraint, as at a probability "
        "of 1 or a mean of 0. The fit is that constrained maximum. Standard errors hold those rows fixed, "
        "so prefer ef.likelihood_ratio, or use the default link.{undetermined}"
    ),
    Reason.NO_RESIDUAL_DF: (
        "n does not exceed the rank, {rank}, so there are no residual degrees of freedom, and the dispersion "
        "and the standard errors are NaN. The coefficients are right. n is the sum of any freq_weights, "
        "which count repeated rows: pass relative weights as var_weights. Otherwise add rows, or give a "
        "known dispersion."
    ),
    Reason.POISSON_LIMIT: (
        "No finite size is as likely as the Poisson limit, so the size is infinite. The fit is that limit."
    ),
    Reason.NOT_FINITE: "In row {row}, y is NaN, missing or infinite. Remove the row, or give it weight 0.",
    Reason.INVALID_DESIGN: (
        "In row {row}, X or the offset is NaN, missing or infinite. Remove the row, or give it weight 0."
    ),
    Reason.OUTSIDE_SUPPORT: (
        "In row {row}, y is outside the support of {family}, or on an end that has no density.{hint}"
    ),
    Reason.INVALID_WEIGHT: "In row {row}, a weight or the number of trials is negative, NaN or infinite.",
    Reason.INVALID_START: (
        "No coefficients were found that give every row a valid distribution. Check that y is not "
        "degenerate, add an intercept, change the link, or give init."
    ),
    Reason.ROUNDING_ERROR: (
        "The Hessian is too ill-conditioned for this precision, as when a few rows of X are far larger than "
        "the others. Rescale or transform X."
    ),
    Reason.MAX_STEPS_REACHED: (
        "The solver had not converged after {steps} steps. The link may allow no coefficients that give "
        "every row a valid mean, or the best fit may put a row's eta on the boundary of the family. Try the "
        "default link, add an intercept, or let fewer parameters vary."
    ),
}
_COUNT_HINT = ' Counts must be integers, and at most their trials; for fractions, pass dispersion="estimate".'
_NO_DROPPED_COLUMN_HINT = "Drop some, or add a ridge."


def format_message(result: "GLMResult") -> str:
    """Return the reason and the remedy for one fit, or the counts and the first failures of a batch."""
    estimate, family = jax.tree.map(to_numpy, result._estimate), result.family
    names = np.array(result._param_names)
    format_names = lambda mask: messages.format_names(names[mask].tolist())
    has_counts = family.support.discrete and isinstance(result._model.response, Classical)

    def format_element(index: tuple[int, ...]) -> str:
        dropped = format_names(estimate.dropped_mask[index])
        undetermined = format_names(estimate.undetermined_mask[index])
        text = _MESSAGES[Reason(estimate.reason[index])].format(
            names=format_names(estimate.offending_mask[index]),
            dropped=f"Dropped, with a coefficient of NaN: {dropped}." if dropped else _NO_DROPPED_COLUMN_HINT,
            undetermined=f" These coefficients have no standard error: {undetermined}." * bool(undetermined),
            rank=estimate.rank[index],
            row=estimate.row[index],
            steps=estimate.steps[index],
            family=family,
            hint=_COUNT_HINT * has_counts,
        )
        return f"{Status(estimate.status[index]).name}: {text}"

    return messages.format_batch_message(estimate.reason, format_element)


def build_table(result: "GLMResult") -> Table:
    """Return the coefficients of one fit, or their quantiles over a batch."""
    estimate, link = jax.tree.map(to_numpy, result._estimate), getattr(result._model.response, "link", None)
    title = (
        f"Regression of {result.family!r}, {'natural parameters' if link is None else f'{link.name} link'}"
    )
    values, names = np.where(estimate.dropped_mask, np.nan, estimate.params), result._param_names
    if estimate.reason.shape:
        quantiles = compute_quantiles(values[has_estimate(estimate.reason)])
        return Table(title, ["coef: 5%", "median", "95%"], names, quantiles, [result.message])
    summary = result._summary
    statistics = values / np.where(summary.stderr == 0, np.nan, summary.stderr)
    numbers = np.column_stack([values, summary.stderr, statistics, summary.pvalues])
    notes = _format_summary(result, summary) if has_estimate(estimate.reason) else []
    headers = ["coef", "std. error", "t" if result._estimates_dispersion else "z", "p-value"]
    return Table(title, headers, names, numbers, [*notes, result.message])


def _format_summary(result: "GLMResult", summary: TableValues) -> list[str]:
    n, loglik = float(summary.n), float(summary.loglik)
    lines = [f"n = {n:.10g}, deviance = {summary.deviance:.8g}, dispersion = {summary.dispersion:.6g}"]
    if math.isfinite(loglik):
        count = int(result._estimate.rank) + result._has_nuisance_parameter
        aic, bic = (cost * count - 2 * loglik for cost in (2, math.log(n)))
        lines.append(f"log likelihood = {loglik:.8g}, AIC = {aic:.8g}, BIC = {bic:.8g}")
    if result._model.estimates_size:
        lines.append(f"size = {float(result._estimate.size):.6g}, std. error {summary.size_stderr:.6g}")
    return lines


def build_frame_columns(result: "GLMResult") -> dict[str, np.ndarray]:
    """Return every coefficient of every fit, as the columns of a data frame."""
    stderr, pvalues = result._compute_stderr(robust=False), result._compute_pvalues()
    entries = {"estimate": to_numpy(result._params), "stderr": to_numpy(stderr), "pvalue": to_numpy(pvalues)}
    per_fit: dict[str, Any] = {"status": get_status_names(to_numpy(result.status))}
    per_fit |= {} if result.strength is None else {"strength": result.strength}
    return to_long_format({"name": result._param_names}, entries, per_fit)
