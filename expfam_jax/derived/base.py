"""The base classes of derived families and of their distributions."""

import abc
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from expfam_jax.core.pytree import Function, get_core_ndims, get_ndims
from expfam_jax.family import Distribution, Family
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.features import NO_FEATURES

FamilyOrDistribution = TypeVar("FamilyOrDistribution", Family, Distribution)


class DerivedFamily(Family, abc.ABC):
    """A family whose phi and h are built from those of its component families, `parts`."""

    parts: tuple[Family, ...]

    def _initialize(self, names: Sequence[str]) -> None:
        """Validate the components, and set the fields that `Family.__init__` would."""
        for component in self.parts:
            component._require_exponential()
        self._set(names=tuple(names))
        self._set(_core_ndims=get_core_ndims(self.parts) + get_ndims(self._replace(parts=())))

    @abc.abstractmethod
    def _phi(self, x: Array) -> Array:
        """Return the statistics of one point."""

    @abc.abstractmethod
    def _log_base(self, x: Array) -> Array:
        """Return log h at one point, without the weights of the support."""

    def _get_breakpoints(self) -> Any:
        """Return the declared breakpoints of phi, h and the support, or None."""
        return None

    @property
    def _integrand(self) -> Integrand:
        phi = Function(Partial(type(self)._phi, self))
        log_base = Function(Partial(type(self)._log_base, self)) if self._has_log_base else None
        features = NO_FEATURES if self._features is None and self._is_smooth else self._features
        return Integrand(
            phi, log_base, self.support, self._get_breakpoints(), None, features, self._elimination
        )

    @property
    def _closed_form(self) -> Function | None:
        return None

    @property
    def _is_smooth(self) -> bool:
        return all(component._is_smooth for component in self.parts)

    @property
    def _is_differentiable(self) -> bool:
        return self._is_smooth and all(component._is_differentiable for component in self.parts)

    def _find_sampled_primitives(self) -> set[str]:
        return {name for component in self.parts for name in component._find_sampled_primitives()}

    @property
    def _has_log_base(self) -> bool:
        """False if h is known to be 1."""
        return any(component._integrand.log_base is not None for component in self.parts)

    @property
    def _has_conventional_params(self) -> bool:
        return any(component._has_conventional_params for component in self.parts)


def evaluate_log_base(family: Family, x: Array) -> Array:
    """Return log h of `family` at one point, without the weights of the support."""
    log_base = family._integrand.log_base
    return jnp.zeros((), x.dtype) if log_base is None else log_base(x)


def as_family(value: object, function_name: str) -> Family:
    """Return `value` if it is a family, or its family if it is a distribution."""
    family = value.family if isinstance(value, Distribution) else value
    if not isinstance(family, Family):
        raise TypeError(
            f"{function_name} takes a Family or a Distribution, but got a {type(value).__name__}."
        )
    return family


class DerivedDistribution(Distribution):
    """A distribution that is stored as one distribution of each component family, and delegates to those."""

    family: Any

    @property
    def parts(self) -> tuple[Distribution, ...]:
        """The component distributions."""
        return self._state

    @property
    def eta(self) -> Array:
        etas = [
            jnp.broadcast_to(component.eta, (*self.batch_shape, component.family.size))
            for component in self.parts
        ]
        return jnp.concatenate(etas, axis=-1)

    @property
    def params(self) -> dict[str, Array]:
        return self.family._merge_params([component.params for component in self.parts])

    @property
    def _state_core_ndims(self) -> tuple[int, ...]:
        return get_core_ndims(self.parts)

    def _to_integrable(self) -> Distribution:
        return Distribution(self.family, self.eta)

    def _sample_components(self, key: Array, shape: tuple[int, ...]) -> list[Array]:
        """Draw from each component, broadcast to the batch shape of this distribution."""
        keys = jax.random.split(key, len(self.parts))
        return [
            component._broadcast_to(self.batch_shape)._sample(component_key, shape)
            for component, component_key in zip(self.parts, keys, strict=True)
        ]
