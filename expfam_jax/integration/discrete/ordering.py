"""An order in which to eliminate the sites of a graph, found on the host.

The separator of a site is the set of its neighbors at the time that it is eliminated, which then become
neighbors of each other. The width of an order is the size of its largest separator. The minimum over all
orders is the treewidth, which is NP-hard to find, so the best of three heuristics is used.
"""

import heapq
from typing import NamedTuple

import numpy as np


class Schedule(NamedTuple):
    """The index tables of an elimination, with one row for each step.

    A step has a table over its clique, which is its site followed by its separator. It sums over the site,
    and adds the result to the table of its parent: the step of the first site in its separator.
    """

    sites: np.ndarray
    separators: np.ndarray
    """The sites of each separator, padded with the number of sites."""
    parent_strides: np.ndarray
    """For each axis of the parent's clique, the stride of that site in this step's result, or 0."""
    stack_indices: np.ndarray
    """The indices of this step's table and of its parent's, in the stack of unfinished tables."""


def find_order(edges: np.ndarray, site_count: int, max_width: int) -> tuple[np.ndarray, int]:
    """Return an order of the sites and an upper bound on its width, which may exceed `max_width`."""
    order = np.arange(site_count)
    width = _compute_frontier_size(edges, order)
    # A graph has fewer edges than its treewidth times its number of sites.
    if width <= 1 or len(edges) > max_width * site_count:
        return order, width
    neighbors = _list_neighbors(edges, site_count)
    for sweep in _order_breadth_first(neighbors, 1), _order_breadth_first(neighbors, -1):
        if (sweep_width := _compute_frontier_size(edges, sweep)) < width:
            order, width = sweep, sweep_width
    return _order_by_min_degree(neighbors, min(max_width, width - 1)) or (order, width)


def build_schedule(edges: np.ndarray, order: np.ndarray, state_count: int) -> Schedule:
    """Return the tables for an elimination that is equivalent to `order`, and needs only a short stack."""
    site_count, ranks = len(order), np.argsort(order)
    # Sites are numbered by rank here. The last index is a root with no site, which joins the components.
    later_neighbors: list[set[int]] = [set() for _ in range(site_count + 1)]
    for first, second in np.sort(ranks[edges], axis=1).tolist():
        later_neighbors[first].add(second)
    parents = []
    for rank in range(site_count):
        parents.append(parent := min(later_neighbors[rank], default=site_count))
        later_neighbors[parent] |= later_neighbors[rank] - {parent}
    width = max(map(len, later_neighbors))
    separators = np.array(
        [sorted(members) + [site_count] * (width - len(members)) for members in later_neighbors], int
    )
    cliques = np.column_stack([np.arange(site_count + 1), separators])
    is_shared = (cliques[parents, :, None] == separators[:-1, None]) & (separators[:-1, None] < site_count)
    parent_strides = is_shared @ state_count ** np.arange(width)[::-1]
    steps, depths = _traverse_postorder(parents)
    sites = np.append(order, site_count)
    tables = sites[:-1], sites[separators], parent_strides, np.column_stack([depths[:-1], depths[parents]])
    return Schedule(*(table[steps].astype(np.int32) for table in tables))


def _list_neighbors(edges: np.ndarray, site_count: int) -> list[set[int]]:
    neighbors: list[set[int]] = [set() for _ in range(site_count)]
    for first, second in edges.tolist():
        neighbors[first].add(second)
        neighbors[second].add(first)
    return neighbors


def _compute_frontier_size(edges: np.ndarray, order: np.ndarray) -> int:
    """Return the maximum number of remaining sites with an eliminated neighbor, which bounds the width."""
    earlier, later = np.sort(np.argsort(order)[edges], axis=1).T
    entry_steps = np.arange(len(order))
    np.minimum.at(entry_steps, later, earlier)
    return int(np.cumsum(np.bincount(entry_steps, minlength=len(order)) - 1).max())


def _order_breadth_first(neighbors: list[set[int]], tie_sign: int) -> np.ndarray:
    """Sweep each component from a peripheral site, as Cuthill and McKee do, which suits a strip.

    `tie_sign` orders sites of equal degree, and so selects the direction along the diagonals of a strip.
    """

    def search_from(start: int, sign: int) -> list[int]:
        queue, visited = [start], {start}
        for site in queue:
            unvisited = sorted(
                neighbors[site] - visited, key=lambda other: (len(neighbors[other]), sign * other)
            )
            queue.extend(unvisited)
            visited.update(unvisited)
        return queue

    order: dict[int, None] = {}
    for site in range(len(neighbors)):
        if site not in order:
            order |= dict.fromkeys(search_from(search_from(site, 1)[-1], tie_sign))
    return np.array(list(order))


def _order_by_min_degree(neighbors: list[set[int]], max_width: int) -> tuple[np.ndarray, int] | None:
    """Always eliminate a site of minimum degree, which suits a tree. Return None beyond `max_width`."""
    remaining = {site: set(members) for site, members in enumerate(neighbors)}
    heap = sorted((len(members), site) for site, members in remaining.items())
    order, width = [], 0
    while remaining:
        degree, site = heapq.heappop(heap)
        if site not in remaining or degree != len(remaining[site]):
            continue
        if degree > max_width:
            return None
        order.append(site)
        separator, width = remaining.pop(site), max(width, degree)
        for other in separator:
            remaining[other] |= separator
            remaining[other] -= {site, other}
            heapq.heappush(heap, (len(remaining[other]), other))
    return np.array(order), width


def _traverse_postorder(parents: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes below the root in postorder, and the stack index of each. Parents follow children.

    The largest subtree goes first and passes its index on to its parent, so that the depth of the stack is
    at most logarithmic in the number of nodes.
    """
    root = len(parents)
    sizes, depths = [1] * (root + 1), np.zeros(root + 1, int)
    children: list[list[int]] = [[] for _ in sizes]
    for node, parent in enumerate(parents):
        sizes[parent] += sizes[node]
        children[parent].append(node)
    preorder, pending = [], [root]
    while pending:
        preorder.append(node := pending.pop())
        for index, child in enumerate(sorted(children[node], key=sizes.__getitem__, reverse=True)):
            depths[child] = depths[node] + (index > 0)
            pending.append(child)
    return np.array(preorder[:0:-1]), depths
