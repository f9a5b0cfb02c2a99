"""What the estimators share: reading arguments, computing in float64 and pickling."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import expfam_jax as ef
from expfam_jax.core.pytree import Pytree
from expfam_jax.data import frames
from expfam_jax.data.alignment import require_same_index
from expfam_jax.data.arrays import read_numbers
from expfam_jax.data.columns import read_column

Params = ParamSpec("Params")
Result = TypeVar("Result")


def compute_column_scales(X: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation. For a constant column, the second is |mean| + 1."""
    mean = np.average(X, axis=0, weights=weights)
    std = np.sqrt(np.average((X - mean) ** 2, axis=0, weights=weights))
    return mean, np.where(np.ptp(X, axis=0) > 0, std, np.abs(mean) + 1)


def run_in_float64(method: Callable[Params, Result]) -> Callable[Params, Result]:
    """Run `method` in float64 mode, and convert a JAX array that it returns to NumPy."""

    @functools.wraps(method)
    def wrapper(*args: Params.args, **options: Params.kwargs) -> Any:
        with jax.enable_x64(True):
            result = method(*args, **options)
            return np.array(result) if isinstance(result, jax.Array) else result

    return wrapper


def _needs_reader(value: object) -> bool:
    """Return whether `value` may hold masks, categories or dates, which scikit-learn reads as numbers."""
    is_datetime = isinstance(value, np.ndarray) and value.dtype.kind in "Mm"
    return (
        is_datetime or isinstance(value, list | tuple | np.ma.MaskedArray) or bool(frames.get_library(value))
    )


def convert_missing_to_nan(value: ArrayLike, name: str) -> ArrayLike:
    """Convert a missing value to NaN, which scikit-learn then rejects."""
    return read_numbers(value, name) if _needs_reader(value) else value


def _read_labels(y: ArrayLike) -> ArrayLike:
    """Return class labels in a form that scikit-learn reads. A missing label raises `ValueError`."""
    if not _needs_reader(y):
        return y
    column = read_column(y, "y")
    if column.missing.any():
        raise ValueError(f"y is missing in row {column.missing.argmax()}. Remove that row.")
    is_native = column.kind != "category" and (isinstance(y, list | tuple) or np.ndim(y) > 1)
    return y if is_native else column.decode()


def read_weights(sample_weight: ArrayLike | None, row_count: int) -> np.ndarray:
    """Return a weight for each row. One number applies to all."""
    weights = convert_missing_to_nan(1.0 if sample_weight is None else sample_weight, "sample_weight")
    weights = np.full(row_count, weights) if np.asarray(weights).ndim == 0 else weights
    weights = check_array(weights, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight must have shape ({row_count},), but has shape {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise ValueError(
            f"sample_weight must not be negative or all zero, but its minimum is {weights.min()}."
        )
    return weights


def _convert_to_numpy(value: Any) -> Any:
    """Return a copy that holds only NumPy arrays, and so loads in float32 mode without being rounded."""
    if isinstance(value, jax.Array):
        return np.asarray(value)
    if not isinstance(value, Pytree | ef.Classifier):
        return value
    portable = object.__new__(type(value))
    attributes = jax.tree.map(_convert_to_numpy, vars(value), is_leaf=lambda node: isinstance(node, Pytree))
    vars(portable).update(attributes, _is_precision_dependent=False)
    return portable


class EstimatorBase(BaseEstimator):
    _read_array = staticmethod(read_numbers)

    def __getstate__(self) -> dict[str, Any]:
        return {name: _convert_to_numpy(value) for name, value in super().__getstate__().items()}

    def _read_new_rows(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, self._read_features(X), dtype=float, reset=False)

    def _read_features(self, X: ArrayLike) -> ArrayLike:
        """Check X as `ef.fit` and `ef.glm` do. A data frame is returned unchanged, for its column names."""
        array = self._read_array(X, "X") if _needs_reader(X) else X
        return X if frames.is_data_frame(X) else array


class ClassifierBase(ClassifierMixin, EstimatorBase):
    def _read_classes(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Set `classes_`, and return X, the class codes and the weights of the rows with non-zero weight."""
        require_same_index(X=X, y=y, sample_weight=sample_weight)
        features, labels = validate_data(self, self._read_features(X), _read_labels(y), dtype=float)
        check_classification_targets(labels)
        has_weight = (weights := read_weights(sample_weight, len(features))) != 0
        self.classes_, codes = np.unique(labels[has_weight], return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(
                f"A classifier needs at least two classes, but y has one class: {self.classes_[0]}."
            )
        return features[has_weight], codes, weights[has_weight]

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the most probable class of each row.

        Args:
            X: an array or a data frame of shape `(n, column_count)`.

        Returns:
            Labels from `classes_`, of shape `(n,)`.

        Raises:
            ValueError: if a row has probability zero in every class.

        Examples:
            >>> model = ef.sklearn.GenerativeClassifier().fit([[0], [2], [4], [6]], list("aabb"))
            >>> print(model.predict([[1], [5]]))
            ['a' 'b']
        """
        probabilities = self.predict_proba(X)
        if len(impossible_rows := np.flatnonzero(np.isnan(probabilities[:, 0]))):
            raise ValueError(
                f"Row {impossible_rows[0]} of X has probability zero in every class, so it has no label."
            )
        return self.classes_[probabilities.argmax(axis=1)]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy: the weighted fraction of rows for which `predict` gives the label in `y`.

        Args:
            X: an array or a data frame of shape `(n, column_count)`.
            y: the true labels, of shape `(n,)`.
            sample_weight: one weight, or weights of shape `(n,)`.

        Returns:
            A number from 0 to 1.

        Raises:
            ValueError: if a value is missing, or the indexes of pandas arguments differ.

        Examples:
            >>> model = ef.sklearn.GenerativeClassifier().fit([[0], [2], [4], [6]], list("aabb"))
            >>> print(model.score([[1], [5]], ["a", "a"]))
            0.5
        """
        require_same_index(X=X, y=y, sample_weight=sample_weight)
        predicted = self.predict(X)
        weights = read_weights(sample_weight, len(predicted))
        return accuracy_score(_read_labels(y), predicted, sample_weight=weights)
