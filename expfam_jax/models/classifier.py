"""Classification by Bayes' rule, with one distribution of a family for each class."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from jax import Array

from expfam_jax.core.status import Status, has_estimate
from expfam_jax.data import frames
from expfam_jax.data.alignment import order_by_name, require_same_index
from expfam_jax.data.arrays import read_floats
from expfam_jax.data.formatting import DataFrameMixin, Table
from expfam_jax.data.groups import Grouping, find_label, to_python_labels
from expfam_jax.data.observations import read_row_values
from expfam_jax.data.types import DataLike
from expfam_jax.execution.batching import round_up_to_power_of_two
from expfam_jax.family import Distribution, Family
from expfam_jax.fitting import FitResult
from expfam_jax.fitting.host_observations import HostObservations
from expfam_jax.fitting.priors import Conjugate
from expfam_jax.fitting.reading import require_family
from expfam_jax.inference.errors import raise_or_warn
from expfam_jax.inference.tables import flatten_params
from expfam_jax.models.components import (
    ComponentFitter,
    SharedParameters,
    add_pseudo_observations,
    read_conjugate_prior,
)
from expfam_jax.models.mixture import Mixture
from expfam_jax.models.mixture_result import ComponentsMixin, Termination

_MAX_REPORTED_CLASSES = 5


@dataclasses.dataclass(frozen=True, repr=False)
class Classifier(ComponentsMixin, DataFrameMixin):
    """The result of `fit_classifier`. It predicts by P(class j | x) ∝ prior_j p(x | eta_j).

    Predictions have the `classes` along their last axis. The status is `INVALID_DATA` if any row is invalid,
    and otherwise the highest status of any class.

    Examples:
        >>> model = ef.fit_classifier(ef.named.Poisson(), [0, 2, 7, 9], ["dry", "dry", "wet", "wet"])
        >>> print(model.classes, model.params["rate"])
        ['dry' 'wet'] [1. 8.]
    """

    classes: np.ndarray
    """The distinct labels, in sorted order."""
    distribution: Mixture
    """The marginal distribution of x, whose `weights` are the class priors."""
    _fits: FitResult
    _column_names: list[Any] | None

    def predict_proba(self, x: DataLike) -> Array:
        """Return the posterior probability of each class, P(class j | x).

        Args:
            x: points of shape `(*shape, *event)`. The columns of a data frame are matched by name.

        Returns:
            An array of shape `(*shape, len(classes))`, with NaN for a point impossible in all classes.

        Raises:
            ValueError: if `x` has the wrong event shape, or lacks a column of the training data.

        Examples:
            >>> model = ef.fit_classifier(ef.named.Poisson(), [0, 2, 7, 9], ["dry", "dry", "wet", "wet"])
            >>> print(model.predict_proba(3).round(3))
            [0.682 0.318]
        """
        return self.distribution.responsibilities(self._align_columns(x))

    def log_odds(self, x: DataLike) -> Array:
        """Return the log odds of each class against the first, log P(class j | x) - log P(class 0 | x).

        Args:
            x: points of shape `(*shape, *event)`. The columns of a data frame are matched by name.

        Returns:
            An array of shape `(*shape, len(classes))`. With two classes, only the second's log odds.

        Raises:
            ValueError: if `x` has the wrong event shape, or lacks a column of the training data.

        Examples:
            >>> model = ef.fit_classifier(ef.named.Poisson(), [0, 2, 7, 9], ["dry", "dry", "wet", "wet"])
            >>> print(f"{model.log_odds(3):.4f}")  # 3 log 8 - 7
            -0.7617
        """
        log_joint = self.distribution.log_joint(self._align_columns(x))
        if len(self.classes) == 2:
            return log_joint[..., 1] - log_joint[..., 0]
        return log_joint - log_joint[..., :1]

    def predict(self, x: DataLike) -> np.ndarray:
        """Return the label of the most probable class.

        Args:
            x: points of shape `(*shape, *event)`. The columns of a data frame are matched by name.

        Returns:
            Elements of `classes`, in an array of shape `shape`.

        Raises:
            ValueError: if the fit failed, or a point is NaN or impossible in all classes; and as
                `predict_proba` does.

        Examples:
            >>> model = ef.fit_classifier(ef.named.Poisson(), [0, 2, 7, 9], ["dry", "dry", "wet", "wet"])
            >>> print(model.predict([3, 4]))
            ['dry' 'wet']
        """
        probabilities = np.asarray(self.predict_proba(x))
        if (is_undefined := np.isnan(probabilities).any(axis=-1)).any():
            if not has_estimate(self._estimate.reason):
                status_name = Status(int(self._estimate.status)).name
                raise ValueError(f"The classifier has no fitted model, since its status is {status_name}.")
            raise ValueError(
                f"Row {np.flatnonzero(is_undefined)[0]} is NaN, or impossible in every class, "
                "so x has no label there."
            )
        return self.classes[probabilities.argmax(axis=-1)]

    @property
    def message(self) -> str:
        """The cause of the status and a remedy, for each of the first five classes that are not OK."""
        labels, indices = to_python_labels(self.classes), self._find_reported_classes()
        lines = [f"Class {labels[j]!r}: {self._fits[j].message}" for j in indices[:_MAX_REPORTED_CLASSES]]
        return "\n".join(lines) or "OK: Every class was fitted."

    def _build_table(self) -> Table:
        names, values = flatten_params({"prior": self.distribution.weights} | self.params, 1)
        title = f"Classifier of {self.components.family!r}"
        return Table(title, list(map(str, self.classes)), names, values.T, [self.message])

    def _build_columns(self) -> dict[str, Any]:
        names, values = flatten_params({"prior": self.distribution.weights} | self.params, 1, None)
        return {"class": self.classes} | dict(zip(names, values.T, strict=True))

    @property
    def _estimate(self) -> Termination:
        reasons, steps = np.asarray(self._fits._estimate.reason), np.asarray(self._fits._estimate.steps)
        return Termination(np.max(reasons[self._find_reported_classes()], initial=0), 0, np.max(steps))

    def _find_reported_classes(self) -> np.ndarray:
        """Return the indices of the classes with invalid data or, if none has any, of all that are not OK.

        With shared parameters, invalid data in one class make the fits of all the others fail.
        """
        statuses = np.asarray(self._fits._estimate.status)
        is_invalid = statuses == Status.INVALID_DATA
        return np.flatnonzero(is_invalid if is_invalid.any() else statuses != Status.OK)

    def _align_columns(self, x: Any) -> Any:
        """Order the columns of a data frame, or the entries of a Series that is one point, as in training."""
        names, expected = frames.get_column_names(x), self._column_names
        is_vector = bool(self.components.family.support.event_shape)
        if expected is not None and names is not None and names != expected:
            if missing := [name for name in expected if name not in names]:
                raise ValueError(f"x lacks the columns {missing}, which the classifier was fitted to.")
            x = frames.select_columns(x, expected)
        elif expected is not None and names is None and is_vector:
            x = order_by_name(x, expected, "x")
        return x if names is None or is_vector else read_row_values(x, "x")


def fit_classifier(
    family: Family,
    x: DataLike,
    y: DataLike,
    *,
    weights: DataLike | None = None,
    class_priors: DataLike | Mapping[Hashable, float] | None = None,
    shared: SharedParameters = (),
    prior: Conjugate | Distribution | None = None,
    throw: bool = True,
) -> Classifier:
    """Fit a distribution of `family` to each class, by maximizing sum_i weights_i log p(x_i | eta_{y_i}).

    `MultivariateNormal(d)` gives quadratic discriminant analysis, and with `shared="cov"` linear discriminant
    analysis. `ef.independent(...)`, or a diagonal covariance, gives naive Bayes.

    Args:
        family: the family of x in every class.
        x: one data set, of shape `(n, *event)`.
        y: the labels, of shape `(n,)`: numbers, booleans or strings.
        weights: frequency weights, of shape `(n,)`.
        class_priors: the prior probabilities up to a factor, as a dict by label or as a vector in the sorted
            order of the labels. The default is each class's fraction of the total weight.
        shared: the statistics whose natural parameters are equal in all classes, as in `fit_mixture`.
        prior: an `ef.conjugate_prior` for each class, which gives unobserved values a positive probability.
        throw: whether a failure raises `FitError`, and any other status but OK issues a `FitWarning`.

    Returns:
        The fitted `Classifier`.

    Raises:
        FitError: if `throw` is set, and a row is invalid or a class cannot be fitted.
        ValueError: if `x` is a batch, `y` has fewer than two classes, or `class_priors` does not match them.
        TypeError: if `prior` is not conjugate, or if the call is under `jit`, `vmap` or `grad`.

    Examples:
        >>> model = ef.fit_classifier(ef.named.Poisson(), [0, 2, 7, 9], ["dry", "dry", "wet", "wet"])
        >>> print(model.predict([1, 6]))
        ['dry' 'wet']
    """
    require_family(family)
    require_same_index(x=x, y=y, weights=weights)
    sample = HostObservations.from_arguments("fit_classifier", family, x, weights).require_single(
        "fit_classifier"
    )
    fitter = ComponentFitter.from_shared(family, shared)
    grouping = Grouping.from_labels(y, "y", sample.weights != 0)
    if len(labels := grouping.labels) < 2:
        raise ValueError(f"A classifier needs at least two classes, but y holds {labels.tolist()}.")
    # Each class is one data set of a batch, padded to a power of two so that few shapes are compiled.
    rows, row_mask, _ = grouping.split_into_blocks(round_up_to_power_of_two(int(grouping.sizes.max())))
    observations = sample.observations.take_rows(rows, row_mask)
    fits = fitter.fit(add_pseudo_observations(family, observations, read_conjugate_prior(family, prior)))
    totals = np.abs(observations.weights).sum(axis=1)
    priors = totals / totals.sum() if class_priors is None else _read_class_priors(class_priors, labels)
    distribution = Mixture(priors, fits.distribution)
    result = Classifier(labels, distribution, _restore_row_indices(fits, rows), frames.get_column_names(x))
    return raise_or_warn(result) if throw else result


def _restore_row_indices(fits: FitResult, rows: np.ndarray) -> FitResult:
    """Make a message name an invalid row by its index in x, and not by its index in its class."""
    indices = rows[np.arange(len(rows)), np.clip(np.asarray(fits._estimate.row), 0, rows.shape[1] - 1)]
    return fits._replace(_estimate=fits._estimate._replace(row=indices.astype(np.int32)))


def _read_class_priors(class_priors: Any, labels: np.ndarray) -> np.ndarray:
    """Return `class_priors` as probabilities in the order of `labels`."""
    if (pairs := frames.get_named_entries(class_priors)) is not None:
        by_index = {find_label(labels, label): prior for label, prior in pairs}
        if len(pairs) != len(labels) or by_index.keys() != set(range(len(labels))):
            raise ValueError(
                f"class_priors has the labels {[label for label, _ in pairs]}, "
                f"but the classes are {to_python_labels(labels)}."
            )
        class_priors = [by_index[index] for index in range(len(labels))]
    priors = np.asarray(read_floats(class_priors, "class_priors"))
    if priors.shape != labels.shape or not (np.all(priors >= 0) and 0 < priors.sum() < np.inf):
        raise ValueError(
            f"class_priors needs a nonnegative number for each of {labels.tolist()}, with a positive and "
            f"finite sum, but is {priors}."
        )
    return priors / priors.sum()
