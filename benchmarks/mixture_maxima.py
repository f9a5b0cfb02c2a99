"""How often does the default mixture fit reach the likelihood of the parameters that generated its data?

The mixtures have rare, overlapping and distant components. The target is 98%.
"""

import jax
import numpy as np
from random_mixtures import CASES, draw_mixture

import expfam_jax as ef

from harness import PRECISION, QUICK, cast_to_precision, report_row, start_report

SEED_COUNT = 5 if QUICK else 25


def count_successes(name, case):
    failed_seeds, max_error = [], 0
    for seed in range(SEED_COUNT):
        x, generating_loglik = draw_mixture(case, seed)
        x = cast_to_precision(x)
        result = ef.fit_mixture(case.family, x, case.components, key=jax.random.key(seed), throw=False)
        if not (result.ok and result.loglik >= generating_loglik):
            failed_seeds.append(seed)
        max_error = np.fmax(max_error, abs(np.sum(result.distribution.log_prob(x)) / result.loglik - 1))
    success_count = SEED_COUNT - len(failed_seeds)
    accuracy = f"{success_count} of {SEED_COUNT}; loglik is within {max_error:.0e} of log_prob"
    report_row(
        f"{name}: {case.components} components, {case.row_count:,} rows",
        accuracy=accuracy + f"; failed seeds {failed_seeds}" * bool(failed_seeds),
    )
    return success_count


start_report(__doc__)
total_count = SEED_COUNT * len(CASES)
rate = sum(count_successes(name, case) for name, case in CASES.items()) / total_count
target_text = f", at least 98%: {'met' if rate >= 0.98 else 'MISSED'}" * (PRECISION == "float64")
report_row(f"all {total_count} mixtures", accuracy=f"{rate:.1%}{target_text}")
