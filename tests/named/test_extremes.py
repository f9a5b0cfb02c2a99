"""Values and gradients against mpmath, at parameters where the raw statistics suffer cancellation."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from expfam_jax import named


@pytest.fixture(autouse=True)
def _raise_mpmath_precision():
    with mp.workdps(90):
        yield


def gamma_logpdf(x, shape, rate):
    return shape * mp.log(rate * x) - rate * x - mp.log(x) - mp.loggamma(shape)


def beta_logpdf(x, a, b):
    return (
        (a - 1) * mp.log(x) + (b - 1) * mp.log(1 - x) - mp.loggamma(a) - mp.loggamma(b) + mp.loggamma(a + b)
    )


def negative_binomial_logpmf(x, size, mean):
    log_coefficient = mp.loggamma(x + size) - mp.loggamma(size) - mp.loggamma(x + 1)
    return log_coefficient + size * mp.log(size / (size + mean)) + x * mp.log(mean / (size + mean))


def von_mises_logpdf(x, mu, kappa):
    return kappa * mp.cos(x - mu) - mp.log(2 * mp.pi * mp.besseli(0, kappa))


def wishart_logpdf(x, df):
    """Return the log density at `diag(x, x)`, with the identity as the scale."""
    return (
        (df - 3) * mp.log(x)
        - x
        - df * mp.log(2)
        - mp.log(mp.pi) / 2
        - mp.loggamma(df / 2)
        - mp.loggamma((df - 1) / 2)
    )


def von_mises_fisher_logpdf(x, kappa):
    """Return the log density in 50 dimensions, at the angle from the mean whose cosine is x."""
    return kappa * x + 24 * mp.log(kappa) - 25 * mp.log(2 * mp.pi) - mp.log(mp.besseli(24, kappa))


def build_log_prob(family, *names):
    return lambda x, *values: family.from_params(**dict(zip(names, values, strict=True))).log_prob(x)


def evaluate_von_mises_fisher(x, kappa):
    point = jnp.zeros(50).at[:2].set(jnp.array([x, jnp.sqrt((1 - x) * (1 + x))]))
    return named.VonMisesFisher(50).from_params(mu=np.eye(50)[0], kappa=kappa).log_prob(point)


# Each case has the library's log density, mpmath's, and rows of x followed by the parameters.
DENSITIES = {
    "gamma": (
        build_log_prob(named.Gamma(), "shape", "rate"),
        gamma_logpdf,
        [
            (1e-200, 1e-3, 2),
            (3, 1e-3, 2),
            (5_001_000, 1e7, 2),
            (4e6, 1e7, 2),
            (1e-3, 1e7, 1e10 + 1e6),
            (1, 7.99, 8),
        ],
    ),
    "inverse gamma": (
        build_log_prob(named.InverseGamma(), "shape", "scale"),
        lambda x, a, b: gamma_logpdf(1 / x, a, b) - 2 * mp.log(x),
        [(1e200, 1e-3, 2), (2.001e-7, 1e7, 2)],
    ),
    "chi": (
        build_log_prob(named.Chi(), "df"),
        lambda x, df: gamma_logpdf(x**2, df / 2, 0.5) + mp.log(2 * x),
        [(1e-200, 1e-3), (3163, 1e7)],
    ),
    "beta": (
        build_log_prob(named.Beta(), "a", "b"),
        beta_logpdf,
        [
            (1e-90, 1e-3, 1e-3),
            (0.25005, 1e7, 3e7),
            (1e-9, 1e-3, 1e7),
            (2e-20, 3, 1e20),
            (1 - 2e-7, 1e7, 0.5),
            (0.5, 1, 1),
        ],
    ),
    "normal": (
        build_log_prob(named.Normal(), "mu", "sigma"),
        lambda x, mu, sigma: mp.log(mp.npdf(x, mu, sigma)),
        [(1e9 + 0.5, 1e9, 1), (1e9 + 0.7, 1e9 + 0.1, 0.3)],
    ),
    "inverse Gaussian": (
        build_log_prob(named.InverseGaussian(), "mean", "shape"),
        lambda x, mean, shape: (
            mp.log(shape / (2 * mp.pi * x**3)) / 2 - shape * (x - mean) ** 2 / (2 * mean**2 * x)
        ),
        [(3.002, 3, 1e7), (1e-4, 3, 1e-3)],
    ),
    "Weibull": (
        lambda x, shape, scale: named.Weibull(shape).from_params(scale=scale).log_prob(x),
        lambda x, shape, scale: mp.log(shape / x) + shape * mp.log(x / scale) - (x / scale) ** shape,
        [(1e-100, 1e-3, 3), (3 + 1e-7, 1e7, 3)],
    ),
    "Poisson": (
        build_log_prob(named.Poisson(), "rate"),
        lambda x, rate: x * mp.log(rate) - rate - mp.loggamma(x + 1),
        [(1e9 + 40_000, 1e9), (0, 1e9), (3, 1e-200), (0, 1e-20)],
    ),
    "binomial": (
        build_log_prob(named.Binomial(10**9), "p"),
        lambda x, p: mp.log(mp.binomial(10**9, x)) + x * mp.log(p) + (10**9 - x) * mp.log(1 - p),
        [(3e8 + 9000, 0.3), (2, 1e-9), (0, 1e-20)],
    ),
    "negative binomial": (
        build_log_prob(named.NegativeBinomial(), "size", "mean"),
        negative_binomial_logpmf,
        [(3, 1e16, 5), (0, 1e16, 5), (1e9 + 90_000, 1e16, 1e9), (1e9, 1e-3, 1e7), (0, 1e-3, 1e7)],
    ),
    "von Mises": (
        build_log_prob(named.VonMises(), "mu", "kappa"),
        von_mises_logpdf,
        [(1.002, 1, 1e6), (-2, 1, 1e6), (0.1, 0, 800), (2, 1, 1e-9), (0.5, 1, 30)],
    ),
    "von Mises-Fisher": (
        evaluate_von_mises_fisher,
        von_mises_fisher_logpdf,
        [(1 - 2e-5, 1e6), (0.3, 1e-3), (0.5, 18)],
    ),
    "Wishart": (
        lambda x, df: named.Wishart(2).from_params(df=df, scale=np.eye(2)).log_prob(x * jnp.eye(2)),
        wishart_logpdf,
        [(1e7 + 5000, 1e7), (0.5, 1.001)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DENSITIES)
def test_log_prob_and_gradient_match_mpmath(name):
    log_prob, exact, rows = DENSITIES[name]
    rows = np.array(rows, float)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(lambda params, x: log_prob(x, *params))))(
        rows[:, 1:], rows[:, 0]
    )
    for (x, *params), value, gradient in zip(mp.matrix(rows).tolist(), values, gradients, strict=True):
        assert_allclose(value, float(exact(x, *params)), rtol=2e-11, atol=1e-14 * (name == "beta"))
        orders = np.eye(len(params), dtype=int).tolist()
        expected_gradient = [
            mp.diff(
                lambda *point, x=x: exact(x, *point),
                params,
                order,
                h=abs(params[np.argmax(order)] or 1) * 1e-30,
            )
            for order in orders
        ]
        assert_allclose(gradient, np.array(expected_gradient, float), rtol=1e-8)


@pytest.mark.slow
def test_log_partition_and_derivatives_match_mpmath():
    def assert_cumulants_close(family, eta, exact, rtol=1e-9):
        point, orders = mp.matrix(eta).T.tolist()[0], np.eye(len(eta), dtype=int)
        differentiate = lambda order: float(mp.diff(exact, point, order.tolist()))
        assert_allclose(family.log_partition(eta), float(exact(*point)), rtol=1e-13)
        assert_allclose(family.moments(eta), list(map(differentiate, orders)), rtol=rtol)
        assert_allclose(np.diag(family.fisher(eta)), list(map(differentiate, 2 * orders)), rtol=rtol)

    for eta in [1e20, 2.0], [-0.999, 1e7], [1e7, 1e7]:
        assert_cumulants_close(
            named.Beta(), eta, lambda a, b: mp.loggamma(a + 1) + mp.loggamma(b + 1) - mp.loggamma(a + b + 2)
        )
    for eta in [1e6, 0.0], [0.0, 0.0], [18.0, 24.1]:
        assert_cumulants_close(
            named.VonMises(), eta, lambda a, b: mp.log(2 * mp.pi * mp.besseli(0, mp.hypot(a, b)))
        )
    for eta in [60.0], [-60.0], [0.0]:
        assert_cumulants_close(named.Bernoulli(), eta, lambda eta: mp.log1p(mp.exp(eta)))
    for eta in [1e-9], [1e7], [-1e7]:
        assert_cumulants_close(named.ContinuousBernoulli(), eta, lambda eta: mp.log(mp.expm1(eta) / eta))
    for eta in [-1e-12], [-50.0]:
        assert_cumulants_close(named.Logarithmic(), eta, lambda eta: mp.log(-mp.log1p(-mp.exp(eta))))
    for eta in [-1.001], [-60.0]:
        assert_cumulants_close(named.Zeta(), eta, lambda eta: mp.log(mp.zeta(-eta)))
    assert_cumulants_close(named.NegativeBinomial(1e16), [-35.0], lambda eta: -1e16 * mp.log1p(-mp.exp(eta)))


@pytest.mark.slow
def test_cdf_is_accurate_at_extreme_parameters():
    def integrate_density(log_density, low, high):
        return float(mp.quad(lambda x: mp.exp(log_density(x)), mp.linspace(low, high, 12)))

    concentrated = named.Gamma().from_params(shape=1e7, rate=2)
    for x in 5e6 - 20_000, 5e6 + 100:
        assert_allclose(
            concentrated.cdf(x),
            integrate_density(lambda x: gamma_logpdf(x, mp.mpf(1e7), 2), 5e6 - 40_000, x),
            rtol=1e-10,
        )
        assert_allclose(concentrated.quantile(concentrated.cdf(x)), x, rtol=1e-14)
    assert_allclose(
        named.Gamma().from_params(shape=1e-3, rate=2).cdf(1e-200), stats.gamma.cdf(2e-200, 1e-3), rtol=1e-13
    )
    lower_tail = integrate_density(lambda x: gamma_logpdf(x, mp.mpf(1e9 + 10_001), 1), 1e9 - 5e5, 1e9)
    assert_allclose(named.Poisson().from_params(rate=1e9).cdf(1e9 + 10_000), 1 - lower_tail, rtol=1e-10)
    counts, distribution = np.arange(12), named.NegativeBinomial(1e16).from_params(mean=5)
    assert_allclose(distribution.cdf(counts), stats.poisson.cdf(counts, 5), rtol=1e-12)
    narrow = named.InverseGaussian().from_params(mean=1, shape=354)  # JAX's erfcx returns 0 here.
    assert_allclose(narrow.cdf(1.0), stats.invgauss.cdf(1, 1 / 354, 0, 354), rtol=1e-12)
    assert_allclose(named.VonMises().from_params(mu=1, kappa=1e6).cdf(1.001), stats.norm.cdf(1), rtol=1e-6)


@pytest.mark.slow
def test_beta_cdf_hessian_at_integer_shapes():
    cdf = lambda shapes: named.Beta().from_params(a=shapes[0], b=shapes[1]).cdf(0.3)
    exact = lambda a, b: mp.betainc(a, b, 0, 0.3, regularized=True)
    expected = [
        [mp.diff(exact, (2, 3), order) for order in row] for row in (((2, 0), (1, 1)), ((1, 1), (0, 2)))
    ]
    assert_allclose(jax.jit(jax.hessian(cdf))(jnp.array([2.0, 3.0])), np.array(expected, float), rtol=1e-10)


@pytest.mark.slow
def test_entropy_and_kl_are_accurate_at_large_parameters():
    distributions = [named.Gamma().from_params(shape=shape, rate=1) for shape in (1e7, 1e7 + 3000)]
    a, b = mp.mpf(1e7), mp.mpf(1e7 + 3000)
    assert_allclose(
        distributions[0].entropy(), float(a + mp.loggamma(a) + (1 - a) * mp.digamma(a)), rtol=1e-13
    )
    assert_allclose(
        ef.kl(*distributions), float((a - b) * mp.digamma(a) - mp.loggamma(a) + mp.loggamma(b)), rtol=1e-11
    )
    assert_allclose(ef.kl(*(named.Normal().from_params(mu=1e9 + shift, sigma=1) for shift in (0, 1))), 0.5)
    assert_allclose(
        named.Poisson().from_params(rate=1e9).entropy(), stats.norm(0, 1e9**0.5).entropy(), rtol=1e-9
    )


def compute_exact_mean(values):
    return mp.fsum(values) / len(values)


def test_normal_fit_is_accurate_with_large_offset():
    x, family = 1e9 + np.random.default_rng(0).normal(size=200), named.Normal()
    centered = x - 1e9
    for data in x, ef.summarize(family, x[:50]) + ef.summarize(family, x[50:]):
        result = ef.fit(family, data)
        tolerance = 1e-12 if data is x else 1e-7  # The mean in each summary is rounded to 1e-7.
        assert_allclose(result.params["sigma"], centered.std(), rtol=tolerance)
        assert_allclose(result.params["mu"], x.mean(), rtol=1e-15)
        assert_allclose(
            result.loglik, stats.norm.logpdf(centered, centered.mean(), centered.std()).sum(), rtol=tolerance
        )
        assert_allclose(
            list(result.params_stderr.values()), centered.std() / np.sqrt([200, 400]), rtol=tolerance
        )
    assert_allclose(
        ef.delta_method(result, lambda eta: -eta[0] / eta[1] / 2).stderr, centered.std() / 200**0.5, rtol=1e-5
    )
    gradient = jax.grad(lambda x: ef.fit(family, x).params["sigma"])(x)
    assert_allclose(gradient, (centered - centered.mean()) / (200 * centered.std()), atol=1e-9)
    assert ef.maxent(family, [1e9, 1e18 + 1024], throw=False).status == ef.Status.INACCURATE


@pytest.mark.parametrize("shape", [1e-2, 1e7, 1e13])
def test_gamma_fit_and_gradient_match_mpmath(shape):
    x = np.maximum(np.random.default_rng(0).gamma(shape, 3, 30), 1e-300)
    mean, points = compute_exact_mean(x), list(map(mp.mpf, x))
    log_mean_ratio = mp.log(mean) - compute_exact_mean([mp.log(point) for point in points])
    exact = mp.exp(
        mp.findroot(lambda u: mp.log(u - mp.digamma(mp.exp(u))) - mp.log(log_mean_ratio), np.log(shape))
    )
    result, information = ef.fit(named.Gamma(), x), mp.psi(1, exact) - 1 / exact
    assert_allclose(result.params["shape"], float(exact), rtol=1e-12)
    assert_allclose(result.params_stderr["shape"], float((30 * information) ** -0.5), rtol=1e-12)
    assert_allclose(
        result.loglik, float(sum(gamma_logpdf(point, exact, exact / mean) for point in points)), rtol=1e-12
    )
    gradient = jax.grad(lambda x: ef.fit(named.Gamma(), x).params["shape"])(x)
    assert_allclose(
        gradient, [float((1 / point - 1 / mean) / information / 30) for point in points], rtol=1e-6
    )


def test_dirichlet_fit_is_accurate_at_extreme_concentrations():
    """Exact moments recover concentrations that range from 1e-3 to 1e7 within one vector."""
    family, rng = named.Dirichlet(4), np.random.default_rng(0)
    alpha = 10 ** rng.uniform(-3, 7, (2000, 4))
    results = ef.maxent(family, family.moments(alpha - 1))
    assert_allclose(results.params["alpha"], alpha, rtol=1e-4)
    x = rng.dirichlet([1e7, 3e7, 2e7, 1e6], 20)
    logs = [compute_exact_mean([mp.log(mp.mpf(row[j]) / mp.fsum(row)) for row in x]) for j in range(4)]
    estimate = np.asarray(ef.fit(family, x).params["alpha"])
    compute_residuals = lambda *a: [
        mp.digamma(concentration) - mp.digamma(sum(a)) - log
        for concentration, log in zip(a, logs, strict=True)
    ]
    assert_allclose(
        estimate, np.array(list(mp.findroot(compute_residuals, estimate.tolist())), float), rtol=1e-10
    )


def test_von_mises_fit_is_accurate_at_large_kappa():
    x = np.random.default_rng(0).vonmises(2, 1e6, 50)
    length = abs(compute_exact_mean([mp.expj(angle) for angle in x]))
    exact = mp.findroot(
        lambda kappa: mp.besseli(1, kappa) / mp.besseli(0, kappa) - length, 0.5 / (1 - length)
    )
    result = ef.fit(named.VonMises(), x)
    assert_allclose(result.params["kappa"], float(exact), rtol=1e-11)
    assert_allclose(
        result.params_stderr["kappa"], float((50 * (1 - length**2 - length / exact)) ** -0.5), rtol=1e-10
    )


def test_loglik_is_accurate_for_large_counts():
    x = np.random.default_rng(0).poisson(1e9, 20)
    mean = compute_exact_mean(x.tolist())
    exact = sum(count * mp.log(mean) - mean - mp.loggamma(count + 1) for count in x.tolist())
    assert_allclose(ef.fit(named.Poisson(), x).loglik, float(exact), rtol=1e-13)
    exact = sum(negative_binomial_logpmf(count, mp.mpf(1e16), mean) for count in x.tolist())
    assert_allclose(ef.fit(named.NegativeBinomial(1e16), x).loglik, float(exact), rtol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build_distribution", "expected_cdf"),
    [
        (lambda: named.Poisson().from_params(rate=1e9), lambda x: stats.norm.cdf(x, 1e9, 1e9**0.5)),
        (lambda: named.NegativeBinomial(1e16).from_params(mean=1e8), lambda x: stats.norm.cdf(x, 1e8, 1e4)),
        (lambda: named.Binomial(10**10).from_params(p=0.5), lambda x: stats.norm.cdf(x, 5e9, 5e4)),
        (lambda: named.Gamma().from_params(shape=1e7, rate=1), stats.gamma(1e7).cdf),
        (lambda: named.Beta().from_params(a=0.05, b=1e7), stats.beta(0.05, 1e7).cdf),
        (lambda: named.VonMises().from_params(mu=0, kappa=1e6), stats.norm(0, 1e-3).cdf),
    ],
)
def test_samples_match_cdf_at_extreme_parameters(build_distribution, expected_cdf):
    samples = np.asarray(build_distribution().sample(jax.random.key(0), 50_000))
    assert stats.kstest(samples, expected_cdf).pvalue > 1e-3


def test_samples_have_finite_log_prob_at_tiny_shapes():
    for distribution in (
        named.Gamma().from_params(shape=1e-3, rate=1),
        named.Beta().from_params(a=1e-3, b=1e-3),
    ):
        assert np.isfinite(distribution.log_prob(distribution.sample(jax.random.key(0), 1000))).all()
