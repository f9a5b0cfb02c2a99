"""The last stage of a regression, which makes every diagnosis."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.status import Reason, select_earlier_error, select_reason
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.regression.constraints import Barrier, compute_feasible_predictors
from expfam_jax.regression.data import Data
from expfam_jax.regression.design import Design
from expfam_jax.regression.diagnostics import Refinement, extrapolate_to_limit, refine_minimum
from expfam_jax.regression.directions import (
    Direction,
    factor_hessian,
    is_fixed_by_constraints,
    is_negligible,
    select_directions,
    split_constrained_directions,
)
from expfam_jax.regression.estimate import GLMEstimate
from expfam_jax.regression.linalg import compute_inverse_factor
from expfam_jax.regression.model import Model
from expfam_jax.regression.objective import GLMProblem, MeanLoss
from expfam_jax.regression.search import Minimum, find_minimum, set_barrier_level
from expfam_jax.regression.separation import is_separated
from expfam_jax.regression.starts import build_robust_problem
from expfam_jax.regression.sums import apply_weights, compute_gram, get_max_tile_length
from expfam_jax.solvers.penalties import compute_ridge_curvature, restrict_matrix


def fit_robust(model: Model, raw_data: Data) -> GLMEstimate:
    """Fit one data set, or find the reason why it has no ordinary estimate."""
    data_error, row = raw_data.reduce_blocks(_find_first_error, model, merge=select_earlier_error)
    data, response, is_penalized = model.clean_data(raw_data), model.response, model.penalty is not None
    build_design = Design.from_scales if is_penalized or not model.column_count else Design.from_qr
    design = build_design(data, model.has_intercept)
    barrier = Barrier.from_data(response, data.traceable_sample) if response.has_bounds else None
    problem = build_robust_problem(MeanLoss(model, data, design, barrier=barrier))
    minimum = find_minimum(problem, data_error == 0)

    is_constrained = jnp.array(False)
    if barrier is not None:
        gram, information = _compute_constraint_matrices(problem, minimum)
        is_constrained = jnp.trace(gram) > 0
        problem = set_barrier_level(problem, jnp.where(is_constrained, minimum.level, 0))
    refined = refine_minimum(problem, minimum.params, minimum.converged & ~is_constrained)

    to_original = problem.objective.build_maps()[0]
    is_dropped = jnp.all(to_original == 0, axis=0)
    is_active = problem.get_active_mask(refined.coefficients) if is_penalized else ~is_dropped
    inactive_kind = Direction.ZEROED if is_penalized else Direction.ALIASED
    kinds, hessian, rotation = jnp.where(is_active, 0, inactive_kind).astype(jnp.int8), refined.expected, None
    if barrier is not None:
        rotation, kinds = split_constrained_directions(gram, kinds)
        hessian = dot(rotation.T, dot(information, rotation))
    is_singular = ~is_constrained & _is_singular(refined, hessian, kinds)
    axes, kinds, inflation = factor_hessian(hessian, kinds, is_singular | is_constrained | is_penalized)
    axes = axes if rotation is None else dot(rotation, axes)
    singular_axes = select_directions(axes, kinds, Direction.SINGULAR)
    is_unbounded, coefficients = lax.cond(
        is_singular,
        lambda: extrapolate_to_limit(problem, refined, singular_axes, minimum.params),
        lambda: (is_singular, refined.coefficients),
    )
    if not is_penalized and response.margin_count:  # The extrapolation tried only a few directions.
        is_undecided = is_singular & ~is_unbounded & minimum.converged
        is_unbounded |= is_separated(problem.objective, is_active, is_undecided)

    params, jacobian = dot(to_original, coefficients), _build_jacobian(problem, to_original, is_active)
    basis = dot(jacobian, axes)
    is_diverging = ~is_negligible(dot(jacobian, singular_axes), jacobian * is_active)
    is_undetermined = is_diverging | is_active & is_fixed_by_constraints(basis, kinds)
    converged = minimum.converged & (
        is_constrained | (is_singular | refined.converged) & refined.is_stationary
    )
    if response.has_bounds or not (response.needs_integration or response.is_convex):
        converged &= jnp.isfinite(data.reduce_blocks(_sum_deviances, model, params))

    is_unidentified, is_dependent = is_singular & (not is_penalized), jnp.any(is_dropped | is_diverging)
    diagnosis = Diagnosis(
        data_error,
        failure=jnp.where(jnp.isfinite(minimum.value), 0, Reason.INVALID_START),
        converged=converged,
        is_precise=is_dependent | (inflation * get_precision().eps < get_precision().max_rounding_error),
        is_on_boundary=is_constrained,
        is_unbounded=is_unbounded,
        is_rank_deficient=is_unidentified | is_dependent,
    )
    rank_reason: Any = jnp.where(is_unidentified, Reason.UNIDENTIFIED, Reason.DEPENDENT)
    reason = diagnosis.classify({Reason.DEPENDENT: rank_reason})
    return GLMEstimate(
        reason=reason,
        row=row,
        offending_mask=is_undetermined | ~is_singular & _find_dependent_params(model, design),
        params=params,
        basis=basis / jnp.sqrt(problem.objective.normalizer),
        kinds=kinds,
        dropped_mask=is_dropped,
        undetermined_mask=is_undetermined | ~is_active,
        rank=jnp.sum(is_active, dtype=jnp.int32),
        steps=minimum.step_count,
        size=raw_data.size,
    ).set_reason(reason)


def _is_singular(refined: Refinement, hessian: Array, kinds: Array) -> Array:
    """A curvature below the rounding error counts as singular too, whatever the steps showed."""
    factor, eps = (
        compute_inverse_factor(restrict_matrix(kinds == Direction.ESTIMATED, hessian)),
        get_precision().eps,
    )
    max_variance = jnp.where(refined.converged, 0.1 / eps, eps**-0.5)
    return refined.is_singular | ~(jnp.max(jnp.sum(factor**2, axis=1)) < max_variance)


def _compute_constraint_matrices(problem: GLMProblem, minimum: Minimum) -> tuple[Array, Array]:
    """Return the Gram matrix of the active constraints, and the expected Hessian of the other terms."""
    loss, standardize = (
        set_barrier_level(problem, minimum.level).objective,
        problem.preconditioner.standardize_hessian,
    )
    path = problem.to_original(jnp.stack([minimum.params, minimum.previous_params]))
    length = get_max_tile_length(loss.model.param_count + 1)
    gram, information = loss.data.reduce_blocks(
        _sum_active_rows, loss.model, loss.design, loss.barrier, path, tile_length=length
    )
    ridge = jnp.diag(compute_ridge_curvature(problem.regularizer, minimum.params))
    return standardize(gram / loss.normalizer), standardize(information / loss.normalizer + ridge)


def _sum_active_rows(
    model: Model, design: Design, barrier: Barrier, path: Array, data: Data
) -> tuple[Array, Array]:
    """Return the Gram matrix of the rows whose constraint is active, and the information of the others.

    `path` has the internal coefficients at the barrier's last level and at the previous one.
    """
    columns = model.prepend_constant(design.transform_rows(data.X))
    z, previous_z = dot(path, columns.T) + model.get_offsets(data)
    is_active = barrier.is_active(z, previous_z) & (data.weights != 0)
    valid_z = jnp.where(is_active, barrier.constraints.interior, z)[None]
    expected = apply_weights(model.response.compute_derivatives(valid_z, data), data).expected
    gram = compute_gram(model, columns, is_active[None, None].astype(z.dtype))
    return gram, compute_gram(model, columns, jnp.where(is_active, 0, expected))


def _build_jacobian(problem: GLMProblem, to_original: Array, is_active: Array) -> Array:
    """Return the map from standardized params to original ones. A dropped column gets its null direction."""
    model, design = problem.objective.model, problem.objective.design
    basis = problem.preconditioner.basis * is_active
    if design.relations is None:
        return dot(to_original, basis)
    null_directions = model.to_param_map(design.build_null_directions(model.has_constant))
    typical_length = jnp.where(jnp.any(is_active), jnp.linalg.norm(basis) / model.param_count**0.5, 1)
    return jnp.where(is_active, dot(to_original, basis), typical_length * null_directions)


def _sum_deviances(model: Model, params: Array, data: Data) -> Array:
    deviances = model.response.compute_deviances(compute_feasible_predictors(model, params, data), data)
    return jnp.sum(jnp.where(data.weights == 0, 0, deviances))


def _find_first_error(model: Model, data: Data) -> tuple[Array, Array]:
    """Return the reason code of the first invalid row or 0, and the index of that row."""
    reasons = Reason.INVALID_WEIGHT, Reason.INVALID_DESIGN, Reason.NOT_FINITE, Reason.OUTSIDE_SUPPORT
    rules = zip(model.find_invalid_rows(data), reasons, strict=True)
    errors = select_reason(*rules, otherwise=0) * (data.counts != 0)
    row = jnp.argmax(errors != 0)
    error = select_reason(
        (errors[row] != 0, errors[row]), (jnp.all(data.counts == 0), Reason.ZERO_TOTAL_WEIGHT), otherwise=0
    )
    return error, data.to_global_index(row).astype(jnp.int32)


def _find_dependent_params(model: Model, design: Design) -> Array:
    """Return which params belong to columns that depend on each other."""
    if design.relations is None:
        return jnp.zeros(model.param_count, bool)
    norms = jnp.hypot(jnp.linalg.norm(design.factor, axis=0), design.center)
    loadings = jnp.abs(design.relations) * jnp.where(norms > 0, norms, 1)
    min_loadings = get_precision().eps ** 0.5 * jnp.max(loadings, axis=1)
    is_dependent = jnp.any(loadings > min_loadings[:, None], axis=0)
    involves_constant = jnp.any(jnp.abs(dot(design.relations, design.center)) > min_loadings)
    return model.repeat_for_params(
        jnp.append(involves_constant[None][: int(model.has_constant)], is_dependent)
    )
