"""A bounded cache of compiled programs, in which each entry owns its executable.

`jax.jit` on a module-level function keeps every executable until the process exits. Linux allows a process
65,530 memory maps, each compiled kernel takes several, and LLVM crashes at that limit.
"""

import contextvars
import dataclasses
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from expfam_jax.core.settings import with_standard_promotion

MAX_EQUATION_COUNT = 150_000
"""The capacity of the cache. The memory and the memory maps of a program grow with its equations:
about 0.2 maps each, so that a full cache leaves half of Linux's limit to the user's own programs."""
# What an executable costs apart from its equations.
_MIN_EQUATION_COUNT = 50


@dataclasses.dataclass
class _Entry:
    jitted: Any
    equation_count: int
    last_use: int


_ENTRIES: dict[Hashable, _Entry] = {}
_EQUATION_COUNTS: weakref.WeakKeyDictionary[Jaxpr, int] = weakref.WeakKeyDictionary()
_CLOCK = itertools.count()
_LOCK = threading.Lock()
# A program that is traced inside another is never compiled by itself, and is counted as part of that one.
_IS_NESTED = contextvars.ContextVar("is_nested", default=False)
_is_forked_child = False


def cached_jit(
    function: Callable[..., Any] | None = None, static_argnums: int | tuple[int, ...] = (), **options: Any
) -> Any:
    """`jax.jit` for a module-level function with positional arguments, with its programs in the cache."""
    if function is None:
        return functools.partial(cached_jit, static_argnums=static_argnums, **options)
    static_indices = (static_argnums,) if isinstance(static_argnums, int) else static_argnums

    def build_jitted(static_values: tuple[Any, ...], structure: Any) -> Any:
        def call_with_leaves(*leaves: Any) -> Any:
            args = jax.tree.unflatten(structure, leaves)
            for index, value in zip(static_indices, static_values, strict=False):
                args[index] = value
            token = _IS_NESTED.set(True)
            try:
                return with_standard_promotion(function)(*args)
            finally:
                _IS_NESTED.reset(token)

        call_with_leaves.__name__ = getattr(function, "__name__", "program")
        return jax.jit(call_with_leaves, **options)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        _raise_if_forked()
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return with_standard_promotion(function)(*args)
        static_values = tuple([args[index] for index in static_indices if index < len(args)])
        dynamic_args = [None if index in static_indices else value for index, value in enumerate(args)]
        leaves, structure = jax.tree_util.tree_flatten(dynamic_args)
        if not jax.enable_x64.value:
            # JAX caches the conversion of a NumPy array by identity, and would reuse it in float64 mode.
            leaves = [leaf.view() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        shapes = [getattr(leaf, "shape", ()) for leaf in leaves]
        key = call, _IS_NESTED.get(), static_values, structure, *shapes
        entry = _ENTRIES.get(key) or _add_entry(key, build_jitted(static_values, structure), leaves)
        entry.last_use = next(_CLOCK)
        return entry.jitted(*leaves)

    return call


def is_inside_program() -> bool:
    """Return True inside a function that `cached_jit` wraps, and wherever `jit` is disabled."""
    return _IS_NESTED.get() or jax.config.jax_disable_jit  # type: ignore[attr-defined]


def _raise_if_forked() -> None:
    """Refuse to run in a process that was forked after JAX had started its threads, where it would hang."""
    if _is_forked_child:
        raise RuntimeError(
            "This process was forked from one that had used JAX, whose threads do not survive a fork. "
            'Start workers with the "spawn" method, as in multiprocessing.get_context("spawn").'
        )


def _add_entry(key: Hashable, jitted: Any, leaves: list[Any]) -> _Entry:
    """Insert an entry, and evict the least recently used ones that no longer fit."""
    equation_count = _MIN_EQUATION_COUNT
    if not _IS_NESTED.get():
        equation_count += _count_equations(jitted.trace(*leaves).jaxpr)
    with _LOCK:
        entry = _ENTRIES.setdefault(key, _Entry(jitted, equation_count, next(_CLOCK)))
        excess = sum(other.equation_count for other in _ENTRIES.values()) - MAX_EQUATION_COUNT
        if excess > 0:
            for other_key, other in sorted(_ENTRIES.items(), key=lambda item: item[1].last_use):
                if excess > 0 and other is not entry:
                    excess -= _ENTRIES.pop(other_key).equation_count
    return entry


def _count_equations(value: Any) -> int:
    """Count those of a jaxpr, or of the jaxprs in a parameter, with each call inlined."""
    if isinstance(value, tuple | list):
        return sum(map(_count_equations, value))
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return 0
    jaxpr: Any = getattr(value, "jaxpr", value)
    if jaxpr not in _EQUATION_COUNTS:
        params = [param for equation in jaxpr.eqns for param in equation.params.values()]
        _EQUATION_COUNTS[jaxpr] = len(jaxpr.eqns) + _count_equations(params)
    return _EQUATION_COUNTS[jaxpr]


def _record_fork() -> None:
    global _is_forked_child
    _is_forked_child = bool(_ENTRIES)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)
