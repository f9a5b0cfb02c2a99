"""Annealed importance sampling (Neal, 2001), with temperatures that are adapted from earlier runs."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.progress import Progress
from expfam_jax.sampling.chains.densities import TargetDensity
from expfam_jax.sampling.chains.encoding import ChainState
from expfam_jax.sampling.chains.kernels import SWEEPS_PER_CALL, run_annealing_sweeps

# The length of one step is capped, and the path has a minimum total length so that it strictly increases.
_MAX_STEP_LENGTH, _MIN_PATH_LENGTH = 4, 0.1


class TemperaturePath(NamedTuple):
    """Inverse temperatures from 0 to 1, and the arc length up to each in the Fisher metric."""

    betas: np.ndarray
    distances: np.ndarray

    @classmethod
    def from_power_law(cls) -> "TemperaturePath":
        """Return the path for a first run, which has steps at every order of magnitude of beta."""
        distances = np.linspace(0, 1, 4 * SWEEPS_PER_CALL + 1)
        return cls(distances**5, distances)

    def interpolate_betas(self, step_count: int) -> np.ndarray:
        """Return `step_count + 1` inverse temperatures that are equally spaced in arc length."""
        return np.interp(np.linspace(0, self.distances[-1], step_count + 1), self.distances, self.betas)


class AnnealingRun(NamedTuple):
    """Independent chains that were annealed from the reference density to the target density."""

    log_weights: np.ndarray
    """The log importance weights. The mean of the weights is an unbiased estimate of Z."""
    state: ChainState
    path: TemperaturePath
    """The path with the arc lengths that this run measured."""


def run_annealing(
    target: TargetDensity,
    path: TemperaturePath,
    step_count: int,
    chain_count: int,
    key: Array,
    progress: Progress,
) -> AnnealingRun:
    """Anneal new chains along `path` in `step_count` steps, which must be a multiple of `SWEEPS_PER_CALL`."""
    betas, state = path.interpolate_betas(step_count), _draw_initial_state(target, key, chain_count)
    log_weights, stds = np.zeros(chain_count), []
    for start in range(0, step_count, SWEEPS_PER_CALL):
        block, block_key = betas[start : start + SWEEPS_PER_CALL + 1], jax.random.fold_in(key, 2 + start)
        state, log_ratios, _ = run_annealing_sweeps(target, state, block.astype(target.eta.dtype), block_key)
        log_ratios = np.asarray(log_ratios, float)
        with np.errstate(all="ignore"):
            log_weights += np.diff(block) @ log_ratios
            stds.append(_estimate_std(log_ratios))
        progress.advance(SWEEPS_PER_CALL)
    lengths = np.minimum(np.diff(betas) * np.nan_to_num(np.concatenate(stds)), _MAX_STEP_LENGTH)
    distances = np.append(0, np.cumsum(lengths + _MIN_PATH_LENGTH / step_count))
    return AnnealingRun(log_weights, state, TemperaturePath(betas, distances))


def _estimate_std(log_ratios: np.ndarray) -> np.ndarray:
    """Return each row's standard deviation, from its quantiles if a chain has an infinite log ratio."""
    low, high = np.quantile(np.nan_to_num(log_ratios), [0.16, 0.84], axis=1)
    return np.where(np.isfinite(log_ratios).all(axis=1), np.std(log_ratios, axis=1), (high - low) / 2)


_draw_initial_state = cached_jit(TargetDensity.draw_reference_states, static_argnums=2)
