"""How fast are a million quartic fits of 50 points, and how much memory do they take?

The hand-written fit runs in blocks of 100,000, because the full batch would not fit in memory.
"""

import jax
import numpy as np

import expfam_jax as ef

import peers
from harness import (
    QUARTIC,
    QUARTIC_GRID,
    ROWS,
    Peer,
    compare_with_peers,
    draw_bimodal,
    format_bound,
    get_estimates,
    report_row,
    start_report,
)

start_report(__doc__)
x, newton = draw_bimodal(1_000_000, 50), peers.create_grid_newton(*QUARTIC_GRID)
block_count = 1 if jax.default_backend() == "cpu" else 10
x = x if block_count == 1 else jax.device_put(x)
blocks = [x[start : start + 100_000] for start in range(0, 100_000 * block_count, 100_000)]
baseline = Peer(
    "Newton by hand", lambda: np.concatenate(list(map(newton, blocks))), 2, task_fraction=block_count / 10
)
compare_with_peers("a million quartic fits", lambda: get_estimates(ef.fit(QUARTIC, x)), baseline)
report_row("peak memory in GB", accuracy=format_bound(ROWS[0]["peak_bytes"] / 1e9, 2 * x.nbytes / 1e9 + 1))
