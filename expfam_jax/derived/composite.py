"""A family whose point is a one-to-one function of independent points of its components."""

import abc
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.pytree import Batched
from expfam_jax.data.types import DataLike, NamedValues
from expfam_jax.derived.base import DerivedDistribution, DerivedFamily, evaluate_log_base
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family import Distribution


class Composite(DerivedFamily):
    """Its eta concatenates those of its components, and its A is the sum of theirs. Each is fitted alone."""

    @abc.abstractmethod
    def _split_point(self, x: Array) -> list[Array]:
        """Map one point to the point of each component."""

    def _log_jacobian(self, x: Array) -> Array:
        """Return the log density of the components' measure relative to this family's, at one point."""
        return jnp.zeros((), x.dtype)

    @abc.abstractmethod
    def _build_distribution(self, components: tuple[Distribution, ...]) -> Distribution:
        """Build the distribution that has these component distributions."""

    def _merge_params(self, params: list[dict[str, Any]]) -> dict[str, Any]:
        """Merge the `params` of the components into those of this family."""
        return params[0]

    def __call__(self, eta: NamedValues) -> Distribution:
        etas = self._split_by_component(self._as_eta(eta))
        return self._build_distribution(
            tuple(component(block) for component, block in zip(self.parts, etas, strict=True))
        )

    def _split_by_component(self, vector: Any) -> list[Any]:
        """Split a last axis that has an entry for each statistic into one block for each component."""
        stops = [0, *itertools.accumulate(component.size for component in self.parts)]
        return [vector[..., start:stop] for start, stop in itertools.pairwise(stops)]

    @property
    def _has_explicit_log_partition(self) -> bool:
        return True

    def _compute_params(self, eta: Array) -> dict[str, Array]:
        return self(eta).params

    def _compute_cumulants(
        self, names: tuple[str, ...], eta: Any, extra_breakpoints: Array | None = None
    ) -> list[Array]:
        blocks = zip(self.parts, self._split_by_component(eta), strict=True)
        cumulants = [component._compute_cumulants(names, block) for component, block in blocks]
        return [combine_cumulants(name, values) for name, *values in zip(names, *cumulants, strict=True)]

    def _split_canonical_point(self, x: Array) -> list[tuple[Any, Array]]:
        """Return each component family with the canonical form of its point."""
        return [
            (component, component.support.canonicalize(point))
            for component, point in zip(self.parts, self._split_point(x), strict=True)
        ]

    def _phi(self, x: Array) -> Array:
        pairs = self._split_canonical_point(x)
        return jnp.concatenate([component._integrand.statistics(point) for component, point in pairs])

    def _log_base(self, x: Array) -> Array:
        log_bases = [
            evaluate_log_base(component, point) for component, point in self._split_canonical_point(x)
        ]
        return sum(log_bases, self._log_jacobian(x))


@cached_jit(static_argnums=0)
def combine_cumulants(name: str, values: list[Array]) -> Array:
    """Combine the components' `values` of the field `name` of `PartitionResult`."""
    joins: dict[str, tuple[Any, int]] = {
        "moments": (lambda *vectors: jnp.concatenate(vectors), 1),
        "fisher": (jax.scipy.linalg.block_diag, 2),
        "status": (lambda *statuses: jnp.max(jnp.stack(statuses)), 0),
    }
    join, core_ndim = joins.get(name, (lambda *numbers: sum(numbers), 0))
    return vectorize(join, *(Batched(value, core_ndim) for value in values))


@cached_jit
def split_points(family: Composite, x: Array) -> tuple[list[Array], Array]:
    """Return the points of each component, and the log Jacobian, which is -inf outside the support."""

    def split_point(family: Composite, x: Array) -> tuple[list[Array], Array]:
        support = family.support
        is_inside = support.contains(x[None])[0]
        point = jnp.where(is_inside, x, support.any_point())
        outside_value = jnp.where(jnp.any(jnp.isnan(x)), jnp.nan, -jnp.inf)
        return family._split_point(point), jnp.where(is_inside, family._log_jacobian(point), outside_value)

    return vectorize(split_point, family, Batched(x, len(family.support.event_shape)))


class CompositeDistribution(DerivedDistribution):
    """A distribution of a `Composite` family."""

    def log_prob(self, x: DataLike) -> Array:
        component_points, log_jacobian = split_points(self.family, self.family._as_points(x))
        log_probs = [
            component.log_prob(component.family.support.decode(point))
            for component, point in zip(self.parts, component_points, strict=True)
        ]
        total = sum(log_probs[1:], log_probs[0])
        # At an endpoint that is the image of infinity, the density is zero whatever the Jacobian.
        return jnp.where(total == -jnp.inf, -jnp.inf, total + log_jacobian)
