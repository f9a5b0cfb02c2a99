"""The table of interval rules, and the nodes to which they apply."""

import functools
from typing import Any

import jax.numpy as jnp

from expfam_jax.tracing.graph import Node
from expfam_jax.tracing.intervals import elementwise, indexing, structural

RULES = elementwise.RULES | structural.RULES | indexing.RULES


def has_rule(node: Node) -> bool:
    """Return True if `RULES` encloses `node`."""
    if node.name not in RULES or not all(map(is_real, [node.dtype, *node.get_operand_dtypes()])):
        return False
    if node.name in ("reduce_and", "reduce_or"):
        return node.dtype == bool
    if node.name == "scatter":  # `.at[].apply` is a scatter with a function
        return node.params["update_jaxpr"] is None
    return node.name != "sort" or len(node.operands) == 1


@functools.cache
def is_real(dtype: Any) -> bool:
    """Return True if `dtype` is a floating, integer or boolean type."""
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, bool))
