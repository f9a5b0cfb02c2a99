"""How long does the search for narrow features add to the first use of a family?

Each time is that of a new family's search, tracing included. It compiles nothing.
"""

import functools
import gc
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

import expfam_jax as ef

from harness import report_row, start_report

rng = np.random.default_rng(0)
CENTERS = 100 * rng.normal(size=(4, 3))
MAX_SMOOTH_SECONDS = 0.05


def build_network(dimension, widths, activation):
    layers = [
        (rng.normal(size=(width, input_width)) / input_width**0.5, rng.normal(size=width))
        for input_width, width in itertools.pairwise([dimension, *widths])
    ]
    apply_layer = lambda hidden, layer: activation(layer[0] @ hidden + layer[1])
    return lambda x: functools.reduce(apply_layer, layers, jnp.atleast_1d(x))


def build_kernels(dimension, count, transform):
    centers = rng.normal(size=(count, dimension))
    return lambda x: transform(-jnp.sum(((x - centers) / 0.3) ** 2, axis=1) / 2)


def list_flexible_cases(dimension):
    functions = {
        "32 tanh units": build_network(dimension, [32], jnp.tanh),
        "two layers of 16 tanh units": build_network(dimension, [16, 16], jnp.tanh),
        "two layers of 32 tanh units": build_network(dimension, [32, 32], jnp.tanh),
        "two layers of 16 softplus units": build_network(dimension, [16, 16], jax.nn.softplus),
        "25 radial basis functions": build_kernels(dimension, 25, jnp.exp),
        "log density of 100 kernels": build_kernels(dimension, 100, special.logsumexp),
        "log density of 300 kernels": build_kernels(dimension, 300, special.logsumexp),
    }
    support = ef.Real(dimension) if dimension > 1 else ef.Real()
    return {f"{name} in {dimension}-D": (function, support, True) for name, function in functions.items()}


# The statistics, the support, and whether phi is smooth.
CASES = {
    "quartic": (lambda x: [x, x**2, x**3, x**4], ef.Real(), True),
    "gamma": (lambda x: [jnp.log(x), x], ef.Positive(), True),
    "COM-Poisson": (lambda x: [x, special.gammaln(x + 1)], ef.Integers(0), True),
    "logistic": (lambda x: [x, jax.nn.softplus(x)], ef.Real(), True),
    "cubic spline with 10 knots": (ef.features.spline(np.linspace(-2, 2, 10)), ef.Real(), True),
    "Dirichlet": (jnp.log, ef.Simplex(3), True),
    "bivariate t": (lambda x: jnp.log1p(x @ x), ef.Real(2), True),
    **list_flexible_cases(1),
    **list_flexible_cases(2),
    **list_flexible_cases(3),
    "a bin": (lambda x: (x > 2.3) & (x < 2.33), ef.Real(), False),
    "heaped counts": (lambda x: x % 1000 == 0, ef.Integers(0), False),
    "4 separated modes in 3-D": (
        lambda x: special.logsumexp(-jnp.sum((x - CENTERS) ** 2, axis=1)),
        ef.Real(3),
        False,
    ),
}

start_report(__doc__)
for name, (statistics, support, is_smooth) in CASES.items():
    gc.collect()  # a full collection would otherwise fall in an arbitrary row
    family, start = ef.Family(statistics, support), time.perf_counter()
    family._locate_features()
    seconds = time.perf_counter() - start
    is_met = "met" if seconds <= MAX_SMOOTH_SECONDS else "MISSED"
    report_row(
        name, seconds, accuracy=f"smooth, at most {1e3 * MAX_SMOOTH_SECONDS:.0f} ms: {is_met}" * is_smooth
    )
