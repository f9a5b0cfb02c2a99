"""Exponential families on JAX, from their statistics and support alone.

One convention holds throughout: p(x) = h(x) exp(eta · phi(x) - A(eta)), with A = log Z, in nats.
"""

import importlib
from typing import Any

from expfam_jax import features, named
from expfam_jax.bayes import Posterior, conjugate_prior, posterior
from expfam_jax.core.precision import enable_x64
from expfam_jax.core.status import Status
from expfam_jax.data.streams import Chunks
from expfam_jax.derived import fix, independent, transform, truncate
from expfam_jax.execution.disk_cache import enable_compilation_cache
from expfam_jax.execution.interface import wrap_interface
from expfam_jax.family import Check, Curved, Distribution, Family, kl
from expfam_jax.fitting import (
    FitError,
    FitResult,
    FitWarning,
    Reweighting,
    Summary,
    fit,
    maxent,
    reweight,
    summarize,
)
from expfam_jax.fitting.approximate.draws import Draws, sample_mcmc
from expfam_jax.fitting.approximate.partition import estimate_log_partition
from expfam_jax.geometry import (
    Derived,
    OutputLayer,
    delta_method,
    fisher_product,
    fisher_solve,
    natural_gradient,
    natural_parameters,
    project,
)
from expfam_jax.inference.log_partition import LogPartition
from expfam_jax.models import Classifier, Mixture, MixtureResult, fit_classifier, fit_marginal, fit_mixture
from expfam_jax.regression import (
    GLMResult,
    HypothesisTest,
    Link,
    adjust_pvalues,
    glm,
    glm_path,
    likelihood_ratio,
)
from expfam_jax.sampling.chains.settings import MCMC
from expfam_jax.selection import (
    Bootstrap,
    Comparison,
    CrossValidation,
    Evidence,
    GoodnessOfFit,
    Pursuit,
    TreeResult,
    bootstrap,
    compare,
    cross_validate,
    evidence,
    fit_tree,
    goodness_of_fit,
    pursue,
)
from expfam_jax.solvers import ElasticNet, gis, newton
from expfam_jax.supports import (
    Binary,
    Circle,
    Complex,
    Compositions,
    Finite,
    Integers,
    Interval,
    Line,
    Positive,
    PositiveDefinite,
    Product,
    Real,
    Simplex,
    Space,
    Sphere,
    Spins,
    Strings,
    Support,
)

__version__ = "0.1.0"

__all__ = [
    "MCMC",
    "Binary",
    "Bootstrap",
    "Check",
    "Chunks",
    "Circle",
    "Classifier",
    "Comparison",
    "Complex",
    "Compositions",
    "CrossValidation",
    "Curved",
    "Derived",
    "Distribution",
    "Draws",
    "ElasticNet",
    "Evidence",
    "Family",
    "Finite",
    "FitError",
    "FitResult",
    "FitWarning",
    "GLMResult",
    "GoodnessOfFit",
    "HypothesisTest",
    "Integers",
    "Interval",
    "Line",
    "Link",
    "LogPartition",
    "Mixture",
    "MixtureResult",
    "OutputLayer",
    "Positive",
    "PositiveDefinite",
    "Posterior",
    "Product",
    "Pursuit",
    "Real",
    "Reweighting",
    "Simplex",
    "Space",
    "Sphere",
    "Spins",
    "Status",
    "Strings",
    "Summary",
    "Support",
    "TreeResult",
    "adjust_pvalues",
    "bootstrap",
    "compare",
    "conjugate_prior",
    "cross_validate",
    "delta_method",
    "enable_compilation_cache",
    "enable_x64",
    "estimate_log_partition",
    "evidence",
    "features",
    "fisher_product",
    "fisher_solve",
    "fit",
    "fit_classifier",
    "fit_marginal",
    "fit_mixture",
    "fit_tree",
    "fix",
    "gis",
    "glm",
    "glm_path",
    "goodness_of_fit",
    "independent",
    "kl",
    "likelihood_ratio",
    "maxent",
    "named",
    "natural_gradient",
    "natural_parameters",
    "newton",
    "posterior",
    "project",
    "pursue",
    "reweight",
    "sample_mcmc",
    "summarize",
    "transform",
    "truncate",
]
wrap_interface(globals())


def __getattr__(name: str) -> Any:
    """The adapters are imported at their first use, since each needs an optional package."""
    if name in ("formula", "plot", "sklearn"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
