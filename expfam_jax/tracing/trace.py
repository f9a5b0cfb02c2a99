"""One trace of a user's function: a jaxpr that holds none of the user's arrays, and its fingerprint."""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr

from expfam_jax.core.pytree import is_traced
from expfam_jax.tracing.fingerprint import Fingerprint, compute_fingerprint


class Source(NamedTuple):
    """All that is needed to trace a function."""

    function: Callable[..., Array]
    """Takes arrays and returns one array."""
    argument_types: tuple[tuple[tuple[int, ...], np.dtype], ...]
    """The shape and dtype of each argument. A 64-bit type stands for the working precision."""
    name: str
    """The qualified name of the user's function."""


class Trace(NamedTuple):
    """A jaxpr in one precision. Its inputs are the constants, followed by the arguments."""

    jaxpr: Jaxpr
    embedded: dict[int, np.ndarray]
    """The integer and boolean constants, by input index. They are structure, and so in the fingerprint."""
    differentiable: tuple[bool, ...]
    """For each other constant, whether it was a tracer. The rest get no gradient, so are never trained."""
    fingerprint: Fingerprint

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the one output."""
        return _get_types(self.jaxpr.outvars)[0].shape

    def evaluate(self, constants: Sequence[Any], arguments: Sequence[Any]) -> Array:
        """Run the jaxpr, given the constants that are not embedded."""
        values = [
            constant if differentiable else jax.lax.stop_gradient(constant)
            for constant, differentiable in zip(constants, self.differentiable, strict=True)
        ]
        for index, constant in self.embedded.items():
            values.insert(index, constant)
        inputs = zip([*values, *arguments], _get_types(self.jaxpr.invars), strict=True)
        return _evaluate_jaxpr(self.jaxpr, *(jnp.asarray(value, type_.dtype) for value, type_ in inputs))


def trace_source(
    source: Source, x64: bool, arguments: Sequence[Any] | None = None, *, may_clear_caches: bool = True
) -> tuple[Trace, list[Any]]:
    """Trace `source` in one precision, on `arguments` or else on its declared types.

    Returns:
        The trace, and a copy of the constants that are not embedded in it.
    """
    with jax.enable_x64(x64):
        arguments = arguments or [
            jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True))
            for shape, dtype in source.argument_types
        ]
        jaxpr, values = _make_jaxpr(source.function, arguments)
        if _has_stale_constants(jaxpr, values):
            if may_clear_caches:
                jax.clear_caches()
                gc.collect()
                jaxpr, values = _make_jaxpr(source.function, arguments)
            if _has_stale_constants(jaxpr, values):
                raise TypeError("JAX has cached one of its NumPy constants in the other precision")
        embedded = {index: value for index, value in enumerate(values) if _is_structure(value)}
        constants = [value for index, value in enumerate(values) if index not in embedded]
        differentiable = tuple(map(is_traced, constants))
        fingerprint = compute_fingerprint(
            [jaxpr, _trace_derivative_rules(jaxpr), list(embedded.items()), differentiable]
        )
    return Trace(jaxpr, embedded, differentiable, fingerprint), constants


def copy_if_mutable(value: Any) -> Any:
    """Return a private copy of a NumPy array, and any other value as it is."""
    return np.array(value) if isinstance(value, np.ndarray) else value


def have_equal_constants(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Return True if two traces have the same constants, up to rounding to single precision."""
    with np.errstate(over="ignore"):
        return len(first) == len(second) and all(
            a is b or np.array_equal(np.asarray(a, np.complex64), np.asarray(b, np.complex64), equal_nan=True)
            for a, b in zip(first, second, strict=True)
        )


def _make_jaxpr(function: Callable[..., Array], arguments: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    # JAX caches a trace by the function object, so only a new object sees the current values of globals.
    closed = jax.make_jaxpr(lambda *values: function(*values))(*arguments)
    jaxpr = closed.jaxpr.replace(constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars])
    return jaxpr, list(map(copy_if_mutable, closed.consts))


def _evaluate_jaxpr(jaxpr: Jaxpr, *inputs: Any) -> Array:
    return jax.core.eval_jaxpr(jaxpr, (), *inputs)[0]


def _get_types(variables: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in variables]


def _is_structure(constant: Any) -> bool:
    is_exact = jnp.issubdtype(constant.dtype, jnp.integer) or jnp.issubdtype(constant.dtype, bool)
    return is_exact and not is_traced(constant)


def _has_stale_constants(jaxpr: Jaxpr, constants: Sequence[Any]) -> bool:
    """While any jaxpr holds a NumPy array, JAX reuses its conversion, even in the other precision."""
    item_sizes = {
        value.itemsize for value in constants if isinstance(value, np.ndarray) and value.dtype.kind != "c"
    }
    if not jax.enable_x64.value:
        return 8 in item_sizes
    if 4 not in item_sizes:
        return False
    try:  # the user's own 32-bit array is converted where it is used, and a stale one is not
        jax.eval_shape(functools.partial(_evaluate_jaxpr, jaxpr), *_get_types(jaxpr.invars))
    except TypeError:
        return True
    return False


def _trace_derivative_rules(jaxpr: Jaxpr) -> object:
    """Identify the custom derivative rules in `jaxpr`, which are Python functions, by what they compute."""
    primitive_names = compute_fingerprint(jaxpr).primitive_names
    if not primitive_names & {"custom_jvp_call", "custom_vjp_call"}:
        return None
    function = functools.partial(_evaluate_jaxpr, jaxpr)

    def differentiate(*inputs: Array) -> Any:
        if "custom_vjp_call" in primitive_names:
            output, pull_back = jax.vjp(function, *inputs)
            return [cotangent for cotangent in pull_back(output) if cotangent.dtype != jax.dtypes.float0]
        tangents = tuple(
            value if jnp.issubdtype(value.dtype, jnp.inexact) else np.zeros(value.shape, jax.dtypes.float0)
            for value in inputs
        )
        return jax.jvp(function, inputs, tangents)

    try:
        return jax.make_jaxpr(differentiate)(*_get_types(jaxpr.invars))
    except Exception:  # rules that cannot be traced cannot be compared, so the program is not shared
        return object()
