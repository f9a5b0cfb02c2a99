import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef
from expfam_jax import Status, named

import families

KEY, RNG = jax.random.key(0), np.random.default_rng(0)


def test_truncate_renormalizes_on_subset():
    distribution = ef.truncate(families.normal, ef.Interval(-1, 2))([0.5, -0.5])
    assert_allclose(distribution.log_prob([0.0, 3.0]), stats.truncnorm.logpdf([0, 3], -1.5, 1.5, 0.5))
    weighted = ef.Family(lambda x: x, ef.Finite([1, 2, 3], weights=[1, 2, 6]))
    assert_allclose(ef.truncate(weighted, ef.Finite([2, 3]))(0.0).prob([1, 2, 3]), [0, 0.25, 0.75])
    arc = ef.truncate(named.VonMises(), ef.Interval(2, 4)).from_params(mu=3, kappa=2)
    assert_allclose(arc.mean(), 3)


def test_truncated_fit_reports_conventional_params():
    family = ef.truncate(named.Poisson(), ef.Integers(1))
    result = ef.fit(family, [1, 1, 2, 3, 5])
    assert_allclose(result.params_stderr["rate"], result.params["rate"] * result.stderr[0])
    assert "rate" in str(result)
    u_shaped = ef.truncate(named.Normal(), ef.Interval(0, 1))([0.0, 1.0])
    assert np.isnan(list(u_shaped.params.values())).all()


def test_fix_gives_normal_with_known_variance():
    family, x = ef.fix(named.Normal(), {"x^2": -1 / 8}), RNG.normal(3, 2, 50)
    result = ef.fit(family, x)
    assert_allclose([result.params["mu"], result.params["sigma"]], [x.mean(), 2])
    assert_allclose(list(result.params_stderr.values()), [2 / 50**0.5, 0], atol=1e-12)
    assert_allclose(result.loglik, stats.norm.logpdf(x, x.mean(), 2).sum())
    distribution = family.from_params(mu=3, sigma=2)
    assert_allclose(
        [distribution.cdf(4.0), distribution.entropy()], [stats.norm.cdf(0.5), stats.norm(3, 2).entropy()]
    )
    assert_allclose(ef.kl(distribution, named.Normal().from_params(mu=5, sigma=2)), 0.5)
    assert_allclose(family.fisher(distribution.eta), [[4]])
    with pytest.raises(ValueError, match="holds fixed"):
        family.from_params(mu=3, sigma=1)


@pytest.mark.slow
def test_fix_fits_custom_and_multivariate_families():
    x = RNG.gamma(3, 2, 40)
    assert_allclose(ef.fit(ef.fix(families.gamma, {0: 2.0}), x).eta, [-3 / x.mean()])
    x = RNG.normal(size=(30, 6)) + 0.5
    centered = ef.fix(named.MultivariateNormal(6), dict.fromkeys(range(6), 0))
    result = ef.fit(centered, x)
    assert_allclose(result.params["cov"], x.T @ x / 30, rtol=1e-9)
    assert result.distribution.sample(KEY, 2).shape == (2, 6)


@pytest.mark.slow
def test_exp_transform_of_normal_matches_log_normal():
    x, reference = RNG.lognormal(1, 0.5, (3, 40)), stats.lognorm(0.5, 0, np.e)
    for family in (ef.transform(base, jnp.exp, jnp.log) for base in (named.Normal(), families.normal)):
        distribution = family([4.0, -2.0])
        assert_allclose(distribution.log_prob([-1, 0, 2]), reference.logpdf([-1, 0, 2]))
        assert_allclose(distribution.cdf([-1, 2, np.inf]), reference.cdf([-1, 2, np.inf]))
        assert_allclose(distribution.quantile([0, 0.3, 1]), reference.ppf([0, 0.3, 1]))
        results, expected = ef.fit(family, x), ef.fit(named.LogNormal(), x)
        for name in "eta", "loglik", "cov", "aic":
            assert_allclose(getattr(results[1], name), getattr(expected[1], name), rtol=1e-7)
    assert_allclose([distribution.mean(), distribution.entropy()], [reference.mean(), reference.entropy()])
    with pytest.raises(ef.FitError, match="Row 1 is outside"):
        ef.fit(family, [1, -2, 3])


@pytest.mark.slow
def test_transform_handles_decreasing_discrete_and_vector_maps():
    inverse = ef.transform(named.Gamma().from_params(shape=3, rate=2), lambda x: 1 / x, lambda y: 1 / y)
    assert_allclose(
        [inverse.cdf(0.7), inverse.quantile(0.2)],
        [stats.invgamma.cdf(0.7, 3, 0, 2), stats.invgamma.ppf(0.2, 3, 0, 2)],
    )
    from_one = ef.transform(named.Geometric(), lambda x: x + 1, lambda y: y - 1, ef.Integers(1)).from_params(
        p=0.3
    )
    assert_allclose(
        [from_one.log_prob([0, 2]), from_one.cdf([0, 2])],
        [stats.geom.logpmf([0, 2], 0.3), stats.geom.cdf([0, 2], 0.3)],
    )
    logistic_normal = ef.transform(
        named.MultivariateNormal(2),
        lambda x: jax.nn.softmax(jnp.append(x, 0)),
        lambda y: jnp.log(y[:2] / y[2]),
        ef.Simplex(3),
    ).from_params(mean=[0, 0], cov=np.eye(2))
    y = np.asarray(logistic_normal.sample(KEY, 4))
    assert_allclose(
        logistic_normal.log_prob(y), stats.norm.logpdf(np.log(y[:, :2] / y[:, 2:])).sum(1) - np.log(y).sum(1)
    )


@pytest.mark.slow
def test_transform_is_differentiable_in_closure_parameter():
    def compute_loglik(power):
        family = ef.transform(
            named.Exponential(), lambda x: x ** (1 / power), lambda y: y**power, ef.Positive()
        )
        return ef.fit(family, x).loglik

    x = RNG.weibull(2, 30)
    shape, _, _ = stats.weibull_min.fit(x, floc=0)
    assert abs(jax.jit(jax.grad(compute_loglik))(shape)) < 1e-2 < jax.grad(compute_loglik)(shape / 2)


COMPONENTS = named.Normal(), named.Dirichlet(4), families.gamma, named.Poisson()


def sample_components(shape):
    columns = (
        RNG.normal(1e9, 1, (*shape, 1)),
        RNG.dirichlet([1, 2, 3, 4], shape),
        RNG.gamma(2, 1, (*shape, 1)),
    )
    return np.concatenate([*columns, RNG.poisson(3, (*shape, 1))], axis=-1)


@pytest.mark.slow
def test_independent_fit_matches_component_fits():
    family, x = ef.independent(*COMPONENTS), sample_components((60,))
    component_results = list(map(ef.fit, COMPONENTS, (x[:, 0], x[:, 1:5], x[:, 5], x[:, 6])))
    for result in (
        ef.fit(family, x),
        ef.fit(family, ef.summarize(family, x[:20]) + ef.summarize(family, x[20:])),
    ):
        assert_allclose(
            result.eta, np.concatenate([component.eta for component in component_results]), rtol=1e-6
        )
        assert_allclose(result.aic, sum(component.aic for component in component_results))
        assert_allclose(result.params_stderr["alpha_1"], component_results[1].params_stderr["alpha"])
        assert_allclose(np.sqrt(np.diag(result.cov)), result.stderr)
    distribution = result.distribution
    assert_allclose(distribution.log_prob(x).sum(), result.loglik)
    assert_allclose(
        distribution.entropy(), sum(component.distribution.entropy() for component in component_results)
    )
    assert_allclose(distribution.sample(KEY, 20_000).mean(axis=0), distribution.mean(), rtol=0.03)
    assert_allclose(family.moments(result.eta)[2:], family.statistics(x).mean(axis=0)[2:])
    assert_allclose(family.from_params(**result.params).eta, result.eta)
    assert "sigma_0" in str(result)


@pytest.mark.slow
def test_component_failure_sets_status_of_product():
    x = sample_components((4, 60))
    x[1, 7, 5], x[2, :, 0], x[3, :, 6] = 0, 5, 0
    results = ef.fit(ef.independent(*COMPONENTS), x, throw=False)
    assert results.status.tolist() == [Status.OK, Status.INVALID_DATA, Status.NO_SOLUTION, Status.BOUNDARY]
    assert "At row 7, 2: log x" in results[1].message
    assert np.isnan([results.params["rate_3"][1:3], results.params_stderr["rate_3"][1:3]]).all()


def test_independent_distributions_broadcast_in_sample_and_kl():
    rates = np.array([1.0, 4.0])
    joint = ef.independent(named.Poisson().from_params(rate=rates), named.Normal().from_params(mu=0, sigma=1))
    draws = joint.sample(KEY, 3)
    assert draws.shape == (3, 2, 2)
    assert len(np.unique(draws[..., 1])) == 6
    other = ef.independent(named.Poisson().from_params(rate=2), named.Normal().from_params(mu=1, sigma=1))
    assert_allclose(ef.kl(joint, other), special.kl_div(rates, 2) + 0.5)


@pytest.mark.slow
def test_custom_closed_form_is_fitted_in_seven_dimensions():
    def log_partition(eta):
        return jnp.sum(gammaln(eta + 1)) - gammaln(jnp.sum(eta + 1))

    x = RNG.dirichlet(np.arange(1, 9), 50)
    result, expected = (
        ef.fit(ef.Family(jnp.log, ef.Simplex(8), log_partition=log_partition), x),
        ef.fit(named.Dirichlet(8), x),
    )
    assert_allclose([result.eta, result.stderr], [expected.eta, expected.stderr], rtol=1e-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ef.truncate(named.Gamma(), ef.Interval(-1, 1)), "not a part of"),
        (lambda: ef.truncate(named.Poisson(), ef.Interval(0, 5)), "not a part of"),
        (lambda: ef.truncate(named.Poisson(), ef.Finite([0.5, 1])), "not a part of"),
        (lambda: ef.truncate(named.Dirichlet(3), ef.Real(3)), "not a part of"),
        (lambda: ef.fix(named.Normal(), {"y": 1}), "no statistic 'y'"),
        (lambda: ef.fix(named.Normal(), {0: 1, 1: -1}), "leave at least one free"),
        (lambda: ef.fix(named.Normal(), {0: np.nan}), "finite number"),
        (lambda: ef.transform(named.Normal(), jnp.square, jnp.sqrt, ef.Positive()), "does not map back"),
        (lambda: ef.transform(named.Normal(), jnp.square, jnp.sqrt), "cannot be found from its ends"),
        (
            lambda: ef.transform(named.Normal(), jnp.exp, jnp.log, ef.Interval(0, 100)),
            "forward takes .* outside",
        ),
        (lambda: ef.transform(named.Gamma(), jnp.exp, jnp.log, ef.Positive()), "inverse takes .* outside"),
        (lambda: ef.transform(named.Poisson(), jnp.sqrt, jnp.square, ef.Positive()), "two discrete supports"),
        (lambda: ef.independent(named.NegativeBinomial()), "size is fixed"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
