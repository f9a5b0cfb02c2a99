"""Which spins interact? Pursuit selects a sparse graph from all the fields and pairs."""

import jax
import numpy as np

import expfam_jax as ef

ef.enable_x64()
ising, edges = ef.named.Ising(12), ef.features.lattice((3, 4))
couplings = np.zeros((12, 12))
couplings[*edges.T] = np.random.default_rng(0).choice([-0.4, 0.4], len(edges))
truth = ising.from_params(fields=0, couplings=couplings + couplings.T)

pursuit = ef.pursue(ising, truth.sample(jax.random.key(0), 2000))
print(pursuit)
correct_count = np.count_nonzero(truth.eta[np.array(pursuit.selected)])
print(
    f"Of {len(pursuit.selected)} statistics chosen from {ising.size}, "
    f"{correct_count} are among the {len(edges)} true edges."
)
