"""Conjugate priors and posteriors."""

from expfam_jax.bayes.conjugate import conjugate_prior
from expfam_jax.bayes.posterior import Posterior, posterior

__all__ = ["Posterior", "conjugate_prior", "posterior"]
