"""A conjugate prior for any family."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from expfam_jax.core.pytree import is_traced
from expfam_jax.core.status import has_estimate
from expfam_jax.data.types import ChunkSource, DataLike, NamedValues
from expfam_jax.family import Family
from expfam_jax.fitting import Summary, maxent, summarize
from expfam_jax.fitting.priors import Conjugate
from expfam_jax.fitting.reading import read_moments
from expfam_jax.inference.messages import format_data_error


def conjugate_prior(
    family: Family,
    x: DataLike | ChunkSource | Summary | None = None,
    *,
    weights: DataLike | None = None,
    moments: NamedValues | None = None,
    n: ArrayLike | None = None,
) -> Conjugate:
    """Build the prior whose density of eta is proportional to the likelihood of some pseudo-observations.

    That density is `exp(n (eta · moments - A(eta)))`, up to a constant. Pass `x`, or `moments` and `n`.

    Args:
        family: the model.
        x: pseudo-observations of shape `(*batch, row_count, *event)`, in any form that `fit` takes.
        weights: the weight of each pseudo-observation, which may be fractional.
        moments: the mean of phi over the pseudo-observations, of shape `(*batch, size)`.
        n: the number of pseudo-observations that `moments` stands for.

    Returns:
        A `prior` for `fit`, `posterior` and `evidence`. Calling it on eta gives the unnormalized log density.

    Raises:
        TypeError: unless the arguments are `x` with optional `weights`, or `moments` with `n`.
        ValueError: if a pseudo-observation is invalid, or `moments` is infeasible.

    Examples:
        >>> die = ef.Family(ef.features.indicator([2, 3]), ef.Finite([1, 2, 3]))
        >>> add_one = ef.conjugate_prior(die, [1, 2, 3])
        >>> print(f"{ef.fit(die, [1, 1, 2], prior=add_one).distribution.prob(3):.4f}")  # 1 in 6
        0.1667
    """
    arguments = {"x": x, "weights": weights, "moments": moments, "n": n}
    given = [name for name, value in arguments.items() if value is not None]
    if x is not None and moments is None and n is None:
        summary = summarize(family, x, weights)
        data = summary._to_moments()
        if message := format_data_error(family, data.data_error, data.row):
            raise ValueError(f"The pseudo-observations x are invalid. {message}")
    elif moments is not None and given == ["moments", "n"]:
        result = maxent(family, moments, n=n, throw=False)
        reason = result._estimate.reason
        if not is_traced(reason) and not np.all(has_estimate(reason)):
            raise ValueError(f"The arguments moments and n define no prior. {result.message}")
        data, summary = read_moments(family, moments, n), None
    else:
        raise TypeError(
            "conjugate_prior takes either pseudo-observations x with optional weights, or moments and n, "
            f"but was given {', '.join(given) or 'none of them'}."
        )
    count = jnp.asarray(data.n)
    return Conjugate(family, count, count[..., None] * data.moments, summary)
