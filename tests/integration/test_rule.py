"""Quadrature rules on plain arrays, against the closed forms of the normal and Bernoulli distributions."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax.integration.rule import Cumulants, Rule

MEAN, VARIANCE = 0.5, 2.0
ETA = np.array([MEAN / VARIANCE, -0.5 / VARIANCE])
NODES, SPACING = np.linspace(-16, 16, 128, retstep=True)
NORMAL_CUMULANTS = Cumulants(
    MEAN**2 / (2 * VARIANCE) + np.log(2 * np.pi * VARIANCE) / 2,
    np.array([MEAN, MEAN**2 + VARIANCE]),
    VARIANCE * np.array([[1, 2 * MEAN], [2 * MEAN, 4 * MEAN**2 + 2 * VARIANCE]]),
)


def create_trapezoid_rule(nodes):
    return Rule(np.full(len(nodes), np.log(SPACING)), np.stack([nodes, nodes**2]))


def test_cumulants_match_normal_closed_form():
    actual = jax.jit(Rule.compute_cumulants)(create_trapezoid_rule(NODES), ETA)
    chex.assert_trees_all_close(actual, NORMAL_CUMULANTS, rtol=1e-12)


def test_log_partition_derivatives_are_cumulants():
    function = create_trapezoid_rule(NODES).log_partition
    actual = jax.jit(
        lambda eta: Cumulants(function(eta), jax.grad(function)(eta), jax.hessian(function)(eta))
    )(ETA)
    chex.assert_trees_all_close(actual, NORMAL_CUMULANTS, rtol=1e-12)


def test_log_partition_hessian_is_accurate_far_from_origin():
    """E[phi^2] - E[phi]^2 would lose every digit at this offset."""
    rule = Rule(np.log([0.25, 0.75]), 1e9 + np.array([[0.0, 1.0]]))
    assert_allclose(jax.jit(jax.hessian(rule.log_partition))(np.zeros(1)), [[3 / 16]], rtol=1e-12)


def test_merged_blocks_equal_complete_rule():
    compute_cumulants, merge = jax.jit(Rule.compute_cumulants), jax.jit(Cumulants.merge)
    merged = Cumulants.create_empty(jnp.asarray(ETA))
    merged = merge(merged, merged)
    for block in np.split(NODES, 4):
        merged = merge(merged, compute_cumulants(create_trapezoid_rule(block), ETA))
    chex.assert_trees_all_close(merged, NORMAL_CUMULANTS, rtol=1e-12)


def test_rule_without_mass_has_finite_moments():
    actual = jax.jit(Rule.compute_cumulants)(Rule(np.full(32, -np.inf), np.zeros((2, 32))), ETA)
    chex.assert_trees_all_equal(actual, Cumulants(np.array(-np.inf), np.zeros(2), np.zeros((2, 2))))


@pytest.mark.parametrize(
    ("log_weight", "log_base", "statistic"),
    [(-np.inf, np.nan, np.nan), (0, -np.inf, np.nan), (0, 0, np.inf), (0, 0, -np.inf)],
)
def test_node_without_mass_or_with_infinite_statistic_is_excluded(log_weight, log_base, statistic):
    values = np.array([[0, np.log(3), log_base], [0, 1, statistic]])
    rule = jax.jit(Rule.from_values)(values, np.array([0.0, 0.0, log_weight]))
    expected = Cumulants(np.log(4), np.array([3 / 4]), np.array([[3 / 16]]))
    chex.assert_trees_all_close(jax.jit(Rule.compute_cumulants)(rule, np.zeros(1)), expected, rtol=1e-12)
