"""Model selection: information criteria, evidence, resampling and feature pursuit."""

from expfam_jax.selection.bootstrap import Bootstrap, bootstrap
from expfam_jax.selection.comparison import Comparison, compare
from expfam_jax.selection.cross_validation import CrossValidation, cross_validate
from expfam_jax.selection.evidence import Evidence, evidence
from expfam_jax.selection.goodness_of_fit import GoodnessOfFit, goodness_of_fit
from expfam_jax.selection.pursuit import Pursuit, pursue
from expfam_jax.selection.tree import TreeResult, fit_tree

__all__ = [
    "Bootstrap",
    "Comparison",
    "CrossValidation",
    "Evidence",
    "GoodnessOfFit",
    "Pursuit",
    "TreeResult",
    "bootstrap",
    "compare",
    "cross_validate",
    "evidence",
    "fit_tree",
    "goodness_of_fit",
    "pursue",
]
