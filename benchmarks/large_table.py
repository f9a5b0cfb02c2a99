"""How fast is maximum entropy on a large feature matrix, against SciPy's L-BFGS?

The columns resemble survey data: correlated, some skewed and some indicators. SciPy gets them standardized,
which is not timed.
"""

import numpy as np

import expfam_jax as ef

from harness import QUICK, Peer, cast_to_precision, compare_with_peers, start_report
from peers import fit_finite_with_lbfgs


def simulate_survey(row_count, column_count):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(row_count, 5)) @ rng.normal(size=(5, column_count)) / 2 + rng.normal(
        size=(row_count, column_count)
    )
    features[:, ::3], features[:, 1::3] = features[:, ::3] > 1, np.logaddexp(0, features[:, 1::3])
    features = (features - features.mean(axis=0)) / features.std(axis=0)
    base_weights, eta = rng.lognormal(0, 0.5, row_count), rng.normal(0, 0.7 / column_count**0.5, column_count)
    return features, base_weights, np.average(features, axis=0, weights=base_weights * np.exp(features @ eta))


def run_case(row_count, column_count, min_ratio=None):
    features, base_weights, targets = map(cast_to_precision, simulate_survey(row_count, column_count))
    family, log_base = ef.Family(lambda row: row, ef.Finite(features, base_weights)), np.log(base_weights)
    peer = Peer(
        "SciPy's L-BFGS",
        lambda: fit_finite_with_lbfgs(features, targets, log_base),
        min_ratio,
        try_one_thread=True,
    )
    compare_with_peers(
        f"maxent, {row_count:,} x {column_count}", lambda: ef.maxent(family, targets).eta, peer
    )
    get_outputs = lambda result: (result.fit.eta, None, result.weights)
    compare_with_peers(
        f"reweight, {row_count:,} x {column_count}",
        lambda: get_outputs(ef.reweight(features, targets, base_weights)),
        peer,
    )


start_report(__doc__)
run_case(300_000, 50, 5)
if not QUICK:
    run_case(5_000, 12)
    run_case(1_000_000, 20)
