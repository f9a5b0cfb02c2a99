"""Responses whose natural parameters are linear in X."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special

import expfam_jax as ef
from expfam_jax import Status, named

import families

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (80, 2))
Z, DESIGN = 0.5 + X @ [0.6, -0.3], sm.add_constant(X)
COUNTS, COIN = RNG.poisson(np.exp(Z)), ef.Family(lambda x: x, ef.Finite([0, 1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("custom_family", "family", "y", "link"),
    [
        (families.poisson, named.Poisson(), COUNTS, None),
        (COIN, named.Bernoulli(), COUNTS > 1, None),
        (COIN, named.Bernoulli(), COUNTS > 1, "probit"),
    ],
    ids=["Poisson", "logistic", "probit"],
)
def test_custom_family_matches_named_model(custom_family, family, y, link):
    result, classical = (ef.glm(candidate, X, y, link=link) for candidate in (custom_family, family))
    assert_allclose([result.coef[:, 0], result.stderr[:, 0]], [classical.coef, classical.stderr], rtol=1e-8)
    assert_allclose([result.loglik, result.deviance], [classical.loglik, classical.deviance], rtol=1e-8)


@pytest.mark.slow
def test_geometric_with_log_link_matches_negative_binomial():
    result = ef.glm(named.Geometric(), X, COUNTS, link="log")
    classical = ef.glm(named.NegativeBinomial(1), X, COUNTS)
    assert_allclose([result.coef[:, 0], result.stderr[:, 0]], [classical.coef, classical.stderr], rtol=1e-8)
    assert_allclose(result.predict_interval(X[:3]), classical.predict_interval(X[:3]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "y", "vary"),
    [
        (named.Normal(), RNG.normal(Z, 1 + X[:, 0] / 3), [0, 1]),
        (named.Beta(), RNG.beta(3 + 2 * X[:, 0], 2), None),
        (named.VonMises(), RNG.vonmises(Z, 3), None),
        (named.ConwayMaxwellPoisson(), RNG.binomial(9, special.expit(Z)), ["x"]),
    ],
    ids=["heteroscedastic", "beta", "circular", "Conway-Maxwell-Poisson"],
)
def test_score_is_zero_and_stderr_inverts_information(family, y, vary):
    result = ef.glm(family, X, y, vary=vary)
    distribution, varying_count = result.distribution(), result.coef.shape[1]
    assert_allclose(distribution.eta[:, :varying_count], DESIGN @ result.coef, atol=1e-12)
    assert len(result.fixed_eta) == 2 - varying_count
    is_free = np.array([True, True] + [True, varying_count == 2] * 2)
    assert_allclose(
        (DESIGN.T @ (family.statistics(y) - family.moments(distribution.eta))).ravel()[is_free], 0, atol=1e-6
    )
    information = np.einsum("nab,ni,nj->iajb", family.fisher(distribution.eta), DESIGN, DESIGN).reshape(6, 6)
    errors = np.zeros(6)
    errors[is_free] = np.sqrt(np.diag(np.linalg.inv(information[np.ix_(is_free, is_free)])))
    assert_allclose(result.stderr, errors.reshape(3, 2)[:, :varying_count], rtol=1e-6)


def test_truncated_poisson_matches_statsmodels():
    y = COUNTS + 1
    result = ef.glm(ef.truncate(named.Poisson(), ef.Integers(1, 100)), X, y)
    expected = sm.TruncatedLFPoisson(y, DESIGN).fit(method="newton", disp=False)
    assert_allclose([result.coef[:, 0], result.stderr[:, 0]], [expected.params, expected.bse], rtol=1e-5)
    assert_allclose(result.loglik, expected.llf)


@pytest.mark.slow
def test_category_absent_from_a_group_diverges():
    group, y = np.repeat([0, 1], [6, 4]), [0, 0, 1, 1, 1, 2, 0, 1, 1, 1]
    result = ef.glm(named.Categorical(3), group, y, throw=False)
    assert result.status == Status.BOUNDARY
    assert "grow: x == 2: x0." in result.message
    assert_allclose(result.predict([0, 1]), [[2 / 6, 3 / 6, 1 / 6], [1 / 4, 3 / 4, 0]], atol=1e-10)
    probabilities = np.array([[2 / 6, 3 / 6, 1 / 6], [1 / 4, 3 / 4, np.nan]])
    errors = np.sqrt(probabilities * (1 - probabilities) / [[6], [4]])
    upper = result.predict_interval([0, 1], level=special.erf(0.5**0.5))[..., 1]  # one standard error
    assert_allclose(upper, probabilities + errors)
