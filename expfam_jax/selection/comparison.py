"""Several models of the same data, ranked by an information criterion."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from expfam_jax.core.status import Status, get_status_names
from expfam_jax.data.formatting import DataFrameMixin, Table, to_long_format
from expfam_jax.data.types import DataLike
from expfam_jax.family import Curved, Family
from expfam_jax.fitting import FitResult, Summary, fit
from expfam_jax.inference.criteria import CriteriaMixin, format_sample_size_note, require_same_measure
from expfam_jax.regression.same_data import require_same_data

_CRITERIA = "aic", "aicc", "bic", "mdl"
# The relative difference up to which two total weights are equal. It allows for rounding in float32.
_COUNT_TOLERANCE = 1e-6


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(DataFrameMixin):
    """The result of `compare`. `print` ranks the models, and `comparison[name]` is the fit of one.

    Each array has shape `(*batch, model_count)`, with the models in the order of `names`.

    Examples:
        >>> families = {"gamma": ef.named.Gamma(), "normal": ef.named.Normal()}
        >>> comparison = ef.compare(families, [0.1, 0.2, 0.4, 0.5, 1.3, 4.0])
        >>> print(comparison.names, comparison.weights.round(2))
        ('gamma', 'normal') [0.98 0.02]
    """

    results: dict[str, Any]
    """The fit of each model, by name."""
    criterion: str
    """The name of the information criterion."""

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the models, in the order in which they were given."""
        return tuple(self.results)

    @property
    def scores(self) -> np.ndarray:
        """The value of the criterion for each model. Lower is better, and a failed fit has NaN."""
        return self._stack_attribute(self.criterion)

    @property
    def delta(self) -> np.ndarray:
        """The difference between each score and the lowest score."""
        with np.errstate(invalid="ignore"):
            return self.scores - np.fmin.reduce(self.scores, axis=-1, keepdims=True)

    @property
    def weights(self) -> np.ndarray:
        """The normalized values of `exp(-delta / 2)`, or of `exp(-delta)` for MDL. A failed fit has 0."""
        likelihoods = np.nan_to_num(np.exp(-self.delta / (1 if self.criterion == "mdl" else 2)))
        with np.errstate(invalid="ignore"):
            return likelihoods / likelihoods.sum(axis=-1, keepdims=True)

    @property
    def best(self) -> Any:
        """The name of the best model, or an array of names for a batch. It is None if none has a score."""
        index = np.where(np.isfinite(self.scores).any(axis=-1), np.argmax(self.delta == 0, axis=-1), -1)
        return np.array([*self.names, None], object)[index]

    def __getitem__(self, name: str) -> Any:
        return self.results[name]

    def _build_table(self) -> Table:
        is_failed, criterion = self._find_failures(), self.criterion.upper()
        if is_failed.ndim > 1:
            weights, is_failed = (array.reshape(-1, len(self.names)) for array in (self.weights, is_failed))
            win_rates = np.mean(self.best.reshape(-1, 1) == np.array(self.names, object), axis=0)
            values = np.column_stack([win_rates, np.nan_to_num(weights).mean(0), np.sum(is_failed, 0)])
            order, column_names = np.argsort(-win_rates), ["best in", "mean weight", "failed"]
            title, notes = f"{len(is_failed):,} data sets, by {criterion}", []
        else:
            columns = [self._stack_attribute(name) for name in ("_parameter_count", "loglik", self.criterion)]
            values, order = np.column_stack([*columns, self.delta, self.weights]), np.argsort(self.scores)
            column_names = ["parameters", "loglik", criterion, "delta", "weight"]
            title, notes = f"Models by {criterion}", self._build_notes()
        return Table(title, column_names, [self.names[j] for j in order], values[order], notes)

    def _build_columns(self) -> dict[str, Any]:
        columns = {
            "parameters": self._stack_attribute("_parameter_count"),
            "loglik": self._stack_attribute("loglik"),
            self.criterion: self.scores,
            "delta": self.delta,
            "weight": self.weights,
            "status": get_status_names(self._stack_attribute("status")),
        }
        groups = getattr(self.results[self.names[0]], "groups", None)
        return to_long_format({"model": self.names}, columns, {}, groups)

    def _stack_attribute(self, attribute: str) -> np.ndarray:
        """Stack one attribute of all results along a new last axis."""
        values = [np.asarray(getattr(result, attribute), float) for result in self.results.values()]
        return np.stack(np.broadcast_arrays(*values), axis=-1)

    def _find_failures(self) -> np.ndarray:
        """Return a mask of the fits that have no estimate."""
        return self._stack_attribute("status") > Status.BOUNDARY

    def _build_notes(self) -> list[str]:
        notes = []
        for (name, result), is_failed in zip(self.results.items(), self._find_failures(), strict=True):
            if not result.ok:
                notes.append(f"{name}: {'failed. ' if is_failed else ''}{result.message}")
            if not is_failed and (note := format_sample_size_note(result.n, result.rank)):
                notes.append(f"{name}: {note}")
            if (error := getattr(result, "loglik_stderr", 0)) > 0:
                notes.append(f"{name}: Its log likelihood has a Monte Carlo error of {error:.2g}.")
        return notes


def compare(
    models: Mapping[str, Family | CriteriaMixin],
    x: DataLike | Summary | None = None,
    *,
    weights: DataLike | None = None,
    criterion: str = "aic",
    **options: Any,
) -> Comparison:
    """Fit each family to `x`, and rank the models by an information criterion.

    A fit that fails raises no error: it is marked as failed and has weight 0.

    Args:
        models: for each name, a family, or a result of `fit`, `glm` or `fit_mixture` on the same data.
        x: observations of shape `(*batch, n, *event)`. It is required if any model is a family.
        weights: the number of repetitions of each observation, of shape `(*batch, n)`.
        criterion: "aic", "aicc", "bic" or "mdl".
        options: keyword arguments for `fit`.

    Returns:
        The fits, with their scores and weights and the name of the best model.

    Raises:
        ValueError: if two models were fitted to different rows or weights, if their likelihoods are relative
            to different measures, or if `criterion` is unknown or undefined for a model.
        TypeError: if `models` is not a non-empty dict of families and results.

    Examples:
        >>> families = {"gamma": ef.named.Gamma(), "normal": ef.named.Normal()}
        >>> print(ef.compare(families, [0.1, 0.2, 0.4, 0.5, 1.3, 4.0]).best)
        gamma
    """
    _require_models(models, x is not None, criterion)
    results: dict[str, Any] = {str(name): model for name, model in models.items()}
    for name, model in results.items():
        if x is not None and isinstance(model, Family):
            results[name] = fit(model, x, weights=weights, throw=False, **options)
    comparison = Comparison(results, criterion)
    _require_same_counts(comparison)
    # The families have just been fitted to the same x, so only given results need the check.
    given = [str(name) for name, model in models.items() if not isinstance(model, Family)]
    for names in [[*given, name] for name in results if name not in given] or [given]:
        require_same_data({repr(name): results[name] for name in names})
    return comparison


def _require_models(models: Mapping[str, Any], has_data: bool, criterion: str) -> None:
    """Raise an error unless all `models` can be ranked by `criterion`."""
    if not isinstance(models, Mapping) or not models:
        raise TypeError(
            f'models must be a non-empty dict, such as {{"gamma": ef.named.Gamma()}}, but is {models!r:.60}.'
        )
    if criterion not in _CRITERIA:
        raise ValueError(f"criterion must be one of {_CRITERIA}, but is {criterion!r}.")
    for name, model in models.items():
        if not isinstance(model, Family | CriteriaMixin):
            advice = " Fit it with its init, and pass the result." if isinstance(model, Curved) else ""
            raise TypeError(
                f"models[{name!r}] must be a Family or the result of a fit, "
                f"but has type {type(model).__name__}.{advice}"
            )
        if isinstance(model, Family) and not has_data:
            raise TypeError(f"models[{name!r}] is a Family, so x is required, but x is None.")
        if criterion == "mdl" and not isinstance(model, Family | FitResult):
            raise ValueError(
                f"models[{name!r}] has no regular Fisher matrix, which criterion='mdl' requires. "
                "Use criterion='bic'."
            )
    require_same_measure(
        {str(name): getattr(model, "family", model).support for name, model in models.items()}
    )


def _require_same_counts(comparison: Comparison) -> None:
    """Raise `ValueError` if the successful fits of one data set differ in n."""
    counts = np.where(comparison._find_failures(), np.nan, comparison._stack_attribute("n"))
    is_different = np.fmax.reduce(counts, axis=-1) > np.fmin.reduce(counts, axis=-1) * (1 + _COUNT_TOLERANCE)
    if np.any(is_different):
        pairs = zip(comparison.names, counts[is_different][0], strict=True)
        raise ValueError(
            "The models were fitted to different numbers of observations, so they cannot be ranked: "
            f"{', '.join(f'n={count:.10g} for {name!r}' for name, count in pairs)}."
        )
