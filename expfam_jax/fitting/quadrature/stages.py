"""The stages of a fit by numerical integration, from the fastest to the most robust."""

from typing import Any

from expfam_jax.core.pytree import Batched
from expfam_jax.data.arrays import Numbers
from expfam_jax.execution.batching import Stage
from expfam_jax.fitting.batch import BatchFit
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.quadrature.degeneracy import detect_degeneracy
from expfam_jax.fitting.quadrature.fixed_rule import FixedRuleStage
from expfam_jax.fitting.quadrature.implicit import attach_derivatives
from expfam_jax.fitting.quadrature.line.adaptive import fit_on_adaptive_mesh
from expfam_jax.fitting.quadrature.space.adaptive import fit_by_adaptive_cubature
from expfam_jax.fitting.quadrature.space.fixed_grid import GridStage
from expfam_jax.fitting.quadrature.space.shared_grid import SHARED_GRID_SIZES, fit_on_shared_grid
from expfam_jax.fitting.summaries.base import FitData
from expfam_jax.fitting.summaries.data import Moments, Observations
from expfam_jax.fitting.summaries.quadrature import IntegrationData, to_integration_data
from expfam_jax.fitting.sums.subsampled import fit_by_subsampling, should_subsample
from expfam_jax.inference.estimators import QuadratureEstimator
from expfam_jax.inference.result import FitResult
from expfam_jax.integration.space.grid import count_nodes
from expfam_jax.integration.space.limits import check_size_limit
from expfam_jax.integration.space.resolution import get_features
from expfam_jax.supports import CoordinateKind, Space
from expfam_jax.supports.coordinates import CoordinateSystem

_FAST_RULE = FixedRuleStage(node_count=96, max_newton_steps=14, is_fast=True)
_REFINED_RULE = FixedRuleStage(node_count=384, max_newton_steps=80, is_fast=False)
# A smaller batch skips a fast stage, or an extra stage, since it would not amortize the compilation.
_MIN_BATCH_FOR_FAST_STAGE, _MIN_BATCH_FOR_EXTRA_STAGE = 4, 64
# The shared grid stores the product of each pair of statistics.
_MAX_SHARED_GRID_STATISTICS = 15


def fit_by_quadrature(problem: FitProblem, data: FitData, init: Numbers | None) -> FitResult:
    """Fit a batch of observations, summaries or moments."""
    located = problem._replace(family=problem.family._locate_features())
    estimate = _BATCH_FIT.run(located, to_integration_data(data), Batched(init, 1))
    return FitResult(problem.family, estimate, QuadratureEstimator())


def _select_stages(problem: FitProblem, data: IntegrationData, init: Numbers | None) -> tuple[Stage, ...]:
    """Return the stages for a flattened batch of observations, summaries or moments."""
    support = problem.family.support
    if support.is_enumerable:
        exact = FixedRuleStage(0, problem.max_steps, is_fast=False)
        if problem.is_default and should_subsample(problem.family):
            first = Stage(fit_by_subsampling, None, is_multithreaded=True)
        else:
            first = _build_stage(problem, data, _FAST_RULE, support.count, _MIN_BATCH_FOR_FAST_STAGE)
        return first, _build_stage(problem, data, exact, support.count)
    if isinstance(support, Space):
        check_size_limit(support)
        fast, refined = _select_grid_stages(problem, data, init)
        adaptive = Stage(fit_by_adaptive_cubature, None)
    else:
        fast = [_build_stage(problem, data, _FAST_RULE, _FAST_RULE.node_count, _MIN_BATCH_FOR_FAST_STAGE)]
        refined = [_build_stage(problem, data, _REFINED_RULE, _REFINED_RULE.node_count)]
        adaptive = Stage(fit_on_adaptive_mesh, None, has_phases=True)
    if support.discrete or isinstance(data, Moments):
        return *fast, *refined, adaptive
    # A large batch tests for degeneracy early too, since a refined stage is slow to fail on such a sample.
    degeneracy = Stage(detect_degeneracy, None, has_phases=True)
    early_degeneracy = degeneracy._replace(min_batch_size=_MIN_BATCH_FOR_EXTRA_STAGE)
    return *fast, early_degeneracy, *refined, degeneracy, adaptive


def _select_grid_stages(
    problem: FitProblem, data: IntegrationData, init: Numbers | None
) -> tuple[list[Stage], list[Stage]]:
    """Return the fast stages and the refined ones. There are none with breakpoints, which a grid ignores."""
    system, size = CoordinateSystem(problem.family.support), problem.family.size
    has_jumps = bool(get_features(problem.family._integrand).axis_jumps)
    if has_jumps or any(
        getattr(factor, "breakpoints", None) is not None for factor in system.coordinate_factors
    ):
        return [], []
    fast, refined = (
        [_build_stage(problem, data, stage, count_nodes(system, stage.get_sizes(system)[-1]), min_batch_size)]
        for stage, min_batch_size in (
            (GridStage(is_fast=True), _MIN_BATCH_FOR_FAST_STAGE),
            (GridStage(is_fast=False), 1),
        )
    )
    is_spherical = system.get_axis_mask(CoordinateKind.SPHERICAL).all() and system.state_count == 1
    if problem.is_default and init is None and is_spherical and size <= _MAX_SHARED_GRID_STATISTICS:
        # The values of phi are shared, so the working set of a batch element is one row of them.
        point_count = count_nodes(system, SHARED_GRID_SIZES[-1]) // (size + 1)
        fast.insert(
            0, _build_stage(problem, data, fit_on_shared_grid, point_count, _MIN_BATCH_FOR_EXTRA_STAGE)
        )
    return fast, refined


def _build_stage(
    problem: FitProblem, data: IntegrationData, fit_element: Any, point_count: int, min_batch_size: int = 1
) -> Stage:
    """Return a stage whose working set is log h and phi, at `point_count` nodes and at the observations."""
    row_count = data.x.shape[1] if isinstance(data, Observations) else 0
    working_set = (row_count + point_count) * (problem.family.size + 1)
    has_phases = isinstance(fit_element, FixedRuleStage) and not fit_element.is_fast
    return Stage(fit_element, working_set, min_batch_size, has_phases=has_phases)


_BATCH_FIT = BatchFit(
    _select_stages,
    lambda problem, elements, estimates: attach_derivatives(problem.family, elements[0], estimates),
)
