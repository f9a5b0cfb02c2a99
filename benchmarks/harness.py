"""Timing, data and reporting for the benchmarks. Each one can be run alone, or by `run.py`."""

import atexit
import contextlib
import importlib.util
import json
import os
import pathlib
import re
import resource
import sys
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import expfam_jax as ef

from run import format_table, run_benchmark

PRECISION = os.environ.get("BENCHMARK_PRECISION", "float64")
QUICK = bool(os.environ.get("BENCHMARK_QUICK"))
if PRECISION == "float64":
    ef.enable_x64()
warnings.simplefilter("ignore", ef.FitWarning)  # the table reports flagged results
warnings.simplefilter("ignore", FutureWarning)  # a peer emits one at every call
ROWS = []


def compute_quartic_statistics(x):
    return jnp.array([x, x**2, x**3, x**4])


QUARTIC = ef.Family(compute_quartic_statistics, ef.Real())
QUARTIC_GRID = compute_quartic_statistics, np.linspace(-6, 6, 256), 0.0, np.array([0, 0, 0, -0.02])
"""The arguments of a hand-written fit for `draw_bimodal` data."""


def cast_to_precision(array):
    return np.asarray(array, PRECISION)


def draw_bimodal(count, length=200):
    rng, x = np.random.default_rng(0), np.empty((count, length), PRECISION)
    for rows in np.array_split(x, count // 10_000 + 1):
        rows[:] = rng.normal(0, 0.7, rows.shape) + rng.choice([-2.0, 2.0], rows.shape)
    return x


def is_installed(module):
    return importlib.util.find_spec(module) is not None


class Peer(NamedTuple):
    name: str
    call: Callable | None
    min_ratio: float | None = None
    """The target for the peer's time divided by ours."""
    required_module: str = "jax"
    task_fraction: float = 1
    """The fraction of the task that `call` performs: a slow peer gets only the first few batch elements."""
    try_one_thread: bool = False
    """True if the peer uses two BLAS libraries. It is then also timed on one thread, which may be faster."""


def time_call(function):
    """Return the result of `function()` and its wall time in seconds."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start


def time_interleaved(*calls, budget_seconds=1.0):
    """Return the minimum warm time of each call. The calls alternate, so that load changes affect all."""
    times = [[] for _ in calls]
    needs_more_samples = lambda samples: (
        len(samples) < 200 and sum(samples) < budget_seconds * (3 if len(samples) < 4 else 1)
    )
    while any(map(needs_more_samples, times)):
        for call, samples in zip(calls, times, strict=True):
            samples += [time_call(call)[1] for _ in range(2) if needs_more_samples(samples)]
    return list(map(min, times))


def limit_to_one_thread(function):
    import threadpoolctl

    controller = threadpoolctl.ThreadpoolController()

    def call_on_one_thread():
        with controller.limit(limits=1):
            return function()

    return call_on_one_thread


def get_memory_bytes(field="VmHWM"):
    """Return the peak bytes in use, on the accelerator if there is one. "VmRSS" gives the current bytes."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use" if field == "VmHWM" else "bytes_in_use"]
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])


def measure_first_call(function):
    """Return the result of `function()`, its wall time in seconds, and the peak bytes during the call."""
    with contextlib.suppress(OSError):
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    return *time_call(function), get_memory_bytes()


def format_difference(actual, expected, stderr=None):
    """Format the maximum difference, in units of `stderr` if given, and the NaN fraction of `actual`."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    rows = slice(len(expected)) if expected.ndim else ()
    scale = np.nanmax(np.abs(expected)) if stderr is None else np.asarray(stderr)[rows]
    differences, nan_fraction = np.abs(actual[rows] - expected) / scale, np.mean(np.isnan(actual))
    text = f"{np.fmax.reduce(differences, axis=None):.0e} {'relative' if stderr is None else 'SE'}"
    return text + f", {nan_fraction:.1%} flagged" * bool(nan_fraction)


def report_row(
    task,
    seconds=None,
    peer="",
    peer_seconds=None,
    min_ratio=None,
    accuracy="",
    first_seconds=None,
    peak_bytes=None,
):
    ROWS.append(locals() | {"precision": PRECISION})


def format_bound(value, max_value):
    return f"{value:.3g}, at most {max_value:.3g}: {'met' if value <= max_value else 'MISSED'}"


def compare_with_peers(task, function, *peers, compare=format_difference, budget_seconds=1.0):
    """Time `function` and each peer, and compare the results. `function` may return (estimate, stderr)."""
    try:
        result, first_seconds, peak_bytes = measure_first_call(function)
    except ef.FitError as error:
        return report_row(task, accuracy=f"flagged {str(error).partition(':')[0]}")
    estimate, *stderrs = result if isinstance(result, tuple) else [result]
    installed_peers = [peer for peer in peers if is_installed(peer.required_module)]
    peer_results = [peer.call() for peer in installed_peers]
    variants = [
        [peer.call, limit_to_one_thread(peer.call)] if peer.try_one_thread else [peer.call]
        for peer in installed_peers
    ]
    seconds, *times = time_interleaved(
        function, *(call for calls in variants for call in calls), budget_seconds=budget_seconds
    )
    for peer, calls, peer_result in zip(installed_peers, variants, peer_results, strict=True):
        peer_seconds = min(times.pop(0) for _ in calls) / peer.task_fraction
        accuracy = compare(estimate, peer_result, *stderrs[:1]) if compare else ""
        report_row(
            task, seconds, peer.name, peer_seconds, peer.min_ratio, accuracy, first_seconds, peak_bytes
        )
    missing_labels = [f"{peer.name}: not installed" for peer in peers if peer not in installed_peers]
    for name in missing_labels if peers else [""]:
        report_row(task, seconds, name, first_seconds=first_seconds, peak_bytes=peak_bytes)
    return seconds


def run_in_subprocesses(names):
    """Run this script again for each name, so that no case inherits the memory of another."""
    if len(sys.argv) > 1:
        yield sys.argv[1]
        return
    for name in names:
        rows, succeeded = run_benchmark(pathlib.Path(sys.argv[0]).stem, PRECISION, QUICK, name)
        ROWS.extend(rows)
        if not succeeded:
            sys.exit(1)


def get_estimates(result):
    return result.eta, result.stderr


def start_report(question):
    print(
        f"{question.splitlines()[0]}  [JAX {jax.__version__}, {jax.devices()[0].device_kind}, {PRECISION}]",
        flush=True,
    )
    path = os.environ.get("BENCHMARK_ROWS")
    atexit.register(
        lambda: pathlib.Path(path).write_text(json.dumps(ROWS)) if path else print(format_table(ROWS))
    )
