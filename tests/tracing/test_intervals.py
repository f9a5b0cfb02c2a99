"""Each interval rule encloses JAX's own values, and is tight on small cells."""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from jax.scipy import special, stats

import expfam_jax as ef
from expfam_jax.tracing.graph import Graph, Node
from expfam_jax.tracing.intervals.affine import LINEAR_OPERANDS
from expfam_jax.tracing.intervals.constants import compute_constant
from expfam_jax.tracing.intervals.extension import IntervalExtension, find_unsupported_primitives
from expfam_jax.tracing.intervals.functions import get_function
from expfam_jax.tracing.intervals.interval import Interval
from expfam_jax.tracing.intervals.rules import RULES

from compilation import count_compilations
from interval_cases import ELEMENTARY, PARTLY_BOUNDED, SPECIAL, build_composite_cases

SHAPE = (2, 3)
CELL_COUNT, POINT_COUNT, SEED = 2000, 6, 0
# JAX 0.10 sums three terms of an asymptotic series from -20 down.
TRUNCATION_ERRORS = {"log_ndtr": 1e-10}
# JAX 0.10 lacks these.
RECENT_FUNCTIONS = {"acospi", "asinpi", "atan2pi", "atanpi", "cosm1", "cospi", "sinpi", "tanpi"}
RECENT_FUNCTIONS |= {"erfcinv", "exp2m1", "fma", "fmuladd", "log2", "log2p1", "ndtri_exp"}
RECENT_FUNCTIONS |= {"one_minus_square", "polynomial"}


class Group(NamedTuple):
    build_cases: Callable[[], dict]
    has_extreme_magnitudes: bool
    ulps: int
    """The tolerance is this many times `eps * (abs(value) + floor)`."""
    floor: float


GROUPS = {
    "elementary": Group(ELEMENTARY.copy, True, 8, 0),
    "special": Group(SPECIAL.copy, True, 1024, 1),
    "composite": Group(build_composite_cases, False, 256, 1),
}


def draw_numbers(generator, shape, dtype, has_extreme_magnitudes):
    """Subnormal numbers are left out, since XLA flushes them to 0."""
    max_exponent = np.finfo(dtype).maxexp - 3 if has_extreme_magnitudes else 3
    kinds = [
        generator.uniform(0, 1, shape),
        generator.uniform(0, 8, shape),
        generator.integers(0, 9, shape) / 2,
        generator.choice([0, 1, np.inf], shape),
        2 ** generator.uniform(-max_exponent, max_exponent, shape),
        2 ** generator.uniform(-1, 1, shape) ** 3 * 60 if has_extreme_magnitudes else np.ones(shape),
    ]
    magnitudes = np.choose(generator.integers(0, len(kinds), shape), kinds)
    return (magnitudes * generator.choice([-1, 1, 1], shape)).astype(dtype)


def draw_cells(generator, dtype, has_extreme_magnitudes):
    """Return wide cells, narrow cells and single points, and points in each, with both endpoints."""
    draw = functools.partial(
        draw_numbers, generator, dtype=dtype, has_extreme_magnitudes=has_extreme_magnitudes
    )
    shape = (*SHAPE, CELL_COUNT)
    first = draw(shape)
    kinds = [draw(shape), first, first * (1 + 10 ** generator.uniform(-7, 0, shape)), first + 0.4]
    second = np.choose(generator.integers(0, len(kinds), shape), kinds).astype(dtype)
    low, high = np.minimum(first, second), np.maximum(first, second)
    shape = (POINT_COUNT, *shape)
    with np.errstate(invalid="ignore"):
        fraction = generator.uniform(size=shape)
        interior = np.nan_to_num(low * (1 - fraction) + high * fraction, posinf=np.inf, neginf=-np.inf)
    kinds = [low, high, interior, interior, draw(shape)]
    points = np.choose(generator.integers(0, len(kinds), shape), kinds).astype(dtype)
    points[0], points[1] = low, high
    return Interval(low, high), np.clip(points, low, high)


@functools.cache
def build_graph(group, dtype):
    cases = GROUPS[group].build_cases()
    return Graph(jax.make_jaxpr(lambda x: [f(x) for f in cases.values()])(np.zeros(SHAPE, dtype)))


@functools.cache
def build_enclosure(group, dtype, xp):
    """Return a function from cells to the bounds of each case of `group`, by name."""
    graph = build_graph(group, dtype)
    build = lambda: IntervalExtension(graph, graph.outputs, {}, xp, dtype)
    enclose = build() if xp is np else jax.jit(lambda x: build()(x))
    return lambda x: dict(zip(GROUPS[group].build_cases(), jax.tree.map(np.asarray, enclose(x)), strict=True))


@functools.cache
def build_reference(group, dtype):
    cases = GROUPS[group].build_cases()
    return jax.jit(jax.vmap(lambda x: {name: f(x) for name, f in cases.items()}, -1, -1))


def compute_tolerance(group, name, value, dtype):
    limits = np.finfo(dtype)
    magnitude = np.where(np.isfinite(value), np.abs(value), 0) + GROUPS[group].floor
    rounding_error = GROUPS[group].ulps * (float(limits.eps) * magnitude + float(limits.tiny))
    return rounding_error + TRUNCATION_ERRORS.get(name, 0) * magnitude


def clip_overflow(array, dtype):
    """XLA flushes a subnormal number to 0, whose reciprocal is then inf."""
    limit = 1 / float(np.finfo(dtype).tiny)
    return np.clip(np.asarray(array, float), -limit, limit)


# The composite cases take the longest to compile, so JAX encloses them in one precision.
SETTINGS = [
    pytest.param(group, xp, dtype, id=f"{group}-{xp.__name__}-{dtype.__name__}")
    for group, xp, dtype in itertools.product(GROUPS, (np, jnp), (np.float64, np.float32))
    if (group, xp, dtype) != ("composite", jnp, np.float32)
]


@pytest.fixture
def _set_precision(dtype):
    with jax.enable_x64(dtype is np.float64), np.errstate(all="ignore"):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("_set_precision")
@pytest.mark.parametrize(("group", "xp", "dtype"), SETTINGS)
def test_bounds_enclose_values(group, xp, dtype):
    cells, points = draw_cells(np.random.default_rng(SEED), dtype, GROUPS[group].has_extreme_magnitudes)
    enclose, failures = build_enclosure(group, dtype, xp), {}
    cases = list(zip(points, itertools.repeat(enclose(cells))))
    if xp is np:  # its rules compute one array if both bounds are the same object
        cases += [(x, enclose(Interval(x, x))) for x, _ in cases[:2]]
    for x, bounds in cases:
        for name, value in build_reference(group, dtype)(x).items():
            value, low, high = (clip_overflow(array, dtype) for array in (value, *bounds[name]))
            tolerance = compute_tolerance(group, name, value, dtype)
            is_outside = (value + tolerance < low) | (value - tolerance > high) | np.isnan(low + high)
            if is_outside.any():
                index = tuple(np.argwhere(is_outside)[0])
                point = x[..., index[-1]].tolist()
                failures[name] = f"{value[index]} at {point} is outside [{low[index]}, {high[index]}]"
    assert not failures, "\n".join(f"{name}: {message}" for name, message in failures.items())


@pytest.mark.usefixtures("_set_precision")
@pytest.mark.parametrize(("group", "xp", "dtype"), SETTINGS)
def test_bounds_shrink_to_the_value_at_a_point(group, xp, dtype):
    generator, half = np.random.default_rng(SEED), CELL_COUNT // 2
    x = np.concatenate([generator.uniform(*ends, (*SHAPE, half)) for ends in ((0.05, 0.95), (-4, 4))], -1)
    x, enclose, failures = x.astype(dtype), build_enclosure(group, dtype, xp), []
    at_point, narrow, wide = (enclose(Interval(x, x + dtype(width))) for width in (0, 1e-4, 1e-2))
    for name, value in build_reference(group, dtype)(x).items():
        value = np.asarray(value, float)
        is_checked = np.isfinite(value) & ((np.arange(CELL_COUNT) < half) | (name not in PARTLY_BOUNDED))
        error = np.maximum(*(np.abs(bound - value) for bound in at_point[name]))
        tolerance = compute_tolerance(group, name, value, dtype)
        narrow_width, wide_width = (
            np.quantile((a.high - a.low)[is_checked], 0.9, method="lower") for a in (narrow[name], wide[name])
        )
        if not np.all((error <= tolerance)[is_checked]):
            failures.append(f"{name}: error {np.max((error / tolerance)[is_checked])} times the tolerance")
        if not narrow_width <= wide_width / 20 < np.inf:
            failures.append(f"{name}: width {narrow_width} against {wide_width}")
    assert not failures, "\n".join(failures)


def test_every_rule_of_the_installed_jax_has_a_case():
    graphs = [build_graph(group, np.float64) for group in GROUPS]
    assert [find_unsupported_primitives(graph) for graph in graphs] == [()] * len(graphs)
    tested = {graph.nodes[index].name for graph in graphs for index in graph.find_descendants([0])}
    untested = (RULES.keys() | LINEAR_OPERANDS.keys()) - tested - {"iota"}  # which is always a constant
    absent = {name for name in untested if not any(hasattr(module, name) for module in (lax, special))}
    # JAX 0.10 traces these functions inline.
    inlined = {"betaln", "gamma", "i1", "ndtr", "ndtri"} if jax.__version_info__ < (0, 11) else set()
    assert untested - absent <= inlined
    assert absent <= RECENT_FUNCTIONS


@pytest.mark.parametrize("group", GROUPS)
def test_constants_fold_to_the_values_of_jax(group):
    x = np.random.default_rng(SEED).uniform(0.05, 0.95, (*SHAPE, CELL_COUNT))
    graph, expected = build_graph(group, np.float64), build_reference(group, np.float64)(x)
    with np.errstate(all="ignore"):
        actual = graph.evaluate(compute_constant, {0: x[..., 0]}, graph.outputs)
    for name, value in zip(GROUPS[group].build_cases(), actual, strict=True):
        assert value.dtype == expected[name].dtype, name
        if name != "acosh":  # outside the domain, a rule gives the limit and JAX gives NaN
            np.testing.assert_allclose(value, np.asarray(expected[name])[..., 0], 1e-12, 1e-14, err_msg=name)


def test_nodes_compute_the_values_and_gradients_of_their_program():
    names = ["scan", "reverse_scan", "cond", "switch", "solve", "set", "interp", "logsumexp", "network"]
    functions = [*map(build_composite_cases().get, names), *map(SPECIAL.get, ("dawsn", "erfcx", "log_ndtr"))]
    function = lambda x: sum(jnp.sum(f(x)) for f in functions) + jnp.hypot(x[0], 2).sum()
    x = np.random.default_rng(SEED).uniform(0.05, 0.95, SHAPE)
    graph = Graph(jax.make_jaxpr(function)(x))
    interpreted = lambda x: graph.evaluate(Node.compute, {0: x}, graph.outputs)[0]
    actual, expected = jax.jit(lambda x: [jax.value_and_grad(f)(x) for f in (interpreted, function)])(x)
    np.testing.assert_allclose(np.append(*actual), np.append(*expected), rtol=1e-12)


def enclose_points(function, x, *arrays):
    """Return the graph of `function`, and its bounds at the entries of the last axis of `x`."""
    graph = Graph(jax.make_jaxpr(function)(x[..., 0], *arrays))
    extension = IntervalExtension(graph, graph.outputs, dict(enumerate(arrays, 1)), np, np.float64)
    return graph, extension(Interval(x, x.copy()))[0]


@pytest.mark.parametrize(
    "function",
    [
        jax.grad(lambda x: jnp.hypot(x[0, 0], 2.0) + jnp.sinc(x[0, 1])),
        lambda x: jax.vjp(special.log_ndtr, -jnp.arange(3.0))[1](x[0])[0],
        lambda x: jax.jvp(lambda a: jnp.hypot(a, 2.0) + jnp.i0(a) + a % 0.3, (x[0],), (x[1],))[1],
        lambda x: jax.linear_transpose(jax.linearize(jnp.sinc, x[0])[1], x[0])(x[1])[0],
        lambda x: jax.vmap(jnp.remainder, (0, None))(x[0], x[1]),
        lambda x: jax.vmap(jnp.remainder, (0, 1))(x[:, :2], x[:, 1:]),
        lambda x: jax.vmap(jnp.searchsorted)(jnp.sort(x), x[::-1]),
        lambda x: jnp.hypot(x, x[0]),
    ],
    ids=["grad", "vjp", "jvp", "transpose", "unbatched", "other_axis", "batched_knots", "broadcast"],
)
def test_transformed_calls_are_not_mistaken_for_atomic_functions(function):
    x = np.random.default_rng(SEED).uniform(0.05, 0.95, (*SHAPE, 4))
    graph, bounds = enclose_points(function, x)
    assert find_unsupported_primitives(graph) == ()
    expected = jax.jit(jax.vmap(function, -1, -1))(x)
    np.testing.assert_allclose(bounds, [expected, expected], rtol=1e-10)


def test_a_user_function_with_the_name_of_an_atomic_function_is_inlined():
    @jax.jit
    def sinc(x):
        return x + 1

    np.testing.assert_array_equal(enclose_points(sinc, np.array([2.0]))[1], [[3], [3]])


def test_an_operation_without_a_rule_is_named_and_unbounded():
    function = lambda x: jnp.tanh(lax.while_loop(lambda a: a < 1, lambda a: a + 1, x))
    graph, bounds = enclose_points(function, np.array([0.5]))
    assert find_unsupported_primitives(graph) == ("while",)
    np.testing.assert_array_equal(bounds, [[-1], [1]])


def test_common_functions_are_bounded_without_compiling_or_importing_scipy(monkeypatch):
    knots, covariance = np.array([-2.0, 0.0, 0.3, 0.7, 3.0]), np.eye(3) + 0.3
    features = ef.features.polynomial(3), ef.features.fourier(2), ef.features.spline(knots)

    def function(x, covariance):
        vector = jnp.zeros(3).at[0].set(x).at[1:].add(x**2)
        values = [stats.multivariate_normal.logpdf(vector, knots[:3], covariance)]
        values += [jnp.linalg.solve(covariance, vector), jnp.linalg.inv(covariance) @ vector]
        values += [module.logpdf(x, 2.0) for module in (stats.cauchy, stats.gamma, stats.t, stats.vonmises)]
        values += [module.logpmf(4 * x, 4.0, 0.5) for module in (stats.binom, stats.nbinom)]
        values += [stats.beta.logpdf(x, 2.0, 3.0), stats.norm.logcdf(x), jax.nn.sigmoid(x), special.erf(x)]
        values += [feature(x) for feature in features]
        return sum(jnp.sum(jnp.asarray(value)) for value in values)

    expected = jax.jit(function)(0.25, covariance)
    get_function.cache_clear()
    monkeypatch.setitem(sys.modules, "scipy.special", None)
    with count_compilations() as compilations:
        graph, bounds = enclose_points(function, np.array([0.25]), covariance)
    assert not compilations
    assert find_unsupported_primitives(graph) == ()
    np.testing.assert_allclose(bounds, expected, rtol=1e-9)


@pytest.mark.parametrize("weights", [None, np.array([0.25, 0.0, 2.0])], ids=["plain", "weighted"])
def test_logsumexp_is_tight_on_wide_cells(weights):
    graph = Graph(jax.make_jaxpr(lambda x: special.logsumexp(x, 1, weights))(np.zeros(SHAPE)))
    low = np.array([[-3e4, 0, 2], [-np.inf, 7, -1e3]])
    cell = Interval(low[..., None], np.full((*SHAPE, 1), 1e4))
    (bounds,) = IntervalExtension(graph, graph.outputs, {}, np, np.float64)(cell)
    expected = [scipy.special.logsumexp(corner[..., 0], 1, weights) for corner in cell]
    np.testing.assert_allclose(np.squeeze(bounds), expected, rtol=1e-14)
