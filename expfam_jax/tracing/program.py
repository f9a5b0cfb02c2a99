"""The traced program of a user's function, shared by all functions that compute the same thing."""

import contextlib
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax
from jax import Array

from expfam_jax.core.pytree import is_traced
from expfam_jax.tracing.trace import Source, Trace, have_equal_constants, trace_source


class Program:
    """The jaxpr of a function. Equal programs are one object, by which compiled code is keyed."""

    def __init__(self, traces: dict[bool, Trace], name: str) -> None:
        self._traces = traces  # by the value of `jax.enable_x64`
        self._x64 = next(iter(traces))
        self._name = name
        self._sources: dict[str, Source] = {}  # by qualified name

    def evaluate(self, constants: Sequence[Any], arguments: Sequence[Any]) -> Array:
        """Run the program in the working precision, on its float `constants` and its `arguments`."""
        x64 = jax.enable_x64.value
        if jax.typeof(arguments[0]).manual_axis_type.varying:
            # Under `jax.shard_map`, the jaxpr must cast each operand that does not vary across devices.
            return self._trace_again("used in shard_map", arguments).evaluate(constants, arguments)
        if x64 not in self._traces:
            self._traces[x64] = self._trace_again(f"used in {'float64' if x64 else 'float32'}")
        return self._traces[x64].evaluate(constants, arguments)

    def __repr__(self) -> str:
        return f"Program({self._name})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A jaxpr cannot be pickled, so the function is, with the digest that it must reproduce."""
        source = self._find_source("pickled")[0]
        return _restore_program, (source, self._name, self._x64, self._digest)

    @property
    def _digest(self) -> str:
        return self._traces[self._x64].fingerprint.digest

    def _trace_again(self, action: str, arguments: Sequence[Any] | None = None) -> Trace:
        source, constants = self._find_source(action)
        trace, new_constants = trace_source(source, jax.enable_x64.value, arguments)
        if not have_equal_constants(constants, new_constants):
            raise ValueError(
                f"{self._name} cannot be {action}: its constant arrays differ there. Define it there instead."
            )
        return trace

    def _find_source(self, action: str) -> tuple[Source, list[Any]]:
        """Return a function that still traces to this program, if possible one that `pickle` can import."""
        for source in sorted(self._sources.values(), key=lambda source: "<" in source.name):
            trace, constants = trace_source(source, self._x64)
            if trace.fingerprint.digest == self._digest:
                return source, constants
        raise ValueError(
            f"{self._name} cannot be {action}: a variable that the function reads has changed since it was "
            "captured, or was a tracer. Pass the value as an argument, with jax.tree_util.Partial."
        )


_PROGRAMS: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()


def capture_program(source: Source, name: str) -> tuple[Program, list[Any], tuple[int, ...]]:
    """Trace `source`, which the user passed as the parameter `name`.

    Returns:
        Its program, a copy of its float constants, and the shape of its output.
    """
    x64 = jax.enable_x64.value
    trace, constants = trace_source(source, x64)
    traces = {x64: trace}
    if not x64 and not is_traced(constants):
        # The scikit-learn estimators run it in float64, which needs its literals and constants unrounded.
        with contextlib.suppress(Exception):
            exact_trace, exact_constants = trace_source(source, True, may_clear_caches=False)
            if have_equal_constants(constants, exact_constants):
                traces[True], constants = exact_trace, exact_constants
    key = name, tuple((mode, trace.fingerprint) for mode, trace in traces.items())
    program = _PROGRAMS.setdefault(key, Program(traces, name))
    if not is_traced(constants):
        program._sources[source.name] = source
    return program, constants, trace.output_shape


def _restore_program(source: Source, name: str, x64: bool, digest: str) -> Program:
    with jax.enable_x64(x64):
        program = capture_program(source, name)[0]
    if program._digest != digest:
        raise ValueError(
            f"The pickled {name} cannot be loaded: {source.name} computes something else here than where it "
            "was pickled. Give the variables that it reads the same values, and use the same version of JAX."
        )
    return program
