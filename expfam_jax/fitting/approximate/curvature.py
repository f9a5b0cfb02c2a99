"""Cheap approximations of a Hessian: a sample covariance, and an inverse for dense pairwise terms."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax.core.cholesky import invert_positive_definite
from expfam_jax.core.linalg import dot
from expfam_jax.execution.rows import WeightedRows
from expfam_jax.features.monomials import MonomialStatistics, count_site_indicators, to_indicators
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.rule import Cumulants, Rule

# This many rows estimate the covariance of the indicator variables well enough for a preconditioner.
_SAMPLE_SIZE = 4096
_TILE_LENGTH = 1024


def compute_statistics_covariance(integrand: Integrand, x: Array, weights: Array, template: Array) -> Array:
    """Return the covariance of phi, which has the shape of `template`, over the weighted points `x`."""
    return compute_covariance(jax.vmap(integrand.statistics), x, weights, template)


def compute_covariance(function: Callable[[Any], Array], rows: Any, weights: Array, template: Array) -> Array:
    """Return the weighted covariance of the vectors that `function` maps blocks of `rows` to."""

    def compute_cumulants(tile: WeightedRows) -> Cumulants:
        rule = Rule(jnp.log(tile.weights), function(tile.values).T)
        return rule.compute_cumulants(jnp.zeros_like(template))

    weighted = WeightedRows(rows, weights)
    return weighted.reduce_blocks(
        compute_cumulants, merge=Cumulants.merge, tile_length=_TILE_LENGTH
    ).covariance


def compute_sandwich(
    inverse_hessian: Array, compute_gradients: Callable[[Array], Array], x: Array, fractions: Array, n: Array
) -> Array:
    """Return Godambe's covariance of the minimum of a mean loss, from the gradients of its rows `x`."""
    covariance = compute_covariance(compute_gradients, x, fractions, inverse_hessian[0])
    sandwich = dot(dot(inverse_hessian, covariance), inverse_hessian)
    # The covariance of the gradients is undefined for a single observation.
    return jnp.where(jnp.sum(fractions > 0) > 1, sandwich / (n - 1), jnp.nan)


def build_preconditioner(
    integrand: Integrand,
    x: Array,
    weights: Array,
    variances: Array,
    conditional_variances: Array | None = None,
) -> Callable[[Array], Array]:
    """Approximate the inverse Fisher matrix, as if the indicator variables of `x` were Gaussian.

    Given their `conditional_variances`, approximate the inverse Hessian of the pseudolikelihood instead.
    """
    terms = integrand.structure
    if not (
        isinstance(terms, MonomialStatistics) and terms.is_dense and count_site_indicators(terms.support) == 1
    ):
        return lambda vector: vector / variances
    stride = max(1, len(x) // max(_SAMPLE_SIZE, 8 * terms.constant_index))
    indicators, fractions = (
        to_indicators(terms.support, x[::stride])[:, :-1],
        weights[::stride] + 1e-9 / len(x),
    )
    mean = dot(fractions := fractions / jnp.sum(fractions), indicators)
    covariance = dot((indicators - mean).T * fractions, indicators - mean)
    inverse = invert_positive_definite(
        covariance + jnp.diag(jnp.diagonal(covariance) / 100 + 1 / len(indicators))
    )
    right_factor = inverse if conditional_variances is None else jnp.diag(1 / conditional_variances)
    squared = terms if terms.output_indices is None else terms._replace(factors=terms.factors**2)
    norms = squared.compute_statistics(jnp.ones(len(terms.monomials), x.dtype), len(variances))
    norms = jnp.where(norms > 0, norms, 1)

    def precondition(vector: Array) -> Array:
        gradients = terms.build_matrix(terms.compute_weights(jnp.append(0, vector / norms)))
        field_gradients = gradients[-1, :-1]
        centered = gradients[:-1, :-1] - jnp.outer(mean, field_gradients) - jnp.outer(field_gradients, mean)
        half_couplings = dot(dot(inverse, centered * (1 - jnp.eye(len(mean)))), right_factor) / (
            2 if conditional_variances is None else 4
        )
        couplings = (half_couplings + half_couplings.T) * (1 - jnp.eye(len(mean)))
        fields = jnp.append(dot(right_factor, field_gradients) - dot(couplings, mean), 0)
        matrix = jnp.pad(couplings, (0, 1)).at[:, -1].set(fields)
        return terms.compute_statistics(matrix[*terms.monomials.T], len(vector)) / norms

    return precondition
