import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef


def test_finite_sums_weights_of_repeated_rows():
    distribution = ef.Family(lambda x: x, ef.Finite([5, 1, 5, 2], weights=[1, 2, 3, 4]))(0.0)
    assert_allclose(distribution.prob([1, 2, 5]), [0.2, 0.4, 0.4])
    assert_allclose(ef.Family(lambda x: x, ef.Finite([5, 1, 5]))(0.0).prob(5), 2 / 3)


def test_finite_finds_rows_by_bisection():
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.unique(rng.integers(-3, 4, (300, 2, 2)), axis=0))
    weights = rng.random(len(rows))
    distribution = ef.Family(lambda x: x, ef.Finite(rows, weights))(np.zeros(4))
    assert_allclose(distribution.prob(rows), weights / weights.sum())
    assert not distribution.prob(rows + np.array([0, 0.5])).any()


def test_integers_with_infinite_lower_endpoint_are_normalized():
    distribution = ef.Family(lambda x: x, ef.Integers(-np.inf, 10**6))(np.log(2))
    assert_allclose(distribution.prob(10**6 + np.array([1, 0, -1])), [0, 0.5, 0.25])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ef.Interval(1, 1), "low < high"),
        (lambda: ef.Interval(np.nan, 1), "low < high"),
        (lambda: ef.Interval([0, 1], 2), "one number"),
        (lambda: ef.Interval(0, 1, [np.nan]), "NaN"),
        (lambda: ef.Integers(0.5, 3), "low must be an integer or infinite, but is 0.5"),
        (lambda: ef.Integers(3, 2), "no integers"),
        (lambda: ef.Finite([]), "one row for each point"),
        (lambda: ef.Finite([0, np.inf]), "row 1"),
        (lambda: ef.Finite(["a"]), "text"),
        (lambda: ef.Finite([0, 1], [1]), "2 points"),
        (lambda: ef.Finite([0, 1], [1, -1]), "row 1"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
