"""log Z and the entropy by annealed importance sampling, each with its error."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.status import Status
from expfam_jax.data.keys import read_key
from expfam_jax.data.types import NamedValues
from expfam_jax.execution.batching import to_jax_array
from expfam_jax.execution.progress import show_progress
from expfam_jax.family import Distribution, Family
from expfam_jax.fitting.approximate.arguments import read_settings, require_eager
from expfam_jax.fitting.approximate.distribution import ApproximateDistribution
from expfam_jax.inference.errors import FitError
from expfam_jax.inference.estimate import Estimate
from expfam_jax.inference.estimators import MatrixFreeEstimator
from expfam_jax.inference.log_partition import LogPartition
from expfam_jax.integration.discrete.sums import find_sums
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.space.limits import is_within_size_limit
from expfam_jax.sampling.chains.annealing import AnnealingRun, TemperaturePath, run_annealing
from expfam_jax.sampling.chains.kernels import SWEEPS_PER_CALL, run_annealing_sweeps
from expfam_jax.sampling.chains.sampler import Sampler
from expfam_jax.sampling.chains.settings import MCMC

# The target variance of the log weights, and the maximum at which their standard error is valid.
_TARGET_VARIANCE, _MAX_VARIANCE = 0.5, 1.0


def estimate_log_partition(
    family: Family,
    eta: NamedValues,
    key: Array,
    *,
    tolerance: float = 0.02,
    method: MCMC | str = "mcmc",
    throw: bool = True,
) -> LogPartition:
    """Estimate log Z and the entropy by annealed importance sampling, where no exact method applies.

    Args:
        family: one family, not a batch.
        eta: the natural parameters, of shape `(*batch, size)`.
        key: a JAX random key.
        tolerance: the standard error of log Z to aim for. Halving it takes four times as long.
        method: an `ef.MCMC`, to set the number of chains or sweeps.
        throw: whether a single failure raises `FitError`.

    Returns:
        A `LogPartition` with both estimates and their standard errors, each of shape `batch`.

    Raises:
        FitError: if `throw` is true and the estimate for a single `eta` failed.
        TypeError: if `family` is not one `Family`, or under `jit`, `vmap` or `grad`.
        ValueError: if `tolerance` is not positive, or if `eta` or `method` is invalid.

    Examples:
        >>> ring = ef.Family(lambda s: s @ jnp.roll(s, 1), ef.Spins(40))
        >>> result = ef.estimate_log_partition(ring, 0.5, jax.random.key(0))
        >>> print(abs(result.value - 40 * jnp.log(2 * jnp.cosh(0.5))) < 4 * result.stderr < 0.1)
        True
    """
    require_eager("estimate_log_partition", family, eta, key)
    settings, key, etas = read_settings(method), read_key(key), np.asarray(family._as_eta(eta))
    if not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be positive, but is {tolerance}.")
    results = [
        _estimate_element(family, row, jax.random.fold_in(key, index), tolerance, settings)
        for index, row in enumerate(etas.reshape(-1, family.size))
    ]
    result = LogPartition(
        *(jnp.array(values).reshape(etas.shape[:-1]) for values in zip(*results, strict=True))
    )
    if throw and etas.ndim == 1 and not result.ok:
        raise FitError(result)
    return result


def _build_failure(status: Status) -> LogPartition:
    return LogPartition(np.inf if status == Status.DIVERGENT else np.nan, np.nan, np.nan, np.nan, int(status))


def _estimate_element(
    family: Family, eta: np.ndarray, key: Array, tolerance: float, settings: MCMC
) -> LogPartition:
    if not np.isfinite(eta).all():
        return _build_failure(Status.INACCURATE)
    with show_progress("log Z", "sweeps") as progress:
        sampler = Sampler(
            family._structured_integrand, eta, key, dataclasses.replace(settings, tempering=False), progress
        )
        if (status := sampler.initialize_chains()) != Status.OK:
            return _build_failure(status)
        path, steps = TemperaturePath.from_power_law(), 4 * SWEEPS_PER_CALL
        log_weights: list[np.ndarray] = []
        exponents: list[np.ndarray] = []
        while progress.done + steps <= settings.max_sweeps:
            progress.set_remaining(steps)
            result = run_annealing(sampler.target, path, steps, sampler.chains, sampler.split_key(), progress)
            finite = result.log_weights[np.isfinite(result.log_weights)]
            if len(finite) < 16 or not np.all(result.log_weights < np.inf):
                return _build_failure(Status.INACCURATE)
            # Only a pass whose length was fixed beforehand counts, so that the choice of length adds no bias.
            if steps > 4 * SWEEPS_PER_CALL and np.var(finite) <= _MAX_VARIANCE * (1 + len(log_weights)):
                log_weights.append(result.log_weights)
                exponents.append(_sample_exponents(sampler, result.state, steps // 16).mean(axis=0))
                if (estimate := _pool_passes(log_weights, exponents)).stderr <= tolerance:
                    break
            else:
                growth = np.clip(np.var(finite) / _TARGET_VARIANCE, 1.5, 8)
                path, steps = result.path, SWEEPS_PER_CALL * math.ceil(steps * growth / SWEEPS_PER_CALL)
                log_weights, exponents = [], []
        if not log_weights or _has_missed_mode(sampler, result):
            return _build_failure(Status.INACCURATE)
        return estimate


def _sample_exponents(sampler: Sampler, state: Any, sweeps: int) -> np.ndarray:
    """Return the log densities of the chains at `state`, over further `sweeps` at the target density."""
    rows = []
    for _ in range(math.ceil(sweeps / SWEEPS_PER_CALL)):
        state, _, exponents = run_annealing_sweeps(
            sampler.target, state, np.ones(SWEEPS_PER_CALL + 1, sampler.ladder.dtype), sampler.split_key()
        )
        rows.append(np.asarray(exponents, float))
    return np.concatenate(rows)


def _pool_passes(log_weights: list[np.ndarray], exponents: list[np.ndarray]) -> LogPartition:
    all_log_weights, means = np.concatenate(log_weights), np.concatenate(exponents)
    weights = np.exp(all_log_weights - all_log_weights.max())
    value, ratios = all_log_weights.max() + np.log(weights.mean()), weights / weights.mean()
    means = np.where(ratios > 0, means, 0)
    mean = np.mean(ratios * means)
    errors = (
        np.std(terms, ddof=1) / len(all_log_weights) ** 0.5 for terms in (ratios, ratios * (1 + mean - means))
    )
    return LogPartition(value, next(errors), value - mean, next(errors), int(Status.OK))


def _has_missed_mode(sampler: Sampler, result: AnnealingRun) -> bool:
    """Return True if chains from ordered states or local maxima keep a higher density than annealed ones."""
    annealed, others = (
        _sample_exponents(sampler, state, 8 * SWEEPS_PER_CALL)[4 * SWEEPS_PER_CALL :]
        for state in (result.state, sampler.state)
    )
    annealed = annealed[:, np.isfinite(result.log_weights)]
    return bool(np.max(np.median(others, axis=0)) > np.max(annealed) + 1)


class ApproximateEstimator(MatrixFreeEstimator):
    """The estimator of a fit that never computed log Z, which it then computes on first access."""

    integrand: Integrand
    random_key: Any

    def compute_loglik(
        self, family: Family, estimate: Estimate, get_log_partition: Callable[[], LogPartition]
    ) -> Array:
        data, eta = estimate.state.data, to_jax_array(estimate.eta)
        is_explicit = family._has_explicit_log_partition
        log_partition = family.log_partition(eta) if is_explicit else get_log_partition().value
        return data.n * (data.log_base + jnp.sum(eta * data.moments, axis=-1) - log_partition)

    def compute_log_partition_stderr(
        self, family: Family, estimate: Estimate, get_log_partition: Callable[[], LogPartition]
    ) -> Array:
        if family._has_explicit_log_partition:
            return 0 * family.log_partition(to_jax_array(estimate.eta))
        return get_log_partition().stderr

    def attach_log_partition(
        self, distribution: Distribution, get_log_partition: Callable[[], LogPartition]
    ) -> Distribution:
        if _has_exact_entropy(distribution.family):
            return distribution
        return ApproximateDistribution.from_distribution(distribution, get_log_partition)

    def compute_log_partition(self, family: Family, estimate: Estimate) -> LogPartition:
        """Return log Z and the entropy at the estimate: exact if they can be, and otherwise by annealing."""
        eta = to_jax_array(estimate.eta)
        if not _has_exact_entropy(family):
            key = jax.random.key(0) if self.random_key is None else jax.random.fold_in(self.random_key, 1)
            result = estimate_log_partition(family, eta, key, throw=False)
            if not family._has_explicit_log_partition:
                return result
            value = jnp.where(result.ok, family.log_partition(eta), result.value)
            return result._replace(value=value, stderr=0 * result.stderr)
        value, entropy = family.log_partition(eta), family(eta).entropy()
        return LogPartition(value, 0 * value, entropy, 0 * value, np.asarray(family.check(eta).status))


def _has_exact_entropy(family: Family) -> bool:
    """Return True if log Z, the entropy and draws need no chains. A user's closed form gives only log Z."""
    return (
        is_within_size_limit(family.support)
        or (family._has_explicit_log_partition and family._user_closed_form is None)
        or find_sums(family._locate_features()._integrand, family.size) is not None
    )
