import jax
import numpy as np
import pytest

import expfam_jax as ef
from benchmarks import narrow_cases
from expfam_jax.integration.space.hidden_modes import bound_hidden_excess

POSITIONS = np.linspace(-1, 1, 17)


def detect_mode(compute_depths, dimension, statistics=lambda x: x):
    integrand = ef.Family(statistics, ef.Real(dimension))._integrand
    t = np.stack(np.meshgrid(*[POSITIONS] * dimension, indexing="ij"), axis=-1)
    bound_excess = jax.jit(lambda depths: bound_hidden_excess(integrand, depths, [POSITIONS] * dimension))
    return np.asarray(bound_excess(compute_depths(t))).max() > 0


@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize(("curvature", "trend"), [(1e5, 0), (1e15, 0), (1e11, 25)])
def test_mode_is_detected_at_any_width_and_trend(dimension, curvature, trend):
    """The mode is as far from the nodes as possible."""
    center = POSITIONS[9] + 1 / 16
    assert detect_mode(
        lambda t: curvature * np.sum((t - center) ** 2, -1) * np.exp(trend * t[..., 0]), dimension
    )


def test_tails_resolved_modes_and_zero_density_are_not_detected():
    assert not detect_mode(lambda t: 1e9 * np.sum((t - 2) ** 2, -1), 2)
    assert not detect_mode(lambda t: np.exp(30 + 20 * t[..., 0]), 2)
    assert not detect_mode(lambda t: 100 * np.sum(t**2, -1), 2)
    assert not detect_mode(lambda t: np.where(t.sum(-1) > 0.3, np.inf, 0), 2)


@pytest.mark.slow
def test_distant_modes_of_a_polynomial_in_log_x():
    """In each case, a mode has a tail across the face of a box whose nodes are far from it."""
    embedding = narrow_cases.EMBEDDINGS["in log x"]
    family = narrow_cases.build_polynomial_family(2, 4, embedding)
    for index in 10, 14, 32, 45, 50, 59, 70:
        case = narrow_cases.draw_polynomial_case(2, 4, embedding, np.random.default_rng([0, index]))
        result = narrow_cases.evaluate_family(family, case.eta)
        assert narrow_cases.grade_result(case.expected, *result) == "right", case.description
