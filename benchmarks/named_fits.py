"""Are 20,000 named fits of 100 points, with statuses and standard errors, faster than efax's and SciPy's?

efax needs Python 3.13, and is skipped where it is missing. It gives neither statuses nor standard errors.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import expfam_jax as ef

from harness import QUICK, Peer, cast_to_precision, compare_with_peers, start_report

SHAPE, PEER_FIT_COUNT = (20_000, 100), 200
rng = np.random.default_rng(0)
draw_parameters = lambda *event_shape: np.exp(rng.uniform(-1, 3, (SHAPE[0], 1, *event_shape)))
gamma_draws = rng.gamma(draw_parameters(4) + 0.3, size=(*SHAPE, 4))
# The family, the data, the parameter to compare, SciPy's fit of it, and three items for efax: the class
# name, the conversion of x, and the function that extracts the parameter.
CASES = {
    "gamma": (
        ef.named.Gamma(),
        rng.gamma(draw_parameters(), draw_parameters(), SHAPE),
        "shape",
        lambda x: stats.gamma.fit(x, floc=0)[0],
        "GammaNP",
        lambda x: x,
        lambda natural: natural.shape_minus_one + 1,
    ),
    "beta": (
        ef.named.Beta(),
        rng.beta(draw_parameters() + 0.3, draw_parameters() + 0.3, SHAPE),
        "a",
        lambda x: stats.beta.fit(x, floc=0, fscale=1)[0],
        "BetaNP",
        lambda x: x,
        lambda natural: natural.alpha_minus_one[:, 0] + 1,
    ),
    "Dirichlet": (
        ef.named.Dirichlet(4),
        gamma_draws / gamma_draws.sum(axis=-1, keepdims=True),
        "alpha",
        None,
        "DirichletNP",
        lambda x: x[..., :-1],
        lambda natural: natural.alpha_minus_one + 1,
    ),
    "von Mises": (
        ef.named.VonMises(),
        rng.vonmises(draw_parameters(), draw_parameters(), SHAPE),
        "kappa",
        lambda x: stats.vonmises.fit(x, fscale=1)[0],
        "VonMisesFisherNP",
        lambda x: jnp.stack([jnp.cos(x), jnp.sin(x)], axis=-1),
        lambda natural: natural.kappa(),
    ),
}


def create_efax_fit(name, convert_points, get_parameter):
    @jax.jit
    def fit(x):
        import efax

        statistics = getattr(efax, name).sufficient_statistics(convert_points(x))
        return get_parameter(efax.parameter_mean(statistics, axis=1).to_nat())

    return fit


def run_case(name, family, x, parameter, scipy_fit, *efax_arguments):
    def fit_with_library(x):
        results = ef.fit(family, x)
        return results.params[parameter], results.params_stderr[parameter], results.status

    x, efax = cast_to_precision(x), create_efax_fit(*efax_arguments)
    scipy_peer = Peer(
        "a loop over SciPy",
        lambda: list(map(scipy_fit, x[:PEER_FIT_COUNT])),
        30,
        task_fraction=PEER_FIT_COUNT / len(x),
    )
    for kind, data, other_peers in ("JAX", jnp.asarray(x), []), ("NumPy", x, [scipy_peer] * bool(scipy_fit)):
        peer = Peer("efax", functools.partial(efax, data), 3, "efax")
        compare_with_peers(
            f"20,000 {name} fits from {kind}",
            functools.partial(fit_with_library, data),
            peer,
            *other_peers,
            budget_seconds=0.5,
        )


start_report(__doc__)
for name in list(CASES)[: 2 if QUICK else None]:
    run_case(name, *CASES[name])
