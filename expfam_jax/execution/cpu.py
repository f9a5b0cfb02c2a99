"""Many small compiled calls, spread over a CPU's cores."""

import collections
import concurrent.futures
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from expfam_jax.core.settings import with_current_settings
from expfam_jax.execution.program_cache import cached_jit, is_inside_program

# The calls are small and already spread over threads, so these passes would only slow the first.
_OPTIONS = {
    "xla_llvm_disable_expensive_passes": True,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,
}
# XLA's older code generator, which JAX 0.11 removed, compiles in half the time. Its code is as fast for
# a phase, but up to three times slower for an adaptive integral.
_PHASE_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


def jit_single_threaded(
    function: Callable[..., Any], static_argnums: int | tuple[int, ...] = (), **compiler_options: Any
) -> Callable[..., Any]:
    """Compile `function` for calls on one core. It cannot be used under another transformation."""
    options = _OPTIONS | compiler_options
    unoptimized, optimized = (
        cached_jit(
            function, static_argnums, compiler_options=options | {"xla_backend_optimization_level": level}
        )
        for level in (0, 1)
    )
    return lambda *args: (unoptimized if jax.config.read("jax_disable_most_optimizations") else optimized)(
        *args
    )


def jit_phase(function: Callable[..., Any], static_argnums: int | tuple[int, ...] = ()) -> Callable[..., Any]:
    """Make `function` part of the program that calls it, or a small program of its own if there is none.

    A phase is then compiled only for what its own arguments depend on.
    """
    compiled = jit_single_threaded(function, static_argnums, **_PHASE_OPTIONS)
    return functools.wraps(function)(lambda *args: (function if is_inside_program() else compiled)(*args))


def run_phase_loop(should_continue: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    """`lax.while_loop` for a `step` that only joins phases. Python runs it outside a program."""
    if is_inside_program():
        return jax.lax.while_loop(should_continue, step, state)
    while should_continue(state):
        state = step(state)
    return state


def get_core_count() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(function: Callable[[Any], Any], items: Iterable[Any], ahead: int = 0) -> Iterator[Any]:
    """Act as `map`, and read at most `ahead` items beyond the last result: by default, four for each core."""
    call, ahead = with_current_settings(function), ahead or 4 * get_core_count()
    running: collections.deque[Any] = collections.deque()
    for item in items:
        running.append(_get_pool().submit(call, item))
        if len(running) >= ahead:
            yield running.popleft().result()
    yield from (future.result() for future in running)


@functools.cache
def _get_pool() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(get_core_count(), "expfam_jax")
