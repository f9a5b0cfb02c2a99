"""How many elements an accelerator runs under one `vmap`: enough to be busy, and few enough to fit."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, subjaxprs

# The working set of one block, in numbers.
_BLOCK_SIZE = 2**27
# Elements wait for the slowest of their block, so work of unknown length counts as at least this large.
_MIN_WORKING_SET_SIZE = 2**17


def get_accelerator_width(count: int, working_set_size: int) -> int:
    """Return the length of the fewest equal blocks of `count` elements with this working set each."""
    block_count = math.ceil(count / max(_BLOCK_SIZE // working_set_size, 1))
    return math.ceil(count / block_count) if count else 1


def measure_working_set(function: Callable[[Any], Any], elements: Any) -> int:
    """Return the size of the largest array that `function` makes from one of `elements`."""
    element = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), elements)

    @functools.cache  # a program calls the same few parts many times
    def find_max_size(program: Jaxpr) -> int:
        sizes = [getattr(value.aval, "size", 0) for equation in program.eqns for value in equation.outvars]
        return max([_MIN_WORKING_SET_SIZE, *sizes, *map(find_max_size, subjaxprs(program))])

    return find_max_size(jax.make_jaxpr(function)(element).jaxpr)
