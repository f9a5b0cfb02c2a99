"""The subset of the target moments that no distribution can meet together."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

# Each candidate subset costs one pass over the support, so no larger subset is searched for.
_MAX_SUBSET_SIZE = 24
# If there is no such subset, all entries above this fraction of the largest are reported.
_MIN_RELATIVE_SIZE = 1e-3


def find_infeasible_constraints(is_separating: Callable[[Array], Array], direction: Array) -> Array:
    """Return a mask of a few entries of `direction` that alone prove the targets infeasible.

    The largest entries are added until they are such a certificate. Each is then removed if the rest suffice.

    Args:
        is_separating: returns True if a direction separates the targets from the convex hull of phi.
        direction: a separating direction, in standardized statistics.
    """
    sizes = jnp.abs(direction)
    ranks, max_count = jnp.argsort(jnp.argsort(-sizes)), min(len(direction), _MAX_SUBSET_SIZE)
    is_certificate = lambda mask: jnp.any(mask) & is_separating(jnp.where(mask, direction, 0))
    count = lax.while_loop(
        lambda count: (count <= max_count) & ~is_certificate(ranks < count), lambda count: count + 1, 1
    )

    def remove_if_redundant(index: Array, mask: Array) -> Array:
        reduced_mask = mask & (ranks != count - 2 - index)
        return jnp.where(is_certificate(reduced_mask), reduced_mask, mask)

    mask = lax.fori_loop(0, jnp.where(count <= max_count, count - 1, 0), remove_if_redundant, ranks < count)
    return jnp.where(count <= max_count, mask, sizes > _MIN_RELATIVE_SIZE * jnp.max(sizes))
