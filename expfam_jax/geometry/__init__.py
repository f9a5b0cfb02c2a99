"""Building blocks for custom models: information geometry, output layers and the delta method."""

from expfam_jax.geometry.delta_method import Derived, delta_method
from expfam_jax.geometry.duality import natural_parameters, project
from expfam_jax.geometry.metric import fisher_product, fisher_solve, natural_gradient
from expfam_jax.geometry.output_layer import OutputLayer

__all__ = [
    "Derived",
    "OutputLayer",
    "delta_method",
    "fisher_product",
    "fisher_solve",
    "natural_gradient",
    "natural_parameters",
    "project",
]
