"""The start of the robust stage of a regression, and the coordinates in which it steps."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.regression.data import Data
from expfam_jax.regression.linalg import compute_inverse_factor, make_positive_definite
from expfam_jax.regression.model import Model
from expfam_jax.regression.objective import GLMProblem, MeanLoss, build_problem, build_scaling
from expfam_jax.solvers.penalties import compute_ridge_curvature
from expfam_jax.solvers.preconditioning import Whitening


def build_robust_problem(loss: MeanLoss) -> GLMProblem:
    """Normalize `loss`, standardize it by the Hessian at a guess, and center it on the best start."""
    model, data, eps = loss.model, loss.data, get_precision().eps
    dispersion = model.response.guess_dispersion(data.sample)
    loss = loss._replace(normalizer=dispersion * data.n)
    start, information = loss.guess_coefficients()
    information /= loss.normalizer
    if model.regularizer is None:
        whitening = Whitening(start, compute_inverse_factor(make_positive_definite(information)))
        problem = build_problem(loss, whitening, relative_damping=4 * model.param_count * eps)
    else:
        units = model.repeat_for_params(jnp.pad(loss.design.transform, (int(model.has_constant), 0)))
        regularizer = model.regularizer.rescale_penalty(units, 1 / dispersion)
        scaling = build_scaling(
            jnp.diagonal(information) + compute_ridge_curvature(regularizer, start), start
        )
        # A lasso allows dependent columns, so the damping must exceed the rounding error of the Hessian.
        problem = build_problem(loss, scaling, regularizer=regularizer, relative_damping=eps**0.75)
    if model.response.needs_integration and data.offset is None and data.init is None:
        return problem  # All the starts are equal.
    starts = jnp.concatenate([start[None], _build_other_starts(loss)])
    values = lax.map(lambda origin: _set_origin(problem, origin).compute_value(0 * origin), starts)
    return _set_origin(problem, starts[jnp.argmin(jnp.where(jnp.isfinite(values), values, jnp.inf))])


def _set_origin(problem: GLMProblem, origin: Array) -> GLMProblem:
    return problem._replace(preconditioner=problem.preconditioner._replace(origin=origin))


def _build_other_starts(loss: MeanLoss) -> Array:
    """The guess may give an invalid z. A constant does not, if it compensates for the most extreme offset."""
    model, data = loss.model, loss.data
    constant_z = model.response.compute_pooled_predictor(data.sample)
    if not model.has_intercept:
        starts = loss.guess_coefficients(constant_z)[0][None]
    else:
        shifts = jnp.zeros((1, 1))
        if data.offset is not None:
            shifts = data.reduce_blocks(_summarize_offsets, model, merge=_merge_offset_summaries)
        to_params = lambda z: model.select_params(jnp.pad(z, (0, model.free_mask.size - len(z))))
        starts = jax.vmap(to_params)(constant_z - shifts)
    if data.init is None:
        return starts
    return jnp.concatenate([starts, dot(loss.build_maps()[1], data.init)[None]])


def _summarize_offsets(model: Model, data: Data) -> Array:
    """Return a typical offset, the minimum and the maximum."""
    return jnp.stack([reduce(model.get_offsets(data), axis=1) for reduce in (jnp.mean, jnp.min, jnp.max)])


def _merge_offset_summaries(first: Array, second: Array) -> Array:
    return jnp.stack([first[0], jnp.minimum(first[1], second[1]), jnp.maximum(first[2], second[2])])
