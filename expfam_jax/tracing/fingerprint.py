"""A key that is equal for two jaxprs only if they compute the same function."""

import enum
import hashlib
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

# The other parameters of these primitives are Python callables that each trace creates anew. A derivative
# rule is identified by tracing it, and a batching rule must agree with the function that it belongs to.
_IDENTIFYING_PARAMS = {
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
    "custom_vmap_call": ("call",),
}
_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, np.dtype, enum.Enum)


class Fingerprint(NamedTuple):
    """The identity of a jaxpr, apart from the values of its inputs."""

    digest: str
    """The hash of the operations, types and literals. It is the same in every process."""
    objects: tuple[Hashable, ...]
    """The parameters that have no portable form, such as callbacks and shardings, compared by equality."""
    primitive_names: frozenset[str]
    """Every primitive that occurs, nested jaxprs included."""


# JAX reuses the jaxpr of a jitted function, which may have thousands of equations.
_FINGERPRINTS: weakref.WeakKeyDictionary[Jaxpr | ClosedJaxpr, Fingerprint] = weakref.WeakKeyDictionary()


def compute_fingerprint(value: object) -> Fingerprint:
    """Fingerprint a jaxpr, an array, a plain value, or any nesting of those in tuples and lists."""
    serializer = _Serializer()
    return serializer.build_fingerprint(serializer.serialize(value))


class _Serializer:
    """Writes values as text, and collects what cannot be written."""

    def __init__(self) -> None:
        self.objects: list[Hashable] = []
        self.primitive_names: set[str] = set()

    def build_fingerprint(self, text: str) -> Fingerprint:
        digest = hashlib.sha256(text.encode()).hexdigest()
        return Fingerprint(digest, tuple(self.objects), frozenset(self.primitive_names))

    def serialize(self, value: Any) -> str:
        if isinstance(value, _PLAIN_TYPES):
            return repr(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.serialize, value))})"
        if isinstance(value, Jaxpr | ClosedJaxpr):
            if value not in _FINGERPRINTS:
                nested = _Serializer()
                _FINGERPRINTS[value] = nested.build_fingerprint(nested.serialize_jaxpr(value))
            digest, objects, primitive_names = _FINGERPRINTS[value]
            self.objects += objects
            self.primitive_names |= primitive_names
            return digest
        if _is_concrete_array(value):
            return f"{value.dtype.str}{value.shape}{hashlib.sha256(np.asarray(value).tobytes()).hexdigest()}"
        self.objects.append(_get_key(value))
        return type(value).__name__

    def serialize_jaxpr(self, traced: Any) -> str:
        jaxpr = getattr(traced, "jaxpr", traced)
        indices: dict[Any, int] = {}

        def serialize_operand(operand: Any) -> str:
            if isinstance(operand, Literal):
                return self.serialize(np.asarray(operand.val, operand.aval.dtype))  # type: ignore[attr-defined]
            return str(indices[operand])

        def define_variables(variables: list[Any]) -> str:
            indices.update({variable: len(indices) + i for i, variable in enumerate(variables)})
            return str([str(variable.aval) for variable in variables])

        lines = [
            self.serialize(getattr(traced, "consts", ())),
            define_variables(jaxpr.constvars + jaxpr.invars),
        ]
        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            self.primitive_names.add(name)
            lines.append(name)
            lines += [f"{key}={self.serialize(params[key])}" for key in _IDENTIFYING_PARAMS.get(name, params)]
            lines += [*map(serialize_operand, equation.invars), define_variables(equation.outvars)]
        return "\n".join([*lines, *map(serialize_operand, jaxpr.outvars)])


def _is_concrete_array(value: Any) -> bool:
    if isinstance(value, jax.core.Tracer) or not isinstance(value, np.ndarray | np.generic | jax.Array):
        return False
    return not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)


def _get_key(value: Any) -> Hashable:
    """Return `value` if it is hashable, or else a key that equals no other, so that nothing is shared."""
    try:
        hash(value)
    except TypeError:
        return object()
    return value
