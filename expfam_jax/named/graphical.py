"""Graphical models on spins and strings. Their sums are exact for graphs that are small or narrow."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import is_traced, static
from expfam_jax.data.arrays import read_floats, read_size
from expfam_jax.data.types import DataLike, NamedValues
from expfam_jax.execution.vectorize import broadcast_batch_shapes
from expfam_jax.family import Distribution, Family
from expfam_jax.family.family import require_names
from expfam_jax.features import sites
from expfam_jax.supports import Spins, Strings
from expfam_jax.supports.vectors import get_normalization_tolerance


class _PairwiseModel(Family, abc.ABC):
    """A pairwise model whose eta is the fields followed by one coupling for each edge."""

    _is_complete: bool = static()
    _edge_count: int = static()
    _edges: Any

    def _initialize(self, support: Any, graph: DataLike | None, build_statistics: Callable[..., Any]) -> None:
        edges = sites.as_edges(graph, support.site_count)
        Family.__init__(self, build_statistics(support, edges), support)
        self._set(_is_complete=graph is None, _edge_count=len(edges), _edges=np.asarray(edges).reshape(-1, 2))
        self._set(_core_ndims=(*self._core_ndims, 2))

    @property
    @abc.abstractmethod
    def _field_shape(self) -> tuple[int, ...]:
        """The shape of the parameter `fields` for one batch element."""

    def from_params(self, **params: DataLike) -> Distribution:
        """Return the distribution with the given `fields` and `couplings`.

        Args:
            **params: `fields`, of shape `(*batch, sites)` for `Ising` or `(*batch, sites, states - 1)` for
                `Potts`; and `couplings`, of shape `(*batch, edges)` if the family has a `graph`, or else a
                symmetric matrix of shape `(*batch, sites, sites)`. A scalar sets every entry of either.

        Returns:
            A distribution of batch shape `batch`.

        Raises:
            TypeError: if a parameter is missing or unknown.
            ValueError: if a parameter has the wrong shape or is not finite, or a matrix is not symmetric.

        Examples:
            >>> print(ef.named.Ising(2).from_params(fields=[1.0, 2.0], couplings=0.5).eta)
            [1.  2.  0.5]
        """
        require_names(self, params, ("fields", "couplings"))
        site_count = self._field_shape[0]
        fields = _read_array(params["fields"], "fields", self._field_shape)
        couplings = _read_array(
            params["couplings"],
            "couplings",
            (site_count, site_count) if self._is_complete else (self._edge_count,),
        )
        if self._is_complete:
            if not is_traced(couplings) and not np.allclose(
                couplings, couplings.mT, rtol=get_normalization_tolerance(), atol=0
            ):
                raise ValueError(
                    "couplings must be a symmetric matrix, but differs from its transpose by up to "
                    f"{np.max(np.abs(couplings - couplings.mT)):g}. For an upper triangle J, pass J + J.T."
                )
            couplings = couplings[..., *np.triu_indices(site_count, 1)]
        fields = fields.reshape(*fields.shape[: -len(self._field_shape)], -1)
        return self(_concatenate_batches(fields, couplings))

    def coupling_matrix(self, eta: NamedValues) -> Array:
        """Return the couplings in `eta` as a symmetric matrix.

        Args:
            eta: natural parameters of shape `(*batch, size)`.

        Returns:
            An array of shape `(*batch, sites, sites)`, which is 0 where there is no edge.

        Raises:
            ValueError: if the last axis of `eta` does not have length `size`.

        Examples:
            >>> print(ef.named.Ising(2).coupling_matrix([1.0, 2.0, 0.5]))
            [[0.  0.5]
             [0.5 0. ]]
        """
        array, site_count = self._as_eta(eta), self._field_shape[0]
        upper = jnp.zeros((*array.shape[:-1], site_count, site_count), array.dtype)
        upper = upper.at[..., *self._edges.astype(int).T].add(array[..., self.size - self._edge_count :])
        return upper + upper.mT

    def _compute_params(self, eta: Array) -> dict[str, Array]:
        fields, couplings = jnp.split(eta, [self.size - self._edge_count], axis=-1)
        couplings = self.coupling_matrix(eta) if self._is_complete else couplings
        return {"fields": fields.reshape(eta.shape[:-1] + self._field_shape), "couplings": couplings}

    def __repr__(self) -> str:
        suffix = "" if self._is_complete else f", {self._edge_count} edges"
        return f"{type(self).__name__}({self.support}{suffix})"


class Ising(_PairwiseModel):
    """The Ising model of spins that are each -1 or 1.

        P(s) ∝ exp(sum_i fields[i] s[i] + sum_(i < j) couplings[i, j] s[i] s[j])

    The statistics are the spins, followed by the product of each pair i < j in row order, or of each edge of
    `graph`. The parameters are `fields` and `couplings`, and eta is their concatenation.

    Args:
        n: the number of spins, or the shape of an image of spins, whose sites are numbered in row order.
        graph: pairs of sites of shape `(edges, 2)`, such as `ef.features.lattice(shape)`, or an adjacency
            matrix. The default couples every pair.

    Raises:
        ValueError: if `graph` is neither pairs of sites nor an adjacency matrix.

    Examples:
        >>> pair = ef.named.Ising(2).from_params(fields=0.0, couplings=0.5)
        >>> print(f"{pair.prob([1, 1]):.6f}")  # 1 / (2 + 2 / e)
        0.365529
    """

    def __init__(self, n: int | Sequence[int], graph: DataLike | None = None) -> None:
        self._initialize(Spins(cast(Any, n)), graph, lambda support, _: sites.pairwise(support, graph))

    @property
    def _field_shape(self) -> tuple[int, ...]:
        return (self.size - self._edge_count,)


class Potts(_PairwiseModel):
    """The Potts model of sites that are each in one of the states 0, ..., states - 1.

        P(s) ∝ exp(sum_i fields[i, s[i] - 1] + sum_(i < j) couplings[i, j] (s[i] == s[j]))

    State 0 is the baseline, with a field of 0. The statistics are the indicators of each other state at each
    site, followed by the indicator that the two sites of each edge are equal. The parameters are `fields` and
    `couplings`, and eta is their concatenation.

    Args:
        n: the number of sites, or the shape of an image of sites, which are numbered in row order.
        states: the number of states of a site.
        graph: pairs of sites of shape `(edges, 2)`, or an adjacency matrix. The default couples every pair.

    Raises:
        ValueError: if `states` is not an integer of at least 2, or `graph` is neither pairs of sites nor an
            adjacency matrix.

    Examples:
        >>> print(ef.named.Potts(2, states=3).from_params(fields=[[1, 2], [3, 4]], couplings=5).eta)
        [1. 2. 3. 4. 5.]
    """

    def __init__(self, n: int | Sequence[int], states: int, graph: DataLike | None = None) -> None:
        self._initialize(Strings(read_size(states, "states", 2), n), graph, sites.build_potts_features)

    @property
    def _field_shape(self) -> tuple[int, ...]:
        support: Any = self.support
        return support.site_count, support.symbols - 1


class MarkovChain(Family):
    """The maximum-entropy family of strings, given their initial symbols and their n-gram counts.

        P(x) ∝ exp(a[x[:order]] + sum_i b[x[i : i + order + 1]]),    eta = (a, b)

    The statistics are the indicator of each sequence of `order` initial symbols, followed by the count of
    each sequence of `order + 1` consecutive symbols. The parameters are `initial`, the probability of each
    initial sequence, and `transition[*context, next]`, the probability of each symbol after a context, pooled
    over the positions. In a fit, they equal the observed frequencies.

    Args:
        symbols: the size of the alphabet.
        length: the length of a string.
        order: the length of a context. With order 0, there is no parameter `initial`.

    Raises:
        ValueError: if an argument is not an integer, or `symbols` < 2, `length` < 1 or `order` < 0.

    Examples:
        >>> weather = ef.named.MarkovChain(2, length=5)
        >>> days = [[0, 0, 1, 1, 0], [1, 0, 0, 0, 1], [0, 1, 1, 1, 1], [1, 1, 0, 0, 0]]
        >>> print(ef.fit(weather, days).params["transition"].round(3))
        [[0.625 0.375]
         [0.375 0.625]]
    """

    def __init__(self, symbols: int, length: int, order: int = 1) -> None:
        support, order = Strings(symbols, read_size(length, "length", 1)), read_size(order, "order", 0)
        Family.__init__(
            self, sites.build_ngram_features(support, order, has_initial_context=order > 0), support
        )

    def from_params(self, **params: DataLike) -> Distribution:
        """Return the homogeneous Markov chain with the given probabilities.

        A probability of 0 is stored as the smallest positive normal number.

        Args:
            **params: `initial`, with `order` axes of length `symbols` after any batch axes, which sums to 1;
                and `transition`, with `order + 1` such axes, which sums to 1 over the last.

        Returns:
            A distribution whose batch shape is the broadcast of the batch axes.

        Raises:
            TypeError: if a parameter is missing or unknown.
            ValueError: if a parameter has the wrong shape, is negative or does not sum to 1.

        Examples:
            >>> chain = ef.named.MarkovChain(2, length=5)
            >>> print(jnp.exp(chain.from_params(initial=[0.2, 0.8], transition=0.5).eta))
            [0.2 0.8 0.5 0.5 0.5 0.5]
        """
        grams = self._integrand.structure
        require_names(
            self, params, ("initial", "transition") if grams.has_initial_context else ("transition",)
        )
        shape, blocks = (grams.symbols,) * grams.order, []
        if grams.has_initial_context:
            blocks.append(_read_log_probabilities(params["initial"], "initial", shape, len(shape)))
        blocks.append(_read_log_probabilities(params["transition"], "transition", (*shape, grams.symbols), 1))
        return self(_concatenate_batches(*blocks))

    @property
    def _has_conventional_params(self) -> bool:
        return True

    def _compute_params(self, eta: Array) -> dict[str, Array]:
        grams = self._integrand.structure
        initial, counts = grams.split(self.moments(eta))
        shape = eta.shape[:-1] + (grams.symbols,) * grams.order
        transition = (counts / jnp.sum(counts, axis=-1, keepdims=True)).reshape(*shape, -1)
        return ({"initial": initial.reshape(shape)} if grams.has_initial_context else {}) | {
            "transition": transition
        }

    def __repr__(self) -> str:
        grams = self._integrand.structure
        return f"MarkovChain({grams.symbols}, length={grams.support.site_count}, order={grams.order})"


def _read_array(value: DataLike, name: str, shape: tuple[int, ...]) -> Array:
    """Convert `value` to a finite array whose last axes have `shape`. A scalar fills that shape."""
    array = jnp.asarray(read_floats(value, name))
    if array.ndim and array.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{name} must be one number or end in the shape {shape}, but has shape {array.shape}."
        )
    if not is_traced(array) and not np.isfinite(np.asarray(array)).all():
        raise ValueError(f"{name} must be finite, but is {array}.")
    return array if array.ndim else jnp.full(shape, array)


def _read_log_probabilities(value: DataLike, name: str, shape: tuple[int, ...], sum_ndim: int) -> Array:
    """Check that `value` sums to 1 over its last `sum_ndim` axes, and return its logs with `shape` flat."""
    probabilities = _read_array(value, name, shape)
    totals = jnp.sum(probabilities, axis=tuple(range(-sum_ndim, 0)))
    if not is_traced(totals) and not (
        np.all(probabilities >= 0) and np.all(abs(totals - 1) <= get_normalization_tolerance())
    ):
        scope = " in each row" if sum_ndim < len(shape) else ""
        raise ValueError(f"{name} must not be negative, and must sum to 1{scope}, but is {probabilities}.")
    logs = jnp.log(jnp.where(probabilities == 0, get_precision().tiny, probabilities))
    return logs.reshape(*logs.shape[: -len(shape)], -1)


def _concatenate_batches(*vectors: Array) -> Array:
    """Concatenate `vectors` along the last axis, and broadcast their batch axes."""
    batch = broadcast_batch_shapes([vector.shape[:-1] for vector in vectors])
    return jnp.concatenate([jnp.broadcast_to(v, batch + v.shape[-1:]) for v in vectors], axis=-1)
