"""How fast is a Gaussian mixture against scikit-learn's, for one EM step and for the full default call?"""

import warnings

import jax
import numpy as np

import expfam_jax as ef
from expfam_jax.models.components import ComponentFitter
from expfam_jax.models.em import CachedModel
from expfam_jax.models.expectation import build_statistics_cache

from harness import (
    QUICK,
    Peer,
    cast_to_precision,
    compare_with_peers,
    is_installed,
    limit_to_one_thread,
    measure_first_call,
    report_row,
    start_report,
    time_call,
    time_interleaved,
)

KEY = jax.random.key(0)
warnings.filterwarnings("ignore", "Best performing initialization")


def simulate_clusters(row_count, dim, component_count, separation):
    rng = np.random.default_rng(0)
    labels, x = rng.integers(component_count, size=row_count), rng.normal(size=(row_count, dim))
    for label in range(component_count):
        factor = np.eye(dim) + rng.normal(0, 0.5 / dim**0.5, (dim, dim))
        x[labels == label] = x[labels == label] @ factor + rng.normal(0, separation, dim)
    return cast_to_precision(x)


def time_em_step(family, x, result):
    """Return the seconds for one M-step and one E-step, as `fit_mixture` runs them."""
    statistics_cache = build_statistics_cache(
        family._integrand, x[None], cast_to_precision(np.ones((1, len(x)))), len(result.weights)
    )
    sums = (
        np.insert(family.moments(result.components.eta) - statistics_cache.mean, 0, 1, axis=1)
        * result.weights[:, None]
    )
    model = CachedModel(ComponentFitter.from_shared(family, ()), None)
    return time_interleaved(lambda: model.update(statistics_cache, np.asarray(sums)[None, None], None))[0]


def time_fastest_threading(function):
    return min(time_call(function)[1], time_call(limit_to_one_thread(function))[1])


def run_case(row_count, dim, component_count, separation, min_ratios=(None, None)):
    x, family = (
        simulate_clusters(row_count, dim, component_count, separation),
        ef.named.MultivariateNormal(dim),
    )
    task, fit_default = (
        f"mixture of {component_count}, {row_count:,} x {dim}, separation {separation}",
        lambda: ef.fit_mixture(family, x, component_count, key=KEY),
    )
    if not is_installed("sklearn"):
        return compare_with_peers(
            task, lambda: fit_default().loglik, Peer("scikit-learn", None, required_module="sklearn")
        )
    from sklearn.mixture import GaussianMixture

    result, first_seconds, peak_bytes = measure_first_call(
        lambda: ef.fit_mixture(family, x, component_count, key=KEY, throw=False)
    )
    if not result.ok:
        return report_row(task, accuracy=f"flagged {ef.Status(int(result.status)).name}")
    # scikit-learn's time depends on its single initialization, so the median over three seeds is reported.
    peers = [GaussianMixture(component_count, random_state=seed) for seed in range(3)]
    peer_seconds = np.median(
        [time_fastest_threading(lambda peer=peer: peer.fit(x) and None) for peer in peers]
    )
    likelihoods = f"loglik {result.loglik / row_count:.5f}; peer {max(peer.score(x) for peer in peers):.5f}"
    report_row(
        task,
        time_interleaved(fit_default)[0],
        "scikit-learn",
        peer_seconds,
        min_ratios[1],
        likelihoods,
        first_seconds,
        peak_bytes,
    )
    fit_peer = lambda step_count: GaussianMixture(
        component_count, max_iter=step_count, tol=0, init_params="random_from_data"
    ).fit(x)
    peer_step_seconds = (
        time_fastest_threading(lambda: fit_peer(6)) - time_fastest_threading(lambda: fit_peer(1))
    ) / 5
    return report_row(
        "one EM step", time_em_step(family, x, result), "scikit-learn", peer_step_seconds, min_ratios[0]
    )


start_report(__doc__)
run_case(200_000, 4, 8, 3, (10, 3))
if not QUICK:
    run_case(200_000, 4, 8, 1.5, (10, 3))
    run_case(20_000, 50, 8, 1)
    run_case(500, 2, 3, 3)
