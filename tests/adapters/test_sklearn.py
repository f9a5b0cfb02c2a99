import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import base, datasets, discriminant_analysis, linear_model, naive_bayes
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from expfam_jax import named
from expfam_jax.sklearn import DensityEstimator, GenerativeClassifier, GLMClassifier, GLMRegressor

rng = np.random.default_rng(0)
IRIS, SPECIES = datasets.load_iris(return_X_y=True)
X = rng.normal(size=(150, 4))
COUNTS = rng.poisson(np.exp(1 + X[:, 0] / 2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::expfam_jax.FitWarning")  # The checks use separated or tiny data.
@parametrize_with_checks([GLMRegressor(), GLMClassifier(), GenerativeClassifier(), DensityEstimator()])
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_regressions_agree_with_other_libraries():
    estimator = GLMRegressor(named.Poisson(), alpha=0.1).fit(X, COUNTS)
    reference = linear_model.PoissonRegressor(alpha=0.1, tol=1e-10, solver="newton-cholesky").fit(X, COUNTS)
    assert_allclose(estimator.coef_, reference.coef_, rtol=1e-7)
    assert_allclose(estimator.intercept_, reference.intercept_, rtol=1e-7)
    for labels in np.array(["few", "many"])[1 * (COUNTS > 2)], np.clip(COUNTS, 2, 4):
        codes = np.unique(labels, return_inverse=True)[1]
        expected = sm.MNLogit(codes, sm.add_constant(X)).fit(disp=False).predict()
        assert_allclose(GLMClassifier().fit(X, labels).predict_proba(X), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("estimator", "reference"),
    [
        (GenerativeClassifier(), naive_bayes.GaussianNB()),
        (
            GenerativeClassifier(named.MultivariateNormal, shared="cov"),
            discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr"),
        ),
    ],
)
def test_generative_classifiers_match_scikit_learn(estimator, reference):
    actual, expected = (
        model.fit(IRIS + 1e4, SPECIES).predict_proba(IRIS + 1e4) for model in (estimator, reference)
    )
    assert_allclose(actual, expected, atol=1e-5)


def test_grid_search_uses_float64_in_float32_mode():
    with jax.enable_x64(False):
        pipeline = make_pipeline(StandardScaler(), GLMRegressor(named.Poisson()))
        search = GridSearchCV(pipeline, {"glmregressor__alpha": [1000.0, 0.001]}, cv=2).fit(X, COUNTS)
        actual = pickle.loads(pickle.dumps(search)).predict(X)
    assert search.best_params_ == {"glmregressor__alpha": 0.001}
    assert_allclose(actual, search.predict(X), rtol=1e-14)
    assert_allclose(actual.sum(), COUNTS.sum(), rtol=1e-10)


@pytest.mark.slow
def test_density_estimator_fits_independent_columns_and_mixture():
    counts = np.column_stack([COUNTS, COUNTS[::-1] + 1])
    actual = DensityEstimator(named.Poisson()).fit(counts).score_samples(counts)
    assert_allclose(actual, stats.poisson(counts.mean(axis=0)).logpmf(counts).sum(axis=1))
    petals = IRIS[:, 2:3]
    single, mixture = (
        DensityEstimator(named.Normal(), components=k, random_state=0).fit(petals) for k in (1, 2)
    )
    assert mixture.score(petals) > single.score(petals) + 0.5
    assert mixture.sample(7).shape == (7, 1)


EXPOSURES = rng.uniform(0.5, 3, 150)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [0.0, 0.1])
@pytest.mark.parametrize(
    ("family", "power", "y"),
    [(named.Poisson(), 1, COUNTS / EXPOSURES), (named.Gamma(), 2, COUNTS + EXPOSURES)],
    ids=["poisson", "gamma"],
)
def test_rates_with_weights_of_any_scale_match_scikit_learn(family, power, y, alpha):
    options = {"alpha": alpha, "link": "log"}
    reference = linear_model.TweedieRegressor(power=power, tol=1e-12, solver="newton-cholesky", **options)
    for weights in EXPOSURES, EXPOSURES / EXPOSURES.sum(), EXPOSURES * 1e-12, 2.5, 0.01:
        estimator = GLMRegressor(family, **options).fit(X, y, sample_weight=weights)
        assert_allclose(
            estimator.predict(X), reference.fit(X, y, sample_weight=weights).predict(X), rtol=1e-7
        )


def test_proportions_with_their_trials_as_weights_give_the_binomial_fit():
    trials = COUNTS + rng.integers(1, 5, 150)
    estimator = GLMRegressor(named.Bernoulli()).fit(X, COUNTS / trials, sample_weight=trials)
    expected = sm.GLM(
        np.column_stack([COUNTS, trials - COUNTS]), sm.add_constant(X), sm.families.Binomial()
    ).fit()
    assert_allclose(estimator.result_.coef, expected.params, rtol=1e-7)
    assert_allclose(estimator.result_.stderr, expected.bse, rtol=1e-5)


@pytest.mark.parametrize(("family", "maximum"), [(named.Poisson(), "inf"), (named.Binomial(3), "3")])
def test_negative_rate_raises(family, maximum):
    with pytest.raises(ValueError, match=f"y must be from 0 to {maximum}, but is -0.5 in row 0"):
        GLMRegressor(family).fit(X, np.full(150, -0.5))


ESTIMATORS = [GLMRegressor(), GLMClassifier(), GenerativeClassifier(), DensityEstimator()]
LABELS = 1 * (COUNTS > 2)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_masks_indexes_and_dates_are_not_read_as_numbers(estimator):
    fit, frame = base.clone(estimator).fit, pd.DataFrame(X, columns=list("abcd"))
    fitted = base.clone(estimator).fit(X, LABELS, sample_weight=2)
    assert_allclose(fitted.score(X, LABELS), fit(pl.from_pandas(frame), LABELS).score(frame, LABELS))
    masked = np.ma.masked_greater(X, 2)
    for call in fit, fitted.score:
        for features in masked, list(masked):
            with pytest.raises(ValueError, match="X contains NaN"):
                call(features, LABELS)
    with pytest.raises(ValueError, match="sample_weight contains NaN"):
        fit(X, LABELS, sample_weight=np.ma.masked_greater(EXPOSURES, 2))
    with pytest.raises(ValueError, match="sample_weight must not be negative"):
        fit(X, LABELS, sample_weight=EXPOSURES - 1)
    with pytest.raises(ValueError, match="X and sample_weight have different indexes"):
        fit(frame, LABELS, sample_weight=pd.Series(EXPOSURES).sort_values())
    with pytest.raises(TypeError, match="'day' of X must hold real numbers"):
        fit(pl.DataFrame({"a": X[:, 0], "day": np.arange(150).astype("datetime64[D]")}), LABELS)


@pytest.mark.parametrize("estimator", ESTIMATORS[:3], ids=repr)
def test_masked_or_misaligned_target_raises(estimator):
    fitted = base.clone(estimator).fit(X, pd.Series(LABELS, dtype="category"))
    for call in fitted.score, fitted.fit:
        with pytest.raises(ValueError, match=r"y is missing in row|contains NaN"):
            call(X, np.ma.masked_where(COUNTS == 3, LABELS))
        with pytest.raises(ValueError, match="X and y have different indexes"):
            call(pd.DataFrame(X), pd.Series(LABELS).sort_values())


@pytest.mark.parametrize("estimator", ESTIMATORS[:2], ids=repr)
def test_categorical_design_column_raises(estimator):
    with pytest.raises(TypeError, match="'dose' of X is categorical"):
        base.clone(estimator).fit(pd.DataFrame({"a": X[:, 0], "dose": pd.Categorical(COUNTS)}), LABELS)
