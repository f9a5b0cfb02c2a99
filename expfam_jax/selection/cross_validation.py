"""Cross-validation, whose folds are fitted as one batch."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.status import has_estimate
from expfam_jax.data.arrays import read_size
from expfam_jax.data.formatting import DataFrameMixin, Table, to_long_format
from expfam_jax.data.keys import create_generator
from expfam_jax.data.types import DataLike
from expfam_jax.family import Curved, Family
from expfam_jax.fitting import FitResult, fit
from expfam_jax.fitting.host_observations import HostObservations
from expfam_jax.inference.criteria import format_sample_size_note
from expfam_jax.inference.errors import raise_or_warn
from expfam_jax.selection.resampling import assign_folds


@dataclasses.dataclass(frozen=True, repr=False)
class CrossValidation(DataFrameMixin):
    """The result of `cross_validate`. Each array has the batch's shape, and is NaN if any fold's fit failed.

    Examples:
        >>> x = jax.random.normal(jax.random.key(0), (2000,))
        >>> result = ef.cross_validate(ef.named.Normal(), x, jax.random.key(1))
        >>> print(result.fits.status.shape, result.train > result.held_out)
        (5,) True
    """

    train: Array
    """The mean log likelihood of a training observation."""
    held_out: Array
    """The mean log likelihood of a held-out observation."""
    stderr: Array
    """The standard error of `held_out`, from its variation between the folds."""
    fits: FitResult
    """The fits to the training sets, with the folds along the first axis."""

    @property
    def gap(self) -> Array:
        """The generalization gap, `train - held_out`, which is about `rank / n` for a correct model."""
        return self.train - self.held_out

    def _build_table(self) -> Table:
        values = np.stack([self.train, self.held_out, self.stderr, self.gap], axis=-1).reshape(-1, 4)
        title = f"{len(self.fits.status)}-fold log likelihood for one observation"
        row_name = f"median of {len(values):,}" if self.train.ndim else "mean"
        column_names = ["training", "held out", "std. error", "gap"]
        notes = format_sample_size_note(np.min(self.fits.n), np.max(self.fits.rank)), self.fits.message
        return Table(title, column_names, [row_name], np.median(values, 0, keepdims=True), notes)

    def _build_columns(self) -> dict[str, Any]:
        return to_long_format(
            {}, {}, {name: getattr(self, name) for name in ("train", "held_out", "stderr", "gap")}
        )


def cross_validate(
    family: Family | Curved,
    x: DataLike,
    key: Array,
    folds: int = 5,
    *,
    weights: DataLike | None = None,
    **options: Any,
) -> CrossValidation:
    """Estimate the log likelihood of a new observation by k-fold cross-validation.

    Args:
        family: the model.
        x: observations of shape `(*batch, n, *event)`.
        key: a JAX random key, which assigns the observations to folds.
        folds: the number of folds, from 2 to the number of observations.
        weights: the integer number of repetitions of each observation, of shape `(*batch, n)`. The
            repetitions of one row may be assigned to different folds.
        options: keyword arguments for `fit`.

    Returns:
        The mean training and held-out log likelihoods, and the fit of each fold.

    Raises:
        FitError: if every fold of a single data set fails. Other failures give a `FitWarning`.
        ValueError: if `folds` is out of range, or a weight is not an integer.
        TypeError: if `x` is a `Summary`, or the call is traced by `jit`, `vmap` or `grad`.

    Examples:
        >>> x = jax.random.normal(jax.random.key(0), (2000,))
        >>> print(f"{ef.cross_validate(ef.named.Normal(), x, jax.random.key(1)).held_out:.1f}")
        -1.4
    """
    sample, throw = (
        HostObservations.from_arguments("cross_validate", family, x, weights),
        options.pop("throw", True),
    )
    counts = sample.get_counts("cross_validate")
    if read_size(folds, "folds", 2) > (n := counts.sum(axis=-1).max()):
        raise ValueError(f"folds must be at most the number of observations, {n}, but is {folds}.")
    test_weights = assign_folds(counts, folds, create_generator(key)).astype(sample.weights.dtype)
    fits = fit(family, sample.points, weights=sample.weights - test_weights, throw=False, key=key, **options)
    if throw and not sample.batch_shape and not np.any(has_estimate(fits._estimate.reason)):
        raise_or_warn(fits[0])
    fits = raise_or_warn(fits) if throw else fits
    logliks, fold_sizes = sample.compute_loglik(fits.distribution, test_weights), test_weights.sum(axis=-1)
    held_out = logliks.sum(axis=0) / fold_sizes.sum(axis=0)
    stderr = jnp.std(logliks - fold_sizes * held_out, axis=0, ddof=1) * folds**0.5 / fold_sizes.sum(axis=0)
    return CrossValidation(fits.loglik.sum(axis=0) / fits.n.sum(axis=0), held_out, stderr, fits)
