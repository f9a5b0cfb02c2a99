"""Resampling a data set whose rows have integer counts, and batching the replicates."""

import math

import numpy as np

from expfam_jax.inference.errors import warn_caller

# The maximum number of array elements in one batch of replicates: 32 MiB in float64.
MAX_BATCH_SIZE = 2**22


def split_into_batches(replicate_count: int, replicate_size: int) -> list[np.ndarray]:
    """Split the indices of replicates, each of `replicate_size` elements, into batches that fit in memory."""
    batch_count = min(replicate_count, math.ceil(replicate_count * replicate_size / MAX_BATCH_SIZE))
    return np.array_split(np.arange(replicate_count), batch_count)


def resample_counts(counts: np.ndarray, replicate_count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw with replacement, and return new counts of shape `(replicate_count, *counts.shape)`."""
    shape, totals = (replicate_count, *counts.shape), counts.sum(axis=-1)
    if np.any(counts != 1):
        return rng.multinomial(totals, counts / np.maximum(totals, 1)[..., None], shape[:-1])
    rows = rng.integers(shape[-1], size=(math.prod(shape[:-1]), shape[-1]))
    rows += np.arange(len(rows))[:, None] * shape[-1]
    return np.bincount(rows.reshape(-1), minlength=rows.size).reshape(shape)


def assign_folds(counts: np.ndarray, fold_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the number of repetitions of each row in each fold, of shape `(fold_count, *counts.shape)`."""
    if counts.max() > 1:
        return np.moveaxis(rng.multinomial(counts, np.full(fold_count, 1 / fold_count)), -1, 0)
    order = rng.permuted(np.broadcast_to(np.arange(counts.shape[-1]), counts.shape), axis=-1)
    shuffled_folds = np.cumsum(np.take_along_axis(counts, order, -1), axis=-1) % fold_count
    np.put_along_axis(row_folds := np.empty_like(shuffled_folds), order, shuffled_folds, -1)
    return np.equal.outer(np.arange(fold_count), np.where(counts > 0, row_folds, -1))


def warn_of_failed_replicates(is_failed: np.ndarray) -> None:
    """Issue a `FitWarning` if any entry of `is_failed` is true."""
    if failure_count := np.count_nonzero(is_failed):
        warn_caller(
            f"{failure_count:,} of {is_failed.size:,} replicates could not be fitted, and are excluded."
        )
