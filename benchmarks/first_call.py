"""How long is the first call, compilation and printing included, in a new process with no disk cache?

Each group of rows runs in its own process. A time is given as a multiple of the first call of a hand-written
batched Newton fit in the same run. Arguments are filter words: `python benchmarks/first_call.py GLM mixture`
runs the groups that have a row whose label contains one of them.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special, stats

import expfam_jax as ef

import peers
from harness import (
    QUARTIC,
    QUARTIC_GRID,
    cast_to_precision,
    draw_bimodal,
    format_bound,
    format_difference,
    report_row,
    start_report,
    time_call,
)

MIN_BASELINE_RUN_COUNT = 3
MIN_DISK_CACHE_SPEEDUP = 2
DISK_CACHE_LABEL = "second process with the disk cache on"
COMPILATION_COUNT_LABEL = "200 data sets of lengths 50 to 5,025"
WORKER_FLAG = "--worker"

rng = np.random.default_rng(1)
BATCH = draw_bimodal(10_000)
LINE_DATA = BATCH[0]
PLANE_DATA = BATCH[:2].T.copy()
HEAVY_TAILED_DATA = cast_to_precision(rng.standard_t(4, 200))
DESIGN = cast_to_precision(rng.normal(size=(200, 4)))
COUNTS = cast_to_precision(rng.poisson(np.exp(1 + DESIGN @ [0.3, -0.2, 0.1, 0.1])))
IS_POSITIVE = COUNTS > 0
GRID = np.linspace(-8, 8, 321)
PLANE_POWERS = [(i, j) for i in range(5) for j in range(5 - i) if i + j]


class Case(NamedTuple):
    label: str
    max_multiple: float | None
    """The target, as a multiple of the baseline's time."""
    call: Callable
    compare: Callable | None = None
    """Maps the result of `call` to its difference from a NumPy or SciPy solution. It is not timed."""


def format_result(result):
    """Format `result` as `print` does, and return it."""
    str(result)
    return result


def solve_by_newton(tables, observed_sum, log_base=0.0, count=1):
    """Maximise eta . observed_sum - count * sum_i logsumexp(tables[i] @ eta + log_base), in NumPy."""

    def compute_cumulants(eta):
        logits = tables @ eta + log_base
        probabilities = special.softmax(logits, axis=1)
        means = np.einsum("in,ink->ik", probabilities, tables)
        fisher = np.tensordot(probabilities[..., None] * tables, tables, ([0, 1], [0, 1])) - means.T @ means
        return special.logsumexp(logits, axis=1).sum(), means.sum(axis=0), fisher

    return optimize.minimize(
        lambda eta: count * compute_cumulants(eta)[0] - eta @ observed_sum,
        np.zeros(tables.shape[-1]),
        method="trust-exact",
        jac=lambda eta: count * compute_cumulants(eta)[1] - observed_sum,
        hess=lambda eta: count * compute_cumulants(eta)[2],
        options={"gtol": 1e-9},
    ).x


def compare_on_line(result, statistics=lambda x: [x, x**2, x**3, x**4]):
    observed_sum = np.sum(statistics(LINE_DATA.astype(float)), axis=1)
    expected = solve_by_newton(np.transpose(statistics(GRID))[None], observed_sum, count=len(LINE_DATA))
    return format_difference(result.eta, expected, result.stderr)


def compute_plane_statistics(x):
    return [x[0] ** i * x[1] ** j for i, j in PLANE_POWERS]


def compare_in_plane(result):
    table = np.transpose(compute_plane_statistics(np.reshape(np.meshgrid(GRID, GRID), (2, -1))))
    observed_sum = np.sum(compute_plane_statistics(PLANE_DATA.T.astype(float)), axis=1)
    expected = solve_by_newton(table[None], observed_sum, count=len(PLANE_DATA))
    return format_difference(result.eta, expected, result.stderr)


def compare_poisson_glm(result, X, y, min_count=0):
    X, counts = np.column_stack([np.ones(len(X)), X]), np.arange(min_count, 100)
    expected = solve_by_newton(X[:, None] * counts[:, None], y @ X, -special.gammaln(counts + 1))
    return format_difference(np.ravel(result.coef), expected, np.ravel(result.stderr))


def compare_mixture(result):
    def compute_loss(params):
        log_densities = stats.norm.logpdf(LINE_DATA[:, None], params[:2], np.exp(params[2:4]))
        return -special.logsumexp(log_densities + special.log_softmax([0, params[4]]), axis=1).sum()

    return format_difference(result.loglik, -optimize.minimize(compute_loss, [-2, 2, 0, 0, 0]).fun)


def fit_on_line(statistics):
    return format_result(ef.fit(ef.Family(statistics, ef.Real()), LINE_DATA))


def fit_in_plane():
    family = ef.Family(lambda x: jnp.array(compute_plane_statistics(x)), ef.Real(2))
    return format_result(ef.fit(family, PLANE_DATA))


def fit_truncated_glm():
    family = ef.truncate(ef.named.Poisson(), ef.Integers(1))
    return format_result(ef.glm(family, DESIGN[IS_POSITIVE], COUNTS[IS_POSITIVE]))


def fit_quartic(x):
    return ef.fit(QUARTIC, x, throw=False)


GROUPS = {
    "baseline": [Case("Newton by hand", None, lambda: peers.create_grid_newton(*QUARTIC_GRID)(BATCH))],
    "line": [
        Case(
            "a fit on a line",
            2,
            lambda: fit_on_line(lambda x: jnp.array([x, x**2, x**3, x**4])),
            compare_on_line,
        ),
        Case(
            "then an edited phi",
            0.25,
            lambda: fit_on_line(lambda x: jnp.array([x, x**2, jnp.sin(x), x**4])),
            lambda result: compare_on_line(result, lambda x: [x, x**2, np.sin(x), x**4]),
        ),
        Case(
            "then an equal lambda",
            0.05,
            lambda: fit_on_line(lambda x: jnp.array([x, x**2, x**3, x**4])),
            compare_on_line,
        ),
    ],
    "glm": [
        Case(
            "a Poisson GLM",
            1.25,
            lambda: format_result(ef.glm(ef.named.Poisson(), DESIGN[:, :3], COUNTS)),
            lambda result: compare_poisson_glm(result, DESIGN[:, :3], COUNTS),
        ),
        Case(
            "then one more column",
            0.1,
            lambda: format_result(ef.glm(ef.named.Poisson(), DESIGN, COUNTS)),
            lambda result: compare_poisson_glm(result, DESIGN, COUNTS),
        ),
    ],
    "mixture": [
        Case(
            "a normal mixture",
            2.5,
            lambda: format_result(ef.fit_mixture(ef.named.Normal(), LINE_DATA, 2, key=jax.random.key(0))),
            compare_mixture,
        )
    ],
    "plane": [Case("a fit in 2-D", 5, fit_in_plane, compare_in_plane)],
    "jit": [Case("jit(fit)", 5, lambda: format_result(jax.jit(fit_quartic)(LINE_DATA)), compare_on_line)],
    "truncated": [
        Case(
            "a GLM on a truncated Poisson",
            5,
            fit_truncated_glm,
            lambda result: compare_poisson_glm(result, DESIGN[IS_POSITIVE], COUNTS[IS_POSITIVE], min_count=1),
        )
    ],
    "batch": [Case("10,000 fits", 3, lambda: fit_quartic(BATCH))],
    "heavy_tails": [Case("one heavy-tailed data set", None, lambda: fit_quartic(HEAVY_TAILED_DATA))],
    "vmap": [Case("vmap(fit)", None, lambda: jax.vmap(fit_quartic)(BATCH))],
    "log_partition": [Case("log_partition", None, lambda: QUARTIC.log_partition(np.array([0, 1, 0, -1.0])))],
}


def run_worker(group, cache_directory=None):
    """Time the cases of `group` in this process, and print [seconds, difference] for each as JSON."""
    if cache_directory:
        ef.enable_compilation_cache(cache_directory)
    jax.devices()
    timings = [time_call(case.call) for case in GROUPS[group]]
    measurements = [
        (seconds, case.compare(result) if case.compare else "")
        for case, (result, seconds) in zip(GROUPS[group], timings, strict=True)
    ]
    print(json.dumps(measurements))


def measure_group(*worker_arguments):
    """Call `run_worker` in a new process that inherits no disk cache, and return its measurements."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, __file__, WORKER_FLAG, *worker_arguments]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def report_groups(groups):
    """Baseline runs alternate with `groups`, so that a change in the machine's load affects both."""
    baseline_runs, measurements = [], []
    for group in groups:
        baseline_runs += measure_group("baseline")
        measurements += zip(GROUPS[group], measure_group(group), strict=True)
    while len(baseline_runs) < MIN_BASELINE_RUN_COUNT:
        baseline_runs += measure_group("baseline")
    baseline_seconds = np.median([seconds for seconds, _ in baseline_runs])
    for case, (seconds, error) in measurements:
        multiple = seconds / baseline_seconds
        text = format_bound(multiple, case.max_multiple) if case.max_multiple else f"{multiple:.3g}"
        accuracy = "; ".join(filter(None, [f"multiple {text}", error]))
        report_row(case.label, seconds, "Newton by hand", baseline_seconds, accuracy=accuracy)


def report_disk_cache():
    uncached_seconds, _ = measure_group("line")[0]
    with tempfile.TemporaryDirectory() as cache_directory:
        measure_group("line", cache_directory)
        seconds, error = measure_group("line", cache_directory)[0]
    report_row(DISK_CACHE_LABEL, seconds, "no disk cache", uncached_seconds, MIN_DISK_CACHE_SPEEDUP, error)


def report_compilation_count():
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, _, **details: events.append(event))
    for length in range(50, 5050, 25):
        fit_quartic(draw_bimodal(1, length)[0])
    compilation_count = sum(event.endswith("backend_compile_duration") for event in events)
    report_row(COMPILATION_COUNT_LABEL, accuracy=f"{compilation_count} compilations")


def main(filter_words):
    def is_selected(label):
        return not filter_words or any(word.lower() in label.lower() for word in filter_words)

    groups = [
        group
        for group, cases in GROUPS.items()
        if group != "baseline" and any(is_selected(case.label) for case in cases)
    ]
    if not (groups or is_selected(DISK_CACHE_LABEL) or is_selected(COMPILATION_COUNT_LABEL)):
        sys.exit(f"No row's label contains any of filter_words={filter_words}.")
    start_report(__doc__)
    if groups:
        report_groups(groups)
    if is_selected(DISK_CACHE_LABEL):
        report_disk_cache()
    if is_selected(COMPILATION_COUNT_LABEL):
        report_compilation_count()


if __name__ == "__main__":
    if sys.argv[1:2] == [WORKER_FLAG]:
        run_worker(*sys.argv[2:])
    else:
        main(sys.argv[1:])
