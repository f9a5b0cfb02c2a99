"""A test case for each named family: parameters, an independent oracle, and separately written phi and h."""

import functools
import itertools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax.numpy as jnp
import mpmath
import numpy as np
from jax.scipy.special import gammaln
from scipy import special, stats

import expfam_jax as ef
from expfam_jax import named

ef.enable_x64()


class Case(NamedTuple):
    family: ef.Family
    params: dict
    oracle: Any
    """An object with SciPy's `logpdf` or `logpmf`, and optionally `entropy`, `cdf` and `ppf`."""
    phi: Any
    support: Any
    """The support of the equivalent custom family, or None if it has too many dimensions to integrate."""
    log_base: Any = None
    fit: Any = None
    """A function that returns SciPy's estimate of `params` from data."""


def build_quadrature_oracle(log_weight, low, high):
    density = lambda x: mpmath.exp(log_weight(x))
    log_total = mpmath.log(mpmath.quad(density, [low, high]))
    log_density = lambda x: log_weight(x) - log_total
    return SimpleNamespace(
        logpdf=np.vectorize(lambda x: float(log_density(x))),
        cdf=np.vectorize(lambda x: float(mpmath.quad(density, [low, x]) / mpmath.exp(log_total))),
        entropy=lambda: (
            -float(mpmath.quad(lambda x: mpmath.exp(log_density(x)) * log_density(x), [low, high]))
        ),
    )


def build_discrete_oracle(logits):
    return stats.rv_discrete(values=(np.arange(len(logits)), special.softmax(logits)))


def build_rowwise_oracle(function):
    return SimpleNamespace(logpdf=lambda rows: np.array([function(row) for row in rows]))


def generalized_dirichlet_logpdf(a, b, x):
    remainders = np.cumsum(x[::-1])[::-1][:-1]
    return np.sum(stats.beta.logpdf(x[:-1] / remainders, a, b) - np.log(remainders))


def normal_wishart_logpdf(x):
    mu, precision = x[:2], x[2:].reshape(2, 2)
    conditional = stats.multivariate_normal(MEAN, np.linalg.inv(2 * precision))
    return stats.wishart(9, COV).logpdf(precision) + conditional.logpdf(mu)


def build_matrix_oracle(distribution, **methods):
    return SimpleNamespace(logpdf=lambda x: distribution.logpdf(np.moveaxis(x, 0, -1)), **methods)


def softplus_normal_logpdf(x):
    return stats.norm.logpdf(np.log(np.expm1(x)), 0.5, 1.2) - np.log(-np.expm1(-x))


def build_scipy_fit(distribution, *names, **fixed):
    return lambda x: {
        name: value for name, value in zip(names, distribution.fit(x, **fixed), strict=True) if name
    }


MEAN, COV = np.array([1.0, -2.0]), np.array([[2.0, 0.6], [0.6, 1.0]])
PROBS, COUNTS, UNIT_INTERVAL, HALF_LINE = [0.2, 0.5, 0.3], np.arange(80), ef.Interval(0, 1), ef.Positive()
COMPOSITIONS = [row for row in itertools.product(range(7), repeat=3) if sum(row) == 6]
identity, log = (lambda x: x), jnp.log
pack_triangle = lambda matrix: matrix[np.triu_indices(len(matrix))]
quadratic_phi = lambda x: [x, pack_triangle(jnp.outer(x, x))]
invert_softplus = lambda x: x + log(-jnp.expm1(-x))
bivariate_normal = stats.multivariate_normal(MEAN, [[1.25, -0.5], [-0.5, 0.75]])

CASES = {
    "Bernoulli": Case(named.Bernoulli(), {"p": 0.3}, stats.bernoulli(0.3), identity, ef.Finite([0, 1])),
    "Binomial": Case(
        named.Binomial(40),
        {"p": 0.6},
        stats.binom(40, 0.6),
        identity,
        ef.Integers(0, 40),
        lambda x: gammaln(41.0) - gammaln(x + 1) - gammaln(41 - x),
    ),
    "Categorical": Case(
        named.Categorical(3),
        {"probs": PROBS},
        build_discrete_oracle(np.log(PROBS)),
        lambda x: [x == 1, x == 2],
        ef.Finite([0, 1, 2]),
    ),
    "Multinomial": Case(
        named.Multinomial(3, 6),
        {"probs": PROBS},
        stats.multinomial(6, PROBS),
        lambda x: x[1:],
        ef.Finite(COMPOSITIONS),
        lambda x: gammaln(7.0) - gammaln(x + 1).sum(),
    ),
    "Poisson": Case(
        named.Poisson(),
        {"rate": 12.5},
        stats.poisson(12.5),
        identity,
        ef.Integers(),
        lambda x: -gammaln(x + 1),
    ),
    "Geometric": Case(named.Geometric(), {"p": 0.3}, stats.geom(0.3, loc=-1), identity, ef.Integers()),
    "NegativeBinomial": Case(
        named.NegativeBinomial(2.5),
        {"mean": 7.5},
        stats.nbinom(2.5, 0.25),
        identity,
        ef.Integers(),
        lambda x: gammaln(x + 2.5) - gammaln(2.5) - gammaln(x + 1),
    ),
    "Logarithmic": Case(
        named.Logarithmic(), {"p": 0.7}, stats.logser(0.7), identity, ef.Integers(1), lambda x: -log(x)
    ),
    "Zeta": Case(named.Zeta(), {"exponent": 5.5}, stats.zipf(5.5), log, ef.Integers(1)),
    "ConwayMaxwellPoisson": Case(
        named.ConwayMaxwellPoisson(),
        {"lambda": 3.0, "nu": 0.7},
        build_discrete_oracle(COUNTS * np.log(3) - 0.7 * special.gammaln(COUNTS + 1)),
        lambda x: [x, gammaln(x + 1)],
        ef.Integers(),
    ),
    "Normal": Case(
        named.Normal(),
        {"mu": 3.0, "sigma": 2.0},
        stats.norm(3, 2),
        lambda x: [x, x**2],
        ef.Real(),
        fit=build_scipy_fit(stats.norm, "mu", "sigma"),
    ),
    "MultivariateNormal": Case(
        named.MultivariateNormal(2),
        {"mean": MEAN, "cov": COV},
        stats.multivariate_normal(MEAN, COV),
        quadratic_phi,
        ef.Real(2),
        fit=build_scipy_fit(stats.multivariate_normal, "mean", "cov"),
    ),
    "MultivariateNormal of 5": Case(
        named.MultivariateNormal(5),
        {"mean": np.arange(5.0), "cov": np.eye(5) + 0.5},
        stats.multivariate_normal(np.arange(5.0), np.eye(5) + 0.5),
        quadratic_phi,
        None,
        fit=build_scipy_fit(stats.multivariate_normal, "mean", "cov"),
    ),
    "MultivariateNormal diagonal": Case(
        named.MultivariateNormal(2, "diagonal"),
        {"mean": MEAN, "variance": [2.0, 0.5]},
        stats.multivariate_normal(MEAN, [2, 0.5]),
        lambda x: [x, x**2],
        ef.Real(2),
    ),
    "MultivariateNormal isotropic": Case(
        named.MultivariateNormal(2, "isotropic"),
        {"mean": MEAN, "variance": 2.0},
        stats.multivariate_normal(MEAN, 2),
        lambda x: [x, x @ x],
        ef.Real(2),
    ),
    "ComplexNormal": Case(
        named.ComplexNormal(),
        {"mean": 1 - 2j, "variance": 2.0, "pseudo_variance": 0.5 - 1j},
        SimpleNamespace(
            logpdf=lambda z: bivariate_normal.logpdf(np.c_[z.real, z.imag]), entropy=bivariate_normal.entropy
        ),
        quadratic_phi,
        ef.Complex(),
    ),
    "Laplace": Case(
        named.Laplace(1.5),
        {"scale": 2.0},
        stats.laplace(1.5, 2),
        lambda x: abs(x - 1.5),
        ef.Real(breakpoints=1.5),
        fit=build_scipy_fit(stats.laplace, "", "scale", floc=1.5),
    ),
    "SoftplusNormal": Case(
        named.SoftplusNormal(),
        {"mu": 0.5, "sigma": 1.2},
        SimpleNamespace(
            logpdf=softplus_normal_logpdf, cdf=lambda x: stats.norm.cdf(np.log(np.expm1(x)), 0.5, 1.2)
        ),
        lambda x: [invert_softplus(x), invert_softplus(x) ** 2],
        HALF_LINE,
        lambda x: -log(-jnp.expm1(-x)),
    ),
    "Exponential": Case(named.Exponential(), {"rate": 2.0}, stats.expon(0, 0.5), identity, HALF_LINE),
    "Gamma": Case(
        named.Gamma(),
        {"shape": 2.5, "rate": 4.0},
        stats.gamma(2.5, 0, 0.25),
        lambda x: [log(x), x],
        HALF_LINE,
        fit=build_scipy_fit(stats.gamma, "shape", "", "", floc=0),
    ),
    "InverseGamma": Case(
        named.InverseGamma(),
        {"shape": 9.0, "scale": 4.0},
        stats.invgamma(9, 0, 4),
        lambda x: [log(x), 1 / x],
        HALF_LINE,
    ),
    "ChiSquared": Case(named.ChiSquared(), {"df": 3.5}, stats.chi2(3.5), log, HALF_LINE, lambda x: -x / 2),
    "Chi": Case(named.Chi(), {"df": 1.5}, stats.chi(1.5), log, HALF_LINE, lambda x: -(x**2) / 2),
    "Rayleigh": Case(
        named.Rayleigh(),
        {"scale": 2.0},
        stats.rayleigh(0, 2),
        lambda x: x**2 / 2,
        HALF_LINE,
        log,
        build_scipy_fit(stats.rayleigh, "", "scale", floc=0),
    ),
    "LogNormal": Case(
        named.LogNormal(),
        {"mu": 1.0, "sigma": 0.4},
        stats.lognorm(0.4, 0, math.e),
        lambda x: [log(x), log(x) ** 2],
        HALF_LINE,
        lambda x: -log(x),
        build_scipy_fit(stats.lognorm, "sigma", "", "", floc=0),
    ),
    "InverseGaussian": Case(
        named.InverseGaussian(),
        {"mean": 2.0, "shape": 5.0},
        stats.invgauss(0.4, 0, 5),
        lambda x: [x, 1 / x],
        HALF_LINE,
        lambda x: -1.5 * log(x),
        build_scipy_fit(stats.invgauss, "", "", "shape", floc=0),
    ),
    "Weibull": Case(
        named.Weibull(1.7),
        {"scale": 2.0},
        stats.weibull_min(1.7, 0, 2),
        lambda x: x**1.7,
        HALF_LINE,
        lambda x: log(1.7) + 0.7 * log(x),
    ),
    "Pareto": Case(
        named.Pareto(2.0),
        {"shape": 9.0},
        stats.pareto(9, 0, 2),
        lambda x: log(x / 2),
        ef.Interval(2, np.inf),
        lambda x: -log(x),
        build_scipy_fit(stats.pareto, "shape", "", "", floc=0, fscale=2),
    ),
    "Beta": Case(
        named.Beta(),
        {"a": 0.8, "b": 3.0},
        stats.beta(0.8, 3),
        lambda x: [log(x), jnp.log1p(-x)],
        UNIT_INTERVAL,
        fit=build_scipy_fit(stats.beta, "a", "b", "", "", floc=0, fscale=1),
    ),
    "ContinuousBernoulli": Case(
        named.ContinuousBernoulli(),
        {"p": 0.8},
        build_quadrature_oracle(lambda x: x * mpmath.log(4), 0, 1),
        identity,
        UNIT_INTERVAL,
    ),
    "Dirichlet": Case(
        named.Dirichlet(3),
        {"alpha": [2.0, 0.9, 5.0]},
        SimpleNamespace(
            logpdf=lambda x: stats.dirichlet.logpdf(x.T, [2, 0.9, 5]),
            entropy=stats.dirichlet([2, 0.9, 5]).entropy,
        ),
        log,
        ef.Simplex(3),
    ),
    "GeneralizedDirichlet": Case(
        named.GeneralizedDirichlet(3),
        {"a": [2.0, 3.0], "b": [4.0, 1.5]},
        build_rowwise_oracle(functools.partial(generalized_dirichlet_logpdf, [2, 3], [4, 1.5])),
        lambda x: log(jnp.array([x[0], x[1], x[1] + x[2], x[2]])),
        ef.Simplex(3),
    ),
    "VonMises": Case(
        named.VonMises(),
        {"mu": 2.5, "kappa": 3.0},
        build_quadrature_oracle(lambda x: 3 * mpmath.cos(x - 2.5), -mpmath.pi, mpmath.pi),
        lambda x: [jnp.cos(x), jnp.sin(x)],
        ef.Circle(),
        fit=build_scipy_fit(stats.vonmises, "kappa", "mu", "", fscale=1),
    ),
    "VonMisesFisher": Case(
        named.VonMisesFisher(3),
        {"mu": [0.6, 0, 0.8], "kappa": 4.0},
        stats.vonmises_fisher([0.6, 0, 0.8], 4),
        identity,
        ef.Sphere(3),
        fit=build_scipy_fit(stats.vonmises_fisher, "mu", "kappa"),
    ),
    "VonMisesFisher of 100": Case(
        named.VonMisesFisher(100),
        {"mu": np.full(100, 0.1), "kappa": 70.0},
        stats.vonmises_fisher(np.full(100, 0.1), 70),
        identity,
        None,
    ),
    "Wishart": Case(
        named.Wishart(2),
        {"df": 3.5, "scale": COV},
        build_matrix_oracle(stats.wishart(3.5, COV), entropy=stats.wishart(3.5, COV).entropy),
        lambda x: [jnp.linalg.slogdet(x)[1], pack_triangle(x)],
        None,
    ),
    "InverseWishart": Case(  # SciPy 1.17 has the wrong entropy, so it is checked against samples.
        named.InverseWishart(4),
        {"df": 20.0, "scale": np.eye(4) + 0.5},
        build_matrix_oracle(stats.invwishart(20, np.eye(4) + 0.5)),
        lambda x: [jnp.linalg.slogdet(x)[1], pack_triangle(jnp.linalg.inv(x))],
        None,
    ),
    "NormalGamma": Case(
        named.NormalGamma(),
        {"mean": 1.0, "count": 2.0, "shape": 6.0, "rate": 3.0},
        build_rowwise_oracle(
            lambda x: stats.gamma.logpdf(x[1], 6, 0, 1 / 3) + stats.norm.logpdf(x[0], 1, (2 * x[1]) ** -0.5)
        ),
        lambda x: [log(x[1]), x[1], x[1] * x[0], x[1] * x[0] ** 2],
        ef.Product(ef.Real(), HALF_LINE),
    ),
    "NormalWishart": Case(
        named.NormalWishart(2),
        {"mean": MEAN, "count": 2.0, "df": 9.0, "scale": COV},
        build_rowwise_oracle(normal_wishart_logpdf),
        lambda x: [
            jnp.linalg.slogdet(P := x[2:].reshape(2, 2))[1],
            pack_triangle(P),
            P @ x[:2],
            x[:2] @ P @ x[:2],
        ],
        None,
    ),
}
