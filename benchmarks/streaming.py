"""How fast is a fit of 200 million streamed observations against a jitted sum of phi, and in what memory?

The chunks are ten arrays of a million numbers, read cyclically, so that no time includes generating them.
"""

import functools
import itertools
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import expfam_jax as ef

from harness import (
    PRECISION,
    QUARTIC,
    QUICK,
    ROWS,
    Peer,
    cast_to_precision,
    compare_with_peers,
    draw_bimodal,
    format_bound,
    report_row,
    run_in_subprocesses,
    start_report,
)

CHUNK_COUNT = 200
CASES = {
    "quartic": (QUARTIC, draw_bimodal),
    "gamma from phi": (
        ef.Family(lambda x: [jnp.log(x), x], ef.Positive()),
        lambda *shape: cast_to_precision(np.random.default_rng(0).gamma(3, 2, shape)),
    ),
    "named normal": (ef.named.Normal(), draw_bimodal),
    "quartic from a mapped file": (QUARTIC, draw_bimodal),
}


def run_case(task, family, source, chunks):
    sum_statistics = jax.jit(lambda x: jax.vmap(family._integrand.statistics)(x).sum(axis=0))
    baseline = Peer(
        "a jitted sum of phi", lambda: sum(map(sum_statistics, chunks())) / (CHUNK_COUNT * 10**6), 0.5
    )
    compare_with_peers(task, lambda: family.moments(ef.fit(family, source).eta), baseline)
    if peak_bytes := ROWS[-1]["peak_bytes"]:
        report_row("peak memory in GB", accuracy=format_bound(peak_bytes / 1e9, 1))


def cycle_chunks(arrays):
    return itertools.islice(itertools.cycle(arrays), CHUNK_COUNT)


start_report(__doc__)
for name in run_in_subprocesses(list(CASES)[: 1 if QUICK else None]):
    family, draw_data = CASES[name]
    source = chunks = functools.partial(cycle_chunks, list(draw_data(10, 10**6)))
    with tempfile.TemporaryDirectory() as directory:
        if "file" in name:
            with (path := pathlib.Path(directory, "x.bin")).open("wb") as file:
                file.writelines(chunk.data for chunk in chunks())
            source = np.memmap(path, PRECISION, "r")
            chunks = functools.partial(np.split, source, CHUNK_COUNT)
        run_case(f"200 million streamed, {name}", family, source, chunks)
