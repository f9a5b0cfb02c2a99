"""Large NumPy arrays, used without a copy. For JAX on a CPU, that needs an address that 64 divides."""

import math
import mmap
from typing import Any

import numpy as np

from expfam_jax.execution.devices import get_memory_budget

_ALIGNMENT = 64
# A smaller array is copied in less time than it takes to avoid that.
_MIN_ALIGNED_SIZE = 2**18


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an uninitialized array that JAX need not copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def get_file_mapping(array: Any) -> mmap.mmap | None:
    """Return the memory map behind `array`, or None. A copy-on-write map, which may hold changes, is None."""
    mode = None
    while isinstance(array, np.ndarray):
        array, mode = array.base, getattr(array, "mode", mode)
    return array if isinstance(array, mmap.mmap) and mode not in (None, "c") else None


def release_pages(*arrays: Any) -> None:
    """Release the pages that have been read from memory-mapped `arrays`, so that they do not accumulate."""
    for mapping in map(get_file_mapping, arrays):
        if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Copy a large array of floats once, to an address from which it need not be copied at each call."""
    if array.size < _MIN_ALIGNED_SIZE or array.dtype.kind != "f":
        return array
    copy = allocate_aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def to_jax_dtype(array: Any) -> Any:
    """Cast a foreign byte order or a long double, which JAX lacks. A large mapped file is cast by blocks."""
    if not isinstance(array, np.ndarray) or (array.dtype.isnative and array.dtype.char != "g"):
        return array
    if is_large_file(array):
        return array
    return array.astype(np.float64 if array.dtype.char == "g" else array.dtype.newbyteorder("="))


def is_large_file(array: np.ndarray) -> bool:
    return get_file_mapping(array) is not None and array.nbytes > get_memory_budget()
