"""Persistent chains. The outer loop is in Python, so that a run can report progress and be interrupted."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.status import Status
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.progress import Progress
from expfam_jax.integration.integrand import Integrand
from expfam_jax.sampling.chains.annealing import TemperaturePath, run_annealing
from expfam_jax.sampling.chains.densities import ReferenceDensity, TargetDensity
from expfam_jax.sampling.chains.diagnostics import (
    GROUP_COUNT,
    MAX_R_HAT,
    CenteredSums,
    Measurement,
    sum_statistics,
)
from expfam_jax.sampling.chains.encoding import ChainState, StateEncoding
from expfam_jax.sampling.chains.exploration import check_rays, find_modes
from expfam_jax.sampling.chains.gibbs import InteractionGraph
from expfam_jax.sampling.chains.kernels import SWEEPS_PER_CALL, clip_step_size, run_sweeps
from expfam_jax.sampling.chains.settings import MCMC

MIN_SWEEP_COUNT = 2 * SWEEPS_PER_CALL
_DEFAULT_CHAIN_COUNT, _PAIRWISE_CHAIN_COUNT = 256, 512
_MAX_TEMPERATURE_COUNT = 32
_INITIAL_STEP_SIZE = 0.5
# Chains that are stuck in a run of the first length need tempering. At the second length, sampling fails.
_TEMPERING_SWEEP_COUNT, _MAX_STUCK_SWEEP_COUNT = 256, 2048
# Equilibration ends when the reference's center moves by less than this mean square in whitened coordinates,
# and the logarithms of its scales change by less than this.
_SHIFT_TOLERANCE, _LOG_SCALE_TOLERANCE = 0.01, 0.15
_MAX_EQUILIBRATION_CALLS = 200


class Sampler:
    """Runs `chains` chains at each inverse temperature of `ladder`, and measures those at beta = 1."""

    def __init__(
        self, integrand: Integrand, eta: Any, key: Array, settings: MCMC, progress: Progress
    ) -> None:
        dimension, eta = StateEncoding.from_support(integrand.support).dimension, jnp.asarray(eta)
        is_pairwise = getattr(integrand.structure, "is_pairwise", False)
        graph = InteractionGraph.from_terms(integrand.structure) if is_pairwise else None
        identity: Any = np.eye(dimension, dtype=eta.dtype)
        center: Any = np.zeros(dimension, eta.dtype)
        step_size: Any = np.array(_INITIAL_STEP_SIZE, eta.dtype)
        self.target: TargetDensity = jax.device_put(
            TargetDensity(integrand, eta, ReferenceDensity(center, identity, identity), step_size, graph)
        )
        self.settings, self.progress, self.ladder, self._key = settings, progress, np.ones(1, eta.dtype), key
        chain_count = settings.chains or (_PAIRWISE_CHAIN_COUNT if is_pairwise else _DEFAULT_CHAIN_COUNT)
        self.chains = GROUP_COUNT * math.ceil(chain_count / GROUP_COUNT)
        self.state = _draw_initial_state(self.target, self.split_key(), self.chains)

    def split_key(self) -> Array:
        """Return a new random key, and advance the sampler's own."""
        self._key, subkey = _split_in_two(self._key)
        return subkey

    def initialize_chains(self, x: Any = None) -> Status:
        """Start the chains at the points `x`, or else at the modes. The status is OK if Z appears finite."""
        is_continuous = len(self.state.coordinates) > 0
        if x is not None:
            self.state = _encode_points(self.target, x)
        elif is_continuous:
            self.state, is_unbounded = find_modes(self.target, self.split_key(), self.chains)
            if is_unbounded:
                return Status.DIVERGENT
        log_densities = np.asarray(_compute_log_density(self.target, self.state))
        is_feasible = np.isfinite(log_densities)
        if not is_feasible.any() or np.isnan(log_densities).any():
            return Status.INACCURATE
        replacements = np.resize(np.flatnonzero(is_feasible), self.chains)
        self.state = _select_chains(self.state, np.where(is_feasible, np.arange(self.chains), replacements))
        if is_continuous:
            self._equilibrate_chains()
        if (status := self.check_tail_mass(self.target.eta)) == Status.OK and self.settings.tempering:
            self.start_tempering()
        return status

    def check_tail_mass(self, eta: Any) -> Status:
        """Return OK if the distribution at `eta`, near the current one, has no mass beyond the chains."""
        if not len(self.state.coordinates):
            return Status.OK
        untempered = _select_chains(self.state, np.arange(self.chains))
        return Status(int(check_rays(self.target._replace(eta=jnp.asarray(eta)), untempered)))

    def restart_chains(self) -> None:
        """Restart a quarter of the chains, so that they can find a mode that the others have not visited."""
        self.state = _restart_quarter(self.target, self.state, self.split_key(), self.chains)

    def warm_up(self, sweep_count: int) -> None:
        """Run `sweep_count` sweeps without measuring, and adapt the metric and the step size."""
        for _ in range(math.ceil(sweep_count / SWEEPS_PER_CALL)):
            history = self._advance_chains(is_tuning=True)
            if len(history.coordinates):
                reference, step_size = _adapt_metric(self.target, history.coordinates)
                self.target = self.target._replace(reference=reference, step_size=step_size)

    def measure_statistics(
        self, sweep_count: int, draw_count: int, integrand: Integrand, center: Any
    ) -> tuple[Measurement, Any]:
        """Measure the statistics of `integrand` about `center`, and return `draw_count` thinned draws."""
        kept_sweep_count = math.ceil(draw_count / self.chains)
        call_count = 2 * math.ceil(max(sweep_count, kept_sweep_count) / MIN_SWEEP_COUNT)
        kept_sweeps = (
            np.arange(1, kept_sweep_count + 1) * (call_count * SWEEPS_PER_CALL // kept_sweep_count) - 1
        )
        halves: list[Any] = [None, None]
        blocks = []
        for index in range(call_count):
            half, history = 2 * index // call_count, self._advance_chains(is_tuning=False)
            x, halves[half] = _accumulate_sums(self.target, history, integrand, center, halves[half])
            blocks.append(
                np.asarray(x)[kept_sweeps[kept_sweeps // SWEEPS_PER_CALL == index] % SWEEPS_PER_CALL]
            )
        draws = np.concatenate(blocks).reshape(-1, *x.shape[2:])[:draw_count]
        return Measurement.from_sums(halves, center, call_count * SWEEPS_PER_CALL, self.chains), draws

    def plan_next_run(self, sweep_count: int, measurement: Measurement, ess: float) -> int | None:
        """Return the length of the next run, or None if no run can reach `ess`. Start tempering if needed."""
        is_stuck, can_temper = measurement.is_stuck, len(self.ladder) == 1 and self.settings.tempering is None
        if is_stuck and sweep_count >= _MAX_STUCK_SWEEP_COUNT:
            return None
        if is_stuck and sweep_count >= _TEMPERING_SWEEP_COUNT and can_temper:
            self.start_tempering()
            return sweep_count
        # These are the factors by which the run is too short for R-hat and for `ess`, with safety margins.
        mixing_factor = 1.5 * float(np.max(measurement.between_fraction)) / (1 - MAX_R_HAT**-2)
        factor = max(mixing_factor, 1.15 * ess / measurement.harmonic_mean_ess)
        # A warm-up of a quarter of its length precedes each run.
        max_count = (self.settings.max_sweeps - self.progress.done) / 1.25
        next_count = min(sweep_count * np.clip(factor, 1, 4 if is_stuck or factor > 16 else 16), max_count)
        return (
            MIN_SWEEP_COUNT * math.ceil(next_count / MIN_SWEEP_COUNT) if next_count >= sweep_count else None
        )

    def start_tempering(self) -> None:
        """Add chains at higher temperatures, which are close enough for adjacent ones to exchange states."""
        path = TemperaturePath.from_power_law()
        for step_count in 4 * SWEEPS_PER_CALL, 16 * SWEEPS_PER_CALL:
            path = run_annealing(
                self.target, path, step_count, self.chains, self.split_key(), self.progress
            ).path
        temperature_count = min(4 * math.ceil(path.distances[-1] / 4 + 0.5), _MAX_TEMPERATURE_COUNT)
        self.ladder = path.interpolate_betas(temperature_count - 1)[::-1].astype(self.ladder.dtype)
        chain_count = GROUP_COUNT * math.ceil(2 * self.chains / temperature_count / GROUP_COUNT)
        indices = np.arange(chain_count) * self.chains // chain_count
        self.state, self.chains = _select_chains(self.state, np.tile(indices, temperature_count)), chain_count
        self.warm_up(8 * temperature_count)

    def _advance_chains(self, is_tuning: bool) -> ChainState:
        """Run one compiled call, and return the untempered states after each of its sweeps."""
        state, step_size, history = run_sweeps(
            self.target, self.state, self.ladder, self.split_key(), is_tuning
        )
        # Waiting for the previous call lets this one run asynchronously while the next is prepared.
        jax.block_until_ready(self.state)
        self.state, self.target = state, self.target._replace(step_size=step_size)
        self.progress.advance(SWEEPS_PER_CALL)
        return history

    def _equilibrate_chains(self) -> None:
        """Warm up until the center and the scales of the reference density have converged."""
        for _ in range(_MAX_EQUILIBRATION_CALLS):
            previous = jax.device_get(self.target.reference)
            self.warm_up(SWEEPS_PER_CALL)
            current = jax.device_get(self.target.reference)
            shift = np.mean((current.whitening @ (current.center - previous.center)) ** 2)
            log_ratios = np.log(np.diagonal(current.factor) / np.diagonal(previous.factor))
            if shift < _SHIFT_TOLERANCE and np.all(np.abs(log_ratios) < _LOG_SCALE_TOLERANCE):
                return


_draw_initial_state = cached_jit(TargetDensity.draw_overdispersed_states, static_argnums=2)
_compute_log_density = cached_jit(TargetDensity.compute_log_density)


@cached_jit
def _split_in_two(key: Array) -> tuple[Array, Array]:
    first, second = jax.random.split(key)
    return first, second


@cached_jit
def _encode_points(target: TargetDensity, x: Array) -> ChainState:
    return target.encoding.encode_points(x)


@cached_jit
def _select_chains(state: ChainState, indices: Any) -> ChainState:
    return jax.tree.map(lambda rows: rows[:, indices], state)


@cached_jit(static_argnums=3)
def _restart_quarter(target: TargetDensity, state: ChainState, key: Array, chain_count: int) -> ChainState:
    """Replace the first quarter of the untempered chains by new starts, where those are feasible."""
    count = chain_count // 4
    starts = target.draw_overdispersed_states(key, count)
    is_accepted = jnp.isfinite(target.compute_log_density(starts))
    if len(state.coordinates):
        # Far out in a steep tail, every step size is unstable, so a chain that starts there never returns.
        min_log_density = (
            jnp.min(target.compute_log_density(state)[:chain_count]) - 10 - 3 * len(state.coordinates)
        )
        is_accepted &= (
            target.compute_log_density(starts._replace(site_states=state.site_states[:, :count]))
            > min_log_density
        )
    replace_columns = lambda old, new: old.at[:, :count].set(jnp.where(is_accepted, new, old[:, :count]))
    return jax.tree.map(replace_columns, state, starts)


@cached_jit
def _adapt_metric(target: TargetDensity, u: Array) -> tuple[ReferenceDensity, Array]:
    """Refit the reference to the later half of `u`. The step keeps its length where the scale grew least."""
    reference = ReferenceDensity.from_draws(u[:, u.shape[1] // 2 :])
    growth = jnp.min(jnp.diagonal(reference.factor) / jnp.diagonal(target.reference.factor))
    return reference, clip_step_size(target.step_size / growth)


@cached_jit
def _accumulate_sums(
    target: TargetDensity, history: ChainState, integrand: Integrand, center: Array, sums: CenteredSums | None
) -> tuple[Array, CenteredSums]:
    """Return the points of `history`, with shape (sweeps, chains, *event), and `sums` with theirs added."""
    x = target.encoding.decode_state(history)[0]
    x = x.reshape(SWEEPS_PER_CALL, -1, *x.shape[1:])
    new_sums = sum_statistics(integrand, x, center)
    return x, new_sums if sums is None else jax.tree.map(jnp.add, sums, new_sums)
