"""What do invalid, degenerate and heavy-tailed data sets cost in a batch of 10,000 quartic fits?"""

import functools

import numpy as np

import expfam_jax as ef

from harness import QUARTIC, Peer, compare_with_peers, draw_bimodal, start_report


def fit_quartic(x):
    return ef.fit(QUARTIC, x).eta


def compare_other_fits(actual, expected):
    is_equal = np.array_equal(
        *(np.delete(eta, replaced_indices, axis=0) for eta in (actual, expected)), equal_nan=True
    )
    return f"the other fits are {'un' * is_equal}changed"


start_report(__doc__)
rng, x = np.random.default_rng(1), draw_bimodal(10_000)
replaced_indices = rng.choice(len(x), 100, replace=False)
replacements = {
    "missing": np.where(np.arange(200) == 17, np.nan, x[replaced_indices]),
    "constant": x[replaced_indices, :1],
    "two values": np.sign(x[replaced_indices]),
    "Student t(4)": rng.standard_t(4, (100, 200)),
}
for name, rows in replacements.items():
    corrupted = x.copy()
    corrupted[replaced_indices] = rows
    clean = Peer("the clean batch", functools.partial(fit_quartic, x), None if "Student" in name else 1 / 1.5)
    compare_with_peers(
        f"1% of the batch {name}",
        functools.partial(fit_quartic, corrupted),
        clean,
        compare=compare_other_fits,
    )
