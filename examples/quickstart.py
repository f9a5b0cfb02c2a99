"""A quartic density for the waiting times of Old Faithful, and then ten thousand bootstrap fits in one call.

The data are R's `faithful`: Azzalini and Bowman (1990), Härdle (1991).
"""

import pathlib
import time

import numpy as np

import expfam_jax as ef

ef.enable_x64()
waiting = np.loadtxt(pathlib.Path(__file__).with_name("faithful.csv"), delimiter=",", skiprows=1)[:, 1]

quartic = ef.Family(ef.features.polynomial(4), ef.Real())
result = ef.fit(quartic, waiting)  # raw minutes: no initial value, grid or rescaling
print(result)
print(
    f"\nP(wait < 65 minutes) = {result.distribution.cdf(65):.3f}; in the data, {np.mean(waiting < 65):.3f}\n"
)

resamples = np.random.default_rng(0).choice(waiting, (10_000, len(waiting)))
for label in ("first call, with compilation", "second call"):
    start = time.perf_counter()
    results = ef.fit(quartic, resamples)
    print(f"{label}: {time.perf_counter() - start:.2f} s")
print(results)
print("\nbootstrap standard errors:", np.std(results.eta, axis=0))
