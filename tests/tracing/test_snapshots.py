"""A family, a prior, a link and the argument of `expect` are snapshots of what their functions compute."""

import copy
import dataclasses
import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_allclose
from scipy import optimize, special

import expfam_jax as ef

from compilation import count_compilations

DIE, FACES, ROLLS = ef.Integers(1, 6), np.arange(1, 7), np.array([2, 3, 3, 4, 4, 4, 5, 6])
SCALES = np.array([0.1, 0.2])
center = 3


def compute_deviation(x):
    return (x - center) ** 2


@jax.jit
def compute_jitted_deviation(x):
    return (x - center) ** 2


def compute_scaled(x):
    return x * SCALES


def solve_eta(center):
    """Match the mean of (x - center)^2 on the die."""
    values, target = (FACES - center) ** 2, np.mean((ROLLS - center) ** 2)
    return optimize.brentq(lambda eta: special.softmax(eta * values) @ values - target, -5, 5, xtol=1e-14)


def get_structure(statistics):
    return jax.tree.structure(ef.Family(statistics, DIE))


@pytest.mark.parametrize("statistics", [compute_deviation, compute_jitted_deviation])
def test_changed_global_gives_new_fit(statistics, monkeypatch):
    first = ef.Family(statistics, DIE)
    assert_allclose(ef.fit(first, ROLLS).eta, -0.14046, atol=5e-6)
    monkeypatch.setitem(globals(), "center", 5)
    assert_allclose(ef.fit(ef.Family(statistics, DIE), ROLLS).eta, -0.11032, atol=5e-6)
    assert_allclose(first.statistics(FACES)[:, 0], (FACES - 3) ** 2)


def test_mutated_array_gives_new_fit_without_compiling():
    centers = np.array([3.0])
    statistics = lambda x: (x - centers) ** 2
    first = ef.Family(statistics, DIE)
    ef.fit(first, ROLLS).eta  # noqa: B018
    centers[0] = 5
    with count_compilations() as compilations:
        etas = [ef.fit(family, ROLLS).eta for family in (first, ef.Family(statistics, DIE))]
    assert_allclose(np.ravel(etas), [solve_eta(3), solve_eta(5)], rtol=1e-9)
    assert not compilations


def test_mutated_leaf_of_pytree_function_is_not_seen():
    centers = np.array([3.0])
    family = ef.Family(jax.tree_util.Partial(lambda centers, x: (x - centers) ** 2, centers), DIE)
    centers[0] = 5
    assert_allclose(family.statistics(1), [4])


def test_changed_attribute_of_bound_method_gives_new_fit():
    class Model:
        center = 3

        def compute_statistics(self, x):
            return (x - self.center) ** 2

    model = Model()
    for model.center in 3, 5:
        result = ef.fit(ef.Family(model.compute_statistics, DIE), ROLLS)
        assert_allclose(result.eta, solve_eta(model.center), rtol=1e-9)


@pytest.mark.slow
def test_every_kind_of_function_sees_changed_global(monkeypatch):
    uniform = ef.Family(lambda x: x, DIE)([0.0])
    prior = lambda eta: -50 * (eta[0] - center / 10) ** 2
    scale, unscale = lambda mean: jnp.log(mean) * center, lambda z: jnp.exp(z / center)
    eta_of_theta = lambda theta: theta * center
    plain_eta = ef.fit(uniform.family, ROLLS).eta[0]
    for value in 3, 5:
        monkeypatch.setitem(globals(), "center", value)
        deviations = (FACES - value) ** 2
        assert_allclose(uniform.expect(compute_deviation), deviations.mean())
        with_base = ef.Family(lambda x: x, DIE, compute_deviation)
        assert_allclose(with_base.log_partition([0.0]), special.logsumexp(deviations))
        eta = ef.fit(uniform.family, ROLLS, prior=prior).eta[0]
        score = ROLLS.sum() - len(ROLLS) * special.softmax(eta * FACES) @ FACES
        assert_allclose(score, 100 * (eta - value / 10), rtol=1e-7)
        assert_allclose(ef.Link(scale, unscale).mean(jnp.ones(1)), np.exp(1 / value))
        assert_allclose(
            ef.fit(ef.Curved(uniform.family, eta_of_theta), ROLLS, init=0.0).theta, plain_eta / value
        )


def test_equal_lambdas_compile_nothing():
    def use_new_lambdas():
        family = ef.Family(lambda x: [x, jax.nn.relu(x - 3)], DIE, lambda x: -jnp.log(x))
        result = ef.fit(family, ROLLS, prior=lambda eta: -eta @ eta)
        return result.eta, result.distribution.expect(lambda x: x**3)

    expected = use_new_lambdas()
    with count_compilations() as compilations:
        assert all(map(np.array_equal, use_new_lambdas(), expected))
    assert not compilations


def build_custom_jvp(slope):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return function


def build_custom_vjp(slope):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, cotangent: (slope * cotangent,))
    return lambda x: function(x)


@pytest.mark.parametrize(
    "build_statistics",
    [
        lambda k: lambda x: x**k,
        lambda k: lambda x: x + k * 1e-300,
        lambda k: lambda x: [x, x * x][k - 2],
        lambda k: lambda x: [x - jnp.sin(x), jnp.sin(x) - x][k - 2],
        lambda k: lambda x: jnp.array([x, 2 * x, 3 * x, 4 * x])[np.array([0, k])],
        lambda k: lambda x: jax.lax.fori_loop(0, k, lambda _, y: y * x, x),
        lambda k: lambda x: jax.lax.cond(x > 1, lambda: k * x, lambda: x),
        lambda k: lambda x: jax.jit(lambda y: y * np.arange(k, k + 2.0))(x),
        lambda k: lambda x: x * jax.random.normal(jax.random.key(k), 2),
        build_custom_jvp,
        build_custom_vjp,
    ],
)
def test_programs_are_shared_only_if_equal(build_statistics):
    first, second, third = (get_structure(build_statistics(k)) for k in (2, 2, 3))
    assert first == second != third


@dataclasses.dataclass(frozen=True)
class Deviation:
    centers: np.ndarray

    def __call__(self, x):
        return (x - self.centers) ** 2


@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_frozen_dataclass_with_array_field(convert):
    for value in 3.0, 5.0:
        statistics = Deviation(convert([value]))
        assert_allclose(ef.fit(ef.Family(statistics, DIE), ROLLS).eta, solve_eta(value), rtol=1e-9)
        joined = ef.features.polynomial(1) + Deviation(convert([value, 0]))
        assert_allclose(jax.jit(lambda joined: joined(1.0))(joined), [1, (1 - value) ** 2, 1])


def test_debug_print_in_statistics_on_spins():
    def compute_statistics(spins):
        jax.debug.print("")
        return spins[0] * spins[1]

    spins = np.ones((4, 17))
    spins[0, 0] = -1
    family = ef.Family(compute_statistics, ef.Spins(17))
    assert family._structured_integrand.structure is not None
    assert_allclose(ef.fit(family, spins).eta, np.arctanh(0.5))


@pytest.mark.parametrize("statistics", [compute_deviation, compute_jitted_deviation, compute_scaled, jnp.log])
def test_pickled_family_shares_its_program(statistics):
    family = ef.Family(statistics, DIE)
    ef.Family(lambda x: statistics(x), DIE)  # an equal function that does not pickle
    for restored in pickle.loads(pickle.dumps(jax.jit(lambda family: family)(family))), copy.deepcopy(family):
        assert jax.tree.structure(restored) == jax.tree.structure(family)
        assert_allclose(restored.statistics(2), np.ravel(statistics(2.0)))


def test_pickle_keeps_arrays_of_snapshot(monkeypatch):
    pickled = pickle.dumps(ef.Family(compute_scaled, DIE))
    monkeypatch.setitem(globals(), "SCALES", np.ones(2))
    assert_allclose(pickle.loads(pickled).statistics(1), [0.1, 0.2])


def test_pickle_refuses_changed_program(monkeypatch):
    monkeypatch.setitem(globals(), "center", 17)
    family = ef.Family(compute_deviation, DIE)
    pickled = pickle.dumps(family)
    monkeypatch.setitem(globals(), "center", 18)
    with pytest.raises(ValueError, match="compute_deviation computes something else"):
        pickle.loads(pickled)
    with pytest.raises(ValueError, match="statistics cannot be pickled: a variable"):
        pickle.dumps(family)


def test_closed_over_arrays_are_not_trained():
    family = ef.Family(compute_scaled, DIE)
    gradient = eqx.filter_grad(lambda family: family.log_partition(jnp.ones(2)))(family)
    assert optax.tree.norm(gradient) == 0


@pytest.mark.parametrize("decorate", [lambda function: function, jax.jit])
@pytest.mark.parametrize("modes", [(False, True, False), (True, False, True)])
def test_numpy_constant_in_both_precisions(modes, decorate):
    scales = np.array([0.1, 0.2])
    statistics = decorate(lambda x: jnp.exp(x * scales) @ scales + 0.1)
    with jax.enable_x64(modes[0]):
        family = ef.Family(statistics, DIE)
    compute = jax.jit(family.statistics)
    for x64 in modes:
        with jax.enable_x64(x64):
            values = [family.statistics(np.float32(1)), compute(np.float32(1))]
            assert {value.dtype.itemsize for value in values} == {8 if x64 else 4}
            assert_allclose(np.ravel(values), np.exp(scales) @ scales + 0.1, rtol=1e-14 if x64 else 1e-6)


def test_float32_family_in_scikit_learn_estimator():
    centers = np.array([3.1])
    with jax.enable_x64(False):
        family = ef.Family(lambda x: (x - centers) ** 2, DIE)
        for _ in range(2):
            assert_allclose(ef.fit(family, np.float32(ROLLS)).eta, solve_eta(3.1), rtol=1e-4)
            estimator = ef.sklearn.DensityEstimator(family).fit(ROLLS[:, None])
            expected = special.log_softmax(solve_eta(3.1) * (FACES - 3.1) ** 2)
            assert_allclose(estimator.score_samples(FACES[:, None]), expected, rtol=1e-11)


@pytest.mark.parametrize("is_traced", [False, True])
def test_float32_matrix_product_has_highest_precision(is_traced):
    def compute_statistics(weights, spins):
        weights = weights if is_traced else np.ones((2, 3), np.float32)
        return ef.Family(lambda spins: weights @ spins, ef.Spins(3)).statistics(spins)

    with jax.enable_x64(False):
        program = str(jax.make_jaxpr(compute_statistics)(jnp.ones((2, 3)), jnp.ones(3)))
    assert program.count("dot_general") == program.count("Precision.HIGHEST, Precision.HIGHEST") == 1


def test_log_prob_under_shard_map():
    distribution = ef.Family(compute_scaled, DIE)([1.0, -2.0])
    mesh, spec = jax.make_mesh((2,), ("rows",), axis_types=(AxisType.Auto,)), PartitionSpec("rows")
    shard = functools.partial(jax.shard_map, mesh=mesh, in_specs=spec, out_specs=spec)
    assert_allclose(shard(distribution.log_prob)(1.0 * FACES), special.log_softmax(-0.3 * FACES))
