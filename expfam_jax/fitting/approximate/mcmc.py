"""Maximum likelihood and maximum entropy, with the moments measured by persistent Markov chains."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Batched, infer_core_ndims, static
from expfam_jax.core.status import Reason, Status
from expfam_jax.data.arrays import Numbers
from expfam_jax.data.keys import create_generator, read_key
from expfam_jax.execution.batching import flatten_batch, restore_batch, to_working_dtype
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.progress import Progress, show_progress
from expfam_jax.family import Family
from expfam_jax.fitting.approximate.arguments import require_eager
from expfam_jax.fitting.approximate.curvature import compute_statistics_covariance
from expfam_jax.fitting.approximate.diagnostics import build_empty_estimate, diagnose_estimate
from expfam_jax.fitting.approximate.partition import ApproximateEstimator
from expfam_jax.fitting.approximate.pseudolikelihood import estimate_reference_variances
from expfam_jax.fitting.approximate.starts import compute_gaussian_start, compute_pseudolikelihood_start
from expfam_jax.fitting.approximate.steps import (
    MCMCProblem,
    Proposal,
    compute_missing_variances,
    propose_step,
)
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.summaries.base import FitData
from expfam_jax.fitting.summaries.data import Moments, Observations
from expfam_jax.fitting.summaries.means import compute_moments
from expfam_jax.inference.estimate import Estimate
from expfam_jax.inference.result import FitResult
from expfam_jax.sampling.chains.diagnostics import GROUP_COUNT, MAX_R_HAT, Measurement
from expfam_jax.sampling.chains.encoding import ChainState, StateEncoding
from expfam_jax.sampling.chains.sampler import MIN_SWEEP_COUNT, Sampler
from expfam_jax.sampling.chains.settings import MCMC

_MAX_HALVINGS = 12
# The maximum number of steps without a smaller Newton decrement. On a continuous support, the scale of the
# density may have to change by many orders of magnitude.
_MAX_STALLED_STEPS_DISCRETE, _MAX_STALLED_STEPS_CONTINUOUS = 25, 120


class MCMCState(NamedTuple):
    """The state that the result keeps, for its covariance and to resume the fit."""

    data: Moments
    eta: Any
    """The last point, whatever the status."""
    measurement: Measurement
    draws: Any
    is_tempered: Any

    @property
    def _core_ndims(self) -> tuple[int, ...]:
        return infer_core_ndims(self, self.is_tempered)


class _AcceptedPoint(NamedTuple):
    """The last point that was accepted, and the step from it."""

    eta: Any
    state: ChainState
    proposal: Proposal


class _Optimizer:
    """Runs the chains briefly while eta is far from the optimum, then longer until the moments match."""

    def __init__(self, shared: MCMCProblem, settings: MCMC, key: Array, progress: Progress) -> None:
        size, n = shared.problem.family.size, float(shared.data.n)
        self.shared, self.progress, self.steps = shared, progress, 0
        self.eta: Any = np.zeros(size, get_precision().dtype)
        self.sampler = Sampler(shared.integrand, self.eta, key, settings, progress)
        self.ess = settings.ess or max(8192, 32 * size, min(16 * np.nan_to_num(n, nan=2048), 1e6))
        # The stored draws must estimate the Hessian and, if discrete, include events that the data have once.
        rare_event_count = min(4 * np.nan_to_num(n), 2**17) * shared.integrand.support.discrete
        self.draw_count = 1024 * math.ceil(
            max(8192, size * (48 if shared.is_dense else 12), rare_event_count) / 1024
        )
        nans = np.full(size, np.nan)
        self.measurement = Measurement(nans, nans, np.full((GROUP_COUNT, size), np.nan), nans, nans)
        self.draws = np.zeros((self.draw_count, *shared.integrand.support.event_shape), self.eta.dtype)
        self.recession: Any = None

    def initialize(
        self, observations: Observations | None, init: Numbers | MCMCState | None
    ) -> Reason | None:
        """Set the initial eta and start the chains. Return the reason code of a failure, or None."""
        shared, sampler = self.shared, self.sampler
        x = None
        if observations is not None:
            x = _resample_rows(observations, sampler.split_key(), max(sampler.chains, 2048))
        if isinstance(init, MCMCState):
            self.eta, x = init.eta, init.draws[::-1] if np.isfinite(init.measurement.mean).all() else x
        elif init is not None:
            self.eta = init
        elif len(sampler.state.coordinates):
            self.eta = np.asarray(compute_gaussian_start(sampler.target, x, sampler.split_key()))
        elif observations is not None:
            self.eta, self.recession = compute_pseudolikelihood_start(shared.problem, observations)
        sampler.target = sampler.target._replace(eta=jnp.asarray(self.eta))
        if (
            sampler.initialize_chains(None if x is None else np.resize(x, (sampler.chains, *x.shape[1:])))
            != Status.OK
        ):
            return Reason.INVALID_START
        if isinstance(init, MCMCState) and init.is_tempered and sampler.settings.tempering is None:
            sampler.start_tempering()
        return None

    def run(self) -> Reason:
        """Take steps until convergence or a limit on steps or sweeps, and return the reason code."""
        sampler, last, is_near_optimum = self.sampler, None, True
        max_stalled_steps = (
            _MAX_STALLED_STEPS_CONTINUOUS if len(sampler.state.coordinates) else _MAX_STALLED_STEPS_DISCRETE
        )
        sweeps: Any = MIN_SWEEP_COUNT
        decrements: list[Any] = []
        while self.steps < self.shared.problem.max_steps and self.progress.done < sampler.settings.max_sweeps:
            sweeps = max(sweeps, -(-self.draw_count // sampler.chains))
            proposal = self._measure_and_propose(sweeps, should_refresh=is_near_optimum)
            if (
                last is not None
                and last.state.coordinates.shape == sampler.state.coordinates.shape
                and self._has_overshot(last, proposal)
            ):
                last = last._replace(proposal=last.proposal._replace(step=last.proposal.step / 3))
                self.eta, sampler.state, is_near_optimum = last.eta + last.proposal.step, last.state, False
                continue
            if not np.isfinite(proposal.decrement_squared + proposal.step.sum()):
                return Reason.UNVERIFIED
            if self.measurement.is_stuck:  # the moments of the chains then do not estimate the model's
                last, is_near_optimum = None, True
                if (sweeps := sampler.plan_next_run(sweeps, self.measurement, 0)) is None:
                    break
                continue
            proposal, measurement = self._shorten_step(proposal), self.measurement
            # The stored draws give the Hessian, and so the step, to about this squared relative error.
            relative_error = 0.02 + len(self.eta) / min(self.draw_count, measurement.harmonic_mean_ess)
            error = relative_error * proposal.decrement_squared
            is_converged = proposal.is_full_step and error <= proposal.noise / 2 + get_precision().eps
            noise = proposal.noise + get_precision().tiny
            if (
                is_near_optimum
                and is_converged
                and measurement.is_mixed
                and measurement.harmonic_mean_ess >= self.ess
            ):
                self.eta = self.eta + proposal.step
                self.measurement = measurement._replace(
                    deviations=measurement.deviations * np.sqrt(min(1 + error / noise, 1.5))
                )
                return Reason.CONVERGED
            # James-Stein shrinkage removes the part of the step that is Monte Carlo noise.
            proposal = proposal._replace(
                step=proposal.step * (1 - noise / max(proposal.decrement_squared, noise))
            )
            last, self.eta = _AcceptedPoint(self.eta, sampler.state, proposal), self.eta + proposal.step
            is_near_optimum = is_converged or proposal.decrement_squared <= 5 * noise
            decrements = [] if is_near_optimum else [*decrements, proposal.decrement_squared]
            if len(decrements) - np.argmin([np.inf, *decrements]) > max_stalled_steps:
                break
            if (
                is_near_optimum
                and (sweeps := sampler.plan_next_run(sweeps, self.measurement, self.ess)) is None
            ):
                break
        return (
            Reason.MAX_SWEEPS_REACHED
            if self.measurement.is_mixed or not is_near_optimum
            else Reason.NOT_MIXED
        )

    def _measure_and_propose(self, sweeps: int, should_refresh: bool) -> Proposal:
        sampler, shared = self.sampler, self.shared
        self.progress.set_remaining(
            1.25 * sweeps, f"step {self.steps + 1}, R-hat {np.max(self.measurement.r_hat):.2f}"
        )
        sampler.target = sampler.target._replace(eta=jnp.asarray(self.eta))
        if should_refresh:
            sampler.restart_chains()
        sampler.warm_up(sweeps // 4)
        self.measurement, self.draws = sampler.measure_statistics(
            sweeps, self.draw_count, shared.integrand, shared.data.moments
        )
        self.steps += 1
        return jax.device_get(propose_step(shared, self.eta, to_working_dtype(self.measurement), self.draws))

    def _has_overshot(self, last: _AcceptedPoint, proposal: Proposal) -> bool:
        """Return True if the slope of the loss along the last step is now positive, and far steeper."""
        step = last.proposal.step
        max_slope = -2 * last.proposal.gradient @ step + 4 * np.linalg.norm(
            self.measurement.deviations @ step
        )
        return not proposal.gradient @ step <= max(max_slope, 0.1)

    def _shorten_step(self, proposal: Proposal) -> Proposal:
        """Halve the step until the density at its endpoint has no mass far from the chains."""
        for _ in range(_MAX_HALVINGS):
            if self.sampler.check_tail_mass(self.eta + proposal.step) == Status.OK:
                return proposal
            proposal = proposal._replace(step=proposal.step / 2, is_full_step=False)
        return proposal._replace(step=0 * proposal.step)


def _resample_rows(observations: Observations, key: Array, count: int) -> np.ndarray:
    x, weights = map(
        np.asarray, (observations.x, 1.0 if observations.weights is None else observations.weights)
    )
    probabilities = np.broadcast_to(weights, len(x)).astype(float)
    rows = create_generator(key).choice(len(x), count, p=probabilities / probabilities.sum())
    return x[rows].astype(get_precision().dtype)


class MonteCarloEstimator(ApproximateEstimator):
    """Computes a covariance that includes the Monte Carlo error."""

    success_message: str = static(
        default="Converged within the Monte Carlo error, and the chains mixed.", kw_only=True
    )

    def compute_mc_stderr(self, family: Family, estimate: Estimate) -> Array:
        covariance = self._map_matrices(MonteCarloEstimator._compute_noise, family, estimate)
        return jnp.sqrt(jnp.diagonal(covariance, axis1=-2, axis2=-1))

    def get_ess(self, estimate: Estimate) -> Array:
        return jnp.asarray(estimate.state.measurement.ess)

    def get_r_hat(self, estimate: Estimate) -> Array:
        return jnp.asarray(estimate.state.measurement.r_hat)

    def format_footer(self, estimate: Estimate) -> str:
        n, measurement = float(estimate.n), estimate.state.measurement
        return (
            f"n = {n:.10g}, " * math.isfinite(n) + f"least ESS = {np.min(measurement.ess):.0f}, "
            f"R-hat = {np.max(measurement.r_hat):.3f}, steps = {estimate.steps}"
        )

    def _compute_one_covariance(self, family: Family, estimate: Estimate) -> Array:
        return self._invert_fisher(family, estimate) / estimate.n + self._compute_noise(family, estimate)

    def _compute_noise(self, family: Family, estimate: Estimate) -> Array:
        deviations = dot(estimate.state.measurement.deviations, self._invert_fisher(family, estimate))
        return dot(deviations.T, deviations)

    def _invert_fisher(self, family: Family, estimate: Estimate) -> Array:
        draws = estimate.state.draws
        fisher = compute_statistics_covariance(
            self.integrand, draws, jnp.ones(len(draws), draws.dtype), estimate.eta
        )
        return self._invert_hessian(
            family, fisher + jnp.diag(compute_missing_variances(fisher, estimate.state.measurement)), estimate
        )


def fit_mcmc(
    problem: FitProblem, data: FitData, init: Numbers | MCMCState | None, key: Any, settings: MCMC
) -> FitResult:
    """Fit the elements of a batch one after another. `init` may be the `MCMCState` of an earlier fit."""
    family, support = problem.family, problem.family.support
    require_eager("method='mcmc'", family, data, init, problem.regularizer, key)
    if problem.history:
        raise ValueError("history is True, but method='mcmc' keeps no history.")
    key, integrand, is_discrete = (
        read_key(key),
        family._structured_integrand,
        not StateEncoding.from_support(support).dimension,
    )
    variances = (
        _estimate_reference_variances(integrand, family.size)
        if is_discrete
        else np.zeros(family.size, get_precision().dtype)
    )
    moments, observations = compute_moments(family, data), data if isinstance(data, Observations) else None
    starts = init if isinstance(init, MCMCState) else Batched(init, 1)
    elements, shape = flatten_batch((to_working_dtype(moments), observations, starts))
    estimates: list[Estimate] = []
    for index in range(len(elements[0].n)):
        moments, observations, init = jax.tree.map(lambda leaf, index=index: leaf[index], elements)
        shared = MCMCProblem(problem, integrand, moments, variances)
        is_interrupted = bool(estimates and estimates[-1].reason == Reason.INTERRUPTED)
        estimates.append(
            _fit_element(shared, observations, init, jax.random.fold_in(key, index), settings, is_interrupted)
        )
    estimate = restore_batch(jax.tree.map(lambda *leaves: np.stack(leaves), *estimates), shape)
    return FitResult(family, estimate, MonteCarloEstimator(problem.regularizer, integrand, key))


_estimate_reference_variances = cached_jit(estimate_reference_variances, static_argnums=1)


def _fit_element(
    shared: MCMCProblem,
    observations: Any,
    init: Numbers | MCMCState | None,
    key: Array,
    settings: MCMC,
    is_interrupted: bool,
) -> Estimate:
    with show_progress("fitting", "sweeps") as progress:
        optimizer, data_error = (
            _Optimizer(shared, settings, key, progress),
            int(_find_data_error(shared.data)),
        )
        try:
            reason = (
                data_error
                or is_interrupted * Reason.INTERRUPTED
                or optimizer.initialize(observations, init)
                or optimizer.run()
            )
        except KeyboardInterrupt:
            reason = Reason.INTERRUPTED
    state = MCMCState(
        shared.data,
        optimizer.eta,
        to_working_dtype(optimizer.measurement),
        optimizer.draws,
        np.array(len(optimizer.sampler.ladder) > 1),
    )
    estimate = build_empty_estimate(shared, reason, optimizer.steps)._replace(state=state)
    if reason == Reason.NOT_MIXED:
        return estimate._replace(offending_mask=~(optimizer.measurement.r_hat <= MAX_R_HAT))
    if reason != Reason.CONVERGED:
        return estimate
    density, recession = optimizer.sampler.target, optimizer.recession
    diagnosis = diagnose_estimate(shared, density, state.eta, state.measurement, state.draws, recession, key)
    code, mask, undetermined, rank = jax.device_get(diagnosis)
    return estimate._replace(
        eta=state.eta, reason=code, offending_mask=mask, undetermined=undetermined, rank=rank
    )


_find_data_error = cached_jit(Moments.find_data_error)
