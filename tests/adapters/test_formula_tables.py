"""A table in any format gives the fit of plain float columns, or an error that names the cause."""

import datetime
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from expfam_jax import ElasticNet, named
from expfam_jax.formula import design, glm

rng, N, NORMAL = np.random.default_rng(1), 60, named.Normal()
TABLE = pd.DataFrame(
    {
        "x": rng.normal(size=N),
        "w": rng.uniform(1, 2, N),
        "a": rng.random(N) < 0.5,
        "b": rng.random(N) < 0.5,
        "age": rng.uniform(1, 90, N),
        "g": rng.choice(["low", "mid", "high"], N),
    }
)
TABLE["y"] = 2 * TABLE.x * TABLE.w + rng.normal(size=N) / 10
SORTED, NEW = TABLE.sort_values("x"), TABLE.nlargest(4, "x")
x, w, y = (TABLE[name].to_numpy() for name in "xwy")
a, b = (TABLE[name].to_numpy(float) for name in "ab")


def assert_least_squares(result, *columns, rows=slice(None)):
    """Check `coef` against NumPy, and return the expected fitted values."""
    matrix = np.column_stack([np.ones(N), *columns])
    expected = np.linalg.lstsq(matrix[rows], y[rows])[0]
    assert_allclose(result.coef, expected, rtol=1e-8)
    return matrix @ expected


def mask_row(values, row=3):
    return np.ma.masked_equal(np.where(np.arange(N) == row, -999, values), -999)


def test_a_masked_entry_is_missing():
    table = {"x": np.ma.masked_equal([1.0, 2, 3, -999, 5], -999), "y": [1, 2, 2, 4, 5]}
    with pytest.raises(ValueError, match="'x' is missing in 1 of 5 rows, first in row 3"):
        glm(NORMAL, "y ~ x", table)
    result = glm(NORMAL, "y ~ x", table, missing="drop")
    assert_allclose(result.coef, np.polyfit([1, 2, 3, 5], [1, 2, 2, 5], 1)[::-1])
    assert np.isnan(result.predict(table)).tolist() == [False, False, False, True, False]


@pytest.mark.parametrize(
    ("formula", "changes", "options"),
    [
        ("y ~ x", {"y": mask_row(y)}, {}),
        ("y ~ I(v)", {}, {"context": {"v": mask_row(x)}}),
        (
            "y ~ mask_value(x)",
            {},
            {"context": {"mask_value": lambda v: np.ma.masked_equal(v.to_numpy(), x[3])}},
        ),
        ("y ~ x", {}, {"var_weights": mask_row(np.ones(N))}),
        ("y ~ x", {}, {"offset": mask_row(np.zeros(N))}),
    ],
)
def test_a_mask_drops_its_row_from_any_argument(formula, changes, options):
    result = glm(NORMAL, formula, {"x": x, "y": y} | changes, missing="drop", **options)
    assert result.dropped_rows.tolist() == [3]
    assert_least_squares(result, x, rows=np.arange(N) != 3)


def test_series_with_different_indexes_are_not_paired_by_position():
    with pytest.raises(ValueError, match="the column 'y' and the column 'x' have different indexes"):
        glm(NORMAL, "y ~ x", {"x": SORTED.x, "y": TABLE.y})
    table = {"x": SORTED.x, "y": SORTED.y, "unused": TABLE.w}
    with pytest.raises(ValueError, match="the argument var_weights have different indexes"):
        glm(NORMAL, "y ~ x", table, var_weights=TABLE.w)
    result = glm(NORMAL, "y ~ x", table, offset=0 * SORTED.w)
    assert_least_squares(result, x)
    with pytest.raises(ValueError, match="table and offset have different indexes"):
        result.predict(table, offset=TABLE.w)


@pytest.mark.parametrize("term", ["I(x * v)", "np.where(x < 9, x * np.asarray(v), 0)", "x:v"])
@pytest.mark.parametrize("table", [SORTED, dict(SORTED.items())], ids=["frame", "dict"])
def test_a_series_in_context_is_aligned_with_the_table(term, table):
    longer = pd.concat([TABLE.w, pd.Series([5.0], [N])])
    for values in TABLE.w, longer, SORTED.w.to_numpy(), SORTED.w.tolist():
        result = glm(NORMAL, f"y ~ {term}", table, context={"v": values})
        expected = assert_least_squares(result, x * w)
    assert_allclose(result.predict(NEW.assign(v=NEW.w)), expected[NEW.index])
    with pytest.raises(ValueError, match="the new table needs a column 'v'"):
        result.predict(TABLE)


@pytest.mark.parametrize(
    ("term", "context"),
    [
        ("I(x * v)", {"v": TABLE.w.set_axis(range(1, N + 1))}),
        ("I(x * v)", {"v": TABLE.w[:-1]}),
        ("I(x * other.w)", {"other": TABLE}),
        ("log(other['w'])", {"other": TABLE}),
        ("f(x)", {"f": lambda column: column * TABLE.w}),
    ],
)
def test_unalignable_pandas_objects_in_context_raise(term, context):
    with pytest.raises(ValueError, match="pairing of their rows is ambiguous"):
        glm(NORMAL, f"y ~ {term}", SORTED, context=context)


def test_context_may_hold_equal_indexes_lookup_tables_and_functions_that_reset_the_index():
    assert_least_squares(glm(NORMAL, "y ~ I(x * other.w)", SORTED, context={"other": SORTED}), x * w)
    table = SORTED.assign(key=N - 1 - SORTED.index)
    assert_least_squares(glm(NORMAL, "y ~ I(key.map(v))", table, context={"v": TABLE.w}), w[::-1])
    result = glm(NORMAL, "y ~ f(x)", SORTED, context={"f": lambda column: pd.Series(column.to_numpy() ** 3)})
    assert_allclose(result.predict(NEW), assert_least_squares(result, x**3)[NEW.index])


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(a + b)", a + b),
        ("I(-a)", -a),
        ("I(a - b)", a - b),
        ("I(a * b + a)", a * b + a),
        ("I((x > 0) + (w > 1.5))", 1.0 * (x > 0) + (w > 1.5)),
        ("np.add(a, b)", a + b),
        ("exp(a)", np.exp(a)),
        ("I(~a & b)", (1 - a) * b),
        ("np.where(a | b, x, 0)", np.maximum(a, b) * x),
        ("C(a)", a),
    ],
)
def test_booleans_are_0_and_1_in_arithmetic(term, expected):
    result = glm(NORMAL, f"y ~ {term}", TABLE)
    fitted = assert_least_squares(result, expected)
    for table in TABLE.convert_dtypes(), pl.from_pandas(TABLE), TABLE.assign(a=a, b=b):
        assert_allclose(result.predict(table), fitted)


@pytest.mark.parametrize(
    "term",
    [
        "C(pd.cut(age, [0, 30, 60]))",
        "pd.cut(age, [-5, 0, 30, 60])",
        "C((age // 30).map({0: 1, 1: 2}))",
        "I((age // 30).map({0: 0, 1: 1}))",
        "np.where(age > 60, None, np.where(age > 30, 'old', 'new'))",
    ],
)
def test_null_computed_by_term_is_missing(term):
    formula, is_old = f"y ~ {term} + center(x)", (TABLE.age > 60).to_numpy()
    with pytest.raises(ValueError, match=f"is missing in {is_old.sum()} of 60 rows"):
        glm(NORMAL, formula, TABLE, context={"pd": pd})
    result = glm(NORMAL, formula, TABLE, context={"pd": pd}, missing="drop")
    assert result.dropped_rows.tolist() == np.flatnonzero(is_old).tolist()
    fitted = assert_least_squares(result, TABLE.age > 30, x - x[~is_old].mean(), rows=~is_old)
    assert_allclose(result.predict(TABLE), np.where(is_old, np.nan, fitted))


def to_dictionary(column, levels):
    return pa.DictionaryArray.from_arrays(pd.Categorical(column, levels).codes, levels)


CATEGORICALS = {
    "pandas": pd.Categorical,
    "arrow in pandas": lambda *args: pd.Series(pd.arrays.ArrowExtensionArray(to_dictionary(*args))),
    "arrow": to_dictionary,
    "polars": lambda column, levels: pl.Series(column.astype(str)).cast(pl.Enum(list(map(str, levels)))),
}


@pytest.mark.parametrize("convert", CATEGORICALS.values(), ids=CATEGORICALS)
def test_categories_keep_their_order_and_are_levels(convert):
    dose, answer = TABLE.g.map({"low": 30, "mid": 10, "high": 20}), TABLE.a.map({True: "no", False: "yes"})
    table = {"answer": convert(answer, ["yes", "no"]), "dose": convert(dose, [99, 30, 10, 20])}
    result = glm(named.Bernoulli(), "answer ~ dose", table)
    assert (result.levels, result.names) == (["yes", "no"], ("intercept", "dose[T.10]", "dose[T.20]"))
    expected = sm.Logit(a, np.column_stack([np.ones(N), dose == 10, dose == 20])).fit(disp=False)
    assert_allclose(result.coef, expected.params, rtol=1e-7)
    assert_allclose(result.predict({"dose": convert(dose, [10, 20, 30])}), expected.predict(), rtol=1e-7)


def test_arrow_table_keeps_category_codes_in_predict():
    table = TABLE.assign(g=pd.Categorical(TABLE.g, ["low", "mid", "high"]))
    result = glm(NORMAL, "y ~ I(g.cat.codes)", pa.Table.from_pandas(table))
    fitted = assert_least_squares(result, table.g.cat.codes)
    assert_allclose(result.predict({"g": ["high"]}), fitted[TABLE.g == "high"][0])


DATES = [datetime.date(2020, 1, 1) + datetime.timedelta(days) for days in range(N)]


@pytest.mark.parametrize(
    "column",
    [
        DATES,
        pd.Series(DATES),
        pd.Series(DATES, dtype="date32[pyarrow]"),
        pl.Series(DATES),
        pd.Series(pd.to_datetime(DATES)).dt.tz_localize("Asia/Tokyo"),
    ],
    ids=["list", "objects", "arrow", "polars", "time zone"],
)
def test_dates_are_neither_numbers_nor_levels(column):
    table = {"y": y, "day": column}
    for term in "day", "I(day - day.min())", "I(day.dt.date)":
        with pytest.raises(TypeError, match="holds times"):
            glm(NORMAL, f"y ~ {term}", table)
    assert_least_squares(glm(NORMAL, "y ~ I(day.dt.day_of_year)", table), np.arange(1, N + 1))
    result = glm(NORMAL, "y ~ I((day - day.min()).dt.days)", table)
    assert_allclose(result.predict({"day": column[50:]}), assert_least_squares(result, np.arange(N))[50:])


def test_dates_as_numeric_column_or_offset_raise():
    with pytest.raises(TypeError, match="'x' holds times"):
        glm(NORMAL, "y ~ x", TABLE).predict({"x": DATES})
    with pytest.raises(TypeError, match="'the argument offset' holds times"):
        glm(NORMAL, "y ~ x", TABLE, offset=DATES)


@pytest.mark.parametrize(
    "name", ["Intercept", "offset", "offset(t)", "1", "C", "I", "log", "class", "x:w", "y.old", "größe"]
)
def test_no_column_name_has_a_special_meaning(name):
    table = pd.DataFrame({"y": y, name: w, "x": x})
    for right_side in ".", f"`{name}` + x":
        result = glm(NORMAL, f"y ~ {right_side}", table)
        assert result.names == ("intercept", name, "x")
        assert_allclose(result.predict(table), assert_least_squares(result, w, x))
    result = glm(NORMAL, f"y ~ log(`{name}`) + I(x) + offset(0 * `{name}`)", table)
    assert_least_squares(result, np.log(w), x)


@pytest.mark.parametrize("left_side", ["y.new", "center(y.new)", "Q('y.new')", "I(y.new + 0)"])
def test_a_dot_excludes_the_response(left_side):
    assert glm(NORMAL, f"{left_side} ~ .", {"y.new": y, "y": x}).names == ("intercept", "y")


@pytest.mark.parametrize(
    ("formula", "table", "message"),
    [
        ("y ~ intercept", TABLE.assign(intercept=w), "2 coefficients called 'intercept'"),
        ("y ~ x:w + `x:w`", TABLE.assign(**{"x:w": y}), "2 coefficients called 'x:w'"),
        ("y ~ x", TABLE.rename(columns={"w": "x"}), "has 2 columns called 'x'"),
        ("y ~ .", TABLE.rename(columns={"w": "x"}), "has 2 columns called 'x'"),
        ("y ~ offset(w):x", TABLE, r"cannot be part of the term offset\(w\):x"),
        ("y ~ x * offset(w)", TABLE, r"cannot be part of the term x:offset\(w\)"),
        ("y ~ log(offset(w))", TABLE, "cannot be part of the term"),
        ("y ~ x - offset(w)", TABLE, "subtracts an offset"),
        ("y + offset(w) ~ x", TABLE, "offset on the left"),
        ("y ~ C(g, levels=['low', 'mid'])", TABLE, "not in levels: 'high'"),
        ("y ~ sqrt(w)", TABLE, "the function 'sqrt' is unknown"),
    ],
)
def test_ambiguous_formula_raises(formula, table, message):
    with pytest.raises(ValueError, match=message):
        glm(NORMAL, formula, table)


def test_a_penalty_is_matched_to_the_coefficients_by_name():
    penalty = ElasticNet(pd.Series({"w": 1e3, "x": 0.0}), 1.0)
    assert_allclose(glm(NORMAL, "y ~ x + w", TABLE, penalty=penalty).coef, [*np.polyfit(x, y, 1)[::-1], 0])


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(x - x.mean())", x - x.mean()),
        ("I(center(x) + center(x)**2)", x - x.mean() + (x - x.mean()) ** 2),
        ("I(Solar.R * center(Solar.R))", w * (w - w.mean())),
        ("I(scale(x) * scale(x))", (x - x.mean()) ** 2 / x.var(ddof=1)),
        ("I(x / np.std(x) / len(x))", x / x.std() / N),
        ("I(x > np.median(x))", x > np.median(x)),
        ("np.digitize(x, np.quantile(x, [0.3, 0.6]))", np.digitize(x, np.quantile(x, [0.3, 0.6]))),
        ("I(x - g.map(x.groupby(g).mean()))", x - TABLE.x.groupby(TABLE.g).transform("mean")),
        ("I(x.map(lambda value: max(value, 0)))", np.maximum(x, 0)),
    ],
)
def test_predict_uses_the_state_of_the_fit(term, expected):
    table = TABLE.rename(columns={"w": "Solar.R"})
    result = pickle.loads(pickle.dumps(glm(NORMAL, f"y ~ {term}", table)))
    assert_allclose(result.predict(table.loc[NEW.index]), assert_least_squares(result, expected)[NEW.index])


@pytest.mark.parametrize(
    "right_side",
    [
        "poly(x, 2)",
        "cr(x, df=3) - 1",
        "C(g, Sum)",
        "C(g, levels=['mid', 'low', 'high'])",
        "hashed(age // 10, levels=2) - 1",
        "x + offset(w - w.mean())",
    ],
)
def test_predict_reproduces_the_transforms_of_formulaic(right_side):
    result = glm(NORMAL, f"y ~ {right_side}", TABLE)
    assert_allclose(result.predict(NEW[:1]), result.predict()[NEW.index[:1].to_numpy()])


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(x.rank())", TABLE.x.rank()),
        ("np.cumsum(x)", np.cumsum(x)),
        ("np.arange(len(x))", np.arange(N)),
        ("pd.qcut(x, 2)", x > np.median(x)),
        ("demean(x)", x - x.mean()),
        ("winsorize(x)", np.minimum(x, np.quantile(x, 0.99))),
    ],
)
def test_predict_rejects_term_that_depends_on_other_rows(term, expected):
    context = {
        "pd": pd,
        "demean": lambda v: v - v.mean(),
        "winsorize": lambda v: v.clip(None, v.quantile(0.99)),
    }
    result = glm(NORMAL, f"y ~ {term}", TABLE, context=context)
    assert_allclose(result.predict(), assert_least_squares(result, expected))
    with pytest.raises(ValueError, match="its value in a row depends on the other rows"):
        result.predict(NEW)


def test_a_lag_drops_its_first_row_and_does_not_skip_dropped_rows():
    assert_least_squares(glm(NORMAL, "y ~ lag(x)", TABLE, missing="drop"), np.roll(x, 1), rows=slice(1, None))
    with pytest.raises(ValueError, match=r"lag\(x\) depends on the order of the rows"):
        glm(NORMAL, "y ~ lag(x)", {"x": x, "y": mask_row(y)}, missing="drop")


def test_context_may_hold_unused_objects():
    result = pickle.loads(pickle.dumps(glm(NORMAL, "y ~ I(x * v)", TABLE, context=globals() | {"v": w})))
    assert_least_squares(result, x * w)


def test_mutating_context_does_not_change_predictions():
    powers = np.array([3])
    by_value = glm(NORMAL, "y ~ I(x ** powers)", TABLE, context={"powers": powers})
    by_closure = glm(NORMAL, "y ~ f(x)", TABLE, context={"f": lambda column: column**powers})
    powers[0] = 2
    assert_allclose(by_value.predict(TABLE), assert_least_squares(by_value, x**3))
    with pytest.raises(ValueError, match="depends on state that has changed"):
        by_closure.predict(TABLE)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ .", "gives 40,398 columns.* largest term is id, with 40,000 levels"),
        ("y ~ C(u) * C(v)", r"gives 40,000 columns.* largest term is C\(u\):C\(v\)"),
        ("C(id) ~ u", "gives 40,000 columns"),
    ],
)
def test_too_many_columns_raise_before_matrix_is_built(formula, message):
    index = np.arange(40_000)
    levels = {"u": pd.Categorical(index // 200), "v": pd.Categorical(index % 200)}
    table = {"y": index, "id": [f"row {i}" for i in index], **levels}
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            glm(NORMAL, formula, table)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50e6


def test_matrix_larger_than_memory_raises(monkeypatch):
    monkeypatch.setattr(design, "_get_physical_memory", lambda: 5000)
    with pytest.raises(ValueError, match="gives 6 columns, which for 60 rows need"):
        glm(NORMAL, "y ~ g * x", TABLE)
