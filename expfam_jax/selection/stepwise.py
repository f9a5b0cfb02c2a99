"""The steps of a greedy search over subsets of a family's statistics."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from expfam_jax.core.status import Status
from expfam_jax.selection.candidates import Candidates, Predictions, SubsetFit

# The predictions are only second-order, so a step fits several of the best candidates. Failed fits count
# only toward the second limit.
_MAX_REFITS, _MAX_ATTEMPTS = 3, 24
# The number of second statistics that are tried with a candidate that is not normalizable alone.
_MAX_PAIRS = 3
# A prediction is accurate if its ratio to the actual increase is between this and its reciprocal.
_MIN_ACCURACY_RATIO = 0.85
# If at most this many candidates remain, they are also tried all at once.
_MAX_JOINT_ADDITIONS = 12


class StepwiseSearch(NamedTuple):
    """The fixed inputs of a search."""

    candidates: Candidates
    compute_score: Callable[[SubsetFit], float]
    """The criterion, for which lower is better."""
    required_indices: list[int]
    """The statistics that are never removed."""
    max_size: int

    def find_initial_model(self) -> SubsetFit:
        """Return a minimal normalizable subset that contains the required statistics."""
        candidates, family, required = self.candidates, self.candidates.family, self.required_indices
        # The cumulants that the predictions need are requested too, so that one compiled program serves both.
        zero, outputs = np.zeros_like(candidates.data.moments), ("moments", "fisher", "status")
        may_be_normalizable = (
            required
            or family.support.is_enumerable
            or family._compute_cumulants(outputs, zero)[-1] == Status.OK
        )
        if may_be_normalizable and (model := candidates.try_fit(required, None)):
            return model
        others = [j for j in range(family.size) if j not in required]
        if models := [model for j in others if (model := candidates.try_fit([*required, j], None))]:
            return max(models, key=lambda model: model.loglik)
        if not (model := candidates.try_fit([*required, *others], None)):
            raise ValueError(
                f"Neither one statistic nor all {family.size} of them can be fitted on {family.support}. "
                "Pass statistics that are normalizable together as start=[...], or bound the support."
            )
        for j in np.array(model.indices)[np.argsort(candidates.predict_changes(model).removal_losses)]:
            if j not in required:
                model = candidates.try_fit([i for i in model.indices if i != j], None) or model
        return model

    def find_next_model(self, model: SubsetFit) -> SubsetFit | None:
        """Return a model with a lower score, by a removal or else by an addition; or None."""
        predictions = self.candidates.predict_changes(model)
        return (
            self._try_removal(model, predictions)
            or self._try_addition(model, predictions)
            or self._try_joint_addition(model, predictions)
        )

    def _try_removal(self, model: SubsetFit, predictions: Predictions) -> SubsetFit | None:
        losses = predictions.removal_losses
        removable = [j for j in np.argsort(losses) if model.indices[j] not in self.required_indices]
        for j in removable[:_MAX_REFITS]:
            # A predicted loss of several times any criterion's penalty does not justify a fit.
            if not losses[j] > 4 * math.log(float(self.candidates.data.n) * self.candidates.family.size):
                smaller = self.candidates.try_fit(model.indices[:j] + model.indices[j + 1 :], model)
                if self._select_best(model, [smaller]):
                    return smaller
        return None

    def _try_addition(self, model: SubsetFit, predictions: Predictions) -> SubsetFit | None:
        """Add one statistic, or two if it is not normalizable alone, as x^3 is not after x^2."""
        increases, free_count = predictions.compute_increases(), self.max_size - len(model.indices)
        singles: list[SubsetFit] = []
        pairs: list[SubsetFit | None] = []
        for j in _rank_candidates(increases)[: _MAX_ATTEMPTS if free_count > 0 else 0]:
            best = self._select_best(model, singles)
            if len(singles) == _MAX_REFITS or (best and _is_dominated(j, increases, model, best)):
                break
            if larger := self.candidates.try_fit([*model.indices, j], model):
                singles.append(larger)
            elif free_count > 1 and predictions.fisher is not None:
                second_indices = _rank_candidates(predictions.compute_increases(j))[:_MAX_PAIRS]
                pairs += [self.candidates.try_fit([*model.indices, j, i], model) for i in second_indices]
        return self._select_best(model, singles) or self._select_best(model, pairs)

    def _try_joint_addition(self, model: SubsetFit, predictions: Predictions) -> SubsetFit | None:
        """Add all remaining statistics. Some improve the score only jointly, as those of a second mode do."""
        others = [j for j in _rank_candidates(predictions.compute_increases()) if j not in model.indices]
        if not 1 < len(others) <= min(_MAX_JOINT_ADDITIONS, self.max_size - len(model.indices)):
            return None
        return self._select_best(model, [self.candidates.try_fit([*model.indices, *others], None)])

    def _select_best(self, current: SubsetFit, models: Iterable[SubsetFit | None]) -> SubsetFit | None:
        """Return the most likely of the `models` that have a lower score than `current`, or None."""
        score = self.compute_score(current)
        improved = [model for model in models if model and self.compute_score(model) < score]
        return max(improved, key=lambda model: model.loglik, default=None)


def _is_dominated(index: int, increases: np.ndarray, model: SubsetFit, best: SubsetFit) -> bool:
    """Return whether candidate `index` is predicted to lose to `best`, whose prediction was accurate."""
    actual = best.loglik - model.loglik
    return bool(
        increases[index] < _MIN_ACCURACY_RATIO * actual
        and _MIN_ACCURACY_RATIO < increases[best.indices[-1]] / actual < 1 / _MIN_ACCURACY_RATIO
    )


def _rank_candidates(increases: np.ndarray) -> list[int]:
    """Return the indices of non-zero `increases`, largest first. NaN, from infinite moments, comes last."""
    return [j for j in np.argsort(-increases).tolist() if increases[j] != 0]
