"""Statistics that are returned as a dict."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import expfam_jax as ef


def compute_statistics(x):
    return {"square": x @ x, "linear": x, "pairs": {"outer": jnp.outer(x, x)[:1], "list": [x[1], 7]}}


def test_keys_name_statistics_in_insertion_order():
    family = ef.Family(compute_statistics, ef.Real(2))
    assert family.names == (
        *("square", "linear[0]", "linear[1]"),
        *("pairs.outer[0, 0]", "pairs.outer[0, 1]", "pairs.list[0]", "pairs.list[1]"),
    )
    for copy in family, pickle.loads(pickle.dumps(family)):
        np.testing.assert_array_equal(copy.statistics([2, 3]), [13, 2, 3, 4, 6, 3, 7])


def test_fit_reports_params_by_key():
    family = ef.Family(lambda x: {"two": x == 2, "one": x == 1}, ef.Finite([0, 1, 2]))
    params = ef.fit(family, [0, 1, 1, 2, 2, 2]).params
    assert params == pytest.approx({"two": np.log(3), "one": np.log(2)})


def test_equal_programs_keep_their_own_names():
    families = [ef.Family(lambda x, key=key: {key: x}, ef.Real()) for key in "ab"]
    assert [family.names for family in families] == [("a",), ("b",)]


def test_names_argument_overrides_keys():
    assert ef.Family(lambda x: {"a": x}, ef.Real(), names=["b"]).names == ("b",)


def test_empty_dict_raises():
    with pytest.raises(ValueError, match="returns nothing"):
        ef.Family(lambda x: {}, ef.Real())


def test_dict_from_log_base_raises():
    with pytest.raises(TypeError, match="log_base"):
        ef.Family(lambda x: x, ef.Real(), log_base=lambda x: {"a": x})
