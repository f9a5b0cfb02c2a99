from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import special

import expfam_jax as ef

from families import categorical, normal, normal_eta

VALUES = [3, 100, 7, 120, 55]
CONTAINERS = {
    "tuple": tuple,
    "int8": lambda v: np.array(v, np.int8),
    "uint64": lambda v: np.array(v, np.uint64),
    "float16": lambda v: np.array(v, np.float16),
    "big-endian": lambda v: np.array(v, ">f8"),
    "long double": lambda v: np.array(v, np.longdouble),
    "strided": lambda v: np.repeat(v, 2)[::2],
    "masked": np.ma.array,
    "jax": jnp.array,
    "bfloat16": lambda v: jnp.array(v, jnp.bfloat16),
    "decimals": lambda v: [Decimal(entry) for entry in v],
    "pandas": lambda v: pd.Series(v, index=[9, 4, 2, 7, 0]),
    "pandas nullable": lambda v: pd.Series(v, dtype="Int16"),
    "pandas objects": lambda v: pd.Series(v, dtype=object),
    "pandas categories": lambda v: pd.Series(v, dtype="category"),
    "pandas frame": lambda v: pd.DataFrame({"a": v}),
    "polars": lambda v: pl.Series(v, dtype=pl.UInt8),
    "polars decimals": lambda v: pl.Series(v).cast(pl.Decimal(10, 2)),
    "polars frame": lambda v: pl.DataFrame({"a": v}),
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_every_container_gives_the_same_fit(container):
    expected = ef.fit(normal, np.array(VALUES, float), weights=np.array(VALUES, float))
    assert np.array_equal(ef.fit(normal, container(VALUES), weights=container(VALUES)).eta, expected.eta)


@pytest.mark.parametrize("shape", [(3, 50), (2**12, 2**10 + 1), (2**22 + 1,)])
@pytest.mark.parametrize("dtype", [">f8", np.longdouble])
def test_memory_mapped_file_with_non_jax_dtype_is_converted(dtype, shape, tmp_path):
    x = np.random.default_rng(0).exponential(2, shape)
    np.save(tmp_path / "x.npy", x.astype(dtype))
    result = ef.fit(ef.named.Exponential(), np.load(tmp_path / "x.npy", mmap_mode="r"))
    assert_allclose(result.params["rate"], 1 / x.mean(axis=-1), rtol=1e-12)


def test_booleans_are_read_as_zero_and_one():
    assert_allclose(
        ef.fit(ef.Family(lambda x: x, ef.Finite([False, True])), [True, True, False]).eta, np.log(2)
    )


@pytest.mark.parametrize(
    "x",
    [
        [1, None, 3],
        pd.Series([1, None, 3], dtype="Int64"),
        pd.Series([True, None, False], dtype="boolean"),
        pl.Series([1, None, 3]),
        np.ma.array([1, 2, 3], mask=[0, 1, 0]),
    ],
)
def test_missing_value_error_names_row(x):
    with pytest.raises(ef.FitError, match="Row 1 is NaN, missing"):
        ef.fit(normal, x)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (["1", "2"], "holds text"),
        (pd.Series(["1", "2"]), "of type str"),
        (np.array([1j, 2]), "complex"),
        (pd.Series(pd.to_datetime(["2020-01-01"])), "datetime"),
        ([[1, 2], [3]], "different lengths"),
        ([2**60, 2**60 + 1], "would round"),
        (pd.DataFrame({"a": [1, 2], "b": [3, 4]}), "data frame with 2 columns"),
    ],
)
def test_non_numeric_or_ambiguous_data_raise(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ef.fit(normal, x)


def test_misaligned_weights_raise():
    x = pd.Series([1.0, 2.0, 4.0])
    with pytest.raises(ValueError, match="different indexes"):
        ef.fit(normal, x, weights=x[::-1])


@pytest.mark.parametrize("x", [[0.1, 0.2], np.array([0.1, 0.2]), np.array([1, 2**24 + 1]), [1, 1e300]])
def test_float32_mode_rejects_values_that_would_round(x):
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"ef\.enable_x64\(\)"):
        ef.fit(normal, x)


@pytest.mark.slow
def test_float32_result_is_accurate_or_reported_inaccurate():
    x = np.random.default_rng(0).normal([[1]] * 39 + [[3000]], 2, (40, 500)).astype(np.float32)
    with jax.enable_x64(False):
        results = ef.fit(normal, x, throw=False)
        eta, message = np.asarray(results.eta), results[39].message
        log_z = np.asarray(normal.log_partition([[0, -0.5], [3000, -0.5]]))
        probabilities = np.asarray(
            ef.maxent(categorical, np.float32([0.2, 0.5])).distribution.prob([0, 1, 2])
        )
    assert eta.dtype == np.float32
    assert_allclose(eta[:39], normal_eta(x.mean(axis=1), x.std(axis=1))[:39], rtol=1e-4)
    assert message.startswith("INACCURATE")
    assert "ef.enable_x64()" in message
    assert_allclose(log_z, [np.log(2 * np.pi) / 2, np.nan], atol=1e-5)
    assert_allclose(special.rel_entr(probabilities, [0.3, 0.2, 0.5]), 0, atol=1e-6)
