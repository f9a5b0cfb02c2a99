"""Supports: the sets on which families are defined, each with its reference measure."""

from expfam_jax.supports.base import CoordinateKind, Line, Space, Support
from expfam_jax.supports.continuous import Circle, Interval, Positive, Real
from expfam_jax.supports.discrete import Compositions, Finite, Integers
from expfam_jax.supports.product import Product
from expfam_jax.supports.sites import Binary, Sites, Spins, Strings
from expfam_jax.supports.vectors import Complex, PositiveDefinite, Simplex, Sphere

__all__ = [
    "Binary",
    "Circle",
    "Complex",
    "Compositions",
    "CoordinateKind",
    "Finite",
    "Integers",
    "Interval",
    "Line",
    "Positive",
    "PositiveDefinite",
    "Product",
    "Real",
    "Simplex",
    "Sites",
    "Space",
    "Sphere",
    "Spins",
    "Strings",
    "Support",
]
