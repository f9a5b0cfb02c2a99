"""The checks for features between or beyond the nodes of a rule, on functions whose shape is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from expfam_jax.integration import smoothness

NODES = np.linspace(-4, 4, 17)
CHECK_POINTS = np.array([-3.9, -1.3, 0.2, 2.6])
SPIKE = np.array([0, 0, 1.0, 0])
"""A narrow feature of the log integrand at one of `CHECK_POINTS`."""


def compute_peak_bounds(values):
    return np.asarray(jax.jit(smoothness.bound_peaks)(NODES, values, np.array([True, True])))


@pytest.mark.parametrize("center", [-1.8, 0.1, 2.25])
def test_upper_bound_covers_gaussian_peak_between_nodes(center):
    values = -(((NODES - center) / 0.01) ** 2) / 2
    assert values.max() < -40
    assert compute_peak_bounds(values).max() >= 0


def test_upper_bound_leaves_resolved_peak_unchanged():
    values = -((NODES - 0.1) ** 2) / 2
    assert_array_equal(compute_peak_bounds(values), values)


@pytest.mark.parametrize(("std", "height", "expected"), [(1, 0, False), (0.1, 0, True), (0.1, -200, False)])
def test_only_unresolved_peak_with_mass_is_flagged(std, height, expected):
    values = height - ((NODES - 0.1) / std) ** 2 / 2
    assert jax.jit(smoothness.has_sharp_maximum)(values, -40.0) == expected


@jax.jit
def compute_chord_residuals(values):
    cells = smoothness.build_chords(NODES, -(NODES**2) / 2, jnp.zeros_like(NODES))
    return smoothness.compute_chord_residuals(cells, CHECK_POINTS, values)


@jax.jit
def compute_polynomial_residuals(values):
    return smoothness.compute_polynomial_residuals(
        lambda x: -(x**2) / 2, -4.0, 4.0, 8, 0.0, CHECK_POINTS, values
    )


@pytest.mark.parametrize("compute_residuals", [compute_chord_residuals, compute_polynomial_residuals])
def test_interpolation_residual_exceeds_one_only_at_spike(compute_residuals):
    assert_array_equal(compute_residuals(-(CHECK_POINTS**2) / 2 + SPIKE) > 1, SPIKE > 0)


@pytest.mark.parametrize(
    ("log_integrand", "expected"),
    [(np.zeros_like, True), (np.positive, True), (np.square, True), (np.negative, False), (np.sqrt, False)],
)
def test_tail_diverges_only_if_nondecreasing_and_convex(log_integrand, expected):
    positions = np.array([16.0, 8.0, 4.0])  # from the outermost node inward
    assert smoothness.is_divergent_tail(log_integrand(positions), -np.diff(positions), 0.0) == expected


def test_high_frequency_error_separates_smooth_function_from_kink():
    nodes, rows = np.linspace(-12, 12, 96), smoothness.build_high_frequency_rows(96)
    assert_allclose(rows @ np.exp(-(nodes**2) / 2), 0, atol=1e-13)
    errors = np.abs(rows @ np.exp(-3 * np.abs(nodes)))
    assert errors[0] < 1e-13  # the kink is midway between two nodes, so the alternating sum cancels
    assert errors[1:].max() > 1e-3
