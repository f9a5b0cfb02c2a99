"""Marginal and conditional distributions of a multivariate normal."""

from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.cholesky import cholesky, invert_lower_triangular
from expfam_jax.core.linalg import dot
from expfam_jax.core.pytree import Batched
from expfam_jax.data.arrays import read_floats
from expfam_jax.data.types import DataLike
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.named.base import ParamDict
from expfam_jax.named.distribution import ClosedDistribution


class MultivariateNormalDistribution(ClosedDistribution):
    """A distribution of the family `MultivariateNormal`, which adds `marginal` and `condition`."""

    def marginal(self, indices: int | Sequence[int]) -> Self:
        """Return the marginal distribution of the entries `indices`, in that order.

        Args:
            indices: one index or distinct indices. Negative ones count from the end.

        Returns:
            A multivariate normal with one entry for each index, and the same batch shape.

        Raises:
            ValueError: if `indices` are not distinct integers in range.

        Examples:
            >>> joint = ef.named.MultivariateNormal(2).from_params(mean=[3, 4], cov=[[1, 0.5], [0.5, 1]])
            >>> print(joint.marginal([1]).params["mean"])
            [4.]
        """
        selected = self._read_indices(indices)
        return self._rebuild(len(selected), _select_entries(self.params, selected, self.family.covariance))

    def condition(self, indices: int | Sequence[int], values: DataLike) -> Self:
        """Return the distribution of the other entries, given that the entries `indices` equal `values`.

        For observed entries 1 and remaining entries 2,

            mean = mean_2 + cov_21 cov_11^-1 (values - mean_1),    cov = cov_22 - cov_21 cov_11^-1 cov_12.

        Args:
            indices: one index or distinct indices. Negative ones count from the end.
            values: shape `(*batch, len(indices))`, or `batch` if `indices` is one integer. `batch`
                broadcasts against the batch shape of this distribution.

        Returns:
            A multivariate normal of the remaining entries, in their original order.

        Raises:
            ValueError: if `indices` are not distinct integers in range or include every entry, or if the
                last axis of `values` does not match them.

        Examples:
            >>> joint = ef.named.MultivariateNormal(2).from_params(mean=[0, 0], cov=[[1, 0.5], [0.5, 1]])
            >>> print(joint.condition([0], [2.0]).params["cov"].round(2))
            [[0.75]]
        """
        observed, array = self._read_indices(indices), read_floats(values, "values")
        array = array if np.ndim(indices) else array[..., None]
        if array.shape[-1:] != (len(observed),):
            raise ValueError(
                f"The last axis of values must have one entry for each of the {len(observed)} indices, "
                f"but its shape is {array.shape}."
            )
        remaining = tuple(j for j in range(self.family.dim) if j not in observed)
        if not remaining:
            raise ValueError(
                f"indices must omit at least one of the {self.family.dim} entries, but are {indices!r}."
            )
        params = _compute_conditional(self.params, array, observed, remaining, self.family.covariance)
        return self._rebuild(len(remaining), params)

    def _read_indices(self, indices: int | Sequence[int]) -> tuple[int, ...]:
        """Check `indices`, and convert negative ones to their non-negative equivalents."""
        array, dim = np.atleast_1d(indices), self.family.dim
        is_in_range = array.ndim == 1 and array.dtype.kind in "iu" and np.all((-dim <= array) & (array < dim))
        if not is_in_range or len(set(array % dim)) != len(array):
            raise ValueError(f"indices must be different integers from 0 to {dim - 1}, but are {indices!r}.")
        return tuple((array % dim).tolist())

    def _rebuild(self, dim: int, params: ParamDict) -> Self:
        """Return the distribution of `dim` entries with `params` and the same covariance structure."""
        return self._from_state(type(self.family)(dim, self.family.covariance), params)


@cached_jit(static_argnums=(1, 2))
def _select_entries(params: ParamDict, indices: tuple[int, ...], covariance: str) -> ParamDict:
    """Return the marginal parameters of the entries `indices`."""
    index = np.array(indices)
    mean = params["mean"][..., index]
    if covariance == "full":
        return {"mean": mean, "cov": params["cov"][..., index[:, None], index]}
    return {"mean": mean, "variance": params["variance"][(..., index) if covariance == "diagonal" else ...]}


@cached_jit(static_argnums=(2, 3, 4))
def _compute_conditional(
    params: ParamDict, values: Array, observed: tuple[int, ...], remaining: tuple[int, ...], covariance: str
) -> ParamDict:
    """Return the conditional parameters. The covariance does not depend on `values`, so it is stored once."""
    if covariance != "full":
        marginal = _select_entries(params, remaining, covariance)
        return marginal | {"mean": marginal["mean"] + 0 * jnp.sum(values, axis=-1, keepdims=True)}
    ordered, observed_count = _select_entries(params, observed + remaining, covariance), len(observed)
    factor = vectorize(cholesky, Batched(ordered["cov"], 2))

    def compute_mean(mean: Array, factor: Array, values: Array) -> Array:
        return mean[observed_count:] + dot(
            dot(
                factor[observed_count:, :observed_count],
                invert_lower_triangular(factor[:observed_count, :observed_count]),
            ),
            values - mean[:observed_count],
        )

    remaining_factor = factor[..., observed_count:, observed_count:]
    return {
        "mean": vectorize(compute_mean, Batched(ordered["mean"], 1), Batched(factor, 2), Batched(values, 1)),
        "cov": dot(remaining_factor, remaining_factor.mT),
    }
