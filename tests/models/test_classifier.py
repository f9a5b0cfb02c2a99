import pathlib

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax

import expfam_jax as ef

from reference import load

IRIS = pd.read_csv(pathlib.Path(__file__).parents[1] / "data" / "iris.csv")
X, Y = IRIS.iloc[:, :4], IRIS.iloc[:, 4]
MASS = load("published")["iris_discriminant"]["expected"]
NORMAL = ef.named.MultivariateNormal(4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shared"), [("lda_mle", "cov"), ("qda_mle", ())])
def test_iris_discriminant_matches_mass(name, shared):
    model = ef.fit_classifier(NORMAL, X, Y, shared=shared)
    assert np.flatnonzero(model.predict(X.iloc[:, ::-1]) != Y).tolist() == MASS[name]["misclassified_rows"]
    np.testing.assert_allclose(model.predict_proba(X.iloc[[70, 83, 133]]), MASS[name]["posterior"], rtol=1e-8)
    assert "versicolor" in repr(model)


def test_shared_covariance_gives_linear_log_odds():
    model = ef.fit_classifier(
        NORMAL, X[50:], Y[50:], shared="cov", class_priors={"virginica": 3, "versicolor": 1}
    )
    means = X[50:].groupby(Y[50:]).mean().to_numpy()
    coefficients = np.linalg.solve(
        np.cov((X[50:] - X[50:].groupby(Y[50:]).transform("mean")).T, ddof=0), means[1] - means[0]
    )
    x = np.random.default_rng(0).normal(0, 20, (50, 4))
    np.testing.assert_allclose(
        model.log_odds(x), (x - means.mean(axis=0)) @ coefficients + np.log(3), rtol=1e-9
    )


@pytest.mark.slow
def test_tied_fit_matches_pooled_closed_form():
    x, custom_normal = X.iloc[20:, 1], ef.Family(lambda x: [x, x**2], ef.Real(), names=["x", "square"])
    pooled = ef.fit_classifier(ef.named.Normal(), x, Y[20:], shared="sigma")
    tied = ef.fit_classifier(custom_normal, x, Y[20:], shared="square")
    np.testing.assert_allclose(tied.predict_proba(x), pooled.predict_proba(x), atol=1e-8)
    pooled = ef.fit_classifier(ef.named.Gamma(), x, Y[20:], shared="shape")
    tied = ef.fit_classifier(ef.independent(ef.named.Gamma()), x.to_frame(), Y[20:], shared=[0])
    np.testing.assert_allclose(tied.components.eta, pooled.components.eta, rtol=1e-8)


def test_weighted_naive_bayes_on_mixed_columns_matches_scipy():
    rng = np.random.default_rng(0)
    y = rng.random(200) < 0.3
    x, weights = np.column_stack([rng.normal(y), rng.poisson(2 + y)]), rng.integers(3, size=200)
    model = ef.fit_classifier(ef.independent(ef.named.Normal(), ef.named.Poisson()), x, y, weights=weights)
    classes = [np.repeat(x[y == label], weights[y == label], axis=0) for label in (False, True)]
    log_joint = [
        np.log(len(rows))
        + stats.norm(*stats.norm.fit(rows[:, 0])).logpdf(x[:, 0])
        + stats.poisson(rows[:, 1].mean()).logpmf(x[:, 1])
        for rows in classes
    ]
    np.testing.assert_allclose(model.predict_proba(x), softmax(log_joint, axis=0).T)
    assert model.predict(x).dtype == bool


def test_unobserved_category_has_zero_probability_unless_smoothed():
    categorical, x, y = ef.named.Categorical(3), [0, 0, 1, 1, 1], list("aaabb")
    with pytest.warns(ef.FitWarning, match="Class 'a': BOUNDARY"):
        model = ef.fit_classifier(categorical, x, y)
    with pytest.raises(ValueError, match="Row 1 is NaN, or impossible"):
        model.predict([0, 2])
    smoothed = ef.fit_classifier(categorical, x, y, prior=ef.conjugate_prior(categorical, [0, 1, 2]))
    np.testing.assert_allclose(smoothed.log_odds(2), np.log(2 / 5 / (3 / 6)))


def test_invalid_input_raises_descriptive_errors():
    with pytest.raises(ef.FitError, match="Class 'versicolor': NO_SOLUTION"):
        ef.fit_classifier(NORMAL, X[:53], Y[:53])
    with pytest.raises(ef.FitError, match="Row 77 is NaN"):
        ef.fit_classifier(NORMAL, X.mask(X.index.to_numpy()[:, None].repeat(4, 1) == 77), Y)
    with pytest.raises(ValueError, match="label of row 3 is missing"):
        ef.fit_classifier(NORMAL, X, Y.astype("category").mask(Y.index == 3))
    with pytest.raises(TypeError, match="mix kinds"):
        ef.fit_classifier(ef.named.Normal(), [1, 2, 3, 4], [1, 1, "1", "1"])
    with pytest.raises(ValueError, match="different indexes"):
        ef.fit_classifier(NORMAL, X, Y[::-1])


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [False, True])
def test_invalid_row_is_reported_by_its_index_in_x(is_tied):
    family = ef.Family(lambda x: [x, x**2], ef.Integers(0, 3))
    x, y = [0, 1, 2, 3, 1, 7, 3, 0], list("abababab")
    model = ef.fit_classifier(family, x, y, shared=[1] if is_tied else (), throw=False)
    assert model.status == ef.Status.INVALID_DATA
    assert model.message.startswith("Class 'b': INVALID_DATA: Row 5 is outside")
    assert "Class 'a'" not in model.message
    with pytest.raises(ValueError, match="status is INVALID_DATA"):
        model.predict([1])
