"""Baseline fits that do not use this library. Each maps data to eta."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import integrate, optimize


def _create_objective(statistics, nodes, log_weights, x):
    features, moments = jax.vmap(statistics)(nodes), jax.vmap(statistics)(x).mean(axis=0)
    return lambda eta: jax.nn.logsumexp(features @ eta + log_weights) - eta @ moments


def create_grid_newton(statistics, nodes, log_weights, start):
    """Return a jitted, vmapped fit by damped Newton with jax.hessian, on a grid that all data sets share."""

    def fit(x):
        objective = _create_objective(statistics, nodes, log_weights, x)
        tolerance = 1e-12 if x.dtype == np.float64 else 1e-6

        def step(state):
            eta, _, count = state
            value, gradient = jax.value_and_grad(objective)(eta)
            direction = jnp.linalg.solve(jax.hessian(objective)(eta), gradient)
            decrement_squared = gradient @ direction
            is_too_long = lambda t: (
                ~(objective(eta - t * direction) <= value - 1e-4 * t * decrement_squared + tolerance)
                & (t > 1e-9)
            )
            return (
                eta - jax.lax.while_loop(is_too_long, lambda t: t / 2, 1.0) * direction,
                decrement_squared,
                count + 1,
            )

        should_continue = lambda state: (state[1] > tolerance) & (state[2] < 50)
        return jax.lax.while_loop(should_continue, step, (jnp.asarray(start), 1.0, 0))[0]

    return jax.jit(jax.vmap(fit))


def create_grid_lbfgs(statistics, nodes, log_weights, start):
    """Return a batched fit by optax's L-BFGS. It whitens the statistics, since raw ones are much slower."""
    solver = optax.lbfgs()
    features = np.asarray(jax.vmap(statistics)(nodes))
    factor = np.linalg.cholesky(np.cov(features.T, aweights=np.exp(features @ start + log_weights)))
    to_eta, start = np.linalg.inv(factor).T, factor.T @ start

    def fit(x):
        eta_objective = _create_objective(statistics, nodes, log_weights, x)
        objective = lambda theta: eta_objective(to_eta @ theta)
        tolerance = 1e-6 if x.dtype == np.float64 else 1e-3
        value_and_grad = optax.value_and_grad_from_state(objective)

        def step(carry):
            eta, state = carry
            value, gradient = value_and_grad(eta, state=state)
            updates, state = solver.update(
                gradient, state, eta, value=value, grad=gradient, value_fn=objective
            )
            return optax.apply_updates(eta, updates), state

        def should_continue(carry):
            count, gradient = optax.tree.get(carry[1], "count"), optax.tree.get(carry[1], "grad")
            return (count == 0) | (count < 200) & (jnp.linalg.norm(gradient) > tolerance)

        return (
            to_eta
            @ jax.lax.while_loop(
                should_continue, step, (jnp.asarray(start), solver.init(jnp.asarray(start)))
            )[0]
        )

    return jax.jit(jax.vmap(fit))


def fit_quartic_with_scipy(x):
    """Fit one data set by BFGS, with adaptive quadrature of Z and the moments."""
    powers = np.arange(5)
    moments = np.mean(x[:, None] ** powers[1:], axis=0)

    def objective(eta):
        if eta[3] >= 0:
            return np.inf, np.zeros(4)
        integrals = integrate.quad_vec(lambda t: t**powers * np.exp(eta @ t ** powers[1:]), -np.inf, np.inf)[
            0
        ]
        return np.log(integrals[0]) - eta @ moments, integrals[1:] / integrals[0] - moments

    with np.errstate(all="ignore"):
        return optimize.minimize(objective, [0, 0, 0, -0.02], jac=True, method="BFGS").x


def fit_finite_with_lbfgs(features, targets, log_base=0.0, tolerance=1e-8):
    """Maximize entropy on the rows of `features`, until the moments match or rounding stops progress."""

    def objective(eta):
        exponents = features @ eta + log_base
        masses = np.exp(exponents - (max_exponent := exponents.max()))
        return max_exponent + np.log(masses.sum()) - eta @ targets, masses @ features / masses.sum() - targets

    options = {"gtol": tolerance, "ftol": 0, "maxiter": 5000}
    return optimize.minimize(objective, 0 * targets, jac=True, method="L-BFGS-B", options=options).x
