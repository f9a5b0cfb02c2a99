"""The data of a product or a transformed family, split among its components."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.pytree import Pytree, field, select_tree
from expfam_jax.core.status import select_earlier_error
from expfam_jax.derived.composite import Composite, combine_cumulants, split_points
from expfam_jax.execution.batching import to_working_dtype
from expfam_jax.execution.partitioning import run_partitioned
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.fitting.summaries.base import FamilySummary, FitData, Summary
from expfam_jax.fitting.summaries.data import Moments, Observations


class JacobianTerm(Pytree):
    """The term of the log likelihood that belongs to no component, and any data error in the transform."""

    log_jacobian: Array = field(core_ndim=0)
    """The log Jacobian determinant, summed over the observations."""
    data_error: Array = field(core_ndim=0)
    row: Array = field(core_ndim=0)

    @property
    def error(self) -> tuple[Array, Array]:
        """The reason code of the data error, and its row."""
        return self.data_error, self.row


def split_data(family: Composite, data: FitData) -> tuple[list[Any], JacobianTerm]:
    """Return the observations, the moments or the summary of each component, and the Jacobian term."""
    if isinstance(data, CompositeSummary):
        return list(data.components), data.jacobian_term
    if isinstance(data, Moments):
        vectors = family._split_by_component(data.moments)
        components = [data._replace(moments=moments, log_base=jnp.zeros(())) for moments in vectors]
        return components, JacobianTerm(data.n * data.log_base, data.data_error, data.row)
    assert isinstance(data, Observations)
    values, jacobian_term = run_partitioned(_split_observations, family, data)
    pairs = zip(family.parts, values, strict=True)
    return [
        Observations.from_arrays(component.support, x, data.weights) for component, x in pairs
    ], jacobian_term


@cached_jit
def _split_observations(family: Composite, observations: Observations) -> tuple[list[Array], JacobianTerm]:
    return vectorize(_split_element, family, to_working_dtype(observations))


def _split_element(family: Composite, observations: Observations) -> tuple[list[Array], JacobianTerm]:
    support, x, weights = family.support, observations.x, observations.weights
    values, log_jacobians = split_points(family, x)
    is_finite = jnp.isfinite(
        log_jacobians + sum(jnp.sum(value.reshape(len(x), -1), axis=1) for value in values)
    )
    if weights is not None:  # padding must not put NaN into a gradient
        finite_x = jnp.where(is_finite.reshape(-1, *[1] * (x.ndim - 1)), x, support.any_point())
        values, log_jacobians = split_points(family, finite_x)
    total = jnp.sum((1 if weights is None else weights) * jnp.where(is_finite, log_jacobians, 0))
    return values, JacobianTerm(total, *observations.find_data_error(support, ~is_finite))


def select_first_error(errors: list[tuple[Any, Any]]) -> tuple[Array, Array]:
    """Return the first pair of a reason code and a row whose code is not 0, or else the last pair."""
    return functools.reduce(lambda first, second: select_tree(first[0] != 0, first, second), errors)


class CompositeSummary(FamilySummary):
    """A summary that consists of one summary for each component."""

    family: Composite
    components: tuple[Summary, ...]
    jacobian_term: JacobianTerm

    def _to_moments(self) -> Moments:
        components = [summary._to_moments() for summary in self.components]
        n, moments = components[0].n, combine_cumulants("moments", [data.moments for data in components])
        log_base = sum(data.log_base for data in components) + jnp.divide(self.jacobian_term.log_jacobian, n)
        errors = [self.jacobian_term.error, *((data.data_error, data.row) for data in components)]
        return Moments(moments, n, log_base, *select_first_error(errors))

    def _compute_loglik(self, distribution: Any) -> Array:
        pairs = zip(self.components, distribution.parts, strict=True)
        return sum(
            (summary._compute_loglik(component) for summary, component in pairs),
            self.jacobian_term.log_jacobian,
        )

    def _merge(self, other: "CompositeSummary") -> "CompositeSummary":
        first, second = self.jacobian_term, other.jacobian_term
        error = select_earlier_error(first.error, second.error)
        jacobian_term = JacobianTerm(first.log_jacobian + second.log_jacobian, *error)
        components = tuple(a + b for a, b in zip(self.components, other.components, strict=True))
        return CompositeSummary(self.family, components, jacobian_term)
