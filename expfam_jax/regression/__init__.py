"""Generalized linear models, for any family."""

from expfam_jax.regression.glm import glm, glm_path
from expfam_jax.regression.hypotheses import HypothesisTest, adjust_pvalues, likelihood_ratio
from expfam_jax.regression.links import Link
from expfam_jax.regression.result import GLMResult

__all__ = ["GLMResult", "HypothesisTest", "Link", "adjust_pvalues", "glm", "glm_path", "likelihood_ratio"]
