"""Products of independent families."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from expfam_jax.data.types import DataLike
from expfam_jax.derived.base import FamilyOrDistribution, as_family
from expfam_jax.derived.composite import Composite, CompositeDistribution
from expfam_jax.family import Distribution, kl
from expfam_jax.supports import Product, Support


def independent(*families: FamilyOrDistribution) -> FamilyOrDistribution:
    """Return the product p(x) = p_0(x_0) p_1(x_1) ... of independent families or distributions.

    Each component is fitted by itself, so there may be any number of dimensions. The name of a parameter
    ends with the index of its component, and `dist.parts` holds the marginal distributions.

    Args:
        *families: one or more families, or one or more distributions.

    Returns:
        A family or a distribution, like the arguments. Its point is one flat vector that concatenates the
        points of the components, and its eta concatenates theirs.

    Raises:
        TypeError: if `families` is empty, mixes families with distributions, or holds anything else.

    Examples:
        >>> pair = ef.independent(ef.named.Normal(), ef.named.Poisson())
        >>> print(ef.fit(pair, [[0.5, 1], [1.5, 4]]).params["rate_1"])
        2.5
    """
    is_distribution = [isinstance(family, Distribution) for family in families]
    if not families or any(is_distribution) != all(is_distribution):
        raise TypeError(
            "independent takes one or more families, or one or more distributions, but the types of "
            f"families are {[type(family).__name__ for family in families]}."
        )
    product: Any = Independent(tuple(as_family(family, "independent") for family in families))
    return product._build_distribution(families) if all(is_distribution) else product


class Independent(Composite):
    """The family that `independent` returns."""

    def __post_init__(self) -> None:
        self._initialize(
            [f"{j}: {name}" for j, component in enumerate(self.parts) for name in component.names]
        )

    @property
    def support(self) -> Support:
        return Product(*(component.support for component in self.parts))

    def from_params(self, **params: DataLike) -> Distribution:
        """Return the distribution with these `params`, whose names end with the index of their component."""
        component_params: dict[str, dict[str, Any]] = {str(j): {} for j in range(len(self.parts))}
        for key, value in params.items():
            name, _, suffix = key.rpartition("_")
            if suffix not in component_params:
                raise TypeError(
                    f"{key} must end with the index of its family, from _0 to _{len(component_params) - 1}."
                )
            component_params[suffix][name] = value
        pairs = zip(self.parts, component_params.values(), strict=True)
        return self._build_distribution(tuple(component.from_params(**values) for component, values in pairs))

    def __repr__(self) -> str:
        return f"independent({', '.join(map(repr, self.parts))})"

    def _split_point(self, x: Array) -> list[Array]:
        points = []
        for component in self.parts:
            point, x = jnp.split(x, [Product(component.support).event_shape[0]])
            points.append(point.reshape(component.support.event_shape))
        return points

    def _merge_params(self, params: list[dict[str, Any]]) -> dict[str, Any]:
        return {f"{name}_{j}": value for j, values in enumerate(params) for name, value in values.items()}

    def _build_distribution(self, components: tuple[Distribution, ...]) -> Distribution:
        return _JointDistribution._from_state(self, components)


class _JointDistribution(CompositeDistribution):
    """The joint distribution of independent components."""

    def entropy(self) -> Array:
        return sum((component.entropy() for component in self.parts[1:]), self.parts[0].entropy())

    def _concatenate_points(self, values: list[Array], shape: tuple[int, ...]) -> Array:
        """Concatenate one array of points for each component into flat points with leading axes `shape`."""
        event_shapes = [component.family.support.event_shape for component in self.parts]
        return jnp.concatenate(
            [
                jnp.broadcast_to(value, shape + event_shape).reshape(*shape, math.prod(event_shape))
                for value, event_shape in zip(values, event_shapes, strict=True)
            ],
            axis=-1,
        )

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self._concatenate_points(self._sample_components(key, shape), shape + self.batch_shape)

    def _compute_entry_cumulants(self, order: int) -> Array:
        cumulants = [component._compute_entry_cumulants(order) for component in self.parts]
        return self._concatenate_points(cumulants, self.batch_shape)

    def _compute_closed_form_kl(self, other: Distribution) -> Array | None:
        get_shapes = lambda joint: [component.family.support.event_shape for component in joint.parts]
        if not isinstance(other, _JointDistribution) or get_shapes(self) != get_shapes(other):
            return None
        return jnp.sum(jnp.stack(jnp.broadcast_arrays(*map(kl, self.parts, other.parts))), axis=0)
