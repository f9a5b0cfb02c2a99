"""Is ef.fit faster than a hand-written Newton on every other support, in small and large batches?"""

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from scipy import special

import expfam_jax as ef

import peers
from harness import Peer, cast_to_precision, compare_with_peers, get_estimates, start_report

rng = np.random.default_rng(0)
u = np.linspace(-16, 16, 256)
log_nodes, counts = np.linspace(-12, 5, 256), np.arange(256.0)
# Each has the statistics, the support, a sampler, and then the peer's nodes, log weights and start.
CASES = {
    "gamma, Positive": (
        lambda x: jnp.array([jnp.log(x), x]), ef.Positive(), lambda shape: rng.gamma(3, 2, shape),
        np.exp(log_nodes), log_nodes, [0.0, -0.2],
    ),
    "beta, Interval": (
        lambda x: jnp.array([jnp.log(x), jnp.log1p(-x)]), ef.Interval(0, 1),
        lambda shape: rng.beta(2, 5, shape),
        special.expit(u), special.log_expit(u) + special.log_expit(-u), [0.0, 0.0],
    ),
    "von Mises, Circle": (
        lambda x: jnp.array([jnp.cos(x), jnp.sin(x)]), ef.Circle(), lambda shape: rng.vonmises(1, 4, shape),
        counts * 2 * np.pi / 256, 0.0, [0.0, 0.0],
    ),
    "COM-Poisson, Integers": (
        lambda x: jnp.array([x, gammaln(x + 1)]), ef.Integers(), lambda shape: 1.0 * rng.poisson(6, shape),
        counts, 0.0, [1.0, -1.0],
    ),
    "quadratic, Finite": (
        lambda x: jnp.array([x, x**2]), ef.Finite(np.arange(21)),
        lambda shape: 1.0 * rng.binomial(20, 0.3, shape),
        counts[:21], 0.0, [0.0, 0.0],
    ),
}  # fmt: skip


def run_case(name, family, fit_by_hand, x):
    peer = Peer("Newton by hand", lambda: fit_by_hand(x), 1)
    compare_with_peers(
        f"{name}, {len(x):,} x {x.shape[1]:,}",
        lambda: get_estimates(ef.fit(family, x)),
        peer,
        budget_seconds=0.3,
    )


start_report(__doc__)
for name, (statistics, support, sampler, nodes, log_weights, start) in CASES.items():
    family, fit_by_hand = (
        ef.Family(statistics, support),
        peers.create_grid_newton(statistics, nodes, log_weights, cast_to_precision(start)),
    )
    for shape in (100, 50), (10_000, 200), (100, 20_000):
        run_case(name, family, fit_by_hand, cast_to_precision(sampler(shape)))
