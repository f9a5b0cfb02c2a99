"""The inverse Ising problem: couplings from samples, by three methods and one model."""

import jax
import numpy as np

import expfam_jax as ef

ef.enable_x64()
ising = ef.named.Ising(14)
upper = np.triu(np.random.default_rng(0).normal(0, 0.25, (14, 14)), 1)
truth = ising.from_params(fields=0.1, couplings=upper + upper.T)
spins = truth.sample(jax.random.key(0), 5000)

errors = {}
for method in "exact", "pseudolikelihood", "mcmc":
    result = ef.fit(ising, spins, method=method, key=jax.random.key(1))
    residuals = (result.params["couplings"] - truth.params["couplings"])[np.triu_indices(14, 1)]
    errors[method] = float(np.sqrt(np.mean(residuals**2)))
    print(f"{method:17} error in the couplings {errors[method]:.4f}, log likelihood {result.loglik:.1f}")

print(
    f"The chains gave R-hat {result.r_hat.max():.3f} and a Monte Carlo error of "
    f"{result.mc_stderr.mean():.4f}."
)
