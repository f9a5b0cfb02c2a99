"""Responsibilities on the host. Arrays end in axes for the components and the rows."""

import numpy as np


def normalize_log_joint(log_joint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the responsibilities and the mixture's log density, from log(weight * density)."""
    maximum = np.max(log_joint, axis=-2, keepdims=True)
    masses = np.exp(log_joint - maximum)
    totals = np.sum(masses, axis=-2, keepdims=True)
    masses /= totals
    return masses, (maximum + np.log(totals))[..., 0, :]


def clip_log_joint(log_joint: np.ndarray) -> np.ndarray:
    """Replace -inf by a finite value that can be summed, and multiplied by a weight of 0."""
    return np.maximum(log_joint, -np.sqrt(np.finfo(log_joint.dtype).max))


def compute_misfit(log_joint: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For one data set, return each row's negative log density minus its mean in the row's component.

    Without the centering, all the rows of a broad component would rank as the worst fitted.
    """
    labels, maximum = np.zeros(len(weights), np.intp), np.max(log_joint, axis=0)
    for index in range(1, len(log_joint)):  # This is several times faster than argmax along axis 0.
        np.putmask(labels, log_joint[index] == maximum, index)
    means = np.bincount(labels, weights * maximum) / np.bincount(labels, weights)
    return np.where(weights > 0, means[labels] - maximum, -np.inf)
