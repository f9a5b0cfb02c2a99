"""How fast are 10,000 quartic fits of 200 points, against hand-written baselines?"""

import jax

import expfam_jax as ef

import peers
from harness import (
    QUARTIC,
    QUARTIC_GRID,
    QUICK,
    Peer,
    compare_with_peers,
    draw_bimodal,
    get_estimates,
    start_report,
)

start_report(__doc__)
x = draw_bimodal(10_000)
newton, lbfgs = peers.create_grid_newton(*QUARTIC_GRID), peers.create_grid_lbfgs(*QUARTIC_GRID)
fit_with_scipy = lambda count: [peers.fit_quartic_with_scipy(row.astype(float)) for row in x[:count]]
compare_with_peers(
    "10,000 quartic fits",
    lambda: get_estimates(ef.fit(QUARTIC, x)),
    Peer("Newton by hand", lambda: newton(x), 4),
    Peer("L-BFGS by hand", lambda: lbfgs(x), 20),
    Peer("SciPy quadrature", lambda: fit_with_scipy(15), 3000, task_fraction=15 / len(x)),
)
compare_with_peers(
    "one quartic fit",
    lambda: get_estimates(ef.fit(QUARTIC, x[0])),
    Peer("SciPy quadrature", lambda: fit_with_scipy(1)[0], 50),
)
if not QUICK:
    vmapped_fit = jax.vmap(lambda x: get_estimates(ef.fit(QUARTIC, x)))
    compare_with_peers(
        "10,000 quartic fits under vmap", lambda: vmapped_fit(x), Peer("Newton by hand", lambda: newton(x), 1)
    )
