"""Run ConIII's Monte Carlo histogram solver on a file of spins, and save its estimates with their times.

ConIII 3.0.1 needs SciPy 1.11 or older, and therefore a separate environment.
"""

import sys
import time

import coniii
import numpy as np

input_path, output_path, timeout_seconds = sys.argv[1:]
spins = np.load(input_path).astype(int)
reweight_moments = coniii.define_ising_helper_functions()[-1]  # rejects the sampler's int8 draws
approximate_moments = lambda draws, step: reweight_moments(draws.astype(np.int64), step)
solver = coniii.MCH(spins, sample_size=10_000, mch_approximation=approximate_moments, iprint=False)
eta, records, start = None, [], time.perf_counter()
while time.perf_counter() - start < float(timeout_seconds):
    # Decreasing step sizes average out the noise. Each run of the sampler is a sweep between draws.
    settings = {"maxdlamda": 1, "eta": min(0.15, 1 / (1 + len(records))), "maxLearningSteps": 3}
    eta = solver.solve(eta, n_iters=100, burn_in=2000, maxiter=0, learn_params_kwargs=settings)
    records.append(np.append(time.perf_counter() - start, eta))
np.save(output_path, records)
