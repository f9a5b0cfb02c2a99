"""One family of each kind and size, with data from two classes, for tests/test_contract.py."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import expfam_jax as ef

ROW_COUNT = 300
LABELS = np.arange(ROW_COUNT) % 2
COVARIATE = LABELS + np.random.default_rng(1).uniform(-0.5, 0.5, ROW_COUNT)
WEIGHTS = np.random.default_rng(2).choice([0.0, 0.5, 1.0, 3.0], ROW_COUNT, p=[0.1, 0.3, 0.3, 0.3])
RING = [(site, (site + 1) % 6) for site in range(6)]
N = ef.named


class Case(NamedTuple):
    family: ef.Family
    x: np.ndarray


def draw_counts(rng):
    return rng.poisson(2 + 7 * LABELS)


def draw_normals(rng, dim):
    return rng.normal(3 * LABELS[:, None], 1, (ROW_COUNT, dim))


def draw_angles(rng):
    return rng.vonmises(np.pi * LABELS, 0.5)


def draw_sectors(rng):
    """Return angles as integers from 0 to 47."""
    return np.floor(draw_angles(rng) / (2 * np.pi) * 48) % 48


def draw_spins(rng):
    return np.where(rng.random((ROW_COUNT, 6)) < 0.25 + 0.5 * LABELS[:, None], 1, -1)


def create_sector_family(order, extra=None):
    features = ef.features.fourier(order, period=48)
    return ef.Family(features if extra is None else features + extra, ef.Integers(0, 47))


# Each entry returns (family, x). The custom families are integrated on a line. Most of the others have finite
# supports or closed forms, which compile much faster.
BUILDERS = {
    ("custom", 1): lambda rng: (ef.Family(lambda x: x, ef.Positive()), rng.exponential(1 + 9 * LABELS)),
    ("custom", 4): lambda rng: (create_sector_family(2), draw_sectors(rng)),
    ("custom", 12): lambda rng: (ef.Family(ef.features.fourier(6), ef.Circle()), draw_angles(rng)),
    ("named", 1): lambda rng: (N.Poisson(), draw_counts(rng)),
    ("named", 4): lambda rng: (N.Dirichlet(4), [rng.dirichlet([2 + 9 * y, 3, 9 - 7 * y, 4]) for y in LABELS]),
    ("named", 12): lambda rng: (N.MultivariateNormal(6, "diagonal"), draw_normals(rng, 6)),
    ("truncated", 1): lambda rng: (ef.truncate(N.Poisson(), ef.Integers(1, 30)), 1 + draw_counts(rng)),
    ("truncated", 4): lambda rng: (
        ef.truncate(
            ef.independent(N.Poisson(), N.Geometric(), N.Bernoulli(), N.Binomial(3)),
            ef.Product(ef.Integers(1, 4), ef.Integers(0, 3), ef.Integers(0, 1), ef.Integers(1, 3)),
        ),
        rng.binomial([3, 3, 1, 2], 0.2 + 0.6 * LABELS[:, None]) + np.array([1, 0, 0, 1]),
    ),
    ("truncated", 12): lambda rng: (
        ef.truncate(create_sector_family(6), ef.Integers(1, 46)),
        np.clip(draw_sectors(rng), 1, 46),
    ),
    ("fixed", 1): lambda rng: (ef.fix(N.Normal(), {"x^2": -0.5}), draw_normals(rng, 1)[:, 0]),
    ("fixed", 4): lambda rng: (ef.fix(N.Categorical(6), {0: 0.1}), rng.binomial(5, 0.45 + 0.1 * LABELS)),
    ("fixed", 12): lambda rng: (
        ef.fix(create_sector_family(6, ef.features.polynomial(1)), {"x": -0.01}),
        draw_sectors(rng),
    ),
    ("transformed", 1): lambda rng: (
        ef.transform(N.Exponential(), jnp.log, jnp.exp),
        np.log(rng.exponential(1 + 9 * LABELS)),
    ),
    ("transformed", 4): lambda rng: (
        ef.transform(N.MultivariateNormal(2, "diagonal"), jnp.exp, jnp.log, ef.Product(*2 * [ef.Positive()])),
        np.exp(draw_normals(rng, 2)),
    ),
    ("transformed", 12): lambda rng: (
        ef.transform(create_sector_family(6), lambda x: x + 1, lambda y: y - 1, ef.Integers(1, 48)),
        draw_sectors(rng) + 1,
    ),
    ("product", 1): lambda rng: (ef.independent(N.Poisson()), draw_counts(rng)[:, None]),
    ("product", 4): lambda rng: (
        ef.independent(N.Normal(), N.Poisson(), N.Bernoulli()),
        np.column_stack([draw_normals(rng, 1), draw_counts(rng), draw_spins(rng)[:, 0] > 0]),
    ),
    ("product", 12): lambda rng: (
        ef.independent(*3 * [create_sector_family(2)]),
        np.column_stack([draw_sectors(rng) for _ in range(3)]),
    ),
    ("sites", 1): lambda rng: (ef.Family(jnp.sum, ef.Spins(6)), draw_spins(rng)),
    ("sites", 4): lambda rng: (
        ef.Family(ef.features.interactions(ef.Spins(6), [(0,), (1,), (2, 3), (3, 4, 5)]), ef.Spins(6)),
        draw_spins(rng),
    ),
    ("sites", 12): lambda rng: (N.Ising(6, RING), draw_spins(rng)),
}


@functools.cache
def get_case(kind, size):
    family, x = BUILDERS[kind, size](np.random.default_rng(0))
    assert family.size == size
    return Case(family, np.asarray(x, float))
