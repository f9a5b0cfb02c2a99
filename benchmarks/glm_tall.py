"""Is one large regression, with standard errors, faster than scikit-learn's, glum's and statsmodels'?"""

import functools

import numpy as np
from scipy import special

import expfam_jax as ef

from harness import (
    PRECISION,
    QUICK,
    Peer,
    cast_to_precision,
    compare_with_peers,
    format_bound,
    get_memory_bytes,
    measure_first_call,
    report_row,
    start_report,
)

TOLERANCE = 1e-8 if PRECISION == "float64" else 1e-4


def simulate_data(kind, n, p, rare_column_count=0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    X[:, :rare_column_count] = rng.random((n, rare_column_count)) < 20 / n
    z = X @ rng.normal(0, p**-0.5, p) * (1 if kind == "logistic" else 0.5)
    return cast_to_precision(X), cast_to_precision(
        rng.random(n) < special.expit(z) if kind == "logistic" else rng.poisson(np.exp(z))
    )


def fit_with_library(kind, X, y):
    result = ef.glm(ef.named.Bernoulli() if kind == "logistic" else ef.named.Poisson(), X, y)
    return np.asarray(result.coef), np.asarray(result.stderr)


def fit_with_sklearn(kind, X, y):
    """Return the coefficients. scikit-learn computes no standard errors, so its time excludes them."""
    from sklearn import linear_model

    options = {"solver": "newton-cholesky", "tol": TOLERANCE}
    is_logistic = kind == "logistic"
    model = (
        linear_model.LogisticRegression(C=np.inf, **options)
        if is_logistic
        else linear_model.PoissonRegressor(alpha=0, **options)
    )
    return np.append(model.fit(X, y).intercept_, model.coef_)


def fit_with_glum(kind, X, y):
    """Return the coefficients. The time excludes standard errors."""
    import glum

    family = "binomial" if kind == "logistic" else "poisson"
    model = glum.GeneralizedLinearRegressor(family=family, alpha=0, gradient_tol=TOLERANCE).fit(X, y)
    return np.append(model.intercept_, model.coef_)


def fit_with_statsmodels(kind, X, y):
    import statsmodels.api as sm

    fit = sm.GLM(
        y, sm.add_constant(X), sm.families.Binomial() if kind == "logistic" else sm.families.Poisson()
    ).fit()
    return np.array([fit.params, fit.bse])[0]


def measure_extra_memory(kind):
    """Return the increase of peak memory after JAX has started, compilation included, over `X.nbytes`."""
    fit_with_library(kind, *simulate_data(kind, 100, 2))
    X, y = simulate_data(kind, 500_000, 50)
    initial_bytes = get_memory_bytes("VmRSS")
    return (measure_first_call(lambda: fit_with_library(kind, X, y))[2] - initial_bytes) / X.nbytes


start_report(__doc__)
report_row(
    "memory beyond X, as a multiple of its size", accuracy=format_bound(measure_extra_memory("logistic"), 2)
)
for shape in [(500_000, 50), (1000, 10), (20_000, 500), (500_000, 50, 5)][: 2 if QUICK else None]:
    for kind in "logistic", "poisson":
        data, is_headline = (kind, *simulate_data(kind, *shape)), shape == (500_000, 50)
        peers = [
            Peer("scikit-learn", functools.partial(fit_with_sklearn, *data), 1 + is_headline, "sklearn"),
            Peer("glum", functools.partial(fit_with_glum, *data), 1 + is_headline, "glum"),
            Peer("statsmodels", functools.partial(fit_with_statsmodels, *data), 20, "statsmodels"),
        ]
        task = f"{kind} {shape[0]:,} x {shape[1]}{', 5 rare columns' * (len(shape) > 2)}"
        compare_with_peers(
            task, functools.partial(fit_with_library, *data), *peers[: 2 + (is_headline and not QUICK)]
        )
