"""A snapshot of a user's function of one array, checked once and made to return an array of floats."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Function, Pytree, static
from expfam_jax.tracing.program import Program, capture_program
from expfam_jax.tracing.trace import Source, copy_if_mutable


class _Snapshot(Pytree):
    arrays: list[Any]
    """The leaves of the function, if it is a pytree."""
    constants: list[Any]
    """The float arrays that it closed over."""
    program: Program = static()
    output_shape: tuple[int, ...] = static()

    def __call__(self, x: Array) -> Array:
        return self.program.evaluate(self.constants, [x, *self.arrays]).reshape(self.output_shape)


@dataclasses.dataclass(frozen=True)
class _FlatFunction:
    """A function that takes its own leaves as arguments, and so holds no array or tracer."""

    function: Function
    takes_integers: bool
    names: list[str] | None = dataclasses.field(compare=False)
    """A list that a call fills with the names of the entries of a dict; or None if a dict is an error."""

    def __call__(self, x: Array, *arrays: Array) -> Array:
        function = self.function._replace(arrays=arrays)
        output = function(x.astype(int) if self.takes_integers else x)
        if self.names is None or not isinstance(output, Mapping):
            return _convert_output(output)
        entries = list(_list_entries(output))
        self.names[:] = [
            f"{name}{list(index) or ''}" for name, array in entries for index in np.ndindex(array.shape)
        ]
        return _convert_output([array.reshape(-1) for _, array in entries]).reshape(-1)


def capture_function(
    function: Callable[..., Any],
    name: str,
    shape: tuple[int, ...],
    *,
    discrete: bool = False,
    scalar: bool = False,
    output_names: list[str] | None = None,
) -> tuple[Function, tuple[int, ...]]:
    """Capture what `function` computes now. Later changes to what it reads do not affect the snapshot.

    Args:
        function: takes one float array.
        name: the parameter that it was passed as, for messages.
        shape: the shape of its argument.
        discrete: whether it gets an integer if it fails on a float, as indexing does.
        scalar: whether it must return one number.
        output_names: if given, it may return a dict, and this list is filled with a name for each number.

    Returns:
        The snapshot, which returns a vector or a scalar, and the shape that `function` returned.
    """
    if not callable(function):
        raise TypeError(f"{name} must be a function, but is of type {type(function).__name__}.")
    tree = Function(function)
    argument_types = ((shape, np.dtype(float)), *map(_get_type, tree.arrays))
    source_name = getattr(function, "__qualname__", type(function).__qualname__)
    for takes_integers in (False, True) if discrete else (False,):
        flat_function = _FlatFunction(tree._replace(arrays=()), takes_integers, output_names)
        source = Source(flat_function, argument_types, source_name)
        try:
            program, constants, output_shape = capture_program(source, name)
            break
        except Exception as error:
            failure = error
    else:
        raise TypeError(_format_trace_error(name, shape, failure)) from failure
    if scalar and np.prod(output_shape) != 1:
        raise ValueError(f"{name} must return one number, but returns shape {output_shape}.")
    arrays = list(map(copy_if_mutable, tree.arrays))
    return Function(_Snapshot(arrays, constants, program, () if scalar else (-1,))), output_shape


def _get_type(leaf: Any) -> tuple[tuple[int, ...], np.dtype]:
    return np.shape(leaf), np.dtype(float) if isinstance(leaf, float) else leaf.dtype


def _list_entries(output: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Array]]:
    """Yield the keys and arrays of a dict in its own order. The keys of nested dicts are joined by dots."""
    for key, value in output.items():
        if isinstance(value, Mapping):
            yield from _list_entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _convert_output(value)


def _convert_output(value: Any) -> Array:
    if isinstance(value, list | tuple):
        parts = [_convert_output(part) for part in value]
        same = len({part.shape for part in parts}) <= 1
        return jnp.array(parts) if same else jnp.concatenate([part.reshape(-1) for part in parts])
    if value is None or jnp.iscomplexobj(value):
        raise TypeError(
            f"it must return real numbers, but returned {'None' if value is None else 'complex ones'}"
        )
    return jnp.asarray(value, get_precision().dtype)


def _format_trace_error(name: str, shape: tuple[int, ...], error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0]
    return (
        f"JAX cannot trace {name} on one argument of shape {shape} ({type(error).__name__}: {reason}). "
        "Write it with jax.numpy in place of math, NumPy or SciPy, and with jnp.where in place of `if`."
    )
