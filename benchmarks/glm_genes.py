"""How do the gene example's discoveries and speed compare with PyDESeq2's?"""

import os
import pathlib
import runpy
import warnings

import numpy as np

from harness import PRECISION, Peer, compare_with_peers, report_row, start_report


def run_pydeseq2(counts, group):
    import pandas as pd
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    sample_names = [f"sample{j}" for j in range(len(group))]
    metadata = pd.DataFrame({"group": np.array(["a", "b"])[group]}, index=sample_names)
    frame = pd.DataFrame(counts.T, index=sample_names, columns=[f"gene{j}" for j in range(len(counts))])
    options = {"quiet": True, "n_cpus": os.cpu_count()}
    with warnings.catch_warnings(action="ignore"):
        data = DeseqDataSet(counts=frame, metadata=metadata, design="~group", refit_cooks=False, **options)
        data.deseq2()
        tests = DeseqStats(data, contrast=["group", "b", "a"], cooks_filter=False, **options)
        tests.summary()
    results = tests.results_df
    return results.log2FoldChange.to_numpy() * np.log(2), results.pvalue.to_numpy(), results.padj.to_numpy()


def run_case(sample_count):
    example = runpy.run_path(str(pathlib.Path(__file__).parent.parent / "examples" / "gene_counts.py"))
    counts, group, is_differential = example["simulate_counts"](20_000, sample_count)
    format_rates = lambda adjusted: (
        f"{np.mean(~is_differential[adjusted <= 0.05]):.1%} false, "
        f"power {np.mean(adjusted[is_differential] <= 0.05):.0%}"
    )
    compare_with_peers(
        f"20,000 genes, {sample_count // 2} samples a group",
        lambda: example["compute_differential_expression"](counts, group)[2],
        Peer("PyDESeq2", lambda: run_pydeseq2(counts, group)[2], 10, "pydeseq2"),
        compare=lambda actual, peer_result: f"{format_rates(actual)}; peer {format_rates(peer_result)}",
    )


if __name__ == "__main__":
    start_report(__doc__)
    if PRECISION == "float64":
        run_case(10)
        run_case(100)
    else:
        report_row("20,000 genes", accuracy="the example enables float64")
