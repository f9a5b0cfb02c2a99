"""What every public function and method does before its own work."""

import functools
import types
from typing import Any

from expfam_jax.core.pytree import Pytree
from expfam_jax.core.settings import with_standard_promotion

_PUBLIC_SPECIAL_METHODS = {"__init__", "__call__", "__repr__", "__getitem__", "__add__", "_repr_html_"}


def wrap_interface(namespace: dict[str, Any]) -> None:
    """Apply `with_standard_promotion` to the functions and classes in the `__all__` of a module's globals."""
    for name in namespace["__all__"]:
        value = namespace[name]
        if isinstance(value, types.FunctionType):
            namespace[name] = with_standard_promotion(value)
            namespace[name].__module__ = namespace["__name__"]  # where pickle looks it up
        elif isinstance(value, type):
            for cls in _find_related_classes(value):
                _wrap_methods(cls)


def _find_related_classes(cls: type) -> set[type]:
    """Return the library's classes whose methods an instance of `cls`, or of a subclass, can have."""
    related = set(cls.__mro__).union(*map(_find_related_classes, cls.__subclasses__()))
    return {other for other in related - {Pytree} if other.__module__.startswith("expfam_jax.")}


@functools.cache
def _wrap_methods(cls: type) -> None:
    """Wrap the public methods and properties that `cls` defines, once."""
    for name, value in list(vars(cls).items()):
        if name.startswith("_") and name not in _PUBLIC_SPECIAL_METHODS:
            continue
        if isinstance(value, types.FunctionType):
            setattr(cls, name, with_standard_promotion(value))
        elif isinstance(value, property) and value.fget is not None:
            setattr(cls, name, value.getter(with_standard_promotion(value.fget)))
        elif isinstance(value, functools.cached_property):
            value.func = with_standard_promotion(value.func)
