"""What do ten times the data sets, observations, groups or rows cost? Do repeated fits leak memory?

Memory is the peak of the process, minus its resident memory before any data were created.
"""

import functools

import jax
import numpy as np

import expfam_jax as ef

from harness import (
    QUARTIC,
    cast_to_precision,
    draw_bimodal,
    format_bound,
    get_memory_bytes,
    measure_first_call,
    report_row,
    run_in_subprocesses,
    start_report,
    time_interleaved,
)

rng = np.random.default_rng(0)


def create_fit(family, x, **options):
    return lambda: ef.fit(family, x, **options).stderr


def create_regression(n, is_streamed=False):
    X = cast_to_precision(rng.normal(size=(n, 20)))
    y = cast_to_precision(rng.poisson(np.exp(X[:, 0] / 2)))
    chunks = lambda: zip(np.array_split(X, 10), np.array_split(y, 10), strict=True)
    return lambda: ef.glm(ef.named.Poisson(), *([chunks] if is_streamed else [X, y])).stderr


def create_grouped_fit(count):
    labels = rng.permutation(np.repeat(np.arange(count), 30 + (30 * rng.pareto(1.5, count)).astype(int)))
    return create_fit(QUARTIC, draw_bimodal(1, len(labels))[0], groups=labels)


CASES = {
    "data sets, quartic": (lambda count: create_fit(QUARTIC, draw_bimodal(count)), 15_000),
    "data sets, named": (lambda count: create_fit(ef.named.Gamma(), abs(draw_bimodal(count))), 15_000),
    "observations": (lambda n: create_fit(QUARTIC, draw_bimodal(1, n)[0]), 70_000),
    "observations in blocks": (lambda n: create_fit(QUARTIC, draw_bimodal(1, n)[0]), 3_000_000),
    "uneven groups": (create_grouped_fit, 3000),
    "rows of a regression": (create_regression, 200_000),
    "streamed rows of a regression": (functools.partial(create_regression, is_streamed=True), 300_000),
}


def measure_scaling(name, create_call, size):
    initial_bytes, calls, memory_increases = get_memory_bytes("VmRSS"), [], []
    for count in size, 10 * size:
        calls.append(create_call(count))
        _, first_seconds, peak_bytes = measure_first_call(calls[-1])
        memory_increases.append(peak_bytes - initial_bytes)
    small_seconds, large_seconds = time_interleaved(*calls)
    note = f"memory {format_bound(memory_increases[1] / memory_increases[0], 10)}"
    report_row(
        f"{10 * size:,} {name}",
        large_seconds,
        "10 x the time at size / 10",
        10 * small_seconds,
        10 / 12,
        note,
        first_seconds,
        peak_bytes,
    )


def measure_memory_growth():
    x, X = draw_bimodal(1000), cast_to_precision(rng.normal(size=(200, 3)))
    fit_once = lambda row: (ef.fit(QUARTIC, row).stderr, ef.glm(ef.named.Normal(), X, row).stderr)
    jax.block_until_ready([fit_once(row) for row in x[:50]])
    initial_bytes = get_memory_bytes("VmRSS")
    for row in x:
        jax.block_until_ready(fit_once(row))
    report_row(
        "MB gained by 1,000 fits and regressions",
        accuracy=format_bound((get_memory_bytes("VmRSS") - initial_bytes) / 1e6, 5),
    )


start_report(__doc__)
jax.devices()
for name in run_in_subprocesses([*CASES, "repeated"]):
    measure_scaling(name, *CASES[name]) if name in CASES else measure_memory_growth()
