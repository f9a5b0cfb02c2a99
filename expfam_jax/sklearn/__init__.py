"""Estimators for scikit-learn's pipelines and searches.

They take and return NumPy arrays, and always compute in float64, since the worker processes of a search do
not inherit `ef.enable_x64()`.
"""

from expfam_jax.core.extras import import_extra

import_extra("sklearn", "expfam_jax.sklearn")

from expfam_jax.sklearn.generative import DensityEstimator, GenerativeClassifier  # noqa: E402
from expfam_jax.sklearn.linear import GLMClassifier, GLMRegressor  # noqa: E402

__all__ = ["DensityEstimator", "GLMClassifier", "GLMRegressor", "GenerativeClassifier"]
