"""Implicit derivatives and scalar roots, against closed forms."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from expfam_jax.core.autodiff import attach_expansion, attach_jvp, recompute_under_jvp
from expfam_jax.solvers.implicit import attach_implicit_derivatives, solve_dense, solve_diagonal
from expfam_jax.solvers.roots import find_increasing_root, find_least_argument


@pytest.mark.parametrize("solve", [solve_dense, solve_diagonal])
def test_cube_root_has_derivatives_of_third_order(solve):
    def compute_root(x):
        return attach_implicit_derivatives(jnp.array([2.0]), lambda root, x: root**3 - x, x, solve=solve)[0]

    functions = [compute_root]
    for differentiate in jax.grad, jax.jacfwd, jax.grad:
        functions.append(differentiate(functions[-1]))
    values = jax.jit(lambda x: [function(x) for function in functions])(8.0)
    chex.assert_trees_all_close(values, [2, 1 / 12, -1 / 144, 10 / 27 / 256], rtol=1e-12)


ATTACH_CUBE_ROOT = {
    "attach_implicit_derivatives": lambda root, x: attach_implicit_derivatives(
        root, lambda root, x: root**3 - x, x, solve=solve_diagonal
    ),
    "attach_jvp": lambda root, x: attach_jvp(root, jnp.cbrt, x),
    "recompute_under_jvp": lambda root, x: recompute_under_jvp(root, jnp.cbrt, x),
    "attach_expansion": lambda root, x: attach_expansion((root,), lambda x, _: jnp.cbrt(x), x, None),
}


@pytest.mark.parametrize("attach", ATTACH_CUBE_ROOT.values(), ids=ATTACH_CUBE_ROOT)
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_mixed_derivative_passes_through_scan(attach, outer):
    def sum_roots(weight, scale):
        weigh_root = lambda x: weight * attach(jnp.cbrt(scale * x), scale * x)
        return jnp.sum(jax.lax.map(weigh_root, jnp.array([1.0, 8.0])))

    # The sum is 3 weight scale^(1/3).
    chex.assert_trees_all_close(outer(jax.grad(sum_roots), 1)(1.0, 8.0), 1 / 4, rtol=1e-12)


@pytest.mark.parametrize("attach", ATTACH_CUBE_ROOT.values(), ids=ATTACH_CUBE_ROOT)
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivative_passes_through_scan(attach, outer):
    def sum_fifth_powers(scale):
        roots = jax.lax.map(lambda x: attach(jnp.cbrt(scale * x), scale * x) ** 5, jnp.array([1.0, 8.0]))
        return jnp.sum(roots)

    # The sum is 33 scale^(5/3).
    chex.assert_trees_all_close(jax.jit(outer(jax.grad(sum_fifth_powers)))(1.0), 33 * 10 / 9, rtol=1e-12)


def test_jacobian_of_a_linear_system_is_the_inverse_matrix():
    matrix, rhs = np.array([[2.0, 1.0], [-3.0, 4.0]]), np.array([1.0, 2.0])
    root = np.linalg.solve(matrix, rhs)
    solve = lambda rhs: attach_implicit_derivatives(root, lambda root, rhs: matrix @ root - rhs, rhs)
    chex.assert_trees_all_close(jax.jit(jax.jacrev(solve))(rhs), np.linalg.inv(matrix), rtol=1e-12)


def test_bracketed_root_inverts_sinh_with_its_derivative():
    x = np.array([-30.0, 0.0, 2.0])
    invert = lambda x: find_increasing_root(lambda u, x: jnp.sinh(u) - x, jnp.zeros_like(x), x)
    values = jax.jit(jax.vmap(jax.value_and_grad(invert)))(x)
    chex.assert_trees_all_close(values, (np.arcsinh(x), (1 + x**2) ** -0.5), rtol=1e-12)


@pytest.mark.parametrize(("is_integer", "expected"), [(False, 10**0.5), (True, 4.0)])
def test_bisection_finds_the_least_argument(is_integer, expected):
    argument = jax.jit(lambda level: find_least_argument(jnp.square, level, is_integer=is_integer))(10.0)
    chex.assert_trees_all_close(argument, expected, rtol=1e-15)


def test_recomputed_value_replaces_the_stored_one_under_differentiation():
    compute_value = lambda x: recompute_under_jvp(0 * x, jnp.square, x)
    assert compute_value(jnp.array(3.0)) == 0
    assert jax.jvp(compute_value, (3.0,), (1.0,)) == (9, 6)
