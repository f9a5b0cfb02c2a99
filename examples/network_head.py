"""A network that predicts a quartic density, for a response that becomes bimodal as its input grows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import expfam_jax as ef

ef.enable_x64()
rng = np.random.default_rng(0)
inputs = rng.uniform(0, 1, 2048)
responses = 100 + 20 * inputs * rng.choice([-1, 1], 2048) + rng.normal(0, 5, 2048)
(train_x, test_x), (train_y, test_y) = np.split(inputs, 2), np.split(responses, 2)

# An output of zero is the fit that ignores the input. Any other output is a valid density too.
quartic = ef.Family(ef.features.polynomial(4, center=100), ef.Real())
marginal = ef.fit(quartic, train_y).distribution
head = ef.OutputLayer(marginal)


def predict_distribution(weights, x):
    return head(jnp.tanh(x[:, None] * weights["slopes"] + weights["offsets"]) @ weights["outputs"])


def compute_loss(weights, x, y):
    return -predict_distribution(weights, x).log_prob(y).mean()


optimizer = optax.adam(0.03)


@jax.jit
def train_step(weights, state):
    updates, state = optimizer.update(jax.grad(compute_loss)(weights, train_x, train_y), state)
    return optax.apply_updates(weights, updates), state


weights = {"slopes": rng.normal(0, 3, 16), "offsets": rng.normal(0, 1.5, 16), "outputs": np.zeros((16, 4))}
state = optimizer.init(weights)
for _ in range(300):
    weights, state = train_step(weights, state)

marginal_loss, network_loss = -marginal.log_prob(test_y).mean(), compute_loss(weights, test_x, test_y)
print(f"held-out loss in nats: {marginal_loss:.3f} without the input, {network_loss:.3f} with it")
for x in 0.1, 0.9:
    densities = predict_distribution(weights, np.array([x])).prob(np.array([82, 100, 118]))
    print(f"input {x}: the density at 82, 100 and 118 is {np.round(np.asarray(densities), 3)}")
