import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from expfam_jax import FitError, compare, named
from expfam_jax.formula import glm

rng, N, POISSON = np.random.default_rng(0), 60, named.Poisson()
TABLE = pd.DataFrame(
    {
        "y": rng.poisson(4, N),
        "a": rng.normal(size=N).round(3),
        "b": rng.random(N) < 0.5,
        "c": rng.choice(["north", "south", "west"], N),
        "year": rng.choice([2001, 2002], N),
        "t": rng.uniform(1, 3, N),
    }
)
FORMULA = "y ~ a * b + C(c) + C(year)"
NAMES = "intercept", "a", "b", "C(c)[T.south]", "C(c)[T.west]", "C(year)[T.2002]", "a:b"


def fit_statsmodels(table=TABLE):
    numbers = table.assign(b=table.b.astype(float))
    return smf.glm(FORMULA, numbers, family=sm.families.Poisson(), offset=np.log(table.t)).fit(tol=1e-12)


CONVERTERS = {
    "plain": lambda table: table,
    "nullable": lambda table: table.convert_dtypes(),
    "arrow": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda table: table.astype(object).assign(a=list(map(Decimal, table.a))),
    "unused levels": lambda table: table.assign(
        c=pd.Categorical(table.c, ["east", "north", "south", "west"])
    ),
    "small integers": lambda table: table.astype({"y": "uint8", "year": "int16"}),
    "shuffled index": lambda table: table.set_axis(rng.permutation(len(table)) // 2),
    "missing values in unused column": lambda table: table.assign(unused=np.nan),
    "polars": pl.from_pandas,
    "polars enum": lambda table: pl.from_pandas(table).cast(
        {"c": pl.Enum(["east", "north", "south", "west"])}
    ),
    "polars categorical": lambda table: pl.from_pandas(table).cast({"c": pl.Categorical}),
    "dict": lambda table: table.to_dict("list"),
}


@pytest.mark.parametrize("table_format", CONVERTERS)
def test_every_table_format_matches_statsmodels(table_format):
    result, expected = (
        glm(POISSON, f"{FORMULA} + offset(log(t))", CONVERTERS[table_format](TABLE)),
        fit_statsmodels(),
    )
    assert result.names == NAMES
    for name, value in result.params.items():
        assert_allclose(value, expected.params[name.replace("intercept", "Intercept")], rtol=1e-8)
    new_rows = TABLE[TABLE.c == "west"][:3]
    assert_allclose(
        result.predict(CONVERTERS[table_format](new_rows.drop(columns="y").assign(y=0))),
        expected.mu[new_rows.index],
    )


def test_offset_accepts_column_name_or_array():
    table, expected = TABLE.assign(exposure=np.log(TABLE.t)), fit_statsmodels()
    by_name, by_value = (
        glm(POISSON, FORMULA, table, offset=offset) for offset in ("exposure", table.exposure)
    )
    assert_allclose(by_name.predict(table.drop(columns="y")), expected.mu)
    assert_allclose(by_value.predict(table, offset=table.exposure), expected.mu)
    with pytest.raises(ValueError, match="new rows need theirs"):
        by_value.predict(table)
    with pytest.raises(ValueError, match="different indexes"):
        glm(POISSON, FORMULA, table, offset=table.exposure[::-1])


def test_quoted_names_dot_and_context_functions_give_same_fit():
    table = pd.DataFrame({"n/day": TABLE.y, "size (cm)": TABLE.a, 3: TABLE.t, "scale": TABLE.b})
    expected = smf.poisson("y ~ a + t + b", TABLE).fit(disp=False).llf
    terms = '`size (cm)` + I(2 * Q("3")) + scale', "twice(`size (cm)`) + `3` + I(~scale)", "."
    for right_side in terms:
        assert_allclose(
            glm(POISSON, f"`n/day` ~ {right_side}", table, context={"twice": lambda x: 2 * x}).loglik,
            expected,
        )


def test_r_style_formulas_match_statsmodels_aic():
    table = TABLE.rename(columns={"t": "time.days"})
    fits = {
        right_side: glm(POISSON, f"y ~ {right_side}", table)
        for right_side in ("log(time.days)", "factor(year)")
    }
    expected = [
        smf.poisson(f"y ~ {right_side}", TABLE).fit(disp=False).aic for right_side in ("np.log(t)", "C(year)")
    ]
    assert_allclose(compare(fits).scores, expected)


def test_pickled_result_keeps_spline_knots():
    result = pickle.loads(pickle.dumps(glm(POISSON, "y ~ bs(a, df=4) + c - 1", TABLE)))
    assert "intercept" not in result.names
    assert_allclose(result.predict(TABLE[5:9]), result.predict()[5:9])
    assert_allclose(result.distribution(TABLE[5:9]).mean(), result.predict()[5:9])


@pytest.mark.parametrize("table_format", ["plain", "nullable", "arrow", "polars"])
def test_missing_values_are_reported_or_dropped(table_format):
    table = TABLE.assign(a=TABLE.a.mask(TABLE.index == 7), c=TABLE.c.mask(TABLE.index == 9))
    table = CONVERTERS[table_format](table.assign(b=TABLE.b.astype(object).mask(TABLE.index == 9, None)))
    with pytest.raises(ValueError, match="'a' is missing in 1 of 60 rows, first in row 7; 'b' is missing"):
        glm(POISSON, FORMULA, table)
    result = glm(POISSON, FORMULA, table, missing="drop", offset=np.log(TABLE.t.to_numpy()))
    assert result.dropped_rows.tolist() == [7, 9]
    assert "dropped for missing values: 2" in repr(result)
    assert_allclose(result.loglik, fit_statsmodels(TABLE.drop([7, 9])).llf)
    assert np.flatnonzero(np.isnan(result.predict(table, offset=0))).tolist() == [7, 9]


def test_error_reports_row_index_in_original_table():
    table = TABLE.assign(a=TABLE.a.mask(TABLE.index == 2), y=TABLE.y.mask(TABLE.index == 30, -1))
    with pytest.raises(FitError, match="In row 30"):
        glm(POISSON, "y ~ a", table, missing="drop")


def test_text_response_is_encoded_as_classes():
    table = TABLE.assign(b=np.where(TABLE.b, "yes", "no"))
    result = glm(named.Bernoulli(), "b ~ 1", table)
    assert result.levels == ["no", "yes"]
    assert_allclose(result.predict(table[:1]), TABLE.b.mean())
    assert_allclose(glm(named.Categorical(3), "c ~ 1", table).predict()[0], table.groupby("c").size() / N)


TEXT = TABLE.a.astype(str).mask(TABLE.index == 4, "n/a")


@pytest.mark.parametrize(
    ("formula", "changes", "message"),
    [
        ("y ~ a", {"a": TEXT}, "'a' holds text where numbers belong: 'n/a' in row 4"),
        ("y ~ a", {"a": TABLE.a.astype(str).str.replace(".", ",")}, "'a' holds text"),
        ("y ~ log(c)", {}, "'c' holds text"),
        ("c ~ a", {}, "'c' holds text"),
        ("y ~ log(a)", {}, r"log\(a\) is nan in row \d"),
        ("y ~ day", {"day": pd.date_range("2020", periods=N)}, "'day' holds times"),
        ("y ~ aa", {}, "has no column 'aa'"),
        ("y ~ np.sqrt(tt)", {}, "has no column 'tt'"),
        ("y + t ~ a", {}, "gives the columns"),
        ("y ~ I(a^2)", {}, r"For a power, write \*\*"),
        ("a + b", {}, "must have the form"),
        ("y ~ a +* b", {}, "cannot be read"),
    ],
)
def test_invalid_table_or_formula_raises(formula, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        glm(POISSON, formula, TABLE.assign(**changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"c": "east"}, r"C\(c\) has a level that the fit did not see: 'east'"),
        ({"year": 1999}, r"C\(year\) has a level .*1999"),
        ({"c": 3}, r"C\(c\) has a level"),
        ({"a": TEXT}, "'a' holds text"),
        ({"a": np.nan}, "'a' is missing"),
    ],
)
def test_invalid_new_table_raises(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        glm(POISSON, FORMULA, TABLE).predict(TABLE.assign(**changes))
