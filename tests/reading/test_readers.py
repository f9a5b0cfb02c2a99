"""The readers of columns, labeled arguments and keys. Nothing here is compiled."""

import datetime
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from expfam_jax.data.alignment import order_by_name, require_same_index
from expfam_jax.data.columns import read_column
from expfam_jax.data.keys import read_key


def to_arrow_series(array):
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


CONTAINERS = {
    "list": list,
    "objects": lambda values: np.array(values, object),
    "masked": lambda values: np.ma.array([values[0], values[0], values[2]], mask=[0, 1, 0]),
    "list with a masked entry": lambda values: [values[0], np.ma.masked, values[2]],
    "rows": lambda values: [[value] for value in values],
    "pandas": lambda values: pd.Series(pd.array(values)),
    "pandas objects": lambda values: pd.Series(values, dtype=object),
    "pandas frame": lambda values: pd.DataFrame({"a": pd.array(values)}),
    "pandas arrow": lambda values: to_arrow_series(pa.array(values)),
    "polars": pl.Series,
    "polars frame": lambda values: pl.DataFrame({"a": values}),
    "arrow": pa.array,
    "arrow table": lambda values: pa.table({"a": values}),
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize(
    ("kind", "first", "last"),
    [
        ("number", 1.5, -2.0),
        ("number", 2**60 + 1, 5),
        ("number", Decimal("1.5"), Decimal("2.0")),
        ("boolean", True, False),
        ("text", "b", "a"),
        ("datetime", datetime.date(2020, 1, 2), datetime.date(1999, 5, 6)),
        ("datetime", datetime.datetime(2020, 1, 2, 3), datetime.datetime(1999, 5, 6)),
        ("datetime", datetime.timedelta(3), datetime.timedelta(hours=1)),
    ],
)
def test_column_keeps_kind_values_and_missing_mask(container, kind, first, last):
    column = read_column(container([first, None, last]), "a")
    assert column.kind == kind
    assert column.missing.tolist() == [False, True, False]
    expected = np.array([first, last], column.values.dtype if kind == "datetime" else object)
    assert column.values[::2].tolist() == expected.tolist()


DICTIONARY = pa.DictionaryArray.from_arrays([1, None, 0], ["low", "high", "unused"], ordered=True)
CATEGORICAL = pd.Categorical(["high", None, "low"], ["low", "high", "unused"])


@pytest.mark.parametrize(
    "value",
    [
        CATEGORICAL,
        pd.Series(CATEGORICAL),
        pd.CategoricalIndex(CATEGORICAL),
        DICTIONARY,
        pa.chunked_array([DICTIONARY[:1], DICTIONARY[1:]]),
        to_arrow_series(DICTIONARY),
        pl.Series(["high", None, "low"], dtype=pl.Enum(["low", "high", "unused"])),
    ],
)
def test_categories_keep_their_declared_order(value):
    column = read_column(value, "a")
    assert (column.kind, column.categories.tolist()) == ("category", ["low", "high", "unused"])
    assert column.values.tolist() == [1, -1, 0]


def test_polars_categorical_is_sorted():
    column = read_column(pl.Series(["b", "a", None], dtype=pl.Categorical), "a")
    assert (column.categories.tolist(), column.values.tolist()) == (["a", "b"], [1, 0, -1])


@pytest.mark.parametrize("values", [[2**63 + 1, 2**63 + 2, 5], [2**63 + 1, -1], [2**70, 2**70 + 1]])
def test_large_integers_are_exact(values):
    column = read_column(values, "a")
    assert (column.kind, column.values.tolist()) == ("number", values)


def test_different_indexes_are_reported_with_the_first_difference():
    series = pd.Series([1, 2, 3], index=[7, 8, 9])
    require_same_index(x=series, y=[1, 2, 3], z=None, table=series.to_frame())
    with pytest.raises(ValueError, match=r"y and z have different indexes \(row 1 has the labels 8 and 9"):
        require_same_index(x=[1, 2, 3], y=series, z=series.iloc[[0, 2, 1]])


@pytest.mark.parametrize(
    "value",
    [
        {"b": 2, "a": 1},
        pd.Series({"b": 2, "a": 1}),
        pd.Series([1, 2]),
        pd.DataFrame({"b": [2], "a": [1]}),
        pl.DataFrame({"b": [2], "a": [1]}),
    ],
)
def test_entries_are_ordered_by_name(value):
    assert_array_equal(np.ravel(order_by_name(value, ["a", "b"], "init")), [1, 2])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": 1}, "'b' is missing"),
        (pd.Series({"c": 1, "d": 2}), "'c' is unknown"),
        (pd.Series([1, 2, 3], ["a", "b", "a"]), "'a' is duplicated"),
    ],
)
def test_mismatched_names_are_reported(value, message):
    with pytest.raises(ValueError, match=f"init are named .*{message}"):
        order_by_name(value, ["a", "b"], "init")


def test_legacy_keys_are_accepted():
    for key in jax.random.PRNGKey(3), np.asarray(jax.random.PRNGKey(3)):
        assert read_key(key) == jax.random.key(3)


@pytest.mark.parametrize(
    "key", [0, None, np.array([0, 3]), np.zeros(3, np.uint32), np.zeros((4, 2), np.uint32)], ids=repr
)
def test_read_key_rejects_non_keys(key):
    with pytest.raises(TypeError, match="key must be one random key"):
        read_key(key)
