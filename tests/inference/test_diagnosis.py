"""`Diagnosis.classify` on plain arrays."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from expfam_jax.core.status import Reason, Status, get_status
from expfam_jax.inference.diagnosis import Diagnosis

FAILURES = {
    "data_error": (Reason.INVALID_WEIGHT, Reason.INVALID_WEIGHT, Status.INVALID_DATA),
    "failure": (Reason.INFEASIBLE, Reason.INFEASIBLE, Status.NO_SOLUTION),
    "is_finite": (False, Reason.UNVERIFIED, Status.INACCURATE),
    "converged": (False, Reason.MAX_STEPS_REACHED, Status.STEP_LIMIT),
    "is_verified": (False, Reason.UNVERIFIED, Status.INACCURATE),
    "is_precise": (False, Reason.ROUNDING_ERROR, Status.INACCURATE),
    "matches_closed_form": (False, Reason.CLOSED_FORM_MISMATCH, Status.INACCURATE),
    "is_on_boundary": (True, Reason.ON_BOUNDARY, Status.BOUNDARY),
    "is_unbounded": (True, Reason.UNBOUNDED, Status.BOUNDARY),
    "is_rank_deficient": (True, Reason.DEPENDENT, Status.REDUNDANT),
}
"""For each field, in decreasing priority: a failing value, and the expected reason code and status."""


def test_failures_cover_every_field_in_priority_order():
    assert tuple(FAILURES) == Diagnosis._fields


@pytest.mark.parametrize("diagnosis", [Diagnosis(), Diagnosis(data_error=0, failure=np.int32(0))])
def test_no_failure_is_converged(diagnosis):
    reason = diagnosis.classify()
    chex.assert_shape(reason, ())
    chex.assert_type(reason, jnp.int32)
    assert reason == Reason.CONVERGED


@pytest.mark.parametrize(
    "convert", [lambda value: value, np.asarray, jnp.asarray], ids=["python", "np", "jnp"]
)
@pytest.mark.parametrize("field", FAILURES)
def test_single_failure_gives_its_reason_and_status(field, convert):
    value, expected_reason, expected_status = FAILURES[field]
    reason = Diagnosis(**{field: convert(value)}).classify()
    assert (reason, get_status(reason)) == (expected_reason, expected_status)


@pytest.mark.parametrize("transform", [lambda function: function, jax.vmap], ids=["broadcast", "vmap"])
def test_first_failure_has_priority_in_every_combination(transform):
    values, reasons, _ = zip(*FAILURES.values(), strict=True)
    is_failing = np.array(list(itertools.product([False, True], repeat=len(FAILURES))))
    fields = [
        column == value if isinstance(value, bool) else column * value
        for column, value in zip(is_failing.T, values, strict=True)
    ]
    expected = [next(itertools.compress(reasons, row), Reason.CONVERGED) for row in is_failing]
    assert_array_equal(jax.jit(transform(Diagnosis.classify))(Diagnosis(*fields)), expected)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"is_finite": False}, Reason.NOT_MIXED),
        ({"is_verified": False}, Reason.NOT_MIXED),
        ({"is_unbounded": True, "is_rank_deficient": True}, Reason.PERFECT_PREDICTION),
        ({"is_verified": False, "converged": False}, Reason.MAX_STEPS_REACHED),
        ({"is_on_boundary": True, "is_unbounded": True}, Reason.ON_BOUNDARY),
        ({"failure": Reason.UNVERIFIED}, Reason.UNVERIFIED),  # an explicit code is not replaced
        ({}, Reason.CONVERGED),
    ],
)
def test_variants_replace_reasons_and_keep_priorities(fields, expected):
    variants = {Reason.UNVERIFIED: Reason.NOT_MIXED, Reason.UNBOUNDED: Reason.PERFECT_PREDICTION}
    assert Diagnosis(**fields).classify(variants) == expected


def test_traced_fields_mix_with_python_defaults_in_one_trace():
    @jax.jit
    @jax.vmap
    @chex.assert_max_traces(n=1)
    def classify(converged):
        return Diagnosis(converged=converged, is_rank_deficient=True).classify()

    assert classify(np.array([True, False])).tolist() == [Reason.DEPENDENT, Reason.MAX_STEPS_REACHED]
    assert classify(np.array([False, True])).tolist() == [Reason.MAX_STEPS_REACHED, Reason.DEPENDENT]
