"""log Z with its derivatives, and draws, from a mesh of boxes."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.autodiff import attach_expansion
from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.data.keys import convert_to_threefry
from expfam_jax.execution.vectorize import make_sequential
from expfam_jax.integration.integrand import Integrand, compute_exponent
from expfam_jax.integration.search.program import trace_program
from expfam_jax.integration.space import cells, moving_jumps
from expfam_jax.integration.space.cells import Box
from expfam_jax.integration.space.limits import check_size_limit
from expfam_jax.integration.space.mesh import BLOCK_SIZE, Mesh, index_tree, locate_breakpoints, refine_mesh
from expfam_jax.integration.space.modes import AffineMap, LogDensity
from expfam_jax.supports import CoordinateKind
from expfam_jax.supports.coordinates import CoordinateSystem

# Between the nodes of a resolved box, the log density exceeds their maximum by less than this.
_LOG_ENVELOPE_MARGIN = 0.5


class Cubature(NamedTuple):
    """The integral at one eta, on a mesh that was refined for it."""

    integrand: Integrand
    eta: Array
    mesh: Mesh

    @classmethod
    def from_integrand(cls, integrand: Integrand, eta: Array, first_statistic: int = 0) -> "Cubature":
        """Refine a mesh for log Z and for the moments of the statistics from index `first_statistic` on."""
        check_size_limit(integrand.support)
        detached = lax.stop_gradient((integrand, eta))
        return cls(
            integrand,
            detached[1],
            make_sequential(functools.partial(refine_mesh, first_statistic))(*detached),
        )

    @property
    def probabilities(self) -> Array:
        """The fraction of the mass in each cell."""
        return jnp.exp(self.mesh.cells.estimate.log_mass - self.mesh.log_total)

    def compute_cumulants(self) -> tuple[Array, Array, Array]:
        """Return log Z, and the mean and covariance of the statistics."""
        estimate, probabilities = self.mesh.cells.estimate, self.probabilities
        origin = estimate.mean[jnp.argmax(probabilities)]
        mean = origin + dot(probabilities, estimate.mean - origin)
        offsets = estimate.mean - mean
        within = jnp.sum(probabilities[:, None, None] * estimate.covariance, axis=0)
        return self.mesh.log_total, mean, within + dot(offsets.T * probabilities, offsets)

    def log_partition(self, eta: Array) -> Array:
        """Return log Z. Only derivatives other than the first two in `eta` evaluate the nodes again."""
        cumulants = self.compute_cumulants()
        value = attach_expansion(cumulants, _compute_log_partition, eta, self)
        if not trace_program(self.integrand.functions, self.integrand.support)[0].discontinuities:
            return value
        problem = moving_jumps.Problem(self.eta, self.mesh, jnp.sqrt(jnp.abs(jnp.diagonal(cumulants[2]))))
        mass_sentinel, moment_sentinel = moving_jumps.build_sentinels(self.integrand, problem)
        return value + mass_sentinel + moment_sentinel * jnp.expm1(jnp.sum(eta - lax.stop_gradient(eta)))

    def draw(self, key: Array, count: int) -> Array:
        """Draw `count` independent points, by rejection from a density that is constant on each box."""
        key = convert_to_threefry(key)
        system, (box, estimate, *_) = CoordinateSystem(self.integrand.support), self.mesh.cells
        upper_bounds = jnp.where(
            self.probabilities > get_precision().eps, estimate.max_value + _LOG_ENVELOPE_MARGIN, -jnp.inf
        )
        totals = jnp.cumsum(
            jax.nn.softmax(upper_bounds + jnp.sum(jnp.log(box.sides[:, 1] - box.sides[:, 0]), axis=1))
        )

        def propose(key: Array) -> tuple[Array, Array]:
            uniform = jax.random.uniform(key, (system.dimension + 2,), totals.dtype)
            cell = jnp.searchsorted(totals, (1 - uniform[0]) * totals[-1])
            state_index, (low, high) = index_tree(box, cell)
            t = low + (high - low) * uniform[2:]
            t = jnp.where(
                system.get_axis_mask(CoordinateKind.INTEGER), jnp.minimum(jnp.floor(t), high - 1), t
            )
            density = LogDensity(self.integrand, self.eta, state_index)
            evaluation = cells.evaluate_density(
                density, index_tree(self.mesh.affine_maps, state_index), t[:, None]
            )
            return evaluation.x[0], jnp.log(uniform[1]) < evaluation.values[0] - upper_bounds[cell]

        def append_draws(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            draws, used_count, iteration = state
            keys = jax.random.split(jax.random.fold_in(key, iteration), min(16 * count + 64, 4096))
            x, is_accepted = jax.vmap(propose)(keys)
            indices = jnp.where(is_accepted, used_count + jnp.cumsum(is_accepted) - 1, count)
            return draws.at[indices].set(x, mode="drop"), used_count + jnp.sum(is_accepted), iteration + 1

        def should_continue(state: tuple[Array, Array, Array]) -> Array:
            return (state[1] < count) & (state[2] < 1000 + 10 * state[1])

        empty = jnp.full((count, *system.support.event_shape), jnp.nan, totals.dtype)
        return lax.while_loop(should_continue, append_draws, (empty, jnp.zeros((), int), jnp.zeros((), int)))[
            0
        ]


def _compute_log_partition(eta: Array, cubature: Cubature) -> Array:
    """Return log Z from the nodes in blocks, expanded about the mean so that derivatives do not cancel."""
    integrand, detached_eta, mesh = cubature.integrand, *lax.stop_gradient(cubature[1:])
    system = CoordinateSystem(integrand.support)
    log_total, mean, _ = lax.stop_gradient(cubature.compute_cumulants())
    negligible = log_total + math.log(get_precision().tiny) / 4

    def sum_box(integrand: Integrand, eta: Array, box: Box) -> Array:
        affine_map = index_tree(mesh.affine_maps, box.state_index)
        t, weights = cells.build_nodes(
            system, affine_map, _attach_face_derivatives(integrand, affine_map, box)
        )
        values = cells.evaluate_density(
            *lax.stop_gradient((LogDensity(integrand, detached_eta, box.state_index), affine_map, t))
        ).values
        # A node with negligible mass is replaced by the mode, since phi or its derivatives may overflow.
        is_active = values > negligible
        peak = cells.map_to_t(system, affine_map, affine_map.center[:, None])
        density = LogDensity(integrand, detached_eta, box.state_index)
        integrand_values = cells.evaluate_density(
            density, affine_map, jnp.where(is_active, t, lax.stop_gradient(peak))
        ).integrand_values
        integrand_values = jnp.where(is_active, integrand_values, 0)
        values = (
            compute_exponent(detached_eta, integrand_values)
            + dot(eta - detached_eta, integrand_values[1:] - mean[:, None])
            - log_total
        )
        return jnp.sum(weights * jnp.exp(jnp.where(is_active, values, -jnp.inf)))

    @jax.checkpoint
    def sum_block(start: Array) -> Array:
        def sum_boxes() -> Array:
            index = start + jnp.arange(BLOCK_SIZE)
            boxes = index_tree(mesh.cells.box, jnp.minimum(index, mesh.used_count - 1))
            return jnp.sum(
                jnp.where(
                    index < mesh.used_count, jax.vmap(sum_box, (None, None, 0))(integrand, eta, boxes), 0
                )
            )

        return lax.cond(start < mesh.used_count, sum_boxes, lambda: jnp.zeros((), eta.dtype))

    total = jnp.sum(lax.map(sum_block, jnp.arange(0, len(mesh.cells.axis), BLOCK_SIZE)))
    return log_total + dot(eta - detached_eta, mean) + jnp.log(total)


def _attach_face_derivatives(integrand: Integrand, affine_map: AffineMap, box: Box) -> Box:
    """Return `box`, in which each face that lies on a breakpoint has that breakpoint's derivatives."""
    sides = box.sides
    for axis, breakpoints in locate_breakpoints(integrand, affine_map).items():
        t = breakpoints[::-1]  # so that a traced jump takes precedence over a declared breakpoint
        is_on_breakpoint = jnp.abs(sides[:, axis, None] - t) <= 16 * get_precision().eps * (
            1 + jnp.abs(sides[:, axis, None])
        )
        sources = jnp.where(jnp.any(is_on_breakpoint, axis=1), t[jnp.argmax(is_on_breakpoint, axis=1)], 0)
        sides = sides.at[:, axis].add(sources - lax.stop_gradient(sources))
    return box._replace(sides=sides)
