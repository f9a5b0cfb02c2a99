"""The arrays of a regression."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from expfam_jax.core.pytree import field, static
from expfam_jax.execution.rows import Rows, Stream


class RowCumulants(NamedTuple):
    """The cumulants of each row's distribution, with the rows on the first axis."""

    log_partition: Any
    moments: Any
    fisher: Any
    min_loss: Any = None
    """The minimum of A(eta) - eta · phi(y) over eta, if a deviance is needed."""


class Data(Rows):
    """One data set, or a batch. An argument that was not given is None."""

    X: Any = field(core_ndim=2)
    y: Any = field(core_ndim=lambda self: 1 + self.event_ndim)
    trials: Any = field(core_ndim=1, default=None)
    offset: Any = field(core_ndim=2, default=None)
    """The last axis has an entry for each natural parameter that varies."""
    freq_weights: Any = field(core_ndim=1, default=None)
    """The argument `freq_weights`."""
    var_weights: Any = field(core_ndim=1, default=None)
    """The argument `var_weights`."""
    size: Any = field(core_ndim=0, default=None)
    """The size of a negative binomial."""
    init: Any = field(core_ndim=1, default=None)
    pooled_eta: Any = field(core_ndim=1, default=None)
    """For a response in natural parameters, the eta that fits all the rows without X."""
    pooled_fisher: Any = field(core_ndim=2, default=None)
    cumulants: RowCumulants | None = None
    """The cumulants at the current coefficients, if they were integrated outside the compiled program."""
    padding_mask: Any = None
    """Which params belong to columns of zeros that pad X."""
    event_ndim: int = static(default=0)
    """The number of axes of one response."""
    weight_field: ClassVar[str] = "freq_weights"

    @property
    def row_axes(self) -> dict[str, int]:
        """The row axes of one data set."""
        return dict.fromkeys(("X", "y", "trials", "offset", "freq_weights", "var_weights", "cumulants"), 0)

    def replace_rows(self, block: "Data") -> "Data":
        """Also drop the columns that `self` lacks, as the data of a null model do."""
        return super().replace_rows(
            block if block is self else block._replace(X=block.X[:, : self.X.shape[1]])
        )

    def preprocess_blocks(self, function: Callable[..., "Data"], *args: Any) -> "Data":
        """Replace each block of rows by `function(*args, block)`."""
        if isinstance(self.source, Stream):
            return self.source.preprocess_blocks(self, Partial(function, *args))
        return function(*args, self)

    @property
    def sample(self) -> "Data":
        """The evenly spaced rows that are in memory. Those of a stream remain one, to compile each pass."""
        return self._replace(source=Stream()) if isinstance(self.source, Stream) else self

    @property
    def traceable_sample(self) -> "Data":
        """The rows of `sample`, in a form that compiled code can loop over."""
        return self._replace(source=None) if isinstance(self.source, Stream) else self

    @property
    def n(self) -> Array:
        """The number of observations, counting frequency weights."""
        return self.reduce_blocks(_sum_counts)

    @property
    def counts(self) -> Array:
        """How many observations each row stands for. A row with no weight or no trials stands for none."""
        counts = jnp.ones(len(self.X), self.X.dtype) if self.freq_weights is None else self.freq_weights
        for factor in self.var_weights, self.trials:
            counts = counts if factor is None else jnp.where(factor == 0, 0, counts)
        return counts

    @property
    def weights(self) -> Array:
        """The factor of each row's loss."""
        return (
            self.counts
            if self.var_weights is None
            else jnp.where(self.counts == 0, 0, self.counts * self.var_weights)
        )

    @property
    def has_weights(self) -> bool:
        """True if some rows may have weight 0."""
        return any(factor is not None for factor in (self.freq_weights, self.var_weights, self.trials))


def sum_weighted(weights: Array, values: Array) -> Array:
    """Return the sum of `weights * values`, to which a row of weight 0 adds nothing even if it is NaN."""
    return jnp.sum(jnp.where(weights == 0, 0, weights * values))


def _sum_counts(data: Data) -> Array:
    return jnp.sum(data.counts)
