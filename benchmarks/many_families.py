"""Do memory maps and resident memory stay bounded when one process uses many families?

Each case runs in a separate process, on Linux.
"""

import csv
import pathlib
import time

import jax.numpy as jnp
import numpy as np
from scipy import integrate

import expfam_jax as ef

from harness import QUICK, cast_to_precision, get_memory_bytes, report_row, run_in_subprocesses, start_report

with (pathlib.Path(__file__).parent.parent / "examples" / "faithful.csv").open() as file:
    WAITING = cast_to_precision([row["waiting"] for row in csv.DictReader(file)])


def fit_equal_lambda(index):
    """Return the error of the fitted mean."""
    family = ef.Family(lambda x: jnp.array([x, x**2, x**3, x**4]), ef.Real())
    return family.moments(ef.fit(family, WAITING).eta)[0] / WAITING.mean() - 1


def integrate_edited_phi(index):
    """Return the error of log Z."""
    weight = index / 100
    value = ef.Family(lambda x: [x**2 + weight * x**4], ef.Real()).log_partition([-1.0])
    return value - np.log(integrate.quad(lambda x: np.exp(-(x**2) - weight * x**4), -np.inf, np.inf)[0])


def fit_edited_phi(index):
    """Return the change of the log likelihood, which does not depend on the center."""
    center = 50 + index / 10
    family = ef.Family(lambda x: jnp.array([(x - center) ** power for power in range(1, 5)]), ef.Real())
    reference = ef.Family(lambda x: jnp.array([x, x**2, x**3, x**4]), ef.Real())
    return ef.fit(family, WAITING).loglik / ef.fit(reference, WAITING).loglik - 1


CASES = {
    "fits from equal lambdas": (fit_equal_lambda, 1000),
    "log Z of different phi": (integrate_edited_phi, 500),
    "fits of different phi": (fit_edited_phi, 200),
}

start_report(__doc__)
for name in run_in_subprocesses(CASES):
    run_case, count = CASES[name]
    count //= 5 if QUICK else 1
    for indices in np.array_split(np.arange(count), 5):
        start = time.perf_counter()
        error = max(abs(run_case(index)) for index in indices.tolist())
        seconds = (time.perf_counter() - start) / len(indices)
        map_count = pathlib.Path("/proc/self/maps").read_bytes().count(b"\n")
        accuracy = f"{map_count:,} maps, error {error:.0e}"
        report_row(
            f"{name}: to {indices[-1] + 1}", seconds, accuracy=accuracy, peak_bytes=get_memory_bytes("VmRSS")
        )
