"""The search for the highest regular maximum of a mixture's likelihood.

Starts take a few EM steps on a subsample, are ranked on all the rows, and the best runs to convergence.
Re-seeded copies of that maximum are then compared in the same way, until none improves on it.

Arrays have a first axis for the data sets. A data set that is finished has NaN sums.
"""

import math
from typing import NamedTuple, cast

import jax
import numpy as np
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.data.keys import create_generator
from expfam_jax.execution.progress import Progress
from expfam_jax.models.degeneracy import count_determining_rows, find_degenerate
from expfam_jax.models.em import EMModel
from expfam_jax.models.expectation import MAX_PADDED_SIZE, StatisticsCache
from expfam_jax.models.reseeding import Reseeder
from expfam_jax.models.responsibilities import compute_misfit
from expfam_jax.models.seeding import draw_labels, smooth_labels
from expfam_jax.models.squarem import Run, run_squarem
from expfam_jax.models.subsampling import compute_outlyingness, draw_subsample

# The minimum size of a subsample, in total and for each parameter.
_MIN_ROW_COUNT, _ROWS_PER_PARAMETER = 3000, 10
# The size of the largest subsample, as rows times components, which bounds the memory of a proposal.
_MAX_RESPONSIBILITY_COUNT = 2**22
# Candidates are screened after the first number of steps, and compared after the second.
_SCREENING_STEPS, _TRIAL_STEPS = 10, 60
_ATTEMPT_COUNT, _FINALIST_COUNT = 3, 3
# The multiplications in an E-step of about ten milliseconds. Beyond it, only finalists pass the screening.
_MAX_CHEAP_STEP_SIZE = 2**25

# The remaining constants are differences of the total log likelihood of the rows in the comparison.
# A trial ends when a cycle adds less than this. Candidates that differ by less are at the same maximum.
_TRIAL_TOLERANCE = 0.03
# A candidate that is this far below the best one at the screening is dropped: in total, and for each row.
_MAX_DEFICIT, _MAX_DEFICIT_PER_ROW = 20, 0.02
# If removing a component loses less, the increase from moving it may be too small to show in a subsample.
_REDUNDANT_COMPONENT_LOSS = 50
# A smaller improvement, as along the ridge of a model with too many components, ends the search.
_MIN_IMPROVEMENT = 1


class SearchSettings(NamedTuple):
    """The arguments of `fit_mixture` that control the search."""

    component_count: int
    start_count: int
    max_steps: int
    key: Array


class PrecisionLossError(ArithmeticError):
    """The model's sums are too imprecise for a component, so the search needs a more precise model."""


class _Candidates(NamedTuple):
    """The sums of some runs, and their mean log likelihoods: -inf for a run that is discarded."""

    sums: np.ndarray
    scores: np.ndarray

    def select_best(self, count: int) -> "_Candidates":
        order = np.argsort(-self.scores, axis=1, kind="stable")[:, :count]
        scores = np.take_along_axis(self.scores, order, axis=1)
        sums = np.take_along_axis(self.sums, order[..., None, None], axis=1)
        return _Candidates(np.where(scores[..., None, None] > -np.inf, sums, np.nan), scores)


def find_maximum(model: EMModel, cache: StatisticsCache, settings: SearchSettings, progress: Progress) -> Run:
    """Return the best run for each data set. Its objective is -inf if no run found a regular maximum.

    Raises:
        PrecisionLossError: if `model` cannot represent a component.
    """
    search = _Search(model, cache, settings, progress)
    best = search.run_starts()
    is_active = (best.converged & np.isfinite(best.iterate.objective))[:, 0] & (settings.component_count > 1)
    for _ in range(2 * settings.component_count):
        if not is_active.any():
            break
        previous, best = best, search.run_proposals(best, is_active)
        is_active &= (best.iterate.objective - previous.iterate.objective)[:, 0] * search.n > _MIN_IMPROVEMENT
    return best


class _Search:
    def __init__(
        self, model: EMModel, cache: StatisticsCache, settings: SearchSettings, progress: Progress
    ) -> None:
        self.model, self.cache, self.settings, self.progress = model, cache, settings, progress
        self.n, self.rng = np.asarray(cache.n), create_generator(settings.key)
        component_count = settings.component_count
        parameter_count = component_count * min(cache.mean.shape[1], math.prod(cache.x.shape[2:]) + 1)
        self.small_row_count = max(_MIN_ROW_COUNT, _ROWS_PER_PARAMETER * parameter_count)
        self.large_row_count = max(self.small_row_count, _MAX_RESPONSIBILITY_COUNT // component_count)
        self.should_subsample = cache.row_count > 2 * self.small_row_count
        self.has_imprecise_component = False
        # This tolerance of the mean log likelihood totals about 0.001, far below the sampling error.
        minimum = 30 * get_precision().step_tolerance ** 2
        self.tolerance = max(minimum, min(minimum * cache.row_count / 300, 1e-3 / cache.row_count))

    def run_starts(self) -> Run:
        """Return the best run from k-means starts. If all are degenerate, new starts are drawn."""
        model, cache, (component_count, start_count, *_) = self.model, self.cache, self.settings
        is_valid = np.isfinite(self.n) & (self.n > 0)
        priorities = compute_outlyingness(cache) if self.should_subsample else None
        best, is_pending = None, is_valid
        for attempt in range(_ATTEMPT_COUNT):
            is_last = attempt == _ATTEMPT_COUNT - 1
            sample = self._draw_rows(priorities, self.large_row_count if is_last else self.small_row_count)
            labels = draw_labels(sample, self.rng, start_count, component_count)
            starts = smooth_labels(sample, labels, component_count, count_determining_rows(model))
            sums = np.stack([model.compute_sums(sample, start) for start in starts], axis=1)
            sums[~is_pending] = np.nan
            if self._is_expensive(sample, sums):
                sums = self._run_trials(sample, sums, _SCREENING_STEPS).select_best(_FINALIST_COUNT).sums
            elif sample is not cache and attempt == 0:  # Each remaining start costs a full pass.
                trials = self._run_trials(sample, sums, 2 * _SCREENING_STEPS)
                is_viable = self._mask_viable(sample, trials.scores, np.max(trials.scores, axis=1))
                sums = np.where(is_viable[..., None, None], trials.sums, np.nan)
            best = self._run_finalists(sample, self._run_trials(sample, sums, _TRIAL_STEPS), best)
            is_pending = is_valid & ~np.isfinite(best.iterate.objective[:, 0])
            if not is_pending.any():
                return best
        if self.has_imprecise_component:
            raise PrecisionLossError
        return cast(Run, best)

    def run_proposals(self, incumbent: Run, is_active: np.ndarray) -> Run:
        """Return `incumbent`, with each active data set's run replaced if a re-seeded copy ends higher."""
        priorities = None
        if self.should_subsample:
            log_joint = self.model.compute_log_joint(self.cache, incumbent.iterate)
            priorities = np.stack(list(map(compute_misfit, log_joint, self.cache.get_rows()[1])))
        sample = self._draw_rows(priorities, self.small_row_count)
        reseeders = self._build_reseeders(sample, incumbent, is_active)
        min_loss = min(np.min(reseeder.removal_losses) for reseeder in reseeders.values())
        if self.should_subsample and min_loss * sample.row_count < _REDUNDANT_COMPONENT_LOSS:
            sample = self._draw_rows(priorities, self.large_row_count)
            reseeders = self._build_reseeders(sample, incumbent, is_active)
        proposals = {index: reseeder.generate_proposals() for index, reseeder in reseeders.items()}
        # With the incumbent, a batch of proposals has the shape of the starts, and so reuses their programs.
        best, batch_size = incumbent, max(self.settings.start_count, _FINALIST_COUNT) - 1
        for _ in range(math.ceil(self.settings.component_count / batch_size)):
            starts = [incumbent.iterate.input_sums[:, 0]]
            responsibilities = np.zeros(
                (len(self.n), self.settings.component_count, sample.row_count), self.n.dtype
            )
            for _ in range(batch_size):
                for index in np.flatnonzero(is_active):
                    responsibilities[index] = next(proposals[int(index)])
                starts.append(self.model.compute_sums(sample, responsibilities))
            sums = np.where(is_active[:, None, None, None], np.stack(starts, axis=1), np.nan)
            best = self._run_finalists(sample, self._compare_with_incumbent(sample, sums), best)
            is_active = is_active & ~(best.iterate.objective > incumbent.iterate.objective)[:, 0]
            if not is_active.any():
                break
        return best

    def _draw_rows(self, priorities: np.ndarray | None, row_count: int) -> StatisticsCache:
        if priorities is None or self.cache.row_count <= 2 * row_count:
            return self.cache
        return draw_subsample(self.cache, priorities, row_count, self.settings.component_count, self.rng)

    def _build_reseeders(
        self, sample: StatisticsCache, run: Run, is_active: np.ndarray
    ) -> dict[int, Reseeder]:
        (x, weights), log_joint = sample.get_rows(), self.model.compute_log_joint(sample, run.iterate)
        seed_size = 2 * count_determining_rows(self.model) + 2
        return {
            int(index): Reseeder(x[index], weights[index], log_joint[index], seed_size, self.rng)
            for index in np.flatnonzero(is_active)
        }

    def _count_observations(self, sample: StatisticsCache) -> np.ndarray:
        """Return the number of independent observations in each data set of `sample`, as a column."""
        return (self.n if sample is self.cache else np.minimum(self.n, sample.row_count))[:, None]

    def _mask_viable(self, sample: StatisticsCache, scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """Return True for each candidate that may still exceed its data set's `reference` score."""
        max_deficit = np.maximum(_MAX_DEFICIT / self._count_observations(sample), _MAX_DEFICIT_PER_ROW)
        return scores > reference[:, None] - max_deficit

    def _is_expensive(self, sample: StatisticsCache, sums: np.ndarray) -> bool:
        return sums.shape[1] > _FINALIST_COUNT and sums[0].size * sample.row_count > _MAX_CHEAP_STEP_SIZE

    def _pad_starts(self, sums: np.ndarray) -> np.ndarray:
        """Append NaN runs to a single one, if it can then reuse the compiled loop of the starts."""
        shape = len(sums), max(self.settings.start_count, sums.shape[1]), *sums.shape[2:]
        if self.should_subsample or not self.model.is_traceable or math.prod(shape) > MAX_PADDED_SIZE:
            return sums
        padded = np.full(shape, np.nan, sums.dtype)
        padded[:, : sums.shape[1]] = sums
        return padded

    def _run_em(
        self, cache: StatisticsCache, sums: np.ndarray, tolerance: np.ndarray | float, max_steps: int
    ) -> Run:
        """Run EM, and set the objective of each degenerate run to -inf."""
        run = run_squarem(self.model, cache, self._pad_starts(sums), tolerance, max_steps, self.progress)
        run = jax.tree.map(lambda leaf: leaf[:, : sums.shape[1]], run)
        is_imprecise = self.model.find_imprecise(cache, run.iterate)
        # A component that collapses on a few rows is imprecise too, but more precision would not help.
        row_counts = run.iterate.input_sums[..., 0] * np.minimum(self.n, cache.row_count)[:, None, None]
        if np.any(is_imprecise & (row_counts > count_determining_rows(self.model) + 0.5)):
            raise PrecisionLossError
        self.has_imprecise_component |= bool(np.any(is_imprecise))
        objective = np.where(find_degenerate(self.model, cache, run.iterate), -np.inf, run.iterate.objective)
        return run._replace(iterate=run.iterate._replace(objective=objective))

    def _run_trials(self, sample: StatisticsCache, sums: np.ndarray, max_steps: int) -> _Candidates:
        tolerance = np.maximum(_TRIAL_TOLERANCE / self._count_observations(sample), self.tolerance)
        iterate = self._run_em(sample, sums, tolerance, max_steps).iterate
        return _Candidates(iterate.sums, iterate.objective)

    def _compare_with_incumbent(self, sample: StatisticsCache, sums: np.ndarray) -> _Candidates:
        """Run trials of the incumbent, which is the first start, and of the proposals. Keep any above it."""
        counts = self._count_observations(sample)
        sums, scores = self._run_trials(sample, sums, _SCREENING_STEPS)
        is_viable = self._mask_viable(sample, scores, scores[:, 0])
        scores = np.where(is_viable, scores, -np.inf)
        if np.any(is_viable[:, 1:]):
            scores[:, 0] = np.where(np.any(is_viable[:, 1:], axis=1), np.inf, -np.inf)
            count = _FINALIST_COUNT if self._is_expensive(sample, sums) else sums.shape[1]
            sums, scores = self._run_trials(
                sample, _Candidates(sums, scores).select_best(count).sums, _TRIAL_STEPS
            )
        is_better = scores > scores[:, :1] + _TRIAL_TOLERANCE / counts
        return _Candidates(sums, np.where(is_better, scores, -np.inf))

    def _rank_candidates(self, sample: StatisticsCache, candidates: _Candidates) -> _Candidates:
        """Return the best of the distinct candidates, in the order of their likelihood on all the rows."""
        sums, scores = candidates.select_best(candidates.sums.shape[1])
        scores[:, 1:][-np.diff(scores) * self._count_observations(sample) < _TRIAL_TOLERANCE] = -np.inf
        sums, scores = _Candidates(sums, scores).select_best(sums.shape[1])
        distinct_count = np.max(np.sum(np.isfinite(scores), axis=1))
        if sample is not self.cache and distinct_count > 1:
            for index in range(distinct_count):
                iterate = self._run_em(self.cache, sums[:, index : index + 1], self.tolerance, 1).iterate
                sums[:, index], scores[:, index] = iterate.sums[:, 0], iterate.objective[:, 0]
        return _Candidates(sums, scores).select_best(_FINALIST_COUNT)

    def _run_finalists(self, sample: StatisticsCache, candidates: _Candidates, best: Run | None) -> Run:
        """Run the finalists to convergence in turn, until one reaches a regular maximum above `best`."""
        sums, is_pending = self._rank_candidates(sample, candidates).sums, np.ones((len(self.n), 1), bool)
        for index in range(sums.shape[1]):
            start = np.where(is_pending[..., None, None], sums[:, index : index + 1], np.nan)
            if best is not None and sample is not self.cache and not np.all(np.isnan(start)):
                # An advantage on a subsample may be noise, so a trial on all the rows must confirm it.
                trial = self._run_trials(self.cache, start, _TRIAL_STEPS)
                start = np.where((trial.scores > best.iterate.objective)[..., None, None], trial.sums, np.nan)
            if best is not None and np.all(np.isnan(start)):
                continue
            run = self._run_em(self.cache, start, self.tolerance, self.settings.max_steps)
            is_better = np.isfinite(run.iterate.objective)
            if best is not None:
                increase = (run.iterate.objective - best.iterate.objective) * self.n[:, None]
                is_better &= (increase > _TRIAL_TOLERANCE) & (run.converged | np.isinf(increase))
                run = Run(
                    run.iterate.select_runs(is_better, best.iterate),
                    np.where(is_better, run.converged, best.converged),
                    np.where(is_better, run.steps, best.steps),
                )
            best, is_pending = run, is_pending & ~is_better
        return cast(Run, best)
