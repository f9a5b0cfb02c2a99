"""Variational inference by natural gradient: a gamma approximation to the posterior of a rate.

Five counts are Poisson, and the rate has a log-normal prior, so the posterior is not a gamma itself.
"""

import jax
import jax.numpy as jnp
import optax

import expfam_jax as ef

ef.enable_x64()
counts = jnp.array([2, 0, 3, 1, 4])


def compute_log_joint(rate):
    return jnp.sum(counts * jnp.log(rate) - rate) - jnp.log(rate) ** 2 / 2 - jnp.log(rate)


gamma = ef.Family(lambda x: [jnp.log(x), x], ef.Positive())


def compute_negative_elbo(eta):
    q = gamma(eta)
    return -q.expect(compute_log_joint) - q.entropy()


optimizer = optax.chain(ef.natural_gradient(gamma), optax.sgd(1.0))
eta = jnp.array([0.0, -1.0])
state = optimizer.init(eta)
for step in range(6):
    loss, gradient = jax.value_and_grad(compute_negative_elbo)(eta)
    print(f"step {step}: ELBO {-loss:.6f}, shape {eta[0] + 1:.4f}, rate {-eta[1]:.4f}")
    updates, state = optimizer.update(gradient, state, eta)
    eta = optax.apply_updates(eta, updates)

# In one dimension the library can also normalize the exact posterior, which gives the approximation error.
log_evidence = ef.Family(compute_log_joint, ef.Positive()).log_partition(1.0)
print(f"log evidence {log_evidence:.6f}, so KL(q || posterior) = {log_evidence + loss:.6f}")
