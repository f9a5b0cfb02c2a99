import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from expfam_jax import named
from expfam_jax.execution import devices, partitioning
from expfam_jax.fitting import blocks
from expfam_jax.fitting import reading as sources

from families import quartic

rng = np.random.default_rng(0)
ROW_COUNT = 5003
CASES = {
    "integrated": (quartic, rng.normal(0, 0.7, ROW_COUNT) + rng.choice([-2, 2], ROW_COUNT)),
    "closed_form": (named.Gamma(), rng.gamma(3, 2, ROW_COUNT)),
    "vectors": (named.MultivariateNormal(3), rng.normal(size=(ROW_COUNT, 3))),
    "product": (
        ef.independent(named.Poisson(), named.Normal()),
        np.column_stack([rng.poisson(3, ROW_COUNT), rng.normal(size=ROW_COUNT)]),
    ),
    "spins": (named.Ising(4), rng.choice([-1, 1], (ROW_COUNT, 4))),
}


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_SIZE", 1024)
    monkeypatch.setattr(blocks, "_TILE_SIZE", 256)


def split_chunks(x):
    return np.split(x, [0, 7, 1500, 1500, 4100])


def assert_results_close(actual, expected):
    assert np.all(actual.ok)
    for field in "eta", "stderr", "loglik", "n":
        assert_allclose(getattr(actual, field), getattr(expected, field), rtol=1e-8, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_chunked_fit_matches_in_memory_fit(name):
    family, x = CASES[name]
    assert_results_close(ef.fit(family, iter(split_chunks(x))), ef.fit(family, x))


def test_every_source_and_chunk_type_is_accepted():
    (family, x), weights = CASES["closed_form"], rng.integers(0, 4, ROW_COUNT)
    pairs = list(zip(split_chunks(x), split_chunks(weights), strict=True))

    class Source:
        def __iter__(self):
            yield from ({"x": pd.Series(x), "weights": list(weights)} for x, weights in pairs)

    def yield_reused_buffer():
        buffer = np.empty(ROW_COUNT)
        for chunk, counts in pairs:
            buffer[: len(chunk)] = chunk
            yield buffer[: len(chunk)], counts

    expected = ef.fit(family, np.repeat(x, weights))
    for source in ef.Chunks(pairs), Source(), yield_reused_buffer, yield_reused_buffer():
        assert_results_close(ef.fit(family, source), expected)
    assert_results_close(
        ef.fit(family, ef.Chunks(split_chunks(x)), weights=ef.Chunks(split_chunks(weights))), expected
    )


def test_batch_is_chunked_along_observations():
    family, x = named.Gamma(), rng.gamma(3, 2, (3, ROW_COUNT))
    assert_results_close(ef.fit(family, iter(np.array_split(x, 4, axis=1))), ef.fit(family, x))


def test_merging_preserves_std_of_data_far_from_zero():
    x = 1e9 + rng.normal(size=200_000)
    actual = ef.fit(named.Normal(), iter(np.array_split(x, 77))).params
    assert_allclose(actual["sigma"], np.std(x - 1e9), rtol=1e-8)


@pytest.mark.parametrize("name", CASES)
def test_validation_error_gives_global_row_index(name):
    family, x = CASES[name]
    x = x.astype(float)
    x[[2900, 4000]] = np.nan
    with pytest.raises(ef.FitError, match="Row 2900 is NaN"):
        ef.fit(family, iter(split_chunks(x)))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([], {}, "no rows"),
        ([1.0, 2.0], {}, "single value"),
        ([[1.0], ["a"]], {}, "In chunk 1: x must hold real numbers"),
        ([[1.0], ([1.0], [2.0])], {}, "one chunk has the shapes"),
        ([{"x": [1.0], "w": [1.0]}], {}, "may hold"),
        ([[1.0]], {"weights": [1.0]}, "so weights must too"),
        ([[1.0]], {"groups": [1]}, "groups needs x as an array"),
        ([pd.DataFrame({"a": [1.0]}), pd.DataFrame({"b": [1.0]})], {}, "The columns are"),
    ],
)
def test_error_names_invalid_chunk(source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ef.fit(named.Gamma(), iter(source), **options)


def test_memory_mapped_file_is_read_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_SIZE", 2**10)
    x = rng.gamma(3, 2, sources._MAX_UNBLOCKED_ROWS + 5).astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    ef.fit(named.Gamma(), mapped)
    tracemalloc.start()
    shape, peak = ef.fit(named.Gamma(), mapped).params["shape"], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2
    assert_allclose(shape, stats.gamma.fit(x.astype(float), floc=0)[0], rtol=1e-9)


def test_copy_on_write_memory_map_keeps_changes(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(ROW_COUNT, int))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="c")
    mapped[:] = 3
    assert ef.summarize(named.Poisson(), ef.Chunks([mapped])).moments == 3
    assert np.all(mapped == 3)


@pytest.mark.slow
@pytest.mark.parametrize("family", [quartic, named.Normal()], ids=["integrated", "closed_form"])
def test_batch_above_device_memory_runs_in_blocks(family, monkeypatch):
    x = rng.normal(0, 0.7, (2, 173, 200)) + rng.choice([-2, 2], (2, 173, 200))
    expected = ef.fit(family, x)
    monkeypatch.setattr(devices, "_CPU_BYTES", partitioning._MIN_MEMORY_BUDGET + 1)
    assert_results_close(ef.fit(family, x), expected)


def draw_group_labels(x):
    sizes = np.array([3500, 40, 1000, 63, 400])
    return np.array(list("dbeca"))[rng.permutation(np.repeat(np.arange(5), sizes))[: len(x)]]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_grouped_fit_matches_separate_fits(name):
    family, x = CASES[name]
    labels, weights = draw_group_labels(x), rng.integers(1, 3, ROW_COUNT)
    actual = ef.fit(family, x, groups=labels, weights=weights)
    assert actual.groups.tolist() == list("abcde")
    for label in actual.groups:
        assert_results_close(actual.group(label), ef.fit(family, x, weights=weights * (labels == label)))


@pytest.mark.slow
def test_grouped_negative_binomial_estimates_sizes():
    x = rng.negative_binomial(2, 0.3, ROW_COUNT)
    labels = draw_group_labels(x)
    actual = ef.fit(named.NegativeBinomial(), x, groups=pd.Series(labels, dtype="category"))
    expected = ef.fit(named.NegativeBinomial(), x, weights=labels == actual.groups[:, None])
    assert_allclose(actual.params["size"], expected.params["size"], rtol=1e-9)


def test_uneven_groups_are_not_padded_to_max_length():
    labels = np.append(np.zeros(100_000, int), np.repeat(np.arange(1, 20_001), 3))
    x = rng.poisson(20, len(labels))
    tracemalloc.start()
    actual, peak = ef.fit(named.Poisson(), x, groups=labels), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * x.nbytes  # padding would take 12,500 times x.nbytes
    assert_allclose(actual.params["rate"], np.bincount(labels, x) / np.bincount(labels), rtol=1e-13)


def test_validation_error_names_group_and_row():
    x = CASES["closed_form"][1].copy()
    labels = draw_group_labels(x)
    x[row := np.flatnonzero(labels == "d")[3000]] = -1
    with pytest.warns(ef.FitWarning, match=rf"Group 'd': INVALID_DATA: Row {row} is outside"):
        ef.fit(named.Gamma(), x, groups=labels)
    with pytest.raises(ValueError, match="label of row 1 is missing"):
        ef.fit(named.Gamma(), [1, 2, 3], groups=pd.array(["a", None, "b"]))


def test_multi_column_and_numeric_group_labels():
    frame = pd.DataFrame({"a": [2, 1, 2, 1], "b": ["u", "v", "u", "u"]})
    assert ef.fit(named.Poisson(), [1, 2, 5, 4], groups=frame).group((2, "u")).params["rate"] == 3
    actual = ef.fit(named.Poisson(), [1, 2, 5, 8], groups=frame.a)
    assert actual.group(1).params["rate"] == actual[0].params["rate"] == 5
    assert repr(actual).splitlines()[2].split() == ["1", "2", "5"]


def test_grouped_summaries_merge_only_with_equal_groups():
    first, second, other = (ef.summarize(named.Poisson(), [1, 5], groups=list(g)) for g in ("ab", "ba", "ac"))
    assert ef.fit(named.Poisson(), first + second).group("b").params["rate"] == 3
    with pytest.raises(ValueError, match="different groups"):
        first + other


def test_grouped_fit_is_differentiable():
    labels = np.array([0] * 40 + [1] * 3 + [2] * 2)
    sum_means = lambda x: jnp.sum(ef.fit(named.Normal(), x, groups=labels).params["mu"])
    assert_allclose(jax.jit(jax.grad(sum_means))(rng.normal(size=45)), 1 / np.bincount(labels)[labels])


@pytest.mark.parametrize(
    "labels", [[-3, 0, 7], [-(2**63), 5, 2**63 - 1], np.int8([-128, 1, 127]), [0.5, 1, 2]]
)
def test_invalid_row_affects_only_its_group(labels):
    group_indices = rng.permutation(np.repeat([0, 1, 2], [5, 40, 9]))
    x = rng.poisson(4, len(group_indices)) + 1.0
    x[np.flatnonzero(group_indices == 1)[0]] = np.nan
    actual = ef.fit(named.Poisson(), x, groups=np.asarray(labels)[group_indices], throw=False)
    assert actual.groups.tolist() == list(labels)
    assert_allclose(actual.params["rate"], np.bincount(group_indices, x) / np.bincount(group_indices))


@pytest.mark.parametrize("family", [named.Gamma(), named.Normal()], ids=repr)
def test_weights_that_sum_to_zero_are_not_padding(family):
    weights = [[0, 0, 0], [1, -1, 0], [1, 2, 1]]
    summaries = ef.summarize(family, [1, 2, 4], weights)
    assert ef.fit(family, summaries, throw=False).ok.tolist() == [False, False, True]
    merged = ef.fit(family, summaries + ef.summarize(family, [3, 5]), throw=False)
    assert merged.ok.tolist() == [True, False, True]
    assert_allclose(merged.eta[0], ef.fit(family, [3, 5]).eta)
