"""A family with a subset of the statistics. Subsets of one size share their compiled programs."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.data.arrays import Numbers
from expfam_jax.data.types import NamedValues
from expfam_jax.derived.base import DerivedFamily, evaluate_log_base
from expfam_jax.family import Distribution, Family
from expfam_jax.family.structured import StructuredDistribution
from expfam_jax.features.monomials import MonomialStatistics
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.space.limits import is_within_size_limit
from expfam_jax.supports import Support


class Subset(DerivedFamily):
    """The statistics of the full family at `index`. An entry past the end is a constant, for padding."""

    index: Any

    @classmethod
    def from_indices(cls, family: Family, indices: Sequence[int], size: int | None = None) -> "Subset":
        """Select the statistics at `indices`, with their names, or padded to `size` with default names."""
        names = (
            [f"phi[{j}]" for j in range(size)] if size else [family.names[j] for j in indices] or ["(none)"]
        )
        padding = [family.size] * (len(names) - len(indices))
        subset = cls((family,), np.array([*indices, *padding], np.int32))
        subset._initialize(names)
        return subset

    @property
    def support(self) -> Support:
        return self.parts[0].support

    @property
    def _integrand(self) -> Integrand:
        terms = self._structure
        if terms is not None:
            monomials = jnp.pad(terms.monomials, ((0, 1), (0, 0)), constant_values=terms.constant_index)
            terms = terms._replace(monomials=monomials[self.index], is_independent=False)
        return super()._integrand._replace(structure=terms)

    def __call__(self, eta: NamedValues) -> Distribution:
        distribution = super().__call__(eta)
        return (
            distribution
            if self._structure is None
            else StructuredDistribution._from_state(self, distribution.eta)
        )

    def select_moments(self, moments: Any) -> Any:
        """Select this family's entries from the last axis of the full family's moments."""
        padding = np.full_like(moments[..., :1], self._padding_value)
        return np.append(moments, padding, axis=-1)[..., self.index]

    def _to_full_eta(self, eta: Numbers) -> Array:
        """Return the eta of the full family, with zeros for the omitted statistics."""
        zeros = jnp.zeros((*eta.shape[:-1], self.parts[0].size), eta.dtype)
        return zeros.at[..., self.index].set(eta, mode="drop")

    def __repr__(self) -> str:
        return f"Family([{', '.join(self.names)}], {self.support!r})"

    @property
    def _structure(self) -> MonomialStatistics | None:
        """The structure of the full family if each of its statistics is one monomial, and otherwise None."""
        structure = self.parts[0]._integrand.structure
        return (
            structure
            if isinstance(structure, MonomialStatistics) and structure.output_indices is None
            else None
        )

    @property
    def _padding_value(self) -> int:
        """The value of a padding statistic: 1 for monomials, as the empty product, and otherwise 0."""
        return int(self._structure is not None)

    @property
    def _has_explicit_log_partition(self) -> bool:
        return self.parts[0]._has_explicit_log_partition and not is_within_size_limit(self.support)

    @property
    def _has_conventional_params(self) -> bool:
        return False

    def _compute_cumulants(
        self, names: tuple[str, ...], eta: Any, extra_breakpoints: Array | None = None
    ) -> list[Array]:
        if not self._has_explicit_log_partition:
            return super()._compute_cumulants(names, eta, extra_breakpoints)
        cumulants = self.parts[0]._compute_cumulants(names, self._to_full_eta(eta))
        axes = {"moments": (-1,), "fisher": (-1, -2)}
        for j, name in enumerate(names):
            for axis in axes.get(name, ()):
                cumulants[j] = jnp.take(cumulants[j], self.index, axis, fill_value=0)
        return cumulants

    def _phi(self, x: Array) -> Array:
        return jnp.take(self.parts[0]._integrand.statistics(x), self.index, fill_value=self._padding_value)

    def _log_base(self, x: Array) -> Array:
        return evaluate_log_base(self.parts[0], x)

    def _get_breakpoints(self) -> Any:
        return self.parts[0]._integrand.breakpoints
