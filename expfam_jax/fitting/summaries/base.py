"""The base class of sufficient statistics that can be merged."""

import abc
from typing import Any, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.pytree import Pytree, are_trees_equal, have_same_structure, static
from expfam_jax.data.groups import GroupLabels
from expfam_jax.execution.vectorize import get_batch_shape
from expfam_jax.family import Distribution, Family
from expfam_jax.fitting.summaries.data import Moments, Observations


class Summary(Pytree, abc.ABC):
    """The sufficient statistics of a data set, or of a batch. Create one with `summarize`.

    `a + b` is the summary of both data sets together, and `sum` adds many. Adding raises `ValueError` if the
    summaries have different statistics or different groups.

    Examples:
        >>> total = sum(ef.summarize(ef.named.Poisson(), chunk) for chunk in ([1, 3], [8]))
        >>> print(total)
        Summary(n=3.0, moments=[4.])
    """

    _is_precision_dependent = True
    # This field is part of the cache key of a compiled program, so it is removed before any is called.
    _labels: GroupLabels | None = static(default=None, kw_only=True)

    @property
    def groups(self) -> np.ndarray | None:
        """The label of each data set in sorted order, if the summary was made with `groups`; or None."""
        if self._labels is None:
            return None
        # `vmap` and `jax.tree.map` keep the labels, even if they change the batch axis.
        return self._labels.labels if get_batch_shape(self) == self._labels.labels.shape else None

    @property
    def n(self) -> Array:
        """The number of observations, or their total weight."""
        return jnp.asarray(self._drop_labels()._to_moments().n)

    @property
    def moments(self) -> Array:
        """The mean of phi, of shape `(*batch, size)`. It is NaN if the data are invalid."""
        data = self._drop_labels()._to_moments()
        return jnp.where(data.data_error[..., None] == 0, data.moments, jnp.nan)

    @property
    @abc.abstractmethod
    def names(self) -> tuple[str, ...]:
        """The names of the statistics."""

    def __add__(self, other: Self) -> Self:
        if not isinstance(other, Summary):
            return NotImplemented
        first, second = self._drop_labels(), other._drop_labels()
        if not have_same_structure(first, second) or not first._is_mergeable(second):
            raise ValueError(
                f"Summaries of different statistics cannot merge: {self.names} and {other.names}."
            )
        labels = self._labels, other._labels
        has_labels = None not in labels or self.groups is not None or other.groups is not None
        if labels[0] != labels[1] and has_labels:
            raise ValueError(f"Summaries of different groups cannot merge: {labels[0]} and {labels[1]}.")
        return first._merge(second)._replace(_labels=labels[0] if has_labels else None)

    def __radd__(self, other: int) -> Self:
        return self if other == 0 else NotImplemented  # the built-in `sum` starts from 0

    def __repr__(self) -> str:
        return f"Summary(n={self.n}, moments={self.moments})"

    @abc.abstractmethod
    def _to_moments(self) -> Moments:
        """Return the `Moments`, which every method of fitting accepts."""

    def _compute_loglik(self, distribution: Distribution) -> Array:
        """Return the log likelihood of the data, under a `distribution` of the summary's family."""
        return self._to_moments().compute_loglik(distribution)

    def _drop_labels(self) -> Self:
        return self if self._labels is None else self._replace(_labels=None)

    @abc.abstractmethod
    def _merge(self, other: Any) -> Any:
        """Return the summary of both data sets, without validation."""

    @abc.abstractmethod
    def _is_compatible(self, family: Family) -> bool:
        """Return False if the summary cannot have been made for `family`."""

    def _is_mergeable(self, other: Any) -> bool:
        """Return False if `other`, which has the same tree structure, was made for another family."""
        return True


FitData: TypeAlias = Observations | Summary | Moments
"""What a method of fitting takes: one data set, or a batch."""


class FamilySummary(Summary):
    """A summary that stores the family that it was made for."""

    family: Any

    @property
    def names(self) -> tuple[str, ...]:
        return self.family.names

    def _is_compatible(self, family: Family) -> bool:
        return are_trees_equal(self.family, family, if_traced=True)

    def _is_mergeable(self, other: Any) -> bool:
        return self._is_compatible(other.family)
