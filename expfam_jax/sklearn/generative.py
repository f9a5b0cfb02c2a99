"""Generative classifiers and densities as scikit-learn estimators."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import expfam_jax as ef
from expfam_jax.bayes.posterior import Prior
from expfam_jax.data.alignment import require_same_index
from expfam_jax.data.types import NamedValues
from expfam_jax.sklearn.base import (
    ClassifierBase,
    EstimatorBase,
    compute_column_scales,
    read_weights,
    run_in_float64,
)

RowFamily: TypeAlias = ef.Family | Callable[[int], ef.Family]
"""The family of a row or of one column, or a function from the number of columns to a family."""

# The weight of the pseudo-observations that keep a default normal from collapsing on a constant column.
_SMOOTHING_WEIGHT = 1e-9


class _GenerativeModel(EstimatorBase):
    family: RowFamily | None
    prior: Prior | None

    def _build_model(self, X: np.ndarray, weights: np.ndarray) -> tuple[ef.Family, Any]:
        """Return the family of one row of `X`, and the prior."""
        column_count = X.shape[1]
        if self.family is None:
            normal = ef.named.MultivariateNormal(column_count, "diagonal")  # type: ignore[abstract]
            mean, std = compute_column_scales(X, weights)
            smoothing = ef.conjugate_prior(normal, [mean - std, mean + std], weights=[_SMOOTHING_WEIGHT] * 2)
            return normal, smoothing if self.prior is None else self.prior
        family = self.family if isinstance(self.family, ef.Family) else self.family(column_count)
        is_per_column = column_count > 1 and not family.support.event_shape
        return ef.independent(*[family] * column_count) if is_per_column else family, self.prior


def _to_points(family: ef.Family, X: np.ndarray) -> np.ndarray:
    """Remove the column axis of `X` if the points of `family` are numbers."""
    return X if family.support.event_shape else X[:, 0]


class GenerativeClassifier(ClassifierBase, _GenerativeModel):
    """A classifier with one distribution for each class, fitted by `ef.fit_classifier`. `fit` sets `result_`.

    Args:
        family: the family of a row; or that of one number, which models each column independently; or a
            function of the number of columns, such as `ef.named.MultivariateNormal`. The default is Gaussian
            naive Bayes.
        shared: the parameters that all classes share, as in `ef.fit_classifier`.
        prior: a conjugate prior on each class's parameters, as in `ef.fit_classifier`.
        class_priors: the prior probabilities, by label or in the order of `classes_`. The default is the
            frequencies of the classes.

    Examples:
        >>> model = ef.sklearn.GenerativeClassifier().fit([[0], [2], [4], [6]], list("aabb"))
        >>> print(model.predict([[1], [5]]))
        ['a' 'b']
    """

    def __init__(
        self,
        family: RowFamily | None = None,
        *,
        shared: str | Sequence[str | int] = (),
        prior: Prior | None = None,
        class_priors: NamedValues | None = None,
    ) -> None:
        self.family, self.shared, self.prior, self.class_priors = family, shared, prior, class_priors

    @run_in_float64
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit a distribution to the rows of each class.

        Args:
            X: an array or a data frame of shape `(n, column_count)`.
            y: the labels, of shape `(n,)`.
            sample_weight: the number of repetitions of each row: one number, or an array of shape `(n,)`.

        Returns:
            This estimator.

        Raises:
            ValueError: if a value is missing, `y` has one class, or the indexes of pandas arguments differ.
            FitError: if the fit fails.

        Examples:
            >>> print(ef.sklearn.GenerativeClassifier().fit([[0], [2], [4], [6]], list("aabb")).classes_)
            ['a' 'b']
        """
        features, codes, weights = self._read_classes(X, y, sample_weight)
        family, prior = self._build_model(features, weights)
        options: dict[str, Any] = {"shared": self.shared, "prior": prior, "class_priors": self.class_priors}
        points, labels = _to_points(family, features), self.classes_[codes]
        result = ef.fit_classifier(family, points, labels, weights=weights, **options)
        self.result_ = dataclasses.replace(
            result, **jax.device_get({"distribution": result.distribution, "_fits": result._fits})
        )
        return self

    @run_in_float64
    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Predict the probability of each class.

        Args:
            X: an array or a data frame of shape `(n, column_count)`.

        Returns:
            An array of shape `(n, class_count)`, with the classes in the order of `classes_`.

        Raises:
            ValueError: if `X` has a missing value, or other columns than in `fit`.

        Examples:
            >>> model = ef.sklearn.GenerativeClassifier().fit([[0], [2], [4], [6]], list("aabb"))
            >>> print(model.predict_proba([[3]]).round(6))
            [[0.5 0.5]]
        """
        features = self._read_new_rows(X)
        return np.array(self.result_.predict_proba(_to_points(self.result_.components.family, features)))


class DensityEstimator(DensityMixin, _GenerativeModel):
    """A density of the rows, fitted by `ef.fit`, or by `ef.fit_mixture` if it has several components.

    `fit` sets `result_` to the result of that function.

    Args:
        family: as in `GenerativeClassifier`. The default is an independent normal for each column.
        components: the number of mixture components.
        prior: a prior on the parameters, as in `ef.fit`.
        random_state: a seed or a NumPy `RandomState`, for the initialization of a mixture and for `sample`.

    Examples:
        >>> model = ef.sklearn.DensityEstimator(ef.named.Poisson()).fit([[1], [3]])
        >>> print(model.score_samples([[0]]).round(6))
        [-2.]
    """

    def __init__(
        self,
        family: RowFamily | None = None,
        *,
        components: int = 1,
        prior: Prior | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.family, self.components, self.prior, self.random_state = family, components, prior, random_state

    @run_in_float64
    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the density.

        Args:
            X: an array or a data frame of shape `(n, column_count)`.
            y: ignored. It exists for scikit-learn's pipelines.
            sample_weight: the number of repetitions of each row: one number, or an array of shape `(n,)`.

        Returns:
            This estimator.

        Raises:
            ValueError: if a value is missing, or the indexes of pandas arguments differ.
            FitError: if the fit fails.

        Examples:
            >>> print(ef.sklearn.DensityEstimator(ef.named.Poisson()).fit([[1], [3]]).result_.params["rate"])
            2.0
        """
        require_same_index(X=X, sample_weight=sample_weight)
        features = validate_data(self, self._read_features(X), dtype=float)
        has_weight = (weights := read_weights(sample_weight, len(features))) != 0
        family, prior = self._build_model(features[has_weight], weights[has_weight])
        fit: Any = functools.partial(ef.fit_mixture, components=self.components, key=self._create_key())
        fit = ef.fit if self.components == 1 else fit
        self.result_ = jax.device_get(fit(family, _to_points(family, features), weights=weights, prior=prior))
        return self

    @run_in_float64
    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Compute the log density or log mass of each row.

        Args:
            X: an array or a data frame of shape `(n, column_count)`.

        Returns:
            An array of shape `(n,)`.

        Raises:
            ValueError: if `X` has a missing value, or other columns than in `fit`.

        Examples:
            >>> model = ef.sklearn.DensityEstimator(ef.named.Poisson()).fit([[1], [3]])
            >>> print(model.score_samples([[0]]).round(6))
            [-2.]
        """
        features = self._read_new_rows(X)
        return self.result_.distribution.log_prob(_to_points(self.result_.family, features))

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Compute the mean log likelihood of the rows.

        Args:
            X: an array or a data frame of shape `(n, column_count)`.
            y: ignored. It exists for scikit-learn's pipelines.

        Returns:
            The mean of `score_samples(X)`.

        Raises:
            ValueError: if `X` has a missing value, or other columns than in `fit`.

        Examples:
            >>> print(f"{ef.sklearn.DensityEstimator(ef.named.Poisson()).fit([[1], [3]]).score([[0]]):.1f}")
            -2.0
        """
        return float(self.score_samples(X).mean())

    @run_in_float64
    def sample(self, n_samples: int = 1) -> np.ndarray:
        """Draw independent rows from the fitted density, with a key from `random_state`.

        Args:
            n_samples: the number of rows.

        Returns:
            An array of shape `(n_samples, column_count)`.

        Raises:
            NotFittedError: if `fit` has not been called.

        Examples:
            >>> print(ef.sklearn.DensityEstimator(ef.named.Poisson()).fit([[1], [3]]).sample(5).shape)
            (5, 1)
        """
        check_is_fitted(self)
        return self.result_.distribution.sample(self._create_key(), n_samples).reshape(n_samples, -1)

    def _create_key(self) -> jax.Array:
        return jax.random.key(check_random_state(self.random_state).randint(2**31))
