"""The three diagnoses, on Hessians whose null spaces are known."""

import chex
import jax
import numpy as np
import pytest

from expfam_jax.solvers.diagnostics import diagnose_by_inverse, diagnose_by_spectrum, diagnose_by_step
from expfam_jax.solvers.preconditioning import Scaling
from expfam_jax.solvers.problem import MinimizationProblem, QuadraticModel

PROBLEM, POINT = MinimizationProblem(None, Scaling(np.ones(3))), np.ones(3)
REGULAR = np.array([[2.0, 1, 0], [1, 2, 0], [0, 0, 1]])
DEPENDENT = np.array([[1.0, 1, 0], [1, 1, 0], [0, 0, 1]])
VANISHING = REGULAR * [1, 1, 1e-14]


@pytest.mark.parametrize(
    ("hessian", "reference", "rank", "is_unbounded", "is_rank_deficient", "offending_indices"),
    [
        (REGULAR, REGULAR, 3, False, False, []),
        (DEPENDENT, DEPENDENT, 2, False, True, [0, 1]),
        (VANISHING, REGULAR, 3, True, False, [2]),
    ],
    ids=["regular", "dependent", "unbounded"],
)
def test_spectrum_separates_redundancy_from_divergence(
    hessian, reference, rank, is_unbounded, is_rank_deficient, offending_indices
):
    curvature = jax.jit(diagnose_by_spectrum)(PROBLEM, POINT, hessian, reference)
    assert curvature.rank == rank
    assert (curvature.is_unbounded, curvature.is_rank_deficient) == (is_unbounded, is_rank_deficient)
    assert np.flatnonzero(curvature.offending_mask).tolist() == offending_indices
    chex.assert_trees_all_close(curvature.inverse, np.linalg.pinv(hessian, 1e-10), atol=1e-12)


def test_inverse_verifies_only_a_well_conditioned_hessian():
    diagnose = lambda hessian: jax.jit(diagnose_by_inverse)(PROBLEM, hessian)
    chex.assert_trees_all_close(diagnose(REGULAR).inverse, np.linalg.inv(REGULAR), atol=1e-14)
    assert [diagnose(hessian).is_verified for hessian in (REGULAR, DEPENDENT, VANISHING)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(("last_step", "expected"), [(1e-13, False), (1.0, True)])
def test_long_step_with_small_decrement_is_divergence(last_step, expected):
    step = np.array([1e-13, 0, last_step])
    model = QuadraticModel(0.0, 0.0, -VANISHING @ step, VANISHING, VANISHING, step)
    curvature = jax.jit(diagnose_by_step)(PROBLEM, POINT, model)
    assert curvature.is_unbounded == expected
    assert curvature.offending_mask.tolist() == [False, False, expected]
