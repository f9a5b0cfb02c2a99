from math import inf

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from expfam_jax.tracing.degrees import find_degrees
from expfam_jax.tracing.graph import Graph

POWERS = np.array([[1, 0], [2, 1], [0, 4]])


def compute_degrees(function, input_degrees):
    graph = Graph(jax.make_jaxpr(function)(np.ones(2)))
    return find_degrees(graph, np.array(input_degrees))[0].tolist()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: jnp.concatenate([x, x**3 / 2, jnp.ones(1)]), [1, 1, 3, 3, 0]),
        (lambda x: (x @ x - 1) ** 2 - x[0], 4),
        (lambda x: jnp.prod(x**POWERS, axis=1), [1, 3, 4]),
        (lambda x: (x[0] ** jnp.arange(4))[np.array([3, 1])] * x[1] ** 2.0, [5, 3]),
        (lambda x: jnp.cumsum(jnp.cumprod(x)[::-1]), [2, 2]),
        (lambda x: jax.scipy.linalg.solve_triangular(np.eye(2), x**2) ** 2, [4, 4]),
        (lambda x: jnp.where(np.array([True, False]), x, x**2), [2, 2]),
        (lambda x: jnp.stack([x[0] ** 3, jnp.sin(x[0]), 1 / x[0], x[0] ** -2, x[0] ** 2.5]), [3, *[inf] * 4]),
        (lambda x: jnp.stack([jnp.abs(x[0]) ** 3, 2 ** x[0], jnp.where(x[0] > 0, x[1], 0)]), [inf] * 3),
        (lambda x: jnp.sort(x), [inf, inf]),
        (lambda x: jnp.arange(3.0)[x[0].astype(int)], inf),
        (lambda x: x.astype(int) * 1.0, [inf, inf]),
    ],
)
def test_degree_of_each_entry(function, expected):
    assert compute_degrees(function, [1, 1]) == expected


def test_any_function_of_a_label_is_a_coefficient():
    function = lambda x: jnp.stack([jnp.arange(3.0)[x[0].astype(int)] * x[1] ** 4, (x[0] == 1) * x[1]])
    assert compute_degrees(function, [0, 1]) == [4, 1]
