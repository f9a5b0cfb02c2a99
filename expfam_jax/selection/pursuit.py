"""Greedy selection of a family's statistics (Zhu, Wu and Mumford, 1997; Della Pietra and others, 1997)."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from expfam_jax.core.pytree import get_namespace
from expfam_jax.core.status import Reason
from expfam_jax.data.arrays import read_size
from expfam_jax.data.formatting import DataFrameMixin, Table
from expfam_jax.data.keys import create_generator
from expfam_jax.data.types import DataLike
from expfam_jax.derived.fixed import get_statistic_index
from expfam_jax.derived.subset import Subset
from expfam_jax.execution.progress import show_progress
from expfam_jax.family import Family
from expfam_jax.fitting import FitResult
from expfam_jax.fitting.host_observations import HostObservations
from expfam_jax.fitting.reading import require_family
from expfam_jax.inference.errors import raise_or_warn
from expfam_jax.selection.candidates import Candidates, SubsetFit
from expfam_jax.selection.resampling import assign_folds
from expfam_jax.selection.stepwise import StepwiseSearch

# The Fisher matrix of this many candidates takes 512 MiB.
_MAX_CANDIDATES = 8192
# The criterion "held_out" is evaluated on one of this many folds.
_FOLD_COUNT = 4


class Step(NamedTuple):
    """One model on the path of `pursue`."""

    change: str
    """The names of the statistics that this step added (+) or removed (-)."""
    selected: tuple[int, ...]
    """The indices of the model's statistics."""
    loglik: float
    """The log likelihood of the data that the search used."""
    score: float
    """The value of the criterion, for which lower is better."""


@dataclasses.dataclass(frozen=True, repr=False)
class Pursuit(DataFrameMixin):
    """The result of `pursue`. `print` shows the path.

    Examples:
        >>> die = ef.Family(ef.features.indicator([1, 2]), ef.Integers(0, 3), names=["one", "two"])
        >>> result = ef.pursue(die, [0, 1, 2, 3], weights=[20, 20, 60, 20])
        >>> print([step.change for step in result.path])
        ['start: none', '+ two']
    """

    selected: tuple[int, ...]
    """The indices of the selected statistics, in the order of `fit.eta`."""
    names: tuple[str, ...]
    """The names of the selected statistics, in the same order."""
    fit: FitResult
    """The fit of the selected statistics to all the data."""
    path: tuple[Step, ...]
    """The model after each step, with its `change`, `selected` indices, `loglik` and `score`."""
    criterion: str
    """The name of the criterion."""

    def _build_table(self) -> Table:
        changes, *columns = self._build_columns().values()
        title, note = f"Pursuit by {self.criterion}", f"Selected: {', '.join(self.names) or 'none'}"
        return Table(title, ["statistics", "loglik", "criterion"], changes, np.column_stack(columns), [note])

    def _build_columns(self) -> dict[str, Any]:
        changes, selected, logliks, scores = zip(*self.path, strict=True)
        return {
            "change": changes,
            "statistics": list(map(len, selected)),
            "loglik": logliks,
            "criterion": scores,
        }


def pursue(
    family: Family,
    x: DataLike,
    criterion: str = "bic",
    *,
    weights: DataLike | None = None,
    key: Array | None = None,
    start: Sequence[str | int] = (),
    max_size: int | None = None,
) -> Pursuit:
    """Select a subset of a family's statistics by stepwise search.

    Each step removes a statistic that is no longer needed, or else adds the one that lowers the entropy
    most. The search ends when neither improves the criterion.

    Args:
        family: the family whose statistics are the candidates, at most 8,192.
        x: one data set, of shape `(n, *event)`.
        criterion: "bic", plus `2 log C(candidates, selected)` for the selection; "aic"; or "held_out", the
            likelihood of a quarter of the data, which the search does not fit.
        weights: the number of repetitions of each observation, of shape `(n,)`.
        key: a JAX random key, which "held_out" requires.
        start: the names or indices of statistics that are always selected.
        max_size: the maximum number of statistics to select.

    Returns:
        The selected statistics, their fit and the path of the search.

    Raises:
        ValueError: if `criterion` is unknown, `x` is invalid or a batch, there are too many candidates, or no
            initial subset is normalizable.

    Examples:
        >>> fourier = ef.Family(ef.features.fourier(3), ef.Circle())
        >>> angles = fourier([0, 0, 0, 1, 0, 0]).sample(jax.random.key(0), 500)
        >>> print(ef.pursue(fourier, angles).names)
        ('sin(2x)',)
    """
    require_family(family)
    if family.size > _MAX_CANDIDATES:
        raise ValueError(
            f"family has {family.size:,} candidates, but the limit is {_MAX_CANDIDATES:,} statistics."
        )
    sample = HostObservations.from_arguments("pursue", family, x, weights).require_single("pursue")
    candidates = Candidates.from_data(family, sample.points, sample.weights)
    required_indices = [get_statistic_index(family, name) for name in start]
    training, compute_score = _build_criterion(criterion, candidates, sample, key)
    max_size = family.size if max_size is None else read_size(max_size, "max_size", 1)
    model, path = _run_search(StepwiseSearch(training, compute_score, required_indices, max_size))
    result = candidates.fit_subset(Subset.from_indices(family, model.indices), model)
    if not model.indices:  # An empty subset has one constant statistic, which would be reported as redundant.
        reason = result._estimate.reason
        reason = get_namespace(reason).full_like(reason, Reason.CONVERGED)
        result = result._replace(_estimate=result._estimate._replace(reason=reason))
    names = tuple(family.names[j] for j in model.indices)
    return Pursuit(model.indices, names, raise_or_warn(result), path, criterion)


def _run_search(search: StepwiseSearch) -> tuple[SubsetFit, tuple[Step, ...]]:
    """Return the final model of `search`, and the path to it."""
    names, model = search.candidates.family.names, search.find_initial_model()
    change = "start: " + (", ".join(names[j] for j in model.indices) or "none")
    path = [Step(change, model.indices, model.loglik, search.compute_score(model))]
    with show_progress("pursuit", "steps") as progress:
        while (next_model := search.find_next_model(model)) is not None:
            changes = [f"+ {names[j]}" for j in next_model.indices if j not in model.indices]
            changes += [f"- {names[j]}" for j in model.indices if j not in next_model.indices]
            model = next_model
            path.append(Step(", ".join(changes), model.indices, model.loglik, search.compute_score(model)))
            progress.advance(1)
    return model, tuple(path)


def _build_criterion(
    criterion: str, candidates: Candidates, sample: HostObservations, key: Array | None
) -> tuple[Candidates, Callable[[SubsetFit], float]]:
    """Return the candidates with the data to search on, and the function that scores a model."""
    size, n = candidates.family.size, float(candidates.data.n)
    if criterion == "aic":
        return candidates, lambda model: 2 * len(model.indices) - 2 * model.loglik
    if criterion == "bic":
        # Without the second term (Chen and Chen, 2008), some of many irrelevant candidates pass by chance.
        compute_penalty = lambda count: (
            count * math.log(max(n, 1)) + 2 * math.log(math.comb(size, min(count, size // 2)))
        )
        return candidates, lambda model: compute_penalty(len(model.indices)) - 2 * model.loglik
    if criterion != "held_out":
        raise ValueError(f"criterion must be 'bic', 'aic' or 'held_out', but is {criterion!r}.")
    folds = assign_folds(sample.get_counts("pursue"), _FOLD_COUNT, create_generator(key))
    test_weights = folds[0].astype(sample.weights.dtype)
    training = Candidates.from_data(candidates.family, sample.points, sample.weights - test_weights)
    test = Candidates.from_data(candidates.family, sample.points, test_weights).data
    moment_shift, log_base_shift = (
        test.moments - training.data.moments,
        test.log_base - training.data.log_base,
    )

    def compute_test_deviance(model: SubsetFit) -> float:
        mean_loglik = model.loglik / training.data.n + model.eta @ moment_shift + log_base_shift
        return float(-2 * test.n * mean_loglik)

    return training, compute_test_deviance
