"""Products of supports."""

import itertools
import math

import jax.numpy as jnp
from jax import Array

from expfam_jax.supports.base import Space, Support

# A larger product of finite supports is not enumerated, since its points would take too much memory.
_MAX_ENUMERATED_COUNT = 2**24


class Product(Space):
    """The Cartesian product of supports, with the product measure. Discrete and continuous factors may mix.

    A point is one flat vector that concatenates a point of each factor.

    Args:
        *supports: the factors. A `Product` among them contributes its own factors.

    Raises:
        ValueError: if there is no factor.
        TypeError: if a factor is not a `Support`.

    Examples:
        >>> support = ef.Product(ef.Finite([0, 1]), ef.Real())
        >>> family = ef.Family(lambda x: [x[1] ** 2, x[0] * x[1]], support)
        >>> print(f"{family([-0.5, 0.0]).mean()[0]:.4f}")
        0.5000
    """

    _factors: tuple[Support, ...]

    def __init__(self, *supports: Support) -> None:
        if not supports:
            raise ValueError("A Product needs at least one support, but supports is empty.")
        for support in supports:
            if not isinstance(support, Support):
                raise TypeError(
                    f"Product takes supports, as in Product(Real(), Circle()), but got {support!r}."
                )
        self._set(_factors=tuple(factor for support in supports for factor in support.factors))

    @property
    def factors(self) -> tuple[Support, ...]:
        return self._factors

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (sum(math.prod(factor.event_shape) for factor in self.factors),)

    @property
    def discrete(self) -> bool:
        return all(factor.discrete for factor in self.factors)

    @property
    def count(self) -> int:
        count = math.prod(factor.count for factor in self.factors)
        return count if count <= _MAX_ENUMERATED_COUNT else 0

    @property
    def dimension(self) -> int:
        return sum(factor.dimension for factor in self.factors)

    @property
    def _has_coordinates(self) -> bool:
        return all(factor._has_coordinates for factor in self.factors)

    def any_point(self) -> Array:
        return jnp.concatenate([factor.any_point().reshape(-1) for factor in self.factors])

    def all_points(self) -> Array:
        indices = jnp.indices([factor.count for factor in self.factors]).reshape(len(self.factors), -1)
        return self._join_components(
            [factor.all_points()[index] for factor, index in zip(self.factors, indices, strict=True)]
        )

    def contains(self, x: Array) -> Array:
        return jnp.all(
            jnp.stack([factor.contains(component) for factor, component in self._split_components(x)]), axis=0
        )

    def canonicalize(self, x: Array) -> Array:
        components = [
            factor.canonicalize(component).reshape(*x.shape[:-1], -1)
            for factor, component in self._split_components(x)
        ]
        return jnp.concatenate(components, axis=-1)

    def log_measure(self, x: Array) -> Array:
        return sum(
            (factor.log_measure(component) for factor, component in self._split_components(x)),
            super().log_measure(x),
        )

    def coordinates(self, x: Array) -> Array:
        rows = [
            factor.coordinates(component)
            for factor, component in self._split_components(x)
            if not factor.is_enumerable
        ]
        return jnp.concatenate([super().coordinates(x), *rows])

    def _join_components(self, components: list[Array]) -> Array:
        return jnp.concatenate([component.reshape(len(component), -1) for component in components], axis=1)

    def _split_components(self, x: Array) -> list[tuple[Support, Array]]:
        stops = itertools.accumulate(math.prod(factor.event_shape) for factor in self.factors)
        return [
            (factor, x[..., start:stop].reshape(x.shape[:-1] + factor.event_shape))
            for factor, (start, stop) in zip(self.factors, itertools.pairwise([0, *stops]), strict=True)
        ]

    def __repr__(self) -> str:
        return f"Product({', '.join(map(repr, self.factors))})"
