"""The base of every object that crosses `jit`, and a pytree for the user's functions."""

import dataclasses
import functools
import itertools
import operator
import pkgutil
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Literal, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

Tree = TypeVar("Tree")


def static(**options: Any) -> Any:
    """Declare a field that is part of the tree's structure, such as a size or a kind."""
    return dataclasses.field(metadata={"static": True}, **options)


def field(*, core_ndim: int | Callable[[Any], int | tuple[int, ...]], **options: Any) -> Any:
    """Declare a field whose arrays may have batch axes before their last `core_ndim` axes.

    `core_ndim` may be a function of the instance, which returns one number or one for each leaf.
    """
    return dataclasses.field(metadata={"core_ndim": core_ndim}, **options)


def transient(*, default: Any = None, init: Literal[False] = False) -> Any:
    """Declare a field that is neither a leaf nor part of the structure, such as labels that only print.

    It is pickled, but it returns to `default` in a JAX transformation, and in a `_replace` that omits it.
    """
    return dataclasses.field(metadata={"transient": True}, default=default, init=init, repr=False)


@dataclass_transform(frozen_default=True, field_specifiers=(static, field, transient, dataclasses.field))
class Pytree:
    """Makes each subclass a frozen dataclass and a pytree.

    JAX rebuilds an instance without calling its constructor, so a constructor validates once.
    """

    _tree_field_names: ClassVar[frozenset[str]]
    """The fields that are not transient."""
    _declared_core_ndims: ClassVar[dict[str, Any]]
    """The `core_ndim` of each field that holds leaves, or None if it declares none."""

    def __init_subclass__(cls) -> None:
        inherits_repr = cls.__repr__ is not object.__repr__ and cls.__bases__ != (Pytree,)
        dataclass: Any = dataclasses.dataclass(frozen=True, eq=False, repr=not inherits_repr)(cls)
        fields = [entry for entry in dataclasses.fields(dataclass) if not entry.metadata.get("transient")]
        static_fields = [entry.name for entry in fields if entry.metadata.get("static")]
        leaf_fields = [entry.name for entry in fields if not entry.metadata.get("static")]
        get_children, get_structure = _build_getter(leaf_fields), _build_getter(static_fields)
        names = static_fields + leaf_fields
        cls._tree_field_names = frozenset(names)
        cls._declared_core_ndims = {
            entry.name: entry.metadata.get("core_ndim") for entry in fields if entry.name in leaf_fields
        }

        def flatten(tree: Pytree) -> tuple[tuple[Any, ...], Hashable]:
            return get_children(tree), get_structure(tree)

        def flatten_with_keys(tree: Pytree) -> tuple[list[Any], Hashable]:
            children, structure = flatten(tree)
            return list(zip(map(jax.tree_util.GetAttrKey, leaf_fields), children, strict=True)), structure

        def unflatten(structure: Any, children: Any) -> Any:
            tree = object.__new__(cls)
            tree.__dict__.update(zip(names, (*structure, *children), strict=True))
            return tree

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    @property
    def _core_ndims(self) -> tuple[int, ...]:
        """For each leaf, its number of axes in one batch element. See `get_core_ndims`."""
        ndims: tuple[int, ...] = ()
        for name, declared in self._declared_core_ndims.items():
            value = getattr(self, name)
            if value is not None:
                own = declared(self) if callable(declared) else declared
                own = get_core_ndims(value) if own is None else own
                ndims += own if isinstance(own, tuple) else (own,) * len(jax.tree.leaves(value))
        return ndims

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        """Return the attributes, and whether loading them in float32 mode would round them."""
        # JAX rounds its own arrays as it loads them, and a result converts its NumPy arrays at each read.
        kinds = (jax.Array, np.ndarray) if getattr(self, "_is_precision_dependent", False) else jax.Array
        leaves = jax.tree.leaves(vars(self), is_leaf=lambda value: isinstance(value, Pytree))
        holds_float64 = any(isinstance(leaf, kinds) and leaf.dtype == np.float64 for leaf in leaves)
        return vars(self), holds_float64 and jax.enable_x64.value

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        attributes, needs_x64 = state
        if needs_x64 and not jax.enable_x64.value:
            raise ValueError(
                f"This {type(self).__name__} was pickled in float64, but JAX is in float32 mode and would "
                "round it. Call ef.enable_x64() before loading it."
            )
        self._set(**attributes)

    def _set(self, **fields: Any) -> None:
        """Set fields from a hand-written constructor."""
        self.__dict__.update(fields)

    def _replace(self, **fields: Any) -> Self:
        """Return a copy with some fields changed, without validation, caches or other transient fields."""
        copy = object.__new__(type(self))
        declared = self.__dataclass_fields__  # type: ignore[attr-defined]
        if not fields.keys() <= declared.keys():
            raise TypeError(f"{type(self).__name__} has no fields {sorted(fields.keys() - declared)}.")
        copy.__dict__.update(self.__dict__, **fields)
        for name in self.__dict__.keys() - self._tree_field_names - fields.keys():
            del copy.__dict__[name]
        return copy

    def _copy_transient_fields(self, source: Self) -> Self:
        """Return a copy that has the transient fields of `source`."""
        names = self.__dataclass_fields__.keys() - self._tree_field_names  # type: ignore[attr-defined]
        return self._replace(**{name: getattr(source, name) for name in names})


def _build_getter(names: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    """Return a function from an object to its attributes `names`. A small fit flattens dozens of trees."""
    if len(names) > 1:
        return operator.attrgetter(*names)
    return (lambda tree: (getattr(tree, names[0]),)) if names else lambda _: ()


class Batched(Pytree):
    """Declares the core dimensions of an argument that is not a field of a `Pytree`."""

    value: Any = field(core_ndim=lambda self: self.core_ndim)
    core_ndim: int | tuple[int, ...] = static()
    """One number for all leaves of `value`, or one for each."""


def get_core_ndims(tree: Any) -> tuple[int, ...]:
    """Return for each leaf its number of axes in one batch element. Any axes before those are batch axes.

    A node declares them by `field` or by a `_core_ndims` property. An undeclared array has no batch axes.
    """
    is_declared = lambda node: hasattr(type(node), "_core_ndims")
    nodes = jax.tree.leaves(tree, is_leaf=is_declared)
    return tuple(
        ndim for node in nodes for ndim in (node._core_ndims if is_declared(node) else [np.ndim(node)])
    )


def get_ndims(tree: Any) -> tuple[int, ...]:
    """Return the number of axes of each leaf."""
    return tuple(np.ndim(leaf) for leaf in jax.tree.leaves(tree))


def infer_core_ndims(tree: Any, scalar: Any) -> tuple[int, ...]:
    """Return the core ndims of a tree in which the batch axes of every leaf are the axes of `scalar`."""
    return tuple(ndim - np.ndim(scalar) for ndim in get_ndims(tree))


def unwrap_batched(tree: Any) -> Any:
    """Replace each `Batched`, alone or in plain tuples and lists, by its value."""
    if type(tree) in (tuple, list):
        return type(tree)(map(unwrap_batched, tree))
    return tree.value if isinstance(tree, Batched) else tree


class Function(Pytree):
    """A callable as a pytree: the arrays that it holds are leaves, and all else is structure."""

    arrays: tuple[Any, ...]
    constants: tuple[Any, ...] = static()
    structure: Any = static()

    def __init__(self, function: Callable[..., Any]) -> None:
        leaves, structure = jax.tree.flatten(function)
        array_mask = [isinstance(leaf, jax.Array | np.ndarray | np.floating | float) for leaf in leaves]
        self._set(
            arrays=tuple(leaf for leaf, is_array in zip(leaves, array_mask, strict=True) if is_array),
            constants=tuple(
                None if is_array else _as_constant(leaf)
                for leaf, is_array in zip(leaves, array_mask, strict=True)
            ),
            structure=structure,
        )

    def __call__(self, *args: Any) -> Any:
        arrays = iter(self.arrays)
        leaves = [next(arrays) if constant is None else constant for constant in self.constants]
        with jax.default_matmul_precision("highest"):
            return jax.tree.unflatten(self.structure, leaves)(*args)


@dataclasses.dataclass(frozen=True)
class _Importable:
    """A jitted or otherwise decorated function at the top of a module, which pickles only by name."""

    function: Any
    path: str

    def __call__(self, *args: Any, **options: Any) -> Any:
        return _unwrap_jit(self.function)(*args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_constant, (self.path,)


def _import_constant(path: str) -> Any:
    return _as_constant(pkgutil.resolve_name(path))


def _unwrap_jit(function: Any) -> Any:
    """The cache of a jitted function would keep the old values of the variables that it reads."""
    is_jitted = isinstance(function, jax.stages.Wrapped)
    return function.__wrapped__ if is_jitted else function


def _as_constant(leaf: Any) -> Any:
    if callable(leaf) and not isinstance(leaf, type | types.FunctionType):
        name = getattr(leaf, "__name__", "")
        for module_name in getattr(leaf, "__module__", ""), "jax.numpy":
            if getattr(sys.modules.get(module_name), name, None) is leaf:
                return _Importable(leaf, f"{module_name}:{name}")
        leaf = _unwrap_jit(leaf)
    try:
        hash(leaf)
    except TypeError:  # as for a frozen dataclass that holds an array, which is then compared by identity
        return functools.partial(leaf)
    return leaf


def is_traced(tree: Any) -> bool:
    """Return True if any leaf belongs to a JAX transformation in progress."""
    return _has_leaf_of_type(tree, jax.core.Tracer)


def _has_leaf_of_type(tree: Any, cls: type) -> bool:
    return any(map(isinstance, jax.tree_util.tree_leaves(tree), itertools.repeat(cls)))


def have_same_structure(first: Any, second: Any) -> bool:
    """Return True if two trees differ in their leaves at most."""
    return len({jax.tree.structure(first), jax.tree.structure(second)}) == 1


def are_trees_equal(first: Any, second: Any, if_traced: bool = False) -> bool:
    """Return True if two trees are equal. Two distinct traced leaves count as equal if `if_traced`."""
    first_leaves, second_leaves = jax.tree.leaves(first), jax.tree.leaves(second)
    return have_same_structure(first, second) and all(
        a is b or (if_traced if is_traced((a, b)) else np.array_equal(a, b))
        for a, b in zip(first_leaves, second_leaves, strict=True)
    )


def select_tree(condition: Any, if_true: Tree, if_false: Tree) -> Tree:
    """Apply `jnp.where` to each pair of leaves."""
    return jax.tree.map(lambda a, b: jax.numpy.where(condition, a, b), if_true, if_false)


def get_namespace(*trees: Any) -> types.ModuleType:
    """Return `jax.numpy` if any leaf is a JAX array, and otherwise `numpy`."""
    return jnp if _has_leaf_of_type(trees, jax.Array) else np
