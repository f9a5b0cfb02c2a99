"""For a family with one statistic: the eta that has each row's mean, by the shared Newton solver."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import select_tree
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Family
from expfam_jax.solvers import newton
from expfam_jax.solvers.minimize import Solution, advance_solution, init_solution
from expfam_jax.solvers.objective import Expansion

CUMULANT_NAMES = "log_partition", "moments", "fisher"
_MAX_STEP_COUNT = 200
# A mean at the end of its range reaches the strict tolerance in about 35 steps. A row that needs more than
# this is limited by rounding error, and gets the solver's ordinary tolerance.
_STRICT_STEP_COUNT = 50


def match_means(family: Family, means: Array, start: Array) -> tuple[Array, Array]:
    """Minimize A(eta) - eta * mean for each of `means`, with no derivatives. Arrays have shape `(..., 1)`.

    Returns:
        The best eta, which is far out for a mean at the end of its range, and whether it has converged.
    """
    family, targets, start = lax.stop_gradient((family, means.reshape(-1, 1), start.reshape(-1, 1)))
    take_step = lambda last: _advance_rows(
        last, targets, *family._compute_cumulants(CUMULANT_NAMES, last.params)
    )
    last = lax.while_loop(lambda last: jnp.any(_should_continue(last)), take_step, _init_rows(start))
    eta = jnp.where(last.converged[:, None], last.params, last.state.params)
    return eta.reshape(means.shape), last.converged.reshape(means.shape)


def compute_min_losses_on_host(family: Family, means: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Return the minima of `match_means` from a Python loop, which compiles only the rules that it needs."""
    last = jax.device_get(_init_rows(start))
    while _should_continue(last).any():
        last = jax.device_get(
            _advance_rows(last, means, *family._compute_cumulants(CUMULANT_NAMES, last.params))
        )
    return np.where(last.converged, last.value, last.state.value)


def _should_continue(last: Solution) -> Array:
    return ~last.stopped & (last.steps < _MAX_STEP_COUNT)


@cached_jit
def _init_rows(start: Array) -> Solution:
    return jax.vmap(functools.partial(init_solution, newton()))(start)


@cached_jit
@jax.vmap
def _advance_rows(
    last: Solution, mean: Array, log_partition: Array, moment: Array, fisher: Array
) -> Solution:
    precision, product = get_precision(), (last.params * mean)[0]
    current = advance_solution(
        newton(),
        last,
        Expansion(log_partition - product, moment - mean, fisher),
        (mean - moment) / fisher[0],
        decrement_tolerance=precision.step_tolerance**2 / jnp.where(last.steps < _STRICT_STEP_COUNT, 100, 1),
        value_noise=64 * precision.eps * jnp.abs(product),
    )
    return select_tree(last.stopped, last, current)
