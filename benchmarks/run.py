"""Run the benchmarks on the current backend, in float64 and float32, and print one table.

Each runs in a separate process. A peer that is not installed is skipped.
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time

BENCHMARK_DIRECTORY = pathlib.Path(__file__).parent
HELPER_MODULES = {"run", "harness", "peers", "coniii_learner", "narrow_cases", "random_mixtures"}
ALL_NAMES = sorted({path.stem for path in BENCHMARK_DIRECTORY.glob("*.py")} - HELPER_MODULES)
QUICK_NAMES = [
    "quartic_batch",
    "named_fits",
    "glm_tall",
    "glm_many",
    "spins_exact",
    "large_table",
    "mixtures",
    "streaming",
]


def format_duration(seconds):
    if seconds is None:
        return ""
    seconds = float(f"{seconds:.3g}")
    unit, size = next(pair for pair in [("s", 1), ("ms", 1e-3), ("us", 0)] if seconds >= pair[1])
    return f"{seconds / (size or 1e-6):,.3g} {unit}" if seconds < 999 else f"{seconds:,.0f} s"


def format_cells(row):
    ratio = row["peer_seconds"] / row["seconds"] if row["peer_seconds"] and row["seconds"] else None
    has_target = ratio and row["min_ratio"] and row["precision"] == "float64"
    return [
        row["task"],
        row["precision"],
        format_duration(row["seconds"]),
        row["peer"],
        format_duration(row["peer_seconds"]),
        "" if ratio is None else f"{ratio:,.{2 if ratio < 10 else 0}f}",
        f"{round(row['min_ratio'], 2):,g} {'met' if ratio >= row['min_ratio'] else 'MISSED'}"
        if has_target
        else "",
        row["accuracy"],
        format_duration(row["first_seconds"]),
        "" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e9:.2f}",
    ]


def format_table(rows):
    """Format `rows` as Markdown. The ratio is the peer's time over ours, and the targets are for float64."""
    headers = [
        "task",
        "type",
        "ours",
        "peer",
        "peer time",
        "ratio",
        "target",
        "accuracy",
        "first call",
        "peak GB",
    ]
    lines = [headers, ["---"] * len(headers), *map(format_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def run_benchmark(name, precision, is_quick, *arguments):
    """Run one benchmark in a subprocess. Return its rows, and True if it exited with code 0."""
    with tempfile.TemporaryDirectory() as directory:
        path = pathlib.Path(directory, "rows.json")
        environment = {
            "BENCHMARK_ROWS": str(path),
            "BENCHMARK_PRECISION": precision,
            "BENCHMARK_QUICK": "1" * is_quick,
        }
        exit_code = subprocess.call(
            [sys.executable, BENCHMARK_DIRECTORY / f"{name}.py", *arguments], env=os.environ | environment
        )
        return json.loads(path.read_text()) if path.exists() else [], exit_code == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(ALL_NAMES)}")
    parser.add_argument("--quick", action="store_true", help="the headline cases only, in a few minutes")
    parser.add_argument("--precision", choices=["float64", "float32"], help="by default both")
    options, rows, failures, start = parser.parse_args(), [], [], time.perf_counter()
    if unknown := set(options.names) - set(ALL_NAMES):
        parser.error(f"there is no benchmark called {unknown.pop()}")
    for name in options.names or (QUICK_NAMES if options.quick else ALL_NAMES):
        for precision in [options.precision] if options.precision else ["float64", "float32"]:
            new_rows, succeeded = run_benchmark(name, precision, options.quick)
            rows, failures = rows + new_rows, failures + [f"{name} in {precision}"] * (not succeeded)
    print(f"{format_table(rows)}\n\nTotal time: {(time.perf_counter() - start) / 60:.1f} minutes.")
    sys.exit(f"These benchmarks failed: {', '.join(failures)}." if failures else 0)


if __name__ == "__main__":
    main()
