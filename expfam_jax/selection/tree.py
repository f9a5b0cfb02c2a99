"""The tree-structured pairwise model of maximum likelihood (Chow and Liu, 1968)."""

import dataclasses
import math
from typing import Any

import numpy as np

from expfam_jax.data.formatting import DataFrameMixin, Table
from expfam_jax.data.observations import read_observations
from expfam_jax.data.types import DataLike
from expfam_jax.execution.batching import is_transformed
from expfam_jax.family import Distribution, Family
from expfam_jax.features.sites import build_table_features, pairwise
from expfam_jax.fitting import FitResult, fit
from expfam_jax.named import Ising
from expfam_jax.solvers import ElasticNet
from expfam_jax.supports import Sites, Spins

# The joint counts of this many states of sites take 512 MiB.
_MAX_INDICATOR_COUNT = 8192
# The entries in one block of rows. Its counts are exact in float32.
_BLOCK_SIZE = 2**21
# The probability of an unobserved state at the start point, relative to the least that was observed.
_UNOBSERVED_RATIO = 1e-3


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class TreeResult(DataFrameMixin):
    """The result of `fit_tree`. `print` shows the edges.

    Examples:
        >>> result = ef.fit_tree(ef.Binary(2), [[0, 0], [0, 1], [1, 0], [1, 1]], weights=[4, 1, 1, 4])
        >>> print(f"{result.distribution.prob([1, 1]):.3f}")
        0.400
    """

    edges: np.ndarray
    """The pairs of sites (i, j) with i < j in lexicographic order, of shape `(sites - 1, 2)`."""
    mutual_information: np.ndarray
    """The empirical mutual information of each edge, in nats."""
    fit: FitResult
    """The fit of the model on this tree. Its standard errors treat the tree as known."""

    @property
    def distribution(self) -> Distribution:
        """The fitted distribution."""
        return self.fit.distribution

    def _build_table(self) -> Table:
        labels = [f"x[{i}], x[{j}]" for i, j in self.edges.tolist()]
        title = f"Chow-Liu tree on {self.fit.family.support}"
        return Table(
            title, ["mutual information"], labels, self.mutual_information[:, None], [self.fit.message]
        )

    def _build_columns(self) -> dict[str, Any]:
        first, second = self.edges.T
        return {"first": first, "second": second, "mutual_information": self.mutual_information}


def fit_tree(
    support: Sites,
    x: DataLike,
    *,
    weights: DataLike | None = None,
    penalty: ElasticNet | None = None,
    throw: bool = True,
) -> TreeResult:
    """Find the tree-structured pairwise model of maximum likelihood, by the method of Chow and Liu.

    The tree maximizes the sum over its edges of the empirical mutual information. The model reproduces the
    observed frequencies of each edge. Its family is `Ising` on spins, and has the statistics
    `features.pairwise` on bits. With more symbols, it has an indicator for each symbol but the first at each
    site, and for each pair of those on each edge.

    Args:
        support: `Spins`, `Binary` or `Strings`. The sites of an image are numbered row by row.
        x: observations of shape `(n, *event)`.
        weights: the frequency of each observation, of shape `(n,)`. A row of weight 0 is ignored.
        penalty: an `ef.ElasticNet` on eta, which does not affect the tree. Without one, a pair of values that
            never occurs on an edge makes the fit `BOUNDARY`.
        throw: as in `fit`.

    Returns:
        A `TreeResult` with the `edges`, their `mutual_information`, the `fit` and its `distribution`.

    Raises:
        TypeError: if `support` is of another class, or under `jit`, `vmap` or `grad`.
        ValueError: if `x` is a batch or has a row outside `support`, if `weights` are negative, not finite
            or all 0, or if the number of sites times the number of values exceeds 8,192.
        FitError: if `throw` is true and the fit has no estimate.

    Examples:
        >>> chain = ef.named.Ising(4, [(0, 2), (2, 1), (1, 3)]).from_params(fields=0.0, couplings=0.8)
        >>> ef.fit_tree(ef.Spins(4), chain.sample(jax.random.key(0), 1000)).edges.tolist()
        [[0, 2], [1, 2], [1, 3]]
    """
    if not isinstance(support, Sites):
        raise TypeError(f"support must be ef.Spins, ef.Binary or ef.Strings, but is {support!r}.")
    if is_transformed(x, weights, penalty):
        raise TypeError("fit_tree selects the graph in Python, so it cannot be under jit, vmap or grad.")
    if (indicator_count := support.site_count * len(support.values)) > _MAX_INDICATOR_COUNT:
        raise ValueError(
            f"The sites of {support} have {indicator_count:,} values in total, "
            f"but the limit of fit_tree is {_MAX_INDICATOR_COUNT:,}."
        )
    joints = _compute_joint_frequencies(support, *_read_rows(support, x, weights))
    information = _compute_mutual_information(joints)
    edges = _find_max_spanning_tree(information)
    init = _compute_eta(support, joints, edges)
    result = fit(_build_family(support, edges), x, weights=weights, penalty=penalty, init=init, throw=throw)
    return TreeResult(edges, information[*edges.T], result)


def _read_rows(support: Sites, x: DataLike, weights: DataLike | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Return one data set as a matrix with a column for each site, and its validated weights or None."""
    points, row_weights = read_observations(support, x, weights)
    if points.ndim > 1 + len(support.shape) or np.ndim(row_weights) > 1:  # type: ignore[arg-type]
        raise ValueError("fit_tree takes one data set, but x or weights has batch axes.")
    rows = np.asarray(points).reshape(len(points), -1)
    if row_weights is None:
        return rows, None
    frequencies = np.asarray(row_weights, float)
    if not (np.isfinite(frequencies).all() and frequencies.min() >= 0 < frequencies.max()):
        raise ValueError(
            "weights must be finite, nonnegative and not all 0, "
            f"but range from {frequencies.min()} to {frequencies.max()}."
        )
    return rows, frequencies


def _compute_joint_frequencies(support: Sites, rows: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return the frequency `[a, b, i, j]` of the rows in which site i has state a, and site j has state b."""
    values, site_count = np.array(support.values, np.int32)[:, None], support.site_count
    counts = np.zeros((len(values) * site_count,) * 2)
    block_length = math.ceil(_BLOCK_SIZE / len(counts))
    for start in range(0, len(rows), block_length):
        block = slice(start, start + block_length)
        is_state = (rows[block, None] == values).reshape(-1, len(counts))
        is_outside = np.count_nonzero(is_state, axis=1) < site_count
        if weights is None:
            indicators = is_state.astype(np.float32)
        else:
            indicators, is_outside = (
                is_state * np.sqrt(weights[block, None]),
                is_outside & (weights[block] > 0),
            )
        if is_outside.any():
            row = start + np.argmax(is_outside)
            raise ValueError(f"Row {row} of x is outside {support}. {support._outside_hint}")
        counts += indicators.T @ indicators
    counts /= len(rows) if weights is None else weights.sum()
    return counts.reshape(len(values), site_count, len(values), site_count).transpose(0, 2, 1, 3)


def _compute_mutual_information(joints: np.ndarray) -> np.ndarray:
    """Return the mutual information of each pair of sites, from the entropies of the pairs."""
    entropies = -sum(np.sum(block * np.log(np.where(block > 0, block, 1)), axis=0) for block in joints)
    site_entropies = np.diagonal(entropies)
    return np.maximum(site_entropies[:, None] + site_entropies - entropies, 0)


def _find_max_spanning_tree(scores: np.ndarray) -> np.ndarray:
    """Return the sorted edges of the spanning tree with the maximum sum of `scores`, by Prim's algorithm."""
    is_outside, parents = np.arange(len(scores)) > 0, np.zeros(len(scores), int)
    best_scores = scores[0].copy()
    while is_outside.any():
        site = np.argmax(np.where(is_outside, best_scores, -np.inf))
        is_outside[site] = False
        is_closer = is_outside & (scores[site] > best_scores)
        parents[is_closer], best_scores[is_closer] = site, scores[site, is_closer]
    return np.unique(np.sort(np.column_stack([parents, np.arange(len(scores))])[1:], axis=1), axis=0)


def _build_family(support: Sites, edges: np.ndarray) -> Family:
    """Return the family of all positive distributions that factorize over `edges`."""
    if isinstance(support, Spins):
        return Ising(support.shape, edges)
    return Family((pairwise if len(support.values) == 2 else build_table_features)(support, edges), support)


def _compute_eta(support: Sites, joints: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the eta of prod_i p(x_i) prod_(i, j) p(x_i, x_j) / (p(x_i) p(x_j)), over the `edges` (i, j)."""
    marginals, pairs = np.einsum("aaii->ia", joints), np.moveaxis(joints[:, :, *edges.T], -1, 0)
    floor = _UNOBSERVED_RATIO * min(np.min(p, where=p > 0, initial=1) for p in (marginals, pairs))
    log_marginals = np.log(np.maximum(marginals, floor))
    independent = log_marginals[edges[:, 0], :, None] + log_marginals[edges[:, 1], None]
    log_ratios = np.log(np.maximum(pairs, floor * np.exp(independent))) - independent
    # Each column of the basis is a function of one site: the constant, and then its statistics.
    statistics = np.array(support.values)[:, None] if len(joints) == 2 else np.eye(len(joints))[:, 1:]
    inverse_basis = np.linalg.inv(np.column_stack([np.ones(len(joints)), statistics]))
    fields, couplings = log_marginals @ inverse_basis.T, inverse_basis @ log_ratios @ inverse_basis.T
    np.add.at(fields, edges[:, 0], couplings[:, :, 0])
    np.add.at(fields, edges[:, 1], couplings[:, 0])
    return np.append(fields[:, 1:], couplings[:, 1:, 1:])
