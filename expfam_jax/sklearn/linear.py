"""Generalized linear models as scikit-learn estimators."""

from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import validate_data

import expfam_jax as ef
from expfam_jax.data.alignment import require_same_index
from expfam_jax.data.arrays import read_design_matrix
from expfam_jax.sklearn.base import (
    ClassifierBase,
    EstimatorBase,
    compute_column_scales,
    convert_missing_to_nan,
    read_weights,
    run_in_float64,
)

# The ridge strength, on standardized columns, that selects the maximum-margin fit of separated classes.
_SEPARATION_RIDGE = 1e-6
_COUNT_FAMILIES = ef.named.Poisson, ef.named.NegativeBinomial, ef.named.Bernoulli, ef.named.Binomial
_DISPERSION_FAMILIES = ef.named.Normal, ef.named.Gamma, ef.named.InverseGaussian


def _require_count_range(family: ef.Family, y: np.ndarray, weights: np.ndarray) -> None:
    """Raise `ValueError` for a y outside the range of the rates or proportions of `family`."""
    maximum = getattr(family, "trials", 1 if isinstance(family, ef.named.Bernoulli) else np.inf)
    if len(rows := np.flatnonzero(((y < 0) | (y > maximum)) & (weights > 0))):
        raise ValueError(
            f"For {family!r}, y must be from 0 to {maximum}, but is {y[rows[0]]} in row {rows[0]}."
        )


class _LinearModel(EstimatorBase):
    alpha: float
    l1_ratio: float
    fit_intercept: bool
    link: str | ef.Link | None
    _read_array = staticmethod(read_design_matrix)

    def _fit_glm(
        self,
        family: ef.Family,
        X: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        ridge: ef.ElasticNet | None = None,
    ) -> None:
        """Set `result_`, `coef_` and `intercept_`. `ridge` is the penalty if `alpha` is zero."""
        penalty = ef.ElasticNet(self.alpha, self.l1_ratio) if self.alpha else ridge
        options: dict[str, Any] = {"link": self.link, "intercept": self.fit_intercept, "penalty": penalty}
        if isinstance(family, _COUNT_FAMILIES):
            _require_count_range(family, y, weights)
            if np.any(y[weights > 0] % 1):
                # A quasi-likelihood model accepts rates and proportions.
                options["dispersion"] = 1.0
        if isinstance(family, _DISPERSION_FAMILIES) and weights.sum() <= X.shape[1] + 1:
            # As frequencies, these would leave no residual degrees of freedom. `coef_` ignores their scale.
            options["var_weights"] = weights / weights[weights > 0].mean()
        else:
            options["freq_weights"] = weights
        self.result_ = jax.device_get(ef.glm(family, X, y, **options))
        coef = np.nan_to_num(np.array(self.result_.coef))  # A dropped column has no effect.
        self.intercept_, self.coef_ = (coef[0], coef[1:].T) if self.fit_intercept else (0 * coef[0], coef.T)


class GLMRegressor(RegressorMixin, _LinearModel):
    """A generalized linear model, fitted by `ef.glm`. `fit` sets `coef_`, `intercept_` and `result_`.

    Args:
        family: the family of the response. The default is `ef.named.Normal()`.
        link: a name or an `ef.Link`. The default is that of `ef.glm`.
        alpha: the strength of an `ef.ElasticNet` penalty.
        l1_ratio: the fraction of that penalty that is L1, from 0 to 1.
        fit_intercept: whether to add an intercept.

    Examples:
        >>> model = ef.sklearn.GLMRegressor(ef.named.Poisson()).fit([[0], [0], [1], [1]], [1, 3, 5, 7])
        >>> print(f"{model.coef_[0]:.4f}")  # log 3
        1.0986
    """

    def __init__(
        self,
        family: ef.Family | None = None,
        *,
        link: str | ef.Link | None = None,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
    ) -> None:
        self.family, self.link, self.fit_intercept = family, link, fit_intercept
        self.alpha, self.l1_ratio = alpha, l1_ratio

    @run_in_float64
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the coefficients.

        Args:
            X: an array or a data frame of shape `(n, column_count)`.
            y: the responses, of shape `(n,)`. For a family of counts they may be rates or proportions, with
                their exposures or trials as `sample_weight`.
            sample_weight: the number of repetitions of each row: one number, or an array of shape `(n,)`.

        Returns:
            This estimator.

        Raises:
            ValueError: if a value is missing or out of range, or the indexes of pandas arguments differ.
            TypeError: if a column of `X` is categorical or holds dates.
            FitError: if the fit fails.

        Examples:
            >>> model = ef.sklearn.GLMRegressor(ef.named.Poisson()).fit([[0], [0], [1], [1]], [1, 3, 5, 7])
            >>> print(f"{model.intercept_:.4f}")  # log 2
            0.6931
        """
        require_same_index(X=X, y=y, sample_weight=sample_weight)
        features, responses = validate_data(
            self, self._read_features(X), convert_missing_to_nan(y, "y"), dtype=float, y_numeric=True
        )
        family = ef.named.Normal() if self.family is None else self.family
        self._fit_glm(family, features, responses, read_weights(sample_weight, len(features)))
        return self

    @run_in_float64
    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the mean response of each row.

        Args:
            X: an array or a data frame of shape `(n, column_count)`.

        Returns:
            An array of shape `(n,)`.

        Raises:
            ValueError: if `X` has a missing value, or other columns than in `fit`.

        Examples:
            >>> model = ef.sklearn.GLMRegressor(ef.named.Poisson()).fit([[0], [0], [1], [1]], [1, 3, 5, 7])
            >>> print(model.predict([[1]]).round(6))
            [6.]
        """
        features = self._read_new_rows(X)
        return self.result_.predict(features)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the weighted coefficient of determination, R², of `predict` against `y`.

        Args:
            X: an array or a data frame of shape `(n, column_count)`.
            y: the true responses, of shape `(n,)`.
            sample_weight: one weight, or weights of shape `(n,)`.

        Returns:
            One minus the ratio of the residual sum of squares to the total sum of squares.

        Raises:
            ValueError: if a value is missing, or the indexes of pandas arguments differ.

        Examples:
            >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
            >>> print(f"{ef.sklearn.GLMRegressor(ef.named.Poisson()).fit(X, y).score(X, y):.2f}")
            0.80
        """
        require_same_index(X=X, y=y, sample_weight=sample_weight)
        predicted = self.predict(X)
        weights = read_weights(sample_weight, len(predicted))
        return r2_score(convert_missing_to_nan(y, "y"), predicted, sample_weight=weights)


class GLMClassifier(ClassifierBase, _LinearModel):
    """Logistic regression, or for more than two classes multinomial regression against the first class.

    Separated classes have many maximum-likelihood fits, which predict differently. After a warning, a weak
    ridge penalty then selects the one with the widest margin.

    Args:
        link: for two classes, a name such as "probit", or an `ef.Link`.
        alpha: the strength of an `ef.ElasticNet` penalty.
        l1_ratio: the fraction of that penalty that is L1, from 0 to 1.
        fit_intercept: whether to add an intercept.

    Examples:
        >>> model = ef.sklearn.GLMClassifier().fit([[0], [0], [1], [1]], list("abab"), [3, 1, 1, 3])
        >>> print(model.predict([[0], [1]]))
        ['a' 'b']
    """

    def __init__(
        self,
        *,
        link: str | ef.Link | None = None,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
    ) -> None:
        self.link, self.alpha, self.l1_ratio, self.fit_intercept = link, alpha, l1_ratio, fit_intercept

    @run_in_float64
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the coefficients. `coef_` then has a row for each class except the first.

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
            >>> model = ef.sklearn.GLMClassifier().fit([[0], [0], [1], [1]], list("abab"), [3, 1, 1, 3])
            >>> print(model.coef_.round(4))  # log 9
            [[2.1972]]
        """
        features, codes, weights = self._read_classes(X, y, sample_weight)
        class_count = len(self.classes_)
        family = ef.named.Bernoulli() if class_count == 2 else ef.named.Categorical(class_count)
        self._fit_glm(family, features, codes, weights)
        if self.result_.status == ef.Status.BOUNDARY and not self.alpha:
            _, std = compute_column_scales(features, weights)
            self._fit_glm(family, features, codes, weights, ef.ElasticNet(_SEPARATION_RIDGE * std**2, 0.0))
        self.intercept_, self.coef_ = np.atleast_1d(self.intercept_), np.atleast_2d(self.coef_)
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
            >>> model = ef.sklearn.GLMClassifier().fit([[0], [0], [1], [1]], list("abab"), [3, 1, 1, 3])
            >>> print(model.predict_proba([[1]]).round(6))
            [[0.25 0.75]]
        """
        features = self._read_new_rows(X)
        probabilities = np.array(self.result_.predict(features))
        return (
            probabilities if probabilities.ndim == 2 else np.column_stack([1 - probabilities, probabilities])
        )
