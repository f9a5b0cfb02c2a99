"""Ownership of the caller's NumPy buffers: no result may depend on them after an entry point returns.

JAX dispatches asynchronously and may alias a NumPy argument. So `data.arrays` copies a small array, and a
large one is borrowed: the entry point either copies it, or waits for its result before it returns.
"""

import concurrent.futures
from typing import TypeVar

import jax
import numpy as np
from numpy.typing import DTypeLike

from expfam_jax.execution.memory import allocate_aligned, get_file_mapping

Tree = TypeVar("Tree")

# Copying this many elements takes some microseconds, which is less than a wait for the result costs.
_MAX_COPIED_SIZE = 2**16
_MIN_THREADED_SIZE, _THREAD_COUNT = 2**20, 4


def is_borrowed(array: object) -> bool:
    """Return whether `array` is a large or memory-mapped NumPy array, which `data.arrays` does not copy."""
    return isinstance(array, np.ndarray) and (
        array.size > _MAX_COPIED_SIZE or get_file_mapping(array) is not None
    )


def copy_array(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return a copy in `dtype`, at an aligned address from which JAX on a CPU need not copy it again."""
    copy = allocate_aligned(array.shape, dtype)
    if array.size < _MIN_THREADED_SIZE:
        copy[...] = array
    else:
        with concurrent.futures.ThreadPoolExecutor(_THREAD_COUNT) as pool:
            list(pool.map(np.copyto, *(np.array_split(operand, _THREAD_COUNT) for operand in (copy, array))))
    return copy


def copy_if_borrowed(array: Tree) -> Tree:
    """Return a copy of a borrowed array, and any other value unchanged. Broadcast axes take no memory."""
    if not (isinstance(array, np.ndarray) and is_borrowed(array)):
        return array
    compact = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    return np.broadcast_to(copy_array(compact, array.dtype), array.shape)  # type: ignore[return-value]


def wait_if_borrowed(result: Tree, inputs: object) -> Tree:
    """Return `result`, after waiting until it is computed if any leaf of `inputs` is borrowed."""
    return jax.block_until_ready(result) if any(map(is_borrowed, jax.tree.leaves(inputs))) else result
