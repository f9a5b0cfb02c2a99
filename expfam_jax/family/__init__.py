"""Exponential families, their distributions, and the divergence between distributions."""

from expfam_jax.family.check import Check
from expfam_jax.family.curved import Curved
from expfam_jax.family.distribution import Distribution
from expfam_jax.family.divergence import kl
from expfam_jax.family.family import Family

__all__ = ["Check", "Curved", "Distribution", "Family", "kl"]
