"""Edge cases that have caused bugs in other libraries, and the parameters of the reference fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import expfam_jax as ef
from expfam_jax import Status, named

from reference import load

REFERENCE_FAMILIES = {
    "groundbeef_gamma": named.Gamma(),
    "michelson_gamma": named.Gamma(),
    "gasoline_beta": named.Beta(),
    "rivers_lognormal": named.LogNormal(),
    "ozone_inverse_gaussian": named.InverseGaussian(),
    "islay_von_mises": named.VonMises(),
    "skye_dirichlet": named.Dirichlet(3),
    "faithful_bivariate_normal": named.MultivariateNormal(2),
    "party_size_zero_truncated_poisson": ef.truncate(named.Poisson(), ef.Integers(1)),
    "quakes_truncated_normal": ef.truncate(named.Normal(), ef.Interval(3.95, np.inf)),
    "austen_zeta": named.Zeta(),
    "discoveries_cmp": named.ConwayMaxwellPoisson(),
}
FITS = {case["name"]: case for case in load("fits")}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in FITS.items() if case["expected"]["params"]])
def test_params_match_reference_fits(name):
    result, expected = ef.fit(REFERENCE_FAMILIES[name], FITS[name]["x"]), FITS[name]["expected"]
    assert list(result.params) == list(expected["params"])
    for key, value in expected["params"].items():
        assert_allclose(result.params[key], value, rtol=1e-8)
    assert_allclose(result.loglik, expected["loglik"], rtol=1e-8)
    assert_allclose(np.sort(result.stderr), np.sort(expected["stderr"]), rtol=1e-8)


def test_gamma_fit_of_three_observations():
    params = ef.fit(named.Gamma(), [1, 2, 3]).params
    assert_allclose([params["shape"], 1 / params["rate"]], [5.375209484, 0.372078522], rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "x"),
    [
        (named.Dirichlet(3), [[0.1, 0.5, 0.4]] * 5),
        (named.VonMises(), [0.1] * 5),
        (named.VonMises(), 0.1 + 2 * np.pi * np.arange(7)),
        (named.Gamma(), [0.1 + 0.2, 0.3, 0.3]),
        (named.Normal(), [0.1] * 7),
        (named.Exponential(), [0, 0]),
        (named.MultivariateNormal(2), np.outer([0.1, 0.7, 0.2, 1.9], [1, 0.3])),
        (named.Wishart(2), [[[2, 0.3], [0.3, 1]]] * 3),
        (named.NormalGamma(), [[0.1, 0.3], [0.1, 0.7], [0.1, 1.9]]),
        (named.GeneralizedDirichlet(3), [[0.1, 0.5, 0.4], [0.1, 0.2, 0.7]]),
        (named.ContinuousBernoulli(), [1, 1]),
    ],
    ids=lambda value: repr(value) if isinstance(value, ef.Family) else "",
)
def test_degenerate_sample_has_no_solution(family, x):
    result = ef.fit(family, x, throw=False)
    assert result.status == Status.NO_SOLUTION
    assert np.isnan([*result.eta, *result.stderr, result.loglik]).all()


@pytest.mark.parametrize(
    ("family", "x", "message"),
    [
        (named.Dirichlet(3), [[0.2, 0.3, 0.5], [0.5, 0, 0.5]], r"At row 1, log x\[1\] is not finite"),
        (named.Gamma(), [1, 2, 0], "At row 2, log x is not finite"),
        (named.Gamma(), [1, -2, 3], "Row 1 is outside"),
        (named.Gamma(), [1, None, 3], "Row 1 is NaN"),
        (named.Poisson(), [1, 2.5], "Row 1 is outside"),
        (named.Categorical(3), [0, 1, 2, 3], "Row 3 is outside"),
        (named.Multinomial(2, 3), [[1, 2], [2, 2]], "Row 1 is outside"),
        (named.Wishart(2), [np.eye(2), [[1, 2], [2, 1]]], "Row 1 is outside"),
        (named.NegativeBinomial(), [1, 7, -1], "Row 2 is outside"),
    ],
    ids=lambda value: repr(value) if isinstance(value, ef.Family) else "",
)
def test_invalid_data_error_names_the_row(family, x, message):
    with pytest.raises(ef.FitError, match=f"INVALID_DATA: {message}"):
        ef.fit(family, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "x"),
    [
        (named.Poisson(), [0, 0]),
        (named.Bernoulli(), [1, 1]),
        (named.Binomial(3), [0]),
        (named.Geometric(), [0]),
        (named.NegativeBinomial(2), [0]),
        (named.Logarithmic(), [1, 1]),
        (named.Zeta(), [1, 1]),
        (named.Categorical(3), [1, 2]),
    ],
    ids=lambda value: repr(value) if isinstance(value, ef.Family) else "",
)
def test_estimate_at_infinity_has_boundary_status(family, x):
    with pytest.warns(ef.FitWarning, match="BOUNDARY"):
        result = ef.fit(family, x)
    for distribution in result.distribution, family(result.eta):
        assert_allclose(distribution.prob(np.unique(x)).sum(), 1)
    assert np.isnan(result.stderr).all()
    assert np.isnan(np.ravel(*result.params_stderr.values())[0])


def test_mean_with_mode_far_from_zero():
    assert_allclose(named.Normal().from_params(mu=[36, 10], sigma=[1, 0.1]).mean(), [36, 10])
    gamma = named.Gamma().from_params(shape=148, rate=1)
    assert_allclose([gamma.mean(), gamma.expect(lambda x: x)], 148)


def test_divergent_moment_is_infinite():
    assert named.Zeta().from_params(exponent=1.1).mean() == np.inf
    assert named.Pareto().from_params(shape=2).variance() == np.inf
    assert named.InverseGaussian().moments([0.0, -0.5]).tolist() == [np.inf, 1]


@pytest.mark.slow
def test_large_parameters_do_not_overflow():
    family = named.ConwayMaxwellPoisson()
    assert_allclose(family.log_partition(family.from_params(lambda_=800, nu=1).eta), 800)
    assert_allclose(named.VonMises().from_params(mu=0, kappa=800).prob(0.1), 0.2073272544)
    assert_allclose(named.Beta().log_partition([1e20, 2]), -137.4619584)


def test_finite_value_has_finite_gradient():
    compute_first_probability = lambda logits: named.Categorical(3).from_params(logits=logits).prob(0)
    value, gradient = jax.value_and_grad(compute_first_probability)(jnp.array([800.0, 810, 0]))
    assert_allclose(value, 4.53978687e-5)
    assert_allclose(gradient, np.array([1, -1, 0]) * value * (1 - value))
    assert named.Categorical(3).from_params(logits=[800, 810, 0]).log_prob(2) == pytest.approx(-810)
    assert_allclose(jax.grad(compute_first_probability)(jnp.array([0, -np.inf, 0])), [0.25, 0, -0.25])
    assert jax.grad(lambda p: named.Binomial(5).from_params(p=p).log_prob(0))(0.0) == -5
    assert jax.grad(lambda rate: named.Poisson().from_params(rate=rate).log_prob(0))(0.0) == -1
    assert_allclose(
        jax.grad(lambda eta: named.VonMises()(eta).log_prob(1.0))(jnp.zeros(2)), [np.cos(1), np.sin(1)]
    )


def test_truncation_to_extreme_tail_is_accurate():
    truncated = ef.truncate(named.Normal().from_params(mu=1.35, sigma=0.01), ef.Interval(-20, -1))
    assert_allclose(truncated.log_prob(-15), -1308989.935, rtol=1e-9)
    negative = ef.truncate(named.Normal(), ef.Interval(-np.inf, 0))
    assert_allclose(negative.from_params(mu=1.8, sigma=1.2).variance(), 0.2153470947)


def test_beta_gradient_at_unit_shapes():
    loglik = lambda a, b: named.Beta().from_params(a=a, b=b).log_prob([0.5, 0.5]).sum()
    assert_allclose(jax.grad(loglik, (0, 1))(1.0, 1.0), 0.6137056389)


def test_density_at_support_boundary_equals_its_limit():
    assert_allclose(named.Gamma().from_params(shape=[0.5, 1, 2], rate=1).prob(0), [np.inf, 1, 0])
    assert_allclose(named.Beta().from_params(a=1, b=1).prob([0, 1]), 1)
    assert_allclose(named.Dirichlet(3).from_params(alpha=[1, 1, 1]).prob([0, 0, 1]), 2)
    assert_allclose(named.GeneralizedDirichlet(3)(np.zeros(4)).prob([[1, 0, 0], [0, 1, 0]]), 2)
    assert_allclose(named.Weibull(1).from_params(scale=2).prob(0), 0.5)
    assert_allclose(named.Chi().from_params(df=1).prob(0), np.sqrt(2 / np.pi))
    for family in named.LogNormal(), named.InverseGaussian(), named.InverseGamma(), named.SoftplusNormal():
        assert family([-2.0, -1.0]).prob(0) == 0


def test_truncated_pareto_integrates_to_one():
    distribution = ef.truncate(named.Pareto(2), ef.Interval(2, 10)).from_params(shape=1.5)
    x, weights = np.polynomial.legendre.leggauss(60)
    assert_allclose(4 * weights @ distribution.prob(6 + 4 * x), 1)


def test_fit_is_scale_equivariant():
    x = np.random.default_rng(0).gamma(3, size=(40, 2))
    original, rescaled = (ef.fit(named.MultivariateNormal(2), x * [1, scale]) for scale in (1, 1e6))
    assert_allclose(
        rescaled.distribution.log_prob(x * [1, 1e6]) + np.log(1e6), original.distribution.log_prob(x)
    )
    assert_allclose(
        *(ef.fit(named.Gamma(), x[:, 0] * scale).params["shape"] for scale in (1, 1e6)), rtol=1e-13
    )


def test_underdispersed_counts_give_infinite_size():
    x = [2, 3, 3, 4, 5, 3]
    with pytest.warns(ef.FitWarning, match="BOUNDARY.*Poisson"):
        result = ef.fit(named.NegativeBinomial(), x)
    poisson = ef.fit(named.Poisson(), x)
    assert result.params["size"] == np.inf
    assert_allclose([result.loglik, result.distribution.log_prob(x).sum()], poisson.loglik, rtol=1e-14)
    assert_allclose(result.params_stderr["mean"], poisson.params_stderr["rate"])


def test_likelihood_ratio_with_all_zero_group():
    counts, zeros = np.array([1901, 1346, 553, 202, 64, 20, 7, 3]), 6 * np.eye(8)[0]
    loglik = ef.fit(
        named.Poisson(), np.arange(8), weights=[counts, zeros, counts + zeros], throw=False
    ).loglik
    assert_allclose(2 * (loglik[0] + loglik[1] - loglik[2]), 10.179, rtol=1e-4)


def test_invalid_batch_element_does_not_affect_others():
    x = np.random.default_rng(0).gamma(2, size=(6, 30))
    clean = ef.fit(named.Gamma(), x)
    x[1, 4], x[2] = np.nan, 3
    with pytest.warns(ef.FitWarning, match="4 OK, 1 INVALID_DATA, 1 NO_SOLUTION"):
        results = ef.fit(named.Gamma(), x)
    assert_array_equal(results.eta[3:], clean.eta[3:])
    assert "Row 4" in results[1].message

    def sum_estimates(scale):
        fits = ef.fit(named.Gamma(), np.nan_to_num(x, nan=-1) * scale, throw=False)
        return jnp.where(fits.ok, fits.params["rate"] + fits.params_stderr["shape"], 0).sum()

    assert_allclose(jax.jit(jax.grad(sum_estimates))(1.0), -np.nansum(results.params["rate"]))


def test_distribution_built_under_vmap_has_batch_shape():
    batch = jax.vmap(lambda size, mean: named.NegativeBinomial(size).from_params(mean=mean))(
        jnp.ones(3), jnp.ones(3)
    )
    assert batch.sample(jax.random.key(0), 5).shape == (5, 3)
    assert batch.log_prob(np.zeros((2, 1))).shape == (2, 3)


def test_new_data_and_new_instances_do_not_recompile(caplog):
    def fit_weibull(seed):
        result = ef.fit(named.Weibull(2.0 + seed), np.random.default_rng(seed).gamma(2, size=50 + seed))
        return result.params_stderr, result.distribution.log_prob(1.0)

    fit_weibull(0)
    with jax.log_compiles():
        list(map(fit_weibull, range(1, 10)))
    assert not caplog.records
