"""How fast are 1,000 fits in two dimensions, against Newton by hand on the smallest equally accurate grid?"""

import jax.numpy as jnp
import numpy as np

import expfam_jax as ef

import peers
from harness import Peer, cast_to_precision, compare_with_peers, get_estimates, start_report

rng = np.random.default_rng(0)
SHAPE = 1000, 200


def sample_by_rejection(proposals, log_density):
    accepted = proposals[rng.random(len(proposals)) < np.exp(log_density(proposals))]
    return accepted[: np.prod(SHAPE)].reshape(*SHAPE, -1)


def draw_bingham():
    """Draw Bingham data with concentrations 8 and 3, about axes that differ between data sets."""
    y = rng.normal(size=(12 * np.prod(SHAPE), 3))
    x = sample_by_rejection(y / np.linalg.norm(y, axis=1, keepdims=True), lambda x: x**2 @ [-8, -3, 0])
    return x @ np.linalg.qr(rng.normal(size=(SHAPE[0], 3, 3)))[0]


def create_sphere_grid(size):
    heights, weights = np.polynomial.legendre.leggauss(size // 2)
    z, angle = (
        coordinates.ravel() for coordinates in np.meshgrid(heights, np.arange(size) * 2 * np.pi / size)
    )
    radius = np.sqrt(1 - z**2)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), z], 1), np.log(np.tile(weights, size))


def create_plane_grid(size):
    line = np.linspace(-5.5, 5.5, size)
    return np.stack(np.meshgrid(line, line), -1).reshape(-1, 2), 0.0


POWERS = [(i, degree - i) for degree in range(1, 5) for i in range(degree + 1)]
CASES = {
    "Bingham": (
        lambda x: jnp.array([x[0] ** 2, x[1] ** 2, x[0] * x[1], x[0] * x[2], x[1] * x[2]]),
        ef.Sphere(3),
        draw_bingham(),
        create_sphere_grid,
        np.zeros(5),
    ),
    "2-D quartic": (
        lambda x: jnp.array([x[0] ** i * x[1] ** j for i, j in POWERS]),
        ef.Real(2),
        rng.normal(0, 0.7, (*SHAPE, 2)) + rng.choice([-2, 2], (*SHAPE, 2)),
        create_plane_grid,
        np.array([-0.02 * (4 in powers) for powers in POWERS]),
    ),
}


def run_case(name, statistics, support, x, create_grid, start):
    family, x = ef.Family(statistics, support), cast_to_precision(x)
    fit_with_library = lambda: get_estimates(ef.fit(family, x))
    expected, grids = peers.create_grid_newton(statistics, *create_grid(96), start)(x[:100]), {}

    def fit_by_hand():
        """Run the baseline. The first call, which is not timed, selects the grid."""
        if not grids:
            eta, stderr = (values[:100] for values in fit_with_library())
            compute_error = lambda eta: np.nanmax(np.abs(eta - expected) / stderr)
            for size in range(28, 96, 2):
                grids["smallest"] = peers.create_grid_newton(statistics, *create_grid(size), start)
                if compute_error(grids["smallest"](x[:100])) <= max(compute_error(eta), 1e-9):
                    break
        return grids["smallest"](x)

    compare_with_peers(f"1,000 fits, {name}", fit_with_library, Peer("Newton by hand", fit_by_hand, 3))


start_report(__doc__)
for name, case in CASES.items():
    run_case(name, *case)
