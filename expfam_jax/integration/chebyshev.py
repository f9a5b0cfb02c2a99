"""Constant matrices for the polynomial that interpolates values at the Chebyshev points of [-1, 1]."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev

# The sum over cells of width h is the integral plus these multiples of h^2 f', h^4 f''', and so on.
_EULER_MACLAURIN = (-1 / 24, 7 / 5760, -31 / 967680, 127 / 154828800)


def build_nodes(size: int) -> np.ndarray:
    """Return `size` Chebyshev points, including both endpoints."""
    return -np.cos(np.pi * np.arange(size) / (size - 1))


def build_partial_sums(coefficients: np.ndarray) -> np.ndarray:
    """Map columns of `coefficients` to those of the sum from -1 to t, with a matrix for each cell power."""

    def subtract_start_value(series: np.ndarray) -> np.ndarray:
        padded = np.pad(series, ((0, len(coefficients) + 1 - len(series)), (0, 0)))
        padded[0] -= chebyshev.chebval(-1, padded)
        return padded

    corrections = [
        factor * chebyshev.chebder(coefficients, 2 * term + 1) for term, factor in enumerate(_EULER_MACLAURIN)
    ]
    return np.stack(
        [subtract_start_value(series) for series in (chebyshev.chebint(coefficients), *corrections)]
    )


def compute_cell_powers(cell_width: Array) -> Array:
    """Return the even powers of `cell_width`, the width of one integer. A width of 0 gives an integral."""
    return jnp.stack([cell_width ** (2 * term) for term in range(len(_EULER_MACLAURIN) + 1)])


NODE_COUNT = 33
NODES = build_nodes(NODE_COUNT)

_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(NODES, NODE_COUNT - 1))

LAST_COEFFICIENTS = _COEFFICIENTS[-4:]
"""The map from values to the last four coefficients, whose size estimates the interpolation error."""

PARTIAL_SUMS = build_partial_sums(_COEFFICIENTS)
"""The maps from values to the coefficients of the sum from -1 to t."""

WEIGHTS = PARTIAL_SUMS.sum(axis=1)
"""`PARTIAL_SUMS` evaluated at t = 1. The first row is the Clenshaw-Curtis rule."""

AT_NODES = chebyshev.chebvander(NODES, NODE_COUNT)
"""The map from the coefficients of a partial sum to its values at the nodes."""


def evaluate_series(coefficients: Array, t: Array) -> Array:
    """Evaluate a Chebyshev series at `t` by Clenshaw's recurrence, on its even and odd terms in parallel."""
    terms, doubled = list(coefficients), 4 * t * t - 2

    def run_recurrence(half: list[Array]) -> tuple[Array, Array]:
        last, previous = half[-1], 0 * half[-1]
        for coefficient in reversed(half[:-1]):
            last, previous = (coefficient - previous) + doubled * last, last
        return last, previous

    even, odd = run_recurrence(terms[0::2]), run_recurrence(terms[1::2])
    return even[0] - doubled / 2 * even[1] + t * (odd[0] - odd[1])
