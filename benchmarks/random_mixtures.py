"""Seeded random mixtures, with the log likelihood of their generating parameters from SciPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import logsumexp

import expfam_jax as ef

LAYOUTS = "rare", "overlapping", "distant", "rare and distant", "rare and overlapping"


class Case(NamedTuple):
    """`build_factors(rng, position)` gives the independent SciPy distributions of one component.

    A position has `dimension` entries, in units of about one standard deviation.
    """

    family: ef.Family
    build_factors: Callable
    dimension: int
    components: int
    row_count: int


def build_normal(rng, position):
    return [stats.norm(value, np.exp(rng.normal(0, 0.4))) for value in position]


def build_correlated_normal(rng, position):
    dimension = len(position)
    factor = np.eye(dimension) + rng.normal(0, 0.3 / dimension**0.5, (dimension, dimension))
    return [stats.multivariate_normal(position, factor @ factor.T)]


def build_poisson(rng, position):
    return [stats.poisson((3 + value / 2) ** 2) for value in position]


def build_gamma(rng, position):
    shape = rng.uniform(5, 30)
    log_mean = 2 * np.arcsinh(position[0] / 8)
    return [stats.gamma(shape, scale=np.exp(log_mean) / shape)]


def build_product(rng, position):
    return build_poisson(rng, position[:1]) + build_normal(rng, position[1:])


CASES = {
    "normal": Case(ef.named.Normal(), build_normal, 1, 3, 1000),
    "normal, long": Case(ef.named.Normal(), build_normal, 1, 5, 20_000),
    "2-D normal": Case(ef.named.MultivariateNormal(2), build_correlated_normal, 2, 4, 2000),
    "3-D normal": Case(ef.named.MultivariateNormal(3), build_correlated_normal, 3, 6, 20_000),
    "5-D diagonal normal": Case(ef.named.MultivariateNormal(5, "diagonal"), build_normal, 5, 8, 3000),
    "Poisson": Case(ef.named.Poisson(), build_poisson, 1, 4, 1000),
    "gamma": Case(ef.named.Gamma(), build_gamma, 1, 3, 2000),
    "Poisson and normal": Case(
        ef.independent(ef.named.Poisson(), ef.named.Normal()), build_product, 2, 3, 1000
    ),
}


def draw_mixture(case, seed):
    """Return x and its log likelihood under the generating parameters. The seed selects the layout."""
    rng = np.random.default_rng([seed, case.dimension, case.components, case.row_count])
    layout = LAYOUTS[seed % len(LAYOUTS)]
    position_std = (1.2 if "overlapping" in layout else 3) * case.components ** (1 / case.dimension) / 1.5
    positions = rng.normal(0, position_std, (case.components, case.dimension))
    weights = rng.dirichlet(np.full(case.components, 3))
    if "distant" in layout:  # from 30 to a million standard deviations
        direction = rng.normal(size=case.dimension)
        positions[0] = 10 ** rng.uniform(1.5, 6) * direction / np.linalg.norm(direction)
    if "rare" in layout:  # 15 to 40 rows
        weights[0] = rng.uniform(15, 40) / case.row_count
        weights[1:] *= (1 - weights[0]) / np.sum(weights[1:])
    components = [case.build_factors(rng, position) for position in positions]
    blocks = [
        np.column_stack([factor.rvs(count, random_state=rng).reshape(count, -1) for factor in factors])
        for factors, count in zip(components, rng.multinomial(case.row_count, weights), strict=True)
        if count
    ]
    x = rng.permutation(np.concatenate(blocks)).astype(float)
    log_densities = [compute_log_density(factors, x) for factors in components]
    loglik = np.sum(logsumexp(log_densities, b=weights[:, None], axis=0))
    return x.reshape(len(x), *case.family.support.event_shape), loglik


def compute_log_density(factors, x):
    return sum(
        (factor.logpmf if hasattr(factor, "logpmf") else factor.logpdf)(columns).reshape(-1)
        for factor, columns in zip(factors, np.split(x, len(factors), axis=1), strict=True)
    )
