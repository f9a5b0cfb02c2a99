"""A linear-chain conditional random field, which labels a sequence of noisy measurements."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import expfam_jax as ef

ef.enable_x64()
LABEL_COUNT, LENGTH = 3, 40
TRANSITION = np.array([[0.85, 0.1, 0.05], [0.05, 0.85, 0.1], [0.1, 0.05, 0.85]])

source = ef.named.MarkovChain(LABEL_COUNT, LENGTH).from_params(initial=1 / 3, transition=TRANSITION)
labels = np.asarray(source.sample(jax.random.key(0), 256), int)
inputs = np.eye(LABEL_COUNT)[labels] + np.random.default_rng(0).normal(0, 0.8, (*labels.shape, LABEL_COUNT))
(train_x, test_x), (train_y, test_y) = np.split(inputs, 2), np.split(labels, 2)


def compute_statistics(y):
    """Return the indicator of each label at each position, and the count of each transition."""
    indicators = jax.nn.one_hot(y, LABEL_COUNT)
    return [indicators, indicators[:-1].T @ indicators[1:]]


# phi is pairwise on a chain, so the sum over all 3^40 label sequences is exact.
family = ef.Family(compute_statistics, ef.Strings(LABEL_COUNT, LENGTH))


def predict_eta(weights, x):
    scores = (x @ weights["emissions"]).reshape(len(x), -1)
    return jnp.hstack([scores, jnp.tile(weights["transitions"].ravel(), (len(x), 1))])


def compute_loss(weights, x, y):
    return -family(predict_eta(weights, x)).log_prob(y).mean() / LENGTH


optimizer = optax.adam(0.1)


@jax.jit
def train_step(weights, state):
    updates, state = optimizer.update(jax.grad(compute_loss)(weights, train_x, train_y), state)
    return optax.apply_updates(weights, updates), state


weights = {"emissions": np.zeros((LABEL_COUNT, LABEL_COUNT)), "transitions": np.zeros_like(TRANSITION)}
state = optimizer.init(weights)
for _ in range(60):
    weights, state = train_step(weights, state)

# The means of the indicators are the posterior probabilities of the labels.
moments = family.moments(predict_eta(weights, test_x))
probabilities = moments[:, : LENGTH * LABEL_COUNT].reshape(test_x.shape)
crf_accuracy = np.mean(probabilities.argmax(axis=-1) == test_y)
independent_accuracy = np.mean(test_x.argmax(axis=-1) == test_y)
print(
    f"held-out accuracy: {independent_accuracy:.3f} for each position alone, {crf_accuracy:.3f} with the CRF"
)
