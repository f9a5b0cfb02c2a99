"""Running a function of a regression's data, whether the rows are in memory, streamed or sharded.

A stage sums over the rows through `Data.reduce_blocks`, so the same code serves all three.
"""

from collections.abc import Callable
from typing import Any

from expfam_jax.core.settings import is_cpu_backend
from expfam_jax.execution.cpu import jit_phase
from expfam_jax.execution.partitioning import run_partitioned
from expfam_jax.execution.rows import Shards
from expfam_jax.execution.vectorize import get_batch_shapes
from expfam_jax.regression.data import Data


def run_on_rows(
    function: Callable[..., Any], data: Data, args: tuple[Any, ...], has_row_outputs: bool = False
) -> Any:
    """Return `function(data, *args)`. If `has_row_outputs`, its outputs have the rows on their first axis.

    `function` must be hashable, since compiled code is cached by it.
    """
    if data.padding_mask is not None and is_cpu_backend():
        return _run_small(function, args, data)
    if data.source is not None:
        return data.source.run(function, data, args, has_row_outputs)
    if (shards := Shards.infer(data, guess=True)) and not any(get_batch_shapes((data, *args))):
        return shards.run(function, data, args, has_row_outputs)
    return run_partitioned(function, data, *args)


def _call_with_data_first(function: Callable[..., Any], args: tuple[Any, ...], data: Data) -> Any:
    return function(data, *args)


# Padded data are too small to gain from threads or from the compiler's expensive passes.
_run_small = jit_phase(_call_with_data_first, static_argnums=0)
