"""A closed form of log Z is compared with the integral wherever the support can be integrated over."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from expfam_jax import Status

from families import gamma, normal, normal_eta


def build_exponential(factor):
    closed_form = Partial(lambda factor, eta: -factor * jnp.log(-eta[0]), factor)
    return ef.Family(lambda x: x, ef.Positive(), log_partition=closed_form)


def build_bernoulli(factor):
    closed_form = Partial(lambda factor, eta: factor * jnp.logaddexp(0, eta[0]), factor)
    return ef.Family(lambda x: x, ef.Finite([0, 1]), log_partition=closed_form)


@pytest.mark.slow
def test_correct_closed_form_is_used():
    family = build_exponential(1.0)
    assert_allclose(family.log_partition([-2.0]), -math.log(2), rtol=1e-15)
    assert_allclose([family.moments([-2.0])[0], family.fisher([-2.0])[0, 0]], [0.5, 0.25], rtol=1e-15)
    assert_allclose(family([-2.0]).prob(1), 0.2706705665)
    assert_allclose(jax.grad(family.log_partition)(jnp.array([-2.0])), [0.5], rtol=1e-15)
    assert [family.check([eta]).status for eta in (-2.0, 0.0, 1.0)] == [0, Status.DIVERGENT, Status.DIVERGENT]


# At -1 the value of the wrong closed form is correct, and its derivatives are not.
@pytest.mark.parametrize("eta", [-2.0, -1.0])
def test_wrong_closed_form_is_flagged(eta):
    family = build_exponential(2.0)
    assert family.check([eta]).status == Status.INACCURATE
    values = family.log_partition([eta]), family.moments([eta]), family.fisher([eta]), family([eta]).prob(1)
    assert all(np.isnan(value).all() for value in values)


def test_wrong_closed_form_is_flagged_under_transformations():
    compute = jax.value_and_grad(lambda eta, factor: build_bernoulli(factor)(eta).log_prob(1))
    values, gradients = jax.jit(jax.vmap(compute))(jnp.zeros((2, 1)), jnp.array([1.0, 1.001]))
    assert_allclose(values, [-math.log(2), np.nan])
    assert_allclose(gradients[0], [0.5])
    assert not np.isfinite(jax.grad(build_bernoulli(2.0).log_partition)(jnp.zeros(1)))


@pytest.mark.slow
def test_wrong_closed_form_fails_regression():
    x, y = np.array([0.0, 0, 0, 1, 1, 1]), np.array([0, 0, 1, 0, 1, 1])
    assert_allclose(ef.glm(build_bernoulli(1.0), x, y).coef[:, 0], [-math.log(2), math.log(4)])
    assert ef.glm(build_bernoulli(2.0), x, y, throw=False).status >= Status.INVALID_DATA


@pytest.mark.slow
def test_finite_closed_form_outside_domain_diverges():
    closed_form = lambda eta: gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1])
    family = ef.Family(gamma.statistics, ef.Positive(), log_partition=closed_form)
    assert_allclose(family.log_partition([[2.0, -1.0], [-1.5, -1.0]]), [math.log(2), np.inf])


def test_closed_form_is_used_where_integral_is_inaccurate():
    closed_form = lambda eta: -(eta[0] ** 2) / (4 * eta[1]) + jnp.log(-np.pi / eta[1]) / 2
    eta = normal_eta(1e9, 1)
    assert np.isnan(normal.log_partition(eta))
    family = ef.Family(lambda x: [x, x**2], ef.Real(), log_partition=closed_form)
    assert_allclose(family.moments(eta)[0], 1e9)


@pytest.mark.slow
def test_bivariate_closed_form_is_checked_at_construction():
    def build_isotropic(factor):
        closed_form = Partial(lambda factor, eta: factor * jnp.log(-np.pi / eta[0]), factor)
        return ef.Family(lambda x: x @ x, ef.Real(2), log_partition=closed_form)

    correct, wrong = build_isotropic(1.0), build_isotropic(0.5)
    compute = lambda eta: correct(eta).log_prob([1.0, 2.0])
    assert_allclose(compute([-0.5]), stats.norm.logpdf([1, 2]).sum())
    assert "while" not in str(jax.make_jaxpr(compute)(jnp.array([-0.5])))  # No integration loop is traced.
    assert np.isnan(wrong.log_partition([-0.5]))
    assert wrong.check([-0.5]).status == Status.INACCURATE
