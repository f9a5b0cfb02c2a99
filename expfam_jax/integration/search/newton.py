"""Newton's method on finite differences, which gives the position and the shape of many minima at once."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from expfam_jax.core.precision import get_precision
from expfam_jax.tracing.intervals.interval import Interval

MAX_ASPECT_RATIO = 300
"""A ridge is listed as a peak that is this many times longer than it is wide."""

_MAX_NEWTON_STEPS = 24
# The search covers |u| up to 1 / eps. A start that goes this many times as far has diverged.
_MAX_OVERSHOOT = 4
_STEP_MULTIPLES = np.array([0, 0.003, 0.05, 0.3, 1, 3, 12])


class _Iterate(NamedTuple):
    u: Any
    basis: Any
    """Rows of steps in u, over each of which the objective changes by about its unit."""
    values: Any
    whitening: Any
    is_minimum: Any
    step_count: Any


def minimize(
    xp: Any,
    evaluate: Callable[[Any, Any], Any],
    objectives: Any,
    is_relative: Any,
    limits: Interval,
    u: Any,
    basis: Any,
) -> tuple[Any, Any, Any]:
    """Iterate from each point `u`, whose axes are the objective, the start and the coordinate.

    Returns:
        The last points, their values or inf where they are no minima, and their whitening matrices.
    """
    state = _Iterate(u, basis, xp.zeros_like(u[..., 0]), basis, xp.zeros(u.shape[:-1], bool), 0)
    if xp is np:
        state = _iterate_on_host(evaluate, objectives, is_relative, limits, state)
    else:
        state = lax.while_loop(
            lambda state: ~xp.all(state.is_minimum) & (state.step_count < _MAX_NEWTON_STEPS),
            functools.partial(
                _take_newton_step, xp, functools.partial(evaluate, objectives), is_relative, limits
            ),
            state,
        )
    return state.u, xp.where(state.is_minimum, state.values, math.inf), state.whitening


def _iterate_on_host(
    evaluate: Callable[[Any, Any], Any], objectives: Any, is_relative: Any, limits: Interval, start: _Iterate
) -> _Iterate:
    """Each step takes only the starts that are distinct, have not converged and are in range."""
    arrays = [np.array(array) for array in start[:-1]]
    is_repeat = np.tril(np.all(start.u[:, :, None] == start.u[:, None], axis=-1), -1).any(axis=-1)
    rows, columns = np.nonzero(~is_repeat)
    for step_count in range(_MAX_NEWTON_STEPS):
        if not len(rows):
            break
        last = _Iterate._make([*(array[rows, columns, None] for array in arrays), step_count])
        new = _take_newton_step(
            np, functools.partial(evaluate, objectives[rows]), is_relative[rows], limits, last
        )
        for array, update in zip(arrays, new, strict=False):
            array[rows, columns] = update[:, 0]
        is_outside = np.abs(new.u).max(axis=-1) > _MAX_OVERSHOOT / get_precision().eps
        is_active = ~(new.is_minimum | is_outside)[:, 0]
        rows, columns = rows[is_active], columns[is_active]
    return _Iterate._make([*arrays, 0])


def compute_units(xp: Any, is_relative: Any, values: Any) -> Any:
    """Return how far each objective rises over the width of a minimum at which it has `values`."""
    eps, tiny = get_precision().eps, get_precision().tiny
    return xp.where(is_relative, xp.abs(values), xp.maximum(1, eps**0.4 * xp.abs(values))) + tiny**0.4


def compute_min_length(xp: Any, u: Any) -> Any:
    """Return the shortest step from each point `u` that rounding allows."""
    return 64 * get_precision().eps * xp.max(xp.abs(u), axis=-1, keepdims=True) + get_precision().tiny ** 0.2


def _take_newton_step(
    xp: Any, evaluate: Callable[[Any], Any], is_relative: Any, limits: Interval, last: _Iterate
) -> _Iterate:
    eps, dimension = get_precision().eps, last.u.shape[-1]
    offsets, to_gradient, to_hessian = build_stencil(dimension)
    values = evaluate(last.u[..., None, :] + offsets @ last.basis)
    value, changes = values[..., 0], values - values[..., :1]
    is_finite = xp.all(xp.isfinite(changes), axis=-1)
    changes = xp.where(is_finite[..., None], changes, 0)
    unit = compute_units(xp, is_relative, value)
    unit = xp.where(is_finite, unit, 1)
    curvatures, axes = xp.linalg.eigh(
        (changes @ to_hessian).reshape(last.basis.shape) / unit[..., None, None]
    )
    directions = axes.swapaxes(-1, -2) @ last.basis
    slopes = ((changes @ to_gradient)[..., None, :] @ axes)[..., 0, :] / unit[..., None]
    sizes = xp.maximum(
        xp.abs(curvatures), eps**0.4 * xp.max(xp.abs(curvatures), axis=-1, keepdims=True) + eps**2
    )
    newton = -xp.sum((slopes / sizes)[..., None] * directions, axis=-2)
    trials = last.u[..., None, :] + get_precision().to_array(_STEP_MULTIPLES)[:, None] * newton[..., None, :]
    trials = xp.clip(trials, *limits)
    best = xp.argmin(evaluate(trials), axis=-1)
    u = xp.take_along_axis(trials, best[..., None, None], axis=-2)[..., 0, :]

    # The next steps lie along the principal axes, and are a width long as far as rounding allows.
    scales = xp.where(is_finite[..., None], xp.clip(1 / xp.sqrt(sizes), 1e-4, 30), 1e-2)
    _, lengths, principal = xp.linalg.svd(scales[..., None] * directions)
    min_length = compute_min_length(xp, u)
    widths = xp.clip(xp.minimum(lengths, MAX_ASPECT_RATIO * lengths[..., -1:]), min_length, 1 / eps)
    is_resolved = (curvatures[..., -1] > 0.1) & (curvatures[..., -1] < 10) | (
        widths[..., -1] <= min_length[..., 0]
    )
    is_stationary = (xp.sum(slopes**2 / sizes, axis=-1) < 0.1) | (best == 0)
    is_minimum = is_finite & is_resolved & is_stationary & (curvatures[..., 0] > -0.01 * curvatures[..., -1])
    new = _Iterate(u, widths[..., None] * principal, value, principal / widths[..., None], is_minimum, 0)
    kept = [
        xp.where(last.is_minimum.reshape(value.shape + (1,) * (old.ndim - 2)), old, array)
        for old, array in zip(last[:-1], new, strict=False)
    ]
    return _Iterate(*kept, last.step_count + 1)  # type: ignore[call-arg]


def build_stencil(dimension: int) -> list[np.ndarray]:
    """Return offsets, and the matrices from changes there to the gradient and to the flattened Hessian."""
    return list(map(get_precision().to_array, _compute_stencil(dimension)))


@functools.cache
def _compute_stencil(dimension: int) -> list[np.ndarray]:
    identity = np.eye(dimension)
    half = np.array([*identity, *(a + b for a, b in itertools.combinations(identity, 2))])
    offsets = np.concatenate([np.zeros((1, dimension)), half, -half])
    products = (offsets[:, :, None] * offsets[:, None, :]).reshape(len(offsets), -1) / 2
    return [offsets, *(np.linalg.pinv(matrix).T for matrix in (offsets, products))]
