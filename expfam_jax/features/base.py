"""Statistics together with their names, breakpoints and structure."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Function, Pytree, static
from expfam_jax.data.types import PointFunction
from expfam_jax.features.monomials import MonomialStatistics
from expfam_jax.features.ngram_counts import NGramCounts


class Features(Pytree):
    """A function from one point to a vector of statistics, with their names and breakpoints.

    `a + b` concatenates two sets of statistics, as `join` does.

    Args:
        function: a function of one point that returns a number, an array or a list of numbers.
        names: a name for each statistic.
        breakpoints: points at which `function` has a jump, a kink or a narrow peak.
        shape: the shape that a point must have. By default any shape is accepted.
        form: the same statistics in a structured form that allows faster sums. The functions of this module
            supply it.

    Examples:
        >>> ef.features.Features(lambda x: [x, jnp.abs(x)], ["x", "|x|"], breakpoints=[0])
        Features(x, |x|)
    """

    _function: Function
    breakpoints: Any
    """The sorted breakpoints, or None if there are none."""
    _structure: MonomialStatistics | NGramCounts | None
    names: tuple[str, ...] = static()
    """The name of each statistic."""
    shape: tuple[int, ...] | None = static()
    """The shape that a point must have, or None if any shape is accepted."""

    def __init__(
        self,
        function: PointFunction,
        names: Sequence[str],
        breakpoints: ArrayLike | Sequence[float] = (),
        *,
        shape: tuple[int, ...] | None = None,
        form: MonomialStatistics | NGramCounts | None = None,
    ) -> None:
        points = np.unique(np.asarray(breakpoints, float))
        self._set(_function=Function(function), breakpoints=points if points.size else None, _structure=form)
        self._set(names=tuple(names), shape=shape)

    def __call__(self, x: Array) -> Array:
        """Evaluate the statistics at one point.

        Args:
            x: one point. For several, use `Family.statistics` or `jax.vmap`.

        Returns:
            A vector with one entry for each of `names`.

        Raises:
            ValueError: if `shape` is set and `x` has another shape.

        Examples:
            >>> print(ef.features.polynomial(2)(3.0))
            [3. 9.]
        """
        if self.shape not in (None, jnp.shape(x)):
            raise ValueError(
                f"These statistics were made for points of shape {self.shape}, "
                f"but x has shape {jnp.shape(x)}."
            )
        return jnp.ravel(jnp.asarray(self._function(x), get_precision().dtype))

    def __add__(self, other: PointFunction) -> "Features":
        return join(self, other)

    def __radd__(self, other: PointFunction) -> "Features":
        return join(other, self)

    def __repr__(self) -> str:
        return f"Features({', '.join(self.names)})"


def join(*parts: PointFunction) -> Features:
    """Concatenate several sets of statistics.

    Args:
        *parts: `Features`, or any functions of one point, whose statistics are named after the function.

    Returns:
        The statistics of all `parts` in order, with their names and the union of their breakpoints.

    Raises:
        ValueError: if `parts` is empty.

    Examples:
        >>> ef.features.join(ef.features.polynomial(2), jnp.log)
        Features(x, x^2, log)
    """
    if not parts:
        raise ValueError("parts is empty, so there is nothing to join.")
    shape = next(
        (component.shape for component in parts if isinstance(component, Features) and component.shape), None
    )
    components = [
        component if isinstance(component, Features) else _to_features(component, index, shape or ())
        for index, component in enumerate(parts)
    ]
    names = [name for component in components for name in component.names]
    breakpoints = [
        point
        for component in components
        if component.breakpoints is not None
        for point in component.breakpoints
    ]
    return Features(Partial(_concatenate_statistics, components), names, breakpoints, shape=shape)


def _concatenate_statistics(components: list[Features], x: Array) -> Array:
    return jnp.concatenate([component(x) for component in components])


def _to_features(function: PointFunction, index: int, shape: tuple[int, ...]) -> Features:
    """Wrap a plain function of points of this `shape`. A lambda is named after its `index`."""
    name = getattr(function, "__name__", "<lambda>")
    name = f"f{index}" if name == "<lambda>" else name
    size = jax.eval_shape(Features(function, ()), jax.ShapeDtypeStruct(shape, get_precision().dtype)).size
    return Features(function, [name] if size == 1 else [f"{name}[{j}]" for j in range(size)])
