"""The searches of the real coordinates for the modes of the target, and for mass that the chains miss."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.status import Status
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.sampling.chains.densities import TargetDensity, temper_log_density
from expfam_jax.sampling.chains.encoding import ChainState

_ASCENT_STEPS = 400
# The factors of a coordinate's step when its derivative keeps its sign, and when the sign changes.
_STEP_GROWTH, _STEP_SHRINKAGE = 1.3, 0.5
# A mode is dropped if its log density is below the highest by this much in total, plus this much for each
# coordinate. It could hold mass only if it were wider by a factor of e^5 in every direction.
_MAX_DEFICIT, _MAX_DEFICIT_PER_COORDINATE = 30, 5
# A point of a ray is significant if its log mass is at most this far below the chains' median log density.
_MAX_TAIL_DEFICIT = 2


@cached_jit(static_argnums=2)
def find_modes(target: TargetDensity, key: Array, count: int) -> tuple[ChainState, Array]:
    """Return `count` states near the modes, by ascent from many scales, and True if one is unbounded."""
    keys, eps = jax.random.split(key), get_precision().eps
    state = target.draw_reference_states(keys[0], count, 10 ** np.linspace(-1, 3, count))

    def take_rprop_step(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Use only the signs of the gradient, so that no scale needs to be known."""
        u, steps, last_signs = carry
        gradient = jax.grad(lambda u: jnp.sum(target.compute_log_density(state._replace(coordinates=u))))(u)
        signs = jnp.sign(jnp.nan_to_num(gradient))
        agreement = signs * last_signs
        steps *= jnp.where(agreement > 0, _STEP_GROWTH, jnp.where(agreement < 0, _STEP_SHRINKAGE, 1))
        # Beyond the floating-point range the gradient is 0 or NaN, so the coordinate is halved.
        return jnp.where(signs == 0, u / 2, u + signs * steps), steps, jnp.where(agreement < 0, 0, signs)

    u = lax.fori_loop(
        0,
        _ASCENT_STEPS,
        take_rprop_step,
        (state.coordinates, (1 + jnp.abs(state.coordinates)) / 10, 0 * state.coordinates),
    )[0]
    log_densities = temper_log_density(
        jnp.ones(()), target.compute_log_density(state._replace(coordinates=u))
    )
    is_kept = log_densities >= jnp.max(log_densities) - _MAX_DEFICIT - _MAX_DEFICIT_PER_COORDINATE * len(u)
    replacements = jax.random.choice(keys[1], count, (count,), p=is_kept / jnp.sum(is_kept))
    indices = jnp.where(is_kept, np.arange(count), replacements)
    is_unbounded = ~(jnp.max(log_densities) < eps**-1) | jnp.any(is_kept & (jnp.abs(u) > eps**-1.5))
    return ChainState(state.site_states[:, indices], u[:, indices]), is_unbounded


@cached_jit
def check_rays(target: TargetDensity, state: ChainState) -> Array:
    """Evaluate the target on the rays from the reference's center through the chains, and return a `Status`.

    It is INACCURATE if there is mass beyond the chains, and DIVERGENT if that extends to the end of a ray.
    """
    center, precision = target.reference.center[:, None], get_precision()
    offsets = state.coordinates - center
    radii = jnp.linalg.norm(dot(target.reference.whitening, offsets), axis=0)
    min_radius = jnp.maximum(2 * jnp.max(radii), 6 * len(offsets) ** 0.5)
    median_log_density = jnp.median(target.compute_log_density(state))

    def compute_log_masses(multiple: Array) -> Array:
        u = center + offsets * (multiple * min_radius / radii)
        return target.compute_log_density(state._replace(coordinates=u)) + jnp.log(multiple)

    log_masses = lax.map(
        compute_log_masses, precision.to_array(1.5 ** np.arange(-0.8 * np.log(precision.eps)))
    )
    last_indices = len(log_masses) - 1 - jnp.argmax(log_masses[::-1] > -jnp.inf, axis=0)
    is_significant = log_masses > median_log_density - _MAX_TAIL_DEFICIT
    is_divergent = jnp.any(jnp.take_along_axis(is_significant, last_indices[None], axis=0))
    status = jnp.where(jnp.any(is_significant), Status.INACCURATE, Status.OK)
    return jnp.where(is_divergent, Status.DIVERGENT, status)
