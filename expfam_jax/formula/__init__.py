"""Regressions written as formulas over a pandas or polars table. This package requires formulaic."""

from expfam_jax.core.extras import import_extra
from expfam_jax.execution.interface import wrap_interface

import_extra("formulaic", "expfam_jax.formula")

from expfam_jax.formula.regression import FormulaResult, glm  # noqa: E402

__all__ = ["FormulaResult", "glm"]
wrap_interface(globals())
