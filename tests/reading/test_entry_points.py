"""Each entry point with each container type. The families have closed forms, so little is compiled."""

import datetime
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import expfam_jax as ef

POISSON, NORMAL = ef.named.Poisson(), ef.named.Normal()
COUNTS, WEIGHTS = [1, 2, 3, 9, 5, 7], [2, 1, 1, 3, 1, 2]
LABELS, COVARIATE = [0, 0, 0, 1, 1, 1], [0, 1, 1, 3, 2, 4]
KEY = np.array([0, 1], np.uint32)  # This is a legacy key, as `jax.device_get` returns it.


def get_prior():
    return ef.named.Gamma().from_params(shape=2, rate=1)


# Each function takes x and weights, and returns an array.
ENTRY_POINTS = {
    "fit": lambda x, w: ef.fit(POISSON, x, weights=w).eta,
    "fit by groups": lambda x, w: ef.fit(POISSON, x, weights=w, groups=LABELS).eta,
    "fit of chunks": lambda x, w: ef.fit(POISSON, ef.Chunks([(x, w)])).eta,
    "summarize": lambda x, w: ef.summarize(POISSON, x, w).moments,
    "kl": lambda x, w: ef.kl(x, POISSON([1.0]), weights=w),
    "posterior": lambda x, w: ef.posterior(POISSON, x, get_prior(), weights=w).log_evidence,
    "evidence": lambda x, w: ef.evidence(POISSON, x, get_prior(), weights=w).value,
    "conjugate_prior": lambda x, w: ef.conjugate_prior(POISSON, x, weights=w).totals,
    "bootstrap": lambda x, w: ef.bootstrap(POISSON, x, KEY, 4, weights=w).eta,
    "cross_validate": lambda x, w: ef.cross_validate(POISSON, x, KEY, 2, weights=w).held_out,
    "fit_classifier": lambda x, w: ef.fit_classifier(POISSON, x, LABELS, weights=w).params["rate"],
    "glm response": lambda x, w: ef.glm(POISSON, COVARIATE, x, freq_weights=w).coef,
    "glm design": lambda x, w: ef.glm(POISSON, x, COVARIATE, freq_weights=w).coef,
    "reweight": lambda x, w: ef.reweight(x, [4.0], w).weights,
    "Finite": lambda x, w: ef.Finite(x, w).weights,
}
parametrize_entry_points = pytest.mark.parametrize("call", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


def create_masked_array(values):
    return np.ma.masked_equal([999 if value is None else value for value in values], 999)


# Each function takes a list, in which None is a missing value.
CONTAINERS = {
    "list": list,
    "masked array": create_masked_array,
    "list of masked entries": lambda values: list(create_masked_array(values)),
    "pandas": lambda values: pd.Series(values, list("fedcba"), float),
    "pandas nullable": lambda values: pd.Series(values, dtype="Int16"),
    "pandas arrow": lambda values: pd.Series(values, dtype="int32[pyarrow]"),
    "pandas frame": lambda values: pd.DataFrame({"a": values}, dtype="Float64"),
    "polars": pl.Series,
    "polars frame": lambda values: pl.DataFrame({"a": values}),
    "arrow": lambda values: pa.chunked_array([values[:2], values[2:]]),
    "arrow table": lambda values: pa.table({"a": values}),
}


@pytest.mark.slow
@parametrize_entry_points
def test_containers_give_the_result_of_arrays(call):
    expected = call(np.array(COUNTS, float), np.array(WEIGHTS, float))
    assert np.isfinite(expected).all()
    for name, container in CONTAINERS.items():
        assert_allclose(call(container(COUNTS), container(WEIGHTS)), expected, rtol=1e-12, err_msg=name)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::expfam_jax.FitWarning")
@parametrize_entry_points
def test_a_missing_value_gives_an_error_or_nan(call):
    def describe_result(x, weights):
        try:
            return "NaN" if np.isnan(call(x, weights)).any() else "a number"
        except (ValueError, ef.FitWarning) as error:
            return str(error)

    for name, container in CONTAINERS.items():
        for x, weights in (
            (container([1, None, *COUNTS[2:]]), WEIGHTS),
            (COUNTS, container([None, *WEIGHTS[1:]])),
        ):
            assert "nan" in describe_result(x, weights).lower().replace("finite", "nan"), name


@parametrize_entry_points
def test_different_indexes_raise(call):
    with pytest.raises(ValueError, match="different indexes"):
        call(pd.Series(COUNTS), pd.Series(WEIGHTS)[::-1])


FORWARD, BACKWARD = pd.Series(LABELS), pd.Series(LABELS)[::-1]


@pytest.mark.parametrize(
    "call",
    [
        lambda: ef.fit(POISSON, COUNTS, weights=FORWARD, groups=BACKWARD),
        lambda: ef.fit(POISSON, [FORWARD, BACKWARD], weights=FORWARD),
        lambda: ef.fit_classifier(POISSON, COUNTS, FORWARD, weights=BACKWARD),
        lambda: ef.glm(POISSON, FORWARD, [FORWARD, BACKWARD]),
        lambda: ef.glm_path(POISSON, COVARIATE, FORWARD, offset=BACKWARD),
        lambda: ef.maxent(POISSON, FORWARD.to_frame(), n=BACKWARD),
        lambda: ef.maxent(NORMAL, {"x": FORWARD, "x^2": BACKWARD}),
        lambda: NORMAL.from_params(mu=FORWARD, sigma=BACKWARD + 1),
        lambda: ef.pursue(NORMAL, FORWARD, weights=BACKWARD),
        lambda: ef.plot.qq(POISSON([1.0]), FORWARD, weights=BACKWARD),
        lambda: ef.fit_marginal(ef.named.Ising(2), FORWARD.to_frame(), hidden=1, weights=BACKWARD),
    ],
)
def test_every_pair_of_indexes_is_compared(call):
    with pytest.raises(ValueError, match="different indexes"):
        call()


def test_a_null_row_of_a_polars_array_column_is_missing():
    x = pl.Series([[1, 2], None], dtype=pl.Array(pl.Int64, 2))
    assert_array_equal(ef.Binary(2).encode(x), [[1, 2], [np.nan, np.nan]])


def test_masks_inside_lists_are_missing_values():
    masked = np.ma.masked_equal([1.0, 2, 3, -999, 5], -999)
    with pytest.warns(ef.FitWarning, match="Row 3 is NaN, missing"):
        assert not ef.fit(NORMAL, [masked, masked]).ok.any()
    assert_allclose(ef.fit(NORMAL, [masked, masked], weights=~masked.mask).params["mu"], [2.75, 2.75])
    assert np.isnan(ef.Complex().encode([masked * 1j])[0, 3]).all()
    assert_array_equal(ef.Spins(2).encode(np.ma.array([True, False])), [1, -1])
    assert_array_equal(ef.Spins(2).encode(pd.DataFrame([[True, False]], dtype="boolean")), [[1, -1]])


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_group_labels_are_read_from_every_container(container):
    assert_allclose(ef.fit(POISSON, COUNTS, groups=container(LABELS)).group(1).params["rate"], 7)
    labels = container([0, 0, None, 1, 1, 1])
    with pytest.raises(ValueError, match="In groups, the label of row 2 is missing"):
        ef.fit(POISSON, COUNTS, groups=labels)
    with pytest.raises(ValueError, match="In y, the label of row 2 is missing"):
        ef.fit_classifier(POISSON, COUNTS, labels)


@pytest.mark.parametrize(
    "labels", [[5, 2**63 + 1, 2**63 + 2], [0.5, 2**60, 2**60 + 1], [-1, 2**70, 2**70 + 1]], ids=str
)
def test_large_integer_labels_stay_distinct(labels):
    result = ef.fit(POISSON, COUNTS, groups=[*labels, *labels])
    assert result.groups.tolist() == labels
    assert_allclose([result.group(label).params["rate"] for label in labels], [5, 3.5, 5])


DAYS = np.array(["2024-01-01"] * 3 + ["2024-02-01"] * 3, "datetime64[D]")


@pytest.mark.parametrize(
    "labels",
    [
        DAYS.astype("datetime64[ns]"),
        DAYS.astype("datetime64[s]"),
        DAYS.tolist(),
        pd.Series(DAYS).astype("category"),
        pd.Series(DAYS).dt.tz_localize("UTC"),
        pl.Series(DAYS),
    ],
)
def test_time_labels_are_found_in_any_type(labels):
    result = ef.fit(POISSON, COUNTS, groups=labels)
    for label in result.groups[1], DAYS[3], pd.Timestamp("2024-02-01"), datetime.date(2024, 2, 1):
        assert_allclose(result.group(label).params["rate"], 7)
    assert result.to_frame("polars")["group"].dt.month().to_list() == [1, 2]
    with pytest.raises(KeyError, match="No group"):
        result.group(1)
    priors = {pd.Timestamp(DAYS[3]): 3, pd.Timestamp(DAYS[0]): 1}
    classifier = ef.fit_classifier(POISSON, COUNTS, labels, class_priors=priors)
    assert_allclose(classifier.distribution.weights, [0.25, 0.75])


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_several_label_columns_form_tuple_labels(create_frame):
    frame = create_frame({"day": DAYS.astype("datetime64[ns]"), "site": list("babaab")})
    result = ef.fit(POISSON, COUNTS, groups=frame)
    assert [site for _, site in result.groups] == list("abab")
    assert_allclose(result.params["rate"], [2, 2, 7, 7])
    assert_allclose(result.group((DAYS[3], "a")).n, 2)
    assert result.to_frame("polars")["group"].struct[1].to_list() == list("abab")


@pytest.mark.parametrize(
    "transfer", [jax.device_get, jax.jit(lambda tree: tree), lambda tree: pickle.loads(pickle.dumps(tree))]
)
def test_summaries_keep_their_groups(transfer):
    first, second, other = (
        transfer(ef.summarize(POISSON, [1, 5], groups=list(g))) for g in ("ab", "ba", "ac")
    )
    assert ef.fit(POISSON, first + second).group("b").params["rate"] == 3
    for add in lambda a, b: a + b, jax.jit(lambda a, b: a + b), jax.vmap(lambda a, b: a + b):
        with pytest.raises(ValueError, match="different groups"):
            add(first, other)
    for update in ef.fit, ef.posterior:
        with pytest.raises(ValueError, match="the prior has the groups"):
            update(POISSON, first, prior=ef.conjugate_prior(POISSON, other))


def test_a_slice_of_a_summary_has_no_groups():
    element = jax.tree.map(lambda leaf: leaf[1], ef.summarize(POISSON, [1, 5], groups=["a", "b"]))
    result = ef.fit(POISSON, element + ef.summarize(POISSON, [3]))
    assert (element.groups, result.groups, result.params["rate"]) == (None, None, 4)


DESIGN = pd.DataFrame({"a": COVARIATE, "b": WEIGHTS})
NAMED_ARGUMENTS = {
    "moments": (NORMAL.names, [1.0, 5.0], lambda value: ef.maxent(NORMAL, value).eta),
    "eta": (NORMAL.names, [1.0, -0.5], lambda value: NORMAL(value).mean()),
    "contrasts": (
        ["intercept", "a", "b"],
        [0.0, 1.0, -1.0],
        lambda value: ef.glm(POISSON, DESIGN, COUNTS).wald(value).statistic,
    ),
    "targets": ("ab", [2.0, 1.5], lambda value: ef.reweight(DESIGN, value).weights),
    "reweight penalty": (
        "ab",
        [0.0, 2.0],
        lambda value: ef.reweight(DESIGN, [2.0, 1.5], penalty=ef.ElasticNet(value, 0)).weights,
    ),
    "glm penalty": (
        "ab",
        [0.0, 2.0],
        lambda value: ef.glm(POISSON, DESIGN, COUNTS, penalty=ef.ElasticNet(value, 1)).coef,
    ),
}


@pytest.mark.parametrize(("names", "values", "call"), NAMED_ARGUMENTS.values(), ids=NAMED_ARGUMENTS)
def test_labeled_parameters_are_matched_by_name(names, values, call):
    expected, series = call(values), pd.Series(values, list(names))
    for value in series[::-1], series[::-1].to_dict(), pd.Series(values):
        assert_array_equal(call(value), expected)
    with pytest.raises(ValueError, match="'other' is unknown"):
        call(series.rename({names[0]: "other"}))


def test_init_is_matched_by_name():
    with pytest.raises(ValueError, match=r"init are named .*'intercept' is missing"):
        ef.glm(POISSON, DESIGN, COUNTS, init=pd.Series({"b": 0.0, "a": 0.0}))
    with pytest.raises(ValueError, match=r"init are named .*'mu' is unknown"):
        ef.fit(NORMAL, COUNTS, init=pd.Series({"mu": 0.0, "sigma": 1.0}))
    with pytest.raises(ValueError, match=r"init must be finite, but is \[ *1\. +nan\]"):
        ef.fit(NORMAL, COUNTS, init={"x^2": np.nan, "x": 1.0})


def test_value_counts_are_not_read_by_position():
    family = ef.Family(lambda x: x == jnp.arange(3), ef.Integers(0, 3))
    with pytest.raises(ValueError, match=r"moments are named \['2', '0', '1'\]"):
        ef.maxent(family, pd.Series([2, 2, 2, 0, 0, 1]).value_counts() / 7)


def test_a_classifier_reads_a_series_by_name():
    classifier = ef.fit_classifier(ef.independent(POISSON, POISSON), DESIGN, LABELS)
    assert_array_equal(classifier.log_odds(pd.Series({"b": 1, "a": 4})), classifier.log_odds([4, 1]))


@pytest.mark.parametrize(
    ("design", "message"),
    [
        (pd.DataFrame({"a": WEIGHTS, "g": pd.Categorical(COVARIATE)}), "column 'g' of X is categorical"),
        (pd.Series(COVARIATE, dtype="category"), "X is categorical"),
        (pa.table({"g": pa.array(COVARIATE).dictionary_encode()}), "column 'g' of X is categorical"),
        (pl.DataFrame({"a": WEIGHTS, "day": DAYS}), "column 'day' of X .* datetime64"),
        (pl.DataFrame({"a": np.ones(6), "gap": (DAYS - DAYS[0]).astype("m8[ms]")}), "'gap' .* timedelta64"),
        (pd.DataFrame({"a": WEIGHTS, "day": DAYS.tolist()}), "column 'day' of X .* datetime64"),
        (pl.DataFrame({"a": WEIGHTS, "site": list("babaab")}), "column 'site' of X .* of type str"),
        (DESIGN.set_axis(["a", "a"], axis=1), "2 columns called 'a'"),
        (DESIGN.set_axis([1, "1"], axis=1), "2 columns called '1'"),
        (DESIGN.set_axis(["a", "intercept"], axis=1), "column called 'intercept'"),
    ],
)
def test_ambiguous_design_columns_raise(design, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ef.glm(POISSON, design, COUNTS)


def test_vmap_over_empty_axis_raises():
    die = ef.Family(lambda x: x, ef.Integers(1, 6))
    with pytest.raises(ValueError, match="The batch is empty"):
        jax.vmap(lambda x: ef.fit(die, x).eta)(jnp.zeros((0, 5)))


def test_capitalized_intercept_column_keeps_its_name():
    result = ef.glm(POISSON, pa.table({"Intercept": COVARIATE}), COUNTS, freq_weights=WEIGHTS)
    assert list(result.params) == ["intercept", "Intercept"]
    assert_allclose(result.predict(pa.table({"Intercept": COVARIATE})), result.predict())


@pytest.mark.parametrize("x", [np.array(COUNTS)[:, None], [[count] for count in COUNTS]])
def test_a_column_vector_gets_a_message_with_its_shape(x):
    message = r"x has shape \(6, 1\), which is a batch of 6 data sets"
    for call in (
        ef.fit,
        lambda *args: ef.bootstrap(*args, KEY),
        lambda *args: ef.fit_mixture(*args, 2, key=KEY),
    ):
        with pytest.raises(ValueError, match=message):
            call(NORMAL, x)
    with pytest.warns(ef.FitWarning, match=message):
        assert_allclose(ef.fit(POISSON, x).params["rate"], COUNTS)
    assert "shape (6, 1)" in ef.fit(NORMAL, x, throw=False).message


@pytest.mark.parametrize("x", [np.array([1, 2, 4]), [1, 2.0, 4], pd.Series([1, 2, 4], dtype="UInt8")])
def test_float32_mode_accepts_exact_values(x):
    with jax.enable_x64(False):
        rate = np.asarray(ef.fit(POISSON, x, weights=[True, True, False]).params["rate"])
        large_mean = np.asarray(ef.summarize(NORMAL, np.asarray(x, np.int64) * 2**40).moments[0])
    assert rate.dtype == np.float32
    assert_allclose([rate, large_mean], [1.5, 7 / 3 * 2**40], rtol=1e-6)
