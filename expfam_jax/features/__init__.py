"""Predefined statistics. A `Family` takes over their names, breakpoints and structure."""

from expfam_jax.execution.interface import wrap_interface
from expfam_jax.features.base import Features, join
from expfam_jax.features.scalar import fourier, indicator, polynomial, spline
from expfam_jax.features.sites import interactions, lattice, ngrams, pairwise

__all__ = [
    "Features",
    "fourier",
    "indicator",
    "interactions",
    "join",
    "lattice",
    "ngrams",
    "pairwise",
    "polynomial",
    "spline",
]
wrap_interface(globals())
