"""Is every other feature as fast as its usual alternative: small and large, eagerly and under jit and vmap?

Pass substrings to run only the cases whose names contain one of them.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from scipy import integrate, optimize, special, stats
from scipy.stats import sampling

import expfam_jax as ef
from expfam_jax import named

from harness import Peer, cast_to_precision, compare_with_peers, format_difference, start_report

rng, KEY, CASES = np.random.default_rng(5), jax.random.key(0), []
CUSTOM = ef.Family(lambda x: [jnp.log(x), x, jnp.log(x) ** 2], ef.Positive())
ETA, GAMMA = cast_to_precision([1.3, -0.4, -0.2]), named.Gamma()


def register_case(*sizes, with_transforms=False, compare=format_difference):
    """Register a function that maps a size to (function, argument, peer name, peer call, peer module)."""
    return lambda build_case: CASES.append((build_case, sizes, with_transforms, compare))


def compute_density(x, eta=ETA):
    return np.exp(eta[0] * np.log(x) + eta[1] * x + eta[2] * np.log(x) ** 2)


def integrate_from_zero(function, high=np.inf):
    return integrate.quad(function, 0, high)[0]


def draw_gammas(*shape):
    return cast_to_precision(rng.gamma(2.7, 1.9, shape))


def draw_design(n, p):
    X = cast_to_precision(rng.normal(size=(n, p)))
    return X, X @ rng.normal(0, 0.5 / p**0.5, p)


@register_case(1, 300, with_transforms=True)
def build_log_partition_case(count):
    eta = cast_to_precision(ETA + rng.uniform(-0.1, 0.1, (count, 3)))
    run_peer = lambda: [
        np.log(integrate_from_zero(functools.partial(compute_density, eta=row))) for row in eta
    ]
    return CUSTOM.log_partition, eta, "SciPy's quad", run_peer


@register_case(1)
def build_entropy_case(_):
    def run_peer():
        partition = integrate_from_zero(compute_density)
        return integrate_from_zero(lambda x: special.entr(compute_density(x) / partition))

    return lambda eta: CUSTOM(eta).entropy(), ETA, "SciPy's quad", run_peer


@register_case(7, 700, with_transforms=True)
def build_cdf_case(n):
    x = draw_gammas(n)
    run_peer = lambda: (
        np.array([integrate_from_zero(compute_density, end) for end in x])
        / integrate_from_zero(compute_density)
    )
    return CUSTOM(ETA).cdf, x, "SciPy's quad", run_peer


def create_inversion_sampler():
    distribution = type(
        "Distribution", (), {"pdf": staticmethod(lambda x: compute_density(x) if 0 < x < np.inf else 0.0)}
    )
    return sampling.NumericalInversePolynomial(distribution(), center=2, domain=(0, np.inf))


@register_case(7, 300_000)
def build_quantile_case(n):
    q = cast_to_precision(rng.uniform(0.01, 0.99, n))
    return CUSTOM(ETA).quantile, q, "SciPy's UNU.RAN", lambda: create_inversion_sampler().ppf(q)


@register_case(70, 300_000, compare=None)
def build_sample_case(n):
    return (
        lambda key: CUSTOM(ETA).sample(key, n),
        KEY,
        "SciPy's UNU.RAN",
        lambda: create_inversion_sampler().rvs(n),
    )


@register_case(7, 300_000, with_transforms=True)
def build_named_cdf_case(n):
    x = draw_gammas(n)
    return (
        GAMMA.from_params(shape=2.7, rate=0.5).cdf,
        x,
        "SciPy",
        functools.partial(stats.gamma(2.7, scale=2).cdf, x),
    )


@register_case(7, 30_000)
def build_named_quantile_case(n):
    q = cast_to_precision(rng.uniform(0.01, 0.99, n))
    return (
        GAMMA.from_params(shape=2.7, rate=0.5).quantile,
        q,
        "SciPy",
        functools.partial(stats.gamma(2.7, scale=2).ppf, q),
    )


@register_case(70, 3_000_000, with_transforms=True)
def build_named_fit_case(n):
    x = draw_gammas(n)
    return lambda x: ef.fit(GAMMA, x).params["shape"], x, "SciPy", lambda: stats.gamma.fit(x, floc=0)[0]


@register_case(70, 30_000)
def build_truncated_fit_case(n):
    family, x = (
        ef.truncate(named.Normal(), ef.Interval(0, 3)),
        cast_to_precision(stats.truncnorm(-1, 2, 1).rvs(n, random_state=0)),
    )
    compute_loss = lambda p: -stats.truncnorm.logpdf(x, -p[0] / p[1], (3 - p[0]) / p[1], *p).mean()
    run_peer = lambda: optimize.minimize(compute_loss, [1.0, 1.0], bounds=[(None, None), (0.01, None)]).x[0]
    return lambda x: ef.fit(family, x).params["mu"], x, "SciPy", run_peer


@register_case(70, 30_000)
def build_curved_fit_case(n):
    family, x = (
        ef.Curved(named.Normal(), lambda mu: jnp.array([1 / mu, -0.5 / mu**2])),
        cast_to_precision(rng.normal(3, 3, n)),
    )
    run_peer = lambda: optimize.minimize(lambda mu: -stats.norm.logpdf(x, mu, mu).mean(), [2.0]).x[0]
    return lambda x: ef.fit(family, x, init=2.0).theta, x, "SciPy", run_peer


@register_case(70, 30_000)
def build_fit_with_a_prior_case(n):
    x, prior = draw_gammas(n), lambda eta: -(eta**2).sum() / 2
    compute_loss = lambda eta: -(stats.gamma.logpdf(x, eta[0] + 1, scale=-1 / eta[1]).sum() + prior(eta)) / n
    run_peer = lambda: optimize.minimize(compute_loss, [1.0, -1.0], bounds=[(-0.99, None), (None, -0.01)]).x
    return lambda x: ef.fit(GAMMA, x, prior=prior).eta, x, "SciPy", run_peer


@register_case(7, 7000)
def build_fit_by_groups_case(count):
    labels = rng.permutation(np.repeat(np.arange(count), 20 + (20 * rng.pareto(1.5, count)).astype(int)))
    x = draw_gammas(len(labels))

    def run_peer():
        import pandas as pd

        return pd.Series(x).groupby(labels).apply(lambda group: stats.gamma.fit(group, floc=0)[0])

    return (
        lambda x: ef.fit(GAMMA, x, groups=labels).params["shape"],
        x,
        "pandas with SciPy",
        run_peer,
        "pandas",
    )


@register_case(70, 70_000, with_transforms=True)
def build_gamma_regression_case(n):
    X, z = draw_design(n, 7)
    y = cast_to_precision(rng.gamma(3, np.exp(z)))

    def run_peer():
        import statsmodels.api as sm

        return sm.GLM(y, sm.add_constant(X), sm.families.Gamma(sm.families.links.Log())).fit().bse

    return lambda y: ef.glm(GAMMA, X, y, link="log").stderr, y, "statsmodels", run_peer, "statsmodels"


@register_case(170, 70_000)
def build_negative_binomial_regression_case(n):
    X, z = draw_design(n, 7)
    y = cast_to_precision(rng.poisson(rng.gamma(3, np.exp(z))))

    def run_peer():
        import statsmodels.api as sm

        return sm.NegativeBinomial(y, sm.add_constant(X)).fit(disp=False, maxiter=200).params[:-1]

    return lambda y: ef.glm(named.NegativeBinomial(), X, y).coef, y, "statsmodels", run_peer, "statsmodels"


@register_case(170, 70_000)
def build_multinomial_regression_case(n):
    X = draw_design(n, 7)[0]
    y = cast_to_precision(np.argmax(X[:, :4] + rng.gumbel(size=(n, 4)), axis=1))

    def run_peer():
        from sklearn.linear_model import LogisticRegression

        coef = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-8).fit(X, y).coef_
        return (coef[1:] - coef[0]).T

    return lambda y: ef.glm(named.Categorical(4), X, y).coef[1:], y, "scikit-learn", run_peer, "sklearn"


@register_case(170, 30_000)
def build_lasso_path_case(n):
    X, z = draw_design(n, 30)
    y, strengths = cast_to_precision(rng.poisson(np.exp(z))), cast_to_precision(np.geomspace(0.3, 0.001, 30))

    def run_peer():
        import glum

        options = {"l1_ratio": 1, "alpha_search": True, "gradient_tol": 1e-7}
        return (
            glum.GeneralizedLinearRegressor(family="poisson", alpha=list(strengths), **options)
            .fit(X, y)
            .coef_path_
        )

    return (
        lambda y: ef.glm_path(named.Poisson(), X, y, strengths=strengths).coef[:, 1:],
        y,
        "glum",
        run_peer,
        "glum",
    )


@register_case(170, 170_000)
def build_formula_case(n):
    X, z = draw_design(n, 2)
    columns = {"y": rng.poisson(np.exp(z)), "a": X[:, 0], "b": X[:, 1], "c": rng.choice(list("pqrst"), n)}

    def run_peer():
        import pandas as pd
        import statsmodels.formula.api as smf

        return smf.poisson("y ~ a * b + C(c)", pd.DataFrame(columns)).fit(disp=False).llf

    def function(columns):
        with jax.enable_x64(True):  # data frame values are never rounded to float32
            return np.asarray(ef.formula.glm(named.Poisson(), "y ~ a * b + C(c)", columns).loglik)

    return function, columns, "statsmodels", run_peer, "formulaic"


@register_case(170, 170_000)
def build_classifier_case(n):
    y = rng.integers(3, size=n)
    X = cast_to_precision(rng.normal(y[:, None], 1 + y[:, None] / 2, (n, 7)))

    def run_peer():
        from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

        return QuadraticDiscriminantAnalysis().fit(X, y).predict_proba(X)

    function = lambda X: ef.fit_classifier(named.MultivariateNormal(7), X, y).predict_proba(X)
    return function, X, "scikit-learn", run_peer, "sklearn"


@register_case(70, 300_000)
def build_comparison_case(n):
    x, families = (
        draw_gammas(n),
        {"gamma": GAMMA, "lognorm": named.LogNormal(), "invgauss": named.InverseGaussian()},
    )
    distributions = [getattr(stats, name) for name in families]
    run_peer = lambda: [
        4 + 2 * distribution.nnlf(distribution.fit(x, floc=0), x) for distribution in distributions
    ]
    return lambda x: ef.compare(families, x).scores, x, "SciPy", run_peer


@register_case(70, 300_000)
def build_cross_validation_case(n):
    x, folds = draw_gammas(n), np.arange(n) % 5
    score_fold = lambda j: stats.gamma.logpdf(x[folds == j], *stats.gamma.fit(x[folds != j], floc=0)).mean()
    return (
        lambda x: ef.cross_validate(GAMMA, x, KEY).held_out,
        x,
        "SciPy",
        lambda: np.mean(list(map(score_fold, range(5)))),
    )


@register_case(70, 3000)
def build_goodness_of_fit_case(n):
    x = draw_gammas(n)
    run_peer = lambda: (
        stats.goodness_of_fit(stats.gamma, x, known_params={"loc": 0}, n_mc_samples=999).statistic
    )
    return lambda x: ef.goodness_of_fit(GAMMA, x, KEY).statistic, x, "SciPy", run_peer


@register_case(70, 300_000, with_transforms=True)
def build_adjusted_pvalues_case(n):
    p = cast_to_precision(rng.random(n) ** 2)
    return ef.adjust_pvalues, p, "SciPy", lambda: stats.false_discovery_control(p)


def run_case(task, function, argument, name, run_peer, required_module="scipy", *, with_transforms, compare):
    peer = Peer(name, run_peer, 1, required_module)
    compare_with_peers(task, functools.partial(function, argument), peer, compare=compare, budget_seconds=0.2)
    if with_transforms:
        compare_with_peers(
            f"{task}, jit",
            functools.partial(jax.jit(function), argument),
            peer,
            compare=compare,
            budget_seconds=0.2,
        )
        vmapped, batch = jax.jit(jax.vmap(function)), np.stack([argument] * 3)
        compare_with_peers(
            f"{task}, jit of vmap of 3",
            lambda: np.asarray(vmapped(batch))[0],
            peer._replace(task_fraction=1 / 3),
            compare=compare,
            budget_seconds=0.2,
        )


start_report(__doc__)
for build_case, sizes, with_transforms, compare in CASES:
    case_name = build_case.__name__.removeprefix("build_").removesuffix("_case")
    if any(substring in case_name for substring in sys.argv[1:] or [""]):
        for size in sizes:
            task = f"{case_name.replace('_', ' ')}, {size:,}"
            run_case(task, *build_case(size), with_transforms=with_transforms, compare=compare)
        jax.clear_caches()
