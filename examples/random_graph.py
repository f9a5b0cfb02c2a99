"""Do marriages close triangles? A random-graph model of 16 families in Renaissance Florence.

The network is from Padgett and Ansell (1993), as selected by Breiger and Pattison (1986).
"""

import jax
import jax.numpy as jnp
import numpy as np

import expfam_jax as ef

ef.enable_x64()
MARRIAGES = {
    "Medici": ["Acciaiuoli", "Albizzi", "Barbadori", "Ridolfi", "Salviati", "Tornabuoni"],
    "Guadagni": ["Albizzi", "Bischeri", "Lamberteschi", "Tornabuoni"],
    "Strozzi": ["Bischeri", "Castellani", "Peruzzi", "Ridolfi"],
    "Peruzzi": ["Bischeri", "Castellani"],
    "Albizzi": ["Ginori"],
    "Barbadori": ["Castellani"],
    "Pazzi": ["Salviati"],
    "Ridolfi": ["Tornabuoni"],
    "Pucci": [],
}
FAMILIES = sorted(set(MARRIAGES).union(*MARRIAGES.values()))
PAIRS = np.triu_indices(len(FAMILIES), 1)
TIE_INDICES = np.zeros((len(FAMILIES),) * 2, int)  # the 1-based index of each pair's tie
TIE_INDICES[PAIRS] = 1 + np.arange(len(PAIRS[0]))


def count_edges_and_triangles(ties):
    upper = jnp.append(0, ties)[TIE_INDICES]
    return [jnp.sum(ties), jnp.sum((upper @ upper) * upper)]


is_married = lambda a, b: b in MARRIAGES.get(a, []) or a in MARRIAGES.get(b, [])
network = [is_married(FAMILIES[i], FAMILIES[j]) for i, j in zip(*PAIRS, strict=True)]
graphs = ef.Family(count_edges_and_triangles, ef.Binary(len(network)), names=["edges", "triangles"])

result = ef.fit(graphs, [network], method="mcmc", key=jax.random.key(0))
print(result)
draws = ef.sample_mcmc(result.distribution, jax.random.key(1), 1000)
print(
    f"The network has {graphs.statistics(network)}, "
    f"and the model's samples average {graphs.statistics(draws.x).mean(axis=0)}."
)
