"""Are log_prob and sample of the named families as fast as NumPyro's and JAX's own?

Each call is jitted, builds its distribution from traced parameters, and processes 500,000 points.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

from expfam_jax import named

from harness import Peer, compare_with_peers, format_difference, is_installed, start_report

start_report(__doc__)
if not is_installed("numpyro"):
    print("Skipped, since NumPyro is not installed.")
    sys.exit()
import numpyro.distributions as pyro  # noqa: E402

POINT_COUNT, KEY = 500_000, jax.random.key(0)
COV, PROBS = np.eye(8) + 0.5, np.arange(1, 11) / 55
# The family, its parameters, NumPyro's class for them, and the log density in jax.scipy if it has one.
CASES = {
    "Bernoulli": (named.Bernoulli(), {"p": 0.3}, pyro.BernoulliProbs, stats.bernoulli.logpmf),
    "Binomial": (
        named.Binomial(100),
        {"p": 0.3},
        lambda p: pyro.BinomialProbs(p, 100),
        lambda x, p: stats.binom.logpmf(x, 100, p),
    ),
    "Categorical": (named.Categorical(10), {"probs": PROBS}, pyro.CategoricalProbs, None),
    "Multinomial": (
        named.Multinomial(10, 50),
        {"probs": PROBS},
        lambda p: pyro.MultinomialProbs(p, 50),
        None,
    ),
    "Poisson": (named.Poisson(), {"rate": 4.0}, pyro.Poisson, stats.poisson.logpmf),
    "Poisson, large": (named.Poisson(), {"rate": 400.0}, pyro.Poisson, stats.poisson.logpmf),
    "Geometric": (
        named.Geometric(),
        {"p": 0.3},
        pyro.GeometricProbs,
        lambda x, p: stats.geom.logpmf(x, p, -1),
    ),
    "NegativeBinomial": (named.NegativeBinomial(), {"mean": 9.0, "size": 3.0}, pyro.NegativeBinomial2, None),
    "Normal": (named.Normal(), {"mu": 1.0, "sigma": 2.0}, pyro.Normal, stats.norm.logpdf),
    "MultivariateNormal": (
        named.MultivariateNormal(8),
        {"mean": np.ones(8), "cov": COV},
        pyro.MultivariateNormal,
        stats.multivariate_normal.logpdf,
    ),
    "Laplace": (
        named.Laplace(),
        {"scale": 2.0},
        lambda scale: pyro.Laplace(0, scale),
        lambda x, scale: stats.laplace.logpdf(x, 0, scale),
    ),
    "Exponential": (
        named.Exponential(),
        {"rate": 2.0},
        pyro.Exponential,
        lambda x, rate: stats.expon.logpdf(x, 0, 1 / rate),
    ),
    "Gamma": (
        named.Gamma(),
        {"shape": 2.5, "rate": 2.0},
        pyro.Gamma,
        lambda x, a, rate: stats.gamma.logpdf(x, a, 0, 1 / rate),
    ),
    "InverseGamma": (named.InverseGamma(), {"shape": 2.5, "scale": 2.0}, pyro.InverseGamma, None),
    "ChiSquared": (named.ChiSquared(), {"df": 5.0}, pyro.Chi2, stats.chi2.logpdf),
    "LogNormal": (named.LogNormal(), {"mu": 1.0, "sigma": 2.0}, pyro.LogNormal, None),
    "Weibull": (named.Weibull(1.5), {"scale": 2.0}, lambda scale: pyro.Weibull(scale, 1.5), None),
    "Pareto": (named.Pareto(), {"shape": 2.5}, lambda shape: pyro.Pareto(1.0, shape), stats.pareto.logpdf),
    "Beta": (named.Beta(), {"a": 2.5, "b": 0.7}, pyro.Beta, stats.beta.logpdf),
    "Dirichlet": (
        named.Dirichlet(4),
        {"alpha": np.arange(1.0, 5)},
        pyro.Dirichlet,
        lambda x, alpha: stats.dirichlet.logpdf(x.T, alpha),
    ),
    "VonMises": (
        named.VonMises(),
        {"mu": 1.0, "kappa": 2.0},
        pyro.VonMises,
        lambda x, mu, kappa: stats.vonmises.logpdf(x - mu, kappa),
    ),
}


def compare_jitted(task, function, peers, *args, compare=format_difference):
    call, *peer_calls = (functools.partial(jax.jit(entry), *args) for entry in (function, *peers))
    peers = [Peer(name, entry, 1) for name, entry in zip(["NumPyro", "jax.scipy"], peer_calls, strict=False)]
    compare_with_peers(task, call, *peers, compare=compare, budget_seconds=0.1)


def run_case(name, family, params, peer_class, scipy_log_density):
    create_distribution = lambda *values: family.from_params(**dict(zip(params, values, strict=True)))
    values = list(map(jnp.asarray, params.values()))
    x = create_distribution(*values).sample(KEY, POINT_COUNT)
    cast_points = (lambda x: x.astype(int)) if family.support.discrete else (lambda x: x)
    function = lambda x, *values: create_distribution(*values).log_prob(x)
    peers = [
        lambda x, *values: peer_class(*values).log_prob(cast_points(x)),
        *filter(None, [scipy_log_density]),
    ]
    compare_jitted(f"{name} log_prob", function, peers, x, *values)
    if not x.shape[1:] and not values[0].shape:
        compare_jitted(
            f"{name} log_prob, one distribution per point",
            function,
            peers,
            x,
            *(jnp.full(POINT_COUNT, value) for value in values),
        )
    create_sampler = lambda create: lambda key, *values: create(*values).sample(key, (POINT_COUNT,))
    compare_jitted(
        f"{name} sample",
        create_sampler(create_distribution),
        [create_sampler(peer_class)],
        KEY,
        *values,
        compare=None,
    )


for name in sys.argv[1:] or CASES:
    run_case(name, *CASES[name])
    jax.clear_caches()
