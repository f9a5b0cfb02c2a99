"""A regression's stream, which is read once for each pass, and the sample of it that stays in memory."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from expfam_jax.core.precision import get_precision
from expfam_jax.execution.devices import get_transfer_size
from expfam_jax.execution.rows import Stream, iterate_blocks
from expfam_jax.regression.data import Data

# The number of entries in a block on a CPU, and in the largest sample of the rows that stays in memory.
_BLOCK_SIZE, _SAMPLE = 2**20, 2**22
_MIN_BLOCK_ROW_COUNT = 256
# A sample that grows too large keeps one row in this many. The number is odd, as rows may alternate.
_THINNING_FACTOR = 3


class Reader:
    """An iterable that reads the rows on each pass, and checks that they have not changed."""

    def __init__(self, read_chunks: Callable[[], Iterable[Data]]) -> None:
        self.read_chunks: Callable[[], Iterable[Data]] | None = read_chunks
        self.row_count = 0
        self._checksums: np.ndarray | None = None

    def is_picklable(self) -> bool:
        """Return whether a pickle can hold the source of the rows. It cannot hold a closure or a file."""
        try:
            with open(os.devnull, "wb") as sink:
                pickle.dump(self.read_chunks, sink)
        except (pickle.PicklingError, AttributeError, TypeError):
            return False
        return True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"read_chunks": self.read_chunks if self.is_picklable() else None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Reader":
        return self

    def __iter__(self) -> Iterator[Data]:
        if self.read_chunks is None:
            raise ValueError(
                "The rows of this regression were streamed from a source that its pickle could not hold. Its "
                "estimates and summary figures are kept. Pass X to predict, or fit again for residuals."
            )
        block_size, start, checksums = get_transfer_size(_BLOCK_SIZE), 0, np.zeros(())
        get_length = lambda chunk: max(_MIN_BLOCK_ROW_COUNT, block_size // max(1, chunk.row_size))
        for block in iterate_blocks(self.read_chunks(), get_length, self.row_count):
            yield block
            start += block.length
            checksums = checksums + [np.vdot(array, array) for array, _ in block.list_arrays()]
        if self._checksums is None:
            self.row_count, self._checksums = start, checksums
        tolerance = get_precision().eps ** 0.5
        is_same = start == self.row_count and checksums.shape == self._checksums.shape
        if not (is_same and np.allclose(checksums, self._checksums, tolerance, 0, True)):
            raise ValueError(
                f"The data have changed: they had {self.row_count:,} rows, and now have {start:,} "
                f"{'other ' * (start == self.row_count)}rows. A regression must read the same rows each time."
            )


def open_stream(read_chunks: Callable[[], Iterable[Data]]) -> Data:
    """Return data that hold evenly spaced rows in memory, and read all the rows on each pass."""
    reader, stride, start = Reader(read_chunks), 1, 0
    samples: list[Data] = []
    concatenate = lambda first, *others: first.map_rows(lambda *arrays: np.concatenate(arrays), *others)
    for block in reader:
        samples.append(_copy_rows(block, slice(-start % stride, None, stride)))
        start += block.length
        if sum(sample.length for sample in samples) * block.row_size > _SAMPLE:
            samples = [_copy_rows(concatenate(*samples), slice(None, None, _THINNING_FACTOR))]
            stride *= _THINNING_FACTOR
    source = None if stride == 1 else Stream(reader, reader.row_count)
    return concatenate(*samples).map_rows(jax.device_put)._replace(first_row=None, source=source)


def _copy_rows(data: Data, rows: slice) -> Data:
    return data.map_rows(lambda array: array[rows].copy())
