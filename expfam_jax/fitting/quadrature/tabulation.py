"""phi as a matrix of values, so that a solver is compiled for the size of that matrix and not for phi.

Outside a compiled program, each function here is a small program of its own. The statistics are then padded
with rows of zeros, so that families of similar sizes share one solver.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.pytree import Function, Pytree, get_namespace, is_traced, static
from expfam_jax.execution.cpu import jit_phase
from expfam_jax.execution.program_cache import is_inside_program
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.summaries.data import ReducedData
from expfam_jax.fitting.summaries.quadrature import IntegrationData
from expfam_jax.inference.estimate import Estimate
from expfam_jax.integration.integrand import Integrand
from expfam_jax.supports import Support

_MIN_STATISTIC_COUNT = 4
# On a larger finite support, padding would cost more time and memory than it saves.
_MAX_PADDED_POINT_COUNT = 4096


class FamilyShape(Pytree):
    """The properties of a family that the solver on a fixed rule depends on."""

    support: Support
    closed_form: Function | None
    size: int = static()
    """The number of statistics, including the padding."""
    is_statistic: Any = None
    """False for each row of padding; None if the statistics are not padded."""

    @classmethod
    def from_family(cls, family: Any) -> "FamilyShape":
        """Return the shape of `family` without padding, or `family` itself if it is already a shape."""
        return family if isinstance(family, cls) else cls(family.support, family._closed_form, family.size)

    @classmethod
    def from_problem(cls, problem: FitProblem) -> "FamilyShape":
        """Pad unless the caller is compiled, or a user's solver or closed form would receive the padding."""
        family = problem.family
        is_padding_invisible = problem.is_default and family._closed_form is None
        if is_inside_program() or not is_padding_invisible or family.support.count > _MAX_PADDED_POINT_COUNT:
            return cls.from_family(family)
        size = max(_MIN_STATISTIC_COUNT, family.size + family.size % 2)
        return cls(family.support, None, size, np.arange(size) < family.size)


@functools.partial(jit_phase, static_argnums=0)
def tabulate(size: int, integrand: Integrand, point_sets: list[Array]) -> Array:
    """Return `Integrand.evaluate` with `size` statistics, at the concatenated scalar `point_sets`."""
    points = jnp.concatenate([points.ravel() for points in point_sets])
    return pad_statistics(integrand.evaluate(integrand.support.canonicalize(points)), 1 + size)


@functools.partial(jit_phase, static_argnums=0)
def tabulate_support(size: int, integrand: Integrand, data: IntegrationData) -> tuple[ReducedData, Array]:
    """Return the reduced `data`, and `Integrand.evaluate` at all points of a finite support."""
    return reduce_and_pad(size, integrand, data), pad_statistics(integrand.evaluate(), 1 + size)


@functools.partial(jit_phase, static_argnums=0)
def reduce_and_pad(size: int, integrand: Integrand, data: IntegrationData) -> ReducedData:
    """Reduce observations, a summary or moments to `ReducedData` with `size` statistics."""
    reduced = data.reduce_data(integrand)
    points = reduced.check_points and reduced.check_points._replace(
        values=pad_statistics(reduced.check_points.values, 1 + size)
    )
    return reduced._replace(means=pad_statistics(reduced.means, 1 + size), check_points=points)


def pad_statistics(array: Array, row_count: int) -> Array:
    """Append rows of zeros to `array`, until it has `row_count` rows."""
    if len(array) == row_count:
        return array
    return get_namespace(array).pad(array, [(0, row_count - len(array))] + [(0, 0)] * (array.ndim - 1))


def remove_padding(estimate: Estimate, size: int) -> Estimate:
    """Keep the first `size` statistics of one estimate."""
    if len(estimate.eta) == size:
        return estimate
    if not is_traced(estimate):  # slicing on the host needs no program
        estimate = jax.tree.map(np.asarray, estimate)
    return estimate._replace(
        eta=estimate.eta[:size],
        inverse_fisher=estimate.inverse_fisher[:size, :size],
        offending_mask=estimate.offending_mask[:size],
        undetermined=estimate.undetermined[:size],
    )
