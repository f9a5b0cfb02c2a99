"""How fast are fits of 100 spins to 20,000 samples, by pseudolikelihood and by MCMC?

The peers are one scikit-learn logistic regression for each spin, and a Boltzmann learner in NumPy, which is
given its best step size and is stopped once it matches our error. To add ConIII, pass the path of a
Python that has it.
"""

import pathlib
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

import expfam_jax as ef

from harness import Peer, compare_with_peers, measure_first_call, report_row, start_report, time_interleaved

SPIN_COUNT, SAMPLE_COUNT = 100, 20_000
UPPER = np.triu_indices(SPIN_COUNT, 1)


def fit_logistic_regressions(s):
    from sklearn.linear_model import LogisticRegression

    couplings = np.zeros((SPIN_COUNT, SPIN_COUNT))
    for i in range(SPIN_COUNT):
        others = np.arange(SPIN_COUNT) != i
        couplings[i, others] = LogisticRegression(C=np.inf).fit(s[:, others], s[:, i]).coef_[0] / 2
    return (couplings + couplings.T) / 2


def run_boltzmann_learner(s, step_size, chain_count=1000):
    """Take gradient steps with persistent Gibbs chains. Yield the mean of the second half of the iterates."""
    rng, s = np.random.default_rng(0), np.column_stack([s, np.ones(len(s))]).astype(np.float32)
    target, state = s.T @ s / len(s), np.ascontiguousarray(s[:chain_count].T)
    weights, totals = np.zeros_like(target), [np.zeros(target.shape)]
    while True:
        for _ in range(10):
            uniform = rng.random((SPIN_COUNT, chain_count), np.float32)
            for i in range(SPIN_COUNT):
                state[i] = np.sign(np.tanh(weights[i] @ state) + 1 - 2 * uniform[i])
            weights += step_size * (target - state @ state.T / chain_count)
            np.fill_diagonal(weights, 0)
            totals.append(totals[-1] + weights)
        steps = len(totals) - 1
        yield (totals[-1] - totals[steps // 2])[:SPIN_COUNT, :SPIN_COUNT] / (steps // 2)


def time_until_error(target_error, learner, timeout_seconds=60):
    start = time.perf_counter()
    for couplings in learner:
        if compute_error(couplings) <= target_error or time.perf_counter() - start > timeout_seconds:
            return time.perf_counter() - start


def compute_error(couplings):
    return float(np.sqrt(np.mean((np.asarray(couplings) - true_couplings)[UPPER] ** 2)))


start_report(__doc__)
family = ef.named.Ising(SPIN_COUNT)
rng = np.random.default_rng(0)
distribution = family(
    np.append(rng.normal(0, 0.2, SPIN_COUNT), rng.normal(0, 0.7 / SPIN_COUNT**0.5, len(UPPER[0])))
)
true_couplings, x = (
    np.array(distribution.params["couplings"]),
    np.array(ef.sample_mcmc(distribution, jax.random.key(0), SAMPLE_COUNT).x),
)

compare_with_peers(
    "pseudolikelihood, 100 spins",
    lambda: ef.fit(family, x, method="pseudolikelihood").params["couplings"],
    Peer(
        "scikit-learn for each spin", lambda: fit_logistic_regressions(x), 3, "sklearn", try_one_thread=True
    ),
    compare=lambda actual, peer_result: (
        f"coupling error {compute_error(actual):.5f}; peer {compute_error(peer_result):.5f}"
    ),
)

fit_by_mcmc = lambda: ef.fit(family, x, method="mcmc", key=jax.random.key(1)).params["couplings"]
couplings, first_seconds, peak_bytes = measure_first_call(fit_by_mcmc)
target_error, (seconds,) = compute_error(couplings), time_interleaved(fit_by_mcmc)
peer_seconds = min(
    time_until_error(target_error, run_boltzmann_learner(x, step_size), 20)
    for step_size in (0.02, 0.04, 0.08)
)
report_row(
    "MCMC, 100 spins",
    seconds,
    "a NumPy Gibbs learner",
    peer_seconds,
    None,
    f"coupling error {target_error:.5f}",
    first_seconds,
    peak_bytes,
)
if len(sys.argv) > 1:
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/x.npy", x)
        script = pathlib.Path(__file__).with_name("coniii_learner.py")
        subprocess.run(
            [sys.argv[1], script, f"{directory}/x.npy", f"{directory}/records.npy", "90"], check=True
        )
        records = np.load(f"{directory}/records.npy")
    errors = np.array([compute_error(family(eta).params["couplings"]) for eta in records[:, 1:]])
    coniii_seconds = records[np.argmax(errors <= target_error) if errors.min() <= target_error else -1, 0]
    report_row(
        "MCMC, 100 spins",
        seconds,
        "ConIII",
        coniii_seconds,
        5,
        f"peer coupling error {max(errors.min(), target_error):.5f}",
    )
