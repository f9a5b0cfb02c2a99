import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

from families import bimodal, die, quartic
from reference import load

DICE = load("dice")
FACES = np.arange(1, 7)
SOLVERS = {
    "newton": ef.newton(),
    "gis": ef.gis(),
    "sgd": optax.sgd(0.1),
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
}


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)
def test_each_solver_matches_brandeis_dice(solver):
    expected = DICE["brandeis_dice"]["expected"]
    result = ef.maxent(die, [4.5], solver=solver, history=True)
    assert result.ok
    assert_allclose(result.eta, expected["eta"], rtol=1e-9)
    assert_allclose(result.distribution.prob(FACES), expected["probabilities"], rtol=1e-9)
    assert_allclose(result.distribution.entropy(), expected["entropy"], rtol=1e-9)
    # The solver itself converged, before the final Newton step of `minimize`.
    assert result.history.eta.shape == (result.steps, 1)
    assert_allclose(result.history.eta[-1], expected["eta"], atol=1e-5)
    assert_allclose(result.history.objective[-1], expected["entropy"], atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [ef.newton(), ef.gis()], ids=["newton", "gis"])
def test_fit_matches_wolf_dice(solver):
    inputs, expected = DICE["wolf_dice"]["inputs"], DICE["wolf_dice"]["expected"]
    statistics = jnp.array(inputs["features"]).T
    result = ef.fit(
        ef.Family(lambda face: statistics[face - 1], ef.Integers(1, 6)),
        FACES,
        weights=inputs["counts"],
        solver=solver,
    )
    assert_allclose(result.eta, expected["eta"], rtol=1e-9)
    assert_allclose(result.distribution.entropy(), expected["entropy"], rtol=1e-10)
    statistic = 2 * result.n * ef.kl(FACES, result.distribution, weights=inputs["counts"])
    assert_allclose(
        [statistic, stats.chi2(3).sf(statistic)], [expected["two_n_delta_h"], expected["p_value"]], rtol=1e-8
    )


def test_iterative_scaling_never_lowers_the_likelihood():
    family = ef.Family(ef.features.polynomial(2), ef.Interval(0, 1))
    result = ef.maxent(family, [0.3, 0.15], solver=ef.gis(), history=True)
    assert result.ok
    assert result.steps > 10
    assert np.all(np.diff(result.history.objective) <= 1e-14)


@pytest.mark.slow
def test_lbfgs_matches_newton_on_collinear_statistics():
    x = 70 + 6 * bimodal(200)
    assert_allclose(ef.fit(quartic, x, solver=optax.lbfgs()).eta, ef.fit(quartic, x).eta, rtol=1e-8)


def test_step_limit_raises_fit_error():
    with pytest.raises(ef.FitError, match=r"STEP_LIMIT.* after 3 steps"):
        ef.maxent(die, [4.5], solver=optax.sgd(0.01), max_steps=3)


def test_solver_starts_at_distant_init_and_converges():
    result = ef.maxent(die, [4.5], init=[-40.0], history=True)
    assert_allclose(result.history.eta[0], -40)
    assert_allclose(result.eta, DICE["brandeis_dice"]["expected"]["eta"])


def test_newton_backtracks_into_the_domain():
    def compute_value(x):
        return jnp.sum(x - jnp.log(x))

    solver, x = ef.newton(), jnp.array([5.0, 0.1])
    state = solver.init(x)
    for _ in range(20):
        updates, state = solver.update(
            jax.grad(compute_value)(x), state, x, value=compute_value(x), value_fn=compute_value
        )
        x = optax.apply_updates(x, updates)
    assert_allclose(x, 1)
