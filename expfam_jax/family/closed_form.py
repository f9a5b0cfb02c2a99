"""log Z and its derivatives from a closed form, and their comparison with the integral."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.autodiff import replace_invalid
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Function
from expfam_jax.core.status import Status
from expfam_jax.integration.partition import PartitionResult

# The estimated error of an integral is not a bound, and special functions have errors of their own.
_ERROR_FACTOR = 100
# The number of random etas among which a spot check looks for those with a finite Z.
_CANDIDATE_COUNT = 512


def evaluate_cumulant(name: str, closed_form: Function, eta: Array) -> Array:
    """Compute the field `name` of `PartitionResult` for one eta."""
    value = closed_form(eta)
    if name == "log_partition":
        return value
    if name == "status":
        failure = jnp.where(value > 0, Status.DIVERGENT, Status.INACCURATE)
        return jnp.where(jnp.isfinite(value), Status.OK, failure).astype(jnp.int32)
    if name == "error":
        return jnp.where(jnp.isfinite(value), get_precision().eps * jnp.abs(value), jnp.nan)
    derivative = jax.grad if name == "moments" else jax.hessian
    return jnp.where(jnp.isfinite(value), derivative(closed_form)(eta), jnp.nan)


def evaluate_verified_cumulant(
    name: str, closed_form: Function, eta: Array, integral: PartitionResult
) -> Array:
    """Compute what `evaluate_cumulant` does, but NaN or a failure status where `integral` disagrees.

    Where the integral is inaccurate its fields are NaN, and the closed form is used unchecked.
    """
    detached = jax.lax.stop_gradient((closed_form, eta))
    value, moments, fisher = (evaluate_cumulant(field, *detached) for field in PartitionResult._fields[:3])
    is_divergent = integral.status == Status.DIVERGENT
    allowed_error = compute_allowed_error(integral.error)
    std = jnp.sqrt(jnp.diagonal(integral.fisher))
    # Derivatives are less accurate than values, so they get the square root, in units of `std`.
    allowed_moment_errors = jnp.sqrt(allowed_error) * std + allowed_error * jnp.abs(integral.moments)
    is_inconsistent = (jnp.abs(value - integral.log_partition) > allowed_error) | jnp.any(
        jnp.abs(moments - integral.moments) > allowed_moment_errors
    )
    if name == "fisher":
        is_inconsistent |= jnp.any(jnp.abs(fisher - integral.fisher) > jnp.outer(allowed_moment_errors, std))
    result = evaluate_cumulant(name, closed_form, eta)
    if name == "status":
        return jnp.where(
            is_divergent, integral.status, jnp.where(is_inconsistent, jnp.int32(Status.INACCURATE), result)
        )
    if name == "error":
        return jnp.where(
            is_divergent, jnp.nan, jnp.where(is_inconsistent, jnp.abs(value - integral.log_partition), result)
        )
    sentinel = jnp.where(is_divergent & (name == "log_partition"), jnp.inf, jnp.nan)
    return replace_invalid(result, ~(is_divergent | is_inconsistent), eta, sentinel)


def compute_allowed_error(error: Array) -> Array:
    """Return how far a closed form of log Z may be from an integral that has this estimated error."""
    return _ERROR_FACTOR * (get_precision().tolerance + error)


def build_candidates(size: int) -> np.ndarray:
    """Return random etas of several scales. Half are negative throughout, which often makes Z finite."""
    generator = np.random.default_rng(0)
    shape = _CANDIDATE_COUNT, size
    entries = generator.normal(size=shape) * 10 ** generator.uniform(-1, 0.5, shape)
    entries[::2] = -np.abs(entries[::2])
    return get_precision().to_array(entries)
