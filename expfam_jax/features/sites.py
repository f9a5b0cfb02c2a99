"""Statistics of spins, bits and strings."""

import itertools
import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax.data.arrays import read_numbers, read_size
from expfam_jax.data.types import DataLike
from expfam_jax.features.base import Features
from expfam_jax.features.monomials import MonomialStatistics, count_site_indicators
from expfam_jax.features.ngram_counts import NGramCounts
from expfam_jax.supports.sites import Binary, Sites

# Each statistic has a name, which takes about a microsecond to build before any fit begins.
_MAX_TERM_COUNT = 2**22


def pairwise(support: Sites, graph: DataLike | None = None) -> Features:
    """Return the statistics x[i] for each site, and then x[i] x[j] for each pair i < j or edge of `graph`.

    If a site has more than two values, its statistics are the indicators of all values but the first, and
    that of a pair is the indicator of x[i] == x[j]. The sites of an image are numbered row by row.

    Args:
        support: `Spins`, `Binary` or `Strings`.
        graph: pairs of sites, of shape `(edges, 2)`, or a symmetric adjacency matrix. The default is every
            pair, in row order.

    Returns:
        The statistics of the sites, followed by those of the pairs.

    Raises:
        TypeError: if `support` is of another class.
        ValueError: if `graph` is malformed or repeats an edge, or there would be more than 2^22 terms.

    Examples:
        >>> ef.features.pairwise(ef.Spins(3), [(0, 2)])
        Features(x[0], x[1], x[2], x[0] x[2])
    """
    edges = as_edges(graph, _as_sites(support).site_count)
    if count_site_indicators(support) > 1:
        return build_potts_features(support, edges)
    singles = np.column_stack(
        [np.arange(support.site_count), np.full(support.site_count, support.site_count)]
    )
    return _build_products(support, np.concatenate([singles, edges]))


def interactions(support: Sites, groups: int | Iterable[Sequence[int]]) -> Features:
    """Return as statistics the product of the spins or bits in each group of sites.

    Args:
        support: `Spins` or `Binary`, or `Strings` of two symbols.
        groups: sequences of distinct site indices, or an integer for all groups up to that size.

    Returns:
        One statistic for each group.

    Raises:
        TypeError: if `support` is of another class.
        ValueError: if a site has more than two values, if `groups` is empty, malformed or repeats a group, or
            if there would be more than 2^22 terms.

    Examples:
        >>> ef.features.interactions(ef.Spins(3), [(1,), (0, 1, 2)])
        Features(x[1], x[0] x[1] x[2])
    """
    site_count = _as_sites(support).site_count
    if count_site_indicators(support) > 1:
        raise ValueError(f"interactions needs sites with two values, but support is {support}.")
    if isinstance(groups, int | np.integer):
        sizes = range(1, min(read_size(groups, "The size of the groups", 1), site_count) + 1)
        _check_term_count(sum(math.comb(site_count, size) for size in sizes))
        groups = [group for size in sizes for group in itertools.combinations(range(site_count), size)]
    indices = [_as_groups([group], site_count)[0].tolist() for group in groups]
    if not indices:
        raise ValueError("groups is empty. A family needs at least one statistic.")
    width = max(2, *map(len, indices))
    padded = np.array([group + [site_count] * (width - len(group)) for group in indices])
    return _build_products(support, _require_distinct(padded, "groups"))


def ngrams(support: Sites, n: int) -> Features:
    """Return as statistics the number of occurrences of each sequence of `n` consecutive symbols.

    The counts have a fixed total, so adding a constant to eta leaves the distribution unchanged. Fits allow
    for that.

    Args:
        support: `Spins`, `Binary` or `Strings`, whose points are vectors of at least `n` sites.
        n: the length of an n-gram.

    Returns:
        One statistic for each n-gram, in lexicographic order.

    Raises:
        TypeError: if `support` is of another class.
        ValueError: if `n` is not a positive integer, if the points are not vectors of at least `n` sites, or
            if there would be more than 2^22 terms.

    Examples:
        >>> ef.features.ngrams(ef.Strings(2, 100), 2)
        Features(count(0 0), count(0 1), count(1 0), count(1 1))
    """
    return build_ngram_features(support, read_size(n, "n", 1) - 1, has_initial_context=False)


def lattice(shape: int | Sequence[int], periodic: bool = False) -> np.ndarray:
    """Return the edges between nearest neighbors in an array, for use as a `graph`.

    Args:
        shape: the shape of the array, whose sites are numbered row by row.
        periodic: whether the first and the last site along each axis are neighbors.

    Returns:
        An integer array of shape `(edges, 2)`, with rows (i, j), i < j, in lexicographic order.

    Raises:
        ValueError: if `shape` is empty or has a length that is not a positive integer.

    Examples:
        >>> ef.features.lattice(3, periodic=True).tolist()
        [[0, 1], [0, 2], [1, 2]]
    """
    index = np.arange(Binary(shape).site_count).reshape(shape)  # type: ignore[arg-type]
    pairs = np.concatenate(
        [
            np.stack([index, np.roll(index, -1, axis)], axis=-1)
            .take(range(length - (not periodic or length == 1)), axis)
            .reshape(-1, 2)
            for axis, length in enumerate(index.shape)
        ]
    )
    return np.unique(np.sort(pairs, axis=1), axis=0)


def build_ngram_features(support: Sites, order: int, has_initial_context: bool) -> Features:
    """Return the counts of n-grams of `order + 1` symbols, after any indicators of the initial context."""
    if len(_as_sites(support).shape) > 1 or support.site_count <= order:
        raise ValueError(
            f"n-grams of length {order + 1} need vectors at least that long, but support is {support}."
        )
    _check_term_count(len(support.values) ** (order + 1))
    format_ngrams = lambda length: map(" ".join, itertools.product(map(str, support.values), repeat=length))
    names = [f"start({ngram})" for ngram in format_ngrams(order) if has_initial_context]
    names += [f"count({ngram})" for ngram in format_ngrams(order + 1)]
    structure = NGramCounts(support, order, has_initial_context)
    return Features(structure, names, shape=support.shape, form=structure)


def build_potts_features(support: Sites, edges: np.ndarray) -> Features:
    """Return the statistics of a Potts model: x[i] == symbol for each site, x[i] == x[j] for each edge."""
    site_count, symbol_count = support.site_count, len(support.values)
    _check_term_count(symbol_count * (site_count + len(edges)))
    fields = list(itertools.product(range(site_count), range(1, symbol_count)))
    names = [f"x[{i}] == {symbol}" for i, symbol in fields]
    names += [f"x[{i}] == x[{j}]" for i, j in edges.tolist()]
    function = Partial(_evaluate_potts_statistics, symbol_count, edges)
    if symbol_count == 2:
        return Features(function, names, shape=support.shape, form=_build_binary_potts_terms(support, edges))
    singles = np.array([(symbol_count * i + symbol, symbol_count * site_count) for i, symbol in fields])
    pairs = (symbol_count * edges[:, None] + np.arange(symbol_count)[:, None]).reshape(-1, 2)
    output_indices = 1 + np.repeat(np.arange(len(names)), [1] * len(fields) + [symbol_count] * len(edges))
    term_count = len(output_indices)
    monomials = np.vstack([singles, pairs])
    structure = MonomialStatistics(
        support, monomials, output_indices, np.arange(term_count), np.ones(term_count, int)
    )
    return Features(function, names, shape=support.shape, form=structure)


def build_table_features(support: Sites, edges: np.ndarray) -> Features:
    """Return the indicators of each symbol but the first at each site, and their products on each edge.

    These span every function of the two sites of an edge. `support` must have more than two symbols.
    """
    site_count, symbol_count = support.site_count, len(support.values)
    _check_term_count((symbol_count - 1) * (site_count + (symbol_count - 1) * len(edges)))
    constant, symbols = symbol_count * site_count, range(1, symbol_count)
    singles = [(symbol_count * site + symbol, constant) for site in range(site_count) for symbol in symbols]
    pairs = symbol_count * edges[:, None] + np.array(list(itertools.product(symbols, repeat=2)))
    monomials = np.vstack([singles, pairs.reshape(-1, 2)])
    labels = [f"x[{site}] == {symbol}" for site in range(site_count) for symbol in range(symbol_count)]
    names = [" and ".join(labels[index] for index in row if index < constant) for row in monomials.tolist()]
    indices = np.arange(len(names))
    structure = MonomialStatistics(support, monomials, 1 + indices, indices, np.ones_like(indices))
    function = Partial(_evaluate_table_statistics, symbol_count, monomials)
    return Features(function, names, shape=support.shape, form=structure)


def as_edges(graph: DataLike | None, site_count: int) -> np.ndarray:
    """Return the edges of `graph` as rows (i, j) with i < j, in the order given. None means every pair."""
    if graph is None:
        _check_term_count(math.comb(site_count + 1, 2))
        return np.column_stack(np.triu_indices(site_count, 1))
    matrix = np.asarray(read_numbers(graph, "graph"))
    if matrix.shape == (site_count, site_count):
        is_binary = np.isin(matrix, (0, 1)).all()
        if not is_binary or not np.array_equal(matrix, matrix.T) or matrix.diagonal().any():
            raise ValueError(
                f"graph has shape {matrix.shape}, so it is read as an adjacency matrix, which must be "
                "symmetric, of 0 and 1, with 0 on its diagonal."
            )
        return np.argwhere(np.triu(matrix))
    if not matrix.size:
        return np.zeros((0, 2), int)
    if matrix.shape[1:] != (2,):
        raise ValueError(
            f"graph must list pairs of sites, or be a {site_count} x {site_count} adjacency matrix, "
            f"but its shape is {matrix.shape}."
        )
    return _require_distinct(_as_groups(matrix, site_count), "graph")


def _as_sites(support: object) -> Sites:
    if not isinstance(support, Sites):
        raise TypeError(f"support must be ef.Spins, ef.Binary or ef.Strings, but is {support!r}.")
    return support


def _as_groups(groups: np.ndarray | list[Sequence[int]], site_count: int) -> np.ndarray:
    """Validate groups of equal size, and return each as a sorted row of site indices."""
    matrix = np.asarray(read_numbers(groups, "A group"))
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(
            f"A group must be a list of sites, such as (0,) or (0, 1), but one is {groups[0]!r}."
        )
    matrix = np.sort(matrix, axis=1)
    has_repeats = (matrix[:, 1:] == matrix[:, :-1]).any(axis=1)
    is_invalid = has_repeats | ~np.isin(matrix, np.arange(site_count)).all(axis=1)
    if is_invalid.any():
        raise ValueError(
            f"A group must hold different sites from 0 to {site_count - 1}, "
            f"but one is {matrix[is_invalid][0].tolist()}."
        )
    return matrix.astype(int)


def _require_distinct(groups: np.ndarray, name: str) -> np.ndarray:
    _, first, counts = np.unique(groups, axis=0, return_index=True, return_counts=True)
    if (counts > 1).any():
        raise ValueError(
            f"Entry {first[counts > 1].min()} of {name} occurs again later. Give each entry once."
        )
    return groups


def _check_term_count(count: int) -> None:
    if count > _MAX_TERM_COUNT:
        raise ValueError(f"The statistics would have {count:,} terms, but the limit is {_MAX_TERM_COUNT:,}.")


def _build_products(support: Sites, groups: np.ndarray) -> Features:
    """Return the product over each row of `groups`, in which the number of sites stands for a factor of 1."""
    names = [" ".join(f"x[{i}]" for i in group if i < support.site_count) for group in groups.tolist()]
    return Features(
        Partial(_evaluate_products, groups),
        names,
        shape=support.shape,
        form=MonomialStatistics(support, groups),
    )


def _build_binary_potts_terms(support: Sites, edges: np.ndarray) -> MonomialStatistics:
    """Return the Potts statistics of bits, for which x[i] == x[j] is 1 - x[i] - x[j] + 2 x[i] x[j]."""
    constant, sites = support.site_count, np.arange(support.site_count)
    monomials = np.vstack(
        [np.column_stack([np.arange(constant + 1), np.full(constant + 1, constant)]), edges]
    )
    edge_indices = 1 + constant + np.arange(len(edges))
    edge_terms = np.column_stack([np.full(len(edges), constant), edges, edge_indices])
    return MonomialStatistics(
        support,
        monomials,
        np.append(1 + sites, np.repeat(edge_indices, 4)),
        np.append(sites, edge_terms),
        np.append(np.ones_like(sites), np.tile([1, -1, -1, 2], len(edges))),
    )


def _evaluate_table_statistics(symbol_count: int, monomials: Array, x: Array) -> Array:
    return _evaluate_products(monomials, (x.reshape(-1, 1) == jnp.arange(symbol_count)).astype(x.dtype))


def _evaluate_products(groups: Array, x: Array) -> Array:
    return math.prod(jnp.append(x, 1)[index] for index in groups.T)  # type: ignore[return-value]


def _evaluate_potts_statistics(symbol_count: int, edges: Array, x: Array) -> Array:
    x = x.reshape(-1)
    return jnp.append(x[:, None] == jnp.arange(1, symbol_count), x[edges[:, 0]] == x[edges[:, 1]])
