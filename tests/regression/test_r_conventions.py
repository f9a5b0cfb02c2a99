"""What the manual says of R's conventions, against R's formulas."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

rng = np.random.default_rng(0)
X, WEIGHTS, Y = rng.normal(size=(60, 2)), rng.uniform(0.5, 2, 60), rng.wald(2, 5, 60)


def test_estimated_dispersion_gives_t_intervals_and_f_test():
    result = ef.glm(ef.named.Normal(), X, Y)
    assert_allclose(result.confint()[:, 1] - result.coef, stats.t(57).ppf(0.975) * result.stderr)
    residual = np.linalg.lstsq(np.column_stack([np.ones(60), X]), Y)[1][0]
    f_statistic = (60 * Y.var() - residual) / 2 / (residual / 57)
    assert_allclose(
        ef.likelihood_ratio(result.null, result), [2 * f_statistic, 2, stats.f(2, 57).sf(f_statistic)]
    )


def test_weighted_inverse_gaussian_loglik_of_r_matches_frequency_weights():
    result = ef.glm(ef.named.InverseGaussian(), X, Y, link="log", freq_weights=WEIGHTS)
    mean, total = np.asarray(result.predict()), WEIGHTS.sum()
    deviance = np.sum(WEIGHTS * (Y - mean) ** 2 / (Y * mean**2))
    assert_allclose(
        -2 * result.loglik, total * (np.log(2 * np.pi * deviance / total) + 1) + 3 * WEIGHTS @ np.log(Y)
    )
    shape = WEIGHTS * 60 / deviance
    weighted = ef.glm(ef.named.InverseGaussian(), X, Y, link="log", var_weights=WEIGHTS)
    assert_allclose(weighted.loglik, stats.invgauss(mean / shape, scale=shape).logpdf(Y).sum())
