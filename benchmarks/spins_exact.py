"""How fast is an exact Ising fit, and how much memory do 24 spins take?

The peer is SciPy's L-BFGS on the matrix of statistics. Building that matrix is not timed.
"""

import itertools

import jax
import numpy as np

import expfam_jax as ef

from harness import (
    QUICK,
    Peer,
    compare_with_peers,
    format_bound,
    measure_first_call,
    report_row,
    start_report,
    time_call,
)
from peers import fit_finite_with_lbfgs


def simulate_spins(spin_count, count=10_000):
    family = ef.named.Ising(spin_count)
    eta = np.random.default_rng(spin_count).normal(0, 0.8 / spin_count**0.5, family.size)
    return family, np.array(family(eta).sample(jax.random.key(0), count))


def compute_statistics(s):
    rows, columns = np.triu_indices(s.shape[1], 1)
    return np.hstack([s, s[:, rows] * s[:, columns]])


def run_case(spin_count, min_ratio=None):
    family, x = simulate_spins(spin_count)
    features = compute_statistics(np.array(list(itertools.product([-1.0, 1.0], repeat=spin_count))))
    peer = Peer(
        "SciPy's L-BFGS",
        lambda: fit_finite_with_lbfgs(features, compute_statistics(x).mean(axis=0, dtype=float)),
        min_ratio,
        try_one_thread=True,
    )
    compare_with_peers(f"exact Ising fit, {spin_count} spins", lambda: ef.fit(family, x).eta, peer)


start_report(__doc__)
run_case(16, 40)
if not QUICK:
    run_case(11)
    run_case(19)
    family, x = simulate_spins(24)
    eta, first_seconds, peak_bytes = measure_first_call(
        fit_exactly := lambda: ef.fit(family, x, throw=False).eta
    )
    error = np.abs(family.moments(eta) - compute_statistics(x).mean(axis=0)).max()
    note = f"moments within {error:.0e}; GB {format_bound(peak_bytes / 1e9, 4)}"
    report_row(
        "exact Ising fit, 24 spins",
        time_call(fit_exactly)[1],
        accuracy=note,
        first_seconds=first_seconds,
        peak_bytes=peak_bytes,
    )
