"""Estimation of natural parameters from observations or from moments."""

from expfam_jax.fitting.api import fit, maxent, summarize
from expfam_jax.fitting.reweighting import Reweighting, reweight
from expfam_jax.fitting.summaries.base import Summary
from expfam_jax.inference.errors import FitError, FitWarning
from expfam_jax.inference.result import FitResult

__all__ = [
    "FitError",
    "FitResult",
    "FitWarning",
    "Reweighting",
    "Summary",
    "fit",
    "maxent",
    "reweight",
    "summarize",
]
