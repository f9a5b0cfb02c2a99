"""A family defined by phi, as the likelihood of a NumPyro model and as the head of an Equinox network."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import MCMC, NUTS

import expfam_jax as ef

ef.enable_x64()
keys = jax.random.split(jax.random.key(0), 5)
ratings = ef.Family(lambda x: [x - 3, (x - 3) ** 2], ef.Integers(1, 5), names=["linear", "quadratic"])
true_eta = jnp.array([0.6, -0.3])
stars = ratings(true_eta).sample(keys[0], 500)


def model(stars):
    eta = numpyro.sample("eta", dist.Normal(0, 2).expand([ratings.size]))
    numpyro.factor("stars", ratings(eta).log_prob(stars))


chain = MCMC(NUTS(model), num_warmup=200, num_samples=400, progress_bar=False)
chain.run(keys[1], stars)
draws, result = chain.get_samples()["eta"], ef.fit(ratings, stars)
print(f"NumPyro's posterior: {draws.mean(axis=0).round(3)} +- {draws.std(axis=0).round(3)}")
print(f"Maximum likelihood:  {result.eta.round(3)} +- {result.stderr.round(3)}")


class RatingModel(eqx.Module):
    """Maps a product's features to the distribution of its rating."""

    body: eqx.nn.Linear
    family: ef.Family

    def __call__(self, features):
        return self.family(jax.vmap(self.body)(features))


@eqx.filter_jit
def train_step(rating_model, state, features, stars):
    loss, gradient = eqx.filter_value_and_grad(
        lambda rating_model: -rating_model(features).log_prob(stars).mean()
    )(rating_model)
    updates, state = optimizer.update(gradient, state)
    return eqx.apply_updates(rating_model, updates), state, loss


features = jax.random.normal(keys[2], (4000, 1))
stars = ratings(true_eta + features * jnp.array([1.0, 0.0])).sample(keys[3])
rating_model, optimizer = RatingModel(eqx.nn.Linear(1, 2, key=keys[4]), ratings), optax.adam(0.05)
state = optimizer.init(eqx.filter(rating_model, eqx.is_inexact_array))
for _ in range(200):
    rating_model, state, loss = train_step(rating_model, state, features, stars)
print(f"Equinox's slopes: {rating_model.body.weight[:, 0].round(2)}, for a true [1, 0]")
