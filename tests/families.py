"""Families that many tests share, each defined by its statistics and support, with no closed form."""

import functools

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

import expfam_jax as ef

ef.enable_x64()

normal = ef.Family(lambda x: [x, x**2], ef.Real(), names=["x", "x^2"])
quartic = ef.Family(lambda x: jnp.array([x, x**2, x**3, x**4]), ef.Real())
gamma = ef.Family(lambda x: [jnp.log(x), x], ef.Positive(), names=["log x", "x"])
beta = ef.Family(lambda x: [jnp.log(x), jnp.log1p(-x)], ef.Interval(0, 1))
von_mises = ef.Family(lambda x: [jnp.cos(x), jnp.sin(x)], ef.Circle())
poisson = ef.Family(lambda x: x, ef.Integers(), lambda x: -gammaln(x + 1))
zeta = ef.Family(jnp.log, ef.Integers(1))
die = ef.Family(lambda x: x, ef.Finite([1, 2, 3, 4, 5, 6]))
categorical = ef.Family(ef.features.indicator([1, 2]), ef.Finite([0, 1, 2]))
dirichlet = ef.Family(jnp.log, ef.Simplex(3))
von_mises_fisher = ef.Family(lambda x: x, ef.Sphere(3))
poisson_gamma = ef.Family(
    lambda x: [jnp.log(x[1]), x[1], x[0] * jnp.log(x[1])],
    ef.Product(ef.Integers(), ef.Positive()),
    lambda x: -gammaln(x[0] + 1),
)
labelled = ef.Family(
    lambda x: [x[0], *(x[1] ** power * (x[0] == label) for power in (1, 2) for label in (0, 1))],
    ef.Product(ef.Finite([0, 1], weights=[1, 3]), ef.Real()),
)


@functools.cache
def gaussian(dim):
    return ef.Family(lambda x: [x, jnp.outer(x, x)[np.triu_indices(dim)]], ef.Real(dim))


def gaussian_eta(mean, cov):
    std = np.sqrt(np.diag(cov))
    precision = np.linalg.inv(cov / std / std[:, None]) / std / std[:, None]
    return np.append(precision @ mean, -(precision * (1 - np.eye(len(std)) / 2))[np.triu_indices(len(std))])


def bimodal(shape, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(0, 0.7, shape) + rng.choice([-2, 2], shape)


def normal_eta(mean, std):
    mean, std = np.broadcast_arrays(mean, std)
    return np.stack([mean / std**2, -0.5 / std**2], axis=-1)
