"""What does the gradient of 10,000 quartic fits in their data cost, relative to the fits?"""

import functools

import jax
import numpy as np

import expfam_jax as ef

from harness import (
    PRECISION,
    QUARTIC,
    Peer,
    cast_to_precision,
    compare_with_peers,
    draw_bimodal,
    start_report,
)


def sum_estimates(x):
    return ef.fit(QUARTIC, x).eta.sum()


start_report(__doc__)
x = jax.device_put(draw_bimodal(10_000))
direction, step_size = (
    cast_to_precision(np.random.default_rng(0).normal(size=x.shape)),
    1e-5 if PRECISION == "float64" else 1e-2,
)
finite_difference = (sum_estimates(x + step_size * direction) - sum_estimates(x - step_size * direction)) / (
    2 * step_size
)
compare_gradient = lambda gradient, _: (
    f"{abs(np.vdot(gradient, direction) / finite_difference - 1):.0e} from a finite difference"
)
for name, transform in {"": lambda function: function, " under jit": jax.jit}.items():
    forward_only = Peer("the fits alone", functools.partial(transform(sum_estimates), x), 1 / 2)
    compare_with_peers(
        f"gradient of 10,000 fits{name}",
        functools.partial(transform(jax.grad(sum_estimates)), x),
        forward_only,
        compare=compare_gradient,
    )
