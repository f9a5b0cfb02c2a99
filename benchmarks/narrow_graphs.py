"""Is variable elimination linear in the number of sites, and how fast is a Chow-Liu tree?

The peer is pgmpy's `TreeSearch`, which finds only the edges. `fit_tree` also fits the model.
"""

import jax
import numpy as np

import expfam_jax as ef

from harness import (
    QUICK,
    cast_to_precision,
    format_bound,
    format_difference,
    is_installed,
    measure_first_call,
    report_row,
    start_report,
    time_call,
    time_interleaved,
)


def draw_tree(site_count):
    children = np.arange(1, site_count)
    return np.column_stack([np.random.default_rng(0).integers(children), children])


def compute_tree_log_partition(site_count, coupling):
    return np.log(2) + (site_count - 1) * np.log(2 * np.cosh(coupling))


def compute_strip_log_partition(site_count, coupling, width=4):
    """Return log Z by the transfer matrix between rows of `width` spins."""
    rows = 1 - 2 * (np.arange(2**width)[:, None] >> np.arange(width) & 1)
    messages = masses = np.exp(coupling * np.sum(rows[:, 1:] * rows[:, :-1], axis=1))
    transfer, log_scale = np.exp(coupling * rows @ rows.T), 0
    for _ in range(site_count // width - 1):
        messages, log_scale = (
            masses * (transfer @ messages) / messages.sum(),
            log_scale + np.log(messages.sum()),
        )
    return log_scale + np.log(messages.sum())


def run_scaling_case(name, build_edges, compute_expected):
    """Time log Z with its gradient, and compare the time per site with that of the previous size."""
    previous_seconds = None
    for site_count in 100, 1000, 10_000:
        family = ef.named.Ising(site_count, build_edges(site_count))
        eta = family.from_params(fields=0, couplings=0.5).eta
        evaluate = jax.jit(jax.value_and_grad(family.log_partition))
        (value, _), first_seconds, peak_bytes = measure_first_call(call := lambda f=evaluate, e=eta: f(e))
        seconds, note = time_interleaved(call)[0], format_difference(value, compute_expected(site_count, 0.5))
        if previous_seconds:
            note += f"; growth of the time per site {format_bound(seconds / previous_seconds / 10, 1.5)}"
        task = f"log Z and moments, {name} of {site_count:,} spins"
        report_row(task, seconds, accuracy=note, first_seconds=first_seconds, peak_bytes=peak_bytes)
        previous_seconds = seconds


def search_with_pgmpy(x):
    import pandas as pd
    from pgmpy.estimators import TreeSearch

    tree = TreeSearch(pd.DataFrame(x.astype(np.int8)), root_node=0).estimate(show_progress=False)
    return sorted(map(sorted, tree.edges()))


def run_tree_case(row_count, site_count):
    """pgmpy is timed once, since it needs no compilation and is slow."""
    model = ef.named.Ising(site_count, draw_tree(site_count)).from_params(fields=0.1, couplings=0.4)
    x = cast_to_precision(model.sample(jax.random.key(0), row_count))

    def fit_tree():
        result = ef.fit_tree(ef.Spins(site_count), x)
        return result.edges, result.fit.eta

    (edges, _), first_seconds, peak_bytes = measure_first_call(fit_tree)
    task, seconds = f"Chow-Liu tree, {row_count:,} x {site_count}", time_interleaved(fit_tree)[0]
    if not is_installed("pgmpy"):
        return report_row(task, seconds, "pgmpy: not installed", None, None, "", first_seconds, peak_bytes)
    search_with_pgmpy(x[:100, :3])  # excludes the import from the time
    peer_edges, peer_seconds = time_call(lambda: search_with_pgmpy(x))
    note = "the same tree" if edges.tolist() == peer_edges else "a DIFFERENT tree"
    report_row(task, seconds, "pgmpy", peer_seconds, 10, note, first_seconds, peak_bytes)


start_report(__doc__)
run_scaling_case("chain", ef.features.lattice, compute_tree_log_partition)
if not QUICK:
    run_scaling_case("tree", draw_tree, compute_tree_log_partition)
    run_scaling_case("strip", lambda count: ef.features.lattice((count // 4, 4)), compute_strip_log_partition)
run_tree_case(10_000 if QUICK else 100_000, 100)
