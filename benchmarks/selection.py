"""How fast are pursuit and the bootstrap, against refitting one candidate or one replicate at a time?"""

import jax
import numpy as np
from scipy import stats
from scipy.special import softmax

import expfam_jax as ef

from harness import Peer, cast_to_precision, compare_with_peers, start_report
from peers import fit_finite_with_lbfgs


def select_greedily(step_count):
    """Refit every candidate at each step. One extra step stands for the test of the stopping criterion."""
    selected, moments = [], counts @ features / counts.sum()

    def compute_loss(subset):
        columns = features[:, subset]
        eta = fit_finite_with_lbfgs(columns, moments[subset], tolerance=1e-5)
        return np.log(np.exp(columns @ eta).sum()) - eta @ moments[subset]

    for _ in range(step_count + 1):
        selected.append(
            min(set(range(features.shape[1])) - set(selected), key=lambda j: compute_loss([*selected, j]))
        )
    return tuple(selected[:-1])


start_report(__doc__)
rng = np.random.default_rng(0)
features = cast_to_precision(rng.normal(size=(2000, 500)))
counts = rng.multinomial(10_000, softmax(features[:, ::60] @ np.linspace(0.1, 0.3, 9)))
family = ef.Family(lambda row: row, ef.Finite(features))
compare_with_peers(
    "pursuit of 9 among 500",
    lambda: set(ef.pursue(family, features, weights=cast_to_precision(counts)).selected),
    Peer("refitting each by SciPy", lambda: set(select_greedily(9)), 20),
    compare=lambda actual, expected: f"{'same' if actual == expected else 'different'} selection",
)


def compare_bootstraps(size, min_ratio):
    x, fit_shape = cast_to_precision(rng.gamma(2, 3, size)), lambda x: stats.gamma.fit(x, floc=0)[0]
    run_library = lambda: ef.bootstrap(ef.named.Gamma(), x, jax.random.key(0)).params_confint()["shape"]
    run_peer = lambda: stats.bootstrap((x,), fit_shape, n_resamples=1000, rng=0).confidence_interval
    compare_with_peers(
        f"1,000 gamma replicates of {size:,}", run_library, Peer("scipy.stats.bootstrap", run_peer, min_ratio)
    )


compare_bootstraps(200, 10)
compare_bootstraps(10_000, 1)
