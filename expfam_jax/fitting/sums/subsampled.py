"""The fast stage for a large enumerable support. It evaluates phi in blocks, in as few passes as possible."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.execution.devices import get_block_size
from expfam_jax.execution.rows import Merge, WeightedRows
from expfam_jax.family import Family
from expfam_jax.fitting.convex import build_convex_estimate, build_minimization, minimize_loss
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.summaries.data import Moments
from expfam_jax.inference.estimate import Estimate
from expfam_jax.integration.integrand import Integrand
from expfam_jax.solvers.diagnostics import Curvature, combine_null_directions, diagnose_by_spectrum
from expfam_jax.solvers.minimize import Solution
from expfam_jax.solvers.objective import Expansion
from expfam_jax.solvers.problem import MinimizationProblem

# A tile of this many numbers stays in the CPU's cache between the matrix products that read it.
_TILE_SIZE, _MIN_TILE_LENGTH = 2**16, 64
_MIN_POINT_COUNT = 2048
# The size of the subsample for the first Hessian. It is used only if it is `_MIN_STRIDE` times smaller.
_ROWS_PER_STATISTIC, _MIN_SAMPLE_SIZE, _MIN_STRIDE = 160, 4096, 4
_STEPS_PER_HESSIAN, _MAX_HESSIAN_COUNT = 8, 12


def should_subsample(family: Family) -> bool:
    """Return True if the support has enough points for this stage to be faster."""
    return family._closed_form is None and family.support.count >= _MIN_POINT_COUNT


class _Likelihood(NamedTuple):
    """log sum of h exp(eta · (phi - moments)) over some points."""

    integrand: Integrand
    get_points: Callable[[Array, int], Array]
    log_weights: Array
    moments: Array
    hessian: Array | None = None
    """A Hessian to reuse, or None to compute it."""

    def reduce_points(self, function: Callable[[Array, Array], Any], merge: Merge) -> Any:
        """Merge the values of `function(log h, phi - moments)` over tiles of the points."""

        def map_tile(tile: WeightedRows) -> Any:
            x, log_base = self.get_points(tile.to_global_index(0), tile.length), tile.values
            if self.integrand.log_base is not None:
                log_base += jax.vmap(self.integrand.log_base)(x)
            if tile.weights is not None:
                log_base = jnp.where(tile.weights == 0, -jnp.inf, log_base)
            return function(log_base, jax.vmap(self.integrand.statistics)(x) - self.moments)

        tile_length = max(_MIN_TILE_LENGTH, get_block_size(_TILE_SIZE) // len(self.moments))
        return WeightedRows(self.log_weights).reduce_blocks(map_tile, merge=merge, tile_length=tile_length)

    def compute_value(self, eta: Array) -> Array:
        return self.compute_expansion(eta).value

    def compute_expansion(self, eta: Array) -> Expansion:
        def sum_masses(log_base: Array, offsets: Array) -> list[Array]:
            exponents = log_base + dot(offsets, eta)
            masses = jnp.exp(exponents - (max_exponent := jnp.max(exponents, initial=-get_precision().huge)))
            squares = [dot(offsets.T * masses, offsets)] if self.hessian is None else []
            return [max_exponent, jnp.sum(masses), dot(masses, offsets), *squares]

        def merge(first: list[Array], second: list[Array]) -> list[Array]:
            max_exponent = jnp.maximum(first[0], second[0])
            first_scale, second_scale = jnp.exp(first[0] - max_exponent), jnp.exp(second[0] - max_exponent)
            return [
                max_exponent,
                *(first_scale * a + second_scale * b for a, b in zip(first[1:], second[1:], strict=True)),
            ]

        max_exponent, mass, total, *squares = self.reduce_points(sum_masses, merge)
        mean = total / mass
        hessian = squares[0] / mass - jnp.outer(mean, mean) if squares else self.hessian
        return Expansion(max_exponent + jnp.log(mass), mean, hessian)

    def compute_max_projection(self, direction: Array) -> Array:
        """Return the maximum absolute value of `direction · (phi - moments)`."""
        compute_maximum = lambda log_base, offsets: jnp.max(
            jnp.abs(dot(offsets, direction)), where=log_base > -jnp.inf, initial=0
        )
        return self.reduce_points(compute_maximum, jnp.maximum)


class _Iteration(NamedTuple):
    eta: Array
    model: Any
    steps: Any
    index: Any


def fit_by_subsampling(problem: FitProblem, element: tuple[Any, Any]) -> Estimate:
    """Converge on a subsample, step on all the points with its Hessian, and verify with the exact one."""
    unreduced, init = element
    integrand, support = problem.family._integrand, problem.family.support
    reduced = unreduced.reduce_data(integrand)
    data = Moments(reduced.moments, reduced.n, reduced.log_base, reduced.data_error, reduced.row)
    likelihood = _Likelihood(integrand, support._slice_points, support._compute_log_weights(), data.moments)
    sample = _subsample(likelihood)
    variances = jnp.diagonal(sample.compute_expansion(zero := jnp.zeros_like(data.moments)).hessian)
    minimization, eta = build_minimization(likelihood, variances), zero if init is None else init
    limited = problem._replace(max_steps=min(problem.max_steps, 3 * _STEPS_PER_HESSIAN))
    first = minimize_loss(
        limited,
        minimization._replace(objective=sample),
        eta,
        reduced.is_valid,
        decrement_tolerance=None if sample is likelihood else 1e-3,
    )
    eta = jnp.where(first.converged, minimization.to_original(first.params), eta)
    if sample is likelihood:
        last = _Iteration(eta, minimization.build_model(eta), first.steps, 0)
    else:
        last = _refine(problem, minimization, eta, sample, first, reduced.is_valid)
    eta, converged = last.eta + last.model.step, last.model.decrement_squared <= _get_decrement_tolerance()
    curvature = _diagnose_hessian(minimization, likelihood, eta, last.model.hessian)
    solution = first._replace(
        params=eta * minimization.preconditioner.scales,
        value=last.model.value,
        steps=last.steps,
        converged=converged,
    )
    loss = last.model.loss - last.model.decrement_squared / 2
    return build_convex_estimate(problem, minimization, data, solution, curvature, loss=loss)


def _get_decrement_tolerance() -> float:
    """Return the squared decrement below which one exact Newton step reaches the tolerance."""
    return get_precision().tolerance / 10


def _subsample(likelihood: _Likelihood) -> _Likelihood:
    count, size = (
        len(likelihood.log_weights),
        max(_MIN_SAMPLE_SIZE, _ROWS_PER_STATISTIC * len(likelihood.moments)),
    )
    if count < _MIN_STRIDE * size:
        return likelihood
    # Golden-ratio steps are uniformly distributed, and alias no period that the rows may have.
    indices = jnp.asarray(16 + np.sort(np.arange(size) * (5**0.5 - 1) / 2 % 1 * (count - 16)).astype(int))
    points = jax.vmap(lambda start: likelihood.get_points(start, 1)[0])(indices)
    return likelihood._replace(
        get_points=lambda start, block_rows: lax.dynamic_slice_in_dim(points, start, block_rows),
        log_weights=likelihood.log_weights[indices],
    )


def _refine(
    problem: FitProblem,
    minimization: MinimizationProblem,
    eta: Array,
    sample: _Likelihood,
    first: Solution,
    is_valid: Array,
) -> _Iteration:
    """Alternate between cheap steps with the last Hessian, and computing the exact Hessian."""
    limited, likelihood = (
        problem._replace(max_steps=min(problem.max_steps, _STEPS_PER_HESSIAN)),
        minimization.objective,
    )

    def run_iteration(last: tuple[_Iteration, Array]) -> tuple[_Iteration, Array]:
        (eta, _, steps, index), hessian = last
        fixed_hessian = minimization._replace(objective=likelihood._replace(hessian=hessian))
        # If the targets are infeasible on the subsample, its Hessian is not used.
        solution = minimize_loss(
            limited,
            fixed_hessian,
            eta,
            first.converged | (index > 0),
            decrement_tolerance=10 * _get_decrement_tolerance(),
        )
        eta = minimization.to_original(jnp.where(solution.converged, solution.params, solution.state.params))
        hessian = (expansion := likelihood.compute_expansion(eta)).hessian
        return _Iteration(
            eta, minimization.build_model(eta, expansion), steps + solution.steps + 1, index + 1
        ), hessian

    def should_continue(last: tuple[_Iteration, Array]) -> Array:
        _, model, steps, index = last[0]
        return is_valid & (
            (index == 0)
            | (model.decrement_squared > _get_decrement_tolerance())
            & (index < _MAX_HESSIAN_COUNT)
            & (steps < problem.max_steps)
        )

    expansion = sample.compute_expansion(eta)
    first_model = minimization.build_model(eta, expansion)
    return lax.while_loop(
        should_continue, run_iteration, (_Iteration(eta, first_model, first.steps, 0), expansion.hessian)
    )[0]


def _diagnose_hessian(
    minimization: MinimizationProblem, likelihood: _Likelihood, eta: Array, hessian: Array
) -> Curvature:
    """Verify a null direction only if it is a relation that holds at every point, and for the targets."""
    null_direction = combine_null_directions(minimization, eta, hessian)
    curvature = diagnose_by_spectrum(minimization, eta, hessian, hessian)
    offset = get_precision().eps * (
        1 + jnp.max(jnp.abs(likelihood.moments) / minimization.preconditioner.scales)
    )
    is_relation_satisfied = lax.cond(
        curvature.is_rank_deficient,
        lambda: likelihood.compute_max_projection(null_direction) < 1e4 * offset,
        lambda: True,
    )
    max_variance = jnp.max(jnp.diagonal(curvature.inverse) * minimization.preconditioner.scales**2)  # type: ignore[arg-type]
    is_verified = is_relation_satisfied & (
        (offset + get_precision().eps * max_variance**0.5) * max_variance**0.5
        < get_precision().tolerance / 10
    )
    return curvature._replace(is_verified=is_verified)
