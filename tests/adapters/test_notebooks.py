"""Results as HTML, as data frames and as pickles."""

import functools
import html.parser
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax import named

from named_cases import CASES

rng, KEY, NAME = np.random.default_rng(0), jax.random.key(0), "<script>a & b</script>"
x, rolls = rng.gamma(3, 2, 60), rng.integers(1, 4, 60)
DIE, EXPONENTIAL = ef.Family(jnp.ravel, ef.Integers(1, 6), names=[NAME]), named.Exponential()
FRAME, LABELS = pd.DataFrame({NAME: x}), np.array([NAME, "b"])[rolls % 2]
# The first seven results show NAME.
RESULTS = {
    "fit": lambda: ef.fit(DIE, rolls),
    "groups": lambda: ef.fit(EXPONENTIAL, np.where(LABELS == NAME, -x, x), groups=LABELS, throw=False),
    "glm": lambda: ef.glm(named.Poisson(), FRAME, rolls),
    "comparison": lambda: ef.compare({NAME: EXPONENTIAL, "b": named.Normal()}, x),
    "classifier": lambda: ef.fit_classifier(EXPONENTIAL, x, LABELS),
    "pursuit": lambda: ef.pursue(DIE, rolls),
    "bootstrap": lambda: ef.bootstrap(DIE, rolls, KEY, 20),
    "mixture": lambda: ef.fit_mixture(named.Poisson(), rolls**3, 2, key=KEY),
    "validation": lambda: ef.cross_validate(EXPONENTIAL, x, KEY),
    "goodness": lambda: ef.goodness_of_fit(EXPONENTIAL, x, KEY, 9),
    "evidence": lambda: ef.evidence(EXPONENTIAL, x, named.Gamma().from_params(shape=1, rate=1)),
    "reweighting": lambda: ef.reweight(x, [5.0]),
}
get_result = functools.cache(lambda kind: RESULTS[kind]())


@pytest.mark.slow
@pytest.mark.parametrize("kind", RESULTS)
def test_html_matches_text_and_escapes_user_names(kind):
    parser, words, tags = html.parser.HTMLParser(), [], set()
    parser.handle_data, parser.handle_starttag = words.append, lambda tag, _: tags.add(tag)
    parser.feed(get_result(kind)._repr_html_())
    assert tags <= {"div", "p", "table", "tr", "th", "td"}
    assert " ".join(words).split() == repr(get_result(kind)).split()
    assert (NAME in " ".join(words)) == (list(RESULTS).index(kind) < 7)


@pytest.mark.parametrize("kind", RESULTS)
def test_result_pickles_and_converts_to_pandas_and_polars(kind):
    copy, frame = pickle.loads(pickle.dumps(get_result(kind))), get_result(kind).to_frame()
    assert repr(copy) == repr(get_result(kind))
    pd.testing.assert_frame_equal(copy.to_frame("polars").to_pandas(), frame)


def test_batch_converts_to_long_format():
    data = rng.normal(size=(2, 3, 20))
    frame = ef.fit(named.Normal(), data).to_frame().set_index(["member_0", "member_1", "name"])
    assert_allclose(frame.loc[(1, 2, "sigma"), "estimate"], data[1, 2].std())
    assert_allclose(frame.loc[(0, 1, "mu"), "stderr"], data[0, 1].std() / 20**0.5)
    grouped = get_result("groups").to_frame().set_index("group")
    assert grouped.status.to_dict() == {NAME: "INVALID_DATA", "b": "OK"}
    slopes = ef.glm(named.Normal(), x[:20], data[0]).to_frame().query("name == 'x0'")
    assert_allclose(slopes.estimate, np.polyfit(x[:20], data[0].T, 1)[0])


FAMILIES = {name: case.family for name, case in CASES.items()} | {
    "features": ef.Family(ef.features.polynomial(2) + ef.features.fourier(1), ef.Real()),
    "spline": ef.Family(ef.features.spline([0, 1, 2]) + ef.features.indicator(edges=[0, 1]), ef.Positive()),
    "product": ef.Family(jnp.square, ef.Product(ef.Real(2), ef.Finite([1, 2]), ef.Sphere(2))),
    "derived": ef.independent(
        ef.fix(named.Normal(), {"x": 0.0}), ef.truncate(EXPONENTIAL, ef.Interval(0, 2))
    ),
    "networks": named.Potts(3, 3),
    "chain": named.MarkovChain(2, 3),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_family_survives_pickle_round_trip(name):
    copy = pickle.loads(pickle.dumps(FAMILIES[name]))
    expected, actual = jax.tree.leaves(FAMILIES[name]), jax.tree.leaves(copy)
    assert (type(copy), repr(copy), copy.names) == (
        type(FAMILIES[name]),
        repr(FAMILIES[name]),
        FAMILIES[name].names,
    )
    assert all(np.array_equal(a, b) for a, b in zip(expected, actual, strict=True))
