"""Are 20,000 Poisson regressions on one 200 x 8 design, with standard errors, faster than by hand?"""

import jax
import jax.numpy as jnp
import numpy as np

import expfam_jax as ef

from harness import PRECISION, Peer, cast_to_precision, compare_with_peers, start_report

FIT_COUNT, PEER_FIT_COUNT = 20_000, 200
rng = np.random.default_rng(0)
X = cast_to_precision(rng.normal(size=(200, 8)))
design = np.insert(X, 0, 1, axis=1)
counts = cast_to_precision(
    rng.poisson(np.exp(rng.uniform(0, 3, (FIT_COUNT, 1)) + rng.normal(0, 0.15, (FIT_COUNT, 8)) @ X.T))
)
TOLERANCE = 1e-6 if PRECISION == "float64" else 1e-3


def fit_with_library():
    results = ef.glm(ef.named.Poisson(), X, counts)
    return results.coef, results.stderr


@jax.jit
@jax.vmap
def fit_with_irls(y):
    """Iterate from R's initial values until the coefficients converge."""

    def step(state):
        coef, z, _ = state
        mean = jnp.exp(z)
        new_coef = jnp.linalg.solve(design.T * mean @ design, design.T @ (mean * z + y - mean))
        return new_coef, design @ new_coef, jnp.max(jnp.abs(new_coef - coef))

    coef, z, _ = jax.lax.while_loop(
        lambda state: state[2] > TOLERANCE, step, (jnp.zeros(9), jnp.log(y + 0.1), jnp.inf)
    )
    return coef, jnp.sqrt(jnp.diagonal(jnp.linalg.inv(design.T * jnp.exp(z) @ design)))


def fit_with_statsmodels():
    import statsmodels.api as sm

    fits = [sm.GLM(y, design, sm.families.Poisson()).fit() for y in counts[:PEER_FIT_COUNT]]
    return np.array([(fit.params, fit.bse) for fit in fits])[:, 0]


start_report(__doc__)
compare_with_peers(
    "20,000 regressions on one design",
    fit_with_library,
    Peer("vmapped IRLS", lambda: fit_with_irls(counts)[0], 3),
    Peer("a loop over statsmodels", fit_with_statsmodels, 100, "statsmodels", PEER_FIT_COUNT / FIT_COUNT),
)
