"""A Kent distribution on the sphere, from its statistics alone: are the contours elliptical or circular?

The data are drawn from a Kent distribution with concentration 20 and ovalness 6.
"""

import jax
import jax.numpy as jnp

import expfam_jax as ef

ef.enable_x64()


def compute_statistics(x):
    """Return the linear and quadratic monomials. x[2]^2 is omitted, because the squares sum to 1."""
    return [x, x[0] ** 2, x[1] ** 2, x[0] * x[1], x[0] * x[2], x[1] * x[2]]


def compute_kent_eta(theta):
    """Return eta for exp(kappa x0 + beta (x1^2 - x2^2)), in axes that are rotated by three angles."""
    a, b, c = theta["rotation"]
    mean, major, minor = jax.scipy.linalg.expm(jnp.array([[0, a, b], [-a, 0, c], [-b, -c, 0]]))
    quadratic_form = theta["beta"] * (jnp.outer(major, major) - jnp.outer(minor, minor))
    squares = jnp.diagonal(quadratic_form)[:2] - quadratic_form[2, 2]
    return jnp.concatenate([theta["kappa"] * mean, squares, 2 * quadratic_form[jnp.triu_indices(3, 1)]])


fisher_bingham = ef.Family(compute_statistics, ef.Sphere(3))
kent = ef.Curved(fisher_bingham, compute_kent_eta)
true_theta = {"kappa": 20.0, "beta": 6.0, "rotation": jnp.array([0.4, -0.3, 0.5])}
directions = kent(true_theta).sample(jax.random.key(0), 1000)

elliptical = ef.fit(kent, directions, init={"kappa": 10.0, "beta": 1.0, "rotation": jnp.zeros(3)})
print(elliptical)
eccentricity = ef.delta_method(elliptical, lambda theta: 2 * theta["beta"] / theta["kappa"])
print(f"\neccentricity {eccentricity.value:.2f} +- {eccentricity.stderr:.2f}; the true value is 0.60")

circular = ef.fit(ef.Family(lambda x: x, ef.Sphere(3)), directions)
print(f"AIC: Kent {elliptical.aic:.0f}, von Mises-Fisher {circular.aic:.0f}")
