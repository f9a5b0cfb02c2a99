"""log Z and its derivatives for a batch of etas: by a closed form, a fast rule or adaptive integration."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from expfam_jax.core.autodiff import attach_expansion
from expfam_jax.core.pytree import Batched, get_ndims, infer_core_ndims, is_traced
from expfam_jax.core.status import Status
from expfam_jax.data.arrays import Numbers
from expfam_jax.execution.batching import Stage, is_transformed, run_stages, to_jax_array
from expfam_jax.execution.partitioning import run_partitioned
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family.closed_form import build_candidates, evaluate_cumulant, evaluate_verified_cumulant
from expfam_jax.integration import partition
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.line import fast
from expfam_jax.integration.partition import PartitionResult
from expfam_jax.supports import Line, Sites

if TYPE_CHECKING:
    from expfam_jax.family.family import Family

# With more statistics, a Fisher matrix that was not requested would cost more than the fast rule saves.
_MAX_FAST_RULE_SIZE = 24
# The number of etas at which a closed form must agree with a multivariate integral, and the number tried.
_SPOT_CHECK_COUNT = 4
_MAX_SPOT_CHECK_ATTEMPTS = 16
# With more statistics, a Fisher matrix that was not requested costs more than a shared program saves.
_MAX_SHARED_PROGRAM_SIZE = 8


def dispatch_cumulants(
    family: "Family", names: tuple[str, ...], eta: Any, extra_breakpoints: Array | None
) -> list[Array]:
    """Compute the fields `names` of `PartitionResult`, by the first method that applies to `family`."""
    if family._has_verifiable_closed_form and ("status" in names or not family._is_spot_checked):
        return _compute_verified_cumulants(
            names, family, eta, _compute_partition(family, eta, extra_breakpoints)
        )
    if family._closed_form is not None:
        return list(_compute_cumulants(names, family, eta, extra_breakpoints))
    located = family._locate_features()
    is_shared_integrand = extra_breakpoints is None and not family._batch_shape
    if is_shared_integrand and eta.size and _can_use_fast_rule(integrand := located._integrand, family.size):
        return _compute_staged_cumulants(names, integrand, eta)
    # Integration takes seconds to compile, so eager calls share one program that computes every field.
    is_sum = family.support.is_enumerable or isinstance(family.support, Sites)
    shares_program = not is_sum and family.size <= _MAX_SHARED_PROGRAM_SIZE and not is_traced((family, eta))
    computed_names = PartitionResult._fields if shares_program else names
    values = _compute_cumulants(computed_names, located, eta, extra_breakpoints)
    return [values[computed_names.index(name)] for name in names]


def _compute_partition(family: "Family", eta: Any, extra_breakpoints: Array | None) -> PartitionResult:
    """Compute every field by integration, without the user's closed form and without derivatives."""
    located = family._locate_features()
    integrand = located._user_integrand
    core_ndims = located._core_ndims[: len(jax.tree.leaves(integrand))] + get_ndims(located._features)
    plain = located._replace(_user_closed_form=None, _core_ndims=core_ndims, _is_spot_checked=False)
    if is_traced((plain, eta, extra_breakpoints)):
        plain, eta, extra_breakpoints = jax.lax.stop_gradient((plain, eta, extra_breakpoints))
    return PartitionResult(*plain._compute_cumulants(PartitionResult._fields, eta, extra_breakpoints))


@cached_jit(static_argnums=0)
def _compute_cumulants(
    names: tuple[str, ...], family: "Family", eta: Array, extra_breakpoints: Array | None
) -> tuple[Array, ...]:
    def compute_element(family: "Family", eta: Array, extra_breakpoints: Array | None) -> tuple[Array, ...]:
        if family._closed_form is None:
            return partition.compute_fields(names, family._integrand, eta, extra_breakpoints)
        return tuple(evaluate_cumulant(name, family._closed_form, eta) for name in names)

    return vectorize(compute_element, family, Batched(eta, 1), Batched(extra_breakpoints, 1))


@cached_jit(static_argnums=0)
def _compute_verified_cumulants(
    names: tuple[str, ...], family: "Family", eta: Array, integral: PartitionResult
) -> list[Array]:
    def compute_element(family: "Family", eta: Array, integral: PartitionResult) -> list[Array]:
        return [evaluate_verified_cumulant(name, family._user_closed_form, eta, integral) for name in names]

    core_ndims = infer_core_ndims(integral, integral.log_partition)
    return vectorize(compute_element, family, Batched(eta, 1), Batched(integral, core_ndims))


def is_closed_form_confirmed(family: "Family") -> bool:
    """Return whether the user's closed form agrees with the integral at a few etas that have a finite Z."""
    if is_transformed(family):
        return False
    candidates = build_candidates(family.size)
    fisher = np.asarray(_compute_cumulants(("fisher",), family, candidates, None)[0])
    is_finite = np.isfinite(fisher).all(axis=(1, 2))
    valid_etas = candidates[is_finite][np.linalg.eigvalsh(fisher[is_finite])[:, 0] > 0]
    agreement_count = 0
    for eta in valid_etas[:_MAX_SPOT_CHECK_ATTEMPTS]:
        integral = _compute_partition(family, eta, None)
        if integral.status == Status.OK:
            if _compute_verified_cumulants(("status",), family, eta, integral)[0] != Status.OK:
                return False
            if (agreement_count := agreement_count + 1) == _SPOT_CHECK_COUNT:
                return True
    return False


def _can_use_fast_rule(integrand: Integrand, size: int) -> bool:
    """Return whether the fast rule can succeed for `size` statistics: on a line, with no breakpoints."""
    support = integrand.support
    is_smooth = integrand.breakpoints is None
    return (
        isinstance(support, Line) and not support.is_enumerable and is_smooth and size <= _MAX_FAST_RULE_SIZE
    )


def _compute_staged_cumulants(names: tuple[str, ...], integrand: Integrand, eta: Numbers) -> list[Array]:
    """Try the fast rule for a batch of etas on one line, and use an adaptive mesh where it fails."""
    values = run_partitioned(_bind_names(names), integrand, Batched(eta, 1))
    return list(map(to_jax_array, values))


@functools.cache
def _bind_names(names: tuple[str, ...]) -> Callable[..., list[Array]]:
    """Return the same function for equal `names`, since compiled programs are cached by its identity."""
    return functools.partial(_run_stages, names)


def _run_stages(names: tuple[str, ...], integrand: Integrand, batch: Batched) -> list[Array]:
    eta = batch.value
    shape, rows = eta.shape[:-1], eta.reshape(-1, eta.shape[-1])
    stages = (
        Stage(fast.integrate_on_fixed_rule, fast.NODE_COUNT * (rows.shape[1] + 1)),
        Stage(_integrate_on_mesh, None),
    )
    cumulants = run_stages(stages, integrand, rows)
    if is_traced((integrand, eta)):
        cumulants = _attach_derivatives(names, integrand, rows, cumulants)
    return [value.reshape(shape + value.shape[1:]) for value in (getattr(cumulants, name) for name in names)]


def _integrate_on_mesh(integrand: Integrand, eta: Array) -> PartitionResult:
    return PartitionResult(*partition.compute_fields(PartitionResult._fields, integrand, eta, None))


def _compute_cumulant_on_mesh(name: str, eta: Array, integrand: Integrand) -> Array:
    return partition.compute_fields((name,), integrand, eta, None)[0]


@cached_jit(static_argnums=0)
def _attach_derivatives(
    names: tuple[str, ...], integrand: Integrand, rows: Array, cumulants: PartitionResult
) -> PartitionResult:
    """Attach each cumulant as the derivative in eta of the previous one. Other derivatives use a mesh."""

    def attach_element(eta: Array, cumulants: PartitionResult) -> PartitionResult:
        differentiable: dict[str, Any] = {
            name: attach_expansion(
                cumulants[order:3], functools.partial(_compute_cumulant_on_mesh, name), eta, integrand
            )
            for order, name in enumerate(PartitionResult._fields[:3])
            if name in names
        }
        return cumulants._replace(**differentiable)

    return jax.vmap(attach_element)(rows, cumulants)
