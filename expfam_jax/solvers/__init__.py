"""The minimization loop, the optax transformations that it runs, penalties and root finding."""

from expfam_jax.solvers.iterative_scaling import gis
from expfam_jax.solvers.newton import newton
from expfam_jax.solvers.penalties import ElasticNet

__all__ = ["ElasticNet", "gis", "newton"]
