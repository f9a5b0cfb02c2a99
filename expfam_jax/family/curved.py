"""Curved exponential families, whose natural parameters are a function of other parameters."""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.pytree import Function, Pytree, get_ndims, static
from expfam_jax.data.arrays import read_floats
from expfam_jax.data.types import NamedValues
from expfam_jax.family.distribution import Distribution
from expfam_jax.family.family import Family
from expfam_jax.supports import Support
from expfam_jax.tracing.capture import capture_function

Theta: TypeAlias = Any
"""A pytree of numbers or arrays. JAX has no narrower type for a pytree."""


class Curved(Pytree):
    """The distributions of `family` whose natural parameters are `eta_of_theta(theta)`, for any pytree theta.

    Fit it with `ef.fit(curved, x, init=theta)`. Its methods take one theta: for a batch, use `jax.vmap`.

    Args:
        family: the full exponential family.
        eta_of_theta: a function from theta to natural parameters of `family`.

    Raises:
        TypeError: if `family` is not a `Family`, or `eta_of_theta` is not callable.

    Examples:
        >>> die = ef.Family(lambda x: [x, x**2], ef.Integers(1, 6))
        >>> curved = ef.Curved(die, lambda theta: [theta["mean"], -0.5])
        >>> print(f"{ef.fit(curved, [2, 3, 4, 5], init={'mean': 1.0}).theta['mean']:.6f}")
        3.500000
    """

    family: Family
    """The full exponential family."""
    eta_of_theta: Function
    """The function from theta to the natural parameters."""

    def __init__(self, family: Family, eta_of_theta: Callable[[Theta], NamedValues]) -> None:
        if not isinstance(family, Family):
            raise TypeError(f"family must be an ef.Family, but is of type {type(family).__name__}.")
        if not callable(eta_of_theta):
            raise TypeError(f"eta_of_theta must be a function, but is of type {type(eta_of_theta).__name__}.")
        self._set(family=family, eta_of_theta=Function(eta_of_theta))

    def eta(self, theta: Theta) -> Array:
        """Map `theta` to the natural parameters.

        Args:
            theta: a pytree of numbers or arrays.

        Returns:
            An array of shape `(*batch, size)`, where `batch` is any leading axes that `eta_of_theta` returns.

        Raises:
            ValueError: if `eta_of_theta` does not return one entry for each statistic.

        Examples:
            >>> print(ef.Curved(ef.named.Normal(), lambda mean: [mean, -0.5]).eta(2.0))
            [ 2.  -0.5]
        """
        return jnp.asarray(self.family._as_eta(self.eta_of_theta(theta), "eta_of_theta(theta)"))

    def __call__(self, theta: Theta) -> Distribution:
        """Return the distribution with the parameters `theta`.

        Args:
            theta: a pytree of numbers or arrays.

        Returns:
            The `Distribution` of `family` at `eta(theta)`.

        Raises:
            ValueError: if `eta_of_theta` does not return one entry for each statistic.

        Examples:
            >>> print(ef.Curved(ef.named.Normal(), lambda mean: [mean, -0.5])(2.0).mean())
            2.0
        """
        return self.family(self.eta(theta))

    def fisher(self, theta: Theta) -> Array:
        """Compute the Fisher information J' F J of theta, where J = d eta / d theta and F is that of eta.

        Args:
            theta: a pytree of numbers or arrays, with `p` entries in all.

        Returns:
            An array of shape `(p, p)`, with the entries in the order of the leaves. If eta has leading axes,
            it is the sum over them.

        Raises:
            ValueError: if `theta` has no entries.

        Examples:
            >>> print(ef.Curved(ef.named.Normal(), lambda half: [2 * half, -0.5]).fisher(0.0))
            [[4.]]
        """
        layout = TreeLayout.from_tree(theta)
        return FlattenedCurved(self, layout).fisher(layout.flatten(theta))

    def __repr__(self) -> str:
        return f"Curved({self.family!r})"


class TreeLayout(Pytree):
    """The map between a pytree and the vector that concatenates its flattened leaves."""

    structure: Any = static()
    shapes: tuple[tuple[int, ...], ...] = static()
    names: tuple[str, ...] = static()

    @classmethod
    def from_tree(cls, theta: Theta) -> "TreeLayout":
        """Build the layout of trees with the structure and the leaf shapes of `theta`."""
        leaves, structure = jax.tree.flatten_with_path(theta)
        shapes = tuple(read_floats(leaf, "theta").shape for _, leaf in leaves)
        names = tuple(
            "theta" + jax.tree_util.keystr(path) + (str(list(index)) if index else "")
            for (path, _), shape in zip(leaves, shapes, strict=True)
            for index in itertools.product(*map(range, shape))
        )
        if not names:
            raise ValueError(f"theta must hold at least one number, but is {theta!r}.")
        return cls(structure, shapes, names)

    def flatten(self, theta: Theta) -> Array:
        """Concatenate the flattened leaves of one tree."""
        return jnp.concatenate([read_floats(leaf, "theta").reshape(-1) for leaf in jax.tree.leaves(theta)])

    def unflatten(self, vector: Array) -> Theta:
        """Invert `flatten`. Leading axes of `vector` become leading axes of each leaf."""
        stops = list(itertools.accumulate(map(math.prod, self.shapes)))
        blocks = zip(jnp.split(vector, stops[:-1], axis=-1), self.shapes, strict=True)
        return jax.tree.unflatten(
            self.structure, [block.reshape(vector.shape[:-1] + shape) for block, shape in blocks]
        )


class _EtaFunction(Pytree):
    """The function from a flattened theta to eta."""

    curved: Curved
    layout: TreeLayout

    def __call__(self, vector: Array) -> Array:
        return self.curved.eta(self.layout.unflatten(vector))


class FlattenedCurved(Pytree):
    """A curved family with theta as one vector. A fit uses it in place of a `Family`."""

    full_family: Family
    layout: TreeLayout
    function: Function
    shape: tuple[int, ...] = static()
    """The shape of eta."""
    _core_ndims: tuple[int, ...] = static(default=())

    def __init__(self, curved: Curved, layout: TreeLayout) -> None:
        function, shape = capture_function(_EtaFunction(curved, layout), "eta_of_theta", (len(layout.names),))
        self._set(full_family=curved.family, layout=layout, function=function, shape=shape)
        self._set(_core_ndims=get_ndims((curved.family, function)))

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each entry of theta."""
        return self.layout.names

    @property
    def size(self) -> int:
        """The number of entries of theta."""
        return len(self.names)

    @property
    def support(self) -> Support:
        """The set of points x, with its measure."""
        return self.full_family.support

    def eta(self, vector: Array) -> Array:
        """Map a flattened theta to the natural parameters."""
        return self.function(vector).reshape(self.shape)

    def fisher(self, vector: Array) -> Array:
        """Compute the Fisher matrix of a flattened theta."""
        return self.pull_back(vector, self.full_family.fisher(self.eta(vector)))

    def _locate_features(self) -> "FlattenedCurved":
        full = self.full_family._locate_features()
        return self._replace(full_family=full, _core_ndims=get_ndims((full, self.function)))

    @property
    def _search_message(self) -> str:
        return self.full_family._search_message

    def pull_back(self, vector: Array, fisher: Array) -> Array:
        """Compute the Fisher matrix of theta from `fisher`, which is that of eta."""
        jacobian = jax.jacfwd(self.eta)(vector)
        return dot(jacobian.reshape(-1, self.size).T, dot(fisher, jacobian).reshape(-1, self.size))
