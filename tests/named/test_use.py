"""The public interface of named families: batches, alternative parameters, derivatives and invalid input."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import expfam_jax as ef
from expfam_jax import named

import families
from named_cases import CASES

KEY, RNG = jax.random.key(0), np.random.default_rng(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "Multinomial",
        "MultivariateNormal isotropic",
        "GeneralizedDirichlet",
        "NormalWishart",
        "VonMisesFisher",
        "Categorical",
    ],
)
def test_batched_sample_and_log_prob_match_single_distribution(name):
    family, params, *_ = CASES[name]
    single = family.from_params(**params)
    batch = family(single.eta * np.array([1, 1.01, np.nan])[:, None, None] * np.ones((2, 1)))
    samples = batch.sample(KEY, 4)
    assert samples.shape == (4, 3, 2, *family.support.event_shape)
    assert np.isnan(samples[:, 2]).all()
    assert_allclose(batch.log_prob(samples)[:, 0], single.log_prob(samples[:, 0]))


def test_from_params_accepts_alternative_parameters():
    assert_allclose(named.Gamma().from_params(shape=2, scale=4).params["rate"], 0.25)
    assert_allclose(named.Exponential().from_params(scale=4).mean(), 4)
    assert_allclose(named.Bernoulli().from_params(logits=800).log_prob([0, 1]), [-800, 0])
    assert_allclose(named.NegativeBinomial(3).from_params(p=0.4).log_prob(2), stats.nbinom.logpmf(2, 3, 0.4))
    assert named.NegativeBinomial().from_params(size=3, mean=2).params == {"size": 3, "mean": 2}
    assert_allclose(families.gamma.from_params(**{"log x": 1, "x": [-1, -2]}).eta, [[1, -1], [1, -2]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: named.Gamma().from_params(shape=2),
            TypeError,
            r"shape, rate \(or scale for rate\), but got shape",
        ),
        (lambda: named.Gamma().from_params(shape=2, rate=1, scale=1), TypeError, "takes the parameters"),
        (
            lambda: named.Gamma().from_params(shape=[1, -1], rate=1),
            ValueError,
            r"shape must be positive.*batch element \[1\]",
        ),
        (lambda: named.Gamma().from_params(shape=[1, 2], rate=[1, 2, 3]), ValueError, "do not broadcast"),
        (lambda: named.Gamma().from_params(shape="2", rate=1), TypeError, "text"),
        (lambda: named.Categorical(3).from_params(probs=[1, 1, 1]), ValueError, "sum of 1"),
        (lambda: named.Dirichlet(3).from_params(alpha=[1, 1]), ValueError, r"shape \(\*batch, 3\)"),
        (lambda: named.Wishart(2).from_params(df=3, scale=[[1, 2], [2, 1]]), ValueError, "positive definite"),
        (
            lambda: named.ComplexNormal().from_params(mean=0, variance=1, pseudo_variance=2j),
            ValueError,
            "smaller",
        ),
        (lambda: named.Weibull(-1), ValueError, "shape must be positive"),
        (lambda: named.Binomial(2.5), ValueError, "trials must be an integer"),
        (lambda: named.MultivariateNormal(2, "tied"), ValueError, "covariance must be one of"),
        (lambda: named.MultivariateNormal(10**6), ValueError, "limit"),
        (
            lambda: named.MultivariateNormal(1).from_params(mean=[0], cov=[[1]]).condition([0], [1]),
            ValueError,
            r"indices must omit at least one of the 1 entries, but are \[0\]",
        ),
        (
            lambda: named.Ising(2).from_params(fields=0, couplings=[[0, 3], [0, 0]]),
            ValueError,
            "differs from its transpose by up to 3",
        ),
        (lambda: named.NegativeBinomial()([-1.0]), ValueError, "until its size is fixed"),
        (lambda: ef.summarize(named.NegativeBinomial(), [1, 2]), ValueError, "until its size is fixed"),
        (
            lambda: ef.fit(named.Weibull(2), ef.summarize(named.Weibull(3), [1, 2])),
            ValueError,
            "not made for",
        ),
        (
            lambda: ef.summarize(named.Gamma(), [1]) + ef.summarize(named.Beta(), [0.5]),
            ValueError,
            "cannot merge",
        ),
        (lambda: ef.maxent(named.Gamma(), [1, 1]), ef.FitError, "infeasible"),
        (
            lambda: named.Wishart(2).from_params(df=3, scale=np.eye(2)).expect(jnp.trace),
            ValueError,
            "over draws",
        ),
    ],
)
def test_invalid_input_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_invalid_batch_element_does_not_affect_shared_gradient():
    family = named.Gamma()
    assert family.log_partition([[-2.0, -1.0], [1.0, 1.0]]).tolist() == [np.inf, np.inf]
    assert np.isnan(jax.grad(family.log_partition)(jnp.array([1.0, 1.0]))).all()

    def sum_finite_log_probs(rate):
        logs = family.from_params(shape=jnp.array([2.0, -1.0]), rate=rate).log_prob(
            jnp.array([[3.0], [-1.0]])
        )
        return jnp.where(jnp.isfinite(logs), logs, 0).sum()

    assert_allclose(jax.jit(jax.grad(sum_finite_log_probs))(2.0), 2 / 2.0 - 3)


def test_fit_accepts_containers_dtypes_and_weights():
    x = np.array([3, 1, 4, 1, 5])
    expected = ef.fit(named.Gamma(), 1.0 * x).eta
    for column in (
        list(x),
        x.astype(np.int8),
        pd.Series(x, dtype="Int64"),
        pd.DataFrame({"x": x}),
        jnp.array(x),
    ):
        assert_allclose(ef.fit(named.Gamma(), column).eta, expected, rtol=1e-14)
    assert_allclose(ef.fit(named.Gamma(), [np.nan, 1, 3, 4, 5, -1], weights=[0, 2, 1, 1, 1, 0]).eta, expected)
    assert ef.fit(named.Bernoulli(), [True, False, True, True]).params["p"] == 0.75
    assert ef.fit(named.Gamma(), x, weights=[1, 1, -1, 1, 1], throw=False).status == ef.Status.INVALID_DATA
    assert "not positive" in ef.fit(named.Gamma(), x, weights=0 * x, throw=False).message


def test_negative_binomial_size_solves_score_equation():
    x = RNG.negative_binomial(2, 0.2, (3, 200))
    results = ef.fit(named.NegativeBinomial(), x)
    for row, size, error, loglik in zip(
        x, results.params["size"], results.params_stderr["size"], results.loglik, strict=True
    ):
        mean = row.mean()
        score = lambda r, row=row, mean=mean: np.sum(
            special.psi(row + r) - special.psi(r) - np.log1p(mean / r)
        )
        exact = optimize.brentq(score, 0.1, 100, xtol=1e-14)
        assert_allclose(size, exact, rtol=1e-10)
        assert_allclose(error, ((score(exact - 1e-4) - score(exact + 1e-4)) / 2e-4) ** -0.5, rtol=1e-6)
        assert_allclose(loglik, stats.nbinom.logpmf(row, exact, exact / (exact + mean)).sum())
    assert_allclose(results.aic, 4 - 2 * results.loglik)


@pytest.mark.slow
def test_iterative_solver_matches_closed_form():
    for family, x in (
        (named.Poisson(), RNG.poisson(3, 40)),
        (named.Dirichlet(6), RNG.dirichlet(np.arange(1, 7), 40)),
    ):
        result = ef.fit(family, x, solver=optax.lbfgs(), init=np.ones(family.size), history=True)
        assert result.steps == len(result.history.eta) > 1
        assert_allclose(result.eta, ef.fit(family, x).eta, rtol=1e-7)


@pytest.mark.slow
def test_fit_hessian_in_weights_matches_finite_differences():
    x = RNG.beta(2, 3, 5)
    estimate = lambda family, weights: ef.fit(family, x, weights=weights).eta[0]
    weights = jnp.array([1.0, 2, 0, 1, 3])
    hessian = jax.jit(jax.hessian(estimate, 1))(named.Beta(), weights)
    gradient = lambda weights: jax.grad(estimate, 1)(families.beta, weights)
    assert_allclose(jax.grad(estimate, 1)(named.Beta(), weights), gradient(weights), rtol=1e-7)
    assert_allclose(
        hessian[0], (gradient(weights.at[0].add(1e-4)) - gradient(weights.at[0].add(-1e-4))) / 2e-4, rtol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fixed_params", "name"),
    [
        (named.Gamma(), {"rate": 2}, "shape"),
        (named.InverseGaussian(), {"shape": 2}, "mean"),
        (named.VonMises(), {"mu": 0}, "kappa"),
    ],
    ids=["gamma", "inverse Gaussian", "von Mises"],
)
def test_samples_have_unbiased_derivatives(family, fixed_params, name):
    build_distribution = lambda value: family.from_params(**fixed_params, **{name: value})
    derivatives = jax.jit(jax.jacfwd(lambda value: jnp.cos(build_distribution(value).sample(KEY, 20_000))))(
        0.7
    )
    expected = np.diff(build_distribution(np.array([0.699, 0.701])).expect(jnp.cos))[0] / 0.002
    assert abs(derivatives.mean() - expected) < 4 * derivatives.std() / 20_000**0.5 < abs(expected) / 5


@pytest.mark.slow
def test_kl_between_families_matches_scipy():
    weibull, gamma = named.Weibull(2).from_params(scale=1), named.Gamma().from_params(shape=2, rate=3)
    for other, oracle in (
        (gamma, stats.gamma(2, 0, 1 / 3)),
        (named.Weibull(3).from_params(scale=2), stats.weibull_min(3, 0, 2)),
    ):
        exact = -stats.weibull_min(2).expect(oracle.logpdf) - stats.weibull_min(2).entropy()
        assert_allclose(ef.kl(weibull, other), exact, rtol=1e-7)


def test_conditional_and_marginal_factorize_joint_density():
    factor, mean, x = RNG.normal(size=(5, 5)), RNG.normal(size=5) + 1e9, RNG.normal(size=(7, 5)) + 1e9
    cov = factor @ factor.T
    joint, observed, remaining = (
        named.MultivariateNormal(5).from_params(mean=mean, cov=cov),
        [3, 0],
        [1, 2, 4],
    )
    conditional = joint.condition(observed, x[:, observed])
    coefficients = np.linalg.solve(cov[np.ix_(observed, observed)], cov[np.ix_(observed, remaining)])
    assert_allclose(conditional.mean(), mean[remaining] + (x - mean)[:, observed] @ coefficients, rtol=1e-15)
    assert_allclose(
        conditional.params["cov"][0],
        cov[np.ix_(remaining, remaining)] - cov[np.ix_(remaining, observed)] @ coefficients,
    )
    factorized_log_prob = joint.marginal(observed).log_prob(x[:, observed]) + conditional.log_prob(
        x[:, remaining]
    )
    assert_allclose(factorized_log_prob, stats.multivariate_normal(cov=cov).logpdf(x - mean), rtol=1e-5)
    diagonal = named.MultivariateNormal(3, "diagonal").from_params(mean=[1, 2, 3], variance=[4, 5, 6])
    assert diagonal.condition(1, [7, 8]).variance().tolist() == [[4, 6], [4, 6]]
    with pytest.raises(ValueError, match="different integers from 0 to 4"):
        joint.marginal([0, 5])


def test_high_dimensional_fits():
    x = RNG.normal(size=(400, 150))
    result = ef.fit(named.MultivariateNormal(150), x)
    assert_allclose(result.params["cov"], np.cov(x.T, bias=True), atol=1e-14)
    assert "mean[29] (of more)" in str(result)
    labels = RNG.integers(0, 1000, 100_000)
    assert_allclose(ef.fit(named.Categorical(1000), labels).params["probs"], np.bincount(labels) / 100_000)
    dirichlet_result = ef.fit(named.Dirichlet(100), RNG.dirichlet(np.ones(100), 50))
    alpha = np.asarray(dirichlet_result.params["alpha"])
    fisher = np.diag(special.polygamma(1, alpha)) - special.polygamma(1, alpha.sum())
    assert_allclose(dirichlet_result.stderr, np.sqrt(np.diag(np.linalg.inv(50 * fisher))))


def test_result_round_trips_through_pickle():
    for family, x in (
        (named.MultivariateNormal(1, "diagonal"), [[1], [2]]),
        (named.NegativeBinomial(2), [1, 2]),
    ):
        result = ef.fit(family, x)
        assert str(pickle.loads(pickle.dumps(result))) == str(result)


@pytest.mark.slow
def test_float32_fit_and_log_prob():
    with jax.enable_x64(False):
        for name in "Gamma", "Beta", "VonMises", "NegativeBinomial", "Wishart":
            family, params, oracle, *_ = CASES[name]
            x = family.from_params(**params).sample(KEY, 5000)
            result = ef.fit(family, x)
            assert result.eta.dtype == result.stderr.dtype == x.dtype == np.float32
            assert all(
                np.all(abs(result.params[key] - params[key]) < 5 * result.params_stderr[key])
                for key in params
            )
            exact = (getattr(oracle, "logpmf", None) or oracle.logpdf)(np.asarray(x[:5], float))
            assert_allclose(family.from_params(**params).log_prob(x[:5]), exact, atol=3e-5)


@pytest.mark.parametrize(
    ("build_distribution", "oracle"),
    [
        (lambda a: named.Gamma().from_params(shape=a, rate=1), stats.gamma),
        (lambda a: named.InverseGamma().from_params(shape=a, scale=1), stats.invgamma),
        (lambda a: named.Beta().from_params(a=a, b=2.5), lambda a: stats.beta(a, 2.5)),
        (lambda a: named.Poisson().from_params(rate=a), stats.poisson),
    ],
    ids=["gamma", "inverse gamma", "beta", "Poisson"],
)
def test_numerical_quantile_matches_scipy_in_both_tails(build_distribution, oracle):
    shapes, q = np.array([0.1, 1.0, 40.0, 1e5]), np.array([1e-20, 1e-6, 0.02, 0.5, 0.97, 1 - 1e-6])[:, None]
    assert_allclose(build_distribution(shapes).quantile(q), oracle(shapes).ppf(q), rtol=1e-8)
