"""The result of a fit, whatever its method."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.cholesky import cholesky
from expfam_jax.core.pytree import Batched, Pytree, get_namespace, is_traced, transient
from expfam_jax.data.formatting import DataFrameMixin, Table
from expfam_jax.data.groups import find_label, to_python_labels
from expfam_jax.execution.batching import to_jax_array
from expfam_jax.execution.devices import gather_to_host, get_mesh_sharding
from expfam_jax.execution.vectorize import get_batch_shapes, vectorize
from expfam_jax.family import Distribution
from expfam_jax.family.curved import FlattenedCurved
from expfam_jax.inference import messages, tables
from expfam_jax.inference.covariance import require_level
from expfam_jax.inference.criteria import CriteriaMixin
from expfam_jax.inference.errors import StatusMixin
from expfam_jax.inference.estimate import Estimate, History
from expfam_jax.inference.estimators import Estimator
from expfam_jax.inference.log_partition import LogPartition
from expfam_jax.solvers.problem import MAX_DENSE_SIZE
from expfam_jax.special.gamma import LOG_TAU

Value = TypeVar("Value")


class BatchSelection(NamedTuple):
    """The elements that an index selects from a batch of results."""

    batch_shape: tuple[int, ...]
    flat_indices: Any

    @classmethod
    def from_index(cls, batch_shape: tuple[int, ...], index: Any) -> "BatchSelection":
        """Resolve any NumPy `index`, which may be traced."""
        flat_indices = (jnp if is_traced(index) else np).arange(math.prod(batch_shape))
        return cls(batch_shape, flat_indices.reshape(batch_shape)[index])

    def select(self, tree: Value) -> Value:
        """Index a tree whose leaves all start with `batch_shape`."""
        return jax.tree.map(lambda leaf: self._select_leaf(leaf, self.batch_shape), gather_to_host(tree))

    def select_broadcast(self, tree: Value) -> Value:
        """Index a tree whose declared batch axes broadcast to `batch_shape`. Unbatched leaves are shared."""
        leaves, structure = jax.tree.flatten(gather_to_host(tree))
        pairs = zip(leaves, get_batch_shapes(tree), strict=True)
        return jax.tree.unflatten(
            structure, [self._select_leaf(leaf, shape) if shape else leaf for leaf, shape in pairs]
        )

    def _select_leaf(self, leaf: Any, shape: tuple[int, ...]) -> Any:
        indices, count = self.flat_indices, math.prod(shape)
        if shape != self.batch_shape:
            broadcast = np.broadcast_to(np.arange(count).reshape(shape), self.batch_shape).ravel()
            indices = get_namespace(indices).asarray(broadcast)[indices]
        return leaf.reshape(count, *leaf.shape[len(shape) :])[indices]


class FitResult(Pytree, StatusMixin, CriteriaMixin, DataFrameMixin):
    """One fit, or a batch of them. `print` shows a table, and `results[i]` is one element of a batch.

    Each array starts with the axes of the batch. A failed fit has NaN for its estimates.

    For a `Curved` family, `stderr` and `confint` are trees like `theta`, and `cov` is of its entries.
    `mc_stderr`, `ess`, `r_hat`, `pseudo_loglik`, `log_partition` and `loglik_stderr` exist only after the
    methods that define them, and raise `AttributeError` otherwise.

    Examples:
        >>> result = ef.fit(ef.Family(lambda x: x, ef.Finite([0, 1])), [0, 1, 1, 1])
        >>> print(f"{result.eta[0]:.4f} +- {result.stderr[0]:.4f}")
        1.0986 +- 1.1547
    """

    family: Any
    """The family that was fitted."""
    _estimate: Estimate
    _estimator: Estimator
    groups: np.ndarray | None = transient()
    """The label of each batch element, in sorted order; or None without `groups`, or after `jit`."""
    _data_record: Any = transient()
    _input_note: str = transient(default="")
    """A note on the shape of x, with which `message` starts."""

    @property
    def eta(self) -> Array:
        """The natural parameters, of shape `(*batch, size)`."""
        if self._is_curved:
            return vectorize(FlattenedCurved.eta, self.family, Batched(self._vector, 1))
        return self._vector

    @property
    def theta(self) -> Any:
        """The estimate of a `Curved` family: a tree like `init`, whose leaves start with the batch axes."""
        if not self._is_curved:
            raise AttributeError("theta exists only for the fit of a Curved family. Use eta or params.")
        return self._unflatten(self._vector)

    @property
    def distribution(self) -> Distribution:
        """The fitted distribution, with any narrow features that were detected at the observations.

        If log Z has no exact method, `log_prob` and `entropy` use `log_partition`, and `sample` runs chains.
        """
        if self._is_curved:
            return self.family.full_family(self.eta)
        distribution = self._estimator.build_distribution(self.family, self._estimate)
        get_log_partition = functools.partial(getattr, self, "log_partition")
        return self._estimator.attach_log_partition(distribution, get_log_partition)

    @property
    def params(self) -> dict[str, Array]:
        """The parameters by name: the conventional ones of a named family, and otherwise eta or theta."""
        return self._split_by_name(self._vector) if self._is_curved else self.distribution.params

    @property
    def params_stderr(self) -> dict[str, Array]:
        """The standard errors of `params`, by the delta method."""
        if self._is_curved:
            return self._split_by_name(to_jax_array(self._compute_errors()))
        errors = self._estimator.compute_params_errors(self.family, self._estimate, self._compute_covariance)
        return {name: errors[name] for name in self.params}

    @property
    def n(self) -> Array:
        """The number of observations, or their total weight."""
        observed = self._estimate.observed
        return to_jax_array(self._estimate.n if observed is None else observed.n)

    @property
    def loglik(self) -> Array:
        """The total log likelihood, with h included. After an approximate fit, it needs `log_partition`."""
        return self._estimator.compute_loglik(self.family, self._estimate, lambda: self.log_partition)

    @property
    def cov(self) -> Array:
        """The covariance of eta, of shape `(*batch, size, size)`, with NaN where it is undefined.

        It is the inverse of n times the Fisher matrix. After MCMC it includes the Monte Carlo error, and
        after pseudolikelihood or score matching it is Godambe's sandwich.
        """
        return to_jax_array(self._compute_covariance())

    @property
    def stderr(self) -> Any:
        """The standard errors of eta: the square roots of the diagonal of `cov`."""
        return self._unflatten(to_jax_array(self._compute_errors()))

    def confint(self, level: float = 0.95) -> Any:
        """Return Wald confidence intervals for eta: `eta ± z * stderr`, for the normal quantile z.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            The lower and the upper endpoints along a last axis, in an array of shape `(*batch, size, 2)`.

        Raises:
            ValueError: if `level` is not between 0 and 1.

        Examples:
            >>> print(ef.fit(ef.named.Bernoulli(), [0, 1, 1, 1]).confint().round(3))
            [[-1.165  3.362]]
        """
        require_level(level)
        half_width = jax.scipy.special.ndtri((1 + level) / 2) * self._compute_errors()
        endpoints = (self._unflatten(self._vector + sign * half_width) for sign in (-1, 1))
        return jax.tree.map(lambda *pair: jnp.stack(pair, axis=-1), *endpoints)

    @property
    def rank(self) -> Array:
        """The number of free parameters. Redundant statistics do not count."""
        return to_jax_array(self._estimate.rank)

    @property
    def mdl(self) -> Array:
        """The description length in nats: -loglik + rank / 2 log(n / 2 pi) + log det(Fisher matrix) / 2."""
        return -self.loglik - self._log_volume

    @property
    def history(self) -> History | None:
        """Every point that the solver evaluated, if the fit was made with `history=True`; or None."""
        return self._estimate.history

    @property
    def message(self) -> str:
        """The cause of the status, and a remedy. For a batch: the counts, and the first that are not OK."""
        labels = None if self.groups is None else np.fromiter(to_python_labels(self.groups), object)
        message = messages.format_message(
            self.family, self._estimate, self._estimator.success_message, labels
        )
        return f"{self._input_note}\n{message}" if self._input_note else message

    @property
    def log_partition(self) -> LogPartition:
        """After an approximate fit, the `LogPartition` at eta: exact if it can be, or else by annealing."""
        return self._compute_cached(self._estimator.compute_log_partition)

    @property
    def loglik_stderr(self) -> Array:
        """After an approximate fit, the Monte Carlo error of `loglik`. That of `aic` and `bic` is double."""
        return self.n * self._estimator.compute_log_partition_stderr(
            self.family, self._estimate, lambda: self.log_partition
        )

    @property
    def mc_stderr(self) -> Array:
        """After MCMC, the Monte Carlo error of eta: about how far it is from the exact estimate."""
        return self._compute_cached(self._estimator.compute_mc_stderr)

    @property
    def ess(self) -> Array:
        """After MCMC, the effective sample size of each statistic in the last run."""
        return self._estimator.get_ess(self._estimate)

    @property
    def r_hat(self) -> Array:
        """After MCMC, the Gelman-Rubin statistic of each statistic. Above 1.05, the chains have not mixed."""
        return self._estimator.get_r_hat(self._estimate)

    @property
    def pseudo_loglik(self) -> Array:
        """The maximized log pseudolikelihood, which is not comparable with a log likelihood."""
        return self._estimator.compute_pseudo_loglik(self._estimate)

    def group(self, label: Hashable) -> "FitResult":
        """Return the fit of one group, after a fit by `groups`.

        Args:
            label: the label of the group, or a tuple of labels if there were several columns.

        Returns:
            The result of that group alone.

        Raises:
            KeyError: if no group has this label.

        Examples:
            >>> results = ef.fit(ef.named.Poisson(), [1, 3, 10], groups=["a", "a", "b"])
            >>> print(results.group("a").params["rate"])
            2.0
        """
        if self.groups is None or (index := find_label(self.groups, label)) is None:
            raise KeyError(f"No group has the label {label!r}.")
        return self[index]

    def __getitem__(self, index: Any) -> "FitResult":
        if isinstance(index, str):
            raise TypeError(
                f"index must be a position, but is {index!r}. For a group label, use .group({index!r})."
            )
        selection = BatchSelection.from_index(self._estimate.reason.shape, index)
        has_groups = self.groups is not None and selection.flat_indices.ndim == 1
        return self._replace(
            family=selection.select_broadcast(self.family),
            _estimate=selection.select(self._estimate),
            _estimator=self._estimator.select_elements(index),
            groups=self.groups[selection.flat_indices] if has_groups else None,  # type: ignore[index]
            _data_record=self._data_record and self._data_record.select_elements(*selection),
        )

    def _build_table(self) -> Table:
        return tables.build_table(self._gather_to_host())

    def _build_columns(self) -> dict[str, Any]:
        return tables.build_columns(self._gather_to_host())

    def _gather_to_host(self) -> "FitResult":
        is_sharded = get_mesh_sharding(self._estimate.reason)
        return gather_to_host(self)._copy_transient_fields(self) if is_sharded else self

    @property
    def _is_curved(self) -> bool:
        return isinstance(self.family, FlattenedCurved)

    @property
    def _vector(self) -> Array:
        """The estimated vector: eta, or the entries of theta."""
        return to_jax_array(self._estimate.eta)

    def _unflatten(self, vector: Array) -> Any:
        """Give `vector` the tree structure of theta, if the family is curved."""
        return self.family.layout.unflatten(vector) if self._is_curved else vector

    def _split_by_name(self, vector: Array) -> dict[str, Array]:
        return {name: vector[..., j] for j, name in enumerate(self.family.names)}

    def _compute_covariance(self) -> Any:
        if self._estimator.is_lazy:
            return self._compute_cached(self._estimator.compute_covariance)
        return self._estimator.compute_covariance(self.family, self._estimate)

    def _compute_errors(self) -> Any:
        return self._estimator.compute_standard_errors(self.family, self._estimate, self._compute_covariance)

    def _compute_factor(self) -> Array | None:
        return self._estimator.compute_factor(self.family, self._estimate)

    @functools.cached_property
    def _cache(self) -> dict[str, Any]:
        return {}

    def _compute_cached(self, compute: Callable[[Any, Estimate], Value]) -> Value:
        """Call the estimator's method `compute`, and cache its value unless that is traced."""
        cache, name = self._cache, compute.__name__
        value = cache[name] if name in cache else compute(self.family, self._estimate)
        if not is_traced(value):
            cache[name] = value
        return value

    @property
    def _is_stderr_shown(self) -> bool:
        """True if a table includes standard errors. It omits those that are expensive to compute."""
        return not self._estimator.is_lazy or self.family.size <= MAX_DENSE_SIZE

    @property
    def _footer(self) -> str:
        if (footer := self._estimator.format_footer(self._estimate)) is not None:
            return footer
        if not np.isfinite(np.asarray(self.n)):
            return ""
        steps = int(self._estimate.steps)
        return f"{super()._footer}, steps = {steps}" if steps else super()._footer

    @property
    def _log_volume(self) -> Array:
        """The log integral over the free entries of a Gaussian of height 1 with this covariance."""
        factor, is_fixed = self._compute_factor(), self._estimate.undetermined
        if factor is None:
            identity = jnp.eye(is_fixed.shape[-1])
            covariance = jnp.where(is_fixed[..., None] | is_fixed[..., None, :], identity, self.cov)
            triangular_factor = jnp.vectorize(cholesky, signature="(k,k)->(k,k)")(covariance)
        else:
            triangular_factor = jnp.linalg.qr(factor.mT, mode="r")
        log_widths = jnp.log(jnp.abs(jnp.diagonal(triangular_factor, axis1=-2, axis2=-1))) + LOG_TAU / 2
        is_regular = self._estimate.is_attained & (jnp.sum(~is_fixed, axis=-1) == self.rank)
        return jnp.where(is_regular, jnp.sum(log_widths, axis=-1, where=~is_fixed), jnp.nan)
