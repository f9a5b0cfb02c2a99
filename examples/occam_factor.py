"""The evidence is the maximum likelihood times an Occam factor.

More statistics increase the first and decrease the second.
"""

import jax
import jax.numpy as jnp

import expfam_jax as ef

ef.enable_x64()
create_family = lambda degree: ef.Family(
    ef.features.polynomial(degree, center=10, scale=10), ef.Integers(0, 20)
)
log_prior = lambda eta: jnp.sum(jax.scipy.stats.norm.logpdf(eta, scale=3))
scores = create_family(2)([1.0, -2.0]).sample(jax.random.key(0), 200)

evidences = []
print("degree  best log likelihood  log Occam factor  log evidence")
for degree in 1, 2, 4:
    result = ef.evidence(create_family(degree), scores, log_prior)
    evidences.append(result.value)
    print(
        f"{degree:6}{result.value - result.log_occam:21.2f}{result.log_occam:18.2f}{result.value:14.2f}"
        f" +- {result.stderr:.0e}, by {result.method}"
    )
