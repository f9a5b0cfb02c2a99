"""Are log Z and the mean of phi right when phi or h has a narrow feature, and no breakpoint is given?

Every case is run with its family built eagerly. The first quarter of each kind in TRACED_KINDS is run again
with its family built inside `jax.jit`. The exit status is 1 if a case is silently wrong, or if fewer than 98%
are right. The tolerances are for float64, so nothing is run in float32.
"""

import argparse
import collections
import sys

import jax
from narrow_cases import KINDS, compute_error_ratios, draw_case, evaluate_case, grade_result

from harness import PRECISION, QUICK, report_row, start_report

MIN_RIGHT_FRACTION = 0.98
TRACED_KINDS = (
    "bin, normal",
    "bump, exponential",
    "Lorentzian, flat",
    "bump, trend",
    "bin, log_base",
    "spike, geometric",
    "periodic, geometric",
    "2-D, 2 isotropic, logaddexp",
)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"run the kinds that contain any: {'; '.join(KINDS)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--index", type=int, help="run only this case of each kind")
    parser.add_argument("--mode", choices=["eager", "traced"], help="run every selected case in this mode")
    parser.add_argument("--optimize", action="store_true", help="compile every kind with XLA's full effort")
    options = parser.parse_args()
    options.names = [name for name in KINDS if any(word in name for word in options.words or [""])]
    if not options.names:
        parser.error(f"no kind contains any of {options.words}")
    return options


def select_indices(name, mode, options):
    case_count = KINDS[name].case_count // (5 if QUICK else 1)
    if mode != options.mode and (options.mode or (mode == "traced" and name not in TRACED_KINDS)):
        return []
    if options.index is not None:
        return [options.index]
    return range(case_count // 4 if mode == "traced" and not options.mode else case_count)


def run_case(name, index, mode, seed):
    """Return the grade. Unless it is "right", print the arguments that run this case alone."""
    case = draw_case(name, index, seed)
    result = evaluate_case(name, case, is_traced=mode == "traced")
    grade = grade_result(case.expected, *result)
    if grade != "right":
        ratios = ", ".join(f"{ratio:.2g}" for ratio in compute_error_ratios(case.expected, *result[:2]))
        print(
            f'{grade}: "{name}" --seed {seed} --index {index} --mode {mode}  # {case.description}; log Z '
            f"{result[0]:.10g}, expected {case.expected.log_z:.10g}; errors over tolerances {ratios}",
            flush=True,
        )
    return grade


def format_counts(counts):
    return f"{counts['right']} right, {counts['flagged']} flagged, {counts['wrong']} silently wrong"


def main():
    options, totals = parse_options(), collections.Counter()
    start_report(__doc__)
    if PRECISION != "float64":
        return
    for name in options.names:
        # For any other kind, compiling with full effort takes longer than all its integrals.
        is_slow = "3-D" in name or "polynomial" in name
        jax.config.update("jax_disable_most_optimizations", not (options.optimize or is_slow))
        for mode in ("eager", "traced"):
            indices = select_indices(name, mode, options)
            if counts := collections.Counter(run_case(name, index, mode, options.seed) for index in indices):
                report_row(f"{name}: {mode}", accuracy=format_counts(counts))
                totals += counts
        jax.clear_caches()
    right_fraction = totals["right"] / totals.total()
    report_row(f"all {totals.total():,} integrals", accuracy=f"{format_counts(totals)}: {right_fraction:.1%}")
    if totals["wrong"] or right_fraction < MIN_RIGHT_FRACTION:
        sys.exit(f"Expected none wrong and {MIN_RIGHT_FRACTION:.0%} right, but got {format_counts(totals)}.")


if __name__ == "__main__":
    main()
