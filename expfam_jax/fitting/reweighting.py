"""Raking and entropy balancing: the weights closest to base weights that reproduce known means."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.pytree import Pytree, is_traced
from expfam_jax.core.status import Status
from expfam_jax.data import frames
from expfam_jax.data.alignment import order_by_statistic, require_same_index
from expfam_jax.data.arrays import read_design_matrix
from expfam_jax.data.formatting import DataFrameMixin, Table, to_long_format
from expfam_jax.data.observations import read_row_values
from expfam_jax.data.types import DataLike, NamedValues
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Family
from expfam_jax.fitting.api import maxent
from expfam_jax.inference.errors import StatusMixin, raise_or_warn
from expfam_jax.inference.estimate import Estimate
from expfam_jax.inference.result import FitResult
from expfam_jax.solvers import ElasticNet
from expfam_jax.supports.discrete import UnsortedPoints


class Reweighting(Pytree, StatusMixin, DataFrameMixin):
    """The result of `reweight`, for one vector of targets or for a batch.

    Examples:
        >>> result = ef.reweight([[0.0], [0.0], [1.0]], [0.5])
        >>> print(f"{result.ess:.3f}")
        2.667
    """

    weights: Array
    """The weights, of shape `(*batch, rows)`. They sum to 1, or are NaN if the fit failed."""
    fit: FitResult
    """The maximum-entropy fit: a weight is its base weight times exp(eta · features), normalized."""

    @property
    def ess(self) -> Array:
        """Kish's effective sample size, `1 / sum(weights**2)`."""
        return 1 / jnp.sum(self.weights**2, axis=-1)

    @property
    def message(self) -> str:
        """The cause of the status, and a remedy."""
        return self.fit.message

    @property
    def _estimate(self) -> Estimate:
        return self.fit._estimate

    def _build_table(self) -> Table:
        row_count, ess = self.weights.shape[-1], np.round(self.ess, 1)
        title = f"Weights for {row_count:,} rows, with an effective sample size of {ess}."
        return Table(title, notes=[self.message])

    def _build_columns(self) -> dict[str, Any]:
        return to_long_format({"row": np.arange(self.weights.shape[-1])}, {"weight": self.weights}, {})


def reweight(
    features: DataLike,
    targets: NamedValues,
    base_weights: DataLike | None = None,
    *,
    penalty: ElasticNet | None = None,
    throw: bool = True,
) -> Reweighting:
    """Find the weights of minimum relative entropy from `base_weights` that give `features` their `targets`.

    The weights are proportional to `base_weights * exp(features @ eta)`. For raking, pass an indicator column
    for each level of each margin, and the proportion of that level as its target.

    Args:
        features: an array or a data frame of shape `(rows, columns)`. Columns may be linearly dependent.
        targets: the weighted mean of each column, of shape `(*batch, columns)`; or a dict or a pandas Series
            by name.
        base_weights: the design weights, of shape `(rows,)`; equal by default.
        penalty: relaxes the targets. A ridge misses target j by `strength[j] * eta[j]`, and a lasso by
            at most `strength[j]`.
        throw: as in `fit`.

    Returns:
        A `Reweighting`, whose `weights` have shape `(*batch, rows)`.

    Raises:
        FitError: if `throw` is true and a single vector of `targets` is infeasible.
        ValueError: if `features` is not a finite matrix, or if `targets` does not match its columns.

    Examples:
        >>> print(ef.reweight([[0.0], [0.0], [1.0]], [0.5]).weights.round(6))
        [0.25 0.25 0.5 ]
    """
    require_same_index(features=features, base_weights=base_weights)
    matrix = read_design_matrix(features, "features")
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"features must have shape (rows, columns), but its shape is {matrix.shape}.")
    default_names = (f"column {j}" for j in range(matrix.shape[1]))
    names = list(map(str, frames.get_column_names(features) or default_names))
    weights = None if base_weights is None else read_row_values(base_weights, "base_weights")
    support = UnsortedPoints.from_matrix(matrix, weights)
    family, matrix = Family(jnp.ravel, support, names=names), support.points
    fit = maxent(family, order_by_statistic(targets, names, "targets"), penalty=penalty, throw=False)
    if not is_traced(fit) and np.any(fit._estimate.status >= Status.NO_SOLUTION):
        _require_finite(matrix, names)
    # The weights are unique even if eta is not, so a REDUNDANT fit counts as CONVERGED, whose code is 0.
    estimate = fit._estimate
    reason = estimate.reason * (estimate.status != Status.REDUNDANT)
    fit = fit._replace(_estimate=estimate._replace(reason=reason))
    result = Reweighting(_compute_weights(support.weights, _compute_exponents(fit.eta, matrix)), fit)
    return raise_or_warn(result) if throw else result


def _require_finite(matrix: Any, names: list[str]) -> None:
    """Raise `ValueError` for a non-finite entry. Such an entry fails the fit, so this runs only then."""
    if len(indices := np.argwhere(~np.isfinite(matrix))):
        row, column = indices[0]
        raise ValueError(f"Row {row} of {names[column]} is NaN, missing or infinite. Remove or impute it.")


def _compute_exponents(eta: Array, matrix: Any) -> Any:
    """Return `eta @ matrix.T`, on the host if `matrix` is there.

    A single eta avoids BLAS, whose threads would keep spinning and slow the next computation.
    """
    if isinstance(matrix, np.ndarray) and not is_traced(eta):
        return np.einsum("...j,ij->...i", np.asarray(eta), matrix, optimize=eta.ndim > 1)
    return dot(eta, matrix.T)


@cached_jit
def _compute_weights(base_weights: Array, exponents: Array) -> Array:
    return jax.nn.softmax(exponents + (0 if base_weights is None else jnp.log(base_weights)))
