"""How fast are the value and gradient of log_prob for 4,096 different etas, against quadax?"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import expfam_jax as ef

from harness import (
    PRECISION,
    Peer,
    cast_to_precision,
    compare_with_peers,
    compute_quartic_statistics,
    start_report,
)

rng = np.random.default_rng(0)
ROW_COUNT = 4096


def draw_uniform(*ranges):
    return np.stack([rng.uniform(*bounds, ROW_COUNT) for bounds in ranges], axis=1)


def create_reference(statistics, x, log_weights):
    """Return a function for log Z and the moments of each eta, on a rule much finer than those timed."""

    def compute_reference(eta):
        features = np.asarray(jax.vmap(statistics)(x))
        log_masses = eta @ features.T + log_weights
        return special.logsumexp(log_masses, axis=1), special.softmax(log_masses, axis=1) @ features

    return compute_reference


u = np.linspace(-60, 8, 3401)
angles = np.arange(2000) * 2 * np.pi / 2000
# Each has the statistics, the support, the etas, and then a fine rule's nodes and log weights.
CASES = {
    "quartic": (
        compute_quartic_statistics, ef.Real(), draw_uniform((-1, 1), (-1, 2), (-0.5, 0.5), (-1.5, -0.3)),
        np.linspace(-10, 10, 2001), np.log(0.01),
    ),
    "gamma": (
        lambda x: jnp.array([jnp.log(x), x]), ef.Positive(), draw_uniform((0, 6), (-3, -0.3)),
        np.exp(u), u + np.log(0.02),
    ),
    "von Mises": (
        lambda x: jnp.array([jnp.cos(x), jnp.sin(x)]), ef.Circle(), draw_uniform((-8, 8), (-8, 8)),
        angles, np.log(angles[1]),
    ),
}  # fmt: skip


def compile_value_and_grad(log_prob):
    def sum_log_probs(eta, x):
        values = log_prob(eta, x)
        return values.sum(), values

    return jax.jit(jax.grad(sum_log_probs, has_aux=True))


def create_quadax_log_prob(statistics, endpoints, rule):
    def log_prob(eta, x):
        import quadax

        density = lambda x, eta: jnp.exp(eta @ statistics(x))
        tolerance = 1e-8 if PRECISION == "float64" else 1e-5
        z, _ = getattr(quadax, rule)(density, jnp.array(endpoints), (eta,), epsabs=0.0, epsrel=tolerance)
        return eta @ statistics(x) - jnp.log(z)

    return compile_value_and_grad(jax.vmap(log_prob))


def run_case(name, statistics, support, eta, *reference_rule):
    family, x, eta = (
        ef.Family(statistics, support),
        cast_to_precision(rng.uniform(0.5, 2, ROW_COUNT)),
        cast_to_precision(eta),
    )
    log_z, moments = create_reference(statistics, *reference_rule)(eta)
    observed = np.asarray(family.statistics(x))
    expected = observed - moments, np.sum(eta * observed, axis=1) - log_z
    compute_error = lambda outputs: max(
        np.nanmax(np.abs(a - b)) for a, b in zip(outputs, expected, strict=True)
    )
    function = compile_value_and_grad(lambda eta, x: family(eta).log_prob(x))
    peers = [
        Peer(
            f"quadax's {rule}",
            functools.partial(create_quadax_log_prob(statistics, support.ends, rule), eta, x),
            3,
            "quadax",
        )
        for rule in ("quadgk", "quadcc")
    ]
    format_errors = lambda actual, peer_result: (
        f"error {compute_error(actual):.0e}; peer {compute_error(peer_result):.0e}"
    )
    compare_with_peers(
        f"4,096 log_probs with gradients, {name}",
        lambda: list(function(eta, x)),
        *peers,
        compare=format_errors,
    )


start_report(__doc__)
for name, case in CASES.items():
    run_case(name, *case)
