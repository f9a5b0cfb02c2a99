"""Indexing a batch of results, against NumPy's indexing of the broadcast arrays."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from expfam_jax.core.pytree import Batched
from expfam_jax.inference.result import BatchSelection

BATCH_SHAPE = (2, 3)
VALUES = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize("index", [1, (0, -1), np.s_[:, 1:], np.array([True, False]), None])
@pytest.mark.parametrize("values", [VALUES, VALUES[0], VALUES[:, :1]], ids=lambda values: str(values.shape))
def test_selection_matches_numpy(index, values):
    selection = BatchSelection.from_index(BATCH_SHAPE, index)
    batched, shared = selection.select_broadcast((Batched(values, 1), VALUES))
    assert_array_equal(batched.value, np.broadcast_to(values, VALUES.shape)[index])
    assert_array_equal(shared, VALUES)
    assert_array_equal(selection.select(VALUES), VALUES[index])


def test_traced_index_selects_from_broadcast_leaf():
    def select(index, values):
        return BatchSelection.from_index(BATCH_SHAPE, (1, index)).select_broadcast(values)

    assert_array_equal(jax.jit(select)(2, Batched(VALUES[0], 1)).value, VALUES[0, 2])
