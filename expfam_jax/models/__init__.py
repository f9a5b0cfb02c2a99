"""Mixtures, generative classifiers, and maximum likelihood with hidden or missing entries."""

from expfam_jax.models.classifier import Classifier, fit_classifier
from expfam_jax.models.marginal import fit_marginal
from expfam_jax.models.mixture import Mixture
from expfam_jax.models.mixture_fit import fit_mixture
from expfam_jax.models.mixture_result import MixtureResult

__all__ = ["Classifier", "Mixture", "MixtureResult", "fit_classifier", "fit_marginal", "fit_mixture"]
